"""How the model treats each value of the concept, and which columns of a table stand in for the concept."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from pydantic import Field

from claimcard.core.errors import InputError, listing
from claimcard.core.output_folder import ROWS, TABLES
from claimcard.core.record import Record, Value
from claimcard.data.tables import Frame
from claimcard.data.writers import as_text_in_a_spreadsheet

GUESSING = "The model is not shown to be better than guessing"  # How that note begins.
Shape: TypeAlias = Literal["flat", "rises", "falls", "rises then falls", "falls then rises"]


class Interval(Record):
    """A figure with its bounds. Those of all the values, or of all the columns, hold together 95% of the time."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


class Errors(Record):
    """The decisions against the labels. A rate is None where no example has the label that it needs.

    Attributes:
        false_positive: Of the examples whose label is not the decision, the share that gets it.
        false_negative: Of those whose label is the decision, the share that does not.
    """

    accuracy: Interval
    false_positive: Interval | None
    false_negative: Interval | None


class ValueResult(Record):
    """One value of the concept.

    Attributes:
        value: For a range of a numeric concept, its mean. `span` then holds its least and greatest.
        rate: The share of its examples that gets the decision. Without decisions, the mean output.
        gap: That less the other values'. With pairs, it comes from differences within pairs alone.
        score, score_gap: The same for the mean probability, or for a regressor's mean output.
    """

    value: Value
    span: tuple[float, float] | None = None
    rows: int
    rate: Interval
    gap: Interval
    score: Interval
    score_gap: Interval
    errors: Errors | None = None

    @property
    def name(self) -> str:
        if self.span is None or self.span[0] == self.span[1]:
            return str(self.value)
        return f"{self.span[0]:g} to {self.span[1]:g}"


class ValueTable(Record):
    """Every value, on one decision: ranked from the highest gap down, or for a numeric concept in order of size.

    Attributes:
        decision: What an example gets, in words. None for a regressor without an operating point.
        rate, errors: Over all the examples.
        shape: For a numeric concept, the course of the mean score that the intervals show.
        turn: The value at which that course reverses.
    """

    output: str
    decision: str | None
    rate: float
    errors: Errors | None = None
    rows: list[ValueResult]
    shape: Shape | None = None
    turn: float | None = None


class Values(ValueTable):
    """The table of the decision that heads the card, and in `others` those of further classes or labels.

    They `are_observed` if each row counts under its own value alone, and not under every value in turn.
    """

    summary: str
    notes: list[str]
    are_observed: bool = False
    others: list[ValueTable] = Field(default_factory=list)

    @property
    def tables(self) -> list[ValueTable]:
        return [self, *self.others]


class Proxy(Record):
    """One column of a table, and what happens once its values are spread alike under every concept value.

    Attributes:
        share: The part of the gap that goes away, with its bounds `low` and `high`. It is negative if the gap widens.
        auc: How well the column alone tells the concept on held-out rows: 0.5 is chance, and 1 is always.
        is_proxy: Whether it is shown both to tell the concept, and to carry a part of the gap that counts.
    """

    column: str
    share: float
    low: float
    high: float
    auc: float
    auc_low: float
    auc_high: float
    is_proxy: bool


class ProxySearch(Record):
    """What the columns in `card.proxies` were measured against.

    Attributes:
        value: The concept value that lies furthest from the rest.
        gap: Its distance from them, in what `measure` names.
        rows: The rows that the model was run on, for each column.
    """

    value: Value
    measure: str
    gap: Interval
    rows: int
    summary: str
    notes: list[str]


# MERGED: A card's tables as pandas frames, and as CSV files.


Card: TypeAlias = Any  # A `ClaimCard`, whose own file imports this one.


def to_frame(card: Card, table: str) -> Frame:
    if table not in FRAMES:
        raise InputError(f"A card has no table {table!r}. Use one of {listing(FRAMES, len(FRAMES))}.")
    return FRAMES[table](card)


def csv_files(card: Card) -> dict[str, bytes]:
    """Each table that the card has rows for, by its file's name."""
    files = {}
    for table, name in TABLES.items():
        if (table == "values" and card.values is None) or (table == "pairs" and card.per_row is None):
            continue
        frame = to_frame(card, table)
        if len(frame):
            # With the byte order mark, a spreadsheet reads the file as UTF-8.
            files[name] = frame.map(as_text_in_a_spreadsheet).to_csv(index=False).encode("utf-8-sig", "replace")
    return files


def _frame(rows: list[dict[str, Any]], columns: str) -> Frame:
    """An empty table still has its main columns."""
    import pandas as pd

    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=columns.split())


def _figures(name: str, interval: Interval | None) -> dict[str, float | None]:
    figures = (interval.value, interval.low, interval.high) if interval else (None, None, None)
    return dict(zip((name, f"{name}_low", f"{name}_high"), figures, strict=True))


def _values(card: Card) -> Frame:
    if card.values is None:
        raise InputError("This card is from a release that did not measure each value. Audit again.")
    rows = []
    for table in card.values.tables:
        for each in table.rows:
            row = {"value": each.value, "rate": each.rate.value, "low": each.rate.low, "high": each.rate.high}
            row |= {"rows": each.rows} | _figures("gap", each.gap)
            row |= _figures("score", each.score) | _figures("score_gap", each.score_gap)
            if each.span:
                row |= {"least": each.span[0], "greatest": each.span[1]}
            for name, rate in each.errors or ():
                row |= _figures(name, rate)
            rows.append(row | {"output": table.output, "decision": table.decision})
    return _frame(rows, "")


def _pairs(card: Card) -> Frame:
    """A line for every two members of a pair."""
    import pandas as pd

    if card.pairs is None:
        return _frame([], "pair first second first_score second_score change")
    if card.per_row is None:
        raise InputError(f"This card has no examples, or was loaded without its own {ROWS}. Audit again to get them.")
    members = pd.DataFrame({name: cells for name, cells in card.per_row if cells is not None})
    members["place"] = range(len(members))
    shared = [name for name in ("pair", "group") if name in members]

    def side(which: str) -> Frame:
        own = {name: f"{which}_{name}" for name in members.columns.drop(shared)}
        return members.rename(columns=own | {"value": which})

    couples = side("first").merge(side("second"), on=shared)
    is_in_order = couples.pop("first_place") < couples.pop("second_place")
    couples = couples[is_in_order].reset_index(drop=True)
    couples["change"] = couples["second_score"] - couples["first_score"]
    if "decision" in members:
        couples["flipped"] = couples["first_decision"] != couples["second_decision"]
    leading = ["pair", "first", "second", "first_score", "second_score", "change"]
    return couples[[*leading, *couples.columns.drop(leading)]]


def _groups(card: Card) -> Frame:
    rows = []
    for group in card.breakdown:
        row = group.model_dump(exclude={"effect", "decisions"})
        for name in ("at_stake", "units", "share", "low", "high"):
            title = f"share_{name}" if name in ("low", "high") else name
            row[title] = getattr(group.decisions, name, None)
        rows.append(row)
    return _frame(rows, "column value samples mean low high flip_rate named at_stake units share share_low share_high")


def _sites(card: Card) -> Frame:
    rows = []
    for site in card.sites:
        row = {"site": site.name, "verdict": site.verdict.value, "width": site.width}
        row |= {"auc": site.probe.auc, "auc_low": site.probe.low, "auc_high": site.probe.high}
        row |= {"effect": site.effect.mean, "low": site.effect.low, "high": site.effect.high}
        row |= {"m": site.effect.m, "r": site.effect.r, "pairs": site.effect.total}
        rows.append(
            row | site.model_dump(include={"share", "share_low", "share_high", "share_pairs", "swap_share", "reason"})
        )
    return _frame(rows, "site verdict width auc auc_low auc_high effect low high m r share reason")


def _tests(card: Card) -> Frame:
    findings = card.profile.findings if card.profile else []
    return _frame([finding.model_dump(exclude={"figures"}) for finding in findings], "test status summary pass_mark")


def _proxies(card: Card) -> Frame:
    return _frame([proxy.model_dump() for proxy in card.proxies], " ".join(Proxy.model_fields))


FRAMES: dict[str, Callable[[Card], Frame]] = {
    "values": _values,
    "pairs": _pairs,
    "groups": _groups,
    "sites": _sites,
    "tests": _tests,
    "proxies": _proxies,
}
