"""Figures of searches, scans, feature rankings and steering."""

import numpy as np
from matplotlib.figure import Figure

from claimcard.abstraction.records import AlignmentSearch
from claimcard.core.text import printable
from claimcard.patching.records import Scan
from claimcard.report.figures import intervals
from claimcard.report.style import BLUE, GREY, PALE, VERMILION, drawing, heat_map
from claimcard.sae.records import FeatureRanking
from claimcard.steering.records import SteeringSweep


def ranks(found: AlignmentSearch) -> Figure:
    with drawing(7, 3.6) as figure:
        axes = figure.subplots()
        places = range(len(found.ranks))
        for agreements, label, colour, marker in (
            ([rank.found for rank in found.ranks], "the variable", VERMILION, "o"),
            ([rank.arbitrary for rank in found.ranks], "arbitrary answers", GREY, "x"),
        ):
            value, low, high = np.transpose([(each.accuracy, each.low, each.high) for each in agreements])
            axes.plot(places, value, color=colour, marker=marker, label=label)
            axes.vlines(places, low, high, color=colour)
        axes.axhline(found.whole_site.accuracy, color=BLUE, linestyle="--", label="the whole site")
        axes.axhline(found.whole_site.unedited, color="black", linestyle=":", label="no edit")
        axes.set_xticks(places, [str(rank.rank) for rank in found.ranks])
        axes.set(
            title="How many dimensions does it take?", xlabel="rank", ylabel="interchange accuracy", ylim=(0, 1.03)
        )
        figure.legend(loc="outside lower center", ncols=4)
    return figure


def scan(found: Scan) -> Figure:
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
        axes.set(title=f"Which {parts_of(found)} {question}? ({basis})", xlabel=label)
    return figure


def parts_of(found: Scan) -> str:
    return "MLPs" if found.over == "mlps" else found.over


def features(found: FeatureRanking) -> Figure:
    rows = range(len(found.features))
    with drawing(8, 1.6 + 0.22 * len(rows)) as figure:
        left, right = figure.subplots(1, 2, sharey=True)
        left.plot([feature.auc for feature in found.features], rows, "o", color=BLUE)
        left.set(title="Is it decodable?", xlabel="held-out AUC", xlim=(0.48, 1.02), ylim=(len(rows) - 0.5, -0.5))
        left.set_yticks(rows, [f"feature {feature.index}" for feature in found.features])
        right.axvline(0, color=PALE)
        intervals(
            right, [(f.effect.mean, f.effect.low, f.effect.high) for f in found.features], VERMILION, "the feature"
        )
        right.axvline(found.site_effect.mean, color="black", linestyle="--", linewidth=1, label="the whole site")
        right.set(title="Is it used?", xlabel="change of the output")
        figure.legend(loc="outside lower center", ncols=2)
    return figure


def steering(found: SteeringSweep) -> Figure:
    dose, target, low, high, kl, distance = np.array(
        [[d.dose, d.target, d.low, d.high, d.kl, d.distance] for d in found.doses]
    ).T
    with drawing(9, 3.2) as figure:
        aim, side, far = figure.subplots(1, 3)
        aim.fill_between(dose, low, high, color=PALE)
        aim.plot(dose, target, "o-", color=VERMILION)
        aim.set(title="Target", xlabel="dose", ylabel=f"change, in {found.unit}")
        side.plot(dose, kl, "o-", color=GREY)
        side.set(title="Side effects", xlabel="dose", ylabel="KL on unrelated prompts")
        far.axhspan(0, found.limit, color=PALE)
        far.plot(dose, distance, "o-", color=BLUE)
        far.set(title="Reachability", xlabel="dose", ylabel="distance from a real state", ylim=(0, None))
    return figure
