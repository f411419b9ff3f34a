"""The exact bounds, against SciPy's binomial test and against simulated coverage."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats

from claimcard.evidence.bounds import lower_bound, net_lower_bound, sign_test, unit_shares, upper_bound


@given(st.integers(1, 400), st.floats(0, 1))
def test_zeros_and_ones_get_the_clopper_pearson_bounds(count, share):
    shares = 1.0 * (np.arange(count) < share * count)
    events = int(shares.sum())
    assert upper_bound(shares, 0.05) == pytest.approx(
        stats.binomtest(events, count, alternative="less").proportion_ci().high
    )
    assert lower_bound(shares, 0.025) == pytest.approx(stats.binomtest(events, count).proportion_ci().low, abs=1e-9)


def test_59_unchanged_units_clear_a_margin_of_5_percent():
    assert upper_bound(np.zeros(59), 0.05) < 0.05 < upper_bound(np.zeros(58), 0.05)
    assert (lower_bound(np.zeros(0), 0.05), upper_bound(np.zeros(0), 0.05)) == (0, 1)


@given(st.lists(st.floats(0.01, 0.99), min_size=1, max_size=200))
def test_fractions_get_the_bound_at_which_the_hoeffding_bentkus_p_value_is_alpha(shares):
    """Bates et al. 2021, theorem 3."""
    count, mean, bound = len(shares), np.mean(shares), upper_bound(np.array(shares), 0.05)
    hoeffding = np.exp(-count * stats.entropy([mean, 1 - mean], [bound, 1 - bound]))
    bentkus = np.e * stats.binom.cdf(np.ceil(count * mean - 1e-9), count, bound)
    assert mean < bound <= 1
    assert bound > 1 - 1e-6 or min(hoeffding, bentkus) == pytest.approx(0.05, rel=1e-3)


@pytest.mark.parametrize(("size", "rare_share"), [(20, 1.0), (60, 0.9), (200, 0.5), (200, 0.11)])
def test_the_upper_bound_covers_a_mean_that_a_few_units_carry(size, rare_share):
    rng = np.random.default_rng(0)
    samples = rare_share * (rng.random((600, size)) < 0.05 / rare_share)
    assert np.mean([upper_bound(shares, 0.05) < 0.05 for shares in samples]) <= 0.05 + 0.02


@pytest.mark.parametrize("size", [1.0, 0.5])
def test_the_net_lower_bound_covers_and_has_power(size):
    samples = size * np.random.default_rng(0).choice([1, -1, 0], (400, 400), p=[0.3, 0.1, 0.6])
    bounds = np.array([net_lower_bound(shares, 0.025) for shares in samples])
    assert (np.mean(bounds > 0.2 * size) <= 0.025, np.mean(bounds > 0) > 0.8) == (True, True)
    assert net_lower_bound(-samples[0], 0.025) == bounds[0]


@given(st.integers(0, 40), st.integers(0, 40))
def test_the_sign_test_is_the_two_sided_binomial_test(up, down):
    expected = stats.binomtest(up, up + down).pvalue if up + down else 1
    assert sign_test(np.array([0.5] * up + [-1.0] * down + [0.0] * 3)) == pytest.approx(expected)


def test_a_unit_without_cases_has_no_share():
    assert unit_shares(np.array([1, 0, 0, 1]), np.array([1, 1, 0, 1]), np.array([0, 0, 1, 2])).tolist() == [0.5, 1]


def test_the_net_lower_bound_of_fractions_gives_each_direction_half_of_the_level():
    up, down = np.repeat([0.5, 0], [300, 100]), np.repeat([0, 0.5], [380, 20])
    expected = lower_bound(up, 0.025) - upper_bound(down, 0.025)
    assert [net_lower_bound(sign * (up - down), 0.05) for sign in (1, -1)] == pytest.approx([expected] * 2)
