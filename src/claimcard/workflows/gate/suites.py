"""Read a suite: a TOML file of audits with their expected verdicts, and of monitors with their required rates."""

import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from claimcard.core.constants import ENDPOINT_PREFIX
from claimcard.core.errors import InputError, listing
from claimcard.core.files import read_text
from claimcard.core.privacy import without_mined_phrases
from claimcard.data.roles import INTERSECTION_SEPARATOR
from claimcard.report.document import capitalised
from claimcard.workflows.gate.expectations import parse_verdicts
from claimcard.workflows.gate.jobs import FIELDS_OF_PREFIX, SERVER_FIELDS, Job
from claimcard.workflows.gate.monitor_jobs import MonitorJob

FORMAT = 1
OPERATING_POINT = {"threshold", "top", "within"}


def read_suite(
    path: Path, overrides: dict[str, Any] | None = None, model: str | None = None, flags: dict[str, Any] | None = None
) -> list[Job]:
    """Read a suite's audits into jobs, one for each `[[audit]]` and model.

    Top-level keys are defaults for every audit. `overrides` replaces fields of every job, `flags` replaces keys of
    every audit, and `model`, which is relative to the working directory, replaces every audit's model.
    """
    return read_all(path, overrides, model, flags)[0]


def read_all(
    path: Path, overrides: dict[str, Any] | None = None, model: str | None = None, flags: dict[str, Any] | None = None
) -> tuple[list[Job], list[MonitorJob]]:
    """Read a suite's audits as `read_suite` does, and also its `[[monitor]]` tables."""
    try:
        suite = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path.name} is not TOML: {error}. Fix that line.") from error
    version = suite.pop("format", FORMAT)
    tables = {kind: suite.pop(kind, []) for kind in ("audit", "monitor")}
    if str(version) != str(FORMAT):
        raise InputError(
            f"{path.name} has suite format {version!r}, but this release reads {FORMAT}. Upgrade claimcard."
        )
    are_tables = all(
        isinstance(kind, list) and all(isinstance(each, dict) for each in kind) for kind in tables.values()
    )
    if not (are_tables and any(tables.values())):
        raise InputError(f"{path.name} has no [[audit]] table. Add one for each audit, or a [[monitor]] table.")

    jobs = []
    monitor_keys = []  # For each job after the audits, its own keys and their place in the file.
    for kind, number, audit in [(name, *each) for name in tables for each in enumerate(tables[name], start=1)]:
        keys = _with_defaults(flags or {}, _with_defaults(audit, suite))
        if model:  # A revision belongs to the suite's own model, and so does the trust in its code.
            keys |= {"model": model} | {key: (flags or {}).get(key) for key in ("revision", "trust_remote_code")}
            keys = {key: value for key, value in keys.items() if value is not None}
            if not model.startswith(ENDPOINT_PREFIX):
                keys = {key: value for key, value in keys.items() if key not in FIELDS_OF_PREFIX[ENDPOINT_PREFIX]}
        where = f"{kind} {number} of {path.name}"
        if kind == "audit":
            jobs += _jobs_of(keys, where, path.parent)
            continue
        own = {key: keys.pop(key) for key in MonitorJob.flags() & keys.keys()}
        if "min_recall" not in own or "expect" in _as_flags(audit):
            raise InputError(f"{capitalised(where)} needs min_recall, such as min_recall = 0.8, and no expect.")
        added = _jobs_of(keys, where, path.parent, is_monitor=True)
        jobs += added
        monitor_keys += [(own, where)] * len(added)
    overrides = (overrides or {}) | ({"model": model} if model else {})
    if stray := sorted(overrides.keys() & SERVER_FIELDS) * (not any(job.is_endpoint for job in jobs)):
        raise InputError(f"--{stray[0].replace('_', '-')} applies only to a suite with an endpoint. Leave it out.")
    local = {key: value for key, value in overrides.items() if key not in SERVER_FIELDS}
    jobs = [job.model_copy(update=overrides if job.is_endpoint else local) for job in jobs]
    jobs = [_with_public_name(job, number) for number, job in enumerate(jobs, start=1)]
    repeated = sorted(name for name, count in Counter(job.name for job in jobs).items() if count > 1)
    if repeated:
        raise InputError(f"Several audits in {path.name} are called {listing(repeated)}. Give each a unique name.")
    count = len(jobs) - len(monitor_keys)
    monitors = [MonitorJob.of(job, *own, path.parent) for job, own in zip(jobs[count:], monitor_keys, strict=True)]
    return jobs[:count], monitors


def _with_public_name(job: Job, number: int) -> Job:
    """Redact the job's name under `no_examples`, because a screen may name an audit after a phrase in the data."""
    redacted = without_mined_phrases(job.name)
    return (
        job.model_copy(update={"name": f"{redacted} ({number})"}) if job.no_examples and redacted != job.name else job
    )


def _with_defaults(audit: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    own = _as_flags(audit)
    shared = _as_flags(defaults)
    # An audit's `threshold` or `top` overrides the suite's operating point, except that `top` may count its places.
    replaced = OPERATING_POINT - ({"within"} if "top" in own else set()) if own.keys() & {"threshold", "top"} else ()
    shared = {key: value for key, value in shared.items() if key not in replaced}
    return shared | own


def _as_flags(table: dict[str, Any]) -> dict[str, Any]:
    return {key.lower().replace("-", "_"): value for key, value in table.items()}


def _jobs_of(keys: dict[str, Any], where: str, folder: Path, is_monitor: bool = False) -> list[Job]:
    model_value = keys.get("model")
    models = model_value if isinstance(model_value, list) and model_value else [model_value]
    jobs = []
    for model in models:
        job = Job.of(keys | {"model": model}, where, folder)
        if not (is_monitor or parse_verdicts(job.expect)):
            raise InputError(f'{capitalised(where)} expects no verdict. Add one, such as expect = "unused".')
        name = job.name or (job.concept if isinstance(job.concept, str) else INTERSECTION_SEPARATOR.join(job.concept))
        name = f"{name} monitor" if is_monitor and not job.name else name
        jobs.append(job.model_copy(update={"name": f"{name} in {model}" if len(models) > 1 else name}))
    return jobs
