"""What the user asked of an audit, and which tests that calls for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from claimcard.auditing.actions import Role
from claimcard.auditing.ladder import DECISIONS
from claimcard.auditing.sources import all_sources
from claimcard.causal.study import Study
from claimcard.core.choices import FEWEST_CONTROLS
from claimcard.core.edits import Add, Erase
from claimcard.core.errors import InputError, listing
from claimcard.core.site import Site
from claimcard.core.subspace import Subspace
from claimcard.core.tensors import finite_tensor
from claimcard.discovery.autoencoder import SparseAutoencoder
from claimcard.geometry.fits import FITS


@dataclass(frozen=True, eq=False)
class Plan:
    """`audit` documents the fields. A site without a subspace in `given` gets one by `method`, of about this `rank`.

    `rivals` are the candidates to compare at the best site.
    """

    decision: str | None = None
    role: Role | None = None
    method: str = "mean_shift"
    given: Mapping[Site, Subspace] = field(default_factory=dict)
    steering: Mapping[Site, Tensor] = field(default_factory=dict)
    rank: int | None = None
    rivals: Sequence[str | Subspace] = ()
    autoencoder: SparseAutoencoder | None = None
    controls: int = FEWEST_CONTROLS
    seeds: Sequence[int] = ()
    checkpoints: Sequence[Any] = ()

    @classmethod
    def of(cls, sites: Sequence[Site] | None, candidate: Any, steering: Any = None, **options: Any) -> "Plan":
        listed = list(candidate) if isinstance(candidate, list | tuple) else [candidate]
        if (
            len(listed) != 1
            or isinstance(listed[0], SparseAutoencoder)
            or (isinstance(listed[0], str) and listed[0] not in FITS)
        ):
            return cls._of_rivals(sites, listed, steering, options)
        (candidate,) = listed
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

    @classmethod
    def _of_rivals(
        cls, sites: Sequence[Site] | None, listed: list[Any], steering: Any, options: dict[str, Any]
    ) -> "Plan":
        """The site is that of the user's own subspace, or else the one where the first closed-form fit does best."""
        dictionaries = [item for item in listed if isinstance(item, SparseAutoencoder)]
        if (
            not listed
            or len(dictionaries) > 1
            or not all(isinstance(item, str | Subspace | SparseAutoencoder) for item in listed)
        ):
            raise InputError("List the candidates as names of sources, Subspaces, and at most one SparseAutoencoder.")
        if dictionaries and len(sites or ()) != 1:
            raise InputError("An autoencoder belongs to one site. Name that site, and no other (--site).")
        rivals = list(dict.fromkeys("features" if item in dictionaries else item for item in listed))
        lead = [
            *(item for item in rivals if isinstance(item, Subspace)),
            *(item for item in rivals if item in FITS),
            "mean_shift",
        ]
        return cls.of(sites, lead[0], steering, rivals=rivals, autoencoder=next(iter(dictionaries), None), **options)

    def __post_init__(self) -> None:
        if self.decision not in (None, *DECISIONS):
            raise InputError(f"Unknown decision {self.decision!r}. Use one of {listing(DECISIONS)}.")
        if self.role not in (None, "nuisance", "intended"):
            raise InputError(f"Unknown role {self.role!r}. Use 'nuisance' or 'intended'.")
        for name in (self.method, *self.rivals):
            if isinstance(name, str) and name not in all_sources():
                raise InputError(
                    f"Unknown candidate {name!r}. Use one of {listing(all_sources(), 12)}, a saved subspace, or an "
                    "autoencoder's folder."
                )
        if self.controls < FEWEST_CONTROLS:
            raise InputError(
                f"{self.controls} controls are too few to beat by more than chance. Use {FEWEST_CONTROLS} or more."
            )
        if any(seed < 0 for seed in self.seeds):
            raise InputError("A replication seed is negative. Give whole numbers, 0 or more.")

    def check(self, study: Study) -> None:
        """Refuse subspaces and vectors that do not fit their sites, before any long work."""
        erasures = [Erase(site, subspace) for site, subspace in self.given.items()]
        for rival in self.rivals:
            if isinstance(rival, Subspace):
                erasures += [Erase(site, rival) for site in self.given]
            elif check := getattr(all_sources()[rival], "check", None):
                check(study, self)
        study.session.check([(*erasures, *(Add(site, vector) for site, vector in self.steering.items()))], 1)

    @property
    def fit(self) -> str:
        """The closed-form fit for second subspaces, other sites and shuffled labels."""
        return self.method if self.method in FITS else "mean_shift"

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
