"""The tasks that a command can run in worker processes. Each process holds one model at a time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from uuid import UUID, uuid4

from claimcard.cli.running import loaded_metric
from claimcard.core.errors import InputError
from claimcard.core.workers import Workers
from claimcard.data.rows import Rows
from claimcard.evidence.card.card import ClaimCard
from claimcard.mechanism.patching.result import Scan
from claimcard.model.interface import OnWorkers, Work
from claimcard.model.outputs import Prediction
from claimcard.model.protocol import model_of
from claimcard.workflows.gate.jobs import Job
from claimcard.workflows.gate.monitor_jobs import MonitorJob
from claimcard.workflows.monitor.result import Monitor

if TYPE_CHECKING:
    from claimcard.workflows.gate.jobs import Loaded

_loaded: dict[tuple[Any, ...], "Loaded"] = {}


def _subject(command: UUID, job: Job) -> "Loaded":
    """Load the job's model, or reuse it within one command. Its files may change between commands."""
    if (key := (command, *job.loading)) not in _loaded:
        release()
        _loaded[key] = job.load()
    return _loaded[key]


def release() -> None:
    if _loaded:
        _loaded.clear()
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


def audit(command: UUID, job: Job) -> ClaimCard:
    with _named_errors(job):
        examples = job.prepare()
        return job.run(_subject(command, job), examples)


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


def predict(command: UUID, job: Job, inputs: Rows) -> Prediction:
    return model_of(job.configure(_subject(command, job))).predict(inputs)


def _run_work(command: UUID, job: Job, work: Work) -> Any:
    return work(job.configure(_subject(command, job)).interface)


def on_workers(pool: Workers, job: Job) -> OnWorkers:
    """Return a function that maps work over the pool. Each worker loads the model once, onto its assigned GPU."""
    command = uuid4()
    return lambda tasks: pool.map(_run_work, ((command, job, work) for work in tasks))
