"""From outputs before and after a change of the concept, to M and R with their variances.

M is the mean change and R its root mean square, both in units of σ, the spread of the unedited output. Every statistic
is computed on all the groups and then with each left out, so that the jackknife also carries σ's own error.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.record import Value
from claimcard.core.stats import (
    Confidence,
    Estimates,
    Jackknife,
    blocks_of,
    codes,
    jackknife_variance,
    membership,
    ratio,
)
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.options import Margins
from claimcard.evidence.records import Contrast, ContrastEffect, Effect, Movement, Scale
from claimcard.model.outputs import Outputs

LEAST_PROBABILITY_SIGMA = 0.1
ROUNDING = 1e-5

# Named statistics, each [1 + groups, outputs]: on all the data, and then with each group left out.
Statistics: TypeAlias = dict[str, Floats]
# From a value for each change, [changes, outputs], to its mean in each resample, [1 + groups, outputs].
Mean: TypeAlias = Callable[[Floats], Floats]


class Noise(NamedTuple):
    """The mean square change that is not the concept's: a placebo's, or the sampling error of a gap."""

    logit: Floats | float = 0.0
    probability: Floats | float = 0.0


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

    @property
    def mean(self) -> Estimates:
        """The mean change in the output's own units, with its plain 95% interval."""
        return Confidence(self.degrees).signed(self.values["mean"], np.sqrt(self.variances["mean"]))


class Baseline:
    """The unedited logits, `[rows, outputs]`, and their spread `sigma`, `[1 + groups, outputs]`.

    `decided` marks the decisions that each row gets, which are the model's `own_decisions` if it has any.
    With several `samples`, each swap comes so many times, with other random numbers.

    `answer_lengths` is `[rows, answers]`, where those differ between rows. A longer answer is less likely whatever the
    text, and that must not pass for spread: a large σ would make any effect look small.
    """

    def __init__(
        self,
        outputs: Outputs,
        raw: Floats,
        group: Indices,
        samples: int = 1,
        answer_lengths: Indices | None = None,
        own_decisions: Flags | None = None,
    ) -> None:
        self.samples = samples
        self._answer_lengths = answer_lengths
        self.outputs = outputs
        self.group = group
        self.blocks = blocks_of(group)
        self.logits = outputs.logits(raw)
        self.decided = outputs.decided(raw, own_decisions)
        self.has_own_decisions = own_decisions is not None

        # An output that varies only by rounding must not make rounding look like an effect.
        magnitudes = abs(self.logits if outputs.bounded else raw)
        largest = magnitudes.max() if outputs.exclusive else magnitudes.max(0)
        least_sigma = np.maximum(ROUNDING * largest, 1e-30)
        spread = self._spread(self.logits)
        self.varies = bool(
            (spread[0] > least_sigma).any() or (self.has_own_decisions and np.ptp(1 * self.decided, axis=0).any())
        )
        self.sigma = np.maximum(spread, least_sigma)

        self.probability_sigma: Floats | None = None
        probabilities = outputs.probabilities(self.logits)
        if probabilities is not None:
            self.probability_sigma = np.maximum(self._spread(probabilities), LEAST_PROBABILITY_SIGMA)

    @cached_property
    def pooled(self) -> "Baseline":
        """The same with all the rows in one group: quick, where only a statistic's value is wanted."""
        pooled = copy.copy(self)
        pooled.blocks = np.zeros_like(self.blocks)
        pooled.sigma = self.sigma[:1]
        pooled.probability_sigma = None if self.probability_sigma is None else self.probability_sigma[:1]
        return pooled

    @property
    def probability_unit(self) -> Floats | float:
        """The small change of every logit that would move the probabilities by their σ."""
        probabilities = self.outputs.probabilities(self.logits)
        if probabilities is None or self.probability_sigma is None:
            return 1.0
        slope = np.sqrt(((probabilities * (1 - probabilities)) ** 2).mean(0))
        return self.probability_sigma[0] / np.maximum(slope, 1e-30)

    def _spread(self, values: Floats) -> Floats:
        jackknife = Jackknife(self.blocks)
        centred = values - values.mean(0)
        if self._answer_lengths is not None:
            lengths = self._answer_lengths - self._answer_lengths.mean(0)
            centred = centred - lengths @ np.linalg.lstsq(lengths, centred, rcond=1e-8)[0]
        sum_of_squares = jackknife.sums(centred**2) - jackknife.counts * jackknife.means(centred) ** 2
        return np.sqrt(np.maximum(ratio(sum_of_squares, jackknife.counts - 1), 0))

    def chance_in(self, swaps: Swaps, change: Floats) -> Floats:
        """The part of each squared change that is the luck of sampling.

        Replies that part over any word go on by chance, so their scores differ even where the expected ones do not.
        A change times the mean of the same swap's other samples has no such part.
        """
        if self.samples == 1:
            return np.zeros_like(change)
        same_swap = codes((swaps.unit * len(swaps.names) + swaps.contrast) * 2 + swaps.forward)
        counts = np.bincount(same_swap)[same_swap, None]
        others = (membership(same_swap, same_swap.max() + 1) @ change)[same_swap] - change
        return np.where(counts > 1, change**2 - change * ratio(others, counts - 1), 0.0)

    def statistics(self, mean: Mean, first: Floats, second: Floats, moved: Floats | None, noise: Noise) -> Statistics:
        """M and R² on each scale, from the logits at each concept value. `moved` is the change of probability."""
        change = second - first
        signed = mean(change)
        square = mean(change**2)
        statistics = {"mean": signed, **_in_sigmas("logit", signed, square, noise.logit, self.sigma)}
        if moved is None or self.probability_sigma is None:
            return statistics
        statistics |= _in_sigmas("probability", mean(moved), mean(moved**2), noise.probability, self.probability_sigma)

        # The gain is the least-squares slope of the change on the logit. It only rescales confidence.
        middle = (first + second) / 2
        level = mean(middle)
        level_square = mean(middle**2)
        product = mean(change * middle)
        level_variance = level_square - level**2
        varies = level_variance > 1e-8 * (level_square + square)
        gain = ratio(product - signed * level, np.where(varies, level_variance, 0))
        # The mean and the mean square of (change − gain × middle), expanded so that each resample has its own gain.
        signed_left = signed - gain * level
        square_left = np.maximum(square - 2 * gain * product + gain**2 * level_square, 0)
        return statistics | _in_sigmas("gain_free", signed_left, square_left, noise.logit, self.sigma)

    def of_each_contrast(self, swaps: Swaps, after: Floats, placebo: Floats | None = None) -> list[Measured]:
        """Measure each contrast, given the logits after each swap, and after each row's placebo change."""
        return [self.of_contrast(swaps.take(items), after[items], placebo) for items in swaps.by_contrast().values()]

    def of_contrast(self, swaps: Swaps, after: Floats, placebo: Floats | None = None) -> Measured:
        flips = self.outputs.decisions(self.logits[swaps.rows]) != self.outputs.decisions(after)
        return self._measured(swaps, after, placebo, flips)

    def of_swapped_inputs(self, swaps: Swaps, placebo: Floats | None = None) -> dict[int, Measured]:
        """Each row against its partner, with their real decisions, for each contrast that has at least two groups."""
        measured = {}
        for contrast, items in swaps.by_contrast().items():
            own = swaps.take(items)
            flips = self.decided[own.rows] != self.decided[own.towards]
            if self.outputs.picks_one:
                flips = np.broadcast_to(flips.any(1, keepdims=True), flips.shape)
            if np.ptp(self.blocks[own.rows]):
                measured[contrast] = self._measured(own, self.logits[own.towards], placebo, flips)
        return measured

    def _measured(self, swaps: Swaps, after: Floats, placebo: Floats | None, flips: Flags) -> Measured:
        degrees = max(len(np.unique(self.blocks[swaps.rows])) - 1, 1)
        statistics = self.swap_statistics(swaps, after, placebo)
        return Measured.of(statistics, flips.mean(0), swaps.units, degrees, has_placebo=placebo is not None)

    def swap_statistics(self, swaps: Swaps, after: Floats, placebo: Floats | None = None) -> Statistics:
        """The statistics of one contrast's swaps. Both directions weigh the same, whatever their numbers."""
        forward_jackknife = Jackknife(self.blocks, swaps.rows[swaps.forward])
        backward_jackknife = Jackknife(self.blocks, swaps.rows[~swaps.forward])

        def mean(values: Floats) -> Floats:
            return (
                forward_jackknife.means(values[swaps.forward]) + backward_jackknife.means(values[~swaps.forward])
            ) / 2

        before = self.logits[swaps.rows]
        first = np.where(swaps.forward[:, None], before, after)
        second = np.where(swaps.forward[:, None], after, before)
        noise = Noise()
        if placebo is not None:
            twins = placebo[swaps.rows]
            wobble = self._probability_change(before, twins)
            noise = Noise(mean((twins - before) ** 2), 0.0 if wobble is None else mean(wobble**2))
        statistics = self.statistics(mean, first, second, self._probability_change(first, second), noise)
        if self.samples > 1:  # Unlike a placebo's change, this is surely not the concept's, so it also helps to clear.
            chance = mean(self.chance_in(swaps, second - first)) / self.sigma**2
            statistics["logit square"] = statistics["logit square"] - chance
            statistics["logit raw"] = statistics["logit raw"] - chance

        # If patching one way moves the output and the reverse does not, a second pathway shares the work.
        change = second - first
        forward = forward_jackknife.means(change[swaps.forward]) / self.sigma
        backward = backward_jackknife.means(change[~swaps.forward]) / self.sigma
        return statistics | {"forward": forward, "backward": backward, "asymmetry": forward - backward}

    def _probability_change(self, before: Floats, after: Floats) -> Floats | None:
        start = self.outputs.probabilities(before)
        end = self.outputs.probabilities(after)
        return None if start is None or end is None else end - start

    def movement(self, rows: Indices, change: Floats, tests: int, noise: Floats | float = 0.0) -> Movement:
        """The root mean square of a change of logits, for the output where it is surest to be large.

        `noise` is the part of each square that is not the edit's.
        """
        jackknife = Jackknife(self.blocks, rows)
        square = jackknife.means(change**2 - noise) / self.sigma**2
        gross = jackknife.means(change**2 + noise) / self.sigma**2
        confidence = Confidence(jackknife.degrees, tests * change.shape[1])
        sizes = confidence.root(square[0], np.sqrt(jackknife_variance(square)), gross[0])
        surest = int(np.lexsort((sizes.value, sizes.floor))[-1])
        return Movement(**dict(sizes.at(surest)), sigma=self.sigma[0, surest], rows=len(rows))


def _in_sigmas(scale: str, signed: Floats, square: Floats, noise: Floats | float, sigma: Floats) -> Statistics:
    """`square` is less the noise, and `raw` is not. `gross` adds it, since the noise's own error widens the bounds."""
    return {
        f"{scale} m": signed / sigma,
        f"{scale} square": (square - noise) / sigma**2,
        f"{scale} gross": (square + noise) / sigma**2,
        f"{scale} raw": square / sigma**2,
    }


# MERGED: Setting bounds on measured contrasts, and keeping the few that a verdict can turn on.


SCALES = ("logit", "probability", "gain_free")


@dataclass(frozen=True, eq=False)
class Bounds:
    """What bounds depend on besides the data.

    Attributes:
        names, outputs: The two values of each contrast, and the tested outputs.
        places: The number of sites, or of groups, that are tested.
        leading: The outputs that an effect may be headed by.
        noise: For a 16-bit model, the rounding in a change of each output's logit.
        probability_unit: The change of logit that moves the probabilities by their σ, in root mean square.
        looks: At how many sizes of its sample an effect may be looked at.
    """

    names: list[tuple[Value, Value]]
    outputs: list[str]
    sigma: Floats
    margins: Margins
    places: int
    leading: Flags
    noise: Floats | None = None
    probability_unit: Floats | float = 1.0
    looks: int = 1

    @classmethod
    def of(
        cls,
        baseline: Baseline,
        swaps: Swaps,
        margins: Margins,
        places: int,
        noise: Floats | None,
        is_paired: bool = True,
    ) -> "Bounds":
        leading = _leading_outputs(baseline, swaps if is_paired else None)
        tested = baseline.outputs.tested
        return cls(swaps.names, tested, baseline.sigma[0], margins, places, leading, noise, baseline.probability_unit)

    def effect_of(self, measured: dict[int, Measured], total: int) -> Effect:
        """The effect over some of the contrasts, which are given by their places in `names`."""
        own = replace(self, names=[self.names[contrast] for contrast in measured])
        return own.effect(list(measured.values()), total)

    def contrasts(self, measured: Sequence[Measured]) -> list[Contrast]:
        """Every contrast on every output, in brief."""
        cells = product(range(len(measured)), range(len(self.outputs)))
        return [self._brief(measured[contrast], contrast, output) for contrast, output in cells]

    def effect(self, measured: Sequence[Measured], total: int) -> Effect:
        """The largest contrast, and each other one that sets the highest lower or upper bound on some scale."""
        estimates = [self._estimates(each) for each in measured]

        def largest(statistic: str, bound: str, weights: Floats | float) -> tuple[int, int]:
            table = np.array([getattr(each[statistic], bound) * weights for each in estimates])  # [contrasts, outputs]
            return divmod(int(table.argmax()), table.shape[1])

        head = largest("logit r", "value", np.where(self.leading, 1.0, 1e-9))
        in_margin_units = self.sigma if self.margins.unit == "logit" else 1.0
        decisive = set()
        for statistic in estimates[0].keys() - {"mean", "asymmetry"}:
            decisive.add(largest(statistic, "floor", in_margin_units))
            decisive.add(largest(statistic, "ceiling", in_margin_units))

        def in_full(contrast: int, output: int) -> ContrastEffect:
            return self._in_full(measured[contrast], estimates[contrast], contrast, output)

        return Effect(
            **dict(in_full(*head)),
            others=[in_full(*cell) for cell in sorted(decisive - {head})],
            total=total,
            fewest=min(each.samples for each in measured),
            groups=min(each.degrees for each in measured) + 1,
        )

    def _estimates(self, measured: Measured) -> dict[str, Estimates]:
        # Bonferroni: a bound that could show use allows for every place, contrast and output.
        confidence = Confidence(measured.degrees, self.places * len(self.names) * len(self.outputs), self.looks)
        values = measured.values

        def error(statistic: str) -> Floats:
            return np.sqrt(measured.variances[statistic])

        def signed(statistic: str) -> Estimates:
            edit_error = measured.edit_errors.get(statistic, 0.0)
            return confidence.signed(values[statistic], np.hypot(error(statistic), edit_error))

        estimates = {"mean": signed("mean"), "asymmetry": signed("asymmetry")}
        for scale in SCALES:
            square = f"{scale} square"
            raw = f"{scale} raw"
            if square not in values:  # A regressor has only the first scale.
                continue
            edit_error = measured.edit_errors.get(square, 0.0)
            estimates[f"{scale} m"] = signed(f"{scale} m")
            estimates[f"{scale} r"] = confidence.root(
                values[square], error(square), values[f"{scale} gross"], edit_error
            )
            if measured.has_placebo:
                estimates[raw] = confidence.root(values[raw], error(raw), values[raw])
        return estimates if self.noise is None else self._beyond_rounding(estimates, self.noise)

    def _beyond_rounding(self, estimates: dict[str, Estimates], noise: Floats) -> dict[str, Estimates]:
        """Rounding can move M or R by at most its own root mean square, so nothing is cleared or shown inside it."""
        widened = {}
        for name, found in estimates.items():
            unit = 1.0 if name == "mean" else self.sigma
            if name.startswith("probability"):
                unit = self.probability_unit
            widened[name] = found.widened(noise / unit, is_signed=not name.endswith((" r", " raw")))
        return widened

    def _brief(self, measured: Measured, contrast: int, output: int) -> Contrast:
        first, second = self.names[contrast]
        return Contrast(
            first=first,
            second=second,
            output=self.outputs[output],
            samples=measured.samples,
            mean=measured.values["mean"][output],
            m=measured.values["logit m"][output],
            r=np.sqrt(max(measured.values["logit square"][output], 0)),
        )

    def _in_full(
        self, measured: Measured, estimates: dict[str, Estimates], contrast: int, output: int
    ) -> ContrastEffect:
        def on(scale: str) -> Scale:
            raw = estimates.get(f"{scale} raw")
            return Scale(
                m=estimates[f"{scale} m"].at(output),
                r=estimates[f"{scale} r"].at(output),
                raw_r=raw.at(output) if raw else None,
            )

        is_classifier = "probability m" in estimates
        return ContrastEffect(
            **dict(self._brief(measured, contrast, output)),
            low=estimates["mean"].low[output],
            high=estimates["mean"].high[output],
            flip_rate=measured.flip_rate[output],
            sigma=self.sigma[output],
            forward=measured.values["forward"][output],
            backward=measured.values["backward"][output],
            asymmetry=estimates["asymmetry"].at(output),
            logit=on("logit"),
            probability=on("probability") if is_classifier else None,
            gain_free=on("gain_free") if is_classifier else None,
        )


def _leading_outputs(baseline: Baseline, pairs: Swaps | None) -> Flags:
    """The outputs that may head a card. Of many classes: those whose answers change most, or are given most."""
    count = len(baseline.outputs.tested)
    if not baseline.outputs.picks_one:
        return np.ones(count, dtype=bool)
    answers = baseline.logits.argmax(1)
    counted = answers
    if pairs is not None:
        flipped = answers[pairs.rows] != answers[pairs.towards]
        counted = answers[pairs.rows[flipped]] if flipped.any() else answers
    counts = np.bincount(counted, minlength=count)
    return counts >= counts.max() / 2
