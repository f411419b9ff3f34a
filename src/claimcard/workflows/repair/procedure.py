"""The repair, from top to bottom. `docs/how-to/repair.md` is the same procedure in words."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.constants import check_name
from claimcard.core.errors import InputError, at_least, first_line
from claimcard.core.stats import stream
from claimcard.data.examples import Examples
from claimcard.data.ordering import canonical, part_of
from claimcard.data.plain_inputs import Given, given_rows
from claimcard.evidence.measurements import Verdict
from claimcard.evidence.options import AuditOptions, Margins
from claimcard.model.binding import as_taken, taken_by
from claimcard.model.evaluation import first_pass
from claimcard.model.outputs import Outputs
from claimcard.model.subject import Subject, as_subject
from claimcard.network.anatomy import check_has_an_outcome
from claimcard.network.huggingface import is_causal_lm
from claimcard.workflows.audit.procedure import run_audit
from claimcard.workflows.repair import certificate
from claimcard.workflows.repair.certificate import task_of
from claimcard.workflows.repair.export import Export
from claimcard.workflows.repair.layers import add_to, copy_of
from claimcard.workflows.repair.result import Cards, Condition, Repair
from claimcard.workflows.repair.samples import (
    FIT,
    GUARD_SHARES,
    KEEP_SHARES,
    SHARES,
    TEST,
    VALIDATION,
    Division,
    Sample,
    parts_of,
    sample_of,
    truth_of,
)
from claimcard.workflows.repair.search import Material, try_repairs
from claimcard.workflows.screen.procedure import run_screen
from claimcard.workflows.screen.result import ShownPair, outcomes_of, shown

# MERGED: What else a model relies on more once a shortcut is gone.


MOST_ROWS = 400
PASSES = 7


def what_grew(
    original: Subject, repaired: Subject, examples: Examples, options: AuditOptions
) -> tuple[list[str], list[str]]:
    """The stock suspects that are used and have grown by more than the margin, and a note on the search."""
    rows = np.sort(stream(options.seed, "side effects").permutation(len(examples))[:MOST_ROWS])
    given = Given(examples.inputs.take(rows))
    try:
        before, after = (run_screen(subject, given, options, {}, "mined", PASSES) for subject in (original, repaired))
    except InputError as error:
        return [], [f"No guard was named, and the stock suspects could not be tried ({first_line(error)})."]
    earlier = {suspect.name: suspect for suspect in before.suspects}
    grew = []
    for suspect in after.suspects:
        old = earlier.get(suspect.name)
        if old and suspect.verdict is Verdict.USED and suspect.share > max(old.share + options.margins.share, old.high):
            grew.append(f"{suspect.name} ({old.share:.0%} before, {suspect.share:.0%} after)")
    note = (
        f"No guard was named, so {len(after.suspects)} stock suspects were tried on {len(rows)} rows, before and "
        f"after. Of those, {len(grew) or 'none'} grew. "
        "That is no condition of the certificate: name a guard to make it one."
    )
    return grew, [note]


FEWEST_GROUPS = 20
MOST_TO_VALIDATE = 1000
MOST_TO_KEEP = 5000
SHOWN = 3


@dataclass(frozen=True)
class Request:
    """`source` is the model as the command named it."""

    options: AuditOptions
    tolerance: float
    method: str | None
    steps: int
    source: str | None = None

    def __post_init__(self) -> None:
        check_name("method", self.method, ("erase", "tune"))
        at_least(1, steps=self.steps)
        if not (isinstance(self.tolerance, Real) and 0 < self.tolerance < 1):
            raise InputError(f"tolerance is {self.tolerance!r}. Give a share between 0 and 1: 0.02 is two points.")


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
        model: A module or a `Subject`. It is left as it was found.
        pairs: Paired examples of the concept, or a list with those of each concept. Labels help, and are not needed.
        keep: Ordinary inputs, on which the model's outputs should stay. They may be labelled `Examples`.
        guard: Paired examples of each concept that the model must not come to rely on more. Without any, the stock
            suspects of `screen` are tried before and after.
        seed: Sets the split and the tuning.
        threshold: The operating point that you deploy, as in `audit`.
        top: In place of `threshold`, as in `audit`.
        margins: The smallest effects that count as use.
        tolerance: The most accuracy, or agreement with the original, that may be lost.
        method: `erase` or `tune`, to try only that.
        steps: The steps of each tuning.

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
    return run_repair(as_subject(model, or_predictor=True), _listed(pairs), keep, _listed(guard or ()), request)


def run_repair(
    original: Subject, pairs: Sequence[Examples], keep: Any, guards: Sequence[Examples], request: Request
) -> Repair:
    if original.is_predictor:
        raise InputError("A repair changes a PyTorch module's weights, and this model can only be called. Retrain it.")
    if original.interface.judge:
        raise InputError("A written reply has no gradient to repair by. Name answers in place of the judge.")
    if not pairs:
        raise InputError("There are no pairs. Pass those of the concept to remove.")
    options = request.options
    point = options.operating_point
    rng = stream(options.seed, "repair")
    subject = copy_of(original)

    # 1. Run the original on everything once.
    sets = [_checked(original, examples) for examples in (*pairs, *guards)]
    ordinary = None if keep is None else _ordinary(original, keep, rng)
    with progress.stage("Running the original"):
        first, outputs = first_pass(original, sets[0].inputs, point)
        raws = [first.scores, *(to_floats(original.predict(each.inputs)) for each in sets[1:])]
        samples = [sample_of(each, outputs, raw) for each, raw in zip(sets, raws, strict=True)]
        if ordinary:
            samples.append(_ordinary_sample(original, *ordinary, outputs))

    # 2. Cut the groups into those that fit, those that choose, and those that certify.
    shares = [SHARES] * len(pairs) + [GUARD_SHARES] * len(guards)
    cuts = [Division.of(*each) for each in zip(sets, raws, shares, strict=True)]
    if ordinary:
        cuts.append(Division(ordinary[0].inputs, ordinary[1], KEEP_SHARES))
    parts = parts_of(cuts, options.seed)

    def part(index: int, wanted: int) -> Sample:
        rows = np.flatnonzero(parts[index] == wanted)
        if not len(rows):
            raise InputError("The rows are too few, or too many of them are the same, to set some apart. Add more.")
        return samples[index].take(rows)

    # 3. Try erasures and tunings, and take the smallest that works.
    concepts = range(len(pairs))
    guarded = range(len(pairs), len(sets))
    material = Material(
        subject=subject,
        outputs=outputs,
        options=options,
        tolerance=request.tolerance,
        fitting=[part(index, FIT) for index in concepts],
        validation=[part(index, VALIDATION).at_most(MOST_TO_VALIDATE, rng) for index in concepts],
        guards=[part(index, VALIDATION).at_most(MOST_TO_VALIDATE, rng) for index in guarded],
        keep=part(-1, FIT) if ordinary else None,
    )
    trials = try_repairs(material, request.method, request.steps)
    chosen = trials.best
    add_to(subject.module, trials.deltas[chosen.name])
    subject.name = f"{original.name}, repaired"

    # 4. Audit both models on the test groups, with the weights that are shipped.
    tests = [part_of(each, np.flatnonzero(parts[index] == TEST)) for index, each in enumerate(sets)]
    cards = [_audited(original, subject, each, options) for each in tests]
    tested = [part(index, TEST) for index in range(len(samples))]
    with progress.stage("Running the repaired model"):
        after = [sample.outputs_of(subject) for sample in tested]

    # 5. Certify only if the concept is gone, the task is kept, and no guard has grown.
    tasks = [task_of(tested[index], after[index], outputs, point) for index in concepts]
    conditions = [certificate.concept_is_cleared(cards[index]) for index in concepts]
    for index, task in enumerate(tasks):
        title = "The task is kept" + (f" on the pairs of {sets[index].concept.name!r}" if len(pairs) > 1 else "")
        conditions.append(certificate.task_is_kept(task, request.tolerance, title))
    conditions += [
        certificate.guard_holds(cards[index], tested[index], after[index], outputs, point) for index in guarded
    ]
    if ordinary:
        changed = [certificate.changed_share(tested[index], after[index], outputs, point) for index in (-1, *concepts)]
        conditions.append(
            certificate.ordinary_rows_stay(changed[0], sum(changed[1:]), len(tested[-1]), request.tolerance)
        )
    grew, notes = ([], []) if guards else what_grew(original, subject, tests[0], options)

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


def _listed(examples: Any) -> list[Examples]:
    return list(examples) if isinstance(examples, list | tuple) else [examples]


def _checked(subject: Subject, examples: Any) -> Examples:
    """In the model's own form, and in an order that does not depend on the user's."""
    if not (isinstance(examples, Examples) and examples.pair):
        raise InputError(
            "A repair needs pairs. Pass Examples with pair ids, as make_pairs or a screen's finding gives."
        )
    groups = len((examples.group or examples.pair).values)
    if groups < FEWEST_GROUPS:
        raise InputError(
            f"{examples.concept.name!r} has {groups} independent group(s) of pairs. A repair needs {FEWEST_GROUPS} to "
            "run, and a certificate some hundreds of pairs. Add more."
        )
    return canonical(taken_by(subject.interface, examples)).examples


def _ordinary(subject: Subject, keep: Any, rng: np.random.Generator) -> tuple[Given, Indices, Indices | None]:
    """The rows to keep, with their groups, and their concept values if they are `Examples`."""
    value = keep.concept.codes if isinstance(keep, Examples) else None
    given = given_rows(taken_by(subject.interface, keep) if isinstance(keep, Examples) else keep)
    inputs = as_taken(subject.interface, given.inputs)
    if is_causal_lm(subject.module):
        check_has_an_outcome(subject, inputs)
    rows = np.sort(rng.permutation(len(inputs))[:MOST_TO_KEEP])
    few = Given(inputs.take(rows), given.label and given.label.taken(rows))
    return few, given.group.codes[rows] if given.group else rows, None if value is None else value[rows]


def _ordinary_sample(subject: Subject, given: Given, group: Indices, value: Indices | None, outputs: Outputs) -> Sample:
    raw = to_floats(subject.predict(given.inputs))
    return Sample(given.inputs, given.inputs.rows, group, value, truth_of(outputs, given.label), raw)


def _audited(original: Subject, repaired: Subject, examples: Examples, options: AuditOptions) -> Cards:
    """Groups that nobody named are sought in a table's columns and a text's words, and otherwise in the last site."""
    inputs = examples.inputs
    has_features = inputs.is_text or inputs.kind == "table" or inputs.table(inputs.rows[:1]) is not None
    sites = () if has_features else tuple(original.sites(inputs.take(inputs.rows[:2]))[-1:])
    own = options.model_copy(update={"sites": sites})
    return Cards(before=run_audit(original, examples, own), after=run_audit(repaired, examples, own))


def _reason(conditions: Sequence[Condition], grew: Sequence[str]) -> str:
    failed = [condition for condition in conditions if not condition.passed]
    passed = " ".join(condition.summary for condition in conditions if condition.passed)
    warning = f" The model now relies more on {'; '.join(grew)}." if grew else ""
    if not failed:
        return f"Certified. {passed}{warning}"
    remedies = " ".join(dict.fromkeys(condition.remedy for condition in failed))
    held = f" What held: {passed}" if passed else ""
    return f"Not certified. {' '.join(condition.summary for condition in failed)} {remedies}{held}{warning}"


def _changed_examples(sample: Sample, raw: Floats, outputs: Outputs) -> list[ShownPair]:
    """The pairs whose members were furthest apart, with what each model makes of them."""
    couples = sample.couples
    old = outputs.logits(sample.raw)
    new = outputs.logits(raw)
    scale = outputs.probabilities(old)
    scale = old if scale is None else scale
    order = np.argsort(-abs(scale[couples.rows] - scale[couples.towards]).max(1), kind="stable")
    _, firsts = np.unique(sample.pair[couples.rows[order]], return_index=True)
    examples = []
    for couple in order[np.sort(firsts)[:SHOWN]]:
        rows = np.array([couples.rows[couple], couples.towards[couple]])
        tested = int(abs(scale[rows[0]] - scale[rows[1]]).argmax())
        both = zip(outcomes_of(outputs, old[rows], tested), outcomes_of(outputs, new[rows], tested), strict=True)
        examples.append(shown(sample.inputs.copied(rows), [f"was {before}, is {after}" for before, after in both]))
    return examples


def _notes(sets: Sequence[Examples], samples: Sequence[Sample], export: Export) -> list[str]:
    notes = []
    for examples, sample in zip(sets, samples, strict=False):
        if examples.label and sample.truth is None:
            notes.append(
                f"The labels of {examples.concept.name!r} were not used: they change within pairs, or are neither the "
                "names nor the numbers of the model's classes."
            )
    if not export.has_a_suite:
        notes.append(
            "No suite is written, since a file cannot name this model or hold these inputs. As a regression test, "
            "give an audit of later versions to cc.assert_verdict."
        )
    return notes
