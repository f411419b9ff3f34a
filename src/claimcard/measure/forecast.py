"""About how much work an audit is, as a multiple of one pass over its examples."""

from claimcard.measure.connect import Setup

SAMPLED_ROWS = 1024  # The positive control, the candidates' patches and the overdose, at each site.
SWEPT_ROWS = 128


def expected_passes(setup: Setup, sweeps: int) -> float:
    """`sweeps` counts the runs that the checks of a candidate make, each on a small sample at one site."""
    rows = len(setup.data.examples)
    repeated = [setup.model.share_of_a_pass(site) for site in setup.sites]
    edited_rows = len(setup.swaps) + min(SAMPLED_ROWS, 2.5 * rows)
    # Each edited row is run once unedited, once more if its donor's whole state is needed, and then from each site.
    needs_donors = any(site.position in (None, "all", "diff") for site in setup.sites)
    at_sites = edited_rows * (1 + needs_donors + sum(repeated))
    in_checks = sweeps * min(SWEPT_ROWS, rows / 2) * sum(repeated) / len(repeated)
    return 1 + (at_sites + in_checks) / rows
