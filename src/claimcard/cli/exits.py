"""Exit statuses and error output. Only a finished command exits with 0 or 1, which CI treats as a verdict."""

import errno
import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

import typer

from claimcard.core.errors import InputError, printable, torch_required
from claimcard.core.user_code import crash_report, with_location

DONE, GATE_FAILED, BAD_INPUT, CRASHED, INTERRUPTED = 0, 1, 2, 3, 130


class GateFailed(Exception):
    """The result was saved, but its verdict fails the gate, or the repair is not certified."""


def with_exit_status(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that every way of ending it maps to the right exit status.

    With typer's own handling, a model's `sys.exit()` would exit with 0, and an `EOFError` with 1.
    """

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            status = _run_command(command, arguments)
        except BaseException as error:
            status = report_error(error)
        raise typer.Exit(status)

    return run


def _run_command(command: Callable[..., None], arguments: dict[str, Any]) -> int:
    status = DONE
    try:
        with torch_required():
            command(**arguments)
    except GateFailed:
        status = GATE_FAILED
    print(end="", flush=True)  # Flush here, so that a write error can still be reported.
    return status


def report_error(error: BaseException) -> int:
    """Print the error that stopped the command, and return its exit status."""
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    # If the message cannot be written, the status must still be right.
    with suppress(Exception):
        message = f"Error: {printable(with_location(error))}" if isinstance(error, InputError) else crash_report(error)
        print(message, file=sys.stderr)
    return BAD_INPUT if isinstance(error, InputError) else CRASHED


class _PipeSafeStream:
    """Wraps stdout or stderr. If the reader closes the pipe, as `head` does, later output is dropped."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._until_closed():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._until_closed():
            self._stream.flush()

    @contextmanager
    def _until_closed(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python flushes again at exit, and a second failure would override the exit status.
            with suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())
            # Windows reports a closed pipe as EINVAL.
            if not (isinstance(error, BrokenPipeError) or error.errno == errno.EINVAL):
                raise InputError(f"Cannot write the output: {error.strerror}. Redirect it elsewhere.") from error


@contextmanager
def pipe_safe_output() -> Iterator[None]:
    """Within the block, a closed pipe or an unencodable character does not stop the command."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    # A stream is None if the program was started without it.
    output: Any = sys.stdout and _PipeSafeStream(sys.stdout)
    errors: Any = sys.stderr and _PipeSafeStream(sys.stderr)
    with redirect_stdout(output), redirect_stderr(errors):
        try:
            yield
        finally:
            for stream in filter(None, (output, errors)):
                with suppress(OSError, ValueError):
                    stream.flush()
