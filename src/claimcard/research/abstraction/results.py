"""Results of interchange interventions and alignment searches, with their reports and figures."""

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

AGREEMENT_HEADER = ["Accuracy", "95% interval", "With no edit", "Where the answer changes"]


class Agreement(Record):
    """How often the model returns the causal model's answer, with a 95% interval.

    Attributes:
        unedited: The accuracy without any edit, which is the score of a site that has no effect.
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
    """How often a model agrees with a causal model under interchange interventions.

    Attributes:
        model: The model's name.
        alignment: A description of each variable's site and subspace.
        task_accuracy: How often the two agree with no edit.
        accuracy: The lowest accuracy among `agreements`.
        agreements: The agreement for each variable alone, and then for all variables together.
    """

    kind: Literal["interchange"] = "interchange"
    model: str
    alignment: dict[str, str]
    task_accuracy: float
    accuracy: float
    agreements: list[Agreement]

    def _document(self) -> Document:
        rows = [[" and ".join(agreement.variables), *_agreement_cells(agreement)] for agreement in self.agreements]
        blocks: Blocks = [
            f"The lowest interchange accuracy is {self.accuracy:.1%}. Without edits, the model agrees with the causal "
            f"model on {self.task_accuracy:.1%} of inputs.",
            Paragraph(
                "A high score supports this alignment on these inputs. Other alignments may score as high.", "callout"
            ),
            Table(["Interchanged", *AGREEMENT_HEADER], rows, caption="Variables"),
            *notes(f"{name} is aligned with {place}." for name, place in self.alignment.items()),
        ]
        return Document(f"Interchange accuracy of {self.model}", blocks)


class RankFound(Record):
    """The result at one rank. `choosing` is the validation accuracy. `found` and `arbitrary` use the test rows."""

    rank: int
    choosing: float
    found: Agreement
    arbitrary: Agreement


class AlignmentSearch(Result):
    """A search for a variable's subspace, at several ranks.

    Attributes:
        model, variable, site: The model, variable and site of the search.
        ranks: The outcome at each rank.
        whole_site: The agreement when the whole site is interchanged.
        rank: The rank that was chosen. The fields below, and `subspace`, refer to this rank.
        accuracy: Its held-out interchange accuracy.
        arbitrary_accuracy: The accuracy of the same search on control answers that no variable produces.
        illusion: Whether the patch works through directions that vary on real inputs and that the model reads.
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
        rows = [
            [str(rank.rank), *_agreement_cells(rank.found), f"{rank.arbitrary.accuracy:.1%}"] for rank in self.ranks
        ]
        rows.append(["whole site", *_agreement_cells(self.whole_site), MISSING])
        illusion = self.illusion
        read = "" if illusion.read is None else f", the component that the model reads retains {illusion.read:z.0%}"
        caveat = "A search can create a pathway that the model does not use. Audit the subspace to confirm a mechanism."
        caption = "Held-out accuracy with 95% intervals. The grey control is the same search on arbitrary answers."
        blocks: Blocks = [
            f"Rank {self.rank} reaches {self.accuracy:.1%} on held-out inputs, against {self.arbitrary_accuracy:.1%} "
            f"for the same search on arbitrary answers. The illusion test {'passes' if illusion.passed else 'fails'}: "
            f"the component that varies on real inputs retains {illusion.moved:z.0%} of the effect{read}, and the edit "
            f"is {illusion.stretch:.1f} times as large as a real change.",
            Paragraph(caveat, "callout"),
            Chart("ranks", partial(_ranks_figure, self), caption),
            Table(["Rank", *AGREEMENT_HEADER, "Arbitrary answers"], rows, caption="Ranks"),
        ]
        return Document(f"Alignment search for {self.variable!r} at {self.site}", blocks)


def _agreement_cells(agreement: Agreement) -> list[str]:
    interval = f"{agreement.low:.1%} to {agreement.high:.1%}"
    return [f"{agreement.accuracy:.1%}", interval, f"{agreement.unedited:.1%}", optional(agreement.when_changed, ".1%")]


def _ranks_figure(search: AlignmentSearch) -> "Figure":
    with drawing(7, 3.6) as figure:
        axes = figure.subplots()
        positions = range(len(search.ranks))
        for agreements, label, colour, marker in (
            ([rank.found for rank in search.ranks], "the variable", VERMILION, "o"),
            ([rank.arbitrary for rank in search.ranks], "arbitrary answers", GREY, "x"),
        ):
            value, low, high = np.transpose(
                [(agreement.accuracy, agreement.low, agreement.high) for agreement in agreements]
            )
            axes.plot(positions, value, color=colour, marker=marker, label=label)
            axes.vlines(positions, low, high, color=colour)
        axes.axhline(search.whole_site.accuracy, color=BLUE, linestyle="--", label="the whole site")
        axes.axhline(search.whole_site.unedited, color="black", linestyle=":", label="no edit")
        axes.set_xticks(positions, [str(rank.rank) for rank in search.ranks])
        axes.set(title="How many dimensions are needed?", xlabel="rank", ylabel="interchange accuracy", ylim=(0, 1.03))
        figure.legend(loc="outside lower center", ncols=4)
    return figure
