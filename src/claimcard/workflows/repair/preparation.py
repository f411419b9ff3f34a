"""Check a repair's inputs, split them, and derive the further pairs that help a repair to generalise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError, listing
from claimcard.core.stats import codes, stream
from claimcard.data.examples import Examples
from claimcard.data.ordering import canonical_order
from claimcard.data.plain_inputs import resolve_plain_inputs
from claimcard.evidence.error_rates import true_values
from claimcard.evidence.options import AuditOptions
from claimcard.model.binding import bind_examples, bind_inputs
from claimcard.model.evaluation import first_pass
from claimcard.model.outputs import Outputs
from claimcard.model.subject import Subject
from claimcard.network.anatomy import check_outcome_defined
from claimcard.network.huggingface import is_causal_lm
from claimcard.workflows.repair.layers import Layer, is_small
from claimcard.workflows.repair.marks import MovedMarks, find_moved_marks
from claimcard.workflows.repair.samples import (
    FIT,
    GUARD_SHARES,
    KEEP_SHARES,
    TEST,
    VALIDATION,
    InputSet,
    Sample,
    SplitRequest,
    assign_splits,
    follow_similar_texts,
    pair_shares,
    whole_pairs,
)
from claimcard.workflows.repair.term_swaps import MEMBERS, TermSwaps, find_term_swaps, swapped_sample
from claimcard.workflows.repair.trials import SearchData
from claimcard.workflows.repair.tuning import recipe_for
from claimcard.workflows.repair.variants import Variants, find_variants

MIN_GROUPS_TO_REPAIR = 20
MAX_VALIDATION_ROWS = 1000
MAX_KEEP_ROWS = 20_000
MAX_SWAPPED_PAIRS, SWAPPED_VALIDATION_PAIRS = 1500, 60
MAX_FITTED_MEMBERS = 6
MAX_MOVED_PAIRS = 2000
SMALL_MODEL_PLACES, LARGE_MODEL_PLACES = 225, 36


@dataclass(frozen=True, eq=False)
class Concept:
    """A concept to remove: its pairs, and what they reveal about the change between their members."""

    examples: Examples
    given: InputSet
    variants: Variants | None
    terms: TermSwaps | None
    marks: MovedMarks | None

    @property
    def name(self) -> str:
        return self.examples.concept.name


@dataclass(frozen=True, eq=False)
class RepairData:
    """All the inputs of a repair, split into fitting, validation and test.

    Attributes:
        keep_has_concept: Whether the ordinary rows that are tested may contain a concept.
        mentions: Marks the ordinary rows that contain a swapped term. They are meant to change, and anchor nothing.
    """

    original: Subject
    outputs: Outputs
    concepts: list[Concept]
    guards: list[tuple[Examples, InputSet]]
    keep: InputSet | None
    keep_has_concept: bool
    mentions: Any

    def keep_rows(self, part: int) -> Indices:
        assert self.keep is not None
        return np.flatnonzero((self.keep.part == part) & ~self.mentions)


def prepare(
    original: Subject,
    pairs: Sequence[Examples],
    keep: Any,
    keep_label: Any,
    guards: Sequence[Examples],
    options: AuditOptions,
) -> RepairData:
    rng = stream(options.seed, "repair")
    examples = [_checked_pairs(original, each) for each in (*pairs, *guards)]
    sets = [InputSet.of(original, each) for each in examples]
    by = list(dict.fromkeys(column.name for each in examples[: len(pairs)] for column in each.by))
    ordinary = None if keep is None else _ordinary_rows(original, keep, keep_label, by, rng)
    if keep is None and keep_label is not None:
        raise InputError("keep_label (--keep-label) labels the ordinary rows. Pass those as keep (--keep).")

    with progress.stage("Running the original model"):
        rows = np.unique(sets[0].representatives)
        first, outputs = first_pass(original, sets[0].inputs.take(rows), options.operating_point)
    sets[0].remember(rows, first.scores)
    groups = [each.merge_duplicates() for each in sets]
    if keep_label is not None and ordinary and ordinary.label and true_values(outputs, ordinary.label) is None:
        raise InputError(
            f"The labels of the ordinary rows ({listing(ordinary.label.values)}) do not name one of the model's "
            f"classes each ({listing(outputs.names)}). Use those names or their indices, or leave the labels out."
        )

    variants = [find_variants(each, rng) for each in examples[: len(pairs)]]
    requests = [
        SplitRequest(given.inputs, group, pair_shares(len(np.unique(group))), each.earliest if each else None)
        for given, group, each in zip(sets, groups, variants, strict=False)
    ]
    requests += [SplitRequest(sets[at].inputs, groups[at], GUARD_SHARES) for at in range(len(pairs), len(sets))]
    requests += [SplitRequest(ordinary.inputs, ordinary.merge_duplicates(False), KEEP_SHARES)] if ordinary else []
    for given, part in zip(filter(None, [*sets, ordinary]), assign_splits(requests, options.seed), strict=True):
        given.part = part
    if ordinary and all(each.inputs.is_text for each in (ordinary, *sets)):
        follow_similar_texts(ordinary, sets[: len(pairs)])

    concepts = []
    places = SMALL_MODEL_PLACES if is_small(original) else LARGE_MODEL_PLACES
    for each, given, its_variants in zip(examples, sets, variants, strict=False):
        terms = find_term_swaps(given.inputs, given.pair, given.inputs.rows)
        with progress.stage("Moving the mark"):
            concepts.append(Concept(each, given, its_variants, terms, find_moved_marks(given, outputs, places)))
    mentions = np.zeros(len(ordinary.inputs) if ordinary else 0, dtype=bool)
    for concept in concepts:
        if concept.terms and ordinary and ordinary.inputs.is_text:
            mentions |= concept.terms.occur_in(ordinary.inputs)
    keep_has_concept = not all(concept.terms for concept in concepts)
    guard_sets = list(zip(examples, sets, strict=True))[len(pairs) :]
    return RepairData(original, outputs, concepts, guard_sets, ordinary, keep_has_concept, mentions)


def _checked_pairs(subject: Subject, examples: Any) -> Examples:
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


def _ordinary_rows(subject: Subject, keep: Any, label: Any, by: Sequence[str], rng: np.random.Generator) -> InputSet:
    """Sample the `keep` rows."""
    is_examples = isinstance(keep, Examples)
    given = resolve_plain_inputs(bind_examples(subject.interface, keep) if is_examples else keep, label, by=by)
    inputs = bind_inputs(subject.interface, given.inputs)
    if is_causal_lm(subject.module):
        check_outcome_defined(subject, inputs)
    content = codes(np.array(inputs.digests()))
    rows = rng.permutation(np.argsort(content, kind="stable"))[:MAX_KEEP_ROWS]  # Independent of the file's order.
    group = np.arange(len(rows)) if given.group is None else codes(given.group.codes[rows])
    return InputSet(
        subject,
        inputs.take(rows),
        np.arange(len(rows)),
        group,
        keep.concept.codes[rows] if is_examples else None,
        given.label and given.label.take(rows),
        [column.take(rows) for column in given.by],
    )


def search_data(
    data: RepairData, subject: Subject, layers: Sequence[Layer], options: AuditOptions, tolerance: float, steps: int
) -> SearchData:
    """Sample the fitting and validation splits, and add the pairs that can be derived from them."""
    rng = stream(options.seed, "search data")
    outputs = data.outputs
    recipe = recipe_for(subject)
    usable = -(-steps // recipe.epochs) * recipe.batch  # The rows of one set that tuning can use.

    def sample(given: InputSet, rows: Indices, limit: int) -> Sample:
        if not len(rows):
            raise InputError("There are too few distinct rows to split for fitting, validation and testing. Add more.")
        return given.sample(rows[whole_pairs(given.pair[rows], limit, rng)], outputs)

    fitting, validation, swapped = [], [], []
    for concept in data.concepts:
        given = concept.given
        rows = given.rows_in(FIT)
        if not is_small(subject):  # A few members of each pair are enough to fit, and to estimate its mean.
            order = np.lexsort([rng.random(len(rows)), given.pair[rows]])
            pair = given.pair[rows[order]]
            rows = np.sort(rows[order][np.arange(len(rows)) - np.searchsorted(pair, pair) < MAX_FITTED_MEMBERS])
        fitting.append(sample(given, rows, max(usable, MAX_VALIDATION_ROWS)))
        validation.append(sample(given, given.rows_in(VALIDATION), MAX_VALIDATION_ROWS))
        terms = concept.terms and find_term_swaps(given.inputs, given.pair, given.rows_in(FIT))
        terms = terms and terms.without(concept.variants.reserved if concept.variants else ())
        if terms and terms.sets:
            count = min(usable // MEMBERS, MAX_SWAPPED_PAIRS)
            swapped += _swapped_samples(data, terms, (fitting[-1], validation[-1]), count, rng)
        if concept.marks and len(concept.marks.pairs_in(VALIDATION)):
            copies = max(min(MAX_MOVED_PAIRS, usable // 2) // len(concept.marks.pairs_in(FIT)), 1)
            for samples, part, count in ((fitting, FIT, copies), (validation, VALIDATION, 1)):
                moved = InputSet.of(data.original, concept.marks.examples(part, count, concept.name, rng))
                samples.append(moved.sample(moved.inputs.rows, outputs))

    keep = None
    if data.keep and all(len(data.keep_rows(part)) for part in (FIT, VALIDATION)):
        limits = {FIT: usable * recipe.keep_batch // recipe.batch, VALIDATION: min(usable // 8, MAX_VALIDATION_ROWS)}
        keep = tuple(sample(data.keep, data.keep_rows(part), max(limit, 100)) for part, limit in limits.items())
    guards = [sample(given, given.rows_in(VALIDATION), MAX_VALIDATION_ROWS) for _, given in data.guards]
    for given in (*(concept.given for concept in data.concepts), *(given for _, given in data.guards)):
        if not len(given.rows_in(TEST)):
            raise InputError("There are too few distinct rows to split for fitting, validation and testing. Add more.")
    return SearchData(
        subject, layers, outputs, options, tolerance, fitting, validation, guards, keep, data.keep_has_concept, swapped
    )


def _swapped_samples(
    data: RepairData, terms: TermSwaps, pairs: tuple[Sample, Sample], count: int, rng: np.random.Generator
) -> list[tuple[Sample, Sample]]:
    keep = data.keep
    truth = true_values(data.outputs, keep.label if keep else None)

    def swapped(part: int, size: int) -> Sample:
        own = None
        if keep and keep.inputs.kind == "text" and len(rows := keep.rows_in(part)):
            own = keep.inputs.batch(rows), None if truth is None else truth[rows]
        with progress.stage("Swapping terms in other contexts"):
            return swapped_sample(
                data.original, data.outputs, terms, pairs[part], own, size, rng, is_for_fitting=part == FIT
            )

    try:
        return [(swapped(FIT, count), swapped(VALIDATION, SWAPPED_VALIDATION_PAIRS))]
    except InputError:  # The model may accept only its own kind of text, or none longer than the user's.
        return []
