"""The audit, from top to bottom. Each step is a function from values to a value, and those that run the model say so by
taking the runner. `docs/explanation/method.md` is the same procedure in words.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from claimcard.auditing.position_map import position_map
from claimcard.auditing.selection import select
from claimcard.auditing.site_evidence import site_evidence, steering_vectors
from claimcard.auditing.total_effect import total_effect
from claimcard.auditing.write_card import write_card
from claimcard.candidates.request import request_of
from claimcard.candidates.sources import check_request
from claimcard.card.card import ClaimCard
from claimcard.card.findings import Profile
from claimcard.checks.catalogue import CHECKS, LOOK_DOWNSTREAM, checks_for, run_check, run_checks
from claimcard.core.edits import Add
from claimcard.core.errors import InputError, suggestion
from claimcard.core.site import Site
from claimcard.data.examples import Examples
from claimcard.measure.connect import connect
from claimcard.measure.forecast import expected_passes
from claimcard.measure.observed import observe
from claimcard.measure.sites import probe_and_patch
from claimcard.models.subject import Subject, as_subject
from claimcard.options import AuditOptions, takes_options
from claimcard.verdict.decide import decide, decide_site
from claimcard.verdict.levels import Level, level

RUNS_IN_A_CHECK = 6  # About, for the forecast of the time.


@takes_options
def audit(
    model: nn.Module | Subject,
    examples: Examples,
    sites: Iterable[Site | str] | None = None,
    seed: int = 0,
    **options: Any,
) -> ClaimCard:
    """Is the concept only decodable, or does the model use it?

    Args:
        model: A module, or a `Subject` where it needs a tokenizer, answers or a declared kind of output. It is left
            as it was found.
        examples: With pair ids the paired procedure runs, and otherwise the unpaired one.
        **options: Those of `AuditOptions`.

    Returns:
        The card: the verdict, the evidence behind it, and what may be claimed.

    Raises:
        InputError: If the examples are too few, an option is wrong, or the model fails on the inputs.

    Example:
        >>> card = cc.audit(model, examples, threshold=0.4, decision="sensitivity")
        >>> card.verdict.value
        'used'
    """
    return run_audit(as_subject(model), examples, AuditOptions.of(sites=sites, seed=seed, **options))


def run_audit(subject: Subject, examples: Examples, options: AuditOptions) -> ClaimCard:
    request = request_of(options.candidate, options.sites)
    steering = steering_vectors(options)
    checks = checks_for(options)
    also = [*request.given, *steering]
    with connect(subject, examples, options.sites, also, bool(LOOK_DOWNSTREAM & set(checks))) as (runner, setup):
        check_request(setup, request)
        setup.model.check([tuple(Add(site, vector) for site, vector in steering.items())])

        # 1. Run every example once, unedited.
        passes = expected_passes(setup, sweeps=options.control_count + RUNS_IN_A_CHECK * len(checks))
        observed = observe(runner, setup, options, passes)

        # 2. Swap the concept in the input. Does that move the decisions or the output, overall or in any group?
        swap = total_effect(observed)

        # 3. At each site: can a probe read the concept, and does activation patching move the output?
        sites = probe_and_patch(runner, observed)
        evidence = site_evidence(runner, observed, sites, swap, steering)

        # 4. The swap decides the model's verdict. The sites say where and how.
        ruling = decide(evidence, swap.setting)
        site_rulings = [decide_site(site, evidence, swap.setting) for site in evidence]

        # 5. Choose a site and fit a subspace there on half of the groups, and patch it on the other half.
        show_use = [each.shows_use for each in site_rulings]
        selection = select(runner, observed, sites, show_use, request, options, wants_mechanism="rescue" in checks)

        # 6. Put that candidate to the checks that the decision at stake calls for.
        profile = run_checks(runner, selection.chosen, checks)
        controls = {selection.chosen.site: profile["controls"]}
        for experiment in selection.tested:
            if options.controls and experiment is not selection.chosen:
                controls[experiment.site] = run_check(runner, experiment, "controls")

        # A map of an image model takes a pass for each region of each block, so a quick audit goes without.
        is_mapped = observed.model.inputs.tokens is not None or "dose" in checks
        regions = position_map(runner, observed, swap.setting.input_effect.output) if is_mapped else None

    return write_card(
        observed, swap, ruling, sites, evidence, site_rulings, selection, controls, profile, regions, options
    )


def profile(
    model: nn.Module | Subject,
    examples: Examples,
    site: Site | str,
    candidate: Any = "mean_shift",
    tests: Iterable[str] | None = None,
    *,
    seed: int = 0,
    margins: Any = None,
    controls: int = 19,
    seeds: Sequence[int] = (),
    checkpoints: Sequence[Any] = (),
) -> Profile:
    """Test one candidate at one site, without reaching a verdict on the model.

    Args:
        model: A module or a `Subject`.
        examples: As for `audit`.
        site: Where the candidate lives.
        candidate: `mean_shift`, `leace` or `probe`, or your own: a vector, a fitted linear model or a `Subspace`.
        tests: The names of the checks to run. By default all of them.
        seed: Sets every split, shuffle and donor.
        margins: The smallest effects that count.
        controls: How many matched controls the candidate must beat.
        seeds: Other seeds to split the same rows under, as a test of stability.
        checkpoints: Other modules, subjects or model names to repeat the result in.

    Returns:
        A finding for each check, by name.

    Raises:
        InputError: If a check's name is unknown, or the candidate does not fit the site.

    Example:
        >>> found = cc.profile(model, examples, "1", tests=["mediation", "dose"])
        >>> found["dose"].status
        'passed'
    """
    checks = list(CHECKS) if tests is None else [tests] if isinstance(tests, str) else list(tests)
    for name in checks:
        if name not in CHECKS:
            raise InputError(f"There is no test {name!r}. {suggestion(name, CHECKS)}")
    options = AuditOptions.of(
        sites=[site], seed=seed, margins=margins, controls=controls, seeds=seeds, checkpoints=checkpoints
    )
    request = request_of(candidate, options.sites)
    if request.rivals:
        raise InputError("profile takes a closed-form fit or a Subspace. For other sources, use audit(candidate=...).")
    looks_downstream = bool(LOOK_DOWNSTREAM & set(checks))
    with connect(as_subject(model), examples, options.sites, (), looks_downstream) as (runner, setup):
        check_request(setup, request)
        observed = observe(runner, setup, options)
        sites = probe_and_patch(runner, observed)
        show_use = [level(sites[0].effect, options.margins) is Level.USE]
        return run_checks(runner, select(runner, observed, sites, show_use, request, options).chosen, checks)
