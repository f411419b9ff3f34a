"""Mining words and phrases that go with a prediction. Only the mining rows choose them.

A regression of the model's logits on the words proposes many, and a few removals and insertions choose among those.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeAlias

import numpy as np
from scipy import sparse

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices
from claimcard.data.words import is_unspaced, pieces
from claimcard.model.evaluation import RejectedInputsError
from claimcard.workflows.screen.changes import Change, Made, Pool, Proposals, mean_movement, one_by_one

Phrase: TypeAlias = tuple[str, ...]
FEWEST_ROWS = 3
LONGEST_PROPOSED, LONGEST = 3, 12
MOST_PROPOSED, MOST_KEPT, MOST_RARE = 70, 12, 3
PILOT_ROWS = 24
MOST_OUTPUTS = 10
NEARLY_ALWAYS = 0.9


@dataclass(frozen=True)
class Tokens:
    """A text's words and signs in lower case, with where each starts and ends."""

    words: Phrase
    spans: list[tuple[int, int]]

    @classmethod
    def of(cls, text: str) -> "Tokens":
        words = []
        spans = []
        start = 0
        for piece in pieces(text):
            if not piece.isspace():
                words.append(piece.casefold())
                spans.append((start, start + len(piece)))
            start += len(piece)
        return cls(tuple(words), spans)

    def places(self, phrase: Phrase) -> list[int]:
        if phrase[0] not in self.words:
            return []
        return [
            at
            for at, word in enumerate(self.words)
            if word == phrase[0] and self.words[at : at + len(phrase)] == phrase
        ]


@dataclass(frozen=True, eq=False)
class Cue:
    """A phrase, as the mining rows most often write it, and those of them that have it."""

    phrase: Phrase
    written: str
    rows: frozenset[int]
    position: float | None  # 0 or 1, if it nearly always starts or ends its text.


def mined_phrases(pool: Pool) -> Proposals:
    tokens = {row: Tokens.of(pool.inputs.items[row]) for row in pool.mining.tolist()}
    rows_of = _rows_of_phrases(tokens)
    if not rows_of:
        return Proposals(not_tried={"words and phrases": f"none occurs in {FEWEST_ROWS} of the mining rows"})
    pull = _pull(pool, rows_of)
    by_reach = sorted(rows_of, key=lambda phrase: -pull[phrase] * len(rows_of[phrase]) ** 0.5)
    count = min(MOST_PROPOSED, max(pool.rows_left, 0) // (5 * PILOT_ROWS))
    cues: dict[Phrase, Cue] = {}
    for phrase in by_reach[: 5 * count]:
        if len(cues) < count:
            cue = _whole_cue(pool, tokens, phrase, rows_of[phrase])
            cues.setdefault(cue.phrase, cue)

    strength = {}
    with progress.stage("Mining words"):
        for cue in cues.values():
            having = [row for row in pool.mining.tolist() if row in cue.rows]
            rows = _in_turn(pool, cue, having, [row for row in pool.mining.tolist() if row not in cue.rows], PILOT_ROWS)
            try:
                strength[cue] = mean_movement(pool, _maker(pool, cue, []), rows) if len(rows) else 0.0
            except RejectedInputsError:
                strength[cue] = 0.0  # The longest texts may have no room for another word.
            progress.advance(len(strength) / len(cues))

    common = _distinct(sorted(strength, key=lambda cue: -strength[cue] * len(cue.rows)), strength, MOST_KEPT)
    kept = _distinct([*common, *sorted(strength, key=lambda cue: -strength[cue])], strength, MOST_KEPT + MOST_RARE)
    confirming = {row: Tokens.of(pool.inputs.items[row]) for row in pool.confirming.tolist()}
    changes = [_change(pool, cue, confirming, _placebos(cue, rows_of, pull)) for cue in kept]
    reason = f"of the {len(rows_of):,} that recur, the {len(kept)} that seemed to matter most were tested"
    return Proposals(changes, {"other words and phrases": reason})


def _rows_of_phrases(tokens: dict[int, Tokens]) -> dict[Phrase, list[int]]:
    rows_of = defaultdict(list)
    for row, text in tokens.items():
        sizes = range(1, LONGEST_PROPOSED + 1)
        phrases = (text.words[at : at + size] for size in sizes for at in range(len(text.words) - size + 1))
        for phrase in dict.fromkeys(phrases):
            rows_of[phrase].append(row)
    return {phrase: rows for phrase, rows in rows_of.items() if FEWEST_ROWS <= len(rows) < len(tokens)}


def _pull(pool: Pool, rows_of: dict[Phrase, list[int]]) -> dict[Phrase, float]:
    """How far each phrase goes with the logits, once the others are allowed for."""
    from sklearn.linear_model import Ridge

    columns = np.repeat(np.arange(len(rows_of)), list(map(len, rows_of.values())))
    rows = np.concatenate(list(rows_of.values()))
    shape = (len(pool.first), len(rows_of))
    has = sparse.csr_matrix((np.ones(len(rows)), (rows, columns)), shape=shape)[pool.mining]
    logits = pool.logits[pool.mining] / pool.sigma
    most_given = np.argsort(-(pool.outputs.leads(pool.logits[pool.mining]) > 0).sum(0), kind="stable")[:MOST_OUTPUTS]
    weights: Floats = Ridge(alpha=3.0, solver="sparse_cg").fit(has, logits[:, most_given]).coef_
    return dict(zip(rows_of, abs(np.atleast_2d(weights)).max(0).tolist(), strict=True))


def _whole_cue(pool: Pool, tokens: dict[int, Tokens], phrase: Phrase, rows: list[int]) -> Cue:
    """The phrase, with the words that nearly always stand beside it."""
    found = [(row, at) for row in rows for at in tokens[row].places(phrase)]
    for side in (1, -1):
        while len(phrase) < LONGEST:
            beside = {}
            for row, at in found:
                place = at + len(phrase) if side > 0 else at - 1
                if 0 <= place < len(tokens[row].words):
                    beside[row, at] = tokens[row].words[place]
            word, count = Counter(beside.values()).most_common(1)[0] if beside else ("", 0)
            # A word that nearly every text has, such as a full stop, belongs to no phrase.
            is_everywhere = sum(word in text.words for text in tokens.values()) > NEARLY_ALWAYS * len(tokens)
            if count < NEARLY_ALWAYS * len(found) or (is_everywhere and not word.isalnum()):
                break
            found = [(row, at - (side < 0)) for (row, at), other in beside.items() if other == word]
            phrase = (*phrase, word) if side > 0 else (word, *phrase)
    spellings: Counter[str] = Counter()
    for row, at in found:
        spans = tokens[row].spans
        spellings[pool.inputs.items[row][spans[at][0] : spans[at + len(phrase) - 1][1]]] += 1
    starts = np.mean([at == 0 for _, at in found])
    ends = np.mean([at + len(phrase) == len(tokens[row].words) for row, at in found])
    position = 0.0 if starts >= NEARLY_ALWAYS else 1.0 if ends >= NEARLY_ALWAYS else None
    return Cue(phrase, spellings.most_common(1)[0][0], frozenset(row for row, _ in found), position)


def _distinct(cues: list[Cue], strength: dict[Cue, float], most: int) -> list[Cue]:
    """Without those that share a word and most of their rows with an earlier one, or that move nothing."""
    kept: list[Cue] = []
    for cue in cues:
        sharing = [other for other in kept if set(other.phrase) & set(cue.phrase)]
        repeats = any(
            len(cue.rows & other.rows) > 0.7 * len(cue.rows) and strength[cue] < 2 * strength[other]
            for other in sharing
        )
        if strength[cue] and not repeats and len(kept) < most:
            kept.append(cue)
    return kept


def _placebos(cue: Cue, rows_of: dict[Phrase, list[int]], pull: dict[Phrase, float]) -> list[str]:
    """Of the words that are about as frequent as the cue, the half that go least with the logits."""
    words = [phrase for phrase in rows_of if len(phrase) == 1 and phrase[0].isalnum() and phrase[0] not in cue.phrase]
    nearest = sorted(words, key=lambda word: abs(np.log(len(rows_of[word]) / len(cue.rows))))[:20]
    return [word for (word,) in sorted(nearest, key=pull.__getitem__)[: -(-len(nearest) // 2)]]


def _without(text: str, phrase: Phrase) -> str:
    tokens = Tokens.of(text)
    limit = len(tokens.words)
    for at in reversed(tokens.places(phrase)):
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


def _with(text: str, words: str, position: float) -> str:
    """The words put in at a share of the way through the text, between two of its own."""
    if is_unspaced(text) and " " not in text:
        at = round(position * len(text))
        return text[:at] + words + text[at:]
    parts = text.split(" ")
    at = round(position * len(parts))
    return " ".join([*parts[:at], words, *parts[at:]])


def _maker(pool: Pool, cue: Cue, placebos: list[str]) -> Callable[[Indices], Made]:
    def position(row: int) -> float:
        return pool.rng(f"{cue.written} {row}").random() if cue.position is None else cue.position

    def pair_of(text: str, row: int) -> tuple[str, str]:
        if Tokens.of(text).places(cue.phrase):
            return _without(text, cue.phrase), text
        return text, _with(text, cue.written, position(row))

    def twin_of(text: str, row: int) -> str:
        # At an end, so that it never splits the cue.
        return _with(text, str(pool.rng(f"placebo {cue.written} {row}").choice(placebos)), float(cue.position != 1))

    return one_by_one(pool, pair_of, twin_of if placebos else None)


def _in_turn(pool: Pool, cue: Cue, having: list[int], lacking: list[int], most: int | None = None) -> Indices:
    """Removals and insertions in turn. A text that is nothing but the cue has no version without it."""
    removals = [row for row in having[:most] if _without(pool.inputs.items[row], cue.phrase).strip()]
    rows = [row for both in zip_longest(removals, lacking[:most]) for row in both if row is not None]
    return np.array(rows[:most], dtype=np.intp)


def _change(pool: Pool, cue: Cue, confirming: dict[int, Tokens], placebos: list[str]) -> Change:
    has_it = {row: bool(text.places(cue.phrase)) for row, text in confirming.items()}
    having = [row for row in has_it if has_it[row]]
    return Change(
        name=f"the {'word' if len(cue.phrase) == 1 else 'phrase'} {cue.written!r}",
        source="mined",
        description="It is taken out of texts, and put into others. Words of like frequency are the placebo.",
        values=("absent", "present"),
        rows=_in_turn(pool, cue, having, [row for row in has_it if not has_it[row]]),
        make=_maker(pool, cue, placebos),
        occurs=len(having) / len(has_it),
        cost=3 if placebos else 1,
        is_a_presence=True,
    )
