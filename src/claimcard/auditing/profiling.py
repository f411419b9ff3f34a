"""Running the tests in `profile/` on a candidate."""

import pkgutil
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import nn

from claimcard.auditing import profile as folder
from claimcard.auditing.findings import Finding, Profile
from claimcard.auditing.ladder import DECISIONS
from claimcard.auditing.patterns import patterns
from claimcard.auditing.plan import Plan
from claimcard.auditing.trial import Trial
from claimcard.causal.designs import studying
from claimcard.causal.records import Margins
from claimcard.causal.split import Split
from claimcard.core import progress
from claimcard.core.choices import FEWEST_CONTROLS
from claimcard.core.errors import InputError, suggestion
from claimcard.core.site import Site
from claimcard.core.subspace import Subspace
from claimcard.data.examples import Examples
from claimcard.models.subject import Subject, as_subject


@cache
def all_tests() -> dict[str, ModuleType]:
    found = {
        file.name: import_module(f"{folder.__name__}.{file.name}") for file in pkgutil.iter_modules(folder.__path__)
    }
    return dict(sorted(found.items(), key=lambda item: item[1].ORDER))


def tests_for(plan: Plan) -> list[str]:
    """Effort follows the decision. Seeds and checkpoints that the user declared are always tested."""
    effort = (None, *DECISIONS).index
    declared = {"across_seeds": plan.seeds, "across_checkpoints": plan.checkpoints}
    return [
        name
        for name, test in all_tests().items()
        if effort(test.DECISION) <= effort(plan.decision) or declared.get(name)
    ]


def run_test(name: str, trial: Trial) -> Finding:
    with progress.stage(f"Testing {trial.site}: {name.replace('_', ' ')}"):
        finding: Finding = all_tests()[name].run(trial)
    return finding.model_copy(update={"test": name})


def profile_of(trial: Trial, chosen: Sequence[str]) -> Profile:
    """Run the chosen tests. The others are listed as not run."""
    findings = [
        run_test(name, trial)
        if name in chosen
        else Finding(test=name, status="not run", summary="It was not asked for.", figures={"needs": test.DECISION})
        for name, test in all_tests().items()
    ]
    candidate, given = trial.candidate, trial.site in trial.plan.given
    method = candidate.origin.method if candidate.origin else "supplied"
    return Profile(
        site=str(trial.site),
        method=method,
        rank=candidate.rank,
        fitted_on=None if given else len(trial.split.fit),
        tested_on=len(set(trial.moves.rows)),
        depends_on_basis=given or method != "leace" or len(trial.fitter.factors[1]) < candidate.width,
        findings=findings,
        patterns=patterns(findings),
    )


def profile(
    model: nn.Module | Subject,
    examples: Examples,
    site: Site | str,
    candidate: str | Subspace = "mean_shift",
    tests: Iterable[str] | None = None,
    *,
    seed: int = 0,
    margins: Margins | None = None,
    controls: int = FEWEST_CONTROLS,
    seeds: Sequence[int] = (),
    checkpoints: Sequence[Any] = (),
) -> Profile:
    """Test one candidate at one site, without reaching a verdict: with all the tests, or only those named.

    The other arguments are those of `audit`.
    """
    site = Site.parse(site)
    chosen = list(all_tests()) if tests is None else [tests] if isinstance(tests, str) else list(tests)
    for name in chosen:
        if name not in all_tests():
            raise InputError(f"There is no test {name!r}. {suggestion(name, all_tests())}")
    plan = Plan.of([site], candidate, controls=controls, seeds=seeds, checkpoints=checkpoints)
    with studying(as_subject(model), examples, [site], margins or Margins(), seed) as study:
        plan.check(study)
        if plan.rivals:
            raise InputError(
                "profile takes a closed-form fit or a Subspace. For other sources, use audit(candidate=...)."
            )
        return profile_of(Trial(study, Split.of(study, seed), site, plan), chosen)
