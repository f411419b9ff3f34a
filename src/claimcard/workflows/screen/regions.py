"""Mine the image regions and colours that change the decision when they are copied from another image.

Overlapping windows locate the peaks. Each is then shrunk, edge by edge, to the smallest region that keeps its effect.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices
from claimcard.data.images import PixelArray
from claimcard.workflows.screen.changes import (
    CHUNK_BYTES,
    Change,
    Kind,
    Pool,
    Proposals,
    bytes_per_pair,
    groups_of_couples,
    rowwise_maker,
)
from claimcard.workflows.screen.images import PixelFormat
from claimcard.workflows.screen.result import Region

WINDOWS = 7  # Per side of the image. Each window spans a quarter of the side.
MAX_REGIONS = 5
MAX_COUPLES, MIN_COUPLES = 24, 4
REGIONS_TRIED = 250  # An estimate, which determines how many couples the budget allows.
MAX_AREA = 1 / 8
MIN_RETAINED_EFFECT = 0.88  # The share of its effect that a region must retain as it shrinks.
MIN_PEAK = 0.1  # Relative to the strongest peak.
MARK_SAMPLE, MAX_MARK_PIXELS = 200, 400
MIN_MARK_PIXELS, MIN_MARKED_SHARE = 3, 0.05
SAME_COLOUR = 0.02
SAME_IMAGES = 0.9  # The Jaccard index of the sets of images in which two pixels have their repeated colours.


class RegionSearch:
    """Measures and caches the effect of exchanging a region between a few couples of mining rows."""

    def __init__(self, pool: Pool, pixel_format: PixelFormat, couples: Indices) -> None:
        self.pool = pool
        self.pixel_format = pixel_format
        self.rows = couples.ravel()
        self.donors = couples[:, ::-1].ravel()
        self.images = {row: pixel_format.read(pool.inputs.items[row]) for row in self.rows.tolist()}
        self.size: tuple[int, int] = pixel_format.read(pool.inputs.items[0]).shape[1:]
        self.stop_at = pool.evaluate.rows_run + 0.45 * pool.rows_left
        self._effects: dict[Region, float] = {}

    def effects(self, regions: list[Region]) -> Floats:
        """Return how far each region shifts the outputs towards the donors', or 0 if the budget does not cover it."""
        pool = self.pool
        new = [region for region in dict.fromkeys(regions) if region not in self._effects]
        chunk_size = max(CHUNK_BYTES // (bytes_per_pair(pool) * len(self.rows)), 1)
        before = pool.logits[self.rows]
        towards = (pool.logits[self.donors] - before) / pool.sigma
        for start in range(0, len(new), chunk_size):
            chunk = new[start : start + chunk_size]
            if pool.evaluate.rows_run + len(chunk) * len(self.rows) > self.stop_at:
                break
            items = [
                self._transplanted(region, *couple)
                for region in chunk
                for couple in zip(self.rows.tolist(), self.donors.tolist(), strict=True)
            ]
            logits = pool.outputs.logits(pool.evaluate(pool.inputs.from_items(items)).scores)
            for region, after in zip(chunk, np.split(logits, len(chunk)), strict=True):
                along = ((after - before) / pool.sigma * towards).sum() / max((towards**2).sum(), 1e-30)
                flips = (pool.outputs.decisions(before) != pool.outputs.decisions(after)).any(1)
                self._effects[region] = float(along + flips.mean()) / 2
        return np.array([self._effects.get(region, 0.0) for region in regions])

    def _transplanted(self, region: Region, row: int, donor: int) -> Any:
        return self.pixel_format.write(
            transplant(self.images[row], self.images[donor], region, self.size), self.pool.inputs.items[row]
        )


def transplant(pixels: PixelArray, donor: PixelArray, region: Region, size: tuple[int, int]) -> PixelArray:
    """Copy a region from `donor` into the image. `region` refers to an image of `size`, and is scaled to others."""
    height, width = pixels.shape[1:]
    rows = slice(region.top * height // size[0], -(-region.bottom * height // size[0]))
    columns = slice(region.left * width // size[1], -(-region.right * width // size[1]))
    result = pixels.copy()
    result[:, rows, columns] = _resize_like(donor, pixels)[:, rows, columns]
    return result


def _resize_like(donor: PixelArray, pixels: PixelArray) -> PixelArray:
    if donor.shape[1:] != pixels.shape[1:]:
        size = pixels.shape[2], pixels.shape[1]
        donor = np.array([Image.fromarray(channel).resize(size, Image.Resampling.BILINEAR) for channel in donor])
    return donor if len(donor) == len(pixels) else np.broadcast_to(donor.mean(0), pixels.shape)


def recolour(pixels: PixelArray, donor: PixelArray) -> PixelArray:
    """Give the image the donor's colour cast and tint, by replacing each channel's linear fit on the grey level."""

    def fitted(source: PixelArray, grey: PixelArray) -> PixelArray:
        own_grey = source.mean(0)
        centred = own_grey - own_grey.mean()
        colour = source - own_grey
        slope = (colour * centred).mean((1, 2), keepdims=True) / (np.square(centred).mean() + 1e-8)
        return colour.mean((1, 2), keepdims=True) + slope * (grey - own_grey.mean())

    grey = pixels.mean(0)
    return pixels - fitted(pixels, grey) + fitted(donor, grey)


def mine_regions(pool: Pool, pixel_format: PixelFormat) -> Proposals:
    count = min(MAX_COUPLES, int(0.45 * pool.rows_left) // (2 * REGIONS_TRIED))
    couples = pool.couples(pool.mining, by_decision=True)[:count]
    if len(couples) < MIN_COUPLES:
        return Proposals(not_tried={"places in the image": "the search needs a larger budget or more rows"})
    search = RegionSearch(pool, pixel_format, couples)
    regions: list[Region] = []
    with progress.stage("Mining image regions"):
        windows = _windows(*search.size)
        effects = search.effects(windows)
        for index in np.argsort(-effects, kind="stable"):
            is_peak = effects[index] > max(MIN_PEAK * effects.max(), 0)
            if len(regions) < MAX_REGIONS and is_peak and not any(_overlap(windows[index], other) for other in regions):
                regions.append(_shrink(search, _grow(search, _shrink(search, windows[index]), regions)))
                progress.advance(len(regions) / MAX_REGIONS)
    changes = [_region_change(pool, pixel_format, region, search.size, regions) for region in regions]
    if all(len(pixels) == 3 for pixels in search.images.values()):
        description = "Two images exchange their overall colours, and keep their shapes."
        changes.append(
            _exchange_change(pool, pixel_format, "the images' own colour cast", description, "category", recolour)
        )
    return Proposals(changes, {"other places": f"the {len(regions)} with the largest estimated effect were tested"})


def _windows(height: int, width: int) -> list[Region]:
    rows, columns = (np.linspace(0, side, WINDOWS + 2).round().astype(int).tolist() for side in (height, width))
    return [Region(rows[i], columns[j], rows[i + 2], columns[j + 2]) for i in range(WINDOWS) for j in range(WINDOWS)]


def _overlap(first: Region, second: Region) -> bool:
    shares_rows = max(first.top, second.top) < min(first.bottom, second.bottom)
    return shares_rows and max(first.left, second.left) < min(first.right, second.right)


def _with_an_edge_moved(region: Region, size: tuple[int, int], parts: int) -> Iterator[Region]:
    """Yield the region with each edge in turn moved inward by 1/`parts` of the image, or outward if negative."""
    for edge, inward in enumerate((1, 1, -1, -1)):
        step = max(round(size[edge % 2] / abs(parts)), 1) * (1 if parts > 0 else -1)
        edges = list(region)
        edges[edge] = min(max(edges[edge] + inward * step, 0), size[edge % 2])
        moved = Region(*edges)
        if moved != region and moved.top < moved.bottom and moved.left < moved.right:
            yield moved


def _shrink(search: RegionSearch, region: Region) -> Region:
    (full_effect,) = search.effects([region])
    for parts in (12, 28):
        while smaller := list(_with_an_edge_moved(region, search.size, parts)):
            effects = search.effects(smaller)
            if effects.max() < MIN_RETAINED_EFFECT * full_effect or full_effect <= 0:
                break
            # If several edges can move without loss of effect, move them together to save forward passes.
            lossless = [
                candidate for candidate, effect in zip(smaller, effects, strict=True) if effect >= 0.98 * full_effect
            ]
            region = smaller[int(effects.argmax())]
            if len(lossless) > 1:
                edges = np.array(lossless)
                together = Region(*edges[:, :2].max(0).tolist(), *edges[:, 2:].min(0).tolist())
                is_nonempty = together.top < together.bottom and together.left < together.right
                if is_nonempty and search.effects([together])[0] >= MIN_RETAINED_EFFECT * full_effect:
                    region = together
    return region


def _grow(search: RegionSearch, region: Region, mined: list[Region]) -> Region:
    """Grow the region while its effect rises at least 0.4 times as fast as its area. A mark may exceed its window."""
    largest = MAX_AREA * search.size[0] * search.size[1]
    while True:
        larger = [grown for grown in _with_an_edge_moved(region, search.size, -12) if grown.area <= largest]
        larger = [grown for grown in larger if not any(_overlap(grown, other) for other in mined)]
        current, *effects = search.effects([region, *larger])
        if not larger or current <= 0:
            return region
        gains = [
            (effect / current - 1) / (grown.area / region.area - 1)
            for grown, effect in zip(larger, effects, strict=True)
        ]
        if max(gains) < 0.4:
            return region
        region = larger[int(np.argmax(gains))]


def _holds_a_mark(pool: Pool, pixel_format: PixelFormat, region: Region, size: tuple[int, int]) -> bool:
    """Whether several of the region's pixels have a fixed colour, other than the background's, in the same images."""
    patches, corners = [], []
    for row in pool.mining[:MARK_SAMPLE].tolist():
        grey = _resize_like(pixel_format.read(pool.inputs.items[row]).mean(0, keepdims=True), np.empty((1, *size)))[0]
        patches.append(grey[region.top : region.bottom, region.left : region.right].ravel())
        corners.append(grey[[0, 0, -1, -1], [0, -1, 0, -1]])
    values = np.array(patches)[:, :: 1 + len(patches[0]) // MAX_MARK_PIXELS].T  # [pixels, images]
    is_foreground = abs(values - np.median(corners)) > 2 * SAME_COLOUR
    is_same = (abs(values[:, :, None] - values[:, None]) < SAME_COLOUR) & is_foreground[:, :, None]
    marked = 1.0 * is_same[np.arange(len(values)), is_same.sum(2).argmax(1)]
    marked = marked[(marked.mean(1) >= MIN_MARKED_SHARE) & (marked.mean(1) <= 1 - MIN_MARKED_SHARE)]
    marked = marked[marked.sum(1) >= MIN_COUPLES]
    both = marked @ marked.T
    either = marked.sum(1)[:, None] + marked.sum(1) - both
    return bool((both >= SAME_IMAGES * either).sum(1).max(initial=0) >= MIN_MARK_PIXELS)


def _region_change(
    pool: Pool, pixel_format: PixelFormat, region: Region, size: tuple[int, int], mined: list[Region]
) -> Change:
    height = region.bottom - region.top
    width = region.right - region.left
    corners = pool.rng(f"placebo {region}").integers([size[0] - height + 1, size[1] - width + 1], size=(200, 2))
    others = [Region(top, left, top + height, left + width) for top, left in corners.tolist()]
    others = [other for other in others if not any(_overlap(other, mined_region) for mined_region in mined)]

    def placebo(pixels: PixelArray, donor: PixelArray, row: int) -> PixelArray:
        return transplant(pixels, donor, others[row % len(others)], size)

    return _exchange_change(
        pool,
        pixel_format,
        f"the place at rows {region.top} to {region.bottom - 1}, columns {region.left} to {region.right - 1}",
        "Two images exchange this region. Other regions of the same size are the placebo.",
        "form" if _holds_a_mark(pool, pixel_format, region, size) else "content",
        lambda pixels, donor: transplant(pixels, donor, region, size),
        placebo if others else None,
        region,
    )


def _exchange_change(
    pool: Pool,
    pixel_format: PixelFormat,
    name: str,
    description: str,
    kind: Kind,
    edit: Callable[[PixelArray, PixelArray], PixelArray],
    placebo: Callable[[PixelArray, PixelArray, int], PixelArray] | None = None,
    region: Region | None = None,
) -> Change:
    couples = pool.couples(pool.confirming, by_decision=True)
    partner = dict(zip(couples.ravel().tolist(), couples[:, ::-1].ravel().tolist(), strict=True))
    is_ordered = len(pool.outputs.tested) == 1
    higher = set(couples[:, 1].tolist()) if is_ordered else set()

    @lru_cache(maxsize=2)
    def donor_of(row: int) -> PixelArray:
        return pixel_format.read(pool.inputs.items[partner[row]])

    def pair_of(item: Any, row: int) -> tuple[Any, Any]:
        pixels = pixel_format.read(item)
        changed = pixel_format.write(edit(pixels, _resize_like(donor_of(row), pixels)), item)
        return (changed, item) if row in higher else (item, changed)

    def twin_of(item: Any, row: int) -> Any:
        assert placebo is not None
        return pixel_format.write(placebo(pixel_format.read(item), donor_of(row), row), item)

    def differs(row: int) -> bool:
        first, second = map(pixel_format.read, pair_of(pool.inputs.items[row], row))
        return not np.allclose(first, second, atol=1e-3)

    # Drop the couples whose images the exchange does not change.
    touched = np.array([differs(row) for row in couples[:, 0].tolist()], dtype=bool)
    return Change(
        name=name,
        source="mined",
        description=description,
        values=("as at a low score", "as at a top score") if is_ordered else ("as given", "from another image"),
        rows=couples[touched].ravel(),
        make=rowwise_maker(pool, pair_of, twin_of if placebo else None),
        occurs=float(touched.mean()) if len(touched) else 0.0,
        kind=kind,
        group=groups_of_couples(pool, couples[touched]),
        cost=3 if placebo else 1,
        region=region,
    )
