"""What every figure shares: colours that colour-blind readers can tell apart, and text that stays text.

matplotlib is slow to import, so it is imported only when a figure is drawn.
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
MOST_IN_LEGEND = 12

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
    import matplotlib

    return matplotlib.rc_context(STYLE)


@contextmanager
def drawing(width: float, height: float) -> Iterator["Figure"]:
    """A figure in the house style. It is not registered with pyplot, and changes none of the user's settings."""
    from matplotlib.figure import Figure

    with house_style():
        yield Figure(figsize=(width, height), layout="constrained")


def encoded(figure: "Figure", kind: str) -> bytes:
    """The figure as an `svg` or `png` file."""
    buffer = io.BytesIO()
    with house_style(), warnings.catch_warnings():
        # In an SVG the browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(buffer, format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else None)
    return buffer.getvalue()


def data_uri(figure: "Figure") -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(encoded(figure, "svg")).decode()


def heat_map(
    figure: "Figure", values: Any, rows: Sequence[str], columns: Sequence[str], label: str, **colours: Any
) -> "Axes":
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


def intervals(axes: "Axes", triples: Sequence[tuple[float, float, float]], colour: str, label: str) -> None:
    """A row for each (value, low, high)."""
    value, low, high = np.array(triples).T
    axes.hlines(range(len(value)), low, high, color=colour, linewidth=1.5)
    axes.plot(value, range(len(value)), "o", color=colour, label=label, markersize=5, clip_on=False)


def name_rows(axes: "Axes", names: Sequence[str]) -> None:
    """Label the rows from the top down."""
    axes.set_yticks(range(len(names)), [printable(name) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)


def scatter(axes: "Axes", points: Any, values: Sequence[str]) -> None:
    """Shape and colour both follow the value. The points are drawn as pixels, which keeps a page small."""
    places = np.reshape(points, (-1, 2))
    named = np.array(values)
    for value, colour, marker in zip(sorted(set(values)), cycle(COLOURS), cycle(MARKERS), strict=False):
        style: Any = {"color": colour, "marker": marker, "s": 9, "alpha": 0.7, "linewidths": 0.8 * (marker in "x+")}
        # A label that starts with an underscore would be left out of the legend, hence the space.
        axes.scatter(*places[named == value].T, label=f" {printable(value)[:30]}", rasterized=True, **style)
    axes.set(xticks=[], yticks=[])


def scatter_legend(axes: "Axes") -> None:
    handles, names = axes.get_legend_handles_labels()
    if len(names) <= MOST_IN_LEGEND and axes.figure:
        axes.figure.legend(handles, names, loc="outside lower center", ncols=6, markerscale=1.8, handletextpad=0)


def scatter_pairs(axes: "Axes", points: Any, values: Sequence[str], paired: bool) -> None:
    """Points that alternate between an example and its partner get an arrow for each pair."""
    places = np.reshape(points, (-1, 2))
    scatter(axes, places, values)
    if paired:
        for start, end in places.reshape(-1, 2, 2):
            axes.annotate("", end, start, arrowprops=ARROW)
    axes.set(xlabel="along the candidate", ylabel="the largest other direction")


# MERGED: A figure laid out again for a phone. Its text keeps its size, where shrinking the whole would not.


WIDTH = 3.8  # In inches: 365 pixels.
FITS = 4.6  # A figure up to this wide is legible as it is.
LABEL_LETTERS = 18
TITLE_LETTERS = 26


def narrow_uri(figure: "Figure") -> str | None:
    """The narrow form, or None if it needs none. This changes the figure, so draw the wide form first."""
    if figure.get_figwidth() <= FITS:
        return None
    with house_style():
        narrow(figure)
    return data_uri(figure)


def narrow(figure: "Figure") -> None:
    panels = [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]
    is_heat_map = len(panels) < len(figure.axes)
    height = figure.get_figheight()
    if len(panels) > 1 and not is_heat_map:
        height = _stack(figure, panels)
    for axes in panels:
        _shorten_rows(axes)
        axes.set_title(textwrap.fill(axes.get_title("left"), TITLE_LETTERS), loc="left")
        axes.set_xlabel(textwrap.fill(axes.get_xlabel(), TITLE_LETTERS + 4))
        if is_heat_map:
            _slim_heat_map(axes)
    for bar in figure.axes:
        if bar not in panels and any(axes.texts for axes in panels):
            bar.set_visible(False)  # The cells carry their numbers.
    for legend in list(figure.legends):
        names = [text.get_text() for text in legend.get_texts()]
        legend.remove()
        figure.legend(
            list(filter(None, legend.legend_handles)), names, loc="outside lower center", ncols=2, columnspacing=1
        )
        height += 0.1 * len(names)
    figure.set_size_inches(WIDTH, height + 0.2)


def _stack(figure: "Figure", panels: list["Axes"]) -> float:
    """Put panels that stood side by side one above another. Gives the height that they need."""
    layout = panels[0].get_gridspec()
    rows = layout.nrows if layout else 1
    column = figure.add_gridspec(len(panels), 1)
    for index, axes in enumerate(panels):
        axes.set_subplotspec(column[index])
        axes.tick_params(labelleft=True, labelbottom=True)
    return max(figure.get_figheight() / rows - 0.4, 1.5) * len(panels)


def _shorten_rows(axes: "Axes") -> None:
    """Long names, such as those of sites, lose the start that they share."""
    names = [label.get_text() for label in axes.get_yticklabels()]
    if max(map(len, names), default=0) <= LABEL_LETTERS:
        return
    shared = os.path.commonprefix(names)  # noqa: RUF071
    spare = max(map(len, names)) - LABEL_LETTERS + 1
    start = min(shared.find(".", spare - 1) + 1 or len(shared), shared.rfind(".") + 1)
    shortened = []
    for name in names:
        name = "…" + name[start:] if start else name
        shortened.append(name if len(name) <= LABEL_LETTERS else f"{name[:6]}…{name[7 - LABEL_LETTERS :]}")
    axes.set_yticks(axes.get_yticks(), shortened)


def _slim_heat_map(axes: "Axes") -> None:
    names = [label.get_text().replace("\n", " ") for label in axes.get_xticklabels()]
    axes.set_xticks(axes.get_xticks(), names, rotation=90, ha="center", rotation_mode="default")
    if len(names) > 6:
        for number in list(axes.texts):
            number.remove()
