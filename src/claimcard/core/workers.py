"""Running independent tasks here, or on a Ray cluster. Ray schedules them, and runs again those whose worker died."""

import os
import secrets
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from claimcard.core import privacy
from claimcard.core.errors import InputError, extra, first_line
from claimcard.core.user_code import CrashError, crash_report, with_place

Result = TypeVar("Result")
LOCAL = "local"
TASKS_FOR_EACH_WORKER = 4
HOME_VARIABLES = ("HOME", "USERPROFILE")  # Windows finds the home folder through the second alone.


@dataclass(frozen=True)
class Workers:
    """Without `ray`, this process alone."""

    ray: Any = None
    gpus: int = 0

    @property
    def count(self) -> int:
        return int(self.ray.cluster_resources().get("GPU" if self.gpus else "CPU", 1)) if self.ray else 1

    def map(self, function: Callable[..., Result], tasks: Iterable[tuple[Any, ...]]) -> Iterator[Result]:
        """The results, in the order of the tasks. Paths mean on a worker what they mean here."""
        if not self.ray:
            yield from (function(*arguments) for arguments in tasks)
            return
        # By default, a worker with a GPU ends after each task, and the next would load the model again.
        remote = self.ray.remote(num_gpus=self.gpus, max_calls=0)(_task)
        # Only a few tasks are under way at once, so that their arguments and results do not pile up.
        submitted = (remote.remote(Path.cwd(), function, arguments, privacy.public_values()) for arguments in tasks)
        under_way = deque(islice(submitted, TASKS_FOR_EACH_WORKER * self.count))
        while under_way:
            pending = under_way.popleft()
            under_way.extend(islice(submitted, 1))
            try:
                result = self.ray.get(pending)
            except (self.ray.exceptions.WorkerCrashedError, self.ray.exceptions.OutOfMemoryError) as error:
                raise CrashError(
                    f"A task's worker died each time that it ran ({first_line(error)}), so there is no verdict. "
                    "Give each worker more memory, or run without --ray to see the cause."
                ) from error
            if isinstance(result, InputError | CrashError):
                raise result
            yield result


def _task(
    folder: Path, function: Callable[..., Result], arguments: tuple[Any, ...], public: Iterable[str] | None = None
) -> Result | Exception:
    """An error comes back as a value, since Ray would bury its message, and take `sys.exit()` for a worker's death."""
    if not folder.is_dir():
        return InputError(f"A worker cannot see {str(folder)!r}. Run from a folder that all the nodes share.")
    os.chdir(folder)
    try:
        with privacy.examples_hidden(public):
            return function(*arguments)
    except privacy.RedactedError as error:
        return error
    except InputError as error:
        return InputError(with_place(error))
    except (Exception, SystemExit) as error:
        # Ray itself is stopping this worker, and will run the task again.
        for stop in (error, error.__context__):
            if stop is not None and hasattr(stop, "ray_terminate_msg"):
                raise stop from None
        return CrashError(crash_report(error))


def check_address(address: str | None) -> None:
    if address is not None:
        _local_workers(address)


def _local_workers(address: str) -> int | None:
    """The N of `local:N`. None for any other address."""
    name, _, count = address.strip().lower().partition(":")
    if name != LOCAL or not count:
        return None
    if not (count.isdecimal() and int(count)):
        raise InputError(f"Cannot read {address!r}. Write local, or local:N for N workers.")
    return int(count)


@contextmanager
def workers(address: str | None, use_gpus: bool = True) -> Iterator[Workers]:
    """`address` is that of a Ray cluster, or `local` or `local:N` for one that lasts as long as this block."""
    if address is None:
        yield Workers()
        return
    name = address.strip().lower().partition(":")[0]
    count = _local_workers(address)
    with ExitStack() as stack:
        stack.enter_context(_environment(RAY_USAGE_STATS_ENABLED="0"))
        if name == LOCAL:
            # Loopback only, on any system. Ray's own token would go in a home folder that the workers do not have.
            stack.enter_context(_environment(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_AUTH_TOKEN=secrets.token_hex()))
        ray = extra("ray", "ray")
        stack.callback(ray.shutdown)
        try:
            if name == LOCAL:
                _start(ray, count, stack.enter_context(tempfile.TemporaryDirectory()))
            else:
                ray.init(address, logging_level="ERROR")
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise InputError(
                f"Cannot use Ray at {address!r} ({first_line(error)}). Check the address, or use --ray local."
            ) from error
        yield Workers(ray, int(use_gpus and "GPU" in ray.cluster_resources()))


def _start(ray: Any, count: int | None, home: str) -> None:
    """Even with usage reporting off, Ray asks cloud metadata addresses where it is, unless its home folder says."""
    (Path(home) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    real = {"env_vars": dict.fromkeys(HOME_VARIABLES, str(Path.home()))}
    with _environment(**dict.fromkeys(HOME_VARIABLES, home)):
        ray.init(LOCAL, num_cpus=count, include_dashboard=False, logging_level="ERROR", runtime_env=real)


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
