"""Refusing a mistake in the arguments at once. Nothing here imports torch, which takes seconds."""

import math
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from claimcard.auditing.ladder import DECISIONS
from claimcard.core import choices
from claimcard.core.errors import InputError, listing
from claimcard.core.files import check_readable, is_file, is_folder, read_array
from claimcard.core.operating_point import OperatingPoint
from claimcard.core.outputs import OUTPUT_KINDS
from claimcard.core.site import Site

if TYPE_CHECKING:
    from claimcard.auditing.jobs import Job

_HUGGING_FACE_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def check_job(job: "Job") -> None:
    """Every option of an audit but its model's name and its examples."""
    check_dtype(job.dtype)
    check_name("output kind", job.output, OUTPUT_KINDS)
    check_name("engine", job.engine, choices.ENGINES)
    check_name("decision", job.decision, DECISIONS)
    check_sites(job.site)
    job.margins()
    OperatingPoint(job.threshold, job.top)

    if "" in job.answer:
        raise InputError("An answer is empty. Give a word with its leading space, such as --answer ' is'.")
    if job.memory is not None and not 0 < job.memory < math.inf:
        raise InputError(f"memory is {job.memory!r}. Give a positive number of gigabytes.")
    if job.controls is not None and job.controls < choices.FEWEST_CONTROLS:
        raise InputError(
            f"{job.controls} controls are too few to beat by more than chance. Use {choices.FEWEST_CONTROLS} or more."
        )
    if min((job.seed, *job.replicate_seed)) < 0:
        raise InputError("A seed is negative. Give whole numbers, 0 or more.")

    for name in job.candidate:
        _check_candidate(name, job.site)
    for checkpoint in job.checkpoint:
        check_model(checkpoint)
    if job.steering:
        read_array(job.steering)
        if not job.site:
            raise InputError("Say which site this steering belongs to: name the site (--site).")


def check_name(what: str, name: str | None, known: Collection[str]) -> None:
    if name is not None and name not in known:
        raise InputError(f"Unknown {what} {name!r}. Use one of {listing(known, most=len(known))}.")


def check_dtype(name: str | None) -> None:
    if not any(name in spellings for spellings in choices.DTYPE_NAMES.values()):
        check_name("dtype", name, choices.DTYPE_NAMES)


def check_sites(names: Iterable[str]) -> None:
    """Their form alone. Only the model can tell whether it has such a module."""
    for name in names:
        Site.parse(name)


def check_model(source: str) -> None:
    """A file or a folder must exist. Only the Hub can tell whether it has a name."""
    if choices.names_a_function(source):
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


def source_named(candidate: str) -> str | None:
    """The source of candidates that this names, in any case. None for a path."""
    spelled = candidate.strip().lower().replace("-", "_")
    return spelled if spelled in choices.CANDIDATE_SOURCES else None


def _check_candidate(name: str, sites: Collection[str]) -> None:
    if source_named(name) or is_file(name):
        return
    if name.endswith(".safetensors"):
        check_readable(Path(name))
    if not is_folder(name):
        raise InputError(
            f"Unknown candidate {name!r}. Use one of {listing(choices.CANDIDATE_SOURCES, 12)}, a saved subspace, or "
            "an autoencoder's folder."
        )
    if len(sites) != 1:
        raise InputError("An autoencoder belongs to one site. Name that site, and no other (--site).")
