"""The tables of a card's concept values and proxies, and the sentences that go with them."""

from claimcard.card.card import ClaimCard
from claimcard.card.values import Errors, Interval, ValueTable
from claimcard.report.tables import Table


def value_lines(card: ClaimCard) -> list[str]:
    """What the table of values shows, in plain words, and then its caveats."""
    return [card.values.summary, *card.values.notes] if card.values else []


def value_title(table: ValueTable) -> str:
    return f"How often each value gets {table.decision}" if table.decision else "The mean output for each value"


def value_table(card: ClaimCard, table: ValueTable | None = None) -> Table | None:
    """Each value's rate and gap, by default on the decision that heads the card."""
    table = table or card.values
    if table is None:
        return None
    if table.decision is None:
        header = [card.concept, "Examples", "Mean output", "Gap from the rest"]
        rows = [[row.name, f"{row.rows:,}", _amount(row.rate), _amount(row.gap, "+")] for row in table.rows]
        return Table(header, rows)
    header = [card.concept, "Examples", "Rate", "Gap from the rest, in points", "Mean score"]
    rows = [
        [row.name, f"{row.rows:,}", _percent(row.rate), _points(row.gap), f"{row.score.value:z#.3g}"]
        for row in table.rows
    ]
    return Table(header, rows)


def other_value_tables(card: ClaimCard) -> list[tuple[str, Table]]:
    """With many classes or labels: a title and a table for each of the others."""
    titled = []
    for other in card.values.others if card.values else ():
        if table := value_table(card, other):
            titled.append((value_title(other), table))
    return titled


def accuracy_line(card: ClaimCard) -> str | None:
    """None without labels, or where they could not be matched to the outputs. `value_lines` then says why."""
    if not (card.values and card.values.errors):
        return None
    accuracy = card.values.errors.accuracy
    return (
        f"The model agrees with the label on {accuracy.value:.1%} of these examples "
        f"(95% interval {accuracy.low:.1%} to {accuracy.high:.1%})."
    )


def error_table(card: ClaimCard) -> Table | None:
    """Accuracy and error rates, for each value and overall."""
    if not (card.values and card.values.errors):
        return None
    rows = [[row.name, *_error_cells(row.errors)] for row in card.values.rows if row.errors]
    rows.append(["All examples", *_error_cells(card.values.errors)])
    return Table([card.concept, "Accuracy", "False positives", "False negatives"], rows)


def proxy_lines(card: ClaimCard) -> list[str]:
    """Which columns stand in for the concept, in plain words, and then the caveats."""
    return [card.proxy_search.summary, *card.proxy_search.notes] if card.proxy_search else []


def proxy_table(card: ClaimCard) -> Table | None:
    if not card.proxies:
        return None
    rows = []
    for proxy in card.proxies:
        share = f"{proxy.share:z.0%} ({proxy.low:z.0%} to {proxy.high:z.0%})"
        rows.append([proxy.column, "yes" if proxy.is_proxy else "not shown", share, f"{proxy.auc:.2f}"])
    header = ["Column", "Proxy", "Part of the gap that goes", "Tells the concept (0.5 is chance)"]
    return Table(header, rows, left=2)


def _error_cells(errors: Errors) -> list[str]:
    rates = (errors.accuracy, errors.false_positive, errors.false_negative)
    return [_percent(rate) if rate else "–" for rate in rates]


def _percent(rate: Interval) -> str:
    return f"{rate.value:.1%} ({100 * rate.low:.1f} to {100 * rate.high:.1f})"


def _points(gap: Interval) -> str:
    return f"{100 * gap.value:+z.1f} ({100 * gap.low:+z.1f} to {100 * gap.high:+z.1f})"


def _amount(amount: Interval, sign: str = "") -> str:
    digits = ",.0f" if abs(amount.value) >= 1000 else ".3g"
    value, low, high = (format(each, f"{sign}z{digits}") for each in (amount.value, amount.low, amount.high))
    return f"{value} ({low} to {high})"
