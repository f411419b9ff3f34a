"""Matched controls: does the candidate do what the whole site does, better than the controls that its source gives?"""

import numpy as np

from claimcard.candidates.experiment import Experiment
from claimcard.candidates.fitting import patch_each
from claimcard.card.findings import Finding, judged, not_run
from claimcard.checks.illusion import illusion_of
from claimcard.core.subspace import Subspace
from claimcard.measure.shares import CARRIES, miss, share
from claimcard.models.runner import Runner


def check(runner: Runner, experiment: Experiment) -> Finding:
    candidate = experiment.candidate
    few = experiment.few
    if not few.site_has_effect:
        return not_run("The site has no effect for a candidate to carry.")
    controls = candidate.controls()
    if not controls:
        return not_run("The source has no other units to compare with.")
    own, *others = patch_each(runner, experiment.fitting, [candidate.subspace, *controls], few.swaps)

    # A control can overshoot the site's effect, so the contest is about who comes nearest to it, pair by pair.
    own_miss = miss(own, few.whole)
    control_misses = np.array([miss(change, few.whole) for change in others])
    beaten = int((control_misses > own_miss + 1e-6).sum())
    own_share = share(own, few.whole)
    control_shares = [share(change, few.whole) for change in others]

    passed = beaten == len(controls)
    summary = (
        f"It comes nearer to the site's effect than {beaten} of {len(controls)} {candidate.against}, which carry "
        f"{min(control_shares):z.0%} to {max(control_shares):z.0%} of it beside its {own_share:z.0%}."
    )
    pass_mark = f"nearer than all {len(controls)} controls"
    if candidate.arbitrary is not None:
        is_sound, remark = _search_is_sound(runner, experiment, candidate.arbitrary)
        passed &= is_sound
        summary += f" {remark}"
        pass_mark += ", with the arbitrary aim missed and no illusion"
    return judged(
        passed,
        summary,
        pass_mark,
        share=own_share,
        miss=own_miss,
        control_shares=control_shares,
        control_misses=control_misses,
        beaten=beaten,
        pairs=few.swaps.units,
    )


def _search_is_sound(runner: Runner, experiment: Experiment, arbitrary: Subspace) -> tuple[bool, str]:
    """A learned subspace counts only if the same search misses the opposite of the real effect."""
    (change,) = patch_each(runner, experiment.fitting, [arbitrary], experiment.few.swaps)
    aim = -experiment.few.whole
    illusion = illusion_of(runner, experiment)
    remark = (
        f"The same search reaches {share(change, aim):z.0%} of an arbitrary aim, and the illusion test "
        f"{'passes' if illusion.passed else 'fails'}."
    )
    return miss(change, aim) > CARRIES and illusion.passed, remark
