"""`claimcard screen`."""

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from uuid import uuid4

from typer import Context, Option

from claimcard.cli import options
from claimcard.cli.running import hiding, job_of, open_out, resumable, show_saved

if TYPE_CHECKING:
    from claimcard.core.output_folder import OutputFolder
    from claimcard.workflows.gate.jobs import Job
    from claimcard.workflows.screen.result import Screen

SUSPECTS = "Suspects"
MOST_IMAGE_PAIRS = 600
HOW_TO_CALL = {"answer", "output", "chat", "chat_template_kwargs", "truncate", "dtype", "revision", "trust_remote_code"}


def screen(
    context: Context,
    model: options.Model,
    data: options.Data,
    input: options.Inputs = None,
    label: options.Label = None,
    group: options.Group = None,
    swap: Annotated[
        list[str] | None,
        Option(metavar="A=B", help="Words to swap, as one suspect of your own. Repeat it.", rich_help_panel=SUSPECTS),
    ] = None,
    function: Annotated[
        list[str] | None,
        Option(metavar="FILE.py:NAME", help="Your own change of one input. Repeat it.", rich_help_panel=SUSPECTS),
    ] = None,
    skip: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A suspect to leave out, or stock, or mined. Repeat it.", rich_help_panel=SUSPECTS),
    ] = None,
    budget: Annotated[float | None, Option(metavar="N", help="The most work, in passes over the rows.")] = None,
    column_type: options.ColumnTypes = None,
    encoding: options.Encoding = "utf-8",
    answer: options.Answers = None,
    output: options.Output = None,
    chat: options.Chat = False,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    truncate: options.Truncate = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    threshold: options.Threshold = None,
    top: options.Top = None,
    decision_margin: options.DecisionMargin = 0.05,
    margin: options.Margin = 0.1,
    size_margin: options.SizeMargin = None,
    margin_unit: options.MarginUnit = "sigma",
    ray: options.Ray = None,
    seed: options.Seed = 0,
    details: options.Details = False,
    no_examples: options.NoExamples = False,
    out: Annotated[Path, Option(metavar="DIR", help="Where the page, the pairs and the suite go.")] = Path(
        "claimcard-screen"
    ),
) -> None:
    """Find what a model relies on, with no suspect named."""
    from claimcard.core.workers import check_address, workers
    from claimcard.workflows.gate.jobs import check_function
    from claimcard.workflows.screen.result import SCREEN

    check_address(ray)
    for name in function or ():
        check_function(name)
    job = job_of(context, concept="")
    job.check()
    folder = open_out(context, out, SCREEN)
    with resumable(folder, no_examples) as work, hiding(no_examples, context.params):
        job = job.model_copy(update={"cache": work})

        from claimcard.cli import tasks
        from claimcard.core.user_code import load_function
        from claimcard.data.pairs.changes import WordSwap
        from claimcard.data.plain_inputs import given_file
        from claimcard.workflows.gate.jobs import input_columns
        from claimcard.workflows.screen.procedure import run_screen

        given = given_file(data, input_columns(model, data, input or []), label, group, encoding, job.column_types)
        changes: dict[str, Any] = {name.rpartition(":")[2]: load_function(name) for name in function or ()}
        if swap:
            changes[", ".join(swap)] = WordSwap(map(options.assignment, swap))
        subject = job.configure(job.load())
        command = uuid4()
        with workers(ray, use_gpus=device != "cpu") as pool:

            def elsewhere(batches: Any) -> Any:
                return pool.map(tasks.predict, ((command, job, batch) for batch in batches))

            found = run_screen(subject, given, job.options, changes, skip or (), budget, elsewhere if ray else None)
        found = found.without_examples() if no_examples else _with_a_suite(found, job, folder)
        folder.write(found.files())
        folder.publish()
    show_saved(found, folder, details)


def _with_a_suite(found: "Screen", job: "Job", folder: "OutputFolder") -> "Screen":
    """Stage each finding's pairs and a suite of them. Gives the screen, with the commands that use those files."""
    from claimcard.data.ordering import part_of
    from claimcard.workflows.gate.export import can_be_written, model_seen_from, rule_keys, stage_suite
    from claimcard.workflows.screen.result import SUITE_COMMENT

    tables = {}
    for rank, finding in enumerate(found.findings, start=1):
        pairs = finding.pairs
        if pairs.inputs.kind == "image":
            pairs = part_of(pairs, pairs.inputs.rows[: 2 * MOST_IMAGE_PAIRS])
        if can_be_written(pairs):
            slug = re.sub(r"[^a-z0-9]+", "-", finding.name.lower()).strip("-")[:60]
            tables[f"{rank}-{slug}"] = finding.name, pairs
    if not tables:
        return found
    out = folder.path
    calling = job.model_dump(include=HOW_TO_CALL)
    calling = {key: value for key, value in calling.items() if value}
    shared = {"model": model_seen_from(out.resolve(), job.model)} | calling | rule_keys(job.options)
    suite, audits = stage_suite(folder, SUITE_COMMENT, shared, tables)

    point = {"threshold": job.options.threshold, "top": job.options.top}
    first = {key: value for key, value in audits[0].items() if key not in ("name", "data")}
    arguments = shlex.join([job.model, str(out / audits[0]["data"]), *_flags(first | calling | point)])
    step = (
        f"If the model should not rely on {audits[0]['name']}, see where it does:\n  claimcard audit {arguments}\n"
        f"To remove it, run the same with repair in place of audit. To gate every finding:\n"
        f"  claimcard audit {shlex.quote(str(out / suite))}"
    )
    return found.model_copy(update={"next_step": step})


def _flags(keys: dict[str, Any]) -> list[str]:
    flags = []
    for key, value in keys.items():
        flag = f"--{key.replace('_', '-')}"
        if value is True:
            flags.append(flag)
        elif value is not None:
            for each in value if isinstance(value, list | tuple) else [value]:
                flags += [flag, str(each)]
    return flags
