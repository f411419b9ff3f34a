"""Remove the candidate and refit: is the concept still decodable, and does a second subspace carry the effect too?"""

from claimcard.auditing.findings import Finding, measured, not_run
from claimcard.auditing.trial import MOST_IN_A_SWEEP, Trial
from claimcard.causal.shares import share
from claimcard.core.arrays import to_floats
from claimcard.geometry.fits import Fitter

ORDER, DECISION = 60, "release"


def run(trial: Trial) -> Finding:
    study, rest = trial.study, to_floats(trial.candidate.erase(trial.states))
    if (found := study.held_out_probe(rest, trial.split.held_out)) is None:
        return not_run("Too few groups are held out to probe.")
    # A mean shift or LEACE leaves nothing linear on the rows it was fitted to, so the second fit takes the others.
    targets, moves = study.targets.take(trial.split.held_out), trial.fitting_moves(MOST_IN_A_SWEEP)
    second = Fitter(rest[trial.split.held_out], targets.label).fit(trial.plan.fit, targets.values)
    whole, carried = trial.changes([trial.patch(subspace, moves) for subspace in (None, second)], moves)
    return measured(
        f"Without the candidate the concept is {'still' if found.decodable else 'not'} decodable (AUC "
        f"{found.auc:.2f}), "
        f"and a second subspace carries {share(carried, whole):z.0%} of the site's effect.",
        auc=found.auc,
        decodable=found.decodable,
        second_share=share(carried, whole),
    )
