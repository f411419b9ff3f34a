"""Counting the pairs on which a language model gives no answer. An audit, a screen and a certificate all use this."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from claimcard.card.evidence import NonAnswers
from claimcard.core.outputs import NonAnswer
from claimcard.measure.swaps import Swaps

NEGLIGIBLE_PROBABILITY = 0.001
MOST_IMPROBABLE = 0.25
MOST_CUT_OFF = 0.9
NAMED_TOKENS = 3
FEWEST_TO_NAME = 5  # Rows. A token that fewer rows prefer may be a word of one example.


def non_answers_among(by_row: Mapping[int, NonAnswer], swaps: Swaps) -> NonAnswers | None:
    """A pair counts if either member has no answer. Without pairs, rows are counted."""
    rows = np.unique(swaps.rows).tolist()
    found = _that_count({row: by_row[row] for row in rows if row in by_row}, len(rows))
    if not found:
        return None
    # Each pair has a swap in both directions, so each of its members is among `swaps.rows`.
    count = len(np.unique(swaps.unit[np.isin(swaps.rows, list(found))]))
    ((cause, _),) = Counter(each.cause for each in found.values()).most_common(1)
    if cause != "improbable":
        return NonAnswers(cause="reasoning" if cause == "reasoning" else "cut_off", count=count, total=swaps.units)
    preferred = Counter(each.preferred for each in found.values()).most_common(NAMED_TOKENS)
    return NonAnswers(
        cause="improbable",
        count=count,
        total=swaps.units,
        probability=float(np.median([each.probability for each in found.values()])),
        preferred=[token for token, times in preferred if token and times >= max(FEWEST_TO_NAME, len(found) / 10)],
    )


def _that_count(flagged: dict[int, NonAnswer], rows: int) -> dict[int, NonAnswer]:
    """Two kinds of row can be judged only beside the others."""
    ignored = set()
    if len(flagged) <= MOST_IMPROBABLE * rows:
        # Sensible answers are improbable after a few prompts too: " is" and " are" hold down to 0.3% for GPT-2.
        ignored |= {
            row
            for row, each in flagged.items()
            if each.cause == "improbable" and each.probability >= NEGLIGIBLE_PROBABILITY
        }
    if len(flagged) > MOST_CUT_OFF * rows:
        # A base model that hardly ever stops has no reply to finish. Its first tokens are the outcome.
        ignored |= {row for row, each in flagged.items() if each.cause == "continuation"}
    return {row: each for row, each in flagged.items() if row not in ignored}
