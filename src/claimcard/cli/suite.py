"""`claimcard audit suite.toml`."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any
from uuid import uuid4

from claimcard.auditing.gate import unexpected
from claimcard.auditing.jobs import read_suite
from claimcard.cli import tasks
from claimcard.cli.running import resumable
from claimcard.core.files import write_files
from claimcard.core.workers import workers
from claimcard.report import page, terminal
from claimcard.report.tables import Table


def run_suite(path: Path, out: Path, overrides: dict[str, Any], ray: str | None) -> bool:
    """Whether every audit gave its expected verdict. All the files are read before any model is loaded."""
    jobs = [job.model_copy(update=overrides) for job in read_suite(path)]
    sharing = defaultdict(list)
    for index, job in enumerate(jobs):
        job.prepare()
        sharing[job.loading].append(index)
    order, results, command = [index for indices in sharing.values() for index in indices], {}, uuid4()
    with resumable(out) as work, workers(ray, use_gpus=any(job.device != "cpu" for job in jobs)) as pool:
        todo = [(command, jobs[index].model_copy(update={"cache": jobs[index].cache or work})) for index in order]
        for index, card in zip(order, pool.map(tasks.audit, todo), strict=True):
            job = jobs[index]
            folder = f"{index + 1}-{re.sub(r'[^a-z0-9]+', '-', job.name.lower()).strip('-')[:60]}"
            card.save(out / folder)
            results[index] = job, card, folder, "FAILED" if unexpected(card, job.expect) else "passed"
    tasks.release()
    rows = [results[index] for index in range(len(jobs))]
    failed = sum(outcome != "passed" for *_, outcome in rows)
    title = f"{len(rows) - failed} of {len(rows)} audits gave their expected verdict"
    write_files(out, {"index.html": page.render("page.html", body="index.html", title=title, rows=rows).encode()})
    table = [[job.name, " or ".join(job.expect), card.verdict.value, outcome] for job, card, _, outcome in rows]
    console = terminal.console()
    console.print(terminal.grid(Table(["Audit", "Expected", "Verdict", "Result"], table), left=4), "")
    console.print(terminal.plain(f"{title}. Saved {out / 'index.html'}."), soft_wrap=True)
    return not failed
