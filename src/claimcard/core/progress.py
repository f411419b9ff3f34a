"""Progress of long work, on standard error. Quick work shows nothing."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from claimcard.core import privacy
from claimcard.core.errors import printable

BAR_AFTER_SECONDS = 1.0
LINE_EVERY_SECONDS = 10.0
PACE_AFTER_SECONDS = 2.0
LONG_SECONDS = 10.0
UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))

_listener: ContextVar[Callable[[float], None] | None] = ContextVar("listener", default=None)
_inside: ContextVar[bool] = ContextVar("inside", default=False)


def advance(fraction: float) -> None:
    """Tell the enclosing `stage`, if there is one, how far its work has come."""
    if listener := _listener.get():
        listener(fraction)


def say(message: str) -> None:
    """With --no-examples, the message stops before the first sentence that has hidden values, unless it starts so."""
    shown = privacy.redacted(message)
    if shown != message and (whole_sentences := shown.partition(privacy.HIDDEN)[0].rpartition(". ")[0]):
        shown = f"{whole_sentences}."
    _print(shown)


def _console() -> Console:
    return Console(file=privacy.own_errors(), stderr=True)


def _print(message: str) -> None:
    _console().print(printable(message), markup=False, highlight=False, emoji=False, soft_wrap=True)


def duration(seconds: float) -> str:
    """A rough time, in words."""
    unit, size = next((unit, size) for unit, size in UNITS if seconds >= 1.5 * size or size == 1)
    two_digits = float(f"{seconds / size:.2g}")
    return f"{max(two_digits, 2):.0f} {unit}"  # At least 2, so that the plural is right.


@contextmanager
def forecast(what: str, multiple: float) -> Iterator[None]:
    """Once this block's pace shows, say how long `what` will take, at this multiple of the block, if that is long."""
    outer = _listener.get()
    began = time.monotonic()
    done_at_first = 0.0
    said = False

    def listen(fraction: float) -> None:
        nonlocal said, began, done_at_first
        waited = time.monotonic() - began
        if not done_at_first and fraction < 1 / 2:
            # The first batch also reads the weights in and tries the kernels, so the pace is taken after it.
            began += waited
            done_at_first = fraction
        elif not said and (waited >= PACE_AFTER_SECONDS or fraction >= 1):
            said = True
            if (seconds := waited / (fraction - done_at_first) * multiple) >= LONG_SECONDS:
                _print(f"{what} should take roughly {duration(seconds)}.")
        if outer:
            outer(fraction)

    token = _listener.set(listen if outer and multiple else outer)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def stage(description: str, silent: bool = False) -> Iterator[None]:
    """A step of work: a bar in a terminal or a notebook, and an occasional line in a log. Inner steps are silent."""
    console = _console()
    bar: Progress | None = None
    began = time.monotonic()
    since = time.monotonic()  # Moves on with each line in a log.
    show = not (silent or _inside.get())

    def listen(fraction: float) -> None:
        nonlocal bar, since
        waited = time.monotonic() - since
        if not (console.is_terminal or console.is_jupyter):
            if waited >= LINE_EVERY_SECONDS and 0 < fraction < 1:
                left = (time.monotonic() - began) * (1 / fraction - 1)
                _print(f"{description}: {fraction:.0%}, about {duration(left)} left")
                since += waited
        elif bar is not None:
            bar.update(bar.task_ids[0], completed=fraction)
        elif waited >= BAR_AFTER_SECONDS:
            shows_all = privacy.public_values() is None  # The bar would pass on what the model prints.
            title = TextColumn("{task.description}", markup=False)
            columns = (title, BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
            bar = Progress(
                *columns, console=console, transient=True, redirect_stdout=shows_all, redirect_stderr=shows_all
            )
            bar.update(bar.add_task(description, total=1.0), completed=fraction)
            bar.start()

    token = _listener.set(listen if show else None)
    depth = _inside.set(True)
    try:
        yield
    finally:
        _listener.reset(token)
        _inside.reset(depth)
        if bar is not None:
            bar.stop()
