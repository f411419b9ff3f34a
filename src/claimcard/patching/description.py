"""The report of an activation patching scan."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from claimcard.core.errors import listing
from claimcard.core.text import printable
from claimcard.patching.records import Cell, Contrasted, Scan
from claimcard.report.document import Blocks, Chart, Document, Paragraph, Table, notes
from claimcard.report.formatting import number, optional, span
from claimcard.report.style import drawing, heat_map

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
