"""The claim card: evidence, thresholds, scope and verdict as plain data."""

import json
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, RootModel, model_validator

from claimcard.card.evidence import Affected, Setting, SiteEvidence, Verdict
from claimcard.card.findings import Comparison, Finding, Profile
from claimcard.core.errors import InputError, listing
from claimcard.core.files import is_folder, write_files
from claimcard.core.record import Record, Value, read_record
from claimcard.core.result import Result
from claimcard.core.site import Site
from claimcard.core.stale import MARKDOWN, has_markdown
from claimcard.measure.records import Contrast

FORMAT = 2


class SiteResult(SiteEvidence):
    """A site's evidence, with its verdict, and its candidate's matched controls if they ran."""

    verdict: Verdict
    reason: str
    controls: Finding | None


class UnknownSiteError(InputError, KeyError):
    """The card has no one site of this name."""

    __str__ = InputError.__str__


class Sites(RootModel[list[SiteResult]]):
    """A list that can also be indexed by a `Site`, by its text form, or by a bare path that has only one site."""

    model_config = ConfigDict(frozen=True)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return self.root[key]
        name = str(Site.parse(key))
        found = [site for site in self.root if site.name == name]
        found = found or [site for site in self.root if Site.parse(site.name).path == name]
        if len(found) != 1:
            count = "several sites" if found else "no site"
            raise UnknownSiteError(
                f"The card has {count} at {name!r}. Use one of {listing(s.name for s in found or self)}."
            )
        return found[0]

    def __contains__(self, key: object) -> bool:
        try:
            return key in self.root or self[key] is not None
        except InputError:
            return False

    def __iter__(self) -> Iterator[SiteResult]:  # type: ignore[override]
        return iter(self.root)

    def __len__(self) -> int:
        return len(self.root)


class Action(Record):
    """What to do, and why. `docs/reference/card.md` lists the names."""

    name: str
    step: str
    reason: str


class Rung(Record):
    """`blocked` means that its own tests passed and a lower rung's did not. `missing` names the tests it lacks."""

    name: str
    status: Literal["reached", "failed", "not run", "blocked"]
    decision: str
    missing: list[str]


class PositionMap(Record):
    """For each site and region, the effect size R of patching that region alone. None where the site lacks it."""

    sites: list[str]
    regions: list[str]
    effects: list[list[float | None]]
    pairs: int


class Boundary(Record):
    """What a claim is limited to, besides its sites and margins. `weights` and `data` are fingerprints."""

    model: str
    revision: str | None
    weights: str
    dtype: str
    data: str
    edit: str
    engine: str
    seed: int
    claimcard: str


class ClaimCard(Setting, Result):
    """The result of an audit. `docs/reference/formats.md` describes each field."""

    format: int = FORMAT
    kind: Literal["card"] = "card"
    verdict: Verdict
    summary: str
    reason: str
    next_step: str
    action: Action
    role: str | None
    claim: str
    decision: str | None
    rung: str | None
    enough: bool | None
    sufficiency: str
    ladder: list[Rung]
    concept: str
    concept_values: list[Value]
    rows: int
    pairs: int | None
    output_kind: str
    outputs: list[str]
    sites: Sites
    position_map: PositionMap | None
    profile: Profile
    comparison: Comparison | None = None
    most_affected: list[Affected]
    merged: dict[str, dict[str, list[str]]]
    notes: list[str]
    boundary: Boundary
    contrasts: list[Contrast]

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        """Format 1 had no decision scale. Its verdict stands as it was given, under margins that say so."""
        if isinstance(stored, dict) and stored.get("format") == 1 and isinstance(stored.get("margins"), dict):
            return stored | {"format": FORMAT, "margins": stored["margins"] | {"decisions": None}}
        return stored

    def save(self, folder: str | PathLike[str]) -> None:
        """Write `card.json` and `report.html`: both, or neither.

        Args:
            folder: Where they go. If an earlier card's `report.md` is there, it is replaced with them.
        """
        files = self.files()
        if has_markdown(Path(folder)):
            files[MARKDOWN] = self.to_markdown().encode()
        write_files(Path(folder), files)

    def files(self) -> dict[str, bytes]:
        """What `save` writes."""
        first = {"format": self.format, "verdict": self.verdict, "summary": self.summary}
        text = json.dumps(first | self.model_dump(mode="json"), indent=1, allow_nan=False)
        return {"card.json": text.encode(), "report.html": self._display().page().encode(errors="replace")}

    def without_examples(self) -> "ClaimCard":
        """The same card with no example's text, image, file name or id."""
        found = self.found_group and self.found_group.model_copy(update={"words": []})
        return self.model_copy(update={"most_affected": [], "found_group": found})


def load(path: str | PathLike[str]) -> ClaimCard:
    """Read a card from the folder that it was saved in, or from its `card.json`."""
    file = Path(path) / "card.json" if is_folder(Path(path)) else Path(path)
    return read_record(file, "card", FORMAT, lambda _: ClaimCard, "Pass the folder that an audit was saved in.")
