"""Redaction of the user's data from everything that a command prints, for `--no-examples`.

Any message may quote a row, so only text that is known to be safe is shown. A message is matched against the string
literals in claimcard's source: the literal text is kept, and interpolated values are hidden. Messages from other code
are hidden entirely.
"""

import ast
import ctypes
import io
import os
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from claimcard.core.errors import InputError, OutputError
from claimcard.core.user_code import CrashError, crash_report, with_location

HIDDEN = "[hidden]"
HINT = "Run without --no-examples to see the hidden text."
MIN_TEMPLATE_LETTERS = 10  # A shorter string literal could equal a cell in the user's data.

# A quoted string as `repr` writes it. A truncated one has no closing quote.
_QUOTATION = r"""(?:'(?:[^'\\]|\\.)*(?:'|$)|"(?:[^"\\]|\\.)*(?:"|$))"""
_QUOTED = re.compile(rf"(?<![\w'’]){_QUOTATION}")
_MINED = re.compile(rf"(?<=\bthe word ){_QUOTATION}|(?<=\bthe phrase ){_QUOTATION}")
_MINED_SLUG = re.compile(r"(\d-the-(?:word|phrase))-[a-z0-9-]+")
_CITED_ERROR = re.compile(r"\((_?[A-Za-z]\w*): (?:.*\)|.*)", re.DOTALL)
_PLACE = re.compile(r"\b(?:line|row|input|item) $", re.IGNORECASE)
_NUMBERED_PLACE = re.compile(r"(?:line|row|input|item) \d{1,7}", re.IGNORECASE)

_public: ContextVar[frozenset[str] | None] = ContextVar("public", default=None)
_real_stderr: ContextVar[TextIO | None] = ContextVar("real_stderr", default=None)


class RedactedError(InputError):
    """Bad input, with a message from which the data has been removed."""


def public_values() -> frozenset[str] | None:
    """Return the values that messages may show inside `examples_hidden`, or None outside it."""
    return _public.get()


def real_stderr() -> TextIO | None:
    """Return the real standard error inside `examples_hidden`, or None outside it."""
    return _real_stderr.get()


@contextmanager
def examples_hidden(public: Iterable[str] | None) -> Iterator[None]:
    """Discard what the block prints, and redact any exception that it raises.

    Args:
        public: Values that messages may show, such as the command's arguments. If None, nothing is hidden.
    """
    if public is None:
        yield
        return
    token = _public.set(frozenset(public))
    try:
        with _output_discarded():
            yield
    except (KeyboardInterrupt, RedactedError, CrashError):
        raise
    except OutputError as error:
        raise RedactedError(without_mined_phrases(str(error))) from None
    except InputError as error:
        raise RedactedError(_redacted_error_message(error)) from None
    except BaseException as error:
        raise CrashError(f"{HINT}\n{crash_report(error, redacted)}") from None
    finally:
        _public.reset(token)


def _redacted_error_message(error: InputError) -> str:
    message = redacted(str(error))
    cause = error.__cause__
    if cause is not None and not isinstance(cause, InputError):
        message += f" The cause is an error of type {type(cause).__name__}."
    message = with_location(error, message)
    if message == HIDDEN:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{HIDDEN} It was raised at {frame.filename}, line {frame.lineno}, in {frame.name}."
    return f"{message} {HINT}" if HIDDEN in message else message


class _Template(NamedTuple):
    """A string in claimcard's source: its literal pieces, and whether each gap between them is filled by a count."""

    pieces: tuple[str, ...]
    is_count: tuple[bool, ...]

    def gaps(self, message: str) -> list[str] | None:
        """Return the text in each gap and after the last piece, or None if the message does not match."""
        if not message.startswith(self.pieces[0]):
            return None
        start = len(self.pieces[0])
        texts = []
        for number, piece in enumerate(self.pieces[1:], start=2):
            # A value may contain a short piece, such as a full stop, so try to match the last piece at the end.
            is_at_end = number == len(self.pieces) and message[start:].endswith(piece)
            at = len(message) - len(piece) if is_at_end else message.find(piece, start)
            if at < 0:
                return None
            texts.append(message[start:at])
            start = at + len(piece)
        return [*texts, message[start:]]


def redacted(message: str, depth: int = 4) -> str:
    """Hide all but claimcard's own text, public values, counts and row numbers. A no-op outside `examples_hidden`."""
    public = _public.get()
    if public is None or not message.strip():
        return message
    if message in public or _NUMBERED_PLACE.fullmatch(message) or any(message == repr(value) for value in public):
        return without_mined_phrases(message)
    matches = ((candidate, gaps) for candidate in _templates() if (gaps := candidate.gaps(message)) is not None)
    # A template that starts with a gap can match unrelated messages, so it ranks last if text is left over.
    best = (
        min(matches, key=lambda match: not match[0].pieces[0] and bool(match[1][-1]), default=None) if depth else None
    )
    if best is None:
        return HIDDEN
    template, gaps = best
    shown = ""
    for piece, gap, is_count in zip(template.pieces, gaps, (*template.is_count, False), strict=True):
        is_number = re.fullmatch(r"[\d,.%]{1,9}", gap) and (is_count or _PLACE.search(piece))
        text = gap.lstrip(" ")
        shown += piece + (gap if is_number else gap.removesuffix(text) + redacted(text, depth - 1))
    return shown


@cache
def _templates() -> list[_Template]:
    """Return every string in claimcard's source that is too long to be mistaken for data, longest first."""
    templates = set()
    for file in Path(__file__).parent.parent.rglob("*.py"):
        nodes: list[ast.AST] = [ast.parse(file.read_bytes())]
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                templates.add(_Template((node.value,), ()))
            elif isinstance(node, ast.JoinedStr):
                templates.add(_template_of(node))
            else:
                nodes += ast.iter_child_nodes(node)
    texts = {each: "".join(each.pieces) for each in templates}
    distinctive = [
        each for each, text in texts.items() if sum(map(str.isalpha, text)) >= MIN_TEMPLATE_LETTERS and " " in text
    ]
    # A literal of one or two words is a label or a common phrase, which a cell could equal.
    distinctive = [each for each in distinctive if len(each.pieces) > 1 or len(texts[each].split()) > 2]
    return sorted(distinctive, key=lambda each: (-len(texts[each]), each))


def _template_of(node: ast.JoinedStr) -> _Template:
    pieces = [""]
    is_count = []
    for part in node.values:
        if isinstance(part, ast.FormattedValue):
            # A length, a constant such as a limit, or a number with thousands separators.
            is_count.append(bool(re.fullmatch(r"\{(len\(.*\)|[A-Z_]+|.*:,)\}", ast.unparse(part))))
            pieces.append("")
        elif isinstance(part, ast.Constant):
            pieces[-1] += str(part.value)
    return _Template(tuple(pieces), tuple(is_count))


def without_quotations(note: str, public: Collection[object] = ()) -> str:
    """Remove a stored note's quoted values, except the public ones, and the text of any error that it cites."""
    shown = set(map(repr, public))
    return _QUOTED.sub(lambda match: match[0] if match[0] in shown else HIDDEN, _CITED_ERROR.sub(r"(\1)", note))


def without_mined_phrases(name: str) -> str:
    """Hide a phrase that a screen mined from the data. It appears in the names of a suspect, its audit and its file."""
    return _MINED_SLUG.sub(r"\1", _MINED.sub(HIDDEN, name))


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to every string in nested lists and dicts, except the keys."""
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


class _DescriptorWriter(io.RawIOBase):
    """An unbuffered writer to a file descriptor, which ignores errors. Closing it leaves the descriptor open."""

    def __init__(self, number: int, discards: bool) -> None:
        self._number = number
        self._discards = discards
        self.was_used = False

    def write(self, content: Any) -> int:
        self.was_used |= bool(bytes(content).strip())
        if not self._discards:
            with suppress(OSError):
                os.write(self._number, content)
        return len(content)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._number

    def isatty(self) -> bool:
        return not self._discards and os.isatty(self._number)

    def as_text(self) -> TextIO:
        buffer: Any = self
        return io.TextIOWrapper(buffer, "utf-8", "backslashreplace", write_through=True)


@contextmanager
def _output_discarded() -> Iterator[None]:
    """Silence Python's streams and their file descriptors, which native code and child processes write to."""
    streams = [stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__) if stream]
    stderr = sys.stderr
    sinks = [_DescriptorWriter(number, discards=True) for number in (1, 2)]
    _flush(streams)
    with ExitStack() as stack:
        devnull = os.open(os.devnull, os.O_WRONLY)
        stack.callback(os.close, devnull)
        for descriptor in (1, 2):
            with suppress(OSError):  # The process may have started with this descriptor closed.
                saved = os.dup(descriptor)
                stack.callback(os.close, saved)
                stack.callback(os.dup2, saved, descriptor)
                os.dup2(devnull, descriptor)
                if descriptor == 2 and stderr and stderr.fileno() == 2:
                    stderr = _DescriptorWriter(saved, discards=False).as_text()
        stack.callback(_flush, streams)
        stack.callback(_real_stderr.reset, _real_stderr.set(stderr))
        stack.enter_context(redirect_stdout(sinks[0].as_text()))
        stack.enter_context(redirect_stderr(sinks[1].as_text()))
        try:
            yield
        finally:
            if stderr and any(sink.was_used for sink in sinks):
                print(f"The model or a library printed messages, which were discarded. {HINT}", file=stderr)


def _flush(streams: list[Any]) -> None:
    for stream in streams:
        with suppress(OSError, ValueError):
            stream.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)  # Flush C's stdio buffers, which would otherwise be written at exit.
