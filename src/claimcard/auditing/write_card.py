"""Putting the results of the steps on a card. Nothing here runs the model."""

from collections.abc import Mapping, Sequence

from claimcard.auditing.affected import most_affected
from claimcard.auditing.candidate_result import candidate_result, tested_subspace
from claimcard.auditing.notes import notes
from claimcard.auditing.selection import Selection
from claimcard.auditing.total_effect import TotalEffect
from claimcard.card.card import Boundary, ClaimCard, PositionMap, SiteResult, Sites, digest_of
from claimcard.card.dating import today
from claimcard.card.evidence import Ruling, SiteEvidence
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


def write_card(
    *,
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
    examples = observed.examples
    evidence = total.evidence
    concept = examples.concept.name
    sites = _site_results(at_sites, site_rulings, selection, controls)
    candidate = candidate_result(selection.chosen)
    (home,) = [site for site in sites if site.name == profile.site]
    candidate_verdict = decide_candidate(candidate, home, profile)
    summary = sentences.summary(ruling, evidence, concept, observed.outputs)
    if candidate.own:
        summary = f"{headline(candidate_verdict, candidate, home, profile, concept)} {summary}"
    rungs = ladder.climb(profile)
    boundary = _boundary(observed)
    action = actions.action(ruling, sites, evidence, options.role)
    enough, sufficiency = claims.sufficiency(rungs, options.decision, ruling.verdict, evidence)
    subspace_file = subspace_to_bytes(tested_subspace(selection.chosen, profile.method, evidence.input_effect))
    return ClaimCard(
        **dict(evidence),  # A card holds all the evidence on the model, under the same names.
        verdict=ruling.verdict,
        reason=ruling.reason,
        summary=summary,
        candidate_verdict=candidate_verdict,
        candidate=candidate,
        subspace_file=subspace_file,
        subspace_digest=digest_of(subspace_file),
        next_step=actions.next_step(action, evidence),
        action=action,
        role=options.role,
        claim=claims.claim(ruling.verdict, concept, evidence, profile, rungs, boundary),
        decision=options.decision,
        rung=ladder.highest(rungs),
        enough=enough,
        sufficiency=sufficiency,
        ladder=rungs,
        concept=concept,
        concept_values=list(observed.swaps.names[0]) if examples.numeric else examples.concept.values,
        rows=len(examples),
        pairs=observed.swaps.units if observed.is_paired else None,
        output_kind=observed.outputs.kind,
        outputs=observed.outputs.names,
        sites=Sites(sites),
        profile=profile,
        comparison=selection.comparison,
        position_map=regions,
        most_affected=most_affected(observed, measured_sites, evidence.input_effect.output, total.focus),
        merged=examples.merged,
        notes=notes(observed, evidence, ruling, sites),
        boundary=boundary,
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
        fields = dict(site) | ruling._asdict() | {"controls": controls.get(Site.parse(site.name))}
        if site.name in patched and size(patched[site.name].whole) > NO_EFFECT:
            fields |= patched[site.name].share.figures("share")
        results.append(SiteResult.model_validate(fields))
    return results


def _boundary(observed: Observed) -> Boundary:
    model = observed.model
    return Boundary(
        model=model.subject.name,
        revision=model.revision,
        weights=model.weights,
        dtype=str(model.dtype).removeprefix("torch."),
        data=observed.data.fingerprint,
        edit="paired patch" if observed.is_paired else "within-label mean shift",
        engine=model.engine,
        seed=observed.seed,
        claimcard=__version__,
    )
