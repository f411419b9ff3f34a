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
    """The base class of results. `kind` identifies the type of result, and is the stem of its file names."""

    format: int = FORMAT
    kind: str

    # The function that builds the `Document`, as `module:function`. It is imported when the result is first shown.
    _described_by: ClassVar[str]

    def _document(self) -> Document:
        """Build the description that every output format renders."""
        return pkgutil.resolve_name(self._described_by)(self)

    def files(self) -> dict[str, bytes]:
        """Return the files that `save` writes.

        Returns:
            A mapping from file name to content.

        Examples:
            >>> found = cc.linear_probe(inputs, scanner)
            >>> sorted(found.files())
            ['decoding.html', 'decoding.json']
        """
        content = json.dumps({"format": self.format, "kind": self.kind} | self.model_dump(mode="json"), allow_nan=False)
        return {f"{self.kind}.json": content.encode(), f"{self.kind}.html": page(self._document())}

    def save(self, folder: str | PathLike[str]) -> None:
        """Write `<kind>.json` and `<kind>.html` atomically. `load_result` reads them back.

        Args:
            folder: The output folder. It is created if necessary.

        Raises:
            InputError: If the folder is not writable, another run is writing to it, or one of your files would be
                overwritten.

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
        # Saving a loaded result again retains its companion files, such as a screen's pairs.
        folder.extends = content_of(folder.path / f"{self.kind}.json") == files[f"{self.kind}.json"]
        folder.write(files)

    def figures(self) -> dict[str, "Figure"]:
        """Draw all of the result's figures.

        Returns:
            A mapping from name to matplotlib figure.

        Examples:
            >>> list(cc.compare(model, model, inputs).figures())
            ['map']
        """
        return {chart.name: chart.draw() for chart in self._document().charts()}

    def to_markdown(self) -> str:
        """Render the result as Markdown, for a model card or a pull request.

        Returns:
            Markdown, with any text from the data escaped.

        Examples:
            >>> print(cc.linear_probe(inputs, scanner).to_markdown())
            ## Can a probe decode the concept?...
        """
        return markdown(self._document())

    def details(self) -> str:
        """Return the full report as text. Printing a card, a screen or a repair shows only a summary.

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
    """A result that can also be a field of another record, as a probe's result is of a card.

    `format` and `kind` are written only when it is saved on its own, so they add no keys to the enclosing record. Each
    subclass declares its `kind` with `exclude=True`.
    """

    format: int = Field(default=FORMAT, exclude=True)

    def __iter__(self) -> Generator[tuple[str, Any], None, None]:
        for name, value in super().__iter__():
            if name not in ("format", "kind"):
                yield name, value
