"""The entry points of an audit, which choose between the procedure for a predictor and that for a network.

Every model gets steps 1 and 2 in `behaviour.py`, which decide its verdict. A network also gets the steps in
`site_audit.py`, which need PyTorch. Each step returns a value, and the steps that run the model accept a runner.
`docs/explanation/method.md` describes the same procedure.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from claimcard.core.arrays import Floats
from claimcard.core.errors import InputError, NoisyModelError, TooFewExamplesError, torch_required
from claimcard.core.site import Site
from claimcard.data.examples import Examples
from claimcard.data.pairs.make import original_rows
from claimcard.evidence.card.card import ClaimCard
from claimcard.evidence.card.findings import Profile
from claimcard.evidence.options import AuditOptions, expand_options
from claimcard.evidence.ranking import with_queries
from claimcard.model.binding import bind_examples
from claimcard.model.evaluation import as_noisy
from claimcard.model.interface import OnWorkers, with_workspace
from claimcard.model.memo import Memo
from claimcard.model.recorded import Recorded
from claimcard.model.runner import counting_calls
from claimcard.model.subject import Subject, as_subject, check_uses_cache
from claimcard.workflows.audit.behaviour import swap_without_sites
from claimcard.workflows.audit.write_card import with_observed_rates, write_card_without_sites


@expand_options
def audit(
    model: Any,
    examples: Examples,
    sites: Iterable[Site | str] | None = None,
    seed: int = 0,
    **options: Any,
) -> ClaimCard:
    """Test whether a model uses a concept, or only encodes it.

    Args:
        model: A module, or a `Subject` if it needs a tokenizer, answers or a declared kind of output. Its state is
            restored afterwards. Any predictor is also accepted: a scikit-learn estimator, a booster, a transformers
            pipeline, a CrossEncoder, a function from a batch to outputs, an `Endpoint` or `Recorded` outputs. A
            predictor receives the rows unchanged, and is not probed.
        examples: The inputs and their concept values. The audit is paired if they have pair ids, and otherwise
            unpaired.
        **options: Those of `AuditOptions`.

    Returns:
        The card: the verdict, the evidence behind it, and what may be claimed.

    Raises:
        InputError: If there are too few examples, an option is invalid, or the model fails on the inputs.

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
    known: Floats | None = None,
    memo: Memo | None = None,
) -> ClaimCard:
    """Run an audit with parsed options. `workers` share its passes, and `memo` has the results of earlier audits.

    The input swap's provisional result is printed if that pass was slow, or if `always_announces` is set. An audit
    without sites skips that pass if the outputs are `known`.
    """
    examples = _with_further_columns(subject, examples, options)
    try:
        with counting_calls(subject.interface), with_workspace(subject.interface, memo):
            card = _audit_once(subject, examples, options, workers, always_announces, known)
    except NoisyModelError:
        options.check_needs_no_sites("this model gives different outputs for the same input")
        subject, workers = as_noisy(subject), None
        card = _audit_once(subject, examples, options, workers, always_announces, None)

    # A swap with no effect does not rule out proxy columns, so audit the original rows as well.
    if card.design == "paired" and card.concept_column and examples.original_values:
        original = original_rows(bind_examples(subject.interface, examples))
        if card.concept_column == "no effect":  # Only the rates and the proxies are needed.
            options = AuditOptions.of(sites=(), **options.model_dump(include={"seed", "threshold", "top"}))
        with suppress(TooFewExamplesError):
            return (
                with_observed_rates(card, run_audit(subject, original, options, workers, memo=memo))
                if original
                else card
            )
    return card


def _with_further_columns(subject: Subject, examples: Examples, options: AuditOptions) -> Examples:
    """Look up the columns of the examples' table that the model or the options name: recorded outputs and queries."""
    if not isinstance(examples, Examples):
        raise InputError(f"examples is a {type(examples).__name__}. Pass Examples(inputs, concept=...).")
    if subject.is_predictor and isinstance(recorded := subject.module.adapter.model, Recorded):
        examples = recorded._attach(examples, options.operating_point, subject.output)
    return examples if options.within is None else with_queries(subject, examples, options.operating_point)


def _audit_once(
    subject: Subject,
    examples: Examples,
    options: AuditOptions,
    workers: OnWorkers | None,
    always_announces: bool,
    known: Floats | None,
) -> ClaimCard:
    if subject.is_predictor:
        options.check_needs_no_sites("this model can only be called")
    if subject.is_predictor or subject.interface.is_noisy or options.sites == () or options.within is not None:
        return write_card_without_sites(swap_without_sites(subject, examples, options, workers, known), options)
    with torch_required():
        from claimcard.workflows.audit.site_audit import audit_with_sites
    return audit_with_sites(subject, examples, options, workers, always_announces)


def profile(
    model: Any,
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
        site: The site of the candidate.
        candidate: `mean_shift`, `leace` or `probe`, or your own: a vector, a fitted linear model or a `Subspace`.
        tests: The names of the checks to run. By default all of them.
        seed: Seeds every split, shuffle and donor.
        margins: The smallest effects that count as use.
        controls: How many matched controls the candidate must beat.
        seeds: Other seeds with which to resplit the same rows, as a test of stability.
        checkpoints: Other modules, subjects or model names in which to replicate the result.

    Returns:
        A finding for each check, by name.

    Raises:
        InputError: If a check's name is unknown, or the candidate does not fit the site.

    Examples:
        >>> found = cc.profile(model, examples, "1", tests=["mediation", "dose"])
        >>> found["dose"].status
        'passed'
    """
    options = AuditOptions.of(
        sites=[site],
        seed=seed,
        margins=margins,
        controls=controls,
        seeds=seeds,
        checkpoints=checkpoints,
        decision="release",
    )
    with torch_required():
        from claimcard.workflows.audit.site_audit import profile_candidate
    return profile_candidate(model, examples, candidate, tests, options)
