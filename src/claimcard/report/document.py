"""What a result says about itself, in no particular format.

Every string is plain text, and may hold users' data. Each renderer escapes it.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from rich.cells import cell_len, set_cell_size

from claimcard.core.errors import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# MERGED: Numbers and names as reports show them.


MISSING = "–"
NAME_WIDTH = 36
CELL_WIDTH = 28
MOST_LISTED = 3
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*\1""")


def number(value: float, digits: int = 2) -> str:
    """A signed number that does not show rounding as a minus sign."""
    return f"{value:+z.{digits}f}"


def span(low: float, high: float, digits: int = 2) -> str:
    return f"{number(low, digits)} to {number(high, digits)}"


def amount(value: float, sign: str = "") -> str:
    """Three significant digits, or a large number in full."""
    return f"{value:{sign}z,.0f}" if abs(value) >= 1000 else f"{value:{sign}z.3g}"


def optional(value: float | None, spec: str = "z.2f") -> str:
    return MISSING if value is None else format(value, spec)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def listed(items: Sequence[str]) -> str:
    """`a, b and c`, or the first few items and a count of the others."""
    if len(items) > MOST_LISTED:
        return f"{', '.join(items[:MOST_LISTED])} and {len(items) - MOST_LISTED:,} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def clipped(text: str, width: int = NAME_WIDTH) -> str:
    """The text in at most `width` columns. The middle is removed, since long names often differ only at one end."""
    text = printable(text)
    if cell_len(text) <= width:
        return text
    end = set_cell_size(text[::-1], width // 3).rstrip()[::-1]
    return f"{set_cell_size(text, width - width // 3 - 1).rstrip()}…{end}"


def with_short_names(sentence: str, width: int = NAME_WIDTH) -> str:
    """The sentence, with each name that `repr` quoted clipped to `width`."""
    return _QUOTED.sub(lambda name: clipped(name[0], width + 2), sentence)


EXAMPLES_CAPTION = "Examples (the largest changes, so not typical)"
HOW_TO_DRAW = "To add figures, run claimcard report FOLDER --figures, or call card.save(folder, figures=True)."

Tone: TypeAlias = Literal["bad", "good", "neutral"]
CaseStatus: TypeAlias = Literal["passed", "failure", "error", "skipped"]
Pieces: TypeAlias = Sequence[tuple[str, bool]]  # A text in pieces, each with whether it is highlighted.


@dataclass(frozen=True)
class Paragraph:
    """A paragraph with a style. An ordinary paragraph is a `str`. `verbatim` text is never wrapped: it has commands."""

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
    """The first `left` columns hold words, and the others numbers.

    A shortened table keeps its top, or `both_ends`. A page draws `bars`, each from 0 to 1, under the rows' names.
    """

    header: list[str]
    rows: list[list[str]]
    left: int = 1
    caption: str = ""
    both_ends: bool = False
    bars: Sequence[float] = ()


@dataclass(frozen=True)
class Chart:
    """A figure that is drawn only when it is shown. A page leaves out one that is `on_request` by default."""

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
    """`link` is the relative address of another page."""

    title: str
    blocks: "Blocks"
    link: str = ""


@dataclass(frozen=True)
class Columns:
    """Side by side on a wide page, and elsewhere one after the other."""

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
    """One sheet for the person who signs off a model. Its lists of strings are sentences.

    Attributes:
        label, tone: The outcome in a word or two, and its colour.
        verdict: The outcome's name in programs and gates, if it has one.
        answer: What the headline rests on, with the most important sentence first.
        definitions: The terms that the page uses.
        warnings: What changes how the answer must be read.
        commands: Lines to copy, which follow `to_do`.
        notes: How many further notes the evidence has.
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
        """Everything under the headline. Long names are clipped, so that the page fits one sheet."""

        def joined(sentences: Sequence[str]) -> str:
            return " ".join(map(with_short_names, sentences))

        examples: list[Block] = [replace(each, title=with_short_names(each.title)) for each in self.examples]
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
        return _pruned(blocks, lambda chart: False)


@dataclass(frozen=True)
class Document:
    """A result's description. If it has a first page, `blocks` are the evidence that follows it.

    Attributes:
        glossary: For each term, the pattern that finds it and its meaning.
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
        """The blocks to render. Each section begins with the glossary's terms that first appear in it."""
        blocks = list(self.blocks)
        if charts == "default" and any(chart.on_request for chart in self.charts()):
            blocks.append(Paragraph(HOW_TO_DRAW, "note"))
        shown = _pruned(blocks, lambda chart: charts == "all" or (charts == "default" and not chart.on_request))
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


def _pruned(blocks: Blocks, is_drawn: Callable[[Chart], bool]) -> list[Block]:
    """Without anything that is empty, and without the charts that are not drawn."""
    kept = []
    for block in filter(None, blocks):
        if isinstance(block, Section):
            block = replace(block, blocks=_pruned(block.blocks, is_drawn))
        elif isinstance(block, Columns):
            block = Columns(_pruned(block.left, is_drawn), _pruned(block.right, is_drawn))
        match block:
            case Section(blocks=[]) | Columns([], []) | Paragraph("") | Bullets([]) | Facts([]) | Table(rows=[]):
                continue
        if not isinstance(block, Chart) or is_drawn(block):
            kept.append(block)
    return kept


def _with_terms(section: Section, unexplained: dict[str, tuple[str, str]]) -> Section:
    """Explain the terms that the section uses, and those that their meanings use. They leave `unexplained`."""
    text = " ".join(word for block in _walk([section]) for word in _words(block))
    found: dict[str, str] = {}
    while names := [name for name, (pattern, _) in unexplained.items() if re.search(pattern, text)]:
        meanings = {name: unexplained.pop(name)[1] for name in names}
        found |= meanings
        text = " ".join([*meanings, *meanings.values()])
    return replace(section, blocks=[Facts(list(found.items()), "terms"), *section.blocks]) if found else section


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
