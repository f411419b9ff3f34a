"""Putting the evidence on the model as a whole on a card. Nothing here runs the model."""

from collections.abc import Sequence
from typing import Any

from claimcard.auditing.affected import most_affected
from claimcard.auditing.description import Swapped
from claimcard.auditing.notes import NOTHING_PROBED, noise_in_sigmas, notes
from claimcard.auditing.total_effect import TotalEffect
from claimcard.card.card import Boundary, ClaimCard, SiteResult, Sites
from claimcard.card.dating import today
from claimcard.card.evidence import Ruling
from claimcard.core.arrays import Floats
from claimcard.core.version import __version__
from claimcard.measure.observed import Observed
from claimcard.options import AuditOptions
from claimcard.verdict import actions, claims, sentences
from claimcard.verdict.decide import decide


def write_card_without_sites(swapped: Swapped, options: AuditOptions) -> ClaimCard:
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
    )


def with_observed_rates(paired: ClaimCard, observed: ClaimCard) -> ClaimCard:
    """For a concept whose column changes nothing, from the audits of the pairs and of the rows they were made from."""
    if paired.concept_column == "not an input":
        note = "The pairs do not differ in anything that the model reads, so the original rows were compared instead."
        opening = sentences.about_the_column(paired, sentences.named(paired.concept))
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
    """The fields that every card has, with or without sites. `shifted` is as for `most_affected`."""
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
