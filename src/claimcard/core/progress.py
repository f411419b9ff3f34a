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
_inside: ContextVar[bool] = ContextVar("inside", default=False)


def advance(fraction: float) -> None:
    """Tell the enclosing `stage`, if there is one, how far its work has come."""
    if listener := _listener.get():
        listener(fraction)


@contextmanager
def stage(description: str) -> Iterator[None]:
    """A step of work: a bar in a terminal or a notebook, and an occasional line in a log. Inner steps are silent."""
    console = Console(stderr=True)
    bar: Progress | None = None
    since, show = time.monotonic(), not _inside.get()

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

    token, depth = _listener.set(listen if show else None), _inside.set(True)
    try:
        yield
    finally:
        _listener.reset(token)
        _inside.reset(depth)
        if bar is not None:
            bar.stop()
