"""Mining what moves the decision when it is transplanted from another image: a place, or the colours.

Overlapping windows find the peaks. Each is then narrowed, edge by edge, to the smallest region that keeps its effect.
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
    BYTES_AT_ONCE,
    Change,
    Pool,
    Proposals,
    bytes_of_a_pair,
    groups_of_couples,
    one_by_one,
)
from claimcard.workflows.screen.images import Pixels
from claimcard.workflows.screen.result import Region

WINDOWS = 7  # Along each side. Each is a quarter of the side.
MOST_PLACES = 3
MOST_COUPLES, FEWEST_COUPLES = 24, 4
REGIONS_TRIED = 250  # About, which sets how many couples the budget pays for.
LARGEST_AREA = 1 / 8
KEPT_EFFECT = 0.88
WEAKEST_PEAK = 0.1  # Of the strongest.


class Search:
    """The effect of transplanting each region between a few couples of the mining rows."""

    def __init__(self, pool: Pool, form: Pixels, couples: Indices) -> None:
        self.pool = pool
        self.form = form
        self.rows = couples.ravel()
        self.donors = couples[:, ::-1].ravel()
        self.images = {row: form.read(pool.inputs.items[row]) for row in self.rows.tolist()}
        self.size: tuple[int, int] = form.read(pool.inputs.items[0]).shape[1:]
        self.stop_at = pool.ask.rows_run + 0.45 * pool.rows_left
        self._effects: dict[Region, float] = {}

    def effects(self, regions: list[Region]) -> Floats:
        """How far the outputs move towards the donors'. A region that the budget does not cover gets none."""
        pool = self.pool
        new = [region for region in dict.fromkeys(regions) if region not in self._effects]
        at_once = max(BYTES_AT_ONCE // (bytes_of_a_pair(pool) * len(self.rows)), 1)
        own = pool.logits[self.rows]
        towards = (pool.logits[self.donors] - own) / pool.sigma
        for start in range(0, len(new), at_once):
            part = new[start : start + at_once]
            if pool.ask.rows_run + len(part) * len(self.rows) > self.stop_at:
                break
            items = [
                self._transplanted(region, *couple)
                for region in part
                for couple in zip(self.rows.tolist(), self.donors.tolist(), strict=True)
            ]
            logits = pool.outputs.logits(pool.ask(pool.inputs.of_the_same_kind(items)).scores)
            for region, after in zip(part, np.split(logits, len(part)), strict=True):
                along = ((after - own) / pool.sigma * towards).sum() / max((towards**2).sum(), 1e-30)
                flips = (pool.outputs.decisions(own) != pool.outputs.decisions(after)).any(1)
                self._effects[region] = float(along + flips.mean()) / 2
        return np.array([self._effects.get(region, 0.0) for region in regions])

    def _transplanted(self, region: Region, row: int, donor: int) -> Any:
        return self.form.write(
            transplant(self.images[row], self.images[donor], region, self.size), self.pool.inputs.items[row]
        )


def transplant(pixels: PixelArray, donor: PixelArray, region: Region, size: tuple[int, int]) -> PixelArray:
    """`region` is in an image of this `size`, and is scaled to any other."""
    height, width = pixels.shape[1:]
    rows = slice(region.top * height // size[0], -(-region.bottom * height // size[0]))
    columns = slice(region.left * width // size[1], -(-region.right * width // size[1]))
    result = pixels.copy()
    result[:, rows, columns] = _in_shape_of(donor, pixels)[:, rows, columns]
    return result


def _in_shape_of(donor: PixelArray, pixels: PixelArray) -> PixelArray:
    if donor.shape[1:] != pixels.shape[1:]:
        size = pixels.shape[2], pixels.shape[1]
        donor = np.array([Image.fromarray(channel).resize(size, Image.Resampling.BILINEAR) for channel in donor])
    return donor if len(donor) == len(pixels) else np.broadcast_to(donor.mean(0), pixels.shape)


def recoloured(pixels: PixelArray, donor: PixelArray) -> PixelArray:
    """The image with the donor's cast and tint: each channel's line of best fit on the grey image is exchanged."""

    def fitted(source: PixelArray, grey: PixelArray) -> PixelArray:
        own_grey = source.mean(0)
        centred = own_grey - own_grey.mean()
        colour = source - own_grey
        slope = (colour * centred).mean((1, 2), keepdims=True) / (np.square(centred).mean() + 1e-8)
        return colour.mean((1, 2), keepdims=True) + slope * (grey - own_grey.mean())

    grey = pixels.mean(0)
    return pixels - fitted(pixels, grey) + fitted(donor, grey)


def mined_places(pool: Pool, form: Pixels) -> Proposals:
    count = min(MOST_COUPLES, int(0.45 * pool.rows_left) // (2 * REGIONS_TRIED))
    couples = pool.couples(pool.mining, by_decision=True)[:count]
    if len(couples) < FEWEST_COUPLES:
        return Proposals(not_tried={"places in the image": "the budget or the rows are too few to search for them"})
    search = Search(pool, form, couples)
    regions: list[Region] = []
    with progress.stage("Mining places"):
        windows = _windows(*search.size)
        effects = search.effects(windows)
        for index in np.argsort(-effects, kind="stable"):
            is_peak = effects[index] > max(WEAKEST_PEAK * effects.max(), 0)
            if len(regions) < MOST_PLACES and is_peak and not any(_overlap(windows[index], other) for other in regions):
                regions.append(_narrowed(search, _widened(search, _narrowed(search, windows[index]), regions)))
                progress.advance(len(regions) / MOST_PLACES)
    changes = [_place(pool, form, region, search.size, regions) for region in regions]
    if all(len(pixels) == 3 for pixels in search.images.values()):
        description = "Two images exchange their overall colours, and keep their shapes."
        changes.append(_exchange(pool, form, "the images' own colour cast", description, recoloured))
    return Proposals(changes, {"other places": f"the {len(regions)} that seemed to matter most were tested"})


def _windows(height: int, width: int) -> list[Region]:
    rows, columns = (np.linspace(0, side, WINDOWS + 2).round().astype(int).tolist() for side in (height, width))
    return [Region(rows[i], columns[j], rows[i + 2], columns[j + 2]) for i in range(WINDOWS) for j in range(WINDOWS)]


def _area(region: Region) -> int:
    return (region.bottom - region.top) * (region.right - region.left)


def _overlap(first: Region, second: Region) -> bool:
    shares_rows = max(first.top, second.top) < min(first.bottom, second.bottom)
    return shares_rows and max(first.left, second.left) < min(first.right, second.right)


def _with_an_edge_moved(region: Region, size: tuple[int, int], parts: int) -> Iterator[Region]:
    """Each edge in turn, inward by one of so many parts of the image's side, or outward if that is negative."""
    for edge, inward in enumerate((1, 1, -1, -1)):
        step = max(round(size[edge % 2] / abs(parts)), 1) * (1 if parts > 0 else -1)
        edges = list(region)
        edges[edge] = min(max(edges[edge] + inward * step, 0), size[edge % 2])
        moved = Region(*edges)
        if moved != region and moved.top < moved.bottom and moved.left < moved.right:
            yield moved


def _narrowed(search: Search, region: Region) -> Region:
    (whole,) = search.effects([region])
    for parts in (12, 28):
        while smaller := list(_with_an_edge_moved(region, search.size, parts)):
            effects = search.effects(smaller)
            if effects.max() < KEPT_EFFECT * whole or whole <= 0:
                break
            # Where several edges can move at no cost, all of them do, which saves passes.
            free = [each for each, effect in zip(smaller, effects, strict=True) if effect >= 0.98 * whole]
            region = smaller[int(effects.argmax())]
            if len(free) > 1:
                edges = np.array(free)
                together = Region(*edges[:, :2].max(0).tolist(), *edges[:, 2:].min(0).tolist())
                has_room = together.top < together.bottom and together.left < together.right
                if has_room and search.effects([together])[0] >= KEPT_EFFECT * whole:
                    region = together
    return region


def _widened(search: Search, region: Region, taken: list[Region]) -> Region:
    """A mark may reach past its window. The region grows while its effect grows at least half as fast as its area."""
    largest = LARGEST_AREA * search.size[0] * search.size[1]
    while True:
        larger = [each for each in _with_an_edge_moved(region, search.size, -12) if _area(each) <= largest]
        larger = [each for each in larger if not any(_overlap(each, other) for other in taken)]
        now, *effects = search.effects([region, *larger])
        if not larger or now <= 0:
            return region
        returns = [
            (effect / now - 1) / (_area(each) / _area(region) - 1) for each, effect in zip(larger, effects, strict=True)
        ]
        if max(returns) < 0.4:
            return region
        region = larger[int(np.argmax(returns))]


def _place(pool: Pool, form: Pixels, region: Region, size: tuple[int, int], mined: list[Region]) -> Change:
    height = region.bottom - region.top
    width = region.right - region.left
    corners = pool.rng(f"placebo {region}").integers([size[0] - height + 1, size[1] - width + 1], size=(200, 2))
    others = [Region(top, left, top + height, left + width) for top, left in corners.tolist()]
    others = [other for other in others if not any(_overlap(other, each) for each in mined)]

    def elsewhere(pixels: PixelArray, donor: PixelArray, row: int) -> PixelArray:
        return transplant(pixels, donor, others[row % len(others)], size)

    return _exchange(
        pool,
        form,
        f"the place at rows {region.top} to {region.bottom - 1}, columns {region.left} to {region.right - 1}",
        "Two images exchange what they have there. Other places of that size are the placebo.",
        lambda pixels, donor: transplant(pixels, donor, region, size),
        elsewhere if others else None,
        region,
    )


def _exchange(
    pool: Pool,
    form: Pixels,
    name: str,
    description: str,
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
        return form.read(pool.inputs.items[partner[row]])

    def pair_of(item: Any, row: int) -> tuple[Any, Any]:
        pixels = form.read(item)
        changed = form.write(edit(pixels, _in_shape_of(donor_of(row), pixels)), item)
        return (changed, item) if row in higher else (item, changed)

    def twin_of(item: Any, row: int) -> Any:
        assert placebo is not None
        return form.write(placebo(form.read(item), donor_of(row), row), item)

    def differs(row: int) -> bool:
        first, second = map(form.read, pair_of(pool.inputs.items[row], row))
        return not np.allclose(first, second, atol=1e-3)

    # Couples that are alike there make no pair.
    touched = np.array([differs(row) for row in couples[:, 0].tolist()], dtype=bool)
    return Change(
        name=name,
        source="mined",
        description=description,
        values=("as at a low score", "as at a top score") if is_ordered else ("as given", "from another image"),
        rows=couples[touched].ravel(),
        make=one_by_one(pool, pair_of, twin_of if placebo else None),
        occurs=float(touched.mean()) if len(touched) else 0.0,
        group=groups_of_couples(pool, couples[touched]),
        cost=3 if placebo else 1,
        region=region,
    )
