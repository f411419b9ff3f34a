"""The steps of an audit that need only the model's outputs: the input swap, and statistics that describe the model."""

from typing import NamedTuple

from claimcard.core.arrays import Floats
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
from claimcard.workflows.audit.values import per_row, value_tables


class Description(NamedTuple):
    """Descriptive card fields, which do not affect the verdict. `pairs` counts the pairs of every contrast."""

    values: Values
    proxies: list[Proxy]
    proxy_search: ProxySearch | None
    per_row: RowResults | None
    pairs: int | None


class InputSwapResult(NamedTuple):
    """Everything that is computed from the outputs on all the examples."""

    observed: Observed
    total: TotalEffect
    description: Description


def run_input_swap(runner: OutputRunner, observed: Observed) -> InputSwapResult:
    """Step 2: does swapping the concept in the input change the decisions or the output, overall or in any group?"""
    total = total_effect(observed)
    output = total.evidence.input_effect.output
    proxies, search = find_proxies(runner, observed, output)
    pairs = observed.swaps.units if observed.is_paired else None
    description = Description(value_tables(observed, output), proxies, search, per_row(observed, output), pairs)
    return InputSwapResult(observed, total, description)


def swap_without_sites(
    subject: Subject, examples: Examples, options: AuditOptions, workers: OnWorkers | None, known: Floats | None = None
) -> InputSwapResult:
    """Run step 1 (evaluate every example once) and step 2, using only the model's outputs."""
    with connect_without_sites(subject, examples, options.seed, workers) as (runner, setup):
        return run_input_swap(runner, observe(runner, setup, options, known))
