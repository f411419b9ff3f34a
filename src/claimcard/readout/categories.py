"""The shape that the vertices of a category make."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from claimcard.core.errors import InputError
from claimcard.core.tensors import finite_tensor
from claimcard.readout.metric import Metric, Space, unit


@dataclass(frozen=True, eq=False)
class CategoricalGeometry:
    """Vertices, whitened and centred on their mean. Duplicate and degenerate ones are kept.

    Attributes:
        space: The space that the vertices came in.
        labels: A name for each vertex.
        centroid: The mean vertex, in that space.
        centred: `[k, d]`, after whitening.
        singular_values: Those of `centred`.
        affine_rank: The number of dimensions that the vertices span about their mean.
        gram: `[k, k]`, the inner products of `centred`.
        distances: `[k, k]`, in the metric.
        cosines: `[k, k]`, about the centroid.
        angles: The same, in radians.
        valid: `[k, k]`, false where a vertex lies at the centroid. `cosines` and `angles` are NaN there.
        distance_spread: The range of the distances between vertices, over their mean. NaN if they all coincide.
        tolerance: The largest `distance_spread` of a regular simplex.
        rank_tolerance: The relative size below which a singular value does not count. Whitening cannot change the rank,
            and could magnify rounding, so it applies to the vertices as given.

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
        """Whether they are also equally far apart."""
        return self.is_simplex and self.distance_spread <= self.tolerance


def categorical(
    metric: Metric,
    vertices: Any,
    space: Space,
    labels: Sequence[str] | None,
    tolerance: float,
    rank_tolerance: float | None,
) -> CategoricalGeometry:
    given = finite_tensor(vertices, "vertices").detach().cpu()
    if given.ndim != 2 or len(given) < 2 or (labels is not None and len(labels) != len(given)):
        raise InputError(
            f"vertices is {list(given.shape)}. Pass [k, d] with k of 2 or more, and a label for each or none."
        )
    if rank_tolerance is None:
        rank_tolerance = max(given.shape) * torch.finfo(given.dtype).eps
    if not (0 <= tolerance < float("inf") and 0 <= rank_tolerance < 1):
        raise InputError("A tolerance is negative or too large. Give small relative numbers, such as 1e-5.")
    points = metric.checked(given)
    # Offsets from one vertex are exact where the vertices lie close together, far from the origin.
    offsets = _finite(points - points[0])
    raw = _finite(offsets - offsets.mean(0))
    centred = metric.whiten(raw, space)
    gram = _finite(centred @ centred.T)
    distances = _finite(torch.stack([metric.whiten(_finite(points - point), space).norm(dim=1) for point in points]))

    # A vertex within rounding of the centroid has no direction.
    scale = raw.abs().max()
    apart = raw.abs().amax(1) > 8 * len(raw) * torch.finfo(raw.dtype).eps * scale
    distinct = torch.stack([(points != point).any(1) for point in points])  # [k, k]
    should_be_positive = torch.cat([gram.diagonal()[apart], distances[distinct] ** 2])
    if bool((should_be_positive < torch.finfo(gram.dtype).tiny).any()):
        raise InputError("These vertices differ, by too little for their Gram matrix to hold in float64. Rescale them.")
    directions = torch.full_like(centred, torch.nan)
    directions[apart] = unit(centred[apart])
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
        valid=apart[:, None] & apart,
        distance_spread=float((edges.max() - edges.min()) / edges.mean()),
        tolerance=tolerance,
        rank_tolerance=rank_tolerance,
    )


def _finite(values: Tensor) -> Tensor:
    if not bool(values.isfinite().all()):
        raise InputError("These vertices lie too far apart for their Gram matrix to hold in float64. Rescale them.")
    return values
