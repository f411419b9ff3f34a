"""The card in a terminal. Every string goes in as `Text`, so users' text is never read as markup."""

import io
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, Group, JustifyMethod, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from claimcard.card.card import ClaimCard
from claimcard.card.evidence import Affected
from claimcard.core.text import printable
from claimcard.report import tables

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
    whole_names = max((len(row[0]) for row in table.rows), default=0) < 0.4 * console().width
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


def _examples(examples: Sequence[Affected]) -> list[Text]:
    lines = []
    for example in examples:
        lines += [plain(tables.affected_title(example)), *(plain(f"  {text}", "dim") for text in example.inputs)]
    return lines


def _parts(card: ClaimCard) -> Iterator[RenderableType]:
    yield plain(card.summary, "bold")
    yield Text.assemble("\nVerdict: ", (card.verdict.value, "bold"), plain(f" ({card.reason})."))
    yield from map(plain, [*tables.decision_lines(card), tables.effect_line(card)])
    if stakes := tables.stake_table(card):
        yield Padding(grid(stakes, stakes.left), (1, 0, 0, 0), expand=False)
    if group := card.found_group:
        yield from _section("A group that was not named", list(map(plain, tables.found_group_lines(group))))
    if card.sites:
        yield Padding(grid(tables.site_table(card), left=3), (1, 0), expand=False)
    yield from (plain(line, "dim") for line in tables.site_legend(card))
    if card.breakdown:
        yield from _section("By group", [grid(tables.breakdown_table(card), left=2)])
    if found := card.comparison:
        yield from _section(
            "Comparison",
            [
                plain(found.summary),
                grid(tables.comparison_table(found), left=2),
                *map(plain, tables.comparison_legend(found)),
            ],
        )
    if card.profile:
        patterns = [plain(f"{name.capitalize()}: {meaning}") for name, meaning in card.profile.patterns.items()]
        skipped = [plain(line, "dim") for line in [tables.skipped_line(card)] if line]
        findings = grid(tables.finding_table(card), left=3)
        yield from _section("Candidate", [plain(tables.candidate_line(card)), findings, *patterns, *skipped])
    ladder = [tables.ladder_line(card)] if card.ladder else []
    yield from _section("Claim", [plain(line) for line in (*ladder, card.sufficiency, card.claim)])
    yield from _section("Most affected", _examples(card.most_affected))
    yield from _section("Notes", [plain(note) for note in card.notes])
    yield from _section("Boundary", [plain(f"{name}: {value}") for name, value in tables.boundary_rows(card)])
    yield from _section("Next", [plain(card.action.reason), plain(card.next_step)])
