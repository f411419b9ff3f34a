"""What interchange interventions and an alignment search found, as plain data."""

from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np

from claimcard.core.record import Record
from claimcard.evidence.card.findings import StoredSubspace
from claimcard.evidence.records import Illusion
from claimcard.report.document import MISSING, Blocks, Chart, Document, Paragraph, Table, notes, optional
from claimcard.report.figures import BLUE, GREY, VERMILION, drawing
from claimcard.report.result import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from claimcard.network.subspace import Subspace


class Agreement(Record):
    """How often the model gives the causal model's answer, with a 95% interval.

    Attributes:
        unedited: The same share with no edit made, which is what a site that does nothing scores.
        when_changed: The accuracy on the interchanges that change the causal model's answer. None if none does.
    """

    variables: list[str]
    accuracy: float
    low: float
    high: float
    unedited: float
    when_changed: float | None
    interchanges: int


class InterchangeAccuracy(Result):
    """How often a model answers as a causal model does, under interchanges.

    Attributes:
        model: The model's name.
        alignment: Each variable's place, in words.
        task_accuracy: How often the two agree with no edit.
        accuracy: The lowest accuracy among `agreements`.
        agreements: Each variable alone, and then all of them together.
    """

    kind: Literal["interchange"] = "interchange"
    model: str
    alignment: dict[str, str]
    task_accuracy: float
    accuracy: float
    agreements: list[Agreement]

    def _document(self) -> Document:
        return _interchange_document(self)


class RankFound(Record):
    """A search at one rank. `choosing` is its accuracy on the rows that choose the rank, and the rest is held out."""

    rank: int
    choosing: float
    found: Agreement
    arbitrary: Agreement


class AlignmentSearch(Result):
    """A search for a variable's subspace, at several ranks.

    Attributes:
        model, variable, site: What was searched.
        ranks: The outcome at each rank.
        whole_site: The agreement when the whole site is interchanged.
        rank: The rank that was chosen. The fields below, and `subspace`, belong to it.
        accuracy: Its held-out interchange accuracy.
        arbitrary_accuracy: What the same search reaches for answers that no variable gives.
        illusion: Whether the patch works through directions that real inputs move and the model reads.
        stored: The subspace as plain numbers.
    """

    kind: Literal["alignment"] = "alignment"
    model: str
    variable: str
    site: str
    ranks: list[RankFound]
    whole_site: Agreement
    rank: int
    accuracy: float
    arbitrary_accuracy: float
    illusion: Illusion
    stored: StoredSubspace

    @property
    def subspace(self) -> "Subspace":
        """The subspace that was chosen, for an audit or an edit."""
        return self.stored.restored()

    def _document(self) -> Document:
        return _alignment_document(self)


# MERGED: The reports of interchange interventions and alignment searches.


AGREEMENT = ["Accuracy", "95% interval", "With no edit", "Where the answer changes"]


def _interchange_document(found: InterchangeAccuracy) -> Document:
    rows = [[" and ".join(agreement.variables), *_cells(agreement)] for agreement in found.agreements]
    blocks: Blocks = [
        f"The lowest interchange accuracy is {found.accuracy:.1%}. Unedited, the model agrees with the causal model on "
        f"{found.task_accuracy:.1%} of inputs.",
        Paragraph("A high score supports this alignment on these inputs. Others may score as well.", "callout"),
        Table(["Interchanged", *AGREEMENT], rows, caption="Variables"),
        *notes(f"{name} is aligned with {place}." for name, place in found.alignment.items()),
    ]
    return Document(f"Interchange accuracy of {found.model}", blocks)


def _alignment_document(found: AlignmentSearch) -> Document:
    rows = [[str(rank.rank), *_cells(rank.found), f"{rank.arbitrary.accuracy:.1%}"] for rank in found.ranks]
    rows.append(["whole site", *_cells(found.whole_site), MISSING])
    illusion = found.illusion
    read = "" if illusion.read is None else f", the part that the model reads {illusion.read:z.0%}"
    limit = "A search can build a pathway that the model does not use. Audit the subspace before claiming a mechanism."
    caption = "Held-out accuracy with 95% intervals. The grey line is a control: the same search on arbitrary answers."
    blocks: Blocks = [
        f"Rank {found.rank} reaches {found.accuracy:.1%} on held-out inputs, and the same search on arbitrary answers "
        f"{found.arbitrary_accuracy:.1%}. The illusion test {'passes' if illusion.passed else 'fails'}: the part that "
        f"real inputs move keeps {illusion.moved:z.0%} of the effect{read}, and the edit is {illusion.stretch:.1f} "
        "times as long as a real change.",
        Paragraph(limit, "callout"),
        Chart("ranks", partial(_ranks_figure, found), caption),
        Table(["Rank", *AGREEMENT, "Arbitrary answers"], rows, caption="Ranks"),
    ]
    return Document(f"Alignment search for {found.variable!r} at {found.site}", blocks)


def _cells(found: Agreement) -> list[str]:
    interval = f"{found.low:.1%} to {found.high:.1%}"
    return [f"{found.accuracy:.1%}", interval, f"{found.unedited:.1%}", optional(found.when_changed, ".1%")]


def _ranks_figure(found: AlignmentSearch) -> "Figure":
    with drawing(7, 3.6) as figure:
        axes = figure.subplots()
        places = range(len(found.ranks))
        for agreements, label, colour, marker in (
            ([rank.found for rank in found.ranks], "the variable", VERMILION, "o"),
            ([rank.arbitrary for rank in found.ranks], "arbitrary answers", GREY, "x"),
        ):
            value, low, high = np.transpose([(each.accuracy, each.low, each.high) for each in agreements])
            axes.plot(places, value, color=colour, marker=marker, label=label)
            axes.vlines(places, low, high, color=colour)
        axes.axhline(found.whole_site.accuracy, color=BLUE, linestyle="--", label="the whole site")
        axes.axhline(found.whole_site.unedited, color="black", linestyle=":", label="no edit")
        axes.set_xticks(places, [str(rank.rank) for rank in found.ranks])
        axes.set(
            title="How many dimensions does it take?", xlabel="rank", ylabel="interchange accuracy", ylim=(0, 1.03)
        )
        figure.legend(loc="outside lower center", ncols=4)
    return figure
