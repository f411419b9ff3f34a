"""Sequential tests of every suspect on the confirming rows, with analyses at up to five sample sizes.

Any analysis can show use, with bounds that are corrected for all suspects and all analyses. The probability of any
false finding in a screen is therefore that of one audit. An interim analysis clears a suspect only within half of each
margin, which almost never happens to an effect at the margin, so it adds very little to the risk of a false clearance.
"""

import textwrap
from dataclasses import dataclass, replace

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.data.columns import Column
from claimcard.data.units import independent_units
from claimcard.evidence.design import MIN_PAIRS
from claimcard.evidence.measurements import ModelEvidence, Ruling, Verdict
from claimcard.evidence.options import Margins
from claimcard.evidence.subgroups import choose_search_target
from claimcard.evidence.swap_test import PairedOutputs, swap_test
from claimcard.evidence.verdict.levels import is_too_small
from claimcard.evidence.verdict.rule import decide_swap
from claimcard.model.evaluation import RejectedInputsError, identical_after_truncation, may_truncate
from claimcard.model.outputs import NonAnswer
from claimcard.workflows.screen.changes import (
    MAX_PAIRS,
    MAX_TESTED_VALUES,
    MIN_PREVALENCE,
    Change,
    PairPredictions,
    Pool,
    labels_of,
    max_pairs_in_memory,
    predict_pairs,
)
from claimcard.workflows.screen.columns import MAX_POOLED_PAIRS

SAMPLE_SIZES = (120, 360, 900, MAX_PAIRS, MAX_POOLED_PAIRS)
VALUE_COLUMN = "value"
NO_CHANGE = 1e-4  # In σ.
RESERVED_BUDGET = 0.03  # The share of the budget that is reserved for capturing activations.
OUT_OF_BUDGET = "the budget ran out; increase it"


@dataclass(frozen=True, eq=False)
class TestedChange:
    """The latest test of one change.

    `kept` indexes the pairs that survive truncation. Each value of a many-valued suspect is a subgroup in `evidence`.
    """

    change: Change
    answers: PairPredictions
    kept: Indices
    evidence: ModelEvidence
    ruling: Ruling

    @property
    def pairs(self) -> int:
        return len(self.answers.own)


def confirm(pool: Pool, changes: list[Change], margins: Margins) -> tuple[list[TestedChange], dict[str, str]]:
    """Test the changes. Return the latest test of each, and the reason for each suspect that could not be tested.

    Changes with the same name are different ways to test one suspect.
    """
    tests = len(changes) * len(SAMPLE_SIZES)
    latest: dict[Change, TestedChange] = {}
    not_tried = {}
    rejections = []
    rows_at_start = pool.evaluate.rows_run

    def analyse(change: Change, size: int) -> None:
        earlier = latest.get(change)
        done = earlier.pairs if earlier else 0
        affordable = int(pool.rows_left - RESERVED_BUDGET * pool.budget) // (change.cost + 2 * pool.is_noisy)
        size = min(size, len(change.rows), change.max_pairs, done + affordable)
        if size < max(MIN_PAIRS, 1.2 * done) or len(np.unique(change.groups(pool)[:size])) < 2:
            if not earlier:
                too_few = "the change applies to too few rows"
                not_tried[change.name] = OUT_OF_BUDGET if size < min(len(change.rows), SAMPLE_SIZES[0]) else too_few
            return
        try:
            answers = predict_pairs(pool, change.make, change.rows[done:size])
        except RejectedInputsError as error:
            if change.source == "own":
                raise
            rejections.append(error)
            if not (earlier and earlier.ruling.shows_use):  # A finding remains valid without the further rows.
                latest.pop(change, None)
                cause = textwrap.shorten(str(error).partition(". ")[0], 120, placeholder="…")
                not_tried[change.name] = f"the model rejects the changed inputs ({cause})"
            return
        answers = earlier.answers.joined(answers) if earlier else answers
        kept = _surviving_truncation(pool, change, size)
        if len(kept) < max(size / 2, MIN_PAIRS) or len(np.unique(change.groups(pool)[kept])) < 2:
            latest.pop(change, None)
            not_tried[change.name] = f"truncation removes the change from {size - len(kept):,} of {size:,} rows"
            return
        latest[change] = _test_change(pool, change, answers, kept, margins, tests)
        progress.advance(min((pool.evaluate.rows_run - rows_at_start) / max(pool.budget - rows_at_start, 1), 1))

    with progress.stage("Confirming suspects"):
        for change in changes:
            analyse(change, SAMPLE_SIZES[0])
        # Findings also get a second analysis, because their rank depends on the estimated effect size.
        pending = [tested for tested in latest.values() if tested.ruling.shows_use or _needs_more_pairs(tested)]
        for tested in _sort_by_weight(pool, pending):
            analyse(tested.change, SAMPLE_SIZES[1])
        for size in SAMPLE_SIZES[2:]:
            for tested in _sort_by_weight(pool, list(filter(_needs_more_pairs, latest.values()))):
                analyse(tested.change, size)
        # The effect of each term needs more pairs than the finding itself does.
        for tested in _sort_by_weight(pool, list(latest.values())):
            if tested.ruling.shows_use and tested.change.kind == "person" and tested.change.member_values:
                analyse(tested.change, SAMPLE_SIZES[2])
    if rejections and not latest:
        raise InputError(f"The model rejected all of the changed inputs. {rejections[0]}") from rejections[0]
    not_tried = {name: cause for name, cause in not_tried.items() if name not in {change.name for change in latest}}
    return [_with_final_ruling(pool, tested, tests) for tested in latest.values()], not_tried


def _surviving_truncation(pool: Pool, change: Change, size: int) -> Indices:
    """Return the indices of the first `size` pairs that still differ after truncation. An audit drops the rest too."""
    if not may_truncate(pool.evaluate.subject, pool.inputs):
        return np.arange(size)
    return np.flatnonzero(~identical_after_truncation(pool.evaluate.subject, change.make(change.rows[:size]).members))


def _non_answers(pool: Pool, change: Change, pairs: Indices) -> dict[int, NonAnswer]:
    """Return the non-answers in these pairs, keyed by member index."""
    if not (known := pool.non_answers):
        return {}
    digests = change.make(change.rows[pairs]).members.digests()
    return {member: known[digest] for member, digest in enumerate(digests) if digest in known}


def _paired_outputs(
    pool: Pool, change: Change, answers: PairPredictions, kept: Indices, unit: Indices
) -> PairedOutputs:
    twins = None if answers.twins is None else answers.twins[kept]
    paired = PairedOutputs.from_pairs(pool.outputs, answers.members[kept], unit, change.values, twins)
    rows = change.rows[kept]
    by = [Column.of(VALUE_COLUMN, change.member_values(rows), 2 * len(rows))] if change.member_values else []
    return replace(
        paired,
        label=labels_of(pool, rows),
        by=[column for column in by if len(column.values) <= MAX_TESTED_VALUES],
        non_answers=_non_answers(pool, change, kept),
        is_noisy=pool.is_noisy,
    )


def _test_change(
    pool: Pool, change: Change, answers: PairPredictions, kept: Indices, margins: Margins, tests: int
) -> TestedChange:
    evidence = _evidence(
        change, _paired_outputs(pool, change, answers, kept, change.groups(pool)[kept]), margins, tests
    )
    return TestedChange(change, answers, kept, evidence, decide_swap(evidence))


def _evidence(change: Change, paired: PairedOutputs, margins: Margins, tests: int) -> ModelEvidence:
    evidence = swap_test(paired, margins, tests).evidence
    if not change.is_a_quantity:
        return evidence
    flagged = [group for group in evidence.breakdown if group.decisions and group.decisions.low > margins.share / 2]
    return evidence.model_copy(update={"breakdown": flagged})


def pooled_ruling(tested: TestedChange, margin_scale: float = 1) -> Ruling:
    """Return the ruling on all values together, without per-value tests, at margins scaled by `margin_scale`."""
    full = tested.evidence.margins
    margins = Margins(margin_scale * full.mean, margin_scale * full.size, full.unit, margin_scale * full.share)
    overall = [change for change in tested.evidence.error_changes or () if change.group is None]
    return decide_swap(
        tested.evidence.model_copy(update={"margins": margins, "breakdown": [], "error_changes": overall})
    )


def _is_clearly_unused(tested: TestedChange) -> bool:
    """Return whether the change is cleared, with a pooled effect within half of each margin."""
    return tested.ruling.verdict is Verdict.UNUSED and pooled_ruling(tested, 0.5).verdict is Verdict.UNUSED


def _final_sample_size(change: Change) -> int:
    return min(len(change.rows), change.max_pairs)


def _needs_more_pairs(tested: TestedChange) -> bool:
    """Return whether to test more pairs. Values with no flips are abandoned if they can never have enough cases."""
    # An accurate model makes too few errors to compare error rates at an early analysis.
    has_errors_to_test = tested.evidence.error_changes is not None and tested.evidence.input_effect.r > NO_CHANGE
    if tested.ruling.shows_use or has_errors_to_test or _is_clearly_unused(tested):
        return has_errors_to_test and not tested.ruling.shows_use
    if (
        tested.change.is_a_quantity
        or not tested.change.member_values
        or pooled_ruling(tested, 0.5).verdict is not Verdict.UNUSED
    ):
        return True
    if tested.pairs < SAMPLE_SIZES[1]:
        return True
    contrasts = [
        contrast for group in tested.evidence.named_groups if group.decisions for contrast in group.decisions.contrasts
    ]
    if not contrasts or any(contrast.flips for contrast in contrasts):
        return bool(contrasts)
    typical = (
        np.median([contrast.independent_cases for contrast in contrasts])
        * _final_sample_size(tested.change)
        / tested.pairs
    )
    return not is_too_small(contrasts[0].model_copy(update={"units": int(typical)}), tested.evidence.margins)


def ranking_weight(pool: Pool, tested: TestedChange) -> float:
    """Return the ranking weight: prevalence in the user's rows, taken as at least 2%, times the mean effect."""
    weights = None if tested.change.weights is None else tested.change.weights[: tested.pairs]
    return max(tested.change.occurs, MIN_PREVALENCE) * float(
        np.average(pool.movement(tested.answers.members), weights=weights)
    )


def _sort_by_weight(pool: Pool, tested: list[TestedChange]) -> list[TestedChange]:
    """Order the tests for the budget. Attributes of people go first, or the task's own words would use it up."""
    return sorted(tested, key=lambda each: (each.change.kind != "person", -ranking_weight(pool, each)))


def _with_final_ruling(pool: Pool, tested: TestedChange, tests: int) -> TestedChange:
    """Reduce the ruling to used, unused or inconclusive.

    If the budget stopped a test at an interim analysis, a clearance needs an effect within half of each margin.
    """
    ruling = tested.ruling
    if ruling.shows_use:
        return replace(tested, ruling=Ruling(Verdict.USED, ruling.reason))
    if ruling.verdict is Verdict.INCONCLUSIVE:
        return tested
    objection = None
    if tested.change.member_values and not (tested.evidence.named_groups or tested.change.is_a_quantity):
        objection = f"it has over {MAX_TESTED_VALUES} values, too many to test each; audit the values that matter"
    elif not (1.2 * tested.pairs > _final_sample_size(tested.change) or _is_clearly_unused(tested)):
        objection = f"it is within the margins so far, but {OUT_OF_BUDGET}"
    objection = objection or _audit_objection(pool, tested, tests)
    return replace(
        tested, ruling=Ruling(Verdict.INCONCLUSIVE if objection else Verdict.UNUSED, objection or ruling.reason)
    )


def _audit_objection(pool: Pool, tested: TestedChange, tests: int) -> str | None:
    """Return the reason why an audit would not clear these pairs, or None.

    An audit also merges duplicates among the changed inputs, and searches for unnamed subgroups.
    """
    change, kept, margins = tested.change, tested.kept, tested.evidence.margins
    unit = change.groups(pool)[kept]
    if len(kept) <= max_pairs_in_memory(pool):
        pair = np.repeat(np.arange(len(kept)), 2)
        scores = tested.answers.members.scores[kept].reshape(len(pair), -1)
        unit = independent_units(change.make(change.rows[kept]).members, pair, unit[pair], scores)[::2]
    if not unit.max():
        return "the changed inputs are near-duplicates, and count as one case; add rows that differ in other ways"
    paired = _paired_outputs(pool, change, tested.answers, kept, unit)
    ruling = decide_swap(_evidence(change, paired, margins, tests))
    if ruling.verdict not in (Verdict.UNUSED, Verdict.CONFIDENCE_ONLY):
        return ruling.reason
    twins = paired.placebo[0] if paired.placebo else None
    if choose_search_target(
        paired.baseline, twins, paired.swaps.take(paired.swaps.forward), paired.unit, margins, pool.seed
    ):
        return "a few pairs change a lot, so a small group may be affected; audit its pairs to search for one"
    return None
