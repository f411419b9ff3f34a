"""The audit of a network, from top to bottom: the swap in the input, and then the steps at its sites."""

import time
from collections.abc import Iterable
from typing import Any

from claimcard.auditing.description import Swapped
from claimcard.auditing.large import is_large, on_the_sample, sample_for_sites
from claimcard.auditing.narrowing import to_largest_contrasts
from claimcard.auditing.position_map import position_map
from claimcard.auditing.description import swap, swap_without_sites
from claimcard.auditing.selection import controls_at_each_site, select
from claimcard.auditing.site_card import write_card
from claimcard.auditing.site_evidence import aim_of, site_evidence, steering_vectors
from claimcard.candidates.request import request_of
from claimcard.candidates.sources import check_request
from claimcard.card.card import ClaimCard
from claimcard.card.findings import Profile
from claimcard.checks.catalogue import CHECKS, checks_for, looks_downstream, run_checks
from claimcard.core import progress
from claimcard.core.edits import Add
from claimcard.core.errors import InputError, suggestion
from claimcard.data.examples import Examples
from claimcard.measure.forecast import expected_passes
from claimcard.measure.sites import probe_and_patch
from claimcard.measure.states import ObservedStates, check_sites, connect, effort_for, observe_states
from claimcard.models.interface import OnWorkers
from claimcard.models.subject import Subject, as_subject
from claimcard.options import AuditOptions
from claimcard.verdict.decide import decide, decide_site
from claimcard.verdict.levels import Level, level
from claimcard.verdict.provisional import provisional

ANNOUNCED_AFTER_SECONDS = 2.0


def audit_with_sites(
    subject: Subject, examples: Examples, options: AuditOptions, workers: OnWorkers | None, always_announces: bool
) -> ClaimCard:
    request = request_of(options.candidate, options.sites)
    steering = steering_vectors(options)
    checks = checks_for(options)
    users_sites = [*request.given, *steering]  # These are audited too, beside the default sites or the named ones.
    began = time.monotonic()

    def announce(swapped: Swapped) -> None:
        if always_announces or time.monotonic() - began >= ANNOUNCED_AFTER_SECONDS:
            progress.say(
                provisional(swapped.total.evidence, swapped.observed.examples.concept.name, swapped.observed.outputs)
            )

    whole = None
    if is_large(examples):
        check_sites(subject, examples, [*(options.sites or ()), *users_sites])
        whole = swap_without_sites(subject, examples, options, workers)
        announce(whole)
        examples = sample_for_sites(whole.observed)

    looks_later = looks_downstream(checks)
    with connect(subject, examples, options.sites, users_sites, looks_later, options.seed, workers) as (runner, setup):
        # 0. Refuse subspaces and vectors that do not fit the model, before any long work.
        check_request(setup, request)
        setup.model.check([tuple(Add(site, vector) for site, vector in steering.items())])

        # 1. Run every example once, unedited.
        sweeps = options.control_count * (len(setup.sites) if options.controls else 1) + len(checks)
        observed = observe_states(runner, setup, options, expected_passes(setup, effort_for(setup, options), sweeps))

        # 2. Swap the concept in the input. Does that move the decisions or the output, overall or in any group?
        if whole is None:
            swapped = swap(runner, observed)
            total = swapped.total
            announce(swapped)
        else:
            swapped = whole
            total = on_the_sample(whole.total, observed)
        links_every_value = options.calls_for("release") or not observed.is_paired
        observed, total = to_largest_contrasts(observed, total, links_every_value)

        # 3. At each site: can a probe read the concept, and does activation patching move the output?
        measured_sites = probe_and_patch(runner, observed, aim_of(options.margins, total))
        at_sites = site_evidence(runner, observed, measured_sites, total, steering)

        # 4. The swap decides the model's verdict. The sites say where and how.
        ruling = decide(at_sites, total.evidence)
        site_rulings = [decide_site(site, at_sites, total.evidence) for site in at_sites]

        # 5. Choose a site and fit a subspace there on half of the groups, and patch it on the other half.
        show_use = [each.shows_use for each in site_rulings]
        selection = select(runner, observed, measured_sites, show_use, request, options, "rescue" in checks)

        # 6. Put that candidate to the checks that the decision at stake calls for.
        findings = run_checks(runner, selection.chosen, checks)
        controls = controls_at_each_site(runner, selection, findings)

        # 7. Map which positions carry the effect.
        regions = None
        if _is_mapped(observed, options):
            regions = position_map(runner, observed, total.evidence.input_effect.output)

    return write_card(
        swapped=swapped,
        observed=observed,
        options=options,
        total=total,
        ruling=ruling,
        measured_sites=measured_sites,
        at_sites=at_sites,
        site_rulings=site_rulings,
        selection=selection,
        profile=findings,
        controls=controls,
        regions=regions,
    )


def _is_mapped(observed: ObservedStates, options: AuditOptions) -> bool:
    """A map of images, or of written replies, takes too long for a quick audit."""
    is_cheap = observed.model.inputs.tokens is not None and not observed.model.subject.interface.judge
    return is_cheap or options.calls_for("sensitivity")


def profile_candidate(
    model: Any, examples: Examples, candidate: Any, tests: Iterable[str] | None, options: AuditOptions
) -> Profile:
    """Steps 1, 3, 5 and 6, at the one site that the options name."""
    checks = list(CHECKS) if tests is None else [tests] if isinstance(tests, str) else list(tests)
    for name in checks:
        if name not in CHECKS:
            raise InputError(f"There is no test {name!r}. {suggestion(name, CHECKS)}")
    request = request_of(candidate, options.sites)
    if request.rivals:
        raise InputError("profile takes a closed-form fit or a Subspace. For other sources, use audit(candidate=...).")
    with connect(as_subject(model), examples, options.sites, (), looks_downstream(checks), options.seed) as (
        runner,
        setup,
    ):
        check_request(setup, request)
        observed = observe_states(runner, setup, options)
        sites = probe_and_patch(runner, observed, aim_of(options.margins))
        show_use = [level(sites[0].effect, options.margins) is Level.USE]
        return run_checks(runner, select(runner, observed, sites, show_use, request, options).chosen, checks)
