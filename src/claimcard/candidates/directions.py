"""The user's own direction as a subspace: from a vector, or from a fitted linear scikit-learn model or pipeline."""

import warnings
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from claimcard.core.arrays import Floats, to_floats
from claimcard.core.errors import InputError, first_line
from claimcard.core.subspace import Subspace
from claimcard.core.tensors import finite_tensor
from claimcard.geometry.fits import span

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
