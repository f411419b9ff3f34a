"""What a probe found."""

from claimcard.core.record import Record


class Decoding(Record):
    """A probe's held-out AUC, with its 95% interval, beside the same probe on shuffled concept values.

    With more than two concept values, the AUC is that of the value best told from the rest. `penalty` is the L2
    penalty, as a multiple of the states' mean eigenvalue.
    """

    auc: float
    low: float
    high: float
    shuffled_auc: float
    probe: str
    penalty: float
    examples: int
    folds: int

    @property
    def description(self) -> str:
        return (
            f"{self.probe}, L2 {self.penalty:g} × the mean eigenvalue, {self.examples:,} examples, {self.folds} folds"
        )

    @property
    def decodable(self) -> bool:
        return self.auc > 0.6 and self.low > 0.5
