"""Putting the results of the steps on a card. Nothing here runs the model."""

from collections.abc import Mapping, Sequence

from claimcard.auditing.affected import most_affected
from claimcard.auditing.notes import notes
from claimcard.auditing.total_effect import TotalEffect
from claimcard.candidates.experiment import Experiment
from claimcard.card.card import Boundary, ClaimCard, PositionMap, SiteResult, Sites
from claimcard.card.evidence import Ruling, SiteEvidence
from claimcard.card.findings import Comparison, Finding, Profile
from claimcard.core.site import Site
from claimcard.core.version import __version__
from claimcard.measure.observed import Observed
from claimcard.options import AuditOptions
from claimcard.verdict import actions, claims, ladder, sentences


def write_card(
    observed: Observed,
    swap: TotalEffect,
    ruling: Ruling,
    evidence: Sequence[SiteEvidence],
    site_rulings: Sequence[Ruling],
    experiments: Sequence[Experiment],
    controls: Mapping[Site, Finding],
    profile: Profile,
    comparison: Comparison | None,
    regions: PositionMap | None,
    options: AuditOptions,
) -> ClaimCard:
    examples = observed.examples
    setting = swap.setting
    concept = examples.concept.name
    sites = []
    for site, site_ruling, experiment in zip(evidence, site_rulings, experiments, strict=True):
        share = experiment.held_out.share if experiment.held_out.site_has_effect else None
        fields = dict(site) | site_ruling._asdict() | {"share": share, "controls": controls.get(experiment.site)}
        sites.append(SiteResult.model_validate(fields))
    rungs = ladder.climb(profile)
    boundary = _boundary(observed)
    action = actions.action(ruling, sites, setting, options.role)
    enough, sufficiency = claims.sufficiency(rungs, options.decision, ruling.verdict, setting)
    measured_sites = [experiment.measured for experiment in experiments]
    return ClaimCard(
        **dict(setting),
        **ruling._asdict(),
        summary=sentences.summary(ruling, setting, concept, observed.outputs),
        next_step=actions.next_step(action, setting),
        action=action,
        role=options.role,
        claim=claims.claim(ruling.verdict, concept, setting, profile, rungs, boundary),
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
        comparison=comparison,
        position_map=regions,
        most_affected=most_affected(observed, measured_sites, setting.input_effect.output, swap.focus),
        merged=examples.merged,
        notes=notes(observed, setting, ruling, sites),
        boundary=boundary,
        contrasts=swap.contrasts,
    )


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
