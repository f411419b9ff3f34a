"""Inputs and examples in the form that one model takes. No value is changed on the way."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError, listing
from claimcard.data.columns import fold
from claimcard.data.examples import Examples
from claimcard.data.roles import Source
from claimcard.data.rows import Rows
from claimcard.data.tables import Table
from claimcard.model.input_columns import (
    Form,
    declared_form,
    declaring,
    fails,
    numbers_form,
    partial_forms,
    undeclared_forms,
    working_form,
)
from claimcard.model.input_types import check_readings_agree, with_declared_readings, with_settled_index
from claimcard.model.interface import Interface


class Binding(NamedTuple):
    """The form in which a model takes a source, and what the card should say of that."""

    source: Source
    form: Form
    notes: Sequence[str] = ()


def as_taken(interface: Interface, inputs: Rows) -> Rows:
    """The inputs in the form that this model takes. Those that came from no table stay as they are."""
    binding = _binding(interface, inputs)
    if binding is None:
        return inputs
    return replace(binding.form.rows(binding.source, declaring(interface)), notes=tuple(binding.notes))


def inputs_and_pairs(interface: Interface, inputs: Any) -> tuple[Rows, Indices | None]:
    """Inputs or `Examples` in the form that this model takes, with each row's pair if they have any."""
    if not isinstance(inputs, Examples):
        return as_taken(interface, Rows.of(inputs)), None
    examples = taken_by(interface, inputs)
    return examples.inputs, examples.pair.codes if examples.pair else None


def taken_by(interface: Interface, examples: Examples) -> Examples:
    pair = examples.pair.codes if examples.pair else None
    binding = _binding(interface, examples.inputs, examples.concept_columns, pair)
    if binding is None:
        return examples
    source, form, notes = binding
    taken = copy.copy(examples)
    taken.inputs = form.rows(source, declaring(interface))
    taken.placebo = examples.placebo and _twins(interface, binding, taken.inputs, examples.placebo)
    taken.notes = list(dict.fromkeys([*examples.notes, *notes]))
    takes = {fold(str(name)) for name in form.names(source)}
    if examples.pair and source.table.has_names and not set(map(fold, examples.concept_columns)) <= takes:
        taken.whole_rows = examples.whole_rows or Rows.of_table(source.table)
    return taken


def _binding(
    interface: Interface, inputs: Rows, concept_columns: Sequence[str] = (), pair: Indices | None = None
) -> Binding | None:
    """None if the model takes the inputs as they are."""
    is_table = inputs.kind == "table"
    adapter = declaring(interface)
    if inputs.source is None and not is_table:
        if adapter and pair is not None and (numbers := inputs.as_table()) is not None:  # Only to check its categories.
            with_declared_readings(Source.of(numbers), Form(), adapter, partial(_is_concept, numbers, (), pair))
        return None
    source = inputs.source or Source.of(inputs.items)
    is_predictor = interface.is_predictor
    if not (is_predictor or interface.preprocess):
        if source.text_problem and interface.reads_text():
            raise source.text_problem
        as_numbers = is_table or (source.is_one_numeric_column and not interface.reads_text())
        if not as_numbers:
            return None
        return Binding(source, numbers_form(interface, source, _named(source.table, concept_columns)))
    if adapter and not adapter.takes_tables:
        if is_table:
            raise source.text_problem or InputError("This model takes texts or images. Name their column (--input).")
        return None

    failures: list[InputError] = []
    notes: list[str] = []
    is_declared = bool(adapter and adapter.columns and source.table.has_names)
    prefers_table = is_table or is_declared or (is_predictor and source.is_one_numeric_column)
    may_be_table = inputs.kind in ("tensor", "text", "text pair")
    if not prefers_table and not (may_be_table and fails(interface, inputs, failures)):
        return None
    concept = _named(source.table, concept_columns)
    is_concept = partial(_is_concept, source.table, concept, pair)
    if adapter and is_declared:
        declared, notes = with_declared_readings(source, declared_form(source, adapter), adapter, is_concept)
        forms = [declared]
        left_out = {*source.table.names} - {*declared.names(source), *source.optional, *source.on_request}
        if left_out:
            notes.append(f"The model was not fitted with {listing(sorted(map(str, left_out)))}, and is not given them.")
    else:
        # The members of a pair may differ in nothing but the concept's column.
        forms = undeclared_forms(source, with_roles_first=pair is not None)
    if inputs.source is None:  # These rows have been through here before, or were made from some that have.
        return Binding(source, forms[0]) if adapter else None

    form = working_form(interface, source, forms, failures)
    if form is None and not is_declared:
        form = working_form(interface, source, partial_forms(source, concept), [])
    if form is None:
        if not is_table and prefers_table and not is_declared and not fails(interface, inputs, []):
            return None
        raise source.text_problem or next(iter(source.columns.problems.values()), None) or _clearest(failures, inputs)
    settled = forms[0].readings
    if adapter and not is_declared:  # Its encoders know their columns by position, which is only now settled.
        declared, notes = with_declared_readings(source, form, adapter, is_concept)
        settled = declared.readings
        form = replace(form, readings={**form.readings, **settled})
    form = with_settled_index(interface, source, form, is_paired=pair is not None)
    check_readings_agree(interface, source, form, settled, concept)
    return Binding(source, form, notes)


def _named(table: Table, titles: Sequence[str]) -> list[Any]:
    folded = set(map(fold, titles))
    return [name for name in table.names if fold(str(name)) in folded]


def _is_concept(table: Table, concept: Sequence[Any], pair: Indices | None, name: Any) -> bool:
    """Where no column is named as the concept's, any that differs within pairs carries it."""
    if concept or pair is None:
        return name in concept
    _, first, own = np.unique(pair, return_index=True, return_inverse=True)
    codes, _ = table.series(name).factorize()
    return bool((codes != codes[first][own]).any())


def _clearest(failures: list[InputError], inputs: Rows) -> InputError:
    """The failure on texts, or else that on the table with the most columns."""
    return failures[0] if inputs.is_text else max(failures, key=lambda error: len(str(error)))


def _twins(interface: Interface, binding: Binding, inputs: Rows, twins: Rows) -> Rows:
    """The placebo twins, with the same columns and in the same form as the inputs."""
    source, form, _ = binding
    names = form.names(source)
    own: Table | None = twins.source.table if twins.source else twins.as_table()
    if own is None:
        raise InputError("The model takes a table, so the placebo twins must be one too. Pass them as a data frame.")
    if not source.table.has_names:
        return form.rows(Source.of(own), declaring(interface))
    if own.has_names and not set(names) <= set(own.names) and len(own.names) != 1:
        missing = [name for name in names if name not in own.names]
        raise InputError(f"The placebo twins lack the column(s) {listing(missing)}. Give them the inputs' columns.")
    if own.has_names and set(names) <= set(own.names):
        positions = list(map(own.position, names))
        return replace(form, columns=positions, readings={}).rows(Source.of(own), declaring(interface))
    # Numbers without names, or a file's one column of twins, stand for the inputs' columns in their order.
    table = inputs.as_table()
    assert table is not None
    if len(own.names) != len(table.names):
        raise InputError(f"The placebo twins have {len(own.names)} column(s), and the model takes {len(table.names)}.")
    for name, own_name in zip(table.names, own.names, strict=True):
        table = table.with_values(name, own.cells(own_name))
    return inputs.holding(table)
