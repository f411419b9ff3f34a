"""The conditions of a certificate, tested on groups that were used for neither fitting nor selection.

A failure to refute a condition is not enough: it holds only if its one-sided 95% bound does.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_expit

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.constants import MIN_INDEPENDENT_UNITS
from claimcard.core.stats import codes
from claimcard.evidence.bounds import Bounded, estimate_mean, estimate_rate, flip_rate_change
from claimcard.evidence.error_rates import beats_chance, predicted_classes
from claimcard.evidence.measurements import CLEARED, USE, Ruling, Verdict
from claimcard.evidence.verdict import non_answers
from claimcard.model.outputs import OperatingPoint, Outputs
from claimcard.workflows.repair.result import Cards, Condition
from claimcard.workflows.repair.samples import Sample, rule_and_logits

MIN_GROUPS_IN_CLASS = 10
NEARLY_ALL = 0.8
MIN_RETAINED_RECALL = 0.75  # The share of its original recall that a class must retain.
ONE_SIDED = 0.5  # Passed as the number of tests, it doubles each tail of a 95% interval.
MIN_TEST_ROWS = 100
NEEDS_MORE_PAIRS = "Add pairs from more independent groups."
NEEDS_STRONGER_REPAIR = "Add more varied pairs, provide labels, or increase the number of steps."


@dataclass(frozen=True, eq=False)
class Task:
    """Each counted row's score under the original and the repaired model: 1 if it is correct, and 0 otherwise.

    A regressor's score is 1 − squared error / target variance, so that its mean is the variance explained.

    Attributes:
        measure: The name of the mean score.
        classes: Each row's true class. None for a regressor.
        loss: A smooth measure of the repaired model's error, over all the rows.
    """

    measure: str
    before: Floats
    after: Floats
    classes: Indices | None
    group: Indices
    is_labelled: bool
    loss: float

    def collapsed(self) -> list[tuple[int, float, float]]:
        """Return each class that has lost over a quarter of its recall, with the recall before and after."""
        collapsed_classes = []
        for label in np.unique(self.classes).tolist() if self.classes is not None else ():
            rows = self.classes == label
            before = float(self.before[rows].mean())
            after = float(self.after[rows].mean())
            is_large = len(np.unique(self.group[rows])) >= MIN_GROUPS_IN_CLASS
            is_gone = not after and len(np.unique(self.group[rows & (self.before > 0)])) >= 3
            if is_gone or (is_large and after < MIN_RETAINED_RECALL * before):
                collapsed_classes.append((label, before, after))
        return collapsed_classes


def measure_task(sample: Sample, raw: Floats, outputs: Outputs, point: OperatingPoint) -> Task:
    """Measure task performance before and after a repair. `raw` holds the repaired model's outputs.

    A shortcut helps on ordinary rows, where it agrees with the label, so the task is measured on pairs, in which the
    concept is balanced within each label. Without labels, the target is the answer that the original gave every member.
    """
    old_rule, old = rule_and_logits(outputs, point, sample.raw)
    new_rule, new = rule_and_logits(outputs, point, raw)
    averaged = sample.pair_means(old)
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
        before, after = (predicted_classes(*each) == classes for each in ((old_rule, old), (new_rule, new)))
        true_logit = new[np.arange(len(new)), classes] if new.shape[1] > 1 else new[:, 0] * (2 * classes - 1)
        return Task(
            "accuracy", 1.0 * before, 1.0 * after, classes, sample.group, True, float(-log_expit(true_logit).mean())
        )

    old_answers, new_answers = _decision_codes(old_rule.decisions(old), new_rule.decisions(new))
    rows = _has_one_answer(sample.pair, old_answers)
    agrees = 1.0 * (old_answers == new_answers)[rows]
    return Task(
        "agreement with the original", np.ones(rows.sum()), agrees, old_answers[rows], sample.group[rows], False, drift
    )


def _decision_codes(old: Floats, new: Floats) -> tuple[Indices, Indices]:
    """Encode each row's decisions as one integer, with the same codes for both models."""
    both = np.unique(np.concatenate([old, new]), axis=0, return_inverse=True)[1].ravel()
    return both[: len(old)], both[len(old) :]


def _has_one_answer(pair: Indices, answers: Indices) -> Flags:
    """Mark the rows whose answer nearly all members of their pair share: both of two, but not every one of many."""
    same = codes(pair * (answers.max() + 1) + answers)
    return np.bincount(same)[same] >= NEARLY_ALL * np.bincount(pair)[pair]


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
    remedy = NEEDS_STRONGER_REPAIR if after.verdict in USE else f"On the test groups, {after.reason}."
    return Condition(name=name, passed=False, summary=f"{summary}.", remedy=remedy)


def task_is_preserved(task: Task, tolerance: float, title: str) -> Condition:
    def condition(passed: bool, summary: str, remedy: str = "") -> Condition:
        return Condition(name=title, passed=passed, summary=summary, remedy="" if passed else remedy)

    groups = len(np.unique(task.group))
    if len(task.after) < MIN_TEST_ROWS or groups < MIN_INDEPENDENT_UNITS or not _has_two_classes(task):
        if task.is_labelled:
            return condition(
                False, "Too few test rows, overall or in a second class, to test the task.", NEEDS_MORE_PAIRS
            )
        summary = (
            f"The original answers consistently within pairs on {len(task.after):,} test rows. These are too few or "
            "nearly all in one class, so the task cannot be tested."
        )
        return condition(False, summary, "Provide labels that do not change with the concept, or add pairs.")

    before = task.before.mean()
    after = task.after.mean()
    summary = f"The {task.measure} is {after:.1%}"
    summary += f", and was {before:.1%}." if task.is_labelled else f", on {len(task.after):,} rows."
    if task.is_labelled and not _beats_guessing(task):
        summary += " That is not shown to be better than guessing."
        return condition(False, summary, "The model may rely on the concept alone. Retrain it on better data.")
    if collapsed := task.collapsed():
        _, old, new = collapsed[0]
        summary += f" A class has collapsed: its recall went from {old:.0%} to {new:.0%}."
        return condition(False, summary, NEEDS_STRONGER_REPAIR)
    change = _task_change(task)
    if change.low < -tolerance:
        summary += f" The loss may be up to {-100 * change.low:.1f} points, and the tolerance is {100 * tolerance:g}."
        return condition(False, summary, NEEDS_MORE_PAIRS if change.value > -tolerance else NEEDS_STRONGER_REPAIR)
    return condition(True, summary)


def _has_two_classes(task: Task) -> bool:
    """Return whether a second class has enough groups. On a single class, even a constant model would pass."""
    if task.classes is None:
        return True
    commonest = np.bincount(task.classes).argmax()
    return len(np.unique(task.group[task.classes != commonest])) >= MIN_GROUPS_IN_CLASS


def _task_change(task: Task) -> Bounded:
    if not task.is_labelled and task.classes is not None:
        agreed = estimate_rate(task.after > 0, task.group, ONE_SIDED)
        return Bounded(*(value - 1 for value in agreed))
    return estimate_mean(
        task.after - task.before, task.group, ONE_SIDED, min_half_width=_undetectable_share(task.group)
    )


def _undetectable_share(group: Indices) -> float:
    """Return the largest share of the population that a sample of this many groups could miss, at 95% confidence."""
    return 1 - 0.05 ** (1 / len(np.unique(group)))


def _beats_guessing(task: Task) -> bool:
    """Test against chance with a strict bound, because a model that knows only the concept is exactly at chance."""
    if task.classes is None:
        return estimate_mean(task.after, task.group, tests=10).low > 0
    return beats_chance(task.after, task.classes, task.group, tests=10)


def guard_holds(cards: Cards, sample: Sample, raw: Floats, outputs: Outputs, point: OperatingPoint) -> Condition:
    before = cards.before
    after = cards.after
    name = f"{after.concept!r} has not grown"
    if outputs.decides and before.decisions and after.decisions:
        limit = after.margins.share
        old, new = before.decisions.share, after.decisions.share
        max_growth = max(_growth_upper_bound(sample, raw, outputs, point), new - old)
        summary = f"The flip rate of {after.concept!r} went from {old:.1%} to {new:.1%}."
    else:
        limit = after.margins.in_sigmas(after.input_effect.sigma)[1]
        old, new = before.input_effect.r, after.input_effect.r
        max_growth = after.input_effect.logit.r.high - old
        summary = (
            f"The effect of {after.concept!r} went from {old:.0%} to {new:.0%} of the output's standard deviation."
        )
    for card in (before, after):
        # The bound on growth treats every pair as evidence, which non-answers are not.
        if non_answers.are_common(card) or non_answers.caused_ruling(card, Ruling(card.verdict, card.reason)):
            remedy = f"For that guard, {non_answers.reason(card)}."
            return Condition(name=name, passed=False, summary=summary, remedy=remedy)
    # A cleared guard's effect is within the margin, so it cannot have grown by more than the margin.
    if max_growth <= limit or after.verdict in (*CLEARED, Verdict.CONFIDENCE_ONLY):
        return Condition(name=name, passed=True, summary=summary)
    if new - old > limit:
        return Condition(
            name=name,
            passed=False,
            summary=summary,
            remedy="Repair that guard too, by passing its pairs with the others.",
        )
    summary += f" It may have grown by up to {100 * max_growth:.1f} points."
    return Condition(name=name, passed=False, summary=summary, remedy="Add pairs for that guard.")


def _growth_upper_bound(sample: Sample, raw: Floats, outputs: Outputs, point: OperatingPoint) -> float:
    """Return the upper bound on the increase in the flip rate, from the same pairs under both models."""
    couples = sample.couples
    group = sample.group[couples.rows]

    def counts(model_raw: Floats) -> tuple[Floats, Floats]:
        rule, logits = rule_and_logits(outputs, point, model_raw)
        gets = rule.leads(logits) > 0
        gets = gets if rule.picks_one else gets ^ (gets.mean(0) > 0.5)  # The rarer decision, as in an audit.
        first, second = gets[couples.rows], gets[couples.towards]
        return (first != second).sum(1), (first | second).sum(1)

    growth = flip_rate_change(counts(sample.raw), counts(raw), group)
    return growth.value + max(growth.quantile(0.05) * growth.error, _undetectable_share(group))


def changed_share(sample: Sample, raw: Floats, outputs: Outputs, point: OperatingPoint) -> float:
    """Return the share of rows whose decision the repair changes or, for a regressor, the share of variance."""
    (old_rule, old), (new_rule, new) = (rule_and_logits(outputs, point, each) for each in (sample.raw, raw))
    if not outputs.decides:
        return float((((new - old) ** 2).mean(0) / np.maximum(old.var(0), 1e-30)).mean())
    old_answers, new_answers = _decision_codes(old_rule.decisions(old), new_rule.decisions(new))
    return float((old_answers != new_answers).mean())


def ordinary_rows_are_preserved(changed: float, changed_in_pairs: float, rows: int, tolerance: float) -> Condition:
    """Ordinary rows may contain the concept, so they may change as often as the pairs do, plus the tolerance."""
    summary = f"On {rows:,} held-out ordinary rows, {max(1 - changed, 0):.1%} of the answers are unchanged."
    passed = changed <= changed_in_pairs + tolerance
    return Condition(
        name="Ordinary rows stay",
        passed=passed,
        summary=summary,
        remedy="" if passed else "Pass more ordinary rows as keep (--keep).",
    )
