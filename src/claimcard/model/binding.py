"""Converting inputs and examples to the form that a particular model accepts, without changing any value."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from claimcard.core.arrays import Indices
from claimcard.core.constants import check_rows
from claimcard.core.errors import InputError, listing
from claimcard.data.columns import fold
from claimcard.data.examples import Examples
from claimcard.data.roles import Source
from claimcard.data.rows import Rows
from claimcard.data.tables import Table
from claimcard.model.input_columns import (
    Form,
    declared_form,
    declaring_adapter,
    model_fails,
    numbers_form,
    partial_forms,
    undeclared_forms,
    working_form,
)
from claimcard.model.input_types import check_readings_agree, with_declared_readings, with_resolved_index
from claimcard.model.interface import Interface
from claimcard.model.runner import endpoint_of


class Binding(NamedTuple):
    """The form in which a model accepts a source, with notes for the card."""

    source: Source
    form: Form
    notes: Sequence[str] = ()


def bind_inputs(interface: Interface, inputs: Rows) -> Rows:
    """Return the inputs in the form that this model accepts. Inputs that did not come from a table are unchanged."""
    check_rows(len(inputs), "the inputs")
    binding = _find_binding(interface, inputs)
    if binding is None:
        return inputs
    return replace(binding.form.rows(binding.source, declaring_adapter(interface)), notes=tuple(binding.notes))


def inputs_and_pairs(interface: Interface, inputs: Any) -> tuple[Rows, Indices | None]:
    """Return inputs or `Examples` in the form that this model accepts, and each row's pair code if there are pairs."""
    if not isinstance(inputs, Examples):
        return bind_inputs(interface, Rows.of(inputs)), None
    examples = bind_examples(interface, inputs)
    return examples.inputs, examples.pair.codes if examples.pair else None


def bind_examples(interface: Interface, examples: Examples) -> Examples:
    """Return the examples with their inputs and placebos in the form that this model accepts."""
    if examples.recorded:
        return examples
    if not interface.is_predictor or endpoint_of(interface) or examples.placebo:
        check_rows(len(examples), "the examples of a network or an endpoint, or with placebos")
    pair = examples.pair.narrow_codes if examples.pair else None
    binding = _find_binding(interface, examples.inputs, examples.concept_columns, pair)
    if binding is None:
        return examples
    source, form, notes = binding
    bound = copy.copy(examples)
    bound.inputs = form.rows(source, declaring_adapter(interface))
    bound.placebo = examples.placebo and _bind_placebos(interface, binding, bound.inputs, examples.placebo)
    bound.notes = list(dict.fromkeys([*examples.notes, *notes]))
    input_names = {fold(str(name)) for name in form.names(source)}
    if examples.pair and source.table.has_names and not set(map(fold, examples.concept_columns)) <= input_names:
        bound.whole_rows = examples.whole_rows or Rows.of_table(source.table)
    return bound


def _find_binding(
    interface: Interface, inputs: Rows, concept_columns: Sequence[str] = (), pair: Indices | None = None
) -> Binding | None:
    """Find the form in which the model accepts the inputs. Return None if they need no conversion."""
    is_table = inputs.kind == "table"
    adapter = declaring_adapter(interface)
    if inputs.source is None and not is_table:
        if adapter and pair is not None and (numbers := inputs.as_table()) is not None:  # Only to check its categories.
            with_declared_readings(Source.of(numbers), Form(), adapter, partial(_is_concept, numbers, (), pair))
        return None
    source = inputs.source or Source.of(inputs.items)
    is_predictor = interface.is_predictor
    if not (is_predictor or interface.preprocess):
        if source.text_error and interface.reads_text():
            raise source.text_error
        as_numbers = is_table or (source.is_one_numeric_column and not interface.reads_text())
        if not as_numbers:
            return None
        return Binding(source, numbers_form(interface, source, _matching_columns(source.table, concept_columns)))
    if adapter and not adapter.accepts_tables:
        if is_table:
            raise source.text_error or InputError("This model accepts texts or images. Name their column (--input).")
        return None

    failures: list[InputError] = []
    notes: list[str] = []
    is_declared = bool(adapter and adapter.columns and source.table.has_names)
    prefers_table = is_table or is_declared or (is_predictor and source.is_one_numeric_column)
    may_be_table = inputs.kind in ("tensor", "text", "text pair")
    if not prefers_table and not (may_be_table and model_fails(interface, inputs, failures)):
        return None
    concept = _matching_columns(source.table, concept_columns)
    is_concept = partial(_is_concept, source.table, concept, pair)
    if adapter and is_declared:
        declared, notes = with_declared_readings(source, declared_form(source, adapter), adapter, is_concept)
        forms = [declared]
        left_out = {*source.table.names} - {*declared.names(source), *source.optional, *source.on_request}
        if left_out:
            notes.append(f"The model was not fitted with {listing(sorted(map(str, left_out)))}, and is not given them.")
    else:
        # The members of a pair may differ only in the concept's column.
        forms = undeclared_forms(source, with_roles_first=pair is not None)
    if inputs.source is None:  # These rows are already converted, or were derived from converted rows.
        return Binding(source, forms[0]) if adapter else None

    form = working_form(interface, source, forms, failures)
    if form is None and not is_declared:
        form = working_form(interface, source, partial_forms(source, concept), [])
    if form is None:
        if not is_table and prefers_table and not is_declared and not model_fails(interface, inputs, []):
            return None
        raise (
            source.text_error
            or next(iter(source.columns.problems.values()), None)
            or _most_informative_error(failures, inputs)
        )
    settled = forms[0].readings
    if adapter and not is_declared:  # Encoders identify columns by position, which is known only at this point.
        declared, notes = with_declared_readings(source, form, adapter, is_concept)
        settled = declared.readings
        form = replace(form, readings={**form.readings, **settled})
    form = with_resolved_index(interface, source, form, is_paired=pair is not None)
    check_readings_agree(interface, source, form, settled, concept)
    return Binding(source, form, notes)


def _matching_columns(table: Table, names: Sequence[str]) -> list[Any]:
    folded = set(map(fold, names))
    return [name for name in table.names if fold(str(name)) in folded]


def _is_concept(table: Table, concept: Sequence[Any], pair: Indices | None, name: Any) -> bool:
    """Whether a column holds the concept. If none is named for it, any column that differs within pairs does."""
    if concept or pair is None:
        return name in concept
    _, first, pair_index = np.unique(pair, return_index=True, return_inverse=True)
    codes, _ = table.series(name).factorize()
    return bool((codes != codes[first][pair_index]).any())


def _most_informative_error(failures: list[InputError], inputs: Rows) -> InputError:
    """Return the error on texts, or else the error on the table with the most columns."""
    return failures[0] if inputs.is_text else max(failures, key=lambda error: len(str(error)))


def _bind_placebos(interface: Interface, binding: Binding, inputs: Rows, placebos: Rows) -> Rows:
    """Return the placebos with the same columns and in the same form as the inputs."""
    source, form, _ = binding
    names = form.names(source)
    supplied: Table | None = placebos.source.table if placebos.source else placebos.as_table()
    if supplied is None:
        raise InputError("The model accepts a table, so the placebos must also be a table. Pass them as a data frame.")
    if not source.table.has_names:
        return form.rows(Source.of(supplied), declaring_adapter(interface))
    if supplied.has_names and not set(names) <= set(supplied.names) and len(supplied.names) != 1:
        missing = [name for name in names if name not in supplied.names]
        raise InputError(f"The placebos lack the column(s) {listing(missing)}. Give them the inputs' columns.")
    if supplied.has_names and set(names) <= set(supplied.names):
        positions = list(map(supplied.position, names))
        return replace(form, columns=positions, readings={}).rows(Source.of(supplied), declaring_adapter(interface))
    # Unnamed columns, or a file's single placebo column, are matched to the inputs' columns by position.
    table = inputs.as_table()
    assert table is not None
    if len(supplied.names) != len(table.names):
        raise InputError(
            f"The placebos have {len(supplied.names)} column(s), but the model expects {len(table.names)}."
        )
    for name, supplied_name in zip(table.names, supplied.names, strict=True):
        table = table.with_values(name, supplied.cells(supplied_name))
    return inputs.with_table(table)
