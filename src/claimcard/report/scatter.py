"""Points coloured by value, and arrows between partners."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from claimcard.core.text import printable
from claimcard.report.style import BLUE, GREEN, GREY, ORANGE, PURPLE, SKY, VERMILION

COLOURS = (BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY, "black")
MARKERS = "ox^+s"
ARROW = {"arrowstyle": "->", "color": GREY, "alpha": 0.45, "linewidth": 0.6}
MOST_IN_LEGEND = 12


def scatter(axes: Axes, points: Any, values: Sequence[str]) -> None:
    """Shape and colour both follow the value. The points are drawn as pixels, which keeps a page small."""
    places = np.reshape(points, (-1, 2))
    named = np.array(values)
    for value, colour, marker in zip(sorted(set(values)), cycle(COLOURS), cycle(MARKERS), strict=False):
        style: Any = {"color": colour, "marker": marker, "s": 9, "alpha": 0.7, "linewidths": 0.8 * (marker in "x+")}
        # A label that starts with an underscore would be left out of the legend, hence the space.
        axes.scatter(*places[named == value].T, label=f" {printable(value)[:30]}", rasterized=True, **style)
    axes.set(xticks=[], yticks=[])


def legend(axes: Axes) -> None:
    handles, names = axes.get_legend_handles_labels()
    if len(names) <= MOST_IN_LEGEND and axes.figure:
        axes.figure.legend(handles, names, loc="outside lower center", ncols=6, markerscale=1.8, handletextpad=0)


def along(axes: Axes, points: Any, values: Sequence[str], paired: bool) -> None:
    """Points that alternate between an example and its partner get an arrow for each pair."""
    places = np.reshape(points, (-1, 2))
    scatter(axes, places, values)
    if paired:
        for start, end in places.reshape(-1, 2, 2):
            axes.annotate("", end, start, arrowprops=ARROW)
    axes.set(xlabel="along the candidate", ylabel="the largest other direction")
