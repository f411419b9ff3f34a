"""A format-independent description of a result, and helpers that format numbers and names for it.

Every string is plain text, and may contain user data. Each renderer escapes it.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from rich.cells import cell_len, set_cell_size

from claimcard.core.errors import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


MISSING = "–"
NAME_WIDTH = 36
CELL_WIDTH = 28
MAX_LISTED = 3
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*\1""")

EXAMPLES_CAPTION = "Examples (the largest changes, so not typical)"
FIGURES_HINT = "To add figures, run claimcard report FOLDER --figures, or call card.save(folder, figures=True)."

Tone: TypeAlias = Literal["bad", "good", "neutral"]
CaseStatus: TypeAlias = Literal["passed", "failure", "error", "skipped"]
Pieces: TypeAlias = Sequence[tuple[str, bool]]  # The segments of a text, as (segment, is highlighted).


def number(value: float, digits: int = 2) -> str:
    """Format a number with its sign. A value that rounds to zero never gets a minus sign."""
    return f"{value:+z.{digits}f}"


def span(low: float, high: float, digits: int = 2) -> str:
    return f"{number(low, digits)} to {number(high, digits)}"


def amount(value: float, sign: str = "") -> str:
    """Format a number to three significant digits, or in full from 1,000."""
    return f"{value:{sign}z,.0f}" if abs(value) >= 1000 else f"{value:{sign}z.3g}"


def optional(value: float | None, spec: str = "z.2f") -> str:
    return MISSING if value is None else format(value, spec)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def listed(items: Sequence[str]) -> str:
    """Join items as `a, b and c`. A longer list is cut to its first few items and a count of the rest."""
    if len(items) > MAX_LISTED:
        return f"{', '.join(items[:MAX_LISTED])} and {len(items) - MAX_LISTED:,} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def clipped(text: str, width: int = NAME_WIDTH) -> str:
    """Shorten text to `width` columns. The middle is removed, since long names often differ only at one end."""
    text = printable(text)
    if cell_len(text) <= width:
        return text
    end = set_cell_size(text[::-1], width // 3).rstrip()[::-1]
    return f"{set_cell_size(text, width - width // 3 - 1).rstrip()}…{end}"


def with_short_names(sentence: str, width: int = NAME_WIDTH) -> str:
    """Clip each `repr`-quoted name in the sentence to `width`."""
    return _QUOTED.sub(lambda name: clipped(name[0], width + 2), sentence)


@dataclass(frozen=True)
class Paragraph:
    """A styled paragraph. An unstyled one is a `str`. The `verbatim` style is for commands, and is never wrapped."""

    text: str
    style: Literal["note", "callout", "caption", "quote", "verbatim"]


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Facts:
    """Names with their values. `terms` are definitions, and `steps` are stages with their statuses."""

    items: Sequence[tuple[str, str]]
    style: Literal["facts", "terms", "steps"] = "facts"


@dataclass(frozen=True)
class Table:
    """A table whose first `left` columns are text, and whose other columns are numbers.

    A shortened table keeps its first rows, or with `both_ends` its first and last. In HTML, `bars` (each from 0 to 1)
    are drawn under the row names.
    """

    header: list[str]
    rows: list[list[str]]
    left: int = 1
    caption: str = ""
    both_ends: bool = False
    bars: Sequence[float] = ()


@dataclass(frozen=True)
class Chart:
    """A figure that is drawn lazily. An `on_request` chart is omitted from HTML by default."""

    name: str
    draw: Callable[[], "Figure"]
    caption: str
    on_request: bool = False


class Version(NamedTuple):
    """One member of a pair: its text or its image (a PNG in base64), and the model's reply if it wrote one."""

    text: Pieces = ()
    image: str = ""
    caption: str = ""
    reply: str | None = None


@dataclass(frozen=True)
class Example:
    title: str
    versions: Sequence[Version]


@dataclass(frozen=True)
class Section:
    """A titled group of blocks. `link` is the relative URL of another page."""

    title: str
    blocks: "Blocks"
    link: str = ""


@dataclass(frozen=True)
class Columns:
    """Two groups of blocks, side by side on a wide page and stacked elsewhere."""

    left: "Blocks"
    right: "Blocks"


Block: TypeAlias = str | Paragraph | Bullets | Facts | Table | Chart | Example | Section | Columns
Blocks: TypeAlias = Sequence[Block | None]  # None, empty text and empty sections are left out.


class Case(NamedTuple):
    """One test case for a CI server."""

    name: str
    status: CaseStatus
    message: str
    details: str


@dataclass(frozen=True)
class FirstPage:
    """A one-page summary for the person who approves a model. Each list of strings is a list of sentences.

    Attributes:
        label, tone: The outcome in a word or two, and its colour.
        verdict: The outcome's machine-readable name, as gates use it, if it has one.
        answer: The evidence for the headline, with the most important sentence first.
        definitions: The terms that the page uses.
        warnings: Caveats that affect how the answer should be interpreted.
        commands: Commands to copy, shown after `to_do`.
        notes: The number of additional notes in the full report.
    """

    label: str
    tone: Tone
    headline: str
    answer: Sequence[str]
    definitions: Sequence[str]
    warnings: Sequence[str]
    question: Sequence[str]
    findings_title: str
    findings: Sequence[str]
    tables: Sequence[Table]
    examples: Sequence[Example]
    to_do: Sequence[str]
    not_tested: Sequence[str]
    facts: Mapping[str, str]
    verdict: str = ""
    commands: str = ""
    notes: int = 0

    def blocks(self) -> list[Block]:
        """Return the blocks below the headline. Long names are clipped, so that they fit on one printed page."""

        def joined(sentences: Sequence[str]) -> str:
            return " ".join(map(with_short_names, sentences))

        examples: list[Block] = [replace(example, title=with_short_names(example.title)) for example in self.examples]
        if examples:
            examples.insert(0, Paragraph(EXAMPLES_CAPTION, "caption"))
        tables = [replace(table, caption=with_short_names(table.caption)) for table in self.tables]
        blocks: Blocks = [
            joined(self.answer),
            Paragraph(joined(self.definitions), "note"),
            Paragraph(f"Warning: {joined(self.warnings)}", "callout") if self.warnings else None,
            Section("What was tested", [joined(self.question)]),
            Section(self.findings_title, [joined(self.findings), Columns(tables, examples)]),
            Columns(
                [Section("What to do", [Paragraph(joined(self.to_do), "callout")])],
                [Section("What was not tested", [Bullets(list(map(with_short_names, self.not_tested)))])],
            ),
            Paragraph(self.commands, "verbatim"),
            Facts([(name, with_short_names(value)) for name, value in self.facts.items()]),
        ]
        return _prune(blocks, lambda chart: False)


@dataclass(frozen=True)
class Document:
    """A result's description. If it has a first page, `blocks` are the evidence that follows it.

    Attributes:
        glossary: For each term, a regular expression that matches it and its definition.
        cases: The outcomes that JUnit reports.
    """

    title: str
    blocks: Blocks
    first_page: FirstPage | None = None
    glossary: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    cases: Sequence[Case] = ()

    def charts(self) -> list[Chart]:
        return [block for block in _walk(self.blocks) if isinstance(block, Chart)]

    def body(self, charts: Literal["none", "default", "all"] = "none") -> list[Block]:
        """Return the blocks to render. Each section begins by defining the glossary terms that first appear in it."""
        blocks = list(self.blocks)
        if charts == "default" and any(chart.on_request for chart in self.charts()):
            blocks.append(Paragraph(FIGURES_HINT, "note"))
        shown = _prune(blocks, lambda chart: charts == "all" or (charts == "default" and not chart.on_request))
        unexplained = dict(self.glossary)
        return [_with_terms(block, unexplained) if isinstance(block, Section) else block for block in shown]


def notes(lines: Iterable[str]) -> list[Paragraph]:
    return [Paragraph(line, "note") for line in lines]


def _walk(blocks: Blocks) -> Iterator[Block]:
    for block in filter(None, blocks):
        yield block
        if isinstance(block, Section):
            yield from _walk(block.blocks)
        elif isinstance(block, Columns):
            yield from _walk([*block.left, *block.right])


def _prune(blocks: Blocks, is_drawn: Callable[[Chart], bool]) -> list[Block]:
    """Remove empty blocks, and charts that are not drawn."""
    kept = []
    for block in filter(None, blocks):
        if isinstance(block, Section):
            block = replace(block, blocks=_prune(block.blocks, is_drawn))
        elif isinstance(block, Columns):
            block = Columns(_prune(block.left, is_drawn), _prune(block.right, is_drawn))
        match block:
            case Section(blocks=[]) | Columns([], []) | Paragraph("") | Bullets([]) | Facts([]) | Table(rows=[]):
                continue
        if not isinstance(block, Chart) or is_drawn(block):
            kept.append(block)
    return kept


def _with_terms(section: Section, unexplained: dict[str, tuple[str, str]]) -> Section:
    """Prepend definitions of the section's terms, and of terms in those definitions. Remove them from `unexplained`."""
    text = " ".join(word for block in _walk([section]) for word in _words(block))
    terms: dict[str, str] = {}
    while names := [name for name, (pattern, _) in unexplained.items() if re.search(pattern, text)]:
        meanings = {name: unexplained.pop(name)[1] for name in names}
        terms |= meanings
        text = " ".join([*meanings, *meanings.values()])
    return replace(section, blocks=[Facts(list(terms.items()), "terms"), *section.blocks]) if terms else section


def _words(block: Block) -> Sequence[str]:
    match block:
        case str(text) | Paragraph(text) | Chart(caption=text) | Example(text) | Section(text):
            return [text]
        case Bullets(items):
            return items
        case Facts(facts):
            return [word for fact in facts for word in fact]
        case Table(header, rows):
            return [block.caption, *header, *(cell for row in rows for cell in row)]
    return []
