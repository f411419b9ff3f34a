"""Which of a table's columns a model takes, and in which form.

A fitted estimator or booster knows its columns, which are then matched by name. Any other model is tried on a few
rows, since a table does not say whether the concept's column is an input, or whether a function wants texts or a frame.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from claimcard.core import optional
from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError, listing
from claimcard.data.columns import fold
from claimcard.data.roles import Source
from claimcard.data.rows import Rows
from claimcard.data.tables import LARGEST_EXACT_FLOAT, RESTARTING, PandasTable, SparseTable, Table
from claimcard.model.adapters.base import Adapter
from claimcard.model.adapters.estimators import EstimatorAdapter
from claimcard.model.interface import Interface
from claimcard.model.runner import predict, spread_rows

TRIED_ROWS = 32
MOST_IN_A_BATCH = 1024
CALLS_TO_SHOW_NOISE = 3
PREPROCESS = "Pass Subject(module, preprocess=function), which is given the table and returns the network's input"


@dataclass(frozen=True)
class Form:
    """How a model is given a table.

    Attributes:
        columns: The positions of the columns that it takes. None for all.
        titles: What those are called for the model. None if they keep their names.
        retitle: For a model that does not know its columns, how to spell a file's titles otherwise.
        readings: For some of a file's columns, another reading than the usual one.
        container: `own` keeps the user's. `numbers` is a tensor.
        renumbers: Whether each batch's index counts from 0, in place of the rows' own numbers.
    """

    columns: Sequence[int] | None = None
    titles: Sequence[Any] | None = None
    retitle: Callable[[str], Any] | None = None
    readings: Mapping[Any, str] = field(default_factory=dict)
    container: Literal["own", "pandas", "numbers"] = "own"
    renumbers: bool = False

    def names(self, source: Source) -> list[Any]:
        """The columns that the model takes, as the source calls them."""
        names = source.table.names
        return names if self.columns is None else [names[position] for position in self.columns]

    def table(self, source: Source, rows: Indices | None = None) -> Table:
        """All the rows, or some."""
        table = source.table if rows is None else source.table.take(rows)
        for name, reading in self.readings.items():
            assert isinstance(table, PandasTable)
            column = source.columns.stored[name].read(reading)
            table = table.with_array(table.position(name), column if rows is None else column.take(rows))
        if self.columns is not None:
            titles = list(map(self.retitle, self.names(source))) if self.retitle else self.titles
            table = table.select(self.columns, titles)
        is_new_frame = self.container == "pandas" or (self.renumbers and isinstance(table, PandasTable))
        return PandasTable(table.to_pandas(), RESTARTING) if is_new_frame else table

    def rows(self, source: Source, adapter: Adapter | None, rows: Indices | None = None) -> Rows:
        table = self.table(source, rows)
        if self.container == "numbers":
            return replace(Rows.of(_numbers(table, source)), names=Rows.of_table(table).names)
        return Rows.of_table(adapter.prepared(table) if adapter else table)


def declaring(interface: Interface) -> Adapter | None:
    """What gets the table first, if that may declare its columns: the predictor, or a fitted `preprocess`."""
    if interface.preprocess:
        owner = getattr(interface.preprocess, "__self__", None)
        return EstimatorAdapter(owner, "transform") if hasattr(owner, "feature_names_in_") else None
    return interface.module.adapter if interface.is_predictor else None


def declared_form(source: Source, adapter: Adapter) -> Form:
    """The model's own columns, in its order. A title may differ from the model's in letter case and spaces."""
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
        found = list(exact or loose)
        if source.is_from_a_file and len(exact) == 1 and f"{name}.1" not in (adapter.columns or ()):
            found += _differing_copies(source, table.names[exact[0]])
        if len(found) > 1:
            raise InputError(
                f"The model takes {name!r}, and the data have {len(found)} such columns. Rename all but one."
            )
        positions += found
        titles += [table.names[position] if spelled[position] == name else name for position in found]
        missing += [] if found or name in adapter.dropped_columns else [name]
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
    return Form(positions, titles)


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
    """The first variant of these forms on which the model runs. They differ in which role columns they have."""
    adapter = declaring(interface)
    working: list[tuple[Form, Floats]] = []

    def outputs(form: Form) -> Floats:
        return outputs_on(interface, form.rows(source, adapter))

    for form in forms:
        own_failures: list[InputError] = []
        # Once one form has run, the other needs only the same variant.
        for variant in (
            [replace(working[0][0], columns=form.columns)] if working else _variants(interface, source, form)
        ):
            if variant.container == "numbers" and interface.preprocess and _checks_names(own_failures):
                continue
            try:
                working.append((variant, outputs(variant)))
                break
            except InputError as error:
                own_failures.append(error)
        failures += own_failures[:1]
    if len(working) < 2 or agree(working[0][1], working[1][1]):
        return working[0][0] if working else None
    # A noisy model's outputs differ anyway, so it is safest with every column.
    if any(not agree(first, outputs(form)) for form, first in working * CALLS_TO_SHOW_NOISE):
        return max((form for form, _ in working), key=lambda form: len(form.names(source)))
    first, second = ([source.table.title(name) for name in form.names(source)] for form, _ in working)
    raise InputError(
        f"The model runs with the column(s) {listing(sorted(set(first) ^ set(second)))} and without, and gives other "
        f"outputs. Name the columns that it takes, in their order, with input= (--input): {first!r:.200} or "
        f"{second!r:.200}."
    )


def _checks_names(failures: Sequence[InputError]) -> bool:
    """Whether the code took the frame and refused its columns. As a tensor they would pass by position."""
    return any(isinstance(error.__cause__, ValueError) and "feature" in str(error) for error in failures)


def _as_number(title: str) -> Any:
    return int(title) if title.strip().isdecimal() else title


def other_spellings(source: Source, form: Form) -> list[Form]:
    """A file's titles without their spaces, or as the integers that they may have been."""
    if not source.is_from_a_file or form.titles is not None:
        return []
    names = form.names(source)
    ways: list[Callable[[str], Any]] = [str.strip, _as_number]
    return [replace(form, retitle=way) for way in ways if way is not form.retitle and list(map(way, names)) != names]


def _variants(interface: Interface, source: Source, form: Form) -> Iterator[Form]:
    """The form as it is, and then in each other way that a deployment may hold the same table."""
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
    options = [{}, *(each for each in (second, *others) if each)]
    for renumbers in (False, True) if has_row_numbers(source.table) else (False,):
        for readings in options:
            for spelled in (form, *other_spellings(source, form)):
                yield replace(spelled, readings=readings | dict(form.readings), renumbers=renumbers)
    if source.table.has_names and not isinstance(source.table, PandasTable):
        yield replace(form, container="pandas")
    if not interface.is_predictor:
        yield replace(form, container="numbers")


def has_row_numbers(table: Table) -> bool:
    return isinstance(table, PandasTable) and table.index.numbers_rows and not table.index.restarts


def undeclared_forms(source: Source, with_roles_first: bool) -> list[Form]:
    """With the columns that have a role, and without them."""
    names = source.table.names
    if not source.table.has_names:
        return [Form()]
    whole = [position for position, name in enumerate(names) if name not in source.on_request]
    fewer = [position for position in whole if names[position] not in source.optional]
    forms = [Form(whole), Form(fewer)] if 0 < len(fewer) < len(whole) else [Form(whole)]
    return forms if with_roles_first else forms[::-1]


def partial_forms(source: Source, concept: Collection[Any]) -> list[Form]:
    """With the concept's columns and not those of `by`, and the other way round. Empty unless there are both."""
    by = set(source.optional) - set(concept)
    if not (by and set(source.optional) - by):
        return []
    names = source.table.names
    offered = [position for position, name in enumerate(names) if name not in source.on_request]
    return [Form([position for position in offered if names[position] not in left]) for left in (by, concept)]


def numbers_form(interface: Interface, source: Source, concept: Collection[Any]) -> Form:
    """For a network without `preprocess`. If it runs on no form, the one without the role columns shows why."""
    usual, partial = (
        [replace(form, container="numbers") for form in forms]
        for forms in (undeclared_forms(source, with_roles_first=False), partial_forms(source, concept))
    )
    if len(usual) == 1:
        return usual[0]
    return working_form(interface, source, usual, []) or working_form(interface, source, partial, []) or usual[0]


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
    size = interface.batch_size or MOST_IN_A_BATCH
    rows = spread_rows(len(inputs), min(size, TRIED_ROWS)) if rows is None else rows
    if interface.is_predictor:
        return predict(interface, inputs, rows, decides=False).scores.values
    return optional.network_backend().trial_outputs(interface, inputs.take(rows), size)


def agree(first: Floats, second: Floats) -> bool:
    return first.shape == second.shape and np.allclose(first, second, equal_nan=True)
