"""`claimcard steer`."""

import math
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from claimcard.cli import options
from claimcard.cli.running import job_of, open_output_folder, save_and_show
from claimcard.core.errors import InputError, check_at_least


def steer(
    context: Context,
    model: options.Model,
    data: options.Data,
    concept: options.Concept,
    input: options.Inputs = None,
    pair: options.Pair = None,
    group: options.Group = None,
    site: Annotated[
        str | None, Option(metavar="NAME", help="The site to steer. Default: two thirds of the way through the model.")
    ] = None,
    heads: Annotated[
        int | None, Option(metavar="N", help="Steer the N attention heads that best decode the concept.")
    ] = None,
    vector: Annotated[
        Path | None, Option(metavar="FILE", help="Your own .npy steering vector, to add at --site.")
    ] = None,
    dose: Annotated[
        list[float] | None,
        Option(metavar="X", help="A multiplier of the vector. Repeatable. Default: seven values from -2 to 2."),
    ] = None,
    prompt: Annotated[
        list[str] | None,
        Option(metavar="TEXT", help="A prompt to measure the effect on. Repeatable. Default: held-out examples."),
    ] = None,
    unrelated: Annotated[
        list[str] | None, Option(metavar="TEXT", help="An unrelated prompt to measure side effects on. Repeatable.")
    ] = None,
    encoding: options.Encoding = "utf-8",
    answer_column: options.AnswerColumns = None,
    answer: options.Answers = None,
    generate: options.Generate = None,
    judge: options.Judge = None,
    temperature: options.Temperature = None,
    samples: options.Samples = None,
    chat: options.Chat = False,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    truncate: options.Truncate = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    seed: options.Seed = 0,
    out: options.Out = Path("claimcard-steering"),
) -> None:
    """Steer generation along a concept's direction. A sweep of doses shows control of the output, not natural use."""
    from claimcard.core.files import read_array

    folder = open_output_folder(context, out, "steering")
    if vector and not site:
        raise InputError("--vector needs a site at which to add it. Pass --site.")
    if site and heads is not None:
        raise InputError("Give only one of --site and --heads.")
    if answer and len(answer) != 2:
        raise InputError("Steering needs exactly two answers, such as --answer ' he' --answer ' she'.")
    check_at_least(1, heads=1 if heads is None else heads)
    if not all(map(math.isfinite, dose or ())):
        raise InputError("A dose is not finite. Give numbers, such as --dose -1 --dose 1.")
    job = job_of(context)
    job.check()
    vectors = {site: read_array(vector)} if vector else None
    examples = job.examples()

    from claimcard.research.steering.steering import DOSES, UNRELATED, steering_sweep

    subject = job.configure(job.load())
    sweep = steering_sweep(
        subject,
        examples,
        None if vector else site,
        heads=heads,
        vectors=vectors,
        doses=dose or DOSES,
        prompts=prompt or None,
        unrelated=unrelated or UNRELATED,
        seed=seed,
    )
    save_and_show(sweep, folder)
