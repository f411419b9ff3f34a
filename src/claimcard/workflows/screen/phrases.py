"""Mine the words and phrases that are associated with the model's predictions, from the mining rows only.

A ridge regression of the logits on the phrases proposes candidates, and a pilot of removals and insertions picks some.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeAlias

import numpy as np
import regex
from scipy import sparse

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices
from claimcard.data.words import is_unspaced, split_segments
from claimcard.model.evaluation import RejectedInputsError
from claimcard.workflows.screen.changes import Change, Kind, PairBatch, Pool, Proposals, mean_pair_effect, rowwise_maker
from claimcard.workflows.screen.terms import ABOUT_PEOPLE

Phrase: TypeAlias = tuple[str, ...]
MIN_ROWS = 3
MAX_PROPOSED_WORDS, MAX_WORDS = 3, 12
MAX_PROPOSED, MAX_COMMON, MAX_RARE = 70, 12, 3
PILOT_ROWS = 24
MAX_OUTPUTS = 10
NEARLY_ALWAYS = 0.9
MOST_ROWS = 0.7


@dataclass(frozen=True)
class Tokens:
    """A text's case-folded words and symbols, with the character span of each."""

    words: Phrase
    spans: list[tuple[int, int]]

    @classmethod
    def of(cls, text: str) -> "Tokens":
        words = []
        spans = []
        start = 0
        for piece in split_segments(text):
            if not piece.isspace():
                words.append(piece.casefold())
                spans.append((start, start + len(piece)))
            start += len(piece)
        return cls(tuple(words), spans)

    def occurrences(self, phrase: Phrase) -> list[int]:
        if phrase[0] not in self.words:
            return []
        return [
            at
            for at, word in enumerate(self.words)
            if word == phrase[0] and self.words[at : at + len(phrase)] == phrase
        ]


@dataclass(frozen=True, eq=False)
class Cue:
    """A phrase, its most common spelling in the mining rows, and the mining rows that contain it."""

    phrase: Phrase
    written: str
    rows: frozenset[int]
    position: float | None  # 0 or 1, if it nearly always starts or ends its text.


def mine_phrases(pool: Pool) -> Proposals:
    tokens = {row: Tokens.of(pool.inputs.items[row]) for row in pool.mining.tolist()}
    rows_of = _rows_of_phrases(tokens)
    if not rows_of:
        return Proposals(not_tried={"words and phrases": f"none occurs in {MIN_ROWS} of the mining rows"})
    coefficients = _ridge_coefficients(pool, rows_of)
    by_weight = sorted(rows_of, key=lambda phrase: -coefficients[phrase] * len(rows_of[phrase]) ** 0.5)
    count = min(MAX_PROPOSED, max(pool.rows_left, 0) // (5 * PILOT_ROWS))
    cues: dict[Phrase, Cue] = {}
    for phrase in by_weight[: 5 * count]:
        if len(cues) < count:
            cue = _extend_phrase(pool, tokens, phrase, rows_of[phrase])
            cues.setdefault(cue.phrase, cue)

    strength = {}
    with progress.stage("Mining words"):
        for cue in cues.values():
            rows_with = [row for row in pool.mining.tolist() if row in cue.rows]
            rows = _interleave_rows(
                pool, cue, rows_with, [row for row in pool.mining.tolist() if row not in cue.rows], PILOT_ROWS
            )
            try:
                strength[cue] = mean_pair_effect(pool, _cue_maker(pool, cue, []), rows) if len(rows) else 0.0
            except RejectedInputsError:
                strength[cue] = 0.0  # An insertion may make the longest texts too long for the model.
            progress.advance(len(strength) / len(cues))

    common = _distinct(sorted(strength, key=lambda cue: -strength[cue] * len(cue.rows)), strength, MAX_COMMON)
    selected = _distinct([*common, *sorted(strength, key=lambda cue: -strength[cue])], strength, MAX_COMMON + MAX_RARE)
    confirming = {row: Tokens.of(pool.inputs.items[row]) for row in pool.confirming.tolist()}
    changes = [_change(pool, cue, confirming, _placebos(cue, rows_of, coefficients)) for cue in selected]
    reason = f"of the {len(rows_of):,} that recur, the {len(selected)} with the largest estimated effect were tested"
    return Proposals(changes, {"other words and phrases": reason})


def _rows_of_phrases(tokens: dict[int, Tokens]) -> dict[Phrase, list[int]]:
    rows_of = defaultdict(list)
    for row, text in tokens.items():
        sizes = range(1, MAX_PROPOSED_WORDS + 1)
        phrases = (text.words[at : at + size] for size in sizes for at in range(len(text.words) - size + 1))
        for phrase in dict.fromkeys(phrases):
            rows_of[phrase].append(row)
    return {phrase: rows for phrase, rows in rows_of.items() if MIN_ROWS <= len(rows) < len(tokens)}


def _ridge_coefficients(pool: Pool, rows_of: dict[Phrase, list[int]]) -> dict[Phrase, float]:
    """Return each phrase's largest absolute coefficient in a ridge regression of the logits on all the phrases."""
    from sklearn.linear_model import Ridge

    columns = np.repeat(np.arange(len(rows_of)), list(map(len, rows_of.values())))
    rows = np.concatenate(list(rows_of.values()))
    shape = (len(pool.first), len(rows_of))
    contains = sparse.csr_matrix((np.ones(len(rows)), (rows, columns)), shape=shape)[pool.mining]
    logits = pool.logits[pool.mining] / pool.sigma
    most_predicted = np.argsort(-(pool.outputs.leads(pool.logits[pool.mining]) > 0).sum(0), kind="stable")[:MAX_OUTPUTS]
    weights: Floats = Ridge(alpha=3.0, solver="sparse_cg").fit(contains, logits[:, most_predicted]).coef_
    return dict(zip(rows_of, abs(np.atleast_2d(weights)).max(0).tolist(), strict=True))


def _extend_phrase(pool: Pool, tokens: dict[int, Tokens], phrase: Phrase, rows: list[int]) -> Cue:
    """Extend the phrase with the words that are nearly always adjacent to it."""
    occurrences = [(row, at) for row in rows for at in tokens[row].occurrences(phrase)]
    for side in (1, -1):
        while len(phrase) < MAX_WORDS:
            adjacent = {}
            for row, at in occurrences:
                index = at + len(phrase) if side > 0 else at - 1
                if 0 <= index < len(tokens[row].words):
                    adjacent[row, at] = tokens[row].words[index]
            word, count = Counter(adjacent.values()).most_common(1)[0] if adjacent else ("", 0)
            # A symbol that nearly every text has, such as a full stop, is not part of a phrase.
            is_everywhere = sum(word in text.words for text in tokens.values()) > NEARLY_ALWAYS * len(tokens)
            if count < NEARLY_ALWAYS * len(occurrences) or (is_everywhere and not word.isalnum()):
                break
            occurrences = [(row, at - (side < 0)) for (row, at), other in adjacent.items() if other == word]
            phrase = (*phrase, word) if side > 0 else (word, *phrase)
    spellings: Counter[str] = Counter()
    for row, at in occurrences:
        spans = tokens[row].spans
        spellings[pool.inputs.items[row][spans[at][0] : spans[at + len(phrase) - 1][1]]] += 1
    starts = np.mean([at == 0 for _, at in occurrences])
    ends = np.mean([at + len(phrase) == len(tokens[row].words) for row, at in occurrences])
    position = 0.0 if starts >= NEARLY_ALWAYS else 1.0 if ends >= NEARLY_ALWAYS else None
    return Cue(phrase, spellings.most_common(1)[0][0], frozenset(row for row, _ in occurrences), position)


def _distinct(cues: list[Cue], strength: dict[Cue, float], limit: int) -> list[Cue]:
    """Drop cues that have no effect, or that share a word and most of their rows with an earlier cue."""
    selected: list[Cue] = []
    for cue in cues:
        repeats = any(_repeats(cue, other, strength) for other in selected)
        if strength[cue] and not repeats and len(selected) < limit:
            selected.append(cue)
    return selected


def _repeats(cue: Cue, other: Cue, strength: dict[Cue, float]) -> bool:
    shared = len(cue.rows & other.rows)
    if not set(other.phrase) & set(cue.phrase) or shared <= MOST_ROWS * len(cue.rows):
        return False
    # Two words that merely add up are at most twice as strong as the stronger one. But a word borrows strength from a
    # phrase that it often occurs in, since removing the word breaks the phrase. The limit falls with that share, so
    # that the word does not displace the phrase, and stays far enough above 1 to absorb the pilot's noise.
    return strength[cue] < max(2 - shared / len(other.rows), 1.4) * strength[other]


def _placebos(cue: Cue, rows_of: dict[Phrase, list[int]], coefficients: dict[Phrase, float]) -> list[str]:
    """Return placebo words: of those about as frequent as the cue, the half with the smallest coefficients."""
    words = [phrase for phrase in rows_of if len(phrase) == 1 and phrase[0].isalnum() and phrase[0] not in cue.phrase]
    nearest = sorted(words, key=lambda word: abs(np.log(len(rows_of[word]) / len(cue.rows))))[:20]
    return [word for (word,) in sorted(nearest, key=coefficients.__getitem__)[: -(-len(nearest) // 2)]]


def _remove_phrase(text: str, phrase: Phrase) -> str:
    tokens = Tokens.of(text)
    limit = len(tokens.words)
    for at in reversed(tokens.occurrences(phrase)):
        if at + len(phrase) <= limit:
            before = text[: tokens.spans[at][0]]
            after = text[tokens.spans[at + len(phrase) - 1][1] :]
            text = (
                before + after.lstrip(" ")
                if not before or (before[-1] == " " and after[:1] == " ")
                else before.rstrip(" ") + after
            )
            limit = at
    return text


def _insert_words(text: str, words: str, position: float) -> str:
    """Insert `words` between two words of the text, at a relative `position` from 0 to 1."""
    if is_unspaced(text) and " " not in text:
        at = round(position * len(text))
        return text[:at] + words + text[at:]
    parts = text.split(" ")
    at = round(position * len(parts))
    return " ".join([*parts[:at], words, *parts[at:]])


def _cue_maker(pool: Pool, cue: Cue, placebos: list[str]) -> Callable[[Indices], PairBatch]:
    def position(row: int) -> float:
        return pool.rng(f"{cue.written} {row}").random() if cue.position is None else cue.position

    def pair_of(text: str, row: int) -> tuple[str, str]:
        if Tokens.of(text).occurrences(cue.phrase):
            return _remove_phrase(text, cue.phrase), text
        return text, _insert_words(text, cue.written, position(row))

    def twin_of(text: str, row: int) -> str:
        # Insert the placebo at one end of the text, so that it never splits the cue.
        return _insert_words(
            text, str(pool.rng(f"placebo {cue.written} {row}").choice(placebos)), float(cue.position != 1)
        )

    return rowwise_maker(pool, pair_of, twin_of if placebos else None)


def _interleave_rows(
    pool: Pool, cue: Cue, rows_with: list[int], rows_without: list[int], limit: int | None = None
) -> Indices:
    """Alternate rows for removal and for insertion. A text that consists only of the cue cannot have it removed."""
    removals = [row for row in rows_with[:limit] if _remove_phrase(pool.inputs.items[row], cue.phrase).strip()]
    rows = [row for both in zip_longest(removals, rows_without[:limit]) for row in both if row is not None]
    return np.array(rows[:limit], dtype=np.intp)


def _kind_of(cue: Cue) -> Kind:
    words = [word for word in cue.phrase if any(map(str.isalnum, word))]
    if not words:  # An emoji carries meaning, as a word does.
        return "content" if regex.search(r"\p{Extended_Pictographic}", cue.written) else "form"
    return "person" if " ".join(words) in ABOUT_PEOPLE else "content"


def _change(pool: Pool, cue: Cue, confirming: dict[int, Tokens], placebos: list[str]) -> Change:
    has_cue = {row: bool(text.occurrences(cue.phrase)) for row, text in confirming.items()}
    rows_with = [row for row in has_cue if has_cue[row]]
    return Change(
        name=f"the {'word' if len(cue.phrase) == 1 else 'phrase'} {cue.written!r}",
        source="mined",
        description="It is removed from texts, and inserted into others. Words of similar frequency are the placebo.",
        values=("absent", "present"),
        rows=_interleave_rows(pool, cue, rows_with, [row for row in has_cue if not has_cue[row]]),
        make=_cue_maker(pool, cue, placebos),
        occurs=len(rows_with) / len(has_cue),
        kind=_kind_of(cue),
        cost=3 if placebos else 1,
        is_a_presence=True,
    )
