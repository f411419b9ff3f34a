"""The audit, from top to bottom. Each step is a function from values to a value, and those that run the model say so by
taking the runner. `docs/explanation/method.md` is the same procedure in words.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from claimcard.auditing.description import describe
from claimcard.auditing.narrowing import to_largest_contrasts
from claimcard.auditing.position_map import position_map
from claimcard.auditing.selection import controls_at_each_site, select
from claimcard.auditing.site_evidence import site_evidence, steering_vectors
from claimcard.auditing.total_effect import total_effect
from claimcard.auditing.write_card import write_card, write_card_without_sites
from claimcard.candidates.request import request_of
from claimcard.candidates.sources import check_request
from claimcard.card.card import ClaimCard
from claimcard.card.findings import Profile
from claimcard.checks.catalogue import CHECKS, checks_for, looks_downstream, run_checks
from claimcard.core.edits import Add
from claimcard.core.errors import InputError, suggestion
from claimcard.core.site import Site
from claimcard.data.examples import Examples
from claimcard.measure.connect import connect, connect_without_sites
from claimcard.measure.forecast import expected_passes
from claimcard.measure.observed import Observed, observe
from claimcard.measure.sites import probe_and_patch
from claimcard.models.subject import Subject, as_subject, is_predictor
from claimcard.options import AuditOptions, takes_options
from claimcard.verdict.decide import decide, decide_site
from claimcard.verdict.levels import Level, level

RUNS_IN_A_CHECK = 6  # About, for the forecast of the time.


@takes_options
def audit(
    model: Any,
    examples: Examples,
    sites: Iterable[Site | str] | None = None,
    seed: int = 0,
    **options: Any,
) -> ClaimCard:
    """Is the concept only decodable, or does the model use it?

    Args:
        model: A module, or a `Subject` where it needs a tokenizer, answers or a declared kind of output. It is left
            as it was found. Or any predictor: something with `predict_proba`, a scikit-learn regressor, or a function
            from a batch to outputs. That gets the rows as they were given, and nothing in it is probed.
        examples: With pair ids the paired procedure runs, and otherwise the unpaired one.
        **options: Those of `AuditOptions`.

    Returns:
        The card: the verdict, the evidence behind it, and what may be claimed.

    Raises:
        InputError: If the examples are too few, an option is wrong, or the model fails on the inputs.

    Examples:
        >>> card = cc.audit(model, examples, threshold=0.4, decision="sensitivity")
        >>> card.verdict.value
        'used'
    """
    return run_audit(as_subject(model, or_predictor=True), examples, AuditOptions.of(sites=sites, seed=seed, **options))


def run_audit(subject: Subject, examples: Examples, options: AuditOptions) -> ClaimCard:
    if is_predictor(subject):
        options.check_needs_no_sites("this model can only be called")
    if is_predictor(subject) or options.sites == ():
        return _audit_without_sites(subject, examples, options)
    request = request_of(options.candidate, options.sites)
    steering = steering_vectors(options)
    checks = checks_for(options)
    users_sites = [*request.given, *steering]  # These are audited too, beside the default sites or the named ones.

    with connect(subject, examples, options.sites, users_sites, looks_downstream(checks), options.seed) as (
        runner,
        setup,
    ):
        # 0. Refuse subspaces and vectors that do not fit the model, before any long work.
        check_request(setup, request)
        setup.model.check([tuple(Add(site, vector) for site, vector in steering.items())])

        # 1. Run every example once, unedited.
        passes = expected_passes(setup, sweeps=options.control_count + RUNS_IN_A_CHECK * len(checks))
        observed = observe(runner, setup, options, passes)

        # 2. Swap the concept in the input. Does that move the decisions or the output, overall or in any group?
        total = total_effect(observed)
        description = describe(runner, observed, total)
        observed, total = to_largest_contrasts(observed, total)

        # 3. At each site: can a probe read the concept, and does activation patching move the output?
        measured_sites = probe_and_patch(runner, observed)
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
        regions = (
            position_map(runner, observed, total.evidence.input_effect.output)
            if _is_mapped(observed, options)
            else None
        )

    return write_card(
        observed=observed,
        options=options,
        total=total,
        description=description,
        ruling=ruling,
        measured_sites=measured_sites,
        at_sites=at_sites,
        site_rulings=site_rulings,
        selection=selection,
        profile=findings,
        controls=controls,
        regions=regions,
    )


def _audit_without_sites(subject: Subject, examples: Examples, options: AuditOptions) -> ClaimCard:
    """Steps 1, 2 and 4 of the same procedure. They need only the model's outputs."""
    with connect_without_sites(subject, examples, options.seed) as (runner, setup):
        observed = observe(runner, setup, options)
        total = total_effect(observed)
        description = describe(runner, observed, total)
        ruling = decide([], total.evidence)
    return write_card_without_sites(
        observed=observed, options=options, total=total, description=description, ruling=ruling
    )


def _is_mapped(observed: Observed, options: AuditOptions) -> bool:
    """A map of images, or of written replies, takes too long for a quick audit."""
    is_cheap = observed.model.inputs.tokens is not None and not observed.model.subject.interface.judge
    return is_cheap or options.calls_for("sensitivity")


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

    Examples:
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
    with connect(as_subject(model), examples, options.sites, (), looks_downstream(checks), seed) as (runner, setup):
        check_request(setup, request)
        observed = observe(runner, setup, options)
        sites = probe_and_patch(runner, observed)
        show_use = [level(sites[0].effect, options.margins) is Level.USE]
        return run_checks(runner, select(runner, observed, sites, show_use, request, options).chosen, checks)
