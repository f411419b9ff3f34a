"""The net change of a classifier's errors within each label.

An accurate model makes few errors, so a small share of its decisions can be a large share of its errors. Errors lie
near the decision boundary, where some flip both ways in any model, so only the net change counts.
"""

from dataclasses import dataclass

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.constants import MOST_VALUES
from claimcard.core.stats import codes
from claimcard.data.columns import Column, fold
from claimcard.evidence.bounds import ALPHA, mean_of, net_lower_bound, sign_test, unit_shares
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.records import ErrorChange
from claimcard.evidence.score_tests import Baseline
from claimcard.model.outputs import Outputs

# MERGED: Which of a model's answers each label stands for.


NO_AND_YES = ({"false": 0, "true": 1}, {"-1": 0, "1": 1}, {"0.0": 0, "1.0": 1})


def class_of_each_label(outputs: Outputs, label: Column | None) -> Indices | None:
    """Each row's right class, by name or else by number. One output has the classes no and yes.

    None where that cannot be told: two names that the model does not know could go either way round.
    """
    if label is None or not (outputs.exclusive or (len(outputs.names) == 1 and outputs.kind != "value")):
        return None
    count = max(len(outputs.names), 2)
    by_number = {str(index): index for index in range(count)}
    by_name = {fold(name): index for index, name in enumerate(outputs.names)} if outputs.exclusive else {}
    written = [fold(f"{value:g}" if isinstance(value, float) else str(value)) for value in label.values]
    for classes in (by_name, by_number, *(NO_AND_YES if count == 2 else ())):
        if set(written) <= classes.keys():
            return np.array([classes[name] for name in written])[label.codes]
    return None


def answers_of(outputs: Outputs, logits: Floats, decided: Flags | None = None) -> Indices:
    """The class that a model gives each row. With two classes, that is decided at the operating point."""
    decided = outputs.leads(logits) > 0 if decided is None else decided
    if len(outputs.tested) == 1:
        return decided[:, 0].astype(np.intp)
    return (decided if outputs.picks_one else logits).argmax(1)


def deserves(outputs: Outputs, classes: Indices, tested: int) -> Flags:
    """Whether each row's label is the decision that a tested quantity makes."""
    return classes == (tested if len(outputs.tested) > 1 else 1)


def beats_guessing(is_right: Floats | Flags, classes: Indices, group: Indices, tests: int = 1) -> bool:
    """By the mean recall of the classes, which no guess lifts above one over their number."""
    classes = codes(classes)
    sizes = np.bincount(classes)
    weights = len(classes) / len(sizes) / sizes[classes]
    return mean_of(weights * (is_right - 1 / len(sizes)), group, tests).low > 0


@dataclass(frozen=True, eq=False)
class Mistakes:
    """`is_wrong` is by row, and `names` says what the errors within each label are called."""

    label: Column
    is_wrong: Flags
    names: list[str]


def mistakes_of(baseline: Baseline, label: Column | None) -> Mistakes | None:
    """None unless the labels are classes. A label that the model does not name stands for its commonest answer."""
    outputs = baseline.outputs
    if label is None or not outputs.decides or not (outputs.exclusive or len(outputs.names) == 1):
        return None
    if outputs.kind == "value" and len(label.values) != 2:  # A regressor's labels are usually amounts.
        return None
    answers = answers_of(outputs, baseline.logits, baseline.decided)
    names = [f"errors on cases labelled {value!r}" for value in label.values]
    classes = class_of_each_label(outputs, label)
    if classes is None:
        if not 1 < len(label.values) <= max(MOST_VALUES, len(outputs.names)):
            return None
        commonest = [np.bincount(answers[label.codes == code]).argmax() for code in range(len(label.values))]
        classes = np.array(commonest)[label.codes]
    elif len(outputs.tested) == 1:
        is_positive = classes[np.unique(label.codes, return_index=True)[1]] == outputs.positive
        names = ["false negatives" if each else "false positives" for each in is_positive]
    return Mistakes(label, answers != classes, names)


def error_changes(
    mistakes: Mistakes, pairs: Swaps, unit: Indices, group: str | None, sign_tests: int, tests: int
) -> list[ErrorChange]:
    """For every two concept values and each label in which some error changes. A pair's labels must be the same.

    The sign test is one of so many `sign_tests`, and the lower bound is corrected for so many `tests`.
    """
    label = mistakes.label.codes
    is_wrong = mistakes.is_wrong
    pairs = pairs.take((label[pairs.rows] == label[pairs.towards]) & (is_wrong[pairs.rows] | is_wrong[pairs.towards]))
    found = []
    for contrast, items in pairs.by_contrast().items():
        couples = pairs.take(items)
        change = 1.0 * is_wrong[couples.towards] - is_wrong[couples.rows]
        for code in np.unique(label[couples.rows[change != 0]]).tolist():
            inside = label[couples.rows] == code
            shares = unit_shares(change[inside], np.ones(inside.sum()), codes(unit[couples.rows[inside]]))
            found.append(
                ErrorChange(
                    first=pairs.names[contrast][0],
                    second=pairs.names[contrast][1],
                    label=mistakes.label.values[code],
                    errors=mistakes.names[code],
                    group=group,
                    tests=sign_tests,
                    cases=inside.sum(),
                    only_first=(change[inside] < 0).sum(),
                    only_second=(change[inside] > 0).sum(),
                    units=len(shares),
                    net=shares.mean(),
                    p_value=sign_test(shares),
                    floor=net_lower_bound(shares, ALPHA / tests),
                )
            )
    return found
