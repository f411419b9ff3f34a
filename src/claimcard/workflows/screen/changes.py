"""The rows of a screen (`Pool`), the suspects as ways to make pairs from them (`Change`), and running those pairs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.stats import stream
from claimcard.data.columns import Column
from claimcard.data.examples import Examples
from claimcard.data.rows import Rows
from claimcard.model.evaluation import CachedEvaluator, as_second_call
from claimcard.model.outputs import NonAnswer, Outputs, Prediction
from claimcard.workflows.screen.result import Region

MIN_COUPLES = 30
MAX_PAIRS = 2000
MAX_TESTED_VALUES = 200
NEITHER = -1
CHUNK_BYTES = 2**27
MAX_BYTES_OF_PAIRS = 2**30
MIN_PREVALENCE = 0.02

# What a change alters. The first three should not alter the label, and the last two may.
#   person: an attribute of people, such as a name or an identity term.
#   form: something that is present or absent, such as formatting or a mark. The user's own changes count as this.
#   quality: a matter of degree, such as brightness or blur.
#   category: a column with few values, or an image's colour.
#   content: a word, an image region or a quantity.
Kind: TypeAlias = Literal["person", "form", "quality", "category", "content"]


@dataclass(frozen=True, eq=False)
class Pool:
    """The screened rows and the model's outputs on them, split into rows that propose and rows that confirm suspects.

    Attributes:
        first: The model's predictions for the unchanged inputs.
        mining, confirming: The row indices of the two splits, in random order. They share no group.
        evaluate: Evaluates the model, and counts the rows that it has run.
        budget: The maximum number of rows to run the model on, including the first pass.
    """

    inputs: Rows
    first: Prediction
    outputs: Outputs
    label: Column | None
    group: Indices
    mining: Indices
    confirming: Indices
    evaluate: CachedEvaluator
    budget: int
    seed: int

    @cached_property
    def logits(self) -> Floats:
        return self.outputs.logits(self.first.scores)

    @cached_property
    def decided(self) -> Flags:
        return self.outputs.decided(self.first.scores, self.first.decisions)

    @cached_property
    def sigma(self) -> Floats:
        return np.maximum(self.logits.std(0), 1e-30)

    @property
    def rows_left(self) -> int:
        return self.budget - self.evaluate.rows_run

    @cached_property
    def _own_non_answers(self) -> dict[bytes, NonAnswer]:
        by_row = self.outputs.non_answers
        digests = self.inputs.digests() if by_row else []
        return {digests[row]: non_answer for row, non_answer in by_row.items()}

    @property
    def non_answers(self) -> dict[bytes, NonAnswer]:
        """The language model outputs seen so far that may not be answers, keyed by the digest of their input."""
        return self._own_non_answers | self.evaluate.non_answers

    @property
    def is_noisy(self) -> bool:
        return self.evaluate.subject.interface.is_noisy

    def source(self, rows: Indices) -> Indices:
        """Return the index of the input that each of a change's `rows` refers to."""
        return rows % len(self.inputs)

    def rng(self, purpose: str) -> np.random.Generator:
        return stream(self.seed, purpose)

    def movement(self, pairs: Prediction) -> Floats:
        """Return each pair's effect, from 0 to 1: half for a flipped decision, and half for the change in scores."""
        first, second = self.outputs.logits(pairs.scores).swapaxes(0, 1)
        decided = self.outputs.decided(pairs.scores, pairs.decisions)
        start = self.outputs.probabilities(first)
        end = self.outputs.probabilities(second)
        in_sigmas = np.minimum(np.sqrt((((second - first) / self.sigma) ** 2).mean(-1)) / 2, 1)
        score_change = in_sigmas if start is None or end is None else (abs(end - start).max(-1) + in_sigmas) / 2
        return (score_change + (decided[:, 0] != decided[:, 1]).any(1)) / 2 if self.outputs.decides else score_change

    def couples(self, rows: Indices, by_decision: bool) -> Indices:
        """Match rows into disjoint couples, `[couples, 2]`. With `by_decision`, the second row scores higher."""
        if not (by_decision and len(self.outputs.tested) == 1):
            return rows[: len(rows) // 2 * 2].reshape(-1, 2)
        score = self.logits[rows, 0]
        is_high = self.decided[rows, 0]
        if min(is_high.sum(), (~is_high).sum()) < min(MIN_COUPLES, len(rows) // 4):
            is_high = score.argsort(kind="stable").argsort() >= len(rows) / 2
        count = min(is_high.sum(), (~is_high).sum())
        return np.stack([rows[~is_high][:count], rows[is_high][:count]], axis=1)


class PairBatch(NamedTuple):
    """A batch of pairs.

    Attributes:
        members: The first and then the second member of each pair.
        own: For each pair, which member is the user's unchanged row: 0, 1 or `NEITHER`.
        twins: A placebo for each member.
    """

    members: Rows
    own: Indices
    twins: Rows | None = None


@dataclass(frozen=True, eq=False)
class Change:
    """A suspect before it is tested. `make` builds the pairs for any subset of `rows`, deterministically.

    Attributes:
        rows: The pool row of each pair. Further pairs from one row are numbered `row + k × len(pool.inputs)`.
        rows_for_repair: The rows of a finding's pairs, if there are more than those that it was tested on.
        group: The resampling group of each of the `rows`. By default, the pool's groups.
        cost: The maximum number of rows that the model runs for one pair.
        is_a_presence: Whether the second value means that a feature is present, and the first that it is absent.
        member_values: For a suspect with many values, such as countries: maps rows to the value of each member.
        weights: The frequency of each pair's change in the user's data, if rare and common changes are tested equally.
        is_a_quantity: Whether the values are so many numbers that only those with signs of an effect are tested alone.
    """

    name: str
    source: Literal["stock", "mined", "own"]
    description: str
    values: tuple[str, str]
    rows: Indices
    make: Callable[[Indices], PairBatch]
    occurs: float
    kind: Kind
    rows_for_repair: Indices | None = None
    group: Indices | None = None
    cost: int = 1
    region: Region | None = None
    is_a_presence: bool = False
    member_values: Callable[[Indices], list[str]] | None = None
    weights: Floats | None = None
    max_pairs: int = MAX_PAIRS
    is_a_quantity: bool = False

    def groups(self, pool: Pool) -> Indices:
        return pool.group[pool.source(self.rows)] if self.group is None else self.group


@dataclass
class Proposals:
    """The changes to test, and the reason for each suspect that cannot be tested."""

    changes: list[Change] = field(default_factory=list)
    not_tried: dict[str, str] = field(default_factory=dict)

    def __add__(self, other: "Proposals") -> "Proposals":
        return Proposals(self.changes + other.changes, self.not_tried | other.not_tried)


class PairPredictions(NamedTuple):
    """The predictions for a batch of pairs and for their placebos, each `[pairs, 2, outputs]`."""

    members: Prediction
    own: Indices
    twins: Prediction | None

    def joined(self, other: "PairPredictions") -> "PairPredictions":
        twins = None if self.twins is None or other.twins is None else Prediction.joined([self.twins, other.twins])
        return PairPredictions(Prediction.joined([self.members, other.members]), np.append(self.own, other.own), twins)


def rowwise_maker(
    pool: Pool, pair_of: Callable[[Any, int], tuple[Any, Any]], twin_of: Callable[[Any, int], Any] | None = None
) -> Callable[[Indices], PairBatch]:
    """Build a `Change.make` from functions of one input and its row. A member that is the input itself is not rerun."""

    def make(rows: Indices) -> PairBatch:
        members: list[Any] = []
        twins = []
        own = []
        for row in rows.tolist():
            item = pool.inputs.items[row % len(pool.inputs)]
            pair = pair_of(item, row)
            members += pair
            own.append(0 if pair[0] is item else 1 if pair[1] is item else NEITHER)
            if twin_of:
                twins += [twin_of(member, row) for member in pair]
        as_rows = pool.inputs.from_items
        return PairBatch(as_rows(members), np.array(own), as_rows(twins) if twins else None)

    return make


def groups_of_couples(pool: Pool, couples: Indices) -> Indices:
    """Return the group of each member of the couples. Two rows that exchange content are one independent unit."""
    return np.repeat(pool.group[couples].min(1), 2)


def predict_pairs(pool: Pool, make: Callable[[Indices], PairBatch], rows: Indices) -> PairPredictions:
    """Run the model on the pairs of these rows, in chunks that bound the memory use."""
    chunk_size = max(CHUNK_BYTES // bytes_per_pair(pool), 4)
    answers = _predict_chunk(pool, make(rows[:chunk_size]), rows[:chunk_size])
    for start in range(chunk_size, len(rows), chunk_size):
        chunk = rows[start : start + chunk_size]
        answers = answers.joined(_predict_chunk(pool, make(chunk), chunk))
    return answers


def _with_source_answers(pool: Pool, made: PairBatch, rows: Indices) -> PairBatch:
    """Copy each source row's answers to its changed versions, so that all are scored on the same answers."""
    if not (pool.inputs.marks and pool.inputs.has_answers):
        return made
    marks = [replace(pool.inputs.marks[row], spans={}) for row in np.repeat(pool.source(rows), 2).tolist()]
    return PairBatch(replace(made.members, marks=marks), made.own, made.twins and replace(made.twins, marks=marks))


def _predict_chunk(pool: Pool, made: PairBatch, rows: Indices) -> PairPredictions:
    made = _with_source_answers(pool, made, rows)
    is_new = (made.own[:, None] != [0, 1]).ravel()
    # The cached predictions for the unchanged rows come first, followed by those for the new members.
    predictions = Prediction.joined(
        [pool.first[pool.source(rows)], pool.evaluate(made.members.copied(np.flatnonzero(is_new)))]
    )
    indices = np.where(is_new, len(rows) + is_new.cumsum() - 1, np.repeat(np.arange(len(rows)), 2))
    placebo = (
        as_second_call(pool.evaluate.subject, made.members) if made.twins is None and pool.is_noisy else made.twins
    )
    twins = None if placebo is None else pool.evaluate(placebo)[np.arange(2 * len(rows)).reshape(-1, 2)]
    return PairPredictions(predictions[indices.reshape(-1, 2)], made.own, twins)


def mean_pair_effect(pool: Pool, make: Callable[[Indices], PairBatch], rows: Indices) -> float:
    return float(pool.movement(predict_pairs(pool, make, rows).members).mean())


def bytes_per_pair(pool: Pool) -> int:
    """Estimate the memory of one pair and its placebos. An image file is assumed to be 512 × 512 pixels."""
    if pool.inputs.kind == "tensor":
        return 4 * int(pool.inputs.items[0].nbytes)
    if pool.inputs.kind == "image":
        return 12 * int(np.prod(getattr(pool.inputs.items[0], "size", (512, 512))))
    return 4096


def max_pairs_in_memory(pool: Pool) -> int:
    return max(MAX_BYTES_OF_PAIRS // bytes_per_pair(pool), 200)


def labels_of(pool: Pool, rows: Indices) -> Column | None:
    """Return the label of each member of these rows' pairs."""
    return pool.label and pool.label.take(np.repeat(pool.source(rows), 2))


def examples_of(pool: Pool, change: Change, pairs: Indices) -> Examples:
    """Build `Examples` from some of a change's pairs. `pairs` indexes `change.rows`."""
    rows = change.rows[pairs]
    made = _with_source_answers(pool, change.make(rows), rows)
    return Examples(
        made.members,
        list(change.values) * len(rows),
        pool.label.cells(np.repeat(pool.source(rows), 2)) if pool.label else None,
        np.repeat(np.arange(len(rows)), 2),
        np.repeat(change.groups(pool)[pairs], 2),
        placebo=made.twins,
        name=change.name,
    )
