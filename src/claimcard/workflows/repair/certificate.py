"""The conditions of a certificate, on groups that neither fitting nor choosing saw.

Each must be shown, and not merely not refuted: it holds only if its one-sided 95% bound does.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_expit

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.constants import FEWEST_GROUPS
from claimcard.core.stats import codes, means_by
from claimcard.evidence.bounds import Bounded, change_of_share, mean_of, rate_of
from claimcard.evidence.error_rates import answers_of, beats_guessing
from claimcard.evidence.measurements import CLEARED, USE, Ruling, Verdict
from claimcard.evidence.verdict import non_answers
from claimcard.model.outputs import OperatingPoint, Outputs
from claimcard.workflows.repair.result import Cards, Condition
from claimcard.workflows.repair.samples import Sample, reading

# MERGED: Whether a repaired model still does its task.
# MERGED: A shortcut helps on ordinary rows, where it agrees with the label. So the task is measured on pairs, which are balanced
# MERGED: in the concept within each label. Without labels, the right answer is the one that the original gave to every member.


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


ONE_SIDED = 0.5  # As a number of tests, which doubles each tail of a 95% interval.
FEWEST_ROWS = 100
MORE_PAIRS = "Add pairs, from more independent groups."
STRONGER = "Add pairs of more kinds, give labels, or raise the steps."


def concept_is_cleared(cards: Cards) -> Condition:
    after = cards.after
    name = f"{after.concept!r} is cleared"
    summary = f"The verdict on {after.concept!r} went from {cards.before.verdict.value} to {after.verdict.value}"
    if cards.before.decisions and after.decisions:
        old = cards.before.decisions.share
        summary += f", and the flip rate from {old:.1%} to {after.decisions.share:.1%}"
    if after.verdict is Verdict.CONFIDENCE_ONLY:
        return Condition(name=name, passed=True, summary=f"{summary}. Confidence still depends on it.")
    if after.verdict in CLEARED:
        return Condition(name=name, passed=True, summary=f"{summary}.")
    remedy = STRONGER if after.verdict in USE else f"On the test groups, {after.reason}."
    return Condition(name=name, passed=False, summary=f"{summary}.", remedy=remedy)


def task_is_kept(task: Task, tolerance: float, title: str) -> Condition:
    def condition(passed: bool, summary: str, remedy: str = "") -> Condition:
        return Condition(name=title, passed=passed, summary=summary, remedy="" if passed else remedy)

    groups = len(np.unique(task.group))
    if len(task.after) < FEWEST_ROWS or groups < FEWEST_GROUPS or not _has_two_classes(task):
        if task.is_labelled:
            return condition(False, "Too few test rows, or too few of a second class, to test the task.", MORE_PAIRS)
        summary = (
            f"The original gives one answer to every member in only {len(task.after):,} test rows, or hardly two "
            "different answers, so the task cannot be tested."
        )
        return condition(False, summary, "Give labels that do not change with the concept, or add pairs.")

    before = task.before.mean()
    after = task.after.mean()
    summary = f"The {task.measure} is {after:.1%}"
    summary += f", and was {before:.1%}." if task.is_labelled else f", on {len(task.after):,} rows."
    if task.is_labelled and not _beats_guessing(task):
        summary += " That is not shown to be better than guessing."
        return condition(False, summary, "The concept may be all that the model knows. Retrain it on better data.")
    if collapsed := task.collapsed():
        _, old, new = collapsed[0]
        summary += f" A class has collapsed: the share of it that is found went from {old:.0%} to {new:.0%}."
        return condition(False, summary, STRONGER)
    change = _change(task)
    if change.low < -tolerance:
        summary += f" Up to {-100 * change.low:.1f} points may be lost, and {100 * tolerance:g} are allowed."
        return condition(False, summary, MORE_PAIRS if change.value > -tolerance else STRONGER)
    return condition(True, summary)


def _has_two_classes(task: Task) -> bool:
    """A model that gave everything one answer would agree on a single class."""
    if task.classes is None:
        return True
    commonest = np.bincount(task.classes).argmax()
    return len(np.unique(task.group[task.classes != commonest])) >= FEWEST_IN_CLASS


def _change(task: Task) -> Bounded:
    if not task.is_labelled and task.classes is not None:
        agreed = rate_of(task.after > 0, task.group, ONE_SIDED)
        return Bounded(*(figure - 1 for figure in agreed))
    return mean_of(task.after - task.before, task.group, ONE_SIDED, least_reach=_unseen(task.group))


def _unseen(group: Indices) -> float:
    """The share of groups that a sample of these could wholly miss."""
    return 1 - 0.05 ** (1 / len(np.unique(group)))


def _beats_guessing(task: Task) -> bool:
    """The bound is a strict one, since a model that knows only the concept sits exactly at guessing."""
    if task.classes is None:
        return mean_of(task.after, task.group, tests=10).low > 0
    return beats_guessing(task.after, task.classes, task.group, tests=10)


def guard_holds(cards: Cards, sample: Sample, raw: Floats, outputs: Outputs, point: OperatingPoint) -> Condition:
    before = cards.before
    after = cards.after
    name = f"{after.concept!r} has not grown"
    if outputs.decides and before.decisions and after.decisions:
        limit = after.margins.share
        old, new = before.decisions.share, after.decisions.share
        most = max(_most_growth(sample, raw, outputs, point), new - old)
        summary = f"The flip rate of {after.concept!r} went from {old:.1%} to {new:.1%}."
    else:
        limit = after.margins.in_sigmas(after.input_effect.sigma)[1]
        old, new = before.input_effect.r, after.input_effect.r
        most = after.input_effect.logit.r.high - old
        summary = f"The effect of {after.concept!r} went from {old:.0%} of the output's spread to {new:.0%}."
    for card in (before, after):
        # The bound on growth below takes every pair as evidence.
        if non_answers.are_common(card) or non_answers.withhold_clearance(card, Ruling(card.verdict, card.reason)):
            remedy = f"For that guard, {non_answers.reason(card)}."
            return Condition(name=name, passed=False, summary=summary, remedy=remedy)
    # A guard that is cleared lies inside the margin, so it cannot have grown by more.
    if most <= limit or after.verdict in (*CLEARED, Verdict.CONFIDENCE_ONLY):
        return Condition(name=name, passed=True, summary=summary)
    if new - old > limit:
        return Condition(
            name=name, passed=False, summary=summary, remedy="Repair it too: give its pairs with the others."
        )
    summary += f" It may have grown by up to {100 * most:.1f} points."
    return Condition(name=name, passed=False, summary=summary, remedy="Add pairs of that guard.")


def _most_growth(sample: Sample, raw: Floats, outputs: Outputs, point: OperatingPoint) -> float:
    """The upper bound on the rise of the share at stake, from the same pairs under both models."""
    couples = sample.couples
    group = sample.group[couples.rows]

    def counts(model_raw: Floats) -> tuple[Floats, Floats]:
        own, logits = reading(outputs, point, model_raw)
        gets = own.leads(logits) > 0
        gets = gets if own.picks_one else gets ^ (gets.mean(0) > 0.5)  # The rarer decision, as in an audit.
        first, second = gets[couples.rows], gets[couples.towards]
        return (first != second).sum(1), (first | second).sum(1)

    growth = change_of_share(counts(sample.raw), counts(raw), group)
    return growth.value + max(growth.quantile(0.05) * growth.error, _unseen(group))


def changed_share(sample: Sample, raw: Floats, outputs: Outputs, point: OperatingPoint) -> float:
    """The share of rows whose decision the repair changes, or of a regressor's variance."""
    (old_reading, old), (new_reading, new) = (reading(outputs, point, each) for each in (sample.raw, raw))
    if not outputs.decides:
        return float((((new - old) ** 2).mean(0) / np.maximum(old.var(0), 1e-30)).mean())
    old_answers, new_answers = patterns(old_reading.decisions(old), new_reading.decisions(new))
    return float((old_answers != new_answers).mean())


def ordinary_rows_stay(changed: float, changed_in_pairs: float, rows: int, tolerance: float) -> Condition:
    """Ordinary rows may hold the concept, so as many may change as among the pairs, and no more."""
    summary = f"On {rows:,} ordinary rows that were held out, {max(1 - changed, 0):.1%} of the original's answers stay."
    passed = changed <= changed_in_pairs + tolerance
    return Condition(
        name="Ordinary rows stay", passed=passed, summary=summary, remedy="" if passed else "Give more of them to keep."
    )
