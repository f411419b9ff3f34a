"""Fit candidate repairs on the fitting groups, and select the smallest that works on the validation groups."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Floats
from claimcard.core.stats import stream
from claimcard.evidence.measurements import ModelEvidence
from claimcard.evidence.options import AuditOptions
from claimcard.evidence.swap_test import PairedOutputs, swap_test
from claimcard.model.outputs import Outputs, Prediction
from claimcard.model.subject import Subject
from claimcard.workflows.repair.certificate import measure_task
from claimcard.workflows.repair.erasure import (
    Directions,
    erasure_sites,
    fit_directions,
    fit_recalibration,
    is_logit_layer,
)
from claimcard.workflows.repair.layers import Deltas, Layer, editable_layers, sum_deltas, with_deltas
from claimcard.workflows.repair.result import Attempt
from claimcard.workflows.repair.samples import Sample
from claimcard.workflows.repair.tuning import TuningOptions, tune, tuned_layers

RANKS = (1, 2, 4, 8, 16, 32)
TUNED_RANK = 8
MAX_RECALIBRATED = 5
ROWS_FOR_DIRECTIONS = 600
MAX_COUPLES = 3000
# In margins. The test groups must bound the effect within the margins, so the estimate must be well within them.
MAX_REMAINING = 0.35
NEGLIGIBLE = 0.1
LOSS_TOLERANCE = 1.1  # As a multiple of the lowest loss.


@dataclass(frozen=True, eq=False)
class SearchData:
    """The data for fitting and selecting repairs. `subject` is the copy, with the original weights between trials."""

    subject: Subject
    outputs: Outputs
    options: AuditOptions
    tolerance: float
    fitting: Sequence[Sample]
    validation: Sequence[Sample]
    guards: Sequence[Sample]
    keep: Sample | None


@dataclass
class Trials:
    data: SearchData
    attempts: list[Attempt] = field(default_factory=list)
    deltas: dict[str, Deltas] = field(default_factory=dict)

    def evaluate(self, deltas: Deltas, **fields: object) -> Attempt:
        """Evaluate and record a candidate, with the exact weights that would be exported."""
        data = self.data
        subject = data.subject
        point = data.options.operating_point
        with with_deltas(subject.module, deltas), progress.stage("Evaluating a repair", silent=True):
            samples = [*data.validation, *data.guards]
            raws = [sample.outputs_of(subject) if deltas else sample.raw for sample in samples]
        is_finite = all(np.isfinite(raw).all() for raw in raws)
        raws = raws if is_finite else [sample.raw for sample in samples]
        concepts = list(zip(data.validation, raws, strict=False))
        tasks = [measure_task(sample, raw, data.outputs, point) for sample, raw in concepts]
        counted = [task for task in tasks if len(task.after)]
        # Allow for two validation rows that change by chance.
        keeps_task = all(
            (task.after - task.before).mean() >= -data.tolerance - 2 / len(task.after) and not task.collapsed()
            for task in counted
        )
        guards = zip(data.guards, raws[len(concepts) :], strict=True)
        keeps_guards = all(
            _remaining_effect(data, guard, raw) <= _remaining_effect(data, guard, guard.raw) + 1
            for guard, raw in guards
        )
        attempt = Attempt.model_validate(
            fields
            | {
                "layers": sorted({name.rpartition(".")[0] for name in deltas}),
                "remaining": max(_remaining_effect(data, sample, raw) for sample, raw in concepts),
                "task": min((task.after.mean() for task in counted), default=0.0),
                "loss": np.mean([task.loss for task in tasks]),
                "is_sound": is_finite and keeps_task and keeps_guards,
            }
        )
        if is_finite:
            self.attempts.append(attempt)
            self.deltas[attempt.name] = deltas
        return attempt

    @property
    def best(self) -> Attempt:
        """The smallest working repair with near-best task loss or, if none works, the one that comes closest."""
        working = [attempt for attempt in self.attempts if attempt.is_sound and attempt.remaining <= MAX_REMAINING]
        best_loss = min(attempt.loss for attempt in working or self.attempts)
        if working:
            near_best = [attempt for attempt in working if attempt.loss <= LOSS_TOLERANCE * best_loss + 0.01]
            return min(near_best, key=lambda attempt: (attempt.size, attempt.remaining))
        inside = [attempt for attempt in self.attempts if attempt.is_sound and attempt.remaining < 1]
        changes = [attempt for attempt in self.attempts if attempt.method != "none"] or self.attempts
        return min(
            inside or changes,
            key=lambda attempt: np.log(attempt.remaining + MAX_REMAINING) + 4 * attempt.loss + (not attempt.is_sound),
        )


def try_repairs(data: SearchData, method: str | None, steps: int) -> Trials:
    trials = Trials(data)
    if trials.evaluate({}, name="no change", method="none", rank=0, size=0).remaining <= NEGLIGIBLE:
        return trials
    subject = data.subject
    rng = stream(data.options.seed, "rows for directions")
    subsamples = [sample.at_most(ROWS_FOR_DIRECTIONS, rng) for sample in data.fitting]
    layers = editable_layers(subject, subsamples[0].inputs.take(subsamples[0].inputs.rows[:32]))
    with progress.stage("Finding where the pairs differ"):
        sites = fit_directions(subject, erasure_sites(layers), subsamples)

    if method != "tune":
        with progress.stage("Trying erasures"):
            for index, site in enumerate(sites):
                _erase_at(trials, site)
                progress.advance((index + 1) / len(sites))
        if is_logit_layer(layers[-1], data.outputs):
            _recalibrate(trials, layers[-1], subsamples)
    best = trials.best
    if method == "erase" or (best.is_sound and best.remaining <= NEGLIGIBLE and best.loss <= trials.attempts[0].loss):
        return trials

    tuned = tuned_layers(subject, layers)
    size = sum(TUNED_RANK * (len(layer.matrix) + layer.matrix[0].numel()) for layer in tuned)

    def try_tuning(name: str, start: Deltas, keep_weight: float) -> None:
        options = TuningOptions(TUNED_RANK, steps, keep_weight, data.options.seed)
        with with_deltas(subject.module, start):
            deltas = tune(subject, tuned, sites, data.fitting, data.keep, data.outputs, options)
        trials.evaluate(sum_deltas(start, deltas), name=name, method="tune", rank=TUNED_RANK, size=size)

    name = f"tune {len(tuned)} layer(s) at rank {TUNED_RANK}"
    try_tuning(name, {}, 1.0)
    if trials.best.remaining > MAX_REMAINING or not trials.best.is_sound:
        # The ordinary rows may also contain the concept, in which case their loss opposes the loss on the pairs.
        start = trials.best if trials.best.method == "erase" else trials.attempts[-1]
        try_tuning(f"{start.name}, then tune further", trials.deltas[start.name], 0.1)
    return trials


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
        with with_deltas(data.subject.module, deltas):
            deltas = sum_deltas(deltas, fit_recalibration(data.subject, last, samples, data.outputs))
        attempt = trials.evaluate(
            deltas, name=f"{plain.name}, and recalibrate", method="erase", rank=plain.rank, size=plain.size
        )
        # A few parameters fitted to labels are more reliable than a slightly worse loss on a small validation set.
        allowed = LOSS_TOLERANCE if samples[0].truth is not None else 0.98
        is_better = attempt.loss < allowed * plain.loss and attempt.is_sound >= plain.is_sound
        worse = plain if is_better else attempt
        trials.attempts = [other for other in trials.attempts if other is not worse]


def _pooled_evidence(sample: Sample, raw: Floats, outputs: Outputs, options: AuditOptions) -> ModelEvidence:
    """Run the swap test on all combinations of two members of a pair, pooled into one contrast."""
    couples = sample.couples
    couples = couples.take(couples.sample(MAX_COUPLES, stream(options.seed, "couples")))
    members = raw[np.stack([couples.rows, couples.towards], axis=1)]
    rule = outputs.at(options.operating_point, raw)
    paired = PairedOutputs.from_pairs(rule, Prediction(members), sample.group[couples.rows], ("one", "other"))
    return swap_test(paired, options.margins).evidence


def _remaining_effect(data: SearchData, sample: Sample, raw: Floats) -> float:
    """Return the concept's effect divided by the margin, for the measure on which that ratio is largest."""
    evidence = _pooled_evidence(sample, raw, data.outputs, data.options)
    effect = evidence.input_effect
    scale = effect.probability or effect.logit
    mean_margin, size_margin = evidence.margins.in_sigmas(effect.sigma)
    multiples = [abs(scale.m.value) / mean_margin, scale.r.value / size_margin]
    if evidence.decisions:
        multiples.append(max(contrast.share for contrast in evidence.decisions.contrasts) / evidence.margins.share)
    return float(max(multiples))
