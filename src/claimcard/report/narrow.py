"""A figure laid out again for a phone. Its text keeps its size, where shrinking the whole would not."""

import os
import textwrap
from typing import TYPE_CHECKING

from claimcard.report.style import data_uri, house_style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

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
