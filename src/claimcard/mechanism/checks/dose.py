"""Dose response: does the output change gradually with the dose and follow its sign, or does it jump or collapse?"""

import numpy as np
from scipy.stats import spearmanr

from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.evidence.records import effect_size, share
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.candidates.fitting import changes_in_sigmas
from claimcard.network.runner import Runner

DOSES = np.array([-1, -0.5, 0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3])
IS_SCORED = DOSES <= 2
MIN_CORRELATION = 0.9


def check(runner: Runner, experiment: Experiment) -> Finding:
    few = experiment.check_sample
    if not few.candidate_has_effect:
        return not_run("The candidate has no effect, so there is no dose response.")
    edits = [experiment.fitting.patch(few.swaps, experiment.subspace, float(dose)) for dose in DOSES]
    changes = changes_in_sigmas(runner, experiment.observed, edits, few.swaps)
    # Rounded, so that the values of a saturated response are tied in rank.
    response = np.array([share(change, few.within) for change in changes]).round(4)
    correlation = spearmanr(DOSES[IS_SCORED], response[IS_SCORED]).statistic
    (at_half,) = response[DOSES == 0.5]
    collapses = response[-1] < response.max() / 2
    return judged(
        correlation >= MIN_CORRELATION and 0.1 < at_half < 0.9,
        f"The rank correlation between dose and response is {correlation:.2f}. Half the dose gives {at_half:z.0%} of "
        f"the effect, and three times the dose gives {response[-1]:z.0%}{', a collapse' if collapses else ''}.",
        f"rank correlation of {MIN_CORRELATION} from dose −1 to 2, and 10–90% of the effect at half the dose",
        doses=DOSES,
        response=response * effect_size(few.within),
        correlation=correlation,
        collapses=collapses,
    )
