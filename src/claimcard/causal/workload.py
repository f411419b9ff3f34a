"""About how much work an audit is, as a multiple of one pass over its examples."""

from collections.abc import Sequence

from claimcard.core.site import Site
from claimcard.models.fast.prefix import SharedPrefix
from claimcard.models.session import Session

SAMPLED_ROWS = 1024  # The positive control, the candidates' patches and the overdose, at each site.
SWEPT_ROWS = 128


def passes(session: Session, sites: Sequence[Site], moves: int, rows: int, sweeps: int) -> float:
    """`sweeps` counts the runs that tests of the candidate make, each on a small sample at one site."""
    survey = session.survey

    def rest(site: Site) -> float:
        """The share of a pass that an edit there repeats."""
        tap = session.tap(site)
        if not session.engine.ways:
            return 1.0
        one_token = site.position == "last" and SharedPrefix.applies(survey, [tap])
        return (1 - tap.time / survey.firings[0].end) / (survey.length if one_token else 1)

    rests, edited = list(map(rest, sites)), moves + min(SAMPLED_ROWS, 2.5 * rows)
    has_donors = any(site.position in (None, "all", "diff") for site in sites)
    swept = sweeps * min(SWEPT_ROWS, rows / 2) * sum(rests) / len(rests)
    return 1 + (edited * (1 + has_donors + sum(rests)) + swept) / rows
