"""The report of a repair, with its certificate."""

from functools import partial
from typing import TYPE_CHECKING

from claimcard.auditing.first_page import definitions, sample_size
from claimcard.card.card import ClaimCard
from claimcard.card.evidence import CLEARED, RULE, Verdict
from claimcard.card.repairs import Repair
from claimcard.report.document import Bullets, Chart, Document, Example, FirstPage, Section, Table
from claimcard.report.formatting import CELL_WIDTH, capitalised, clipped, listed
from claimcard.report.style import BLUE, GREY, VERMILION, drawing
from claimcard.screening.description import shown_pair
from claimcard.verdict.sentences import clearance

if TYPE_CHECKING:
    from matplotlib.figure import Figure


MEMBERS = ("One version", "The other")
MARKS = {
    "none": ("s", GREY, "the original"),
    "erase": ("o", BLUE, "erasures"),
    "tune": ("^", VERMILION, "fine-tunings"),
}
CAPTION = (
    "Each point is a repair, on the validation groups. A good one lies high, and left of the dashed line. These "
    "results chose the repair, so they are optimistic: the certificate rests on separate test groups."
)


def _repair_document(found: Repair) -> Document:
    conditions = [[each.name, "yes" if each.passed else "no", each.summary] for each in found.conditions]
    tried = []
    for each in found.attempts:
        mark = "chosen" if each.name == found.chosen else ""
        tried.append([each.name, mark, f"{each.remaining:.2f}", f"{each.task:z.1%}"])
    table = Table(["Repair", "", "Effect ÷ margin", found.task_measure.capitalize()], tried, 2)
    examples = [Example("", shown_pair(pair, MEMBERS)) for pair in found.examples]
    blocks = [
        Section(
            "The evidence",
            [found.reason, Table(["Condition", "Holds", "Evidence"], conditions, 3), Bullets(found.notes)],
        ),
        Section("Repairs tried", [Chart("trade-off", partial(_figure, found), CAPTION), table]),
        Section("The test pairs on which the original model differed most", examples),
    ]
    status = "certified" if found.certified else "not certified"
    return Document(f"Repair of {found.before.boundary.model}: {status}", blocks, _first_page(found, status))


def _first_page(found: Repair, status: str) -> FirstPage:
    fitted, chose, certified = found.parts
    after = found.after
    concepts = listed([repr(each.after.concept) for each in found.concepts])
    failed = [each for each in found.conditions if not each.passed]
    compared = []
    for each in (*found.concepts, *found.guards):
        compared.append([clipped(each.after.concept, CELL_WIDTH), _state(each.before), _state(each.after)])
    counts = []
    for card in (each.after for each in found.concepts):
        if card.rule == RULE and card.verdict in (*CLEARED, Verdict.CONFIDENCE_ONLY):
            counts += [f"After the repair, {card.concept!r} is cleared.", *clearance(card)]
    warnings = [f"The model now relies more on {'; '.join(found.grew)}."] if found.grew else []
    if after.rule != RULE:
        warnings.append(f"This certificate used an earlier rule ({after.rule!r}). Audit again to confirm it.")
    outcome = f"fails {len(failed)} of its {len(found.conditions)} conditions" if failed else "meets every condition"
    keep = "Repeat this audit on every later version of the model."
    keep = f"Review the warning before you release the repaired model. {keep}" if warnings else keep
    return FirstPage(
        label=capitalised(status),
        tone="good" if found.certified else "bad",
        headline=f"{capitalised(status)}: the repair of {concepts} {outcome}.",
        answer=[each.summary for each in failed or found.conditions],
        definitions=definitions(after.margins, has_flips=after.decisions is not None),
        warnings=warnings,
        question=[f"Has the model stopped using {concepts}, without losing accuracy or gaining another shortcut?"],
        findings_title="Before and after",
        findings=counts,
        tables=[Table(["Attribute", "Before", "After"], compared, 3)],
        examples=[Example("", shown_pair(pair, MEMBERS, is_short=True)) for pair in found.examples[:1]],
        to_do=list(dict.fromkeys(each.remedy for each in failed)) if failed else [keep],
        not_tested=[
            f"Changes of {concepts} other than those in these pairs, and inputs unlike theirs.",
            "Whether the attribute can still be read from the model's activations.",
            "Whether the model has other shortcuts.",
        ],
        facts={
            "Model": f"{clipped(found.before.boundary.model, 70)}, repaired (ID {after.boundary.weights}).",
            "Data": f"{fitted:,} groups fitted the repair, {chose:,} chose it, and {certified:,} others tested it "
            f"({sample_size(after)}).",
        },
        notes=len(found.notes),
    )


def _state(card: ClaimCard) -> str:
    if card.decisions is None:
        return f"{card.verdict.value}: output change {card.input_effect.r:.2f} standard deviations"
    return f"{card.verdict.value}: flip rate {card.decisions.share:.1%}"


def _figure(found: Repair) -> "Figure":
    with drawing(6.4, 3.6) as figure:
        axes = figure.subplots()
        for method, (marker, colour, label) in MARKS.items():
            points = [(max(each.remaining, 0.01), 100 * each.task) for each in found.attempts if each.method == method]
            if points:
                axes.plot(*zip(*points, strict=True), marker, color=colour, label=label)
        (chosen,) = [each for each in found.attempts if each.name == found.chosen]
        axes.plot(max(chosen.remaining, 0.01), 100 * chosen.task, "o", mfc="none", mec="black", ms=14, label="chosen")
        axes.axvline(1, color=GREY, linestyle="--")
        axes.set(
            xscale="log", xlabel="The concept's effect, in margins", ylabel=f"{found.task_measure.capitalize()}, %"
        )
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.margins(0.08)
        figure.legend(loc="outside lower center", ncols=4)
    return figure
