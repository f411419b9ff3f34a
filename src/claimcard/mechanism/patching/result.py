"""What activation patching found, as plain data."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from claimcard.core.errors import listing, printable
from claimcard.core.record import Record, Value
from claimcard.report.document import Blocks, Chart, Document, Paragraph, Table, notes, number, optional, span
from claimcard.report.figures import drawing, heat_map
from claimcard.report.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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


# MERGED: The report of an activation patching scan.


MOST_LISTED = 12
EFFECT_TITLES = ["Effect", "95% interval", "R, in σ"]
LIMIT = (
    "A scan says where to look. It cannot show parts that act only together, and its intervals are not corrected for "
    "selecting the largest."
)


def effect_cells(cell: Cell) -> list[str]:
    return [number(cell.mean), span(cell.low, cell.high), f"{cell.r:.2f}"]


def input_effect(found: Contrasted) -> str:
    return (
        f"Changing the input from {found.first!r} to {found.second!r} moves {found.output!r} by "
        f"{number(found.input_effect.mean)}, on {found.pairs} pairs."
    )


def _scan_document(found: Scan) -> Document:
    cells = []
    for site, row in zip(found.sites, found.cells, strict=True):
        cells += [(cell, site, column) for column, cell in zip(found.columns, row, strict=True) if cell]
    largest = sorted(cells, key=lambda item: -item[0].r)[:MOST_LISTED]
    rows = [[site, column, *effect_cells(cell), optional(cell.share, "z.0%")] for cell, site, column in largest]
    header = ["Site", {"positions": "Position", "heads": "Head"}.get(found.over, "Part"), *EFFECT_TITLES, "Share"]
    kind = "estimated" if found.agreement else "measured"
    what = "one part's direct path" if found.to else "patching one part alone"
    caption = f"Each cell is the {kind} effect of {what}. Red is a rise, and blue a fall."
    remarks = ["Share is the part of the gap between the two inputs that the patch recovers."]
    if found.shortlist:
        remarks.append(f"A gradient estimate chose {len(cells)} cells to measure. A blank cell may still matter.")
    blocks: Blocks = [
        " ".join(_findings(found)),
        Paragraph(LIMIT, "callout"),
        Chart("scan", partial(_figure, found), caption),
        Table(header, rows, 2, "Largest estimates" if found.agreement else "Largest effects"),
        *notes(remarks),
    ]
    return Document(f"Scan of {found.model} over {_parts(found)}", blocks)


def _findings(found: Scan) -> Iterator[str]:
    yield input_effect(found)
    if found.to:
        held = "heads" if found.through_mlps else "heads and MLPs"
        where = "the output" if found.to == ["output"] else listing(found.to)
        yield f"Each cell is one part's direct path to {where}, with all other {held} held fixed."
    if check := found.agreement:
        r = "" if check.correlation is None else f" correlate {check.correlation:z.2f} with the real effects, and"
        yield (
            f"These are gradient estimates, and not measurements. On {len(check.measured)} cells that were also "
            f"patched, they{r} are off by up to {check.largest_error:z.2f}. Their intervals leave that error out."
        )


def _parts(found: Scan) -> str:
    return "MLPs" if found.over == "mlps" else found.over


def _figure(found: Scan) -> "Figure":
    means = np.array([[cell.mean if cell else np.nan for cell in row] for row in found.cells])
    largest = max(float(np.nanmax(abs(means))), 1e-9)  # The scale is symmetric, so that white is no effect.
    columns = list(map(printable, found.columns))
    with drawing(9, 2 + 0.27 * len(found.sites)) as figure:
        axes = heat_map(
            figure, means, found.sites, columns, "change of the output", cmap="RdBu_r", vmin=-largest, vmax=largest
        )
        question = "carry the effect directly" if found.to else "carry the effect"
        basis = f"estimated, {found.pairs} pairs" if found.agreement else f"{found.pairs} pairs"
        label = "" if found.over == "mlps" else found.over.removesuffix("s")
        axes.set(title=f"Which {_parts(found)} {question}? ({basis})", xlabel=label)
    return figure
