"""Each condition of a certificate, just inside and just outside its limit."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import claimcard as cc
from claimcard.evidence.measurements import NonAnswers
from claimcard.model.outputs import OperatingPoint, Outputs
from claimcard.workflows.repair import certificate
from claimcard.workflows.repair.samples import Sample

DEFAULT = OperatingPoint()


def sample(raw, truth=None, group=None):
    """`raw` is `[pairs, members]` or `[pairs, members, outputs]`. The other arrays have an entry for each pair."""
    pair, value = np.divmod(np.arange(raw.shape[0] * raw.shape[1]), raw.shape[1])
    group = pair if group is None else group[pair]
    return Sample(pair, pair, group, value, None if truth is None else truth[pair], rows(raw))


def rows(raw):
    return np.reshape(raw, (raw.shape[0] * raw.shape[1], -1)).astype(float)


def logits(classes, total=2):
    """The outputs of a model that gives both members of each pair these classes."""
    return np.repeat(4 * np.eye(total)[classes][:, None], 2, axis=1) - 2


def task(before, after, output="logits", **fields):
    given = sample(before, **fields)
    return certificate.measure_task(given, rows(after), Outputs.of(given.raw, output), DEFAULT)


def is_preserved(before, after, tolerance=0.02, **fields):
    return certificate.task_is_preserved(task(before, after, **fields), tolerance, "task").passed


def with_errors(classes, count):
    return np.where(np.arange(len(classes)) < count, 1 - classes, classes)


@pytest.mark.parametrize("is_labelled", [True, False])
@pytest.mark.parametrize(("pairs", "errors"), [(100, 0), (1000, 0), (1000, 15), (1000, 60)])
def test_the_tolerance_applies_to_a_one_sided_bound_on_the_loss(is_labelled, pairs, errors):
    truth = np.arange(pairs) % 2
    if is_labelled:
        lost = 1.0 * (np.arange(pairs) < errors)
        bound = lost.mean() + max(stats.t.ppf(0.95, pairs - 1) * stats.sem(lost), 1 - 0.05 ** (1 / pairs))
    else:
        bound = stats.binomtest(errors, pairs, alternative="less").proportion_ci().high
    models, fields = (logits(truth), logits(with_errors(truth, errors))), {"truth": truth if is_labelled else None}
    assert is_preserved(*models, tolerance=1.002 * bound, **fields)
    assert not is_preserved(*models, tolerance=0.998 * bound, **fields)


def test_with_labels_a_repair_may_correct_the_original():
    truth = np.arange(1000) % 2
    models = logits(with_errors(truth, 200)), logits(truth)
    assert is_preserved(*models, truth=truth)
    assert not is_preserved(*models)


@pytest.mark.parametrize("is_labelled", [True, False])
@pytest.mark.parametrize(
    ("pairs", "second_class", "passed"), [(49, 20, False), (50, 20, True), (400, 9, False), (400, 10, True)]
)
def test_the_task_needs_100_rows_and_10_groups_outside_the_commonest_class(is_labelled, pairs, second_class, passed):
    truth = 1 * (np.arange(pairs) < second_class)
    if is_labelled and second_class == 10:
        truth = 1 * (np.arange(30 + 20) < 10)  # In a larger sample, so few would not show a gain over guessing.
    assert is_preserved(logits(truth), logits(truth), 0.5, truth=truth if is_labelled else None) == passed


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


@pytest.mark.parametrize(
    ("size", "lost", "passed"),
    [(12, 3, True), (12, 4, False), (10, 3, False), (9, 8, True), (3, 3, False), (2, 2, True)],
)
def test_a_small_class_may_not_collapse(size, lost, passed):
    truth = np.append(np.full(size, 2), np.arange(2000) % 2)
    after = np.where(np.arange(len(truth)) < lost, 0, truth)
    assert is_preserved(logits(truth, 3), logits(after, 3), truth=truth) == passed


def test_a_class_that_the_original_never_found_has_not_collapsed():
    truth = np.append(np.full(20, 2), np.arange(2000) % 2)
    assert is_preserved(logits(truth % 2, 3), logits(truth % 2, 3), truth=truth)


@pytest.mark.parametrize("is_labelled", [True, False])
def test_a_regressor_is_scored_by_the_variance_that_it_explains(is_labelled):
    truth = np.tile([-3.0, 3], 500)
    before, after = truth[:, None] + [-1.5, 1.5], truth[:, None] + [0.6, 0.6]
    measured = task(before, after, "value", truth=truth if is_labelled else None)
    assert [measured.before.mean(), measured.after.mean()] == pytest.approx([0.75 if is_labelled else 1, 0.96])
    assert certificate.task_is_preserved(measured, 0.02, "task").passed == is_labelled


def test_without_labels_only_rows_with_a_consistent_answer_count():
    answers = np.array([[0, 0, 0, 0, 0], [1, 1, 1, 1, 0], [1, 1, 1, 0, 0], [1, 1, 0, 0, 0]])
    before = 4 * np.eye(2)[answers] - 2
    assert task(before, before).classes.tolist() == [0] * 5 + [1] * 4


def card(verdict="used", flip_rate=None, r=0.0, r_high=0.0, non_answers=None):
    return SimpleNamespace(
        concept="mark",
        verdict=cc.Verdict(verdict),
        reason="",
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


def test_ordinary_rows_may_change_as_often_as_the_pairs_plus_the_tolerance():
    truth = np.arange(100) % 2
    given = sample(logits(truth))
    after = rows(logits(with_errors(truth, 7)))
    assert certificate.changed_share(given, after, Outputs.of(given.raw, "logits"), DEFAULT) == 0.07
    values = sample(np.tile([[-2.0], [2]], (50, 1)))
    assert certificate.changed_share(values, values.raw + 0.5, Outputs.of(values.raw, "value"), DEFAULT) == 1 / 16
    assert certificate.ordinary_rows_are_preserved(0.07, 0.04, 100, 0.031).passed
    assert not certificate.ordinary_rows_are_preserved(0.07, 0.04, 100, 0.029).passed


def test_a_guard_with_many_classes_is_judged_on_the_predicted_classes():
    old = logits(np.arange(1000) % 10, 10)
    new = old.copy()
    new[:50, 1] = np.roll(new[:50, 1], 1, axis=1)  # 5% of the predictions change, which is a flip rate of 9.5%.
    assert guard_holds(card(flip_rate=0), card(flip_rate=0), old, old, "logits")
    assert not guard_holds(card(flip_rate=0), card(flip_rate=0), old, new, "logits")
