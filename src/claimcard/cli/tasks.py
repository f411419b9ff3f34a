"""The tasks that a command can run in worker processes. Each process holds one model at a time."""

import gc
from typing import TYPE_CHECKING, Any
from uuid import UUID, uuid4

from claimcard.core.errors import InputError
from claimcard.core.workers import Workers
from claimcard.data.rows import Rows
from claimcard.evidence.card.card import ClaimCard
from claimcard.mechanism.patching.result import Scan
from claimcard.model.interface import OnWorkers, Work
from claimcard.model.outputs import Prediction
from claimcard.model.protocol import model_of
from claimcard.workflows.gate.jobs import Job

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


def audit(command: UUID, job: Job) -> ClaimCard:
    try:
        examples = job.prepare()
        return job.run(_subject(command, job), examples)
    except InputError as error:
        error.args = (f"In the audit {job.name!r}: {error}",)
        raise
    except BaseException as error:
        error.add_note(f"The error occurred in the audit {job.name!r}.")
        raise


def scan(command: UUID, job: Job, options: dict[str, Any], share: slice) -> Scan:
    from claimcard.mechanism.patching.scan import ScanOptions, scan_shard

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
