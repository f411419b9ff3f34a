"""The audit, from top to bottom."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from claimcard.auditing import actions, claims, context, ladder, sentences
from claimcard.auditing.actions import Role
from claimcard.auditing.affected import most_affected
from claimcard.auditing.card import ClaimCard, SiteResult, Sites
from claimcard.auditing.contest import contest
from claimcard.auditing.decide import decide, decide_site
from claimcard.auditing.evidence import USE, Setting, SiteEvidence
from claimcard.auditing.findings import Comparison, Finding, Profile
from claimcard.auditing.gather import site_evidence
from claimcard.auditing.plan import Plan
from claimcard.auditing.position_map import position_map
from claimcard.auditing.profiling import profile_of, run_test, tests_for
from claimcard.auditing.total_effect import total_effect
from claimcard.auditing.trial import Trial
from claimcard.causal.designs import studying
from claimcard.causal.records import Margins
from claimcard.causal.split import Split
from claimcard.causal.study import Study
from claimcard.core.arrays import Flags
from claimcard.core.choices import FEWEST_CONTROLS
from claimcard.core.operating_point import OperatingPoint
from claimcard.core.site import Site
from claimcard.core.subspace import Subspace
from claimcard.data.examples import Examples
from claimcard.discovery.autoencoder import SparseAutoencoder
from claimcard.models.subject import Subject, as_subject

RUNS_IN_A_TEST = 6  # About, for the forecast of the time.


def audit(
    model: nn.Module | Subject,
    examples: Examples,
    sites: Iterable[Site | str] | None = None,
    seed: int = 0,
    *,
    decision: str | None = None,
    role: Role | None = None,
    margins: Margins | None = None,
    threshold: float | None = None,
    top: float | None = None,
    candidate: str | Subspace | Mapping[Any, Subspace] | SparseAutoencoder | Sequence[Any] = "mean_shift",
    steering: Any = None,
    controls: int | None = None,
    seeds: Sequence[int] = (),
    checkpoints: Sequence[Any] = (),
) -> ClaimCard:
    """Is the concept only decodable, or does the model use it?

    Args:
        model: A module, or a `Subject` where it needs a tokenizer, answers or a declared kind of output.
        examples: With pair ids the paired procedure runs, and otherwise the unpaired one.
        sites: Where to probe and edit. By default the blocks' outputs, at the position that the head reads.
        seed: Sets every split, shuffle and donor.
        decision: What is at stake, which sets the effort: `explore`, `record`, `monitor`, `sensitivity`, `release`
            or `general`.
        role: Whether the concept is a `nuisance`, or one that the model is `intended` to use. It sets the action.
        margins: The smallest effects that count as use.
        threshold: The operating point that you deploy: a probability for a classifier (of its second class, if it has
            two), or a value for a regressor. By default the decision is the largest output.
        top: In place of `threshold`: the share of the highest scores that gets the decision, such as 0.02.
        candidate: A source (`mean_shift`, `leace`, `probe`, `pca`, `das`, `features`, `neurons` or `heads`), a subspace
            of your own, one for each of some sites, or an autoencoder. Those in a list are compared.
        steering: A vector to add at the named sites, or one for each of some sites.
        controls: Run so many matched controls at every site. By default 19 run, at the candidate's site alone.
        seeds: Other seeds to replicate the candidate's result under.
        checkpoints: Other modules, subjects or model names to replicate it in.
    """
    named = (
        None if sites is None else [Site.parse(site) for site in ([sites] if isinstance(sites, Site | str) else sites)]
    )
    count = FEWEST_CONTROLS if controls is None else controls
    plan = Plan.of(
        named, candidate, steering, decision=decision, role=role, controls=count, seeds=seeds, checkpoints=checkpoints
    )
    point, margins = OperatingPoint(threshold, top), margins or Margins()
    margins = margins.model_copy(update={"decisions": margins.share})
    tests = tests_for(plan)
    sweeps = count + RUNS_IN_A_TEST * len(tests)
    also = [*plan.given, *plan.steering]
    with studying(as_subject(model), examples, named, margins, seed, also, sweeps, point) as study:
        plan.check(study)

        # 1. Does the concept move the output or the decisions, overall or in any group? This decides the verdict.
        setting, focus = total_effect(study)

        # 2. At each site: can a probe read it, does changing it there move the output, and does a subspace, fitted
        #    on one half of the groups, carry that effect on the other half?
        split = Split.of(study, seed)
        trials = [Trial(study, split, site, plan) for site in study.sites]
        evidence = site_evidence(study, setting, plan, trials, focus)
        for trial, site in zip(trials, evidence, strict=True):
            trial.site_shows_use = decide_site(site, evidence, setting).verdict in USE

        # 3. At the best site any rival candidates are compared, and the best one meets the tests that the decision
        # calls for.
        best = _best_trial(trials, evidence, needs_later_site="rescue" in tests)
        comparison, chosen = contest(best) if plan.rivals else (None, best)
        profile = profile_of(chosen, tests)
        matched = [
            profile["controls"] if t is chosen else run_test("controls", t) if controls else None for t in trials
        ]

        # 4. The verdict follows from the evidence, and the claim from the rung that the profile reaches.
        return _card(study, setting, evidence, matched, profile, comparison, plan, focus)


def _best_trial(trials: Sequence[Trial], evidence: Sequence[SiteEvidence], needs_later_site: bool) -> Trial:
    """The user's own candidate, or else the one with the largest share, where the concept is used and decodable."""

    def merit(index: int) -> tuple[float, ...]:
        trial, site = trials[index], evidence[index]
        rescuable = needs_later_site and (site.share or 0) >= 0.5 and bool(trial.later_sites)
        used = trial.site_shows_use
        return trial.site in trial.plan.given, used, site.probe.decodable, rescuable, site.share or 0, site.probe.auc

    return trials[max(range(len(trials)), key=merit)]


def _card(
    study: Study,
    setting: Setting,
    evidence: Sequence[SiteEvidence],
    matched: Sequence[Finding | None],
    profile: Profile,
    comparison: Comparison | None,
    plan: Plan,
    focus: Flags,
) -> ClaimCard:
    examples, concept, decision = study.examples, study.examples.concept.name, plan.decision
    # A map of an image model takes a pass for each region of each block, so a quick audit goes without.
    mapped = study.session.encoded.tokens is not None or "dose" in tests_for(plan)
    regions = position_map(study, setting.input_effect.output) if mapped else None
    ruling, rungs, boundary = decide(evidence, setting), ladder.climb(profile), context.boundary(study)
    sites = [
        SiteResult(**dict(site), **decide_site(site, evidence, setting)._asdict(), controls=controls)
        for site, controls in zip(evidence, matched, strict=True)
    ]
    action = actions.action(ruling, sites, setting, plan.role)
    enough, sufficiency = claims.sufficiency(rungs, decision, ruling.verdict, setting)
    return ClaimCard(
        **dict(setting),
        **ruling._asdict(),
        summary=sentences.summary(ruling, setting, concept, study.outputs),
        next_step=actions.next_step(action, setting),
        action=action,
        role=plan.role,
        claim=claims.claim(ruling.verdict, concept, setting, profile, rungs, boundary),
        decision=decision,
        rung=ladder.highest(rungs),
        enough=enough,
        sufficiency=sufficiency,
        ladder=rungs,
        concept=concept,
        concept_values=list(study.moves.names[0]) if examples.numeric else examples.concept.values,
        rows=len(examples),
        pairs=study.total if examples.pair else None,
        output_kind=study.outputs.kind,
        outputs=study.outputs.names,
        sites=Sites(sites),
        profile=profile,
        comparison=comparison,
        position_map=regions,
        most_affected=most_affected(study, setting.input_effect.output, focus),
        merged=examples.merged,
        notes=context.notes(study, setting, ruling.verdict, sites),
        boundary=boundary,
        contrasts=study.bounds.contrasts(study.input_effect),
    )
