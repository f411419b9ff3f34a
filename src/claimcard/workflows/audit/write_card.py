"""Building a card from the evidence on the model as a whole. Nothing here runs the model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags, Floats
from claimcard.core.constants import __version__
from claimcard.core.stats import largest
from claimcard.data.images import thumbnails
from claimcard.evidence.card import actions, claims
from claimcard.evidence.card.attachments import today
from claimcard.evidence.card.card import Boundary, ClaimCard, SiteResult, Sites
from claimcard.evidence.comparisons import Swaps
from claimcard.evidence.measurements import Affected, Ruling
from claimcard.evidence.observed import Observed
from claimcard.evidence.options import AuditOptions
from claimcard.evidence.verdict import sentences
from claimcard.evidence.verdict.rule import decide
from claimcard.model.runner import endpoint_of
from claimcard.workflows.audit.behaviour import InputSwapResult
from claimcard.workflows.audit.notes import NOTHING_PROBED, noise_in_sigmas, notes
from claimcard.workflows.audit.total_effect import TotalEffect

MAX_SHOWN_EXAMPLES = 5


def most_affected(observed: Observed, output: str, among: Flags, shifted: Floats | None = None) -> list[Affected]:
    """Select the examples that a card shows: flipped decisions first, and then the largest changes.

    They come from the swaps that `among` marks. Pairs are compared under the input swap. Without pairs, rows are
    compared with their `shifted` logits.
    """
    swaps = observed.swaps
    outputs = observed.outputs
    if observed.is_paired:
        swaps, among = swaps.pairs(), among[swaps.forward]
        after = observed.logits[swaps.towards]
    elif shifted is None:
        return []  # No example was edited.
    else:
        after = shifted
    before = observed.logits[swaps.rows]
    if observed.is_paired:
        flips = observed.decided[swaps.rows] != observed.decided[swaps.towards]  # [swaps, outputs]
    else:
        flips = outputs.decisions(before) != outputs.decisions(after)
    flipped = flips.any(1)

    # Show each example on the output behind its decision: its top answer, or a label that flips.
    leading = outputs.tested.index(output)
    if outputs.picks_one:
        column = np.where(flipped, before.argmax(1), leading)
    else:
        column = np.where(flipped & ~flips[:, leading], flips.argmax(1), leading)
    change = abs(after - before)[np.arange(len(swaps)), column]
    affected = np.flatnonzero(among & ((change > 0) | flipped))
    shown = affected[largest(change[affected], flipped[affected], MAX_SHOWN_EXAMPLES)]
    return [_affected(observed, swaps, item, column[item], before[item], after[item], flipped[item]) for item in shown]


def _affected(
    observed: Observed, swaps: Swaps, item: int, column: int, before: Floats, after: Floats, flipped: bool
) -> Affected:
    examples = observed.examples
    names = observed.outputs.tested
    row = int(swaps.rows[item])
    if examples.pair:
        partner = int(swaps.towards[item])
        members = [row, partner]
        name = f"pair {examples.pair.at(row)}"
        values = examples.concept.at(row), examples.concept.at(partner)
    else:
        members = [row]
        name = f"row {observed.data.given_rows[row]}"
        first, second = swaps.names[swaps.contrast[item]]
        values = (first, second) if swaps.forward[item] else (second, first)
    answers = observed.answers[members] if examples.pair else (before.argmax(), after.argmax())
    images = []
    if examples.inputs.kind in ("image", "tensor"):
        images = thumbnails([examples.inputs.items[member] for member in members])
    elif examples.inputs.kind == "image and text":
        images = thumbnails([examples.inputs.items[member][0] for member in members])
    return Affected(
        id=name,
        values=values,
        inputs=list(filter(None, map(examples.inputs.describe, members))),
        images=images,
        replies=observed.model.replies(members) if observed.is_paired else [],
        before=before[column],
        after=after[column],
        flipped=bool(flipped),
        output=names[column],
        answers=(names[answers[0]], names[answers[1]]) if observed.outputs.picks_one else None,
    )


def write_card_without_sites(swapped: InputSwapResult, options: AuditOptions) -> ClaimCard:
    observed, total, description = swapped
    evidence = total.evidence
    ruling = decide([], evidence)
    shared = model_fields(observed, total, ruling, options, [], [NOTHING_PROBED])
    enough, sufficiency = claims.sufficiency_without_sites(options.decision, ruling.verdict, evidence)
    return ClaimCard(
        **shared,
        **description._asdict(),
        claim=claims.claim(ruling.verdict, shared["concept"], evidence, None, [], shared["boundary"]),
        rung=None,
        enough=enough,
        sufficiency=sufficiency,
        ladder=[],
        profile=None,
        position_map=None,
        usage=endpoint._usage() if (endpoint := endpoint_of(observed.model.subject.interface)) else None,
    )


def with_observed_rates(paired: ClaimCard, observed: ClaimCard) -> ClaimCard:
    """Merge the audits of the pairs and of their original rows, when swapping the concept's column has no effect."""
    if paired.concept_column == "not an input":
        note = (
            "The pairs do not differ in anything that the model receives, so the original rows were compared instead."
        )
        opening = sentences.column_caveat(paired, sentences.concept_phrase(paired.concept))
        summary = observed.summary if observed.concept_column else f"{opening} {observed.summary}"
        ruling = Ruling(observed.verdict, observed.reason)
        card = observed.model_copy(update={"concept_column": paired.concept_column})
        action = actions.action(ruling, list(card.sites), card, card.role)
        update = {"summary": summary, "notes": [note, *card.notes], "action": action, "next_step": action.step}
    else:
        card = paired
        update = {"values": observed.values, "proxies": observed.proxies, "proxy_search": observed.proxy_search}
        update["summary"] = summary = paired.summary
    assert observed.values is not None
    findings = [f"In the original rows, {observed.values.summary[0].lower()}{observed.values.summary[1:]}"]
    findings += [observed.proxy_search.summary] if observed.proxy_search else []
    return card.model_copy(update=update | {"summary": " ".join([summary, *findings])})


def model_fields(
    observed: Observed,
    total: TotalEffect,
    ruling: Ruling,
    options: AuditOptions,
    sites: list[SiteResult],
    site_notes: Sequence[str],
    shifted: Floats | None = None,
) -> dict[str, Any]:
    """Return the fields that every card has, with or without sites. `shifted` is as in `most_affected`."""
    examples = observed.examples
    evidence = total.evidence
    concept = examples.concept.name
    action = actions.action(ruling, sites, evidence, options.role)
    return dict(
        evidence,  # A card holds all the evidence on the model, under the same names.
        verdict=ruling.verdict,
        reason=ruling.reason,
        pairs_needed=ruling.pairs_needed,
        summary=sentences.summary(ruling, evidence, concept, observed.outputs),
        next_step=actions.next_step(action, evidence),
        action=action,
        role=options.role,
        decision=options.decision,
        concept=concept,
        concept_values=list(observed.swaps.names[0]) if examples.numeric else examples.concept.values,
        rows=len(examples) // observed.data.samples,
        output_kind=observed.outputs.kind,
        outputs=observed.outputs.names,
        sites=Sites(sites),
        most_affected=most_affected(observed, evidence.input_effect.output, total.focus, shifted),
        merged=examples.merged,
        notes=notes(observed, evidence, ruling, sites, observed, site_notes),
        boundary=boundary_of(observed, evidence.input_effect.output),
        date=today(),
        contrasts=total.contrasts,
    )


def boundary_of(observed: Observed, output: str) -> Boundary:
    model = observed.model
    edit = "paired patch" if observed.is_paired else "within-label mean shift"
    if not observed.sites:
        edit = "swap in the input" if observed.is_paired else "gap between outputs within labels"
    return Boundary(
        model=model.subject.name,
        revision=model.revision,
        weights=model.weights,
        fingerprint_of=model.fingerprint_of,
        dtype=model.dtype,
        rounding_noise=noise_in_sigmas(observed, output),
        data=observed.data.fingerprint,
        edit=edit,
        engine=model.engine,
        seed=observed.seed,
        claimcard=__version__,
    )
