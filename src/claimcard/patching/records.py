"""What activation patching found, as plain data."""

from typing import Literal

from claimcard.core.record import Record, Value
from claimcard.core.result import Result


class Cell(Record):
    """A measured patch: the signed change of the output with its 95% interval, and its typical size R, in σ."""

    mean: float
    low: float
    high: float
    r: float


class Contrasted(Result):
    """A result about one output's change from one concept value to another, on so many pairs."""

    model: str
    first: Value
    second: Value
    output: str
    pairs: int
    input_effect: Cell


class Scan(Contrasted):
    """A map of the effects of activation patching.

    Attributes:
        model: The model's name.
        first, second, output: The contrast: how `output` changes from the first concept value to the second.
        pairs: The number of pairs that were patched.
        input_effect: The effect of changing the input itself.
        over: `positions` or `heads`.
        sites, columns: The names of the map's rows and columns.
        cells: `cells[site][column]` is None where the site has no such column, or the shortlist left it out.
        shortlist: How many cells a gradient estimate chose. None if all were measured.
    """

    kind: Literal["scan"] = "scan"
    over: str
    sites: list[str]
    columns: list[str]
    cells: list[list[Cell | None]]
    shortlist: int | None
