"""Each condition of a certificate, just inside and just outside its limit."""

from bisect import bisect
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import claimcard as cc
from claimcard.data.columns import Column
from claimcard.data.rows import Rows
from claimcard.evidence.bounds import loss_upper_bound
from claimcard.evidence.measurements import NonAnswers
from claimcard.model.outputs import OperatingPoint, Outputs
from claimcard.workflows.repair import certificate
from claimcard.workflows.repair.samples import Sample
from claimcard.workflows.repair.side_effects import SideEffects, measure_growth
from claimcard.workflows.repair.task import measure_task, measure_tasks

DEFAULT = OperatingPoint()


def sample(raw, truth=None, group=None, named=None):
    """`raw` is `[pairs, members]` or `[pairs, members, outputs]`. The other arrays have an entry for each pair."""
    pair, value = np.divmod(np.arange(raw.shape[0] * raw.shape[1]), raw.shape[1])
    group = pair if group is None else group[pair]
    by = [] if named is None else [Column.of("site", named[pair], len(pair))]
    return Sample(Rows.of(pair[:, None]), pair, group, value, None if truth is None else truth[pair], rows(raw), by)


def rows(raw):
    return np.reshape(raw, (raw.shape[0] * raw.shape[1], -1)).astype(float)


def logits(classes, total=2):
    """The outputs of a model that gives both members of each pair these classes."""
    return np.repeat(4 * np.eye(total)[classes][:, None], 2, axis=1) - 2


def task(before, after, output="logits", **fields):
    given = sample(before, **fields)
    return measure_task(given, rows(after), Outputs.of(given.raw, output), DEFAULT)


def failures(*tasks, tolerance=0.02):
    return {each.name: each for each in certificate.task_conditions(tasks, tolerance) if not each.passed}


def is_preserved(before, after, tolerance=0.02, **fields):
    return not failures(task(before, after, **fields), tolerance=tolerance)


def with_errors(classes, count):
    return np.where(np.arange(len(classes)) < count, 1 - classes, classes)


@pytest.mark.parametrize(("count", "lost"), [(100, 0), (1000, 0), (200, 1), (1000, 15), (1000, 60), (5000, 400)])
def test_without_gains_the_bound_on_a_loss_is_just_above_the_exact_one(count, lost):
    exact = stats.binomtest(lost, count, alternative="less").proportion_ci().high
    bound = loss_upper_bound(1.0 * (np.arange(count) < lost), np.arange(count))
    assert 0.995 * exact <= bound <= 1.08 * exact


@pytest.mark.parametrize("count", [160, 400, 1500])
@pytest.mark.parametrize("gains", [0, 0.003, 0.02, 0.1])
def test_a_loss_at_the_tolerance_is_bounded_within_it_at_most_one_time_in_twenty(count, gains):
    """The probability is summed over the trinomial distribution of losses and gains."""
    chance = 0.0
    for gained in range(int(stats.binom.ppf(1e-5, count, gains)), int(stats.binom.ppf(1 - 1e-5, count, gains)) + 1):

        def bound(lost, gained=gained):
            return loss_upper_bound(np.repeat([1.0, -1, 0], [lost, gained, count - lost - gained]), np.arange(count))

        lost = bisect(range(count - gained), 0.02, key=bound)  # The fewest losses that are not bounded within it.
        chance += stats.binom.pmf(gained, count, gains) * stats.binom.cdf(
            lost - 1, count - gained, (gains + 0.02) / (1 - gains)
        )
    assert chance <= 0.052


def test_copies_of_a_case_do_not_tighten_the_bound():
    losses, group = 1.0 * (np.arange(200) < 2), np.arange(200)
    assert loss_upper_bound(losses.repeat(7), group.repeat(7)) == pytest.approx(loss_upper_bound(losses, group))


@pytest.mark.parametrize("is_labelled", [True, False])
@pytest.mark.parametrize(("size", "lost", "passed"), [(170, 0, True), (140, 0, False), (400, 3, True), (400, 4, False)])
def test_each_class_needs_its_own_bound(is_labelled, size, lost, passed):
    """The exact bounds are 1.7%, 2.1%, 1.9% and 2.3%. Over all the rows, the loss is far within the tolerance."""
    truth = np.append(np.full(size, 2), np.arange(4000) % 2)
    after = np.where(np.arange(len(truth)) < lost, 0, truth)
    failed = failures(task(logits(truth, 3), logits(after, 3), truth=truth if is_labelled else None))
    assert list(failed) == ([] if passed else ["Every class is kept"])
    assert all("the class '2'" in each.summary and "the class '2'" in each.remedy for each in failed.values())


def test_the_rows_that_a_remedy_asks_for_settle_the_condition():
    def failed(size):
        truth = np.append(np.full(size, 1), np.zeros(4000, int))
        after = np.where((np.arange(len(truth)) % 100 == 0) & (truth == 1), 0, truth)
        return failures(task(logits(truth), logits(after), truth=truth))

    added = int(failed(200)["Every class is kept"].remedy.split()[2].replace(",", ""))
    assert not failed(200 + round(0.44 * added)) and failed(200 + round(0.1 * added))


@pytest.mark.parametrize("is_labelled", [True, False])
def test_a_class_without_rows_blocks_the_certificate(is_labelled):
    truth = np.arange(2000) % 2
    failed = failures(task(logits(truth, 3), logits(truth, 3), truth=truth if is_labelled else None))
    assert "The class '2' has no test rows" in failed["Every class is kept"].summary


@pytest.mark.parametrize(("size", "lost", "passed"), [(170, 0, True), (140, 0, False), (400, 20, False)])
def test_each_named_group_needs_its_own_bound(size, lost, passed):
    truth = np.arange(6000) % 2
    named = np.where(np.arange(6000) < size, "small", "large")
    failed = failures(task(logits(truth), logits(with_errors(truth, lost)), truth=truth, named=named))
    assert list(failed) == ([] if passed else ["Every named group is kept"])


def test_a_group_that_is_left_at_chance_is_not_kept():
    truth = np.arange(6000) % 2
    model = logits(with_errors(truth, 200))
    failed = failures(task(model, model, truth=truth, named=np.where(np.arange(6000) < 400, "small", "large")))
    assert "better than guessing" in failed["Every named group is kept"].summary


def test_with_labels_a_repair_may_correct_the_original():
    truth = np.arange(1000) % 2
    models = logits(with_errors(truth, 200)), logits(truth)
    assert is_preserved(*models, truth=truth)
    assert not is_preserved(*models)


def test_a_class_that_the_original_never_found_loses_nothing():
    truth = np.append(np.full(200, 2), np.arange(2000) % 2)
    assert is_preserved(logits(truth % 2, 3), logits(truth % 2, 3), truth=truth)


@pytest.mark.parametrize(("groups", "passed"), [(9, False), (10, True)])
def test_a_regressors_task_needs_10_groups(groups, passed):
    values = np.repeat(np.arange(200.0)[:, None], 2, axis=1)
    assert is_preserved(values, values, 0.5, output="value", group=np.arange(200) % groups) == passed


def test_a_model_that_is_not_shown_to_beat_guessing_is_not_certified():
    truth = np.arange(1000) % 2
    for errors, passed in ((500, False), (460, False), (450, True)):  # 0, 2.5 and 3.2 standard errors above chance.
        model = logits(with_errors(truth, errors))
        assert is_preserved(model, model, truth=truth) == passed
    constant = np.full((1000, 2), 0.5)
    assert not is_preserved(constant, constant, output="value", truth=1.0 * truth)
    noisy = constant + 0.25 * (2 * with_errors(truth, 240)[:, None] - 1)  # Explains 27% of the variance.
    assert is_preserved(noisy, noisy, output="value", truth=1.0 * truth)
    noisy = constant + 0.25 * (2 * with_errors(truth, 360)[:, None] - 1)  # Explains 3%, which could be chance.
    assert not is_preserved(noisy, noisy, output="value", truth=1.0 * truth)


@pytest.mark.parametrize("is_labelled", [True, False])
def test_a_regressor_is_scored_by_the_variance_that_it_explains(is_labelled):
    truth = np.tile([-3.0, 3], 500)
    before, after = truth[:, None] + [-1.5, 1.5], truth[:, None] + [0.6, 0.6]
    measured = task(before, after, "value", truth=truth if is_labelled else None)
    means = [measured.overall.before.mean(), measured.overall.after.mean()]
    assert means == pytest.approx([0.75 if is_labelled else 1, 0.96])
    assert (not failures(measured)) == is_labelled


def test_without_labels_only_rows_with_a_consistent_answer_count():
    answers = np.array([[0, 0, 0, 0, 0], [1, 1, 1, 1, 0], [1, 1, 1, 0, 0], [1, 1, 0, 0, 0]])
    before = 4 * np.eye(2)[answers] - 2
    assert task(before, before).overall.rows.tolist() == list(range(9))


@pytest.mark.parametrize(
    ("flagged", "lost", "cause"), [(40, 0, None), (40, 9, "keeps 78%"), (3, 1, "keeps 67%"), (0, 0, "flags no")]
)
def test_one_of_several_outputs_may_not_flag_less(flagged, lost, cause):
    def outputs(start):
        rare = (np.arange(4000) >= start) & (np.arange(4000) < flagged)
        return np.repeat(4.0 * np.column_stack([np.arange(4000) % 2, rare])[:, None], 2, axis=1) - 2

    failed = failures(task(outputs(0), outputs(lost), "multilabel"))
    assert cause in failed["Every class is kept"].summary if cause else not failed


@pytest.mark.parametrize(
    ("has_concept", "lost_class", "lost", "passed"),
    [(True, 1, 100, True), (True, 1, 300, False), (False, 1, 100, False), (True, 2, 100, False), (False, 2, 0, True)],
)
def test_ordinary_rows_may_lose_only_what_the_concept_gave_their_class_in_the_pairs(
    has_concept, lost_class, lost, passed
):
    """On the pairs, the original answers with the concept, and the repair is right in 80%. Class 2 has no pairs."""
    truth = np.arange(2000) % 2
    pairs = sample(np.tile(4.0 * np.eye(3)[:2] - 2, (2000, 1, 1)), truth)
    repaired = rows(logits(with_errors(truth, 400), 3))
    ordinary = np.arange(3000) % 3
    keep = replace(sample(logits(ordinary, 3)[:, :1], ordinary), value=None)
    after = np.where((ordinary == lost_class) & (np.arange(3000) < 3 * lost), 0, ordinary)
    outputs = Outputs.of(pairs.raw, "logits")
    tasks = measure_tasks([(pairs, repaired)], (keep, rows(logits(after, 3)[:, :1])), has_concept, outputs, DEFAULT)
    assert (not failures(*tasks)) == passed


def card(verdict="used", flip_rate=None, r=0.0, r_high=0.0, non_answers=None):
    return SimpleNamespace(
        concept="mark",
        verdict=cc.Verdict(verdict),
        reason="",
        pairs_needed=None,
        unit="pairs",
        margins=cc.Margins(),
        decisions=None if flip_rate is None else SimpleNamespace(share=flip_rate),
        input_effect=SimpleNamespace(sigma=1.0, r=r, logit=SimpleNamespace(r=SimpleNamespace(high=r_high))),
        non_answers=non_answers,
    )


@pytest.mark.parametrize("verdict", list(cc.Verdict))
def test_only_a_cleared_concept_is_certified(verdict):
    condition = certificate.concept_is_cleared(SimpleNamespace(before=card(), after=card(verdict)))
    assert condition.passed == (verdict in ("unused", "absent", "confidence_only"))


def guard_holds(before, after, old, new, output="binary_logit"):
    given = sample(old)
    cards = SimpleNamespace(before=before, after=after)
    return certificate.guard_holds(cards, given, rows(new), Outputs.of(given.raw, output), DEFAULT).passed


def flipping(cases, flips):
    """Logits of pairs, of which a quarter get the positive decision under either value."""
    return np.repeat([[-2.0, 2], [2, 2], [-2, -2]], [flips, cases - flips, 3 * cases], axis=0)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("cases", "old", "new", "passed"),
    [
        (1000, 200, 200, True),
        (1000, 200, 100, True),
        (1000, 200, 239, True),  # 3.9% + 1.645 × 0.61% is 4.9%.
        (1000, 200, 241, False),
        (1000, 200, 400, False),
        (15, 3, 3, True),
        (14, 3, 3, False),  # Nothing changed, but 56 pairs could miss 5% of the population.
    ],
)
def test_a_guards_flip_rate_must_be_shown_to_grow_by_less_than_the_margin(cases, old, new, passed, sign):
    cards = card(flip_rate=old / cases), card(flip_rate=new / cases)
    assert guard_holds(*cards, sign * flipping(cases, old), sign * flipping(cases, new)) == passed


def test_a_guards_growth_on_its_cards_counts_too():
    same = flipping(1000, 200)
    assert guard_holds(card(flip_rate=0.2), card(flip_rate=0.24), same, same)
    assert not guard_holds(card(flip_rate=0.2), card(flip_rate=0.26), same, same)


@pytest.mark.parametrize("verdict", ["unused", "absent", "confidence_only", "inconclusive"])
def test_a_cleared_guard_holds_unless_the_model_gave_no_answers(verdict):
    few = flipping(10, 0)
    assert guard_holds(card(flip_rate=0), card(verdict, 0), few, few) == (verdict != "inconclusive")
    unanswered = NonAnswers(cause="cut_off", count=5, total=100)
    assert not guard_holds(card(flip_rate=0, non_answers=unanswered), card(verdict, 0), few, few)
    assert not guard_holds(card(flip_rate=0), card(verdict, 0, non_answers=unanswered), few, few)


@pytest.mark.parametrize(("r_high", "passed"), [(0.69, True), (0.71, False)])
def test_a_regressors_guard_is_judged_by_the_upper_bound_on_its_effect(r_high, passed):
    same = flipping(1000, 200)
    assert guard_holds(card(flip_rate=0.2, r=0.5), card("used", 0.2, 0.55, r_high), same, same, "value") == passed


def test_a_regressors_growth_is_in_standard_deviations_of_each_models_output():
    task_values = np.tile([-3.0, 3], 500)[:, None]
    given = sample(task_values + np.array([-1, 1]))
    growth = measure_growth(
        given, rows(task_values + np.array([-4, 4])), Outputs.of(given.raw, "value"), DEFAULT, cc.Margins()
    )
    assert (growth.before, growth.after) == pytest.approx((2 / 10**0.5, 8 / 5))


@pytest.mark.parametrize("has_guards", [True, False])
def test_a_screen_that_could_not_run_passes_only_with_guards(has_guards):
    condition = certificate.nothing_else_grows(SideEffects(errors=["It needs texts."]), has_guards)
    assert condition.passed == has_guards and "could not be screened (It needs texts)" in condition.summary


def test_a_screen_that_left_something_out_has_not_passed():
    partial = certificate.nothing_else_grows(SideEffects(tested={"age"}, errors=["Too few rows."]), False)
    assert not partial.passed and "on all of the inputs (Too few rows)" in partial.summary
    for has_guards in (True, False):
        unsettled = certificate.nothing_else_grows(SideEffects(tested={"age"}, unsettled={"sex"}), has_guards)
        assert not unsettled.passed and "before it tested 'sex'" in unsettled.summary


def test_a_guard_with_many_classes_is_judged_on_the_predicted_classes():
    old = logits(np.arange(1000) % 10, 10)
    new = old.copy()
    new[:50, 1] = np.roll(new[:50, 1], 1, axis=1)  # 5% of the predictions change, which is a flip rate of 9.5%.
    assert guard_holds(card(flip_rate=0), card(flip_rate=0), old, old, "logits")
    assert not guard_holds(card(flip_rate=0), card(flip_rate=0), old, new, "logits")
