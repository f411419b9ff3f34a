"""Changes between two cards of the same pairs. Each pair is compared with itself, which takes out most of the noise."""

from dataclasses import dataclass

import numpy as np

from claimcard.card.card import ClaimCard
from claimcard.card.row_results import RowResults
from claimcard.core.arrays import Floats, Indices
from claimcard.core.stats import codes
from claimcard.measure.exact_bounds import ALPHA
from claimcard.measure.rates import Bounded, change_of_rate, change_of_share


@dataclass(frozen=True, eq=False)
class SharedRows:
    before: RowResults
    after: RowResults
    group: Indices

    @classmethod
    def of(cls, before: ClaimCard, after: ClaimCard) -> "SharedRows | None":
        if not (before.per_row and after.per_row and before.boundary.data == after.boundary.data):
            return None
        return cls(before.per_row, after.per_row, codes(np.array(before.per_row.group or before.per_row.pair)))

    def accuracy_change(self) -> Bounded | None:
        if self.before.is_right is None or self.after.is_right is None:
            return None
        return change_of_rate(1.0 * np.array(self.after.is_right) - np.array(self.before.is_right), self.group)

    def share_change(self, before: ClaimCard, after: ClaimCard) -> Bounded | None:
        """Of the share at stake between the two values that head both cards."""
        old, new = before.decisions, after.decisions
        if not (old and new and self.before.decision and self.after.decision) or (old.first, old.second) != (
            new.first,
            new.second,
        ):
            return None
        members = {key: row for row, key in enumerate(zip(self.before.pair, self.before.value, strict=True))}
        whole = [pair for pair, value in members if value == old.first and (pair, old.second) in members]
        if not whole:
            return None
        couples = np.array([[members[pair, old.first], members[pair, old.second]] for pair in whole])

        def counts(rows: RowResults) -> tuple[Floats, Floats]:
            decisions = np.array(rows.decision)[couples]
            flips = decisions[:, 0] != decisions[:, 1]
            if decisions.dtype == bool:
                return flips, (decisions ^ (decisions.mean() > 0.5)).any(1)  # The rarer decision, as in an audit.
            return 2 * flips, 1 + flips  # A change of answer is two cases.

        found = change_of_share(counts(self.before), counts(self.after), self.group[couples[:, 0]])
        reach = max(found.quantile(ALPHA) * found.error, 1 - ALPHA ** (1 / (found.degrees + 1)))
        return Bounded(found.value, found.value - reach, found.value + reach)
