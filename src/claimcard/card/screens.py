"""What a screen found, as plain data."""

from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from pydantic import Field, model_validator
from claimcard.card.evidence import RULE, Rule, Verdict
from claimcard.card.redaction import screen_without_examples
from claimcard.card.suite_files import kept_pairs
from claimcard.core.result_files import written_suite
from claimcard.core.errors import InputError
from claimcard.core.folders import Kind
from claimcard.core.margins import Margins
from claimcard.core.record import Record
from claimcard.core.result_files import report_files
from claimcard.report.result import Result
from claimcard.report.document import Document
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from claimcard.data.examples import Examples

SUITE_COMMENT = "One audit for each finding of a screen. Remove those that the model is meant to rely on."


def _recognised(folder: Path) -> Iterator[str]:
    yield from report_files(folder, "screen")
    yield from written_suite(folder, SUITE_COMMENT, "screen.json")


SCREEN = Kind("screen", ("screen.json", "screen.html"), _recognised, kept_pairs)


class Region(NamedTuple):
    """A place in an image, in pixels. `bottom` and `right` lie just outside it, as in a slice."""

    top: int
    left: int
    bottom: int
    right: int


class ShownPair(Record):
    """Two versions of one example: their texts, or small PNGs in base64, and what the model makes of each."""

    texts: list[str]
    images: list[str]
    outcomes: list[str]


class AgainstLabels(Record):
    """The accuracy on the user's own rows in which a cue points away from the label: as they are, and changed."""

    rows: int
    as_given: float
    changed: float


class Suspect(Record):
    """One thing that a screen tried.

    Attributes:
        source: `stock`, `mined` from the data, or the user's `own`.
        change: How its pairs were made, in words.
        verdict: `used`, `unused` if it is cleared, or `inconclusive` if it is open.
        share, low, high: The share of the decisions at stake that depend on it, with its 95% interval. For a
            regressor that makes no decisions, the root mean square change of its output, over that output's spread.
        tested: The pairs that the model was run on.
        occurs: The share of the user's rows that have it, or that vary in it.
        weight: What the ranking goes by: `occurs`, or 2% if that is more, times how far the outputs move.
        region: For a place in an image: top, left, bottom and right, in pixels of the first image.
        alike: The other findings that move the model's states in the same direction.
        used_values, cleared_values, open_values: For a suspect that pools many values, such as countries or a
            column's categories, the result of each value's own test. It is cleared only if all of them are.
        pairs: Its pairs, ready for `audit` and `repair`. They are made on first use.
    """

    name: str
    source: Literal["stock", "mined", "own"]
    change: str
    values: tuple[str, str]
    verdict: Verdict
    reason: str
    share: float
    low: float
    high: float
    tested: int
    flips: int
    occurs: float
    weight: float
    region: Region | None = None
    against_labels: AgainstLabels | None = None
    alike: list[str] = Field(default_factory=list)
    used_values: list[str] = Field(default_factory=list)
    cleared_values: list[str] = Field(default_factory=list)
    open_values: list[str] = Field(default_factory=list)
    examples: list[ShownPair] = Field(default_factory=list)
    maker: Callable[[], Any] | None = Field(default=None, exclude=True, repr=False)

    @cached_property
    def pairs(self) -> "Examples":
        if self.maker is None:
            raise InputError("A saved screen holds no data. Read the pairs that the command wrote, or screen again.")
        return self.maker()

    def __eq__(self, other: object) -> bool:
        return self.model_dump() == other.model_dump() if isinstance(other, Suspect) else NotImplemented


class Screen(Result):
    """What a model relies on.

    Attributes:
        findings: The suspects that it is shown to use, with those that the user's own rows hang on first.
        suspects: All that were tried: the findings, then the open ones, then the cleared ones.
        rule: The rule that gave the verdicts, as on a card.
        not_tried: What was left out, each with its reason.
        rows, mining_rows: The rows that were screened, and those of them that proposed suspects and confirmed none.
        passes: The rows that the model was run on, over the rows that were given.
    """

    format: int = 2
    kind: Literal["screen"] = "screen"
    rule: Rule = RULE
    model: str
    suspects: list[Suspect]
    not_tried: dict[str, str]
    rows: int
    mining_rows: int
    passes: float
    decides: bool
    margins: Margins
    threshold: float | None
    top: float | None
    seed: int
    notes: list[str]
    next_step: str

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        is_old = isinstance(stored, dict) and stored.get("format") == 1
        return stored | {"format": 2, "rule": "smoothed"} if is_old else stored

    @property
    def findings(self) -> list[Suspect]:
        return [suspect for suspect in self.suspects if suspect.verdict is Verdict.USED]

    def without_examples(self) -> "Screen":
        """The screen for readers who may not see the data.

        Returns:
            The same screen with no example, pair or cell value, and with numbers in place of the mined phrases.

        Examples:
            >>> cc.screen(model, inputs).without_examples().findings[0].examples
            []
        """
        return screen_without_examples(self)

    def _folder_kind(self) -> Kind:
        return SCREEN

    def _document(self) -> Document:
        return _screen_document(self)
