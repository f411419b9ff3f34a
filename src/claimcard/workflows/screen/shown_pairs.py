"""The example pairs that screen and repair reports show."""

from collections.abc import Sequence

import numpy as np

from claimcard.core.arrays import Floats, to_numpy
from claimcard.core.record import Record
from claimcard.data.images import thumbnails
from claimcard.data.rows import Rows
from claimcard.evidence.card.excerpts import excerpt, mark_differences
from claimcard.model.outputs import Outputs
from claimcard.report.document import (
    Version,
    clipped,
)

MAX_TEXT_LENGTH = 400


class ShownPair(Record):
    """Two versions of one example, as texts or base64 PNG thumbnails, with the model's output for each."""

    texts: list[str]
    images: list[str]
    outcomes: list[str]


def pair_versions(pair: ShownPair, captions: Sequence[str], is_short: bool = False) -> list[Version]:
    """Return both versions of a pair for a report, each captioned with the model's output."""
    texts = mark_differences(pair.texts)
    versions = []
    for index, outcome in enumerate(pair.outcomes):
        caption = f"{clipped(captions[index]) if is_short else captions[index]}: {outcome}"
        if pair.images:
            versions.append(Version(image=pair.images[index], caption=caption))
        else:
            versions.append(Version(excerpt(texts[index]) if is_short else texts[index], caption=caption))
    return versions


def build_shown_pair(members: Rows, outcomes: list[str]) -> ShownPair:
    items = [] if members.kind == "table" else [members.items[row] for row in members.rows.tolist()]
    if members.kind == "tensor" and items[0].ndim == 2:
        items = [item[None] for item in items]
    elif members.kind == "tensor" and items[0].ndim == 3 and items[0].shape[2] in (1, 3) and len(items[0]) > 4:
        items = [np.moveaxis(to_numpy(item), 2, 0) for item in items]
    images = thumbnails(items) if members.kind in ("image", "tensor") else []
    texts = [] if images else [members.describe(row) or _format_numbers(members, row) for row in members.rows.tolist()]
    shortened = [text if len(text) <= MAX_TEXT_LENGTH else f"{text[:MAX_TEXT_LENGTH]}…" for text in texts]
    return ShownPair(texts=shortened, images=images, outcomes=outcomes)


def _format_numbers(members: Rows, row: int) -> str:
    table = members.table(np.array([row]))
    return "(cannot be shown)" if table is None else ", ".join(f"{number:.4g}" for number in table[0, :50])


def describe_outputs(outputs: Outputs, logits: Floats, tested: int | None = None) -> list[str]:
    """Describe the output for two versions, from logits `[2, tested]`. The default is the most changed output."""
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
