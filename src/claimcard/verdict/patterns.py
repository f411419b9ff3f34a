"""What it means when a candidate's tests disagree."""

from collections.abc import Sequence
from typing import Any

from claimcard.card.findings import Finding

MEANINGS = {
    "answer's direction": "All that was found is the answer's own direction. The candidate carries the concept's "
    "effect, and carries other differences between inputs as well, so it is not shown to be the concept's. "
    "Look at an earlier site.",
    "whole state": "The candidate spans so much of its site that it would carry any effect, so it locates nothing.",
    "redundant": "The candidate carries the effect, yet removing it does not end it, or a second subspace carries it "
    "too. Another pathway can stand in, so editing this one will not stop the use.",
    "merely controllable": "Steering along the candidate moves the output, and real changes of the concept within it "
    "do not. That describes the direction, and says nothing of what the model does by itself.",
    "conditional": "The candidate's effect differs between inputs or groups. Claim it only where it was found.",
    "entangled": "The edit also moves other things, or leaves the states that real inputs reach. Its effect cannot be "
    "attributed to the concept alone.",
    "illusory": "The effect needs a part of the direction that real inputs do not move, or that nothing reads. The "
    "patch creates a pathway that the model does not use.",
    "wrong unit": "The site carries the concept's effect and this candidate does not. The representation may be "
    "nonlinear, spread more widely, or rebuilt later.",
}


def patterns(findings: Sequence[Finding]) -> dict[str, str]:
    by_test = {finding.test: finding for finding in findings}

    def status(test: str) -> str:
        return by_test[test].status if test in by_test else "not run"

    def figure(test: str, name: str) -> Any:
        return (by_test[test].figures.get(name) if test in by_test else None) or 0

    influential = status("patch") == "passed"
    mediates = status("mediation") == "passed"
    only_joint_erasure_works = figure("joint_edits", "left_here") >= 0.5 > figure("joint_edits", "left_together")
    has_a_spare = (
        only_joint_erasure_works
        or figure("removal", "left") >= 0.5
        or figure("uniqueness", "second_share") >= 0.5
        or figure("mediation", "one_sided")
    )
    is_uneven = status("across_groups") == "failed" or abs(figure("patch", "m")) < figure("patch", "r") / 2
    is_large = status("minimal") == "failed" and figure("minimal", "rank") > 1
    carries_the_rest = figure("selective", "other_share_low") > figure("selective", "limit")
    holds = {
        "answer's direction": influential and carries_the_rest and not is_large,
        "whole state": influential and is_large,
        "redundant": mediates and has_a_spare,
        "merely controllable": status("patch") == "failed" and figure("addition", "steers"),
        "conditional": influential and is_uneven,
        "entangled": influential and "failed" in (status("specificity"), status("reachability")),
        "illusory": influential and status("illusion") == "failed",
        "wrong unit": figure("mediation", "site_shows_use") and not mediates,
    }
    return {name: MEANINGS[name] for name in holds if holds[name]}
