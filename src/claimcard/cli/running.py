"""What the commands that save a result have in common."""

import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Context

from claimcard.core.errors import printable

if TYPE_CHECKING:
    from claimcard.core.output_folder import Kind, OutputFolder
    from claimcard.report.result import Result
    from claimcard.workflows.gate.jobs import Job

# The options that name a file or a folder to read. A model or a function is named as `file.py:function`.
READ = {"model", "model_a", "model_b", "checkpoint", "judge", "function", "candidate", "steering", "vector"}
READ |= {"data", "keep", "guard", "pairs", "contexts", "categories"}


def job_of(context: Context, **changes: Any) -> "Job":
    """The model, the data and the options that a command names."""
    from claimcard.workflows.gate.jobs import Job

    given = {name: value for name, value in (context.params | changes).items() if value not in (None, (), [])}
    return Job.of({name: value for name, value in given.items() if name in Job.flags()}, "the command")


def _texts(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _texts(value)
        elif isinstance(value, str | Path):
            yield str(value)


def inputs_of(arguments: Mapping[str, Any]) -> list[Path]:
    """The paths that a command's arguments may name for reading."""
    named = _texts(value for key, value in arguments.items() if key in READ)
    return [Path(path) for text in named for path in (text, text.rpartition(":")[0]) if path]


def open_out(context: Context, out: Path, kind: "Kind | str") -> "OutputFolder":
    """Lock the folder until the command ends, and refuse now if a result of this kind could not be saved there."""
    from claimcard.core.output_folder import output_folder, report_kind

    kind = report_kind(kind) if isinstance(kind, str) else kind
    return context.with_resource(output_folder(out, kind, inputs_of(context.params)))


@contextmanager
def resumable(folder: "OutputFolder", no_examples: bool = False) -> Iterator[Path]:
    """A folder for finished work. It goes when the block ends well, and otherwise stays for the next run."""
    from claimcard.workflows.gate.jobs import WORK

    work = folder.path / WORK
    own = work / "no-examples" if no_examples else work
    for other in work.glob("*") if no_examples else ():
        if other != own:  # A run with examples left it, and it may hold the tokens of replies.
            shutil.rmtree(other, ignore_errors=True)
    try:
        yield own
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to resume.", file=sys.stderr)
        raise
    shutil.rmtree(work, ignore_errors=True)


def hiding(no_examples: bool, *arguments: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Around all work that has the data. Messages may still name verdicts, and the arguments that the user gave."""
    from claimcard.core.privacy import examples_hidden
    from claimcard.evidence.measurements import Verdict

    given = [text for each in arguments for text in _texts(each.values())]
    paths = [path for each in arguments for path in inputs_of(each)]
    public = [*given, *map(str, paths), *(path.name for path in paths), *(verdict.value for verdict in Verdict)]
    return examples_hidden(public if no_examples else None)


def finish(result: "Result", folder: "OutputFolder") -> None:
    result._stage(folder)
    folder.publish()
    show_saved(result, folder)


def show_saved(result: "Result", folder: "OutputFolder", details: bool = False) -> None:
    stem = folder.path / result.kind
    print(result.details() if details else result, "", printable(f"Saved {stem}.json and {stem}.html."), sep="\n")


def check_source(name: str, sites: list[str] | None) -> None:
    """A model, or saved states. The layers of those may have any names."""
    from claimcard.core.constants import names_activations
    from claimcard.core.files import check_readable
    from claimcard.workflows.gate.jobs import check_model, check_sites

    if names_activations(name):
        check_readable(Path(name))
    else:
        check_model(name)
        check_sites(sites or ())


def source_of(context: Context, name: str) -> Any:
    """A model, loaded with the command's options, or the path of saved states."""
    from claimcard.core.constants import names_activations
    from claimcard.model.subject import Subject
    from claimcard.workflows.gate.jobs import template_kwargs

    keys = context.params.keys() & {"device", "dtype", "revision", "trust_remote_code", "chat", "truncate"}
    options = {key: context.params[key] for key in keys}
    options["chat_template_kwargs"] = template_kwargs(context.params.get("chat_template_kwargs"))
    return Path(name) if names_activations(name) else Subject.load(name, **options)
