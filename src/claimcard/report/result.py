"""The base class of every result: plain data that can be printed, drawn, saved and read back."""

import json
import pkgutil
from collections.abc import Generator
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from claimcard.core.files import content_of
from claimcard.core.output_folder import Kind, OutputFolder, output_folder, report_kind
from claimcard.core.record import Record
from claimcard.report import terminal
from claimcard.report.document import Document
from claimcard.report.html import fragment, page
from claimcard.report.markdown import markdown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1


class Result(Record):
    """`kind` names the result, and its files."""

    format: int = FORMAT
    kind: str

    # The function that describes the result, as `module:function`. It is imported when the result is first shown.
    _described_by: ClassVar[str]

    def _document(self) -> Document:
        """The result's one description, which every format renders."""
        return pkgutil.resolve_name(self._described_by)(self)

    def files(self) -> dict[str, bytes]:
        """What `save` writes.

        Returns:
            Each file's content, by its name.

        Examples:
            >>> found = cc.linear_probe(inputs, scanner)
            >>> sorted(found.files())
            ['decoding.html', 'decoding.json']
        """
        content = json.dumps({"format": self.format, "kind": self.kind} | self.model_dump(mode="json"), allow_nan=False)
        return {f"{self.kind}.json": content.encode(), f"{self.kind}.html": page(self._document())}

    def save(self, folder: str | PathLike[str]) -> None:
        """Write `<kind>.json` and `<kind>.html`: both, or neither. `load_result` reads it back.

        Args:
            folder: Where they go. It is made if need be.

        Raises:
            InputError: If the folder cannot be written to, another run is writing to it, or a file of yours is in
                the way.

        Examples:
            >>> found = cc.linear_probe(inputs, scanner)
            >>> found.save("out")
            >>> cc.load_result("out") == found
            True
        """
        with output_folder(Path(folder), self._folder_kind()) as output:
            self._stage(output)
            output.publish()

    def _folder_kind(self) -> Kind:
        return report_kind(self.kind)

    def _stage(self, folder: OutputFolder) -> None:
        files = self.files()
        # A result that was read back and is saved again keeps the files beside it, such as a screen's pairs.
        folder.extends = content_of(folder.path / f"{self.kind}.json") == files[f"{self.kind}.json"]
        folder.write(files)

    def figures(self) -> dict[str, "Figure"]:
        """Draw all of the result's figures.

        Returns:
            Each as a matplotlib figure, by its name.

        Examples:
            >>> list(cc.compare(model, model, inputs).figures())
            ['map']
        """
        return {chart.name: chart.draw() for chart in self._document().charts()}

    def to_markdown(self) -> str:
        """The result for a model card or a pull request.

        Returns:
            Markdown, in which the users' own text stays text.

        Examples:
            >>> print(cc.linear_probe(inputs, scanner).to_markdown())
            ## Can a probe read the concept?...
        """
        return markdown(self._document())

    def details(self) -> str:
        """The whole report as text. Printing a card, a screen or a repair gives only a summary.

        Returns:
            The first page and all the evidence.

        Examples:
            >>> "The evidence" in cc.audit(model, examples).details()
            True
        """
        return terminal.text(self._document(), details=True)

    def __str__(self) -> str:
        return terminal.text(self._document())

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return fragment(self._document())


class NestedResult(Result):
    """A result that other records hold too, as a card holds a probe's.

    It has `format` and `kind` only in a file of its own, so it adds no key to what holds it. Each subclass declares
    its `kind` with `exclude=True`.
    """

    format: int = Field(default=FORMAT, exclude=True)

    def __iter__(self) -> Generator[tuple[str, Any], None, None]:
        for name, value in super().__iter__():
            if name not in ("format", "kind"):
                yield name, value
