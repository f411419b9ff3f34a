"""Rendering a document for a terminal or a log. Every string is wrapped in `Text`, so none is parsed as markup."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import rich.table
from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.rule import Rule
from rich.text import Text

from claimcard.core.errors import printable
from claimcard.report.document import (
    NAME_WIDTH,
    Blocks,
    Bullets,
    Columns,
    Document,
    Example,
    Facts,
    FirstPage,
    Paragraph,
    Section,
    Table,
    plural,
    with_short_names,
)

LOG_WIDTH = 120
SCREEN_WIDTH, SCREEN_HEIGHT = 100, 30
# Summary layouts as (name width, rows per table), from the most spacious to the most compact.
LAYOUTS = ((NAME_WIDTH, 12), (NAME_WIDTH, 8), (NAME_WIDTH, 6), (NAME_WIDTH, 4), (20, 4), (20, 2), (12, 2), (12, 0))
MIN_TABLE_ROWS = 4  # Blank lines are dropped before a table is made shorter than this.


def console() -> Console:
    """Return a console. If it writes to a file or a pipe, it is wide enough for a table."""
    terminal = Console(highlight=False)
    return terminal if terminal.is_terminal else Console(highlight=False, width=LOG_WIDTH)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def grid(table: Table, width: int | None = None) -> rich.table.Table:
    """Convert a `Table` to a rich table. In a narrow terminal, cells are wrapped and never truncated."""
    result = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    # A wrapped name cannot be copied into a command, so the other columns are wrapped first.
    whole_names = max((len(row[0]) for row in table.rows), default=0) < 0.5 * (width or console().width)
    for index, title in enumerate(table.header):
        no_wrap = whole_names and not index
        result.add_column(
            plain(title), justify="left" if index < table.left else "right", overflow="fold", no_wrap=no_wrap
        )
    for row in table.rows:
        result.add_row(*map(plain, row))
    return result


def text(document: Document, details: bool = False) -> str:
    """Render a document as text. One with a first page is summarised in one screen, unless `details` is set."""
    return _render(_renderables(document, details, LOG_WIDTH), LOG_WIDTH)


def show(document: Document, details: bool = False) -> None:
    """Print what `text` returns. In a terminal, use bold headings and the terminal's width."""
    terminal = console()
    if terminal.is_terminal:
        terminal.print(Group(*_renderables(document, details, terminal.width)), crop=False)
    else:
        print(text(document, details))


def _render(parts: Iterable[RenderableType], width: int) -> str:
    buffer = io.StringIO()
    options = {"color_system": None, "force_jupyter": False, "force_terminal": False, "legacy_windows": False}
    Console(file=buffer, width=width, **options).print(Group(*parts), crop=False)  # type: ignore[arg-type]
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _renderables(document: Document, details: bool, width: int) -> list[RenderableType]:
    page = document.first_page
    if page and not details:
        return list(_summary(page, min(width, SCREEN_WIDTH)))
    if page is None:
        return [plain(document.title, "bold"), *_blocks(document.body(), width)]
    opening = [plain(with_short_names(page.headline), "bold"), *_blocks(page.blocks(), width)]
    return [*opening, "", Rule(style="dim"), *_blocks(document.body(), width)]


def _blocks(blocks: Blocks, width: int) -> Iterator[RenderableType]:
    previous = None
    for block in blocks:
        if isinstance(previous, Table | Section | Columns) and not isinstance(block, Table | Section | Columns):
            yield ""
        match block:
            case str():
                yield plain(block)
            case Paragraph(commands, "verbatim"):
                yield from _unwrapped(commands)
            case Paragraph(words, style):
                yield plain(words, "bold" if style == "caption" else "")
            case Bullets(items):
                yield from (plain(f"- {item}") for item in items)
            case Facts(facts, "terms"):
                yield plain("Terms. " + " ".join(f"{name}: {meaning}." for name, meaning in facts), "dim")
            case Facts(facts, "steps"):
                yield plain("Ladder: " + " → ".join(f"{name} ({status})" for name, status in facts))
            case Facts(facts):
                yield from (plain(f"{name}: {value}") for name, value in facts)
            case Table():
                yield from ([""] if previous else [])
                yield from ([plain(block.caption, "bold")] if block.caption else [])
                yield grid(block, width)
            case Example():
                yield from _example(block)
            case Section(title, inner):
                yield from ("", plain(title, "bold"))
                yield Padding(Group(*_blocks(inner, width)), (0, 0, 0, 2), expand=False)
            case Columns(left, right):
                yield from ([""] if previous and not isinstance([*left, *right][0], Section) else [])
                yield from _blocks([*left, *right], width)
        previous = block


def _unwrapped(commands: str) -> list[Text]:
    return [Text(printable(line), no_wrap=True, overflow="ignore") for line in commands.splitlines()]


def _example(example: Example) -> Iterator[Text]:
    """Render an example. Brackets mark the change, since a log has no colours."""
    if example.title:
        yield plain(example.title)
    for version in example.versions:
        pieces = [plain(f"[{piece}]", "bold") if differs else plain(piece) for piece, differs in version.text]
        after = [version.caption and f"({version.caption})", version.reply and f"Reply: “{version.reply.strip()}”"]
        if shown := [part for part in (Text.assemble(*pieces), *map(plain, filter(None, after))) if part]:
            yield Text.assemble("  ", Text(" ").join(shown))


def _summary(page: FirstPage, width: int) -> list[Text]:
    """Fit the first page to one screen: shorten tables and names, then drop blank lines, then truncate text.

    A narrower terminal is allowed more lines, so that it shows the same content.
    """
    height = SCREEN_HEIGHT * SCREEN_WIDTH // width
    for name_width, rows in LAYOUTS:
        paragraphs = _summary_paragraphs(page, width, name_width, rows)
        spaced = [line for paragraph in paragraphs for line in (Text(), *paragraph)][1:]
        if len(spaced) <= height:
            return spaced
        if rows <= MIN_TABLE_ROWS and sum(map(len, paragraphs)) <= height:
            break
    while sum(map(len, paragraphs)) > height:
        longest = max(paragraphs, key=len)
        longest.pop()
        longest[-1].truncate(width - 1)
        longest[-1].append("…")
    return [line for paragraph in paragraphs for line in paragraph]


def _summary_paragraphs(page: FirstPage, width: int, name_width: int, rows: int) -> list[list[Text]]:
    measuring = Console(file=io.StringIO(), width=width)

    def wrapped(heading: str, sentences: Sequence[str], style: str = "") -> list[Text]:
        words = " ".join(with_short_names(sentence, name_width) for sentence in sentences)
        whole = Text.assemble(plain(heading and f"{heading}: ", "bold"), plain(words, style))
        return list(whole.wrap(measuring, width, overflow="fold")) if words else []

    findings = wrapped(page.findings_title, page.findings)
    for table in page.tables if rows else ():
        drawn = _render([grid(_shorten_table(table, rows), width)], width - 2).split("\n")
        findings += wrapped("", [f"{table.caption}:"] if table.caption else [])
        findings += [Text(f"  {line}") for line in drawn if set(line) != {"─"}]
    verdict = [f"{page.verdict}."] if page.verdict else []
    with_notes = f" and {plural(page.notes, 'note')}" if page.notes else ""
    paragraphs = [
        wrapped("", [page.headline], "bold"),
        wrapped("Verdict" if verdict else "", [*verdict, *page.answer]) + wrapped("", page.definitions, "dim"),
        wrapped("Warning", page.warnings),
        findings,
        wrapped("What to do", page.to_do) + _unwrapped(page.commands),
        [line for name, value in page.facts.items() if name != "Date" for line in wrapped(name, [value])]
        + wrapped("", [f"For the evidence{with_notes}, print .details() or pass --details."], "dim"),
    ]
    return list(filter(None, paragraphs))


def _shorten_table(table: Table, max_rows: int) -> Table:
    if len(table.rows) <= max_rows + 1:
        return table
    last = max_rows // 2 if table.both_ends else 0
    gap = [f"({len(table.rows) - max_rows} more)", *[""] * (len(table.header) - 1)]
    return replace(table, rows=[*table.rows[: max_rows - last], gap, *table.rows[len(table.rows) - last :]])
