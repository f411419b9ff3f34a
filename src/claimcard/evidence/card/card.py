"""The claim card: the evidence, margins, scope and verdict of an audit, as plain data."""

import datetime
import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field, RootModel, model_validator

from claimcard.core import optional
from claimcard.core.errors import InputError, listing
from claimcard.core.files import content_of, is_folder
from claimcard.core.output_folder import Kind, OutputFolder, output_folder
from claimcard.core.record import Record, Value, read_record
from claimcard.core.saved_files import CARD, DATE, MARKDOWN, PAGE, ROWS, SUBSPACE, TABLES, card_files
from claimcard.core.site import Site
from claimcard.evidence.card.attachments import RowResults, date_file, read_date, read_rows, rows_file
from claimcard.evidence.card.findings import CandidateResult, CandidateVerdict, Comparison, Finding, Profile
from claimcard.evidence.card.redaction import card_without_examples
from claimcard.evidence.card.tables import Proxy, ProxySearch, Values, csv_files, to_frame
from claimcard.evidence.measurements import RULE, Affected, ModelEvidence, Rule, SiteEvidence, Verdict
from claimcard.evidence.records import Contrast
from claimcard.model.endpoint.endpoint import Usage
from claimcard.report.html import page
from claimcard.report.result import Result

FORMAT = 3


class SiteResult(SiteEvidence):
    """A site's evidence and verdict, with the result of the candidate's matched controls if they were run."""

    verdict: Verdict
    reason: str
    controls: Finding | None


class UnknownSiteError(InputError, KeyError):
    """The name matches no site on the card, or more than one."""

    __str__ = InputError.__str__


class Sites(RootModel[list[SiteResult]]):
    """A list that can also be indexed by a `Site`, by its string form, or by a path that matches only one site."""

    model_config = ConfigDict(frozen=True)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return self.root[key]
        name = str(Site.parse(key))
        if not self.root:
            raise UnknownSiteError(f"The card has no site at {name!r}, since nothing was probed. Audit with sites.")
        matches = [site for site in self.root if site.name == name]
        matches = matches or [site for site in self.root if Site.parse(site.name).path == name]
        if len(matches) != 1:
            count = "several sites" if matches else "no site"
            raise UnknownSiteError(
                f"The card has {count} at {name!r}. Use one of {listing(s.name for s in matches or self)}."
            )
        return matches[0]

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
    """The recommended action and its reason. `docs/reference/card.md` lists the names."""

    name: str
    step: str
    reason: str


class Rung(Record):
    """A ladder rung, which is `blocked` if it passed but a lower rung did not. `missing` lists unmet tests."""

    name: str
    status: Literal["reached", "failed", "not run", "blocked"]
    decision: str
    missing: list[str]


class PositionMap(Record):
    """The effect size R of patching each region alone, at each site. None if a site does not have the region."""

    sites: list[str]
    regions: list[str]
    effects: list[list[float | None]]
    pairs: int


class Boundary(Record):
    """The scope of a claim, in addition to its sites and margins. `weights` and `data` are fingerprints."""

    model: str
    revision: str | None
    weights: str
    dtype: str
    data: str
    edit: str
    engine: str
    seed: int
    claimcard: str
    rounding_noise: float | None = None  # For a 16-bit model, the rounding error of the main effect, in σ.
    fingerprint_of: str = "weights"  # Or `outputs`, for a model that can only be called.


class ClaimCard(ModelEvidence, Result):
    """The result of an audit. `docs/reference/card.md` describes its contents.

    Attributes:
        verdict: Whether the model uses the concept. Without pairs, whether its outputs are associated with it.
        rule: The rule that produced the verdict. A card from an earlier release retains its original rule.
        pairs_needed: If the verdict is inconclusive for lack of data, about how many more pairs would resolve it.
        summary: The verdict in plain language, preceded by the verdict on your own direction if you supplied one.
        decisions: The flip rates, which measure how much decisions depend on the concept. None without pairs.
        values: Each concept value's decision rate and gap from the other values, ranked. With labels, also error rates.
        proxies: For a table without pairs, its columns, ranked by the share of the gap that each explains.
        ranking: With `within`, each value's selection rate and impact ratio, overall and in every named group.
        usage: For an endpoint, the number of calls and tokens.
        sites: Each site's probe, effect and verdict, indexed by position or name. Empty if nothing was probed, in which
            case the card has no candidate, profile, rung or subspace.
        candidate_verdict: Whether the tested subspace `carries` the effect, or is `partial`, `inert` or `inconclusive`.
        candidate: The tested subspace's AUC and share of the effect, with their intervals.
        profile: The results of the tested subspace's checks.
        rung: The highest rung of the claim ladder that was reached. `enough` says whether it suffices for `decision`.
        claim: The claim and its limits, as one sentence.
        date: The date of the audit in UTC, or None if it is unknown. Cards that differ only in date are equal.
    """

    _described_by = "claimcard.evidence.card.description:describe"

    format: int = FORMAT
    kind: Literal["card"] = "card"
    verdict: Verdict
    rule: Rule = RULE
    pairs_needed: int | None = None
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
    profile: Profile | None
    candidate_verdict: CandidateVerdict | None = None
    candidate: CandidateResult | None = None
    subspace_digest: str | None = None
    subspace_file: bytes | None = Field(default=None, exclude=True)  # Saved beside card.json.
    date: datetime.date | None = Field(default=None, exclude=True)  # Saved beside card.json, as is `per_row`.
    per_row: RowResults | None = Field(default=None, exclude=True, repr=False)
    comparison: Comparison | None = None
    most_affected: list[Affected]
    merged: dict[str, dict[str, list[str]]]
    notes: list[str]
    boundary: Boundary
    contrasts: list[Contrast]
    values: Values | None = None
    proxies: list[Proxy] = Field(default_factory=list)
    proxy_search: ProxySearch | None = None
    usage: Usage | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        """Upgrade an older format, retaining its verdict and naming its rule. Format 1 had no flip rate margin."""
        if isinstance(stored, dict) and stored.get("format") == 1 and isinstance(stored.get("margins"), dict):
            return stored | {"format": FORMAT, "rule": "scores", "margins": stored["margins"] | {"decisions": None}}
        if isinstance(stored, dict) and stored.get("format") == 2:
            return stored | {"format": FORMAT, "rule": "smoothed"}
        return stored

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ClaimCard):
            return NotImplemented
        ignored = {"date": None, "per_row": None}
        return vars(self) | ignored == vars(other) | ignored

    @property
    def subspace(self) -> Any:
        """The subspace that was tested at `profile.site`, for use with `Erase`, `Patch`, `Add` and `steer`."""
        if self.subspace_file is not None:
            return optional.network_backend().subspace_from_bytes(self.subspace_file)
        if self.subspace_digest is not None:
            raise InputError(
                f"This card was loaded without its own {SUBSPACE}. Put that file beside card.json, and load it again."
            )
        if not self.sites:
            raise InputError("Nothing was probed, so this card has no subspace. Audit a PyTorch module, with sites.")
        if self.comparison is None:
            raise InputError("This card is from a release that did not store the subspace. Audit again.")
        return self.comparison.subspace

    def to_frame(self, table: str = "values") -> Any:
        """Return one of the card's tables as a data frame.

        Args:
            table: `values`, `selection`, `pairs`, `groups`, `sites`, `tests` or `proxies`.

        Returns:
            A pandas `DataFrame`, which is empty if the audit has no such rows. `docs/reference/card.md` lists the
            columns.

        Raises:
            InputError: If the name is unknown, or the card was saved without the data that the table needs.

        Examples:
            >>> list(cc.audit(model, examples).to_frame("values").columns[:4])
            ['value', 'rate', 'low', 'high']
        """
        return to_frame(self, table)

    def save(self, folder: str | PathLike[str], *, csv: bool = False, figures: bool = False) -> None:
        """Write `card.json`, its companion files and `report.html`. Either all are written or none is.

        Args:
            folder: The output folder. An earlier card's `report.md` in it is replaced too.
            csv: Whether to also write the tables, as `card.values.csv` and so on. An earlier card's tables are always
                replaced.
            figures: Whether to include the matplotlib figures in the report, which take seconds to draw.

        Raises:
            InputError: If the folder cannot be written to, another run is writing to it, or a file that claimcard
                did not write would be overwritten.

        Examples:
            >>> cc.audit(model, examples).save("audit")
        """
        with output_folder(Path(folder), AUDIT) as output:
            self._stage(output, csv, figures)
            output.publish()

    def _stage(self, folder: OutputFolder, csv: bool = False, figures: bool = False) -> None:
        files = self.files(figures=figures)
        if MARKDOWN in folder.replaceable:
            files[MARKDOWN] = self.to_markdown().encode()
        if csv or has_tables(folder):
            files |= csv_files(self)
        folder.write(files)

    def files(self, *, figures: bool = False) -> dict[str, bytes]:
        """Return the files that `save` writes.

        Args:
            figures: Whether to include the matplotlib figures in the report.

        Returns:
            Each file's content, keyed by its name.

        Examples:
            >>> sorted(cc.audit(model, examples).files())
            ['card.date.json', 'card.json', 'card.rows.json.gz', 'card.subspace.safetensors', 'report.html']
        """
        leading_keys = {"format": self.format, "verdict": self.verdict, "summary": self.summary}
        text = json.dumps(leading_keys | self.model_dump(mode="json"), indent=1, allow_nan=False)
        files = {CARD: text.encode(), PAGE: page(self._document(), figures)}
        if self.subspace_file is not None:
            files[SUBSPACE] = self.subspace_file
        if self.date is not None:
            files[DATE] = date_file(self.date, files[CARD])
        if self.per_row is not None:
            files[ROWS] = rows_file(self.per_row, files[CARD])
        return files

    def without_examples(self) -> "ClaimCard":
        """Return a redacted copy, for readers who are not allowed to see the data.

        Returns:
            The same card with no example's text, image, file name, id or cell value. Concept values, labels and the
            values of `by` columns are retained.

        Examples:
            >>> cc.audit(model, examples).without_examples().most_affected
            []
        """
        return card_without_examples(self)


def has_tables(folder: OutputFolder) -> bool:
    """Whether the folder's existing card has CSV files. A card that replaces it then writes them too."""
    return not folder.replaceable.isdisjoint(TABLES.values())


def check_tables(folder: OutputFolder, csv: bool) -> None:
    """Raise an error early if the card's CSV files could not be saved."""
    folder.check(TABLES.values() if csv or has_tables(folder) else ())


def _recognised_files(folder: Path) -> Iterator[str]:
    """Yield the files that an audit wrote. A CSV file counts only if the card beside it reproduces it exactly."""
    yield from card_files(folder)
    tables = {name: content for name in TABLES.values() if (content := content_of(folder / name))}
    with suppress(InputError):
        expected = csv_files(load(folder)) if tables else {}
        yield from (name for name, content in tables.items() if expected.get(name) == content)


AUDIT = Kind("audit", (CARD, PAGE, SUBSPACE, DATE, ROWS), _recognised_files)


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def load(path: str | PathLike[str]) -> ClaimCard:
    """Read a saved card, with the subspace that it tested.

    Args:
        path: The folder that the card was saved in, or its `card.json`.

    Returns:
        The card. A card in an older format retains its original verdict.

    Raises:
        InputError: If the file is missing or damaged, or comes from a newer release.

    Examples:
        >>> card = cc.audit(model, examples)
        >>> card.save("audit")
        >>> cc.load("audit") == card
        True
    """
    file = Path(path) / CARD if is_folder(Path(path)) else Path(path)
    card = read_record(file, "card", FORMAT, lambda _: ClaimCard, "Pass the folder that an audit was saved in.")
    card = card.model_copy(update={"date": read_date(file), "per_row": read_rows(file)})
    # A card still loads without its subspace file. The digest rejects another card's subspace.
    with suppress(OSError):
        content = (file.parent / SUBSPACE).read_bytes()
        if digest_of(content) == card.subspace_digest:
            return card.model_copy(update={"subspace_file": content})
    return card
