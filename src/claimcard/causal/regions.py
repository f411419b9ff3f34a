"""Dividing a site's positions into a few regions that mean the same in every text, or in every image."""

import math

import numpy as np

from claimcard.causal.study import Study
from claimcard.core.arrays import Indices
from claimcard.models.taps import Tap

TOKENS = ["first token", "before", "the difference", "next token", "after", "last token"]
REGIONS = [
    "class token",
    *(f"{row} {column}" for row in ("top", "middle", "bottom") for column in ("left", "centre", "right")),
]


def region_names(study: Study) -> list[str]:
    return TOKENS if study.session.encoded.tokens else REGIONS


def regions_at(study: Study, tap: Tap, rows: Indices) -> Indices | None:
    """`[rows, positions]`: each position's region, or -1 past a text's end. None where the site has no regions."""
    encoded = study.session.encoded
    if encoded.tokens:
        return _token_regions(study, tap, rows)
    return _image_regions(tap, len(rows)) if len(set(encoded.shapes[rows])) == 1 else None


def _token_regions(study: Study, tap: Tap, rows: Indices) -> Indices | None:
    """`[rows, longest]`: each token's region, placed by where its own text differs from its partner's."""
    encoded = study.session.encoded
    if (
        not tap.is_sequence
        or tap.positions != study.session.survey.tokens
        or tap.site.path in encoded.decoder_paths | encoded.non_text_paths
    ):
        return None
    index, length = np.arange(encoded.longest), np.array([[encoded.length(row)] for row in rows])
    start, stop = encoded.spans[rows].T[..., None]
    cases = [
        index >= length,
        (index >= start) & (index < stop),
        index == length - 1,
        index == 0,
        index < start,
        index == stop,
    ]
    return np.select(np.broadcast_arrays(*cases), [-1, 2, 5, 0, 1, 3], default=4)


def _image_regions(tap: Tap, rows: int) -> Indices | None:
    """`[rows, positions]`: a 3 × 3 grid over a feature map, or over the patches that follow any class tokens."""
    layout = tap.layout
    grid = [size for axis, size in enumerate(tap.seen.shape) if axis not in (layout.batch_axis, layout.feature_axis)]
    if tap.is_sequence and tap.positions >= 4:
        grid = [math.isqrt(tap.positions)] * 2
    if len(grid) != 2 or tap.positions < 4:
        return None
    down, across = (((np.arange(size) + 0.5) * 3 // size).astype(np.intp) for size in grid)
    cells = (1 + 3 * down[:, None] + across).ravel()
    return np.tile(np.pad(cells, (tap.positions - len(cells), 0)), (rows, 1))
