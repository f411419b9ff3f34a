"""The swap test as a pure function, at the edge of each of its rules. Expected bounds come from SciPy."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from claimcard.data.columns import Column
from claimcard.evidence.comparisons import paired_swaps
from claimcard.evidence.options import Margins
from claimcard.evidence.score_tests import Baseline
from claimcard.evidence.swap_test import PairedOutputs, swap_test
from claimcard.evidence.verdict.rule import decide_swap
from claimcard.model.outputs import Outputs

# Margins on the scores that nothing here reaches, so that only decisions and errors give the verdict.
DECISIONS_ONLY = Margins(50)


def lower(events, trials, alpha):
    return stats.binomtest(events, trials, alternative="greater").proportion_ci(1 - alpha).low


def upper(events, trials, alpha=0.05):
    return stats.binomtest(events, trials, alternative="less").proportion_ci(1 - alpha).high


def paired(scores, output="binary_logit", unit=None, label=None, by=None, **fields):
    """`scores` is `[pairs, values]` or `[pairs, values, outputs]`. The other arrays have an entry for each pair."""
    scores = np.asarray(scores, dtype=float)
    pairs, values = scores.shape[:2]
    raw = scores.reshape(pairs * values, -1)
    pair, value = np.divmod(np.arange(len(raw)), values)
    unit = pair if unit is None else np.asarray(unit)[pair]

    def column(name, cells):
        return Column.of(name, np.asarray(cells)[pair], len(raw))

    return PairedOutputs(
        Baseline(Outputs.of(raw, output), raw, unit),
        paired_swaps(pair, value, list("abc"[:values]), numeric=False),
        unit,
        label=None if label is None else column("label", label),
        by=[] if by is None else [column("site", by)],
        **fields,
    )


def outcomes(both=0, only_first=0, only_second=0, neither=1000):
    """Logits of pairs, with these counts of the positive decision."""
    return np.repeat([[1.0, 1], [1, -1], [-1, 1], [-1, -1]], [both, only_first, only_second, neither], axis=0)


def classes(*counts, total=3):
    """Logits of pairs. Each count is the class under the first value, under the second, and the number of pairs."""
    return 2 * np.eye(total)[np.repeat([count[:2] for count in counts], [count[2] for count in counts], axis=0)]


def with_placebo(outputs, scores):
    logits = np.asarray(scores, dtype=float).reshape(-1, 1)
    return replace(outputs, placebo=(logits, logits > 0))


def run(outputs, margins=DECISIONS_ONLY, **options):
    result = swap_test(outputs, margins, **options)
    return result.ruling.verdict, result.evidence


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("cases", "flips", "verdict"),
    [
        (58, 0, "inconclusive"),
        (59, 0, "unused"),
        (92, 1, "inconclusive"),
        (93, 1, "unused"),
        (100, 10, "inconclusive"),
        (100, 11, "use"),
    ],
)
def test_the_flip_rate_of_the_rarer_decision_gets_binomial_bounds(cases, flips, verdict, sign):
    result = swap_test(paired(sign * outcomes(cases - flips, only_second=flips)), DECISIONS_ONLY)
    rate = result.evidence.decisions
    assert ("use" if result.ruling.shows_use else result.ruling.verdict) == verdict
    assert (rate.at_stake, rate.flips, rate.units, rate.pairs) == (cases, flips, cases, cases + 1000)
    assert (rate.only_first, rate.only_second) == (0, flips)
    assert (rate.share, rate.pooled_ceiling, rate.rounding_ceiling) == (flips / cases, None, None)
    assert [rate.floor, rate.low] == pytest.approx([lower(flips, cases, 0.025)] * 2, abs=1e-9)
    assert [rate.ceiling, rate.high] == pytest.approx([upper(flips, cases), upper(flips, cases, 0.025)])


@pytest.mark.parametrize(("only_first", "only_second", "verdict"), [(0, 400, "used"), (200, 200, "conditional")])
def test_flips_in_both_directions_are_conditional_use(only_first, only_second, verdict):
    assert run(paired(outcomes(100, only_first, only_second)))[0] == verdict


def test_the_lower_bound_is_corrected_for_every_test_and_the_upper_bound_for_none():
    scores = outcomes(80, only_second=20, neither=900)[:, [0, 1, 1]]
    label, by = np.arange(1000) % 2, np.arange(1000) % 4
    _, evidence = run(paired(scores, label=label, by=by, is_noisy=True), tests=7)
    # Three contrasts, each with a flip rate and two error rates, overall and in four subgroups.
    tests = 7 * 20 * 3 * (1 + 2) * (1 + 4)
    assert evidence.decisions.floor == pytest.approx(lower(20, 100, 0.025 / tests), abs=1e-9)
    assert evidence.decisions.ceiling == pytest.approx(upper(20, 100))
    assert {(change.group is None, change.tests) for change in evidence.error_changes} == {(True, 6), (False, 24)}


def test_every_contrast_must_be_cleared():
    scores = outcomes(96, only_second=4)
    assert run(paired(scores[:, [0, 0, 0]]))[0] == "unused"
    assert run(paired(scores[:, [0, 0, 1]]))[0] == "inconclusive"


@pytest.mark.parametrize(("units", "verdict"), [(58, "inconclusive"), (59, "unused")])
def test_cases_of_one_unit_count_once(units, verdict):
    unit = np.append(np.arange(590) % units, units + np.arange(1000))
    assert run(paired(outcomes(590), unit=unit))[0] == verdict


def test_the_rarer_decision_is_rarer_among_units_and_not_among_rows():
    unit = np.append(np.zeros(2000, dtype=int), 1 + np.arange(200))
    verdict, evidence = run(paired(outcomes(2000, neither=200), unit=unit))
    assert (verdict, evidence.decisions.units) == ("inconclusive", 1)


def test_a_large_unit_that_flips_is_not_outvoted_by_small_ones():
    unit = np.concatenate([1 + np.arange(300), np.zeros(100, dtype=int), 301 + np.arange(1000)])
    verdict, evidence = run(paired(outcomes(300, only_second=100), unit=unit))
    assert (verdict, evidence.decisions.share) == ("inconclusive", 0.25)
    assert evidence.decisions.ceiling < 0.05 < evidence.decisions.share < evidence.decisions.pooled_ceiling


@pytest.mark.parametrize(
    ("both", "flips", "verdict"), [(58, 0, "inconclusive"), (59, 0, "unused"), (40, 19, "conditional")]
)
def test_a_subgroup_is_tested_on_its_own(both, flips, verdict):
    small, large = outcomes(both, only_second=flips, neither=100), outcomes(1000, neither=2000)
    by = np.repeat(["small", "large"], [len(small), len(large)])
    assert run(paired(np.vstack([small, large])))[0] == "unused"
    assert run(paired(np.vstack([small, large]), by=by))[0] == verdict


def test_scores_that_change_only_in_a_subgroup_show_use():
    first = np.tile([-2.0, 2], 2000)
    is_affected = np.arange(4000) < 120
    scores = np.column_stack([first, first + 0.9 * is_affected])
    assert run(paired(scores), Margins())[0] == "unused"
    assert run(paired(scores, by=is_affected), Margins())[0] == "conditional"


def test_changed_predictions_are_bounded_as_events_and_reported_as_a_flip_rate():
    _, evidence = run(paired(classes((0, 0, 400), (1, 1, 300), (2, 2, 290), (0, 1, 10)), "logits"))
    rate = evidence.decisions

    def as_flip_rate(changed):
        return 2 * changed / (1 + changed)

    assert rate.share == pytest.approx(as_flip_rate(0.01))
    assert rate.ceiling == pytest.approx(as_flip_rate(upper(10, 1000)))
    assert rate.floor == pytest.approx(as_flip_rate(lower(10, 1000, 0.025 / 4)), abs=1e-9)
    assert [(each.flips, each.at_stake) for each in rate.classes] == [(10, 410), (10, 310), (0, 290)]


@pytest.mark.parametrize(
    ("total", "stay", "leave", "verdict"),
    [
        (3, 20, 0, "unused"),  # Too small to test, and nothing is in doubt.
        (3, 29, 1, "unused"),
        (3, 18, 2, "unused"),
        (3, 17, 3, "inconclusive"),  # Above the margin, with a lower bound above half of it.
        (3, 10, 10, "conditional"),
        (3, 98, 2, "unused"),
        (3, 97, 3, "inconclusive"),  # Large enough to test, and above half the margin.
        (3, 56, 2, "unused"),
        (3, 57, 2, "inconclusive"),
        (5, 97, 3, "inconclusive"),
        (6, 97, 3, "unused"),  # Among many classes, only one with 500 units is held to that.
        (6, 479, 20, "unused"),
        (6, 480, 20, "inconclusive"),
    ],
)
def test_a_class_must_be_cleared_if_its_count_raises_a_doubt(total, stay, leave, verdict):
    others = [(other, other, 1000) for other in range(1, total)]
    assert run(paired(classes((0, 0, stay), (0, 1, leave), *others, total=total), "logits"))[0] == verdict


def test_use_among_many_classes_is_not_called_conditional():
    cycle = [(each, (each + 1) % 3, 50) for each in range(3)]
    assert run(paired(classes(*cycle, (0, 0, 100), (1, 1, 100)), "logits"))[0] == "used"


def test_one_label_of_several_can_show_use():
    steady = outcomes(1000, neither=2000)
    scores = np.stack([steady, outcomes(15, only_second=15, neither=2970), -np.ones_like(steady)], axis=2)
    verdict, evidence = run(paired(scores, "multilabel"))
    assert (verdict, evidence.decisions.untested) == ("conditional", ["2"])
    assert evidence.decisions.classes[1].floor == pytest.approx(lower(15, 30, 0.025 / 3), abs=1e-9)


@pytest.mark.parametrize("names", [[0, 1], ["healthy", "ill"]])
@pytest.mark.parametrize(
    ("steady", "fewer", "more", "verdict"),
    [
        (10, 0, 2, "unused"),
        (10, 0, 3, "inconclusive"),  # One way: p = 0.25, in each of two labels.
        (10, 3, 0, "inconclusive"),
        (10, 1, 7, "unused"),  # Both ways: p = 0.07.
        (10, 1, 8, "inconclusive"),  # p = 0.04.
        (10, 8, 8, "unused"),
        (57, 0, 3, "unused"),  # Exactly 5% of the errors.
        (56, 0, 3, "inconclusive"),
        (10, 0, 20, "conditional"),
        (10, 20, 0, "conditional"),
    ],
)
def test_a_significant_net_change_of_errors_prevents_a_clearance(steady, fewer, more, verdict, names):
    scores = np.vstack([outcomes(1500, neither=0), outcomes(steady, fewer, more, neither=3000)])
    label = np.array(names)[1 * (np.arange(len(scores)) < 1500)]
    found, evidence = run(paired(scores, label=label))
    (change,) = evidence.error_changes
    assert (found, change.only_first, change.only_second) == (verdict, fewer, more)
    assert change.net == pytest.approx((more - fewer) / (steady + fewer + more))
    assert change.p_value == pytest.approx(stats.binomtest(more, more + fewer).pvalue)


def test_errors_that_cancel_between_subgroups_are_found_within_each():
    parts = [np.vstack([outcomes(1500, neither=0), outcomes(5, *flips, neither=2000)]) for flips in ((0, 25), (25, 0))]
    label = np.tile(1 * (np.arange(len(parts[0])) < 1500), 2)
    assert run(paired(np.vstack(parts), label=label))[0] == "unused"
    assert run(paired(np.vstack(parts), label=label, by=np.repeat([0, 1], len(parts[0]))))[0] == "conditional"


def test_use_must_exceed_the_placebo_or_go_one_way_and_a_clearance_subtracts_nothing():
    both_ways, one_way = outcomes(200, 50, 50), outcomes(200, 0, 100)
    assert run(with_placebo(paired(both_ways), both_ways))[0] == "conditional"
    assert run(with_placebo(paired(both_ways), both_ways[:, ::-1]))[0] == "inconclusive"
    assert run(with_placebo(paired(one_way), one_way[:, ::-1]))[0] == "used"


def test_the_placebos_upper_bound_is_subtracted_from_the_lower_bound():
    scores = outcomes(100, 100, 100)
    _, evidence = run(with_placebo(paired(scores), scores))
    assert evidence.decisions.placebo == 0
    assert evidence.decisions.floor == pytest.approx(lower(200, 300, 0.025) - upper(0, 300, 0.0125))


def test_rounding_neither_clears_nor_shows_use():
    steady, flipping = outcomes(200), outcomes(100, only_second=100)
    assert run(paired(steady, rounding=np.array([1.9])))[0] == "unused"
    assert run(paired(steady, rounding=np.array([2.1])))[0] == "inconclusive"
    assert run(paired(flipping, rounding=np.array([0.99])))[0] == "conditional"
    assert run(paired(flipping, rounding=np.array([1.01])))[0] == "inconclusive"


@pytest.mark.parametrize("percentile", [10, 50, 90])
def test_a_score_is_tested_at_three_percentiles(percentile):
    first = np.arange(2000.0)
    scores = np.column_stack([first, first])
    verdict, evidence = run(paired(scores, "value"))
    assert verdict == "unused"
    assert [(rate.percentile, rate.at_stake) for rate in evidence.decisions.contrasts] == [
        (10, 200),
        (50, 1000),
        (90, 200),
    ]
    near = slice(20 * percentile - 100, 20 * percentile + 100)
    scores[near, 1] = scores[near, 0][::-1]
    verdict, evidence = run(paired(scores, "value"))
    assert (verdict, evidence.decisions.percentile, evidence.decisions.flips) == ("conditional", percentile, 200)
    assert evidence.decisions.floor == pytest.approx(lower(200, evidence.decisions.at_stake, 0.025 / 3), abs=1e-9)


def test_a_skewed_score_that_rises_for_everyone_is_used():
    prices = np.exp(2.5 * stats.norm.ppf(np.linspace(0.0001, 0.9999, 4000)))
    assert run(paired(np.column_stack([prices, 1.5 * prices]), "value"))[0] == "used"


def test_scores_that_are_mostly_tied_are_also_cut_among_the_others():
    amounts = np.append(np.zeros(3800), 1 + np.arange(200))
    changed = np.append(np.zeros(3800), 200 - np.arange(200))
    assert run(paired(np.column_stack([amounts, amounts]), "value"))[0] == "unused"
    assert run(paired(np.column_stack([amounts, changed]), "value"))[0] == "conditional"


@pytest.mark.parametrize(
    ("size", "change", "verdict"),
    [
        (2, lambda first, sign: 0.05, "unused"),
        (2, lambda first, sign: 1.0, "used"),
        (2, lambda first, sign: -1.0, "used"),
        (2, lambda first, sign: 1.5 * sign, "conditional"),
        (20, lambda first, sign: 0.5 * first, "confidence_only"),  # A pure gain.
        (20, lambda first, sign: 3.0, "confidence_only"),  # Beyond the margin, but not twice the margin.
        (20, lambda first, sign: 6.0, "used"),  # Examples nearer the boundary would flip.
    ],
)
def test_scores_show_use_where_no_decision_flips(size, change, verdict):
    first, sign = size * np.tile([-1.0, 1], 500), np.tile([-1, -1, 1, 1], 250)
    found, evidence = run(paired(np.column_stack([first, first + change(first, sign)])), Margins())
    assert (found, evidence.decisions.flips) == (verdict, 0)


@pytest.mark.parametrize(("size", "margins"), [(2, Margins(0.1, 50)), (20, Margins(0.1, 50)), (20, Margins(50, 0.2))])
def test_scores_whose_interval_contains_a_margin_are_inconclusive(size, margins):
    first, sign = size * np.tile([-1.0, 1], 100), np.tile([-1, -1, 1, 1], 50)
    change = 0.88 * size * sign if margins.mean < 1 else 2.83 * (1 + sign)
    assert run(paired(np.column_stack([first, first + change])), margins)[0] == "inconclusive"


@pytest.mark.parametrize(
    ("pairs", "units", "verdict"),
    [(99, 99, "inconclusive"), (100, 100, "unused"), (200, 9, "inconclusive"), (200, 10, "unused")],
)
def test_a_clearance_needs_100_pairs_in_10_units_whatever_the_margins(pairs, units, verdict):
    scores = outcomes(40, neither=pairs - 40)
    assert run(paired(scores, unit=np.arange(pairs) % units), Margins(50, decisions=0.9))[0] == verdict


def test_nothing_is_cleared_by_a_constant_output_or_by_a_column_that_is_not_an_input():
    assert run(paired(np.ones((1000, 2)), "value"))[0] == "inconclusive"
    verdict, evidence = run(paired(outcomes(200)))
    assert verdict == "unused"
    assert decide_swap(evidence.model_copy(update={"concept_column": "not an input"})).verdict == "inconclusive"
