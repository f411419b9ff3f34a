"""Whether a repair keeps the task: overall, in every class that the model can output, and in every named group.

A shortcut helps on ordinary rows, where it agrees with the label, so the main evidence is the pairs, in which the
concept is balanced within each label. Ordinary rows supply the classes and groups that the pairs lack.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import log_expit, ndtri

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.stats import codes
from claimcard.data.columns import fold
from claimcard.evidence.bounds import ONE_SIDED_ALPHA, estimate_mean, loss_upper_bound, net_lower_bound, unit_shares
from claimcard.evidence.error_rates import beats_chance, predicted_classes
from claimcard.model.outputs import OperatingPoint, Outputs
from claimcard.workflows.repair.samples import Sample, rule_and_logits

NEARLY_ALL = 0.8
MIN_GROUPS_IN_CLASS = 10
MIN_RETAINED_FLAGS = 0.75
ORDINARY = "the ordinary rows"


class Part(NamedTuple):
    """A part of the data. `key` identifies it across the sets of inputs."""

    kind: Literal["overall", "class", "group"]
    key: tuple[str, ...]


OVERALL = Part("overall", ())


@dataclass(frozen=True, eq=False)
class Scores:
    """The scores of some rows under the original and the repaired model: 1 if correct, and 0 otherwise.

    A regressor's score is 1 − squared error / target variance, so that its mean is the variance explained.

    Attributes:
        rows: The rows of the sample.
        allowance: The loss that removing the concept explains, on ordinary rows that may contain it.
    """

    title: str
    rows: Indices
    before: Floats
    after: Floats
    group: Indices
    allowance: float = 0.0

    @property
    def units(self) -> int:
        return len(np.unique(self.group))

    @property
    def loss(self) -> float:
        return float((self.before - self.after).mean()) if len(self.rows) else 0.0

    def bound(self, scale: float = 1) -> float:
        return loss_upper_bound(self.before - self.after, self.group, scale)


@dataclass(frozen=True, eq=False)
class Task:
    """The task on one set of inputs.

    Attributes:
        source: The name of the set.
        measure: The name of the mean score.
        classes: Each row's true class. None without labels, and for a regressor.
        loss: A smooth measure of the repaired model's error, over all the rows.
        flags: With several independent outputs, whether each row gets each flag from the original and from the repair.
    """

    source: str
    measure: str
    parts: dict[Part, Scores]
    is_labelled: bool
    classes: Indices | None
    loss: float
    flags: dict[str, Scores] = field(default_factory=dict)

    @property
    def overall(self) -> Scores:
        return self.parts[OVERALL]

    def is_guessing(self, part: Part) -> bool:
        """Whether the labels fail to show that the repaired model beats chance. It may have known only the concept."""
        scores = self.parts[part]
        if not self.is_labelled or part.kind == "class" or scores.units < MIN_GROUPS_IN_CLASS:
            return False
        if self.classes is None:
            return part is OVERALL and estimate_mean(scores.after, scores.group, tests=10).low <= 0
        classes = self.classes[scores.rows]
        large = [each for each in np.unique(classes) if len(set(scores.group[classes == each])) >= MIN_GROUPS_IN_CLASS]
        rows = np.isin(classes, large)
        # The bound is strict, because a model that knows only the concept is exactly at chance.
        return len(large) > 1 and not beats_chance(scores.after[rows], classes[rows], scores.group[rows], tests=10)

    def lost_flags(self, tolerance: float) -> Iterator[Scores]:
        """Yield the outputs that the repair flags less often. A rare flag can vanish with little loss of accuracy."""
        for scores in self.flags.values():
            if scores.before.any():
                shares = unit_shares(scores.before - scores.after, np.ones(len(scores.rows)), codes(scores.group))
                is_significant = scores.loss > 0 and net_lower_bound(shares, ONE_SIDED_ALPHA) > tolerance
                if is_significant or scores.after[scores.before > 0].mean() < MIN_RETAINED_FLAGS:
                    yield scores


def measure_task(
    sample: Sample, raw: Floats, outputs: Outputs, point: OperatingPoint, source: str = "the pairs"
) -> Task:
    """Measure the task before and after a repair. `raw` holds the repaired model's outputs.

    Without labels, the target is the answer that the original gave to nearly every member of a pair.
    """
    old_rule, old = rule_and_logits(outputs, point, sample.raw)
    new_rule, new = rule_and_logits(outputs, point, raw)
    averaged = sample.pair_means(old)
    loss = float((((new - averaged) / np.maximum(averaged.std(0), 1e-30)) ** 2).mean())
    is_labelled = sample.truth is not None
    measure = "accuracy" if is_labelled else "agreement with the original"
    before, counted = np.ones(len(sample)), np.ones(len(sample), dtype=bool)
    classes = None
    parts, flags = {}, {}

    def scores(title: str, among: Flags, before: Floats | Flags, after: Floats | Flags) -> Scores:
        rows = np.flatnonzero(among)
        return Scores(title, rows, before[rows].astype(float), after[rows].astype(float), sample.group[rows])

    if outputs.kind == "value":
        target = averaged if sample.truth is None else sample.truth[:, None]
        variance = np.maximum(target.var(0), 1e-30)
        explained, after = (1 - ((values - target) ** 2 / variance).mean(1) for values in (old, new))
        measure, before, loss = "variance explained", explained if is_labelled else before, float(1 - after.mean())
    elif sample.truth is not None:
        classes = sample.truth.astype(np.intp)
        before, after = (1.0 * (predicted_classes(*each) == classes) for each in ((old_rule, old), (new_rule, new)))
        true_logit = new[np.arange(len(new)), classes] if new.shape[1] > 1 else new[:, 0] * (2 * classes - 1)
        loss = float(-log_expit(true_logit).mean())
    elif outputs.picks_one or len(outputs.tested) == 1:
        classes = predicted_classes(old_rule, old)
        counted, after = _has_one_answer(sample.pair, classes), 1.0 * (predicted_classes(new_rule, new) == classes)
    else:
        was_flagged, is_flagged = old_rule.leads(old) > 0, new_rule.leads(new) > 0
        is_settled = np.column_stack([_has_one_answer(sample.pair, 1 * column) for column in was_flagged.T])
        counted = is_settled.sum(1) > 0
        after = ((was_flagged == is_flagged) & is_settled).sum(1) / np.maximum(is_settled.sum(1), 1)
        for name, settled, was, now in zip(outputs.names, is_settled.T, was_flagged.T, is_flagged.T, strict=True):
            parts[Part("class", (name,))] = scores(f"the output {name!r}", settled, before, was == now)
            flags[name] = scores(f"the output {name!r}", settled & (was | now), was, now)

    if classes is not None and _has_fixed_classes(sample):
        for code, name in enumerate(class_names(outputs)):
            parts[Part("class", (name,))] = scores(f"the class {name!r}", counted & (classes == code), before, after)
    for column in sample.by:
        for code, value in enumerate(column.values):
            part = Part("group", (fold(column.name), fold(str(value))))
            parts[part] = scores(
                f"the group {value!r} of {column.name!r}", counted & (column.codes == code), before, after
            )
    parts = {OVERALL: scores("all rows", counted, before, after)} | parts
    return Task(source, measure, parts, is_labelled, classes if is_labelled else None, loss, flags)


def class_names(outputs: Outputs) -> list[str]:
    return outputs.names if outputs.exclusive else ["negative", "positive"]


def _has_fixed_classes(sample: Sample) -> bool:
    """Whether an output means the same in every row, which it does not if each row has its own answers."""
    return len({marks.answers for marks in sample.inputs.marks or ()}) <= 1


def _has_one_answer(pair: Indices, answers: Indices) -> Flags:
    """Mark the rows whose answer nearly all members of their pair share: both of two, but not every one of many."""
    same = codes(pair * (answers.max() + 1) + answers)
    return np.bincount(same)[same] >= NEARLY_ALL * np.bincount(pair)[pair]


def with_allowances(
    ordinary: Task, pairs: Sequence[tuple[Sample, Floats]], outputs: Outputs, point: OperatingPoint
) -> Task:
    """Let each class of the ordinary rows lose what it loses in the pairs, under the value that helped it most.

    A class without pairs gets no allowance, and neither does a named group, since a group may need the concept.
    """
    allowances = dict.fromkeys(ordinary.parts, 0.0)
    for sample, raw in pairs:
        assert sample.value is not None
        truth = sample.truth if ordinary.classes is not None else None
        task = measure_task(replace(sample, pair=sample.inputs.rows, truth=truth), raw, outputs, point)
        for part in (task.parts.keys() & allowances.keys()) - {part for part in allowances if part.kind == "group"}:
            scores = task.parts[part]
            if scores.units >= MIN_GROUPS_IN_CLASS:
                losses = unit_shares(scores.before - scores.after, np.ones(len(scores.rows)), sample.value[scores.rows])
                allowances[part] += max(float(losses.max()), 0.0)
    if sizes := {part: len(scores.rows) for part, scores in ordinary.parts.items() if part.kind == "class"}:
        allowances[OVERALL] = sum(allowances[part] * size for part, size in sizes.items()) / max(sum(sizes.values()), 1)
    parts = {part: replace(scores, allowance=allowances[part]) for part, scores in ordinary.parts.items()}
    # A flag that depends on the concept is expected to change.
    flags = {name: each for name, each in ordinary.flags.items() if not allowances[Part("class", (name,))]}
    return replace(ordinary, parts=parts, flags=flags)


def measure_tasks(
    pairs: Sequence[tuple[Sample, Floats]],
    keep: tuple[Sample, Floats] | None,
    keep_has_concept: bool,
    outputs: Outputs,
    point: OperatingPoint,
    names: Sequence[str] = (),
) -> list[Task]:
    """Measure the task on each concept's pairs, and then on the ordinary rows, given the repaired model's outputs."""
    sources = [f"the pairs of {name!r}" for name in names] if len(names) > 1 else ["the pairs"] * len(pairs)
    tasks = [measure_task(*each, outputs, point, source) for each, source in zip(pairs, sources, strict=True)]
    if keep is None:
        return tasks
    ordinary = measure_task(*keep, outputs, point, ORDINARY)
    return [*tasks, with_allowances(ordinary, pairs, outputs, point) if keep_has_concept else ordinary]


def class_losses(tasks: Sequence[Task], outputs: Outputs) -> Floats:
    """Return the estimated loss in each class, over the rows of all the tasks. It is −1 for a class without rows."""
    losses = []
    for name in class_names(outputs):
        parts = [task.parts[part] for task in tasks if (part := Part("class", (name,))) in task.parts]
        rows = sum(len(scores.rows) for scores in parts)
        losses.append(sum(scores.loss * len(scores.rows) for scores in parts) / rows if rows else -1)
    return np.array(losses)


def predicted_loss(tasks: Sequence[Task], scale: float) -> float:
    """Predict the largest bound on any part's loss, in a test with `scale` times the rows of all these tasks."""
    predictions = [-1.0]
    for part in dict.fromkeys(part for task in tasks for part in task.parts):
        scores = [task.parts[part] for task in tasks if part in task.parts]
        if units := sum(each.units for each in scores):
            losses = np.concatenate([each.before - each.after - each.allowance for each in scores])
            predictions.append(losses.mean() + ndtri(1 - ONE_SIDED_ALPHA) * losses.std() / np.sqrt(scale * units))
    return float(max(predictions))


def largest_loss(tasks: Sequence[Task], chance: float) -> float:
    """Return the largest estimated loss in any part, beyond its allowance and the loss of `chance` groups."""
    parts = [scores for task in tasks for scores in task.parts.values() if scores.units]
    return max((scores.loss - scores.allowance - chance / scores.units for scores in parts), default=0.0)
