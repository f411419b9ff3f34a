"""From outputs before and after a change of the concept, to effects with intervals."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import numpy as np

from claimcard.causal.moves import Moves
from claimcard.causal.records import Movement
from claimcard.core.arrays import Floats, Indices
from claimcard.core.outputs import Outputs
from claimcard.core.stats import Confidence, Jackknife, blocks_of, jackknife_variance, ratio

LEAST_PROBABILITY_SIGMA = 0.1
ROUNDING = 1e-5

# Named statistics, each [1 + groups, outputs]: on all the data, and then with each group left out.
Statistics: TypeAlias = dict[str, Floats]
Mean: TypeAlias = Callable[[Floats], Floats]


@dataclass(frozen=True, eq=False)
class Measured:
    """One contrast of concept values, for every output, before bounds are set.

    `edit_errors` are the standard errors that an estimated edit adds. For a mean square, they are its root's.
    """

    values: Statistics
    variances: Statistics
    flip_rate: Floats
    samples: int
    degrees: int
    has_placebo: bool = False
    edit_errors: Statistics = field(default_factory=dict)

    @classmethod
    def of(
        cls, statistics: Statistics, flip_rate: Floats, samples: int, degrees: int, has_placebo: bool = False
    ) -> "Measured":
        values = {name: resampled[0] for name, resampled in statistics.items()}
        variances = {name: jackknife_variance(resampled) for name, resampled in statistics.items()}
        return cls(values, variances, flip_rate, samples, degrees, has_placebo)


class Baseline:
    """The unedited outputs, and their spread σ with each group left out, so that its error enters every interval."""

    def __init__(self, outputs: Outputs, raw: Floats, group: Indices) -> None:
        self.outputs, self.blocks = outputs, blocks_of(group)
        self.logits = outputs.logits(raw)
        # An output that varies only by rounding must not make rounding look like an effect.
        size = abs(self.logits if outputs.bounded else raw).max(None if outputs.exclusive else 0)
        least = np.maximum(ROUNDING * size, 1e-30)
        spread = self._spread(self.logits)
        self.varies = bool((spread[0] > least).any())
        self.sigma = np.maximum(spread, least)
        probabilities = outputs.probabilities(self.logits)
        self.probability_sigma = (
            None if probabilities is None else np.maximum(self._spread(probabilities), LEAST_PROBABILITY_SIGMA)
        )

    @cached_property
    def pooled(self) -> "Baseline":
        """The same with all the rows in one group: quick, where only a statistic's value is wanted."""
        pooled = copy.copy(self)
        pooled.blocks, pooled.sigma = np.zeros_like(self.blocks), self.sigma[:1]
        pooled.probability_sigma = None if self.probability_sigma is None else self.probability_sigma[:1]
        return pooled

    def _spread(self, values: Floats) -> Floats:
        every, centred = Jackknife(self.blocks), values - values.mean(0)
        variance = ratio(every.sums(centred**2) - every.counts * every.means(centred) ** 2, every.counts - 1)
        return np.sqrt(np.maximum(variance, 0))

    def statistics(
        self, mean: Mean, logits: tuple[Floats, Floats], change: Floats | None, noise: tuple[Floats, Floats]
    ) -> Statistics:
        """M and R² on each scale.

        Args:
            mean: Averages over the changes, for each resample.
            logits: The logits at the first concept value, and at the second.
            change: The change of probability, for a classifier.
            noise: The mean square change of logit and of probability that is not the concept's.
        """
        step, middle = logits[1] - logits[0], (logits[0] + logits[1]) / 2
        signed, square = mean(step), mean(step**2)
        found = {"mean": signed, **_scaled("logit", signed, square, noise[0], self.sigma)}
        if change is None or self.probability_sigma is None:
            return found
        found |= _scaled("probability", mean(change), mean(change**2), noise[1], self.probability_sigma)
        level, level_square, product = mean(middle), mean(middle**2), mean(step * middle)
        spread = level_square - level**2
        gain = ratio(product - signed * level, np.where(spread > 1e-8 * (level_square + square), spread, 0))
        left = np.maximum(square - 2 * gain * product + gain**2 * level_square, 0)
        return found | _scaled("gain_free", signed - gain * level, left, noise[0], self.sigma)

    def of_moves(self, moves: Moves, after: Floats, placebo: Floats | None = None) -> list[Measured]:
        """Measure each contrast, given the logits after each move, and after each row's placebo change."""
        return [self.of_contrast(moves.take(items), after[items], placebo) for items in moves.by_contrast().values()]

    def move_statistics(self, moves: Moves, after: Floats, placebo: Floats | None = None) -> Statistics:
        """The statistics of one contrast's moves. Both directions weigh the same, whatever their numbers."""
        sides = [(Jackknife(self.blocks, moves.rows[side]), side) for side in (moves.forward, ~moves.forward)]

        def mean(values: Floats) -> Floats:
            forward, backward = (knife.means(values[side]) for knife, side in sides)
            return (forward + backward) / 2

        before = self.logits[moves.rows]
        ahead = moves.forward[:, None]
        logits = np.where(ahead, before, after), np.where(ahead, after, before)
        noise = np.zeros(1), np.zeros(1)
        if placebo is not None:
            wobble = self._probability_change(before, placebo[moves.rows])
            noise = mean((placebo[moves.rows] - before) ** 2), noise[1] if wobble is None else mean(wobble**2)
        found = self.statistics(mean, logits, self._probability_change(*logits), noise)
        forward, backward = (knife.means((logits[1] - logits[0])[side]) / self.sigma for knife, side in sides)
        return found | {"forward": forward, "backward": backward, "asymmetry": forward - backward}

    def of_contrast(self, moves: Moves, after: Floats, placebo: Floats | None = None) -> Measured:
        flips = self.outputs.decisions(self.logits[moves.rows]) != self.outputs.decisions(after)
        degrees = max(len(np.unique(self.blocks[moves.rows])) - 1, 1)
        statistics = self.move_statistics(moves, after, placebo)
        return Measured.of(statistics, flips.mean(0), len(np.unique(moves.unit)), degrees, placebo is not None)

    def _probability_change(self, before: Floats, after: Floats) -> Floats | None:
        start, end = self.outputs.probabilities(before), self.outputs.probabilities(after)
        return None if start is None or end is None else end - start

    def movement(self, rows: Indices, change: Floats, tests: int, placebo: Floats | None = None) -> Movement:
        """The root mean square of a change of logits, for the output where it is surest to be large."""
        knife = Jackknife(self.blocks, rows)
        noise = 0.0 if placebo is None else placebo**2
        square, gross = (knife.means(change**2 + sign * noise) / self.sigma**2 for sign in (-1, 1))
        confidence = Confidence(knife.degrees, tests * change.shape[1])
        sizes = confidence.root(square[0], np.sqrt(jackknife_variance(square)), gross[0])
        best = int(np.lexsort((sizes.value, sizes.floor))[-1])
        return Movement(**dict(sizes.at(best)), sigma=self.sigma[0, best])


def _scaled(scale: str, signed: Floats, square: Floats, noise: Floats, sigma: Floats) -> Statistics:
    return {
        f"{scale} m": signed / sigma,
        f"{scale} square": (square - noise) / sigma**2,
        f"{scale} gross": (square + noise) / sigma**2,
        f"{scale} raw": square / sigma**2,
    }
