"""The effect measurements stored on a card, and functions that compare one output change with another.

σ is the standard deviation of the unedited output. A change is an array `[swaps, outputs]`, in units of σ.
"""

from dataclasses import dataclass

import numpy as np

from claimcard.core.arrays import Floats, Indices
from claimcard.core.record import Estimate, Record, Value
from claimcard.core.stats import Confidence, Jackknife, blocks_of, jackknife_variance, ratio

ANY_ANSWER = "an answer"  # The `decision` of a flip rate that is pooled over mutually exclusive classes.
NO_EFFECT = 1e-3
MIN_CARRIED_SHARE = 0.5
MAX_MISS = 0.5  # The largest relative error at which a change counts as reproducing the whole effect.
UNBOUNDED = 10.0  # Stored numbers must be finite, so a bound of ±1000% means unbounded.


class Scale(Record):
    """An effect on one scale, in σ: its signed mean `m` and its root mean square `r`.

    With placebos, their noise is subtracted from `r`, and `raw_r` is the value before that subtraction.
    """

    m: Estimate
    r: Estimate
    raw_r: Estimate | None = None

    @property
    def r_for_clearance(self) -> Estimate:
        """R without the placebo subtraction, since a placebo that triggers another shortcut would hide real use."""
        return self.raw_r or self.r


class Contrast(Record):
    """The change in one output between two concept values. `mean` is in logits, and `m` and `r` are in σ."""

    first: Value
    second: Value
    output: str
    samples: int
    mean: float
    m: float
    r: float


class ContrastEffect(Contrast):
    """A contrast with all the statistics that a verdict needs.

    Attributes:
        low, high: The 95% interval of `mean`.
        forward, backward: The signed effect, in σ, of editing inputs with the first value and with the second.
        asymmetry: `forward` minus `backward`.
        gain_free: The effect on logits after removing a uniform rescaling of confidence.
    """

    low: float
    high: float
    flip_rate: float
    sigma: float
    forward: float
    backward: float
    asymmetry: Estimate
    logit: Scale
    probability: Scale | None
    gain_free: Scale | None


class Effect(ContrastEffect):
    """The contrast with the largest R, plus in `others` every contrast that sets a bound used by the verdict.

    With many classes, the main contrast is chosen among the classes that the model predicts.

    Attributes:
        total: The number of pairs, or of examples if there are no pairs.
        fewest: The sample size of the smallest contrast.
        groups: The number of independent groups in the smallest contrast, capped at 1,000.
        is_decision: Whether the outputs are bare decisions. M and R then only restate the flips, and are not tested.
    """

    others: list[ContrastEffect]
    total: int
    fewest: int
    groups: int | None = None
    is_decision: bool = False

    @property
    def decisive(self) -> list[ContrastEffect]:
        return [self, *self.others]


class Movement(Estimate):
    """The root mean square change, in σ, of the output that changed most, measured on `rows` rows."""

    sigma: float
    rows: int | None = None


class FlipRate(Record):
    """The flip rate of one decision, between the `first` and `second` concept values.

    Attributes:
        decision: A description of the decision.
        output: The class or label that is decided. None if several are pooled.
        percentile: For a score without a threshold, the percentile that is used as one.
        at_stake: The number of eligible cases, which get the decision under either value.
        only_first, only_second: The number of cases that get the decision under only that value.
        flips: The number of changed decisions. A change from one class to another is one flip but two cases.
        share: The flip rate: the share of eligible cases that get the decision under only one value.
        units, changed_units: The number of independent units with an eligible case, and the sum of their flip rates.
            For pooled exclusive classes, the sum is over rates of changed predictions.
        is_binomial: Whether every unit's rate is 0 or 1, so that the bounds are Clopper–Pearson bounds.
        low, high: The 95% interval of the units' mean rate, extended to include `share`.
        floor: The lower bound that can show use, corrected for the number of tests and for any placebo.
        ceiling: The one-sided 95% upper bound on the units' mean rate. A clearance needs it below the margin.
        pooled_ceiling: The upper bound on `share`, if units have several cases.
        rounding_ceiling: For a 16-bit model, the upper bound if rounding had masked part of each change.
        placebo: The flip rate between each input and its placebo, or a second call to a noisy model.
        smoothed, smoothed_floor: The estimate and lower bound under the `smoothed` rule, whose cards have no `units`.
    """

    first: Value
    second: Value
    decision: str
    output: str | None
    percentile: int | None = None
    pairs: int
    at_stake: int
    only_first: int
    only_second: int
    flips: int
    share: float
    units: int | None = None
    changed_units: float | None = None
    is_binomial: bool | None = None
    low: float
    high: float
    floor: float
    ceiling: float
    pooled_ceiling: float | None = None
    rounding_ceiling: float | None = None
    placebo: float | None
    smoothed: float | None = None
    smoothed_floor: float | None = None

    @property
    def independent_cases(self) -> int:
        return self.at_stake if self.units is None else self.units


class ErrorChange(Record):
    """The change in the errors within one label, from the `first` concept value to the `second`.

    Attributes:
        errors: The name of these errors, such as `false positives`.
        group: A phrase describing the subgroup that they are counted in. None for all the pairs.
        cases: The number of pairs that are misclassified under either value.
        only_first, only_second: The number that are misclassified under only that value.
        net: The mean, over the independent `units`, of (`only_second` − `only_first`) / `cases`.
        p_value: From an exact two-sided sign test over the units. `tests` is the number of such tests.
        floor: The lower bound on the magnitude of `net`, corrected for the number of tests.
    """

    first: Value
    second: Value
    label: Value
    errors: str
    group: str | None
    cases: int
    only_first: int
    only_second: int
    units: int
    net: float
    p_value: float
    tests: int
    floor: float


class AnswerChange(Record):
    """The number of pairs whose predicted class changes from `before` to `after`."""

    before: str
    after: str
    pairs: int


class Decisions(FlipRate):
    """The flip rate with the highest lower bound among all contrasts, at the user's operating point.

    Attributes:
        contrasts: The flip rate for every two concept values, at each percentile if there is no threshold.
        classes: With several classes or labels, the flip rate of each one that some case gets.
        changes: With many classes, the most common changes of prediction.
        untested: The classes or labels that no case gets.
    """

    threshold: float | None
    top: float | None
    contrasts: list[FlipRate]
    classes: list[FlipRate]
    changes: list[AnswerChange]
    untested: list[str]


class TippingPoint(Record):
    """The least confounding or label noise that would explain an unpaired result if the model ignored the concept.

    Attributes:
        correlation: The correlation between the concept and the task-relevant feature.
        label_noise: The fraction of wrong labels. None without labels, or if no noise rate explains the result.
    """

    correlation: float
    label_noise: float | None


class Illusion(Record):
    """The result of the interpretability illusion test.

    Attributes:
        moved: The share of the effect retained by the component along which real inputs vary.
        read: The share of the effect retained by the component that the model reads.
        stretch: The Mahalanobis length of the edit, relative to that of a real change.
    """

    moved: float
    read: float | None
    stretch: float
    passed: bool


@dataclass(frozen=True)
class Share:
    """A share of an effect, with its 95% interval. The default is for an effect indistinguishable from zero."""

    value: float = 0.0
    low: float = -UNBOUNDED
    high: float = UNBOUNDED

    @property
    def is_bounded(self) -> bool:
        return self.low > -UNBOUNDED and self.high < UNBOUNDED

    @property
    def rest(self) -> "Share":
        return Share(1 - self.value, 1 - self.high, 1 - self.low) if self.is_bounded else Share(1 - self.value)

    def figures(self, name: str) -> dict[str, float]:
        """Return the value and its bounds as entries for `Finding.figures`."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def __str__(self) -> str:
        return f"{self.value:z.0%} ({self.low:z.0%} to {self.high:z.0%})" if self.is_bounded else "an unknown share"


def effect_size(change: Floats) -> float:
    """Return the largest root mean square change of any output."""
    return float(np.sqrt((change**2).mean(0).max()))


def share(part: Floats, whole: Floats) -> float:
    """Return the share of `whole` that `part` reproduces, as a regression slope. 0 if `whole` is negligible."""
    return float((part * whole).sum() / (whole**2).sum()) if effect_size(whole) > NO_EFFECT else 0.0


def bounded_share(part: Floats, whole: Floats, groups: Indices, edit_error: float = 0.0) -> Share:
    """Estimate the share with a jackknife interval. `edit_error` is an additional, independent standard error."""
    if effect_size(whole) <= NO_EFFECT:
        return Share()
    if len(np.unique(groups)) < 2:
        return Share(share(part, whole))
    jackknife = Jackknife(blocks_of(groups))
    products = jackknife.sums((part * whole).sum(1, keepdims=True))
    squares = jackknife.sums((whole**2).sum(1, keepdims=True))
    slopes = ratio(products, squares)
    error = np.sqrt(jackknife_variance(slopes) + edit_error**2)
    estimate = Confidence(jackknife.degrees).signed(slopes[0], error).at(0)
    return Share(estimate.value, max(estimate.low, -UNBOUNDED), min(estimate.high, UNBOUNDED))


def carries(share_low: float, miss: float) -> bool:
    """Whether a candidate carries an effect: over half of it on average, and also closely from pair to pair."""
    return share_low > MIN_CARRIED_SHARE and miss <= MAX_MISS


def relative_miss(part: Floats, whole: Floats) -> float:
    """Return the distance from `part` to `whole`, relative to `whole`: 0 if they are equal, and 1 if `part` is zero."""
    return float(np.linalg.norm(part - whole) / np.linalg.norm(whole)) if effect_size(whole) > NO_EFFECT else 1.0
