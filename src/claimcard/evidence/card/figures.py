"""A card's figures, each with a caption that says what it shows and what its limits are."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from claimcard.core.errors import printable
from claimcard.evidence.card.card import ClaimCard, PositionMap
from claimcard.evidence.card.findings import Finding, Profile
from claimcard.evidence.card.tables import Interval, Proxy, Values
from claimcard.report.document import Chart
from claimcard.report.figures import (
    BLUE,
    GREY,
    PALE,
    VERMILION,
    drawing,
    heat_map,
    intervals,
    name_rows,
    scatter,
    scatter_legend,
    scatter_pairs,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


WIDTH = 7
NARROW = 4.4  # In inches. On a 390-pixel screen, text stays at about its full size.
MAX_PROXY_COLUMNS = 12
CAPTIONS = {
    "values": "Each dot is one value. A filled orange dot differs significantly from the other values. Lines are "
    "simultaneous 95% intervals.",
    "curve": "The bands are simultaneous 95% intervals. Nothing was measured between the dots, or beyond them.",
    "proxies": "How much of the gap goes away when one column has the same distribution under every value of the "
    "concept. A filled orange dot is a proxy. This describes the model, not what is fair.",
    "sites": "A probe shows that the concept can be decoded at a site, and the effect shows whether the model uses it "
    "there. Lines are 95% intervals. Neither says anything about sites that were not audited.",
    "map": "Each cell is the effect of patching one region at one site, so dark cells are where the concept's effect "
    "travels. The map is based on a few pairs, has no intervals, and cannot show regions that act only together.",
    "projection": "Held-out examples at the candidate's site, with an arrow from each to its partner if it has "
    "one. Parallel arrows mean one shared direction. A picture shows where to look, and cannot show use.",
    "controls": "A good candidate lies at 100% with a small miss, far from its controls. That does not "
    "make it the only such subspace. A control with a smaller miss still loses if it carries other differences too.",
    "dose": "A real mechanism responds gradually to the dose. Outside the shaded range the edits are larger than "
    "real changes, and show nothing about real inputs.",
    "specificity": "Grey bars are the edit's side effects, beyond those of a real change of the concept. Side effects "
    "that are not listed were not tested.",
    "rescue": "If restoring the candidate at a later site recovers the output, the effect passes through it. This "
    "cannot show which components in between carry the effect.",
    "reachability": "If the curves overlap, edited activations are as close to real ones as real ones are to each "
    "other. That does not prove that some input would produce them.",
    "groups": "The effect of changing the concept in the input, with 95% intervals, in each group. It cannot show "
    "differences between groups that were not named.",
}


def card_charts(card: ClaimCard) -> dict[str, Chart]:
    """Return the card's charts by name. Drawing takes seconds, so a report includes them only on request."""
    charts = []
    if card.values and card.values.shape:
        charts.append(Chart("values", partial(_curve, card.values, card.concept), CAPTIONS["curve"]))
    elif card.values:
        charts.append(_chart("values", _values, card.values))
    if card.proxies:
        charts.append(_chart("proxies", _proxies, card.proxies))
    if card.sites:
        charts.append(_chart("sites", _sites, card))
    if card.position_map:
        charts.append(_chart("map", _map, card.position_map))
    if card.profile:
        charts += profile_charts(card.profile)
    if any(group.mean is not None for group in card.breakdown):
        charts.append(_chart("groups", _groups, card))
    return {chart.name: replace(chart, on_request=True) for chart in charts}


def profile_charts(profile: Profile) -> Iterator[Chart]:
    if "along" in profile["projection"].figures:
        yield _chart("projection", _projection, profile["projection"])
    for draw in (_controls, _dose, _specificity, _rescue, _reachability):
        test = draw.__name__.removeprefix("_")
        if profile[test].status != "not run":
            yield _chart(test, draw, profile[test])


def _chart(name: str, draw: Callable[..., "Figure"], data: object) -> Chart:
    return Chart(name, partial(draw, data), CAPTIONS[name])


def _sites(card: ClaimCard) -> "Figure":
    """Plot decodability and causal effect at each site."""
    sites = list(card.sites)
    rows = range(len(card.sites))
    with drawing(8.5, 1.7 + 0.27 * len(sites)) as figure:
        left, right = figure.subplots(1, 2, sharey=True)
        left.axvline(0.5, color=GREY, linewidth=0.8)
        intervals(left, [(site.probe.auc, site.probe.low, site.probe.high) for site in sites], BLUE, "probe")
        shuffled = [site.probe.shuffled_auc for site in sites]
        left.plot(shuffled, rows, "x", color=GREY, label="shuffled labels")
        lowest = min(0.4, *shuffled, *(site.probe.low for site in sites))
        left.set(title="Is it decodable?", xlabel="held-out AUC", xlim=(lowest - 0.02, 1.02))
        name_rows(left, [site.name for site in sites])

        margin = card.margins.in_sigmas(card.input_effect.sigma)[1]
        right.axvspan(0, margin, color=PALE, label="inside the margin")
        sizes = [site.effect.logit.r for site in sites]
        intervals(right, [(size.value, size.low, size.high) for size in sizes], VERMILION, "change at the site")
        right.axvline(card.input_effect.r, color="black", linestyle="--", linewidth=1, label="change in the input")
        largest = max(card.input_effect.r, *(size.value for size in sizes), margin)
        widest = min(max(size.high for size in sizes), 2 * largest)
        right.set(title="Is it used?", xlabel="effect size R, in σ", xlim=(0, 1.15 * max(largest, widest)))
        right.tick_params(left=False)
        figure.legend(loc="outside lower center", ncols=5, handletextpad=0.4, columnspacing=1.2)
    return figure


def _map(position_map: PositionMap) -> "Figure":
    """Plot the effect of patching each region at each site."""
    effects = np.array(position_map.effects, dtype=float)
    with drawing(8.5, 2 + 0.27 * len(position_map.sites)) as figure:
        columns = [name.replace(" ", "\n") for name in position_map.regions]
        largest = max(float(np.nanmax(effects)), 0.2)
        axes = heat_map(
            figure, effects, position_map.sites, columns, "effect size R, in σ", cmap="Oranges", vmin=0, vmax=largest
        )
        axes.set_title(f"Where does the effect travel? ({position_map.pairs} pairs)")
    return figure


def _groups(card: ClaimCard) -> "Figure":
    """Plot the input effect in each group."""
    effect = card.input_effect
    shown = [
        (printable(f"{g.column} = {g.value}"), (g.mean, g.low, g.high))
        for g in card.breakdown
        if g.mean is not None and g.low is not None and g.high is not None
    ]
    with drawing(7, 1.5 + 0.25 * len(shown)) as figure:
        axes = figure.subplots()
        margin = card.margins.in_sigmas(effect.sigma)[0] * effect.sigma
        axes.axvspan(-margin, margin, color=PALE, label="inside the margin")
        axes.axvline(effect.mean, color="black", linestyle="--", linewidth=1, label="all examples")
        intervals(axes, [bounds for _, bounds in shown], VERMILION, "the group")
        axes.set_yticks(range(len(shown)), [name if len(name) < 48 else name[:46] + "…" for name, _ in shown])
        axes.set(title="Does it differ by group?", xlabel="change of the output", ylim=(len(shown) - 0.5, -0.5))
        figure.legend(loc="outside lower center", ncols=3)
    return figure


def _dots(axes: "Axes", intervals: Sequence[Interval], marked: Sequence[bool]) -> None:
    for row, (interval, is_marked) in enumerate(zip(intervals, marked, strict=True)):
        colour = VERMILION if is_marked else BLUE
        axes.hlines(row, interval.low, interval.high, color=colour, linewidth=1.5)
        axes.plot(interval.value, row, "o", color=colour, markersize=5, markerfacecolor=None if is_marked else "white")
    axes.set_ylim(len(intervals) - 0.5, -0.5)
    axes.locator_params("x", nbins=3, steps=[1, 2, 5, 10])


def _band(axes: "Axes", positions: Sequence[float], intervals: Sequence[Interval], colour: str) -> None:
    lows = [interval.low for interval in intervals]
    highs = [interval.high for interval in intervals]
    axes.fill_between(positions, lows, highs, color=colour, alpha=0.2, linewidth=0)
    axes.plot(positions, [interval.value for interval in intervals], "o-", color=colour, markersize=3)


def _title(values: Values) -> str:
    return _label(f"Who gets {values.decision}?", 42) if values.decision else "The mean output"


def _label(text: str, width: int = 16) -> str:
    return textwrap.fill(printable(text), width, max_lines=3, placeholder="…")


def _height(names: Sequence[str]) -> float:
    lines = max(name.count("\n") + 1 for name in names)
    return 1.2 + (0.08 + 0.15 * lines) * len(names)


def _values(values: Values) -> "Figure":
    """Plot each value's rate and its gap from the other values."""
    names = [_label(row.name) for row in values.rows]
    differs = [row.gap.excludes_zero for row in values.rows]
    with drawing(NARROW, _height(names)) as figure:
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


def _curve(values: Values, concept: str) -> "Figure":
    """Plot the rate against a numeric concept, and below it the gap in mean score, which shows smaller changes."""
    positions = [float(row.value) for row in values.rows]
    with drawing(NARROW, 4.4) as figure:
        top, bottom = figure.subplots(2, 1, sharex=True)
        figure.suptitle(_title(values), x=0.02, ha="left", fontsize=11, fontweight="bold")
        _band(top, positions, [row.rate for row in values.rows], BLUE)
        top.set_ylabel("rate" if values.decision else "mean output")
        if values.decision:
            top.yaxis.set_major_formatter(lambda rate, _: f"{100 * rate:.3g}%")
        bottom.axhline(0, color=GREY, linewidth=0.8)
        _band(bottom, positions, [row.score_gap for row in values.rows], VERMILION)
        bottom.set(xlabel=_label(concept, 40), ylabel="mean score,\nminus the rest's")
        if values.turn is not None:
            top.axvline(values.turn, color=GREY, linewidth=0.8, linestyle="--")
            bottom.axvline(values.turn, color=GREY, linewidth=0.8, linestyle="--")
            bottom.set_title(f"It reverses at about {values.turn:.4g}", fontsize=10, fontweight="normal")
    return figure


def _proxies(proxies: Sequence[Proxy]) -> "Figure":
    """Plot the share of the gap that each column explains."""
    shown = proxies[:MAX_PROXY_COLUMNS]
    names = [_label(proxy.column) for proxy in shown]
    shares = [Interval(value=proxy.share, low=proxy.low, high=proxy.high) for proxy in shown]
    with drawing(NARROW, _height(names)) as figure:
        axes = figure.subplots()
        among = f" (top {len(shown)} of {len(proxies)})" if len(shown) < len(proxies) else ""
        figure.suptitle(f"Which columns explain the gap?{among}", x=0.02, ha="left", fontsize=11, fontweight="bold")
        axes.axvline(0, color=GREY, linewidth=0.8)
        _dots(axes, shares, [proxy.is_proxy for proxy in shown])
        axes.set_yticks(range(len(names)), names)
        axes.xaxis.set_major_formatter("{x:z.0%}")
        axes.set_xlabel("share of the gap explained")
    return figure


def _bars(title: str, label: str, names: list[str], values: list[float], colours: list[str], mark: float) -> "Figure":
    with drawing(WIDTH, 1.3 + 0.3 * len(names)) as figure:
        axes = figure.subplots()
        axes.bar_label(axes.barh(range(len(names)), values, color=colours, height=0.6), fmt="{:z.2f}", padding=3)
        axes.axvline(mark, color="black", linestyle="--", linewidth=1, label="pass mark")
        name_rows(axes, names)
        axes.set(title=title, xlabel=label)
        axes.margins(x=0.12)
        figure.legend(loc="outside upper right")
    return figure


def _controls(finding: Finding) -> "Figure":
    with drawing(WIDTH, 2.8) as figure:
        axes = figure.subplots()
        axes.axvline(100, color=GREY, linestyle="--", linewidth=0.8)
        shares, misses = (100 * np.array(finding[name]) for name in ("control_shares", "control_misses"))
        axes.plot(shares, misses, "x", color=GREY, label="its controls")
        own = 100 * finding["share"], 100 * finding["miss"]
        axes.plot(*own, "o", color=VERMILION, markersize=8, label="the candidate", clip_on=False)
        axes.set(
            title="Does it beat its controls?", xlabel="share of the site's effect, %", ylabel="miss, pair by pair, %"
        )
        axes.set_ylim(bottom=0)
        axes.legend(loc="lower left")
    return figure


def _dose(finding: Finding) -> "Figure":
    with drawing(WIDTH, 2.8) as figure:
        axes = figure.subplots()
        axes.axvspan(0, 1, color=PALE, label="the natural range")
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.plot(finding["doses"], finding["response"], "o-", color=VERMILION)
        axes.set(title="Is the response graded?", xlabel="dose, as a multiple of a real change", ylabel="effect, in σ")
        axes.legend()
    return figure


def _specificity(finding: Finding) -> "Figure":
    names = ["the target", *finding["off_target"]]
    values = [finding["effect"], *finding["off_target_effects"]]
    colours = [VERMILION] + [GREY] * (len(names) - 1)
    return _bars("Is it specific?", "effect, in σ", names, values, colours, finding["effect"] / 2)


def _rescue(finding: Finding) -> "Figure":
    colours = [BLUE] * len(finding["sites"])
    return _bars(
        "Can it be rescued?", "share of the output recovered", finding["sites"], finding["returned"], colours, 0.5
    )


def _reachability(finding: Finding) -> "Figure":
    with drawing(WIDTH, 2.8) as figure:
        axes = figure.subplots()
        for name, colour, line in (("real", BLUE, "-"), ("edited", VERMILION, "--")):
            distances = finding[f"{name}_percentiles"]
            axes.plot(distances, np.linspace(0, 100, len(distances)), line, color=colour, label=f"{name} activations")
        axes.axvline(finding["limit"], color="black", linestyle=":", linewidth=1, label="95% of real activations")
        axes.set(
            title="Are the edited activations realistic?",
            xlabel="distance to the nearest real activation",
            ylabel="% within",
        )
        axes.legend(loc="lower right")
    return figure


def _projection(finding: Finding) -> "Figure":
    with drawing(8.5, 3.6) as figure:
        left, right = figure.subplots(1, 2)
        scatter(left, finding["components"], finding["values"])
        result_title = f"Is it visible? AUC {finding['auc']:.2f}, shuffled {finding['shuffled_auc']:.2f}"
        is_own = finding.figures.get("own")  # A user's candidate is tested along its own direction.
        left.set(
            title="Examples at the site" if is_own else result_title,
            xlabel="first principal component",
            ylabel="second",
        )
        scatter_pairs(right, finding["along"], finding["values"], finding["paired"])
        right.set_title(result_title if is_own else "Examples along the candidate")
        scatter_legend(left)
    return figure
