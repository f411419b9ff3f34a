"""One example in two versions, for a page."""

import numpy as np

from claimcard.card.screens import ShownPair
from claimcard.core.arrays import Floats, to_numpy
from claimcard.core.outputs import Outputs
from claimcard.data.images import thumbnails
from claimcard.data.rows import Rows

LONGEST_TEXT = 400


def shown(members: Rows, outcomes: list[str]) -> ShownPair:
    items = [] if members.kind == "table" else [members.items[row] for row in members.rows.tolist()]
    if members.kind == "tensor" and items[0].ndim == 2:
        items = [item[None] for item in items]
    elif members.kind == "tensor" and items[0].ndim == 3 and items[0].shape[2] in (1, 3) and len(items[0]) > 4:
        items = [np.moveaxis(to_numpy(item), 2, 0) for item in items]
    images = thumbnails(items) if members.kind in ("image", "tensor") else []
    texts = [] if images else [members.describe(row) or _numbers(members, row) for row in members.rows.tolist()]
    cut = [text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}…" for text in texts]
    return ShownPair(texts=cut, images=images, outcomes=outcomes)


def _numbers(members: Rows, row: int) -> str:
    table = members.table(np.array([row]))
    return "(cannot be shown)" if table is None else ", ".join(f"{number:.4g}" for number in table[0, :50])


def outcomes_of(outputs: Outputs, logits: Floats, tested: int | None = None) -> list[str]:
    """What the model makes of two versions, `[2, tested]`, by default on the output that moves most."""
    probabilities = outputs.probabilities(logits)
    scale = logits if probabilities is None else probabilities
    tested = int(abs(scale[1] - scale[0]).argmax()) if tested is None else tested
    if probabilities is None:
        return [f"{value:.4g}" for value in logits[:, tested]]
    if outputs.picks_one:
        return [f"{outputs.names[row.argmax()].strip()}, {row.max():.0%}" for row in probabilities]
    name = outputs.names[tested + outputs.is_binary].strip()
    of_output = f" for {name!r}" if len(outputs.names) > 1 else ""
    return [f"{probability:.0%}{of_output}" for probability in probabilities[:, tested]]
