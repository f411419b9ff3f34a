"""Which candidates the user asked for: a kind of fit, subspaces of their own, or rivals to compare."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from claimcard.core.arrays import Floats, to_floats
from claimcard.core.errors import InputError, first_line
from claimcard.core.files import read_array
from claimcard.core.site import Site
from claimcard.mechanism.fits import FITS, span
from claimcard.mechanism.sae.autoencoder import SparseAutoencoder
from claimcard.network.subspace import Subspace
from claimcard.network.tensors import finite_tensor

# MERGED: The user's own direction as a subspace: from a vector, or from a fitted linear scikit-learn model or pipeline.


VECTOR, LINEAR_MODEL = "vector", "linear_model"
DEPENDENT = 1e-3  # A softmax's rows sum to zero only as nearly as its solver converged.


def is_a_vector(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, Real) for item in value)
    return isinstance(value, Tensor) or (hasattr(value, "__array__") and not hasattr(value, "fit"))


def as_subspace(value: Any) -> Subspace:
    if isinstance(value, Subspace):
        return value
    if is_a_vector(value):
        return _of_vector(value).marked(VECTOR)
    if hasattr(value, "fit"):
        return _of_estimator(value).marked(LINEAR_MODEL)
    raise InputError(
        f"A {type(value).__name__} is no candidate. Pass the name of a source, a vector, a fitted linear scikit-learn "
        "model or pipeline, or a Subspace."
    )


def _of_vector(value: Any) -> Subspace:
    vector = finite_tensor(value if isinstance(value, Tensor) else np.asarray(value), "candidate").detach().squeeze()
    if vector.ndim > 1:
        raise InputError(
            f"The candidate is {list(vector.shape)}, so its directions could be its rows or its columns. Pass one "
            "vector, or Subspace.orthogonal(matrix) with a direction in each column."
        )
    if not vector.any():
        raise InputError("The candidate vector is all zeros, so it has no direction. Check how it was computed.")
    return Subspace.orthogonal(vector.reshape(-1))


def _of_estimator(estimator: Any) -> Subspace:
    """The orthogonal projection in the model's own coordinates, z = hA + b.

    With U a basis of its weights, it reads with AU and writes with A⁺ᵀU. After a scaler those are coef / scale and
    coef × scale.
    """
    transforms, final = _unwrapped(estimator)
    try:
        weights = np.atleast_2d(final.coef_.toarray() if hasattr(final.coef_, "toarray") else final.coef_)
    except AttributeError as error:
        raise InputError(
            f"This {type(final).__name__} has no coef_, so it is not fitted or not linear. Pass a fitted linear model, "
            "such as LogisticRegression, or the direction itself."
        ) from error
    if not weights.any():
        raise InputError(f"The weights of this {type(final).__name__} are all zero. Fit it with a smaller penalty.")
    basis = span(to_floats(weights).T, DEPENDENT * np.linalg.norm(weights, 2))  # [z, k]
    if not transforms:
        return Subspace(basis, basis)
    matrix = _as_a_matrix(transforms)  # [d, z]
    read = matrix @ basis
    write = np.linalg.pinv(matrix).T @ basis
    # Where z has more features than the state, only part of U can be written, and this makes a projection of that.
    return Subspace(read, write @ np.linalg.pinv(read.T @ write))


def _unwrapped(estimator: Any) -> tuple[list[Any], Any]:
    """The transforms in their order, and the last step, from within any searches and pipelines."""
    transforms = []
    while hasattr(estimator, "best_estimator_") or hasattr(estimator, "steps"):
        if hasattr(estimator, "best_estimator_"):
            estimator = estimator.best_estimator_
        else:
            *earlier, estimator = (step for _, step in estimator.steps)
            transforms += [step for step in earlier if step not in (None, "passthrough")]
    return transforms, estimator


def _as_a_matrix(transforms: list[Any]) -> Floats:
    """A, from what the transforms do to each axis. Points that are drawn at random show whether they are affine."""
    matrix = None
    for transform in transforms:
        name = type(transform).__name__
        try:
            width = transform.n_features_in_
            points = np.random.default_rng(0).normal(size=(8, width)) * np.geomspace(0.1, 100, 8)[:, None]
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # It may have been fitted on a frame, and miss the columns' names.
                mapped = to_floats(transform.transform(np.vstack([np.zeros(width), np.eye(width), points])))
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(
                f"The pipeline's {name} does not take a matrix of states ({first_line(error)}). Fit the pipeline on "
                "the states of one site, or pass the direction itself."
            ) from error
        offset, axes, images = mapped[0], mapped[1 : 1 + width], mapped[1 + width :]
        expected = points @ (axes - offset) + offset
        if not np.allclose(images, expected, rtol=1e-3, atol=1e-3 * abs(expected).mean()):
            raise InputError(
                f"The pipeline's {name} is not linear, so the pipeline has no one direction. Fit it with scalers and "
                "linear projections alone, or pass the direction itself."
            )
        matrix = axes - offset if matrix is None else matrix @ (axes - offset)
    assert matrix is not None
    return matrix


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
