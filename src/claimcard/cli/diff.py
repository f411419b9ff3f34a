"""`claimcard diff`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from claimcard.cli import options
from claimcard.cli.exits import GateFailed
from claimcard.core.constants import check_name

Saved = Annotated[Path, Argument(help="The folder of a saved audit, screen or suite.", show_default=False)]


def diff(
    before: Saved,
    after: Saved,
    fail_if: Annotated[
        str | None, Option(metavar="worse", help="Exit with status 1 if the later model is significantly worse.")
    ] = None,
    junit: options.Junit = None,
    markdown: options.Markdown = None,
) -> None:
    """Compare two saved audits, screens or suites. Each change has a confidence interval."""
    from claimcard.cli.ci_files import CiFiles, repository_path
    from claimcard.report.document import Case, CaseStatus
    from claimcard.workflows.diff import procedure as comparing
    from claimcard.workflows.gate.outcomes import TITLE_PREFIX

    ci_files = CiFiles(f"{after.name} against {before.name}", repository_path(after), junit, markdown)
    with ci_files.watching():
        check_name("condition", fail_if and fail_if.strip().lower(), ["worse"])
        difference = comparing.diff(before, after)
        print(difference)
        document = difference._document()
        status: CaseStatus = "skipped" if not fail_if else "failure" if difference.worse else "passed"
        case = Case(ci_files.name, status, document.title, "\n".join(difference.reasons))
        ci_files.write_document(replace(document, title=TITLE_PREFIX + document.title.lower(), cases=[case]))
    if fail_if and difference.worse:
        raise GateFailed
