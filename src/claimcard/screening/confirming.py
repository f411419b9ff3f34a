"""Testing every suspect on the confirming rows, in up to three looks.

Use may be shown at any look, with bounds that allow for every suspect and every look. So the chance of any false
finding in the whole screen is that of one audit. A look that could be followed by another clears only inside half of
each margin, which an effect at the margin all but never reaches. So early looks add next to nothing to the chance of a
wrong clearance.
"""

from dataclasses import dataclass, replace

import numpy as np

from claimcard.auditing.two_members import evidence_on_pairs
from claimcard.card.evidence import ModelEvidence, Ruling, Verdict
from claimcard.core import progress
from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.core.margins import Margins
from claimcard.core.outputs import NonAnswer
from claimcard.measure.design import FEWEST_PAIRS
from claimcard.models.asking import RejectedInputsError, alike_after_truncation, may_truncate
from claimcard.models.subject import is_predictor
from claimcard.screening.changes import MOST_PAIRS, Answers, Change, answers_to
from claimcard.screening.pool import Pool
from claimcard.verdict.swap import decide_swap

LOOKS = (120, 360, MOST_PAIRS)
KEPT_BACK = 0.03  # Of the budget, for reading states.
OUT_OF_BUDGET = "the budget ran out; give a larger one"


@dataclass(frozen=True, eq=False)
class Tested:
    change: Change
    answers: Answers
    evidence: ModelEvidence
    ruling: Ruling

    @property
    def pairs(self) -> int:
        return len(self.answers.own)


def confirm(pool: Pool, changes: list[Change], margins: Margins) -> tuple[list[Tested], dict[str, str]]:
    """Each change's latest look, and the reason for each that could not be tried."""
    tests = len(changes) * len(LOOKS)
    latest: dict[str, Tested] = {}
    not_tried = {}
    rejections = []
    began = pool.ask.rows_run

    def look(change: Change, size: int) -> None:
        earlier = latest.get(change.name)
        done = earlier.pairs if earlier else 0
        affordable = int(pool.rows_left - KEPT_BACK * pool.budget) // change.cost
        size = min(size, len(change.rows), done + affordable)
        if size < max(FEWEST_PAIRS, 1.2 * done) or len(np.unique(change.groups(pool)[:size])) < 2:
            if not earlier:
                few = "too few of the rows have anything to change"
                not_tried[change.name] = OUT_OF_BUDGET if size < min(len(change.rows), LOOKS[0]) else few
            return
        try:
            answers = answers_to(pool, change.make, change.rows[done:size])
        except RejectedInputsError as error:
            if change.source == "own":
                raise
            rejections.append(error)
            if not (earlier and earlier.ruling.shows_use):  # A finding stands, whatever further rows would show.
                latest.pop(change.name, None)
                not_tried[change.name] = f"the model does not take the changed inputs ({error!s:.100})"
            return
        answers = earlier.answers.joined(answers) if earlier else answers
        kept = _left_by_truncation(pool, change, size)
        if len(kept) < max(size / 2, FEWEST_PAIRS) or len(np.unique(change.groups(pool)[kept])) < 2:
            latest.pop(change.name, None)
            not_tried[change.name] = f"truncation removes the change from {size - len(kept):,} of {size:,} rows"
            return
        latest[change.name] = _judged(pool, change, answers, kept, margins, tests)
        progress.advance(min((pool.ask.rows_run - began) / max(pool.budget - began, 1), 1))

    with progress.stage("Confirming suspects"):
        for change in changes:
            look(change, LOOKS[0])
        # A finding gets a second look too, since its place in the ranking rests on its size.
        for each in _by_promise(pool, [each for each in latest.values() if not _is_plainly_null(each)]):
            look(each.change, LOOKS[1])
        still_open = [each for each in latest.values() if not (each.ruling.shows_use or _is_plainly_null(each))]
        for each in _by_promise(pool, still_open):
            look(each.change, LOOKS[2])
    if rejections and not latest:
        raise InputError(f"The model took none of the changed inputs. {rejections[0]}") from rejections[0]
    return list(latest.values()), not_tried


def _left_by_truncation(pool: Pool, change: Change, size: int) -> Indices:
    """Of the first pairs, those whose difference reaches the model. An audit leaves out the others too."""
    if not may_truncate(pool.ask.subject, pool.inputs):
        return np.arange(size)
    return np.flatnonzero(~alike_after_truncation(pool.ask.subject, change.make(change.rows[:size]).members))


def _non_answers(pool: Pool, change: Change, pairs: Indices) -> dict[int, NonAnswer]:
    """By member of these pairs."""
    if not (known := pool.non_answers):
        return {}
    digests = change.make(change.rows[pairs]).members.digests()
    return {member: known[digest] for member, digest in enumerate(digests) if digest in known}


def _judged(pool: Pool, change: Change, answers: Answers, kept: Indices, margins: Margins, tests: int) -> Tested:
    outputs = pool.outputs
    members = answers.members[kept]
    moved = (members.scores[:, 0] != members.scores[:, 1]).any(1).mean()
    if is_predictor(pool.ask.subject) and 0 < moved < 0.9:  # Scores that move in steps, as in an audit.
        outputs = replace(outputs, stepped=True)
    twins = None if answers.twins is None else answers.twins.scores[kept]
    group = change.groups(pool)[kept]
    non_answers = _non_answers(pool, change, kept)
    evidence = evidence_on_pairs(
        outputs, members.scores, twins, group, change.values, margins, tests, non_answers, members.decisions
    )
    return Tested(change, answers, evidence, decide_swap(evidence))


def _is_plainly_null(tested: Tested) -> bool:
    margins = tested.evidence.margins
    halved = Margins(margins.mean / 2, margins.size / 2, margins.unit, margins.share / 2)
    return decide_swap(tested.evidence.model_copy(update={"margins": halved})).verdict is Verdict.UNUSED


def weight_of(pool: Pool, tested: Tested) -> float:
    """How much the user's own rows hang on a change. One that never occurs there counts as if 2% had it."""
    return max(tested.change.occurs, 0.02) * float(pool.movement(tested.answers.members).mean())


def _by_promise(pool: Pool, tested: list[Tested]) -> list[Tested]:
    return sorted(tested, key=lambda each: -weight_of(pool, each))


def final_ruling(tested: Tested) -> Ruling:
    """Used, cleared or open. A null that the budget left at an early look is cleared only if it is a plain one."""
    ruling = tested.ruling
    if ruling.shows_use:
        return Ruling(Verdict.USED, ruling.reason)
    if ruling.verdict is Verdict.INCONCLUSIVE:
        return ruling
    had_every_pair = 1.2 * tested.pairs > min(len(tested.change.rows), LOOKS[-1])
    if had_every_pair or _is_plainly_null(tested):
        return Ruling(Verdict.UNUSED, ruling.reason)
    return Ruling(Verdict.INCONCLUSIVE, f"it is inside the margins so far, and {OUT_OF_BUDGET}")
