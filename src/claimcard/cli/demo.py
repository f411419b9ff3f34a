"""`claimcard demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from claimcard.cli import options

AGREEMENT = {"shortcut": 0.98, "twin": 0.5}


def demo(
    seed: options.Seed = 0,
    out: Annotated[Path, Option(metavar="DIR", help="Where the two cards go.")] = Path("claimcard-demo"),
) -> None:
    """Train two small CNNs, and show that a probe reads a colour cast in both while only one uses it."""
    import claimcard as cc
    from claimcard.core.files import check_writable

    check_writable(out)

    from claimcard.report import tables, terminal
    from claimcard.synthetic.digits import cast_pairs, train_cnn

    console = terminal.console()
    console.print("Training two CNNs to tell the digits 0–4 from 5–9, under a warm or a cool colour cast.\n")
    cards = {}
    for name, agreement in AGREEMENT.items():
        subject = cc.Subject(train_cnn(agreement, seed))
        subject.name = f"{name} CNN"
        cards[name] = cc.audit(subject, cast_pairs(seed), seed=seed)
        cards[name].save(out / name)
    table = tables.side_by_side(cards)
    table.rows.insert(0, ["Cast agrees with the label in training", *(f"{share:.0%}" for share in AGREEMENT.values())])
    console.print(terminal.grid(table))
    for name, card in cards.items():
        console.print("", terminal.plain(name, "bold"), terminal.plain(card.summary), sep="\n")
        console.print(terminal.plain(f"Report: {out / name / 'report.html'}", "dim"), soft_wrap=True)
