"""An audit as the command line or a suite file describes it, with names and paths in place of objects.

Reading and checking one needs no torch, so what does is imported where it is used.
"""

import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError, field_validator

from claimcard.auditing.actions import Role
from claimcard.auditing.card import ClaimCard
from claimcard.auditing.checks import check_job, check_model, source_named
from claimcard.auditing.gate import verdicts_named
from claimcard.causal.records import DECISION_MARGIN, Margins
from claimcard.core.choices import names_a_function
from claimcard.core.errors import InputError, listing, suggestion
from claimcard.core.files import is_file, is_folder, read_array, read_text
from claimcard.core.record import Record
from claimcard.core.site import Site
from claimcard.data.readers import is_image_folder
from claimcard.data.reading import FileColumns, read_columns

if TYPE_CHECKING:
    from claimcard.core.subspace import Subspace
    from claimcard.data.examples import Examples
    from claimcard.discovery.autoencoder import SparseAutoencoder
    from claimcard.models.subject import Subject

SUITE_FORMAT = 1
COLUMNS = {"concept", "label", "pair", "group", "placebo", "by", "numeric", "encoding"}
CALLING = {"output", "chat", "engine", "memory", "cache"}
LOADING = {"device", "dtype", "revision", "trust_remote_code"}


class Job(Record):
    """The fields are the options of `claimcard audit`, and a suite's `name` and `expect`."""

    model: str
    data: Path
    input: tuple[str, ...] = ()
    concept: str
    label: str | None = None
    pair: str | None = None
    group: str | None = None
    placebo: str | None = None
    by: tuple[str, ...] = ()
    numeric: bool = False
    encoding: str = "utf-8"
    answer: tuple[str, ...] = ()
    output: str | None = None
    chat: bool = False
    engine: str | None = None
    memory: float | None = None
    cache: Path | None = None
    device: str | None = None
    dtype: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    site: tuple[str, ...] = ()
    decision: str | None = None
    role: Role | None = None
    candidate: tuple[str, ...] = ("mean_shift",)
    steering: Path | None = None
    controls: int | None = None
    replicate_seed: tuple[int, ...] = ()
    checkpoint: tuple[str, ...] = ()
    margin: float = 0.1
    size_margin: float | None = None
    margin_unit: str = "sigma"
    decision_margin: float = DECISION_MARGIN
    threshold: float | None = None
    top: float | None = None
    seed: int = 0
    no_examples: bool = False
    name: str = ""
    expect: tuple[str, ...] = ()

    @field_validator(
        "input", "by", "answer", "site", "candidate", "replicate_seed", "checkpoint", "expect", mode="before"
    )
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str | int) else value

    @field_validator("decision", "role", "output", "margin_unit", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @classmethod
    def of(cls, options: dict[str, Any], where: str) -> "Job":
        try:
            return cls(**options)
        except ValidationError as error:
            fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
            key = str(fault["loc"][0])
            remedy = (
                suggestion(key, cls.model_fields)
                if fault["type"] == "extra_forbidden"
                else f"Give {key!r} a valid value."
            )
            raise InputError(f"In {where}, {key!r} is wrong: {fault['msg']}. {remedy}") from error

    def check(self) -> None:
        """Refuse what is wrong with the options, as far as that shows without the model and the examples."""
        check_job(self)
        check_model(self.model)

    def margins(self) -> Margins:
        return Margins(self.margin, self.size_margin, self.margin_unit, self.decision_margin)

    def columns(self) -> FileColumns:
        if not (self.input or is_image_folder(self.data)):
            raise InputError(f"Say which column of {self.data.name} holds the inputs, with --input COL.")
        return read_columns(self.data, input=self.input or ["image"], **self.model_dump(include=COLUMNS))

    def examples(self) -> "Examples":
        columns = self.columns()
        # Only now, so that a missing file or column is refused without waiting for torch.
        from claimcard.data.examples import Examples

        return Examples._of_columns(columns)

    def prepare(self) -> tuple["Examples", dict[str, Any]]:
        """Read all but the model. Gives the examples, and the other arguments of `audit`."""
        examples = self.examples()
        from claimcard.auditing.plan import Plan

        sites = [Site.parse(name) for name in self.site] or None
        candidate = [_candidate(name) for name in self.candidate]
        steering = read_array(self.steering) if self.steering else None
        Plan.of(sites, candidate, steering, decision=self.decision)
        return examples, {
            **self.model_dump(include={"seed", "decision", "role", "controls", "threshold", "top"}),
            "sites": sites,
            "margins": self.margins(),
            "candidate": candidate,
            "steering": steering,
            "seeds": self.replicate_seed,
            "checkpoints": self.checkpoint,
        }

    @property
    def loading(self) -> tuple[Any, ...]:
        """Jobs that agree in this can share one loaded model."""
        return self.model, *self.model_dump(include=LOADING).values()

    def load(self) -> "Subject":
        from claimcard.models.subject import Subject

        return Subject.load(self.model, **self.model_dump(include=LOADING))

    def configure(self, subject: "Subject") -> "Subject":
        return subject.configured(answers=self.answer, **self.model_dump(include=CALLING))

    def run(self, subject: "Subject", examples: "Examples", arguments: dict[str, Any]) -> ClaimCard:
        from claimcard.auditing.procedure import audit

        card = audit(self.configure(subject), examples, **arguments)
        return card.without_examples() if self.no_examples else card


def _candidate(name: str) -> "str | Subspace | SparseAutoencoder":
    from claimcard.core.subspace import Subspace
    from claimcard.discovery.autoencoder import SparseAutoencoder

    if source := source_named(name):
        return source
    return SparseAutoencoder.load(name) if is_folder(name) else Subspace.load(name)


def read_suite(path: Path) -> list[Job]:
    """Keys at the top are defaults for every `[[audit]]`. A list of models makes one job for each."""
    try:
        suite = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path.name} is not TOML: {error}. Mend that line.") from error
    version, entries = suite.pop("format", SUITE_FORMAT), suite.pop("audit", None)
    if str(version) != str(SUITE_FORMAT):
        raise InputError(
            f"{path.name} has suite format {version!r}, and this release reads {SUITE_FORMAT}. Upgrade it."
        )
    if not entries or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{path.name} has no [[audit]] table. Add one for each audit.")
    jobs = []
    for number, entry in enumerate(entries, start=1):
        # An audit's own operating point replaces the suite's, of either kind.
        shared = {key: value for key, value in suite.items() if not (_is_point(key) and any(map(_is_point, entry)))}
        options = {key.lower().replace("-", "_"): value for key, value in (*shared.items(), *entry.items())}
        models = (
            options["model"] if isinstance(options.get("model"), list) and options["model"] else [options.get("model")]
        )
        for model in models:
            job = Job.of(options | {"model": model}, where := f"audit {number} of {path.name}")
            if not verdicts_named(job.expect):
                raise InputError(f'{where.capitalize()} expects no verdict. Add one, such as expect = "unused".')
            name = (job.name or job.concept) + (f" in {job.model}" if len(models) > 1 else "")
            jobs.append(_beside(path.parent, job).model_copy(update={"name": name}))
    names = [job.name for job in jobs]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise InputError(f"Several audits in {path.name} are called {listing(repeated)}. Give each a name of its own.")
    return jobs


def _is_point(key: str) -> bool:
    return key.lower() in ("threshold", "top")


def _beside(folder: Path, job: Job) -> Job:
    """Paths in a suite are relative to its file."""

    def located(name: str) -> str:
        is_path = names_a_function(name) or is_folder(folder / name) or is_file(folder / name)
        return str(folder / name) if is_path else name

    paths = {
        "data": folder / job.data,
        "steering": job.steering and folder / job.steering,
        "cache": job.cache and folder / job.cache,
    }
    names = {
        "model": located(job.model),
        "candidate": tuple(name if source_named(name) else located(name) for name in job.candidate),
        "checkpoint": tuple(map(located, job.checkpoint)),
    }
    return job.model_copy(update=paths | names)
