"""Is the response graded and signed, or does it come only as a step or a collapse?"""

import numpy as np
from scipy.stats import spearmanr

from claimcard.auditing.findings import Finding, judged, not_run
from claimcard.auditing.trial import Trial
from claimcard.causal.shares import NO_EFFECT, share, size

ORDER, DECISION = 52, "sensitivity"
DOSES = np.array([-1, -0.5, 0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3])
JUDGED = DOSES <= 2
LEAST_CORRELATION = 0.9


def run(trial: Trial) -> Finding:
    moves, full = trial.moves.take(trial.few), trial.carried[trial.few]
    if size(full) <= NO_EFFECT:
        return not_run("The candidate has no effect to grade.")
    changes = trial.changes([trial.patch(trial.candidate, moves, float(dose)) for dose in DOSES], moves)
    response = np.array([share(change, full) for change in changes]).round(4)
    correlation, half = spearmanr(DOSES[JUDGED], response[JUDGED]).statistic, response[DOSES == 0.5][0]
    collapses = response[-1] < response.max() / 2
    return judged(
        correlation >= LEAST_CORRELATION and 0.1 < half < 0.9,
        f"The response follows the dose with rank correlation {correlation:.2f}; half the dose gives "
        f"{half:z.0%} of it, "
        f"and three times the dose {response[-1]:z.0%}{', a collapse' if collapses else ''}.",
        f"rank correlation of {LEAST_CORRELATION} from dose −1 to 2, and 10–90% of the effect at half the dose",
        doses=DOSES,
        response=response * size(full),
        correlation=correlation,
        collapses=collapses,
    )
