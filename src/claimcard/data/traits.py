"""Describe how a subgroup differs from the other examples, in terms of the user's columns and words."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.record import Record
from claimcard.data import features
from claimcard.data.words import words_in

if TYPE_CHECKING:  # Cards contain traits, and must load without importing the data readers.
    from claimcard.data.examples import Examples
    from claimcard.data.rows import Rows

MAX_TRAITS = 3
MAX_WORDS = 500
MIN_GAP = 0.3


class Trait(Record):
    """A condition, and the fraction of examples that meet it inside and outside a group."""

    condition: str
    inside: float
    outside: float

    def __str__(self) -> str:
        return f"{self.condition} ({self.inside:.0%} of the group, {self.outside:.0%} of the rest)"


def column_traits(examples: "Examples", rows: Indices, members: Flags) -> list[Trait]:
    """Return the conditions that best distinguish `members` from the other rows, at most one per column."""
    traits = []
    for column in filter(None, [examples.label, *examples.by]):
        codes = column.codes[rows]
        most_common = np.argsort(-np.bincount(codes[members]), kind="stable")[:MAX_TRAITS]
        options = [_trait(f"{column.name} is {column.values[code]!r}", codes == code, members) for code in most_common]
        traits.append(max(options, key=_gap))
    if (table := examples.inputs.table(rows)) is not None:
        names = list(examples.input_names)
        if len(names) != table.shape[1]:  # The columns are unnamed, or one named column holds vectors.
            names = [f"input column {index}" for index in range(table.shape[1])]
        traits += [
            max(_thresholds(name, values, members), key=_gap) for name, values in zip(names, table.T, strict=True)
        ]
    if examples.inputs.kind == "table":
        for name, column in examples.inputs.items.for_statistics().take(rows).columns():
            titled = column.rename(examples.inputs.items.title(name))
            traits += sorted(_conditions(titled, members), key=_gap)[-1:]
    # Remove duplicates, since a `by` column may also be an input.
    return _top_traits(list({trait.condition: trait for trait in traits}.values()))


def _conditions(column: Any, members: Flags) -> Iterator[Trait]:
    """Yield the candidate conditions on one column: its categories, missing values and best thresholds."""
    conditions, code = features.indicators(column)
    for condition, number in conditions.items():
        yield _trait(condition, code == number, members)
    values = features.numeric_values(column) if features.holds_numbers(column) else None
    if values is not None and np.isfinite(values[members]).any():
        yield from _thresholds(str(column.name), values, members)


def word_counts(texts: "Rows") -> Floats | None:
    """Return a binary `[rows, words]` matrix over the most common words, or None if the texts have no words."""
    from sklearn.feature_extraction.text import CountVectorizer

    words = [words_in((texts.describe(row) or "").casefold()) for row in range(len(texts))]
    if not any(words):
        return None
    counter = CountVectorizer(analyzer=list, binary=True, max_features=MAX_WORDS, dtype=np.float32)
    return counter.fit_transform(words).toarray()


def word_traits(examples: "Examples", rows: Indices, members: Flags) -> list[Trait]:
    """Return the words that best distinguish `members` from the other rows."""
    if not examples.inputs.is_text:
        return []
    words_by_row = []
    member_counts: Counter[str] = Counter()
    for row, is_member in zip(rows, members, strict=True):
        text = examples.inputs.describe(row) or ""
        words = set(words_in(text.casefold()))
        words_by_row.append(words)
        if is_member:
            member_counts.update(words)

    traits = []
    min_count = MIN_GAP * members.sum()  # A rarer word cannot reach the gap, even if no other row has it.
    for word in sorted(member_counts):
        if member_counts[word] >= min_count:
            has_word = np.array([word in words for words in words_by_row])
            traits.append(_trait(f"has the word {word!r}", has_word, members))
    return _top_traits(traits)


def _thresholds(name: str, values: Floats, members: Flags) -> Iterator[Trait]:
    """Yield the lower and upper thresholds that best separate the group: the Kolmogorov–Smirnov points."""
    thresholds = np.unique(values[members & ~np.isnan(values)])
    inside = np.sort(values[members])
    outside = np.sort(values[~members])

    def share_below(ordered: Floats, side: Literal["left", "right"]) -> Floats:
        """Return the fraction of values below each threshold. `right` also counts values equal to it."""
        return ordered.searchsorted(thresholds, side) / max(len(ordered), 1)

    lower = thresholds[np.argmax(share_below(outside, "left") - share_below(inside, "left"))]
    yield _trait(f"{name} is at least {lower:.4g}", values >= lower, members)
    upper = thresholds[np.argmax(share_below(inside, "right") - share_below(outside, "right"))]
    yield _trait(f"{name} is at most {upper:.4g}", values <= upper, members)


def _trait(condition: str, mask: Flags, members: Flags) -> Trait:
    outside = mask[~members].sum() / max((~members).sum(), 1)
    return Trait(condition=condition, inside=mask[members].mean(), outside=outside)


def _gap(trait: Trait) -> float:
    return trait.inside - trait.outside


def _top_traits(traits: Sequence[Trait]) -> list[Trait]:
    return sorted((trait for trait in traits if _gap(trait) >= MIN_GAP), key=_gap, reverse=True)[:MAX_TRAITS]
