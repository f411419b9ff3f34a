"""Which candidates the user asked for: a kind of fit, subspaces of their own, or rivals to compare."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from claimcard.candidates.directions import as_subspace, is_a_vector
from claimcard.core.errors import InputError
from claimcard.core.files import read_array
from claimcard.core.site import Site
from claimcard.core.subspace import Subspace
from claimcard.geometry.fits import FITS
from claimcard.sae.autoencoder import SparseAutoencoder

DEFAULT_FIT = "mean_shift"


@dataclass(frozen=True, eq=False)
class Request:
    """A site without a subspace in `given` gets one by `method`, of about this `rank`.

    `rivals` are compared at the best site. The source `features` takes them from the `autoencoder`.
    """

    method: str = DEFAULT_FIT
    given: Mapping[Site, Subspace] = field(default_factory=dict)
    rank: int | None = None
    rivals: Sequence[str | Subspace] = ()
    autoencoder: SparseAutoencoder | None = None

    @property
    def fit(self) -> str:
        """The closed-form fit for second subspaces, other sites and shuffled labels."""
        return self.method if self.method in FITS else DEFAULT_FIT

    def source(self, site: Site) -> str | Subspace:
        return self.given.get(site, self.method)


def request_of(candidate: Any, sites: Sequence[Site] | None) -> Request:
    """Read the `candidate` option, in any of its forms."""
    is_a_list = isinstance(candidate, list | tuple) and not is_a_vector(candidate)
    listed = [_opened(item) for item in (candidate if is_a_list else [candidate])]
    if len(listed) != 1 or isinstance(listed[0], SparseAutoencoder):
        return _of_rivals(listed, sites)
    (only,) = listed
    if isinstance(only, str):
        # Other sources than the closed-form fits offer several sizes, which are compared like rivals.
        return Request(method=only) if only in FITS else _of_rivals(listed, sites)
    return Request(given=_own_subspaces(only, sites))


def _opened(item: Any) -> Any:
    """A source's name, an autoencoder, a subspace, or a subspace for each of some sites."""
    if isinstance(item, Path) and item.suffix.lower() == ".npy":
        return as_subspace(read_array(item))
    if isinstance(item, Path):
        return SparseAutoencoder.load(item) if item.is_dir() else Subspace.load(item)
    if isinstance(item, Mapping):
        return {site: as_subspace(value) for site, value in item.items()}
    return item if isinstance(item, str | SparseAutoencoder) else as_subspace(item)


def _own_subspaces(candidate: Any, sites: Sequence[Site] | None) -> dict[Site, Subspace]:
    if isinstance(candidate, Subspace) and candidate.origin and candidate.origin.site:
        home = Site.parse(candidate.origin.site)
        if sites is None or home in sites:
            return {home: candidate}
    return by_site(candidate, sites, "candidate")


def _of_rivals(listed: list[Any], sites: Sequence[Site] | None) -> Request:
    """Their site is that of the user's own subspace, or else the one where the first closed-form fit does best."""
    autoencoders = [item for item in listed if isinstance(item, SparseAutoencoder)]
    are_known_kinds = all(isinstance(item, str | Subspace | SparseAutoencoder) for item in listed)
    if not (listed and are_known_kinds) or len(autoencoders) > 1:
        raise InputError("List the candidates as names of sources, directions, and at most one SparseAutoencoder.")
    if autoencoders and len(sites or ()) != 1:
        raise InputError("An autoencoder belongs to one site. Name that site, and no other (--site).")
    rivals = list(dict.fromkeys("features" if item in autoencoders else item for item in listed))
    own = [rival for rival in rivals if isinstance(rival, Subspace)]
    fits = [rival for rival in rivals if rival in FITS]
    leader = [*own, *fits, DEFAULT_FIT][0]
    return replace(request_of(leader, sites), rivals=rivals, autoencoder=autoencoders[0] if autoencoders else None)


def by_site(value: Any, sites: Sequence[Site] | None, name: str) -> dict[Site, Any]:
    """An option that is either a mapping from sites, or one value for all the named sites."""
    if isinstance(value, Mapping):
        return {Site.parse(site): item for site, item in value.items()}
    if not sites:
        raise InputError(
            f"Say which site this {name} belongs to: name the site (--site), or pass {name}={{site: ...}}."
        )
    return dict.fromkeys(sites, value)
