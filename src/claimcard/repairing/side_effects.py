"""What else a model relies on more once a shortcut is gone."""

import numpy as np

from claimcard.card.evidence import Verdict
from claimcard.core.errors import InputError, first_line
from claimcard.core.stats import stream
from claimcard.data.examples import Examples
from claimcard.data.given import Given
from claimcard.models.subject import Subject
from claimcard.options import AuditOptions
from claimcard.screening.procedure import run_screen

MOST_ROWS = 400
PASSES = 7


def what_grew(
    original: Subject, repaired: Subject, examples: Examples, options: AuditOptions
) -> tuple[list[str], list[str]]:
    """The stock suspects that are used and have grown by more than the margin, and a note on the search."""
    rows = np.sort(stream(options.seed, "side effects").permutation(len(examples))[:MOST_ROWS])
    given = Given(examples.inputs.take(rows))
    try:
        before, after = (run_screen(subject, given, options, {}, "mined", PASSES) for subject in (original, repaired))
    except InputError as error:
        return [], [f"No guard was named, and the stock suspects could not be tried ({first_line(error)})."]
    earlier = {suspect.name: suspect for suspect in before.suspects}
    grew = []
    for suspect in after.suspects:
        old = earlier.get(suspect.name)
        if old and suspect.verdict is Verdict.USED and suspect.share > max(old.share + options.margins.share, old.high):
            grew.append(f"{suspect.name} ({old.share:.0%} before, {suspect.share:.0%} after)")
    note = (
        f"No guard was named, so {len(after.suspects)} stock suspects were tried on {len(rows)} rows, before and "
        f"after. Of those, {len(grew) or 'none'} grew. "
        "That is no condition of the certificate: name a guard to make it one."
    )
    return grew, [note]
