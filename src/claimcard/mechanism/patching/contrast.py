"""The contrast with the largest input effect, which is the one that a scan or a feature ranking measures."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags, Floats
from claimcard.core.errors import InputError, check_at_least
from claimcard.core.site import Site
from claimcard.core.stats import Confidence, Jackknife, jackknife_variance
from claimcard.data.examples import Examples
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.options import AuditOptions
from claimcard.evidence.records import Effect
from claimcard.evidence.unpaired import input_contrasts
from claimcard.mechanism.interventions import logits_under
from claimcard.mechanism.patching.result import Cell
from claimcard.mechanism.states import ObservedStates, SiteSetup, connect, observe_states
from claimcard.model.subject import Subject
from claimcard.network.edits import Edit, Run
from claimcard.network.runner import Runner


@dataclass(frozen=True, eq=False)
class MainContrast:
    observed: ObservedStates
    effect: Effect

    @property
    def output(self) -> int:
        """The index of the contrast's output among the tested outputs."""
        return self.observed.outputs.tested.index(self.effect.output)

    def sample(self, pairs: int, among: Flags | bool = True) -> Swaps:
        """Sample both directions of up to `pairs` pairs of this contrast, from the swaps that `among` marks."""
        check_at_least(2, pairs=pairs)
        swaps = self.observed.swaps
        available = (swaps.contrast == swaps.names.index((self.effect.first, self.effect.second))) & among
        if not available.any():
            raise InputError("One half of the groups has no pair of this contrast. Add pairs, or use finer groups.")
        return swaps.take(swaps.sample(pairs, self.observed.rng("scanned pairs"), available))

    def cell(self, swaps: Swaps, after: Floats) -> Cell:
        """Measure the effect of the swaps from the logits after them."""
        measured = self.observed.baseline.measure_contrast(swaps, after)
        mean = measured.mean.at(self.output)
        size = np.sqrt(max(measured.values["logit square"][self.output], 0))
        sigma = self.observed.sigma[self.output]
        directions = {name: measured.values[name][self.output] * sigma for name in ("forward", "backward")}
        return Cell(mean=mean.value, low=mean.low, high=mean.high, r=size, **directions, **self._share(swaps, after))

    def _share(self, swaps: Swaps, after: Floats) -> dict[str, float]:
        """Return the mean change divided by the mean gap between the inputs, with a jackknife interval over groups."""
        logits = self.observed.logits
        changes = (
            np.stack([after, logits[swaps.towards]], axis=1)[..., self.output] - logits[swaps.rows][:, [self.output]]
        )
        jackknife = Jackknife(self.observed.baseline.blocks, swaps.rows)
        patched, gap = jackknife.means(changes * swaps.signs).T  # Each is [1 + groups].
        confidence = Confidence(jackknife.degrees)
        if not confidence.signed(gap[:1], np.sqrt(jackknife_variance(gap))).floor[0] or not gap.all():
            return {}
        shares = patched / gap
        estimate = confidence.signed(shares[:1], np.sqrt(jackknife_variance(shares))).at(0)
        return {"share": estimate.value, "share_low": estimate.low, "share_high": estimate.high}

    def heading(self, swaps: Swaps) -> dict[str, Any]:
        """Return the fields that every `Contrasted` result has."""
        return {
            **self.effect.model_dump(include={"first", "second", "output"}),
            "model": self.observed.model.subject.name,
            "pairs": swaps.units,
            "input_effect": self.cell(swaps, self.observed.logits[swaps.towards]),
        }


def measure_cells(runner: Runner, contrast: MainContrast, edits: Sequence[Edit | Run], swaps: Swaps) -> list[Cell]:
    return [contrast.cell(swaps, after) for after in logits_under(runner, contrast.observed, edits, swaps.rows)]


@contextmanager
def main_contrast(
    subject: Subject,
    examples: Examples,
    sites: Any,
    seed: int,
    patched: Callable[[SiteSetup], Sequence[Site]] | None = None,
) -> Iterator[tuple[Runner, MainContrast]]:
    """Run the first pass, and yield the runner and the main contrast.

    `patched` returns the sites whose activations the patches need. The first pass captures those instead of `sites`.
    """
    if isinstance(examples, Examples) and not examples.pair:
        raise InputError("Patching needs pairs. Pass pair ids (--pair), or make pairs with claimcard pairs.")
    options = AuditOptions.of(sites=sites, seed=seed)
    with connect(subject, examples, options.sites, seed=seed) as (runner, setup):
        capture_setup = replace(setup, sites=tuple(patched(setup))) if patched else setup
        observed = replace(observe_states(runner, capture_setup, options), sites=setup.sites)
        yield runner, MainContrast(observed, observed.bounds.effect_of(input_contrasts(observed), observed.swaps.units))
