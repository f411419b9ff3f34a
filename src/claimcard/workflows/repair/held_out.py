"""Audit the original and the repaired model on the test pairs, and on those with unseen variants."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import TooFewExamplesError
from claimcard.core.stats import stream
from claimcard.data.columns import Column
from claimcard.data.examples import Examples
from claimcard.data.ordering import select_examples
from claimcard.evidence.card.card import ClaimCard
from claimcard.evidence.options import AuditOptions
from claimcard.model.outputs import Outputs
from claimcard.model.subject import Subject
from claimcard.report.document import plural
from claimcard.workflows.audit.procedure import run_audit
from claimcard.workflows.repair import certificate
from claimcard.workflows.repair.preparation import Concept
from claimcard.workflows.repair.result import Cards, Condition
from claimcard.workflows.repair.samples import TEST, InputSet, Sample
from claimcard.workflows.repair.trials import pooled_evidence
from claimcard.workflows.repair.variants import terms_of_members
from claimcard.workflows.screen.changes import MAX_TESTED_VALUES
from claimcard.workflows.screen.shown_pairs import ShownPair, build_shown_pair, describe_outputs

MAX_EXAMPLES = 3


@dataclass(frozen=True, eq=False)
class HeldOutPairs:
    """A set's test pairs. `rows` are their positions in the set, and `raw` holds the repaired model's outputs."""

    examples: Examples
    rows: Indices
    sample: Sample
    raw: Floats
    cards: Cards

    @classmethod
    def of(
        cls, examples: Examples, given: InputSet, repaired: Subject, outputs: Outputs, options: AuditOptions
    ) -> "HeldOutPairs":
        rows = given.rows_in(TEST)
        examples = select_examples(examples, rows)
        sample = given.sample(rows, outputs)
        with progress.stage("Running the repaired model"):
            raw = sample.outputs_of(repaired)
        before, after = _audit(given.original, examples, sample.raw, options), _audit(repaired, examples, raw, options)
        return cls(examples, rows, sample, raw, Cards(before=before, after=after))


def _audit(subject: Subject, examples: Examples, raw: Floats | None, options: AuditOptions) -> ClaimCard:
    """Audit a model. The subgroup search uses a table's columns or a text's words, and otherwise the last site."""
    inputs = examples.inputs
    has_features = inputs.is_text or inputs.kind == "table" or inputs.table(inputs.rows[:1]) is not None
    sites = () if has_features else tuple(subject.sites(inputs.take(inputs.rows[:2]))[-1:])
    with progress.stage("Auditing"):
        return run_audit(subject, examples, options.model_copy(update={"sites": sites}), known=raw)


def concept_conditions(
    concept: Concept, test: HeldOutPairs, repaired: Subject, outputs: Outputs, options: AuditOptions
) -> Iterator[Condition]:
    yield certificate.concept_is_cleared(test.cards)
    if concept.variants:
        unseen = np.flatnonzero(concept.variants.earliest[test.rows] == TEST)
        card = None
        with suppress(TooFewExamplesError):
            if len(np.unique(test.sample.value[unseen] if test.sample.value is not None else ())) > 1:
                card = _audit(repaired, select_examples(test.examples, unseen), test.raw[unseen], options)
        description = f"{plural(len(concept.variants.tested), 'variant')} that the repair never saw"
        remedy = "The repair does not generalise to new variants. Add pairs with many more variants."
        yield certificate.variants_are_cleared(concept.name, description, card, remedy)
    if concept.terms and len(concept.terms.given) > len(concept.examples.concept.values):
        terms = Column.of("term", terms_of_members(test.sample.inputs, test.sample.pair), len(test.sample))
        if len(terms.values) <= MAX_TESTED_VALUES:
            evidence = pooled_evidence(test.sample, test.raw, outputs, options, terms)
            yield certificate.no_term_is_used(concept.name, evidence)
    if concept.marks:
        card = None
        with suppress(TooFewExamplesError):
            if len(concept.marks.pairs_in(TEST)):
                moved = concept.marks.examples(TEST, 1, concept.name, stream(options.seed, "moved marks"))
                card = _audit(repaired, moved, None, options)
        description = "the mark moved to other places where the original responds to it"
        remedy = "Add pairs with the mark in every place where it occurs."
        yield certificate.variants_are_cleared(concept.name, description, card, remedy)


def changed_examples(sample: Sample, raw: Floats, outputs: Outputs) -> list[ShownPair]:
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
