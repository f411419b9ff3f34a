"""Immutable records that can be stored on a card, and reading them from versioned JSON files."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from claimcard.core.errors import InputError, first_line

Stored = TypeVar("Stored", bound=BaseModel)
Value: TypeAlias = bool | int | float | str


class Record(BaseModel):
    """The base class of everything in `card.json`. Numbers must be finite, so it round-trips through strict JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Estimate(Record):
    """A value with its 95% confidence interval.

    `floor` is the lower bound on the value's magnitude, corrected for multiple testing.
    """

    value: float
    low: float
    high: float
    floor: float

    @property
    def ceiling(self) -> float:
        """The upper bound on the value's magnitude."""
        return max(abs(self.low), abs(self.high))


def read_record(
    file: Path, what: str, newest: int | None, kind: Callable[[dict[str, Any]], type[Stored]], remedy: str
) -> Stored:
    """Read a versioned JSON file as the class that `kind` returns for its content.

    `newest` is the latest supported format. If None, it is the default of that class's `format` field.
    """
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read a {what} from {str(file)!r} ({first_line(error)}). {remedy}") from error
    version = content.get("format") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{str(file)!r} is not a {what}: it has no format number. {remedy}")
    newest = newest or kind(content).model_fields["format"].default
    if version > newest:
        raise InputError(
            f"{str(file)!r} has {what} format {version}, and this release reads up to {newest}. Upgrade claimcard."
        )
    try:
        return kind(content).model_validate(content)
    except ValidationError as error:
        detail = error.errors()[0]
        where = ".".join(map(str, detail["loc"]))
        raise InputError(f"{str(file)!r} is damaged at {where}: {detail['msg']}. {remedy}") from error
