"""What the tests of a candidate subspace found."""

from typing import Any, Literal, TypeAlias

from claimcard.core.record import Record

Figure: TypeAlias = bool | int | float | str | list[float] | list[str] | None


class Finding(Record):
    """One test's result. A test without a pass mark is only `measured`."""

    test: str = ""
    status: Literal["passed", "failed", "measured", "not run"]
    summary: str
    pass_mark: str | None = None
    figures: dict[str, Figure]

    def __getitem__(self, figure: str) -> Any:
        return self.figures[figure]


def judged(passed: Any, summary: str, pass_mark: str, **figures: Any) -> Finding:
    return Finding(
        status="passed" if passed else "failed", summary=summary, pass_mark=pass_mark, figures=_plain(figures)
    )


def measured(summary: str, **figures: Any) -> Finding:
    return Finding(status="measured", summary=summary, figures=_plain(figures))


def not_run(reason: str) -> Finding:
    return Finding(status="not run", summary=reason, figures={})


def _plain(figures: dict[str, Any]) -> dict[str, Figure]:
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in figures.items()}


class Profile(Record):
    """A candidate, and what its tests found.

    Attributes:
        fitted_on: The number of rows that we fitted it on. None if the user supplied it.
        patterns: What it means where the tests disagree, by name.
    """

    site: str
    method: str
    rank: int
    fitted_on: int | None
    tested_on: int
    depends_on_basis: bool
    findings: list[Finding]
    patterns: dict[str, str]

    def __getitem__(self, test: str) -> Finding:
        return {finding.test: finding for finding in self.findings}[test]
