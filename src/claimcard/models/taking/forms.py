"""Which of a table's columns a model takes, and in which form.

A fitted estimator or booster knows its columns, which are then matched by name. Any other model is tried on a few
rows, since a table does not say whether the concept's column is an input, or whether a function wants texts or a frame.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError, listing
from claimcard.data.columns import fold
from claimcard.data.rows import Rows
from claimcard.data.sources import Source
from claimcard.data.tables import LARGEST_EXACT_FLOAT, PandasTable, SparseTable, Table
from claimcard.models.borrowing import borrowed
from claimcard.models.calling import Interface
from claimcard.models.inputs.encoding import Encoded
from claimcard.models.predictors.adapter import Adapter
from claimcard.models.predictors.estimators import EstimatorAdapter
from claimcard.models.predictors.predictor import Predictor
from claimcard.models.predictors.runner import predict, spread_rows

TRIED_ROWS = 32
PREPROCESS = "Pass Subject(module, preprocess=function), which is given the table and returns the network's input"


@dataclass(frozen=True)
class Form:
    """How a model is given a table.

    Attributes:
        columns: The positions of the columns that it takes. None for all.
        titles: What those are called for the model. None if they keep their names.
        readings: For some of a file's columns, another reading than the usual one.
        container: `own` keeps the user's. `numbers` is a tensor.
    """

    columns: Sequence[int] | None = None
    titles: Sequence[Any] | None = None
    readings: Mapping[Any, str] = field(default_factory=dict)
    container: Literal["own", "pandas", "numbers"] = "own"

    def names(self, source: Source) -> list[Any]:
        """The columns that the model takes, as the source calls them."""
        names = source.table.names
        return names if self.columns is None else [names[position] for position in self.columns]

    def table(self, source: Source) -> Table:
        table = source.table
        for name, reading in self.readings.items():
            assert isinstance(table, PandasTable)
            table = table.with_array(table.position(name), source.columns.stored[name].read(reading))
        if self.columns is not None:
            table = table.select(self.columns, self.titles)
        return PandasTable(table.to_pandas()) if self.container == "pandas" else table

    def rows(self, source: Source, adapter: Adapter | None) -> Rows:
        table = self.table(source)
        if self.container == "numbers":
            return replace(Rows.of(_numbers(table, source)), names=Rows.of_table(table).names)
        return Rows.of_table(adapter.prepared(table) if adapter else table)


def declaring(interface: Interface) -> Adapter | None:
    """What gets the table first, if that may declare its columns: the predictor, or a fitted `preprocess`."""
    if interface.preprocess:
        owner = getattr(interface.preprocess, "__self__", None)
        return EstimatorAdapter(owner, "transform") if hasattr(owner, "feature_names_in_") else None
    return interface.module.adapter if isinstance(interface.module, Predictor) else None


def declared_form(source: Source, adapter: Adapter) -> Form:
    """The model's own columns, in its order. A title may differ from the model's in letter case and spaces."""
    table = source.table
    spelled = [adapter.spelling(str(name)) for name in table.names]
    trimmed = [fold(adapter.spelling(str(name).strip())) for name in table.names]
    positions = []
    missing = []
    for name in adapter.columns or ():
        exact = [position for position, title in enumerate(spelled) if title == name]
        loose = [position for position, title in enumerate(trimmed) if title in (fold(name), fold(name.lstrip("_")))]
        found = exact or loose
        if source.is_from_a_file and len(exact) == 1 and f"{name}.1" not in (adapter.columns or ()):
            found += _differing_copies(source, table.names[exact[0]])
        if len(found) > 1:
            raise InputError(
                f"The model takes {name!r}, and the data have {len(found)} such columns. Rename all but one."
            )
        positions += found
        missing += [] if found else [name]
    if withheld := [name for name in missing if fold(name) in {fold(str(title)) for title in source.withheld}]:
        raise InputError(
            f"The model was fitted with the column(s) {listing(withheld)}, and a label or an id is never given to a "
            "model unasked. Fit it without, or name all of its columns with input= (--input)."
        )
    if missing:
        raise InputError(
            f"The model was fitted with the column(s) {listing(missing)}, and the inputs have only "
            f"{listing(table.names, 20)}. Add them to the table, and to input= (--input) if you named that."
        )
    names = zip(positions, adapter.columns or (), strict=True)
    return Form(positions, [table.names[position] if spelled[position] == name else name for position, name in names])


def _differing_copies(source: Source, name: str) -> list[int]:
    """The positions of a file's further columns with the same title and other cells."""
    stored = source.columns.stored
    if name not in stored:
        return []
    own = stored[name]
    title, cells = own.file.header[own.position], own.file.texts(own.position)
    copies = [other for other, column in stored.items() if column.file.header[column.position] == title]
    return [source.table.position(other) for other in copies if own.file.texts(stored[other].position) != cells]


def working_form(
    interface: Interface, source: Source, forms: Sequence[Form], failures: list[InputError]
) -> Form | None:
    """The first variant of these forms on which the model runs. They differ in whether they have the role columns."""
    adapter = declaring(interface)
    working: list[tuple[Form, Floats]] = []
    for form in forms:
        # Once one form has run, the other needs only the same variant.
        alike = working and replace(working[0][0], columns=form.columns, titles=_titles(source, form, working[0][0]))
        own_failures: list[InputError] = []
        for variant in [alike] if alike else _variants(interface, source, form):
            if variant.container == "numbers" and interface.preprocess and _checks_names(own_failures):
                continue
            try:
                working.append((variant, outputs_on(interface, variant.rows(source, adapter))))
                break
            except InputError as error:
                own_failures.append(error)
        failures += own_failures[:1]
    if len(working) > 1 and not agree(working[0][1], working[1][1]):
        raise InputError(
            f"The model runs with the column(s) {listing(source.optional)} and without, and gives other outputs. Name "
            "the columns that it takes, in their order, with input= (--input)."
        )
    return working[0][0] if working else None


def _titles(source: Source, form: Form, like: Form) -> list[Any] | None:
    return [name.strip() for name in form.names(source)] if like.titles else None


def _checks_names(failures: Sequence[InputError]) -> bool:
    """Whether the code took the frame and refused its columns. As a tensor they would pass by position."""
    return any(isinstance(error.__cause__, ValueError) and "feature" in str(error) for error in failures)


def _variants(interface: Interface, source: Source, form: Form) -> Iterator[Form]:
    """The form as it is, and then in each other way that a deployment may hold the same table."""
    names = form.names(source)
    spellings = [form]
    if source.is_from_a_file and form.titles is None and any(name != name.strip() for name in names):
        spellings.append(replace(form, titles=[name.strip() for name in names]))
    stored = {name: column for name, column in source.columns.stored.items() if name in names}
    second = {name: column.readings[1] for name, column in stored.items() if column.is_ambiguous}
    trimmed = {name: "trimmed" for name, column in stored.items() if "trimmed" in column.readings}
    for readings in ({}, *filter(None, (second, trimmed))):
        for spelled in spellings:
            yield replace(spelled, readings=readings | dict(form.readings))
    if source.table.has_names and not isinstance(source.table, PandasTable):
        yield replace(form, container="pandas")
    if not isinstance(interface.module, Predictor):
        yield replace(form, container="numbers")


def undeclared_forms(source: Source, with_roles_first: bool) -> list[Form]:
    """With the columns that have a role, and without them."""
    names = source.table.names
    if not source.table.has_names:
        return [Form()]
    whole = [position for position, name in enumerate(names) if name not in source.on_request]
    fewer = [position for position in whole if names[position] not in source.optional]
    forms = [Form(whole), Form(fewer)] if 0 < len(fewer) < len(whole) else [Form(whole)]
    return forms if with_roles_first else forms[::-1]


def numbers_form(interface: Interface, source: Source) -> Form:
    """For a network without `preprocess`. It gets the concept's column only if it does not run without."""
    fewer, *whole = (replace(form, container="numbers") for form in undeclared_forms(source, with_roles_first=False))
    numbers = fewer.rows(source, None)
    if whole and fails(interface, numbers, []):
        with suppress(InputError):
            outputs_on(interface, whole[0].rows(source, None))
            return whole[0]
    return fewer


def _numbers(table: Table, source: Source) -> Any:
    """`[rows, columns]`. Whole numbers stay whole if all are, since they may be ids for an embedding."""
    if isinstance(table, SparseTable):
        return table.native.toarray()
    for name in set(table.names) & source.columns.problems.keys():
        raise source.columns.problems[name]
    frame = table.to_pandas().infer_objects()
    for name, column in frame.items():
        present = column.dropna()
        if np.asarray(present).dtype.kind not in "biuf" and not present.map(lambda cell: isinstance(cell, bool)).all():
            stored = source.columns.stored.get(name)
            raise InputError(
                f"A network takes numbers, and {name!r} holds {stored.first_word() if stored else 'something else'}. "
                f"{PREPROCESS}, or name the columns of numbers with input= (--input)."
            )
    values = frame.to_numpy(dtype=float, na_value=np.nan)
    for row, position in np.argwhere(~np.isfinite(values)):
        raise InputError(
            f"{frame.columns[position]!r} is missing in row {row} (counted from 0), and a network takes numbers. "
            f"{PREPROCESS}, or fill it in."
        )
    are_whole = np.array([np.asarray(column).dtype.kind in "biu" for _, column in frame.items()])
    if are_whole.all():
        return frame.to_numpy(dtype=np.int64)
    for position in np.flatnonzero(are_whole & (abs(values) > LARGEST_EXACT_FLOAT).any(0)):
        raise InputError(
            f"{frame.columns[position]!r} holds integers that a tensor of floats would round. {PREPROCESS}."
        )
    return values


def drops_columns(interface: Interface, inputs: Rows, folded_names: Collection[str]) -> bool:
    """Whether a fitted model that lists these columns also runs without them, as a pipeline that drops them does."""
    adapter = declaring(interface)
    if not (adapter and adapter.columns and inputs.kind == "table" and inputs.items.has_names):
        return False
    rest = inputs.items.without([name for name in inputs.items.names if fold(str(name)) in folded_names])
    return not fails(interface, Rows.of_table(rest), [])


def fails(interface: Interface, inputs: Rows, failures: list[InputError]) -> bool:
    try:
        outputs_on(interface, inputs)
    except InputError as error:
        failures.append(error)
        return True
    return False


def outputs_on(interface: Interface, inputs: Rows, rows: Indices | None = None) -> Floats:
    """The model's scores on some rows, by default a few."""
    size = min(TRIED_ROWS, interface.batch_size or TRIED_ROWS)
    rows = spread_rows(len(inputs), size) if rows is None else rows
    if isinstance(interface.module, Predictor):
        return predict(interface, inputs, rows, decides=False).scores.values
    with borrowed(interface.module):
        encoded = Encoded(interface, inputs.take(rows))
        places = np.arange(len(rows))
        calls = [encoded.calls(places[start : start + size])[0] for start in range(0, len(rows), size)]
        return np.concatenate(
            [to_floats(call.scores(call.forward(interface.module), interface.score)) for call in calls]
        )


def agree(first: Floats, second: Floats) -> bool:
    return first.shape == second.shape and np.allclose(first, second, equal_nan=True)
