"""Choosing a circuit from edge scores, on the pairs that are set aside for the search."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.stats import split_groups, stream
from claimcard.research.circuits.patching import EdgePatcher
from claimcard.research.circuits.result import CheckedEdge

FOLDS = 8
# How much an edge that works against the task counts. Without any, a circuit may overshoot the whole model.
OPPOSING_WEIGHTS = (1.0, 0.5, 0.0)
SMALLEST_SIZE = 4
FINE_SIZES = 6
RESAMPLES = 20
CHECKED_EDGES = 8
MIN_CHECKED_PAIRS = 16


def faithfulness_of(values: Floats) -> Floats:
    """Return each circuit's faithfulness, from the result of `EdgePatcher.evaluate`."""
    model, empty, *circuits = values.mean(1)
    return (np.array(circuits) - empty) / (model - empty)


@dataclass(frozen=True, eq=False)
class Search:
    """The edge scores on some pairs.

    Attributes:
        fold: For every pair, its fold if it is one of the `items`.
        totals: `[folds, sources, targets]`: the scores summed over each fold, positive for edges that serve the task.
        direction: 1 if the task raises the metric, and −1 if it lowers it, as with a KL divergence.
    """

    patcher: EdgePatcher
    items: Indices
    fold: Indices
    totals: Floats
    direction: float

    @classmethod
    def of(cls, patcher: EdgePatcher, items: Indices, units: Indices, steps: int, seed: int) -> "Search":
        fold = np.zeros_like(units)
        fold[items] = split_groups(units[items], FOLDS, stream(seed, "circuit folds"))
        with progress.stage("Scoring edges"):
            totals = patcher.attribute(items, fold, steps)
        # The scores of the edges from the input add up to the integral, which is the gap between the two runs.
        direction = 1.0 if totals[:, 0].sum() >= 0 else -1.0
        return cls(patcher, items, fold, direction * totals, direction)

    @cached_property
    def scores(self) -> Floats:
        return self.totals.sum(0) / len(self.items)

    def ranking(self, opposing: float, scores: Floats | None = None) -> Indices:
        scores = self.scores if scores is None else scores
        return self.patcher.graph.ranked(np.maximum(scores, -opposing * scores) if opposing else scores)

    def _errors(self, sizes: Sequence[int], weights: Sequence[float]) -> dict[tuple[int, float], float]:
        """Return the distance of each candidate's faithfulness from 1."""
        rankings = {weight: self.ranking(weight) for weight in weights}
        circuits = {
            (size, weight): self.patcher.graph.best(rankings[weight], size) for size in sizes for weight in weights
        }
        with progress.stage("Comparing circuits"):
            values = self.patcher.evaluate(list(circuits.values()), self.items)
        return dict(zip(circuits, abs(1 - faithfulness_of(values)).tolist(), strict=True))

    def best_of_size(self, size: int) -> tuple[int, float]:
        """Return the size, and the weight of opposing edges that brings the faithfulness closest to 1."""
        errors = self._errors([size], OPPOSING_WEIGHTS)
        return min(errors, key=errors.__getitem__)

    def smallest(self, faithfulness: float) -> tuple[int, float]:
        """Return the size and weight of the smallest circuit found that is this close to 1, from either side."""
        total = self.patcher.graph.size

        def first_to_reach(sizes: Sequence[int], weights: Sequence[float]) -> tuple[int, float] | None:
            errors = self._errors(sizes, weights)
            reaching = [key for key, error in errors.items() if error <= 1 - faithfulness or key[0] == total]
            return min(reaching, key=lambda key: (key[0], errors[key]), default=None)

        # Small circuits are cheap to run, so the sizes double, three at a time.
        found, size = None, SMALLEST_SIZE
        while found is None:
            found = first_to_reach(sorted({min(size * factor, total) for factor in (1, 2, 4)}), OPPOSING_WEIGHTS[::2])
            size *= 8
        lowest = 0 if found[0] <= SMALLEST_SIZE else found[0] / 2
        finer = np.unique(np.ceil(np.linspace(lowest, found[0], FINE_SIZES + 1)[1:]).astype(int)).tolist()
        return first_to_reach(finer, [found[1]]) or found

    def circuit(self, size: int, opposing: float, scores: Floats | None = None) -> Flags:
        return self.patcher.graph.best(self.ranking(opposing, scores), size)

    def frequencies(self, size: int, opposing: float, seed: int) -> Floats:
        """Return how often each edge is chosen when the folds are resampled, `[sources, targets]`."""
        draws = stream(seed, "circuit resamples").multinomial(
            len(self.totals), [1 / len(self.totals)] * len(self.totals), RESAMPLES
        )
        return np.mean([self.circuit(size, opposing, np.tensordot(counts, self.totals, 1)) for counts in draws], 0)

    def check_top_edges(self) -> list[CheckedEdge]:
        """Remove each of the highest-scored edges alone, on a few folds, and compare with its score on those folds."""
        graph = self.patcher.graph
        folds = 1 + int(np.searchsorted(np.cumsum(np.bincount(self.fold[self.items])), MIN_CHECKED_PAIRS))
        items = self.items[self.fold[self.items] < folds]
        edges = self.ranking(1.0)[:CHECKED_EDGES]
        with progress.stage("Checking the highest scores"):
            model, _, *without = self.patcher.evaluate([graph.full & ~graph.mask(edge) for edge in edges], items).mean(
                1
            )
        estimates = self.totals[:folds].sum(0).flat[edges] / len(items)
        return [
            CheckedEdge(edge=name, estimate=estimate, exact=self.direction * (model - value))
            for name, estimate, value in zip(graph.names(edges), estimates, without, strict=True)
        ]
