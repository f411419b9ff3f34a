"""Tables of error rates, and figures, from a calibration's rows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from scipy.stats import binomtest

from claimcard.calibration.runs import Row
from claimcard.evidence.measurements import OBSERVED, USE
from claimcard.report.document import Document, Table
from claimcard.report.figures import BLUE, GREY, VERMILION, drawing

ANSWERS = ("use", "clear", "inconclusive")
BANDS = (0.5, 1, 1.25, 1.5, 3)  # Multiples of the margin.
MIN_UNITS = 500
OTHER_SCALE = "under 1, but scores or errors are beyond the margin"
RULES = {"claimcard": "answer", "A plain swap, bootstrapped": "plain swap", "Erasing a probe's direction": "recipe"}


def rate(flags: Iterable[Any], interval: bool = True) -> str:
    """Format a proportion with its count and its 95% Wilson interval."""
    outcomes = [bool(flag) for flag in flags]
    if not outcomes:
        return "–"
    if not interval:
        return f"{sum(outcomes)}/{len(outcomes)}"
    low, high = binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")
    return f"{np.mean(outcomes):.1%} ({sum(outcomes)}/{len(outcomes)}; {low:.1%}–{high:.1%})"


def grouped(rows: Iterable[Row], key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return dict(groups)


def _band(row: Row) -> str:
    """Return the band of the true flip rate, in margins. Below the margin, a larger change in errors counts instead."""
    errors = row.get("errors", 0)
    if row["multiple"] < 1 <= max(row["scores"], errors):
        return OTHER_SCALE
    multiple = max(row["multiple"], errors) if row["multiple"] < 1 else row["multiple"]
    return _band_names()[int(np.searchsorted(BANDS, multiple, side="right"))]


def _band_names() -> list[str]:
    between = [f"{low:g} to {high:g}" for low, high in pairwise(BANDS)]
    return [f"under {BANDS[0]:g}", *between, f"{BANDS[-1]:g} or more", OTHER_SCALE]


def errors(rows: Sequence[Row], rule: str = "answer") -> tuple[list[bool], list[bool], list[bool]]:
    """Return per-run flags for false clearance, false use and inconclusive verdicts.

    False clearance is counted from 1.5 times the margin up, and the other two below half the margin. Inconclusive
    verdicts are counted only in runs with at least 500 independent units.
    """
    large = [row[rule] for row in rows if rule in row and row["multiple"] >= 1.5]
    small = [row for row in rows if rule in row and _band(row) == _band_names()[0]]
    enough = [row[rule] for row in small if row.get("units", MIN_UNITS) >= MIN_UNITS]
    return [a == "clear" for a in large], [row[rule] == "use" for row in small], [a == "inconclusive" for a in enough]


def _site_rows(rows: Iterable[Row]) -> list[Row]:
    return [site for row in rows for site in row["sites"]]


def _answer_percentages(rows: Sequence[Row], rule: str = "answer") -> list[str]:
    return [f"{np.mean([row[rule] == answer for row in rows]):.1%}" if rows else "–" for answer in ANSWERS]


def _confusion(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    header = ["False clearance", "False use", "Inconclusive"]
    sizes = grouped(rows, lambda row: row["size"])
    rules = {name: rule for name, rule in RULES.items() if any(rule in row for row in rows)}
    table = [
        [f"{name}, {size:,} pairs", *map(rate, errors(part, rule))]
        for name, rule in rules.items()
        for size, part in sizes.items()
    ]
    table.append(["claimcard's sites", *map(rate, errors(_site_rows(rows)))])
    yield f"Errors in {len(rows):,} runs", Table(["", *header], table)

    compared = ["answer", "plain swap"] if "plain swap" in rules.values() else ["answer"]
    titles = ["Use", "Cleared", "Inconclusive", "Swap: use", "Swap: cleared", "Swap: inconclusive"]
    bands = grouped(rows, _band)
    table = [
        [name, f"{len(bands[name]):,}", *(cell for rule in compared for cell in _answer_percentages(bands[name], rule))]
        for name in _band_names()
        if name in bands
    ]
    yield "Against the true effect", Table(["Flip rate, in margins", "Runs", *titles[: 3 * len(compared)]], table)

    table = [
        [kind, *(rate(flags, interval=False) for rule in compared for flags in errors(part, rule))]
        for kind, part in grouped(rows, lambda row: row["kind"]).items()
    ]
    titles = [*header, *(f"Swap: {title.lower()}" for title in header)]
    yield "By kind", Table(["Kind", *titles[: 3 * len(compared)]], table)


def _paired(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    yield from _confusion(rows)
    special = grouped((row for row in rows if row["wanted"] not in (None, USE[0])), lambda row: row["wanted"])
    names = [[name, rate(row["named"] == name for row in part)] for name, part in special.items()]
    yield "Special verdicts", Table(["Verdict", "Reported when true"], names)


def _counts(rows: Sequence[Row], answers: Sequence[str]) -> list[str]:
    return [rate((row["answer"] == answer for row in rows), interval=False) for answer in answers]


def _unpaired(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    bands = grouped(rows, _band)
    table = [[name, *_counts(bands[name], (*OBSERVED, "inconclusive"))] for name in _band_names() if name in bands]
    yield "Against the true effect", Table(["Flip rate, in margins", *OBSERVED, "inconclusive"], table)


def _assumptions(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    table = []
    for kind, part in grouped(rows, lambda row: row["kind"]).items():
        by_strength = grouped(part, lambda row: row["strong"])
        table.append([kind, *_counts(by_strength[False], OBSERVED[:1]), *_counts(by_strength[True], OBSERVED)])
    header = ["Violation", "No shortcut: associated", "Strong shortcut: associated", "Strong shortcut: not associated"]
    yield "Without pairs, association is not use", Table(header, table)


def margin_errors(rows: Sequence[Row], rule: str = "answer") -> tuple[list[bool], list[bool], list[bool]]:
    """Return per-run flags for use at the margin, clearance at the margin, and clearance at 1.5 times the margin.

    Use is counted only in runs in which no other scale shows it.
    """
    at_margin = [row for row in rows if row["multiple"] == 1]
    return (
        [row[rule] == "use" for row in at_margin if max(row["scores"], row["errors"]) < 1],
        [row[rule] == "clear" for row in at_margin],
        [row[rule] == "clear" for row in rows if row["multiple"] > 1],
    )


def _margin(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    header = ["Use, at the margin", "Cleared, at the margin", "Cleared, at 1.5 times it"]
    table = [[name, *map(rate, margin_errors(rows, rule))] for name, rule in RULES.items() if rule in rows[0]]
    yield "At the decision margin", Table(["", *header], table)
    table = [
        [kind, *(rate(flags, False) for rule in ("answer", "plain swap") for flags in margin_errors(part, rule)[1:])]
        for kind, part in grouped(rows, lambda row: row["kind"]).items()
    ]
    yield "At the margin, by kind", Table(["Kind", *header[1:], "Swap: at the margin", "Swap: at 1.5 times it"], table)


def _harm(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    table = []
    for kind, part in grouped(rows, lambda row: row["kind"]).items():
        small, large, harmless = grouped(part, lambda row: row["version"]).values()
        sizes = f"{small[0]['size']:,} / {large[0]['size']:,}"
        by_swap = rate((row["plain swap"] == "clear" for row in small), interval=False)
        cells = [*_counts(small, ["clear"]), by_swap, *_counts(large, ["use"]), *_counts(harmless, ["clear"])]
        table.append([kind, sizes, *cells])
    header = ["Harm", "Pairs", "Few: cleared", "Few: swap clears", "Enough: use", "Enough, harmless: cleared"]
    yield "Seven harmful models", Table(header, table)


def _limits(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    sizes = grouped(rows, lambda row: row["size"])
    table = [
        [kind, f"{part[0]['harm']:.0%}"]
        + [rate((row["answer"] == "clear" for row in part if row["size"] == size), False) for size in sizes]
        for kind, part in grouped(rows, lambda row: row["kind"]).items()
    ]
    header = ["Harm", "Affected cases that flip", *(f"Cleared, {size:,} pairs" for size in sizes)]
    yield "Harm that a clearance does not exclude", Table(header, table)


def _noisy(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    table = []
    for kind, part in grouped(rows, lambda row: row["kind"]).items():
        fair, biased = grouped(part, lambda row: row["biased"]).values()
        table.append([kind, *_counts(fair, ["use", "clear"]), *_counts(biased, ["use", "clear"])])
    yield "Noisy models", Table(["Noise", "Fair: use", "Fair: cleared", "Biased: use", "Biased: cleared"], table)


def _pairs_needed(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    table = []
    for kind, part in grouped(rows, lambda row: row["kind"]).items():
        requested = [row for row in part if row["needed"]]
        median = f"{np.median([row['needed'] for row in requested]):,.0f}" if requested else "–"
        table.append(
            [kind, f"{part[0]['size']:,}", f"{len(requested)}/{len(part)}", median, *_counts(requested, ["clear"])]
        )
    header = ["Harmless model", "Initial pairs", "More requested", "Median request", "Then cleared"]
    yield "Adding the pairs that a card requests", Table(header, table)


def _regressors(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    table = [[rate(row["answer"] == answer for row in rows) for answer in ("use", "clear")]]
    yield "A regressor whose effect is exactly the margin", Table(["Use", "Cleared"], table)


def _unnamed(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    table = [
        [kind, "0.6σ in 5%" if part[0]["planted"] else "none", rate(row["found"] for row in part)]
        for kind, part in grouped(rows, lambda row: row["kind"]).items()
    ]
    yield "Unnamed subgroups", Table(["Kind", "Planted", "A group is confirmed"], table, left=2)


def _coverage(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    names = list(rows[0]["covered"])
    table = [
        [
            f"{pairs} pairs in {groups} groups",
            f"{len(part):,}",
            *(f"{np.mean([row['covered'][name] for row in part]):.1%}" for name in names),
        ]
        for (pairs, groups), part in grouped(rows, lambda row: (row["pairs"], row["groups"])).items()
    ]
    yield "Coverage of the 95% intervals", Table(["Sample", "Runs", *names], table)


def _ladder(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    models = list(grouped(rows, lambda row: row["model"]))
    table = []
    for kind, part in grouped(rows, lambda row: row["kind"]).items():
        expected = [row for row in part if row.get("is owed", True)]
        by_model = [
            rate((row["rung"] == "mechanism" for row in expected if row["model"] == name), False) for name in models
        ]
        stops = Counter(test for row in expected for test in row["stopped by"]).most_common(3)
        reasons = ", ".join(f"{test} ({count})" for test, count in stops) or "–"
        table.append([kind, reasons, rate(row["rung"] == "mechanism" for row in expected), *by_model])
    title = "The ladder on trained models"
    if "is owed" in rows[0]:
        title += ", where some site's mean shift truly carries the effect and is selective"
    yield title, Table(["Candidate", "Most often not passed", "Reaches mechanism", *models], table, left=2)


def _noise(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    table = []
    for width, part in grouped(rows, lambda row: row["width"]).items():
        mean = np.mean([row["share"] for row in part])
        table.append([str(width), f"{mean:+z.3f}", rate(row["covered"] for row in part)])
    yield "The candidate's share on pure noise, without pairs", Table(["Width", "Mean", "Interval contains 0"], table)


SUMMARIES: dict[str, Callable[[Sequence[Row]], Iterator[tuple[str, Table]]]] = {
    "paired": _paired,
    "unpaired": _unpaired,
    "assumptions": _assumptions,
    "margin": _margin,
    "harm": _harm,
    "limits": _limits,
    "noisy": _noisy,
    "needed": _pairs_needed,
    "regressors": _regressors,
    "unnamed": _unnamed,
    "coverage": _coverage,
    "ladder": _ladder,
    "default": _ladder,
    "noise": _noise,
}


def tables(results: Mapping[str, Sequence[Row]]) -> Iterator[tuple[str, Table]]:
    """Yield each table with its title."""
    for part, rows in results.items():
        for title, table in SUMMARIES[part](rows) if part in SUMMARIES else ():
            yield f"{part.capitalize()}: {title}" if part.endswith("paired") else title, table


def describe(results: Mapping[str, Sequence[Row]]) -> Document:
    return Document("Calibration", [replace(table, caption=title) for title, table in tables(results)])


def power_figure(rows: Sequence[Row]) -> Figure:
    """Plot how often use is declared, and how often the model is cleared, as the effect crosses the margin."""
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
                fractions = [np.mean([row["answer"] == answer for row in point]) for point in points.values()]
                axes.plot(list(points), fractions, "o-", color=colour, markersize=4, label=f"{pairs:,} pairs")
            axes.axvline(1, color=GREY, linestyle="--", linewidth=1)
            axes.set(title=title, xlabel="true flip rate, as a multiple of the margin")
        panels[0].set_ylabel("fraction of runs")
        panels[1].legend()
    return figure


def sweeps_figure(rows: Sequence[Row]) -> Figure:
    """Plot decodability and influence, each varied while the other is held fixed."""
    sweeps = [
        (
            "Decodability rises, with no influence",
            "signal",
            "signal in the activations",
            [r for r in rows if not r["strength"]],
        ),
        (
            "Influence rises, at fixed decodability",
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
