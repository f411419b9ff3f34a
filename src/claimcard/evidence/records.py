"""Effects as they stand on a card. σ is the standard deviation of the unedited output."""

from dataclasses import dataclass

import numpy as np

from claimcard.core.arrays import Floats, Indices
from claimcard.core.record import Estimate, Record, Value
from claimcard.core.stats import Confidence, Jackknife, blocks_of, jackknife_variance, ratio

ANY_ANSWER = "an answer"  # The decision of a stake that is pooled over many classes.


class Scale(Record):
    """An effect on one scale, in σ: its signed mean `m`, and its root mean square `r`.

    With placebo twins, their noise is subtracted from `r`, and `raw_r` is the same figure before that.
    """

    m: Estimate
    r: Estimate
    raw_r: Estimate | None = None

    @property
    def r_to_clear(self) -> Estimate:
        """A placebo that touches a second shortcut would hide real use, so clearing subtracts nothing."""
        return self.raw_r or self.r


class Contrast(Record):
    """One output's change from one concept value to another. `mean` is in logits, and `m` and `r` in their σ."""

    first: Value
    second: Value
    output: str
    samples: int
    mean: float
    m: float
    r: float


class ContrastEffect(Contrast):
    """A contrast with all that a verdict needs.

    Attributes:
        low, high: The 95% interval of `mean`.
        forward, backward: The signed effect, in σ, of editing runs of the first value and of the second.
        asymmetry: Their difference.
        gain_free: On logits, once a rescaling of confidence is taken out.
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
    """The contrast with the largest R, and in `others` each contrast that sets one of the bounds on the verdict.

    Of many classes, the first is chosen among those that the model gives as answers.

    `total` counts the pairs (or, without pairs, the examples), and `fewest` those behind the thinnest contrast.
    `groups` counts the independent groups behind that contrast, up to 1,000.
    """

    others: list[ContrastEffect]
    total: int
    fewest: int
    groups: int | None = None

    @property
    def decisive(self) -> list[ContrastEffect]:
        return [self, *self.others]


class Movement(Estimate):
    """The root mean square change of the output that moved most, in σ, on so many `rows`."""

    sigma: float
    rows: int | None = None


class Stake(Record):
    """The flip rate of one decision, between the `first` concept value and the `second`.

    Attributes:
        decision: What a case gets, in words.
        output: The class or label that is decided. None where they are pooled.
        percentile: For a score without a threshold, the percentile that stands in for one.
        at_stake: The cases that get the decision under either value.
        only_first, only_second: Those that get it under that value alone.
        flips: The decisions that change. A change from one class to another is one flip, and two cases.
        share: The share of all the cases that get the decision under only one value.
        units, changed_units: The independent units with any case, and the sum of their own shares. For pooled rival
            classes, the shares are of changed answers.
        is_binomial: Whether each of those shares is 0 or 1, so that the bounds are Clopper–Pearson's.
        low, high: The 95% interval of the units' mean share, extended to include `share`.
        floor: The lower bound that can show use: corrected for the number of tests, and for any placebo.
        ceiling: The one-sided 95% upper bound on the units' mean share, which must be under the margin to clear.
        pooled_ceiling: Where units have several cases, the same for `share`.
        rounding_ceiling: For a 16-bit model, the same if rounding had swallowed a part of each change.
        placebo: The flip rate between each input and its placebo twin, or a second call to a noisy model.
        smoothed, smoothed_floor: On a card of the rule `smoothed`, its estimate and lower bound. It has no `units`.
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
    """How the errors within one label change from the `first` concept value to the `second`.

    Attributes:
        errors: What they are called, such as `false positives`.
        group: The named group that they are counted in, as a phrase. None for all the pairs.
        cases: The pairs that are wrong under either value.
        only_first, only_second: Those that are wrong under that value alone.
        net: The mean, over the independent `units`, of (`only_second` − `only_first`) / `cases`.
        p_value: From an exact two-sided sign test over the units. It is one of so many `tests`.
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
    """How many pairs go from one top answer to another."""

    before: str
    after: str
    pairs: int


class Decisions(Stake):
    """The decisions of the two concept values that differ most surely, at the user's operating point.

    Attributes:
        contrasts: The same for every two concept values, and for a score without a threshold at each percentile.
        classes: The same for each class or label that some case gets, where there are several.
        changes: Of many classes, the commonest changes of answer.
        untested: The classes or labels that no case gets.
    """

    threshold: float | None
    top: float | None
    contrasts: list[Stake]
    classes: list[Stake]
    changes: list[AnswerChange]
    untested: list[str]


class TippingPoint(Record):
    """Without pairs: the least fault in the data that would give this result in a model that ignores the concept.

    Attributes:
        correlation: Between the concept and the task's feature.
        label_noise: The share of wrong labels. None without labels, or where no amount would do.
    """

    correlation: float
    label_noise: float | None


class Illusion(Record):
    """The illusion test.

    Attributes:
        moved, read: The share of the effect that is kept by the part that real inputs move, and that the model reads.
        stretch: The edit's length over that of a real change, in the states' own spread.
    """

    moved: float
    read: float | None
    stretch: float
    passed: bool


# MERGED: Setting one change of the outputs beside another. Changes are `[swaps, outputs]`, in σ.


NO_EFFECT = 1e-3
CARRIES = 0.5  # The largest miss of a change that still counts as carrying the whole.
WIDEST = 10.0  # A bound of ±1000% stands for none, since a stored number must be finite.


@dataclass(frozen=True)
class Share:
    """A share with its 95% interval. By default, that of an effect which cannot be told from zero."""

    value: float = 0.0
    low: float = -WIDEST
    high: float = WIDEST

    @property
    def is_bounded(self) -> bool:
        return self.low > -WIDEST and self.high < WIDEST

    @property
    def rest(self) -> "Share":
        return Share(1 - self.value, 1 - self.high, 1 - self.low) if self.is_bounded else Share(1 - self.value)

    def figures(self, name: str) -> dict[str, float]:
        """As a finding stores it."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def __str__(self) -> str:
        return f"{self.value:z.0%} ({self.low:z.0%} to {self.high:z.0%})" if self.is_bounded else "an unknown share"


def size(change: Floats) -> float:
    """The root mean square of the output that moved most."""
    return float(np.sqrt((change**2).mean(0).max()))


def share(part: Floats, whole: Floats) -> float:
    """How much of `whole` a change reproduces: the slope of one on the other. 0 if there is nothing to share."""
    return float((part * whole).sum() / (whole**2).sum()) if size(whole) > NO_EFFECT else 0.0


def bounded_share(part: Floats, whole: Floats, groups: Indices, edit_error: float = 0.0) -> Share:
    """`share`, with an interval from leaving out each group. `edit_error` is a further, independent standard error."""
    if size(whole) <= NO_EFFECT:
        return Share()
    if len(np.unique(groups)) < 2:
        return Share(share(part, whole))
    jackknife = Jackknife(blocks_of(groups))
    products = jackknife.sums((part * whole).sum(1, keepdims=True))
    squares = jackknife.sums((whole**2).sum(1, keepdims=True))
    slopes = ratio(products, squares)
    error = np.sqrt(jackknife_variance(slopes) + edit_error**2)
    found = Confidence(jackknife.degrees).signed(slopes[0], error).at(0)
    return Share(found.value, max(found.low, -WIDEST), min(found.high, WIDEST))


def miss(part: Floats, whole: Floats) -> float:
    """How far a change lies from `whole`, swap by swap: 0 if they are equal, and 1 if it does nothing."""
    return float(np.linalg.norm(part - whole) / np.linalg.norm(whole)) if size(whole) > NO_EFFECT else 1.0
