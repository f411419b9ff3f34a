"""A certificate is withheld from each repair that harms what its pairs do not show, and given to its harmless twin."""

import pytest
from false_repairs import copies, minority, moved_mark, other_classes, second_shortcut, unseen_names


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
