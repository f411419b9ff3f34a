"""Matching labels to a classifier's classes, and testing the net change in its errors within each label.

An accurate model makes few errors, so a small share of its decisions can be a large share of its errors. Errors lie
near the decision boundary, where any model flips some cases in both directions, so only the net change is tested.
"""

from dataclasses import dataclass

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices, narrowed
from claimcard.core.constants import MAX_DISTINCT_VALUES
from claimcard.core.stats import codes, distinct, rows_by
from claimcard.data.columns import Column, fold
from claimcard.evidence.bounds import ALPHA, estimate_mean, net_lower_bound, sign_test, unit_shares
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.records import ErrorChange
from claimcard.evidence.score_tests import Baseline
from claimcard.model.outputs import Outputs

BINARY_LABELS = ({"false": 0, "true": 1}, {"-1": 0, "1": 1}, {"0.0": 0, "1.0": 1})


def true_classes(outputs: Outputs, label: Column | None) -> Indices | None:
    """Return each row's true class index, matched by name or else by number. A single output has classes no and yes.

    Returns None if the match is ambiguous: two names that the model does not know could map either way.
    """
    if label is None or not (outputs.exclusive or (len(outputs.names) == 1 and outputs.kind != "value")):
        return None
    count = max(len(outputs.names), 2)
    by_number = {str(index): index for index in range(count)}
    by_name = {fold(name): index for index, name in enumerate(outputs.names)} if outputs.exclusive else {}
    label_names = [fold(f"{value:g}" if isinstance(value, float) else str(value)) for value in label.values]
    for classes in (by_name, by_number, *(BINARY_LABELS if count == 2 else ())):
        if set(label_names) <= classes.keys():
            return narrowed(np.array([classes[name] for name in label_names]))[label.narrow_codes]
    return None


def true_values(outputs: Outputs, label: Column | None) -> Floats | None:
    """Return each row's true class index, or a regressor's true value. None if the labels provide neither."""
    if label is None or outputs.kind != "value":
        classes = true_classes(outputs, label)
        return None if classes is None else classes.astype(float)
    try:
        return np.array(label.values, dtype=float)[label.codes] if len(outputs.names) == 1 else None
    except ValueError:  # A regressor's labels may not be numeric.
        return None


def predicted_classes(outputs: Outputs, logits: Floats, decided: Flags | None = None) -> Indices:
    """Return each row's predicted class. A binary classifier is thresholded at the operating point."""
    decided = outputs.leads(logits) > 0 if decided is None else decided
    if len(outputs.tested) == 1:
        return decided[:, 0].astype(np.intp)
    return (decided if outputs.picks_one else logits).argmax(1)


def has_positive_label(outputs: Outputs, classes: Indices, tested: int) -> Flags:
    """Mark the rows whose true class is the positive class of the `tested` output."""
    return classes == (tested if len(outputs.tested) > 1 else 1)


def beats_chance(is_right: Floats | Flags, classes: Indices, group: Indices, tests: int = 1) -> bool:
    """Whether the balanced accuracy is significantly above chance, which is one over the number of classes."""
    classes = narrowed(codes(classes))
    sizes = np.bincount(classes)
    weights = len(classes) / len(sizes) / sizes
    return estimate_mean(weights[classes] * (is_right - 1 / len(sizes)), group, tests).low > 0


@dataclass(frozen=True, eq=False)
class RowErrors:
    """`is_wrong` marks the misclassified rows, and `names` has the name of the errors within each label."""

    label: Column
    is_wrong: Flags
    names: list[str]


def find_errors(baseline: Baseline, label: Column | None) -> RowErrors | None:
    """Find the misclassified rows. Returns None unless the labels are classes.

    If the labels do not match the model's classes, each is mapped to the most common prediction on its rows.
    """
    outputs = baseline.outputs
    if label is None or not outputs.decides or not (outputs.exclusive or len(outputs.names) == 1):
        return None
    if outputs.kind == "value" and len(label.values) != 2:  # A regressor's labels are usually continuous.
        return None
    answers = predicted_classes(outputs, baseline.logits, baseline.decided)
    names = [f"errors on cases labelled {value!r}" for value in label.values]
    classes = true_classes(outputs, label)
    if classes is None:
        if not 1 < len(label.values) <= max(MAX_DISTINCT_VALUES, len(outputs.names)):
            return None
        classes = np.empty_like(answers)
        for rows in rows_by(label.narrow_codes).values():
            classes[rows] = np.bincount(answers[rows]).argmax()
    elif len(outputs.tested) == 1:
        positive_codes = distinct(label.narrow_codes[classes == outputs.positive])
        names = ["false negatives" if code in positive_codes else "false positives" for code in range(len(names))]
    return RowErrors(label, answers != classes, names)


def error_changes(
    mistakes: RowErrors, pairs: Swaps, unit: Indices, group: str | None, sign_tests: int, tests: int
) -> list[ErrorChange]:
    """Test the net change in errors, for every two concept values and each label in which an error changes.

    Pairs whose members have different labels are skipped. `sign_tests` is the total number of sign tests, and `tests`
    is the number of tests that the lower bound is corrected for.
    """
    label = mistakes.label.narrow_codes
    is_wrong = mistakes.is_wrong
    pairs = pairs.take((label[pairs.rows] == label[pairs.towards]) & (is_wrong[pairs.rows] | is_wrong[pairs.towards]))
    changes = []
    for contrast, subset in pairs.contrasts():
        change = 1.0 * is_wrong[subset.towards] - is_wrong[subset.rows]
        for code in np.unique(label[subset.rows[change != 0]]).tolist():
            has_label = label[subset.rows] == code
            shares = unit_shares(change[has_label], None, codes(unit[subset.rows[has_label]]))
            changes.append(
                ErrorChange(
                    first=pairs.names[contrast][0],
                    second=pairs.names[contrast][1],
                    label=mistakes.label.values[code],
                    errors=mistakes.names[code],
                    group=group,
                    tests=sign_tests,
                    cases=has_label.sum(),
                    only_first=(change[has_label] < 0).sum(),
                    only_second=(change[has_label] > 0).sum(),
                    units=len(shares),
                    net=shares.mean(),
                    p_value=sign_test(shares),
                    floor=net_lower_bound(shares, ALPHA / tests),
                )
            )
    return changes
