"""Whether a repaired model still does its task.

A shortcut helps on ordinary rows, where it agrees with the label. So the task is measured on pairs, which are balanced
in the concept within each label. Without labels, the right answer is the one that the original gave to every member.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_expit

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.operating_point import OperatingPoint
from claimcard.core.outputs import Outputs
from claimcard.core.stats import codes, means_by
from claimcard.measure.labels import answers_of
from claimcard.repairing.samples import Sample, reading

FEWEST_IN_CLASS = 10
NEARLY_ALL = 0.8
COLLAPSE = 0.75  # Of a class's earlier recall.


@dataclass(frozen=True, eq=False)
class Task:
    """Each counted row's result under the original and under the repair: 1 if it is right, and 0 if not.

    A regressor's is 1 less its squared error over the target's variance, so that the mean is the variance explained.

    Attributes:
        measure: What the mean of those is called.
        classes: Each row's right class. None for a regressor.
        loss: A smooth measure of the repair's error, on all the rows.
    """

    measure: str
    before: Floats
    after: Floats
    classes: Indices | None
    group: Indices
    is_labelled: bool
    loss: float

    def collapsed(self) -> list[tuple[int, float, float]]:
        """Each class that has lost a quarter of its recall, with the recall before and after."""
        found = []
        for each in np.unique(self.classes).tolist() if self.classes is not None else ():
            rows = self.classes == each
            before = float(self.before[rows].mean())
            after = float(self.after[rows].mean())
            is_large = len(np.unique(self.group[rows])) >= FEWEST_IN_CLASS
            is_gone = not after and len(np.unique(self.group[rows & (self.before > 0)])) >= 3
            if is_gone or (is_large and after < COLLAPSE * before):
                found.append((each, before, after))
        return found


def task_of(sample: Sample, raw: Floats, outputs: Outputs, point: OperatingPoint) -> Task:
    """`raw` holds the repaired model's outputs."""
    old_reading, old = reading(outputs, point, sample.raw)
    new_reading, new = reading(outputs, point, raw)
    averaged = means_by(sample.pair, old, sample.pair.max() + 1)[sample.pair]
    drift = float((((new - averaged) / np.maximum(averaged.std(0), 1e-30)) ** 2).mean())
    is_labelled = sample.truth is not None

    if outputs.kind == "value":
        target = averaged if sample.truth is None else sample.truth[:, None]
        variance = np.maximum(target.var(0), 1e-30)
        before, after = (1 - ((values - target) ** 2 / variance).mean(1) for values in (old, new))
        before = before if is_labelled else np.ones(len(after))
        return Task("variance explained", before, after, None, sample.group, is_labelled, float(1 - after.mean()))

    if sample.truth is not None:
        classes = sample.truth.astype(np.intp)
        before, after = (answers_of(*each) == classes for each in ((old_reading, old), (new_reading, new)))
        own_logit = new[np.arange(len(new)), classes] if new.shape[1] > 1 else new[:, 0] * (2 * classes - 1)
        return Task(
            "accuracy", 1.0 * before, 1.0 * after, classes, sample.group, True, float(-log_expit(own_logit).mean())
        )

    old_answers, new_answers = patterns(old_reading.decisions(old), new_reading.decisions(new))
    rows = _has_one_answer(sample.pair, old_answers)
    agrees = 1.0 * (old_answers == new_answers)[rows]
    return Task(
        "agreement with the original", np.ones(rows.sum()), agrees, old_answers[rows], sample.group[rows], False, drift
    )


def patterns(old: Floats, new: Floats) -> tuple[Indices, Indices]:
    """Each row's decisions as one number, under each model."""
    both = np.unique(np.concatenate([old, new]), axis=0, return_inverse=True)[1].ravel()
    return both[: len(old)], both[len(old) :]


def _has_one_answer(pair: Indices, answers: Indices) -> Flags:
    """Both members of two must agree. Of many, one odd value should not put the whole pair in doubt."""
    same = codes(pair * (answers.max() + 1) + answers)
    return np.bincount(same)[same] >= NEARLY_ALL * np.bincount(pair)[pair]
