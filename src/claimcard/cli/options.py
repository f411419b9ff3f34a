"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from claimcard.core.errors import InputError

COLUMNS = "Columns"
MODEL = "Model"
REPLIES = "Written replies"
SCALE = "Long runs"

Model = Annotated[str, Argument(help="A Hugging Face name, a folder, or file.py:function.", show_default=False)]
Card = Annotated[Path, Argument(help="A saved audit's folder, or its card.json.", show_default=False)]
NoExamples = Annotated[bool, Option("--no-examples", help="Leave example texts and images out of the card and report.")]
Csv = Annotated[bool, Option("--csv", help="Also write the card's tables as CSV files.")]
Figures = Annotated[bool, Option("--figures", help="Add the figures to report.html. They take seconds to draw.")]
Details = Annotated[bool, Option("--details", help="Print all the evidence, and not only the summary.")]
Encoding = Annotated[str, Option(metavar="NAME", help="The file's text encoding.", rich_help_panel=COLUMNS)]
Answers = Annotated[
    list[str] | None,
    Option(metavar="TEXT", help="A language model's answer, with its leading space. Repeat it.", rich_help_panel=MODEL),
]
Chat = Annotated[bool, Option("--chat", help="Put each text in the model's chat template.", rich_help_panel=MODEL)]
ChatTemplateKwargs = Annotated[
    str | None,
    Option(
        metavar="JSON",
        help="""Options of the chat template, such as '{"enable_thinking": false}'. Implies --chat.""",
        rich_help_panel=MODEL,
    ),
]
Truncate = Annotated[
    int | None,
    Option(metavar="N", help="Cut longer texts to N tokens, as the deployment does.", rich_help_panel=MODEL),
]
Device = Annotated[
    str | None,
    Option(
        metavar="NAME", help="cpu, cuda, mps, or auto to spread it. CUDA where there is one.", rich_help_panel=MODEL
    ),
]
Dtype = Annotated[
    str | None, Option(metavar="NAME", help="fp32 (the default), bf16, fp16 or fp64.", rich_help_panel=MODEL)
]
Revision = Annotated[str | None, Option(metavar="REF", help="A Hugging Face revision.", rich_help_panel=MODEL)]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run code from the model's repository.", rich_help_panel=MODEL)
]
Memory = Annotated[
    float | None,
    Option(metavar="GB", help="The budget for states; the rest go to disk. Default: 2.", rich_help_panel=SCALE),
]
Ray = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Run on a Ray cluster, or start one: local or local:N.", rich_help_panel=SCALE),
]
Seed = Annotated[int, Option(min=0, metavar="N", help="Sets every random choice.")]


def assignment(text: str) -> tuple[str, str]:
    """The two sides of an option's value, `left=right`."""
    if "=" not in text:
        raise InputError(f"Cannot read {text!r}. Write it with an equals sign, as in he=she or job=nurse,pilot.")
    left, _, right = text.partition("=")
    return left.strip(), right


def column(help: str) -> Any:
    return Option(metavar="COL", help=help, rich_help_panel=COLUMNS)


Data = Annotated[Path, Argument(help="A table of examples, or a folder of images.", show_default=False)]
Inputs = Annotated[
    list[str] | None, column("Texts or images. Repeat it for two texts, an image and a text, or a table's columns.")
]
Concept = Annotated[str, column("The concept's value.")]
Label = Annotated[str | None, column("The task label.")]
Pair = Annotated[str | None, column("Shared by rows that differ only in the concept.")]
Group = Annotated[str | None, column("Shared by rows that are not independent.")]
Output = Annotated[
    str | None,
    Option(metavar="KIND", help="logits, binary_logit, probabilities, multilabel or value.", rich_help_panel=MODEL),
]
Out = Annotated[Path, Option(metavar="DIR", help="Where the JSON file and the page go.")]
Source = Annotated[str, Argument(help="A model, or saved states: .npy, .npz or .safetensors.", show_default=False)]
Threshold = Annotated[
    float | None, Option(metavar="X", help="A decision is a probability, or a regressor's value, above this.")
]
Top = Annotated[
    float | None, Option(metavar="SHARE", help="A decision is a place in this share of the highest scores.")
]
DecisionMargin = Annotated[float, Option(metavar="SHARE", help="The smallest flip rate that counts as use.")]
Margin = Annotated[float, Option(metavar="X", help="The smallest signed effect M that counts as use.")]
SizeMargin = Annotated[float | None, Option(metavar="X", help="The same for R. Default: twice --margin.")]
MarginUnit = Annotated[str, Option(metavar="UNIT", help="sigma or logit.")]
ColumnTypes = Annotated[
    list[str] | None,
    Option(
        metavar="COL=TYPE",
        help="How to read a CSV file's input column: number, text, text-with-na, trimmed or date. Repeat it.",
        rich_help_panel=COLUMNS,
    ),
]
Placebo = Annotated[str | None, column("Each input with an incidental detail changed.")]
By = Annotated[list[str] | None, column("Named groups, each of which must be cleared. Repeat it.")]
Numeric = Annotated[bool, Option("--numeric", help="The concept is a quantity.", rich_help_panel=COLUMNS)]
AnswerColumns = Annotated[list[str] | None, column("Each row's own answer. Repeat it, or name one column of lists.")]
Spans = Annotated[
    list[str] | None,
    Option(
        metavar="[NAME=]COL", help="A piece of each text, which @NAME stands for in a site.", rich_help_panel=COLUMNS
    ),
]
Generate = Annotated[int | None, Option(metavar="N", help="Write replies of up to N tokens.", rich_help_panel=REPLIES)]
Judge = Annotated[
    str | None,
    Option(metavar="NAME", help="Scores a reply: file.py:function, or a classifier[:LABEL].", rich_help_panel=REPLIES),
]
Temperature = Annotated[
    float | None, Option(metavar="X", help="Sample the replies. Default: greedy.", rich_help_panel=REPLIES)
]
Samples = Annotated[
    int | None, Option(metavar="N", help="Sampled replies for each input. Default: 4.", rich_help_panel=REPLIES)
]
