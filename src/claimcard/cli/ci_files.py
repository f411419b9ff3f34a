"""The files that tell a CI server how a run ended.

A run that is killed can write nothing, so they say "no result" from its first moment until it has one.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from claimcard.core.blame import crash_report, with_place
from claimcard.core.errors import InputError
from claimcard.core.files import is_file, write_files
from claimcard.gate.outcomes import Outcome

UNFINISHED = "The run began and has not finished. It is still running, or it was killed."


class CiFiles:
    """A JUnit file and a Markdown summary, either of which may not have been asked for."""

    def __init__(self, name: str, junit: Path | None, markdown: Path | None) -> None:
        self.name = name
        self._junit = junit
        self._markdown = markdown
        self._expected = {name: ""}

    def expect(self, audits: dict[str, str]) -> None:
        """Name the run's audits once they are known, each with the verdicts that pass."""
        self._expected = audits
        self._write_errors(UNFINISHED)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Whatever stops the block is written as the error of every audit, since none of them is then saved."""
        try:
            if self._junit and self._markdown and os.path.realpath(self._junit) == os.path.realpath(self._markdown):
                raise InputError("--junit and --markdown name the same file. Give each its own.")
            self._write_errors(UNFINISHED)
            yield
        except BaseException as error:
            with suppress(InputError):  # The first error is the one to report.
                self._write_errors(_cause(error))
            raise

    def write(self, outcomes: Sequence[Outcome]) -> None:
        # One file that cannot be written must not leave an earlier pass in the other.
        try:
            if self._junit:
                from claimcard.report.junit import junit_xml

                _replace(self._junit, junit_xml(self.name, outcomes), ".xml", b"<?xml")
        finally:
            if self._markdown:
                from claimcard.report.run_summary import OPENING, summary_markdown

                _replace(self._markdown, summary_markdown(outcomes).encode(), ".md", OPENING.encode())

    def _write_errors(self, reason: str) -> None:
        self.write([Outcome(name, "error", expected, reason=reason) for name, expected in self._expected.items()])


def _cause(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "The run was interrupted. The same command resumes it."
    return with_place(error) if isinstance(error, InputError) else crash_report(error)


def _replace(path: Path, content: bytes, suffix: str, opening: bytes) -> None:
    """A flag whose file was left out takes the next argument, which may be the user's data. That is never replaced."""
    target = Path(os.path.realpath(path))
    if os.path.lexists(target):
        if not is_file(target):
            raise InputError(f"Cannot write {str(path)!r}: it is not a plain file. Name a {suffix} file.")
        if path.suffix.lower() != suffix and _start(target, len(opening)) not in (b"", opening):
            raise InputError(f"{str(path)!r} holds something else, and was left as it is. Name a {suffix} file.")
    write_files(target.parent, {target.name: content})


def _start(file: Path, length: int) -> bytes | None:
    with suppress(OSError), file.open("rb") as opened:
        return opened.read(length)
    return None
