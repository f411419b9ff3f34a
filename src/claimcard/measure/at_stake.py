"""The share at stake: of the cases that get a decision under either concept value, those that get it under only one.

Counted flips are what a reader can check. They are too few to settle much on a few hundred pairs, so the share is also
smoothed, which reads how far the cases near the line move. A lead is a case's distance past the cut-off, and is
positive where it gets the decision.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from claimcard.core.arrays import Floats, Indices
from claimcard.core.stats import Jackknife, blocks_of, jackknife_variance, ratio

ALPHA = 0.025  # On each side of a 95% interval.
NEAREST_CASES = 20
ROUNDING = 1e-5  # Cases that tie on the line must not make a sigmoid so narrow that rounding looks like a flip.
LARGEST_RELATIVE_ERROR = 1.5  # When a single case carries the whole share, its relative error is about 1.


@dataclass(frozen=True, eq=False)
class Leads:
    """`[pairs, decisions]` under each concept value, and under each one's placebo twin. `group` is `[pairs]`."""

    first: Floats
    second: Floats
    group: Indices
    twins: tuple[Floats, Floats] | None = None

    def oriented(self, signs: Floats) -> "Leads":
        """The leads of the opposite decision, wherever the sign is negative."""

        def turned(leads: Floats) -> Floats:
            # A case that lies exactly on the line does not get the decision, so it gets the opposite one.
            return np.where(signs > 0, leads, np.where(leads == 0, 1e-30, -leads))

        twins = self.twins and (turned(self.twins[0]), turned(self.twins[1]))
        return Leads(turned(self.first), turned(self.second), self.group, twins)

    def column(self, index: int) -> "Leads":
        twins = self.twins and (self.twins[0][:, [index]], self.twins[1][:, [index]])
        return Leads(self.first[:, [index]], self.second[:, [index]], self.group, twins)


class Ratio(NamedTuple):
    """A ratio of two sums, with its standard error and degrees of freedom."""

    value: float
    error: float
    degrees: int

    def quantile(self, alpha: float) -> float:
        return float(special.stdtrit(self.degrees, 1 - alpha))

    def bound(self, alpha: float, side: int) -> float:
        """A one-sided bound on a share, symmetric in its logarithm, since a few cases may carry most of it."""
        relative_error = min(self.error / self.value, LARGEST_RELATIVE_ERROR) if self.value else 0.0
        return min(self.value * float(np.exp(min(side * self.quantile(alpha) * relative_error, 50))), 1.0)


def jackknifed(top: Floats, bottom: Floats, group: Indices) -> Ratio:
    """The sum of `top` over the sum of `bottom`, with each group left out in turn."""
    blocks = blocks_of(group)
    tops = np.bincount(blocks, top)
    bottoms = np.bincount(blocks, bottom)
    resampled = ratio(tops.sum() - np.append(0, tops), bottoms.sum() - np.append(0, bottoms))
    return Ratio(float(resampled[0]), float(np.sqrt(jackknife_variance(resampled))), max(len(tops) - 1, 1))


def change_of_share(before: tuple[Floats, Floats], after: tuple[Floats, Floats], group: Indices) -> Ratio:
    """The change of a share at stake between two models, from each one's changed cases and cases, pair by pair."""
    jackknife = Jackknife(blocks_of(group))
    old, new = (ratio(*jackknife.sums(np.stack(counts, axis=1).astype(float)).T) for counts in (before, after))
    change = new - old
    return Ratio(change[0], float(np.sqrt(jackknife_variance(change))), jackknife.degrees)


def counted_bounds(changed: Floats, cases: Floats, group: Indices, tests: int) -> tuple[float, float, float]:
    """The exact binomial interval of a counted share, and its lower bound corrected for the number of tests.

    Cases of one group tend to flip together, so they count as fewer independent ones (Korn and Graubard 1998).
    """
    total = cases.sum()
    if not total:
        return 0.0, 1.0, 0.0
    counted = jackknifed(changed, cases, group)
    groups = len(np.unique(group[cases > 0]))
    if groups == total or counted.value in (0, 1):
        independent = float(groups)
    else:
        spread = counted.value * (1 - counted.value)
        independent = min(total, spread / counted.error**2) if counted.error else total
        independent *= (special.stdtrit(total - 1, 1 - ALPHA) / special.stdtrit(max(groups - 1, 1), 1 - ALPHA)) ** 2
    flips = counted.value * independent
    low, floor = special.betaincinv(flips, independent - flips + 1, [ALPHA, ALPHA / tests]) if flips else (0.0, 0.0)
    # While few groups show a flip, the sample cannot tell that a whole group never flips together.
    independent = min(independent, groups * (1 + len(np.unique(group[changed > 0]))))
    flips = counted.value * independent
    high = special.betaincinv(flips + 1, independent - flips, 1 - ALPHA) if flips < independent else 1.0
    return float(low), float(high), float(floor)


def beyond_placebo(leads: Leads, tests: int) -> tuple[float, float]:
    """The share that the placebo twins change, and a lower bound on the share that their noise does not explain.

    Noise flips decisions both ways alike, so a net flow to one side is the concept's, whatever the placebo does.
    """
    assert leads.twins is not None
    first = leads.first > 0
    second = leads.second > 0
    cases = (first | second).sum(1)
    noise = ((first != (leads.twins[0] > 0)).sum(1) + (second != (leads.twins[1] > 0)).sum(1)) / 2
    excess = jackknifed((first != second).sum(1) - noise, cases, leads.group)
    net = jackknifed(second.sum(1) - first.sum(1), cases, leads.group)
    quantile = excess.quantile(ALPHA / tests / 2)
    floor = max(excess.value - quantile * excess.error, abs(net.value) - quantile * net.error, 0.0)
    return min(float(noise.sum() / max(cases.sum(), 1)), 1.0), floor


class Smoothed(NamedTuple):
    """The smoothed share, its corrected lower bound, and its one-sided 95% upper bound."""

    value: float
    floor: float
    ceiling: float


def smoothed_share(leads: Leads, widest: float, tests: int) -> Smoothed:
    """The share at stake when each case gets the decision in part, by a sigmoid of its lead.

    A wide sigmoid is steady, but is fooled by an uneven density of scores, so each bound has a guard. It reads far
    too low where scores crowd at the line or end just past it, and so the upper bound must also hold under a sigmoid
    that spans only the nearest cases. It reads high where the line lies in a valley between two modes, which shows
    as a fall when the width is halved, and so the lower bound is cut by that fall, twice over.
    """
    # Where no case gets the decision, the line moves to the nearest case, so that some are near it.
    gap = min(max(leads.first.max(), leads.second.max()), 0.0)
    first = leads.first - gap
    second = leads.second - gap
    usual_width = max(min(widest, float(np.std([first, second])) / 4), 1e-30)

    def share(width: float) -> Ratio:
        gets_first = special.expit(first / width)
        gets_second = special.expit(second / width)
        return jackknifed(abs(gets_first - gets_second).sum(1), np.maximum(gets_first, gets_second).sum(1), leads.group)

    wide = share(usual_width)
    half = share(usual_width / 2)
    narrow = wide
    if nearest := min(NEAREST_CASES, int(((leads.first > 0) | (leads.second > 0)).sum())):
        distances = np.minimum(abs(first), abs(second)).ravel()
        reach = float(np.partition(distances, nearest - 1)[nearest - 1])
        narrow = share(float(np.clip(reach / 2, ROUNDING * usual_width, usual_width)))
    fall = min(half.value / wide.value, 1.0) if wide.value else 0.0
    return Smoothed(
        value=wide.value,
        floor=half.bound(ALPHA / tests, side=-1) * fall**2,
        ceiling=max(wide.bound(2 * ALPHA, side=1), narrow.bound(2 * ALPHA, side=1)),
    )
