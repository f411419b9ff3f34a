"""Running independent tasks in this process or on a Ray cluster. Ray retries a task whose worker died."""

import os
import secrets
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from claimcard.core import privacy
from claimcard.core.errors import InputError, first_line, import_extra
from claimcard.core.user_code import CrashError, crash_report, with_location

Result = TypeVar("Result")
LOCAL = "local"
TASKS_PER_WORKER = 4
HOME_VARIABLES = ("HOME", "USERPROFILE")  # Windows uses only USERPROFILE.


@dataclass(frozen=True)
class Workers:
    """A pool of Ray workers. If `ray` is None, tasks run in this process."""

    ray: Any = None
    gpus: int = 0

    @property
    def count(self) -> int:
        return int(self.ray.cluster_resources().get("GPU" if self.gpus else "CPU", 1)) if self.ray else 1

    def share(self, value: Result) -> Callable[[], Result]:
        """Store a large value once. The returned function is small enough to send with every task, and fetches it."""
        return partial(self.ray.get, self.ray.put(value)) if self.ray else lambda: value

    def map(self, function: Callable[..., Result], tasks: Iterable[tuple[Any, ...]]) -> Iterator[Result]:
        """Yield the results in task order. Workers use this process's working directory."""
        if not self.ray:
            yield from (function(*arguments) for arguments in tasks)
            return
        # By default, Ray restarts a GPU worker after each task, which would reload the model.
        remote = self.ray.remote(num_gpus=self.gpus, max_calls=0)(_task)
        # Limit the tasks in flight, so that their arguments and results do not accumulate in memory.
        submitted = (remote.remote(Path.cwd(), function, arguments, privacy.public_values()) for arguments in tasks)
        in_flight = deque(islice(submitted, TASKS_PER_WORKER * self.count))
        while in_flight:
            pending = in_flight.popleft()
            in_flight.extend(islice(submitted, 1))
            try:
                result = self.ray.get(pending)
            except (self.ray.exceptions.WorkerCrashedError, self.ray.exceptions.OutOfMemoryError) as error:
                raise CrashError(
                    f"A task's worker died on every attempt ({first_line(error)}), so there is no verdict. Give each "
                    "worker more memory, or run without --ray to see the cause."
                ) from error
            if isinstance(result, InputError | CrashError):
                raise result
            yield result


def _task(
    folder: Path, function: Callable[..., Result], arguments: tuple[Any, ...], public: Iterable[str] | None = None
) -> Result | Exception:
    """Run a task, and return any error. Ray would obscure a raised error, and treat `sys.exit()` as a worker crash."""
    if not folder.is_dir():
        return InputError(f"A worker cannot see {str(folder)!r}. Run from a folder that all the nodes share.")
    os.chdir(folder)
    try:
        with privacy.examples_hidden(public):
            return function(*arguments)
    except privacy.RedactedError as error:
        return error
    except InputError as error:
        return InputError(with_location(error))
    except (Exception, SystemExit) as error:
        # Ray is terminating this worker, and will retry the task.
        for stop in (error, error.__context__):
            if stop is not None and hasattr(stop, "ray_terminate_msg"):
                raise stop from None
        return CrashError(crash_report(error))


def check_address(address: str | None) -> None:
    if address is not None:
        _local_worker_count(address)


def _local_worker_count(address: str) -> int | None:
    """Return the N of `local:N`, or None for any other address."""
    name, _, count = address.strip().lower().partition(":")
    if name != LOCAL or not count:
        return None
    if not (count.isdecimal() and int(count)):
        raise InputError(f"Cannot read {address!r}. Write local, or local:N for N workers.")
    return int(count)


@contextmanager
def workers(address: str | None, use_gpus: bool = True) -> Iterator[Workers]:
    """Connect to the Ray cluster at `address`. `local` or `local:N` starts one for the duration of the block."""
    if address is None:
        yield Workers()
        return
    name = address.strip().lower().partition(":")[0]
    count = _local_worker_count(address)
    with ExitStack() as stack:
        stack.enter_context(_environment(RAY_USAGE_STATS_ENABLED="0"))
        if name == LOCAL:
            # Listen on loopback only, on every OS. Pass a token explicitly, since Ray would store its own in a home
            # folder that the workers do not use.
            stack.enter_context(_environment(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_AUTH_TOKEN=secrets.token_hex()))
        ray = import_extra("ray", "ray")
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
    """Start a local Ray cluster with `home` as its temporary home folder.

    Even with usage reporting off, Ray queries cloud metadata addresses unless a config file there names the provider.
    """
    (Path(home) / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    worker_environment = {"env_vars": dict.fromkeys(HOME_VARIABLES, str(Path.home()))}
    with _environment(**dict.fromkeys(HOME_VARIABLES, home)):
        ray.init(LOCAL, num_cpus=count, include_dashboard=False, logging_level="ERROR", runtime_env=worker_environment)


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
