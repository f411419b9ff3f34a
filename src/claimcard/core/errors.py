"""Errors that the user can mend, and helpers for wording them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from numbers import Integral
from types import ModuleType
from typing import Any, NoReturn

TORCH_EXTRA = ("torch", "transformers", "accelerate", "huggingface_hub", "tokenizers", "psutil")


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class ModelError(InputError, RuntimeError):
    """The model itself failed on the inputs that it was given."""


class TooFewExamplesError(InputError):
    """The examples are too few for an interval."""


class NoisyModelError(InputError):
    """A network gives different outputs for the same input, so only its outputs can be audited."""

    def __init__(self, *message: str) -> None:
        """A worker's error is rebuilt from its message, which is always this one."""
        super().__init__(
            "The model gives different outputs for the same input, even in evaluation mode. "
            "Turn its randomness off: F.dropout, for one, needs training=self.training."
        )


class OutputError(InputError):
    """A result cannot be written where it should go. The message names files, and never quotes the data."""


class MissingExtraError(InputError):
    """An optional dependency is not installed."""

    @classmethod
    def of(cls, name: str, cause: ImportError) -> "MissingExtraError":
        return cls(f'This needs the {name} extra ({first_line(cause)}). Run: pip install "claimcard[{name}]"')


class Unavailable:
    """Stands for a public function or class whose extra is missing, so that `import *` and `help` still work.

    Calling it, or a method of it, raises the error.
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
    """A sentence that offers the known names closest to a mistyped one."""
    names = list(known)
    close = get_close_matches(name, names, n=3)
    return f"Did you mean {listing(close)}?" if close else f"There are: {listing(names)}."


def first_line(error: BaseException) -> str:
    """The gist of another library's exception."""
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}".rstrip(". ")


def at_least(least: int, **counts: object) -> None:
    """Refuse arguments that are not whole numbers of this size."""
    for name, value in counts.items():
        if not isinstance(value, Integral) or int(value) < least:
            raise InputError(f"{name} is {value!r}. Give a whole number, {least} or more.")


def extra(module: str, name: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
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


def refusal(error: Any, where: str, known: Iterable[str]) -> InputError:
    """Pydantic's `ValidationError` on a user's options, in our words."""
    fault = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    if isinstance(own := fault.get("ctx", {}).get("error"), InputError):
        return own
    key = str(fault["loc"][0])
    remedy = suggestion(key, known) if fault["type"] == "extra_forbidden" else f"Give {key!r} a valid value."
    return InputError(f"In {where}, {key!r} is wrong: {fault['msg']}. {remedy}")


# MERGED: Users' text, made safe to show.


# Control characters, the marks that change a line's direction, half characters, and two that XML forbids.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive a terminal or reorder a line."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_lines(text: str) -> str:
    """The same, but line breaks and tabs stay."""
    return _UNSAFE.sub(lambda found: found[0] if found[0] in "\n\t" else printable(found[0]), text)
