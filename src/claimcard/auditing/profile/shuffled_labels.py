"""Does a held-out probe beat the same probe on concept values shuffled within the task label?"""

from claimcard.auditing.findings import Finding, judged
from claimcard.auditing.trial import Trial

ORDER, DECISION = 20, None


def run(trial: Trial) -> Finding:
    found = trial.decoding
    return judged(
        found.decodable and found.low > found.shuffled_auc,
        f"AUC {found.auc:.3f}, with a lower bound of {found.low:.3f}, and {found.shuffled_auc:.3f} when shuffled; "
        f"{found.description}.",
        "AUC above 0.6, and its lower bound above both 0.5 and shuffled labels",
        **dict(found),
    )
