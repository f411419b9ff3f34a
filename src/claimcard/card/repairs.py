"""What a repair did, and whether it is certified, as plain data."""

import re
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, Literal
from pydantic import Field, model_validator
from claimcard.card.card import AUDIT, ClaimCard
from claimcard.card.screens import ShownPair
from claimcard.card.suite_files import kept_pairs
from claimcard.core.result_files import written_suite
from claimcard.core.errors import OutputError
from claimcard.core.files import content_of
from claimcard.core.folders import Kind, OutputFolder
from claimcard.core.record import Record
from claimcard.core.result_files import has_keys, is_not_newer, report_files
from claimcard.report.result import Result
from claimcard.report.document import Document

MODEL, CERTIFICATE, LOADER = "model", "certificate.json", "repaired.py"
SUITE_COMMENT = "The test pairs of a repair. Run this suite on every later version of the model."
LOADER_DOCSTRING = '"""The original model, with the repaired weights."""'
_SAVED_BY_TRANSFORMERS = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(generation_|tokenizer_|(video_)?(pre)?processor_)?config\.json"
    r"|(tokenizer|spiece|sentencepiece\.bpe)\.(json|model)|vocab\.(json|txt)|merges\.txt|chat_template\.(jinja|json)"
    r"|(special_tokens_map|added_tokens|certificate)\.json"
)


def _recognised(folder: Path) -> Iterator[str]:
    """Without a manifest, a model's file counts only if it has a usual name and is no newer than its certificate."""
    yield from report_files(folder, "repair")
    yield from written_suite(folder, SUITE_COMMENT, "repair.json")
    loader = folder / LOADER
    if content_of(loader).startswith(LOADER_DOCSTRING.encode()) and is_not_newer(loader, folder / "repair.json"):
        yield LOADER
    certificate = folder / MODEL / CERTIFICATE
    for path in (folder / MODEL).iterdir() if has_keys(certificate, "certified", "weights") else ():
        if _SAVED_BY_TRANSFORMERS.fullmatch(path.name) and is_not_newer(path, certificate):
            yield f"{MODEL}/{path.name}"


REPAIR = Kind("repair", ("repair.json", "repair.html", f"{MODEL}/"), _recognised, kept_pairs, part=AUDIT)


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

    format: int = 2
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
    exporter: Callable[[OutputFolder, "Repair"], None] | None = Field(default=None, exclude=True, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        """Format 1 differs only in the format of its cards, which migrate themselves."""
        return stored | {"format": 2} if isinstance(stored, dict) and stored.get("format") == 1 else stored

    @property
    def before(self) -> ClaimCard:
        return self.concepts[0].before

    @property
    def after(self) -> ClaimCard:
        return self.concepts[0].after

    def __eq__(self, other: object) -> bool:
        return self.model_dump() == other.model_dump() if isinstance(other, Repair) else NotImplemented

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model, the report, both cards and a suite for regression tests: all of them, or none.

        Args:
            folder: Where they go. Its `model` loads without claimcard, and has a `certificate.json` that says whether
                it is certified.

        Raises:
            InputError: If the folder cannot be written to, another run is writing to it, a file of yours is in the
                way, or its `model` is the one that was repaired.

        Examples:
            >>> cc.repair(model, examples, steps=20).save("repaired")
            >>> from safetensors.torch import load_file
            >>> load_file("repaired/model/model.safetensors").keys() == model.state_dict().keys()
            True
        """
        super().save(folder)

    def _folder_kind(self) -> Kind:
        return REPAIR

    def _stage(self, folder: OutputFolder) -> None:
        super()._stage(folder)
        if self.exporter:
            folder.extends = False
            self.exporter(folder, self)
        elif folder.extends:
            return  # The folder holds this very repair, and its cards have more beside them than were read back.
        elif f"{MODEL}/{CERTIFICATE}" in folder.recorded:
            raise OutputError(
                f"{str(folder.path / MODEL)!r} is another repair's model, and a repair that was read from a file has "
                "no weights to put in its place. Save to another folder."
            )
        self.before._stage(folder.part("before"))
        self.after._stage(folder.part("after"))

    def _document(self) -> Document:
        return _repair_document(self)
