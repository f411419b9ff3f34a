"""What every figure shares: colours that colour-blind readers can tell apart, and text that stays text."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from claimcard.core.text import printable

# Okabe and Ito's palette.
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY = "#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9"
GREY, PALE = "#6b7280", "#e5e7eb"

STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "font.size": 10,
    "legend.fontsize": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "claimcard",
    "text.parse_math": False,
    "text.usetex": False,
}


def house_style() -> AbstractContextManager[None]:
    return matplotlib.rc_context(STYLE)


@contextmanager
def drawing(width: float, height: float) -> Iterator[Figure]:
    """A figure in the house style. It is not registered with pyplot, and changes none of the user's settings."""
    with house_style():
        yield Figure(figsize=(width, height), layout="constrained")


def encoded(figure: Figure, kind: str) -> bytes:
    """The figure as an `svg` or `png` file."""
    buffer = io.BytesIO()
    with house_style(), warnings.catch_warnings():
        # In an SVG the browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(buffer, format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else None)
    return buffer.getvalue()


def data_uri(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(encoded(figure, "svg")).decode()


def heat_map(
    figure: Figure, values: Any, rows: Sequence[str], columns: Sequence[str], label: str, **colours: Any
) -> Axes:
    """Cells with their values written in, where there is room. NaN leaves a cell blank."""
    axes = figure.subplots()
    mesh = axes.pcolormesh(values, edgecolors="white", **colours)
    for (row, column), value in np.ndenumerate(values) if len(columns) <= 16 else ():
        if not np.isnan(value):
            dark = np.dot(mesh.to_rgba(value)[:3], (0.3, 0.6, 0.1)) < 0.5
            axes.text(
                column + 0.5,
                row + 0.5,
                f"{value:z.2f}",
                ha="center",
                va="center",
                fontsize=8,
                color="white" if dark else "black",
            )
    slant: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    crowded = len(columns) * max(len(line) for name in columns for line in name.split("\n") or [""]) > 70
    axes.set_xticks(np.arange(len(columns)) + 0.5, columns, **(slant if crowded else {}))
    axes.set_yticks(np.arange(len(rows)) + 0.5, [printable(name) for name in rows])
    axes.set_ylim(len(rows), 0)
    figure.colorbar(mesh, label=label)
    return axes
