"""What activation patching found, as plain data."""

from typing import Any, Literal
from claimcard.core.record import Record, Value
from claimcard.report.result import Result
from claimcard.report.document import Document

class Cell(Record):
    """A patch: the signed change of the output with its 95% interval, and its typical size R, in σ.

    Attributes:
        forward, backward: The same change in the runs of the first concept value alone, and of the second.
        share, share_low, share_high: The part of the gap between the two inputs that the patch recovers. None where
            that gap cannot be told from zero.
    """

    mean: float
    low: float
    high: float
    r: float
    forward: float | None = None
    backward: float | None = None
    share: float | None = None
    share_low: float | None = None
    share_high: float | None = None


class EstimateCheck(Record):
    """How far gradient estimates agree with real patches, on some of the largest cells and as many others.

    Attributes:
        measured: Those cells' real effects, by their sites.
        correlation: Between the estimates and those. None if either do not vary.
        largest_error: In the output's units.
    """

    measured: dict[str, Cell]
    correlation: float | None
    largest_error: float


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
        over: `positions`, `heads` or `mlps`.
        sites, columns: The names of the map's rows and columns.
        cells: `cells[site][column]` is None where the site has no such column, or the shortlist left it out.
        names: In the same way, each cell's site in its text form.
        shortlist: How many cells a gradient estimate chose. None if all were measured.
        to: For a scan of direct paths, where they lead: `output`, or sites. `through_mlps` says whether they may
            pass through MLPs.
        agreement: If the cells are gradient estimates, how they compare with real patches. Otherwise None.
    """

    kind: Literal["scan"] = "scan"
    over: str
    sites: list[str]
    columns: list[str]
    cells: list[list[Cell | None]]
    shortlist: int | None
    names: list[list[str | None]] | None = None
    to: list[str] | None = None
    through_mlps: bool = False
    agreement: EstimateCheck | None = None

    def to_frame(self) -> Any:
        """The cells as a table, in the map's order.

        Returns:
            A pandas `DataFrame` with `site`, `effect`, `low` and `high`, then the other figures of `Cell`, the map's
            `layer` and `column`, and whether the effect is `estimated`. Estimates also have any `measured` effect.

        Examples:
            >>> list(cc.scan(language_model, sentences, "heads", pairs=8).to_frame().columns[:4])
            ['site', 'effect', 'low', 'high']
        """
        import pandas as pd

        lines = []
        for row, layer in enumerate(self.sites):
            for place, column in enumerate(self.columns):
                if (cell := self.cells[row][place]) is None:
                    continue
                site = self.names[row][place] if self.names else self._name_of(layer, column)
                line = {"site": site, "effect": cell.mean} | cell.model_dump(exclude={"mean"})
                line |= {"layer": layer, "column": column, "estimated": self.agreement is not None}
                if self.agreement:
                    measured = self.agreement.measured.get(str(site))
                    line["measured"] = measured and measured.mean
                lines.append(line)
        frame = pd.DataFrame(lines)
        return frame.astype({name: float for name in frame.columns if name in {*Cell.model_fields, "measured"}})

    def _name_of(self, layer: str, column: str) -> str:
        """For a stored scan that has no `names`."""
        if self.over == "heads":
            return f"{layer}/head={column}"
        index = column.split()[0]
        return f"{layer}@{index}" if index.isdecimal() else f"{layer} ({column})"

    def _document(self) -> Document:
        return _scan_document(self)
