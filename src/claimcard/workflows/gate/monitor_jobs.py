"""A monitor as specified on the command line or in a suite file."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, ValidationError

from claimcard.core.errors import InputError, invalid_option_error, torch_required
from claimcard.core.files import check_readable
from claimcard.core.record import Record
from claimcard.data.examples import Examples
from claimcard.evidence.alarms import DEFAULT_FALSE_ALARMS
from claimcard.workflows.gate.jobs import Job
from claimcard.workflows.monitor.description import gate_failure, percent
from claimcard.workflows.monitor.result import Monitor

if TYPE_CHECKING:
    from claimcard.workflows.gate.jobs import Loaded

Share = Annotated[float, Field(gt=0, lt=1)]


class MonitorJob(Record):
    """One monitor and its gate. `audit` holds the settings that it shares with an audit: the model and the data."""

    audit: Job
    false_alarms: Share = DEFAULT_FALSE_ALARMS
    shifted: dict[str, Path] = Field(default_factory=dict)
    probe: Path | None = None
    min_recall: Share | None = None
    max_false_alarms: Share | None = None

    @classmethod
    def flags(cls) -> set[str]:
        return cls.model_fields.keys() - {"audit"}

    @classmethod
    def of(cls, audit: Job, flags: dict[str, Any], where: str, folder: Path = Path()) -> "MonitorJob":
        """Build a job from flags or suite keys. Paths are relative to `folder`."""
        try:
            job = cls(audit=audit, **flags)
        except ValidationError as error:
            raise invalid_option_error(error, where, cls.flags()) from error
        shifted = {name: folder / path for name, path in job.shifted.items()}
        return job.model_copy(update={"shifted": shifted, "probe": job.probe and folder / job.probe})

    @property
    def files(self) -> list[Path]:
        """The input files, other than those of `audit`."""
        return [*self.shifted.values(), *filter(None, [self.probe])]

    @property
    def expected(self) -> str:
        """A description of what passes the gate. It is empty if there is no gate."""
        if self.min_recall is None and self.max_false_alarms is None:
            return ""
        recall = f"recall ≥ {percent(self.min_recall)}, " if self.min_recall else ""
        return f"{recall}false alarms ≤ {percent(self.max_false_alarms or self.false_alarms)}"

    def check(self) -> None:
        self.audit.check()
        if self.probe:
            check_readable(self.probe)

    def prepare(self) -> tuple[Examples, dict[str, Examples]]:
        """Read the examples and the shifted sets."""
        shifted = {}
        for name, path in self.shifted.items():
            try:
                shifted[name] = self.audit.model_copy(update={"data": path, "by": ()}).examples()
            except InputError as error:
                raise InputError(f"In the shifted set {name!r}: {error}") from error
        return self.audit.examples(), shifted

    def run(self, loaded: "Loaded", sets: tuple[Examples, dict[str, Examples]]) -> Monitor:
        with torch_required():
            from claimcard.workflows.monitor.procedure import monitor

        examples, shifted = sets
        options = self.audit.options
        watch = monitor(
            self.audit.configure(loaded),
            examples,
            options.sites or None,
            false_alarms=self.false_alarms,
            shifted=shifted,
            probe=self.probe,
            seed=options.seed,
        )
        return watch.without_examples() if self.audit.no_examples else watch

    def failure(self, watch: Monitor) -> str | None:
        return gate_failure(watch, self.min_recall, self.max_false_alarms) if self.expected else None
