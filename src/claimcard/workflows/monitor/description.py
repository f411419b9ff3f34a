"""A monitor's report, and the gate on its rates."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np

from claimcard.report.document import (
    MISSING,
    Blocks,
    Bullets,
    Chart,
    Document,
    Facts,
    Paragraph,
    Section,
    Table,
    clipped,
    notes,
    plural,
)
from claimcard.report.figures import COLOURS, GREY, MAX_LEGEND_ENTRIES, drawing
from claimcard.workflows.monitor.records import HELD_OUT, Evaluation, Performance
from claimcard.workflows.monitor.result import Monitor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HOLDS = {True: "holds", False: "broken", None: "not shown"}
BASELINES = {"input": "input only", "output": "model's output"}
POOLINGS = {"first": "the first token", "last": "the last token", "mean": "the mean", "max": "the maximum"}
CAVEAT = (
    "The guarantee covers only data from the same source as the examples. A monitor shows that the activations reveal "
    "the concept, and not that the model uses it."
)


def percent(share: float) -> str:
    return f"{100 * share:g}%"


def headline(watch: Monitor) -> str:
    return (
        f"On held-out data, the monitor flags {watch.recall} of the inputs whose {watch.concept!r} is "
        f"{watch.positive!r} (its recall), and {watch.false_alarms} of the others (its false alarms). The threshold "
        f"keeps false alarms at or under {percent(watch.false_alarm_limit)} with 95% confidence."
    )


def warnings(watch: Monitor) -> Iterator[str]:
    held_out, *others = watch.evaluations
    limit = percent(watch.false_alarm_limit)
    if watch.penalty is None and held_out.auc < 0.5:
        yield f"Your probe's AUC is {held_out.auc:.2f}, so it points to {watch.negative!r}. Invert its sign."
    elif watch.recall.low <= watch.false_alarm_limit:
        yield "The monitor is not shown to be better than flagging inputs at random."
    for each in watch.evaluations:
        name = repr(clipped(each.data))
        if each.holds is False:
            yield f"On {name}, the guarantee is broken: {each.false_alarms} of the negatives are flagged."
        if each.recall.high < watch.recall.low:
            reversal = f" Its scores are reversed there (AUC {each.auc:.2f})." * (each.auc < 0.4)
            yield f"On {name}, the recall falls to {each.recall}.{reversal}"
    if undecided := [repr(clipped(each.data)) for each in others if each.holds is None]:
        yield f"A false-alarm rate under {limit} is neither shown nor excluded on {', '.join(undecided)}."
    for source, baseline in held_out.baselines.items():
        if baseline.recall.value >= watch.recall.low > watch.false_alarm_limit:
            seen = "the input" if source == "input" else "the model's output"
            yield f"A classifier that sees only {seen} does as well or better: its recall is {baseline.recall}."


def gate_failure(watch: Monitor, min_recall: float | None, max_false_alarms: float | None) -> str | None:
    """Return why the monitor fails a gate, or None. Every set must show both rates by its confidence bounds."""
    limit = max_false_alarms or watch.false_alarm_limit
    for each in watch.evaluations:
        if each.recall.low < (min_recall or 0):
            return f"On {each.data!r}, the recall is {each.recall}, and must be at least {percent(min_recall or 0)}."
        is_guaranteed = each.data == HELD_OUT and each.holds and watch.false_alarm_limit <= limit
        if not (is_guaranteed or each.false_alarm_bound <= limit):
            return (
                f"On {each.data!r}, the false-alarm rate is {each.false_alarms.value:.1%}, and may be up to "
                f"{each.false_alarm_bound:.1%}. It must be at most {percent(limit)}."
            )
    return None


def describe(watch: Monitor) -> Document:
    sources = list(watch.evaluations[0].baselines)
    results = [
        [each.data, HOLDS[each.holds], str(each.recall), str(each.false_alarms), f"{each.auc:.2f}"]
        for each in watch.evaluations
    ]
    comparison = [
        [each.data, *map(_rates, [each, *(each.baselines[source] for source in sources)])] for each in watch.evaluations
    ]
    blocks: Blocks = [
        headline(watch),
        Bullets(list(warnings(watch))),
        Table(
            ["Data", "False-alarm limit", "Recall", "False alarms", "AUC"], results, 2, "Results, with 95% intervals"
        ),
        Paragraph(CAVEAT, "callout"),
        Chart("recall", partial(_figure, watch), "Each dot marks a classifier's own threshold."),
        Table(
            ["Data", "Monitor", *(BASELINES[name].capitalize() for name in sources)],
            comparison,
            1,
            "Recall / false alarms",
        ),
        Paragraph(
            "The baselines are fitted and thresholded in the same way. One sees token counts, a thumbnail or the raw "
            "values. The other sees the model's scores or, without answers, those of its likeliest next tokens.",
            "note",
        ),
        Section("The clearest mistakes", list(map(partial(_mistakes, watch), watch.evaluations))),
        Facts(list(_facts(watch))),
        *notes(_notes(watch)),
    ]
    return Document(f"Monitor for {clipped(watch.concept)} = {clipped(str(watch.positive))}", blocks)


def _rates(performance: Performance) -> str:
    return f"{performance.recall.value:.1%} / {performance.false_alarms.value:.1%}"


def _mistakes(watch: Monitor, evaluation: Evaluation) -> Section:
    items = [
        f"{'Missed' if each.is_positive else 'False alarm'} (row {each.row}, score {each.score:z.3g})"
        + (f": {each.text}" if each.text else "")
        for each in evaluation.mistakes
    ]
    return Section(evaluation.data, [Bullets(items)])


def _facts(watch: Monitor) -> Iterator[tuple[str, str]]:
    yield "Model", f"{watch.model} (ID {watch.reading.weights})."
    fitted = "Your own probe"
    if watch.penalty is not None:
        among = f", the best of {watch.options} sites and poolings" * (watch.options > 1)
        fitted = f"A logistic regression with an L2 penalty of {watch.penalty:g}{among}"
    yield "Probe", f"{fitted}. It reads {POOLINGS[watch.pooling]} at {watch.site or MISSING}."
    yield "Threshold", f"{watch.threshold:z.3g}, set on {watch.threshold_units:,} independent negatives."
    tested = watch.recall.total + watch.false_alarms.total
    yield (
        "Data",
        f"{watch.fitted_rows:,} rows for fitting, and {tested:,} held out (ID {watch.data}, seed {watch.seed}).",
    )


def _notes(watch: Monitor) -> Iterator[str]:
    if watch.penalty is None:
        yield "The guarantee assumes that your probe was not trained on these examples."
    if "output" not in watch.evaluations[0].baselines:
        yield "The model returns no scores, so its own output could not be compared."
    for each in watch.evaluations:
        if each.overlap:
            yield f"In {each.data!r}, {plural(each.overlap, 'row')} that the monitor was built from were left out."
    yield from watch.notes


def _figure(watch: Monitor) -> "Figure":
    held_out = watch.evaluations[0]
    panels: dict[str, Mapping[str, Performance]] = {
        "The monitor on each set": {each.data: each for each in watch.evaluations[:MAX_LEGEND_ENTRIES]},
        "Against baselines, on held-out data": {"monitor": held_out}
        | {BASELINES[source]: baseline for source, baseline in held_out.baselines.items()},
    }
    if len(watch.evaluations) == 1:
        del panels["The monitor on each set"]
    with drawing(4.6 * len(panels), 4.6) as figure:
        all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
        for axes, (title, curves) in zip(all_axes, panels.items(), strict=True):
            for (name, each), colour in zip(curves.items(), cycle(COLOURS), strict=False):
                rates, recalls = 100 * np.array(each.curve).T
                axes.plot(rates, recalls, color=colour, label=f" {clipped(name, 34)}")
                point = max(100 * each.false_alarms.value, rates[0]), 100 * each.recall.value
                axes.plot(*point, "o", color=colour, clip_on=False)
            axes.axvline(
                100 * watch.false_alarm_limit, color=GREY, linestyle="--", linewidth=1, label="guaranteed rate"
            )
            axes.set(
                title=title,
                xscale="log",
                xlim=(0.1, 100),
                ylim=(-2, 102),
                xlabel="false alarms (%)",
                ylabel="recall (%)",
            )
            axes.set_xticks([0.1, 1, 10, 100], ["≤ 0.1", "1", "10", "100"])
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=2)
    return figure
