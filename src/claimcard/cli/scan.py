"""`claimcard scan`."""

from pathlib import Path
from typing import Annotated
from uuid import uuid4

from typer import Context, Option

from claimcard.cli import options
from claimcard.cli.running import checked_metric, job_of, open_output_folder, resumable, save_and_show
from claimcard.core.constants import EDITS, SCANS, check_name
from claimcard.core.errors import InputError, check_at_least
from claimcard.core.site import Site


def scan(
    context: Context,
    model: options.Model,
    data: options.Data,
    concept: options.Concept,
    input: options.Inputs = None,
    pair: options.Pair = None,
    group: options.Group = None,
    over: Annotated[str, Option(metavar="WHAT", help="What to patch: positions, heads or mlps.")] = "positions",
    metric: options.Metric = "logit_diff",
    edit: Annotated[str, Option(metavar="NAME", help="patch, or mean or zero for ablation.")] = "patch",
    reference: Annotated[
        str | None, Option(metavar="VALUE", help="The concept value whose inputs give the mean. Default: both.")
    ] = None,
    site: Annotated[
        list[str] | None, Option(metavar="NAME", help="A layer or attention module to scan. Repeatable. Default: all.")
    ] = None,
    position: Annotated[
        str | None,
        Option(metavar="NAME", help="The token position for heads or MLPs: a span's name, an index, or all."),
    ] = None,
    to: Annotated[
        list[str] | None,
        Option(
            metavar="SITE", help="Path patching: measure only the direct effect on this site, or on output. Repeatable."
        ),
    ] = None,
    through_mlps: Annotated[
        bool, Option("--through-mlps", help="With --to, include paths that pass through MLPs.")
    ] = False,
    estimate: Annotated[
        bool, Option("--estimate", help="Estimate effects from gradients, and check a sample by patching.")
    ] = False,
    pairs: Annotated[int, Option(metavar="N", help="The number of pairs to patch.")] = 64,
    shortlist: Annotated[
        int | None, Option(metavar="N", help="Patch only the N cells with the largest gradient estimates.")
    ] = None,
    output: options.Output = None,
    encoding: options.Encoding = "utf-8",
    answer_column: options.AnswerColumns = None,
    span: options.Spans = None,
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
    memory: options.Memory = None,
    ray: options.Ray = None,
    seed: options.Seed = 0,
    out: options.Out = Path("claimcard-scan"),
) -> None:
    """Run activation patching or ablation. Plots the effect of each position, attention head or MLP in each layer."""
    from claimcard.core.workers import check_address, workers

    folder = open_output_folder(context, out, "scan")
    check_address(ray)
    if over.lower() not in SCANS:
        raise InputError(f"Cannot scan over {over!r}. Use {' or '.join(map(repr, SCANS))}.")
    check_at_least(2, pairs=pairs)
    check_at_least(1, shortlist=1 if shortlist is None else shortlist)
    scan_options = {"over": over.lower(), "sites": site or None, "pairs": pairs, "shortlist": shortlist, "seed": seed}
    check_name("edit", edit.lower(), EDITS)
    scan_options |= {"metric": checked_metric(metric), "edit": edit.lower(), "reference": reference}
    parsed_position = Site.parse(f"@{position}").position if position else None
    scan_options |= {"position": parsed_position, "to": to or None, "through_mlps": through_mlps, "estimate": estimate}
    with resumable(folder) as work:
        job = job_of(context, cache=work)
        job.check()
        job.columns()

        from claimcard.cli import tasks
        from claimcard.mechanism.patching.scan import merge_scans

        command = uuid4()
        with workers(ray, use_gpus=device != "cpu") as pool:
            shares = [slice(first, None, pool.count) for first in range(pool.count)]
            save_and_show(
                merge_scans(list(pool.map(tasks.scan, [(command, job, scan_options, share) for share in shares]))),
                folder,
            )
    tasks.release()
