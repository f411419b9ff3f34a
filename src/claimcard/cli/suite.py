"""`claimcard audit suite.toml`."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

from typer import Context

from claimcard.cli.ci_files import CiFiles
from claimcard.cli.running import input_paths, numbered_name, open_output_folder, redacting, resumable
from claimcard.core.errors import InputError
from claimcard.core.output_folder import Kind, OutputFolder
from claimcard.core.saved_files import INDEX, PAGE, suite_files
from claimcard.core.workers import check_address, workers
from claimcard.evidence.card.card import AUDIT, check_tables
from claimcard.report import terminal
from claimcard.report.html import page
from claimcard.workflows.gate.expectations import expectation_failure
from claimcard.workflows.gate.jobs import Job
from claimcard.workflows.gate.monitor_jobs import MonitorJob
from claimcard.workflows.gate.outcomes import Outcome, Status, completed_outcome, outcome_table, suite_index
from claimcard.workflows.gate.suites import read_all
from claimcard.workflows.monitor.result import PAGE as MONITOR_PAGE

SUITE = Kind("suite", (INDEX,), suite_files, part=AUDIT)
AnyJob = TypeVar("AnyJob", Job, MonitorJob)


def run_suite(
    context: Context,
    path: Path,
    out: Path,
    overrides: dict[str, Any],
    ray: str | None,
    ci_files: CiFiles,
    model: str | None,
) -> list[Outcome]:
    """Run a suite, and return each audit's outcome. All the data files are read before any model is loaded."""
    check_address(ray)
    audits, monitors = read_all(path, overrides, model)
    jobs = [*audits, *(monitor.audit for monitor in monitors)]
    ci_files.expect(
        {job.name: " or ".join(job.expect) for job in audits} | {each.audit.name: each.expected for each in monitors}
    )
    names = [numbered_name(number, job.name) for number, job in enumerate(jobs, start=1)]
    arguments = [
        dict(job) | {"candidate": job.options.candidate, "checkpoint": job.options.checkpoints} for job in jobs
    ]
    folder = open_output_folder(context, out, SUITE)
    folder.protect(path for each in arguments for path in input_paths(each))
    folder.protect(path for monitor in monitors for path in monitor.files)
    for job, name in zip(jobs, names, strict=True):
        check_tables(folder.part(name), job.csv)
    _check_each(audits, path, lambda job: job.check(may_be_deployed=True, ray=ray))
    _check_each(monitors, path, MonitorJob.check)

    no_examples = any(job.no_examples for job in jobs)
    with resumable(folder, no_examples) as work, redacting(no_examples, context.params, *arguments):
        _check_each(jobs, path, Job.columns)
        # This step imports the audit code, which is slow, so it runs after the cheaper checks of every audit.
        _check_each(audits, path, Job.prepare)
        _check_each(monitors, path, MonitorJob.prepare)
        outcomes, title = _save([*audits, *monitors], _run_jobs(audits, monitors, work, ray), names, folder)
    _show(outcomes, f"{title}. Saved {out / INDEX}.", context.params["details"])
    return outcomes


def _check_each(jobs: list[AnyJob], suite: Path, check: Callable[[AnyJob], object]) -> None:
    for job in jobs:
        try:
            check(job)
        except InputError as error:
            name = job.name if isinstance(job, Job) else job.audit.name
            raise InputError(f"In the audit {name!r} of {suite.name}: {error}") from error


def _run_jobs(jobs: list[Job], monitors: list[MonitorJob], work: Path, ray: str | None) -> list[Any]:
    """Return the cards, and then the monitors. The audits of one model run consecutively, so it is loaded once."""
    from claimcard.cli import tasks

    by_model = defaultdict(list)
    for index, job in enumerate(jobs):
        by_model[job.loading].append(index)
    order = list(chain.from_iterable(by_model.values()))
    command = uuid4()
    todo = [
        (command, job.model_copy(update={"cache": job.cache or work}), len(by_model[job.loading]) > 1)
        for job in (jobs[index] for index in order)
    ]
    devices = [job.device for job in (*jobs, *(monitor.audit for monitor in monitors))]
    with workers(ray, use_gpus=any(device != "cpu" for device in devices)) as pool:
        cards = dict(zip(order, pool.map(tasks.audit, todo), strict=True))
        watches = list(pool.map(tasks.monitor, [(command, monitor) for monitor in monitors]))
    tasks.release()
    return [*(cards[index] for index in range(len(jobs))), *watches]


def _save(
    jobs: list[Job | MonitorJob], cards: list[Any], names: list[str], folder: OutputFolder
) -> tuple[list[Outcome], str]:
    """Publish all the cards and their index together. Return the outcomes and the title of the index."""
    outcomes = []
    for job, card, name in zip(jobs, cards, names, strict=True):
        if isinstance(job, MonitorJob):
            failure, report = job.failure(card), str(folder.path / name / MONITOR_PAGE)
            status: Status = "failed" if failure else "passed"
            outcomes.append(Outcome(job.audit.name, status, job.expected, None, failure or "", report, card))
            card._stage(folder.part(name))
            continue
        failure = expectation_failure(card, job.expect)
        outcomes.append(
            completed_outcome(job.name, card, " or ".join(job.expect), failure, str(folder.path / name / PAGE))
        )
        card._stage(folder.part(name), job.csv, job.figures)
    index = suite_index(outcomes, names)
    folder.write({INDEX: page(index)})
    folder.publish()
    return outcomes, index.title


def _show(outcomes: list[Outcome], closing: str, details: bool) -> None:
    console = terminal.console()
    for outcome in outcomes:
        if details and (result := outcome.card or outcome.watch):
            console.print(terminal.plain(outcome.name, "bold"))
            print(result.details(), end="\n\n")
    console.print(terminal.grid(outcome_table(outcomes)), "")
    console.print(terminal.plain(closing), soft_wrap=True)
