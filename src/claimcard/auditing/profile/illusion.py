"""Does the effect need a part of the direction that real inputs do not move, or that nothing reads?"""

from claimcard.auditing.findings import Finding, judged, not_run
from claimcard.auditing.trial import Trial
from claimcard.causal.illusion import LEAST_KEPT, MOST_STRETCH
from claimcard.causal.shares import NO_EFFECT, size

ORDER, DECISION = 56, "release"


def run(trial: Trial) -> Finding:
    if size(trial.carried[trial.few]) <= NO_EFFECT:
        return not_run("The candidate has no effect to explain.")
    found = trial.illusion(trial.candidate)
    if found.read is None and found.moved >= LEAST_KEPT and found.stretch <= MOST_STRETCH:
        return not_run("The model gives no gradients here, so what it reads of the candidate could not be tested.")
    read = (
        "the model has no gradients" if found.read is None else f"the part that the model reads keeps {found.read:z.0%}"
    )
    return judged(
        found.passed,
        f"The part that real inputs move keeps {found.moved:z.0%} of the effect, and {read}. Measured in the "
        f"states' own spread, the edit is {found.stretch:.1f} times as long as a real change.",
        f"each part keeps at least half, and the edit is at most {MOST_STRETCH} times as long",
        **found.model_dump(exclude={"passed"}, exclude_none=True),
    )
