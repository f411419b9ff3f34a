"""The files that tell a CI server how a run ended.

A run that is killed can write nothing, so they say "no result" from its first moment until it has one.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from claimcard.core.errors import InputError, OutputError
from claimcard.core.files import is_file, locked, replace_file, write_errors
from claimcard.core.output_folder import SECONDS_FOR_A_SHARED_FOLDER
from claimcard.core.user_code import crash_report, with_place
from claimcard.workflows.gate.outcomes import Outcome

UNFINISHED = "The run began and has not finished. It is still running, or it was killed."
_OUR_JUNIT = re.compile(rb'<\?xml[^>]*>\s*<testsuites [^>]*name="claimcard"')
# A link definition, which Markdown does not show. It holds the digest of the text above it.
_DIGEST_LINE = b"\n[claimcard-1]: #%s\n"


class CiFiles:
    """A JUnit file and a Markdown summary, either of which may not have been asked for.

    Args:
        name: The suite's or the audit's name.
        source: The suite's file or the audit's data, as `identity_of` gives it.
    """

    def __init__(self, name: str, source: str, junit: Path | None, markdown: Path | None) -> None:
        self.name = name
        self._source = source
        self._junit = junit
        self._markdown = markdown
        self._expected = {name: ""}
        self._appended = b""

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
        if not (self._junit or self._markdown):
            return
        from claimcard.report.markdown import junit_xml, markdown
        from claimcard.workflows.gate.outcomes import run_summary

        document = run_summary(outcomes)
        # One file that cannot be written must not leave an earlier pass in the other.
        try:
            if self._junit:
                _replace(self._junit, junit_xml(document, self.name, self._source), _is_our_junit)
        finally:
            if self._markdown:
                summary = markdown(document).encode()
                if _is_a_step_summary(self._markdown):
                    self._append(self._markdown, summary)
                else:
                    _replace(self._markdown, _with_digest(summary), _is_our_summary)

    def _append(self, path: Path, summary: bytes) -> None:
        """Add this run's section after whatever is there, in place of the section that it added before."""
        target = Path(os.path.realpath(path))
        lock = target.with_name(f".claimcard-{target.name}.lock")
        with write_errors(target.parent), locked(lock, SECONDS_FOR_A_SHARED_FOLDER):
            text = _existing(path)
            if self._appended and self._appended in text:
                before, _, after = text.rpartition(self._appended)
            else:
                before, after = text and text.removesuffix(b"\n") + b"\n\n", b""
            section = summary + b"\n"  # A table ends only at a blank line.
            replace_file(target, before + section + after)
            self._appended = section

    def _write_errors(self, reason: str) -> None:
        self.write([Outcome(name, "error", expected, reason=reason) for name, expected in self._expected.items()])


def identity_of(path: Path) -> str:
    """A file's path from the root of its Git repository, which is the same in every checkout. Elsewhere, the whole."""
    whole = Path(os.path.abspath(path))  # noqa: PTH100
    root = next((folder for folder in whole.parents if os.path.lexists(folder / ".git")), None)
    return (whole.relative_to(root) if root else whole).as_posix()


def _cause(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "The run was interrupted. The same command resumes it."
    return with_place(error) if isinstance(error, InputError) else crash_report(error)


def _is_a_step_summary(path: Path) -> bool:
    """GitHub's own name for the file tells it too, where the variable was not passed on to a container."""
    named = os.environ.get("GITHUB_STEP_SUMMARY")
    is_named = bool(named) and os.path.realpath(path) == os.path.realpath(named or "")
    return is_named or (path.name.startswith("step_summary_") and not path.suffix)


def _with_digest(summary: bytes) -> bytes:
    return summary + _DIGEST_LINE % hashlib.sha256(summary).hexdigest()[:16].encode()


def _is_our_summary(content: bytes) -> bool:
    """Earlier releases wrote no digest."""
    from claimcard.workflows.gate.outcomes import TITLE_START

    content = content.replace(b"\r\n", b"\n")
    summary, has_digest, _ = content.partition(_DIGEST_LINE.partition(b"%")[0])
    return content.startswith(f"## {TITLE_START}".encode()) and (not has_digest or content == _with_digest(summary))


def _is_our_junit(content: bytes) -> bool:
    return bool(_OUR_JUNIT.match(content))


def _replace(path: Path, content: bytes, is_ours: Callable[[bytes], bool]) -> None:
    """A flag whose file was left out takes the next argument, which may be the user's data. That is never replaced."""
    target = Path(os.path.realpath(path))
    with write_errors(target.parent):
        earlier = _existing(path)
    if earlier and not is_ours(earlier):
        raise OutputError(
            f"{str(path)!r} holds something else, or was edited, and was left as it is. Move or delete it, or name "
            "another file."
        )
    try:
        replace_file(target, content)
    except OutputError:
        # An earlier pass must not stand for this run. Removing it needs no space.
        with suppress(OSError):
            target.unlink()
        raise


def _existing(path: Path) -> bytes:
    if not os.path.lexists(os.path.realpath(path)):
        return b""
    if not is_file(path):
        raise OutputError(f"Cannot write {str(path)!r}: it is not a plain file. Name a file.")
    return path.read_bytes()
