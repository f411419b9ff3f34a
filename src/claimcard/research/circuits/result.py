"""`Circuit`: a set of edges with its held-out evaluation, and its files."""

import json
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field

from claimcard.core.errors import InputError
from claimcard.core.files import check_readable, content_of, is_folder
from claimcard.core.output_folder import Kind
from claimcard.core.record import Record, read_record
from claimcard.core.saved_files import json_object
from claimcard.report.result import Result
from claimcard.research.circuits.graph import Graph

MIB_FRACTIONS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
RECORD, MIB_FILE = "circuit.json", "circuit.mib.json"
CIRCUIT = Kind("circuit", (RECORD, "circuit.html", MIB_FILE))


class Faithfulness(Record):
    """The share of the gap between the corrupted and the clean metric that some edges keep, with its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:z.1%} (95% interval {self.low:z.1%} to {self.high:z.1%})"


class CheckedEdge(Record):
    """An edge's score, and the exact effect of removing that edge alone, on the same pairs."""

    edge: str
    estimate: float
    exact: float


class Shape(Record):
    layers: int
    heads: int
    is_parallel: bool
    width: int


class Circuit(Result):
    """A circuit, and how faithful it is on pairs that the search never saw.

    Attributes:
        model, shape: The model's name, and the size of its graph.
        metric, metric_definition: As in `Scan`.
        edges: The edges, with MIB's names, in descending order of their absolute scores.
        target: The faithfulness that the search aimed for, if no size was given.
        faithfulness: That of the circuit alone.
        without_circuit: That of all the other edges. It is near 0 if the model cannot do the task without the circuit.
        score, model_score, empty_score: The mean metric of the circuit, the whole model, and the corrupted inputs.
        percentiles: Of the faithfulness on single pairs.
        random: The faithfulness of random connected circuits of the same size.
        curve: The faithfulness of the edges with the highest absolute scores, at each of MIB's ten sizes, from 0.1% of
            the edges to all of them. It is empty for the user's own circuit, as are the next three.
        scores: The score of every edge of the model, positive if the edge serves the task. See `to_frame`.
        stability: For each of the `edges`, the share of resamples of the searched pairs that also choose it.
        checked_edges: The highest scores, beside the results of exact patching.
    """

    _described_by = "claimcard.research.circuits.description:describe"

    kind: Literal["circuit"] = "circuit"
    model: str
    shape: Shape
    metric: str
    metric_definition: str
    edges: list[str]
    target: float | None = None
    searched_pairs: int
    held_out_pairs: int
    faithfulness: Faithfulness
    without_circuit: Faithfulness
    score: float
    model_score: float
    empty_score: float
    percentiles: dict[int, float]
    random: list[float]
    curve: list[float]
    stability: list[float] = Field(default_factory=list)
    checked_edges: list[CheckedEdge] = Field(default_factory=list)
    seed: int
    scores: list[float] = Field(default_factory=list)

    @property
    def _graph(self) -> Graph:
        return Graph(self.shape.layers, self.shape.heads, self.shape.is_parallel)

    @property
    def total_edges(self) -> int:
        """The number of edges in the whole model."""
        return self._graph.size

    @property
    def cpr(self) -> float | None:
        """MIB's circuit performance ratio: the area under the `curve`. It rewards overshooting, so prefer `cmd`."""
        return float(np.trapezoid(self.curve, MIB_FRACTIONS)) if self.curve else None

    @property
    def cmd(self) -> float | None:
        """MIB's circuit-model distance: the area between the `curve` and 1. Lower is better."""
        return float(np.trapezoid(abs(1 - np.array(self.curve)), MIB_FRACTIONS)) if self.curve else None

    @property
    def agreement(self) -> float | None:
        """The correlation between the scores of the `checked_edges` and their exact effects, if it is defined."""
        estimates, exact = np.reshape([(each.estimate, each.exact) for each in self.checked_edges], (-1, 2)).T
        return float(np.corrcoef(estimates, exact)[0, 1]) if len(exact) and estimates.std() and exact.std() else None

    def _score_by_edge(self) -> dict[str, float | None]:
        names = self._graph.names(np.flatnonzero(self._graph.full))
        return dict(zip(names, self.scores, strict=True)) if self.scores else dict.fromkeys(names)

    def to_frame(self, all_edges: bool = False) -> Any:
        """Return the edges as a table.

        Args:
            all_edges: Whether to follow the circuit's edges with all the model's others.

        Returns:
            A pandas `DataFrame` with `edge`, `source`, `target`, `score`, `stability` and `in_circuit`.

        Examples:
            >>> cc.circuit(language_model, sentences, edges=20, metric="kl").to_frame().shape
            (20, 6)
        """
        import pandas as pd

        scores, chosen = self._score_by_edge(), set(self.edges)
        others = sorted(scores.keys() - chosen, key=lambda name: (-abs(scores[name] or 0), name)) if all_edges else []
        stability = dict(zip(self.edges, self.stability, strict=False))
        rows = [
            (name, *name.split("->"), scores[name], stability.get(name), name in chosen) for name in self.edges + others
        ]
        frame = pd.DataFrame(rows, columns=["edge", "source", "target", "score", "stability", "in_circuit"])
        return frame.astype({"score": float, "stability": float})

    def to_mib(self) -> dict[str, Any]:
        """Return the graph in the JSON format of the MIB benchmark, which `save` writes as `circuit.mib.json`.

        Returns:
            `cfg`, and the `nodes` and `edges` by name, each with `in_graph`. Every edge also has its `score`.

        Examples:
            >>> list(cc.circuit(language_model, sentences, edges=20, metric="kl").to_mib())
            ['cfg', 'nodes', 'edges']
        """
        shape, chosen = self.shape, set(self.edges)
        nodes = {end.partition("<")[0] for name in self.edges for end in name.split("->")}
        return {
            "cfg": {
                "n_layers": shape.layers,
                "n_heads": shape.heads,
                "parallel_attn_mlp": shape.is_parallel,
                "d_model": shape.width,
            },
            "nodes": {name: {"in_graph": name in nodes} for name in [*self._graph.sources, "logits"]},
            "edges": {
                name: {"score": score or 0.0, "in_graph": name in chosen}
                for name, score in self._score_by_edge().items()
            },
        }

    def files(self) -> dict[str, bytes]:
        """Return the files that `save` writes.

        Returns:
            A mapping from file name to content.

        Examples:
            >>> sorted(cc.circuit(language_model, sentences, edges=20, metric="kl").files())
            ['circuit.html', 'circuit.json', 'circuit.mib.json']
        """
        return super().files() | {MIB_FILE: json.dumps(self.to_mib()).encode()}

    def _folder_kind(self) -> Kind:
        return CIRCUIT


def read_edges(path: Path) -> list[str]:
    """Return the edges of a saved circuit, or those that MIB's JSON marks as `in_graph`."""
    path = path / RECORD if is_folder(path) else path
    check_readable(path)
    remedy = "Pass a saved circuit, or a graph in MIB's JSON format."
    stored = json_object(content_of(path))
    if stored.get("kind") == "circuit":
        return read_record(path, "circuit", None, lambda _: Circuit, remedy).edges
    edges = stored.get("edges")
    if not isinstance(edges, dict) or not all(
        isinstance(edge, dict) and edge.get("in_graph") in (True, False) for edge in edges.values()
    ):
        raise InputError(f"{str(path)!r} does not say which edges are in_graph. {remedy}")
    return [name for name, edge in edges.items() if edge["in_graph"]]
