"""The score tests: M and R with their confidence bounds, from outputs before and after a change of the concept.

M is the mean change and R its root mean square, both in units of σ, the standard deviation of the unedited output.
`Baseline` computes every statistic on all the groups and then with each group left out, so that the jackknife includes
the sampling error of σ. `Bounds` turns those statistics into intervals, and keeps the contrasts that can affect the
verdict.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, product
from typing import NamedTuple, TypeAlias

import numpy as np

from claimcard.core.arrays import Flags, Floats, Indices, Narrow, slices
from claimcard.core.record import Value
from claimcard.core.stats import (
    Confidence,
    Estimates,
    Jackknife,
    blocks_of,
    codes,
    distinct,
    jackknife_variance,
    left_out,
    membership,
    ratio,
)
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.options import Margins
from claimcard.evidence.records import Contrast, ContrastEffect, Effect, Movement, Scale
from claimcard.model.outputs import Outputs

MIN_PROBABILITY_SIGMA = 0.1
RELATIVE_ROUNDING = 1e-5
SWAPS_PER_SUM = 2**21  # Bounds the temporary arrays.
SCALES = ("logit", "probability", "gain_free")

# Named statistics, each [1 + groups, outputs]: on all the data, and then with each group left out.
Statistics: TypeAlias = dict[str, Floats]


class Noise(NamedTuple):
    """The mean square change that is not due to the concept: a placebo's change, or the sampling error of a gap."""

    logit: Floats | float = 0.0
    probability: Floats | float = 0.0


@dataclass(frozen=True, eq=False)
class Measured:
    """The statistics of one contrast of concept values, for every output, without confidence bounds.

    `edit_errors` are the additional standard errors from estimating an edit. For a mean square, they apply to its root.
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
        values = {name: resampled[0].copy() for name, resampled in statistics.items()}  # A view keeps every resample.
        variances = {name: jackknife_variance(resampled) for name, resampled in statistics.items()}
        return cls(values, variances, flip_rate, samples, degrees, has_placebo)

    @property
    def mean(self) -> Estimates:
        """The mean change in the output's own units, with an uncorrected 95% interval."""
        return Confidence(self.degrees).signed(self.values["mean"], np.sqrt(self.variances["mean"]))


class Baseline:
    """The unedited logits, `[rows, outputs]`, and their standard deviation `sigma`, `[1 + groups, outputs]`.

    `decided` marks the decisions that each row gets, which are the model's `own_decisions` if it has any. `samples` is
    the number of times that each swap is repeated with different random numbers.

    `answer_lengths` is `[rows, answers]`, if the lengths differ between rows. A longer answer is less likely for any
    input, so length is regressed out of σ. An inflated σ would make every effect look small.
    """

    def __init__(
        self,
        outputs: Outputs,
        raw: Floats,
        group: Indices,
        samples: int = 1,
        answer_lengths: Indices | None = None,
        own_decisions: Flags | None = None,
        leads: Floats | None = None,
    ) -> None:
        self.samples = samples
        self._answer_lengths = answer_lengths
        self.outputs = outputs
        self.group = group
        self.blocks: Narrow = blocks_of(group).astype(np.int32)
        self.logits = outputs.logits(raw)
        self.decided = outputs.decided(raw, own_decisions)
        self.has_own_decisions = own_decisions is not None
        self._leads = leads
        self.is_decision = outputs.may_tie and bool(((raw == 0) | (raw == 1)).all())

        # σ has a minimum, so that an output that varies only by rounding does not show an effect.
        largest = abs(self.logits if outputs.bounded else raw).max(None if outputs.exclusive else 0)
        min_sigma = np.maximum(RELATIVE_ROUNDING * largest, 1e-30)
        spread = self._spread(self.logits)
        self.varies = bool(
            (spread[0] > min_sigma).any() or (self.has_own_decisions and np.ptp(1 * self.decided, axis=0).any())
        )
        self.sigma = np.maximum(spread, min_sigma)

        self.probability_sigma: Floats | None = None
        probabilities = outputs.probabilities(self.logits)
        if probabilities is not None:
            self.probability_sigma = np.maximum(self._spread(probabilities), MIN_PROBABILITY_SIGMA)

    @property
    def leads(self) -> Floats:
        """How far each logit exceeds its cut-off. In a ranking, each row has a cut-off of its own."""
        return self.outputs.leads(self.logits) if self._leads is None else self._leads

    @cached_property
    def pooled(self) -> "Baseline":
        """A copy with all rows in one group, which is faster when a statistic's variance is not needed."""
        pooled = copy.copy(self)
        pooled.blocks = np.zeros_like(self.blocks)
        pooled.sigma = self.sigma[:1]
        pooled.probability_sigma = None if self.probability_sigma is None else self.probability_sigma[:1]
        return pooled

    @property
    def probability_unit(self) -> Floats | float:
        """The change of every logit that would change the probabilities by their σ, to first order."""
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

    def sampling_noise_in(self, swaps: Swaps, change: Floats) -> Floats:
        """Estimate the part of each squared change that is sampling noise.

        Once two sampled replies differ in any word they continue independently, so their scores differ even if the
        expected scores are equal. A change times the mean of the same swap's other samples is free of that noise.
        """
        if self.samples == 1 or not len(swaps):
            return np.zeros_like(change)
        same_swap = codes((swaps.unit * np.intp(len(swaps.names)) + swaps.contrast) * 2 + swaps.forward)
        counts = np.bincount(same_swap)[same_swap, None]
        others = (membership(same_swap, same_swap.max() + 1) @ change)[same_swap] - change
        return np.where(counts > 1, change**2 - change * ratio(others, counts - 1), 0.0)

    def statistics(self, means: Statistics, noise: Noise) -> Statistics:
        """Compute M and R² on each scale from the resampled means of `moments`."""
        signed, square = means["change"], means["square"]
        statistics = {"mean": signed, **_in_sigmas("logit", signed, square, noise.logit, self.sigma)}
        if "moved" not in means or self.probability_sigma is None:
            return statistics
        moved, moved_square = means["moved"], means["moved square"]
        statistics |= _in_sigmas("probability", moved, moved_square, noise.probability, self.probability_sigma)

        # The gain is the least-squares slope of the change on the logit. It only rescales confidence.
        level, level_square, product = means["level"], means["level square"], means["product"]
        level_variance = level_square - level**2
        varies = level_variance > 1e-8 * (level_square + square)
        gain = ratio(product - signed * level, np.where(varies, level_variance, 0))
        # The mean and the mean square of (change − gain × middle), expanded so that each resample has its own gain.
        residual_mean = signed - gain * level
        residual_square = np.maximum(square - 2 * gain * product + gain**2 * level_square, 0)
        return statistics | _in_sigmas("gain_free", residual_mean, residual_square, noise.logit, self.sigma)

    def measure_contrasts(self, swaps: Swaps, after: Floats, placebo: Floats | None = None) -> list[Measured]:
        """Measure each contrast from the logits after each swap, and the logits of each row's placebo."""
        return [
            self.measure_contrast(swaps.take(items), after[items], placebo) for items in swaps.by_contrast().values()
        ]

    def measure_contrast(self, swaps: Swaps, after: Floats, placebo: Floats | None = None) -> Measured:
        flips = self.outputs.decisions(self.logits[swaps.rows]) != self.outputs.decisions(after)
        return self._measure(swaps, after, placebo, flips)

    def measure_input_swaps(self, swaps: Swaps, placebo: Floats | None = None) -> dict[int, Measured]:
        """Compare each row's logits and decisions with its partner's, for each contrast with at least two groups."""
        measured = {}
        for contrast, subset in swaps.contrasts():
            flips = self.decided[subset.rows] != self.decided[subset.towards]
            if self.outputs.picks_one:
                flips = np.broadcast_to(flips.any(1, keepdims=True), flips.shape)
            if np.ptp(self.blocks[subset.rows]):
                measured[contrast] = self._measure(subset, None, placebo, flips)
        return measured

    def _measure(self, swaps: Swaps, after: Floats | None, placebo: Floats | None, flips: Flags) -> Measured:
        degrees = max(len(distinct(self.blocks[swaps.rows])) - 1, 1)
        statistics = self.swap_statistics(swaps, after, placebo)
        return Measured.of(statistics, flips.mean(0), swaps.units, degrees, has_placebo=placebo is not None)

    def swap_statistics(self, swaps: Swaps, after: Floats | None, placebo: Floats | None = None) -> Statistics:
        """Compute the statistics of one contrast's swaps. Both directions have equal weight, whatever their counts.

        `after` holds the logits after each swap. By default they are the partner's.
        """
        forward, backward = (self._means(swaps, is_forward, after, placebo) for is_forward in (True, False))
        means = {name: (forward[name] + backward[name]) / 2 for name in forward}
        statistics = self.statistics(means, Noise(means.get("placebo", 0.0), means.get("placebo moved", 0.0)))
        if self.samples > 1:
            # Unlike a placebo's change, sampling noise cannot be a real effect, so a clearance subtracts it too.
            sampling_noise = means["sampling noise"] / self.sigma**2
            statistics["logit square"] = statistics["logit square"] - sampling_noise
            statistics["logit raw"] = statistics["logit raw"] - sampling_noise

        # If patching changes the output in one direction only, a second pathway contributes.
        one_way, other_way = forward["change"] / self.sigma, backward["change"] / self.sigma
        return statistics | {"forward": one_way, "backward": other_way, "asymmetry": one_way - other_way}

    def _means(self, swaps: Swaps, is_forward: bool, after: Floats | None, placebo: Floats | None) -> Statistics:
        """Return the resampled means of the moments and the noise, over the swaps in one direction."""
        sums: Statistics = {}
        sizes = np.zeros(len(self.sigma) - 1 or 1)  # One for each block. A pooled baseline has a single block.
        # The samples of a swap are compared with each other, so they must be in one part.
        for part in slices(max(len(swaps), 1), SWAPS_PER_SUM * (1 if self.samples == 1 else len(swaps))):
            items = part.start + np.flatnonzero(swaps.forward[part] == is_forward)
            rows = swaps.rows[items]
            before = self.logits[rows]
            edited = self.logits[swaps.towards[items]] if after is None else after[items]
            first, second = (before, edited) if is_forward else (edited, before)
            terms = moments(first, second, self._probability_change(first, second))
            noise = {} if placebo is None else self._placebo_noise(before, placebo[rows])
            if self.samples > 1:
                noise["sampling noise"] = self.sampling_noise_in(swaps.take(items), second - first)
            blocks = self.blocks[rows]
            member = membership(blocks, len(sizes))
            sizes += np.bincount(blocks, minlength=len(sizes))
            for name, values in chain(terms, noise.items()):
                sums[name] = sums.get(name, 0) + member @ values
        return dict(zip(sums, ratio(left_out(np.array(list(sums.values()))), left_out(sizes[:, None])), strict=True))

    def _placebo_noise(self, before: Floats, placebo: Floats) -> Statistics:
        moved = self._probability_change(before, placebo)
        return {"placebo": (placebo - before) ** 2} | ({} if moved is None else {"placebo moved": moved**2})

    def _probability_change(self, before: Floats, after: Floats) -> Floats | None:
        start = self.outputs.probabilities(before)
        end = self.outputs.probabilities(after)
        return None if start is None or end is None else end - start

    def movement(self, rows: Indices, change: Floats, tests: int, noise: Floats | float = 0.0) -> Movement:
        """Measure the root mean square of a logit change, for the output with the highest lower bound.

        `noise` is the part of each squared change that is not due to the edit.
        """
        jackknife = Jackknife(self.blocks, rows)
        square = jackknife.means(change**2 - noise) / self.sigma**2
        gross = jackknife.means(change**2 + noise) / self.sigma**2
        confidence = Confidence(jackknife.degrees, tests * change.shape[1])
        sizes = confidence.root(square[0], np.sqrt(jackknife_variance(square)), gross[0])
        clearest = int(np.lexsort((sizes.value, sizes.floor))[-1])
        return Movement(**dict(sizes.at(clearest)), sigma=self.sigma[0, clearest], rows=len(rows))


def moments(first: Floats, second: Floats, moved: Floats | None) -> Iterator[tuple[str, Floats]]:
    """Yield the terms whose means give M and R, from the logits at each concept value and the probability change."""
    change = second - first
    yield "change", change
    yield "square", change**2
    if moved is not None:
        yield "moved", moved
        yield "moved square", moved**2
        middle = (first + second) / 2
        yield "level", middle
        yield "level square", middle**2
        yield "product", change * middle


def _in_sigmas(scale: str, signed: Floats, square: Floats, noise: Floats | float, sigma: Floats) -> Statistics:
    """Scale by σ. `square` subtracts the noise and `raw` does not. `gross` adds it, as its error widens the bounds."""
    return {
        f"{scale} m": signed / sigma,
        f"{scale} square": (square - noise) / sigma**2,
        f"{scale} gross": (square + noise) / sigma**2,
        f"{scale} raw": square / sigma**2,
    }


@dataclass(frozen=True, eq=False)
class Bounds:
    """The settings that turn measured contrasts into confidence bounds.

    Attributes:
        names, outputs: The two values of each contrast, and the tested outputs.
        places: The number of sites or subgroups that are tested.
        leading: The outputs that are eligible as an effect's main contrast.
        noise: For a 16-bit model, the rounding error in a change of each output's logit.
        probability_unit: The logit change that changes the probabilities by their σ, in root mean square.
        looks: The maximum number of interim analyses, including the final one.
        scored: The outputs whose scores are tested. With pairs, the flip rates alone test a refusal or a bare decision.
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
    scored: Flags | bool = True
    is_decision: bool = False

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
        bounds = cls(swaps.names, tested, baseline.sigma[0], margins, places, leading, noise, baseline.probability_unit)
        scored = np.arange(len(tested)) < baseline.outputs.ordinary
        return replace(bounds, scored=scored, is_decision=baseline.is_decision) if is_paired else bounds

    def effect_of(self, measured: dict[int, Measured], total: int) -> Effect:
        """Return the effect over a subset of the contrasts, keyed by their indices in `names`."""
        subset = replace(self, names=[self.names[contrast] for contrast in measured])
        return subset.effect(list(measured.values()), total)

    def contrasts(self, measured: Sequence[Measured]) -> list[Contrast]:
        """Return the point estimates of every contrast on every output."""
        cells = product(range(len(measured)), range(len(self.outputs)))
        return [self._contrast(measured[contrast], contrast, output) for contrast, output in cells]

    def effect(self, measured: Sequence[Measured], total: int) -> Effect:
        """Return the largest contrast, with any others that have the highest lower or upper bound on some scale."""
        estimates = [self._estimates(result) for result in measured]

        def largest(statistic: str, bound: str, weights: Floats | float) -> tuple[int, int]:
            table = np.array(
                [getattr(result[statistic], bound) * weights for result in estimates]
            )  # [contrasts, outputs]
            return divmod(int(np.where(self.scored, table, -np.inf).argmax()), table.shape[1])

        main = largest("logit r", "value", np.where(self.leading, 1.0, 1e-9))
        in_margin_units = self.sigma if self.margins.unit == "logit" else 1.0
        decisive = set()
        for statistic in estimates[0].keys() - {"mean", "asymmetry"}:
            decisive.add(largest(statistic, "floor", in_margin_units))
            decisive.add(largest(statistic, "ceiling", in_margin_units))

        def contrast_effect(contrast: int, output: int) -> ContrastEffect:
            return self._contrast_effect(measured[contrast], estimates[contrast], contrast, output)

        return Effect(
            **dict(contrast_effect(*main)),
            others=[contrast_effect(*cell) for cell in sorted(decisive - {main})],
            total=total,
            fewest=min(result.samples for result in measured),
            groups=min(result.degrees for result in measured) + 1,
            is_decision=self.is_decision,
        )

    def _estimates(self, measured: Measured) -> dict[str, Estimates]:
        # Bonferroni: a bound that could show use is corrected for every site or subgroup, contrast and output.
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
        return estimates if self.noise is None else self._widen_for_rounding(estimates, self.noise)

    def _widen_for_rounding(self, estimates: dict[str, Estimates], noise: Floats) -> dict[str, Estimates]:
        """Widen the intervals by the root mean square rounding error, which is the most that it can change M or R."""
        widened = {}
        for name, estimate in estimates.items():
            unit = 1.0 if name == "mean" else self.sigma
            if name.startswith("probability"):
                unit = self.probability_unit
            widened[name] = estimate.widened(noise / unit, is_signed=not name.endswith((" r", " raw")))
        return widened

    def _contrast(self, measured: Measured, contrast: int, output: int) -> Contrast:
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

    def _contrast_effect(
        self, measured: Measured, estimates: dict[str, Estimates], contrast: int, output: int
    ) -> ContrastEffect:
        def on_scale(scale: str) -> Scale:
            raw = estimates.get(f"{scale} raw")
            return Scale(
                m=estimates[f"{scale} m"].at(output),
                r=estimates[f"{scale} r"].at(output),
                raw_r=raw.at(output) if raw else None,
            )

        is_classifier = "probability m" in estimates
        return ContrastEffect(
            **dict(self._contrast(measured, contrast, output)),
            low=estimates["mean"].low[output],
            high=estimates["mean"].high[output],
            flip_rate=measured.flip_rate[output],
            sigma=self.sigma[output],
            forward=measured.values["forward"][output],
            backward=measured.values["backward"][output],
            asymmetry=estimates["asymmetry"].at(output),
            logit=on_scale("logit"),
            probability=on_scale("probability") if is_classifier else None,
            gain_free=on_scale("gain_free") if is_classifier else None,
        )


def _leading_outputs(baseline: Baseline, pairs: Swaps | None) -> Flags:
    """Mark the outputs that may be a card's main one. With many classes, those most often flipped, or predicted."""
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
