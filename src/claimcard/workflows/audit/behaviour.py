"""What a card says of the model's behaviour besides its verdict, which turns on none of this."""

from typing import NamedTuple

from claimcard.data.examples import Examples
from claimcard.evidence.card.attachments import RowResults
from claimcard.evidence.card.tables import Proxy, ProxySearch, Values
from claimcard.evidence.design import connect_without_sites
from claimcard.evidence.observed import Observed, observe
from claimcard.evidence.options import AuditOptions
from claimcard.model.interface import OnWorkers
from claimcard.model.protocol import OutputRunner
from claimcard.model.subject import Subject
from claimcard.workflows.audit.proxies import find_proxies
from claimcard.workflows.audit.total_effect import TotalEffect, total_effect
from claimcard.workflows.audit.values import every_value, per_row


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


def swap(runner: OutputRunner, observed: Observed) -> Swapped:
    """Step 2. Swap the concept in the input. Does that move the decisions or the output, overall or in any group?"""
    total = total_effect(observed)
    return Swapped(observed, total, describe(runner, observed, total))


def swap_without_sites(
    subject: Subject, examples: Examples, options: AuditOptions, workers: OnWorkers | None
) -> Swapped:
    """Step 1, which runs every example once, and step 2. They need only the model's outputs."""
    with connect_without_sites(subject, examples, options.seed, workers) as (runner, setup):
        return swap(runner, observe(runner, setup, options))
