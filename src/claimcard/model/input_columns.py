"""Determining which of a table's columns a model accepts, and in which form.

A fitted estimator or booster declares its columns, which are matched by name. Any other model is tried on a few rows,
since a table does not show whether the concept's column is an input, or whether a function expects texts or a frame.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from claimcard.core import optional
from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError, UnavailableError, listing
from claimcard.data.columns import fold
from claimcard.data.roles import Source
from claimcard.data.rows import Rows
from claimcard.data.tables import MAX_EXACT_FLOAT, PandasTable, SparseTable, Table
from claimcard.model.adapters.base import Adapter
from claimcard.model.adapters.estimators import EstimatorAdapter
from claimcard.model.interface import Interface
from claimcard.model.runner import fixed_row_sample, predict

TRIAL_ROWS = 32
MAX_BATCH_SIZE = 1024
NOISE_CHECK_CALLS = 3
PREPROCESS_REMEDY = (
    "Pass Subject(module, preprocess=function), which is given the table and returns the network's input"
)


@dataclass(frozen=True)
class Form:
    """How a table is passed to a model.

    Attributes:
        columns: The positions of the columns that the model receives. None for all.
        titles: The model's names for those columns. None if they keep their names.
        retitle: For a model that declares no columns, a function that converts a file's column names.
        readings: For some of a file's columns, a reading (column type) that overrides the default.
        container: `own` keeps the user's container, `pandas` converts to a data frame, and `numbers` to a tensor.
        renumbers: Whether each batch's index restarts from 0, instead of keeping the original row numbers.
    """

    columns: Sequence[int] | None = None
    titles: Sequence[Any] | None = None
    retitle: Callable[[str], Any] | None = None
    readings: Mapping[Any, str] = field(default_factory=dict)
    container: Literal["own", "pandas", "numbers"] = "own"
    renumbers: bool = False

    def names(self, source: Source) -> list[Any]:
        """Return the source's names for the columns that the model receives."""
        names = source.table.names
        return names if self.columns is None else [names[position] for position in self.columns]

    def table(self, source: Source, rows: Indices | None = None) -> Table:
        """Return the source's table in this form, optionally restricted to `rows`."""
        table = source.table if rows is None else source.table.take(rows)
        for name, reading in self.readings.items():
            assert isinstance(table, PandasTable)
            column = source.columns.stored[name].read(reading)
            table = table.with_array(table.position(name), column if rows is None else column.take(rows))
        if self.columns is not None:
            titles = list(map(self.retitle, self.names(source))) if self.retitle else self.titles
            table = table.select(self.columns, titles)
        is_new_frame = self.container == "pandas" or (self.renumbers and isinstance(table, PandasTable))
        return table.renumbered() if is_new_frame else table

    def rows(self, source: Source, adapter: Adapter | None, rows: Indices | None = None) -> Rows:
        table = self.table(source, rows)
        if self.container == "numbers":
            return replace(Rows.of(_numeric_matrix(table, source)), names=Rows.of_table(table).names)
        return Rows.of_table(adapter.prepared(table) if adapter else table)


def declaring_adapter(interface: Interface) -> Adapter | None:
    """Return the adapter of the table's first consumer, if it can declare columns: the predictor or `preprocess`."""
    if interface.preprocess:
        owner = getattr(interface.preprocess, "__self__", None)
        return EstimatorAdapter(owner, "transform") if hasattr(owner, "feature_names_in_") else None
    return interface.module.adapter if interface.is_predictor else None


def declared_form(source: Source, adapter: Adapter) -> Form:
    """Select the model's declared columns, in its order. Names may differ in letter case and spaces."""
    table = source.table
    spelled = [adapter.spelling(str(name)) for name in table.names]
    by_title, by_folded_title = defaultdict(list), defaultdict(list)
    for position, name in enumerate(table.names):
        by_title[spelled[position]].append(position)
        by_folded_title[fold(adapter.spelling(str(name).strip()))].append(position)
    positions = []
    titles = []
    missing = []
    for name in adapter.columns or ():
        exact = by_title[name]
        loose = {*by_folded_title[fold(name)], *by_folded_title[fold(name.lstrip("_"))]}
        matches = list(exact or loose)
        if source.is_from_file and len(exact) == 1 and f"{name}.1" not in (adapter.columns or ()):
            matches += _conflicting_duplicates(source, table.names[exact[0]])
        if len(matches) > 1:
            raise InputError(
                f"The model expects {name!r}, and the data have {len(matches)} such columns. Rename all but one."
            )
        positions += matches
        titles += [table.names[position] if spelled[position] == name else name for position in matches]
        missing += [] if matches or name in adapter.dropped_columns else [name]
    if withheld := [name for name in missing if fold(name) in {fold(str(title)) for title in source.withheld}]:
        raise InputError(
            f"The model was fitted with the column(s) {listing(withheld)}, but by default a label or an id is never "
            "given to a model. Refit it without them, or name all of its columns with input= (--input)."
        )
    if missing:
        raise InputError(
            f"The model was fitted with the column(s) {listing(missing)}, and the inputs have only "
            f"{listing(table.names, 20)}. Add them to the table, and to input= (--input) if you set it."
        )
    return Form(positions, titles)


def _conflicting_duplicates(source: Source, name: str) -> list[int]:
    """Return the positions of a file's other columns that have the same header but different cells."""
    stored = source.columns.stored
    if name not in stored:
        return []
    original = stored[name]
    title, cells = original.file.header[original.position], original.file.texts(original.position)
    copies = [other for other, column in stored.items() if column.file.header[column.position] == title]
    return [source.table.position(other) for other in copies if original.file.texts(stored[other].position) != cells]


def working_form(
    interface: Interface, source: Source, forms: Sequence[Form], failures: list[InputError]
) -> Form | None:
    """Return the first variant of these forms that the model runs on. The forms differ in their role columns."""
    adapter = declaring_adapter(interface)
    working: list[tuple[Form, Floats]] = []

    def outputs(form: Form) -> Floats:
        return outputs_on(interface, form.rows(source, adapter))

    for form in forms:
        form_failures: list[InputError] = []
        # Once one form has run, the other is tried only in the same variant.
        for variant in (
            [replace(working[0][0], columns=form.columns)] if working else _variants(interface, source, form)
        ):
            if variant.container == "numbers" and interface.preprocess and _rejects_column_names(form_failures):
                continue
            try:
                working.append((variant, outputs(variant)))
                break
            except UnavailableError:
                raise
            except InputError as error:
                form_failures.append(error)
        failures += form_failures[:1]
    if len(working) < 2 or outputs_agree(working[0][1], working[1][1]):
        return working[0][0] if working else None
    # A noisy model's outputs always differ, so the safest choice is to pass every column.
    if any(not outputs_agree(first, outputs(form)) for form, first in working * NOISE_CHECK_CALLS):
        return max((form for form, _ in working), key=lambda form: len(form.names(source)))
    first, second = ([source.table.title(name) for name in form.names(source)] for form, _ in working)
    raise InputError(
        f"The model runs with the column(s) {listing(sorted(set(first) ^ set(second)))} and without, and gives "
        f"different outputs. Name the columns that it expects, in order, with input= (--input): {first!r:.200} or "
        f"{second!r:.200}."
    )


def _rejects_column_names(failures: Sequence[InputError]) -> bool:
    """Whether the code accepted a frame but rejected its column names. A tensor would bypass that check."""
    return any(isinstance(error.__cause__, ValueError) and "feature" in str(error) for error in failures)


def _as_number(title: str) -> Any:
    return int(title) if title.strip().isdecimal() else title


def retitled_forms(source: Source, form: Form) -> list[Form]:
    """Return variants of the form in which a file's column names are stripped of spaces, or parsed as integers."""
    if not source.is_from_file or form.titles is not None:
        return []
    names = form.names(source)
    converters: list[Callable[[str], Any]] = [str.strip, _as_number]
    return [
        replace(form, retitle=convert)
        for convert in converters
        if convert is not form.retitle and list(map(convert, names)) != names
    ]


def _variants(interface: Interface, source: Source, form: Form) -> Iterator[Form]:
    """Yield the form, followed by each other way in which a deployment might represent the same table."""
    if form.container == "numbers":
        yield form
        return
    names = set(form.names(source))
    stored = {name: column for name, column in source.columns.stored.items() if name in names}
    second: dict[str, str] = {name: column.readings[1] for name, column in stored.items() if column.is_ambiguous}
    texts = {name: column.readings for name, column in stored.items() if not column.holds_numbers}
    others: list[dict[str, str]] = [
        {name: reading for name in texts if reading in texts[name]} for reading in ("trimmed", "date")
    ]
    options = [{}, *(option for option in (second, *others) if option)]
    for renumbers in (False, True) if has_row_numbers(source.table) else (False,):
        for readings in options:
            for spelled in (form, *retitled_forms(source, form)):
                yield replace(spelled, readings=readings | dict(form.readings), renumbers=renumbers)
    if source.table.has_names and not isinstance(source.table, PandasTable):
        yield replace(form, container="pandas")
    if not interface.is_predictor:
        yield replace(form, container="numbers")


def has_row_numbers(table: Table) -> bool:
    return isinstance(table, PandasTable) and table.index.is_row_numbering and not table.index.restarts


def undeclared_forms(source: Source, with_roles_first: bool) -> list[Form]:
    """Return the forms with and without the role columns, such as the concept's."""
    names = source.table.names
    if not source.table.has_names:
        return [Form()]
    whole = [position for position, name in enumerate(names) if name not in source.on_request]
    fewer = [position for position in whole if names[position] not in source.optional]
    forms = [Form(whole), Form(fewer)] if 0 < len(fewer) < len(whole) else [Form(whole)]
    return forms if with_roles_first else forms[::-1]


def partial_forms(source: Source, concept: Collection[Any]) -> list[Form]:
    """Return a form without the `by` columns and one without the concept's. Empty unless both kinds exist."""
    by = set(source.optional) - set(concept)
    if not (by and set(source.optional) - by):
        return []
    names = source.table.names
    offered = [position for position, name in enumerate(names) if name not in source.on_request]
    return [Form([position for position in offered if names[position] not in excluded]) for excluded in (by, concept)]


def numbers_form(interface: Interface, source: Source, concept: Collection[Any]) -> Form:
    """Choose the form for a network without `preprocess`. If none runs, return the one without the role columns."""
    usual, partial = (
        [replace(form, container="numbers") for form in forms]
        for forms in (undeclared_forms(source, with_roles_first=False), partial_forms(source, concept))
    )
    if len(usual) == 1:
        return usual[0]
    return working_form(interface, source, usual, []) or working_form(interface, source, partial, []) or usual[0]


def _numeric_matrix(table: Table, source: Source) -> Any:
    """Return a `[rows, columns]` array. An all-integer table stays integer, since it may hold ids for an embedding."""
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
                f"A network needs numbers, but {name!r} holds "
                f"{stored.first_non_numeric_cell() if stored else 'something else'}. "
                f"{PREPROCESS_REMEDY}, or name the numeric columns with input= (--input)."
            )
    values = frame.to_numpy(dtype=float, na_value=np.nan)
    for row, position in np.argwhere(~np.isfinite(values)):
        raise InputError(
            f"{frame.columns[position]!r} is missing in row {row} (counted from 0), and a network needs numbers. "
            f"{PREPROCESS_REMEDY}, or fill it in."
        )
    is_integer = np.array([np.asarray(column).dtype.kind in "biu" for _, column in frame.items()])
    if is_integer.all():
        return frame.to_numpy(dtype=np.int64)
    for position in np.flatnonzero(is_integer & (abs(values) > MAX_EXACT_FLOAT).any(0)):
        raise InputError(
            f"{frame.columns[position]!r} holds integers that a tensor of floats would round. {PREPROCESS_REMEDY}."
        )
    return values


def drops_columns(interface: Interface, inputs: Rows, folded_names: Collection[str]) -> bool:
    """Whether a fitted model that lists these columns also runs without them, as a pipeline that drops them does."""
    adapter = declaring_adapter(interface)
    if not (adapter and adapter.columns and inputs.kind == "table" and inputs.items.has_names):
        return False
    rest = inputs.items.without([name for name in inputs.items.names if fold(str(name)) in folded_names])
    return not model_fails(interface, Rows.of_table(rest), [])


def model_fails(interface: Interface, inputs: Rows, failures: list[InputError]) -> bool:
    try:
        outputs_on(interface, inputs)
    except UnavailableError:
        raise
    except InputError as error:
        failures.append(error)
        return True
    return False


def outputs_on(interface: Interface, inputs: Rows, rows: Indices | None = None) -> Floats:
    """Return the model's scores on `rows`, which default to a small sample."""
    size = interface.batch_size or MAX_BATCH_SIZE
    rows = fixed_row_sample(len(inputs), min(size, TRIAL_ROWS)) if rows is None else rows
    if interface.is_predictor:
        return predict(interface, inputs, rows, decides=False).scores.values
    return optional.network_backend().trial_outputs(interface, inputs.take(rows), size)


def outputs_agree(first: Floats, second: Floats) -> bool:
    return first.shape == second.shape and np.allclose(first, second, equal_nan=True)
