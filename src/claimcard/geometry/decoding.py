"""The result of a probe."""

from typing import TYPE_CHECKING, Literal
from pydantic import Field
from claimcard.report.document import Blocks, Document, Paragraph, Table
from claimcard.report.result import NestedResult
from claimcard.report.document import Document

if TYPE_CHECKING:
    pass

class Decoding(NestedResult):
    """How well a probe reads a concept on held-out rows.

    Attributes:
        auc: With more than two concept values, that of the value best told from the rest.
        low, high: Its 95% interval.
        shuffled_auc: The same probe's AUC on shuffled concept values.
        probe: The kind of probe.
        penalty: The L2 penalty, as a multiple of the states' mean eigenvalue.
        examples: The number of rows.
        folds: The number of folds of the cross-validation.
    """

    kind: Literal["decoding"] = Field(default="decoding", exclude=True)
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
        """The probe and its settings, in a line."""
        return (
            f"{self.probe}, L2 {self.penalty:g} × the mean eigenvalue, {self.examples:,} examples, {self.folds} folds"
        )

    @property
    def decodable(self) -> bool:
        """Whether the AUC is above 0.6, and its interval above chance."""
        return self.auc > 0.6 and self.low > 0.5

    def _document(self) -> Document:
        return _decoding_document(self)


def _decoding_document(found: Decoding) -> Document:
    answer = "Yes" if found.decodable else "Not clearly"
    row = [f"{found.auc:.2f}", f"{found.low:.2f} to {found.high:.2f}", f"{found.shuffled_auc:.2f}"]
    limit = "A probe shows that the activations encode the concept. Only an audit shows that the model uses it."
    blocks: Blocks = [
        f"{answer}: its AUC on held-out examples is {found.auc:.2f}, where 0.5 is chance and 1 is perfect.",
        Paragraph(limit, "callout"),
        Table(["AUC", "95% interval", "With the concept shuffled"], [row], 0, "Held-out examples"),
        Paragraph(f"The probe: {found.description}.", "note"),
    ]
    return Document("Can a probe read the concept?", blocks)
