"""`claimcard screen`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from claimcard.cli import options
from claimcard.cli.running import job_of, numbered_name, open_output_folder, redacting, resumable, show_saved
from claimcard.core.constants import COLUMN_PREFIX
from claimcard.core.errors import InputError

if TYPE_CHECKING:
    from claimcard.core.output_folder import OutputFolder
    from claimcard.workflows.gate.jobs import Job
    from claimcard.workflows.screen.result import Screen

SUSPECTS = "Suspects"
MAX_IMAGE_PAIRS = 600
CALL_OPTIONS = {
    "answer",
    "output",
    "chat",
    "chat_template_kwargs",
    "truncate",
    "dtype",
    "revision",
    "trust_remote_code",
    *("generate", "judge", "temperature", "url", "system", "request", "key_variable", "concurrency", "max_calls"),
}


def screen(
    context: Context,
    model: options.AnyModel,
    data: options.Data,
    input: options.Inputs = None,
    label: options.Label = None,
    group: options.Group = None,
    swap: Annotated[
        list[str] | None,
        Option(
            metavar="A=B",
            help="Words to swap, such as he=she. Repeatable. All swaps form one suspect.",
            rich_help_panel=SUSPECTS,
        ),
    ] = None,
    function: Annotated[
        list[str] | None,
        Option(
            metavar="FILE.py:NAME",
            help="A function that changes one input, tested as a suspect. Repeatable.",
            rich_help_panel=SUSPECTS,
        ),
    ] = None,
    skip: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Skip this suspect, all built-in ones (stock) or all mined ones (mined). Repeatable.",
            rich_help_panel=SUSPECTS,
        ),
    ] = None,
    budget: Annotated[
        float | None,
        Option(
            metavar="N",
            help="The compute limit, in passes over the data. Default: one pass plus 25,000 changed inputs.",
        ),
    ] = None,
    column_type: options.ColumnTypes = None,
    encoding: options.Encoding = "utf-8",
    answer: options.Answers = None,
    generate: options.Generate = None,
    judge: options.Judge = None,
    temperature: Annotated[float | None, options.endpoint("X", "The sampling temperature. Default: 0.")] = None,
    url: options.Url = None,
    system: options.System = None,
    request: options.Request = None,
    concurrency: options.Concurrency = None,
    max_calls: options.MaxCalls = None,
    key_variable: options.KeyVariable = None,
    timeout: options.Timeout = None,
    retries: options.Retries = None,
    cache: Annotated[Path | None, options.endpoint("DIR", "Keep the replies here, so that a rerun is free.")] = None,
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
    out: Annotated[
        Path, Option(metavar="DIR", help="The output folder for the report, the pairs and the suite.")
    ] = Path("claimcard-screen"),
) -> None:
    """Find the features that a model relies on. No suspect needs to be named in advance."""
    from claimcard.core.workers import check_address, workers
    from claimcard.workflows.gate.jobs import check_function
    from claimcard.workflows.screen.result import SCREEN

    check_address(ray)
    for name in function or ():
        check_function(name)
    job = job_of(context, concept="")
    job.check(may_be_deployed=True, ray=ray)
    if model.startswith(COLUMN_PREFIX):
        raise InputError("A screen calls the model on changed inputs, which a column cannot answer. Use audit.")
    if not job.is_endpoint and (temperature is not None or cache):
        raise InputError("In a screen, --temperature and --cache apply only to an endpoint. Leave them out.")
    folder = open_output_folder(context, out, SCREEN)
    with resumable(folder, no_examples) as work, redacting(no_examples, context.params):
        job = job.model_copy(update={"cache": job.cache or work})

        from claimcard.cli import tasks
        from claimcard.core.user_code import load_function
        from claimcard.data.pairs.changes import WordSwap
        from claimcard.data.plain_inputs import read_plain_inputs
        from claimcard.workflows.gate.jobs import input_columns
        from claimcard.workflows.screen.procedure import run_screen

        rows = read_plain_inputs(
            data, input_columns(model, data, input or []), label, group, encoding, job.column_types
        )
        changes: dict[str, Any] = {name.rpartition(":")[2]: load_function(name) for name in function or ()}
        if swap:
            changes[", ".join(swap)] = WordSwap(map(options.parse_assignment, swap))
        subject = job.configure(job.load())
        with workers(ray, use_gpus=device != "cpu") as pool:
            elsewhere = tasks.ModelWorkers(pool, job) if ray else None
            result = run_screen(subject, rows, job.options, changes, skip or (), budget, elsewhere)
        result = (
            result.without_examples() if no_examples else _stage_findings(result, job, folder, not subject.is_predictor)
        )
        folder.write(result.files())
        folder.publish()
    show_saved(result, folder, details)


def _stage_findings(result: "Screen", job: "Job", folder: "OutputFolder", is_network: bool) -> "Screen":
    """Stage each finding's pairs and a suite for them. Return the screen, with the commands that use those files."""
    from claimcard.data.ordering import select_examples
    from claimcard.workflows.gate.export import is_exportable, relative_model_path, rule_keys, stage_suite
    from claimcard.workflows.screen.result import SUITE_COMMENT

    tables = {}
    for rank, finding in enumerate(result.findings, start=1):
        pairs = finding.pairs
        if pairs.inputs.kind == "image":
            pairs = select_examples(pairs, pairs.inputs.rows[: 2 * MAX_IMAGE_PAIRS])
        if is_exportable(pairs):
            tables[numbered_name(rank, finding.name)] = finding.name, pairs
    if not tables:
        return result
    out = folder.path
    call_options = job.model_dump(include=CALL_OPTIONS)
    call_options = {key: value for key, value in call_options.items() if value}
    paths = {key: relative_model_path(out.resolve(), name) for key in ("model", "judge") if (name := getattr(job, key))}
    shared = {"model": None} | call_options | paths | rule_keys(job.options)
    suite, audits = stage_suite(folder, SUITE_COMMENT, shared, tables)

    first = {key: value for key, value in audits[0].items() if key not in ("name", "data")}
    point = {"threshold": job.options.threshold, "top": job.options.top}
    audit = shlex.join([job.model, str(out / audits[0]["data"]), *_flags(first | call_options | point)])
    keep = {
        "keep": job.data,
        "input": job.input,
        "label": job.label,
        "group": job.group,
        "column_type": job.column_type,
    }
    keep |= {"encoding": job.encoding} if job.encoding != "utf-8" else {}
    name = audits[0]["name"]
    chosen = Path(audits[0]["data"]).name.partition("-")[0] if "'" in name else name  # A rank is easier to quote.
    repair = shlex.join([job.model, str(out), *_flags({"finding": chosen} | keep)])
    step = f"If the model should not rely on {audits[0]['name']}, audit it:\n  claimcard audit {audit}\n"
    step += f"To remove it:\n  claimcard repair {repair}\n" if is_network else ""
    step += f"To gate every finding:\n  claimcard audit {shlex.quote(str(out / suite))}"
    return result.model_copy(update={"next_step": step})


def _flags(keys: dict[str, Any]) -> list[str]:
    flags = []
    for key, value in keys.items():
        flag = f"--{key.replace('_', '-')}"
        if value is True:
            flags.append(flag)
        elif value is not None:
            for item in value if isinstance(value, list | tuple) else [value]:
                flags += [flag, str(item)]
    return flags
