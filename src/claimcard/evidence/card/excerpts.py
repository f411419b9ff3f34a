"""A card's most affected examples with the differences marked, in full and shortened for the first page."""

import os
import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import zip_longest

from rich.cells import cell_len, set_cell_size
from scipy.special import expit

from claimcard.core.errors import printable
from claimcard.data.words import split_segments
from claimcard.evidence.card.card import ClaimCard
from claimcard.evidence.measurements import Affected
from claimcard.evidence.verdict.counts import format_value
from claimcard.report.document import Example, Pieces, Version, amount, clipped, number

FIRST_PAGE_EXAMPLES = 2
TEXT_WIDTH = 110
LEAD_IN = 35  # How much of that width may precede the first difference.
REPLY_WIDTH = 60
_DECIMAL = re.compile(r"(?<!\d)(\d+\.\d+)")
_NEXT_CELL = re.compile(r", (?=[^,=]+=)")


def full_example(card: ClaimCard, affected: Affected) -> Example:
    first, second = affected.values
    scores = f"{number(affected.before)} → {number(affected.after)}"
    logits = "" if card.output_kind == "value" else f" (logit {scores})"
    title = f"{affected.id}, {format_value(first)} → {format_value(second)}: {_outcome(card, affected)}{logits}."
    return Example(title, _versions(affected, mark_differences(affected.inputs), affected.replies))


def short_examples(card: ClaimCard) -> list[Example]:
    """Return the examples for the first page. Unpaired examples come from internal edits, so they are omitted."""
    distinct: list[Affected] = []
    for example in card.most_affected if card.design == "paired" else ():
        # Skip an example that repeats an earlier one's pair or inputs.
        if not any(example.id == other.id or (example.inputs and example.inputs == other.inputs) for other in distinct):
            distinct.append(example)
    examples = []
    for affected in distinct[:FIRST_PAGE_EXAMPLES]:
        first, second = map(format_value, affected.values)
        title = (
            f"{clipped(affected.id, 24).replace('pair', 'Pair', 1)}, {first} → {second}: {_outcome(card, affected)}."
        )
        texts = list(map(excerpt, _table_row(affected.inputs) or mark_differences(affected.inputs)))
        replies = [clipped(reply.strip(), REPLY_WIDTH) for reply in affected.replies]
        examples.append(Example(title, _versions(affected, texts, replies)))
    return examples


def _versions(affected: Affected, texts: Sequence[Pieces], replies: Sequence[str]) -> list[Version]:
    versions = []
    for value, text, image, reply in zip_longest(affected.values, texts, affected.images, replies):
        if text or image or reply is not None:
            versions.append(Version(text or (), image or "", clipped(str(value), 20) if image else "", reply))
    return versions


def mark_differences(texts: Sequence[str]) -> list[Pieces]:
    """Split each of a pair's texts into segments, each flagged if it differs from the other text."""
    if len(texts) != 2:
        return [[(text, False)] for text in texts]
    first, second = map(_segments, texts)
    # `SequenceMatcher` ignores common words in a long, repetitive text, so the common suffix is removed first.
    shared = len(os.path.commonprefix([first[::-1], second[::-1]]))  # noqa: RUF071
    ending = [("".join(first[len(first) - shared :]), False)] if shared else []
    steps = SequenceMatcher(None, first[: len(first) - shared], second[: len(second) - shared]).get_opcodes()
    return [
        [("".join(first[a:b]), kind != "equal") for kind, a, b, _, _ in steps if a < b] + ending,
        [("".join(second[a:b]), kind != "equal") for kind, _, _, a, b in steps if a < b] + ending,
    ]


def _segments(text: str) -> list[str]:
    """Split a text into words, spaces and punctuation, keeping decimal numbers whole."""
    parts = enumerate(_DECIMAL.split(text))
    return [segment for index, part in parts if part for segment in ([part] if index % 2 else split_segments(part))]


def _table_row(versions: list[str]) -> list[Pieces] | None:
    """Split rows such as `age=39, sex=Female` into changed and unchanged columns. Returns None for other texts."""
    if len(versions) != 2:
        return None
    first, second = ([cell.partition("=") for cell in _NEXT_CELL.split(text)] for text in versions)
    same_columns = [name for name, _, _ in first] == [name for name, _, _ in second]
    if len(first) < 2 or not same_columns or not all(sign for _, sign, _ in first):
        return None
    changed: list[tuple[str, bool]] = []
    unchanged = []
    for (name, _, before), (_, _, after) in zip(first, second, strict=True):
        if before == after:
            unchanged.append(f"{name}={before}")
        else:
            changed += [(f"{'; ' if changed else ''}{name}: ", False), (f"{before} → {after}", True)]
    return [changed, [(f"Unchanged: {', '.join(unchanged)}", False)]] if unchanged else [changed]


def _outcome(card: ClaimCard, affected: Affected) -> str:
    if affected.flipped and affected.answers and affected.answers[0] != affected.answers[1]:
        before, after = map(repr, affected.answers)
        return f"the answer changes from {before} to {after}"
    output = affected.output
    if len(card.outputs) == 2 and output and output not in card.outputs:
        # Two exclusive classes are tested as one logit difference, which gives the probability of the second.
        output = card.outputs[1].strip()
    of_output = f" of {output!r}" if output and len(card.outputs) > 1 else ""
    if card.output_kind == "value":
        what = "judge's score" if affected.replies else "output"
        change = f"the {what} goes from {amount(affected.before)} to {amount(affected.after)}"
    elif affected.output or len(card.outputs) <= 2:
        change = (
            f"the probability{of_output} goes from {_probability(affected.before)} to {_probability(affected.after)}"
        )
    else:
        change = "the score changes"
    if affected.flipped:
        return f"the decision changes, as {change}"
    has_decisions = card.output_kind != "value" or (card.decisions and not card.decisions.percentile)
    return change if not has_decisions else f"the decision stays, and {change}"


def _probability(logit: float) -> str:
    probability = float(expit(logit))
    if probability < 0.0001:
        return "under 0.01%"
    if probability > 0.9999:
        return "over 99.99%"
    return f"{probability:.1%}" if 0.01 < probability < 0.99 else f"{probability:.2%}"


def excerpt(pieces: Pieces) -> Pieces:
    """Shorten a long text to the part around its first difference, marking omissions with an ellipsis."""
    pieces = [(printable(text), differs) for text, differs in pieces]
    excess = sum(cell_len(text) for text, _ in pieces) - TEXT_WIDTH
    if excess <= 0:
        return pieces
    opening, differs = pieces[0]
    if len(pieces) > 1 and not differs and cell_len(opening) > LEAD_IN:
        lead_in = max(LEAD_IN, cell_len(opening) - excess - 1)
        pieces[0] = ("…" + set_cell_size(opening[::-1], lead_in).rstrip()[::-1], False)
    clipped_pieces: list[tuple[str, bool]] = []
    room = TEXT_WIDTH
    for text, differs in pieces:
        if cell_len(text) > room:
            return [*clipped_pieces, (set_cell_size(text, room).rstrip(), differs), ("…", False)]
        clipped_pieces.append((text, differs))
        room -= cell_len(text)
    return clipped_pieces
