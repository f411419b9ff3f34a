"""The card in a terminal. Every string goes in as `Text`, so users' text is never read as markup."""

import io
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, Group, JustifyMethod, RenderableType
from rich.padding import Padding
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from claimcard.card.card import ClaimCard
from claimcard.core.text import printable
from claimcard.report import evidence, tables
from claimcard.report.signing.examples import Pieces
from claimcard.report.signing.first_page import FirstPage, first_page

LOG_WIDTH = 120


def console(stderr: bool = False) -> Console:
    """A console that is wide enough for a card when it writes to a file or a pipe."""
    terminal = Console(stderr=stderr, highlight=False)
    return terminal if terminal.is_terminal else Console(stderr=stderr, highlight=False, width=LOG_WIDTH)


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style=style)


def grid(table: tables.Table, left: int = 1) -> Table:
    """A table whose first columns are aligned left. A narrow terminal folds its cells, and cuts none."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    # A name that is folded cannot be copied into a command, so the other columns give way first.
    whole_names = max((len(row[0]) for row in table.rows), default=0) < 0.5 * console().width
    for index, title in enumerate(table.header):
        justify: JustifyMethod = "left" if index < left else "right"
        result.add_column(plain(title), justify=justify, overflow="fold", no_wrap=whole_names and not index)
    for row in table.rows:
        result.add_row(*map(plain, row))
    return result


def show(card: ClaimCard) -> None:
    terminal = console()
    if terminal.is_terminal:
        terminal.print(Group(*_parts(card)))
    else:
        print(as_text(card))


def as_text(card: ClaimCard) -> str:
    return rendered(_parts(card))


def rendered(parts: Iterable[RenderableType]) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=LOG_WIDTH, color_system=None, force_jupyter=False).print(Group(*parts))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _section(title: str, lines: Sequence[RenderableType]) -> Iterator[RenderableType]:
    if lines:
        yield Padding(plain(title, "bold"), (1, 0, 0, 0), expand=False)
        yield from (Padding(line, (0, 0, 0, 2), expand=False) for line in lines)


def _marked(pieces: Pieces) -> Text:
    """Brackets mark the change, since a log has no colours."""
    return Text.assemble("  ", *(plain(f"[{text}]", "bold") if differs else plain(text) for text, differs in pieces))


def _opening(page: FirstPage) -> Iterator[RenderableType]:
    yield plain(page.headline, "bold")
    yield plain(" ".join(page.answer))
    yield from _section("What was asked", [plain(" ".join(page.question))])
    changes: list[RenderableType] = [plain(" ".join(page.changes))]
    for caption, table in page.tables:
        changes += ["", plain(f"{caption}:"), grid(table, table.left)]
    yield from _section("How many decisions change, and for whom", changes)
    examples = []
    for example in page.examples:
        examples += [plain(example.title), *map(_marked, example.texts)]
    yield from _section(f"Examples. {page.examples_caption}", examples)
    yield from _section("What to do", [plain(" ".join(page.to_do))])
    yield from _section("What was not tested", [plain(f"- {line}") for line in page.not_tested])
    yield ""
    yield from (plain(f"{name}: {value}") for name, value in page.facts)


def _parts(card: ClaimCard) -> Iterator[RenderableType]:
    yield from _opening(first_page(card))
    yield ""
    yield Rule(style="dim")
    for section in evidence.sections(card):
        lines: list[RenderableType] = []
        for part in section.parts:
            lines.append(plain(part) if isinstance(part, str) else grid(part, part.left))
        if section.terms:
            lines.append(plain(section.terms, "dim"))
        yield from _section(section.title, lines)
