"""Progress of long work, on standard error. Quick work shows nothing."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

BAR_AFTER_SECONDS = 1.0
LINE_EVERY_SECONDS = 10.0

_listener: ContextVar[Callable[[float], None] | None] = ContextVar("listener", default=None)


def advance(fraction: float) -> None:
    """Tell the enclosing `stage`, if there is one, how far its work has come."""
    if listener := _listener.get():
        listener(fraction)


@contextmanager
def stage(description: str, show: bool = True) -> Iterator[None]:
    """A step of work: a bar in a terminal or a notebook, and an occasional line in a log."""
    console = Console(stderr=True)
    bar: Progress | None = None
    since = time.monotonic()

    def listen(fraction: float) -> None:
        nonlocal bar, since
        waited = time.monotonic() - since
        if not (console.is_terminal or console.is_jupyter):
            if waited >= LINE_EVERY_SECONDS and fraction < 1:
                console.print(f"{description}: {fraction:.0%}", markup=False, highlight=False)
                since += waited
        elif bar is not None:
            bar.update(bar.task_ids[0], completed=fraction)
        elif waited >= BAR_AFTER_SECONDS:
            title = TextColumn("{task.description}", markup=False)
            columns = (title, BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
            bar = Progress(*columns, console=console, transient=True)
            bar.update(bar.add_task(description, total=1.0), completed=fraction)
            bar.start()

    token = _listener.set(listen if show else None)
    try:
        yield
    finally:
        _listener.reset(token)
        if bar is not None:
            bar.stop()
