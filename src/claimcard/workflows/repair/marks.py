"""Move the mark that a set of image pairs differ in, to the other places where the original model responds to it.

Pairs usually have a mark in one place, while the model may have learned it in many.
"""

from dataclasses import dataclass, replace

import numpy as np

from claimcard.core.arrays import Flags, Indices, to_floats
from claimcard.data.examples import Examples
from claimcard.data.images import PixelArray
from claimcard.data.rows import Rows
from claimcard.evidence.error_rates import true_values
from claimcard.model.outputs import Outputs
from claimcard.workflows.repair.samples import FIT, InputSet
from claimcard.workflows.screen.images import PixelFormat
from claimcard.workflows.screen.regions import MAX_AREA
from claimcard.workflows.screen.result import Region

SAME_PIXEL = 1e-3
PROBED_PAIRS = 8
ABOVE_NOISE = 1.5
MAX_COMPARED_IMAGES = 600
MAX_STANDARD_ERRORS = 2.5
MAX_CORRELATION_WITH_SCORE = 0.3  # The score also follows the noise in the places where a mark was learned.
MIN_RESPONSE, MIN_MEDIAN_RESPONSE = 0.4, 0.1  # As shares of the response to the mark in its own place.


def changed_regions(inputs: Rows, pair: Indices, pixel_format: PixelFormat) -> list[Region | None]:
    """Return the smallest region that holds each pair's differences, or None if its members differ in size."""
    regions: list[Region | None] = []
    for rows in np.split(np.argsort(pair, kind="stable"), np.cumsum(np.bincount(pair))[:-1]):
        members = [pixel_format.read(inputs.items[row]) for row in rows.tolist()]
        is_aligned = len({pixels.shape for pixels in members}) == 1
        ys, xs = np.nonzero(np.ptp(members, axis=0).max(0) > SAME_PIXEL) if is_aligned else (np.empty(0),) * 2
        regions.append(Region(int(ys.min()), int(xs.min()), int(ys.max()) + 1, int(xs.max()) + 1) if len(ys) else None)
    return regions


@dataclass(frozen=True, eq=False)
class MovedMarks:
    """A mark that can be redrawn elsewhere.

    Attributes:
        members: For each pair, its row without the mark and its row with it.
        regions: Each pair's mark.
        places: Centres for the mark, `[places, 2]`, as fractions of the image's height and width.
        spacing: The distance between neighbouring places, in the same unit.
    """

    given: InputSet
    pixel_format: PixelFormat
    members: Indices
    regions: list[Region | None]
    places: PixelArray
    spacing: PixelArray

    def drawn(self, pair: int, place: PixelArray) -> object:
        """Return the pair's unmarked image, with its mark centred at `place`."""
        region = self.regions[pair]
        assert region is not None
        item = self.given.inputs.items[int(self.members[pair, 0])]
        plain, marked = (self.pixel_format.read(self.given.inputs.items[int(row)]) for row in self.members[pair])
        source = np.s_[:, region.top : region.bottom, region.left : region.right]
        size = np.array(marked[source].shape[1:])
        top, left = np.clip(np.round(place * plain.shape[1:] - size / 2), 0, plain.shape[1:] - size).astype(int)
        target = np.s_[:, top : top + size[0], left : left + size[1]]
        is_mark = abs(marked[source] - plain[source]).max(0) > SAME_PIXEL
        moved = plain.copy()
        moved[target] = np.where(is_mark, marked[source], plain[target])
        return self.pixel_format.write(moved, item)

    def pairs_in(self, part: int) -> Indices:
        return np.flatnonzero((self.given.part[self.members[:, 0]] == part) & np.array(list(map(bool, self.regions))))

    def examples(self, part: int, copies: int, name: str, rng: np.random.Generator) -> Examples:
        """Pair each unmarked image of a split with `copies` images that have its mark near one of the places."""
        given = self.given
        pairs = np.tile(self.pairs_in(part), copies)
        places = rng.choice(self.places, len(pairs)) + self.spacing * rng.uniform(-0.5, 0.5, (len(pairs), 2))
        items = []
        for pair, place in zip(pairs.tolist(), places, strict=True):
            items += [given.inputs.items[int(self.members[pair, 0])], self.drawn(pair, place)]
        rows = self.members[pairs].ravel()
        label = given.label and given.label.cells(rows)
        values = ["without the mark", "with the mark"] * len(pairs)
        pair_ids = np.arange(len(rows)) // 2
        return Examples(given.inputs.from_items(items), values, label, pair_ids, given.group[rows], name=name)


def find_moved_marks(given: InputSet, outputs: Outputs, max_places: int) -> MovedMarks | None:
    """Return the mark with its other places, or None if the pairs have no mark or the original ignores it elsewhere."""
    pixel_format = PixelFormat.of(given.inputs)
    if pixel_format is None or given.value is None or given.value.max() > 1:
        return None
    regions = changed_regions(given.inputs, given.pair, pixel_format)
    members = np.lexsort([given.value, given.pair]).reshape(-1, 2)
    marks = MovedMarks(given, pixel_format, members, regions, np.empty(0), np.empty(0))
    probed = marks.pairs_in(FIT)[:PROBED_PAIRS]
    if not len(probed):
        return None
    contrast = np.zeros(2)
    boxes = []
    for pair in probed.tolist():
        top, left, bottom, right = regions[pair] or (0, 0, 0, 0)
        images = np.array([pixel_format.read(given.inputs.items[int(row)]) for row in members[pair]])
        contrast += abs(images[:, :, top:bottom, left:right] - np.median(images)).mean((1, 2, 3))
        boxes.append(np.array([bottom - top, right - left]) / images.shape[2:])
    size = np.median(boxes, axis=0)
    if size.prod() > MAX_AREA:
        return None
    members = members[:, ::-1] if contrast[0] > contrast[1] else members  # The mark is what stands out.

    counts = np.minimum(np.ceil(2 / size) - 1, np.sqrt(max_places)).astype(int)
    axes = [np.linspace(side / 2, 1 - side / 2, count) for side, count in zip(size, counts, strict=True)]
    places = np.stack(np.meshgrid(*axes, indexing="ij"), axis=2).reshape(-1, 2)
    spacing = (1 - size) / np.maximum(counts - 1, 1)
    places = places[~_overlaps_a_mark(places, size, regions, images.shape[2:])]
    places = places[~_shows_the_task(given, outputs, members[marks.pairs_in(FIT), 0], places, size, pixel_format)]
    if not len(places):
        return None

    marks = MovedMarks(given, pixel_format, members, regions, places, spacing)
    plain, marked = (outputs.logits(given.raw(members[probed, side])) for side in (0, 1))
    items = [marks.drawn(pair, place) for place in places for pair in probed.tolist()]
    moved = outputs.logits(to_floats(given.original.predict(given.inputs.from_items(items))))
    own_effect = (marked - plain).mean(0)
    responses = (moved.reshape(len(places), len(probed), -1) - plain).mean(1) @ own_effect
    responses /= max(own_effect @ own_effect, 1e-30)
    # A model that is merely sensitive to any change responds in both directions, and a learned mark only in one.
    is_one_way = np.median(responses) > MIN_MEDIAN_RESPONSE or responses.max() > -ABOVE_NOISE * responses.min()
    is_active = responses > MIN_RESPONSE
    return replace(marks, places=places[is_active]) if is_one_way and is_active.any() else None


def _shows_the_task(
    given: InputSet, outputs: Outputs, rows: Indices, places: PixelArray, size: PixelArray, pixel_format: PixelFormat
) -> Flags:
    """Mark the places whose content predicts the answer in unmarked images. A mark there would cover the evidence."""
    rows = rows[:MAX_COMPARED_IMAGES]
    truth = true_values(outputs, given.label)
    if truth is None:
        answers, limit = outputs.logits(given.raw(rows)), MAX_CORRELATION_WITH_SCORE
    else:
        answers = truth[rows, None] if outputs.kind == "value" else truth[rows, None] == np.unique(truth[rows])
        limit = MAX_STANDARD_ERRORS / np.sqrt(len(rows))
    brightness = np.zeros((len(rows), len(places)))
    for index, row in enumerate(rows.tolist()):
        grey = pixel_format.read(given.inputs.items[row]).mean(0)
        starts, ends = (np.round((places + side * size / 2) * grey.shape).astype(int) for side in (-1, 1))
        brightness[index] = [
            grey[a : max(c, a + 1), b : max(d, b + 1)].mean() for a, b, c, d in np.hstack([starts, ends])
        ]
    first, second = ((each - each.mean(0)) / np.maximum(each.std(0), 1e-9) for each in (brightness, 1.0 * answers))
    return abs(first.T @ second / len(rows)).max(1) > limit


def _overlaps_a_mark(
    places: PixelArray, size: PixelArray, regions: list[Region | None], shape: tuple[int, ...]
) -> Flags:
    edges = np.array(list(set(filter(None, regions)))).reshape(-1, 2, 2) / shape  # [regions, start and end, axis]
    starts, ends = (places - size / 2 + 1e-6)[:, None], (places + size / 2 - 1e-6)[:, None]
    return ((starts < edges[:, 1]) & (ends > edges[:, 0])).all(2).any(1)
