"""Setting bounds on measured contrasts, and keeping the few that a verdict can turn on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from claimcard.core.arrays import Flags, Floats
from claimcard.core.margins import Margins
from claimcard.core.record import Value
from claimcard.core.stats import Confidence, Estimates
from claimcard.measure.baseline import Baseline, Measured
from claimcard.measure.records import Contrast, ContrastEffect, Effect, Scale
from claimcard.measure.swaps import Swaps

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
