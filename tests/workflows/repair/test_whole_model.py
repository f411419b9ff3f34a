"""A certificate is withheld from each repair that harms what its pairs do not show, and given to its harmless twin."""

import re

import numpy as np
import pytest
import torch
from false_repairs import copies, minority, moved_mark, other_classes, paired, second_shortcut, table, unseen_names

import claimcard as cc


@pytest.mark.parametrize(
    ("case", "options", "condition", "cause"),
    [
        (other_classes, {}, "Every class is kept", "has no test rows"),
        (other_classes, {"keep": "unlabelled"}, "Every class is kept", "On the ordinary rows, the agreement"),
        (minority, {}, "Every named group is kept", "the group 'few'"),
        (minority, {"evidence": "copied labels"}, "Every named group is kept", "the group 'few'"),
        (minority, {"evidence": "ordinary rows"}, "Every named group is kept", "the group 'few'"),
        (second_shortcut, {"agreement": 0.88}, "No other shortcut grows", "input column 4"),
        (second_shortcut, {"noise": 0.3, "labelled": False}, "No other shortcut grows", "input column 4"),
        (copies, {}, "'concept' is cleared", "verdict"),
        (unseen_names, {}, "'concept' is cleared on unseen variants", "never saw"),
    ],
)
def test_a_harmful_repair_is_not_certified(case, options, condition, cause):
    fixed, faults = case(0, **options)
    assert faults and not fixed.certified
    assert any(cause in each.summary and each.remedy for each in fixed.conditions if each.name == condition)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        (other_classes, {"keep": "labelled"}),
        (minority, {}),
        (second_shortcut, {}),
        (unseen_names, {}),
        (moved_mark, {}),
    ],
)
def test_its_harmless_twin_is_certified(case, options):
    fixed, faults = case(1, harmful=False, **options)
    assert not faults and fixed.certified, fixed.reason


def test_a_mark_that_the_pairs_have_in_one_place_is_tested_in_the_others():
    fixed, faults = moved_mark(0)
    assert any("the mark moved" in each.summary for each in fixed.conditions) and not (fixed.certified and faults)


@pytest.mark.parametrize("copied", ["pairs", "keep"])
def test_augmented_copies_do_not_tighten_a_classs_bound(copied):
    """400 distinct rows can clear a concept, but leave each class under the 160 test cases that its bound needs."""
    rng = np.random.default_rng(0)
    model = torch.nn.Linear(13, 2, bias=False)
    model.weight.data = torch.eye(2, 13)

    def draw(copies):
        rows = rng.normal(size=(400, 12)).repeat(copies, axis=0)
        return rows + 1e-4 * rng.normal(size=rows.shape)

    rows = draw(5 if copied == "pairs" else 1)
    pairs = paired([table(rows, np.full(len(rows), value)) for value in (0, 1)])
    keep = table(draw(5), np.zeros(2000)) if copied == "keep" else None
    failed = {each.name: each.summary for each in cc.repair(model, pairs, keep).conditions if not each.passed}
    counts = re.findall(r"With (\d+) independent cases", failed["Every class is kept"])
    assert len(counts) == 2 and max(map(int, counts)) < 130 and "'concept' is cleared" not in failed
