"""`claimcard scan`."""

from pathlib import Path
from typing import Annotated

from typer import Context, Option

from claimcard.cli import options
from claimcard.cli.running import finish, job_of


def scan(
    context: Context,
    model: options.Model,
    data: options.Data,
    input: options.Input,
    concept: options.Concept,
    pair: options.Pair = None,
    group: options.Group = None,
    over: Annotated[str, Option(metavar="WHAT", help="positions or heads.")] = "positions",
    site: Annotated[
        list[str] | None, Option(metavar="NAME", help="A layer, or an attention module. Repeat it. Default: all.")
    ] = None,
    pairs: Annotated[int, Option(metavar="N", help="How many pairs to patch.")] = 64,
    shortlist: Annotated[
        int | None, Option(metavar="N", help="Measure only the N cells that a gradient ranks highest.")
    ] = None,
    output: options.Output = None,
    encoding: options.Encoding = "utf-8",
    answer: options.Answers = None,
    chat: options.Chat = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    seed: options.Seed = 0,
    out: options.Out = Path("claimcard-scan"),
) -> None:
    """Patch each position, or each attention head, of each layer, and draw the map."""
    import claimcard as cc

    job = job_of(context)
    examples, subject = job.examples(), job.configure(job.load())
    finish(
        cc.scan(subject, examples, over.lower(), sites=site or None, pairs=pairs, shortlist=shortlist, seed=seed), out
    )
