"""The tasks that a command can run in worker processes. Each process holds one model at a time."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from uuid import UUID, uuid4

from claimcard.cli.running import loaded_metric
from claimcard.core.errors import InputError
from claimcard.core.workers import Workers
from claimcard.evidence.card.card import ClaimCard
from claimcard.mechanism.patching.result import Scan
from claimcard.model.interface import Interface, Work, Workspace
from claimcard.model.memo import Memo
from claimcard.workflows.gate.jobs import Job
from claimcard.workflows.gate.monitor_jobs import MonitorJob
from claimcard.workflows.monitor.result import Monitor

if TYPE_CHECKING:
    from claimcard.workflows.gate.jobs import Loaded

_loaded: dict[tuple[Any, ...], "Loaded"] = {}
_memos: dict[UUID, Memo] = defaultdict(Memo)  # The results of the loaded model.
_states: dict[UUID, Any] = {}  # The interface of the latest command, and the latest state that was shared.


def _subject(command: UUID, job: Job) -> "Loaded":
    """Load the job's model, or reuse it within one command. Its files may change between commands."""
    if (key := (command, *job.loading)) not in _loaded:
        release()
        _loaded[key] = job.load()
    return _loaded[key]


def release() -> None:
    if _loaded:
        _loaded.clear()
        _memos.clear()
        gc.collect()


@contextmanager
def _named_errors(job: Job) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (f"In the audit {job.name!r}: {error}",)
        raise
    except BaseException as error:
        error.add_note(f"The error occurred in the audit {job.name!r}.")
        raise


def audit(command: UUID, job: Job, shares_model: bool) -> ClaimCard:
    with _named_errors(job):
        examples = job.prepare()
        loaded = _subject(command, job)
        return job.run(loaded, examples, memo=_memos[command] if shares_model else None)


def monitor(command: UUID, job: MonitorJob) -> Monitor:
    """Fit a monitor, and release its hold on the model, so that the next job can load another."""
    with _named_errors(job.audit):
        sets = job.prepare()
        watch = job.run(_subject(command, job.audit), sets)
    watch._scorer = None
    return watch


def scan(command: UUID, job: Job, options: dict[str, Any], share: slice) -> Scan:
    from claimcard.mechanism.patching.scan import ScanOptions, scan_shard

    options = options | {"metric": loaded_metric(options["metric"])}
    examples = job.examples()
    subject = job.configure(_subject(command, job))
    return scan_shard(subject, examples, ScanOptions(**options), share)


def _run_work(command: UUID, job: Job, state: tuple[UUID, Callable[[], Work]] | None, work: Work) -> Any:
    """Run a task on the worker's model, or on the state that it builds from the model when it is first needed."""
    if command not in _states:
        _states.clear()
        interface = _states[command] = job.configure(_subject(command, job)).interface
        interface.workspace = Workspace(interface)
    if state is None:
        return work(_states[command])
    name, fetch = state
    if name not in _states:
        for other in _states.keys() - {command}:
            del _states[other]
        _states[name] = fetch()(_states[command])
    return work(_states[name])


@dataclass(frozen=True)
class ModelWorkers:
    """The `OnWorkers` of a job. Each worker loads the model once, onto its assigned GPU."""

    pool: Workers
    job: Job
    command: UUID = field(default_factory=uuid4)

    @property
    def count(self) -> int:
        return self.pool.count

    def __call__(self, tasks: Iterable[Work], state: Any = None) -> Iterable[Any]:
        return self.pool.map(_run_work, ((self.command, self.job, state, work) for work in tasks))

    def share(self, build: Callable[[Interface], Any]) -> Any:
        return uuid4(), self.pool.share(build)
