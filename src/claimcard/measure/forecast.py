"""About how much work an audit is, as a multiple of one pass over its examples."""

from claimcard.core.site import is_span
from claimcard.measure.effort import Effort
from claimcard.measure.states import SiteSetup

REGIONS = 5  # About, in a map of positions.
SECOND_LOOKS = 0.5  # About, as a multiple of the first.


def expected_passes(setup: SiteSetup, effort: Effort, sweeps: int) -> float:
    """`sweeps` counts the runs that the checks of a candidate make, each on a small sample at one site."""
    rows = len(setup.data.examples)
    units = setup.swaps.units
    rows_of_a_unit = len(setup.swaps) / units

    def rows_of(pairs: float, part: float = 1.0) -> float:
        """`part` is the share of the groups that a step draws on."""
        return min(pairs * rows_of_a_unit, part * rows)

    # A sampled row is run once unedited, once more if its donor's whole state is needed, and then from each site.
    repeated = [setup.model.share_of_a_pass(site) for site in setup.sites]
    unedited = 1.0 + any(site.position in (None, "all") or is_span(site) for site in setup.sites)
    writes_replies = setup.model.subject.interface.judge is not None
    if writes_replies:  # Nothing is shared, and a donor writes beside its recipient.
        repeated = [2.0] * len(repeated)
        unedited = 0.0
    at_one_site = sum(repeated) / len(repeated)

    at_every_site = min(effort.control_rows[0], rows) + rows_of((1 + SECOND_LOOKS) * effort.first_look)
    at_every_site += rows_of(effort.few, 1 / 6) + rows_of(effort.few / 2, 1 / 2)
    work = at_every_site * (unedited + sum(repeated))
    work += rows_of(2 * effort.tested[0] + effort.few, 1.0) * (unedited + 2 * at_one_site)
    work += sweeps * rows_of(effort.few, 1 / 2) * at_one_site
    if setup.model.inputs.tokens and setup.data.examples.pair and not writes_replies:
        work += rows_of(effort.mapped) * REGIONS * len(repeated) / 2
    return 1 + work / rows
