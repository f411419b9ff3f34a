"""Testing every suspect on the confirming rows, at up to five sample sizes, called looks.

Use may be shown at any look, with bounds that allow for every suspect and every look. So the chance of any false
finding in the whole screen is that of one audit. A look that could be followed by another clears only inside half of
each margin, which an effect at the margin all but never reaches. So early looks add next to nothing to the chance of a
wrong clearance.
"""

from dataclasses import dataclass, replace

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.data.columns import Column
from claimcard.data.units import independent_units
from claimcard.evidence.design import FEWEST_PAIRS
from claimcard.evidence.measurements import ModelEvidence, Ruling, Verdict
from claimcard.evidence.options import Margins
from claimcard.evidence.subgroups import suspect_of
from claimcard.evidence.swap_test import PairedOutputs, swap_test
from claimcard.evidence.verdict.levels import is_too_small
from claimcard.evidence.verdict.rule import decide_swap
from claimcard.model.evaluation import RejectedInputsError, alike_after_truncation, may_truncate
from claimcard.model.outputs import NonAnswer
from claimcard.workflows.screen.changes import (
    MOST_PAIRS,
    MOST_TESTED_VALUES,
    Answers,
    Change,
    Pool,
    answers_to,
    labels_of,
    most_in_memory,
)
from claimcard.workflows.screen.columns import MOST_POOLED_PAIRS

LOOKS = (120, 360, 900, MOST_PAIRS, MOST_POOLED_PAIRS)
VALUE = "value"
NO_CHANGE = 1e-4  # In σ.
KEPT_BACK = 0.03  # Of the budget, for reading states.
OUT_OF_BUDGET = "the budget ran out; give a larger one"


@dataclass(frozen=True, eq=False)
class Tested:
    """`kept` are the places of the pairs that count. Each pooled value is one of the evidence's named groups."""

    change: Change
    answers: Answers
    kept: Indices
    evidence: ModelEvidence
    ruling: Ruling

    @property
    def pairs(self) -> int:
        return len(self.answers.own)


def confirm(pool: Pool, changes: list[Change], margins: Margins) -> tuple[list[Tested], dict[str, str]]:
    """Each change's latest look, and the reason for each that could not be tried."""
    tests = len(changes) * len(LOOKS)
    latest: dict[str, Tested] = {}
    not_tried = {}
    rejections = []
    began = pool.ask.rows_run

    def look(change: Change, size: int) -> None:
        earlier = latest.get(change.name)
        done = earlier.pairs if earlier else 0
        affordable = int(pool.rows_left - KEPT_BACK * pool.budget) // (change.cost + 2 * pool.is_noisy)
        size = min(size, len(change.rows), change.most_pairs, done + affordable)
        if size < max(FEWEST_PAIRS, 1.2 * done) or len(np.unique(change.groups(pool)[:size])) < 2:
            if not earlier:
                few = "too few of the rows have anything to change"
                not_tried[change.name] = OUT_OF_BUDGET if size < min(len(change.rows), LOOKS[0]) else few
            return
        try:
            answers = answers_to(pool, change.make, change.rows[done:size])
        except RejectedInputsError as error:
            if change.source == "own":
                raise
            rejections.append(error)
            if not (earlier and earlier.ruling.shows_use):  # A finding stands, whatever further rows would show.
                latest.pop(change.name, None)
                not_tried[change.name] = f"the model does not take the changed inputs ({error!s:.100})"
            return
        answers = earlier.answers.joined(answers) if earlier else answers
        kept = _left_by_truncation(pool, change, size)
        if len(kept) < max(size / 2, FEWEST_PAIRS) or len(np.unique(change.groups(pool)[kept])) < 2:
            latest.pop(change.name, None)
            not_tried[change.name] = f"truncation removes the change from {size - len(kept):,} of {size:,} rows"
            return
        latest[change.name] = _judged(pool, change, answers, kept, margins, tests)
        progress.advance(min((pool.ask.rows_run - began) / max(pool.budget - began, 1), 1))

    with progress.stage("Confirming suspects"):
        for change in changes:
            look(change, LOOKS[0])
        # A finding gets a second look too, since its place in the ranking rests on its size.
        for each in _by_promise(
            pool, [each for each in latest.values() if each.ruling.shows_use or _needs_more_pairs(each)]
        ):
            look(each.change, LOOKS[1])
        for size in LOOKS[2:]:
            for each in _by_promise(pool, list(filter(_needs_more_pairs, latest.values()))):
                look(each.change, size)
    if rejections and not latest:
        raise InputError(f"The model took none of the changed inputs. {rejections[0]}") from rejections[0]
    return [_with_final_ruling(pool, each, tests) for each in latest.values()], not_tried


def _left_by_truncation(pool: Pool, change: Change, size: int) -> Indices:
    """Of the first pairs, those whose difference reaches the model. An audit leaves out the others too."""
    if not may_truncate(pool.ask.subject, pool.inputs):
        return np.arange(size)
    return np.flatnonzero(~alike_after_truncation(pool.ask.subject, change.make(change.rows[:size]).members))


def _non_answers(pool: Pool, change: Change, pairs: Indices) -> dict[int, NonAnswer]:
    """By member of these pairs."""
    if not (known := pool.non_answers):
        return {}
    digests = change.make(change.rows[pairs]).members.digests()
    return {member: known[digest] for member, digest in enumerate(digests) if digest in known}


def _paired(pool: Pool, change: Change, answers: Answers, kept: Indices, unit: Indices) -> PairedOutputs:
    twins = None if answers.twins is None else answers.twins[kept]
    paired = PairedOutputs.of_couples(pool.outputs, answers.members[kept], unit, change.values, twins)
    rows = change.rows[kept]
    by = [Column.of(VALUE, change.member_values(rows), 2 * len(rows))] if change.member_values else []
    return replace(
        paired,
        label=labels_of(pool, rows),
        by=[column for column in by if len(column.values) <= MOST_TESTED_VALUES],
        non_answers=_non_answers(pool, change, kept),
        is_noisy=pool.is_noisy,
    )


def _judged(pool: Pool, change: Change, answers: Answers, kept: Indices, margins: Margins, tests: int) -> Tested:
    evidence = _evidence(change, _paired(pool, change, answers, kept, change.groups(pool)[kept]), margins, tests)
    return Tested(change, answers, kept, evidence, decide_swap(evidence))


def _evidence(change: Change, paired: PairedOutputs, margins: Margins, tests: int) -> ModelEvidence:
    evidence = swap_test(paired, margins, tests).evidence
    if not change.is_a_quantity:
        return evidence
    suspect = [each for each in evidence.breakdown if each.decisions and each.decisions.low > margins.share / 2]
    return evidence.model_copy(update={"breakdown": suspect})


def pooled_ruling(tested: Tested, part_of_margins: float = 1) -> Ruling:
    """Without the tests of each value."""
    whole, part = tested.evidence.margins, part_of_margins
    margins = Margins(part * whole.mean, part * whole.size, whole.unit, part * whole.share)
    overall = [change for change in tested.evidence.error_changes or () if change.group is None]
    return decide_swap(
        tested.evidence.model_copy(update={"margins": margins, "breakdown": [], "error_changes": overall})
    )


def _is_plainly_null(tested: Tested) -> bool:
    return tested.ruling.verdict is Verdict.UNUSED and pooled_ruling(tested, 0.5).verdict is Verdict.UNUSED


def _last_look(change: Change) -> int:
    return min(len(change.rows), change.most_pairs)


def _needs_more_pairs(tested: Tested) -> bool:
    """Values that show no flip are not pursued if they could never get enough cases for a clearance."""
    # An accurate model's errors are too few to test at an early look.
    has_errors_to_test = tested.evidence.error_changes is not None and tested.evidence.input_effect.r > NO_CHANGE
    if tested.ruling.shows_use or has_errors_to_test or _is_plainly_null(tested):
        return has_errors_to_test and not tested.ruling.shows_use
    if (
        tested.change.is_a_quantity
        or not tested.change.member_values
        or pooled_ruling(tested, 0.5).verdict is not Verdict.UNUSED
    ):
        return True
    if tested.pairs < LOOKS[1]:
        return True
    stakes = [stake for group in tested.evidence.named_groups if group.decisions for stake in group.decisions.contrasts]
    if not stakes or any(stake.flips for stake in stakes):
        return bool(stakes)
    typical = np.median([stake.independent_cases for stake in stakes]) * _last_look(tested.change) / tested.pairs
    return not is_too_small(stakes[0].model_copy(update={"units": int(typical)}), tested.evidence.margins)


def weight_of(pool: Pool, tested: Tested) -> float:
    """How much the user's own rows depend on a change. One that never occurs there counts as if 2% had it."""
    weights = None if tested.change.weights is None else tested.change.weights[: tested.pairs]
    return max(tested.change.occurs, 0.02) * float(np.average(pool.movement(tested.answers.members), weights=weights))


def _by_promise(pool: Pool, tested: list[Tested]) -> list[Tested]:
    return sorted(tested, key=lambda each: -weight_of(pool, each))


def _with_final_ruling(pool: Pool, tested: Tested, tests: int) -> Tested:
    """Used, cleared or inconclusive. A null that the budget left at an early look is cleared only if it is plain."""
    ruling = tested.ruling
    if ruling.shows_use:
        return replace(tested, ruling=Ruling(Verdict.USED, ruling.reason))
    if ruling.verdict is Verdict.INCONCLUSIVE:
        return tested
    doubt = None
    if tested.change.member_values and not (tested.evidence.named_groups or tested.change.is_a_quantity):
        doubt = f"it has over {MOST_TESTED_VALUES} values, too many to test each; audit the values that matter"
    elif not (1.2 * tested.pairs > _last_look(tested.change) or _is_plainly_null(tested)):
        doubt = f"it is inside the margins so far, and {OUT_OF_BUDGET}"
    doubt = doubt or _doubt_of_an_audit(pool, tested, tests)
    return replace(tested, ruling=Ruling(Verdict.INCONCLUSIVE if doubt else Verdict.UNUSED, doubt or ruling.reason))


def _doubt_of_an_audit(pool: Pool, tested: Tested, tests: int) -> str | None:
    """An audit of the same pairs would also merge copies among the changed inputs, and search for unnamed groups."""
    change, kept, margins = tested.change, tested.kept, tested.evidence.margins
    unit = change.groups(pool)[kept]
    if len(kept) <= most_in_memory(pool):
        pair = np.repeat(np.arange(len(kept)), 2)
        scores = tested.answers.members.scores[kept].reshape(len(pair), -1)
        unit = independent_units(change.make(change.rows[kept]).members, pair, unit[pair], scores)[::2]
    if not unit.max():
        return "the changed inputs are all alike, and count as one case; add rows that differ in other ways"
    paired = _paired(pool, change, tested.answers, kept, unit)
    ruling = decide_swap(_evidence(change, paired, margins, tests))
    if ruling.verdict not in (Verdict.UNUSED, Verdict.CONFIDENCE_ONLY):
        return ruling.reason
    twins = paired.placebo[0] if paired.placebo else None
    if suspect_of(paired.baseline, twins, paired.swaps.take(paired.swaps.forward), paired.unit, margins, pool.seed):
        return "a few pairs move far, which leaves room for use in a small group; audit its pairs to search for one"
    return None
