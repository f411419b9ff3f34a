"""How the model treats each value of the concept, and which columns of a table stand in for the concept."""

from typing import Literal, TypeAlias

from pydantic import Field

from claimcard.core.record import Record, Value

GUESSING = "The model is not shown to be better than guessing"  # How that note begins.
Shape: TypeAlias = Literal["flat", "rises", "falls", "rises then falls", "falls then rises"]


class Interval(Record):
    """A figure with its bounds. Those of all the values, or of all the columns, hold together 95% of the time."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


class Errors(Record):
    """The decisions against the labels. A rate is None where no example has the label that it needs.

    Attributes:
        false_positive: Of the examples whose label is not the decision, the share that gets it.
        false_negative: Of those whose label is the decision, the share that does not.
    """

    accuracy: Interval
    false_positive: Interval | None
    false_negative: Interval | None


class ValueResult(Record):
    """One value of the concept.

    Attributes:
        value: For a range of a numeric concept, its mean. `span` then holds its least and greatest.
        rate: The share of its examples that gets the decision. Without decisions, the mean output.
        gap: That less the other values'. With pairs, it comes from differences within pairs alone.
        score, score_gap: The same for the mean probability, or for a regressor's mean output.
    """

    value: Value
    span: tuple[float, float] | None = None
    rows: int
    rate: Interval
    gap: Interval
    score: Interval
    score_gap: Interval
    errors: Errors | None = None

    @property
    def name(self) -> str:
        if self.span is None or self.span[0] == self.span[1]:
            return str(self.value)
        return f"{self.span[0]:g} to {self.span[1]:g}"


class ValueTable(Record):
    """Every value, on one decision: ranked from the highest gap down, or for a numeric concept in order of size.

    Attributes:
        decision: What an example gets, in words. None for a regressor without an operating point.
        rate, errors: Over all the examples.
        shape: For a numeric concept, the course of the mean score that the intervals show.
        turn: The value at which that course reverses.
    """

    output: str
    decision: str | None
    rate: float
    errors: Errors | None = None
    rows: list[ValueResult]
    shape: Shape | None = None
    turn: float | None = None


class Values(ValueTable):
    """The table of the decision that heads the card, and in `others` those of further classes or labels.

    They `are_observed` if each row counts under its own value alone, and not under every value in turn.
    """

    summary: str
    notes: list[str]
    are_observed: bool = False
    others: list[ValueTable] = Field(default_factory=list)

    @property
    def tables(self) -> list[ValueTable]:
        return [self, *self.others]


class Proxy(Record):
    """One column of a table, and what happens once its values are spread alike under every concept value.

    Attributes:
        share: The part of the gap that goes away, with its bounds `low` and `high`. It is negative if the gap widens.
        auc: How well the column alone tells the concept on held-out rows: 0.5 is chance, and 1 is always.
        is_proxy: Whether it is shown both to tell the concept, and to carry a part of the gap that counts.
    """

    column: str
    share: float
    low: float
    high: float
    auc: float
    auc_low: float
    auc_high: float
    is_proxy: bool


class ProxySearch(Record):
    """What the columns in `card.proxies` were measured against.

    Attributes:
        value: The concept value that lies furthest from the rest.
        gap: Its distance from them, in what `measure` names.
        rows: The rows that the model was run on, for each column.
    """

    value: Value
    measure: str
    gap: Interval
    rows: int
    summary: str
    notes: list[str]
