"""Matched controls: does the candidate reproduce the site's effect better than other subspaces of its rank?"""

import numpy as np

from claimcard.core.arrays import Flags, Floats
from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.evidence.records import MAX_MISS, NO_EFFECT, effect_size, relative_miss, share
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.candidates.fitting import patch_each
from claimcard.mechanism.checks.illusion import run_illusion_test
from claimcard.mechanism.checks.selective import MIN_SWAPS, held_out_same_concept_swaps, patch_from_donors
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

TIE_TOLERANCE = 1e-6
MIN_SHARE = 0.5


def check(runner: Runner, experiment: Experiment) -> Finding:
    candidate = experiment.candidate
    few = experiment.check_sample
    if not few.site_has_effect:
        return not_run("The site has no effect for a candidate to carry.")
    controls = candidate.controls()
    if not controls:
        return not_run("The site has too few dimensions for another subspace of this rank.")
    subspaces = [candidate.subspace, *controls]
    changes = patch_each(runner, experiment.fitting, subspaces, few.swaps)

    # A control can overshoot the site's effect, so subspaces are compared by their pairwise distance from it.
    misses = np.array([relative_miss(change, few.whole) for change in changes])
    is_beaten = misses[1:] > misses[0] + TIE_TOLERANCE
    own_share = few.share_of(changes[0])
    control_shares = [share(change, few.whole) for change in changes[1:]]
    summary = (
        f"The candidate is closer to the site's effect than {is_beaten.sum()} of {len(controls)} {candidate.against}. "
        f"It carries {own_share} of that effect, and the controls {min(control_shares):z.0%} to "
        f"{max(control_shares):z.0%}."
    )
    if own_share.value >= MIN_SHARE and not is_beaten.all():
        is_unselective = _beaten_on_selectivity(runner, experiment, subspaces, misses, ~is_beaten)
        is_beaten |= is_unselective
        if is_unselective.any():
            summary += f" It also beats {is_unselective.sum()} more that are not selective for the concept."

    passed = bool(is_beaten.all())
    pass_mark = f"beats all {len(controls)} controls"
    if candidate.arbitrary is not None:
        is_sound, remark = _check_search_control(runner, experiment, candidate.arbitrary)
        passed &= is_sound
        summary += f" {remark}"
        pass_mark += ", and passes the illusion test, while the search for an arbitrary target fails or is illusory"
    return judged(
        passed,
        summary,
        pass_mark,
        **own_share.figures("share"),
        miss=misses[0],
        control_shares=control_shares,
        control_misses=misses[1:],
        beaten=is_beaten.sum(),
        pairs=few.swaps.units,
    )


def _beaten_on_selectivity(
    runner: Runner, experiment: Experiment, subspaces: list[Subspace], misses: Floats, is_unbeaten: Flags
) -> Flags:
    """Flag the remaining controls that lose once selectivity is also counted.

    The answer's own direction reproduces any effect, so on concept swaps it ties with the true subspace. The remaining
    controls are therefore also scored on same-concept swaps: an ideal subspace reproduces all of the concept's effect
    and none of the other differences. `subspaces` and `misses` start with the candidate's.
    """
    loses = np.zeros_like(is_unbeaten)
    swaps = held_out_same_concept_swaps(experiment, experiment.observed.effort.check_pairs)
    if len(swaps) < MIN_SWAPS:
        return loses
    indices = np.flatnonzero([True, *is_unbeaten])
    whole, *changes = patch_from_donors(runner, experiment, [None, *(subspaces[index] for index in indices)], swaps)
    if effect_size(whole) > NO_EFFECT:
        leaks = np.array([np.linalg.norm(change) for change in changes]) / np.linalg.norm(whole)
        distances = np.hypot(misses[indices], leaks)
        loses[is_unbeaten] = distances[1:] > distances[0] + TIE_TOLERANCE
    return loses


def _check_search_control(runner: Runner, experiment: Experiment, arbitrary: Subspace) -> tuple[bool, str]:
    """Test a learned candidate against the same search run for an arbitrary target, the opposite of the real effect.

    With one logit a search can nearly always reach that target, by connecting a direction that the concept changes to
    one that the head reads. That is an illusion, so it counts against the candidate only if it passes the illusion
    test. Returns whether the candidate passes, and a sentence for the report.
    """
    (change,) = patch_each(runner, experiment.fitting, [arbitrary], experiment.check_sample.swaps)
    target = -experiment.check_sample.whole
    is_real = run_illusion_test(runner, experiment, experiment.subspace).passed
    remark = (
        f"The candidate {'passes' if is_real else 'fails'} the illusion test. The same search reaches "
        f"{experiment.check_sample.share_of(change, target)} of an arbitrary target"
    )
    if relative_miss(change, target) > MAX_MISS:
        return is_real, f"{remark}."
    if run_illusion_test(runner, experiment, arbitrary).passed:
        return False, f"{remark}, and that result also passes the illusion test."
    return is_real, f"{remark}, but only by an illusion."
