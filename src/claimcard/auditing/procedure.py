"""The audit, from top to bottom. Each step is a function from values to a value, and those that run the model say so by
taking the runner. `docs/explanation/method.md` is the same procedure in words.
"""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from claimcard.auditing.description import Swapped, describe
from claimcard.auditing.large import is_large, on_the_sample, sample_for_sites
from claimcard.auditing.narrowing import to_largest_contrasts
from claimcard.auditing.position_map import position_map
from claimcard.auditing.selection import controls_at_each_site, select
from claimcard.auditing.site_evidence import aim_of, site_evidence, steering_vectors
from claimcard.auditing.total_effect import total_effect
from claimcard.auditing.write_card import with_observed_rates, write_card, write_card_without_sites
from claimcard.candidates.request import request_of
from claimcard.candidates.sources import check_request
from claimcard.card.card import ClaimCard
from claimcard.card.findings import Profile
from claimcard.checks.catalogue import CHECKS, checks_for, looks_downstream, run_checks
from claimcard.core import progress
from claimcard.core.edits import Add
from claimcard.core.errors import InputError, NoisyModelError, TooFewExamplesError, suggestion
from claimcard.core.site import Site
from claimcard.data.examples import Examples
from claimcard.data.original_rows import original_rows
from claimcard.measure.connect import check_sites, connect, connect_without_sites
from claimcard.measure.forecast import expected_passes
from claimcard.measure.observed import Observed, effort_for, observe
from claimcard.measure.sites import probe_and_patch
from claimcard.models.repeats import as_noisy
from claimcard.models.runner import OnWorkers, Runner
from claimcard.models.subject import Subject, as_subject, check_uses_cache, is_predictor
from claimcard.models.taking.binding import taken_by
from claimcard.options import AuditOptions, takes_options
from claimcard.verdict.decide import decide, decide_site
from claimcard.verdict.levels import Level, level
from claimcard.verdict.provisional import provisional

ANNOUNCED_AFTER_SECONDS = 2.0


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
            as it was found. Or any predictor: a scikit-learn estimator, a booster, a transformers pipeline, a
            CrossEncoder, or a function from a batch to outputs. A predictor gets the rows as they were given, and
            nothing in it is probed.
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
    subject = as_subject(model, or_predictor=True)
    check_uses_cache(subject)
    return run_audit(subject, examples, AuditOptions.of(sites=sites, seed=seed, **options))


def run_audit(
    subject: Subject,
    examples: Examples,
    options: AuditOptions,
    workers: OnWorkers | None = None,
    always_announces: bool = False,
) -> ClaimCard:
    """`workers` share the first pass. The swap's answer is announced if that pass was long, or if that is asked for."""
    try:
        card = _card(subject, examples, options, workers, always_announces)
    except NoisyModelError:
        options.check_needs_no_sites("this model gives different outputs for the same input")
        subject, workers = as_noisy(subject), None
        card = _card(subject, examples, options, workers, always_announces)

    # A swap that changes nothing says nothing of the columns that stand in for the concept. The original rows do.
    if card.design == "paired" and card.concept_column and examples.original_values:
        original = original_rows(taken_by(subject.interface, examples))
        if card.concept_column == "no effect":  # The card stays, and only the rates and the proxies are wanted.
            options = AuditOptions.of(sites=(), **options.model_dump(include={"seed", "threshold", "top"}))
        with suppress(TooFewExamplesError):
            return with_observed_rates(card, run_audit(subject, original, options, workers)) if original else card
    return card


def _card(
    subject: Subject, examples: Examples, options: AuditOptions, workers: OnWorkers | None, always_announces: bool
) -> ClaimCard:
    if is_predictor(subject):
        options.check_needs_no_sites("this model can only be called")
    if is_predictor(subject) or subject.interface.is_noisy or options.sites == ():
        return write_card_without_sites(_swap_without_sites(subject, examples, options, workers), options)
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
        whole = _swap_without_sites(subject, examples, options, workers)
        announce(whole)
        examples = sample_for_sites(whole.observed)

    looks_later = looks_downstream(checks)
    with connect(subject, examples, options.sites, users_sites, looks_later, options.seed, workers) as (runner, setup):
        # 0. Refuse subspaces and vectors that do not fit the model, before any long work.
        check_request(setup, request)
        setup.model.check([tuple(Add(site, vector) for site, vector in steering.items())])

        # 1. Run every example once, unedited.
        sweeps = options.control_count * (len(setup.sites) if options.controls else 1) + len(checks)
        observed = observe(runner, setup, options, expected_passes(setup, effort_for(setup, options), sweeps))

        # 2. Swap the concept in the input. Does that move the decisions or the output, overall or in any group?
        if whole is None:
            swapped = _swap(runner, observed)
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


def _swap(runner: Runner, observed: Observed) -> Swapped:
    total = total_effect(observed)
    return Swapped(observed, total, describe(runner, observed, total))


def _swap_without_sites(
    subject: Subject, examples: Examples, options: AuditOptions, workers: OnWorkers | None
) -> Swapped:
    """Steps 1 and 2 of the same procedure. They need only the model's outputs."""
    with connect_without_sites(subject, examples, options.seed, workers) as (runner, setup):
        return _swap(runner, observe(runner, setup, options, expected_passes=1))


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
        sites=[site],
        seed=seed,
        margins=margins,
        controls=controls,
        seeds=seeds,
        checkpoints=checkpoints,
        decision="release",
    )
    request = request_of(candidate, options.sites)
    if request.rivals:
        raise InputError("profile takes a closed-form fit or a Subspace. For other sources, use audit(candidate=...).")
    with connect(as_subject(model), examples, options.sites, (), looks_downstream(checks), seed) as (runner, setup):
        check_request(setup, request)
        observed = observe(runner, setup, options)
        sites = probe_and_patch(runner, observed, aim_of(options.margins))
        show_use = [level(sites[0].effect, options.margins) is Level.USE]
        return run_checks(runner, select(runner, observed, sites, show_use, request, options).chosen, checks)
