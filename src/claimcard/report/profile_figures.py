"""Figures of a candidate's tests. Each takes that test's finding."""

import numpy as np
from matplotlib.figure import Figure

from claimcard.card.findings import Finding
from claimcard.core.text import printable
from claimcard.report import scatter
from claimcard.report.style import BLUE, GREY, PALE, VERMILION, drawing

WIDTH = 7


def controls(found: Finding) -> Figure:
    with drawing(WIDTH, 2.8) as figure:
        axes = figure.subplots()
        axes.axvline(100, color=GREY, linestyle="--", linewidth=0.8)
        shares, misses = (100 * np.array(found[name]) for name in ("control_shares", "control_misses"))
        axes.plot(shares, misses, "x", color=GREY, label="its controls")
        axes.plot(
            100 * found["share"],
            100 * found["miss"],
            "o",
            color=VERMILION,
            markersize=8,
            label="the candidate",
            clip_on=False,
        )
        axes.set(
            title="Does it beat its controls?", xlabel="share of the site's effect, %", ylabel="miss, pair by pair, %"
        )
        axes.set_ylim(bottom=0)
        axes.legend(loc="lower left")
    return figure


def dose(found: Finding) -> Figure:
    with drawing(WIDTH, 2.8) as figure:
        axes = figure.subplots()
        axes.axvspan(0, 1, color=PALE, label="the natural range")
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.plot(found["doses"], found["response"], "o-", color=VERMILION)
        axes.set(title="Is the response graded?", xlabel="dose, as a multiple of a real change", ylabel="effect, in σ")
        axes.legend()
    return figure


def _bars(title: str, label: str, names: list[str], values: list[float], colours: list[str], mark: float) -> Figure:
    with drawing(WIDTH, 1.3 + 0.3 * len(names)) as figure:
        axes = figure.subplots()
        axes.bar_label(axes.barh(range(len(names)), values, color=colours, height=0.6), fmt="{:z.2f}", padding=3)
        axes.axvline(mark, color="black", linestyle="--", linewidth=1, label="pass mark")
        axes.set_yticks(range(len(names)), [printable(name) for name in names])
        axes.set(title=title, xlabel=label, ylim=(len(names) - 0.5, -0.5))
        axes.margins(x=0.12)
        figure.legend(loc="outside upper right")
    return figure


def specificity(found: Finding) -> Figure:
    names = ["the target", *found["off_target"]]
    values = [found["effect"], *found["off_target_effects"]]
    colours = [VERMILION] + [GREY] * (len(names) - 1)
    return _bars("Is it specific?", "effect, in σ", names, values, colours, found["effect"] / 2)


def rescue(found: Finding) -> Figure:
    colours = [BLUE] * len(found["sites"])
    return _bars(
        "Can it be rescued?", "share of the output that returns", found["sites"], found["returned"], colours, 0.5
    )


def reachability(found: Finding) -> Figure:
    with drawing(WIDTH, 2.8) as figure:
        axes = figure.subplots()
        for name, colour, line in (("real", BLUE, "-"), ("edited", VERMILION, "--")):
            distances = found[f"{name}_percentiles"]
            axes.plot(distances, np.linspace(0, 100, len(distances)), line, color=colour, label=f"{name} states")
        axes.axvline(found["limit"], color="black", linestyle=":", linewidth=1, label="95% of real states")
        axes.set(
            title="Are the edited states realistic?", xlabel="distance to the nearest real state", ylabel="% within"
        )
        axes.legend(loc="lower right")
    return figure


def projection(finding: Finding) -> Figure:
    with drawing(8.5, 3.6) as figure:
        left, right = figure.subplots(1, 2)
        scatter.scatter(left, finding["components"], finding["values"])
        judged = f"Is it visible? AUC {finding['auc']:.2f}, shuffled {finding['shuffled_auc']:.2f}"
        is_own = finding.figures.get("own")  # Then it is judged along the candidate.
        left.set(
            title="How do examples lie at the site?" if is_own else judged,
            xlabel="first principal component",
            ylabel="second",
        )
        scatter.along(right, finding["along"], finding["values"], finding["paired"])
        right.set_title(judged if is_own else "How do examples lie along the candidate?")
        scatter.legend(left)
    return figure
