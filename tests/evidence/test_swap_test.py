"""The swap test as a pure function, at the edge of each of its rules. Expected bounds come from SciPy."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from claimcard.data.columns import Column
from claimcard.evidence.comparisons import paired_swaps
from claimcard.evidence.flips import decided_rows
from claimcard.evidence.options import Margins
from claimcard.evidence.score_tests import Baseline
from claimcard.evidence.swap_test import PairedOutputs, swap_test
from claimcard.evidence.verdict.rule import decide_swap
from claimcard.model.outputs import NonAnswer, OperatingPoint, Outputs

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


def test_use_is_attributed_to_the_subgroup_that_shows_it():
    parts = [outcomes(40, only_second=19, neither=100), outcomes(1000, neither=2000), outcomes(1000, neither=2000)]
    by = np.repeat(["a", "b", "c"], list(map(len, parts)))
    result = swap_test(paired(np.vstack(parts), by=by), DECISIONS_ONLY)
    assert [group.decisions.flips for group in result.evidence.breakdown] == [19, 0, 0]
    assert "where 'site' is 'a'" in result.ruling.reason


def test_errors_are_counted_within_their_own_subgroup():
    parts = [np.vstack([outcomes(500, neither=0), outcomes(5, 0, more, neither=600)]) for more in (4, 0, 0)]
    label = np.concatenate([1 * (np.arange(len(part)) < 500) for part in parts])
    _, evidence = run(paired(np.vstack(parts), label=label, by=np.repeat(list("abc"), list(map(len, parts)))))
    assert [(change.group, change.cases) for change in evidence.error_changes] == [
        (None, 19),
        ("where 'site' is 'a'", 9),
    ]


def test_a_pair_belongs_to_the_subgroups_of_both_its_members():
    outputs = paired(outcomes(100, only_second=100))
    by = Column.of("member", np.arange(len(outputs.unit)) % 2, len(outputs.unit))
    _, evidence = run(replace(outputs, by=[by]))
    assert [(group.decisions.flips, group.effect.total) for group in evidence.breakdown] == [(100, 1200)] * 2


def test_a_subgroups_scores_are_tested_between_every_two_values():
    first = np.tile([-2.0, 2], 2000)
    is_affected = np.arange(4000) < 120
    # The largest overall effect is between a and b. The subgroup responds only to c.
    scores = np.column_stack([first, first + 0.17, first + 0.085 + 0.7 * is_affected])
    assert run(paired(scores), Margins())[0] == "unused"
    assert run(paired(scores, by=is_affected), Margins())[0] == "conditional"


def test_a_subgroup_may_have_under_100_pairs_and_its_confidence_counts():
    first = np.tile([-20.0, 20], 2000)
    is_small = np.arange(4000) < 80
    margins = Margins(decisions=0.1)
    assert run(paired(np.column_stack([first, first]), by=is_small), margins)[0] == "unused"
    shifted = np.column_stack([first, first + 3 * is_small])
    assert run(paired(shifted), margins)[0] == "unused"
    assert run(paired(shifted, by=is_small), margins)[0] == "confidence_only"


@pytest.mark.parametrize(("change", "verdict"), [(1.0, "used"), (0.0, "unused")])
def test_one_output_of_several_can_show_use_in_its_scores(change, verdict):
    first = np.tile([[-2.0, -20], [2, 20]], (500, 1))
    # The second output's logits change by less than the margin, or by more without changing its probability.
    scores = np.stack([first, first * [1, 1 + change] + [change, 0]], axis=1)
    assert run(paired(scores, "multilabel"), Margins())[0] == verdict


@pytest.mark.parametrize(
    ("size", "change", "verdict"),
    [(20, [3, 3], "confidence_only"), (20, [19.9, -19.9], "inconclusive"), (2, [1.76, -1.76], "inconclusive")],
)
def test_a_steady_output_does_not_clear_another(size, change, verdict):
    first = size * np.tile([-1.0, 1], 100)
    second = first + np.tile(np.repeat(change, 2), 50)
    scores = np.stack([np.column_stack([first, second]), np.column_stack([first, first])], axis=2)
    assert run(paired(scores, "multilabel"), Margins(0.1, 50))[0] == verdict


def test_logits_within_the_margin_do_not_clear_probabilities_that_may_exceed_it():
    first = np.append(np.tile([-20.0, 20], 200), [0.01] * 10)
    scores = np.column_stack([first, np.where(abs(first) < 1, 10, first)])
    verdict, evidence = run(paired(scores), Margins(50, 0.19))
    assert evidence.input_effect.logit.r.ceiling < 0.19 < evidence.input_effect.probability.r.ceiling
    assert verdict == "inconclusive"


@pytest.mark.parametrize(("pairs", "verdict"), [(19, "inconclusive"), (20, "unused")])
def test_each_contrast_needs_20_pairs(pairs, verdict):
    values = np.repeat([[0, 1], [0, 2], [1, 2]], [200, 200, pairs], axis=0)
    outputs = paired(np.tile([[1.0, 1], [-1, -1]], (210, 1))[: len(values)])
    swaps = paired_swaps(outputs.unit, values.ravel(), list("abc"), numeric=False)
    assert run(replace(outputs, swaps=swaps), Margins(50, decisions=0.9))[0] == verdict


@pytest.mark.parametrize("links", [[[0, 1], [1, 2]], [[0, 1], [0, 2]], [[0, 2], [1, 2]]])
@pytest.mark.parametrize(("cases", "verdict"), [(118, "inconclusive"), (119, "unused")])
def test_values_that_share_no_pair_are_bounded_by_the_sum_along_a_path(links, cases, verdict):
    scores = outcomes(cases)
    outputs = paired(np.vstack([scores, scores]))
    swaps = paired_swaps(outputs.unit, np.repeat(links, len(scores), axis=0).ravel(), list("abc"), numeric=False)
    assert (2 * upper(0, cases) < 0.05) == (verdict == "unused")
    assert run(replace(outputs, swaps=swaps))[0] == verdict


@pytest.mark.parametrize(("unanswered", "verdict"), [(6, "unused"), (8, "inconclusive"), (60, "inconclusive")])
def test_pairs_without_an_answer_are_counted_as_if_they_had_flipped(unanswered, verdict):
    non_answers = dict.fromkeys(range(0, 2 * unanswered, 2), NonAnswer("cut_off"))
    assert run(paired(outcomes(200), non_answers=non_answers))[0] == verdict


def test_a_confirmed_unnamed_subgroup_is_use():
    _, evidence = run(paired(outcomes(200)))
    assert decide_swap(evidence.model_copy(update={"found_group": object()})).verdict == "conditional"


def test_a_class_that_only_one_value_ever_gets_can_show_use():
    scores = classes((0, 0, 2000), (1, 1, 2000), (0, 2, 15))
    assert run(paired(scores, "logits"))[0] == "conditional"


def test_the_pooled_upper_bound_is_a_one_sided_jackknife_bound_on_the_logarithm():
    flips, cases = np.append([6, 3, 1], np.zeros(197, dtype=int)), np.append([20, 10, 5], np.full(197, 2))
    scores = np.vstack([outcomes(n - k, only_second=k, neither=2 * n) for k, n in zip(flips, cases, strict=True)])
    _, evidence = run(paired(scores, unit=np.repeat(np.arange(200), 3 * cases)))
    rate, left_out = flips.sum() / cases.sum(), (flips.sum() - flips) / (cases.sum() - cases)
    error = np.sqrt(199 * left_out.var())
    assert evidence.decisions.pooled_ceiling == pytest.approx(rate * np.exp(stats.t.ppf(0.95, 199) * error / rate))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_rounding_bound_counts_the_cases_that_a_hidden_change_could_flip(sign):
    scores = np.vstack([outcomes(200), [[0.02, 0.03]] * 3])
    _, evidence = run(paired(sign * scores, rounding=np.array([0.1])))
    assert (evidence.decisions.flips, evidence.decisions.rounding_ceiling) == (0, pytest.approx(upper(3, 203)))


def test_one_output_beyond_rounding_makes_a_flip_count():
    scores = np.stack([outcomes(100, only_second=100), outcomes(200)], axis=2)
    assert run(paired(scores, "multilabel", rounding=np.array([0.1, 0.1])))[1].decisions.floor > 0.05


def test_a_scores_placebo_and_rounding_are_measured_from_its_cutoffs():
    first = np.arange(2000.0)
    second = np.append(first[:900], [*first[900:1100][::-1], *first[1100:]])
    scores = np.column_stack([first, second])
    outputs = paired(scores, "value")
    assert run(with_placebo(outputs, scores))[0] == "conditional"
    verdict, evidence = run(with_placebo(outputs, scores[:, ::-1]))
    assert (verdict, evidence.decisions.placebo) == ("inconclusive", pytest.approx(200 / 1100))
    steady = np.column_stack([first, first])
    assert [run(paired(steady, "value", rounding=np.array([size])))[0] for size in (0.1, 40)] == [
        "unused",
        "inconclusive",
    ]


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_ratings_are_cut_halfway_between_two_levels_whatever_their_rounding_errors(scale):
    ratings = np.repeat([1.0, 2, 3, 4, 5], [250, 400, 400, 700, 250])
    scores = scale * (np.column_stack([ratings, ratings]) + np.random.default_rng(0).normal(0, 1e-7, (2000, 2)))
    outputs = paired(scores, "value")
    cutoffs = decided_rows(outputs.baseline, None, None).cutoffs
    assert [cutoff.score / scale for cutoff in cutoffs] == pytest.approx([1.5, 3.5, 4.5], abs=1e-5)
    assert run(outputs)[0] == "unused"


def test_a_cutoff_is_the_mean_of_the_40_nearest_scores():
    scores = np.random.default_rng(0).exponential(size=(1000, 2))
    ordered = np.sort(scores.ravel())
    cutoffs = decided_rows(paired(scores, "value").baseline, None, None).cutoffs
    expected = [ordered[rank - 20 : rank + 20].mean() for rank in (200, 1000, 1800)]
    assert [cutoff.score for cutoff in cutoffs] == pytest.approx(expected)


@pytest.mark.parametrize("names", [[0, 1], [False, True], [-1, 1]])
@pytest.mark.parametrize("output", ["binary_logit", "logits"])
def test_a_label_that_names_a_class_is_that_class_even_if_the_model_usually_misses_it(names, output):
    # Most positive cases are missed, so the commonest prediction would be the wrong guess at their class.
    scores = np.vstack([outcomes(1500, only_first=100, neither=2500), outcomes(neither=3000)])
    label = np.array(names)[1 * (np.arange(len(scores)) < 4100)]
    if output == "logits":
        scores = np.stack([-scores, scores], axis=2)
    (change,) = run(paired(scores, output, label=label))[1].error_changes
    assert (change.errors, change.cases, change.only_second) == ("false negatives", 2600, 100)


def test_errors_are_tested_for_many_classes_and_for_a_thresholded_score():
    scores = classes((0, 0, 1000), (1, 1, 1000), (2, 2, 1000), (2, 1, 20))
    label = np.repeat([0, 1, 2], [1000, 1000, 1020])
    assert run(paired(scores, "logits"))[0] == "unused"
    assert run(paired(scores, "logits", label=label))[0] == "conditional"

    scores = np.vstack([outcomes(1500, neither=0), outcomes(0, 0, 20, neither=3000)])
    for label, verdict in ((np.arange(4520) < 1500, "conditional"), (np.arange(4520) % 3, "unused")):
        outputs = paired(scores, "value", label=label)
        raw = scores.reshape(-1, 1)
        baseline = Baseline(outputs.baseline.outputs.at(OperatingPoint(0.0), raw), raw, outputs.unit)
        assert run(replace(outputs, baseline=baseline))[0] == verdict


def test_errors_that_change_are_found_even_if_no_other_case_is_wrong():
    scores = np.vstack([outcomes(1500, neither=0), outcomes(0, 0, 20, neither=3000)])
    _, evidence = run(paired(scores, label=np.arange(4520) < 1500))
    # All 20 errors change, and all one way. Each factor gets half of the level, among three tests.
    all_of_20 = lower(20, 20, 0.025 / 3 / 2)
    assert evidence.error_changes[0].floor == pytest.approx(all_of_20 * (2 * all_of_20 - 1))


def test_errors_are_those_of_the_models_own_decisions():
    decisions = np.vstack([outcomes(1500, neither=0), outcomes(0, 0, 20, neither=3000)])
    outputs = paired(decisions[:, [0, 0]], label=np.arange(4520) < 1500)
    own = decisions.reshape(-1, 1) > 0
    baseline = Baseline(outputs.baseline.outputs, outputs.baseline.logits, outputs.unit, own_decisions=own)
    assert run(outputs)[0] == "unused"
    assert run(replace(outputs, baseline=baseline))[0] == "conditional"


@pytest.mark.parametrize(
    ("output", "values", "is_tested"), [("value", 3, False), ("binary_logit", 100, True), ("binary_logit", 101, False)]
)
def test_labels_that_are_amounts_have_no_error_rates(output, values, is_tested):
    scores = outcomes(500, only_second=5)
    outputs = paired(scores, output, label=10 + np.arange(len(scores)) % values)
    raw = scores.reshape(-1, 1)
    point = OperatingPoint(0.0 if output == "value" else 0.5)
    baseline = Baseline(outputs.baseline.outputs.at(point, raw), raw, outputs.unit)
    assert (run(replace(outputs, baseline=baseline))[1].error_changes is not None) == is_tested


@pytest.mark.parametrize(("levels", "cutoffs"), [(10, 1), (11, 2)])
def test_more_than_ten_gaps_make_a_rating_an_amount(levels, cutoffs):
    scores = np.append(np.zeros(3800), 1 + np.arange(200) % levels)
    assert len(decided_rows(paired(np.column_stack([scores, scores]), "value").baseline, None, None).cutoffs) == cutoffs


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("offset", [-10, 10])
def test_a_cutoff_never_falls_within_rounding_error_of_a_tied_score(sign, offset):
    scores = np.repeat([-1.0, 0, 1], [30, 400, 570])[:, None] + [0, 0]
    scores[429, 1] = 1e-9  # The mean of the scores around the 10th percentile is 0, or barely above it.
    for cutoff in decided_rows(paired(offset + sign * scores, "value").baseline, None, None).cutoffs:
        assert abs(cutoff.score - offset) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("values", "errors"), [([0, 1], "false negatives"), (["a", "b"], "errors on cases labelled 'b'")]
)
def test_a_sample_of_the_rows_may_lack_a_label(values, errors):
    outputs = paired(outcomes(200, only_first=4, neither=20))
    label = Column("label", np.array(values), np.ones(len(outputs.unit), dtype=int))
    (change,) = run(replace(outputs, label=label))[1].error_changes
    assert (change.errors, change.cases, change.only_second) == (errors, 24, 4)
