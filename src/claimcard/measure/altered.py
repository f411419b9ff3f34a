"""Running the model on an altered copy of the examples' table."""

from claimcard.core.arrays import Floats
from claimcard.data.tables import Table
from claimcard.measure.observed import Observed, check_finite
from claimcard.models.observation import OutputRunner


def table_of(observed: Observed) -> Table | None:
    """The columns that the model takes, in the order of `observed.rows`. None if the inputs are no table."""
    return None if observed.model.inputs.tokens else observed.examples.inputs.as_table()


def logits_on(runner: OutputRunner, observed: Observed, table: Table) -> Floats:
    """`[rows, tested outputs]` for any rows with the columns of `table_of`, given to the model in its own form."""
    inputs = observed.examples.inputs.holding(table)
    raw = runner.predict(inputs)
    check_finite(raw, inputs.rows, observed.data, "The model's output for an altered row")
    return observed.outputs.logits(raw)
