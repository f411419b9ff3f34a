"""What the commands that save a result have in common."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Context

from claimcard.core.text import printable

if TYPE_CHECKING:
    from claimcard.core.result import Result
    from claimcard.gate.jobs import Job


def job_of(context: Context, **changes: Any) -> "Job":
    """The model, the data and the options that a command names."""
    from claimcard.gate.jobs import Job

    given = {name: value for name, value in (context.params | changes).items() if value not in (None, (), [])}
    return Job.of({name: value for name, value in given.items() if name in Job.flags()}, "the command")


@contextmanager
def resumable(out: Path) -> Iterator[Path]:
    """A folder for finished work. It goes when the block ends well, and otherwise stays for the next run."""
    work = out / ".claimcard-work"
    try:
        yield work
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to resume.", file=sys.stderr)
        raise
    shutil.rmtree(work, ignore_errors=True)


def check_out(out: Path, kind: str) -> None:
    """Fail now if a result of this kind could not be saved."""
    from claimcard.core.files import check_writable

    check_writable(out, [f"{kind}.json", f"{kind}.html"])


def finish(result: "Result", out: Path) -> None:
    result.save(out)
    print(result, "", printable(f"Saved {out / result.kind}.json and {out / result.kind}.html."), sep="\n")


def check_source(name: str, sites: list[str] | None) -> None:
    """A model, or saved states. The layers of those may have any names."""
    from claimcard.core.files import check_readable
    from claimcard.data.activations import names_activations
    from claimcard.gate.arguments import check_model, check_sites

    if names_activations(name):
        check_readable(Path(name))
    else:
        check_model(name)
        check_sites(sites or ())


def source_of(context: Context, name: str) -> Any:
    """A model, loaded with the command's options, or the path of saved states."""
    from claimcard.data.activations import names_activations
    from claimcard.models.subject import Subject

    keys = context.params.keys() & {"device", "dtype", "revision", "trust_remote_code", "chat"}
    options = {key: context.params[key] for key in keys}
    return Path(name) if names_activations(name) else Subject.load(name, **options)
