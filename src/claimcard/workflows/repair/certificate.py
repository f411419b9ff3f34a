"""The conditions of a certificate, tested on groups that were used for neither fitting nor selection.

A failure to refute a condition is not enough: it holds only if its one-sided 95% bound does. A condition
that fails names the data that would settle it.
"""

import math
from collections.abc import Sequence

import numpy as np

from claimcard.core.arrays import Floats
from claimcard.core.errors import listing
from claimcard.evidence.bounds import loss_upper_bound
from claimcard.evidence.card.card import ClaimCard
from claimcard.evidence.measurements import CLEARED, PASSING, USE, ModelEvidence, Ruling, Verdict
from claimcard.evidence.verdict import non_answers
from claimcard.evidence.verdict.levels import Level
from claimcard.evidence.verdict.rule import groups_at_level
from claimcard.model.outputs import OperatingPoint, Outputs
from claimcard.report.document import capitalised, plural
from claimcard.workflows.repair.result import Cards, Condition
from claimcard.workflows.repair.samples import KEEP_SHARES, PAIR_SHARES, TEST, Sample
from claimcard.workflows.repair.side_effects import SideEffects, measure_growth
from claimcard.workflows.repair.task import MIN_GROUPS_IN_CLASS, ORDINARY, OVERALL, Part, Scores, Task

MAX_NAMED_FAULTS = 3
MAX_SCALE = 20  # A remedy asks for at most this many times the data.
NEEDS_STRONGER_REPAIR = "Add more varied pairs, provide labels, or increase the number of steps."
TITLES = {"overall": "The task is kept", "class": "Every class is kept", "group": "Every named group is kept"}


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
    remedy = NEEDS_STRONGER_REPAIR if after.verdict in USE else _more_pairs(after)
    return Condition(name=name, passed=False, summary=f"{summary}.", remedy=remedy)


def _more_pairs(card: ClaimCard) -> str:
    if not card.pairs_needed:
        return f"On the test groups, {card.reason}."
    if card.pairs_needed > MAX_SCALE * (card.pairs or 1):
        return f"The remaining effect is too close to the margin for more pairs to settle. {NEEDS_STRONGER_REPAIR}"
    scale = math.ceil(1 + card.pairs_needed / (card.pairs or 1))
    return f"On the test groups, {card.reason}. Only some groups go to the test, so give about {scale} times as many."


def _rounded_up(count: float) -> int:
    unit = 10 ** max(int(math.log10(max(count, 1))) - 1, 0)
    return int(math.ceil(count / unit) * unit)


def variants_are_cleared(concept: str, description: str, card: ClaimCard | None, remedy: str) -> Condition:
    """Judge the audit of the test pairs with unseen variants. `card` is None if they were too few to audit."""
    name = f"{concept!r} is cleared on unseen variants"
    if card is None:
        summary = f"Too few test pairs have {description}."
        return Condition(name=name, passed=False, summary=summary, remedy="Add pairs, with more variants.")
    rate = f", with a flip rate of {card.decisions.share:.1%}" if card.decisions else ""
    summary = f"With {description}, the verdict is {card.verdict.value}{rate}."
    if card.verdict in PASSING:
        return Condition(name=name, passed=True, summary=summary)
    is_large = card.verdict in USE or (card.decisions and card.decisions.share > card.margins.share)
    return Condition(name=name, passed=False, summary=summary, remedy=remedy if is_large else _more_pairs(card))


def no_term_is_used(concept: str, evidence: ModelEvidence) -> Condition:
    """Judge the test of each term of a pooled list. One term's effect could hide in the rate over all of them."""
    name = f"No single term of {concept!r} is used"
    if used := [group.value for group in groups_at_level(Level.USE, evidence)]:
        summary = f"The model still responds to {listing(used)}."
        return Condition(name=name, passed=False, summary=summary, remedy=f"Add pairs with {listing(used)}.")
    summary = f"Tested separately, none of the {len(evidence.named_groups)} terms shows use."
    return Condition(name=name, passed=True, summary=summary)


def task_conditions(tasks: Sequence[Task], tolerance: float) -> list[Condition]:
    """Return a condition for the task as a whole, one for its classes, and one for the named groups.

    Each part must be bounded within the tolerance on some set of inputs, and no set's estimate may exceed it. The task
    as a whole must be bounded on every set that is large enough for that.
    """
    conditions = []
    for kind, title in TITLES.items():
        parts = list(dict.fromkeys(part for task in tasks for part in task.parts if part.kind == kind))
        faults = [fault for part in parts if (fault := _fault(part, tasks, tolerance))]
        faults += _flag_faults(tasks, tolerance) if kind == "class" else []
        if faults:
            faults.sort(key=lambda fault: -fault[0])
            summaries, remedies = zip(*(fault[1:] for fault in faults[:MAX_NAMED_FAULTS]), strict=True)
            more = [f"{len(faults) - len(summaries):,} more fail too."] if len(faults) > len(summaries) else []
            summary, remedy = " ".join([*summaries, *more]), " ".join(dict.fromkeys(remedies))
            conditions.append(Condition(name=title, passed=False, summary=summary, remedy=remedy))
        elif kind == "overall":
            summary = " ".join(_describe(task, task.overall) for task in tasks if task.overall.units)
            conditions.append(Condition(name=title, passed=True, summary=summary))
        elif parts:
            bound = max(min(task.parts[part].bound() for task in tasks if part in task.parts) for part in parts)
            each = f"the {len(parts):,} classes" if kind == "class" else "the named groups"
            summary = f"None of {each} loses more than {100 * max(bound, 0):.1f} points (95% bound)."
            conditions.append(Condition(name=title, passed=True, summary=summary))
    return conditions


def _describe(task: Task, scores: Scores) -> str:
    where = "" if scores is task.overall else f" in {scores.title}"
    was = f", and was {scores.before.mean():.1%}" if task.is_labelled else ""
    explained = ""
    if 0.005 < scores.loss <= scores.allowance:
        explained = f" The concept helped the original there by up to {100 * scores.allowance:.0f} points."
    return f"On {task.source}, the {task.measure}{where} is {scores.after.mean():.1%}{was}.{explained}"


def _units_needed(tolerance: float) -> int:
    """Return the fewest independent cases that can bound a loss within the tolerance, if none of them changes."""
    return math.ceil(1000 * loss_upper_bound(np.zeros(1000), np.arange(1000)) / tolerance)


def _fault(part: Part, tasks: Sequence[Task], tolerance: float) -> tuple[float, str, str] | None:
    """Return the severity, the description and the remedy of a part that is not shown to be kept."""
    present = [(task, task.parts[part]) for task in tasks if part in task.parts]
    title = present[0][1].title
    of_part = "" if part is OVERALL else f" for {title}"
    present = [(task, scores) for task, scores in present if scores.units]
    # An allowance excuses the ordinary rows only where the part is shown to be kept without one.
    is_bounded = any(scores.bound() <= tolerance for _, scores in present)
    for task, scores in sorted(present, key=lambda each: -each[1].loss):
        if scores.loss > tolerance + scores.allowance * is_bounded:
            remedy = f"Add pairs{of_part} with labels, and more ordinary rows as keep (--keep)."
            if part.kind == "group":
                remedy = f"{capitalised(title)} may need the concept. If it does not, add its pairs, with labels."
            elif scores.loss * scores.units <= 2:
                remedy = f"That is the loss of only one or two cases. Add rows{of_part} to {task.source}."
            return 1 + scores.loss, _describe(task, scores), remedy
    for task, scores in present:
        if task.is_guessing(part):
            summary = f"{_describe(task, scores)} That is not shown to be better than guessing."
            return 1, summary, "The model may rely on the concept alone there. Retrain it on better data."

    needed = _units_needed(tolerance)
    if all(scores.units < MIN_GROUPS_IN_CLASS for _, scores in present):
        what = "the task" if part is OVERALL else title
        cause = "has too few test rows" if present else "has no test rows"
        if not all(task.is_labelled for task in tasks):
            cause += " on which the original gives a pair's members one answer"
        count = _rounded_up(2 * needed / KEEP_SHARES[TEST])
        remedy = f"Add about {count:,} rows{of_part}, as labelled pairs or as ordinary rows (keep, --keep)."
        return 0.5, f"{capitalised(what)} {cause}, so it cannot be tested.", remedy
    unbounded = [each for each in present if each[1].bound() > tolerance + each[1].allowance]
    required = [each for each in unbounded if part is OVERALL and each[1].units >= needed]
    if is_bounded and not required:
        return None
    task, scores = min(required or present, key=lambda each: (each[1].allowance > 0, each[1].bound()))
    summary = f"{_describe(task, scores)} With {plural(scores.units, 'independent case')}, "
    summary += (
        f"the loss may be up to {100 * min(scores.bound(), 1):.1f} points, and the tolerance is {100 * tolerance:g}."
    )
    limit = tolerance + scores.allowance * bool(required)
    scale = next((each for each in np.geomspace(1.25, MAX_SCALE, 13) if scores.bound(each) <= limit), None)
    if scale is None:
        return 0, summary, f"Add labelled pairs{of_part}, or raise the tolerance."
    shares, noun = (KEEP_SHARES, "ordinary rows") if task.source == ORDINARY else (PAIR_SHARES, "pairs")
    count = _rounded_up((1.25 * scale - 1) * scores.units / shares[TEST])
    return 0, summary, f"Add about {count:,} independent {noun}{of_part}{'' if task.is_labelled else ', or labels'}."


def _flag_faults(tasks: Sequence[Task], tolerance: float) -> list[tuple[float, str, str]]:
    """With several independent outputs, each one must flag some test rows, and must still flag them."""
    faults = []
    for task in tasks:
        for scores in task.lost_flags(tolerance):
            kept = scores.after[scores.before > 0].mean()
            summary = f"On {task.source}, {scores.title} keeps {kept:.0%} of its flags."
            faults.append((2 - kept, summary, f"Add ordinary rows that {scores.title} flags, as keep (--keep)."))
    for name, scores in tasks[0].flags.items():
        if not any(task.flags[name].before.any() for task in tasks if name in task.flags):
            summary = f"{capitalised(scores.title)} flags no test row, so it cannot be tested."
            faults.append((0.5, summary, f"Add ordinary rows that {scores.title} flags, as keep (--keep)."))
    return faults


def guard_holds(cards: Cards, sample: Sample, raw: Floats, outputs: Outputs, point: OperatingPoint) -> Condition:
    before = cards.before
    after = cards.after
    name = f"{after.concept!r} has not grown"
    if outputs.decides and before.decisions and after.decisions:
        limit = after.margins.share
        old, new = before.decisions.share, after.decisions.share
        max_growth = max(measure_growth(sample, raw, outputs, point, after.margins).high, new - old)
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
    if max_growth <= limit or after.verdict in PASSING:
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


def nothing_else_grows(effects: SideEffects, has_guards: bool) -> Condition:
    name = "No other shortcut grows"
    failing = [each for each in effects.findings if each.fails]
    if not failing and (effects.errors or effects.unsettled or not effects.tested):
        cause = effects.errors[0].rstrip(".") if effects.errors else "no feature occurs in enough rows"
        where = " on all of the inputs" if effects.tested else ""
        summary = f"The repaired model could not be screened{where} ({cause})."
        remedy = "Pass pairs for the other features that the model must not rely on, as guard (--guard)."
        if effects.unsettled:
            summary = f"The screen's budget ran out before it tested {listing(sorted(effects.unsettled))}."
            remedy = "Pass pairs for each as guard (--guard), and name it in allow (--allow)."
        elif has_guards:
            return Condition(name=name, passed=True, summary=f"{summary} Only the guards were tested there.")
        return Condition(name=name, passed=False, summary=summary, remedy=remedy)
    if not failing:
        summary = f"A screen of {plural(len(effects.tested), 'feature')} found no shortcut in your data that grew."
        return Condition(name=name, passed=True, summary=summary)
    grown = [each for each in failing if each.growth.exceeds_limit]
    unsure = [each for each in failing if each not in grown]
    summaries, remedies = [], []
    if grown:
        summaries.append(f"The model now relies more on {'; '.join(map(str, grown))}.")
        remedies.append(f"Repair {listing(dict.fromkeys(each.name for each in grown))} too, with pairs from a screen.")
    if unsure:
        summaries.append(f"Reliance may have grown by more than the margin on {'; '.join(map(str, unsure))}.")
        remedies.append(f"Add pairs or ordinary rows that vary in {listing(dict.fromkeys(e.name for e in unsure))}.")
    remedies.append("If the model is meant to rely on a feature, name it in allow (--allow).")
    return Condition(name=name, passed=False, summary=" ".join(summaries), remedy=" ".join(remedies))
