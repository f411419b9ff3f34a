"""What is said of searches, scans, feature rankings and steering."""

from claimcard.abstraction.records import Agreement, AlignmentSearch, InterchangeAccuracy
from claimcard.core.errors import listing
from claimcard.core.result import Panel
from claimcard.patching.records import Cell, Contrasted, Scan
from claimcard.report import discovery_figures as figures
from claimcard.report.sheet import Sheet
from claimcard.report.tables import Table, number
from claimcard.sae.records import FeatureRanking
from claimcard.steering.records import SteeringSweep

MOST_LISTED = 12
CELL = ["Effect", "95% interval", "R, in σ"]
AGREEMENT = ["Accuracy", "95% interval", "With no edit", "Where the answer changes"]


def _cell(cell: Cell) -> list[str]:
    return [number(cell.mean), f"{number(cell.low)} to {number(cell.high)}", f"{cell.r:.2f}"]


def _agreement(found: Agreement) -> list[str]:
    changed = "–" if found.when_changed is None else f"{found.when_changed:.1%}"
    return [f"{found.accuracy:.1%}", f"{found.low:.1%} to {found.high:.1%}", f"{found.unedited:.1%}", changed]


def _contrast(found: Contrasted) -> str:
    return (
        f"Changing the input from {found.first!r} to {found.second!r} moves {found.output!r} by "
        f"{number(found.input_effect.mean)}, on {found.pairs} pairs."
    )


def interchange(found: InterchangeAccuracy) -> Sheet:
    rows = [[" and ".join(agreement.variables), *_agreement(agreement)] for agreement in found.agreements]
    return Sheet(
        f"Interchange accuracy of {found.model}",
        f"It is {found.accuracy:.1%} at its lowest. Unedited, the model agrees with the causal model on "
        f"{found.task_accuracy:.1%} of inputs.",
        "A high score supports this alignment on these inputs. Others may score as well.",
        [("Variables", Table(["Interchanged", *AGREEMENT], rows))],
        notes=[f"{name} is aligned with {place}." for name, place in found.alignment.items()],
    )


def alignment(found: AlignmentSearch) -> Sheet:
    rows = [[str(rank.rank), *_agreement(rank.found), f"{rank.arbitrary.accuracy:.1%}"] for rank in found.ranks]
    rows.append(["whole site", *_agreement(found.whole_site), "–"])
    table = Table(["Rank", *AGREEMENT, "Arbitrary answers"], rows)
    caption = (
        "Held-out accuracy with 95% intervals. The grey line is what the search can do for answers that no variable "
        "gives."
    )
    illusion = found.illusion
    read = "" if illusion.read is None else f", the part that the model reads {illusion.read:z.0%}"
    return Sheet(
        f"Alignment search for {found.variable!r} at {found.site}",
        f"Rank {found.rank} reaches {found.accuracy:.1%} on held-out inputs, and the same search on arbitrary answers "
        f"{found.arbitrary_accuracy:.1%}. The illusion test {'passes' if illusion.passed else 'fails'}: the part that "
        f"real inputs move keeps {illusion.moved:z.0%} of the effect{read}, and the edit is {illusion.stretch:.1f} "
        f"times as long as a real change.",
        "A search can build a pathway that the model does not use. Audit the subspace before claiming a mechanism.",
        [("Ranks", table)],
        lambda: [Panel("ranks", figures.ranks(found), caption)],
    )


def scan(found: Scan) -> Sheet:
    cells = []
    for site, row in zip(found.sites, found.cells, strict=True):
        cells += [(cell, site, column) for column, cell in zip(found.columns, row, strict=True) if cell]
    largest = sorted(cells, key=lambda item: -item[0].r)[:MOST_LISTED]
    rows = [[site, column, *_cell(cell), _share(cell)] for cell, site, column in largest]
    notes = ["Share is the part of the gap between the two inputs that the patch recovers."]
    if found.shortlist:
        notes.append(f"A gradient estimate chose {len(cells)} cells to measure. A blank cell may still have an effect.")
    lead = _contrast(found)
    what = "patching one part alone"
    if found.to:
        held = "heads" if found.through_mlps else "heads and MLPs"
        where = "the output" if found.to == ["output"] else listing(found.to)
        lead += f" Each cell is one part's direct path to {where}, with all other {held} held as they were."
        what = "one part's direct path"
    if check := found.agreement:
        correlation = (
            "" if check.correlation is None else f" correlate {check.correlation:z.2f} with the real effects, and"
        )
        lead += (
            f" These are gradient estimates, and not measurements. On {len(check.measured)} cells that were also "
            f"patched, they{correlation} are off by up to {number(check.largest_error).lstrip('+')}. Their intervals "
            "leave that error out."
        )
    kind = "estimated" if check else "measured"
    caption = f"Each cell is the {kind} effect of {what}. Red is a rise, and blue a fall."
    header = ["Site", {"positions": "Position", "heads": "Head"}.get(found.over, "Part"), *CELL, "Share"]
    return Sheet(
        f"Scan of {found.model} over {figures.parts_of(found)}",
        lead,
        "A scan says where to look. It cannot show parts that act only together, and its intervals do not allow for "
        "picking the largest.",
        [("Largest estimates" if check else "Largest effects", Table(header, rows, 2))],
        lambda: [Panel("scan", figures.scan(found), caption)],
        notes,
    )


def _share(cell: Cell) -> str:
    return "–" if cell.share is None else f"{cell.share:z.0%}"


def features(found: FeatureRanking) -> Sheet:
    by_auc = sorted(found.features, key=lambda feature: -feature.auc)
    rows = []
    for place, feature in enumerate(found.features, start=1):
        places = str(place), str(by_auc.index(feature) + 1)
        rows.append(
            [str(feature.index), *places, f"{feature.auc:.2f}", *_cell(feature.effect), f"{feature.active:.0%}"]
        )
    caption = (
        "A feature can tell the concept and do nothing. Lines are 95% intervals, and "
        "features are patched one at a time."
    )
    return Sheet(
        f"Features at {found.site}",
        f"{_contrast(found)} The whole site gives {number(found.site_effect.mean)}. The autoencoder leaves "
        f"{found.unexplained:.0%} of the variance unexplained, and the edits keep that error.",
        "A feature's AUC shows what it responds to. Only its effect shows what the model does with it.",
        [("Features", Table(["Feature", "By effect", "By AUC", "AUC", *CELL, "Active"], rows))],
        lambda: [Panel("features", figures.features(found), caption)] if found.features else [],
    )


def steering(found: SteeringSweep) -> Sheet:
    doses = found.doses
    caption = (
        "The band around the target is its 95% interval. Real states lie within the shaded distance of one another."
    )
    rows = []
    samples = []
    for each in doses:
        interval = f"{number(each.low)} to {number(each.high)}"
        reachable = "yes" if each.reachable else "no"
        rows.append([f"{each.dose:g}", number(each.target), interval, f"{each.kl:.3f}", reachable])
        samples.append([f"{each.dose:g}", each.sample])
    return Sheet(
        f"Steering {found.model}",
        f"From dose {doses[0].dose:g} to {doses[-1].dose:g}, {found.target!r} moves by "
        f"{number(doses[-1].target - doses[0].target)} {found.unit}, "
        f"{'' if found.monotonic else 'not '}monotonically, on {found.prompts} prompts.",
        "This shows control. It does not show that the model uses this direction by itself: that takes an audit.",
        [
            ("Doses", Table(["Dose", "Target", "95% interval", "KL", "Reachable"], rows)),
            (f"After {found.sample_prompt!r}", Table(["Dose", "Continuation"], samples, 2)),
        ],
        lambda: [Panel("steering", figures.steering(found), caption)],
        [
            f"Added at {listing(found.vectors)}. KL is in nats, for the next token of {found.unrelated} unrelated "
            f"prompts."
        ],
    )
