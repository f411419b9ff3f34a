"""A calibration's rows as tables of rates."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import binomtest

from claimcard.auditing.evidence import USE, Verdict
from claimcard.report.tables import Table
from claimcard.worlds.calibration.runs import Row

TRUTHS = {
    "use": "used, at least twice the margin",
    "confidence": "a gain on confidence",
    "null": "at most half the margin",
}


def rate(flags: Iterable[Any], interval: bool = True) -> str:
    """A share, with its count and its 95% Wilson interval."""
    found = [bool(flag) for flag in flags]
    if not found:
        return "–"
    if not interval:
        return f"{sum(found)}/{len(found)}"
    low, high = binomtest(sum(found), len(found)).proportion_ci(method="wilson")
    return f"{np.mean(found):.1%} ({sum(found)}/{len(found)}; {low:.1%}–{high:.1%})"


def grouped(rows: Iterable[Row], key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return dict(groups)


def errors(rows: Sequence[Row]) -> tuple[list[bool], list[bool], list[bool]]:
    """False use, false clearance and inconclusive, where there is a right answer.

    Calling use `confidence_only` counts as a clearance, and so does missing a gain. The archive, which the output
    does not read, fails the positive control by design, and is not counted as inconclusive.
    """
    judged = [row for row in rows if row["truth"] != "between"]
    false_use = [
        row["answer"] == "use" or (row["truth"], row["answer"]) == ("null", "confidence_only")
        for row in judged
        if row["truth"] != "use"
    ]
    cleared = [
        row["answer"] == "clear" or (row["truth"], row["answer"]) == ("use", "confidence_only")
        for row in judged
        if row["truth"] != "null"
    ]
    return false_use, cleared, [row["answer"] == "inconclusive" for row in judged if row.get("read", True)]


def sites_of(rows: Iterable[Row]) -> list[Row]:
    return [site for row in rows for site in row["sites"]]


def is_near(row: Row) -> bool:
    logit, probability, shift = row["multiples"]
    effect = {"null": max(logit, probability), "confidence": logit}.get(
        row["truth"], probability if probability >= 1.995 else shift
    )
    return bool(0.4 <= round(effect, 2) <= 0.5 or 2 <= round(effect, 2) <= 2.5)


def _confusion(rows: Sequence[Row], unit: str) -> Iterator[tuple[str, Table]]:
    between = sum(row["truth"] == "between" for row in rows)
    recipe = [
        {"truth": row["truth"], "answer": "use" if row["recipe"] else "clear"}
        for row in rows
        if row["truth"] != "confidence"
    ]
    rules = {f"Cards, {size:,} {unit}": part for size, part in grouped(rows, lambda row: row["size"]).items()}
    rules |= {"Cards, all": list(rows)} if len(rules) > 1 else {}
    rules |= {"Sites": sites_of(rows), "The usual recipe": recipe}
    yield (
        f"{len(rows):,} runs, {np.mean([is_near(row) for row in rows]):.0%} of them at 0.4–0.5 or 2–2.5 times "
        f"the margin. "
        f"{between} with a true effect between half and twice the margin are left out",
        Table(
            ["", "False use", "False clearance", "Inconclusive"],
            [[name, *map(rate, errors(part))] for name, part in rules.items()],
        ),
    )
    seen = [verdict.value for verdict in Verdict if any(row["verdict"] == verdict for row in rows)]
    by_truth = grouped(rows, lambda row: row["truth"])
    counts = [
        [title, *(str(sum(row["verdict"] == name for row in by_truth.get(truth, []))) for name in seen)]
        for truth, title in TRUTHS.items()
    ]
    yield "Truth against verdict", Table(["True effect", *seen], counts)
    kinds = [
        [
            kind,
            str(len(part)),
            *(rate(flags, interval=False) for flags in (*errors(part), *errors(sites_of(part)))),
            rate(
                (row["recipe"] != (row["truth"] == "use") for row in part if row["truth"] != "between"), interval=False
            ),
        ]
        for kind, part in grouped(rows, lambda row: row["kind"]).items()
    ]
    header = ["False use", "False clearance", "Inconclusive"]
    yield (
        "By kind",
        Table(["Kind", "Runs", *header, *(f"Sites: {title.lower()}" for title in header), "Recipe wrong"], kinds),
    )


def _paired(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    yield from _confusion(rows, "pairs")
    special = grouped((row for row in rows if row["wanted"] not in (None, USE[0])), lambda row: row["wanted"])
    names = [[name, rate(row["named"] == name for row in part)] for name, part in special.items()]
    yield "The special kinds", Table(["Verdict", "Given where it is true"], names)


def _assumptions(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    table = [
        [kind, rate(row["wrong"] for row in part), rate(row["inconclusive"] for row in part)]
        for kind, part in grouped(rows, lambda row: row["kind"]).items()
    ]
    yield "Without pairs, where the assumptions fail", Table(["Fault", "Wrong", "Inconclusive"], table)


def _margin(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    titles = {
        "value": "a regressor",
        "probability": "a classifier's probabilities",
        "larger": "a classifier's larger scale",
    }
    table = [
        [titles[scale], *(rate(row["answer"] == answer for row in part) for answer in ("use", "clear"))]
        for scale, part in grouped(rows, lambda row: row["scale"]).items()
    ]
    yield "With the true effect exactly at the margin", Table(["At the margin on", "Use declared", "Cleared"], table)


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
    yield "Coverage of the 95% intervals", Table(["Sample", "Runs", "Mean, logits", *names[1:]], table)


def _ladder(rows: Sequence[Row]) -> Iterator[tuple[str, Table]]:
    table = [
        [kind, rate(row["rung"] == "mechanism" for row in part)]
        for kind, part in grouped(rows, lambda row: row["kind"]).items()
    ]
    yield "Release audits", Table(["Candidate", "Reaches mechanism"], table)


SUMMARIES: dict[str, Callable[[Sequence[Row]], Iterator[tuple[str, Table]]]] = {
    "paired": _paired,
    "unpaired": lambda rows: _confusion(rows, "examples"),
    "assumptions": _assumptions,
    "margin": _margin,
    "coverage": _coverage,
    "ladder": _ladder,
}


def tables(results: Mapping[str, Sequence[Row]]) -> Iterator[tuple[str, Table]]:
    """Each table with its title."""
    for part, rows in results.items():
        for title, table in SUMMARIES[part](rows) if part in SUMMARIES else ():
            yield f"{part.capitalize()}: {title}" if part.endswith("paired") else title, table
