"""A card's table of sites, and how to read it."""

from claimcard.card.card import ClaimCard, SiteResult
from claimcard.card.evidence import Verdict
from claimcard.report.tables import Table, flips, number, share_cell

SELF_EVIDENT = (Verdict.USED, Verdict.UNUSED, Verdict.ABSENT)


def site_table(card: ClaimCard) -> Table:
    header = [
        "Site",
        "Decodable? AUC",
        "Used?",
        "M",
        "R",
        "Effect",
        "Flips",
        "Share",
        "Pairs" if card.pairs else "Rows",
    ]
    rows = [_site_row(card, site) for site in card.sites]
    if sum(site.controls is not None for site in card.sites) > 1:
        header.append("Controls beaten")
        for row, site in zip(rows, card.sites, strict=True):
            found = site.controls
            row.append(f"{found['beaten']}/{len(found['control_shares'])}" if found and found.pass_mark else "–")
    return Table(header, rows, left=3)


def _site_row(card: ClaimCard, site: SiteResult) -> list[str]:
    probe = site.probe
    effect = site.effect
    answer = "yes" if probe.decodable else "nonlinear" if site.decodable else "no"
    return [
        site.name,
        f"{answer} {probe.auc:.2f} ({probe.low:.2f}–{probe.high:.2f})",
        site.verdict.value + (", all paths pass here" if site.all_paths else ""),
        number(effect.m),
        f"{effect.r:.2f}",
        number(effect.mean),
        flips(card, effect),
        share_cell(site.share, site.share_low, site.share_high),
        f"{effect.total:,}" + (f" / {site.share_pairs:,}" if site.share_pairs else ""),
    ]


def site_legend(card: ClaimCard) -> list[str]:
    """How to read the site table, and each verdict in it that needs its reason."""
    if not card.sites:
        return []
    shuffled = [site.probe.shuffled_auc for site in card.sites]
    examples = " to ".join(
        f"{count:,}" for count in sorted({f(site.probe.examples for site in card.sites) for f in (min, max)})
    )
    lines = [
        "M is the signed effect of changing the concept at the site and R its typical size, both in σ, the spread of "
        "the output. Effect is M in the output's units. Share is the part that the candidate subspace carries on "
        "held-out examples, with its 95% interval, at the sites where it was tested. The last column counts "
        "what the effect rests on, and then the share. Sampling stops once an interval decides, and the intervals "
        f"allow for that. Probes are {card.sites[0].probe.probe} regressions on {examples} examples, with the L2 "
        f"penalty chosen by cross-validation; on shuffled labels they score {min(shuffled):.2f} to {max(shuffled):.2f}."
    ]
    if card.design == "paired" and any(site.all_paths for site in card.sites):
        lines.append("Where all paths pass, a patch equals the input effect by construction, and locates nothing.")
    reasons: dict[tuple[Verdict, str], list[str]] = {}
    for site in card.sites:
        if site.verdict not in SELF_EVIDENT:
            reasons.setdefault((site.verdict, site.reason), []).append(site.name)
    for (verdict, reason), names in reasons.items():
        where = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
        lines.append(f"{verdict.value.capitalize()} ({where}): {reason}.")
    return lines
