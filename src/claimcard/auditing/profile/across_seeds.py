"""Does the result hold when the examples are split and fitted again under other seeds?"""

from claimcard.auditing.findings import Finding, not_run
from claimcard.auditing.replicas import Replica, compare
from claimcard.auditing.trial import Trial
from claimcard.causal.split import Split

ORDER, DECISION = 71, "release"


def run(trial: Trial) -> Finding:
    if not trial.plan.seeds:
        return not_run("No other seeds were declared (--replicate-seed).")
    trials = {
        seed: Trial(trial.study, Split.of(trial.study, seed), trial.site, trial.plan) for seed in trial.plan.seeds
    }
    return compare(
        trial, [Replica.of(f"seed {seed}", t.moves, t.carried, t.whole) for seed, t in trials.items()], "seeds"
    )
