"""The causal inner product (Park, Choe and Veitch 2023), and the geometry of categorical concepts under it.

The metric M is the unembedding's covariance. It acts differently on measurements (token vectors) and on interventions
(activations).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError
from claimcard.core.record import Record
from claimcard.network.tensors import finite_tensor

Space: TypeAlias = Literal["measurement", "intervention"]
MAX_CONDITION = 1e12
CHUNK_BYTES = 64 * 2**20


class Fit(Record):
    """How a metric was fitted.

    Attributes:
        population: The source of the tokens: `tokenizer`, `all columns` or `given`. `tokens` is their number.
        rank: The number of the covariance's eigenvalues above `rank_threshold`.
        condition_number: The condition number of M, the covariance plus `ridge` times the identity.
    """

    population: str
    tokens: int
    storage_dtype: str
    compute_dtype: str = "float64"
    rank: int
    rank_threshold: float
    condition_number: float
    most_condition: float = MAX_CONDITION
    ridge: float


def mean_and_covariance(rows: Tensor, population: Indices) -> tuple[Floats, Floats]:
    """Return the mean and population covariance of the selected rows, accumulated over chunks in float64."""
    step = max(CHUNK_BYTES // (8 * rows.shape[1]), 1)
    chunks = [torch.from_numpy(population[start : start + step]) for start in range(0, len(population), step)]
    with np.errstate(over="ignore", invalid="ignore"):
        mean = np.sum([rows[chunk].double().numpy().sum(0) for chunk in chunks], axis=0) / len(population)
        covariance = np.zeros((len(mean), len(mean)))
        for chunk in chunks:
            centred = rows[chunk].double().numpy()
            centred -= mean
            covariance += centred.T @ centred
    if not np.isfinite(covariance).all():
        raise InputError(
            "The unembedding contains NaN or infinite values, or its covariance overflows. Check the weights."
        )
    return mean, covariance / len(population)


class Metric:
    """Whitens a measurement g to M^(-1/2) g and an intervention h to M^(1/2) h, which preserves h·g.

    Every method accepts vectors `[..., d]`, broadcasts, and returns float64 on their device. Results are differentiable
    with respect to the vectors, but not the fitted weights.
    """

    def __init__(self, covariance: Floats, ridge: float, **provenance: Any) -> None:
        self._covariance = covariance
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        # Smaller eigenvalues are indistinguishable from rounding error.
        threshold = max(eigenvalues[-1], 0) * len(eigenvalues) * np.finfo(np.float64).eps
        rank = int((eigenvalues > threshold).sum())
        values = eigenvalues + ridge  # The eigenvalues of M, in ascending order.
        condition = values[-1] / values[0] if values[0] >= np.finfo(np.float64).tiny else math.inf
        if condition > MAX_CONDITION:
            raise InputError(
                f"The metric is singular or nearly so: the covariance has rank {rank} of {len(values)}, and with a "
                f"ridge of {ridge:g} the condition number is {condition:.3g}, above {MAX_CONDITION:g}. Use more "
                f"tokens, or regularise with a larger ridge, such as {1e-6 * (eigenvalues[-1] or 1):.1g}."
            )
        self.fit = Fit(**provenance, rank=rank, rank_threshold=threshold, condition_number=condition, ridge=ridge)
        self._root = torch.from_numpy(eigenvectors * values**0.5 @ eigenvectors.T)
        self._inverse_root = torch.from_numpy(eigenvectors * values**-0.5 @ eigenvectors.T)

    @property
    def d_model(self) -> int:
        """The width of an activation vector."""
        return len(self._covariance)

    @property
    def covariance(self) -> Tensor:
        """The covariance Σ of the token vectors, without the ridge."""
        return torch.tensor(self._covariance)

    @property
    def metric(self) -> Tensor:
        """The metric M = Σ + ridge · I."""
        return self.covariance + self.fit.ridge * torch.eye(self.d_model, dtype=torch.float64)

    def whiten_measurement(self, vectors: Any) -> Tensor:
        """Map measurements g to M^(-1/2) g.

        Args:
            vectors: Measurements, such as token vectors, `[..., d]`.

        Returns:
            The whitened vectors.

        Raises:
            InputError: If the vectors have the wrong width, or the input or result is not finite.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> geometry.whiten_measurement([1, 1]).tolist()
            [1.0, 0.5]
        """
        return self._map(vectors, self._inverse_root)

    def whiten_intervention(self, vectors: Any) -> Tensor:
        """Map interventions h to M^(1/2) h.

        Args:
            vectors: Interventions, such as activations, `[..., d]`.

        Returns:
            The whitened vectors.

        Raises:
            InputError: If the vectors have the wrong width, or the input or result is not finite.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> geometry.whiten_intervention([1, 1]).tolist()
            [1.0, 2.0]
        """
        return self._map(vectors, self._root)

    def unwhiten_measurement(self, vectors: Any) -> Tensor:
        """Undo `whiten_measurement`.

        Args:
            vectors: Whitened vectors, `[..., d]`.

        Returns:
            The measurements.

        Raises:
            InputError: If the vectors have the wrong width, or the input or result is not finite.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> geometry.unwhiten_measurement([1, 1]).tolist()
            [1.0, 2.0]
        """
        return self._map(vectors, self._root)

    def unwhiten_intervention(self, vectors: Any) -> Tensor:
        """Undo `whiten_intervention`.

        Args:
            vectors: Whitened vectors, `[..., d]`.

        Returns:
            The interventions.

        Raises:
            InputError: If the vectors have the wrong width, or the input or result is not finite.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> geometry.unwhiten_intervention([1, 1]).tolist()
            [1.0, 0.5]
        """
        return self._map(vectors, self._inverse_root)

    def whiten(self, vectors: Any, space: Space) -> Tensor:
        """Map measurements or interventions to the whitened space, where the inner product is Euclidean.

        Args:
            vectors: `[..., d]`.
            space: `measurement` for token vectors, or `intervention` for activations.

        Returns:
            The whitened vectors.

        Raises:
            InputError: If the space is unknown, or the vectors have the wrong width.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> geometry.whiten([1, 1], "measurement").tolist()
            [1.0, 0.5]
        """
        if space not in ("measurement", "intervention"):
            raise InputError(
                f"Unknown space {space!r}. Use 'measurement' (token vectors) or 'intervention' (activations)."
            )
        return self.whiten_measurement(vectors) if space == "measurement" else self.whiten_intervention(vectors)

    def inner_product(self, first: Any, second: Any, *, space: Space) -> Tensor:
        """Compute the causal inner product: gᵀM⁻¹g' for measurements, and hᵀMh' for interventions.

        Args:
            first: `[..., d]`.
            second: `[..., d]`, broadcastable with `first`.
            space: `measurement` for token vectors, or `intervention` for activations.

        Returns:
            `[...]`.

        Raises:
            InputError: If the shapes are incompatible, or the result overflows.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> float(geometry.inner_product([0, 1], [0, 1], space="intervention"))
            4.0
        """
        return _check_overflow(_dot(self.whiten(first, space), self.whiten(second, space)))

    def cosine(self, first: Any, second: Any, *, space: Space) -> Tensor:
        """Compute the cosine similarity under the causal inner product.

        Args:
            first: `[..., d]`.
            second: `[..., d]`, broadcastable with `first`.
            space: `measurement` for token vectors, or `intervention` for activations.

        Returns:
            `[...]`, from −1 to 1.

        Raises:
            InputError: If a vector is zero, or the shapes are incompatible.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> round(float(geometry.cosine([1, 2], [-1, 2], space="measurement")), 6) == 0
            True
        """
        # Normalise before whitening as well as after, so that the norms cannot overflow.
        first = self.whiten(unit_length(self.checked(first)), space)
        second = self.whiten(unit_length(self.checked(second)), space)
        return _dot(unit_length(first), unit_length(second)).clamp(-1, 1)

    def checked(self, vectors: Any) -> Tensor:
        """Validate vectors for this geometry, and convert them to float64.

        Args:
            vectors: `[..., d]`.

        Returns:
            The vectors, as a float64 tensor.

        Raises:
            InputError: If the vectors have the wrong width, or are complex or not finite.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> geometry.checked([1, 2]).dtype
            torch.float64
        """
        tensor = finite_tensor(vectors, "A vector")
        if tensor.shape[-1:] != (self.d_model,) or tensor.is_complex():
            raise InputError(f"The vectors have shape {list(tensor.shape)}. Pass real vectors [..., {self.d_model}].")
        return tensor.double()

    def _map(self, vectors: Any, matrix: Tensor) -> Tensor:
        vectors = self.checked(vectors)
        mapped = _check_overflow(vectors @ matrix.to(vectors.device))
        if bool((vectors.any(-1) & ~mapped.any(-1)).any()):
            raise InputError("A vector is too small to map: it underflows to zero in float64. Rescale it.")
        return mapped


def unit_length(vectors: Tensor) -> Tensor:
    """Normalise vectors to unit length, even if their squares would overflow or underflow."""
    largest = vectors.detach().abs().amax(-1, keepdim=True)
    if not bool(largest.all()):
        raise InputError("A zero vector has no direction, so its cosine is undefined. Remove it.")
    scaled = vectors / largest
    return scaled / scaled.norm(dim=-1, keepdim=True)


def _dot(first: Tensor, second: Tensor) -> Tensor:
    try:
        torch.broadcast_shapes(first.shape, second.shape)
    except RuntimeError as error:
        raise InputError(
            f"The shapes {list(first.shape)} and {list(second.shape)} do not broadcast. Add an axis."
        ) from error
    return torch.einsum("...d,...d->...", first, second)


def _check_overflow(values: Tensor) -> Tensor:
    if not bool(values.isfinite().all()):
        raise InputError("The result overflows float64. Rescale the vectors.")
    return values


@dataclass(frozen=True, eq=False)
class CategoricalGeometry:
    """The geometry of a set of vertices, whitened and centred. Duplicate and degenerate vertices are retained.

    Attributes:
        space: The space of the input vertices.
        labels: A name for each vertex.
        centroid: The mean vertex, in that space.
        centred: `[k, d]`, after whitening.
        singular_values: The singular values of `centred`.
        affine_rank: The number of dimensions that the vertices span about their mean.
        gram: `[k, k]`, the inner products of `centred`.
        distances: `[k, k]`, in the metric.
        cosines: `[k, k]`, about the centroid.
        angles: The corresponding angles, in radians.
        valid: `[k, k]`, false where a vertex lies at the centroid. `cosines` and `angles` are NaN there.
        distance_spread: The range of the distances between vertices, divided by their mean. NaN if all coincide.
        tolerance: The largest `distance_spread` of a regular simplex.
        rank_tolerance: Relative threshold below which a singular value is zero. It applies before whitening, which
            cannot change the rank but could magnify rounding error.

    Examples:
        >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
        >>> shape = geometry.categorical(geometry.token_vectors([0, 1, 2]), "measurement")
        >>> shape.is_simplex, shape.is_regular_simplex
        (True, False)
    """

    space: Space
    labels: tuple[str, ...]
    centroid: Tensor
    centred: Tensor
    singular_values: Tensor
    affine_rank: int
    gram: Tensor
    distances: Tensor
    cosines: Tensor
    angles: Tensor
    valid: Tensor
    distance_spread: float
    tolerance: float
    rank_tolerance: float

    @property
    def is_simplex(self) -> bool:
        """Whether the vertices are affinely independent."""
        return self.affine_rank == len(self.labels) - 1

    @property
    def is_regular_simplex(self) -> bool:
        """Whether the vertices form a simplex with equal pairwise distances."""
        return self.is_simplex and self.distance_spread <= self.tolerance


def categorical(
    metric: Metric,
    vertices: Any,
    space: Space,
    labels: Sequence[str] | None,
    tolerance: float,
    rank_tolerance: float | None,
) -> CategoricalGeometry:
    supplied = finite_tensor(vertices, "vertices").detach().cpu()
    if supplied.ndim != 2 or len(supplied) < 2 or (labels is not None and len(labels) != len(supplied)):
        raise InputError(
            f"vertices has shape {list(supplied.shape)}. Pass [k, d] with k of 2 or more, and either k labels or none."
        )
    if rank_tolerance is None:
        rank_tolerance = max(supplied.shape) * torch.finfo(supplied.dtype).eps
    if not (0 <= tolerance < float("inf") and 0 <= rank_tolerance < 1):
        raise InputError("A tolerance is negative or too large. Pass a small relative value, such as 1e-5.")
    points = metric.checked(supplied)
    # Offsets from one vertex avoid cancellation when the vertices are close together but far from the origin.
    offsets = _check_vertex_overflow(points - points[0])
    raw = _check_vertex_overflow(offsets - offsets.mean(0))
    centred = metric.whiten(raw, space)
    gram = _check_vertex_overflow(centred @ centred.T)
    distances = _check_vertex_overflow(
        torch.stack([metric.whiten(_check_vertex_overflow(points - point), space).norm(dim=1) for point in points])
    )

    # A vertex within rounding error of the centroid has no direction.
    scale = raw.abs().max()
    off_centre = raw.abs().amax(1) > 8 * len(raw) * torch.finfo(raw.dtype).eps * scale
    distinct = torch.stack([(points != point).any(1) for point in points])  # [k, k]
    should_be_positive = torch.cat([gram.diagonal()[off_centre], distances[distinct] ** 2])
    if bool((should_be_positive < torch.finfo(gram.dtype).tiny).any()):
        raise InputError("These vertices are too close together: their Gram matrix underflows float64. Rescale them.")
    directions = torch.full_like(centred, torch.nan)
    directions[off_centre] = unit_length(centred[off_centre])
    cosines = (directions @ directions.T).clamp(-1, 1)

    affine_rank = 0
    if scale:
        affine_rank = min(int(torch.linalg.matrix_rank(raw / scale, rtol=rank_tolerance)), len(raw) - 1)
    edges = distances[tuple(torch.triu_indices(len(raw), len(raw), 1))]
    return CategoricalGeometry(
        space=space,
        labels=tuple(map(str, range(len(raw)) if labels is None else labels)),
        centroid=points[0] + offsets.mean(0),
        centred=centred,
        singular_values=torch.linalg.svdvals(centred),
        affine_rank=affine_rank,
        gram=gram,
        distances=distances,
        cosines=cosines,
        angles=cosines.arccos(),
        valid=off_centre[:, None] & off_centre,
        distance_spread=float((edges.max() - edges.min()) / edges.mean()),
        tolerance=tolerance,
        rank_tolerance=rank_tolerance,
    )


def _check_vertex_overflow(values: Tensor) -> Tensor:
    if not bool(values.isfinite().all()):
        raise InputError("These vertices are too far apart: their Gram matrix overflows float64. Rescale them.")
    return values
