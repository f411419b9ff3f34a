"""What is said of a repair."""

from collections.abc import Iterator

from claimcard.card.card import ClaimCard
from claimcard.card.repairs import Repair
from claimcard.core.result import Panel
from claimcard.report import style
from claimcard.report.sheet import Exhibit, Sheet
from claimcard.report.tables import Table

MARKS = {
    "none": ("s", style.GREY, "the original"),
    "erase": ("o", style.BLUE, "erasures"),
    "tune": ("^", style.VERMILION, "tunings"),
}
CAPTION = (
    "Each point is a repair, on the groups that chose among them. A good one lies high, and left of the dashed line. "
    "These figures chose the repair, so they flatter it: the certificate rests on other groups."
)


def repair(found: Repair) -> Sheet:
    fitted, chose, certified = found.parts
    concepts = ", ".join(repr(each.after.concept) for each in found.concepts)
    limit = (
        f"The claim is about the weights {found.after.boundary.weights}, the change of {concepts} that these pairs "
        f"make, and inputs like theirs. It rests on {certified:,} groups; {fitted:,} others fitted the repair, and "
        f"{chose:,} chose it. It does not say that the concept cannot be read from the model, or that no other "
        "shortcut is left."
    )
    conditions = [[each.name, "yes" if each.passed else "no", each.summary] for each in found.conditions]
    compared = [
        [each.after.concept, _state(each.before), _state(each.after)] for each in (*found.concepts, *found.guards)
    ]
    tried = [
        [each.name, "chosen" if each.name == found.chosen else "", f"{each.remaining:.2f}", f"{each.task:z.1%}"]
        for each in found.attempts
    ]
    text = "The test pairs whose members the original set furthest apart."
    return Sheet(
        title=f"Repair of {found.before.boundary.model}: {'certified' if found.certified else 'not certified'}",
        lead=found.reason,
        limit=limit,
        tables=[
            ("Before and after", Table(["Concept", "Before", "After"], compared, 3)),
            ("Conditions", Table(["Condition", "Holds", "Evidence"], conditions, 3)),
            ("Repairs tried", Table(["Repair", "", "Effect ÷ margin", found.task_measure.capitalize()], tried, 2)),
        ],
        panels=lambda: _panels(found),
        notes=found.notes,
        exhibits=[Exhibit("Examples that changed", text, ("One member", "The other"), found.examples)],
    )


def _state(card: ClaimCard) -> str:
    if card.decisions is None:
        return f"{card.verdict.value}: the output moves by {card.input_effect.r:.0%} of its spread"
    return f"{card.verdict.value}: {card.decisions.share:.1%} of decisions depend on it"


def _panels(found: Repair) -> Iterator[Panel]:
    with style.drawing(6.4, 3.6) as figure:
        axes = figure.subplots()
        for method, (marker, colour, label) in MARKS.items():
            points = [(max(each.remaining, 0.01), 100 * each.task) for each in found.attempts if each.method == method]
            if points:
                axes.plot(*zip(*points, strict=True), marker, color=colour, label=label)
        (chosen,) = [each for each in found.attempts if each.name == found.chosen]
        axes.plot(max(chosen.remaining, 0.01), 100 * chosen.task, "o", mfc="none", mec="black", ms=14, label="chosen")
        axes.axvline(1, color=style.GREY, linestyle="--")
        axes.set(
            xscale="log", xlabel="The concept's effect, in margins", ylabel=f"{found.task_measure.capitalize()}, %"
        )
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.margins(0.08)
        figure.legend(loc="outside lower center", ncols=4)
    yield Panel("trade-off", figure, CAPTION)
