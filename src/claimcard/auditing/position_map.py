"""Where in a text or an image the effect travels: a paired patch of one region at a time, at each site."""

import math
from dataclasses import replace

import numpy as np

from claimcard.auditing.card import PositionMap
from claimcard.causal.study import Study
from claimcard.core import progress
from claimcard.core.arrays import Indices
from claimcard.core.edits import Patch
from claimcard.core.stats import stream
from claimcard.models.taps import Tap

TOKENS = ["first token", "before", "the difference", "next token", "after", "last token"]
REGIONS = [
    "class token",
    *(f"{row} {column}" for row in ("top", "middle", "bottom") for column in ("left", "centre", "right")),
]
TEXT_PAIRS, IMAGE_PAIRS = 16, 8


def position_map(study: Study, output: str) -> PositionMap | None:
    """None without pairs, or where no site has positions."""
    encoded, is_text = study.session.encoded, study.session.encoded.tokens is not None
    if study.design != "paired":
        return None
    moves = study.moves.take(study.moves.sample(TEXT_PAIRS if is_text else IMAGE_PAIRS, stream(study.seed, "map")))
    names, edits = TOKENS if is_text else REGIONS, {}
    for site in dict.fromkeys(replace(site, position="all") for site in study.sites):
        tap = study.session.tap(site)
        regions = _token_regions(study, tap, moves.rows) if is_text else _image_regions(tap, len(moves))
        if regions is not None and (is_text or len(set(encoded.shapes[moves.rows])) == 1):
            for region in np.unique(regions[regions >= 0]).tolist():
                edits[str(replace(site, position=None)), region] = Patch(
                    site, donors=moves.towards, dose=regions == region
                )
    if not edits:
        return None
    column = study.outputs.tested.index(output)
    with progress.stage("Mapping positions"):
        changes = study.changes(list(edits.values()), moves.rows)[..., column] / study.baseline.sigma[0, column]
    sizes = dict(zip(edits, np.sqrt((changes**2).mean(1)).tolist(), strict=True))
    sites, regions_used = list(dict.fromkeys(site for site, _ in edits)), sorted({region for _, region in edits})
    return PositionMap(
        sites=sites,
        regions=[names[region] for region in regions_used],
        effects=[[sizes.get((site, region)) for region in regions_used] for site in sites],
        pairs=len(moves) // 2,
    )


def _token_regions(study: Study, tap: Tap, rows: Indices) -> Indices | None:
    """`[rows, longest]`: each token's region, placed by where its own text differs from its partner's."""
    encoded = study.session.encoded
    if not tap.is_sequence or tap.positions != study.session.survey.tokens:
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
