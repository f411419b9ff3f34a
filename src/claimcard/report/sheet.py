"""A result that is no card, laid out once for the terminal and for a page."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from claimcard.report import page, terminal
from claimcard.report.gallery import Panel
from claimcard.report.tables import Table


@dataclass(frozen=True)
class Sheet:
    """`lead` says what was found, and `limit` what it cannot show. Figures are drawn only when they are asked for."""

    title: str
    lead: str
    limit: str
    tables: Sequence[tuple[str, Table]]
    panels: Callable[[], Iterable[Panel]] = list
    notes: Sequence[str] = ()

    def page(self) -> str:
        return page.render("page.html", body="sheet.html", title=self.title, sheet=self)

    def fragment(self) -> str:
        return page.render("sheet.html", sheet=self)

    def text(self) -> str:
        grids = [
            part
            for title, table in self.tables
            for part in ("", terminal.plain(title), terminal.grid(table, table.left))
        ]
        closing = map(terminal.plain, (*self.notes, self.limit))
        return terminal.rendered([terminal.plain(self.title), terminal.plain(self.lead), *grids, "", *closing])
