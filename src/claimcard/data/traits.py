"""What sets some examples apart from the others, in terms that the user knows: columns and words."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.record import Record
from claimcard.data import features
from claimcard.data.words import words_in

if TYPE_CHECKING:  # A card holds traits, and opens without the readers of data.
    from claimcard.data.examples import Examples
    from claimcard.data.rows import Rows

MOST_TRAITS = 3
MOST_WORDS = 500
LEAST_GAP = 0.3


class Trait(Record):
    """A condition, and the share of examples that meet it inside a group and outside it."""

    condition: str
    inside: float
    outside: float

    def __str__(self) -> str:
        return f"{self.condition} ({self.inside:.0%} of the group, {self.outside:.0%} of the rest)"


def column_traits(examples: "Examples", rows: Indices, members: Flags) -> list[Trait]:
    """The conditions on one column that best tell the `members` among these rows, one for each column."""
    traits = []
    for column in filter(None, [examples.label, *examples.by]):
        codes = column.codes[rows]
        commonest = np.argsort(-np.bincount(codes[members]), kind="stable")[:MOST_TRAITS]
        options = [_trait(f"{column.name} is {column.values[code]!r}", codes == code, members) for code in commonest]
        traits.append(max(options, key=_gap))
    if (table := examples.inputs.table(rows)) is not None:
        names = examples.input_names or [f"input column {index}" for index in range(table.shape[1])]
        traits += [max(_cuts(name, values, members), key=_gap) for name, values in zip(names, table.T, strict=True)]
    if examples.inputs.kind == "table":
        frame = examples.inputs.items.frame.take(rows).rename(columns=examples.inputs.items.title)
        for _, column in frame.items():
            traits += sorted(_conditions(column, members), key=_gap)[-1:]
    # A named group's column may be one of the inputs too.
    return _clearest(list({trait.condition: trait for trait in traits}.values()))


def _conditions(column: Any, members: Flags) -> Iterator[Trait]:
    """Those on one column of a frame: its categories, its gaps, and its best cuts."""
    for condition, holds in features.indicators(column).items():
        yield _trait(condition, holds, members)
    values = features.quantity(column) if features.holds_numbers(column) else None
    if values is not None and np.isfinite(values[members]).any():
        yield from _cuts(str(column.name), values, members)


def word_counts(texts: "Rows") -> Floats | None:
    """`[rows, words]`: which of the commonest words each text has. None if they have no words."""
    from sklearn.feature_extraction.text import CountVectorizer

    words = [words_in((texts.describe(row) or "").casefold()) for row in range(len(texts))]
    if not any(words):
        return None
    counter = CountVectorizer(analyzer=list, binary=True, max_features=MOST_WORDS, dtype=np.float32)
    return counter.fit_transform(words).toarray()


def word_traits(examples: "Examples", rows: Indices, members: Flags) -> list[Trait]:
    """The words that best tell the `members` among these rows."""
    if not examples.inputs.is_text:
        return []
    words_by_row = []
    members_with: Counter[str] = Counter()
    for row, is_member in zip(rows, members, strict=True):
        text = examples.inputs.describe(row) or ""
        words = set(words_in(text.casefold()))
        words_by_row.append(words)
        if is_member:
            members_with.update(words)

    traits = []
    fewest = LEAST_GAP * members.sum()  # A rarer word could not reach the gap, even if no other row had it.
    for word in sorted(members_with):
        if members_with[word] >= fewest:
            has_word = np.array([word in words for words in words_by_row])
            traits.append(_trait(f"has the word {word!r}", has_word, members))
    return _clearest(traits)


def _cuts(name: str, values: Floats, members: Flags) -> Iterator[Trait]:
    """For each side, the cut that parts the group from the rest best: the Kolmogorov–Smirnov point."""
    cuts = np.unique(values[members & ~np.isnan(values)])
    inside = np.sort(values[members])
    outside = np.sort(values[~members])

    def share_below(ordered: Floats, side: Literal["left", "right"]) -> Floats:
        """For each cut. `right` also counts the values that equal it."""
        return ordered.searchsorted(cuts, side) / max(len(ordered), 1)

    floor = cuts[np.argmax(share_below(outside, "left") - share_below(inside, "left"))]
    yield _trait(f"{name} is at least {floor:.4g}", values >= floor, members)
    ceiling = cuts[np.argmax(share_below(inside, "right") - share_below(outside, "right"))]
    yield _trait(f"{name} is at most {ceiling:.4g}", values <= ceiling, members)


def _trait(condition: str, holds: Flags, members: Flags) -> Trait:
    outside = holds[~members].sum() / max((~members).sum(), 1)
    return Trait(condition=condition, inside=holds[members].mean(), outside=outside)


def _gap(trait: Trait) -> float:
    return trait.inside - trait.outside


def _clearest(traits: Sequence[Trait]) -> list[Trait]:
    return sorted((trait for trait in traits if _gap(trait) >= LEAST_GAP), key=_gap, reverse=True)[:MOST_TRAITS]
