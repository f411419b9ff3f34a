"""Examples whose inputs are in the form that one model takes."""

import copy

from claimcard.core.errors import InputError, listing
from claimcard.data.columns import fold
from claimcard.data.examples import Examples, as_numbers
from claimcard.data.inputs import Inputs
from claimcard.data.tabular import only_numbers, with_numbers
from claimcard.models.calling import Interface
from claimcard.models.predictors.predictor import Predictor
from claimcard.models.taking.tables import as_taken


def taken_by(interface: Interface, examples: Examples) -> Examples:
    is_predictor = isinstance(interface.module, Predictor)
    if not (is_predictor or interface.reads_text()):
        examples = as_numbers(examples)
    given = examples.inputs
    inputs = as_taken(interface, given, examples.pair is not None)
    if inputs is given:
        return examples
    taken = copy.copy(examples)
    taken.inputs = inputs
    taken.placebo = examples.placebo and _twins_like(inputs, given, examples.placebo)
    assert given.source is not None
    if inputs.kind != "frame":
        if inputs.items.shape[1] == given.source.frame.shape[1]:
            taken.input_names = list(map(str, given.source.frame.columns))
        return taken

    columns = list(inputs.items.columns)
    taken.input_names = list(map(str, columns))
    table = given.source.frame
    known = {fold(str(name)) for name in columns}
    left_out = [name for name in table.columns if fold(str(name)) not in known and name not in given.source.optional]
    if left_out:
        taken.notes = [*examples.notes, f"The model was not fitted with {listing(left_out)}, and is not given them."]
    if examples.pair and not set(map(fold, examples.concept_columns)) <= known:
        taken.whole_rows = Inputs("frame", table)
    return taken


def _twins_like(inputs: Inputs, given: Inputs, twins: Inputs) -> Inputs:
    """The placebo twins, with the same columns and in the same form as the inputs."""
    if twins.source is not None:
        frame = twins.source.frame
    elif twins.kind == "tensor" and inputs.kind == "frame" and twins.items[0].shape == inputs.items.shape[1:]:
        frame = with_numbers(inputs.items, twins.take(twins.rows))
    else:
        raise InputError("The model takes a table, so the placebo twins must be one too. Pass them as a DataFrame.")
    columns = (inputs if inputs.kind == "frame" else given).items.columns
    if missing := [name for name in columns if name not in frame.columns]:
        raise InputError(f"The placebo twins lack the column(s) {listing(missing)}. Give them the inputs' columns.")
    return Inputs("frame", frame[columns]) if inputs.kind == "frame" else Inputs.of(only_numbers(frame[columns]))
