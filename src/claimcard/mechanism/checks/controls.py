"""Matched controls: does the candidate do what the whole site does, better than other subspaces of its rank?"""

import numpy as np

from claimcard.core.arrays import Flags, Floats
from claimcard.evidence.card.findings import Finding, judged, not_run
from claimcard.evidence.records import CARRIES, NO_EFFECT, miss, share, size
from claimcard.mechanism.candidates.experiment import Experiment
from claimcard.mechanism.candidates.fitting import patch_each
from claimcard.mechanism.checks.illusion import illusion_of
from claimcard.mechanism.checks.selective import FEWEST_SWAPS, other_differences, patch_between
from claimcard.network.runner import Runner
from claimcard.network.subspace import Subspace

TIE = 1e-6
LEAST_SHARE = 0.5


def check(runner: Runner, experiment: Experiment) -> Finding:
    candidate = experiment.candidate
    few = experiment.few
    if not few.site_has_effect:
        return not_run("The site has no effect for a candidate to carry.")
    controls = candidate.controls()
    if not controls:
        return not_run("The site has no room for another subspace of this rank.")
    subspaces = [candidate.subspace, *controls]
    changes = patch_each(runner, experiment.fitting, subspaces, few.swaps)

    # A control can overshoot the site's effect, so the contest is about who comes nearest to it, pair by pair.
    misses = np.array([miss(change, few.whole) for change in changes])
    is_beaten = misses[1:] > misses[0] + TIE
    own_share = few.share_of(changes[0])
    control_shares = [share(change, few.whole) for change in changes[1:]]
    summary = (
        f"It comes nearer to the site's effect than {is_beaten.sum()} of {len(controls)} {candidate.against}, which "
        f"carry {min(control_shares):z.0%} to {max(control_shares):z.0%} of it beside its {own_share}."
    )
    if own_share.value >= LEAST_SHARE and not is_beaten.all():
        is_unselective = _lose_on_other_differences(runner, experiment, subspaces, misses, ~is_beaten)
        is_beaten |= is_unselective
        if is_unselective.any():
            summary += f" It beats {is_unselective.sum()} more, which get there by carrying other differences too."

    passed = bool(is_beaten.all())
    pass_mark = f"beats all {len(controls)} controls"
    if candidate.arbitrary is not None:
        is_sound, remark = _search_is_sound(runner, experiment, candidate.arbitrary)
        passed &= is_sound
        summary += f" {remark}"
        pass_mark += ", with no illusion, where the arbitrary aim is missed or takes one"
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


def _lose_on_other_differences(
    runner: Runner, experiment: Experiment, subspaces: list[Subspace], misses: Floats, is_standing: Flags
) -> Flags:
    """The answer's own direction reproduces any effect, so it ties with the truest candidate on the concept's swaps.

    The controls that still stand are judged on both kinds of swap: a perfect subspace misses nothing of the concept's
    effect, and leaks nothing of the others. `subspaces` and `misses` begin with the candidate's.
    """
    loses = np.zeros_like(is_standing)
    swaps = other_differences(experiment, experiment.observed.effort.few)
    if len(swaps) < FEWEST_SWAPS:
        return loses
    places = np.flatnonzero([True, *is_standing])
    whole, *changes = patch_between(runner, experiment, [None, *(subspaces[place] for place in places)], swaps)
    if size(whole) > NO_EFFECT:
        leaks = np.array([np.linalg.norm(change) for change in changes]) / np.linalg.norm(whole)
        distances = np.hypot(misses[places], leaks)
        loses[is_standing] = distances[1:] > distances[0] + TIE
    return loses


def _search_is_sound(runner: Runner, experiment: Experiment, arbitrary: Subspace) -> tuple[bool, str]:
    """The same search was run for the opposite of the real effect, and its result is held to the same standard.

    With one logit a search can nearly always reach that aim, by joining what the concept moves to what the head reads.
    That is an illusion, so it speaks against the candidate only if the illusion test cannot tell the two apart.
    """
    (change,) = patch_each(runner, experiment.fitting, [arbitrary], experiment.few.swaps)
    aim = -experiment.few.whole
    is_real = illusion_of(runner, experiment, experiment.subspace).passed
    remark = (
        f"It {'passes' if is_real else 'fails'} the illusion test. The same search reaches "
        f"{experiment.few.share_of(change, aim)} of an arbitrary aim"
    )
    if miss(change, aim) > CARRIES:
        return is_real, f"{remark}."
    if illusion_of(runner, experiment, arbitrary).passed:
        return False, f"{remark}, and that result passes the test."
    return is_real, f"{remark}, and only by an illusion."
