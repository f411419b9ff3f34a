"""Dividing a site's positions into a few regions that mean the same in every text, or in every image."""

import math

import numpy as np

from claimcard.core.arrays import Indices
from claimcard.core.site import Site
from claimcard.models.anatomy import Anatomy

TEXT_REGIONS = ["first token", "before", "the difference", "next token", "after", "last token"]
IMAGE_REGIONS = [
    "class token",
    *("top left", "top centre", "top right"),
    *("middle left", "middle centre", "middle right"),
    *("bottom left", "bottom centre", "bottom right"),
]
PAST_THE_END = -1


def region_names(model: Anatomy) -> list[str]:
    return TEXT_REGIONS if model.inputs.tokens else IMAGE_REGIONS


def regions_at(model: Anatomy, site: Site, rows: Indices) -> Indices | None:
    """`[rows, positions]`: each position's region. None where the site has no regions."""
    if model.inputs.tokens:
        return _text_regions(model, rows) if model.has_a_state_for_each_token(site) else None
    has_one_size = len(set(model.inputs.shapes[rows])) == 1
    return _image_regions(model, site, len(rows)) if has_one_size else None


def _text_regions(model: Anatomy, rows: Indices) -> Indices:
    """Each token is placed by where its own text differs from its partner's."""
    token = np.arange(model.inputs.longest)
    length = np.array([[model.inputs.length(row)] for row in rows])
    start, stop = model.inputs.spans[rows].T[..., None]
    # The first condition that holds names the region.
    conditions = {
        "the difference": (token >= start) & (token < stop),
        "last token": token == length - 1,
        "first token": token == 0,
        "before": token < start,
        "next token": token == stop,
    }
    numbers = [TEXT_REGIONS.index(name) for name in conditions]
    regions = np.select(np.broadcast_arrays(*conditions.values()), numbers, default=TEXT_REGIONS.index("after"))
    return np.where(token < length, regions, PAST_THE_END)


def _image_regions(model: Anatomy, site: Site, rows: int) -> Indices | None:
    """A 3 × 3 grid over a feature map, or over the patches that follow any class tokens."""
    point = model.at(site)
    other_axes = (point.layout.batch_axis, point.layout.feature_axis)
    grid = [size for axis, size in enumerate(point.info.shape) if axis not in other_axes]
    if point.is_sequence:
        grid = [math.isqrt(point.positions)] * 2
    if len(grid) != 2 or point.positions < 4:
        return None
    height, width = grid
    third_down = ((np.arange(height) + 0.5) * 3 // height).astype(np.intp)
    third_across = ((np.arange(width) + 0.5) * 3 // width).astype(np.intp)
    cells = (1 + 3 * third_down[:, None] + third_across).ravel()
    class_tokens = point.positions - len(cells)
    return np.tile(np.pad(cells, (class_tokens, 0)), (rows, 1))
