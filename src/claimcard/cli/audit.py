"""`claimcard audit`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from claimcard.cli import options
from claimcard.cli.options import COLUMNS, MODEL

GATE = "Gate"


def audit(
    model: options.Model,
    data: options.Data,
    input: options.Input,
    concept: Annotated[str, Option(metavar="COL", help="The concept's value.", rich_help_panel=COLUMNS)],
    label: Annotated[str | None, Option(metavar="COL", help="The task label.", rich_help_panel=COLUMNS)] = None,
    pair: Annotated[
        str | None,
        Option(metavar="COL", help="Shared by rows that differ only in the concept.", rich_help_panel=COLUMNS),
    ] = None,
    group: Annotated[
        str | None, Option(metavar="COL", help="Shared by rows that are not independent.", rich_help_panel=COLUMNS)
    ] = None,
    placebo: Annotated[
        str | None, Option(metavar="COL", help="Each input with an incidental detail changed.", rich_help_panel=COLUMNS)
    ] = None,
    encoding: options.Encoding = "utf-8",
    answer: options.Answers = None,
    output: Annotated[
        str | None,
        Option(metavar="KIND", help="logits, binary_logit, probabilities, multilabel or value.", rich_help_panel=MODEL),
    ] = None,
    chat: options.Chat = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    site: Annotated[
        list[str] | None, Option(metavar="NAME", help="Where to probe and edit. Repeat it. Default: every block.")
    ] = None,
    candidate: Annotated[str, Option(metavar="FIT", help="mean_shift, leace or probe.")] = "mean_shift",
    margin: Annotated[float, Option(metavar="X", help="The smallest signed effect M that counts as use.")] = 0.1,
    size_margin: Annotated[float | None, Option(metavar="X", help="The same for R. Default: twice --margin.")] = None,
    margin_unit: Annotated[str, Option(metavar="UNIT", help="sigma or logit.")] = "sigma",
    seed: options.Seed = 0,
    out: Annotated[Path, Option(metavar="DIR", help="Where card.json and report.html go.")] = Path("claimcard-audit"),
    fail_if: Annotated[
        list[str] | None, Option(metavar="VERDICT", help="Exit 1 on this verdict. Repeat it.", rich_help_panel=GATE)
    ] = None,
    allow_inconclusive: Annotated[
        bool, Option("--allow-inconclusive", help="Let an inconclusive result pass.", rich_help_panel=GATE)
    ] = False,
) -> None:
    """Is a concept only decodable, or does the model use it?"""
    import claimcard as cc
    from claimcard.auditing.gate import gate_failure, verdicts_named
    from claimcard.core.files import check_writable
    from claimcard.report import terminal

    forbidden, margins = verdicts_named(fail_if or ()), cc.Margins(margin, size_margin, margin_unit)
    sites = [cc.Site.parse(name) for name in site] if site else None
    check_writable(out)
    examples = cc.Examples.from_file(
        data, input=input, concept=concept, label=label, pair=pair, group=group, placebo=placebo, encoding=encoding
    )
    subject = cc.Subject.load(
        model,
        answers=answer,
        output=output,
        chat=chat,
        device=device,
        dtype=dtype,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    card = cc.audit(subject, examples, sites, seed, margins=margins, candidate=candidate)
    card.save(out)
    console = terminal.console()
    terminal.show(card)
    console.print("", terminal.plain(f"Saved {out / 'card.json'} and {out / 'report.html'}."), sep="\n", soft_wrap=True)
    if failure := gate_failure(card, forbidden, allow_inconclusive):
        console.print(terminal.plain(f"Gate failed: {failure}.", "bold"))
        raise Exit(1)
