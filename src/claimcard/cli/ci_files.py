"""The JUnit and Markdown files that report a run's outcome to a CI server.

A killed run cannot write anything, so the files report an unfinished run from the start until there is a result.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from claimcard.core.errors import InputError, OutputError
from claimcard.core.files import is_file, locked, replace_file, write_errors
from claimcard.core.output_folder import SHARED_LOCK_WAIT_SECONDS
from claimcard.core.user_code import crash_report, with_location
from claimcard.report.document import Document
from claimcard.report.markdown import junit_xml, markdown
from claimcard.workflows.gate.outcomes import TITLE_PREFIX, Outcome, run_summary

UNFINISHED = "The run has started but not finished. It is still running, or it was killed."
_CLAIMCARD_JUNIT = re.compile(rb'<\?xml[^>]*>\s*<testsuites [^>]*name="claimcard"')
# A link definition, which Markdown does not render. It holds the digest of the text above it.
_DIGEST_LINE = b"\n[claimcard-1]: #%s\n"


class CiFiles:
    """A JUnit file and a Markdown summary, both optional.

    Args:
        name: The name of the suite or the audit.
        source: The suite's file or the audit's data, as returned by `repository_path`.
    """

    def __init__(self, name: str, source: str, junit: Path | None, markdown: Path | None) -> None:
        self.name = name
        self._source = source
        self._junit = junit
        self._markdown = markdown
        self._expected = {name: ""}
        self._appended = b""

    def expect(self, audits: dict[str, str]) -> None:
        """Record the names of the run's audits, each with the verdicts that pass."""
        self._expected = audits
        self._write_errors(UNFINISHED)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Report any exception in the block as an error in every audit, because none of them is then saved."""
        try:
            if self._junit and self._markdown and os.path.realpath(self._junit) == os.path.realpath(self._markdown):
                raise InputError("--junit and --markdown name the same file. Use two different files.")
            self._write_errors(UNFINISHED)
            yield
        except BaseException as error:
            with suppress(InputError):  # The first error is the one to report.
                self._write_errors(_describe_error(error))
            raise

    def write(self, outcomes: Sequence[Outcome]) -> None:
        if self._junit or self._markdown:
            self.write_document(run_summary(outcomes))

    def write_document(self, document: Document) -> None:
        # A failure to write one file must not leave a stale pass in the other.
        try:
            if self._junit:
                _replace(self._junit, junit_xml(document, self.name, self._source), _is_claimcard_junit)
        finally:
            if self._markdown:
                summary = markdown(document).encode()
                if _is_a_step_summary(self._markdown):
                    self._append(self._markdown, summary)
                else:
                    _replace(self._markdown, _with_digest(summary), _is_claimcard_summary)

    def _append(self, path: Path, summary: bytes) -> None:
        """Append this run's section to the file, or replace the section that this run added earlier."""
        target = Path(os.path.realpath(path))
        lock = target.with_name(f".claimcard-{target.name}.lock")
        with write_errors(target.parent), locked(lock, SHARED_LOCK_WAIT_SECONDS):
            text = _read_existing(path)
            if self._appended and self._appended in text:
                before, _, after = text.rpartition(self._appended)
            else:
                before, after = text and text.removesuffix(b"\n") + b"\n\n", b""
            section = summary + b"\n"  # A table ends only at a blank line.
            replace_file(target, before + section + after)
            self._appended = section

    def _write_errors(self, reason: str) -> None:
        self.write([Outcome(name, "error", expected, reason=reason) for name, expected in self._expected.items()])


def repository_path(path: Path) -> str:
    """Return the path within its Git repository, which is the same in every checkout, or else the absolute path."""
    absolute = Path(os.path.abspath(path))  # noqa: PTH100
    root = next((folder for folder in absolute.parents if os.path.lexists(folder / ".git")), None)
    return (absolute.relative_to(root) if root else absolute).as_posix()


def _describe_error(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "The run was interrupted. Run the same command again to resume."
    return with_location(error) if isinstance(error, InputError) else crash_report(error)


def _is_a_step_summary(path: Path) -> bool:
    """Detect GitHub's step summary by its variable, or by its file name if a container does not get the variable."""
    named = os.environ.get("GITHUB_STEP_SUMMARY")
    is_named = bool(named) and os.path.realpath(path) == os.path.realpath(named or "")
    return is_named or (path.name.startswith("step_summary_") and not path.suffix)


def _with_digest(summary: bytes) -> bytes:
    return summary + _DIGEST_LINE % hashlib.sha256(summary).hexdigest()[:16].encode()


def _is_claimcard_summary(content: bytes) -> bool:
    """Return whether claimcard wrote this summary, unedited. Earlier releases wrote no digest."""
    content = content.replace(b"\r\n", b"\n")
    summary, has_digest, _ = content.partition(_DIGEST_LINE.partition(b"%")[0])
    return content.startswith(f"## {TITLE_PREFIX}".encode()) and (not has_digest or content == _with_digest(summary))


def _is_claimcard_junit(content: bytes) -> bool:
    return bool(_CLAIMCARD_JUNIT.match(content))


def _replace(path: Path, content: bytes, is_replaceable: Callable[[bytes], bool]) -> None:
    """Write the file, unless it exists with content that claimcard did not write.

    A flag whose value was omitted consumes the next argument, which may be the user's data.
    """
    target = Path(os.path.realpath(path))
    with write_errors(target.parent):
        earlier = _read_existing(path)
    if earlier and not is_replaceable(earlier):
        raise OutputError(
            f"{str(path)!r} was edited or is not claimcard's, so it was not overwritten. Move or delete it, or name "
            "another file."
        )
    try:
        replace_file(target, content)
    except OutputError:
        # A stale pass must not be mistaken for this run's result. Deleting it works even on a full disk.
        with suppress(OSError):
            target.unlink()
        raise


def _read_existing(path: Path) -> bytes:
    if not os.path.lexists(os.path.realpath(path)):
        return b""
    if not is_file(path):
        raise OutputError(f"Cannot write {str(path)!r}: it is not a regular file. Choose another path.")
    return path.read_bytes()
