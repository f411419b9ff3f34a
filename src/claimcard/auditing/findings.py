"""What the tests of a candidate subspace found."""

from typing import Literal, TypeAlias

from claimcard.core.record import Record

Figure: TypeAlias = bool | int | float | str | list[float] | list[str] | None


class Finding(Record):
    """One test's result. A test without a pass mark is only `measured`."""

    test: str
    status: Literal["passed", "failed", "measured", "not run"]
    summary: str
    pass_mark: str | None = None
    figures: dict[str, Figure] = {}  # noqa: RUF012 - pydantic copies defaults


class Profile(Record):
    """A candidate, and what its tests found. It was fitted on `fitted_on` rows, and tested on `tested_on` others."""

    site: str
    method: str
    rank: int
    fitted_on: int
    tested_on: int
    depends_on_basis: bool
    findings: list[Finding]

    def __getitem__(self, test: str) -> Finding:
        return {finding.test: finding for finding in self.findings}[test]
