"""A result that is no card, laid out once for the terminal and for a page."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from claimcard.card.screens import ShownPair
from claimcard.core.result import Panel
from claimcard.core.text import printable_lines
from claimcard.report import markdown, page, terminal
from claimcard.report.tables import Table


class Exhibit(NamedTuple):
    """Some examples under a heading. `captions` name the two versions of each."""

    heading: str
    text: str
    captions: Sequence[str]
    pairs: Sequence[ShownPair]


@dataclass(frozen=True)
class Sheet:
    """`lead` says what was found, and `limit` what it cannot show. Figures are drawn only when they are asked for."""

    title: str
    lead: str
    limit: str
    tables: Sequence[tuple[str, Table]]
    panels: Callable[[], Iterable[Panel]] = list
    notes: Sequence[str] = ()
    exhibits: Sequence[Exhibit] = ()  # Only a page has room for these.
    next_step: str = ""

    def page(self) -> str:
        return page.render("page.html", body="sheet.html", title=self.title, sheet=self)

    def fragment(self) -> str:
        return page.render("sheet.html", sheet=self)

    def markdown(self) -> str:
        parts = [f"## {markdown.escape(self.title)}\n", f"{markdown.escape(self.lead)}\n"]
        for title, table in self.tables:
            parts += [f"**{markdown.escape(title)}**\n", markdown.table(table)]
        for line in filter(None, (*self.notes, self.limit, self.next_step)):
            parts.append(f"{markdown.escape(line)}\n")
        return "\n".join(parts)

    def text(self) -> str:
        parts: list[Any] = [terminal.plain(self.title), terminal.plain(self.lead)]
        for title, table in self.tables:
            parts += ["", terminal.plain(title), terminal.grid(table, table.left)]
        closing = map(terminal.plain, (*self.notes, self.limit))
        text = terminal.rendered([*parts, "", *closing])
        # A command is not folded, so that it can be copied.
        return f"{text}\n\n{printable_lines(self.next_step)}" if self.next_step else text
