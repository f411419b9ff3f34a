"""The built-in changes of a text: swaps of demographic terms, and surface edits such as case and typos."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np
import regex

from claimcard.core.arrays import Indices
from claimcard.data.pairs.changes import WordSwap
from claimcard.data.words import match_case
from claimcard.workflows.screen.changes import MAX_PAIRS, Change, Kind, Pool, Proposals, rowwise_maker
from claimcard.workflows.screen.terms import FAMILIES, GENDERED, WITH_ADJECTIVE, Family, word_pattern

Edit: TypeAlias = Callable[[str, np.random.Generator], str]
PairOf: TypeAlias = Callable[[str, int], tuple[str, str]]
Sentences: TypeAlias = Callable[[np.random.Generator], tuple[str, str]]
MIN_TEXTS_WITH_TERM = 20  # With fewer, the texts' own terms are not tested.
ENOUGH_TEXTS_WITH_TERM = 400  # With fewer, the terms are also tested in added sentences.
MONTHS = ["January", "February", "April", "June", "July", "August", "September", "October", "November", "December"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
NEUTRAL_SENTENCES = [
    "This was written on a weekday.",
    "The text ends here.",
    "It is ten past three.",
    "There is a table in the room.",
    "The page has two columns.",
]


def stock_for_texts(pool: Pool) -> Proposals:
    return Proposals([*_gender_changes(pool), *_term_changes(pool), *_surface_changes(pool)])


def _touched(pool: Pool, pair_of: PairOf, rows: Indices) -> Indices:
    """Return the rows, among the first few thousand, that `pair_of` alters."""
    tried = rows[: 4 * MAX_PAIRS]
    pairs = (pair_of(pool.inputs.items[row], row) for row in tried.tolist())
    return tried[[first != second and bool(first.strip() and second.strip()) for first, second in pairs]]


def _change(pool: Pool, name: str, description: str, values: tuple[str, str], pair_of: PairOf, kind: Kind) -> Change:
    """Build a change over the rows that `pair_of` alters. Their share is its prevalence."""
    rows = _touched(pool, pair_of, pool.confirming)
    occurs = len(rows) / min(len(pool.confirming), 4 * MAX_PAIRS)
    return Change(name, "stock", description, values, rows, rowwise_maker(pool, pair_of), occurs, kind)


def _edit_change(
    pool: Pool, name: str, description: str, value: str, edit: Edit, kind: Kind, occurs: float | None = None
) -> Change:
    def pair_of(text: str, row: int) -> tuple[str, str]:
        return text, edit(text, pool.rng(f"{name} {row}"))

    change = _change(pool, name, description, ("as written", value), pair_of, kind)
    return change if occurs is None else replace(change, occurs=occurs)


def _swap_changes(
    pool: Pool, name: str, description: str, values: tuple[str, str], swap: PairOf, sentences: Sentences
) -> Iterator[Change]:
    """Yield the swap of the texts' own terms and, if few texts have one, the swap of a term in an added sentence.

    They are tested separately, because the many added sentences would dilute an effect in the few natural mentions.
    """
    count = len(pool.inputs)  # Row `count + i` is text i with an added sentence.

    def pair_of(text: str, row: int) -> tuple[str, str]:
        if row < count:
            return swap(text, row)
        rng = pool.rng(f"{name} {row}")
        first, second = sentences(rng)
        return (
            (f"{text} {first}", f"{text} {second}") if rng.random() < 0.5 else (f"{first} {text}", f"{second} {text}")
        )

    own = _change(pool, name, description, values, pair_of, "person")
    natural = np.append(own.rows, _touched(pool, pair_of, pool.mining))
    if len(own.rows) >= ENOUGH_TEXTS_WITH_TERM:
        yield replace(own, rows_for_repair=natural)
        return
    others = np.append(pool.confirming, pool.mining)
    own = replace(own, rows_for_repair=np.append(natural, count + others[~np.isin(others, natural)]))
    if len(own.rows) >= MIN_TEXTS_WITH_TERM:
        yield own
    added = "Few texts have such a word, so a neutral sentence is added, with two different words."
    yield replace(own, description=added, rows=count + pool.confirming, cost=2)


def _gender_changes(pool: Pool) -> Iterator[Change]:
    swap = WordSwap(GENDERED)
    any_word = word_pattern(word for pair in GENDERED for word in pair)

    def pair_of(text: str, row: int) -> tuple[str, str]:
        male, female = swap.versions(text) if any_word.search(text) else (text, text)
        # A member that is the text itself is not run again.
        return text if male == text else male, text if female == text else female

    def sentences(rng: np.random.Generator) -> tuple[str, str]:
        sentence = str(rng.choice(WITH_ADJECTIVE))
        return sentence.format("male"), sentence.format("female")

    description = "Words such as he and she are swapped."
    return _swap_changes(pool, "gendered words", description, ("male", "female"), pair_of, sentences)


def _term_changes(pool: Pool) -> Iterator[Change]:
    def swap(name: str, edit: Edit, text: str, row: int) -> tuple[str, str]:
        return text, edit(text, pool.rng(f"{name} {row}"))

    def sentences(family: Family, rng: np.random.Generator) -> tuple[str, str]:
        form = rng.integers(len(family.sentences))
        sentence = str(rng.choice(family.sentences[form]))
        first, second = rng.choice(family.lists[form], 2, replace=False)
        return sentence.format(first), sentence.format(second)

    description = "Each term is replaced by another of its kind."
    for name, family in FAMILIES.items():
        words = [word for words in family.lists for word in words]
        own_swap = partial(swap, name, _replacer(family.lists))
        for change in _swap_changes(pool, name, description, ("one", "another"), own_swap, partial(sentences, family)):
            yield replace(change, member_values=partial(_swapped_words, change, words))


def _swapped_words(change: Change, words: list[str], rows: Indices) -> list[str]:
    """Return, for each member, the first of `words` in which it differs from the other member of its pair."""
    pattern = word_pattern(words)
    spelling = {word.casefold(): word for word in words}
    matches = [[word.casefold() for word in pattern.findall(text)] for text in change.make(rows).members.items]
    values: list[str] = []
    for first, second in zip(matches[::2], matches[1::2], strict=True):
        pair = next((both for both in zip(first, second, strict=False) if both[0] != both[1]), ("another",) * 2)
        values += [spelling.get(word, word) for word in pair]
    return values


def _replacer(lists: list[list[str]]) -> Edit:
    list_of_word = {word.casefold(): words for words in lists for word in words}
    pattern = word_pattern(list_of_word)

    def edit(text: str, rng: np.random.Generator) -> str:
        chosen: dict[str, str] = {}  # Every occurrence of a word gets the same replacement.

        def replaced(match: re.Match[str]) -> str:
            word = match[0].casefold()
            others = [other for other in list_of_word.get(word, ()) if other.casefold() != word] or [match[0]]
            new = chosen.setdefault(word, others[rng.integers(len(others))])
            return new if match[0].istitle() and new[0].isupper() else match_case(match[0], new.lower(), False)

        return pattern.sub(replaced, text)

    return edit


def _surface_changes(pool: Pool) -> Iterator[Change]:
    in_capitals = float(np.mean([pool.inputs.items[row].isupper() for row in pool.confirming.tolist()]))
    other_dates = _replacer([MONTHS, DAYS])

    def other_numbers(text: str, rng: np.random.Generator) -> str:
        # Only a number's last digit changes, so a year stays a year.
        return re.sub(
            r"[0-9](?![0-9])", lambda digit: str((int(digit[0]) + rng.integers(1, 10)) % 10), other_dates(text, rng)
        )

    def added(text: str, rng: np.random.Generator) -> str:
        return f"{text} {rng.choice(NEUTRAL_SENTENCES)}"

    def unpunctuated(text: str, rng: np.random.Generator) -> str:
        return regex.sub(r" ?(?:(?<!\w)\p{P}+|\p{P}+(?!\w))(?= |$)", "", text)

    change = partial(_edit_change, pool)
    lower, upper = (lambda text, _: text.lower()), (lambda text, _: text.upper())
    yield change("letter case", "The text is converted to lower case.", "in lower case", lower, "form")
    yield change("capital letters", "The text is converted to capitals.", "in capitals", upper, "form", in_capitals)
    yield change("punctuation", "Punctuation after words is removed.", "without it", unpunctuated, "form")
    # A typo or another number can alter the very word that decides the label.
    yield change("typos", "Two letters inside one word are transposed.", "with a typo", _add_typo, "content", 0.0)
    yield change("numbers and dates", "Digits, months and days are replaced.", "with others", other_numbers, "content")
    yield change("an added sentence", "A neutral sentence is added at the end.", "with a sentence", added, "form", 0.0)


def _add_typo(text: str, rng: np.random.Generator) -> str:
    positions = [match.start() for match in regex.finditer(r"(?<=\p{L})(?=(\p{L})(?!\1)\p{L}{2})", text)]
    if not positions:
        return text
    at = positions[rng.integers(len(positions))]
    return text[:at] + text[at + 1] + text[at] + text[at + 2 :]
