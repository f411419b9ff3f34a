"""`claimcard audit`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from claimcard.cli import options
from claimcard.cli.options import COLUMNS, MODEL

GATE, TESTS = "Gate", "Candidate"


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
    by: Annotated[
        list[str] | None,
        Option(metavar="COL", help="Break the effect down by this. Repeat it.", rich_help_panel=COLUMNS),
    ] = None,
    numeric: Annotated[bool, Option("--numeric", help="The concept is a quantity.", rich_help_panel=COLUMNS)] = False,
    encoding: options.Encoding = "utf-8",
    answer: options.Answers = None,
    output: Annotated[
        str | None,
        Option(metavar="KIND", help="logits, binary_logit, probabilities, multilabel or value.", rich_help_panel=MODEL),
    ] = None,
    chat: options.Chat = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    engine: Annotated[
        str, Option(metavar="NAME", help="auto, or plain for a whole pass for each edit.", rich_help_panel=MODEL)
    ] = "auto",
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    site: Annotated[
        list[str] | None, Option(metavar="NAME", help="Where to probe and edit. Repeat it. Default: every block.")
    ] = None,
    decision: Annotated[
        str | None, Option(metavar="NAME", help="At stake: explore, record, monitor, sensitivity, release or general.")
    ] = None,
    candidate: Annotated[
        str, Option(metavar="FIT", help="mean_shift, leace, probe, or a saved subspace.", rich_help_panel=TESTS)
    ] = "mean_shift",
    steering: Annotated[
        Path | None, Option(metavar="FILE", help="A .npy vector to add at the named sites.", rich_help_panel=TESTS)
    ] = None,
    controls: Annotated[
        int | None, Option(metavar="N", help="Run N matched controls at every site.", rich_help_panel=TESTS)
    ] = None,
    replicate_seed: Annotated[
        list[int] | None, Option(metavar="N", help="Another seed to replicate under. Repeat it.", rich_help_panel=TESTS)
    ] = None,
    checkpoint: Annotated[
        list[str] | None,
        Option(metavar="MODEL", help="Another model to replicate in. Repeat it.", rich_help_panel=TESTS),
    ] = None,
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
    from claimcard.core.files import check_writable, read_array
    from claimcard.report import terminal

    forbidden, margins = verdicts_named(fail_if or ()), cc.Margins(margin, size_margin, margin_unit)
    sites = [cc.Site.parse(name) for name in site] if site else None
    source = (
        cc.Subspace.load(candidate) if candidate.endswith(".safetensors") or Path(candidate).is_file() else candidate
    )
    vector = steering and read_array(steering)
    check_writable(out)
    examples = cc.Examples.from_file(
        data,
        input=input,
        concept=concept,
        label=label,
        pair=pair,
        group=group,
        placebo=placebo,
        by=by or (),
        numeric=numeric,
        encoding=encoding,
    )
    subject = cc.Subject.load(
        model,
        answers=answer,
        output=output,
        chat=chat,
        engine=engine,
        device=device,
        dtype=dtype,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    card = cc.audit(
        subject,
        examples,
        sites,
        seed,
        decision=decision and decision.strip().lower(),
        margins=margins,
        candidate=source,
        steering=vector,
        controls=controls,
        seeds=replicate_seed or (),
        checkpoints=checkpoint or (),
    )
    card.save(out)
    console = terminal.console()
    terminal.show(card)
    console.print("", terminal.plain(f"Saved {out / 'card.json'} and {out / 'report.html'}."), sep="\n", soft_wrap=True)
    if failure := gate_failure(card, forbidden, allow_inconclusive):
        console.print(terminal.plain(f"Gate failed: {failure}.", "bold"))
        raise Exit(1)
