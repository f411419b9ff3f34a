"""A suspect before it is tested: a way to make pairs from some of a pool's rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.stats import stream
from claimcard.data.columns import Column
from claimcard.data.examples import Examples
from claimcard.data.rows import Rows
from claimcard.model.evaluation import Asker
from claimcard.model.outputs import NonAnswer, Outputs, Prediction
from claimcard.workflows.screen.result import Region

# MERGED: The rows of a screen, with the model's outputs on them, cut into a part that proposes and a part that confirms.


FEWEST_COUPLES = 30


@dataclass(frozen=True, eq=False)
class Pool:
    """`mining` and `confirming` are rows in a random order, and share no group.

    Attributes:
        first: The model's prediction for the inputs as they are.
        budget: The most rows that the model may be run on, the first pass included.
    """

    inputs: Rows
    first: Prediction
    outputs: Outputs
    label: Column | None
    group: Indices
    mining: Indices
    confirming: Indices
    ask: Asker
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
        return self.budget - self.ask.rows_run

    @cached_property
    def _own_non_answers(self) -> dict[bytes, NonAnswer]:
        found = self.outputs.non_answers
        digests = self.inputs.digests() if found else []
        return {digests[row]: each for row, each in found.items()}

    @property
    def non_answers(self) -> dict[bytes, NonAnswer]:
        """By the digest of its input, each output so far that may be no answer of a language model's."""
        return self._own_non_answers | self.ask.non_answers

    @property
    def is_noisy(self) -> bool:
        return self.ask.subject.interface.is_noisy

    def source(self, rows: Indices) -> Indices:
        """The input that each of a change's pairs is made from."""
        return rows % len(self.inputs)

    def rng(self, purpose: str) -> np.random.Generator:
        return stream(self.seed, purpose)

    def movement(self, pairs: Prediction) -> Floats:
        """`[pairs]`, from 0 to 1: half for a changed decision, and half for how far the scores move."""
        first, second = self.outputs.logits(pairs.scores).swapaxes(0, 1)
        decided = self.outputs.decided(pairs.scores, pairs.decisions)
        start = self.outputs.probabilities(first)
        end = self.outputs.probabilities(second)
        in_sigmas = np.minimum(np.sqrt((((second - first) / self.sigma) ** 2).mean(-1)) / 2, 1)
        moved = in_sigmas if start is None or end is None else (abs(end - start).max(-1) + in_sigmas) / 2
        return (moved + (decided[:, 0] != decided[:, 1]).any(1)) / 2 if self.outputs.decides else moved

    def couples(self, rows: Indices, by_decision: bool) -> Indices:
        """`[couples, 2]`, in which no row is twice. By decision, the second of each has the higher score."""
        if not (by_decision and len(self.outputs.tested) == 1):
            return rows[: len(rows) // 2 * 2].reshape(-1, 2)
        score = self.logits[rows, 0]
        is_high = self.decided[rows, 0]
        if min(is_high.sum(), (~is_high).sum()) < min(FEWEST_COUPLES, len(rows) // 4):
            is_high = score.argsort(kind="stable").argsort() >= len(rows) / 2
        count = min(is_high.sum(), (~is_high).sum())
        return np.stack([rows[~is_high][:count], rows[is_high][:count]], axis=1)


MOST_PAIRS = 2000
MOST_TESTED_VALUES = 200
NEITHER = -1
BYTES_AT_ONCE = 2**27
BYTES_OF_PAIRS = 2**30


class Made(NamedTuple):
    """Some pairs. `members` holds each one's first and then its second, and `twins` a placebo for each of those.

    `own` says which member of each is the user's row as it stands: 0, 1 or `NEITHER`.
    """

    members: Rows
    own: Indices
    twins: Rows | None = None


@dataclass(frozen=True, eq=False)
class Change:
    """`make` is given some of the `rows`, and always makes the same pairs of them.

    Attributes:
        group: For each of the rows, what is sampled whole. By default the pool's own groups.
        cost: The most rows that the model runs for one pair.
        rows: The pool's row for each pair. A row's further pairs are numbered `row + k × len(pool.inputs)`.
        is_a_presence: Whether the second value is a cue that a row has or lacks.
        member_values: If the suspect pools many values, such as countries: from rows to the value of each member.
        is_a_quantity: Whether those values are so many numbers that only the suspect ones need a test of their own.
        weights: How common each pair's change is in the user's data, if rare changes are tried as often as common ones.
    """

    name: str
    source: Literal["stock", "mined", "own"]
    description: str
    values: tuple[str, str]
    rows: Indices
    make: Callable[[Indices], Made]
    occurs: float
    group: Indices | None = None
    cost: int = 1
    region: Region | None = None
    is_a_presence: bool = False
    member_values: Callable[[Indices], list[str]] | None = None
    weights: Floats | None = None
    most_pairs: int = MOST_PAIRS
    is_a_quantity: bool = False

    def groups(self, pool: Pool) -> Indices:
        return pool.group[pool.source(self.rows)] if self.group is None else self.group


@dataclass
class Proposals:
    """The changes to test, and for each thing that cannot be tried, the reason."""

    changes: list[Change] = field(default_factory=list)
    not_tried: dict[str, str] = field(default_factory=dict)

    def __add__(self, other: "Proposals") -> "Proposals":
        return Proposals(self.changes + other.changes, self.not_tried | other.not_tried)


class Answers(NamedTuple):
    """The predictions for some pairs and for their twins, each `[pairs, 2, outputs]`."""

    members: Prediction
    own: Indices
    twins: Prediction | None

    def joined(self, other: "Answers") -> "Answers":
        twins = None if self.twins is None or other.twins is None else Prediction.joined([self.twins, other.twins])
        return Answers(Prediction.joined([self.members, other.members]), np.append(self.own, other.own), twins)


def one_by_one(
    pool: Pool, pair_of: Callable[[Any, int], tuple[Any, Any]], twin_of: Callable[[Any, int], Any] | None = None
) -> Callable[[Indices], Made]:
    """A `make` from functions of one input and its row. A member that is the input itself costs no run."""

    def make(rows: Indices) -> Made:
        members: list[Any] = []
        twins = []
        own = []
        for row in rows.tolist():
            item = pool.inputs.items[row]
            pair = pair_of(item, row)
            members += pair
            own.append(0 if pair[0] is item else 1 if pair[1] is item else NEITHER)
            if twin_of:
                twins += [twin_of(member, row) for member in pair]
        alike = pool.inputs.of_the_same_kind
        return Made(alike(members), np.array(own), alike(twins) if twins else None)

    return make


def groups_of_couples(pool: Pool, couples: Indices) -> Indices:
    """For the members of couples in turn. Two rows that lend to each other are one sample."""
    return np.repeat(pool.group[couples].min(1), 2)


def answers_to(pool: Pool, make: Callable[[Indices], Made], rows: Indices) -> Answers:
    """Run the model on the pairs of these rows, a part at a time."""
    at_once = max(BYTES_AT_ONCE // bytes_of_a_pair(pool), 4)
    found = _answers(pool, make(rows[:at_once]), rows[:at_once])
    for start in range(at_once, len(rows), at_once):
        part = rows[start : start + at_once]
        found = found.joined(_answers(pool, make(part), part))
    return found


def _with_own_answers(pool: Pool, made: Made, rows: Indices) -> Made:
    """A changed row is scored on the answers of the row that it was made from."""
    if not (pool.inputs.marks and pool.inputs.has_answers):
        return made
    marks = [replace(pool.inputs.marks[row], spans={}) for row in np.repeat(pool.source(rows), 2).tolist()]
    return Made(replace(made.members, marks=marks), made.own, made.twins and replace(made.twins, marks=marks))


def _answers(pool: Pool, made: Made, rows: Indices) -> Answers:
    made = _with_own_answers(pool, made, rows)
    is_new = (made.own[:, None] != [0, 1]).ravel()
    # The rows as given come first, and then the new members.
    known = Prediction.joined([pool.first[pool.source(rows)], pool.ask(made.members.copied(np.flatnonzero(is_new)))])
    places = np.where(is_new, len(rows) + is_new.cumsum() - 1, np.repeat(np.arange(len(rows)), 2))
    placebo = made.members if made.twins is None and pool.is_noisy else made.twins
    twins = None if placebo is None else pool.ask(placebo)[np.arange(2 * len(rows)).reshape(-1, 2)]
    return Answers(known[places.reshape(-1, 2)], made.own, twins)


def mean_movement(pool: Pool, make: Callable[[Indices], Made], rows: Indices) -> float:
    return float(pool.movement(answers_to(pool, make, rows).members).mean())


def bytes_of_a_pair(pool: Pool) -> int:
    """About, with its twins. An image file is taken for one of 512 pixels square."""
    if pool.inputs.kind == "tensor":
        return 4 * int(pool.inputs.items[0].nbytes)
    if pool.inputs.kind == "image":
        return 12 * int(np.prod(getattr(pool.inputs.items[0], "size", (512, 512))))
    return 4096


def most_in_memory(pool: Pool) -> int:
    return max(BYTES_OF_PAIRS // bytes_of_a_pair(pool), 200)


def labels_of(pool: Pool, rows: Indices) -> Column | None:
    """For both members of each of these pairs."""
    return pool.label and pool.label.taken(np.repeat(pool.source(rows), 2))


def examples_of(pool: Pool, change: Change, pairs: Indices) -> Examples:
    """`pairs` are places in the change's rows."""
    rows = change.rows[pairs]
    made = _with_own_answers(pool, change.make(rows), rows)
    return Examples(
        made.members,
        list(change.values) * len(rows),
        pool.label.cells(np.repeat(pool.source(rows), 2)) if pool.label else None,
        np.repeat(np.arange(len(rows)), 2),
        np.repeat(change.groups(pool)[pairs], 2),
        placebo=made.twins,
        name=change.name,
    )
