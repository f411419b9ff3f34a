"""`claimcard audit suite.toml`."""

import re
from collections import defaultdict
from pathlib import Path

from claimcard.auditing.gate import unexpected
from claimcard.auditing.jobs import read_suite
from claimcard.core.files import write_files
from claimcard.report import page, terminal
from claimcard.report.tables import Table


def run_suite(path: Path, out: Path, no_examples: bool) -> bool:
    """Whether every audit gave its expected verdict. All the files are read before any model is loaded."""
    jobs = [job.model_copy(update={"no_examples": job.no_examples or no_examples}) for job in read_suite(path)]
    prepared = [job.prepare() for job in jobs]
    sharing = defaultdict(list)
    for index, job in enumerate(jobs):
        sharing[job.loading].append(index)
    results = {}
    for indices in sharing.values():
        subject = jobs[indices[0]].load()
        for index in indices:
            job = jobs[index]
            card = job.run(subject, *prepared[index])
            folder = f"{index + 1}-{re.sub(r'[^a-z0-9]+', '-', job.name.lower()).strip('-')[:60]}"
            card.save(out / folder)
            results[index] = job, card, folder, "FAILED" if unexpected(card, job.expect) else "passed"
        del subject
    rows = [results[index] for index in range(len(jobs))]
    failed = sum(outcome != "passed" for *_, outcome in rows)
    title = f"{len(rows) - failed} of {len(rows)} audits gave their expected verdict"
    write_files(out, {"index.html": page.render("page.html", body="index.html", title=title, rows=rows).encode()})
    table = [[job.name, " or ".join(job.expect), card.verdict.value, outcome] for job, card, _, outcome in rows]
    console = terminal.console()
    console.print(terminal.grid(Table(["Audit", "Expected", "Verdict", "Result"], table), left=4), "")
    console.print(terminal.plain(f"{title}. Saved {out / 'index.html'}."), soft_wrap=True)
    return not failed
