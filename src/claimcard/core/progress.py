"""Progress reporting on standard error. Nothing is shown for work that finishes quickly."""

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
FORECAST_AFTER_SECONDS = 2.0
MIN_FORECAST_SECONDS = 10.0
UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))

_listener: ContextVar[Callable[[float], None] | None] = ContextVar("listener", default=None)
_in_stage: ContextVar[bool] = ContextVar("in_stage", default=False)


def advance(fraction: float) -> None:
    """Report the completed fraction to the enclosing `stage`, if there is one."""
    if listener := _listener.get():
        listener(fraction)


def say(message: str) -> None:
    """Print a message. With --no-examples, cut it before the first sentence with hidden values, if text remains."""
    shown = privacy.redacted(message)
    if shown != message and (whole_sentences := shown.partition(privacy.HIDDEN)[0].rpartition(". ")[0]):
        shown = f"{whole_sentences}."
    _print(shown)


def _console() -> Console:
    return Console(file=privacy.real_stderr(), stderr=True)


def _print(message: str) -> None:
    _console().print(printable(message), markup=False, highlight=False, emoji=False, soft_wrap=True)


def duration(seconds: float) -> str:
    """Format an approximate duration, such as `10 minutes`."""
    unit, size = next((unit, size) for unit, size in UNITS if seconds >= 1.5 * size or size == 1)
    two_digits = float(f"{seconds / size:.2g}")
    return f"{max(two_digits, 2):.0f} {unit}"  # At least 2, so that the plural is right.


@contextmanager
def forecast(what: str, multiple: float) -> Iterator[None]:
    """Measure this block's speed, and print an estimated time for `what` if it is long.

    `what` is assumed to take `multiple` times as long as the block.
    """
    outer = _listener.get()
    began = time.monotonic()
    warmup_fraction = 0.0
    is_estimated = False

    def listen(fraction: float) -> None:
        nonlocal is_estimated, began, warmup_fraction
        elapsed = time.monotonic() - began
        if not warmup_fraction and fraction < 1 / 2:
            # The first batch also loads weights and selects kernels, so timing starts after it.
            began += elapsed
            warmup_fraction = fraction
        elif not is_estimated and (elapsed >= FORECAST_AFTER_SECONDS or fraction >= 1):
            is_estimated = True
            if (seconds := elapsed / (fraction - warmup_fraction) * multiple) >= MIN_FORECAST_SECONDS:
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
    """Show progress as a bar in a terminal or notebook, or as occasional lines in a log. Nested stages are silent."""
    console = _console()
    bar: Progress | None = None
    began = time.monotonic()
    since = time.monotonic()  # Reset whenever a log line is printed.
    show = not (silent or _in_stage.get())

    def listen(fraction: float) -> None:
        nonlocal bar, since
        elapsed = time.monotonic() - since
        if not (console.is_terminal or console.is_jupyter):
            if elapsed >= LINE_EVERY_SECONDS and 0 < fraction < 1:
                remaining = (time.monotonic() - began) * (1 / fraction - 1)
                _print(f"{description}: {fraction:.0%}, about {duration(remaining)} left")
                since += elapsed
        elif bar is not None:
            bar.update(bar.task_ids[0], completed=fraction)
        elif elapsed >= BAR_AFTER_SECONDS:
            redirects = privacy.public_values() is None  # Redirecting would reveal the model's hidden output.
            title = TextColumn("{task.description}", markup=False)
            columns = (title, BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
            bar = Progress(
                *columns, console=console, transient=True, redirect_stdout=redirects, redirect_stderr=redirects
            )
            bar.update(bar.add_task(description, total=1.0), completed=fraction)
            bar.start()

    token = _listener.set(listen if show else None)
    stage_token = _in_stage.set(True)
    try:
        yield
    finally:
        _listener.reset(token)
        _in_stage.reset(stage_token)
        if bar is not None:
            bar.stop()
