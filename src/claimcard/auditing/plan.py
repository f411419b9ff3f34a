"""What the user asked of an audit, and which tests that calls for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from claimcard.auditing.actions import Role
from claimcard.auditing.ladder import DECISIONS
from claimcard.causal.study import Study
from claimcard.core.edits import Add, Erase
from claimcard.core.errors import InputError, listing
from claimcard.core.site import Site
from claimcard.core.subspace import Subspace
from claimcard.core.tensors import finite_tensor
from claimcard.geometry.fits import FITS

FEWEST_CONTROLS = 19


@dataclass(frozen=True, eq=False)
class Plan:
    """`audit` documents the fields. A site without a subspace in `given` gets a fit by `method`."""

    decision: str | None = None
    role: Role | None = None
    method: str = "mean_shift"
    given: Mapping[Site, Subspace] = field(default_factory=dict)
    steering: Mapping[Site, Tensor] = field(default_factory=dict)
    controls: int = FEWEST_CONTROLS
    seeds: Sequence[int] = ()
    checkpoints: Sequence[Any] = ()

    @classmethod
    def of(cls, sites: Sequence[Site] | None, candidate: Any, steering: Any = None, **options: Any) -> "Plan":
        if isinstance(candidate, Subspace) and candidate.origin and candidate.origin.site and sites is None:
            candidate = {candidate.origin.site: candidate}
        given = {} if isinstance(candidate, str) else _by_site(candidate, sites, "candidate")
        if isinstance(candidate, Subspace) and candidate.origin and candidate.origin.site:
            given = {site: candidate for site in given if str(site) == candidate.origin.site} or given
        if not all(isinstance(subspace, Subspace) for subspace in given.values()):
            raise InputError(
                "A candidate is the name of a fit, or a Subspace. For a direction, use Subspace.orthogonal."
            )
        vectors = {} if steering is None else _by_site(steering, sites, "steering")
        vectors = {site: finite_tensor(vector, "steering").flatten() for site, vector in vectors.items()}
        return cls(
            method=candidate if isinstance(candidate, str) else "mean_shift", given=given, steering=vectors, **options
        )

    def __post_init__(self) -> None:
        if self.decision not in (None, *DECISIONS):
            raise InputError(f"Unknown decision {self.decision!r}. Use one of {listing(DECISIONS)}.")
        if self.role not in (None, "nuisance", "intended"):
            raise InputError(f"Unknown role {self.role!r}. Use 'nuisance' or 'intended'.")
        if self.method not in FITS:
            raise InputError(f"Unknown fit {self.method!r}. Use one of {listing(FITS)}, or a saved subspace.")
        if self.controls < FEWEST_CONTROLS:
            raise InputError(
                f"{self.controls} controls are too few to beat by more than chance. Use {FEWEST_CONTROLS} or more."
            )
        if any(seed < 0 for seed in self.seeds):
            raise InputError("A replication seed is negative. Give whole numbers, 0 or more.")

    def check(self, study: Study) -> None:
        """Refuse subspaces and vectors that do not fit their sites, before any long work."""
        erasures = [Erase(site, subspace) for site, subspace in self.given.items()]
        study.session.check([(*erasures, *(Add(site, vector) for site, vector in self.steering.items()))], 1)

    def source(self, site: Site) -> str | Subspace:
        return self.given.get(site, self.method)


def _by_site(value: Any, sites: Sequence[Site] | None, name: str) -> dict[Site, Any]:
    if isinstance(value, Mapping):
        return {Site.parse(site): item for site, item in value.items()}
    if not sites:
        raise InputError(
            f"Say which site this {name} belongs to: name the site (--site), or pass {name}={{site: ...}}."
        )
    return dict.fromkeys(sites, value)
