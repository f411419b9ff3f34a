"""Plain, frozen data that can be stored on a card."""

from typing import TypeAlias

from pydantic import BaseModel, ConfigDict

Value: TypeAlias = bool | int | float | str


class Record(BaseModel):
    """The base of everything in `card.json`. Numbers are finite, so the file is strict JSON and reads back equal."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Estimate(Record):
    """A value with its 95% interval.

    `floor` is the lower bound on the value's magnitude once the number of tests is allowed for.
    """

    value: float
    low: float
    high: float
    floor: float

    @property
    def ceiling(self) -> float:
        """The upper bound on the value's magnitude."""
        return max(abs(self.low), abs(self.high))
