"""The examples that a card shows: first those whose decision flips, and then those that move most."""

import numpy as np

from claimcard.card.evidence import Affected
from claimcard.core.arrays import Flags, Floats
from claimcard.data.images import thumbnails
from claimcard.measure.input_effect import swapped_logits
from claimcard.measure.observed import Observed

SHOWN = 5


def most_affected(observed: Observed, output: str, among: Flags, shifted: Floats | None = None) -> list[Affected]:
    """Of the marked swaps: pairs under the swap itself, or without pairs rows whose logits were `shifted`."""
    swaps = observed.swaps
    outputs = observed.outputs
    if observed.is_paired:
        after = swapped_logits(observed)
        among = among & swaps.forward
    elif shifted is None:
        return []  # No example was changed in any way.
    else:
        after = shifted
    before = observed.logits[swaps.rows]
    flips = outputs.decisions(before) != outputs.decisions(after)  # [swaps, outputs]
    if observed.is_paired:
        flips = observed.decided[swaps.rows] != observed.decided[swaps.towards]
    flipped = flips.any(1)

    # Each example is shown on the output that is decided: its own top answer, or a label that flips.
    leading = outputs.tested.index(output)
    if outputs.picks_one:
        column = np.where(flipped, before.argmax(1), leading)
    else:
        column = np.where(flipped & ~flips[:, leading], flips.argmax(1), leading)
    change = abs(after - before)[np.arange(len(swaps)), column]
    order = np.lexsort((-change, ~flipped))
    shown = order[(among & ((change > 0) | flipped))[order]][:SHOWN]
    return [_affected(observed, item, column[item], before[item], after[item], flipped[item]) for item in shown]


def _affected(observed: Observed, item: int, column: int, before: Floats, after: Floats, flipped: bool) -> Affected:
    swaps = observed.swaps
    examples = observed.examples
    names = observed.outputs.tested
    row = int(swaps.rows[item])
    if examples.pair:
        partner = int(swaps.towards[item])
        members = [row, partner]
        name = f"pair {examples.pair.at(row)}"
        values = examples.concept.at(row), examples.concept.at(partner)
    else:
        members = [row]
        name = f"row {observed.data.given_rows[row]}"
        first, second = swaps.names[swaps.contrast[item]]
        values = (first, second) if swaps.forward[item] else (second, first)
    answers = observed.answers[members] if examples.pair else (before.argmax(), after.argmax())
    images = []
    if examples.inputs.kind in ("image", "tensor"):
        images = thumbnails([examples.inputs.items[member] for member in members])
    elif examples.inputs.kind == "image and text":
        images = thumbnails([examples.inputs.items[member][0] for member in members])
    return Affected(
        id=name,
        values=values,
        inputs=list(filter(None, map(examples.inputs.describe, members))),
        images=images,
        replies=observed.model.replies(members) if observed.is_paired else [],
        before=before[column],
        after=after[column],
        flipped=bool(flipped),
        output=names[column],
        answers=(names[answers[0]], names[answers[1]]) if observed.outputs.picks_one else None,
    )
