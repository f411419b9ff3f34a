"""Putting the results of the steps on a card. Nothing here runs the model."""

from collections.abc import Mapping, Sequence
from typing import Any

from claimcard.auditing.affected import most_affected
from claimcard.auditing.candidate_result import candidate_result, tested_subspace
from claimcard.auditing.description import Swapped
from claimcard.auditing.notes import noise_in_sigmas, notes
from claimcard.auditing.selection import Selection
from claimcard.auditing.total_effect import TotalEffect
from claimcard.card.card import Boundary, ClaimCard, PositionMap, SiteResult, Sites, digest_of
from claimcard.card.dating import today
from claimcard.card.evidence import ModelEvidence, Ruling, SiteEvidence
from claimcard.card.findings import Finding, Profile
from claimcard.core.site import Site
from claimcard.core.subspace import subspace_to_bytes
from claimcard.core.version import __version__
from claimcard.measure.observed import Observed
from claimcard.measure.shares import NO_EFFECT, size
from claimcard.measure.sites import MeasuredSite
from claimcard.options import AuditOptions
from claimcard.verdict import actions, claims, ladder, sentences
from claimcard.verdict.candidate import decide_candidate, headline
from claimcard.verdict.decide import decide


def write_card(
    *,
    swapped: Swapped,
    observed: Observed,
    total: TotalEffect,
    ruling: Ruling,
    measured_sites: Sequence[MeasuredSite],
    at_sites: Sequence[SiteEvidence],
    site_rulings: Sequence[Ruling],
    selection: Selection,
    controls: Mapping[Site, Finding],
    profile: Profile,
    regions: PositionMap | None,
    options: AuditOptions,
) -> ClaimCard:
    """`observed` and `total` are about the rows and the contrasts that the sites followed."""
    evidence = total.evidence
    description = swapped.description
    concept = observed.examples.concept.name
    sites = _site_results(at_sites, site_rulings, selection, controls)
    shared = _on_the_model(observed, total, ruling, measured_sites, sites, options)
    if len(observed.rows) < len(swapped.observed.rows):
        shared |= _about_all_the_rows(swapped, observed, evidence, ruling, sites)
    candidate = candidate_result(selection.chosen)
    (home,) = [site for site in sites if site.name == profile.site]
    candidate_verdict = decide_candidate(candidate, home, profile)
    if candidate.own:
        shared["summary"] = f"{headline(candidate_verdict, candidate, home, profile, concept)} {shared['summary']}"
    rungs = ladder.climb(profile)
    enough, sufficiency = claims.sufficiency(rungs, options.decision, ruling.verdict, evidence)
    subspace_file = subspace_to_bytes(tested_subspace(selection.chosen, profile.method, evidence.input_effect))
    return ClaimCard(
        **shared,
        **description._asdict(),
        candidate_verdict=candidate_verdict,
        candidate=candidate,
        subspace_file=subspace_file,
        subspace_digest=digest_of(subspace_file),
        claim=claims.claim(ruling.verdict, concept, evidence, profile, rungs, shared["boundary"]),
        rung=ladder.highest(rungs),
        enough=enough,
        sufficiency=sufficiency,
        ladder=rungs,
        profile=profile,
        comparison=selection.comparison,
        position_map=regions,
    )


def _about_all_the_rows(
    swapped: Swapped, sample: Observed, evidence: ModelEvidence, ruling: Ruling, sites: list[SiteResult]
) -> dict[str, Any]:
    """Where the sites had a sample of the examples, the card still counts, shows and fingerprints them all."""
    whole = swapped.observed
    boundary = _boundary(sample, evidence.input_effect.output).model_copy(update={"data": whole.data.fingerprint})
    note = f"The sites were tested on a sample of {len(sample.rows):,} rows. The swap in the input took all of them."
    fields: dict[str, Any] = {"rows": len(whole.rows) // whole.data.samples, "boundary": boundary}
    if whole.is_paired and evidence.found_group == swapped.total.evidence.found_group:
        fields["most_affected"] = most_affected(whole, [], evidence.input_effect.output, swapped.total.focus)
    return fields | {"notes": [*notes(sample, evidence, ruling, sites, whole), note]}


def write_card_without_sites(swapped: Swapped, options: AuditOptions) -> ClaimCard:
    observed, total, description = swapped
    evidence = total.evidence
    ruling = decide([], evidence)
    shared = _on_the_model(observed, total, ruling, [], [], options)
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


def _on_the_model(
    observed: Observed,
    total: TotalEffect,
    ruling: Ruling,
    measured_sites: Sequence[MeasuredSite],
    sites: list[SiteResult],
    options: AuditOptions,
) -> dict[str, Any]:
    """The fields that every card has, with a candidate or without one."""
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
        most_affected=most_affected(observed, measured_sites, evidence.input_effect.output, total.focus),
        merged=examples.merged,
        notes=notes(observed, evidence, ruling, sites, observed),
        boundary=_boundary(observed, evidence.input_effect.output),
        date=today(),
        contrasts=total.contrasts,
    )


def _site_results(
    evidence: Sequence[SiteEvidence], rulings: Sequence[Ruling], selection: Selection, controls: Mapping[Site, Finding]
) -> list[SiteResult]:
    """A site has a share only where the candidate that was asked for was tested, and something moved."""
    patched = {str(experiment.site): experiment.held_out for experiment in selection.tested}
    results = []
    for site, ruling in zip(evidence, rulings, strict=True):
        fields = dict(site) | {"verdict": ruling.verdict, "reason": ruling.reason}
        fields |= {"controls": controls.get(Site.parse(site.name))}
        if site.name in patched and size(patched[site.name].whole) > NO_EFFECT:
            fields |= patched[site.name].share.figures("share") | {"share_pairs": patched[site.name].swaps.units}
        results.append(SiteResult.model_validate(fields))
    return results


def _boundary(observed: Observed, output: str) -> Boundary:
    model = observed.model
    edit = "paired patch" if observed.is_paired else "within-label mean shift"
    if not observed.sites:
        edit = "swap in the input" if observed.is_paired else "gap between outputs within labels"
    return Boundary(
        model=model.subject.name,
        revision=model.revision,
        weights=model.weights,
        fingerprint_of=model.fingerprint_of,
        dtype=str(model.dtype).removeprefix("torch."),
        rounding_noise=noise_in_sigmas(observed, output),
        data=observed.data.fingerprint,
        edit=edit,
        engine=model.engine,
        seed=observed.seed,
        claimcard=__version__,
    )
