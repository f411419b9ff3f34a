"""What a card says of the model's behaviour besides its verdict, which turns on none of this."""

from typing import NamedTuple

from claimcard.auditing.proxies import find_proxies
from claimcard.auditing.total_effect import TotalEffect
from claimcard.auditing.values import every_value, per_row
from claimcard.card.row_results import RowResults
from claimcard.card.values import Proxy, ProxySearch, Values
from claimcard.measure.observed import Observed
from claimcard.models.observation import OutputRunner


class Description(NamedTuple):
    """Under the names that the card gives them. `pairs` counts those of every contrast."""

    values: Values
    proxies: list[Proxy]
    proxy_search: ProxySearch | None
    per_row: RowResults | None
    pairs: int | None


class Swapped(NamedTuple):
    """All that comes from the outputs on every example."""

    observed: Observed
    total: TotalEffect
    description: Description


def describe(runner: OutputRunner, observed: Observed, total: TotalEffect) -> Description:
    output = total.evidence.input_effect.output
    proxies, search = find_proxies(runner, observed, output)
    pairs = observed.swaps.units if observed.is_paired else None
    return Description(every_value(observed, output), proxies, search, per_row(observed, output), pairs)
