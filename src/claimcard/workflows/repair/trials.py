"""Evaluate candidate repairs by the certificate's conditions, on the validation groups, and select one."""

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
from claimcard.workflows.repair.layers import Deltas, Layer, is_small, with_deltas
from claimcard.workflows.repair.passes import Passes
from claimcard.workflows.repair.result import Attempt
from claimcard.workflows.repair.samples import Sample
from claimcard.workflows.repair.side_effects import measure_growth
from claimcard.workflows.repair.task import class_losses, largest_loss, measure_tasks, predicted_loss

MAX_COUPLES = 3000
# In margins. The test groups must bound the effect within the margins, so the estimate must be well within them.
MAX_REMAINING = 0.35
NEGLIGIBLE = 0.1
# The effect on the scores, in margins, that may remain in other contexts. Their flips are too few to compare.
MAX_TRANSFER = 0.25
LOSS_TOLERANCE = 1.1  # As a multiple of the lowest loss.
CHANCE_LOSS = 2  # The number of validation groups in a class that may change by chance.
TEST_SCALE = 4  # The size of the test, relative to the validation split.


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

    @property
    def judged_pairs(self) -> list[Sample]:
        """A small validation set can flatter a candidate, so a small model must pass on the fitting pairs too."""
        return [*self.validation, *(self.fitting if is_small(self.subject) else ())]


@dataclass
class Trials:
    data: SearchData
    attempts: list[Attempt] = field(default_factory=list)
    deltas: dict[str, Deltas] = field(default_factory=dict)
    class_losses: dict[str, Floats] = field(default_factory=dict)  # Each candidate's, on the validation pairs.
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
        paired = data.judged_pairs
        samples = [*paired, *filter(None, [keep]), *swapped]
        raws = self.outputs(samples, deltas)
        is_finite = all(np.isfinite(raw).all() for raw in raws)
        raw_of = dict(zip(samples, raws if is_finite else self.outputs(samples, {}), strict=True))
        concepts = [(sample, raw_of[sample]) for sample in paired]
        ordinary = (keep, raw_of[keep]) if keep else None
        tasks = measure_tasks(concepts, ordinary, data.keep_has_concept, data.outputs, point)
        keeps_task = largest_loss(tasks, CHANCE_LOSS) <= data.tolerance
        scale = 1 if is_small(data.subject) else TEST_SCALE
        validated = tasks[: len(data.validation)]
        on_pairs = [task.overall.after for task in validated]
        attempt = Attempt.model_validate(
            fields
            | {
                "layers": sorted({name.rpartition(".")[0] for name in deltas}),
                "remaining": max(_remaining_effect(data, sample, raw) for sample, raw in concepts),
                "transfer": max((_remaining_effect(data, each, raw_of[each], False) for each in swapped), default=None),
                "task": min((scores.mean() for scores in on_pairs if len(scores)), default=0.0),
                "loss": np.mean([task.loss for task in validated]),
                "largest_loss": max(
                    predicted_loss(each, scale) for each in (tasks[: len(paired)], tasks[len(paired) :])
                ),
                "is_sound": is_finite and keeps_task and self._keeps(data.guards, deltas),
            }
        )
        self.class_losses[attempt.name] = class_losses(validated, data.outputs)
        if is_finite:
            self.attempts.append(attempt)
            self.deltas[attempt.name] = deltas
        return attempt

    def _keeps(self, guards: Sequence[Sample], deltas: Deltas) -> bool:
        options = self.data.options
        for guard, raw in zip(guards, self.outputs(guards, deltas), strict=True):
            growth = measure_growth(guard, raw, self.data.outputs, options.operating_point, options.margins)
            if growth.exceeds_limit:
                return False
        return True

    def discard(self, attempt: Attempt) -> None:
        self.attempts = [other for other in self.attempts if other is not attempt]
        self.deltas.pop(attempt.name, None)

    def apply_guards(self, guards: Sequence[Sample]) -> bool:
        """Rule out the working candidates that rely more on these features. Return False if that would be all."""
        failing = [each for each in self.working if not self._keeps(guards, self.deltas[each.name])]
        if len(failing) == len(self.working):
            return False
        self.attempts = [
            each.model_copy(update={"is_sound": False}) if each in failing else each for each in self.attempts
        ]
        return True

    @property
    def working(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.is_sound and attempt.remaining <= MAX_REMAINING]

    @property
    def best(self) -> Attempt:
        """The smallest working repair among those that best meet each condition, or else the one that comes closest."""
        if working := self.working:
            transfer = max(LOSS_TOLERANCE * min(each.transfer or 0 for each in working), NEGLIGIBLE)
            working = [each for each in working if (each.transfer or 0) <= transfer]
            loss = max(
                min(each.largest_loss or 0 for each in working) + self.data.tolerance / 4, self.data.tolerance / 2
            )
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
        has_room = (attempt.largest_loss or 0) <= self.data.tolerance / 2
        return (
            attempt.is_sound and has_room and attempt.remaining <= remaining and (attempt.transfer or 0) <= MAX_TRANSFER
        )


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
