"""The first pass: the unedited model run on every example. All later measurements use it as their baseline."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from scipy.special import expit

from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, Indices, Narrow, narrowed, to_floats
from claimcard.core.constants import MAX_DISTINCT_VALUES
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.core.stats import largest, stream
from claimcard.data.columns import Column
from claimcard.data.examples import Examples
from claimcard.data.ordering import Ordered
from claimcard.data.tables import Table
from claimcard.data.units import independent_units, resampled_groups
from claimcard.evidence.comparisons import Swaps, stratified_order
from claimcard.evidence.design import (
    Setup,
    check_enough_pairs,
    compared_values,
    groups_of,
    identical_swaps,
    inputs_and_placebos,
    rounding_noise,
    stratifying_label,
    targets_of,
)
from claimcard.evidence.error_rates import predicted_classes
from claimcard.evidence.options import AuditOptions
from claimcard.evidence.ranking import Rivals, query_units
from claimcard.evidence.score_tests import Baseline, Bounds
from claimcard.evidence.targets import Targets
from claimcard.model.evaluation import PREDICTOR_SAMPLE_ROWS, repeat_if_noisy
from claimcard.model.outputs import Outputs, Prediction
from claimcard.model.protocol import ModelFacts, OutputRunner
from claimcard.model.runner import endpoint_of, prompts_of

MAX_CONTRASTS = 50_000
SAMPLING_STREAM = "order of pairs"
RECHECKED_PAIRS = 8
NEGLIGIBLE = 1e-3  # In σ.


@dataclass(frozen=True, eq=False)
class Observed:
    """The examples, and the unedited model's outputs on them.

    Attributes:
        model: A description of the model. Running the model requires a runner.
        data: The examples in a canonical order, so that no result depends on the user's row order.
        swaps: The swaps to test, excluding the `identical_pairs` whose members reach the model as the same input.
        captured: A network's activations at each of the `sites`. Empty if only the outputs are audited.
        outputs: Converts the model's raw outputs to logits and decisions.
        baseline: The unedited logits and their standard deviation.
        bounds: The settings for confidence bounds on effects, such as the margins and the number of tests.
        units: Each row's independent unit.
        placebo: The logits and decisions for each row's placebo, or from a second call if the model `is_noisy`.
        rounding: For each output, the largest change that is treated as rounding error.
        model_notes: Notes for the card on how the outputs were interpreted.
    """

    model: ModelFacts
    data: Ordered
    sites: tuple[Site, ...]
    swaps: Swaps
    identical_pairs: int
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

    @cached_property
    def targets(self) -> Targets:
        """The concept, labels and groups, in the form that probes and subspace fits use."""
        return targets_of(self.examples)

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
        """The unedited logits, `[rows, tested outputs]`."""
        return self.baseline.logits

    @property
    def twins(self) -> Floats | None:
        """The placebos' logits."""
        return self.placebo[0] if self.placebo else None

    @property
    def decided(self) -> Flags:
        """Each row's decisions, `[rows, tested outputs]`."""
        return self.baseline.decided

    @cached_property
    def answers(self) -> Narrow:
        """Each row's predicted class."""
        return narrowed(predicted_classes(self.outputs, self.logits, self.decided))

    @property
    def sigma(self) -> Floats:
        """The logits' standard deviation, `[tested outputs]`, which is the unit of effects."""
        return self.baseline.sigma[0]

    @cached_property
    def share_unit(self) -> Floats:
        """The unit of each output's change in a share of an effect, `[tested outputs]`.

        It is σ, except for classes that are less probable than those that the model predicts. Their squared changes
        are weighted by their probability, so that many negligible classes cannot outweigh the few that matter.
        """
        if not self.outputs.picks_one:
            return self.sigma
        probabilities = expit(self.logits).mean(0) + 1e-12
        return self.sigma / np.sqrt(np.minimum(probabilities / probabilities[self.bounds.leading].min(), 1))

    @cached_property
    def concept(self) -> Indices:
        """Without pairs, each row's concept value, coded as in `Swaps.towards`."""
        return compared_values(self.examples, self.targets)[0]

    @cached_property
    def contrast_codes(self) -> Indices:
        """Without pairs, each contrast's two values, `[contrasts, 2]`, coded as in `concept`."""
        values = compared_values(self.examples, self.targets)[1]
        return np.array([[values.index(value) for value in name] for name in self.swaps.names])

    def states(self, site: Site, rows: Indices | slice = slice(None)) -> Floats:
        """Return activations `[rows, d]`, averaged over the site's positions. Only the given rows are copied."""
        return to_floats(self.captured[site][rows])

    def rng(self, purpose: str) -> np.random.Generator:
        return stream(self.seed, purpose)

    @cached_property
    def _order(self) -> Indices:
        return stratified_order(self.swaps, self.targets.group, self.is_paired, self.rng(SAMPLING_STREAM))

    def sample(self, units: int, among: Flags | None = None) -> Indices:
        """Return the indices of the swaps of at most `units` units, among the marked swaps.

        All samples follow one order, so they are nested, and later steps can reuse pairs that are already measured.
        """
        available = np.unique(self._order if among is None else self._order[among])
        return np.flatnonzero(np.isin(self._order, available[:units]))

    def anchors(self, swaps: Swaps) -> Indices:
        """Return the row that supplies each swap's label and column values. For a pair, this is its first member."""
        return np.where(swaps.forward, swaps.rows, swaps.towards) if self.is_paired else swaps.rows

    @cached_property
    def has_label_strata(self) -> bool:
        """Whether the label has several values, and is used to stratify."""
        label = stratifying_label(self.examples)
        return bool(label and label.narrow_codes.max())

    def columns(self) -> list[Column]:
        """Return the `by` columns, preceded by the label unless it has too many values or varies within pairs."""
        label = self.examples.label
        if label and self.has_label_strata and label.count <= MAX_DISTINCT_VALUES:
            return [label, *self.examples.by]
        return self.examples.by

    def is_rounding(self, change: Floats) -> bool:
        return bool((abs(change) <= self.rounding).all())


def observe(runner: OutputRunner, setup: Setup, options: AuditOptions, known: Floats | None = None) -> Observed:
    """Run the model once on the examples, without capturing activations.

    `known` holds the outputs in the examples' given order, if the caller already has them.
    """
    swaps = usable_swaps(setup)
    # A language model is run anyway, because that pass also finds the outputs that are not answers.
    if known is not None and not (setup.model.subject.answers or setup.data.examples.inputs.has_answers):
        return interpret_outputs(runner, setup, options, swaps, known[setup.data.given_rows])
    interface, examples = setup.model.subject.interface, setup.data.examples
    if endpoint := endpoint_of(interface):
        endpoint._plan(
            prompts_of(interface, inputs_and_placebos(examples)[0]), PREDICTOR_SAMPLE_ROWS + 2 * RECHECKED_PAIRS
        )
    writes_replies = setup.model.subject.interface.judge is not None
    with (
        progress.stage("Generating replies" if writes_replies else "Running the model"),
        progress.forecast("This audit", 1),
    ):
        raw = runner.outputs(np.arange(len(setup.data.examples)))
    return interpret_outputs(runner, setup, options, swaps, raw)


def usable_swaps(setup: Setup) -> Swaps:
    """Return the swaps whose members reach the model as different inputs, or raise an error if too few remain."""
    examples = setup.data.examples
    setup.model.check_answers()
    if not examples.pair or examples.recorded:
        return setup.swaps
    swaps = setup.swaps.without(identical_swaps(setup.model.inputs, examples, setup.swaps))
    check_enough_pairs(examples, swaps)  # Checked again, since identical pairs may have been dropped.
    return swaps


def interpret_outputs(
    runner: OutputRunner,
    setup: Setup,
    options: AuditOptions,
    swaps: Swaps,
    raw: Floats,
    captured: Mapping[Site, Any] | None = None,
) -> Observed:
    """Interpret the raw outputs of the first pass. `captured` holds any activations from that pass."""
    model = setup.model
    data = setup.data
    examples = data.examples
    sites = tuple(captured or ())
    check_finite(raw, examples.inputs.rows, data, "The model's output")

    rivals = Rivals.of(model, examples, raw, options.operating_point, options.seed) if examples.candidates else None
    outputs = rivals.own if rivals else model.outputs(raw, options.operating_point)
    _check_contrasts(len(swaps.names) * len(outputs.tested))

    def own_decisions(rows: Indices) -> Flags | None:
        return None if outputs.kind == "value" else runner.own_decisions(rows)

    first = Prediction(raw, outputs.names, own_decisions(examples.inputs.rows))
    pairs = swaps.pairs() if examples.pair else None
    placebo = repeats = _second_call(model, examples, first, _rows_to_recheck(outputs, first, pairs))
    if examples.placebo:
        # The placebos follow the examples in the runner's inputs.
        rows = examples.inputs.rows + len(examples)
        placebo = Prediction(runner.outputs(rows), None, own_decisions(rows))
    if placebo is not None:
        what = "The model's output for the placebo, or in a second call,"
        check_finite(placebo.scores, examples.inputs.rows, data, what)

    units, resampled = _units(examples, swaps, raw)
    lengths = model.answer_lengths
    lengths = None if lengths is None else lengths[: len(examples)]
    noise = rounding_noise(runner, model, outputs, raw, swaps if examples.pair else None)
    model_notes = tuple(model.notes(outputs, raw))
    if rivals:
        outputs, first, placebo = rivals.outputs, rivals.placed(raw), placebo and rivals.placed(placebo.scores)
    leads = rivals.leads(raw) if rivals else None
    baseline = Baseline(outputs, first.scores, resampled, data.samples, lengths, first.decisions, leads)
    sigma = baseline.sigma[0]

    # Two computations of the same output differ by a rounding error that grows with its magnitude.
    rounding = max(2e-5, 2 * model.epsilon) * abs(raw).max()
    return Observed(
        model=model,
        data=data,
        sites=sites,
        swaps=swaps,
        identical_pairs=setup.swaps.units - swaps.units,
        captured=captured or {},
        model_notes=model_notes,
        outputs=outputs,
        baseline=baseline,
        units=units,
        placebo=None if placebo is None else placebo.read(outputs),
        is_noisy=repeats is not None,
        bounds=Bounds.of(baseline, swaps, options.margins, max(len(sites), 1), noise, examples.pair is not None),
        rounding=np.clip(rounding, NEGLIGIBLE * sigma, 30 * NEGLIGIBLE * sigma),
        seed=options.seed,
    )


def _units(examples: Examples, swaps: Swaps, raw: Floats) -> tuple[Indices, Indices]:
    """Return each row's independent unit, and its cluster in the score tests."""
    if not examples.pair or (examples.recorded and not examples.recorded.has_inputs):
        return (groups_of(examples),) * 2
    if examples.candidates:
        units = query_units(examples, raw)
    else:
        group = (examples.group or examples.pair).narrow_codes
        units = independent_units(examples.whole_rows or examples.inputs, examples.pair.narrow_codes, group, raw)
    return units, resampled_groups(units, groups_of(examples), swaps.rows, swaps.contrast)


def _second_call(model: ModelFacts, examples: Examples, first: Prediction, rows: Indices | None) -> Prediction | None:
    """Return a noisy model's second outputs. `rows` are those on which noise is most likely to show."""
    if not (recorded := examples.recorded):
        return repeat_if_noisy(model.subject, examples.inputs, first, rows)
    if (recorded.scores[:, -1] == recorded.scores[:, 0]).all():
        return None
    second = Prediction(recorded.scores[:, -1], recorded.names)
    return second.restricted_to(first.names) if len(recorded.names) > 1 else second


def check_finite(values: Floats, rows: Indices, data: Ordered, what: str) -> None:
    """Raise an error for NaN or infinite values, naming the first such input by its index in the user's data."""
    bad_rows = np.unique(rows[~np.isfinite(values).all(1)] % len(data.examples))
    if len(bad_rows):
        raise InputError(
            f"{what} is NaN or infinite for {len(bad_rows)} input(s), "
            f"first for input {data.given_rows[bad_rows].min()} "
            "(counted from 0). Check those inputs and the model's weights, and use fp32 if it runs in fp16."
        )


def _check_contrasts(count: int) -> None:
    if count > MAX_CONTRASTS:
        raise InputError(
            f"These concept values and outputs make {count:,} contrasts, and the limit is {MAX_CONTRASTS:,}. "
            "Merge concept values, or choose outputs with Subject(module, score=function)."
        )


def _rows_to_recheck(outputs: Outputs, first: Prediction, pairs: Swaps | None) -> Indices | None:
    """Return the members of a few pairs that flip or change most, where rare noise is most likely to show."""
    if pairs is None:
        return None
    logits, decided = first.read(outputs)
    flips = (decided[pairs.rows] != decided[pairs.towards]).any(1)
    chosen = largest(abs(logits[pairs.towards] - logits[pairs.rows]).max(1), flips, RECHECKED_PAIRS, last=True)
    return np.append(pairs.rows[chosen], pairs.towards[chosen])


def table_of(observed: Observed) -> Table | None:
    """Return the model's input columns, in the order of `observed.rows`. None if the inputs are not a table."""
    return None if observed.model.inputs.tokens else observed.examples.inputs.as_table()


def logits_on(runner: OutputRunner, observed: Observed, table: Table) -> Floats:
    """Run the model on an altered copy of `table_of(observed)`, and return logits `[rows, tested outputs]`.

    The table may have any rows. It is converted to the model's own input type.
    """
    inputs = observed.examples.inputs.with_table(table)
    raw = runner.predict(inputs)
    check_finite(raw, inputs.rows, observed.data, "The model's output for an altered row")
    return observed.outputs.logits(raw)
