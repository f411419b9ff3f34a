"""Figures of a card's concept values and proxies. They are narrow, so that they can be read on a phone."""

import textwrap
from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from claimcard.card.card import ClaimCard
from claimcard.card.values import Interval, Proxy, Values
from claimcard.core.result import Panel
from claimcard.core.text import printable
from claimcard.report.style import BLUE, GREY, VERMILION, drawing

WIDTH = 4.4  # In inches. At 390 pixels, text keeps about its full size.
MOST_COLUMNS = 12
VALUES_CAPTION = (
    "Each dot is one value, and its line is the range that the examples leave open. A filled orange dot is shown to "
    "differ from the other values. The lines hold together 95% of the time."
)
CURVE_CAPTION = (
    "The bands are the range that the examples leave open, and hold at every point together 95% of the time. "
    "Nothing was measured between the dots, or beyond them."
)
PROXIES_CAPTION = (
    "How much of the gap goes away when one column is spread alike under every value of the concept. A filled orange "
    "dot is shown to be a proxy. This describes the model, and not what is fair."
)


def value_panels(card: ClaimCard) -> Iterator[Panel]:
    """The panels `values` and `proxies`, where the card has them."""
    if card.values and card.values.shape:
        yield Panel("values", curve_figure(card.values, card.concept), CURVE_CAPTION)
    elif card.values:
        yield Panel("values", values_figure(card.values), VALUES_CAPTION)
    if card.proxies:
        yield Panel("proxies", proxies_figure(card.proxies), PROXIES_CAPTION)


def values_figure(values: Values) -> Figure:
    """Each value's rate, beside its gap from the rest."""
    names = [_label(row.name) for row in values.rows]
    differs = [row.gap.excludes_zero for row in values.rows]
    with drawing(WIDTH, _height(names)) as figure:
        left, right = figure.subplots(1, 2, sharey=True)
        figure.suptitle(_title(values), x=0.02, ha="left", fontsize=11, fontweight="bold")
        left.axvline(values.rate, color=GREY, linewidth=0.8, linestyle="--")
        right.axvline(0, color=GREY, linewidth=0.8)
        _dots(left, [row.rate for row in values.rows], differs)
        _dots(right, [row.gap for row in values.rows], differs)
        left.set_yticks(range(len(names)), names)
        left.set_xlabel("rate" if values.decision else "mean output")
        right.set_xlabel("gap from the rest")
        right.tick_params(left=False)
        if values.decision:
            left.xaxis.set_major_formatter(lambda rate, _: f"{100 * rate:.3g}%")
            right.xaxis.set_major_formatter(lambda gap, _: f"{100 * gap:z.3g}")
            right.set_xlabel("gap, in points")
    return figure


def curve_figure(values: Values, concept: str) -> Figure:
    """A numeric concept: the rate along it, and below that the gap in the mean score, which shows finer changes."""
    places = [float(row.value) for row in values.rows]
    with drawing(WIDTH, 4.4) as figure:
        top, bottom = figure.subplots(2, 1, sharex=True)
        figure.suptitle(_title(values), x=0.02, ha="left", fontsize=11, fontweight="bold")
        _band(top, places, [row.rate for row in values.rows], BLUE)
        top.set_ylabel("rate" if values.decision else "mean output")
        if values.decision:
            top.yaxis.set_major_formatter(PercentFormatter(1))
        bottom.axhline(0, color=GREY, linewidth=0.8)
        _band(bottom, places, [row.score_gap for row in values.rows], VERMILION)
        bottom.set(xlabel=_label(concept, 40), ylabel="mean score,\nless the rest's")
        if values.turn is not None:
            top.axvline(values.turn, color=GREY, linewidth=0.8, linestyle="--")
            bottom.axvline(values.turn, color=GREY, linewidth=0.8, linestyle="--")
            bottom.set_title(f"It reverses at about {values.turn:.4g}", fontsize=10, fontweight="normal")
    return figure


def proxies_figure(proxies: Sequence[Proxy]) -> Figure:
    """The part of the gap that each column carries."""
    shown = proxies[:MOST_COLUMNS]
    names = [_label(proxy.column) for proxy in shown]
    shares = [Interval(value=proxy.share, low=proxy.low, high=proxy.high) for proxy in shown]
    with drawing(WIDTH, _height(names)) as figure:
        axes = figure.subplots()
        among = f" (top {len(shown)} of {len(proxies)})" if len(shown) < len(proxies) else ""
        figure.suptitle(f"Which columns carry the gap?{among}", x=0.02, ha="left", fontsize=11, fontweight="bold")
        axes.axvline(0, color=GREY, linewidth=0.8)
        _dots(axes, shares, [proxy.is_proxy for proxy in shown])
        axes.set_yticks(range(len(names)), names)
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.set_xlabel("part of the gap that goes away")
    return figure


def _dots(axes: Axes, intervals: Sequence[Interval], marked: Sequence[bool]) -> None:
    for row, (interval, is_marked) in enumerate(zip(intervals, marked, strict=True)):
        colour = VERMILION if is_marked else BLUE
        axes.hlines(row, interval.low, interval.high, color=colour, linewidth=1.5)
        axes.plot(interval.value, row, "o", color=colour, markersize=5, markerfacecolor=None if is_marked else "white")
    axes.set_ylim(len(intervals) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))


def _band(axes: Axes, places: Sequence[float], intervals: Sequence[Interval], colour: str) -> None:
    lows = [interval.low for interval in intervals]
    highs = [interval.high for interval in intervals]
    axes.fill_between(places, lows, highs, color=colour, alpha=0.2, linewidth=0)
    axes.plot(places, [interval.value for interval in intervals], "o-", color=colour, markersize=3)


def _title(values: Values) -> str:
    return _label(f"Who gets {values.decision}?", 42) if values.decision else "The mean output"


def _label(text: str, width: int = 16) -> str:
    return textwrap.fill(printable(text), width, max_lines=3, placeholder="…")


def _height(names: Sequence[str]) -> float:
    lines = max(name.count("\n") + 1 for name in names)
    return 1.2 + (0.08 + 0.15 * lines) * len(names)
