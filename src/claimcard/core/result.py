"""The base of every result that is not a card: plain data that can be printed, drawn, saved and read back."""

import json
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from claimcard.core.files import write_files
from claimcard.core.record import Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from claimcard.report.sheet import Sheet

FORMAT = 1


class Result(Record):
    """`kind` names the result, and its files."""

    format: int = FORMAT
    kind: str

    def _sheet(self) -> "Sheet":
        from claimcard.report.results import sheet_of

        return sheet_of(self)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write `<kind>.json` and `<kind>.html` in the folder: both, or neither."""
        text, page = json.dumps(self.model_dump(mode="json"), allow_nan=False), self._sheet().page()
        write_files(
            Path(folder), {f"{self.kind}.json": text.encode(), f"{self.kind}.html": page.encode(errors="replace")}
        )

    def figures(self) -> dict[str, "Figure"]:
        """The page's figures, as matplotlib figures, by name."""
        return {panel.name: panel.figure for panel in self._sheet().panels()}

    def __str__(self) -> str:
        return self._sheet().text()

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._sheet().fragment()
