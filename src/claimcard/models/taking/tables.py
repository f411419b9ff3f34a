"""Which of a table's columns a model takes, and in which form.

A frame's examples do not say whether the concept's column is one of the model's inputs, or whether its `preprocess`
wants a frame or a tensor. A fitted scikit-learn model knows its columns. Any other model is tried on a few rows.
"""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from claimcard.core.arrays import Floats, to_floats
from claimcard.core.errors import InputError, listing
from claimcard.data.columns import fold
from claimcard.data.inputs import Inputs
from claimcard.data.tabular import Source, only_numbers
from claimcard.models.borrowing import borrowed
from claimcard.models.calling import Interface
from claimcard.models.inputs.encoding import Encoded
from claimcard.models.predictors.predictor import Predictor
from claimcard.models.predictors.runner import predict, spread_rows

TRIED_ROWS = 32


class Trial(NamedTuple):
    inputs: Inputs
    outputs: Floats


def as_taken(interface: Interface, inputs: Inputs, is_paired: bool = False) -> Inputs:
    """The inputs in the form that this model takes. Those that came from no table stay as they are."""
    source = inputs.source
    if source is None:
        return inputs
    predictor = interface.module if isinstance(interface.module, Predictor) else None
    if predictor and predictor.columns and not interface.preprocess:
        return _fitted_columns(source, predictor.columns)
    if not (predictor or interface.preprocess):
        return _numbers_for(interface, inputs, source)

    # Texts and images go first as a list, and a network's columns of numbers as a tensor.
    failures: list[InputError] = []
    is_a_table = inputs.kind == "frame" or (predictor is not None and inputs.kind == "tensor")
    if not is_a_table and not (inputs.kind in ("tensor", "text", "text pair") and _fails(interface, inputs, failures)):
        return inputs

    forms = [source.frame.drop(columns=list(source.optional)), source.frame] if source.optional else [source.frame]
    trials = []
    for form in forms:
        if len(form.columns):
            try:
                trials.append(Trial(Inputs("frame", form), _tried(interface, Inputs("frame", form))))
            except InputError as error:
                failures.append(error)
    if not trials:
        raise failures[0] if inputs.is_text else failures[-1]
    if not _agree(trials[0].outputs, trials[-1].outputs):
        raise InputError(
            f"The model runs with the column(s) {listing(source.optional)} and without, and gives other outputs. Name "
            "the columns that it takes, in their order, with input= (--input)."
        )
    # The members of a pair may differ in nothing but the concept's column.
    return trials[-1].inputs if is_paired else trials[0].inputs


def _numbers_for(interface: Interface, inputs: Inputs, source: Source) -> Inputs:
    """For a network without `preprocess`. It gets the concept's column only if it does not run without."""
    numbers = Inputs.of(only_numbers(inputs.items)) if inputs.kind == "frame" else inputs
    is_flat = numbers.kind == "tensor" and numbers.table(np.arange(1)) is not None
    if is_flat and source.optional and _fails(interface, numbers, []):
        with suppress(InputError):
            whole = Inputs.of(only_numbers(source.frame))
            _tried(interface, whole)
            return whole
    return numbers


def _fitted_columns(source: Source, names: list[str]) -> Inputs:
    # A file's titles may be in another letter case than the model was fitted with.
    folded = Counter(fold(str(title)) for title in source.frame.columns)
    spelling = {fold(name): name for name in names if folded[fold(name)] == 1}
    frame = source.frame.rename(columns=lambda title: spelling.get(fold(str(title)), title))
    missing = [name for name in names if name not in frame.columns]
    if withheld := [name for name in missing if name in source.withheld]:
        raise InputError(
            f"The model was fitted with the column(s) {listing(withheld)}, and a label or an id is never given to a "
            "model unasked. Fit it without, or name all of its columns with input= (--input)."
        )
    if missing:
        raise InputError(
            f"The model was fitted with the column(s) {listing(missing)}, and the inputs have only "
            f"{listing(frame.columns, 20)}. Add them to the table, and to input= (--input) if you named that."
        )
    return Inputs("frame", frame[names])


def _fails(interface: Interface, inputs: Inputs, failures: list[InputError]) -> bool:
    try:
        _tried(interface, inputs)
    except InputError as error:
        failures.append(error)
        return True
    return False


def _tried(interface: Interface, inputs: Inputs) -> Floats:
    """The outputs on a few rows."""
    rows = spread_rows(len(inputs), min(TRIED_ROWS, interface.batch_size or TRIED_ROWS))
    if isinstance(interface.module, Predictor):
        return predict(interface, inputs, rows).values
    with borrowed(interface.module):
        call = Encoded(interface, replace(inputs.subset(rows), source=None)).calls(np.arange(len(rows)))[0]
        return to_floats(call.scores(call.forward(interface.module), interface.score))


def _agree(first: Floats, second: Floats) -> bool:
    return first.shape == second.shape and np.allclose(first, second, equal_nan=True)
