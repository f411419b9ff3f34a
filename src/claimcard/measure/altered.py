"""Running the model on an altered copy of the examples' table."""

from claimcard.core.arrays import Floats, to_floats
from claimcard.data.tabular import Frame
from claimcard.measure.observed import Observed, check_finite
from claimcard.models.runner import Runner


def table_of(observed: Observed) -> Frame | None:
    """A copy of the columns that the model takes, in the order of `observed.rows`. None if the inputs are no table."""
    import pandas as pd

    examples = observed.examples
    if examples.inputs.kind == "frame":
        return examples.inputs.take(observed.rows)
    if observed.model.inputs.tokens or examples.inputs.table(observed.rows) is None:
        return None
    values = examples.inputs.take(observed.rows).cpu()
    values = values.double() if values.is_floating_point() else values
    names = examples.input_names or [f"input column {index}" for index in range(values.shape[1])]
    return pd.DataFrame(values.numpy(), columns=names)


def logits_on(runner: Runner, observed: Observed, table: Frame) -> Floats:
    """`[rows, tested outputs]` for any rows with the columns of `table_of`, given to the model in its own form."""
    like = observed.examples.inputs
    inputs = like.holding(table)
    raw = to_floats(runner.predict(inputs))
    check_finite(raw, inputs.rows, observed.data, "The model's output for an altered row")
    return observed.outputs.logits(raw)
