"""What interchange interventions and an alignment search found, as plain data."""

from typing import TYPE_CHECKING, Literal
from claimcard.core.record import Record
from claimcard.core.stored import StoredSubspace
from claimcard.measure.records import Illusion
from claimcard.report.result import Result
from claimcard.report.document import Document
from typing import TYPE_CHECKING
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from claimcard.core.subspace import Subspace

class Agreement(Record):
    """How often the model gives the causal model's answer, with a 95% interval.

    Attributes:
        unedited: The same share with no edit made, which is what a site that does nothing scores.
        when_changed: The accuracy on the interchanges that change the causal model's answer. None if none does.
    """

    variables: list[str]
    accuracy: float
    low: float
    high: float
    unedited: float
    when_changed: float | None
    interchanges: int


class InterchangeAccuracy(Result):
    """How often a model answers as a causal model does, under interchanges.

    Attributes:
        model: The model's name.
        alignment: Each variable's place, in words.
        task_accuracy: How often the two agree with no edit.
        accuracy: The lowest accuracy among `agreements`.
        agreements: Each variable alone, and then all of them together.
    """

    kind: Literal["interchange"] = "interchange"
    model: str
    alignment: dict[str, str]
    task_accuracy: float
    accuracy: float
    agreements: list[Agreement]

    def _document(self) -> Document:
        return _interchange_document(self)


class RankFound(Record):
    """A search at one rank. `choosing` is its accuracy on the rows that choose the rank, and the rest is held out."""

    rank: int
    choosing: float
    found: Agreement
    arbitrary: Agreement


class AlignmentSearch(Result):
    """A search for a variable's subspace, at several ranks.

    Attributes:
        model, variable, site: What was searched.
        ranks: The outcome at each rank.
        whole_site: The agreement when the whole site is interchanged.
        rank: The rank that was chosen. The fields below, and `subspace`, belong to it.
        accuracy: Its held-out interchange accuracy.
        arbitrary_accuracy: What the same search reaches for answers that no variable gives.
        illusion: Whether the patch works through directions that real inputs move and the model reads.
        stored: The subspace as plain numbers.
    """

    kind: Literal["alignment"] = "alignment"
    model: str
    variable: str
    site: str
    ranks: list[RankFound]
    whole_site: Agreement
    rank: int
    accuracy: float
    arbitrary_accuracy: float
    illusion: Illusion
    stored: StoredSubspace

    @property
    def subspace(self) -> "Subspace":
        """The subspace that was chosen, for an audit or an edit."""
        return self.stored.restored()

    def _document(self) -> Document:
        return _alignment_document(self)
