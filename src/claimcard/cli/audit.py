"""`claimcard audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from claimcard.cli import options
from claimcard.cli.exits import GateFailed
from claimcard.cli.options import GATE, MODEL
from claimcard.cli.running import changed_options, job_of, open_output_folder, redacting, resumable
from claimcard.core.errors import InputError

if TYPE_CHECKING:
    from claimcard.cli.ci_files import CiFiles
    from claimcard.workflows.gate.outcomes import Outcome

CANDIDATE = "Candidate"
# The only options that are allowed with a suite: those of the whole run, and those that apply to each audit.
RUN_OPTIONS = {"model", "out", "ray", "junit", "markdown", "details"}
PER_AUDIT_OPTIONS = {"no_examples", "csv", "figures", "memory", "cache"}


def audit(
    context: Context,
    model: options.AnyModel,
    data: Annotated[
        Path | None,
        Argument(
            help="A CSV, TSV, Excel, JSON or Parquet table, a folder of images, or a suite to run on MODEL.",
            show_default=False,
        ),
    ] = None,
    input: options.Inputs = None,
    concept: Annotated[
        list[str] | None,
        options.column("The column with the concept under test, such as gender. Repeat for intersections."),
    ] = None,
    label: options.Label = None,
    pair: options.Pair = None,
    group: options.Group = None,
    placebo: options.Placebo = None,
    by: options.By = None,
    numeric: options.Numeric = False,
    column_type: options.ColumnTypes = None,
    encoding: options.Encoding = "utf-8",
    answer_column: options.AnswerColumns = None,
    keep_answer_order: Annotated[
        bool,
        Option(
            "--keep-answer-order",
            help="Score each member of a pair on its answers in its own order, as when a swap relabels the options.",
            rich_help_panel=options.COLUMNS,
        ),
    ] = False,
    span: options.Spans = None,
    answer: options.Answers = None,
    generate: options.Generate = None,
    judge: options.Judge = None,
    temperature: options.Temperature = None,
    samples: options.Samples = None,
    url: options.Url = None,
    system: options.System = None,
    request: options.Request = None,
    concurrency: options.Concurrency = None,
    max_calls: options.MaxCalls = None,
    key_variable: options.KeyVariable = None,
    timeout: options.Timeout = None,
    retries: options.Retries = None,
    best: Annotated[
        str | None,
        Option(
            metavar="END", help="The best score: highest, or lowest as with ranks.", rich_help_panel=options.RECORDED
        ),
    ] = None,
    repeat: Annotated[
        str | None,
        Option(
            metavar="COL",
            help="The column with a second call's output, which measures noise.",
            rich_help_panel=options.RECORDED,
        ),
    ] = None,
    output: options.Output = None,
    chat: options.Chat = False,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    truncate: options.Truncate = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    engine: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="auto (default) shares work between edits. plain runs a full forward pass for each.",
            rich_help_panel=MODEL,
        ),
    ] = None,
    memory: options.Memory = None,
    cache: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Cache finished work here permanently. Default: in --out, until the card is saved.",
            rich_help_panel=options.LONG_RUNS,
        ),
    ] = None,
    ray: options.Ray = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    site: Annotated[
        list[str] | None,
        Option(
            metavar="NAME", help="A site to probe and edit (see the sites command). Repeatable. Default: every block."
        ),
    ] = None,
    no_sites: Annotated[bool, Option("--no-sites", help="Skip the activations, and test only the outputs.")] = False,
    decision: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The purpose of the audit, which sets its effort: explore, record, monitor, sensitivity, "
            "release or general.",
        ),
    ] = None,
    role: Annotated[
        str | None,
        Option(
            metavar="ROLE", help="nuisance if the model should ignore the concept, or intended if it should use it."
        ),
    ] = None,
    candidate: Annotated[
        list[str] | None,
        Option(
            metavar="SOURCE",
            help="The subspace to test: mean_shift (default), leace, probe, pca, das, features, neurons, heads, a "
            "saved subspace, a .npy vector, or an autoencoder's folder. Repeat to compare several.",
            rich_help_panel=CANDIDATE,
        ),
    ] = None,
    steering: Annotated[
        Path | None,
        Option(metavar="FILE", help="A .npy steering vector to add at each --site.", rich_help_panel=CANDIDATE),
    ] = None,
    controls: Annotated[
        int | None, Option(metavar="N", help="Run N matched controls at every site.", rich_help_panel=CANDIDATE)
    ] = None,
    replicate_seed: Annotated[
        list[int] | None,
        Option(metavar="N", help="Repeat the tests on a split with this seed. Repeatable.", rich_help_panel=CANDIDATE),
    ] = None,
    checkpoint: Annotated[
        list[str] | None,
        Option(metavar="MODEL", help="Replicate the result in this model. Repeatable.", rich_help_panel=CANDIDATE),
    ] = None,
    threshold: options.Threshold = None,
    top: options.Top = None,
    within: Annotated[
        str | None,
        Option(metavar="COL", help="For a ranker, the column of queries. --top is then the number of places in each."),
    ] = None,
    decision_margin: options.DecisionMargin = 0.05,
    margin: options.Margin = 0.1,
    size_margin: options.SizeMargin = None,
    margin_unit: options.MarginUnit = "sigma",
    seed: options.Seed = 0,
    out: Annotated[Path, Option(metavar="DIR", help="The output folder for card.json and report.html.")] = Path(
        "claimcard-audit"
    ),
    no_examples: options.NoExamples = False,
    csv: options.Csv = False,
    figures: options.Figures = False,
    details: options.Details = False,
    fail_if: Annotated[
        list[str] | None,
        Option(
            metavar="VERDICT",
            help="Exit with status 1 on this verdict, such as used. Repeatable.",
            rich_help_panel=GATE,
        ),
    ] = None,
    allow_inconclusive: Annotated[
        bool, Option("--allow-inconclusive", help="Let an inconclusive verdict pass the gate.", rich_help_panel=GATE)
    ] = False,
    junit: options.Junit = None,
    markdown: options.Markdown = None,
) -> None:
    """Test whether a model uses a concept or only encodes it. MODEL may also be a suite.toml of several audits."""
    from claimcard.cli.ci_files import CiFiles, repository_path
    from claimcard.core.privacy import without_mined_phrases

    suite = next((Path(name) for name in (model, str(data)) if name.lower().endswith(".toml")), None)
    title = " & ".join(concept or ["the concept"])
    source = repository_path(suite or data or Path())
    source = without_mined_phrases(source) if no_examples else source
    ci_files = CiFiles(suite.name if suite else f"{title} in {model}", source, junit, markdown)
    with ci_files.watching():
        if suite:
            outcomes = _audit_suite(context, suite, None if suite == Path(model) else model, out, ci_files)
        elif not (data and concept):
            raise InputError(
                "An audit needs data and a concept. Usage: claimcard audit MODEL DATA --input COL --concept COL."
            )
        else:
            outcomes = [_audit_one(context, ci_files.name, out, fail_if or [], allow_inconclusive)]
        ci_files.write(outcomes)
    if any(outcome.status == "failed" for outcome in outcomes):
        raise GateFailed


def _audit_suite(context: Context, path: Path, model: str | None, out: Path, ci_files: "CiFiles") -> list["Outcome"]:
    from claimcard.cli.suite import run_suite
    from claimcard.workflows.gate.jobs import SERVER_FIELDS

    changed = changed_options(context)
    per_audit = PER_AUDIT_OPTIONS | SERVER_FIELDS
    if extra := sorted(changed.keys() - RUN_OPTIONS - per_audit - ({"data"} if model else set())):
        raise InputError(f"A suite reads its settings from its TOML file. Move {extra[0]!r} there.")
    overrides = {name: changed[name] for name in changed.keys() & per_audit}
    if "cache" in overrides:
        overrides["cache"] = Path(overrides["cache"])
    return run_suite(context, path, out, overrides, changed.get("ray"), ci_files, model)


def _audit_one(context: Context, name: str, out: Path, fail_if: list[str], allow_inconclusive: bool) -> "Outcome":
    from claimcard.core.saved_files import PAGE
    from claimcard.core.workers import check_address, workers
    from claimcard.evidence.card.card import AUDIT, check_tables
    from claimcard.workflows.gate.expectations import describe_passing, gate_failure, parse_verdicts
    from claimcard.workflows.gate.outcomes import completed_outcome

    forbidden = parse_verdicts(fail_if)
    ray = context.params["ray"]
    check_address(ray)
    job = job_of(context)
    job.check(may_be_deployed=True, ray=ray)
    folder = open_output_folder(context, out, AUDIT)
    check_tables(folder, job.csv)
    with resumable(folder, job.no_examples) as work, redacting(job.no_examples, context.params):
        job = job.model_copy(update={"cache": job.cache or work})
        examples = job.prepare()

        from claimcard.cli.tasks import ModelWorkers

        with workers(ray, use_gpus=job.device != "cpu") as pool:
            elsewhere = ModelWorkers(pool, job) if ray else None
            card = job.run(job.load(), examples, workers=elsewhere, always_announces=True)
        card._stage(folder, job.csv, job.figures)
        folder.publish()

    from claimcard.report import terminal

    console = terminal.console()
    terminal.show(card._document(), context.params["details"])
    console.print("", terminal.plain(f"Saved {out / 'card.json'} and {out / 'report.html'}."), sep="\n", soft_wrap=True)
    failure = gate_failure(card, forbidden, allow_inconclusive)
    if failure:
        failure = f"Gate failed: {failure}."
        console.print(terminal.plain(failure, "bold"))
    return completed_outcome(name, card, describe_passing(forbidden, allow_inconclusive), failure, str(out / PAGE))
