"""Which of a model's answers each label stands for."""

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.outputs import Outputs
from claimcard.core.stats import codes
from claimcard.data.columns import Column, fold
from claimcard.measure.rates import mean_of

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
