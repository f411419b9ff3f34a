"""A card, laid out for the terminal, for Markdown and for a page."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from claimcard.card.card import ClaimCard
from claimcard.core.result import Panel
from claimcard.report import gallery, markdown, page, terminal
from claimcard.report.signing.first_page import first_page
from claimcard.report.terms import Explainer


@dataclass(frozen=True)
class CardDisplay:
    card: ClaimCard

    def text(self) -> str:
        return terminal.as_text(self.card)

    def markdown(self) -> str:
        return markdown.card_text(self.card)

    def fragment(self) -> str:
        """The card alone, with its own style, for a notebook."""
        return page.render("card.html", **self._values())

    def page(self) -> str:
        title = f"{self.card.concept}: {self.card.verdict.value}"
        return page.render("page.html", body="card.html", title=title, **self._values())

    def panels(self) -> Iterable[Panel]:
        return gallery.panels(self.card)

    def _values(self) -> dict[str, Any]:
        panels = {panel.name: panel for panel in self.panels()}
        return {"card": self.card, "first": first_page(self.card), "panels": panels, "explainer": Explainer()}
