"""The examples of the first page: short, with the change marked."""

import re
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from scipy.special import expit

from claimcard.card.card import ClaimCard
from claimcard.card.evidence import Affected
from claimcard.core.text import printable
from claimcard.report import tables
from claimcard.report.signing import words

SHOWN = 2
TEXT_WIDTH = 110
REPLY_WIDTH = 60
LEAD_IN = 35  # The part of that which may come before the first change.

_NEXT_CELL = re.compile(r", (?=[^,=]+=)")

Pieces = list[tuple[str, bool]]


@dataclass(frozen=True)
class Example:
    """`texts` are in pieces, each with whether it differs from the other version. `images` have their captions."""

    title: str
    texts: list[Pieces]
    images: list[tuple[str, str]]
    captions: list[str]
    replies: list[str]


def examples(card: ClaimCard) -> list[Example]:
    """Without pairs, a card's examples are moved by an edit inside the model. They are left to the evidence."""
    if card.design == "unpaired":
        return []
    shown = []
    # A second example that repeats the first one's pair, or its inputs, would show nothing new.
    distinct: list[Affected] = []
    for each in card.most_affected:
        if not any(each.id == other.id or (each.inputs and each.inputs == other.inputs) for other in distinct):
            distinct.append(each)
    for affected in distinct[:SHOWN]:
        captions = [words.clipped(str(value), 20) for value in affected.values]
        images = list(zip(affected.images, captions, strict=False))
        texts = _table_row(affected.inputs) or tables.marked(affected.inputs)
        replies = [words.clipped(reply.strip(), REPLY_WIDTH) for reply in affected.replies]
        shown.append(Example(_title(card, affected), list(map(excerpt, texts)), images, captions, replies))
    return shown


def _table_row(versions: list[str]) -> list[Pieces] | None:
    """Of rows written as `age=39, sex=Female`: the columns that change, and then the rest. None for other texts."""
    if len(versions) != 2:
        return None
    first, second = ([cell.partition("=") for cell in _NEXT_CELL.split(text)] for text in versions)
    same_columns = [name for name, _, _ in first] == [name for name, _, _ in second]
    if len(first) < 2 or not same_columns or not all(sign for _, sign, _ in first):
        return None
    changed: Pieces = []
    unchanged = []
    for (name, _, before), (_, _, after) in zip(first, second, strict=True):
        if before == after:
            unchanged.append(f"{name}={before}")
        else:
            changed += [(f"{'; ' if changed else ''}{name}: ", False), (f"{before} → {after}", True)]
    return [changed, [(f"Unchanged: {', '.join(unchanged)}", False)]] if unchanged else [changed]


def _title(card: ClaimCard, affected: Affected) -> str:
    first, second = map(words.quoted, affected.values)
    pair = words.clipped(affected.id, 24).replace("pair", "Pair", 1)
    return f"{pair}, {first} → {second}: {_outcome(card, affected)}."


def _outcome(card: ClaimCard, affected: Affected) -> str:
    if affected.flipped and affected.answers and affected.answers[0] != affected.answers[1]:
        before, after = map(words.quoted, affected.answers)
        return f"the answer changes from {before} to {after}"
    output = affected.output
    if len(card.outputs) == 2 and output and output not in card.outputs:
        # Two rival classes are tested as one difference, whose probability is that of the second.
        output = card.outputs[1].strip()
    of_output = f" {words.quoted(output)}" if output else ""
    if card.output_kind == "value":
        what = "judge's score" if affected.replies else "output"
        moved = f"the {what} goes from {words.amount(affected.before)} to {words.amount(affected.after)}"
    elif affected.output or len(card.outputs) <= 2:
        of_output = f" of{of_output}" if of_output else ""
        moved = f"the probability{of_output} goes from {_chance(affected.before)} to {_chance(affected.after)}"
    else:
        moved = "the score moves"
    if affected.flipped:
        return f"the decision changes, as {moved}"
    has_decisions = card.output_kind != "value" or (card.decisions and not card.decisions.percentile)
    return moved if not has_decisions else f"the decision stays, and {moved}"


def _chance(logit: float) -> str:
    probability = float(expit(logit))
    if probability < 0.0001:
        return "under 0.01%"
    if probability > 0.9999:
        return "over 99.99%"
    return f"{probability:.1%}" if 0.01 < probability < 0.99 else f"{probability:.2%}"


def excerpt(pieces: Pieces) -> Pieces:
    """The part of a long text around its first change. An ellipsis stands wherever something is left out."""
    pieces = [(printable(text), differs) for text, differs in pieces]
    excess = sum(cell_len(text) for text, _ in pieces) - TEXT_WIDTH
    if excess <= 0:
        return pieces
    opening, differs = pieces[0]
    if len(pieces) > 1 and not differs and cell_len(opening) > LEAD_IN:
        kept = max(LEAD_IN, cell_len(opening) - excess - 1)
        pieces[0] = ("…" + set_cell_size(opening[::-1], kept).rstrip()[::-1], False)
    shown: Pieces = []
    room = TEXT_WIDTH
    for text, differs in pieces:
        if cell_len(text) > room:
            return [*shown, (set_cell_size(text, room).rstrip(), differs), ("…", False)]
        shown.append((text, differs))
        room -= cell_len(text)
    return shown
