"""After a null: is a linear subspace the wrong unit, with the concept held and read in a nonlinear code?"""

from claimcard.auditing.findings import Finding, measured, not_run
from claimcard.auditing.trial import Trial
from claimcard.causal.shares import NO_EFFECT, share, size
from claimcard.core.arrays import to_floats
from claimcard.geometry.nonlinear import quadratic_probe

ORDER, DECISION = 63, "release"


def run(trial: Trial) -> Finding:
    study = trial.study
    found = study.held_out_probe(to_floats(trial.candidate.erase(trial.states)), trial.split.held_out, quadratic_probe)
    if found is None:
        return not_run("Too few groups are held out to probe.")
    missed = 1 - share(trial.carried, trial.whole) if size(trial.whole) > NO_EFFECT else 0.0
    return measured(
        f"Outside the candidate a nonlinear probe scores AUC {found.auc:.2f}, and {missed:z.0%} of the site's effect "
        f"passes there; {found.description}.",
        auc=found.auc,
        decodable=found.decodable,
        missed=missed,
    )
