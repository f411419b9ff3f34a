"""What the readout experiments find, as plain data."""

from typing import Literal
from pydantic import Field
from claimcard.core.record import Record
from claimcard.report.result import NestedResult
from claimcard.report.document import Document

class LeaveOneOut(NestedResult):
    """Whether a concept's pairs of tokens share a direction.

    Attributes:
        projections: Each pair's projection on the direction that was fitted without it.
        random_percentiles: Percentiles 0 to 100 of the projections of random pairs.
        above_random: The share of real pairs past the 95th of those: 5% by chance.
    """

    kind: Literal["leave_one_out"] = Field(default="leave_one_out", exclude=True)
    projections: list[float]
    random_percentiles: list[float]
    above_random: float

    def _document(self) -> Document:
        return _leave_one_out_document(self)


class Orthogonality(NestedResult):
    """How far concept directions are from orthogonal.

    Attributes:
        names: The concepts, in the order of each matrix's rows and columns.
        cosines: A matrix of absolute cosines for each metric: `causal`, `Euclidean` and `random`.
    """

    kind: Literal["orthogonality"] = Field(default="orthogonality", exclude=True)
    names: list[str]
    cosines: dict[str, list[list[float]]]

    def _document(self) -> Document:
        return _orthogonality_document(self)


class Measurement(NestedResult):
    """A direction used as a probe on two sets of contexts.

    Attributes:
        low, high: The score of each context of the two sets.
        auc: How well the scores tell `high` from `low`.
    """

    kind: Literal["measurement"] = Field(default="measurement", exclude=True)
    low: list[float]
    high: list[float]
    auc: float

    def _document(self) -> Document:
        return _measurement_document(self)


class Intervention(NestedResult):
    """What adding a direction at the readout does.

    Attributes:
        doses: The whitened lengths that were added.
        changes: For each contrast of two tokens, the change of its log-odds at each dose.
        top_tokens: For each dose, each state's likeliest token.
    """

    kind: Literal["intervention"] = Field(default="intervention", exclude=True)
    doses: list[float]
    changes: dict[str, list[float]]
    top_tokens: list[list[str]]

    def _document(self) -> Document:
        return _intervention_document(self)


class ContextAgreement(NestedResult):
    """An intervention fitted from contexts, beside the one derived from the unembedding.

    Attributes:
        fitted: The difference of the two sets' mean states.
        cosine: Its cosine with the derived intervention, in the causal metric.
        euclidean_cosine: The same in the Euclidean metric.
        shuffled_95th: The 95th percentile of the absolute cosine when contexts are dealt to the sets at random.
    """

    kind: Literal["context_agreement"] = Field(default="context_agreement", exclude=True)
    fitted: list[float]
    cosine: float
    euclidean_cosine: float
    shuffled_95th: float

    def _document(self) -> Document:
        return _context_agreement_document(self)


class CategoryScore(Record):
    """Mean projections on a category's vector, where 1 is a member and 0 a stranger."""

    name: str
    tokens: int
    fitted: float
    held_out: float
    random: float
    shuffled_held_out: float


class Statement(Record):
    """Cosines that should be zero, and the same with the vocabulary's rows shuffled."""

    name: str
    cosines: list[float]
    shuffled: list[float]


class Hierarchy(NestedResult):
    """Whether categories have vectors, and whether those are arranged as their tree is.

    Attributes:
        categories: Each one's mean projections, for fitted, held-out and random words.
        statements: Cosines that a hierarchy makes zero, beside the same with the vocabulary's rows shuffled.
        too_small: The categories that were left out, with their numbers of tokens.
    """

    kind: Literal["hierarchy"] = Field(default="hierarchy", exclude=True)
    categories: list[CategoryScore]
    statements: list[Statement]
    too_small: dict[str, int]

    def _document(self) -> Document:
        return _hierarchy_document(self)


class ConceptResult(Record):
    """One word list. `dropped` gives the reason for each pair that was not used."""

    pairs: int
    dropped: list[str]
    dispersion: float | None = None
    leave_one_out: LeaveOneOut | None = None
    measurement: Measurement | None = None
    agreement: ContextAgreement | None = None
    intervention: Intervention | None = None


class GeometryReport(Record):
    """The content of `geometry.json`."""

    format: int = 1
    model: str
    fit: dict[str, float | int | str]
    seed: int
    concepts: dict[str, ConceptResult]
    orthogonality: Orthogonality | None
    contexts: tuple[str, str] | None
    prompts: list[str]
    hierarchy: Hierarchy | None
    notes: list[str]
