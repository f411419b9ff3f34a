"""Running the model on an altered copy of the examples' table."""

from claimcard.core.arrays import Floats, to_floats
from claimcard.data.inputs import Inputs
from claimcard.data.tabular import Frame
from claimcard.measure.observed import Observed, check_finite
from claimcard.models.runner import Runner


def table_of(observed: Observed) -> Frame | None:
    """A copy of the columns that the model takes, in the order of `observed.rows`. None if the inputs are no table."""
    inputs = observed.examples.inputs
    if inputs.kind != "frame" and (observed.model.inputs.tokens or inputs.table(observed.rows) is None):
        return None
    return as_table(inputs, observed.examples.input_names)


def as_table(inputs: Inputs, names: list[str]) -> Frame:
    """A copy of a frame, or of rows of numbers under these names if there is one for each column."""
    import pandas as pd

    if inputs.kind == "frame":
        return inputs.take(inputs.rows)
    values = inputs.take(inputs.rows).cpu()
    values = values.double() if values.is_floating_point() else values
    if len(names) != values.shape[1]:
        names = [f"input column {index}" for index in range(values.shape[1])]
    return pd.DataFrame(values.numpy(), columns=names)


def logits_on(runner: Runner, observed: Observed, table: Frame) -> Floats:
    """`[rows, tested outputs]` for any rows with the columns of `table_of`, given to the model in its own form."""
    like = observed.examples.inputs
    inputs = like.holding(table)
    raw = to_floats(runner.predict(inputs))
    check_finite(raw, inputs.rows, observed.data, "The model's output for an altered row")
    return observed.outputs.logits(raw)
