"""What each search found, as plain data."""

from typing import TYPE_CHECKING, Literal

from claimcard.core.record import Record, Value
from claimcard.core.result import Result
from claimcard.core.stored import StoredSubspace
from claimcard.measure.records import Illusion

if TYPE_CHECKING:
    from claimcard.core.subspace import Subspace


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
    """`agreements` has each variable alone, and then all of them together. `accuracy` is the lowest."""

    kind: Literal["interchange"] = "interchange"
    model: str
    alignment: dict[str, str]
    task_accuracy: float
    accuracy: float
    agreements: list[Agreement]


class RankFound(Record):
    """A search at one rank. `choosing` is its accuracy on the rows that choose the rank, and the rest is held out."""

    rank: int
    choosing: float
    found: Agreement
    arbitrary: Agreement


class AlignmentSearch(Result):
    """A sweep over rank. `rank`, `accuracy`, `illusion` and `subspace` belong to the rank that was chosen."""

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
        return self.stored.restored()


class Cell(Record):
    """A measured patch: the signed change of the output with its 95% interval, and its typical size R, in σ."""

    mean: float
    low: float
    high: float
    r: float


class Contrasted(Result):
    """A result about one output's change from one concept value to another, on so many pairs."""

    model: str
    first: Value
    second: Value
    output: str
    pairs: int
    input_effect: Cell


class Scan(Contrasted):
    """`cells[site][column]` is None where the site has no such column, or the shortlist left it out."""

    kind: Literal["scan"] = "scan"
    over: str
    sites: list[str]
    columns: list[str]
    cells: list[list[Cell | None]]
    shortlist: int | None


class Feature(Record):
    """A feature's AUC, taken the better way round, beside the effect of patching it. `active` is a share of rows."""

    index: int
    auc: float
    active: float
    effect: Cell


class FeatureRanking(Contrasted):
    """`features` run from the largest effect down. `unexplained` is the share of variance left in the error."""

    kind: Literal["features"] = "features"
    site: str
    site_effect: Cell
    unexplained: float
    features: list[Feature]


class Dose(Record):
    """One dose of steering.

    Attributes:
        target: The mean change of the target, in logits, with its 95% interval.
        kl: The mean divergence of the next token's distribution on unrelated prompts, in nats.
        distance: The median distance of a steered state from a real one.
    """

    dose: float
    target: float
    low: float
    high: float
    kl: float
    distance: float
    reachable: bool
    sample: str


class SteeringSweep(Result):
    """`vectors` holds dose 1 at each site, as `steer` takes it. Real states lie within `limit` of one another."""

    kind: Literal["steering"] = "steering"
    model: str
    target: str
    prompts: int
    unrelated: int
    sample_prompt: str
    limit: float
    monotonic: bool
    doses: list[Dose]
    vectors: dict[str, list[float]]
