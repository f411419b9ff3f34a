"""Fit candidate repairs on the fitting groups, and select the smallest that works on the validation groups."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Floats, to_floats
from claimcard.core.stats import stream
from claimcard.data.columns import Column
from claimcard.evidence.measurements import ModelEvidence
from claimcard.evidence.options import AuditOptions
from claimcard.evidence.swap_test import PairedOutputs, swap_test
from claimcard.model.outputs import Outputs, Prediction
from claimcard.model.subject import Subject
from claimcard.network.state_guard import evaluation_mode
from claimcard.workflows.repair.erasure import (
    Directions,
    erasure_sites,
    fit_directions,
    fit_recalibration,
    is_logit_layer,
)
from claimcard.workflows.repair.layers import Deltas, Layer, is_small, sum_deltas, with_deltas
from claimcard.workflows.repair.passes import Passes
from claimcard.workflows.repair.result import Attempt
from claimcard.workflows.repair.samples import Sample
from claimcard.workflows.repair.side_effects import measure_growth
from claimcard.workflows.repair.task import class_losses, class_names, largest_loss, measure_tasks
from claimcard.workflows.repair.tuning import TuningOptions, tune, tuned_layers

RANKS = (1, 2, 4, 8, 16, 32)
TUNED_RANK = 8
MAX_RECALIBRATED = 5
CHECKS = 3  # The number of times that a fine-tuning is evaluated.
MAX_DOUBLINGS = 1.5
STRONGER = 6  # The factor on the agreement within pairs, in a second fine-tuning.
WANTED_GAIN = 3  # In tolerances.
SHIFT_STEP, MAX_SHIFT_STEPS = 0.02, 40  # The step is in standard deviations of the outputs.
ROWS_FOR_DIRECTIONS = 600
MAX_COUPLES = 3000
# In margins. The test groups must bound the effect within the margins, so the estimate must be well within them.
MAX_REMAINING = 0.35
NEGLIGIBLE = 0.1
LOSS_TOLERANCE = 1.1  # As a multiple of the lowest loss.
CHANCE_LOSS = 2  # The number of validation groups in a class that may change by chance.
# The effect on the scores, in margins, that may remain in other contexts. Their flips are too few to compare.
MAX_TRANSFER = 0.25


@dataclass(frozen=True, eq=False)
class SearchData:
    """The data for fitting and selecting repairs. `subject` is the copy, with the original weights between trials.

    Attributes:
        keep: The ordinary rows for fitting and for validation.
        swapped: The pairs that were made in other contexts than those of the user's, for fitting and for validation.
    """

    subject: Subject
    layers: Sequence[Layer]
    outputs: Outputs
    options: AuditOptions
    tolerance: float
    fitting: Sequence[Sample]
    validation: Sequence[Sample]
    guards: Sequence[Sample]
    keep: Sequence[Sample] | None
    keep_has_concept: bool
    swapped: Sequence[tuple[Sample, Sample]]


@dataclass
class Trials:
    data: SearchData
    attempts: list[Attempt] = field(default_factory=list)
    deltas: dict[str, Deltas] = field(default_factory=dict)
    class_losses: Floats = field(default_factory=lambda: np.zeros(0))  # On the pairs, of the latest candidate.
    _passes: dict[Sample, tuple[Layer, Passes]] = field(default_factory=dict)

    def outputs(self, samples: Sequence[Sample], deltas: Deltas) -> list[Floats]:
        """Run a candidate, with the exact weights that would be exported."""
        if not deltas:
            return [sample.raw for sample in samples]
        subject = self.data.subject
        first = next(layer for layer in self.data.layers if f"{layer.path}.weight".lstrip(".") in deltas)
        raws = []
        with with_deltas(subject.module, deltas), progress.stage("Evaluating a repair", silent=True):
            for sample in samples:
                if is_small(subject):
                    raws.append(sample.outputs_of(subject))
                    continue
                if self._passes.get(sample, (None,))[0] is not first:
                    self._passes[sample] = first, Passes(subject, sample.inputs, [first])
                with evaluation_mode(subject.module):
                    raws.append(to_floats(self._passes[sample][1].outputs(sample.inputs.rows)))
        return raws

    def evaluate(self, deltas: Deltas, **fields: object) -> Attempt:
        """Record a candidate's estimates of the certificate's conditions."""
        data = self.data
        point = data.options.operating_point
        keep = data.keep[1] if data.keep else None
        swapped = [validation for _, validation in data.swapped]
        # A small validation set can flatter a candidate, so a small model must pass on the fitting pairs too.
        paired = [*data.validation, *(data.fitting if is_small(data.subject) else ())]
        samples = [*paired, *filter(None, [keep]), *swapped]
        raws = self.outputs(samples, deltas)
        is_finite = all(np.isfinite(raw).all() for raw in raws)
        raw_of = dict(zip(samples, raws if is_finite else self.outputs(samples, {}), strict=True))
        concepts = [(sample, raw_of[sample]) for sample in paired]
        ordinary = (keep, raw_of[keep]) if keep else None
        tasks = measure_tasks(concepts, ordinary, data.keep_has_concept, data.outputs, point)
        keeps_task = largest_loss(tasks, CHANCE_LOSS) <= data.tolerance
        validated = tasks[: len(data.validation)]
        self.class_losses = class_losses(validated, data.outputs)
        on_pairs = [task.overall.after for task in validated]
        attempt = Attempt.model_validate(
            fields
            | {
                "layers": sorted({name.rpartition(".")[0] for name in deltas}),
                "remaining": max(_remaining_effect(data, sample, raw) for sample, raw in concepts),
                "transfer": max((_remaining_effect(data, each, raw_of[each], False) for each in swapped), default=None),
                "task": min((scores.mean() for scores in on_pairs if len(scores)), default=0.0),
                "loss": np.mean([task.loss for task in validated]),
                "largest_loss": largest_loss(tasks),
                "is_sound": is_finite and keeps_task and self._keeps(data.guards, deltas),
            }
        )
        if is_finite:
            self.attempts.append(attempt)
            self.deltas[attempt.name] = deltas
        return attempt

    def _keeps(self, guards: Sequence[Sample], deltas: Deltas) -> bool:
        options = self.data.options
        for guard, raw in zip(guards, self.outputs(guards, deltas), strict=True):
            growth = measure_growth(guard, raw, self.data.outputs, options.operating_point, options.margins)
            if not growth.after - growth.before <= growth.limit:
                return False
        return True

    def discard(self, attempt: Attempt) -> None:
        self.attempts = [other for other in self.attempts if other is not attempt]
        self.deltas.pop(attempt.name, None)

    def add_guards(self, guards: Sequence[Sample]) -> None:
        """Rule out the working candidates that rely more on these features, unless that is all of them."""
        failing = [each.name for each in self.working if not self._keeps(guards, self.deltas[each.name])]
        if len(failing) < len(self.working):
            unsound = {"is_sound": False}
            self.attempts = [
                each.model_copy(update=unsound) if each.name in failing else each for each in self.attempts
            ]

    @property
    def working(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.is_sound and attempt.remaining <= MAX_REMAINING]

    @property
    def best(self) -> Attempt:
        """The smallest working repair among those that best meet each condition, or else the one that comes closest."""
        if working := self.working:
            transfer = max(LOSS_TOLERANCE * min(each.transfer or 0 for each in working), NEGLIGIBLE)
            working = [each for each in working if (each.transfer or 0) <= transfer]
            # The test must bound each class's loss, which needs an estimate well within the tolerance.
            loss = max(min(each.largest_loss or 0 for each in working), self.data.tolerance / 4)
            working = [each for each in working if (each.largest_loss or 0) <= loss]
            best_loss = min(each.loss for each in working)
            near_best = [each for each in working if each.loss <= LOSS_TOLERANCE * best_loss + 0.01]
            return min(near_best, key=lambda each: (each.size, each.remaining))
        inside = [attempt for attempt in self.attempts if attempt.is_sound and attempt.remaining < 1]
        changes = [attempt for attempt in self.attempts if attempt.method != "none"] or self.attempts
        return min(
            inside or changes,
            key=lambda attempt: np.log(attempt.remaining + MAX_REMAINING) + 4 * attempt.loss + (not attempt.is_sound),
        )

    def is_enough(self, attempt: Attempt, remaining: float) -> bool:
        """Whether no further candidate is needed: every condition holds, with room for the test's bounds."""
        has_room = (attempt.largest_loss or 0) <= self.data.tolerance / 4
        return (
            attempt.is_sound and has_room and attempt.remaining <= remaining and (attempt.transfer or 0) <= MAX_TRANSFER
        )


def try_repairs(data: SearchData, method: str | None, steps: int) -> Trials:
    trials = Trials(data)
    if trials.is_enough(trials.evaluate({}, name="no change", method="none", rank=0, size=0), NEGLIGIBLE):
        return trials
    subject, layers = data.subject, data.layers
    # A word's effect depends on its context, so erasing it from a text's pooled vector does not transfer to others.
    skips_erasure = method != "erase" and data.swapped and not is_small(subject)
    rng = stream(data.options.seed, "rows for directions")
    subsamples = [sample.at_most(ROWS_FOR_DIRECTIONS, rng) for sample in data.fitting]
    with progress.stage("Finding where the pairs differ"):
        sites = [] if skips_erasure else fit_directions(subject, erasure_sites(layers), subsamples)

    if method != "tune":
        with progress.stage("Trying erasures"):
            for index, site in enumerate(sites):
                _erase_at(trials, site)
                progress.advance((index + 1) / len(sites))
        if is_logit_layer(layers[-1], data.outputs):
            _recalibrate(trials, layers[-1], subsamples)
        _rebalance_all(trials, "erase")
    best = trials.best
    if method != "erase" and not (trials.is_enough(best, NEGLIGIBLE) and best.loss <= trials.attempts[0].loss):
        _tune(trials, sites, steps)
        _rebalance_all(trials, "tune")
    return trials


def _tune(trials: Trials, sites: Sequence[Directions], steps: int) -> None:
    data = trials.data
    subject, layers = data.subject, data.layers
    tuned = tuned_layers(subject, layers)
    size = sum(TUNED_RANK * (len(layer.matrix) + layer.matrix[0].numel()) for layer in tuned)
    stops = sorted({-(-steps * check // CHECKS) for check in range(1, CHECKS + 1)})
    class_weights = np.ones(len(class_names(data.outputs)))
    pairs = [*data.fitting, *(fitting for fitting, _ in data.swapped)]

    def try_tuning(name: str, start: Deltas, keep_weight: float, strength: float) -> None:
        options = TuningOptions(
            TUNED_RANK, stops, strength, keep_weight, data.keep_has_concept, data.options.seed, class_weights
        )
        keep = data.keep[0] if data.keep else None
        with progress.stage("Tuning"):
            candidates = tune(subject, tuned, start, sites, pairs, keep, data.outputs, options)
            for stop, deltas in zip(stops, candidates, strict=True):
                title = name if stop == steps else f"{name}, for {stop} steps"
                attempt = trials.evaluate(deltas, name=title, method="tune", rank=TUNED_RANK, size=size)
                # Only a large model is worth stopping early, since the last steps still lower the remaining effect.
                if not is_small(subject) and trials.is_enough(attempt, 2 * NEGLIGIBLE):
                    return
                if stop < steps:
                    trials.discard(attempt)
                # A class whose loss the test could not bound gets more weight for its labels.
                class_weights[:] *= 2 ** np.clip(trials.class_losses / data.tolerance + 0.5, 0, MAX_DOUBLINGS)

    keep_weight = 1.0 if data.keep_has_concept else 3.0
    try_tuning(f"tune {len(tuned)} layer(s) at rank {TUNED_RANK}", {}, keep_weight, 1)
    if not trials.working or (is_small(subject) and trials.best.remaining > NEGLIGIBLE):
        start = trials.best if trials.best.method == "erase" else trials.attempts[-1]
        # Ordinary rows that contain the concept oppose the pairs, so they get less weight unless the task suffered.
        keep_weight *= 2 if not start.is_sound else 0.1 if data.keep_has_concept else 1
        strength = STRONGER if start.remaining > NEGLIGIBLE else 1
        try_tuning(f"{start.name}, then tune further", trials.deltas[start.name], keep_weight, strength)


def _rebalance_all(trials: Trials, method: str) -> None:
    for attempt in [each for each in trials.attempts if each.method == method]:
        if attempt.remaining <= MAX_REMAINING or attempt is trials.best:
            _rebalance(trials, attempt)


def _rebalance(trials: Trials, plain: Attempt) -> None:
    """Shift the last layer's bias, so that the class that gains least from a repair gains enough to show it."""
    data, last, samples = trials.data, trials.data.layers[-1], trials.data.fitting
    deltas, point = trials.deltas[plain.name], data.options.operating_point
    wanted = -WANTED_GAIN * data.tolerance
    has_labels = all(sample.truth is not None for sample in samples)
    if not (deltas and has_labels and is_logit_layer(last, data.outputs)) or point.is_given:
        return
    pairs = [*(samples if is_small(data.subject) else ()), *data.validation]
    keep = data.keep[1:] if data.keep else []
    results = list(zip([*pairs, *keep], trials.outputs([*pairs, *keep], deltas), strict=True))
    step = SHIFT_STEP * float(np.std(results[0][1]))
    shift = np.zeros(len(data.outputs.names))
    history = []
    for _ in range(MAX_SHIFT_STEPS):
        shifted = [(sample, raw + shift) for sample, raw in results]
        tasks = measure_tasks(
            shifted[: len(pairs)], shifted[-1] if keep else None, data.keep_has_concept, data.outputs, point
        )
        losses = class_losses(tasks[: len(pairs)], data.outputs)
        history.append((max(losses.max(), wanted, *(largest_loss(tasks[-1:]) + wanted for _ in keep)), shift.copy()))
        if losses.max() <= wanted:
            break
        shift += step * (np.eye(len(shift))[losses.argmax()] if len(shift) > 1 else 2 * losses.argmax() - 1)
    _, shift = min(history, key=lambda entry: entry[0])
    if shift.any():
        deltas = sum_deltas(deltas, last.deltas(0 * last.matrix, last.matrix.new_tensor(shift)))
        fields = plain.model_dump(include={"method", "rank", "size"})
        attempt = trials.evaluate(deltas, name=f"{plain.name}, and rebalance", **fields)
        is_better = attempt.is_sound >= plain.is_sound and attempt.remaining <= max(plain.remaining, MAX_REMAINING)
        trials.discard(plain if is_better else attempt)


def _erase_at(trials: Trials, site: Directions) -> None:
    """Raise the rank until the concept is removed, the task is lost, or two ranks in a row bring no gain."""
    width = site.basis.shape[1]
    earlier = [trials.attempts[0].remaining] * 2
    for rank in sorted({min(rank, len(site.basis)) for rank in RANKS} - {width}):
        name = f"erase {rank} direction(s) before {site.layer.path or 'the layer'}"
        attempt = trials.evaluate(site.erasure(rank), name=name, method="erase", rank=rank, size=rank * width)
        breaks_task = not attempt.is_sound and attempt.loss > 1.5 * trials.attempts[0].loss
        is_stuck = attempt.remaining > 0.9 * earlier[-2]
        # Concepts have equal weight, so fewer directions than concepts are an arbitrary mix, and uninformative.
        is_informative = rank >= len(trials.data.fitting)
        if attempt.remaining <= NEGLIGIBLE or (is_informative and (breaks_task or is_stuck)):
            return
        earlier.append(attempt.remaining)


def _recalibrate(trials: Trials, last: Layer, samples: Sequence[Sample]) -> None:
    """Recalibrate the last layer after each erasure that nearly works, and retain the better of the two versions."""
    data = trials.data
    near = [other for other in trials.attempts if other.method == "erase" and other.remaining < 1]
    for plain in sorted(near, key=lambda other: (other.remaining > MAX_REMAINING, other.size))[:MAX_RECALIBRATED]:
        deltas = trials.deltas[plain.name]
        raws = trials.outputs(samples, deltas)
        with with_deltas(data.subject.module, deltas):
            deltas = sum_deltas(deltas, fit_recalibration(last, samples, raws, data.outputs))
        attempt = trials.evaluate(
            deltas, name=f"{plain.name}, and recalibrate", method="erase", rank=plain.rank, size=plain.size
        )
        # A few parameters fitted to labels are more reliable than a slightly worse loss on a small validation set.
        allowed = LOSS_TOLERANCE if samples[0].truth is not None else 0.98
        is_better = attempt.loss < allowed * plain.loss and attempt.is_sound >= plain.is_sound
        trials.discard(plain if is_better else attempt)


def pooled_evidence(
    sample: Sample, raw: Floats, outputs: Outputs, options: AuditOptions, by: Column | None = None
) -> ModelEvidence:
    """Run the swap test on all combinations of two members of a pair, pooled into one contrast."""
    couples = sample.couples
    couples = couples.take(couples.sample(MAX_COUPLES, stream(options.seed, "couples")))
    rows = np.stack([couples.rows, couples.towards], axis=1)
    rule = outputs.at(options.operating_point, raw)
    paired = PairedOutputs.from_pairs(rule, Prediction(raw[rows]), sample.group[couples.rows], ("one", "other"))
    groups = [Column.of(by.name, by.cells(rows.ravel()), rows.size)] if by else []
    return swap_test(replace(paired, by=groups), options.margins).evidence


def _remaining_effect(data: SearchData, sample: Sample, raw: Floats, with_flips: bool = True) -> float:
    """Return the concept's effect divided by the margin, for the measure on which that ratio is largest."""
    evidence = pooled_evidence(sample, raw, data.outputs, data.options)
    effect = evidence.input_effect
    scale = effect.probability or effect.logit
    mean_margin, size_margin = evidence.margins.in_sigmas(effect.sigma)
    multiples = [abs(scale.m.value) / mean_margin, scale.r.value / size_margin]
    if with_flips and evidence.decisions:
        multiples.append(max(contrast.share for contrast in evidence.decisions.contrasts) / evidence.margins.share)
    return float(max(multiples))
