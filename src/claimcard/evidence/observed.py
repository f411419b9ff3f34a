"""The first pass: every example, unedited. All that follows is measured against it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, Indices, to_floats
from claimcard.core.constants import MOST_VALUES
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.core.stats import stream
from claimcard.data.columns import Column
from claimcard.data.examples import Examples
from claimcard.data.ordering import Ordered
from claimcard.data.tables import Table
from claimcard.data.units import independent_units, resampled_groups
from claimcard.evidence.comparisons import Swaps, spread_order
from claimcard.evidence.design import (
    Setup,
    check_enough_pairs,
    compared_values,
    identical_swaps,
    rounding_noise,
    targets_of,
)
from claimcard.evidence.error_rates import answers_of
from claimcard.evidence.options import AuditOptions
from claimcard.evidence.score_tests import Baseline, Bounds
from claimcard.evidence.targets import Targets
from claimcard.model.evaluation import second_call
from claimcard.model.outputs import Outputs, Prediction
from claimcard.model.protocol import ModelFacts, OutputRunner

MOST_CONTRASTS = 50_000
RECHECKED_PAIRS = 8
NEGLIGIBLE = 1e-3  # In σ.


@dataclass(frozen=True, eq=False)
class Observed:
    """The examples, and what the unedited model does with them.

    Attributes:
        model: What is known of the model. Only a runner runs it.
        data: The examples, in an order that does not depend on the user's, so that neither does any result.
        swaps: Those to try, less the `identical_pairs` whose members the model receives as one input.
        targets: The concept, labels and groups, as probes and fits take them.
        captured: A network's states at each of the `sites`. An audit of the outputs alone has none.
        outputs: How to read the model's raw outputs as logits and decisions.
        baseline: The unedited logits and their spread.
        bounds: What sets intervals on effects: the margins, and the number of tests.
        units: Each row's independent unit.
        placebo: The logits and decisions of each row's placebo twin, or of a second call if the model `is_noisy`.
        rounding: For each output, the largest change that is taken for rounding.
        model_notes: What the card should say of how the outputs were read.
    """

    model: ModelFacts
    data: Ordered
    sites: tuple[Site, ...]
    swaps: Swaps
    identical_pairs: int
    targets: Targets
    captured: Mapping[Site, Any]
    outputs: Outputs
    baseline: Baseline
    units: Indices
    placebo: tuple[Floats, Flags] | None
    is_noisy: bool
    bounds: Bounds
    rounding: Floats
    seed: int
    model_notes: tuple[str, ...] = ()

    @property
    def examples(self) -> Examples:
        return self.data.examples

    @property
    def is_paired(self) -> bool:
        return self.examples.pair is not None

    @property
    def design(self) -> Literal["paired", "unpaired"]:
        return "paired" if self.is_paired else "unpaired"

    @property
    def rows(self) -> Indices:
        return np.arange(len(self.examples))

    @property
    def logits(self) -> Floats:
        """`[rows, tested outputs]`."""
        return self.baseline.logits

    @property
    def twins(self) -> Floats | None:
        """The placebo's logits."""
        return self.placebo[0] if self.placebo else None

    @property
    def decided(self) -> Flags:
        """`[rows, tested outputs]`: the decisions that each row gets."""
        return self.baseline.decided

    @cached_property
    def answers(self) -> Indices:
        """The class that each row gets."""
        return answers_of(self.outputs, self.logits, self.decided)

    @property
    def sigma(self) -> Floats:
        """`[tested outputs]`: the spread of the logits, which is the unit of effects."""
        return self.baseline.sigma[0]

    @cached_property
    def concept(self) -> Indices:
        """Without pairs: each row's value, as `Swaps.towards` counts them."""
        return compared_values(self.examples, self.targets)[0]

    @cached_property
    def contrast_codes(self) -> Indices:
        """Without pairs: `[contrasts, 2]`, the two values of each, as `concept` counts them."""
        values = compared_values(self.examples, self.targets)[1]
        return np.array([[values.index(value) for value in name] for name in self.swaps.names])

    def states(self, site: Site, rows: Indices | slice = slice(None)) -> Floats:
        """`[rows, d]`, averaged over the site's positions. Naming the rows saves a copy of all the others."""
        return to_floats(self.captured[site][rows])

    def rng(self, purpose: str) -> np.random.Generator:
        return stream(self.seed, purpose)

    @cached_property
    def _order(self) -> Indices:
        return spread_order(self.swaps, self.targets.group, self.is_paired, self.rng("order of pairs"))

    def sample(self, units: int, among: Flags | None = None) -> Indices:
        """The places of the swaps of at most so many units, among those that are marked.

        All samples follow one order, so a larger one holds a smaller, and later steps meet pairs that are measured.
        """
        available = np.unique(self._order if among is None else self._order[among])
        return np.flatnonzero(np.isin(self._order, available[:units]))

    def anchors(self, swaps: Swaps) -> Indices:
        """The row whose label and columns each swap is counted under. For a pair, that is its first member."""
        return np.where(swaps.forward, swaps.rows, swaps.towards) if self.is_paired else swaps.rows

    def columns(self) -> list[Column]:
        """The label, unless it has very many values or follows the concept, and the columns that the user named."""
        label = self.examples.label
        if label and self.targets.label.max() and len(label.values) <= MOST_VALUES:
            return [label, *self.examples.by]
        return self.examples.by

    def is_rounding(self, change: Floats) -> bool:
        return bool((abs(change) <= self.rounding).all())


def observe(runner: OutputRunner, setup: Setup, options: AuditOptions) -> Observed:
    """Run the examples once, for their outputs alone."""
    swaps = usable_swaps(setup)
    writes_replies = setup.model.subject.interface.judge is not None
    with (
        progress.stage("Writing replies" if writes_replies else "Running the model"),
        progress.forecast("This audit", 1),
    ):
        raw = runner.outputs(np.arange(len(setup.data.examples)))
    return observed_from(runner, setup, options, swaps, raw)


def usable_swaps(setup: Setup) -> Swaps:
    """The swaps whose members reach the model as different inputs. Refuses examples that cannot be audited."""
    examples = setup.data.examples
    setup.model.check_answers()
    if not examples.pair:
        return setup.swaps
    swaps = setup.swaps.without(identical_swaps(setup.model.inputs, examples, setup.swaps))
    check_enough_pairs(examples, swaps)  # Again, since some may just have been left out.
    return swaps


def observed_from(
    runner: OutputRunner,
    setup: Setup,
    options: AuditOptions,
    swaps: Swaps,
    raw: Floats,
    captured: Mapping[Site, Any] | None = None,
) -> Observed:
    """Interpret the raw outputs of the first pass. `captured` has any states that the same pass read."""
    model = setup.model
    data = setup.data
    examples = data.examples
    rows = np.arange(len(examples))
    sites = tuple(captured or ())
    check_finite(raw, rows, data, "The model's output")

    outputs = model.outputs(raw, options.operating_point)
    _check_contrasts(len(swaps.names) * len(outputs.tested))

    def own_decisions(rows: Indices) -> Flags | None:
        return None if outputs.kind == "value" else runner.own_decisions(rows)

    first = Prediction(raw, None, own_decisions(rows))
    pairs = swaps.take(swaps.forward) if examples.pair else None
    twins = repeats = second_call(model.subject, examples.inputs, first, _telling_rows(outputs, first, pairs))
    if examples.placebo:
        # The twins follow the examples among the runner's inputs.
        twins = Prediction(runner.outputs(rows + len(rows)), None, own_decisions(rows + len(rows)))
    if twins is not None:
        check_finite(twins.scores, rows, data, "The model's output for the placebo twin, or in a second call,")

    targets = targets_of(examples)
    units = resampled = targets.group
    if examples.pair:
        units = independent_units(examples.whole_rows or examples.inputs, examples.pair.codes, units, raw)
        resampled = resampled_groups(units, targets.group, swaps.rows, swaps.contrast)
    lengths = model.answer_lengths
    lengths = None if lengths is None else lengths[rows]
    baseline = Baseline(outputs, raw, resampled, data.samples, lengths, first.decisions)
    sigma = baseline.sigma[0]
    noise = rounding_noise(runner, model, outputs, raw, swaps if examples.pair else None)

    # Two ways of computing one output differ by rounding, which grows with its size.
    rounding = max(2e-5, 2 * model.epsilon) * abs(raw).max()
    return Observed(
        model=model,
        data=data,
        sites=sites,
        swaps=swaps,
        identical_pairs=setup.swaps.units - swaps.units,
        targets=targets,
        captured=captured or {},
        model_notes=tuple(model.notes(outputs, raw)),
        outputs=outputs,
        baseline=baseline,
        units=units,
        placebo=None if twins is None else twins.read(outputs),
        is_noisy=repeats is not None,
        bounds=Bounds.of(baseline, swaps, options.margins, max(len(sites), 1), noise, examples.pair is not None),
        rounding=np.clip(rounding, NEGLIGIBLE * sigma, 30 * NEGLIGIBLE * sigma),
        seed=options.seed,
    )


def check_finite(values: Floats, rows: Indices, data: Ordered, what: str) -> None:
    """Refuse NaN, and name the first input that gives it as the user counts them."""
    bad_rows = np.unique(rows[~np.isfinite(values).all(1)] % len(data.examples))
    if len(bad_rows):
        raise InputError(
            f"{what} is NaN or infinite for {len(bad_rows)} input(s), "
            f"first for input {data.given_rows[bad_rows].min()} "
            "(counted from 0). Check those inputs and the model's weights, and use fp32 if it runs in fp16."
        )


def _check_contrasts(count: int) -> None:
    if count > MOST_CONTRASTS:
        raise InputError(
            f"These concept values and outputs make {count:,} contrasts, and the limit is {MOST_CONTRASTS:,}. "
            "Merge concept values, or choose outputs with Subject(module, score=function)."
        )


def _telling_rows(outputs: Outputs, first: Prediction, pairs: Swaps | None) -> Indices | None:
    """The members of some pairs that flip, or else move most. Rare noise would show in those."""
    if pairs is None:
        return None
    logits, decided = first.read(outputs)
    flips = (decided[pairs.rows] != decided[pairs.towards]).any(1)
    chosen = np.lexsort((abs(logits[pairs.towards] - logits[pairs.rows]).max(1), flips))[-RECHECKED_PAIRS:]
    return np.append(pairs.rows[chosen], pairs.towards[chosen])


# MERGED: Running the model on an altered copy of the examples' table.


def table_of(observed: Observed) -> Table | None:
    """The columns that the model takes, in the order of `observed.rows`. None if the inputs are no table."""
    return None if observed.model.inputs.tokens else observed.examples.inputs.as_table()


def logits_on(runner: OutputRunner, observed: Observed, table: Table) -> Floats:
    """`[rows, tested outputs]` for any rows with the columns of `table_of`, given to the model in its own form."""
    inputs = observed.examples.inputs.holding(table)
    raw = runner.predict(inputs)
    check_finite(raw, inputs.rows, observed.data, "The model's output for an altered row")
    return observed.outputs.logits(raw)
