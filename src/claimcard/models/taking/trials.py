"""Comparing a model's outputs on two versions of some rows, to learn which version its deployment gives it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError
from claimcard.data.rows import Rows
from claimcard.data.sources import Source
from claimcard.data.tables import PandasTable
from claimcard.models.interface import Interface
from claimcard.models.taking.forms import Form, agree, declaring, has_row_numbers, outputs_on

FEWEST_COMPARED, MOST_COMPARED = 256, 2048
BEYOND_CHANCE = 4.5  # Noise alone passes this with a probability below exp(−4.5² / 2), by Hoeffding's inequality.


def compared_rows(count: int) -> Indices:
    """A sample in a random order, the same each time. It grows with the data, in which rarer rules would show."""
    return np.random.default_rng(0).permutation(count)[: np.clip(count // 16, FEWEST_COMPARED, MOST_COMPARED)]


@dataclass(frozen=True, eq=False)
class Trial:
    """A model's outputs on some rows. It is called when they are needed, and once more if its noise is."""

    call: Callable[[], Floats]

    @classmethod
    def of(cls, interface: Interface, inputs: Rows) -> "Trial":
        return cls(lambda: outputs_on(interface, inputs, inputs.rows))

    @cached_property
    def outputs(self) -> Floats | None:
        """None if the model does not take such rows, which rules that version out."""
        try:
            return self.call()
        except InputError:
            return None

    @cached_property
    def again(self) -> Floats:
        return self.call()

    def differs(self, other: "Trial") -> bool:
        """Whether both run, and their outputs differ by more than two calls on the same rows do."""
        if self.outputs is None or other.outputs is None or agree(self.outputs, other.outputs):
            return False
        if self.outputs.shape != other.outputs.shape:
            return True
        between = np.stack([gaps(self.outputs, other.outputs), gaps(self.again, other.again)])  # [2, rows]
        noise = np.stack([gaps(self.outputs, self.again), gaps(other.outputs, other.again)])
        # Either one row stands clear of all the noise, or many rows stand a little above their own.
        excess = (between - noise).sum(0)
        return bool(between.min(0).max() > 2 * noise.max() or excess.sum() > BEYOND_CHANCE * np.linalg.norm(excess))


def gaps(first: Floats, second: Floats) -> Floats:
    """`[rows]`: the largest difference that is more than rounding. That between a number and NaN counts as 1."""
    with np.errstate(invalid="ignore"):
        apart = np.nan_to_num(abs(first - second), nan=1, posinf=1)
    return np.where(np.isclose(first, second, equal_nan=True), 0, apart).max(1)


def with_settled_index(interface: Interface, source: Source, form: Form, is_paired: bool) -> Form:
    """Whether batches keep the rows' numbers, or count from 0.

    On a whole frame with the default index the two are the same. So some code reads the index, and other code assumes
    that it counts from 0, as when it assigns a new `Series`. In a batch, each needs its own.
    """
    if form.container != "own" or not has_row_numbers(source.table):
        return form
    index = source.table.to_pandas().index
    rows = compared_rows(len(index))
    rows = rows[~index[rows].duplicated()]  # Otherwise the two versions would be cut into different batches.
    keeping, renumbering = replace(form, renumbers=False), replace(form, renumbers=True)
    inputs = keeping.rows(source, declaring(interface), rows)
    kept = Trial.of(interface, inputs)
    renumbered = Trial.of(interface, renumbering.rows(source, declaring(interface), rows))
    if renumbered.outputs is None:
        return keeping
    if kept.outputs is not None:
        if not kept.differs(renumbered):
            return renumbering if source.is_from_a_file else keeping
        inputs = inputs.take(np.argsort(-gaps(kept.outputs, renumbered.outputs), kind="stable"))

    # A frame that holds the most telling rows twice, and counts from 0, is right for both kinds of code.
    half = min(len(rows), max((interface.batch_size or 2 * FEWEST_COMPARED) // 2, 1))
    twice = inputs.items.take(np.tile(np.arange(half), 2)).native.reset_index(drop=True)
    at_once = replace(interface, batch_size=2 * half)
    whole = Trial.of(at_once, Rows.of_table(PandasTable(twice))).call
    first, second = Trial(lambda: whole()[:half][::-1]), Trial(lambda: whole()[half:][::-1])
    alone = Trial.of(at_once, Rows.of_table(PandasTable(twice.iloc[half:].iloc[::-1])))
    assumes_zero = kept.outputs is None or alone.outputs is None or alone.differs(second)
    if assumes_zero and first.differs(second):
        raise InputError(
            "The model's output for a row depends both on the row's index and on its place in the batch, so no batch "
            "can be given to it. Make the index a column, and have the model read that."
        )
    if not assumes_zero and is_paired and source.is_from_a_file and index.is_unique:
        raise InputError(
            "The model reads the rows' index, and this file of pairs stores none that a pair's members share. Name the "
            "index, as in frame.rename_axis('row'), save the table as Parquet, and make the pairs from that file."
        )
    return renumbering if assumes_zero else keeping
