"""The claim ladder: how far the evidence goes, and whether that is enough for the user's decision."""

from typing import Literal, NamedTuple

from claimcard.card.card import Rung
from claimcard.card.findings import Profile
from claimcard.options import DECISIONS


class Step(NamedTuple):
    """A rung, the decision that it can carry, and the tests that it needs: all of them, or any and no failure.

    Those in `if_run` are not needed, and must not fail.
    """

    rung: str
    decision: str
    meaning: str
    tests: tuple[str, ...]
    needs_all: bool = True
    if_run: tuple[str, ...] = ()


STEPS = (
    Step("visible", "explore", "choosing where to look", ("projection",)),
    Step("decodable", "record", "noting retained information", ("shuffled_labels",)),
    Step("stable", "monitor", "monitoring the concept with a probe", ("stability",), if_run=("across_seeds",)),
    Step("influential", "sensitivity", "reporting a bounded sensitivity", ("patch",)),
    Step(
        "mechanism",
        "release",
        "acting on this subspace, as by deploying an edit",
        ("mediation", "minimal", "selective", "controls", "dose", "specificity", "rescue", "reachability", "illusion"),
    ),
    Step("replicated", "general", "a general claim", ("across_groups", "across_checkpoints"), False),
)


def climb(profile: Profile) -> list[Rung]:
    """Each rung's state. The climb stops at the first without evidence, except that `visible` never blocks."""
    statuses = {finding.test: finding.status for finding in profile.findings}
    rungs = []
    has_stopped = False
    for step in STEPS:
        failed = [test for test in (*step.tests, *step.if_run) if statuses.get(test) == "failed"]
        lacking = [test for test in step.tests if statuses.get(test) not in ("passed", "failed")]
        if not step.needs_all and len(lacking) < len(step.tests):
            lacking = []
        status: Literal["reached", "failed", "not run", "blocked"] = "reached"
        if failed:
            status = "failed"
        elif lacking:
            status = "not run"
        elif has_stopped:
            status = "blocked"
        rungs.append(Rung(name=step.rung, status=status, decision=step.decision, missing=failed or lacking))
        if status != "reached" and step.rung != "visible":
            has_stopped = True
    return rungs


def highest(rungs: list[Rung]) -> str | None:
    return next((rung.name for rung in reversed(rungs) if rung.status == "reached"), None)


def carries(rungs: list[Rung], decision: str) -> bool:
    """Whether the decision's own rung, or a higher one, was reached."""
    return any(rung.status == "reached" for rung in rungs[DECISIONS.index(decision) :])
