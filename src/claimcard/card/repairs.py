"""What a repair did, and whether it is certified, as plain data."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from claimcard.card.card import ClaimCard
from claimcard.card.screens import ShownPair
from claimcard.core.record import Record
from claimcard.core.result import Result


class Condition(Record):
    """One condition of a certificate. One that could not be tested has not passed."""

    name: str
    passed: bool
    summary: str
    remedy: str = ""


class Attempt(Record):
    """One repair that was tried, on the validation groups.

    Attributes:
        layers: Those whose weights it changes.
        size: How many free numbers the change has.
        remaining: The concept's effect, as a multiple of the margin that it comes nearest to.
        task: The accuracy, or without labels the agreement with the original, or a regressor's explained variance.
        loss: The same on a smooth scale, where lower is better.
        is_sound: Whether it seems to keep the task and the guards.
    """

    name: str
    method: Literal["none", "erase", "tune"]
    layers: list[str]
    rank: int
    size: int
    remaining: float
    task: float
    loss: float
    is_sound: bool


class Cards(Record):
    """One concept's audits of the original and the repaired model, on the same test groups."""

    before: ClaimCard
    after: ClaimCard


class Repair(Result):
    """A repaired model, and its certificate.

    Attributes:
        model: The best attempt, whether or not it is certified: a module of the original's class, with no hooks.
            None once it has been read back from a file.
        certified: Whether every one of the `conditions` holds, on groups that neither fitting nor choosing saw.
        reason: The same in a sentence or two, with what would help.
        before, after: The audits of the first concept. `concepts` has each one's, and `guards` each guard's.
        attempts, chosen: Every repair that was tried, and the name of the one that `model` has.
        grew: Without guards, the stock suspects that the model relies on more than it did.
        parts: How many groups fitted, chose and certified.
    """

    kind: Literal["repair"] = "repair"
    certified: bool
    reason: str
    conditions: list[Condition]
    concepts: list[Cards]
    guards: list[Cards]
    attempts: list[Attempt]
    chosen: str
    task_measure: str
    grew: list[str]
    examples: list[ShownPair]
    parts: tuple[int, ...]
    notes: list[str]
    model: Any = Field(default=None, exclude=True, repr=False)
    exporter: Callable[[Path, "Repair"], None] | None = Field(default=None, exclude=True, repr=False)

    @property
    def before(self) -> ClaimCard:
        return self.concepts[0].before

    @property
    def after(self) -> ClaimCard:
        return self.concepts[0].after

    def __eq__(self, other: object) -> bool:
        return self.model_dump() == other.model_dump() if isinstance(other, Repair) else NotImplemented

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model, the report, both cards, and a suite that keeps the repair as a regression test.

        Args:
            folder: Where they go. Its `model` loads without claimcard, and has a `certificate.json` that says whether
                it is certified.

        Raises:
            InputError: If the folder cannot be written to, or its `model` is anything but an earlier repair.

        Examples:
            >>> cc.repair(model, examples, steps=20).save("repaired")
            >>> from safetensors.torch import load_file
            >>> load_file("repaired/model/model.safetensors").keys() == model.state_dict().keys()
            True
        """
        if self.exporter:
            self.exporter(Path(folder), self)
        self.before.save(Path(folder) / "before")
        self.after.save(Path(folder) / "after")
        super().save(folder)
