"""The examples that a card shows: first those whose decision flips, and then those that move most."""

import numpy as np

from claimcard.auditing.evidence import Affected
from claimcard.causal.paired import PairedStudy
from claimcard.causal.study import Study
from claimcard.core.arrays import Flags, Floats
from claimcard.data.images import thumbnails

SHOWN = 5


def most_affected(study: Study, output: str, among: Flags) -> list[Affected]:
    """Of the marked moves: pairs under the swap, or without pairs rows under the strongest site's shift."""
    moves, outputs = study.moves, study.outputs
    if isinstance(study, PairedStudy):
        after, among = study.swapped, among & moves.forward
    else:
        after = study.site_changes[int(np.argmax([study.site_effect(site).r for site in study.sites]))].after
    before = study.baseline.logits[moves.rows]
    flips = outputs.decisions(before) != outputs.decisions(after)
    # Each example is shown on the output that is decided: its own top answer, or a label that flips.
    column = np.full(len(moves), outputs.tested.index(output))
    if outputs.picks_one:
        column = np.where(flips[:, 0], before.argmax(1), column)
    else:
        column = np.where(flips.any(1) & ~flips[:, column[0]], flips.argmax(1), column)
    change = abs(after - before)[np.arange(len(moves)), column]
    order = np.lexsort((-change, ~flips.any(1)))
    shown = order[(among & (change > 0))[order]][:SHOWN]
    return [_affected(study, item, column[item], before[item], after[item], flips[item].any()) for item in shown]


def _affected(study: Study, item: int, column: int, before: Floats, after: Floats, flipped: bool) -> Affected:
    moves, examples, names = study.moves, study.examples, study.outputs.tested
    row, towards = int(moves.rows[item]), int(moves.towards[item])
    if examples.pair:
        members, name = [row, towards], f"pair {examples.pair.at(row)}"
        values = examples.concept.at(row), examples.concept.at(towards)
    else:
        members, name = [row], f"row {study.given_rows[row]}"
        first, second = moves.names[moves.contrast[item]]
        values = (first, second) if moves.forward[item] else (second, first)
    images = []
    if examples.inputs.kind in ("image", "tensor", "image and text"):
        inputs = [examples.inputs.items[member] for member in members]
        images = thumbnails([each[0] if isinstance(each, tuple) else each for each in inputs])
    return Affected(
        id=name,
        values=values,
        inputs=[text for member in members if (text := examples.inputs.describe(member))],
        images=images,
        before=before[column],
        after=after[column],
        flipped=bool(flipped),
        output=names[column],
        answers=(names[before.argmax()], names[after.argmax()]) if study.outputs.picks_one else None,
    )
