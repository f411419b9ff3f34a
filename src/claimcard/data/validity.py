"""What examples must satisfy before any model sees them."""

from typing import Protocol

import numpy as np

from claimcard.core.errors import InputError, listing
from claimcard.core.stats import distinct_within
from claimcard.data.columns import Column
from claimcard.data.limits import MOST_VALUES
from claimcard.data.rows import Rows


class _Examples(Protocol):
    inputs: Rows
    placebo: Rows | None
    concept: Column
    pair: Column | None
    group: Column | None
    by: list[Column]
    numeric: bool

    def __len__(self) -> int: ...


def check_examples(examples: _Examples) -> None:
    _check_breakdowns(examples)
    _check_concept(examples)
    _check_pairs(examples)


def _check_breakdowns(examples: _Examples) -> None:
    for column in examples.by:
        if len(column.values) > MOST_VALUES:
            raise InputError(
                f"{column.name!r} has {len(column.values)} values, and an effect is broken down by at most "
                f"{MOST_VALUES}. Put them in bins."
            )


def _check_concept(examples: _Examples) -> None:
    name = examples.concept.name
    values = examples.concept.values
    if len(values) < 2:
        raise InputError(
            f"{name!r} has only one value, {values[0]!r}, in all {len(examples)} rows. "
            "Add examples with another value: an audit compares at least two."
        )
    if examples.numeric:
        if isinstance(values[0], str):
            raise InputError(f"{name!r} is declared numeric, but holds texts such as {values[0]!r}. Pass numbers.")
    elif len(values) > MOST_VALUES or (len(values) > 10 and len(values) > len(examples) / 2):
        raise InputError(
            f"{name!r} has {len(values)} different values in {len(examples)} rows; categories must repeat, and number "
            f"at most {MOST_VALUES}. If it is a quantity, pass numeric=True (--numeric); if not, merge rare values."
        )


def _check_pairs(examples: _Examples) -> None:
    if examples.placebo is not None and (examples.pair is None or len(examples.placebo) != len(examples)):
        raise InputError(f"placebo needs pairs, and one twin for each of the {len(examples)} inputs.")
    kinds = {examples.inputs.kind, examples.inputs.kind if examples.placebo is None else examples.placebo.kind}
    if len(kinds) > 1 and kinds != {"table", "tensor"}:  # Rows of numbers may be the twins of a table's.
        raise InputError(
            f"The inputs are of the kind {examples.inputs.kind!r}, and their placebo twins are not. Match them."
        )
    if examples.pair is None:
        return
    ids = examples.pair.codes
    sizes = np.bincount(ids)
    if (sizes == 1).any():
        raise InputError(
            f"Pair {listing(examples.pair.values[code] for code in np.flatnonzero(sizes == 1))} has only one row. "
            f"Add its partner, with another value of {examples.concept.name!r}, or remove the half pair."
        )
    if len(repeated := np.flatnonzero(distinct_within(ids, examples.concept.codes) < sizes)):
        raise InputError(
            f"Pair {listing(examples.pair.values[code] for code in repeated)} has the same value of "
            f"{examples.concept.name!r} in more than one row. A pair's members must differ in the concept: "
            "correct the value, or give each pair an id of its own."
        )
    if examples.group and len(split := np.flatnonzero(distinct_within(ids, examples.group.codes) > 1)):
        raise InputError(
            f"Pair {listing(examples.pair.values[code] for code in split)} has members in different groups. "
            "Groups are resampled whole, so give a pair's members the same group."
        )
