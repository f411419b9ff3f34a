"""The contrast with the largest input effect, and the statistics of an edit's effect on its metric."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags, Floats, to_floats
from claimcard.core.errors import InputError, check_at_least
from claimcard.core.record import Value
from claimcard.core.site import Site
from claimcard.core.stats import Confidence, Jackknife, jackknife_variance
from claimcard.data.examples import Examples
from claimcard.evidence.bounds import estimate_mean
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.options import AuditOptions
from claimcard.evidence.records import Effect
from claimcard.evidence.score_tests import Baseline
from claimcard.evidence.unpaired import input_contrasts
from claimcard.mechanism.patching.metrics import Metric, MetricChoice
from claimcard.mechanism.patching.result import Cell
from claimcard.mechanism.states import ObservedStates, SiteSetup, connect, observe_states
from claimcard.model.outputs import Outputs
from claimcard.model.subject import Subject
from claimcard.network.edits import Edit, Run
from claimcard.network.huggingface import is_causal_lm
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

    def measure(
        self,
        runner: Runner,
        swaps: Swaps,
        metric: MetricChoice = "logit_diff",
        is_ablation: bool = False,
        has_answers: bool = True,
    ) -> "Measurer":
        """Prepare to measure edits of these swaps.

        An ablation and a KL divergence refer to the clean inputs, so those become the contrast's first value. They are
        the first value anyway, unless the second one comes first in every pair of the user's data.
        """
        values = self.effect.first, self.effect.second
        given = self.observed.data.given_rows
        if (is_ablation or metric == "kl") and ((given[swaps.rows] > given[swaps.towards]) == swaps.forward).all():
            swaps, values = replace(swaps, forward=~swaps.forward), (values[1], values[0])
        bound = Metric(metric, runner, self.observed, swaps, self.output, has_answers)
        return Measurer(self, bound, swaps, values, is_ablation)


class Measurer:
    """Turns a metric's values under an edit into a `Cell`.

    Attributes:
        values: The contrast's first and second concept value.
        before: `[swaps]`: the metric without edits.
    """

    def __init__(
        self, contrast: MainContrast, metric: Metric, swaps: Swaps, values: tuple[Value, Value], is_ablation: bool
    ) -> None:
        self.metric = metric
        self.swaps = swaps
        self.values = values
        self._contrast = contrast
        self._is_ablation = is_ablation
        observed = contrast.observed
        group = observed.baseline.group
        if metric.is_tested_output:
            self._indexed, lengths = swaps, observed.model.answer_lengths
            unedited, lengths = observed.logits[:, contrast.output], None if lengths is None else lengths[observed.rows]
        else:
            # The metric may depend on the pair, so each swap counts as a row. A pair's two swaps are adjacent.
            self._indexed = replace(swaps, rows=np.arange(len(swaps)), towards=np.arange(len(swaps)) ^ 1)
            unedited, lengths, group = to_floats(metric.unedited()), None, group[swaps.rows]
        outputs = Outputs("value", [metric.name], bounded=False)
        self._baseline = Baseline(outputs, unedited[:, None], group, observed.data.samples, lengths)
        self.before = unedited[self._indexed.rows]
        self._partners = unedited[self._indexed.towards]

    def cells(self, edits: Sequence[Edit | Run]) -> list[Cell]:
        runs = [edit if isinstance(edit, tuple) else (edit,) for edit in edits]
        return [self.cell(after) for after in to_floats(self.metric.under(runs))] if runs else []

    def cell(self, after: Floats) -> Cell:
        """Measure an edit from the metric after it, `[swaps]`."""
        return self._ablation(after) if self._is_ablation else self._patch(after)

    def _patch(self, after: Floats) -> Cell:
        measured = self._baseline.measure_contrast(self._indexed, after[:, None])
        mean = measured.mean.at(0)
        size = np.sqrt(max(measured.values["logit square"][0], 0))
        directions = {name: measured.values[name][0] * self._baseline.sigma[0, 0] for name in ("forward", "backward")}
        return Cell(mean=mean.value, low=mean.low, high=mean.high, r=size, **directions, **self._share(after))

    def _ablation(self, after: Floats) -> Cell:
        is_clean = self.swaps.forward
        change = after - self.before
        mean, low, high = estimate_mean(change[is_clean], self._baseline.group[self._indexed.rows[is_clean]])
        size = np.sqrt((change[is_clean] ** 2).mean()) / self._baseline.sigma[0, 0]
        # Both inputs of a pair change in one ablation, so the gap closes by the sum of their changes.
        share = self._share(self.before + 2 * change)
        return Cell(mean=mean, low=low, high=high, r=size, forward=mean, backward=change[~is_clean].mean(), **share)

    def _share(self, after: Floats) -> dict[str, float]:
        """Return the mean change divided by the mean gap between the inputs, with a jackknife interval over groups."""
        changes = np.stack([after, self._partners], axis=1) - self.before[:, None]
        jackknife = Jackknife(self._baseline.blocks, self._indexed.rows)
        patched, gap = jackknife.means(changes * self.swaps.signs).T  # Each is [1 + groups].
        confidence = Confidence(jackknife.degrees)
        if not confidence.signed(gap[:1], np.sqrt(jackknife_variance(gap))).floor[0] or not gap.all():
            return {}
        shares = patched / gap
        estimate = confidence.signed(shares[:1], np.sqrt(jackknife_variance(shares))).at(0)
        return {"share": estimate.value, "share_low": estimate.low, "share_high": estimate.high}

    def heading(self) -> dict[str, Any]:
        """Return the fields that every `Contrasted` result has."""
        return {
            "model": self._contrast.observed.model.subject.name,
            "first": self.values[0],
            "second": self.values[1],
            "output": self._contrast.effect.output if self.metric.is_tested_output else self.metric.name,
            "metric": self.metric.name,
            "metric_definition": self.metric.definition,
            "pairs": self.swaps.units,
            "input_effect": self._patch(self._partners),
        }


def needs_placeholder_answers(subject: Subject, examples: Examples, metric: MetricChoice) -> bool:
    """Whether a language model has no answers, and needs none: the metric reads every token, in the only contrast."""
    interface = subject.interface
    if not (isinstance(examples, Examples) and (metric == "kl" or callable(metric))):
        return False
    has_outcome = subject.answers or examples.inputs.has_answers or interface.score or interface.judge
    return is_causal_lm(subject.module) and not has_outcome and (examples.numeric or len(examples.concept.values) == 2)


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
        raise InputError(
            "Patching and ablation need pairs. Pass pair ids (--pair), or make pairs with claimcard pairs."
        )
    options = AuditOptions.of(sites=sites, seed=seed)
    with connect(subject, examples, options.sites, seed=seed) as (runner, setup):
        capture_setup = replace(setup, sites=tuple(patched(setup))) if patched else setup
        observed = replace(observe_states(runner, capture_setup, options), sites=setup.sites)
        yield runner, MainContrast(observed, observed.bounds.effect_of(input_contrasts(observed), observed.swaps.units))
