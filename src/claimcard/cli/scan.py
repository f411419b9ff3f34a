"""`claimcard scan`."""

from pathlib import Path
from typing import Annotated
from uuid import uuid4

from typer import Context, Option

from claimcard.cli import options
from claimcard.cli.running import check_out, finish, job_of, resumable
from claimcard.core.choices import SCANS
from claimcard.core.errors import InputError, at_least


def scan(
    context: Context,
    model: options.Model,
    data: options.Data,
    concept: options.Concept,
    input: options.Inputs = None,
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
    memory: options.Memory = None,
    ray: options.Ray = None,
    seed: options.Seed = 0,
    out: options.Out = Path("claimcard-scan"),
) -> None:
    """Patch each position, or each attention head, of each layer, and draw the map."""
    from claimcard.core.workers import check_address, workers

    check_out(out, "scan")
    check_address(ray)
    if over.lower() not in SCANS:
        raise InputError(f"Cannot scan over {over!r}. Use {' or '.join(map(repr, SCANS))}.")
    at_least(2, pairs=pairs)
    at_least(1, shortlist=1 if shortlist is None else shortlist)
    asked = {"over": over.lower(), "sites": site or None, "pairs": pairs, "shortlist": shortlist, "seed": seed}
    with resumable(out) as work:
        job = job_of(context, cache=work)
        job.check()
        job.columns()

        from claimcard.cli import tasks
        from claimcard.patching.scan import joined

        command = uuid4()
        with workers(ray, use_gpus=device != "cpu") as pool:
            shares = [slice(first, None, pool.count) for first in range(pool.count)]
            finish(joined(list(pool.map(tasks.scan, [(command, job, asked, share) for share in shares]))), out)
    tasks.release()
