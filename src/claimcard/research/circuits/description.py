"""A circuit's report: its findings, its graph, and its faithfulness against its size."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from claimcard.report.document import Blocks, Bullets, Chart, Document, Paragraph, Table, amount, optional, plural
from claimcard.report.figures import BLUE, GREEN, GREY, ORANGE, PALE, PURPLE, VERMILION, drawing
from claimcard.research.circuits.result import MIB_FRACTIONS, Circuit

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_LISTED = 12
MAX_DRAWN = 60
EDGE_KINDS = {"q": ("to a query", PURPLE), "k": ("to a key", GREEN), "v": ("to a value", BLUE), "": ("other", GREY)}
CAVEAT = (
    "The circuit explains only the difference between these clean and corrupted inputs. Whatever both need is left "
    "out, and other circuits may be equally faithful."
)


def describe(found: Circuit) -> Document:
    scores = found._score_by_edge()
    exact = {each.edge: each for each in found.checked_edges}
    rows = [
        [name, amount(scores[name] or 0, "+"), optional(stability, ".0%")]
        for name, stability in zip(found.edges[:MAX_LISTED], found.stability, strict=False)
    ]
    checks = [[name, amount(each.estimate, "+"), amount(each.exact, "+")] for name, each in exact.items()]
    drawn = f"The {MAX_DRAWN} edges with the highest scores. " if found.scores else f"The first {MAX_DRAWN} edges. "
    caption = drawn * (len(found.edges) > MAX_DRAWN) + "a9.h1 is head 1 of layer 9, and m9 is that layer's MLP."
    blocks: Blocks = [
        f"On {found.held_out_pairs:,} held-out pairs, a circuit of {plural(len(found.edges), 'edge')} out of "
        f"{found.total_edges:,} has a faithfulness of {found.faithfulness}. That is the share of the gap between the "
        "corrupted and the clean inputs that remains when every other edge is corrupted.",
        Bullets(list(_findings(found))),
        Paragraph(CAVEAT, "callout"),
        Chart("graph", partial(_graph_figure, found, scores), caption) if found.edges else None,
        Chart("faithfulness", partial(_curve_figure, found), "Measured on the held-out pairs.")
        if found.curve
        else None,
        Table(["Edge", "Score", "Chosen in resamples"], rows, caption="Highest scores"),
        Table(["Edge", "Score", "Exact effect"], checks, caption="Scores against exact patching, on a sample"),
    ]
    return Document(f"Circuit in {found.model}", blocks)


def _findings(found: Circuit) -> Iterator[str]:
    yield (
        f"The metric ({found.metric}) is {found.metric_definition}. It is {amount(found.score)} for the circuit, "
        f"{amount(found.model_score)} for the whole model, and {amount(found.empty_score)} on the corrupted inputs."
    )
    if found.faithfulness.low > 1:
        yield "The circuit overshoots the model, so it omits edges that work against the task."
    if found.target and abs(1 - found.faithfulness.value) > 1 - found.target:
        yield f"It reached the target of {found.target:.0%} on the searched pairs, but not on the held-out ones."
    spread = {percentile: f"{value:z.0%}" for percentile, value in found.percentiles.items()}
    yield (
        f"On single pairs, the faithfulness is {spread[25]} to {spread[75]} for half of them, and {spread[5]} to "
        f"{spread[95]} for nine in ten."
    )
    yield f"With the circuit removed, the rest of the model keeps {found.without_circuit}."
    least, most = min(found.random), max(found.random)
    yield f"{len(found.random)} random circuits of the same size keep {least:z.1%} to {most:z.1%}."
    if found.stability:
        yield (
            f"A search on a resample of the {found.searched_pairs:,} searched pairs chooses "
            f"{np.mean(found.stability):.0%} of the same edges, on average."
        )
    if found.checked_edges:
        ratio = np.median([each.exact / (each.estimate or np.inf) for each in found.checked_edges])
        yield (
            f"Scores are gradient estimates. For the {len(found.checked_edges)} highest, the effect of removing that "
            f"edge alone is typically {ratio:.0%} of the score, with a correlation of {optional(found.agreement)}."
        )
    if found.curve:
        yield (
            f"Over MIB's ten sizes, the area between the faithfulness and 1 (CMD) is {found.cmd:.3f}, and the area "
            f"under the faithfulness (CPR) is {found.cpr:.3f}."
        )


def _graph_figure(found: Circuit, scores: dict[str, float | None]) -> "Figure":
    """Draw one row for each layer's heads and one for its MLP, from the input at the bottom to the logits."""
    from matplotlib.lines import Line2D

    shown = found.edges[:MAX_DRAWN]
    ends = {name: [end.partition("<")[0] for end in name.split("->")] for name in shown}
    used = {node for pair in ends.values() for node in pair}
    rows = defaultdict(list)
    for node in (name for name in [*found._graph.sources, "logits"] if name in used):
        rows[node.partition(".")[0]].append(node)
    place: dict[str, tuple[float, float]] = {}
    for height, nodes in enumerate(rows.values()):
        # MLPs are on the right. Alternate rows are offset, so that long edges do not hide behind the nodes between.
        offset = 0.12 * (height % 3 - 1)
        across = np.linspace(-1, 0.75, len(nodes) + 2)[1:-1] + offset if nodes[0][0] == "a" else [1.0 + offset]
        place |= {
            node: (0.0 if node in ("input", "logits") else x, height) for node, x in zip(nodes, across, strict=True)
        }

    largest = max(abs(scores[name] or 0) for name in shown) or 1
    with drawing(8, 1.4 + 0.34 * len(rows)) as figure:
        axes = figure.subplots()
        for name in reversed(shown):
            part, score = name.partition("<")[2][:1], scores[name] or 0
            style = {
                "arrowstyle": "-",
                "color": EDGE_KINDS[part][1],
                "alpha": 0.65,
                "linewidth": 0.5 + 3.5 * np.sqrt(abs(score) / largest),
                "linestyle": "--" if score < 0 else "-",
                "connectionstyle": f"arc3,rad={0.06 * ('qk v'.find(part or ' ') - 1.5)}",
            }
            axes.annotate("", place[ends[name][1]], place[ends[name][0]], arrowprops=style, zorder=1)
        for node, (x, y) in place.items():
            box = {"boxstyle": "round", "facecolor": PALE if node[0] != "a" else "white", "edgecolor": GREY}
            axes.text(x, y, node, ha="center", va="center", fontsize=9, bbox=box, zorder=2)
        axes.set(xlim=(-1.15, 1.3), ylim=(-0.6, len(rows) - 0.4), title="Which edges form the circuit?")
        axes.set_axis_off()
        handles = [Line2D([], [], color=colour, label=label) for label, colour in EDGE_KINDS.values()]
        handles.append(Line2D([], [], color="black", linestyle="--", label="against the task"))
        figure.legend(handles=handles, loc="outside lower center", ncols=5)
    return figure


def _curve_figure(found: Circuit) -> "Figure":
    size, (value, low, high) = max(len(found.edges), 1), dict(found.faithfulness).values()
    with drawing(6.5, 3.8) as figure:
        axes = figure.subplots()
        axes.axhline(100, color=PALE)
        sizes = np.maximum(np.floor(np.multiply(MIB_FRACTIONS, found.total_edges)), 1)
        axes.plot(sizes, 100 * np.array(found.curve), "o-", color=BLUE, label="highest scores, before pruning")
        errors = [[100 * (value - low)], [100 * (high - value)]]
        axes.errorbar([size], [100 * value], errors, fmt="s", color=VERMILION, label="this circuit")
        axes.plot([size] * len(found.random), 100 * np.array(found.random), "x", color=ORANGE, label="random circuits")
        axes.set(xscale="log", xlabel="edges", ylabel="faithfulness (%)", title="How many edges are needed?")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.xaxis.set_minor_formatter("")
        figure.legend(loc="outside lower center", ncols=3)
    return figure
