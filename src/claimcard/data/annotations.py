"""What a row brings to a language model besides its text: its own answers, and named pieces of the text.

Marks travel with the inputs, so every subset, split and repair keeps them.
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

Answers = tuple[str | int, ...]


class Span(NamedTuple):
    """Characters of one part of an input: of the text itself, of one text of two, or of one message."""

    part: int
    start: int
    stop: int


@dataclass(frozen=True)
class Marks:
    """One row's.

    Attributes:
        from_a_file: Whether the answers were cells of a table, which easily lose their leading space.
        draw: Names the random numbers with which a reply is sampled. A pair's members share them.
    """

    answers: Answers = ()
    spans: Mapping[str, Span] = field(default_factory=dict)
    from_a_file: bool = False
    draw: tuple[int, ...] = ()


def marks_of(parts: Sequence[Sequence[str]] | None, rows: int, answers: Any, spans: Any) -> list[Marks]:
    """From what `Examples` takes. `parts` holds each row's texts, or is None if the inputs have none."""
    each_answers = [()] * rows if answers is None else _checked_answers(answers, rows)
    located: list[dict[str, Span]] = [{} for _ in range(rows)]
    if spans is not None and not isinstance(spans, Mapping):
        raise InputError("spans must name its pieces, as in spans={'subject': ['John', 'Mary', ...]}.")
    for name, pieces in (spans or {}).items():
        check_span_name(name)
        if parts is None:
            raise InputError("A span is a piece of a text, and these inputs are no texts. Leave out the spans.")
        for row, piece in enumerate(_one_for_each_row(pieces, rows, f"The span {name!r}")):
            located[row][name] = _locate(piece, parts[row], f"The span {name!r} of input {row}")
    return [Marks(own, found) for own, found in zip(each_answers, located, strict=True)]


def _one_for_each_row(values: Any, rows: int, what: str) -> list[Any]:
    if isinstance(values, str | Mapping) or not hasattr(values, "__len__") or len(values) != rows:
        raise InputError(f"{what} is {values!r:.40}. Pass a list with one entry for each of the {rows} inputs.")
    return values.to_numpy().tolist() if hasattr(values, "to_numpy") else list(values)


def _checked_answers(answers: Any, rows: int) -> list[Answers]:
    checked: list[Answers] = []
    for row, given in enumerate(_one_for_each_row(answers, rows, "answers")):
        own = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(own, list | tuple) or len(own) < 2 or not all(map(_is_an_answer, own)):
            raise InputError(
                f"The answers of input {row} are {given!r:.60}. Give each input two texts or more, such as "
                "(' John', ' Mary'). Answers that all the inputs share go to Subject(answers=...) or --answer."
            )
        if len(set(own)) < len(own):
            raise InputError(f"Input {row} has the same answer twice: {own!r:.60}. Give different answers.")
        if checked and len(own) != len(checked[0]):
            raise InputError(f"Input {row} has {len(own)} answers, and input 0 has {len(checked[0])}. Give as many.")
        checked.append(tuple(answer if isinstance(answer, str) else int(answer) for answer in own))
    return checked


def _is_an_answer(value: Any) -> bool:
    return (isinstance(value, str) and value != "") or (isinstance(value, Integral) and int(value) >= 0)


def _locate(piece: Any, parts: Sequence[str], what: str) -> Span:
    """Where a piece lies, without the white space around it. It is a text, or a range of characters."""
    range_form = "(start, stop)" if len(parts) == 1 else "(message, start, stop), each counted from 0"
    if isinstance(piece, str):
        found = _occurrences(piece.strip(), parts) if piece.strip() else []
        if not found:
            raise InputError(f"{what}, {piece!r:.40}, is not in {' '.join(parts)[:80]!r}. Spell it as the text does.")
        if len(found) > 1:
            choices = " or ".join(str(tuple(span[1:] if len(parts) == 1 else span)) for span in found[:4])
            raise InputError(
                f"{what}, {piece!r:.40}, occurs {len(found)} times. Give its range of characters in its place: "
                f"{choices}."
            )
        return found[0]

    numbers = piece.tolist() if hasattr(piece, "tolist") else piece
    is_range = isinstance(numbers, list | tuple) and all(isinstance(number, Integral) for number in numbers)
    if not is_range or len(numbers) not in ((2, 3) if len(parts) == 1 else (3,)):
        raise InputError(f"{what} is {piece!r:.40}. Give a piece of the text, or its range as {range_form}.")
    part, start, stop = map(int, [0, *numbers][-3:])
    if not (0 <= part < len(parts) and 0 <= start < stop <= len(parts[part]) and parts[part][start:stop].strip()):
        raise InputError(f"{what} is {tuple(numbers)}, which holds no characters of the text. Give {range_form}.")
    text = parts[part][start:stop]
    return Span(part, stop - len(text.lstrip()), start + len(text.rstrip()))


def _occurrences(piece: str, parts: Sequence[str]) -> list[Span]:
    """As a whole word if it is ever one, so that `Tom` is not found in `Tomorrow` too."""
    anywhere = regex.escape(piece)
    for pattern in (rf"(?<!\w){anywhere}(?!\w)", anywhere):
        found = []
        for index, text in enumerate(parts):
            found += [Span(index, *match.span()) for match in regex.finditer(pattern, text, overlapped=True)]
        if found:
            break
    return found


def shared_within_pairs(marks: Sequence[Marks], pair: Column, concept: Column) -> tuple[list[Marks], list[str]]:
    """Give a pair's members their first member's order of answers. Also gives what the card should say of that."""
    first_row: dict[int, int] = {}
    reordered = set()
    shared = []
    for row, (own, code) in enumerate(zip(marks, pair.codes.tolist(), strict=True)):
        first = marks[first_row.setdefault(code, row)].answers
        if set(own.answers) != set(first):
            raise InputError(
                f"The members of pair {pair.at(row)!r} have the answers {first!r:.60} and {own.answers!r:.60}. A patch "
                "compares one score between them, so give both the same answers, in any order."
            )
        if own.answers != first:
            reordered.add(code)
        shared.append(replace(own, answers=first))
    if not reordered:
        return shared, []

    note = f"In {len(reordered):,} pair(s) the members order their answers differently. The first member's order holds."
    leaders = Counter(concept.at(first_row[code]) for code in reordered)
    if len(leaders) > 1:
        counts = " and ".join(f"{value!r} in {count:,}" for value, count in leaders.most_common(2))
        note += f" That member is {counts}, so their signed effects may cancel. Put the same value first in each."
    return shared, [note]


def lacks_a_space(text: str, answer: str | int) -> bool:
    """Whether the answer would be glued to the text's last word, or to the mark after it."""
    if not (isinstance(answer, str) and text and answer[0].isalnum()) or is_unspaced(text[-1] + answer[0]):
        return False
    continues_a_number = answer[0].isdigit() and not text[-1].isalpha() and text.rstrip(".,:")[-1:].isdigit()
    return (text[-1].isalnum() or text[-1] in ",.:;?!") and not continues_a_number


def answers_to(text: str, marks: Marks) -> Answers:
    """A row's answers as they follow its text, which is by now in any chat template."""
    if marks.from_a_file:
        return tuple(f" {answer}" if lacks_a_space(text, answer) else answer for answer in marks.answers)
    for answer in marks.answers:
        if lacks_a_space(text, answer) and text[-1].isalpha():
            raise InputError(
                f"The answer {answer!r} would be glued to the last word of {text[-40:]!r}. Begin it with a space, "
                f"as in {f' {answer}'!r}. For the rest of a word, give its token id."
            )
    return marks.answers
