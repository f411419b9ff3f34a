"""The steps of a repair, in order. `docs/how-to/repair.md` describes the same procedure."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from claimcard.core import progress
from claimcard.core.constants import check_name
from claimcard.core.errors import InputError, check_at_least, listing
from claimcard.core.stats import stream
from claimcard.data.columns import fold
from claimcard.data.examples import Examples
from claimcard.evidence.error_rates import true_values
from claimcard.evidence.options import AuditOptions, Margins
from claimcard.model.subject import Subject, as_subject
from claimcard.workflows.repair import certificate
from claimcard.workflows.repair.coverage import describe_coverage
from claimcard.workflows.repair.export import Export
from claimcard.workflows.repair.held_out import HeldOutPairs, changed_examples, concept_conditions
from claimcard.workflows.repair.layers import (
    Layer,
    add_deltas,
    copy_subject,
    editable_layers,
    is_small,
    work_per_row,
)
from claimcard.workflows.repair.preparation import RepairData, prepare, search_data
from claimcard.workflows.repair.result import Condition, Repair
from claimcard.workflows.repair.samples import FIT, TEST, VALIDATION, InputSet, Sample
from claimcard.workflows.repair.search import try_repairs
from claimcard.workflows.repair.side_effects import SCREEN_WORK, SideEffects, find_side_effects
from claimcard.workflows.repair.task import measure_tasks
from claimcard.workflows.repair.tuning import recipe_for, tuned_layers

LAYER_SAMPLE = 32


@dataclass(frozen=True)
class Request:
    """The settings of a repair. `source` is the command's MODEL argument."""

    options: AuditOptions
    tolerance: float
    method: str | None
    steps: int | None
    allow: Collection[str] = ()
    keep_label: Any = None
    source: str | None = None

    def __post_init__(self) -> None:
        check_name("method", self.method, ("erase", "tune"))
        check_at_least(1, steps=1 if self.steps is None else self.steps)
        if not (isinstance(self.tolerance, Real) and 0 < self.tolerance < 1):
            raise InputError(f"tolerance is {self.tolerance!r}. Give a share between 0 and 1, such as 0.02 for 2%.")


def repair(
    model: Any,
    pairs: Examples | Sequence[Examples],
    keep: Any = None,
    guard: Examples | Sequence[Examples] = (),
    seed: int = 0,
    *,
    keep_label: Any = None,
    allow: str | Collection[str] = (),
    threshold: float | None = None,
    top: float | None = None,
    margins: Margins | None = None,
    tolerance: float = 0.02,
    method: str | None = None,
    steps: int | None = None,
) -> Repair:
    """Remove a concept from a copy of a model, and certify the result on pairs that the repair never saw.

    Args:
        model: A module or a `Subject`. It is not modified.
        pairs: Paired examples of the concept, or a list with one set per concept. Labels help, but are optional.
        keep: Ordinary inputs from every class, on which the model's outputs should not change. They may be a table
            with the pairs' `by` columns, or `Examples` with labels and `by`.
        guard: Paired examples of each concept that the model must not come to rely on more. The repaired model is also
            screened for such concepts.
        seed: Seeds the split and the fine-tuning.
        keep_label: The label of each `keep` input, or the name of the table's label column.
        allow: The names of features, as a screen gives them, that the model is meant to rely on. Their growth does not
            prevent a certificate.
        threshold: The operating point that you deploy, as in `audit`.
        top: An alternative to `threshold`, as in `audit`.
        margins: The smallest effects that count as use.
        tolerance: The largest acceptable loss of accuracy, or of agreement with the original, in any class or named
            group.
        method: `erase` or `tune`, to try only that method.
        steps: The largest number of optimiser steps in each fine-tuning run. The default is 300, or 180 for a
            model with over 15 million weights outside its embeddings.

    Returns:
        The repaired `model`, whether it is `certified` and the `reason`, what the certificate `covers`, and the
        cards `before` and `after`.

    Raises:
        InputError: If the examples have no pairs or under 20 groups, or the model has no weights to change.

    Examples:
        >>> fixed = cc.repair(model, examples, steps=20)
        >>> fixed.before.verdict.value, type(fixed.model) is type(model)
        ('used', True)
    """
    options = AuditOptions.of(seed=seed, threshold=threshold, top=top, margins=margins)
    request = Request(options, tolerance, method, steps, [allow] if isinstance(allow, str) else allow, keep_label)
    return run_repair(as_subject(model, or_predictor=True), _as_list(pairs), keep, _as_list(guard or ()), request)


def run_repair(
    original: Subject, pairs: Sequence[Examples], keep: Any, guards: Sequence[Examples], request: Request
) -> Repair:
    if original.is_predictor:
        raise InputError("A repair changes a PyTorch module's weights, and this model can only be called. Retrain it.")
    if original.interface.judge:
        raise InputError("A repair needs gradients, and generated replies have none. Use answers instead of a judge.")
    if not pairs:
        raise InputError("There are no pairs. Pass pairs for the concept to remove.")
    options = request.options
    point = options.operating_point
    rng = stream(options.seed, "side effects")
    subject = copy_subject(original)
    steps = request.steps or recipe_for(subject).steps

    # 1. Split the inputs into fitting, validation and test, with some variants reserved.
    data = prepare(original, pairs, keep, request.keep_label, guards, options)
    outputs, concepts = data.outputs, data.concepts
    subject.output = subject.output or outputs.kind  # A repair may shrink logits until they resemble probabilities.
    inputs = concepts[0].given.inputs
    layers = editable_layers(subject, inputs.take(inputs.rows[:LAYER_SAMPLE]))
    screened = [*(concept.given for concept in concepts), *filter(None, [data.keep])]
    costs = [(given, work_per_row(subject, layers, given.inputs)) for given in screened]

    # 2. Run the original model on the test pairs, which also gives the speed for a forecast.
    multiple = _total_work(subject, layers, costs, steps) / (len(screened[0].rows_in(TEST)) * costs[0][1] or 1)
    screened[0].raw(screened[0].rows_in(TEST), multiple)
    candidates = search_data(data, subject, layers, options, request.tolerance, steps)

    # 3. Try erasure and fine-tuning, and select by the certificate's conditions on the validation groups.
    def find_guards() -> list[Sample]:
        findings = find_side_effects(subject, costs, False, options, request.allow, rng).findings
        return [each.sample for each in findings if each.standard != "reported" and each.growth.exceeds_limit]

    trials = try_repairs(candidates, request.method, steps, find_guards)
    chosen = trials.best
    add_deltas(subject.module, trials.deltas[chosen.name])
    subject.name = f"{original.name}, repaired"

    # 4. Audit both models on the test groups, using the exact weights that will be exported.
    tests = [HeldOutPairs.of(concept.examples, concept.given, subject, outputs, options) for concept in concepts]
    guarded = [HeldOutPairs.of(examples, given, subject, outputs, options) for examples, given in data.guards]
    ordinary = None
    if data.keep and len(rows := data.keep_rows(TEST)):
        sample = data.keep.sample(rows, outputs)
        with progress.stage("Running the repaired model"):
            ordinary = sample, sample.outputs_of(subject)
    effects = find_side_effects(subject, costs, True, options, request.allow, rng)

    # 5. Certify only if the concept is cleared, on unseen variants too, the task is kept, and nothing else has grown.
    names = [concept.name for concept in concepts]
    paired = [(test.sample, test.raw) for test in tests]
    tasks = measure_tasks(paired, ordinary, data.keep_has_concept, outputs, point, names)
    conditions: list[Condition] = []
    for concept, test in zip(concepts, tests, strict=True):
        conditions += concept_conditions(concept, test, subject, outputs, options)
    conditions += certificate.task_conditions(tasks, request.tolerance)
    conditions += [certificate.guard_holds(test.cards, test.sample, test.raw, outputs, point) for test in guarded]
    conditions.append(certificate.nothing_else_grows(effects, bool(guards)))
    covers, not_covered = describe_coverage(data, tasks, effects, request.tolerance)

    export = Export(subject, request.source, [test.examples for test in tests], options)
    first = concepts[0].given
    return Repair(
        certified=all(condition.passed for condition in conditions),
        reason=_reason(conditions),
        conditions=conditions,
        covers=covers,
        not_covered=not_covered,
        concepts=[test.cards for test in tests],
        guards=[test.cards for test in guarded],
        attempts=trials.attempts,
        chosen=chosen.name,
        task_measure=tasks[0].measure,
        grew=list(dict.fromkeys(str(each) for each in effects.findings if each.has_grown and not each.is_task)),
        examples=changed_examples(tests[0].sample, tests[0].raw, outputs),
        parts=tuple(len(np.unique(first.group[first.rows_in(part)])) for part in (FIT, VALIDATION, TEST)),
        notes=list(_notes(data, bool(candidates.swapped), effects, request, export)),
        subject=subject,
        test_pairs=export.tests,
        exporter=export,
    )


def _as_list(examples: Any) -> list[Examples]:
    return list(examples) if isinstance(examples, list | tuple) else [examples]


def _total_work(
    subject: Subject, layers: Sequence[Layer], costs: Sequence[tuple[InputSet, float]], steps: int
) -> float:
    """Estimate the multiplications of a repair that does not stop early: the test rows, tuning, and the screen."""
    passes = sum(3 * len(given.rows_in(TEST)) * work for given, work in costs)
    passes_per_row = 2 * len(tuned_layers(subject, layers)) / len(layers) + 0.3
    tuning = passes_per_row * steps * recipe_for(subject).batch * sum(work for _, work in costs)
    return passes + tuning + (0 if is_small(subject) else SCREEN_WORK)


def _reason(conditions: Sequence[Condition]) -> str:
    failed = [condition for condition in conditions if not condition.passed]
    passed = " ".join(condition.summary for condition in conditions if condition.passed)
    if not failed:
        return f"Certified. {passed}"
    remedies = " ".join(dict.fromkeys(condition.remedy for condition in failed))
    met = f" Conditions met: {passed}" if passed else ""
    return f"Not certified. {' '.join(condition.summary for condition in failed)} {remedies}{met}"


def _notes(data: RepairData, has_swaps: bool, effects: SideEffects, request: Request, export: Export) -> Iterator[str]:
    labelled = [(repr(concept.name), concept.given.label) for concept in data.concepts]
    for name, label in (*labelled, ("the ordinary rows", data.keep and data.keep.label)):
        if label and true_values(data.outputs, label) is None:
            yield f"The labels of {name} were not used, since they do not name one of the model's classes each."
    for concept in data.concepts:
        if concept.terms and not has_swaps:
            yield f"The swaps of {concept.name!r} could not be made in other contexts, so only the pairs were fitted."
        elif concept.terms:
            related = concept.terms.related
            also = f", and to {len(related)} related terms such as {listing(related[:3])}" if related else ""
            yield f"The swaps of {concept.name!r} were also fitted in other contexts, from your texts{also}."
    if unknown := [name for name in request.allow if fold(name) not in map(fold, effects.tested)]:
        yield f"The screen tested no feature called {listing(unknown)}, so allowing it had no effect."
    if not export.has_a_suite:
        yield (
            "No suite is written, because a file cannot refer to this model or store these inputs. As a regression "
            "test, audit each later version on test_pairs, and pass the card to cc.assert_verdict."
        )
