"""The steps of a repair, in order. `docs/how-to/repair.md` describes the same procedure."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.constants import check_name
from claimcard.core.errors import InputError, check_at_least, first_line
from claimcard.core.stats import stream
from claimcard.data.examples import Examples
from claimcard.data.ordering import canonical_order, select_examples
from claimcard.data.plain_inputs import PlainInputs, resolve_plain_inputs
from claimcard.evidence.measurements import Verdict
from claimcard.evidence.options import AuditOptions, Margins
from claimcard.model.binding import bind_examples, bind_inputs
from claimcard.model.evaluation import first_pass
from claimcard.model.outputs import Outputs
from claimcard.model.subject import Subject, as_subject
from claimcard.network.anatomy import check_outcome_defined
from claimcard.network.huggingface import is_causal_lm
from claimcard.workflows.audit.procedure import run_audit
from claimcard.workflows.repair import certificate
from claimcard.workflows.repair.certificate import measure_task
from claimcard.workflows.repair.export import Export
from claimcard.workflows.repair.layers import add_deltas, copy_subject
from claimcard.workflows.repair.result import Cards, Condition, Repair
from claimcard.workflows.repair.samples import (
    FIT,
    GUARD_SHARES,
    KEEP_SHARES,
    PAIR_SHARES,
    TEST,
    VALIDATION,
    Sample,
    SplitRequest,
    assign_splits,
    sample_of,
    truth_of,
)
from claimcard.workflows.repair.search import SearchData, try_repairs
from claimcard.workflows.screen.procedure import run_screen
from claimcard.workflows.screen.shown_pairs import ShownPair, build_shown_pair, describe_outputs

MIN_GROUPS_TO_REPAIR = 20
MAX_VALIDATION_ROWS = 1000
MAX_KEEP_ROWS = 5000
MAX_EXAMPLES = 3
SIDE_EFFECT_ROWS = 400
SIDE_EFFECT_PASSES = 7


@dataclass(frozen=True)
class Request:
    """The settings of a repair. `source` is the command's MODEL argument."""

    options: AuditOptions
    tolerance: float
    method: str | None
    steps: int
    source: str | None = None

    def __post_init__(self) -> None:
        check_name("method", self.method, ("erase", "tune"))
        check_at_least(1, steps=self.steps)
        if not (isinstance(self.tolerance, Real) and 0 < self.tolerance < 1):
            raise InputError(f"tolerance is {self.tolerance!r}. Give a share between 0 and 1, such as 0.02 for 2%.")


def repair(
    model: Any,
    pairs: Examples | Sequence[Examples],
    keep: Any = None,
    guard: Examples | Sequence[Examples] = (),
    seed: int = 0,
    *,
    threshold: float | None = None,
    top: float | None = None,
    margins: Margins | None = None,
    tolerance: float = 0.02,
    method: str | None = None,
    steps: int = 300,
) -> Repair:
    """Remove a concept from a copy of a model, and certify the result on pairs that the repair never saw.

    Args:
        model: A module or a `Subject`. It is not modified.
        pairs: Paired examples of the concept, or a list with one set per concept. Labels help, but are optional.
        keep: Ordinary inputs, on which the model's outputs should not change. They may be labelled `Examples`.
        guard: Paired examples of each concept that the model must not come to rely on more. Without any, the built-in
            suspects of `screen` are tested before and after the repair.
        seed: Seeds the split and the fine-tuning.
        threshold: The operating point that you deploy, as in `audit`.
        top: An alternative to `threshold`, as in `audit`.
        margins: The smallest effects that count as use.
        tolerance: The largest acceptable loss of accuracy, or of agreement with the original.
        method: `erase` or `tune`, to try only that method.
        steps: The number of optimiser steps in each fine-tuning run.

    Returns:
        The repaired `model`, whether it is `certified` and the `reason`, and the cards `before` and `after`.

    Raises:
        InputError: If the examples have no pairs or under 20 groups, or the model has no weights to change.

    Examples:
        >>> fixed = cc.repair(model, examples, steps=20)
        >>> fixed.before.verdict.value, type(fixed.model) is type(model)
        ('used', True)
    """
    options = AuditOptions.of(seed=seed, threshold=threshold, top=top, margins=margins)
    request = Request(options, tolerance, method, steps)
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
    rng = stream(options.seed, "repair")
    subject = copy_subject(original)

    # 1. Run the original model once on all the inputs.
    sets = [_prepare_pairs(original, examples) for examples in (*pairs, *guards)]
    ordinary = None if keep is None else _prepare_keep_rows(original, keep, rng)
    with progress.stage("Running the original model"):
        first, outputs = first_pass(original, sets[0].inputs, point)
        raws = [first.scores, *(to_floats(original.predict(each.inputs)) for each in sets[1:])]
        samples = [sample_of(each, outputs, raw) for each, raw in zip(sets, raws, strict=True)]
        if ordinary:
            samples.append(_ordinary_sample(original, *ordinary, outputs))

    # 2. Split the groups into fitting, validation and test sets.
    shares = [PAIR_SHARES] * len(pairs) + [GUARD_SHARES] * len(guards)
    splits = [SplitRequest.of(*each) for each in zip(sets, raws, shares, strict=True)]
    if ordinary:
        splits.append(SplitRequest(ordinary[0].inputs, ordinary[1], KEEP_SHARES))
    parts = assign_splits(splits, options.seed)

    def part(index: int, wanted: int) -> Sample:
        rows = np.flatnonzero(parts[index] == wanted)
        if not len(rows):
            raise InputError("There are too few distinct rows to split for fitting, validation and testing. Add more.")
        return samples[index].take(rows)

    # 3. Try erasure and fine-tuning, and select the smallest repair that works.
    concepts = range(len(pairs))
    guarded = range(len(pairs), len(sets))
    data = SearchData(
        subject=subject,
        outputs=outputs,
        options=options,
        tolerance=request.tolerance,
        fitting=[part(index, FIT) for index in concepts],
        validation=[part(index, VALIDATION).at_most(MAX_VALIDATION_ROWS, rng) for index in concepts],
        guards=[part(index, VALIDATION).at_most(MAX_VALIDATION_ROWS, rng) for index in guarded],
        keep=part(-1, FIT) if ordinary else None,
    )
    trials = try_repairs(data, request.method, request.steps)
    chosen = trials.best
    add_deltas(subject.module, trials.deltas[chosen.name])
    subject.name = f"{original.name}, repaired"

    # 4. Audit both models on the test groups, using the exact weights that will be exported.
    tests = [select_examples(each, np.flatnonzero(parts[index] == TEST)) for index, each in enumerate(sets)]
    cards = [_audit_both(original, subject, each, options) for each in tests]
    tested = [part(index, TEST) for index in range(len(samples))]
    with progress.stage("Running the repaired model"):
        after = [sample.outputs_of(subject) for sample in tested]

    # 5. Certify only if the concept is cleared, the task is preserved, and no guard's effect has grown.
    tasks = [measure_task(tested[index], after[index], outputs, point) for index in concepts]
    conditions = [certificate.concept_is_cleared(cards[index]) for index in concepts]
    for index, task in enumerate(tasks):
        title = "The task is kept" + (f" on the pairs of {sets[index].concept.name!r}" if len(pairs) > 1 else "")
        conditions.append(certificate.task_is_preserved(task, request.tolerance, title))
    conditions += [
        certificate.guard_holds(cards[index], tested[index], after[index], outputs, point) for index in guarded
    ]
    if ordinary:
        changed_shares = [
            certificate.changed_share(tested[index], after[index], outputs, point) for index in (-1, *concepts)
        ]
        conditions.append(
            certificate.ordinary_rows_are_preserved(
                changed_shares[0], sum(changed_shares[1:]), len(tested[-1]), request.tolerance
            )
        )
    grew, notes = ([], []) if guards else _find_side_effects(original, subject, tests[0], options)

    export = Export(subject, request.source, tests[: len(pairs)], options)
    return Repair(
        certified=all(condition.passed for condition in conditions),
        reason=_reason(conditions, grew),
        conditions=conditions,
        concepts=cards[: len(pairs)],
        guards=cards[len(pairs) :],
        attempts=trials.attempts,
        chosen=chosen.name,
        task_measure=tasks[0].measure,
        grew=grew,
        examples=_changed_examples(tested[0], after[0], outputs),
        parts=tuple(len(np.unique(samples[0].group[parts[0] == each])) for each in (FIT, VALIDATION, TEST)),
        notes=[*notes, *_notes(sets[: len(pairs)], samples, export)],
        model=subject.module,
        exporter=export,
    )


def _as_list(examples: Any) -> list[Examples]:
    return list(examples) if isinstance(examples, list | tuple) else [examples]


def _prepare_pairs(subject: Subject, examples: Any) -> Examples:
    """Validate the pairs, convert them to the model's input type, and sort them into a canonical order."""
    if not (isinstance(examples, Examples) and examples.pair):
        raise InputError(
            "A repair needs pairs. Pass Examples with pair ids, such as those from make_pairs or a screen's finding."
        )
    groups = len((examples.group or examples.pair).values)
    if groups < MIN_GROUPS_TO_REPAIR:
        raise InputError(
            f"{examples.concept.name!r} has {groups} independent group(s) of pairs. A repair needs "
            f"{MIN_GROUPS_TO_REPAIR} to run, and a certificate needs hundreds of pairs. Add more."
        )
    return canonical_order(bind_examples(subject.interface, examples)).examples


def _prepare_keep_rows(
    subject: Subject, keep: Any, rng: np.random.Generator
) -> tuple[PlainInputs, Indices, Indices | None]:
    """Sample the `keep` rows. Return them with their groups and, if they are `Examples`, their concept values."""
    value = keep.concept.codes if isinstance(keep, Examples) else None
    given = resolve_plain_inputs(bind_examples(subject.interface, keep) if isinstance(keep, Examples) else keep)
    inputs = bind_inputs(subject.interface, given.inputs)
    if is_causal_lm(subject.module):
        check_outcome_defined(subject, inputs)
    rows = np.sort(rng.permutation(len(inputs))[:MAX_KEEP_ROWS])
    sampled = PlainInputs(inputs.take(rows), given.label and given.label.take(rows))
    return sampled, given.group.codes[rows] if given.group else rows, None if value is None else value[rows]


def _ordinary_sample(
    subject: Subject, given: PlainInputs, group: Indices, value: Indices | None, outputs: Outputs
) -> Sample:
    raw = to_floats(subject.predict(given.inputs))
    return Sample(given.inputs, given.inputs.rows, group, value, truth_of(outputs, given.label), raw)


def _audit_both(original: Subject, repaired: Subject, examples: Examples, options: AuditOptions) -> Cards:
    """Audit both models. The subgroup search uses a table's columns or a text's words, and otherwise the last site."""
    inputs = examples.inputs
    has_features = inputs.is_text or inputs.kind == "table" or inputs.table(inputs.rows[:1]) is not None
    sites = () if has_features else tuple(original.sites(inputs.take(inputs.rows[:2]))[-1:])
    audit_options = options.model_copy(update={"sites": sites})
    return Cards(
        before=run_audit(original, examples, audit_options), after=run_audit(repaired, examples, audit_options)
    )


def _find_side_effects(
    original: Subject, repaired: Subject, examples: Examples, options: AuditOptions
) -> tuple[list[str], list[str]]:
    """Screen both models. Return the built-in suspects whose use grew by more than the margin, and a note."""
    rows = np.sort(stream(options.seed, "side effects").permutation(len(examples))[:SIDE_EFFECT_ROWS])
    given = PlainInputs(examples.inputs.take(rows))
    try:
        before, after = (
            run_screen(subject, given, options, {}, "mined", SIDE_EFFECT_PASSES) for subject in (original, repaired)
        )
    except InputError as error:
        return [], [f"No guard was given, and the built-in suspects could not be tested ({first_line(error)})."]
    earlier = {suspect.name: suspect for suspect in before.suspects}
    grew = []
    for suspect in after.suspects:
        old = earlier.get(suspect.name)
        if old and suspect.verdict is Verdict.USED and suspect.share > max(old.share + options.margins.share, old.high):
            grew.append(f"{suspect.name} ({old.share:.0%} before, {suspect.share:.0%} after)")
    note = (
        f"No guard was given, so {len(after.suspects)} built-in suspects were tested on {len(rows)} rows, before and "
        f"after the repair. Of those, {len(grew) or 'none'} grew. "
        "This is not a condition of the certificate. Pass a guard to make it one."
    )
    return grew, [note]


def _reason(conditions: Sequence[Condition], grew: Sequence[str]) -> str:
    failed = [condition for condition in conditions if not condition.passed]
    passed = " ".join(condition.summary for condition in conditions if condition.passed)
    warning = f" The model now relies more on {'; '.join(grew)}." if grew else ""
    if not failed:
        return f"Certified. {passed}{warning}"
    remedies = " ".join(dict.fromkeys(condition.remedy for condition in failed))
    met = f" Conditions met: {passed}" if passed else ""
    return f"Not certified. {' '.join(condition.summary for condition in failed)} {remedies}{met}{warning}"


def _changed_examples(sample: Sample, raw: Floats, outputs: Outputs) -> list[ShownPair]:
    """Return the pairs on which the original's outputs differed most, with the outputs of both models."""
    couples = sample.couples
    old = outputs.logits(sample.raw)
    new = outputs.logits(raw)
    scale = outputs.probabilities(old)
    scale = old if scale is None else scale
    order = np.argsort(-abs(scale[couples.rows] - scale[couples.towards]).max(1), kind="stable")
    _, firsts = np.unique(sample.pair[couples.rows[order]], return_index=True)
    examples = []
    for couple in order[np.sort(firsts)[:MAX_EXAMPLES]]:
        rows = np.array([couples.rows[couple], couples.towards[couple]])
        tested = int(abs(scale[rows[0]] - scale[rows[1]]).argmax())
        both = zip(
            describe_outputs(outputs, old[rows], tested), describe_outputs(outputs, new[rows], tested), strict=True
        )
        examples.append(
            build_shown_pair(sample.inputs.copied(rows), [f"was {before}, now {after}" for before, after in both])
        )
    return examples


def _notes(sets: Sequence[Examples], samples: Sequence[Sample], export: Export) -> list[str]:
    notes = []
    for examples, sample in zip(sets, samples, strict=False):
        if examples.label and sample.truth is None:
            notes.append(
                f"The labels of {examples.concept.name!r} were not used: they change within pairs, or are neither the "
                "names nor the indices of the model's classes."
            )
    if not export.has_a_suite:
        notes.append(
            "No suite is written, because a file cannot refer to this model or store these inputs. As a regression "
            "test, audit each later version and pass the card to cc.assert_verdict."
        )
    return notes
