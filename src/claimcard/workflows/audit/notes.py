"""The caveats printed with a verdict: about the data, the sites, and what the audit could not exclude."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from claimcard.core.errors import listing
from claimcard.core.stats import distinct_within
from claimcard.evidence.card.card import SiteResult
from claimcard.evidence.card.tables import CHANCE_ACCURACY_NOTE
from claimcard.evidence.design import groups_of
from claimcard.evidence.error_rates import beats_chance, true_classes
from claimcard.evidence.measurements import PASSING, USE, ModelEvidence, Ruling
from claimcard.evidence.observed import Observed
from claimcard.evidence.subgroups import MIN_GROUPS_TO_SEARCH
from claimcard.evidence.verdict import non_answers
from claimcard.evidence.verdict.inconclusive import describe_tipping_point
from claimcard.model.protocol import HALF_PRECISION
from claimcard.report.document import capitalised

INVISIBLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\xa0\u200b\u202f\ufeff]")
CONFIDENT_LOGIT = np.log(99)
NOTHING_PROBED = "Nothing was probed, so this card does not say whether or where the model encodes the concept."


def notes(
    observed: Observed,
    evidence: ModelEvidence,
    ruling: Ruling,
    sites: Sequence[SiteResult],
    whole: Observed,
    site_notes: Iterable[str],
) -> list[str]:
    """Collect a card's notes. `observed` has the rows that the sites were tested on, and `whole` has all the rows."""
    collected = [
        *_guessing_notes(whole),
        *_data_notes(replace(whole, sites=observed.sites)),
        *_token_notes(whole, evidence, ruling),
        *site_notes,
        *_rounding_notes(observed, evidence),
        *_decision_notes(evidence),
        *_outcome_notes(whole),
    ]
    if ruling.verdict in PASSING:
        collected += _clearance_notes(replace(whole, sites=observed.sites), sites)
    return [*collected, *observed.model_notes]


def noise_in_sigmas(observed: Observed, output: str) -> float | None:
    noise = observed.bounds.noise
    return None if noise is None else float((noise / observed.sigma)[observed.outputs.tested.index(output)])


def _rounding_notes(observed: Observed, evidence: ModelEvidence) -> Iterator[str]:
    dtype = observed.model.dtype
    if (noise := noise_in_sigmas(observed, evidence.input_effect.output)) is not None:
        remedy = " That is too close to the margin to clear a model, so audit it in fp32."
        is_large = noise > evidence.margins.in_sigmas(evidence.input_effect.sigma)[0] / 2
        yield (
            f"The model computes in {dtype}, and rounding alone adds about {noise:.2g}σ of error to a change in its "
            f"output. The bounds on scores are widened by that amount.{remedy * is_large}"
        )
    elif dtype in HALF_PRECISION:
        yield (
            f"The model computes in {dtype}. Rounding may change the words of a reply, which the bounds do not account "
            "for."
        )


def _guessing_notes(observed: Observed) -> Iterator[str]:
    classes = true_classes(observed.outputs, observed.examples.label)
    if classes is None or not np.ptp(classes):
        return
    is_right = observed.answers == classes
    if not beats_chance(is_right, classes, groups_of(observed.examples)):
        yield (
            f"{CHANCE_ACCURACY_NOTE}: its accuracy is {is_right.mean():.1%}, "
            f"and always predicting the most common label would "
            f"give {np.bincount(classes).max() / len(classes):.1%}. A model that has learned nothing uses no concept."
        )


def _data_notes(observed: Observed) -> Iterator[str]:
    examples = observed.examples
    yield from examples.notes
    for column, merged in examples.merged.items():
        for value, spellings in merged.items():
            yield f"In {column!r}, {', '.join(map(repr, spellings))} were read as {value!r}."
    if observed.sites and examples.label and len(examples.label.values) > 1 and not observed.has_label_strata:
        yield "The label changes within pairs, or has very many values, so probes and fits were not adjusted for it."
    if examples.numeric:
        split = "Each pair goes from the lower value to the higher" if examples.pair else "It was split at its median"
        probes = ", and a probe's AUC is for its upper half against its lower" if observed.sites else ""
        yield f"The concept is numeric. {split}{probes}."
    if observed.outputs.kind == "multilabel" and observed.outputs.bounded:
        yield "The outputs all lie between 0 and 1, and were interpreted as probabilities."
    if examples.placebo:
        yield "The placebos' effect is subtracted when testing for use, but not when clearing the model."
    if examples.inputs.is_text and not examples.recorded:
        yield from _text_notes(observed)
    if examples.whole_rows:
        unused_columns = [name for name in examples.concept_columns if name not in examples.input_names]
        yield (
            f"The model does not receive the column(s) {listing(unused_columns)}, so changing only them cannot change "
            "its output."
        )
    if observed.is_noisy:
        yield (
            "The model gives different outputs for the same input, so neither sites nor unnamed groups were searched. "
            "To count as use, an effect must exceed the variation between two calls or have a consistent direction. "
            "That variation is not subtracted when clearing the model."
        )
    declared, units = (examples.group or examples.pair or examples.concept).count, observed.units.max() + 1
    if observed.is_paired and units < declared:
        yield (
            f"Some inputs are (near) duplicates, so the {declared:,} {'groups' if examples.group else 'pairs'} "
            f"count as {units:,} independent units."
        )
    if (candidates := examples.candidates) and observed.is_paired:
        rivals = "as they were" if candidates.is_original.any() else "each at a value that was drawn at random"
        yield (
            f"Each candidate was swapped while the others in the data for its query stayed fixed, {rivals}. Scores are "
            "measured from their query's mean, and a tie for the last place gets a place."
        )
    if observed.identical_pairs:
        yield f"{observed.identical_pairs:,} pair(s) were left out, since the model receives the same input twice."


def _text_notes(observed: Observed) -> Iterator[str]:
    texts = [observed.examples.inputs.describe(row) or "" for row in observed.rows.tolist()]
    with_invisible = sum(bool(INVISIBLE.search(text)) for text in texts)
    if with_invisible:
        yield (
            f"{with_invisible} text(s) contain no-break spaces or invisible characters, and were passed to the model "
            "unchanged."
        )
    ending_in_space = sum(text != text.rstrip() for text in texts)
    if ending_in_space and observed.model.inputs.continued and observed.examples.inputs.kind != "conversation":
        yield f"{ending_in_space} text(s) end in whitespace, which the model receives as a token before the answer."


def _token_notes(observed: Observed, evidence: ModelEvidence, ruling: Ruling) -> Iterator[str]:
    inputs = observed.model.inputs
    if evidence.truncated_rows and not inputs.tokens:  # A pipeline does its own truncation.
        yield f"{evidence.truncated_rows:,} row(s) were truncated, so the model did not read all of their text."
    elif evidence.truncated_rows:
        length = max(len(row.ids) for row in inputs.tokens or () if row.is_cut)
        removed = "start" if inputs.tokenizer.truncation_side == "left" else "end"
        hidden = " Truncation can remove the difference within a pair." if observed.identical_pairs else ""
        yield (
            f"{evidence.truncated_rows:,} row(s) were truncated to {length:,} tokens, so the model did not read their "
            f"{removed}.{hidden}"
        )
    if evidence.truncated_replies:
        yield f"{evidence.truncated_replies:,} of the replies exceeded the judge's length limit and were truncated."
    if (found := evidence.non_answers) and not non_answers.caused_ruling(evidence, ruling):
        yield f"{capitalised(non_answers.cause(found, evidence.unit))}. Those {evidence.unit} cannot clear a model."
    elif not found and any(non_answer.cause == "continuation" for non_answer in observed.outputs.non_answers.values()):
        yield (
            "The model rarely finishes a reply within the token limit, so this card describes only the first tokens of "
            "its replies."
        )


def _outcome_notes(observed: Observed) -> Iterator[str]:
    outputs = observed.outputs
    has_outcome = observed.decided if outputs.decides else observed.logits > 0.5
    counts = [
        f"{has_outcome[:, at].sum():,} {name}" for at, name in enumerate(outputs.tested) if at >= outputs.ordinary
    ]
    if counts:
        yield f"Of {len(has_outcome):,} outputs, some have no answer, which is an outcome too: {', '.join(counts)}."


def _decision_notes(evidence: ModelEvidence) -> Iterator[str]:
    if evidence.decisions and evidence.decisions.untested:
        yield f"No example gets these decisions, so they are untested: {listing(evidence.decisions.untested, 5)}."
    if evidence.decisions and evidence.decisions.percentile:
        yield (
            "No threshold was given, so the scores were tested at their 10th, 50th and 90th percentiles. If your "
            "deployment has a threshold, give that (--threshold or --top)."
        )
    if evidence.tipping_point:
        explanation = describe_tipping_point(evidence.tipping_point)
        yield f"Tipping point: {explanation} could produce this gap in a model that ignores the concept."


def _clearance_notes(observed: Observed, sites: Sequence[SiteResult]) -> Iterator[str]:
    swaps, examples = observed.swaps, observed.examples
    units = distinct_within(swaps.contrast, observed.units[swaps.rows]).min()
    noun = "groups" if examples.group else "inputs"
    # The rule of three: an event seen in none of n draws has a rate below 3/n, with 95% confidence.
    yield f"Use on fewer than {3 / units:.1%} of {noun} is not excluded, since {units:,} were sampled."
    if units < MIN_GROUPS_TO_SEARCH:
        yield f"The search for unnamed groups was skipped, since it needs {MIN_GROUPS_TO_SEARCH} {noun}."
    elif not (observed.sites or _has_columns_or_words(observed)):
        yield "The search for unnamed groups was skipped, since it needs sites, columns or words."
    if not examples.recorded and (set(examples.concept_columns) & set(examples.input_names) or examples.whole_rows):
        yield (
            "The swap changes only the concept's own column, so use through proxy columns is not excluded. To rank "
            "proxies, audit the table without pairs."
        )
    cancelled = [site.name for site in sites if site.verdict in USE]
    if cancelled:
        yield (
            f"Patching the concept at {cancelled[0]} alone changes the output, so other paths in the model cancel that "
            "effect."
        )
    confident = (abs(observed.logits) > CONFIDENT_LOGIT).all(1).mean()
    if observed.outputs.kind != "value" and confident > 0.5 and not observed.outputs.prior:
        yield (
            f"The model is over 99% confident on {confident:.0%} of the examples. More ambiguous examples could show a "
            "larger effect."
        )


def _has_columns_or_words(observed: Observed) -> bool:
    inputs = observed.examples.inputs
    return inputs.is_text or inputs.kind == "table" or inputs.table(observed.rows[:1]) is not None
