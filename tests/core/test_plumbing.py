import numpy as np
import pytest
from scipy import special, stats

import claimcard as cc
from claimcard.core import progress
from claimcard.core.stats import Confidence, Jackknife, jackknife_variance, shuffle_within
from claimcard.model.outputs import Outputs


def test_long_work_shows_progress_and_quick_work_none(capsys, monkeypatch):
    with progress.stage("Quick"):
        progress.advance(0.5)
    monkeypatch.setattr(progress, "LINE_EVERY_SECONDS", 0)
    with progress.stage("Slow"):
        progress.advance(0.5)
    assert capsys.readouterr().err == "Slow: 50%, about 2 seconds left\n"


def test_the_jackknife_of_a_mean_is_students_interval_over_groups():
    values = np.random.default_rng(0).normal(size=(12, 5))
    knife = Jackknife(np.repeat(np.arange(12), 5))
    means = knife.means(values.reshape(-1, 1))
    found = Confidence(knife.degrees).signed(means[0], np.sqrt(jackknife_variance(means))).at(0)
    assert (found.low, found.high) == pytest.approx(stats.ttest_1samp(values.mean(1), 0).confidence_interval())


def test_shuffling_stays_within_strata():
    strata = np.random.default_rng(0).integers(3, size=60)
    order = shuffle_within(strata, np.random.default_rng(1))
    assert sorted(order) == list(range(60)) != list(order)
    assert (strata[order] == strata).all()


def test_a_class_logit_is_its_log_odds_against_the_rest_even_when_saturated():
    raw = np.array([[0.3, -1.0, 2.0], [900.0, 0.0, 1.0], [-2.0, -2.0, -2.0]])
    expected = [[row[k] - special.logsumexp(np.delete(row, k)) for k in range(3)] for row in raw]
    np.testing.assert_allclose(Outputs.of(raw, "logits").logits(raw), expected)


@pytest.mark.parametrize(
    ("raw", "kind", "message"),
    [
        ([[0.2], [0.9]], None, "--output probabilities"),
        ([[0.2, 0.2], [0.9, 0.5]], "probabilities", "multilabel"),
        ([[2.0], [0.9]], "probabilities", "outside 0 to 1"),
        ([[2.0, 1.0]], "binary_logit", "2 outputs"),
    ],
)
def test_outputs_that_contradict_their_kind_are_refused(raw, kind, message):
    with pytest.raises(cc.InputError, match=message):
        Outputs.of(np.array(raw), kind)
