"""Further training pairs for a concept that is a swap of words: the same swaps, made in the user's own texts.

A repair that sees a few templates learns those templates. These pairs are for fitting and selecting only.
"""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from claimcard.core.arrays import Flags, Floats, Indices, to_floats
from claimcard.data.rows import Rows
from claimcard.data.words import split_segments, words_in
from claimcard.model.outputs import Outputs
from claimcard.model.subject import Subject
from claimcard.workflows.repair.samples import Sample
from claimcard.workflows.screen.terms import OPINION_FRAMES, OPINION_WORDS, RELATED, word_pattern

MAX_WORDS = 3
MAX_READ_ROWS = 6000
MIN_EXPLAINED = 0.5  # The share of the pairs that must differ only in recurring terms.
MIN_RELATED = 3
MEMBERS, TYPICAL_MEMBERS = 4, 3
# The sources of contexts, and their shares. Short contexts are cheap, and a term weighs more in them.
SHARES = {"pair": 0.2, "text": 0.05, "fragment": 0.25, "opinion": 0.5}
MAX_NATURAL = 0.2
FRAGMENT_WORDS = (3, 9)
_PRONOUN = word_pattern(["you", "they", "them", "people", "he", "she", "him", "her", "we"])
_ARTICLE = re.compile(r"^an? ", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class TermSwaps:
    """Sets of interchangeable terms. The empty term stands for a word's absence.

    Attributes:
        related: The terms that were added from the built-in lists.
    """

    sets: list[list[str]]
    related: list[str]

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return word_pattern(filter(None, self.set_of))

    @cached_property
    def set_of(self) -> dict[str, list[str]]:
        return {term.casefold(): terms for terms in self.sets for term in terms}

    @property
    def given(self) -> list[str]:
        """The terms of the user's pairs."""
        return sorted({term for terms in self.sets for term in terms if term} - set(self.related), key=str.casefold)

    def occur_in(self, inputs: Rows) -> Flags:
        return np.array([bool(self.pattern.search(" ".join(inputs.parts(row)))) for row in range(len(inputs))])

    def without(self, words: Collection[Hashable]) -> "TermSwaps":
        """Leave out the terms that contain any of these case-folded words."""
        excluded = set(words)
        sets = [[term for term in terms if excluded.isdisjoint(words_in(term.casefold()))] for terms in self.sets]
        return TermSwaps([terms for terms in sets if len(terms) > 1], self.related)


def _substitutions(first: str, second: str) -> Iterator[tuple[str, str]]:
    """Yield the stretches of two texts that differ."""
    pieces = split_segments(first), split_segments(second)
    words = [[at for at, piece in enumerate(each) if not piece.isspace()] for each in pieces]
    one, other = ([each[at].casefold() for at in kept] for each, kept in zip(pieces, words, strict=True))
    for operation, *edges in SequenceMatcher(None, one, other, autojunk=False).get_opcodes():
        if operation != "equal":
            spans = words[0][edges[0] : edges[1]], words[1][edges[2] : edges[3]]
            old, new = ("".join(each[at[0] : at[-1] + 1]) if at else "" for each, at in zip(pieces, spans, strict=True))
            # The article only follows the term.
            yield (_ARTICLE.sub("", old), _ARTICLE.sub("", new)) if all(map(_ARTICLE.match, (old, new))) else (old, new)


def find_term_swaps(inputs: Rows, pair: Indices, rows: Indices) -> TermSwaps | None:
    """Read the swapped terms from these rows, in which a pair's members are adjacent. None if they are not swaps."""
    if inputs.kind != "text" or inputs.has_answers:
        return None
    first: dict[int, str] = {}
    edits = []
    for row in rows[:MAX_READ_ROWS].tolist():
        text = inputs.items[row]
        if (other := first.setdefault(pair[row], text)) != text:
            edits.append(list(_substitutions(other, text)))
    counts = Counter(term.casefold() for edit in edits for both in edit for term in both)
    spelling: dict[str, str] = {}
    linked = DisjointSet()
    explained = 0
    for edit in edits:
        swaps = [both for both in edit if all(counts[t.casefold()] > 1 and len(words_in(t)) <= MAX_WORDS for t in both)]
        explained += bool(edit) and len(swaps) == len(edit)
        for both in swaps:
            for term in both:
                spelling.setdefault(term.casefold(), term)
                linked.add(term.casefold())
            linked.merge(*map(str.casefold, both))
    if not explained or explained < MIN_EXPLAINED * len(edits):
        return None

    related = []
    for family in RELATED:
        if len(known := [word.casefold() for word in family if word.casefold() in spelling]) >= MIN_RELATED:
            for word in family:
                if word.casefold() not in spelling:
                    related.append(word)
                spelling.setdefault(word.casefold(), word)
                linked.add(word.casefold())
                linked.merge(known[0], word.casefold())
    return TermSwaps(sorted(sorted(spelling[term] for term in terms) for terms in linked.subsets()), related)


def _context(swaps: TermSwaps, text: str, rng: np.random.Generator) -> tuple[str, str, list[str]]:
    """Choose the place for a term: one of the text's own, a pronoun, or a gap. Return its two sides and its set."""
    if matches := list(swaps.pattern.finditer(text)):
        match = matches[rng.integers(len(matches))]
        if terms := swaps.set_of.get(match[0].casefold()):
            return text[: match.start()], text[match.end() :], terms
    sizes = np.array(list(map(len, swaps.sets)))
    terms = swaps.sets[rng.choice(len(sizes), p=sizes / sizes.sum())]
    if swaps.related and (pronoun := _PRONOUN.search(text)):
        return text[: pronoun.start()], text[pronoun.end() :], terms
    words = text.split(" ")
    at = rng.integers(len(words) + 1)
    return " ".join([*words[:at], ""]), " ".join(["", *words[at:]]), terms


def _opinion(rng: np.random.Generator) -> tuple[str, str]:
    words = {slot: rng.choice(options) for slot, options in OPINION_WORDS.items()}
    before, after = str(rng.choice(OPINION_FRAMES)).format("\0", **words).split("\0")
    return before, after + str(rng.choice(["", "."])) * after[-1:].isalnum()


def _anchors(raw: Floats, outputs: Outputs) -> Floats:
    """Reduce `[pairs, members, outputs]` to one target per pair, between the members' mean and an extreme member.

    A flag is often raised for only some of the terms. The mean would then make the model invariant by flagging less,
    and the maximum by flagging every mention. So the targets are flagged at a rate midway between the members' own rate
    and the share of pairs with any flag. The excess offsets labelled pairs, which teach that a mention is no flag.
    """
    mean = raw.mean(1)
    if not outputs.decides or outputs.picks_one or (outputs.exclusive and not outputs.is_binary):
        return mean
    leads = outputs.leads(outputs.logits(raw))
    low, high = (
        np.take_along_axis(raw, pick(leads, axis=1, keepdims=True), axis=1)[:, 0] for pick in (np.argmin, np.argmax)
    )
    steps = np.array(sorted(np.linspace(-1, 1, 41), key=abs))[:, None, None]
    candidates = mean + abs(steps) * (np.where(steps > 0, high, low) - mean)  # [steps, pairs, outputs]
    wanted = ((leads > 0).mean((0, 1)) + (leads > 0).any(1).mean(0)) / 2
    gaps = abs((outputs.leads(outputs.logits(candidates)) > 0).mean(1) - wanted)
    return np.take_along_axis(candidates, gaps.argmin(0)[None, None], axis=0)[0]


def swapped_sample(
    original: Subject,
    outputs: Outputs,
    swaps: TermSwaps,
    pairs: Sample,
    own: tuple[Sequence[str], Floats | None] | None,
    count: int,
    rng: np.random.Generator,
    is_for_fitting: bool,
) -> Sample:
    """Build `count` pairs from the contexts of `pairs`, the user's `own` texts with their labels, and short opinions.

    A pair's first members have terms drawn as often as the user's texts mention them. For fitting, `raw` is a target
    that only they decide, since the other terms seldom occur in deployment. `truth` is NaN where there is no label.
    """
    texts, labels = own or (pairs.inputs.items, pairs.truth)
    mentions = Counter(match.casefold() for text in texts for match in swaps.pattern.findall(text))
    shares = np.array([share * (kind != "opinion" or bool(swaps.related)) for kind, share in SHARES.items()])
    with_terms = [row for row, text in enumerate(texts) if swaps.pattern.search(text)]
    members, truth = [], []
    kinds = rng.choice(list(SHARES), count, p=shares / shares.sum())
    # The texts that have a term come first, whole. Only their labels show when a mention is right to flag.
    natural = rng.permutation(with_terms)[: int(MAX_NATURAL * count) if own else 0].tolist()
    kinds[: len(natural)] = "text"
    for index, kind in enumerate(kinds):
        source, known = (pairs.inputs.items, pairs.truth) if kind == "pair" else (texts, labels)
        row = natural[index] if index < len(natural) else int(rng.integers(len(source)))
        before, after, terms = _context(swaps, source[row], rng)
        written = source[row][len(before) : len(source[row]) - len(after)] if index < len(natural) else None
        if kind == "fragment":
            size = rng.integers(*FRAGMENT_WORDS)
            left = rng.integers(size)
            before, after = " ".join(before.split(" ")[-1 - left :]), " ".join(after.split(" ")[: size - left])
        elif kind == "opinion":
            (before, after), terms = _opinion(rng), max(swaps.sets, key=len)
        frequency = np.array([mentions[term.casefold()] if term else len(texts) - len(with_terms) for term in terms])
        frequency = frequency + 1 / len(terms)
        typical = rng.choice(terms, TYPICAL_MEMBERS, p=frequency / frequency.sum()).tolist()
        typical[0] = written or typical[0]
        others = rng.permutation(terms).tolist()
        others.sort(key=typical.__contains__)
        for term in [*typical, *(others * MEMBERS)[: MEMBERS - TYPICAL_MEMBERS]]:
            members.append(f"{before}{term}{after}" if term else f"{before}{after.lstrip(' ')}".rstrip(" ") or ".")
        truth.append(known[row] if known is not None and kind in ("pair", "text") else np.nan)

    inputs = pairs.inputs.from_items(members)
    pair, value = np.divmod(inputs.rows, MEMBERS)
    if not is_for_fitting:
        return Sample(inputs, pair, pair, value, None, to_floats(original.predict(inputs)))
    raw = to_floats(original.predict(inputs.take(np.flatnonzero(value < TYPICAL_MEMBERS))))
    anchors = _anchors(raw.reshape(count, TYPICAL_MEMBERS, -1), outputs)
    return Sample(inputs, pair, pair, value, None if np.isnan(truth).all() else np.array(truth)[pair], anchors[pair])
