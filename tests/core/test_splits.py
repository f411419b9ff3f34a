import numpy as np
from hypothesis import given, strategies as st

from claimcard.core.stats import split_groups


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 4)), min_size=1), st.integers(2, 5), st.integers(0, 99))
def test_groups_stay_whole_and_parts_are_even(rows, parts, seed):
    groups, strata = np.array(rows).T
    part = split_groups(groups, parts, np.random.default_rng(seed), strata)
    placed = set(zip(groups, part, strict=True))
    assert len(placed) == len(set(groups))
    sizes = np.bincount([place for _, place in placed])
    assert len(sizes) == min(parts, len(placed))
    assert sizes.max() - sizes.min() <= 1


def test_every_fold_gets_its_share_of_a_rare_value():
    is_rare = (np.arange(500) < 10).astype(int)
    for seed in range(10):
        fold = split_groups(np.arange(500), 5, np.random.default_rng(seed), is_rare)
        assert np.bincount(fold, weights=is_rare).tolist() == [2] * 5
