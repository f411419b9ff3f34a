"""Does a held-out probe beat the same probe on concept values shuffled within the task label?"""

from claimcard.auditing.findings import Finding, judged
from claimcard.auditing.trial import Trial

ORDER, DECISION = 20, None


def run(trial: Trial) -> Finding:
    found = trial.decoding
    return judged(
        found.decodable and found.low > found.shuffled_auc,
        f"AUC {found.auc:.2f} ({found.low:.2f}–{found.high:.2f}), and {found.shuffled_auc:.2f} when shuffled; "
        f"{found.description}.",
        "AUC above 0.6, and its interval above both 0.5 and shuffled labels",
        **dict(found),
    )
