"""Errors that the user can fix, and helpers for building messages that are safe to print."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from numbers import Integral
from types import ModuleType
from typing import Any, NoReturn

TORCH_EXTRA = ("torch", "transformers", "accelerate", "huggingface_hub", "tokenizers", "psutil")
# Control characters, bidirectional overrides, lone surrogates, and two code points that XML forbids.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class ModelError(InputError, RuntimeError):
    """The model raised an error on its inputs."""


class TooFewExamplesError(InputError):
    """There are too few examples for a confidence interval."""


class NoisyModelError(InputError):
    """A network gives different outputs for the same input, so only its outputs can be audited."""

    def __init__(self, *message: str) -> None:
        """`message` is ignored. It is accepted so that an error from a worker can be unpickled."""
        super().__init__(
            "The model gives different outputs for the same input, even in evaluation mode. Disable its randomness. "
            "For example, F.dropout needs training=self.training."
        )


class UnavailableError(InputError):
    """A server cannot be called, whatever the inputs: it is down, refuses access, or the call budget is spent."""


class OutputError(InputError):
    """A result cannot be written to its destination. The message names files, and never quotes the data."""


class MissingExtraError(InputError):
    """An optional dependency is not installed."""

    @classmethod
    def of(cls, name: str, cause: ImportError) -> "MissingExtraError":
        return cls(f'This needs the {name} extra ({first_line(cause)}). Run: pip install "claimcard[{name}]"')


class Unavailable:
    """A placeholder for a public function or class whose extra is missing, so that `import *` and `help` work.

    Calling it, or any of its methods, raises `MissingExtraError`.
    """

    def __init__(self, name: str, error: MissingExtraError) -> None:
        self.__name__ = name
        self.__doc__ = str(error)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise MissingExtraError(self.__doc__)

    def __getattr__(self, name: str) -> "Unavailable":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __repr__(self) -> str:
        return f"<claimcard.{self.__name__}: {self.__doc__}>"


def listing(items: Iterable[object], most: int = 8) -> str:
    """Quote the first few items, and count the rest."""
    shown = [repr(item) for item in items]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known names closest to a mistyped one."""
    names = list(known)
    close = get_close_matches(name, names, n=3)
    return f"Did you mean {listing(close)}?" if close else f"There are: {listing(names)}."


def first_line(error: BaseException) -> str:
    """Summarise an exception as its type and the first line of its message."""
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}".rstrip(". ")


def check_at_least(minimum: int, **counts: object) -> None:
    """Raise an error unless every keyword argument is an integer of at least `minimum`."""
    for name, value in counts.items():
        if not isinstance(value, Integral) or int(value) < minimum:
            raise InputError(f"{name} is {value!r}. Give an integer, {minimum} or more.")


def import_extra(module: str, name: str) -> ModuleType:
    """Import an optional dependency, or raise an error that says how to install the extra `name`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError.of(name, error) from error


@contextmanager
def torch_required() -> Iterator[None]:
    """Turn a failed import of a package in the `torch` extra into an error that says how to install the extra."""
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] not in TORCH_EXTRA:
            raise
        raise MissingExtraError.of("torch", error) from error


def invalid_option_error(error: Any, where: str, known: Iterable[str]) -> InputError:
    """Convert a pydantic `ValidationError` in a user's options to an `InputError`."""
    detail = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    if isinstance(original := detail.get("ctx", {}).get("error"), InputError):
        return original
    key = str(detail["loc"][0])
    remedy = suggestion(key, known) if detail["type"] == "extra_forbidden" else f"Give {key!r} a valid value."
    return InputError(f"In {where}, {key!r} is invalid: {detail['msg']}. {remedy}")


def printable(text: str) -> str:
    """Escape control characters, so that user text cannot control a terminal or reorder a line."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_lines(text: str) -> str:
    """Like `printable`, but preserve line breaks and tabs."""
    return _UNSAFE.sub(lambda match: match[0] if match[0] in "\n\t" else printable(match[0]), text)
