"""An audit as specified on the command line or in a suite file, with names and paths instead of objects.

Parsing and validating a job is fast, so mistakes in the arguments are reported immediately. The audit code and torch,
which takes seconds to import, are imported only when they are needed.
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from pydantic import StringConstraints, TypeAdapter, ValidationError, field_validator

from claimcard.core import constants
from claimcard.core.constants import COLUMN_PREFIX, ENDPOINT_PREFIX
from claimcard.core.errors import InputError, invalid_option_error, suggestion, torch_required
from claimcard.core.files import check_readable, is_file, is_folder, read_array
from claimcard.core.record import Record
from claimcard.core.site import Site, check_position, check_span_name
from claimcard.data.column_types import parse_column_types
from claimcard.data.examples import Examples
from claimcard.data.file_roles import read_columns
from claimcard.data.readers.dispatch import is_image_folder
from claimcard.data.roles import Resolved
from claimcard.evidence.card.card import ClaimCard
from claimcard.evidence.options import AuditOptions, Margins
from claimcard.model.outputs import OUTPUT_KINDS

if TYPE_CHECKING:
    from claimcard.model.endpoint.server import Server
    from claimcard.model.subject import Subject

    Loaded: TypeAlias = Subject | Server | None


_HUGGING_FACE_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
WORK_FOLDER = ".claimcard-work"
COLUMN_FIELDS = {"concept", "label", "pair", "group", "placebo", "by", "numeric", "encoding", "keep_answer_order"}
SUBJECT_FIELDS = {
    "output",
    "chat",
    "engine",
    "memory",
    "cache",
    "generate",
    "judge",
    "temperature",
    "samples",
    "truncate",
}
LOAD_FIELDS = {"device", "dtype", "revision", "trust_remote_code"}
SERVER_FIELDS = {"url", "concurrency", "max_calls", "key_variable", "timeout", "retries"}
# The fields that apply only to one kind of MODEL, by its prefix.
FIELDS_OF_PREFIX = {ENDPOINT_PREFIX: {*SERVER_FIELDS, "system", "request"}, COLUMN_PREFIX: {"best", "repeat"}}
# The fields of a network that also apply to those kinds.
SHARED_WITH_PREFIX = {
    ENDPOINT_PREFIX: {"answer", "judge", "generate", "temperature", "cache", "chat", "memory"},
    COLUMN_PREFIX: {"answer", "judge", "output", "cache", "memory"},
}
# Repeatable flags have singular names, whereas the Python options are plural.
OPTION_OF_FLAG = {"site": "sites", "replicate_seed": "seeds", "checkpoint": "checkpoints"}
MARGIN_OF_FLAG = {"margin": "mean", "size_margin": "size", "margin_unit": "unit", "decision_margin": "decisions"}


def check_dtype(name: str | None) -> None:
    if not any(name in spellings for spellings in constants.DTYPE_NAMES.values()):
        constants.check_name("dtype", name, constants.DTYPE_NAMES)


def check_sites(names: Iterable[str]) -> None:
    """Check the syntax of site names. Whether the modules exist is known only once the model is loaded."""
    for name in names:
        check_position(Site.parse(name), span_names=())


def check_model(source: str, may_be_deployed: bool = False) -> None:
    """Check that a local model path exists. Hugging Face names are not looked up."""
    if source.startswith((ENDPOINT_PREFIX, COLUMN_PREFIX)):
        if not may_be_deployed:
            raise InputError(f"{source!r} has no network to run. Use it with audit, screen or a suite.")
    elif constants.names_a_function(source):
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
        raise InputError(f"{source!r} names no function. Use the form file.py:function.")
    if not is_file(file):
        raise InputError(f"The file {file!r} does not exist. Check the path.")


class Job(Record):
    """One audit: the model and its settings, the data columns, the audit options, and the expected verdicts."""

    model: str
    device: str | None = None
    dtype: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    answer: tuple[str, ...] = ()
    output: str | None = None
    chat: bool = False
    chat_template_kwargs: str | None = None  # A JSON string, which both a flag and a generated suite can represent.
    truncate: int | None = None
    engine: str | None = None
    memory: float | None = None
    cache: Path | None = None
    generate: int | None = None
    judge: str | None = None
    temperature: float | None = None
    samples: int | None = None
    url: str | None = None
    system: str | None = None
    request: str | None = None  # A JSON string, like `chat_template_kwargs`.
    concurrency: int | None = None
    max_calls: int | None = None
    key_variable: str | None = None
    timeout: float | None = None
    retries: int | None = None
    best: str | None = None
    repeat: str | None = None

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
    keep_answer_order: bool = False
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
        return _as_list(value)

    @field_validator("chat_template_kwargs", "request", mode="before")
    @classmethod
    def _table_as_json(cls, value: Any) -> Any:
        return json.dumps(value, default=str) if isinstance(value, dict) else value

    @field_validator("truncate", mode="before")
    @classmethod
    def _reject_bool(cls, value: Any) -> Any:
        if isinstance(value, bool):  # pydantic would coerce true to 1.
            raise ValueError("give the number of tokens to keep, such as 512")
        return value

    @field_validator("output", "best", mode="before")
    @classmethod
    def _normalise_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @classmethod
    def flags(cls) -> set[str]:
        """Return the valid command-line flags, which are also the valid keys of a suite."""
        options = AuditOptions.model_fields.keys() - {"margins", *OPTION_OF_FLAG.values()}
        renamed = {"no_sites", *OPTION_OF_FLAG, *MARGIN_OF_FLAG}
        return (cls.model_fields.keys() - {"options"}) | options | renamed

    @classmethod
    def of(cls, flags: dict[str, Any], where: str, folder: Path = Path()) -> "Job":
        """Build a job from flags or suite keys. Paths are relative to `folder`. `where` names the source in errors."""
        for key in sorted(flags.keys() - cls.flags()):
            raise InputError(f"In {where}, {key!r} is not an option. {suggestion(key, sorted(cls.flags()))}")
        job_fields = {key: value for key, value in flags.items() if key in cls.model_fields}
        options = _parse_options({key: value for key, value in flags.items() if key not in job_fields}, where, folder)
        try:
            job = cls(**job_fields, options=options)
        except ValidationError as error:
            raise invalid_option_error(error, where, cls.flags()) from error
        paths = {"model": _resolve_model(job.model, folder), "data": folder / job.data}
        optional_paths = {
            "cache": job.cache and folder / job.cache,
            "judge": job.judge and _resolve_model(job.judge, folder),
        }
        return job.model_copy(update=paths | optional_paths)

    def check(self, may_be_deployed: bool = False, ray: str | None = None) -> None:
        """Validate everything that can be checked without loading the model or the examples."""
        check_dtype(self.dtype)
        constants.check_name("output kind", self.output, OUTPUT_KINDS)
        constants.check_name("engine", self.engine, constants.ENGINES)
        if "" in self.answer:
            raise InputError("An answer is empty. Give a word with its leading space, such as --answer ' is'.")
        if self.memory is not None and not 0 < self.memory < math.inf:
            raise InputError(f"memory is {self.memory!r}. Give a positive number of gigabytes.")
        if self.truncate is not None and self.truncate < 1:
            raise InputError(f"truncate is {self.truncate}. Give the number of tokens to keep, such as 512.")
        parse_template_kwargs(self.chat_template_kwargs)
        for model in self.options.checkpoints:
            check_model(model)
        check_model(self.model, may_be_deployed)
        self._check_deployed()
        if ray and self.is_endpoint:
            raise InputError("An endpoint's calls share one budget, so they run here. Use --concurrency, not --ray.")
        if sum(map(bool, (self.answer, self.answer_column, self.judge))) > 1:
            raise InputError("Give only one of --answer, --answer-column or --judge.")
        if self.judge and constants.names_a_function(self.judge):
            check_function(self.judge)
        for name in self.spans:
            check_span_name(name)
        for site in self.options.sites or ():
            check_position(site, self.spans)

    def _check_deployed(self) -> None:
        """Refuse the flags that do not apply to this kind of MODEL."""
        given = {name for name, value in self if value not in (None, ()) and value is not False}
        for prefix, fields in FIELDS_OF_PREFIX.items():
            if not self.model.startswith(prefix):
                stray, cause = given & fields, f"applies only if MODEL is {prefix}NAME"
            else:
                others = {*SUBJECT_FIELDS, *LOAD_FIELDS, "answer", "chat_template_kwargs"} - SHARED_WITH_PREFIX[prefix]
                stray, cause = given & others, f"does not apply to {prefix}NAME"
            for name in sorted(stray):
                raise InputError(f"--{name.replace('_', '-')} {cause}. Leave it out.")
        if self.is_endpoint:
            self._server()
            parse_template_kwargs(self.request, "request", '{"top_p": 0.9}')
            if not (self.answer or self.answer_column or self.judge):
                raise InputError("Say how to read a reply, with --answer for each possible answer, or with --judge.")

    @property
    def is_endpoint(self) -> bool:
        return self.model.startswith(ENDPOINT_PREFIX)

    def _server(self) -> "Server":
        from claimcard.model.endpoint.server import Server

        return Server(self.url or "", **self.model_dump(include=SERVER_FIELDS - {"url"}, exclude_none=True))

    @property
    def spans(self) -> dict[str, str]:
        """The column for each span name, parsed from `NAME=COL`, or from `COL` if the name is the same."""
        spans = {}
        for spec in self.span:
            name, _, column = spec.partition("=")
            if name.strip() in spans:
                raise InputError(f"The span {name.strip()!r} is given twice. Give each span a unique name.")
            spans[name.strip()] = column or name
        return spans

    @property
    def column_types(self) -> dict[str, str]:
        return parse_column_types(self.column_type)

    def columns(self) -> Resolved:
        inputs = input_columns(self.model, self.data, self.input)
        return read_columns(
            self.data,
            input=inputs,
            answers=self.answer_column,
            spans=self.spans,
            column_types=self.column_types,
            **self.model_dump(include=COLUMN_FIELDS),
        )

    def examples(self) -> Examples:
        return Examples._of_columns(self.columns())

    def prepare(self) -> Examples:
        """Read the examples and open the candidate files, which validates everything except the model."""
        examples = self.examples()
        if self.options.has_custom_candidate:
            with torch_required():
                from claimcard.mechanism.candidates.request import parse_request
            parse_request(self.options.candidate, self.options.sites)
        return examples

    @property
    def loading(self) -> tuple[Any, ...]:
        """The model and its loading options. Jobs with equal values can share one loaded model."""
        return self.model, *self.model_dump(include=LOAD_FIELDS | SERVER_FIELDS).values()

    def load(self) -> "Loaded":
        """Return the part of the model that jobs can share: its weights, or its server with the call budget."""
        from claimcard.model.subject import Subject

        if self.model.startswith(COLUMN_PREFIX):
            return None
        return self._server() if self.is_endpoint else Subject.load(self.model, **self.model_dump(include=LOAD_FIELDS))

    def configure(self, loaded: "Loaded", examples: Examples | None = None) -> "Subject":
        from claimcard.model.endpoint.endpoint import Endpoint
        from claimcard.model.recorded import Recorded
        from claimcard.model.runner import endpoint_of
        from claimcard.model.subject import Subject

        name = self.model.partition(":")[2]
        if loaded is None:
            return Subject(
                Recorded(name, answers=self.answer, **self.model_dump(include={"judge", "output", "best", "repeat"}))
            )
        # A reply may repeat its prompt, so under no_examples only a cache that the user named may hold replies.
        is_private = self.no_examples and self.cache is not None and WORK_FOLDER in self.cache.parts
        if not isinstance(loaded, Subject):
            marks = examples.inputs.marks if examples and self.answer_column else None
            answers = sorted(map(str, marks[0].answers)) if marks else self.answer
            settings = self.model_dump(include={"judge", "generate", "temperature", "system"}, exclude_none=True)
            request = parse_template_kwargs(self.request, "request")
            cache = None if is_private else self.cache
            endpoint = Endpoint(loaded.url, name, answers=answers, request=request, cache=cache, **settings)
            endpoint._server = loaded
            return Subject(endpoint)
        fields = SUBJECT_FIELDS - ({"cache"} if is_private and endpoint_of(loaded.interface) else set())
        kwargs = parse_template_kwargs(self.chat_template_kwargs)
        return loaded.configured(answers=self.answer, chat_template_kwargs=kwargs, **self.model_dump(include=fields))

    def run(self, loaded: "Loaded", examples: Examples, **run_options: Any) -> ClaimCard:
        from claimcard.model.subject import check_uses_cache
        from claimcard.workflows.audit.procedure import run_audit

        subject = self.configure(loaded, examples)
        if self.cache and WORK_FOLDER not in self.cache.parts:  # The automatic cache for resuming is exempt.
            check_uses_cache(subject)
        card = run_audit(subject, examples, self.options, **run_options)
        return card.without_examples() if self.no_examples else card


def parse_template_kwargs(
    text: str | None, name: str = "chat_template_kwargs", example: str = '{"enable_thinking": false}'
) -> dict[str, Any]:
    """Parse the options of a chat template, or of a request, from a JSON object."""
    try:
        kwargs = json.loads(text or "{}")
    except (ValueError, RecursionError):
        kwargs = None
    if not isinstance(kwargs, dict):
        raise InputError(f"{name} is {text!r:.60}. Write a JSON object, such as '{example}'.")
    return kwargs


def input_columns(model: str, data: Path, columns: Sequence[str]) -> Sequence[str]:
    """Return the input columns. Only a file.py:function model accepts a whole table, so others need --input."""
    if not columns and is_image_folder(data):
        return ["image"]
    if not (columns or constants.names_a_function(model) or model.startswith(COLUMN_PREFIX)):
        raise InputError(f"Specify which column of {data.name} holds the inputs, with --input COL.")
    return columns


def _parse_options(flags: dict[str, Any], where: str, folder: Path) -> AuditOptions:
    options: dict[str, Any] = {}
    margins = {}
    for flag, value in flags.items():
        if flag in MARGIN_OF_FLAG:
            margins[MARGIN_OF_FLAG[flag]] = value
        elif flag in OPTION_OF_FLAG:
            options[OPTION_OF_FLAG[flag]] = _as_list(value)
        else:
            options[flag] = value
    try:
        options["margins"] = Margins(**_MarginFlags(**margins).model_dump(exclude_unset=True))
    except ValidationError as error:
        raise invalid_option_error(error, f"the margins of {where}", ()) from error

    sites = options["sites"] = _parse_sites(options.get("sites"), options.pop("no_sites", False), where)
    options["checkpoints"] = [_resolve_model(str(name), folder) for name in options.get("checkpoints", ())]
    if "candidate" in options:
        options["candidate"] = [_parse_candidate(str(name), folder, sites) for name in _as_list(options["candidate"])]
    if "steering" in options:
        options["steering"] = read_array(folder / str(options["steering"]))
        if not sites:
            raise InputError("A steering vector belongs to one site, so name the site (--site).")
    return AuditOptions.of(where, **options)


def _parse_sites(sites: Any, no_sites: Any, where: str) -> Any:
    """Return the named sites, an empty list for no sites, or None for the model's default sites."""
    try:
        sites_disabled = TypeAdapter(bool).validate_python(no_sites)
    except ValidationError as error:
        raise InputError(f"In {where}, 'no_sites' is {no_sites!r}. Write true or false.") from error
    if sites_disabled and sites:
        raise InputError("--site and --no-sites contradict each other. Give one of them.")
    return [] if sites_disabled else sites or None


class _MarginFlags(Record):
    """Margins as written in flags or a suite, where numbers may be quoted."""

    mean: float | None = None
    size: float | None = None
    unit: Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)] | None = None
    decisions: float | None = None


def _parse_candidate(name: str, folder: Path, sites: Any) -> str | Path:
    """Return a candidate source's name (case-insensitive), or the path of a saved subspace or an autoencoder."""
    source = name.strip().lower().replace("-", "_")
    path = folder / name
    if source in constants.CANDIDATE_SOURCES:
        return source
    if name.endswith((".safetensors", ".npy")):
        check_readable(path)
    if is_folder(path) and len(sites or ()) != 1:
        raise InputError("An autoencoder belongs to one site. Name exactly one site (--site).")
    return path if is_file(path) or is_folder(path) else name


def _resolve_model(model: str, folder: Path) -> str:
    """Resolve a model path relative to `folder`. A Hugging Face name is returned unchanged."""
    is_path = constants.names_a_function(model) or is_folder(folder / model) or is_file(folder / model)
    return str(folder / model) if is_path and folder != Path() else model


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]
