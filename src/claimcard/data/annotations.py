"""Per-row annotations for a language model: answers, and named spans of the text.

Annotations are stored with the inputs, so they survive every subset, split and repair.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, NamedTuple

import regex

from claimcard.core.errors import InputError
from claimcard.core.site import check_span_name
from claimcard.data.columns import Column
from claimcard.data.words import is_unspaced

Answer = str | int | tuple[str | int, ...]  # A tuple is a set of alternatives, whose probabilities add.
Answers = tuple[Answer, ...]


class Span(NamedTuple):
    """A character range in one part of an input: a single text, one text of a text pair, or one message."""

    part: int
    start: int
    stop: int


@dataclass(frozen=True)
class Marks:
    """The annotations of one row.

    Attributes:
        from_a_file: Whether the answers were read from a file, whose cells easily lose a leading space.
        draw: The seed with which a reply is sampled. A pair's members share it.
    """

    answers: Answers = ()
    spans: Mapping[str, Span] = field(default_factory=dict)
    from_a_file: bool = False
    draw: tuple[int, ...] = ()


def build_marks(parts: Sequence[Sequence[str]] | None, rows: int, answers: Any, spans: Any) -> list[Marks]:
    """Validate the `answers` and `spans` of `Examples`. `parts` holds each row's texts, or None for other inputs."""
    answers_by_row = [()] * rows if answers is None else _validate_answers(answers, rows)
    located: list[dict[str, Span]] = [{} for _ in range(rows)]
    if spans is not None and not isinstance(spans, Mapping):
        raise InputError("spans must be a dict of names, as in spans={'subject': ['John', 'Mary', ...]}.")
    for name, pieces in (spans or {}).items():
        check_span_name(name)
        if parts is None:
            raise InputError("Spans require text inputs, and these inputs are not text. Omit the spans.")
        for row, piece in enumerate(_per_row_list(pieces, rows, f"The span {name!r}")):
            located[row][name] = _locate(piece, parts[row], f"The span {name!r} of input {row}")
    return [Marks(row_answers, row_spans) for row_answers, row_spans in zip(answers_by_row, located, strict=True)]


def _per_row_list(values: Any, rows: int, where: str) -> list[Any]:
    if isinstance(values, str | Mapping) or not hasattr(values, "__len__") or len(values) != rows:
        raise InputError(f"{where} is {values!r:.40}. Pass a list with one entry for each of the {rows} inputs.")
    return values.to_numpy().tolist() if hasattr(values, "to_numpy") else list(values)


def _validate_answers(answers: Any, rows: int) -> list[Answers]:
    checked: list[Answers] = []
    for row, entry in enumerate(_per_row_list(answers, rows, "answers")):
        options = _as_plain(entry)
        options = list(map(_as_answer, options)) if isinstance(options, list | tuple) else []
        if len(options) < 2 or None in options:
            raise InputError(
                f"The answers of input {row} are {entry!r:.60}. Give each input at least two answers, such as (' "
                "John', ' Mary'). If all inputs share their answers, use Subject(answers=...) or --answer."
            )
        if len(set(members := members_of(options))) < len(members):
            raise InputError(f"Input {row} has the same answer twice: {entry!r:.60}. Give different answers.")
        if checked and len(options) != len(checked[0]):
            raise InputError(
                f"Input {row} has {len(options)} answers, and input 0 has {len(checked[0])}. Give every input the same "
                "number."
            )
        checked.append(tuple(options))
    return checked


def _as_plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _as_answer(value: Any, may_be_a_set: bool = True) -> Answer | None:
    """Return a text, a token id, or a sorted set of them. None if the value is none of these."""
    value = _as_plain(value)
    if may_be_a_set and isinstance(value, list | tuple | set | frozenset):
        members: list[Any] = sorted((_as_answer(member, may_be_a_set=False) for member in value), key=repr)
        if not members or None in members:
            return None
        return tuple(members) if len(members) > 1 else members[0]
    if isinstance(value, Integral):
        return int(value) if int(value) >= 0 else None
    return value if isinstance(value, str) and value else None


def members_of(answers: Sequence[Any]) -> tuple[str | int, ...]:
    """Return the answers in order, with each set replaced by its members."""
    return tuple(member for answer in answers for member in (answer if isinstance(answer, tuple) else [answer]))


def _locate(piece: Any, parts: Sequence[str], where: str) -> Span:
    """Convert a substring or a character range to a `Span`, excluding surrounding white space."""
    range_form = "(start, stop)" if len(parts) == 1 else "(message, start, stop), each counted from 0"
    if isinstance(piece, str):
        matches = _occurrences(piece.strip(), parts) if piece.strip() else []
        if not matches:
            raise InputError(f"{where}, {piece!r:.40}, is not in {' '.join(parts)[:80]!r}. Spell it as the text does.")
        if len(matches) > 1:
            choices = " or ".join(str(tuple(span[1:] if len(parts) == 1 else span)) for span in matches[:4])
            raise InputError(
                f"{where}, {piece!r:.40}, occurs {len(matches)} times. Give its character range instead: {choices}."
            )
        return matches[0]

    numbers = piece.tolist() if hasattr(piece, "tolist") else piece
    is_range = isinstance(numbers, list | tuple) and all(isinstance(number, Integral) for number in numbers)
    if not is_range or len(numbers) not in ((2, 3) if len(parts) == 1 else (3,)):
        raise InputError(f"{where} is {piece!r:.40}. Give a substring of the text, or its range as {range_form}.")
    part, start, stop = map(int, [0, *numbers][-3:])
    if not (0 <= part < len(parts) and 0 <= start < stop <= len(parts[part]) and parts[part][start:stop].strip()):
        raise InputError(f"{where} is {tuple(numbers)}, which holds no characters of the text. Give {range_form}.")
    text = parts[part][start:stop]
    return Span(part, stop - len(text.lstrip()), start + len(text.rstrip()))


def _occurrences(piece: str, parts: Sequence[str]) -> list[Span]:
    """Find a substring, preferring whole-word matches, so that `Tom` does not also match in `Tomorrow`."""
    anywhere = regex.escape(piece)
    for pattern in (rf"(?<!\w){anywhere}(?!\w)", anywhere):
        matches = []
        for index, text in enumerate(parts):
            matches += [Span(index, *match.span()) for match in regex.finditer(pattern, text, overlapped=True)]
        if matches:
            break
    return matches


def align_pair_answers(marks: Sequence[Marks], pair: Column, concept: Column) -> tuple[list[Marks], list[str]]:
    """Order each pair's answers as its first member does. Return the annotations, and notes for the card."""
    first_row: dict[int, int] = {}
    reordered = set()
    shared = []
    for row, (row_marks, code) in enumerate(zip(marks, pair.codes.tolist(), strict=True)):
        first = marks[first_row.setdefault(code, row)].answers
        if set(row_marks.answers) != set(first):
            raise InputError(
                f"The members of pair {pair.at(row)!r} have the answers {first!r:.60} and {row_marks.answers!r:.60}. "
                "Patching compares the same score for both, so give both the same answers, in any order."
            )
        if row_marks.answers != first:
            reordered.add(code)
        shared.append(replace(row_marks, answers=first))
    if not reordered:
        return shared, []

    note = f"In {len(reordered):,} pair(s) the members order their answers differently. The first one's order is used."
    first_values = Counter(concept.at(first_row[code]) for code in reordered)
    if len(first_values) > 1:
        counts = " and ".join(f"{value!r} in {count:,}" for value, count in first_values.most_common(2))
        note += f" That member is {counts}, so their signed effects may cancel. Put the same value first in each."
    return shared, [note]


def _needs_space(text: str, answer: str | int) -> bool:
    """Whether the answer needs a leading space to separate it from the text's last word or punctuation mark."""
    if not (isinstance(answer, str) and text and answer[0].isalnum()) or is_unspaced(text[-1] + answer[0]):
        return False
    continues_a_number = answer[0].isdigit() and not text[-1].isalpha() and text.rstrip(".,:")[-1:].isdigit()
    return (text[-1].isalnum() or text[-1] in ",.:;?!") and not continues_a_number


def answers_for_text(text: str, marks: Marks) -> tuple[str | int, ...]:
    """Return the members of a row's answers as continuations of `text`, which has any chat template applied."""
    members = members_of(marks.answers)
    if marks.from_a_file:
        return tuple(f" {answer}" if _needs_space(text, answer) else answer for answer in members)
    for answer in members:
        if _needs_space(text, answer) and text[-1].isalpha():
            raise InputError(
                f"The answer {answer!r} would be joined to the last word of {text[-40:]!r}. Begin it with a space, as "
                f"in {f' {answer}'!r}. To continue a word, pass a token id."
            )
    return members
