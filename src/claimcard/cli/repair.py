"""`claimcard repair`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from claimcard.cli import options
from claimcard.cli.exits import GateFailed
from claimcard.cli.running import job_of, open_output_folder

CONSTRAINTS = "Constraints"


def repair(
    context: Context,
    model: options.Model,
    data: Annotated[list[Path], Argument(help="A table of pairs, or one table per concept.", show_default=False)],
    concept: Annotated[list[str], options.column("The column with the concept to remove. Repeat for intersections.")],
    pair: Annotated[str, options.column("The column of pair ids. Rows with the same id differ only in the concept.")],
    input: options.Inputs = None,
    label: options.Label = None,
    group: options.Group = None,
    placebo: options.Placebo = None,
    by: options.By = None,
    numeric: options.Numeric = False,
    keep: Annotated[
        Path | None,
        Option(metavar="FILE", help="Ordinary inputs whose outputs should not change.", rich_help_panel=CONSTRAINTS),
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
        float, Option(metavar="SHARE", help="The largest acceptable loss of accuracy.", rich_help_panel=CONSTRAINTS)
    ] = 0.02,
    method: Annotated[
        str | None, Option(metavar="NAME", help="The repair method: erase or tune. Default: try both.")
    ] = None,
    steps: Annotated[int, Option(metavar="N", help="The number of steps in each fine-tuning run.")] = 300,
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
    from claimcard.core.errors import printable
    from claimcard.workflows.repair.result import LOADER, REPAIR

    folder = open_output_folder(context, out, REPAIR)
    folder.check([LOADER] if names_a_function(model) else [])
    for name in ("before", "after"):
        folder.part(name)
    job = job_of(context, data=data[0])
    job.check()
    sets = [job.model_copy(update={"data": path}) for path in data]
    guards = [job.model_copy(update={"data": path, "label": None, "placebo": None, "by": ()}) for path in guard or ()]
    for each in (*sets, *guards):
        each.columns()

    from claimcard.data.plain_inputs import read_plain_inputs
    from claimcard.workflows.gate.jobs import input_columns
    from claimcard.workflows.repair.export import check_loaded, check_source
    from claimcard.workflows.repair.procedure import Request, run_repair

    pairs = [each.examples() for each in sets]
    ordinary = keep and read_plain_inputs(
        keep, input_columns(model, keep, input or []), None, None, encoding, job.column_types
    )
    check_source(folder, model)
    subject = job.configure(job.load())
    check_loaded(folder, subject)
    request = Request(job.options, tolerance, method, steps, source=model)
    result = run_repair(subject, pairs, ordinary, [each.examples() for each in guards], request)
    result._stage(folder)
    folder.publish()
    shown = result.details() if details else result
    print(shown, "", printable(f"Saved {out / 'model'} and {out / 'repair.html'}."), sep="\n")
    if not result.certified:
        raise GateFailed
