"""`claimcard circuit`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from claimcard.cli import options
from claimcard.cli.running import checked_metric, job_of, loaded_metric, open_output_folder, save_and_show
from claimcard.core.errors import InputError, torch_required


def circuit(
    context: Context,
    model: options.Model,
    data: options.Data,
    concept: Annotated[str, options.column("The column that tells each pair's two rows apart. The first is clean.")],
    input: options.Inputs = None,
    pair: options.Pair = None,
    group: options.Group = None,
    edges: Annotated[int | None, Option(metavar="N", min=0, help="The circuit's size.")] = None,
    faithfulness: Annotated[
        float | None, Option(metavar="SHARE", help="Instead, find the smallest circuit this faithful. Default: 0.9.")
    ] = None,
    evaluate: Annotated[
        Path | None, Option(metavar="FILE", help="Instead, evaluate a saved circuit, or one in MIB's JSON.")
    ] = None,
    metric: options.Metric = "logit_diff",
    pairs: Annotated[int, Option(metavar="N", help="The most pairs for the search, and again for the test.")] = 128,
    steps: Annotated[int, Option(metavar="N", min=1, help="The number of integration steps.")] = 5,
    encoding: options.Encoding = "utf-8",
    answer_column: options.AnswerColumns = None,
    answer: options.Answers = None,
    chat: options.Chat = False,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    memory: options.Memory = None,
    seed: options.Seed = 0,
    out: options.Out = Path("claimcard-circuit"),
) -> None:
    """Find a circuit in a language model, and measure its faithfulness on held-out pairs."""
    from claimcard.research.circuits.result import CIRCUIT, read_edges

    if sum(choice is not None for choice in (edges, faithfulness, evaluate)) > 1:
        raise InputError("Give only one of --edges, --faithfulness and --evaluate.")
    metric = checked_metric(metric)
    own = None if evaluate is None else read_edges(evaluate)
    folder = open_output_folder(context, out, CIRCUIT)
    job = job_of(context)
    job.check()
    examples = job.examples()
    with torch_required():
        from claimcard.research.circuits import procedure

    found = procedure.circuit(
        job.configure(job.load()),
        examples,
        edges=edges if own is None else own,
        faithfulness=faithfulness,
        metric=loaded_metric(metric),
        pairs=pairs,
        steps=steps,
        seed=seed,
    )
    save_and_show(found, folder)
