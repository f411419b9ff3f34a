"""`claimcard audit suite.toml`."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from uuid import uuid4

from claimcard.card.card import ClaimCard
from claimcard.cli.ci_files import CiFiles
from claimcard.cli.running import resumable
from claimcard.core import stale
from claimcard.core.errors import InputError
from claimcard.core.files import check_writable, write_files
from claimcard.core.workers import check_address, workers
from claimcard.gate.expectations import unexpected
from claimcard.gate.jobs import Job
from claimcard.gate.outcomes import Outcome, judged
from claimcard.gate.suites import read_suite


def run_suite(path: Path, out: Path, overrides: dict[str, Any], ray: str | None, ci_files: CiFiles) -> list[Outcome]:
    """Whether each audit gave its expected verdict. All the files are read before any model is loaded."""
    check_address(ray)
    jobs = [job.model_copy(update=overrides) for job in read_suite(path)]
    ci_files.expect({job.name: " or ".join(job.expect) for job in jobs})
    folders = [_folder_name(number, job) for number, job in enumerate(jobs, start=1)]
    check_writable(out, [stale.INDEX])
    for job, folder in zip(jobs, folders, strict=True):
        check_writable(out / folder, stale.OF_A_CARD)
        try:
            job.check()
            job.columns()
        except InputError as error:
            raise InputError(f"In the audit {job.name!r} of {path.name}: {error}") from error
    # This imports torch, so it waits until every audit's arguments have passed.
    for job in jobs:
        job.prepare()

    stale.mark_out_of_date(out)
    with resumable(out) as work:
        cards = _cards(jobs, work, ray)
        # Nothing is replaced until every audit has finished, so the folder never holds parts of two runs.
        return _save(jobs, cards, folders, out)


def _folder_name(number: int, job: Job) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", job.name.lower()).strip("-")
    return f"{number}-{name[:60]}"


def _cards(jobs: list[Job], work: Path, ray: str | None) -> list[ClaimCard]:
    """Audits of one model run one after another, so that it is loaded once."""
    from claimcard.cli import tasks

    sharing = defaultdict(list)
    for index, job in enumerate(jobs):
        sharing[job.loading].append(index)
    order = []
    for indices in sharing.values():
        order += indices
    command = uuid4()
    todo = [(command, jobs[index].model_copy(update={"cache": jobs[index].cache or work})) for index in order]
    with workers(ray, use_gpus=any(job.device != "cpu" for job in jobs)) as pool:
        cards = dict(zip(order, pool.map(tasks.audit, todo), strict=True))
    tasks.release()
    return [cards[index] for index in range(len(jobs))]


def _save(jobs: list[Job], cards: list[ClaimCard], folders: list[str], out: Path) -> list[Outcome]:
    from claimcard.report import page, terminal
    from claimcard.report.run_summary import RESULTS
    from claimcard.report.tables import Table

    outcomes = []
    for job, card, folder in zip(jobs, cards, folders, strict=True):
        failure = unexpected(card, job.expect)
        outcomes.append(judged(job.name, card, " or ".join(job.expect), failure, str(out / folder / stale.PAGE)))
    results = [RESULTS[outcome.status] for outcome in outcomes]
    rows = list(zip(jobs, cards, folders, results, strict=True))
    title = f"{results.count('passed')} of {len(rows)} audits gave their expected verdict"
    index = page.render("page.html", body="index.html", title=title, rows=rows)

    for job, card, folder in zip(jobs, cards, folders, strict=True):
        card.save(out / folder, csv=job.csv)
    for earlier in stale.suite_folders(out):
        if earlier.name not in folders:
            stale.remove_audit(earlier)
    write_files(out, {stale.INDEX: index.encode()})
    stale.remove(out, [stale.EARLIER_INDEX])

    table = [[job.name, " or ".join(job.expect), card.verdict.value, outcome] for job, card, _, outcome in rows]
    console = terminal.console()
    console.print(terminal.grid(Table(["Audit", "Expected", "Verdict", "Result"], table), left=4), "")
    console.print(terminal.plain(f"{title}. Saved {out / stale.INDEX}."), soft_wrap=True)
    return outcomes
