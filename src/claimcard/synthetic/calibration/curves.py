"""The figures of a calibration."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from claimcard.report.style import BLUE, GREY, VERMILION, drawing
from claimcard.synthetic.calibration.runs import Row
from claimcard.synthetic.calibration.summary import grouped


def power_figure(rows: Sequence[Row]) -> Figure:
    """How often use is declared, and how often the model is cleared, as the effect passes through the margin."""
    sizes = grouped(rows, lambda row: row["pairs"])
    with drawing(9, 3.6) as figure:
        panels = figure.subplots(1, 2, sharey=True)
        for axes, answer, title in zip(
            panels, ("use", "clear"), ("Use is declared", "The model is cleared"), strict=True
        ):
            for colour, (pairs, part) in zip(
                colormaps["viridis"](np.linspace(0.9, 0, len(sizes))), sizes.items(), strict=True
            ):
                points = grouped(part, lambda row: row["multiple"])
                shares = [np.mean([row["answer"] == answer for row in point]) for point in points.values()]
                axes.plot(list(points), shares, "o-", color=colour, markersize=4, label=f"{pairs:,} pairs")
            axes.axvline(1, color=GREY, linestyle="--", linewidth=1)
            axes.set(title=title, xlabel="true flip rate, as a multiple of the margin")
        panels[0].set_ylabel("share of runs")
        panels[1].legend()
    return figure


def sweeps_figure(rows: Sequence[Row]) -> Figure:
    """Decodability and influence, each moved while the other stays."""
    sweeps = [
        (
            "Decodability rises, with no influence",
            "signal",
            "signal in the state",
            [r for r in rows if not r["strength"]],
        ),
        (
            "Influence rises, at one decodability",
            "strength",
            "weight in the readout",
            [r for r in rows if r["signal"] == 1],
        ),
    ]
    with drawing(9, 3.6) as figure:
        panels = figure.subplots(1, 2, sharey=True)
        for axes, (title, key, label, part) in zip(panels, sweeps, strict=True):
            points = grouped(part, lambda row, key=key: row[key])  # type: ignore[misc]
            for name, colour, marker, legend in (
                ("auc", BLUE, "o", "probe AUC"),
                ("r", VERMILION, "s", "effect R, in σ"),
            ):
                means = [np.mean([row[name] for row in point]) for point in points.values()]
                axes.plot(list(points), means, marker=marker, color=colour, label=legend)
            axes.set(title=title, xlabel=label)
        panels[0].legend()
    return figure
