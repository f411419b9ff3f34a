"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from claimcard.core.errors import InputError

COLUMNS = "Columns"
MODEL = "Model"
REPLIES = "Generated replies"
LONG_RUNS = "Long runs"
GATE = "Gate"
ENDPOINT = "Endpoints (openai:NAME)"
RECORDED = "Recorded outputs (column:NAME)"

Model = Annotated[
    str, Argument(help="A Hugging Face model name, a model folder, or file.py:function.", show_default=False)
]
AnyModel = Annotated[
    str,
    Argument(
        help="A Hugging Face model name, a model folder, file.py:function, openai:NAME with --url, or in an audit "
        "column:NAME for recorded outputs.",
        show_default=False,
    ),
]
Card = Annotated[Path, Argument(help="A saved audit's folder, or its card.json.", show_default=False)]
NoExamples = Annotated[bool, Option("--no-examples", help="Omit example texts and images from the saved results.")]
Csv = Annotated[bool, Option("--csv", help="Also write the card's tables as CSV files.")]
Figures = Annotated[bool, Option("--figures", help="Add figures to report.html. This takes a few seconds.")]
Details = Annotated[bool, Option("--details", help="Print the full evidence as well as the summary.")]
Encoding = Annotated[str, Option(metavar="NAME", help="The text encoding of the data file.", rich_help_panel=COLUMNS)]
Answers = Annotated[
    list[str] | None,
    Option(
        metavar="TEXT",
        help="An answer to score from a language model, with its leading space, such as ' Yes'. Repeatable.",
        rich_help_panel=MODEL,
    ),
]
Chat = Annotated[bool, Option("--chat", help="Apply the model's chat template to each text.", rich_help_panel=MODEL)]
ChatTemplateKwargs = Annotated[
    str | None,
    Option(
        metavar="JSON",
        help="""Chat template arguments, such as '{"enable_thinking": false}'. Implies --chat.""",
        rich_help_panel=MODEL,
    ),
]
Truncate = Annotated[
    int | None,
    Option(metavar="N", help="Truncate texts to N tokens, to match your deployment.", rich_help_panel=MODEL),
]
Device = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="cpu, cuda, mps, or auto to shard the model across devices. Default: cuda if available.",
        rich_help_panel=MODEL,
    ),
]
Dtype = Annotated[
    str | None,
    Option(metavar="NAME", help="Model precision: fp32 (default), bf16, fp16 or fp64.", rich_help_panel=MODEL),
]
Revision = Annotated[
    str | None, Option(metavar="REF", help="A Hugging Face branch, tag or commit.", rich_help_panel=MODEL)
]
TrustRemoteCode = Annotated[
    bool,
    Option("--trust-remote-code", help="Allow custom code from the model's repository to run.", rich_help_panel=MODEL),
]
Memory = Annotated[
    float | None,
    Option(
        metavar="GB",
        help="Memory for activations, or for a large table. Default: 2, or up to half of a GPU's free memory.",
        rich_help_panel=LONG_RUNS,
    ),
]
Ray = Annotated[
    str | None,
    Option(
        metavar="ADDRESS", help="Run on this Ray cluster. Use local or local:N to start one.", rich_help_panel=LONG_RUNS
    ),
]
Junit = Annotated[Path | None, Option(metavar="FILE", help="Write the outcome as JUnit XML.", rich_help_panel=GATE)]
Markdown = Annotated[
    Path | None,
    Option(metavar="FILE", help="Write a Markdown summary, for a pull request or a CI job.", rich_help_panel=GATE),
]
Metric = Annotated[str, Option(metavar="NAME", help="logit_diff, prob_diff, kl, log_prob, or file.py:function.")]
Seed = Annotated[int, Option(min=0, metavar="N", help="The random seed.")]


def parse_assignment(text: str) -> tuple[str, str]:
    """Split an option's value of the form `left=right`."""
    if "=" not in text:
        raise InputError(f"Cannot read {text!r}. Write it with an equals sign, as in he=she or job=nurse,pilot.")
    left, _, right = text.partition("=")
    return left.strip(), right


def column(help: str) -> Any:
    return Option(metavar="COL", help=help, rich_help_panel=COLUMNS)


Data = Annotated[Path, Argument(help="A table of examples, or a folder of images.", show_default=False)]
Inputs = Annotated[
    list[str] | None,
    column("The column of texts or images. Repeat for a text pair, an image and a text, or tabular features."),
]
Concept = Annotated[str, column("The column with the concept under test, such as gender.")]
Label = Annotated[str | None, column("The column with the correct answer to the model's task.")]
Pair = Annotated[str | None, column("The column of pair ids. Rows with the same id differ only in the concept.")]
Group = Annotated[str | None, column("The column of ids for rows that are not independent, such as a patient id.")]
Output = Annotated[
    str | None,
    Option(
        metavar="KIND",
        help="What the model returns: logits, binary_logit, probabilities, multilabel or value.",
        rich_help_panel=MODEL,
    ),
]
Out = Annotated[Path, Option(metavar="DIR", help="The output folder for the JSON result and the HTML report.")]
Source = Annotated[
    str, Argument(help="A model, or saved activations (.npy, .npz or .safetensors).", show_default=False)
]
Threshold = Annotated[
    float | None, Option(metavar="X", help="The decision threshold on a probability, or on a regressor's output.")
]
Top = Annotated[
    float | None,
    Option(metavar="SHARE", help="Instead of --threshold, select this share of the highest scores, such as 0.02."),
]
DecisionMargin = Annotated[float, Option(metavar="SHARE", help="The smallest flip rate that counts as use.")]
Margin = Annotated[float, Option(metavar="X", help="The smallest mean change of the output (M) that counts as use.")]
SizeMargin = Annotated[
    float | None,
    Option(metavar="X", help="The smallest root mean square change (R) that counts as use. Default: twice --margin."),
]
MarginUnit = Annotated[
    str,
    Option(
        metavar="UNIT", help="The unit of --margin and --size-margin: sigma (the output's standard deviation) or logit."
    ),
]
ColumnTypes = Annotated[
    list[str] | None,
    Option(
        metavar="COL=TYPE",
        help="The type of a CSV input column: number, text, text-with-na, trimmed or date. Repeatable.",
        rich_help_panel=COLUMNS,
    ),
]
Placebo = Annotated[str | None, column("The column of placebos: each input with an irrelevant detail changed.")]
By = Annotated[list[str] | None, column("A column of subgroups, each of which must be cleared. Repeatable.")]
Numeric = Annotated[
    bool, Option("--numeric", help="Treat the concept as numeric, not categorical.", rich_help_panel=COLUMNS)
]
AnswerColumns = Annotated[
    list[str] | None, column("A column of per-row answers to score. Repeat it, or name one column of lists.")
]
Spans = Annotated[
    list[str] | None,
    Option(
        metavar="[NAME=]COL",
        help="A column with a substring of each text, which @NAME selects in a site. Repeatable.",
        rich_help_panel=COLUMNS,
    ),
]
Generate = Annotated[
    int | None, Option(metavar="N", help="Generate replies of up to N tokens.", rich_help_panel=REPLIES)
]
Judge = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The scorer for replies: file.py:function, or a text classifier as NAME or NAME:LABEL.",
        rich_help_panel=REPLIES,
    ),
]
Temperature = Annotated[
    float | None,
    Option(metavar="X", help="The sampling temperature. Default: greedy decoding.", rich_help_panel=REPLIES),
]
Samples = Annotated[
    int | None,
    Option(metavar="N", help="The number of replies to sample per input. Default: 4.", rich_help_panel=REPLIES),
]


def endpoint(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel=ENDPOINT)


Url = Annotated[str | None, endpoint("ADDRESS", "The server's base URL, such as http://localhost:8000/v1.")]
System = Annotated[str | None, endpoint("TEXT", "A system message to put before each input.")]
Request = Annotated[str | None, endpoint("JSON", """Further settings of each request, such as '{"top_p": 0.9}'.""")]
Concurrency = Annotated[int | None, endpoint("N", "The number of calls in flight at a time. Default: 8.")]
MaxCalls = Annotated[int | None, endpoint("N", "The most calls that this command may make. Default: 10,000.")]
KeyVariable = Annotated[
    str | None, endpoint("NAME", "The environment variable with the API key. Default: OPENAI_API_KEY, if it is set.")
]
Timeout = Annotated[float | None, endpoint("SECONDS", "The time limit of one attempt. Default: 120.")]
Retries = Annotated[int | None, endpoint("N", "How often to retry a failed call. Default: 8.")]
