"""What a probe found."""

from claimcard.core.record import Record


class Decoding(Record):
    """A probe's held-out AUC, with its 95% interval, beside the same probe on shuffled concept values.

    With more than two concept values, the AUC is that of the value best told from the rest.
    """

    auc: float
    low: float
    high: float
    shuffled_auc: float
    probe: str
    regularisation: str
    examples: int
    folds: int

    @property
    def decodable(self) -> bool:
        return self.auc > 0.6 and self.low > 0.5
