"""An audit as the command line or a suite file describes it, with names and paths in place of objects.

Reading and checking one is quick, so the audit and its libraries are imported only when it runs.
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import StringConstraints, TypeAdapter, ValidationError, field_validator

from claimcard.core import constants
from claimcard.core.errors import InputError, refusal, suggestion, torch_required
from claimcard.core.files import check_readable, is_file, is_folder, read_array
from claimcard.core.record import Record
from claimcard.core.site import Site, check_position, check_span_name
from claimcard.data.column_types import column_types
from claimcard.data.examples import Examples
from claimcard.data.file_roles import read_columns
from claimcard.data.readers.dispatch import is_image_folder
from claimcard.data.roles import Resolved
from claimcard.evidence.card.card import ClaimCard
from claimcard.evidence.options import AuditOptions, Margins
from claimcard.model.outputs import OUTPUT_KINDS

if TYPE_CHECKING:
    from claimcard.model.subject import Subject

# MERGED: Refusing a mistake in the arguments at once. Nothing here imports torch, which takes seconds.


_HUGGING_FACE_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def check_dtype(name: str | None) -> None:
    if not any(name in spellings for spellings in constants.DTYPE_NAMES.values()):
        constants.check_name("dtype", name, constants.DTYPE_NAMES)


def check_sites(names: Iterable[str]) -> None:
    """Their form alone. Only the model can tell whether it has such a module."""
    for name in names:
        check_position(Site.parse(name), span_names=())


def check_model(source: str) -> None:
    """A file or a folder must exist. Only the Hub can tell whether it has a name."""
    if constants.names_a_function(source):
        check_function(source)
    elif not is_folder(source) and (is_file(source) or not _HUGGING_FACE_NAME.fullmatch(source)):
        cause = f"{source!r} is a single file" if is_file(source) else f"The folder {source!r} does not exist"
        raise InputError(
            f"{cause}. Give a Hugging Face name, a folder with config.json and safetensors weights, or "
            "file.py:function."
        )


def check_function(source: str) -> None:
    file, _, name = source.rpartition(":")
    if not file.endswith(".py") or not name:
        raise InputError(f"{source!r} names no function. Write file.py:function.")
    if not is_file(file):
        raise InputError(f"The file {file!r} does not exist. Check the path.")


WORK = ".claimcard-work"
COLUMNS = {"concept", "label", "pair", "group", "placebo", "by", "numeric", "encoding"}
CALLING = {"output", "chat", "engine", "memory", "cache", "generate", "judge", "temperature", "samples", "truncate"}
LOADING = {"device", "dtype", "revision", "trust_remote_code"}
# A flag that can be repeated is singular, where the option in Python is plural.
OPTION_OF_FLAG = {"site": "sites", "replicate_seed": "seeds", "checkpoint": "checkpoints"}
MARGIN_OF_FLAG = {"margin": "mean", "size_margin": "size", "margin_unit": "unit", "decision_margin": "decisions"}


class Job(Record):
    """Which model to load and how to call it, which columns to read, the audit's options, and what a suite expects."""

    model: str
    device: str | None = None
    dtype: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    answer: tuple[str, ...] = ()
    output: str | None = None
    chat: bool = False
    chat_template_kwargs: str | None = None  # As JSON, the form that both a flag and a written suite can hold.
    truncate: int | None = None
    engine: str | None = None
    memory: float | None = None
    cache: Path | None = None
    generate: int | None = None
    judge: str | None = None
    temperature: float | None = None
    samples: int | None = None

    data: Path
    input: tuple[str, ...] = ()
    concept: str | tuple[str, ...]
    label: str | None = None
    pair: str | None = None
    group: str | None = None
    placebo: str | None = None
    by: tuple[str, ...] = ()
    numeric: bool = False
    answer_column: tuple[str, ...] = ()
    span: tuple[str, ...] = ()
    column_type: tuple[str, ...] = ()
    encoding: str = "utf-8"

    options: AuditOptions
    no_examples: bool = False
    csv: bool = False
    figures: bool = False
    name: str = ""
    expect: tuple[str, ...] = ()

    @field_validator("input", "by", "answer", "answer_column", "span", "column_type", "expect", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return _listed(value)

    @field_validator("chat_template_kwargs", mode="before")
    @classmethod
    def _table_as_json(cls, value: Any) -> Any:
        return json.dumps(value, default=str) if isinstance(value, dict) else value

    @field_validator("truncate", mode="before")
    @classmethod
    def _not_a_switch(cls, value: Any) -> Any:
        if isinstance(value, bool):  # pydantic would read true as one token.
            raise ValueError("give the number of tokens to keep, such as 512")
        return value

    @field_validator("output", mode="before")
    @classmethod
    def _in_any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @classmethod
    def flags(cls) -> set[str]:
        """The flags of the command, and the keys of a suite."""
        options = AuditOptions.model_fields.keys() - {"margins", *OPTION_OF_FLAG.values()}
        renamed = {"no_sites", *OPTION_OF_FLAG, *MARGIN_OF_FLAG}
        return (cls.model_fields.keys() - {"options"}) | options | renamed

    @classmethod
    def of(cls, given: dict[str, Any], where: str, folder: Path = Path()) -> "Job":
        """From flags or keys, whose paths are relative to `folder`. `where` names them in an error."""
        for key in sorted(given.keys() - cls.flags()):
            raise InputError(f"In {where}, {key!r} is no option. {suggestion(key, sorted(cls.flags()))}")
        own = {key: value for key, value in given.items() if key in cls.model_fields}
        options = _options({key: value for key, value in given.items() if key not in own}, where, folder)
        try:
            job = cls(**own, options=options)
        except ValidationError as error:
            raise refusal(error, where, cls.flags()) from error
        paths = {"model": _located(job.model, folder), "data": folder / job.data}
        others = {"cache": job.cache and folder / job.cache, "judge": job.judge and _located(job.judge, folder)}
        return job.model_copy(update=paths | others)

    def check(self) -> None:
        """Refuse what is wrong, as far as that shows without the model and the examples."""
        check_dtype(self.dtype)
        constants.check_name("output kind", self.output, OUTPUT_KINDS)
        constants.check_name("engine", self.engine, constants.ENGINES)
        if "" in self.answer:
            raise InputError("An answer is empty. Give a word with its leading space, such as --answer ' is'.")
        if self.memory is not None and not 0 < self.memory < math.inf:
            raise InputError(f"memory is {self.memory!r}. Give a positive number of gigabytes.")
        if self.truncate is not None and self.truncate < 1:
            raise InputError(f"truncate is {self.truncate}. Give the number of tokens to keep, such as 512.")
        template_kwargs(self.chat_template_kwargs)
        for model in (*self.options.checkpoints, self.model):
            check_model(model)
        if sum(map(bool, (self.answer, self.answer_column, self.judge))) > 1:
            raise InputError("Give only one kind of outcome: --answer, --answer-column or --judge.")
        if self.judge and constants.names_a_function(self.judge):
            check_function(self.judge)
        for name in self.spans:
            check_span_name(name)
        for site in self.options.sites or ():
            check_position(site, self.spans)

    @property
    def spans(self) -> dict[str, str]:
        """The column of each span, from `NAME=COL`, or from `COL` where that is the name too."""
        spans = {}
        for given in self.span:
            name, _, column = given.partition("=")
            if name.strip() in spans:
                raise InputError(f"The span {name.strip()!r} is given twice. Give each a name of its own.")
            spans[name.strip()] = column or name
        return spans

    @property
    def column_types(self) -> dict[str, str]:
        return column_types(self.column_type)

    def columns(self) -> Resolved:
        inputs = input_columns(self.model, self.data, self.input)
        return read_columns(
            self.data,
            input=inputs,
            answers=self.answer_column,
            spans=self.spans,
            column_types=self.column_types,
            **self.model_dump(include=COLUMNS),
        )

    def examples(self) -> Examples:
        return Examples._of_columns(self.columns())

    def prepare(self) -> Examples:
        """Read the examples, and open the candidates' files, so that all but the model has been checked."""
        examples = self.examples()
        if self.options.names_a_candidate:
            with torch_required():
                from claimcard.mechanism.candidates.request import request_of
            request_of(self.options.candidate, self.options.sites)
        return examples

    @property
    def loading(self) -> tuple[Any, ...]:
        """Jobs that agree in this can share one loaded model."""
        return self.model, *self.model_dump(include=LOADING).values()

    def load(self) -> "Subject":
        from claimcard.model.subject import Subject

        return Subject.load(self.model, **self.model_dump(include=LOADING))

    def configure(self, subject: "Subject") -> "Subject":
        kwargs = template_kwargs(self.chat_template_kwargs)
        return subject.configured(answers=self.answer, chat_template_kwargs=kwargs, **self.model_dump(include=CALLING))

    def run(self, subject: "Subject", examples: Examples, **running: Any) -> ClaimCard:
        from claimcard.model.subject import check_uses_cache
        from claimcard.workflows.audit.procedure import run_audit

        subject = self.configure(subject)
        if self.cache and WORK not in self.cache.parts:  # A command's own folder for resuming was not asked for.
            check_uses_cache(subject)
        card = run_audit(subject, examples, self.options, **running)
        return card.without_examples() if self.no_examples else card


def template_kwargs(text: str | None) -> dict[str, Any]:
    """The options of a chat template, from a JSON object."""
    try:
        kwargs = json.loads(text or "{}")
    except (ValueError, RecursionError):
        kwargs = None
    if not isinstance(kwargs, dict):
        raise InputError(
            f"chat_template_kwargs is {text!r:.60}. Write a JSON object, such as '{{\"enable_thinking\": false}}'."
        )
    return kwargs


def input_columns(model: str, data: Path, named: Sequence[str]) -> Sequence[str]:
    """Only the user's own model may take a whole table, so any other needs its column named."""
    if not named and is_image_folder(data):
        return ["image"]
    if not (named or constants.names_a_function(model)):
        raise InputError(f"Say which column of {data.name} holds the inputs, with --input COL.")
    return named


def _options(flags: dict[str, Any], where: str, folder: Path) -> AuditOptions:
    options: dict[str, Any] = {}
    margins = {}
    for flag, value in flags.items():
        if flag in MARGIN_OF_FLAG:
            margins[MARGIN_OF_FLAG[flag]] = value
        elif flag in OPTION_OF_FLAG:
            options[OPTION_OF_FLAG[flag]] = _listed(value)
        else:
            options[flag] = value
    try:
        options["margins"] = Margins(**_MarginFlags(**margins).model_dump(exclude_unset=True))
    except ValidationError as error:
        raise refusal(error, f"the margins of {where}", ()) from error

    sites = options["sites"] = _sites(options.get("sites"), options.pop("no_sites", False), where)
    options["checkpoints"] = [_located(str(name), folder) for name in options.get("checkpoints", ())]
    if "candidate" in options:
        options["candidate"] = [_candidate(str(name), folder, sites) for name in _listed(options["candidate"])]
    if "steering" in options:
        options["steering"] = read_array(folder / str(options["steering"]))
        if not sites:
            raise InputError("Say which site this steering belongs to: name the site (--site).")
    return AuditOptions.of(where, **options)


def _sites(named: Any, no_sites: Any, where: str) -> Any:
    """The named sites, an empty list for no sites, or None for the model's default ones."""
    try:
        wants_none = TypeAdapter(bool).validate_python(no_sites)
    except ValidationError as error:
        raise InputError(f"In {where}, 'no_sites' is {no_sites!r}. Write true or false.") from error
    if wants_none and named:
        raise InputError("--site and --no-sites contradict each other. Give one of them.")
    return [] if wants_none else named or None


class _MarginFlags(Record):
    """A suite may quote its numbers."""

    mean: float | None = None
    size: float | None = None
    unit: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)] | None = None
    decisions: float | None = None


def _candidate(name: str, folder: Path, sites: Any) -> str | Path:
    """The name of a source, in any case, or else the path of a saved subspace or of an autoencoder."""
    source = name.strip().lower().replace("-", "_")
    path = folder / name
    if source in constants.CANDIDATE_SOURCES:
        return source
    if name.endswith((".safetensors", ".npy")):
        check_readable(path)
    if is_folder(path) and len(sites or ()) != 1:
        raise InputError("An autoencoder belongs to one site. Name that site, and no other (--site).")
    return path if is_file(path) or is_folder(path) else name


def _located(model: str, folder: Path) -> str:
    """A model's name stays as it is, and its path is taken from the folder."""
    is_path = constants.names_a_function(model) or is_folder(folder / model) or is_file(folder / model)
    return str(folder / model) if is_path and folder != Path() else model


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]
