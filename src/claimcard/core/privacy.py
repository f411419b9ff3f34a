"""Keeping the user's data out of all that a command prints, for `--no-examples`.

Any message may quote a row, so nothing is shown unless it is known to be safe. A message keeps the words that stand in
claimcard's own source, and the values that were put into it are hidden. Other code's messages are hidden whole.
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
from claimcard.core.user_code import CrashError, crash_report, with_place

HIDDEN = "[hidden]"
HINT = "Run without --no-examples to see the hidden text."
FEWEST_LETTERS = 10  # A shorter string of ours could also be a cell of the user's.

# A quotation as `repr` writes it. One that was cut short has no closing mark.
_QUOTATION = r"""(?:'(?:[^'\\]|\\.)*(?:'|$)|"(?:[^"\\]|\\.)*(?:"|$))"""
_QUOTED = re.compile(rf"(?<![\w'’]){_QUOTATION}")
_MINED = re.compile(rf"(?<=\bthe word ){_QUOTATION}|(?<=\bthe phrase ){_QUOTATION}")
_MINED_SLUG = re.compile(r"(\d-the-(?:word|phrase))-[a-z0-9-]+")
_CITED_ERROR = re.compile(r"\((_?[A-Za-z]\w*): (?:.*\)|.*)", re.DOTALL)
_PLACE = re.compile(r"\b(?:line|row|input|item) $", re.IGNORECASE)
_NUMBERED_PLACE = re.compile(r"(?:line|row|input|item) \d{1,7}", re.IGNORECASE)

_public: ContextVar[frozenset[str] | None] = ContextVar("public", default=None)
_own_errors: ContextVar[TextIO | None] = ContextVar("own_errors", default=None)


class RedactedError(InputError):
    """Bad input, with a message from which the data has been removed."""


def public_values() -> frozenset[str] | None:
    """Inside `examples_hidden`, what messages may still name. None elsewhere."""
    return _public.get()


def own_errors() -> TextIO | None:
    """Inside `examples_hidden`, the real standard error. None elsewhere."""
    return _own_errors.get()


@contextmanager
def examples_hidden(public: Iterable[str] | None) -> Iterator[None]:
    """Discard what the block prints, and remove the data from any error that leaves it.

    Args:
        public: What messages may name, such as the arguments of the command. With None, the block runs as usual.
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
        raise RedactedError(_error_outline(error)) from None
    except BaseException as error:
        raise CrashError(f"{HINT}\n{crash_report(error, redacted)}") from None
    finally:
        _public.reset(token)


def _error_outline(error: InputError) -> str:
    message = redacted(str(error))
    cause = error.__cause__
    if cause is not None and not isinstance(cause, InputError):
        message += f" The cause is an error of type {type(cause).__name__}."
    message = with_place(error, message)
    if message == HIDDEN:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{HIDDEN} It was raised at {frame.filename}, line {frame.lineno}, in {frame.name}."
    return f"{message} {HINT}" if HIDDEN in message else message


class _Template(NamedTuple):
    """The fixed pieces of a string in our source, and for each gap between them whether it holds a count."""

    pieces: tuple[str, ...]
    is_count: tuple[bool, ...]

    def gaps(self, message: str) -> list[str] | None:
        """What stands in each gap, and then what follows the last piece. None if the message has another form."""
        if not message.startswith(self.pieces[0]):
            return None
        start = len(self.pieces[0])
        found = []
        for number, piece in enumerate(self.pieces[1:], start=2):
            # A value may hold a short piece, such as a full stop, so the last piece is taken from the end if it can be.
            is_at_end = number == len(self.pieces) and message[start:].endswith(piece)
            at = len(message) - len(piece) if is_at_end else message.find(piece, start)
            if at < 0:
                return None
            found.append(message[start:at])
            start = at + len(piece)
        return [*found, message[start:]]


def redacted(message: str, depth: int = 4) -> str:
    """The message with only our own words, public values, counts and row numbers left. Unchanged outside the block."""
    public = _public.get()
    if public is None or not message.strip():
        return message
    if message in public or _NUMBERED_PLACE.fullmatch(message) or any(message == repr(value) for value in public):
        return without_mined_phrases(message)
    matches = ((each, gaps) for each in _templates() if (gaps := each.gaps(message)) is not None)
    # A template that starts with a gap also fits any message that only ends with its words.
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
    """Every string in our source that is long enough to be ours alone, the longest first."""
    found = set()
    for file in Path(__file__).parent.parent.rglob("*.py"):
        nodes: list[ast.AST] = [ast.parse(file.read_bytes())]
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                found.add(_Template((node.value,), ()))
            elif isinstance(node, ast.JoinedStr):
                found.add(_template_of(node))
            else:
                nodes += ast.iter_child_nodes(node)
    texts = {each: "".join(each.pieces) for each in found}
    ours = [each for each, text in texts.items() if sum(map(str.isalpha, text)) >= FEWEST_LETTERS and " " in text]
    # A single piece without a full stop or a bracket is a label or a stock phrase, which a cell could equal.
    ours = [each for each in ours if len(each.pieces) > 1 or len(texts[each].split()) > 2]
    return sorted(ours, key=lambda each: (-len(texts[each]), each))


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
    """A stored note without its quoted values, except the public ones, and without the text of any error it cites."""
    shown = set(map(repr, public))
    return _QUOTED.sub(lambda found: found[0] if found[0] in shown else HIDDEN, _CITED_ERROR.sub(r"(\1)", note))


def without_mined_phrases(name: str) -> str:
    """A screen names a suspect, its audit and its file after the phrase that it mined."""
    return _MINED_SLUG.sub(r"\1", _MINED.sub(HIDDEN, name))


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Nested lists and dicts, with every string changed. Keys stay."""
    if isinstance(value, dict):
        return {key: with_texts(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [with_texts(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


class _Descriptor(io.RawIOBase):
    """Unbuffered output that never fails. Closing it leaves the descriptor open."""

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
    """Python's streams and the descriptors under them, which native code and child processes write to."""
    streams = [stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__) if stream]
    own = sys.stderr
    sinks = [_Descriptor(number, discards=True) for number in (1, 2)]
    _flush(streams)
    with ExitStack() as stack:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        stack.callback(os.close, nowhere)
        for descriptor in (1, 2):
            with suppress(OSError):  # A program may be started without one of them.
                saved = os.dup(descriptor)
                stack.callback(os.close, saved)
                stack.callback(os.dup2, saved, descriptor)
                os.dup2(nowhere, descriptor)
                if descriptor == 2 and own and own.fileno() == 2:
                    own = _Descriptor(saved, discards=False).as_text()
        stack.callback(_flush, streams)
        stack.callback(_own_errors.reset, _own_errors.set(own))
        stack.enter_context(redirect_stdout(sinks[0].as_text()))
        stack.enter_context(redirect_stderr(sinks[1].as_text()))
        try:
            yield
        finally:
            if own and any(sink.was_used for sink in sinks):
                print(f"The model or a library printed messages, which were discarded. {HINT}", file=own)


def _flush(streams: list[Any]) -> None:
    for stream in streams:
        with suppress(OSError, ValueError):
            stream.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)  # C's own buffers, which would otherwise be written when the process exits.
