"""The per-value and proxy results on a card, and a card's tables as data frames and CSV files."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from pydantic import Field

from claimcard.core.errors import InputError, listing
from claimcard.core.record import Record, Value
from claimcard.core.saved_files import ROWS, TABLES
from claimcard.data.tables import Frame
from claimcard.data.writers import escape_formula
from claimcard.evidence.measurements import Selection

CHANCE_ACCURACY_NOTE = "The model is not shown to be better than guessing"  # The prefix that identifies this note.
Shape: TypeAlias = Literal["flat", "rises", "falls", "rises then falls", "falls then rises"]
Card: TypeAlias = Any  # A `ClaimCard`. Its module imports this one.


class Interval(Record):
    """An estimate with its bounds. The intervals of all values, or of all columns, have 95% simultaneous coverage."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0


class Errors(Record):
    """The accuracy and error rates. A rate is None if no example has the label that it requires.

    Attributes:
        false_positive: The share of negative examples that get the decision.
        false_negative: The share of positive examples that do not get the decision.
    """

    accuracy: Interval
    false_positive: Interval | None
    false_negative: Interval | None


class ValueResult(Record):
    """The results for one value of the concept.

    Attributes:
        value: The value or, for a range of a numeric concept, its mean. `span` then holds its minimum and maximum.
        rate: The share of its examples that get the decision. Without decisions, the mean output.
        gap: The rate minus the other values' rate. With pairs, it is computed only from differences within pairs.
        score, score_gap: Like `rate` and `gap`, for the mean probability or a regressor's mean output.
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
    """Every value's results for one decision, in descending order of gap, or in order of value for a numeric concept.

    Attributes:
        decision: A description of the decision. None for a regressor without an operating point.
        rate, errors: The decision rate and the error rates over all examples.
        shape: For a numeric concept, the trend of the mean score that the intervals support.
        turn: The value at which that trend reverses.
    """

    output: str
    decision: str | None
    rate: float
    errors: Errors | None = None
    rows: list[ValueResult]
    shape: Shape | None = None
    turn: float | None = None


class Values(ValueTable):
    """The table for the card's main decision, with the tables for further classes or labels in `others`.

    `are_observed` is true if each row counts only under its own value, rather than under every value in turn.
    """

    summary: str
    notes: list[str]
    are_observed: bool = False
    others: list[ValueTable] = Field(default_factory=list)

    @property
    def tables(self) -> list[ValueTable]:
        return [self, *self.others]


class Proxy(Record):
    """One table column, and the effect of giving it the same distribution under every concept value.

    Attributes:
        share: The fraction of the gap that is removed, with its bounds `low` and `high`. Negative if the gap widens.
        auc: How well the column alone predicts the concept on held-out rows: 0.5 is chance, and 1 is perfect.
        is_proxy: Whether the column is shown both to predict the concept and to explain a material part of the gap.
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
    """The gap that the columns in `card.proxies` were measured against.

    Attributes:
        value: The concept value that differs most from the others.
        gap: Its difference from the other values, in the quantity that `measure` names.
        rows: The number of rows that the model was run on for each column.
    """

    value: Value
    measure: str
    gap: Interval
    rows: int
    summary: str
    notes: list[str]


def to_frame(card: Card, table: str) -> Frame:
    if table not in FRAMES:
        raise InputError(f"A card has no table {table!r}. Use one of {listing(FRAMES, len(FRAMES))}.")
    return FRAMES[table](card)


def csv_files(card: Card) -> dict[str, bytes]:
    """Return each of the card's non-empty tables as CSV, keyed by file name."""
    files = {}
    for table, name in TABLES.items():
        if (table == "values" and card.values is None) or (table == "pairs" and card.per_row is None):
            continue
        frame = to_frame(card, table)
        if len(frame):
            # The byte order mark makes spreadsheets read the file as UTF-8.
            files[name] = frame.map(escape_formula).to_csv(index=False).encode("utf-8-sig", "replace")
    return files


def _frame(rows: list[dict[str, Any]], columns: str) -> Frame:
    """Build a data frame. An empty one still has its main `columns`."""
    import pandas as pd

    return pd.DataFrame(rows) if rows else pd.DataFrame(columns=columns.split())


def _interval_columns(name: str, interval: Interval | None) -> dict[str, float | None]:
    values = (interval.value, interval.low, interval.high) if interval else (None, None, None)
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def _values(card: Card) -> Frame:
    if card.values is None:
        raise InputError("This card is from a release that did not measure each value. Audit again.")
    rows = []
    for table in card.values.tables:
        for result in table.rows:
            row = {"value": result.value, "rate": result.rate.value, "low": result.rate.low, "high": result.rate.high}
            row |= {"rows": result.rows} | _interval_columns("gap", result.gap)
            row |= _interval_columns("score", result.score) | _interval_columns("score_gap", result.score_gap)
            if result.span:
                row |= {"least": result.span[0], "greatest": result.span[1]}
            for name, rate in result.errors or ():
                row |= _interval_columns(name, rate)
            rows.append(row | {"output": table.output, "decision": table.decision})
    return _frame(rows, "")


def _selection(card: Card) -> Frame:
    tables = card.ranking.tables if card.ranking else []
    rows = [{"group": table.group or "all"} | row.model_dump() for table in tables for row in table.rows]
    return _frame(rows, " ".join(["group", *Selection.model_fields]))


def _pairs(card: Card) -> Frame:
    """Return one row for every two members of a pair."""
    import pandas as pd

    if card.pairs is None:
        return _frame([], "pair first second first_score second_score change")
    if card.per_row is None:
        raise InputError(f"This card has no examples, or was loaded without its own {ROWS}. Audit again to get them.")
    members = pd.DataFrame({name: cells[:] for name, cells in card.per_row if cells is not None and name != "unit"})
    members["place"] = range(len(members))
    shared = [name for name in ("pair", "group") if name in members]

    def side(which: str) -> Frame:
        prefixed = {name: f"{which}_{name}" for name in members.columns.drop(shared)}
        return members.rename(columns=prefixed | {"value": which})

    pairs = side("first").merge(side("second"), on=shared)
    is_in_order = pairs.pop("first_place") < pairs.pop("second_place")
    pairs = pairs[is_in_order].reset_index(drop=True)
    pairs["change"] = pairs["second_score"] - pairs["first_score"]
    if "decision" in members:
        pairs["flipped"] = pairs["first_decision"] != pairs["second_decision"]
    leading = ["pair", "first", "second", "first_score", "second_score", "change"]
    return pairs[[*leading, *pairs.columns.drop(leading)]]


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
    "selection": _selection,
    "pairs": _pairs,
    "groups": _groups,
    "sites": _sites,
    "tests": _tests,
    "proxies": _proxies,
}
