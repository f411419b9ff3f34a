"""The result of an activation patching scan, and its report."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import model_validator

from claimcard.core.errors import listing, printable
from claimcard.core.record import Record, Value
from claimcard.report.document import Blocks, Chart, Document, Paragraph, Table, notes, number, optional, span
from claimcard.report.figures import drawing, heat_map
from claimcard.report.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_LISTED = 12
EFFECT_TITLES = ["Effect", "95% interval", "R, in σ"]
CAVEAT = (
    "A scan suggests where to look. It cannot detect parts that only act together, and its intervals are not corrected "
    "for selecting the largest effects."
)


class Cell(Record):
    """One patch's effect: the signed output change with its 95% interval, and its root mean square R, in σ.

    An ablation's effect is the change on the clean inputs, which are those of the first concept value.

    Attributes:
        forward, backward: The signed change using only the runs of the first concept value, or of the second.
        share, share_low, share_high: The fraction of the gap between the two inputs that the patch recovers. None if
            that gap is not significantly different from zero. For an ablation, the fraction that it removes.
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
    """The agreement of gradient estimates with real patches, on the largest cells and an equal number of others.

    Attributes:
        measured: The measured effects of those cells, by site.
        correlation: Between the estimated and the measured effects. None if either is constant.
        largest_error: The largest absolute difference, in the output's units.
    """

    measured: dict[str, Cell]
    correlation: float | None
    largest_error: float


class Contrasted(Result):
    """A result about a metric's change from one concept value to another, measured on `pairs` pairs."""

    format: int = 2
    model: str
    first: Value
    second: Value
    output: str
    metric: str = "logit_diff"
    metric_definition: str | None = None
    pairs: int
    input_effect: Cell

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        return stored | {"format": 2} if isinstance(stored, dict) and stored.get("format") == 1 else stored


class Scan(Contrasted):
    """A map of the effects of activation patching or ablation.

    Attributes:
        model: The model's name.
        first, second, output: The contrast: how `output` changes from the first concept value to the second.
        metric, metric_definition: The metric's name, and its meaning for this model.
        edit: `patch`, `mean` or `zero`.
        reference: For mean ablation, the concept values whose scanned inputs gave the mean.
        pairs: The number of pairs that were patched.
        input_effect: The effect of changing the input itself.
        over: `positions`, `heads` or `mlps`.
        sites, columns: The names of the map's rows and columns.
        cells: `cells[site][column]` is None where the site has no such column, or the shortlist excluded it.
        names: Each cell's site as text, indexed like `cells`.
        shortlist: The number of cells selected by gradient estimate. None if all were measured.
        to: For a scan of direct paths, where they lead: `output`, or sites. `through_mlps` says whether they may
            pass through MLPs.
        agreement: If the cells are gradient estimates, how they compare with real patches. Otherwise None.
    """

    kind: Literal["scan"] = "scan"
    over: str
    edit: str = "patch"
    reference: list[Value] | None = None
    sites: list[str]
    columns: list[str]
    cells: list[list[Cell | None]]
    shortlist: int | None
    names: list[list[str | None]] | None = None
    to: list[str] | None = None
    through_mlps: bool = False
    agreement: EstimateCheck | None = None

    def to_frame(self) -> Any:
        """Return the cells as a table, in the map's order.

        Returns:
            A pandas `DataFrame` with `site`, `effect`, `low` and `high`, then the other fields of `Cell`, the map's
            `layer` and `column`, and whether the effect is `estimated`. A scan of estimates also has `measured`.

        Examples:
            >>> list(cc.scan(language_model, sentences, "heads", pairs=8).to_frame().columns[:4])
            ['site', 'effect', 'low', 'high']
        """
        import pandas as pd

        records = []
        for row, layer in enumerate(self.sites):
            for index, column in enumerate(self.columns):
                if (cell := self.cells[row][index]) is None:
                    continue
                site = self.names[row][index] if self.names else self._name_of(layer, column)
                record = {"site": site, "effect": cell.mean} | cell.model_dump(exclude={"mean"})
                record |= {"layer": layer, "column": column, "estimated": self.agreement is not None}
                if self.agreement:
                    measured = self.agreement.measured.get(str(site))
                    record["measured"] = measured and measured.mean
                records.append(record)
        frame = pd.DataFrame(records)
        return frame.astype({name: float for name in frame.columns if name in {*Cell.model_fields, "measured"}})

    def _name_of(self, layer: str, column: str) -> str:
        """Derive a cell's site for a stored scan that has no `names`."""
        if self.over == "heads":
            return f"{layer}/head={column}"
        index = column.split()[0]
        return f"{layer}@{index}" if index.isdecimal() else f"{layer} ({column})"

    def _document(self) -> Document:
        return _scan_document(self)


def effect_cells(cell: Cell, digits: int = 2) -> list[str]:
    return [number(cell.mean, digits), span(cell.low, cell.high, digits), f"{cell.r:.2f}"]


def input_effect(result: Contrasted) -> str:
    definition = result.metric_definition or f"the output {result.output!r}, on the logit scale"
    return (
        f"The metric ({result.metric}) is {definition}. Changing the input from {result.first!r} to {result.second!r} "
        f"changes it by {number(result.input_effect.mean, digits_for(result))}, on {result.pairs} pairs."
    )


def digits_for(result: Contrasted) -> int:
    """Return enough decimals for a metric on a small scale, such as a probability."""
    return int(np.clip(2 - np.floor(np.log10(abs(result.input_effect.mean) or 1)), 2, 5))


def _scan_document(result: Scan) -> Document:
    cells = []
    for site, row in zip(result.sites, result.cells, strict=True):
        cells += [(cell, site, column) for column, cell in zip(result.columns, row, strict=True) if cell]
    largest = sorted(cells, key=lambda item: -item[0].r)[:MAX_LISTED]
    rows = [
        [site, column, *effect_cells(cell, digits_for(result)), optional(cell.share, "z.0%")]
        for cell, site, column in largest
    ]
    header = ["Site", {"positions": "Position", "heads": "Head"}.get(result.over, "Part"), *EFFECT_TITLES, "Share"]
    kind = "estimated" if result.agreement else "measured"
    action = "patching" if result.edit == "patch" else "ablating"
    what = f"{action} one part's direct path" if result.to else f"{action} one part alone"
    caption = f"Each cell is the {kind} effect of {what}. Red is an increase, and blue a decrease."
    outcome = "patch recovers" if result.edit == "patch" else "ablation removes"
    remarks = [f"Share is the fraction of the gap between the two inputs that the {outcome}."]
    if result.shortlist:
        remarks.append(
            f"Only the {len(cells)} cells with the largest gradient estimates were measured. Others may still matter."
        )
    blocks: Blocks = [
        " ".join(_findings(result)),
        Paragraph(CAVEAT, "callout"),
        Chart("scan", partial(_figure, result), caption),
        Table(header, rows, 2, "Largest estimates" if result.agreement else "Largest effects"),
        *notes(remarks),
    ]
    return Document(f"Scan of {result.model} over {_parts_name(result)}", blocks)


def _findings(result: Scan) -> Iterator[str]:
    yield input_effect(result)
    if result.edit != "patch":
        values = " and ".join(map(repr, result.reference or ()))
        target = f"its mean over the scanned {values} inputs" if result.reference else "zero"
        yield f"Each part is set to {target}, and its effect is the change on the {result.first!r} inputs."
    if result.to:
        held = "heads" if result.through_mlps else "heads and MLPs"
        where = "the output" if result.to == ["output"] else listing(result.to)
        yield f"Each cell is one part's direct path to {where}, with all other {held} held fixed."
    if check := result.agreement:
        correlation = (
            ""
            if check.correlation is None
            else f" the correlation with the measured effects is {check.correlation:z.2f} and"
        )
        yield (
            f"These are gradient estimates, not measurements. On {len(check.measured)} cells that were also "
            f"patched,{correlation} the largest error is {check.largest_error:z.2f}. The intervals do not include that "
            "error."
        )


def _parts_name(result: Scan) -> str:
    return "MLPs" if result.over == "mlps" else result.over


def _figure(result: Scan) -> "Figure":
    means = np.array([[cell.mean if cell else np.nan for cell in row] for row in result.cells])
    largest = max(float(np.nanmax(abs(means))), 1e-9)  # The scale is symmetric, so that white is no effect.
    columns = list(map(printable, result.columns))
    with drawing(9, 2 + 0.27 * len(result.sites)) as figure:
        axes = heat_map(
            figure,
            means,
            result.sites,
            columns,
            f"change in {printable(result.metric)}",
            cmap="RdBu_r",
            vmin=-largest,
            vmax=largest,
        )
        question = "carry the effect" if result.edit == "patch" else f"matter under {result.edit} ablation"
        question += " directly" * bool(result.to)
        basis = f"estimated, {result.pairs} pairs" if result.agreement else f"{result.pairs} pairs"
        label = "" if result.over == "mlps" else result.over.removesuffix("s")
        axes.set(title=f"Which {_parts_name(result)} {question}? ({basis})", xlabel=label)
    return figure
