"""Trying repairs on the fitting groups, and choosing the smallest that works on the validation groups."""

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
from claimcard.workflows.repair.certificate import task_of
from claimcard.workflows.repair.erasure import Directions, directions_at, gives_the_logits, recalibration, sites_among
from claimcard.workflows.repair.layers import Deltas, Layer, changed, layers_of, summed
from claimcard.workflows.repair.result import Attempt
from claimcard.workflows.repair.samples import Sample
from claimcard.workflows.repair.tuning import Recipe, tune, tuned_layers

RANKS = (1, 2, 4, 8, 16, 32)
TUNED_RANK = 8
MOST_RECALIBRATED = 5
ROWS_FOR_DIRECTIONS = 600
MOST_COUPLES = 3000
WORKS = 0.35  # Of the margins. The test groups must show the effect to lie inside them, so it must lie well inside.
IS_GONE = 0.1
AS_GOOD = 1.1  # Times the least loss.


@dataclass(frozen=True, eq=False)
class Material:
    """What repairs are fitted and chosen on. `subject` is the copy, whose weights are the original's between trials."""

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
    material: Material
    attempts: list[Attempt] = field(default_factory=list)
    deltas: dict[str, Deltas] = field(default_factory=dict)

    def tried(self, deltas: Deltas, **facts: object) -> Attempt:
        """Judge a change with the weights that would be shipped."""
        material = self.material
        subject = material.subject
        point = material.options.operating_point
        with changed(subject.module, deltas), progress.stage("One repair", silent=True):
            samples = [*material.validation, *material.guards]
            raws = [sample.outputs_of(subject) if deltas else sample.raw for sample in samples]
        is_finite = all(np.isfinite(raw).all() for raw in raws)
        raws = raws if is_finite else [sample.raw for sample in samples]
        concepts = list(zip(material.validation, raws, strict=False))
        tasks = [task_of(sample, raw, material.outputs, point) for sample, raw in concepts]
        counted = [task for task in tasks if len(task.after)]
        # A few validation rows may go either way by chance.
        keeps_task = all(
            (task.after - task.before).mean() >= -material.tolerance - 2 / len(task.after) and not task.collapsed()
            for task in counted
        )
        guards = zip(material.guards, raws[len(concepts) :], strict=True)
        keeps_guards = all(
            _remaining(material, guard, raw) <= _remaining(material, guard, guard.raw) + 1 for guard, raw in guards
        )
        attempt = Attempt.model_validate(
            facts
            | {
                "layers": sorted({name.rpartition(".")[0] for name in deltas}),
                "remaining": max(_remaining(material, sample, raw) for sample, raw in concepts),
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
        """The smallest that works, and does the task about as well as any. Otherwise the nearest to working."""
        working = [each for each in self.attempts if each.is_sound and each.remaining <= WORKS]
        least_loss = min(each.loss for each in working or self.attempts)
        if working:
            as_good = [each for each in working if each.loss <= AS_GOOD * least_loss + 0.01]
            return min(as_good, key=lambda each: (each.size, each.remaining))
        inside = [each for each in self.attempts if each.is_sound and each.remaining < 1]
        changes = [each for each in self.attempts if each.method != "none"] or self.attempts
        return min(
            inside or changes, key=lambda each: np.log(each.remaining + WORKS) + 4 * each.loss + (not each.is_sound)
        )


def try_repairs(material: Material, method: str | None, steps: int) -> Trials:
    trials = Trials(material)
    if trials.tried({}, name="no change", method="none", rank=0, size=0).remaining <= IS_GONE:
        return trials
    subject = material.subject
    rng = stream(material.options.seed, "rows for directions")
    few = [sample.at_most(ROWS_FOR_DIRECTIONS, rng) for sample in material.fitting]
    layers = layers_of(subject, few[0].inputs.take(few[0].inputs.rows[:32]))
    with progress.stage("Finding where the pairs differ"):
        sites = directions_at(subject, sites_among(layers), few)

    if method != "tune":
        with progress.stage("Trying erasures"):
            for index, site in enumerate(sites):
                _erase_at(trials, site)
                progress.advance((index + 1) / len(sites))
        if gives_the_logits(layers[-1], material.outputs):
            _recalibrate(trials, layers[-1], few)
    best = trials.best
    if method == "erase" or (best.is_sound and best.remaining <= IS_GONE and best.loss <= trials.attempts[0].loss):
        return trials

    tuned = tuned_layers(subject, layers)
    size = sum(TUNED_RANK * (len(layer.matrix) + layer.matrix[0].numel()) for layer in tuned)

    def tuning(name: str, start: Deltas, keep_weight: float) -> None:
        recipe = Recipe(TUNED_RANK, steps, keep_weight, material.options.seed)
        with changed(subject.module, start):
            deltas = tune(subject, tuned, sites, material.fitting, material.keep, material.outputs, recipe)
        trials.tried(summed(start, deltas), name=name, method="tune", rank=TUNED_RANK, size=size)

    name = f"tune {len(tuned)} layer(s) at rank {TUNED_RANK}"
    tuning(name, {}, 1.0)
    if trials.best.remaining > WORKS or not trials.best.is_sound:
        # The ordinary rows may hold the concept too, and then pull against the pairs.
        start = trials.best if trials.best.method == "erase" else trials.attempts[-1]
        tuning(f"{start.name}, then tune further", trials.deltas[start.name], 0.1)
    return trials


def _erase_at(trials: Trials, site: Directions) -> None:
    """Ranks rise until the concept is gone, the task is, or two in a row have gained nothing."""
    width = site.basis.shape[1]
    earlier = [trials.attempts[0].remaining] * 2
    for rank in sorted({min(rank, len(site.basis)) for rank in RANKS} - {width}):
        name = f"erase {rank} direction(s) before {site.layer.path or 'the layer'}"
        attempt = trials.tried(site.erasure(rank), name=name, method="erase", rank=rank, size=rank * width)
        is_ruined = not attempt.is_sound and attempt.loss > 1.5 * trials.attempts[0].loss
        is_stuck = attempt.remaining > 0.9 * earlier[-2]
        # Concepts weigh the same, so fewer directions than concepts are an arbitrary mix of them, and tell nothing.
        is_telling = rank >= len(trials.material.fitting)
        if attempt.remaining <= IS_GONE or (is_telling and (is_ruined or is_stuck)):
            return
        earlier.append(attempt.remaining)


def _recalibrate(trials: Trials, last: Layer, samples: Sequence[Sample]) -> None:
    """Each erasure that comes near to working, with the last layer set again. The better of the two stays."""
    material = trials.material
    near = [each for each in trials.attempts if each.method == "erase" and each.remaining < 1]
    for plain in sorted(near, key=lambda each: (each.remaining > WORKS, each.size))[:MOST_RECALIBRATED]:
        deltas = trials.deltas[plain.name]
        with changed(material.subject.module, deltas):
            deltas = summed(deltas, recalibration(material.subject, last, samples, material.outputs))
        attempt = trials.tried(
            deltas, name=f"{plain.name}, and recalibrate", method="erase", rank=plain.rank, size=plain.size
        )
        # A few numbers that were fitted to labels are surer than a small validation set's word against them.
        allowed = AS_GOOD if samples[0].truth is not None else 0.98
        is_better = attempt.loss < allowed * plain.loss and attempt.is_sound >= plain.is_sound
        worse = plain if is_better else attempt
        trials.attempts = [each for each in trials.attempts if each is not worse]


def pooled_evidence(sample: Sample, raw: Floats, outputs: Outputs, options: AuditOptions) -> ModelEvidence:
    """On every two members of each pair, as one contrast."""
    couples = sample.couples
    couples = couples.take(couples.sample(MOST_COUPLES, stream(options.seed, "couples")))
    members = raw[np.stack([couples.rows, couples.towards], axis=1)]
    own = outputs.at(options.operating_point, raw)
    paired = PairedOutputs.of_couples(own, Prediction(members), sample.group[couples.rows], ("one", "other"))
    return swap_test(paired, options.margins).evidence


def _remaining(material: Material, sample: Sample, raw: Floats) -> float:
    evidence = pooled_evidence(sample, raw, material.outputs, material.options)
    effect = evidence.input_effect
    scale = effect.probability or effect.logit
    mean_margin, size_margin = evidence.margins.in_sigmas(effect.sigma)
    multiples = [abs(scale.m.value) / mean_margin, scale.r.value / size_margin]
    if evidence.decisions:
        multiples.append(max(stake.share for stake in evidence.decisions.contrasts) / evidence.margins.share)
    return float(max(multiples))
