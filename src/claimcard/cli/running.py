"""Helpers for the commands that save a result: jobs, output folders, resuming and redaction."""

import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Context

from claimcard.core.constants import METRICS, check_name, names_a_function
from claimcard.core.errors import printable

if TYPE_CHECKING:
    from claimcard.core.output_folder import Kind, OutputFolder
    from claimcard.report.result import Result
    from claimcard.workflows.gate.jobs import Job

# The options that name an input file or folder. A model or a function is given as `file.py:function`.
INPUT_OPTIONS = {"model", "model_a", "model_b", "checkpoint", "judge", "function", "candidate", "steering", "vector"}
INPUT_OPTIONS |= {"data", "keep", "guard", "pairs", "contexts", "categories", "metric", "evaluate"}


def job_of(context: Context, **changes: Any) -> "Job":
    """Build a `Job` from the command's model, data and options."""
    from claimcard.workflows.gate.jobs import Job

    options = {name: value for name, value in (context.params | changes).items() if value not in (None, (), [])}
    return Job.of({name: value for name, value in options.items() if name in Job.flags()}, "the command")


def changed_options(context: Context) -> dict[str, Any]:
    """Return the command's arguments that differ from their defaults."""
    passed = {name: value for name, value in context.params.items() if value not in (None, (), [])}
    defaults = {parameter.name: parameter.default for parameter in context.command.params}
    return {name: value for name, value in passed.items() if value != defaults[name]}


def _flatten_strings(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _flatten_strings(value)
        elif isinstance(value, str | Path):
            yield str(value)


def input_paths(arguments: Mapping[str, Any]) -> list[Path]:
    """Return the input paths that a command's arguments may refer to."""
    named = _flatten_strings(value for key, value in arguments.items() if key in INPUT_OPTIONS)
    return [Path(path) for text in named for path in (text, text.rpartition(":")[0]) if path]


def numbered_name(number: int, title: str) -> str:
    """Return a file name such as `1-gendered-words`."""
    slug = re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")
    return f"{number}-{slug[:60]}"


def open_output_folder(context: Context, out: Path, kind: "Kind | str") -> "OutputFolder":
    """Lock the output folder until the command ends, and fail early if this kind of result cannot be saved there."""
    from claimcard.core.output_folder import output_folder, report_kind

    kind = report_kind(kind) if isinstance(kind, str) else kind
    return context.with_resource(output_folder(out, kind, input_paths(context.params)))


@contextmanager
def resumable(folder: "OutputFolder", no_examples: bool = False) -> Iterator[Path]:
    """Yield a folder for caching finished work. It is deleted on success, and otherwise left for the next run."""
    from claimcard.workflows.gate.jobs import WORK_FOLDER

    work = folder.path / WORK_FOLDER
    cache = work / "no-examples" if no_examples else work
    for other in work.glob("*") if no_examples else ():
        if other != cache:  # Left by a run without --no-examples, so it may contain the tokens of replies.
            shutil.rmtree(other, ignore_errors=True)
    try:
        yield cache
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to resume.", file=sys.stderr)
        raise
    shutil.rmtree(work, ignore_errors=True)


def redacting(no_examples: bool, *arguments: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Redact the data from output and errors in the block. Verdicts and the user's own arguments may still appear."""
    from claimcard.core.privacy import examples_hidden
    from claimcard.evidence.measurements import Verdict

    texts = [text for mapping in arguments for text in _flatten_strings(mapping.values())]
    paths = [path for mapping in arguments for path in input_paths(mapping)]
    public = [*texts, *map(str, paths), *(path.name for path in paths), *(verdict.value for verdict in Verdict)]
    return examples_hidden(public if no_examples else None)


def save_and_show(result: "Result", folder: "OutputFolder") -> None:
    result._stage(folder)
    folder.publish()
    show_saved(result, folder)


def show_saved(result: "Result", folder: "OutputFolder", details: bool = False) -> None:
    stem = folder.path / result.kind
    print(result.details() if details else result, "", printable(f"Saved {stem}.json and {stem}.html."), sep="\n")


def checked_metric(name: str) -> str:
    """Return a metric's name in its standard spelling, or `file.py:function` if that file exists."""
    from claimcard.workflows.gate.jobs import check_function

    if names_a_function(name):
        check_function(name)
        return name
    check_name("metric", spelling := name.lower().replace("-", "_"), METRICS)
    return spelling


def loaded_metric(name: str) -> Any:
    from claimcard.core.user_code import load_function

    return load_function(name) if names_a_function(name) else name


def check_source(name: str, sites: list[str] | None) -> None:
    """Validate a model and its site names, or a file of saved activations, whose layers may have any names."""
    from claimcard.core.constants import names_activations
    from claimcard.core.files import check_readable
    from claimcard.workflows.gate.jobs import check_model, check_sites

    if names_activations(name):
        check_readable(Path(name))
    else:
        check_model(name)
        check_sites(sites or ())


def load_source(context: Context, name: str) -> Any:
    """Load a model with the command's options, or return the path of saved activations."""
    from claimcard.core.constants import names_activations
    from claimcard.model.subject import Subject
    from claimcard.workflows.gate.jobs import parse_template_kwargs

    keys = context.params.keys() & {"device", "dtype", "revision", "trust_remote_code", "chat", "truncate"}
    options = {key: context.params[key] for key in keys}
    options["chat_template_kwargs"] = parse_template_kwargs(context.params.get("chat_template_kwargs"))
    return Path(name) if names_activations(name) else Subject.load(name, **options)
