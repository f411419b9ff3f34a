"""Telling why a backward pass failed."""

from collections.abc import Iterator
from contextlib import contextmanager

from claimcard.core.blame import out_of_memory
from claimcard.core.errors import InputError, first_line

ROWS_AT_ONCE = 8


class NoGradientError(InputError):
    """The model cannot be differentiated: it is quantised, works in place, or does not read the site."""


@contextmanager
def differentiating(remedy: str) -> Iterator[None]:
    """For a backward pass. Running out of memory says nothing of the model, so the two failures are kept apart."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if out_of_memory(error):
            raise InputError(
                "The backward pass ran out of memory. Use shorter or smaller inputs, --dtype bf16, or a larger device."
            ) from error
        if isinstance(error, InputError):
            raise
        raise NoGradientError(
            f"No gradient reaches this site from the output ({first_line(error)}). {remedy}"
        ) from error
