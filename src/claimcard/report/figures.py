"""Shared plotting code: the style, a colour-blind-safe palette, common plots, and a narrow layout for phones.

Labels are never parsed as maths, and remain text in an SVG. matplotlib is slow to import, so it is imported only when a
figure is drawn.
"""

import base64
import io
import os
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from claimcard.core.errors import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette.
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY = "#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9"
GREY, PALE = "#6b7280", "#e5e7eb"
COLOURS = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, "black")
MARKERS = "ox^+s"
ARROW = {"arrowstyle": "->", "color": GREY, "alpha": 0.45, "linewidth": 0.6}
MAX_LEGEND_ENTRIES = 12

NARROW_WIDTH = 3.8  # In inches: 365 pixels.
MAX_LEGIBLE_WIDTH = 4.6  # A figure up to this wide is legible on a phone without a new layout.
MAX_LABEL_CHARS = 18
TITLE_WRAP_CHARS = 26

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


def _style_context() -> AbstractContextManager[None]:
    import matplotlib

    return matplotlib.rc_context(STYLE)


@contextmanager
def drawing(width: float, height: float) -> Iterator["Figure"]:
    """Yield a figure in claimcard's style. It is not registered with pyplot, and global settings are unchanged."""
    from matplotlib.figure import Figure

    with _style_context():
        yield Figure(figsize=(width, height), layout="constrained")


def encoded(figure: "Figure", kind: str) -> bytes:
    """Return the figure as the bytes of an `svg` or `png` file."""
    buffer = io.BytesIO()
    with _style_context(), warnings.catch_warnings():
        # In an SVG the browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(buffer, format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else None)
    return buffer.getvalue()


def data_uri(figure: "Figure") -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(encoded(figure, "svg")).decode()


def heat_map(
    figure: "Figure", values: Any, rows: Sequence[str], columns: Sequence[str], label: str, **colours: Any
) -> "Axes":
    """Draw a heat map, with the values written in the cells if there is room. NaN leaves a cell blank."""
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


def intervals(axes: "Axes", triples: Sequence[tuple[float, float, float]], colour: str, label: str) -> None:
    """Draw a horizontal interval for each (value, low, high)."""
    value, low, high = np.array(triples).T
    axes.hlines(range(len(value)), low, high, color=colour, linewidth=1.5)
    axes.plot(value, range(len(value)), "o", color=colour, label=label, markersize=5, clip_on=False)


def name_rows(axes: "Axes", names: Sequence[str]) -> None:
    """Label the rows from the top down."""
    axes.set_yticks(range(len(names)), [printable(name) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)


def scatter(axes: "Axes", points: Any, values: Sequence[str]) -> None:
    """Draw points with a marker and a colour for each value. They are rasterised, to keep the page small."""
    coordinates = np.reshape(points, (-1, 2))
    labels = np.array(values)
    for value, colour, marker in zip(sorted(set(values)), cycle(COLOURS), cycle(MARKERS), strict=False):
        style: Any = {"color": colour, "marker": marker, "s": 9, "alpha": 0.7, "linewidths": 0.8 * (marker in "x+")}
        # A label that starts with an underscore would be left out of the legend, hence the space.
        axes.scatter(*coordinates[labels == value].T, label=f" {printable(value)[:30]}", rasterized=True, **style)
    axes.set(xticks=[], yticks=[])


def scatter_legend(axes: "Axes") -> None:
    handles, names = axes.get_legend_handles_labels()
    if len(names) <= MAX_LEGEND_ENTRIES and axes.figure:
        axes.figure.legend(handles, names, loc="outside lower center", ncols=6, markerscale=1.8, handletextpad=0)


def scatter_pairs(axes: "Axes", points: Any, values: Sequence[str], paired: bool) -> None:
    """Draw a scatter plot. If `paired`, consecutive points form pairs, and each pair is joined by an arrow."""
    coordinates = np.reshape(points, (-1, 2))
    scatter(axes, coordinates, values)
    if paired:
        for start, end in coordinates.reshape(-1, 2, 2):
            axes.annotate("", end, start, arrowprops=ARROW)
    axes.set(xlabel="along the candidate", ylabel="the largest other direction")


def narrow_uri(figure: "Figure") -> str | None:
    """Lay the figure out for a phone and return its data URI, or None if it is narrow enough already.

    Unlike scaling, this preserves the text size. It modifies the figure, so render the wide version first.
    """
    if figure.get_figwidth() <= MAX_LEGIBLE_WIDTH:
        return None
    with _style_context():
        _make_narrow(figure)
    return data_uri(figure)


def _make_narrow(figure: "Figure") -> None:
    panels = [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]
    is_heat_map = len(panels) < len(figure.axes)
    height = figure.get_figheight()
    if len(panels) > 1 and not is_heat_map:
        height = _stack_panels(figure, panels)
    for axes in panels:
        _shorten_row_labels(axes)
        axes.set_title(textwrap.fill(axes.get_title("left"), TITLE_WRAP_CHARS), loc="left")
        axes.set_xlabel(textwrap.fill(axes.get_xlabel(), TITLE_WRAP_CHARS + 4))
        if is_heat_map:
            _narrow_heat_map(axes)
    for bar in figure.axes:
        if bar not in panels and any(axes.texts for axes in panels):
            bar.set_visible(False)  # The cells already show their values.
    for legend in list(figure.legends):
        names = [text.get_text() for text in legend.get_texts()]
        legend.remove()
        figure.legend(
            list(filter(None, legend.legend_handles)), names, loc="outside lower center", ncols=2, columnspacing=1
        )
        height += 0.1 * len(names)
    figure.set_size_inches(NARROW_WIDTH, height + 0.2)


def _stack_panels(figure: "Figure", panels: list["Axes"]) -> float:
    """Stack side-by-side panels vertically, and return the height that they need."""
    layout = panels[0].get_gridspec()
    rows = layout.nrows if layout else 1
    column = figure.add_gridspec(len(panels), 1)
    for index, axes in enumerate(panels):
        axes.set_subplotspec(column[index])
        axes.tick_params(labelleft=True, labelbottom=True)
    return max(figure.get_figheight() / rows - 0.4, 1.5) * len(panels)


def _shorten_row_labels(axes: "Axes") -> None:
    """Shorten long row labels, such as site names, by removing their common prefix."""
    names = [label.get_text() for label in axes.get_yticklabels()]
    if max(map(len, names), default=0) <= MAX_LABEL_CHARS:
        return
    shared = os.path.commonprefix(names)  # noqa: RUF071
    spare = max(map(len, names)) - MAX_LABEL_CHARS + 1
    start = min(shared.find(".", spare - 1) + 1 or len(shared), shared.rfind(".") + 1)
    shortened = []
    for name in names:
        name = "…" + name[start:] if start else name
        shortened.append(name if len(name) <= MAX_LABEL_CHARS else f"{name[:6]}…{name[7 - MAX_LABEL_CHARS :]}")
    axes.set_yticks(axes.get_yticks(), shortened)


def _narrow_heat_map(axes: "Axes") -> None:
    names = [label.get_text().replace("\n", " ") for label in axes.get_xticklabels()]
    axes.set_xticks(axes.get_xticks(), names, rotation=90, ha="center", rotation_mode="default")
    if len(names) > 6:
        for number in list(axes.texts):
            number.remove()
