"""`claimcard demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from claimcard.cli import options
from claimcard.cli.running import open_output_folder

if TYPE_CHECKING:
    from claimcard.evidence.card.card import ClaimCard
    from claimcard.report.document import Table

AGREEMENT = {"shortcut": 0.98, "twin": 0.5}


def demo(
    context: Context,
    seed: options.Seed = 0,
    out: Annotated[Path, Option(metavar="DIR", help="The output folder for the reports.")] = Path("claimcard-demo"),
) -> None:
    """Screen, audit, repair and gate a small CNN. It has a shortcut, which a twin model encodes but does not use."""
    import claimcard as cc
    from claimcard.evidence.card.card import AUDIT
    from claimcard.report.result import Result
    from claimcard.workflows.repair.result import REPAIR
    from claimcard.workflows.screen.result import SCREEN

    kinds = {"screen": SCREEN, **dict.fromkeys(AGREEMENT, AUDIT), "repair": REPAIR}
    folders = {name: open_output_folder(context, out / name, kind) for name, kind in kinds.items()}

    def save(result: Result, name: str) -> None:
        result._stage(folders[name])
        folders[name].publish()

    from claimcard.calibration.digits import cast_pairs, held_out_images, train_cnn
    from claimcard.report import terminal
    from claimcard.workflows.gate.expectations import gate_failure, parse_verdicts

    console = terminal.console()

    def show(heading: str, text: str, page: Path | None = None) -> None:
        console.print("", terminal.plain(heading, "bold"), terminal.plain(text), sep="\n")
        if page:
            console.print(terminal.plain(f"Report: {page}", "dim"), soft_wrap=True)

    console.print(
        "Training two CNNs to distinguish the digits 0–4 from 5–9, in images with a warm or a cool colour cast."
    )
    subjects = {name: cc.Subject(train_cnn(agreement, seed)) for name, agreement in AGREEMENT.items()}
    for name, subject in subjects.items():
        subject.name = f"{name} CNN"

    screened = cc.screen(subjects["shortcut"], held_out_images(AGREEMENT["shortcut"], seed), seed=seed, budget=16)
    save(screened, "screen")
    names = "; ".join(finding.name for finding in screened.findings[:3]) or "nothing that was tested"
    show("1. Screen the shortcut CNN, with no hint", f"It relies most on: {names}.", out / "screen" / "screen.html")

    cards = {name: cc.audit(subject, cast_pairs(seed), seed=seed) for name, subject in subjects.items()}
    show("2. Audit both", "A probe decodes the colour cast from both models.")
    console.print(terminal.grid(_side_by_side(cards)))
    for name, card in cards.items():
        save(card, name)
        show(name, card.summary, out / name / "report.html")

    repaired = cc.repair(subjects["shortcut"], cast_pairs(seed), seed=seed)
    save(repaired, "repair")
    show("3. Repair the shortcut CNN", repaired.reason, out / "repair" / "repair.html")

    failures = [gate_failure(card, parse_verdicts(["used"]), False) for card in (repaired.before, repaired.after)]
    before, after = ("fails" if failure else "passes" for failure in failures)
    show("4. Gate", f"With --fail-if used, the original {before} and the repaired model {after}.")


def _side_by_side(cards: dict[str, "ClaimCard"]) -> "Table":
    from claimcard.report.document import Table

    effects = [card.input_effect for card in cards.values()]
    rows = {
        "Cast agrees with the label in training": [f"{AGREEMENT[name]:.0%}" for name in cards],
        "Best probe AUC": [f"{max(site.probe.auc for site in card.sites):.2f}" for card in cards.values()],
        "Effect of changing the cast, in logits": [f"{effect.mean:+z.2f}" for effect in effects],
        "Mean change M, in σ": [f"{effect.m:+z.2f}" for effect in effects],
        "Root mean square change R, in σ": [f"{effect.r:.2f}" for effect in effects],
        "Decisions flipped": [f"{effect.flip_rate:.1%}" for effect in effects],
        "Verdict": [card.verdict.value for card in cards.values()],
    }
    return Table(["", *cards], [[title, *cells] for title, cells in rows.items()])
