"""Figures of a card."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from claimcard.card.card import ClaimCard, PositionMap
from claimcard.core.text import printable
from claimcard.report.style import BLUE, GREY, PALE, VERMILION, drawing, heat_map


def intervals(axes: Axes, triples: Sequence[tuple[float, float, float]], colour: str, label: str) -> None:
    """A row for each (value, low, high)."""
    value, low, high = np.array(triples).T
    axes.hlines(range(len(value)), low, high, color=colour, linewidth=1.5)
    axes.plot(value, range(len(value)), "o", color=colour, label=label, markersize=5, clip_on=False)


def sites_figure(card: ClaimCard) -> Figure:
    """Decodability beside causal effect, across sites."""
    sites = list(card.sites)
    rows = range(len(card.sites))
    with drawing(8.5, 1.7 + 0.27 * len(sites)) as figure:
        left, right = figure.subplots(1, 2, sharey=True)
        left.axvline(0.5, color=GREY, linewidth=0.8)
        intervals(left, [(site.probe.auc, site.probe.low, site.probe.high) for site in sites], BLUE, "probe")
        shuffled = [site.probe.shuffled_auc for site in sites]
        left.plot(shuffled, rows, "x", color=GREY, label="shuffled labels")
        lowest = min(0.4, *shuffled, *(site.probe.low for site in sites))
        left.set(
            title="Is it decodable?", xlabel="held-out AUC", xlim=(lowest - 0.02, 1.02), ylim=(len(sites) - 0.5, -0.5)
        )
        left.set_yticks(rows, [printable(site.name) for site in sites])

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


def map_figure(found: PositionMap) -> Figure:
    """The effect of patching each region at each site."""
    effects = np.array(found.effects, dtype=float)
    with drawing(8.5, 2 + 0.27 * len(found.sites)) as figure:
        columns = [name.replace(" ", "\n") for name in found.regions]
        largest = max(float(np.nanmax(effects)), 0.2)
        axes = heat_map(
            figure, effects, found.sites, columns, "effect size R, in σ", cmap="Oranges", vmin=0, vmax=largest
        )
        axes.set_title(f"Where does the effect travel? ({found.pairs} pairs)")
    return figure


def groups_figure(card: ClaimCard) -> Figure:
    """The input effect in each group."""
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
