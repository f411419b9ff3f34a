"""A card's content as rows of plain text, shared by the terminal and the page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from claimcard.card.card import ClaimCard
from claimcard.card.evidence import RULE, Affected, FoundGroup, GroupEffect
from claimcard.card.findings import Comparison, Entry, Profile
from claimcard.core.margins import Margins
from claimcard.data.words import pieces
from claimcard.measure.records import ContrastEffect, Stake
from claimcard.measure.shares import Share
from claimcard.verdict.counts import at_most, bounded_flips, error_change
from claimcard.verdict.levels import Level
from claimcard.verdict.stakes import is_cleared, is_too_small, used_stake
from claimcard.verdict.swap import group_level

MOST_STAKES = 12
PHONE_LETTERS = 48
MOST_ERROR_CHANGES = 3
STAKE_TITLES = ["Units", "Flip rate", "Upper bound"]
GROUP_RESULTS = {
    Level.USE: "used",
    Level.CONFIDENCE: "confidence",
    Level.INSIDE: "cleared",
    Level.UNCLEAR: "inconclusive",
}


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    left: int = 1  # How many columns hold words.

    @property
    def is_wide(self) -> bool:
        """Whether its columns are too many, or too full, for a phone."""
        widths = [max(map(len, column)) for column in zip(*self.rows, strict=False)]
        return len(widths) > 4 or sum(widths) > PHONE_LETTERS


def number(value: float, digits: int = 2) -> str:
    """A signed number that does not show rounding as a minus sign."""
    return f"{value:+z.{digits}f}"


def flips(card: ClaimCard, effect: ContrastEffect) -> str:
    return f"{effect.flip_rate:.1%}" if effect.flip_rate or _has_threshold(card) else "–"


def _has_threshold(card: ClaimCard) -> bool:
    return card.output_kind != "value" or bool(card.decisions and not card.decisions.percentile)


def effect_line(card: ClaimCard) -> str:
    effect = card.input_effect
    unit = "" if card.output_kind == "value" else " logits"
    title = "Input effect" if card.design == "paired" else "Output gap within labels"
    among = f", leading {len(card.contrasts):,} contrasts" if len(card.contrasts) > 1 else ""
    line = (
        f"{title} on {effect.output!r}, {effect.first!r} → {effect.second!r}{among}: {number(effect.mean, 3)}{unit} "
        f"(95% interval {number(effect.low, 3)} to {number(effect.high, 3)}); M {number(effect.m)}σ, R {effect.r:.2f}σ"
    )
    if scale := effect.probability:
        least = "" if card.design == "paired" else "at least "
        line += (
            f"; on probabilities M {number(scale.m.value)}σ, R {scale.r.value:.2f}σ; {least}{flips(card, effect)} flips"
        )
    return line + "."


def decision_lines(card: ClaimCard) -> list[str]:
    """The decision scale in figures, or why the card has none."""
    if card.margins.decisions is None:
        return [
            "This card predates the decision scale, and its decisions were not tested. Audit again before a release."
        ]
    if not (found := card.decisions):
        return []
    lines = [
        f"Flip rate: {found.share:.1%} (95% interval {found.low:.1%} to {at_most(found.high)}). That is, of the cases "
        "that get a decision under either value, the share that gets it under only one."
    ]
    if card.rule == RULE:
        method = "Clopper–Pearson" if found.is_binomial else "Hoeffding–Bentkus"
        lines.append(
            f"Counting each independent unit once, {bounded_flips(found, card.margins)}. That is a one-sided {method} "
            f"bound, and a clearance needs it under {100 * card.margins.share:g}%. Use needs a lower bound above that "
            f"margin, corrected for the number of tests; here it is {found.floor:.1%}."
        )
    if found.placebo is not None:
        source = "Repeating the same call" if card.is_noisy else "The placebo"
        lines.append(f"{source} alone changes {found.placebo:.1%}, which the lower bound allows for.")
    for change in sorted(card.error_changes or (), key=lambda change: change.p_value)[:MOST_ERROR_CHANGES]:
        lines.append(f"Against the labels, {error_change(change)} (sign test, p = {change.p_value:.2g}).")
    if found.changes:
        changes = "; ".join(f"{change.before!r} → {change.after!r} ({change.pairs:,})" for change in found.changes)
        lines.append(f"The commonest changes of answer: {changes}.")
    return lines


def stake_table(card: ClaimCard) -> Table | None:
    """With many concept values or classes, those where most depends on the concept."""
    stakes = [*card.decisions.contrasts, *card.decisions.classes] if card.decisions else []
    if len(stakes) < 2 or card.rule != RULE:
        return None
    rows = [
        [
            f"{stake.first} → {stake.second}",
            stake.decision,
            *_stake_cells(stake, card.margins),
            _standing(stake, card.margins),
        ]
        for stake in sorted(stakes, key=lambda stake: (-stake.low, -stake.independent_cases))[:MOST_STAKES]
    ]
    return Table(["Values", "Decision", *STAKE_TITLES, "Result"], rows, left=2)


def _stake_cells(stake: Stake, margins: Margins) -> list[str]:
    return [f"{stake.independent_cases:,}", f"{stake.share:.1%}", at_most(stake.ceiling, margins.share)]


def _standing(stake: Stake, margins: Margins) -> str:
    if used_stake([stake], margins):
        return "used"
    if is_too_small(stake, margins):
        return "too few"
    return "cleared" if is_cleared(stake, margins) else "inconclusive"


def found_group_lines(group: FoundGroup) -> list[str]:
    source = "input columns" if group.source == "input" else f"states at {group.source}"
    lines = [
        f"It was found from the {source} on half of the pairs, and confirmed on {group.pairs:,} pairs of the other "
        f"half, of which {group.flips:,} flip. With the gain taken out, M is {number(group.effect.m.value)}σ (at least "
        f"{group.effect.m.floor:.2f}σ in size) and R {group.effect.r.value:.2f}σ."
    ]
    traits = [*group.traits, *group.words]
    return lines + ([f"What sets it apart: {'; '.join(map(str, traits))}."] if traits else [])


def share_cell(value: float | None, low: float | None, high: float | None) -> str:
    if value is None:
        return "–"
    if low is None or high is None:  # A card of format 1 has no interval.
        return f"{value:z.0%}"
    return f"{value:z.0%} ({100 * low:z.0f} to {100 * high:z.0f})" if Share(value, low, high).is_bounded else "unknown"


def candidate_line(card: ClaimCard) -> str:
    if card.profile is None:
        return "Nothing was probed."
    line = profile_line(card.profile)
    if found := card.candidate:
        line += (
            f" Verdict: {card.candidate_verdict}, with {Share(found.share, found.low, found.high)} of the site's effect"
        )
        line += (
            "."
            if found.auc is None
            else f" and an AUC of its own of {found.auc:.2f} ({found.auc_low:.2f} to {found.auc_high:.2f})."
        )
    return line


def profile_line(profile: Profile) -> str:
    if profile.fitted_on is None:
        origin = f"tested on {profile.tested_on:,} rows, which are held out only if it was fitted on others"
    else:
        origin = f"fitted on {profile.fitted_on:,} rows and tested on {profile.tested_on:,} others"
    basis = " It depends on the site's basis." if profile.depends_on_basis else ""
    return f"{profile.method}, rank {profile.rank}, at {profile.site}; {origin}.{basis}"


def comparison_table(comparison: Comparison) -> Table:
    def row(entry: Entry) -> list[str]:
        controls = entry.controls
        beaten = (
            f"{controls['beaten']}/{len(controls['control_shares'])}, {controls.status}" if controls.pass_mark else "–"
        )
        return [
            entry.source,
            entry.units or "–",
            str(entry.rank),
            share_cell(entry.share, entry.share_low, entry.share_high),
            f"{entry.miss:.2f}",
            beaten,
        ]

    return Table(["Source", "Units", "Rank", "Share", "Miss", "Controls"], list(map(row, comparison.entries)), 2)


def comparison_legend(comparison: Comparison) -> list[str]:
    legend = (
        f"At {comparison.site}, on held-out examples that neither fitted nor chose a candidate. Miss is the distance "
        f"from "
        "the whole site's effect, pair by pair; a unit carries the effect if that is 0.5 or less."
    )
    return [legend, *(f"das: {entry.controls.summary}" for entry in comparison.entries if entry.source == "das")]


def ladder_line(card: ClaimCard) -> str:
    return " → ".join(f"{rung.name} ({rung.status})" for rung in card.ladder)


def finding_table(card: ClaimCard) -> Table:
    assert card.profile is not None
    return profile_table(card.profile)


def profile_table(profile: Profile) -> Table:
    """The tests that ran, or that were asked for and could not."""
    rows = [
        [
            found.test.replace("_", " "),
            found.status,
            found.summary + (f" Pass mark: {found.pass_mark}." if found.pass_mark else ""),
        ]
        for found in profile.findings
        if "needs" not in found.figures
    ]
    return Table(["Test", "Result", "Finding"], rows, left=3)


def skipped_line(card: ClaimCard) -> str | None:
    if card.profile is None:
        return None
    skipped = [found.test.replace("_", " ") for found in card.profile.findings if "needs" in found.figures]
    return f"Not run at this level of decision: {', '.join(skipped)}." if skipped else None


def breakdown_table(card: ClaimCard) -> Table:
    header = ["Column", "Value", "Pairs" if card.pairs else "Examples", "Effect", "95% interval", "Flips"]
    rows = [[group.column, str(group.value), *_group_cells(card, group)] for group in card.breakdown]
    if not card.named_groups:
        return Table(header, rows, left=2)
    for row, group in zip(rows, card.breakdown, strict=True):
        if card.decisions:
            stakes = group.decisions.contrasts if group.decisions else []
            worst = max(stakes, key=lambda stake: stake.ceiling, default=None)
            row += _stake_cells(worst, card.margins) if worst else ["–"] * 3
        row.append(_group_result(card, group))
    return Table([*header, *(STAKE_TITLES if card.decisions else []), "Result"], rows, left=2)


def _group_cells(card: ClaimCard, group: GroupEffect) -> list[str]:
    if group.mean is None or group.low is None or group.high is None:
        return ["too few", "–", "–", "–"]
    flipped = f"{group.flip_rate:.1%}" if _has_threshold(card) else "–"
    return [f"{group.samples:,}", number(group.mean), f"{number(group.low)} to {number(group.high)}", flipped]


def _group_result(card: ClaimCard, group: GroupEffect) -> str:
    if not group.named or card.rule != RULE:
        return "–"
    found = group_level(group, card)
    if card.design == "unpaired" and found is not Level.UNCLEAR:
        return "not associated" if found is Level.INSIDE else "associated"
    return GROUP_RESULTS[found]


def affected_title(example: Affected) -> str:
    first, second = example.values
    title = f"{example.id}: {first} → {second}"
    if example.flipped and example.answers:
        return f"{title}, answer {example.answers[0]!r} → {example.answers[1]!r}, decision flipped"
    flipped = ", decision flipped" if example.flipped else ""
    return f"{title}, output {number(example.before)} → {number(example.after)}{flipped}"


def marked(texts: Sequence[str]) -> list[list[tuple[str, bool]]]:
    """Each of a pair's texts in pieces, with whether the piece differs from the other text."""
    if len(texts) != 2:
        return [[(text, False)] for text in texts]
    first, second = (pieces(text) for text in texts)
    steps = SequenceMatcher(None, first, second).get_opcodes()
    return [
        [("".join(first[a:b]), kind != "equal") for kind, a, b, _, _ in steps if a < b],
        [("".join(second[a:b]), kind != "equal") for kind, _, _, a, b in steps if a < b],
    ]


def boundary_rows(card: ClaimCard) -> list[tuple[str, str]]:
    boundary = card.boundary
    revision = f", revision {boundary.revision[:12]}" if boundary.revision else ""
    pairs = f", {card.pairs:,} pairs" if card.pairs else ""
    units = f", {card.units:,} independent units" if card.units else ""
    return [
        (
            "Model",
            f"{boundary.model}{revision}, {boundary.fingerprint_of} {boundary.weights}, "
            f"{boundary.dtype}, {card.output_kind}",
        ),
        ("Data", f"{card.rows:,} rows{pairs}, {card.groups:,} groups{units}, fingerprint {boundary.data}"),
        (
            "Method",
            f"{boundary.edit}, rule {card.rule!r}, margins {card.margins}, seed {boundary.seed}; "
            f"run with {boundary.engine}",
        ),
    ]


def side_by_side(cards: Mapping[str, ClaimCard]) -> Table:
    """The headline figures of several cards, a column for each."""
    columns = [
        [
            f"{max(site.probe.auc for site in card.sites):.2f}" if card.sites else "–",
            number(card.input_effect.mean),
            number(card.input_effect.m),
            f"{card.input_effect.r:.2f}",
            flips(card, card.input_effect),
            card.verdict.value,
        ]
        for card in cards.values()
    ]
    titles = ["Best probe AUC", "Effect of changing it, logits", "M, in σ", "R, in σ", "Decisions flipped", "Verdict"]
    return Table(["", *cards], [list(row) for row in zip(titles, *columns, strict=True)])
