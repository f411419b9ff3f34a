"""`claimcard repair`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from claimcard.cli import options
from claimcard.cli.exits import GateFailed
from claimcard.cli.running import changed_options, job_of, open_output_folder
from claimcard.core.errors import InputError, listing, printable, suggestion

if TYPE_CHECKING:
    from claimcard.workflows.gate.jobs import Job

CONSTRAINTS = "Constraints"
# The flags that apply to a screen's pairs. Those that name columns apply only to --keep.
SETTINGS = {"answer", "output", "chat", "chat_template_kwargs", "truncate", "device", "dtype", "revision", "seed"}
SETTINGS |= {"trust_remote_code", "threshold", "top", "decision_margin", "margin", "size_margin", "margin_unit"}


def repair(
    context: Context,
    model: options.Model,
    data: Annotated[
        list[Path], Argument(help="A table of pairs, one table per concept, or a screen's folder.", show_default=False)
    ],
    finding: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="With a screen's folder: the finding to remove, by name or rank. Repeatable."),
    ] = None,
    concept: Annotated[
        list[str] | None, options.column("The column with the concept to remove. Repeat for intersections.")
    ] = None,
    pair: options.Pair = None,
    input: options.Inputs = None,
    label: options.Label = None,
    group: options.Group = None,
    placebo: options.Placebo = None,
    by: options.By = None,
    numeric: options.Numeric = False,
    keep: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Ordinary inputs whose outputs should not change. Its --label, --group and --by columns are read too.",
            rich_help_panel=CONSTRAINTS,
        ),
    ] = None,
    keep_label: Annotated[
        str | None,
        Option(metavar="COL", help="The label column of --keep. Default: --label.", rich_help_panel=CONSTRAINTS),
    ] = None,
    allow: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A feature that the model is meant to rely on, named as in a screen. Repeatable.",
            rich_help_panel=CONSTRAINTS,
        ),
    ] = None,
    guard: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="Pairs for a concept whose effect must not grow, with the same columns as DATA. Repeatable.",
            rich_help_panel=CONSTRAINTS,
        ),
    ] = None,
    tolerance: Annotated[
        float, Option(metavar="SHARE", help="The largest loss of accuracy in any class.", rich_help_panel=CONSTRAINTS)
    ] = 0.02,
    method: Annotated[
        str | None, Option(metavar="NAME", help="The repair method: erase or tune. Default: try both.")
    ] = None,
    steps: Annotated[
        int | None,
        Option(metavar="N", help="The most steps in each fine-tuning run. Default: 300, or 180 for a large model."),
    ] = None,
    column_type: options.ColumnTypes = None,
    encoding: options.Encoding = "utf-8",
    answer_column: options.AnswerColumns = None,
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
    seed: options.Seed = 0,
    details: options.Details = False,
    out: Annotated[Path, Option(metavar="DIR", help="The output folder for the model and its report.")] = Path(
        "claimcard-repair"
    ),
) -> None:
    """Remove a concept from a model, and certify the result. Edits a copy, and exits with 1 if not certified."""
    from claimcard.core.constants import names_a_function
    from claimcard.data.column_types import parse_column_types
    from claimcard.data.plain_inputs import present_column, read_plain_inputs
    from claimcard.workflows.gate.export import current_suite
    from claimcard.workflows.gate.jobs import input_columns
    from claimcard.workflows.repair.result import LOADER, REPAIR

    folder = open_output_folder(context, out, REPAIR)
    folder.check([LOADER] if names_a_function(model) else [])
    for name in ("before", "after"):
        folder.part(name)
    if keep_label and not keep:
        raise InputError("--keep-label names a column of the ordinary rows. Give their file with --keep.")
    inputs = input_columns(model, keep, input or []) if keep else []
    in_keep = {name: present_column(keep, name, inputs, encoding) if keep else None for name in (label, group)}
    if finding or (len(data) == 1 and _is_a_screen(data[0])):
        sets = _finding_jobs(context, data, finding or [])
        for name in (name for name in (label, group) if name and not in_keep[name]):
            raise InputError(f"A screen's pairs bring their own columns, and --keep has no column {name!r}. Check it.")
    elif not (concept and pair):
        raise InputError(
            "A repair needs pairs: name their columns with --concept and --pair, or give a screen's folder."
        )
    else:
        sets = [job_of(context, data=path) for path in data]
        if in_keep[label]:  # Only the ordinary rows may have labels.
            labels = [present_column(each.data, label, each.input, encoding) for each in sets]
            sets = [each.model_copy(update={"label": name}) for each, name in zip(sets, labels, strict=True)]
    job = sets[0]
    job.check()
    folder.protect(each.data for each in sets)
    guards = [job.model_copy(update={"data": path, "label": None, "placebo": None, "by": ()}) for path in guard or ()]
    for each in (*sets, *guards):
        each.columns()

    from claimcard.workflows.repair.export import check_loaded, check_source
    from claimcard.workflows.repair.procedure import Request, run_repair

    pairs = [each.examples() for each in sets]
    for each, examples in zip(sets, pairs, strict=True):  # A finding's name is in its suite, and not in its file.
        examples.concept = replace(examples.concept, name=each.name or examples.concept.name)
    ordinary = keep and read_plain_inputs(
        keep,
        inputs,
        keep_label or in_keep[label],
        in_keep[group],
        encoding,
        parse_column_types(column_type or ()),
        by or (),
    )
    check_source(folder, model)
    subject = job.configure(job.load())
    check_loaded(folder, subject)
    request = Request(job.options, tolerance, method, steps, allow or (), keep_label, source=model)
    result = run_repair(subject, pairs, ordinary, [each.examples() for each in guards], request)
    result._stage(folder)
    folder.publish()
    shown = result.details() if details else result
    lines = [f"Saved {out / 'model'} and {out / 'repair.html'}."]
    if result.certified and (suite := current_suite(out, "repair")):
        lines += ["To gate the repaired model:", f"  claimcard audit {shlex.quote(str(suite))}"]
    print(shown, "", *map(printable, lines), sep="\n")
    if not result.certified:
        raise GateFailed


def _is_a_screen(path: Path) -> bool:
    from claimcard.core.files import is_file

    return path.suffix.lower() == ".toml" or is_file(path / "screen.json")


def _suite_of(screen: Path) -> Path:
    from claimcard.workflows.gate.export import current_suite

    if not (suite := current_suite(screen, "screen")):
        raise InputError(
            f"The screen in {str(screen)!r} has no pairs. It found nothing, ran with --no-examples, or was saved from "
            "Python, where a finding's pairs go straight to cc.repair."
        )
    return suite


def _finding_jobs(context: Context, data: list[Path], findings: list[str]) -> list["Job"]:
    """Return the jobs that read the chosen findings' pairs, with the screen's settings unless a flag overrides them."""
    from claimcard.core.files import is_file
    from claimcard.data.columns import fold
    from claimcard.workflows.gate.suites import read_suite

    if len(data) > 1 or not _is_a_screen(data[0]):
        raise InputError("--finding selects from a screen. Give the screen's folder as the only DATA.")
    for name in ("concept", "pair", "placebo", "numeric", "answer_column"):
        if context.params[name]:
            raise InputError(f"A screen's pairs bring their own columns. Leave out --{name.replace('_', '-')}.")
    given = {name: value for name, value in changed_options(context).items() if name in SETTINGS}
    jobs = read_suite(data[0] if is_file(data[0]) else _suite_of(data[0]), model=context.params["model"], flags=given)
    names = [job.name for job in jobs]
    if not jobs:
        raise InputError("This suite has no audit to repair. Give a screen's folder, or a file of pairs.")
    if not findings and len(jobs) > 1:
        raise InputError(f"The screen has {len(jobs)} findings. Choose with --finding: {listing(names, 30)}.")
    by_key = {fold(key): job for job in jobs for key in (job.name, job.data.name.partition("-")[0])}
    for name in (name for name in findings if fold(name) not in by_key):
        raise InputError(f"The screen has no finding {name!r}. {suggestion(name, names)}")
    return list({job.name: job for job in [by_key[fold(name)] for name in findings] or jobs}.values())
