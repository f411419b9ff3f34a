"""Parsing the `candidate` option: a fitting method, the user's own subspaces, or several sources to compare.

The user's own subspace may be given as a vector, or as a fitted linear scikit-learn model or pipeline.
"""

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

VECTOR, LINEAR_MODEL = "vector", "linear_model"
RANK_TOLERANCE = 1e-3  # The rows of softmax weights sum to zero only up to the solver's tolerance.

DEFAULT_FIT = "mean_shift"


def _is_vector(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, Real) for item in value)
    return isinstance(value, Tensor) or (hasattr(value, "__array__") and not hasattr(value, "fit"))


def as_subspace(value: Any) -> Subspace:
    if isinstance(value, Subspace):
        return value
    if _is_vector(value):
        return _from_vector(value).marked(VECTOR)
    if hasattr(value, "fit"):
        return _from_estimator(value).marked(LINEAR_MODEL)
    raise InputError(
        f"A {type(value).__name__} cannot be used as a candidate. Pass the name of a source, a vector, a fitted linear "
        "scikit-learn model or pipeline, or a Subspace."
    )


def _from_vector(value: Any) -> Subspace:
    vector = finite_tensor(value if isinstance(value, Tensor) else np.asarray(value), "candidate").detach().squeeze()
    if vector.ndim > 1:
        raise InputError(
            f"The candidate has shape {list(vector.shape)}, so its directions could be its rows or its columns. Pass "
            "one vector, or Subspace.orthogonal(matrix) with a direction in each column."
        )
    if not vector.any():
        raise InputError("The candidate vector is all zeros, so it has no direction. Check how it was computed.")
    return Subspace.orthogonal(vector.reshape(-1))


def _from_estimator(estimator: Any) -> Subspace:
    """Return the orthogonal projection onto an estimator's weights in its own feature space, z = hA + b.

    If U is a basis of the weights, the subspace reads with AU and writes with A⁺ᵀU. After a scaler, these are coef /
    scale and coef × scale.
    """
    transforms, final = _unwrap_estimator(estimator)
    try:
        weights = np.atleast_2d(final.coef_.toarray() if hasattr(final.coef_, "toarray") else final.coef_)
    except AttributeError as error:
        raise InputError(
            f"This {type(final).__name__} has no coef_, so it is not fitted or not linear. Pass a fitted linear model, "
            "such as LogisticRegression, or the direction itself."
        ) from error
    if not weights.any():
        raise InputError(f"The weights of this {type(final).__name__} are all zero. Fit it with a smaller penalty.")
    basis = span(to_floats(weights).T, RANK_TOLERANCE * np.linalg.norm(weights, 2))  # [z, k]
    if basis.shape[1] == 1 and weights[-1] @ basis[:, 0] < 0:  # Point to the last class, as the estimator does.
        basis = -basis
    if not transforms:
        return Subspace(basis, basis)
    matrix = _linear_map(transforms)  # [d, z]
    read = matrix @ basis
    write = np.linalg.pinv(matrix).T @ basis
    # If z has more features than the activations, only part of U can be written. Rescale so that it is a projection.
    return Subspace(read, write @ np.linalg.pinv(read.T @ write))


def _unwrap_estimator(estimator: Any) -> tuple[list[Any], Any]:
    """Unwrap hyperparameter searches and pipelines, and return the transforms in order and the final estimator."""
    transforms = []
    while hasattr(estimator, "best_estimator_") or hasattr(estimator, "steps"):
        if hasattr(estimator, "best_estimator_"):
            estimator = estimator.best_estimator_
        else:
            *earlier, estimator = (step for _, step in estimator.steps)
            transforms += [step for step in earlier if step not in (None, "passthrough")]
    return transforms, estimator


def _linear_map(transforms: list[Any]) -> Floats:
    """Recover the matrix A by transforming each basis vector. Random points verify that the transforms are affine."""
    matrix = None
    for transform in transforms:
        name = type(transform).__name__
        try:
            width = transform.n_features_in_
            points = np.random.default_rng(0).normal(size=(8, width)) * np.geomspace(0.1, 100, 8)[:, None]
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # A transform fitted on a data frame warns about missing column names.
                mapped = to_floats(transform.transform(np.vstack([np.zeros(width), np.eye(width), points])))
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(
                f"The pipeline's {name} does not accept a matrix of activations ({first_line(error)}). Fit the "
                "pipeline on the activations of one site, or pass the direction itself."
            ) from error
        offset, axes, images = mapped[0], mapped[1 : 1 + width], mapped[1 + width :]
        expected = points @ (axes - offset) + offset
        if not np.allclose(images, expected, rtol=1e-3, atol=1e-3 * abs(expected).mean()):
            raise InputError(
                f"The pipeline's {name} is not linear, so the pipeline has no single direction. Use only scalers and "
                "linear projections, or pass the direction itself."
            )
        matrix = axes - offset if matrix is None else matrix @ (axes - offset)
    assert matrix is not None
    return matrix


@dataclass(frozen=True, eq=False)
class Request:
    """The parsed `candidate` option.

    Attributes:
        method: The source to use at sites without a supplied subspace.
        given: The subspaces that the user supplied, by site.
        rank: The preferred rank of a fitted candidate.
        rivals: The sources and subspaces to compare at the best site.
        autoencoder: The autoencoder for the `features` source.
    """

    method: str = DEFAULT_FIT
    given: Mapping[Site, Subspace] = field(default_factory=dict)
    rank: int | None = None
    rivals: Sequence[str | Subspace] = ()
    autoencoder: SparseAutoencoder | None = None

    @property
    def fit(self) -> str:
        """The closed-form fit to use for second subspaces, other sites and shuffled-label controls."""
        return self.method if self.method in FITS else DEFAULT_FIT

    def source(self, site: Site) -> str | Subspace:
        return self.given.get(site, self.method)


def parse_request(candidate: Any, sites: Sequence[Site] | None) -> Request:
    """Parse the `candidate` option, in any of its forms."""
    is_list = isinstance(candidate, list | tuple) and not _is_vector(candidate)
    listed = [_load_candidate(item) for item in (candidate if is_list else [candidate])]
    if len(listed) != 1 or isinstance(listed[0], SparseAutoencoder):
        return _comparison_request(listed, sites)
    (only,) = listed
    if isinstance(only, str):
        # Sources other than closed-form fits return candidates of several ranks, which must be compared.
        return Request(method=only) if only in FITS else _comparison_request(listed, sites)
    return Request(given=_supplied_subspaces(only, sites))


def _load_candidate(item: Any) -> Any:
    """Convert one item to a source name, an autoencoder, a subspace, or a mapping from sites to subspaces."""
    if isinstance(item, Path) and item.suffix.lower() == ".npy":
        return as_subspace(read_array(item))
    if isinstance(item, Path):
        return SparseAutoencoder.load(item) if item.is_dir() else Subspace.load(item)
    if isinstance(item, Mapping):
        return {site: as_subspace(value) for site, value in item.items()}
    return item if isinstance(item, str | SparseAutoencoder) else as_subspace(item)


def _supplied_subspaces(candidate: Any, sites: Sequence[Site] | None) -> dict[Site, Subspace]:
    if isinstance(candidate, Subspace) and candidate.origin and candidate.origin.site:
        fitted_site = Site.parse(candidate.origin.site)
        if sites is None or fitted_site in sites:
            return {fitted_site: candidate}
    return by_site(candidate, sites, "candidate")


def _comparison_request(listed: list[Any], sites: Sequence[Site] | None) -> Request:
    """Build a request that compares sources. The first supplied subspace, or else closed-form fit, sets the site."""
    autoencoders = [item for item in listed if isinstance(item, SparseAutoencoder)]
    are_known_kinds = all(isinstance(item, str | Subspace | SparseAutoencoder) for item in listed)
    if not (listed and are_known_kinds) or len(autoencoders) > 1:
        raise InputError("List the candidates as names of sources, directions, and at most one SparseAutoencoder.")
    if autoencoders and len(sites or ()) != 1:
        raise InputError("An autoencoder belongs to one site. Name only that site (--site).")
    rivals = list(dict.fromkeys("features" if item in autoencoders else item for item in listed))
    supplied = [source for source in rivals if isinstance(source, Subspace)]
    fits = [source for source in rivals if source in FITS]
    initial = [*supplied, *fits, DEFAULT_FIT][0]
    return replace(parse_request(initial, sites), rivals=rivals, autoencoder=autoencoders[0] if autoencoders else None)


def by_site(value: Any, sites: Sequence[Site] | None, name: str) -> dict[Site, Any]:
    """Return an option as a mapping from sites. A single value applies to all the named sites."""
    if isinstance(value, Mapping):
        return {Site.parse(site): item for site, item in value.items()}
    if not sites:
        raise InputError(f"This {name} needs a site. Name the site (--site), or pass {name}={{site: ...}}.")
    return dict.fromkeys(sites, value)
