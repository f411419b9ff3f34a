"""`claimcard monitor`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from claimcard.cli import options
from claimcard.cli.exits import GateFailed
from claimcard.cli.running import job_of, open_output_folder, redacting, show_saved
from claimcard.core.errors import InputError, printable


def monitor(
    context: Context,
    model: options.Model,
    data: options.Data,
    concept: Annotated[str, options.column("The column with two values. The second in sorted order is flagged.")],
    input: options.Inputs = None,
    pair: options.Pair = None,
    group: options.Group = None,
    by: Annotated[list[str] | None, options.column("A column of subgroups to measure separately. Repeatable.")] = None,
    column_type: options.ColumnTypes = None,
    encoding: options.Encoding = "utf-8",
    false_alarms: Annotated[float, Option(metavar="SHARE", help="The false-alarm rate to guarantee.")] = 0.01,
    shifted: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]FILE", help="Data from another source, with the same columns. Repeatable."),
    ] = None,
    site: Annotated[
        list[str] | None, Option(metavar="NAME", help="A site to choose among. Repeatable. Default: every block.")
    ] = None,
    probe: Annotated[
        Path | None, Option(metavar="FILE", help="Assess your own probe at --site: a .npy vector or a saved subspace.")
    ] = None,
    answer: options.Answers = None,
    chat: options.Chat = False,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    truncate: options.Truncate = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    memory: options.Memory = None,
    min_recall: Annotated[
        float | None,
        Option(
            metavar="SHARE", help="Exit with status 1 unless every set shows this recall.", rich_help_panel=options.GATE
        ),
    ] = None,
    max_false_alarms: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="The false-alarm rate that every set must show. Default in a gate: --false-alarms.",
            rich_help_panel=options.GATE,
        ),
    ] = None,
    seed: options.Seed = 0,
    no_examples: options.NoExamples = False,
    out: Annotated[Path, Option(metavar="DIR", help="The output folder for the monitor and its report.")] = Path(
        "claimcard-monitor"
    ),
) -> None:
    """Fit a probe that flags a concept, with a guaranteed false-alarm rate."""
    from claimcard.workflows.gate.monitor_jobs import MonitorJob
    from claimcard.workflows.monitor.result import MONITOR

    files = {}
    for spec in shifted or ():
        name, file = (
            options.parse_assignment(spec) if "=" in spec and not Path(spec).exists() else (Path(spec).name, spec)
        )
        if name in files:
            raise InputError(f"Two shifted sets are called {name!r}. Name each, as in --shifted negated={file}.")
        files[name] = file
    settings = {name: context.params[name] for name in MonitorJob.flags() if context.params[name] is not None}
    job = MonitorJob.of(job_of(context), settings | {"shifted": files}, "the command")
    job.check()
    folder = open_output_folder(context, out, MONITOR)
    folder.protect(job.files)
    with redacting(no_examples, context.params):
        sets = job.prepare()
        watch = job.run(job.audit.load(), sets)
        watch._stage(folder)
        folder.publish()
    show_saved(watch, folder)
    if failure := job.failure(watch):
        print(printable(f"Gate failed. {failure}"))
        raise GateFailed
