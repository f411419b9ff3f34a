"""Resolving the column types and the index that a model expects, and checking its categories.

A text file does not record column types, so a column can have several readings, such as text or number. A model often
silently ignores a column of the wrong type, and the audit would then clear it by mistake. The model's declared
categories therefore determine the reading. If it declares none, its outputs under each reading are compared, and the
user must choose when they differ.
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
from claimcard.model.input_columns import (
    Form,
    declaring_adapter,
    has_row_numbers,
    outputs_agree,
    outputs_on,
    retitled_forms,
)
from claimcard.model.interface import Interface

MIN_COMPARED_ROWS, MAX_COMPARED_ROWS = 256, 2048
NOISE_THRESHOLD = 4.5  # Noise alone exceeds this with probability below exp(−4.5² / 2), by Hoeffding's inequality.
MAX_COLUMN_GROUPS = 32  # With more columns than this, they are first tested in this many groups.


def _comparison_rows(count: int) -> Indices:
    """Return a fixed, shuffled sample of rows. Its size grows with the data, so that rarer rules are detected."""
    return np.random.default_rng(0).permutation(count)[: np.clip(count // 16, MIN_COMPARED_ROWS, MAX_COMPARED_ROWS)]


@dataclass(frozen=True, eq=False)
class Trial:
    """A model's outputs on some rows, computed lazily. A second call, also lazy, measures the model's noise."""

    call: Callable[[], Floats]

    @classmethod
    def of(cls, interface: Interface, inputs: Rows) -> "Trial":
        return cls(lambda: outputs_on(interface, inputs, inputs.rows))

    @cached_property
    def outputs(self) -> Floats | None:
        """The outputs, or None if the model fails on these rows, which rules out this version of them."""
        try:
            return self.call()
        except InputError:
            return None

    @cached_property
    def repeated(self) -> Floats:
        return self.call()

    def differs(self, other: "Trial") -> bool:
        """Whether both trials succeed, and their outputs differ by more than repeated calls do."""
        if self.outputs is None or other.outputs is None or outputs_agree(self.outputs, other.outputs):
            return False
        if self.outputs.shape != other.outputs.shape:
            return True
        between = np.stack(
            [_row_differences(self.outputs, other.outputs), _row_differences(self.repeated, other.repeated)]
        )  # [2, rows]
        noise = np.stack(
            [_row_differences(self.outputs, self.repeated), _row_differences(other.outputs, other.repeated)]
        )
        # Either one row differs by far more than any noise, or many rows differ by a little more than their own.
        excess = (between - noise).sum(0)
        return bool(between.min(0).max() > 2 * noise.max() or excess.sum() > NOISE_THRESHOLD * np.linalg.norm(excess))


def _row_differences(first: Floats, second: Floats) -> Floats:
    """Return each row's largest absolute difference, ignoring rounding. A number and NaN differ by 1."""
    with np.errstate(invalid="ignore"):
        distance = np.nan_to_num(abs(first - second), nan=1, posinf=1)
    return np.where(np.isclose(first, second, equal_nan=True), 0, distance).max(1)


def with_resolved_index(interface: Interface, source: Source, form: Form, is_paired: bool) -> Form:
    """Decide whether batches keep the rows' original index or restart it from 0, and return that form.

    On a whole frame with the default index the two are identical. Some model code therefore reads the index, and other
    code assumes that it starts at 0, for example by assigning a new `Series`. On a batch, the two need different forms.
    """
    if form.container != "own" or not has_row_numbers(source.table):
        return form
    index = source.table.labels
    rows = _comparison_rows(len(index))
    rows = rows[~index[rows].duplicated()]  # Otherwise the two versions would be batched differently.
    keeping, renumbering = replace(form, renumbers=False), replace(form, renumbers=True)
    inputs = keeping.rows(source, declaring_adapter(interface), rows)
    kept = Trial.of(interface, inputs)
    renumbered = Trial.of(interface, renumbering.rows(source, declaring_adapter(interface), rows))
    if renumbered.outputs is None:
        return keeping
    if kept.outputs is not None:
        if not kept.differs(renumbered):
            return renumbering if source.is_from_file else keeping
        inputs = inputs.take(np.argsort(-_row_differences(kept.outputs, renumbered.outputs), kind="stable"))

    # A frame that has the most affected rows twice, and is indexed from 0, is valid for both kinds of code.
    half = min(len(rows), max((interface.batch_size or 2 * MIN_COMPARED_ROWS) // 2, 1))
    twice = inputs.items.take(np.tile(np.arange(half), 2)).native.reset_index(drop=True)
    at_once = replace(interface, batch_size=2 * half)
    whole = Trial.of(at_once, Rows.of_table(PandasTable(twice))).call
    first, second = Trial(lambda: whole()[:half][::-1]), Trial(lambda: whole()[half:][::-1])
    alone = Trial.of(at_once, Rows.of_table(PandasTable(twice.iloc[half:].iloc[::-1])))
    assumes_zero = kept.outputs is None or alone.outputs is None or alone.differs(second)
    if assumes_zero and first.differs(second):
        raise InputError(
            "The model's output for a row depends both on the row's index and on its position in the batch, so it "
            "cannot be called in batches. Make the index a column, and have the model read that column."
        )
    if not assumes_zero and is_paired and source.is_from_file and index.is_unique:
        raise InputError(
            "The model reads the rows' index, and this file of pairs has no index that a pair's members share. Name "
            "the index, as in frame.rename_axis('row'), save the table as Parquet, and make the pairs from that file."
        )
    return renumbering if assumes_zero else keeping


def with_declared_readings(
    source: Source, form: Form, adapter: Adapter, is_concept: Callable[[Any], bool]
) -> tuple[Form, list[str]]:
    """Read each categorical column so that most cells match the model's categories. Return the form and card notes."""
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
        notes += _check_categories(table.title(title), column, known, partial(is_concept, name))
    return replace(form, readings=readings), notes


def _check_categories(name: str, column: Any, known: Sequence[Any], is_concept: Callable[[], bool]) -> list[str]:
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
            f"{name!r} contains {value!r}, and the model was fitted on {fitted!r}. The model would treat it as an "
            "unknown category, so the audit would show no effect. Write the values as in the training data."
        )
    if unknown.sum() == counts.sum() and is_concept():
        raise InputError(
            f"{name!r} contains {listing(unknown.index.tolist(), 3)}, and the model knows only {listing(known, 5)}, so "
            "it cannot distinguish them. Write the values as in the training data."
        )
    return [f"In {name!r}, the model was not fitted on {listing(unknown.index.tolist(), 3)} ({unknown.sum():,} rows)."]


def check_readings_agree(
    interface: Interface, source: Source, form: Form, settled: Collection[Any], concept: Collection[Any]
) -> None:
    """Raise an error if the deployment may read a column differently. The model declares the `settled` columns."""
    undeclared = set(form.names(source)) - set(settled)
    stored = {name: column for name, column in source.columns.stored.items() if name in undeclared}
    for name in stored.keys() & source.columns.problems.keys():
        raise source.columns.problems[name]
    adapter = declaring_adapter(interface)

    for name, column in stored.items():
        if column.is_ambiguous:
            rows = np.union1d(_comparison_rows(len(source.table)), column.informative_rows(MIN_COMPARED_ROWS))
            first, second = (
                Trial.of(interface, _with_reading(form, [name], reading_name).rows(source, adapter, rows))
                for reading_name in column.readings[:2]
            )
            if first.differs(second):
                raise _ambiguous_type_error({name: column}, column.readings[:2], "gives different outputs in each case")

    # Any other column's default reading is in doubt only if the model ignores the column under that reading alone.
    if not source.is_from_file or form.container != "own" or (adapter and adapter.declares_types):
        return
    sample = _FormComparison(interface, source, form)
    texts = {name: column for name, column in stored.items() if not column.holds_numbers}
    padded = [name for name in texts if "trimmed" in texts[name].readings and name not in form.readings]
    for spelled in retitled_forms(source, form):
        for other in [spelled, _with_reading(spelled, padded, "trimmed")][: 1 + bool(padded)]:
            for name in sample.columns_used_only_in(other, form.names(source)):
                assert other.retitle
                raise InputError(
                    f"The model ignores the column {name!r}, but responds to it under the name "
                    f"{other.retitle(name)!r}. Use the column names that your deployment uses, or pass a data frame."
                )
    usual = {name: column for name, column in stored.items() if not (column.is_ambiguous or name in form.readings)}
    numbers = {name: column for name, column in usual.items() if column.holds_numbers}
    # A deployment trims either all text columns or none, but may store any single column of digits as text.
    misread = [("trimmed", list(sample.columns_used_only_in(_with_reading(form, padded, "trimmed"), padded)))]
    for reading, columns in (("text", numbers), ("trimmed", numbers), ("date", usual)):
        names = [name for name in columns if reading in columns[name].readings]
        misread.append((reading, sample.misread_columns(names, reading, concept)))
    for reading, names in misread:
        if names:
            columns = {name: stored[name] for name in names}
            raise _ambiguous_type_error(
                columns, [stored[names[0]].readings[0], reading], "ignores it in the first case"
            )


def _with_reading(form: Form, names: Collection[Any], reading: str) -> Form:
    return replace(form, readings={**form.readings, **dict.fromkeys(names, reading)})


class _FormComparison:
    """Compares other forms with the chosen one, on a sample of a file's rows."""

    def __init__(self, interface: Interface, source: Source, form: Form) -> None:
        self._interface = interface
        self._source = source
        self._form = form
        self._rows = _comparison_rows(len(source.table))
        self._chosen = self._trial(form)

    def _trial(self, form: Form, shuffled: Any = None) -> Trial:
        """Return a trial of the form. The non-missing cells of the column `shuffled` get a fixed permutation."""
        table = form.table(self._source, self._rows)
        if shuffled is not None:
            assert isinstance(table, PandasTable)
            position = form.names(self._source).index(shuffled)
            column = table.native.iloc[:, position]
            order = np.arange(len(column))
            order[column.notna()] = np.random.default_rng(0).permutation(order[column.notna()])
            table = table.with_array(position, column.take(order))
        return Trial.of(self._interface, Rows.of_table(table))

    def columns_used_only_in(self, other: Form, names: Sequence[Any], trial: Trial | None = None) -> Iterator[Any]:
        """Yield those of `names` that the model responds to in the other form, and ignores in the chosen one."""
        trial = trial or self._trial(other)
        for name in names if names and trial.differs(self._chosen) else ():
            if self._trial(other, name).differs(trial) and not self._trial(self._form, name).differs(self._chosen):
                yield name

    def misread_columns(self, names: Sequence[Any], reading: str, concept: Collection[Any]) -> list[Any]:
        """Return columns that the model uses only under `reading`. Those with no effect alone are tested jointly."""
        ineffective: list[Any] = []
        size = -(-len(names) // MAX_COLUMN_GROUPS) or 1
        groups = [list(names[start : start + size]) for start in range(0, len(names), size)]
        while groups:
            group = groups.pop(0)
            other = _with_reading(self._form, group, reading)
            trial = self._trial(other)
            if trial.outputs is not None and not trial.differs(self._chosen):
                ineffective += group
            elif len(group) > 1:
                groups += [[name] for name in group]
            elif list(self.columns_used_only_in(other, group, trial)):
                return group
        # A rule on two columns of digits needs both as text, while the concept's column may still be numeric.
        for joint in dict.fromkeys([tuple(ineffective), tuple(name for name in ineffective if name not in concept)]):
            other = _with_reading(self._form, joint, reading)
            if len(joint) > 1 and (misread := list(self.columns_used_only_in(other, joint))):
                return misread
        return []


def _ambiguous_type_error(columns: Mapping[Any, StoredColumn], readings: Sequence[str], finding: str) -> InputError:
    title, *others = (str(name).strip() for name in columns)
    cell = next(iter(columns.values())).informative_cell()
    flags = " or ".join(f"--column-type {title}={reading}" for reading in readings)
    likewise = f" The same applies to {listing(others, 20)}." if others else ""
    return InputError(
        f"The column {title!r} has cells such as {cell!r}, which can be read as {READINGS[readings[0]]} or as "
        f"{READINGS[readings[1]]}, and the model {finding}. Specify how your deployment reads it: {flags} "
        f"(column_types= in Python).{likewise} A Parquet file or a data frame records its types."
    )
