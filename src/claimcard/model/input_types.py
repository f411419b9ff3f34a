"""Settling how a model reads the columns whose type a file leaves open, and checking its categories.

A column that is read in the wrong way is often ignored in silence, which would clear the model. So the categories
that the model declares decide. Where it declares none, a choice that changes its outputs is the user's to make.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError, listing
from claimcard.data.cells import value_key
from claimcard.data.column_types import READINGS, StoredColumn
from claimcard.data.roles import Source
from claimcard.data.rows import Rows
from claimcard.data.tables import PandasTable
from claimcard.model.adapters.base import Adapter
from claimcard.model.input_columns import Form, agree, declaring, has_row_numbers, other_spellings, outputs_on
from claimcard.model.interface import Interface

# MERGED: Comparing a model's outputs on two versions of some rows, to learn which version its deployment gives it.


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


MOST_TRIED_SINGLY = 32  # More columns are tried in so many groups first.


def with_declared_readings(
    source: Source, form: Form, adapter: Adapter, is_concept: Callable[[Any], bool]
) -> tuple[Form, list[str]]:
    """The reading of each categorical column under which the model knows most of its cells, and notes for the card."""
    table = form.table(source)
    source_name = dict(zip(table.names, form.names(source), strict=True))
    readings = {}
    notes = []
    for title, known in adapter.categories(table).items():
        name = source_name[title]
        column = table.series(title)
        if stored := source.columns.stored.get(name):
            usable = stored.readings[name in source.columns.problems :]
            options = {reading: stored.read(reading) for reading in usable}
            readings[name], column = max(options.items(), key=lambda option: option[1].isin(known).sum())
        notes += _check_known(table.title(title), column, known, partial(is_concept, name))
    return replace(form, readings=readings), notes


def _check_known(title: str, column: Any, known: Sequence[Any], is_concept: Callable[[], bool]) -> list[str]:
    counts = column.value_counts()
    unknown = counts[(counts > 0) & ~counts.index.isin(known)]
    if unknown.empty:
        return []
    by_key = {value_key(value): value for value in known}
    misspelled = unknown[[value_key(value) in by_key for value in unknown.index]]
    if len(misspelled) and (is_concept() or 2 * misspelled.sum() > counts.sum()):
        value = misspelled.index.tolist()[0]
        fitted = by_key[value_key(value)]
        raise InputError(
            f"{title!r} holds {value!r}, and the model was fitted on {fitted!r}. To the model that is an "
            "unknown category, so the audit would show no effect. Write the values as in the training data."
        )
    if unknown.sum() == counts.sum() and is_concept():
        raise InputError(
            f"{title!r} holds {listing(unknown.index.tolist(), 3)}, and the model knows only {listing(known, 5)}, so "
            "it cannot tell them apart. Write the values as in the training data."
        )
    return [f"In {title!r}, the model was not fitted on {listing(unknown.index.tolist(), 3)} ({unknown.sum():,} rows)."]


def check_readings_agree(
    interface: Interface, source: Source, form: Form, settled: Collection[Any], concept: Collection[Any]
) -> None:
    """Refuse a column whose other reading may be the deployed one. The model has declared the `settled` ones."""
    taken = set(form.names(source)) - set(settled)
    stored = {name: column for name, column in source.columns.stored.items() if name in taken}
    for name in stored.keys() & source.columns.problems.keys():
        raise source.columns.problems[name]
    adapter = declaring(interface)

    for name, column in stored.items():
        if column.is_ambiguous:
            rows = np.union1d(compared_rows(len(source.table)), column.telling_rows(FEWEST_COMPARED))
            first, second = (
                Trial.of(interface, _reading(form, [name], each).rows(source, adapter, rows))
                for each in column.readings[:2]
            )
            if first.differs(second):
                raise _choice({name: column}, column.readings[:2], "gives other outputs under each")

    # The usual reading of any other column is in doubt only if the model ignores the column under it alone.
    if not source.is_from_a_file or form.container != "own" or (adapter and adapter.declares_types):
        return
    sample = _Sample(interface, source, form)
    texts = {name: column for name, column in stored.items() if not column.holds_numbers}
    padded = [name for name in texts if "trimmed" in texts[name].readings and name not in form.readings]
    for spelled in other_spellings(source, form):
        for other in [spelled, _reading(spelled, padded, "trimmed")][: 1 + bool(padded)]:
            for name in sample.read_only_in(other, form.names(source)):
                assert other.retitle
                raise InputError(
                    f"The model ignores the column {name!r}, and responds to it under the title "
                    f"{other.retitle(name)!r}. Write the titles as your deployment has them, or pass a data frame."
                )
    usual = {name: column for name, column in stored.items() if not (column.is_ambiguous or name in form.readings)}
    numbers = {name: column for name, column in usual.items() if column.holds_numbers}
    # A deployment trims all of its texts or none, but may hold any one column of digits as text.
    found = [("trimmed", list(sample.read_only_in(_reading(form, padded, "trimmed"), padded)))]
    for reading, columns in (("text", numbers), ("trimmed", numbers), ("date", usual)):
        names = [name for name in columns if reading in columns[name].readings]
        found.append((reading, sample.misread(names, reading, concept)))
    for reading, names in found:
        if names:
            columns = {name: stored[name] for name in names}
            raise _choice(columns, [stored[names[0]].readings[0], reading], "ignores it under the first")


def _reading(form: Form, names: Collection[Any], reading: str) -> Form:
    return replace(form, readings={**form.readings, **dict.fromkeys(names, reading)})


class _Sample:
    """Some of a file's rows, on which other forms are compared with the chosen one."""

    def __init__(self, interface: Interface, source: Source, form: Form) -> None:
        self._interface = interface
        self._source = source
        self._form = form
        self._rows = compared_rows(len(source.table))
        self._chosen = self._trial(form)

    def _trial(self, form: Form, shuffled: Any = None) -> Trial:
        """With the filled cells of one column `shuffled`, in the same way each time."""
        table = form.table(self._source, self._rows)
        if shuffled is not None:
            assert isinstance(table, PandasTable)
            position = form.names(self._source).index(shuffled)
            column = table.native.iloc[:, position]
            order = np.arange(len(column))
            order[column.notna()] = np.random.default_rng(0).permutation(order[column.notna()])
            table = table.with_array(position, column.take(order))
        return Trial.of(self._interface, Rows.of_table(table))

    def read_only_in(self, other: Form, names: Sequence[Any], trial: Trial | None = None) -> Iterator[Any]:
        """Of these columns, those that the model responds to in the other form, and ignores in the chosen one."""
        trial = trial or self._trial(other)
        for name in names if names and trial.differs(self._chosen) else ():
            if self._trial(other, name).differs(trial) and not self._trial(self._form, name).differs(self._chosen):
                yield name

    def misread(self, names: Sequence[Any], reading: str, concept: Collection[Any]) -> list[Any]:
        """The same for another reading of each column by itself, and then of those together that changed nothing."""
        unnoticed: list[Any] = []
        size = -(-len(names) // MOST_TRIED_SINGLY) or 1
        groups = [list(names[start : start + size]) for start in range(0, len(names), size)]
        while groups:
            group = groups.pop(0)
            other = _reading(self._form, group, reading)
            trial = self._trial(other)
            if trial.outputs is not None and not trial.differs(self._chosen):
                unnoticed += group
            elif len(group) > 1:
                groups += [[name] for name in group]
            elif list(self.read_only_in(other, group, trial)):
                return group
        # A rule on two columns of digits needs both as text, while the concept's may still be a number.
        for joint in dict.fromkeys([tuple(unnoticed), tuple(name for name in unnoticed if name not in concept)]):
            if len(joint) > 1 and (found := list(self.read_only_in(_reading(self._form, joint, reading), joint))):
                return found
        return []


def _choice(columns: Mapping[Any, StoredColumn], readings: Sequence[str], finding: str) -> InputError:
    title, *others = (str(name).strip() for name in columns)
    cell = next(iter(columns.values())).telling_cell()
    flags = " or ".join(f"--column-type {title}={reading}" for reading in readings)
    likewise = f" The same goes for {listing(others, 20)}." if others else ""
    return InputError(
        f"The column {title!r} holds cells such as {cell!r}, which can be read as {READINGS[readings[0]]} or as "
        f"{READINGS[readings[1]]}, and the model {finding}. Say how your deployment reads it: {flags} (column_types= "
        f"in Python).{likewise} A Parquet file or a data frame states its types."
    )
