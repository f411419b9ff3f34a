"""The document that describes a card: its first page, followed by the sections of evidence."""

from collections.abc import Iterator

from claimcard.evidence.card import excerpts
from claimcard.evidence.card.card import ClaimCard, SiteResult
from claimcard.evidence.card.figures import card_charts, profile_charts
from claimcard.evidence.card.findings import Comparison, Finding, Profile
from claimcard.evidence.card.first_page import first_page, group_result, impact_ratio, sample_size
from claimcard.evidence.card.tables import Errors, Interval, ValueTable
from claimcard.evidence.measurements import RULE, FoundGroup, GroupEffect, Verdict
from claimcard.evidence.options import Margins
from claimcard.evidence.records import FlipRate, Share
from claimcard.evidence.verdict.counts import describe_error_change, describe_flip_bound, format_upper_bound
from claimcard.evidence.verdict.levels import flip_rate_showing_use, is_cleared, is_too_small
from claimcard.report.document import (
    MISSING,
    Block,
    Blocks,
    Bullets,
    Document,
    Facts,
    Paragraph,
    Section,
    Table,
    amount,
    notes,
    number,
    span,
)

MAX_FLIP_RATE_ROWS = 12
MAX_ERROR_CHANGES = 3
FLIP_RATE_HEADER = ["Units", "Flip rate", "Upper bound"]
SELF_EVIDENT = (Verdict.USED, Verdict.UNUSED, Verdict.ABSENT)
# The glossary: for each term, a pattern that detects it and its definition.
TERMS = {
    "concept": (r"\b[Cc]oncept", "the attribute that the audit tests"),
    "margin": (r"\b[Mm]argin", "the smallest effect that counts as use"),
    "95% interval": (r"\binterval", "a confidence interval; 19 in 20 such intervals contain the true value"),
    "flip": (r"\b[Ff]lip", "a decision that changes"),
    "unit": (r"\bindependent unit|\bUnits\b", "a pair, or a group of related or nearly identical pairs, counted once"),
    "swap": (r"\bswap|Input effect", "changing the concept in the input, and nothing else; it gives the input effect"),
    "label": (r"\blabel", "the true outcome of an example, as the data gives it"),
    "confounding": (r"\b[Cc]onfound", "another variable is correlated with the concept, and could explain a gap"),
    "counterfactual": (r"\bcounterfactual", "the same case with only the concept changed"),
    "contrast": (r"\bcontrast", "a comparison of two values of the concept"),
    "logit": (r"\blogit", "a score before it becomes a probability; one more multiplies the odds by 2.7"),
    "σ": (r"σ", "the standard deviation of the model's output, which is how much it varies between examples"),
    "M and R": (r"\b[MR]\b", "the average change of the output, and the typical size of a change whatever its sign"),
    "placebo": (r"\bplacebo", "a change that should not matter, which shows the noise of making a pair"),
    "false positive, false negative": (r"\bFalse positive", "given the decision wrongly, and denied it wrongly"),
    "proxy": (r"\b[Pp]rox(y|ies)", "another column through which the model can infer the concept"),
    "site": (r"\b[Ss]ites?\b", "a place inside the model, such as one layer"),
    "activations": (r"\b[Aa]ctivations?\b|\bstates?\b", "the values that the model computes at a site; its state"),
    "probe": (r"\b[Pp]robe", "a small model trained to predict the concept from a site's activations"),
    "decodable": (r"\b[Dd]ecodable", "a probe can predict it, which does not show that the model uses it"),
    "AUC": (r"\bAUC", "area under the ROC curve: 0.5 is chance, and 1 is perfect separation"),
    "held-out": (r"\bheld.out", "not used for fitting, so that the test is fair"),
    "L2 penalty": (r"\bL2\b", "the regularisation of a probe's weights"),
    "patch": (r"\b[Pp]atch", "giving one example its partner's activations, to see whether the output follows"),
    "positive control": (r"\bpositive control", "an edit that should change the output, to check that the test works"),
    "subspace": (r"\b[Ss]ubspace", "a few directions in a site's activations; its rank is how many"),
    "candidate": (r"\b[Cc]andidate", "the subspace that is tested as the carrier of the effect"),
    "mean shift": (r"\bmean.shift", "the direction from one value's mean activations to another's"),
    "principal component": (r"\bprincipal component", "a direction in which the activations vary most"),
    "controls": (r"\b[Cc]ontrols", "other subspaces, chosen without the concept, that the candidate must beat"),
    "dose": (r"\b[Dd]ose", "the size of an edit, as a multiple of a real change"),
    "mediation": (r"\b[Mm]ediat", "how much of a site's effect passes through the candidate"),
    "ladder, rung": (r"\b[Ll]adder|\brung", "levels of evidence about the candidate, from weakest to strongest"),
    "fingerprint": (r"\bfingerprint", "a hash that changes if the data or the model's weights do"),
    "seed": (r"\bseed", "the number that sets every random choice"),
}


def describe(card: ClaimCard) -> Document:
    charts = card_charts(card)
    action = f"Action: {card.action.name}. {card.action.reason} {card.next_step}"
    overview: Blocks = [card.summary, f"Verdict: {card.verdict.value} ({card.reason}).", action, Bullets(card.notes)]
    sections: dict[str, Blocks] = {
        "The evidence": overview,
        "Which decisions change?": [*_decision_lines(card), _flip_rate_table(card)],
        "How is each value treated?": [charts.pop("values", None), *_values(card)],
        "Who is selected?": list(_selection_tables(card)),
        "Which columns are proxies?": [charts.pop("proxies", None), *_proxies(card)],
        "A group that was not named": _found_group(card.found_group) if card.found_group else [],
        "How much does the output change?": [_effect_line(card), charts.pop("groups", None), _breakdown_table(card)],
        "Most affected examples": [excerpts.full_example(card, example) for example in card.most_affected],
        "Inside the model: decodable, or used?": [charts.pop("sites", None), *_sites(card), charts.pop("map", None)],
        "Which unit carries the effect?": _comparison(card.comparison) if card.comparison else [],
        "Does this subspace carry the effect?": [*_candidate(card), *charts.values()],
        "What may be claimed": [
            Facts([(rung.name, rung.status) for rung in card.ladder], "steps"),
            card.sufficiency,
            Paragraph(card.claim, "quote"),
            _boundary(card),
        ],
    }
    blocks = [Section(title, content) for title, content in sections.items()]
    terms = {name: entry for name, entry in TERMS.items() if not (card.ranking and name == "candidate")}
    return Document(f"Audit of {card.concept}: {card.verdict.value}", blocks, first_page(card), terms)


def profile(candidate: Profile) -> Document:
    limit = "These tests describe one subspace. Only an audit shows whether the model uses the concept."
    blocks: Blocks = [
        _profile_line(candidate),
        Paragraph(limit, "callout"),
        *profile_charts(candidate),
        *_tests(candidate),
    ]
    return Document(f"Tests of a candidate at {candidate.site}", blocks)


def _flip_cell(card: ClaimCard, rate: float) -> str:
    """Format a flip rate, or a placeholder for a score without a threshold, which has no flips."""
    has_threshold = card.output_kind != "value" or (card.decisions and not card.decisions.percentile)
    return f"{rate:.1%}" if rate or has_threshold else MISSING


def _decision_lines(card: ClaimCard) -> Iterator[str]:
    if card.margins.decisions is None:
        yield "This card predates the flip rate test, so its decisions were not tested. Audit again before a release."
    if not (decisions := card.decisions):
        return
    yield (
        f"Flip rate: {decisions.share:.1%} (95% interval {decisions.low:.1%} to {format_upper_bound(decisions.high)})."
    )
    if card.rule == RULE:
        method = "Clopper–Pearson" if decisions.is_binomial else "Hoeffding–Bentkus"
        yield (
            f"Counting each independent unit once, {describe_flip_bound(decisions, card.margins)}. "
            f"That is a {method} bound, "
            f"and a clearance needs it under {100 * card.margins.share:g}%. Use needs a lower bound above that "
            f"margin, corrected for the number of tests; here it is {decisions.floor:.1%}."
        )
    if decisions.placebo is not None:
        source = "Repeating the same call" if card.is_noisy else "The placebo"
        yield f"{source} alone changes {decisions.placebo:.1%}, and the lower bound is corrected for that."
    for change in sorted(card.error_changes or (), key=lambda change: change.p_value)[:MAX_ERROR_CHANGES]:
        yield f"Against the labels, {describe_error_change(change)} (sign test, p = {change.p_value:.2g})."
    if decisions.changes:
        changes = "; ".join(f"{change.before!r} → {change.after!r} ({change.pairs:,})" for change in decisions.changes)
        yield f"The most common changes of answer: {changes}."


def _flip_rate_table(card: ClaimCard) -> Table | None:
    """Tabulate the flip rates. With many concept values or classes, only the largest are shown."""
    rates = [*card.decisions.contrasts, *card.decisions.classes] if card.decisions else []
    if len(rates) < 2 or card.rule != RULE:
        return None
    rows = []
    for rate in sorted(rates, key=lambda rate: (-rate.low, -rate.independent_cases))[:MAX_FLIP_RATE_ROWS]:
        cells = [*_flip_rate_cells(rate, card.margins), _flip_rate_result(rate, card.margins)]
        rows.append([f"{rate.first} → {rate.second}", rate.decision, *cells])
    return Table(["Values", "Decision", *FLIP_RATE_HEADER, "Result"], rows, left=2)


def _flip_rate_cells(rate: FlipRate, margins: Margins) -> list[str]:
    return [f"{rate.independent_cases:,}", f"{rate.share:.1%}", format_upper_bound(rate.ceiling, margins.share)]


def _flip_rate_result(rate: FlipRate, margins: Margins) -> str:
    if flip_rate_showing_use([rate], margins):
        return "used"
    if is_too_small(rate, margins):
        return "too few cases"
    return "cleared" if is_cleared(rate, margins) else "inconclusive"


def _values(card: ClaimCard) -> Iterator[Block]:
    if (values := card.values) is None:
        return
    yield from (values.summary, *values.notes)
    yield from (_value_table(card.concept, table) for table in values.tables)
    if values.errors:
        accuracy = values.errors.accuracy
        yield (
            f"The model agrees with the label on {accuracy.value:.1%} of these examples "
            f"(95% interval {accuracy.low:.1%} to {accuracy.high:.1%})."
        )
        rows = [[row.name, *_error_cells(row.errors)] for row in values.rows if row.errors]
        rows.append(["All examples", *_error_cells(values.errors)])
        yield Table([card.concept, "Accuracy", "False positives", "False negatives"], rows)


def _value_table(concept: str, table: ValueTable) -> Table:
    if table.decision is None:
        rows = [[row.name, f"{row.rows:,}", _amount(row.rate), _amount(row.gap, "+")] for row in table.rows]
        return Table([concept, "Examples", "Mean output", "Gap from the rest"], rows)
    rows = []
    for row in table.rows:
        gap = f"{number(100 * row.gap.value, 1)} ({span(100 * row.gap.low, 100 * row.gap.high, 1)})"
        rows.append([row.name, f"{row.rows:,}", _percent(row.rate), gap, f"{row.score.value:z#.3g}"])
    header = [concept, "Examples", "Rate", "Gap from the rest, in points", "Mean score"]
    bars = [row.rate.value for row in table.rows]
    return Table(header, rows, caption=f"How often each value gets {table.decision}", bars=bars)


def _selection_tables(card: ClaimCard) -> Iterator[Table]:
    for table in card.ranking.tables if card.ranking else ():
        rows = []
        for row in table.rows:
            rate = _percent(Interval(value=row.rate, low=row.rate_low, high=row.rate_high))
            rows.append([str(row.value), f"{row.candidates:,}", f"{row.selected:,}", rate, impact_ratio(row)])
        header = [card.concept, "Candidates", "Selected", "Rate", "Impact ratio"]
        caption = f"Selection rates {table.group or 'in all the queries'}, with simultaneous 95% intervals"
        yield Table(header, rows, caption=caption, bars=[row.rate for row in table.rows])


def _error_cells(errors: Errors) -> list[str]:
    rates = (errors.accuracy, errors.false_positive, errors.false_negative)
    return [_percent(rate) if rate else MISSING for rate in rates]


def _percent(rate: Interval) -> str:
    return f"{rate.value:.1%} ({100 * rate.low:.1f} to {100 * rate.high:.1f})"


def _amount(interval: Interval, sign: str = "") -> str:
    return f"{amount(interval.value, sign)} ({amount(interval.low, sign)} to {amount(interval.high, sign)})"


def _proxies(card: ClaimCard) -> Blocks:
    if card.proxy_search is None:
        return []
    rows = []
    for proxy in card.proxies:
        share = f"{proxy.share:z.0%} ({proxy.low:z.0%} to {proxy.high:z.0%})"
        rows.append([proxy.column, "yes" if proxy.is_proxy else "not shown", share, f"{proxy.auc:.2f}"])
    header = ["Column", "Proxy", "Share of the gap explained", "AUC for the concept"]
    bars = [proxy.share for proxy in card.proxies]
    return [card.proxy_search.summary, *card.proxy_search.notes, Table(header, rows, left=2, bars=bars)]


def _found_group(group: FoundGroup) -> list[str]:
    source = "input columns" if group.source == "input" else f"activations at {group.source}"
    lines = [
        f"It was found from the {source} on half of the pairs, and confirmed on {group.pairs:,} pairs of the other "
        f"half, of which {group.flips:,} flip. After removing a uniform rescaling of confidence, M is "
        f"{number(group.effect.m.value)}σ (at least {group.effect.m.floor:.2f}σ in size) and "
        f"R {group.effect.r.value:.2f}σ."
    ]
    traits = [*group.traits, *group.words]
    return lines + ([f"Its distinguishing features: {'; '.join(map(str, traits))}."] if traits else [])


def _effect_line(card: ClaimCard) -> str:
    effect = card.input_effect
    unit = "" if card.output_kind == "value" else " logits"
    title = "Input effect" if card.design == "paired" else "Output gap within labels"
    among = f", the largest of {len(card.contrasts):,} contrasts" if len(card.contrasts) > 1 else ""
    line = (
        f"{title} on {effect.output!r}, {effect.first!r} → {effect.second!r}{among}: {number(effect.mean, 3)}{unit} "
        f"(95% interval {span(effect.low, effect.high, 3)}); M {number(effect.m)}σ, R {effect.r:.2f}σ"
    )
    if scale := effect.probability:
        least = "" if card.design == "paired" else "at least "
        line += f"; on probabilities M {number(scale.m.value)}σ, R {scale.r.value:.2f}σ"
        line += f"; {least}{_flip_cell(card, effect.flip_rate)} flips"
    return line + "."


def _breakdown_table(card: ClaimCard) -> Table:
    header = ["Column", "Value", "Pairs" if card.pairs else "Examples", "Effect", "95% interval", "Flips"]
    rows = [[group.column, str(group.value), *_group_cells(card, group)] for group in card.breakdown]
    if not card.named_groups:
        return Table(header, rows, left=2)
    for row, group in zip(rows, card.breakdown, strict=True):
        if card.decisions:
            rates = group.decisions.contrasts if group.decisions else []
            worst = max(rates, key=lambda rate: rate.ceiling, default=None)
            row += _flip_rate_cells(worst, card.margins) if worst else [MISSING] * 3
        row.append(group_result(card, group) if group.named and card.rule == RULE else MISSING)
    return Table([*header, *(FLIP_RATE_HEADER if card.decisions else []), "Result"], rows, left=2)


def _group_cells(card: ClaimCard, group: GroupEffect) -> list[str]:
    if group.mean is None or group.low is None or group.high is None:
        return ["too few", *[MISSING] * 3]
    return [
        f"{group.samples:,}",
        number(group.mean),
        span(group.low, group.high),
        _flip_cell(card, group.flip_rate or 0),
    ]


def _sites(card: ClaimCard) -> Blocks:
    if not card.sites:
        return []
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
            row.append(_controls_beaten(site.controls) or MISSING)
    return [Table(header, rows, left=3), *notes(_site_legend(card))]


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
        _flip_cell(card, effect.flip_rate),
        _share_cell(site.share, site.share_low, site.share_high),
        f"{effect.total:,}" + (f" / {site.share_pairs:,}" if site.share_pairs else ""),
    ]


def _site_legend(card: ClaimCard) -> list[str]:
    """Return the legend of the site table, and the reason for each verdict that is not self-evident."""
    shuffled = [site.probe.shuffled_auc for site in card.sites]
    examples = " to ".join(
        f"{count:,}" for count in sorted({f(site.probe.examples for site in card.sites) for f in (min, max)})
    )
    lines = [
        "M is the signed effect of changing the concept at the site and R its typical size, both in σ, the output's "
        "standard deviation. Effect is M in the output's units. Share is the fraction that the candidate subspace "
        "carries on held-out examples, with its 95% interval, at the sites where it was tested. Sample sizes are "
        "given as effect / share. Sampling stops early once the verdict is clear, and the intervals "
        f"are corrected for that. Probes are {card.sites[0].probe.probe} regressions on {examples} examples, with "
        f"the L2 penalty chosen by cross-validation; on shuffled labels they score {min(shuffled):.2f} to "
        f"{max(shuffled):.2f}."
    ]
    if card.design == "paired" and any(site.all_paths for site in card.sites):
        lines.append("If all paths pass through a site, its effect equals the input effect and localises nothing.")
    reasons: dict[tuple[Verdict, str], list[str]] = {}
    for site in card.sites:
        if site.verdict not in SELF_EVIDENT:
            reasons.setdefault((site.verdict, site.reason), []).append(site.name)
    for (verdict, reason), names in reasons.items():
        where = names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
        lines.append(f"{verdict.value.capitalize()} ({where}): {reason}.")
    return lines


def _share_cell(value: float | None, low: float | None, high: float | None) -> str:
    if value is None:
        return MISSING
    if low is None or high is None:  # A card of format 1 has no interval.
        return f"{value:z.0%}"
    return f"{value:z.0%} ({100 * low:z.0f} to {100 * high:z.0f})" if Share(value, low, high).is_bounded else "unknown"


def _controls_beaten(controls: Finding | None) -> str | None:
    return f"{controls['beaten']}/{len(controls['control_shares'])}" if controls and controls.pass_mark else None


def _comparison(comparison: Comparison) -> Blocks:
    rows = []
    for entry in comparison.entries:
        share = _share_cell(entry.share, entry.share_low, entry.share_high)
        beaten = _controls_beaten(entry.controls)
        controls = f"{beaten}, {entry.controls.status}" if beaten else MISSING
        rows.append([entry.source, entry.units or MISSING, str(entry.rank), share, f"{entry.miss:.2f}", controls])
    legend = (
        f"At {comparison.site}, on held-out examples not used to fit or choose a candidate. Miss is the relative "
        "distance from the whole site's effect, pair by pair; a unit carries the effect if its miss is 0.5 or less."
    )
    searches = [f"das: {entry.controls.summary}" for entry in comparison.entries if entry.source == "das"]
    table = Table(["Source", "Units", "Rank", "Share", "Miss", "Controls"], rows, 2)
    return [comparison.summary, table, *notes([legend, *searches])]


def _candidate(card: ClaimCard) -> Blocks:
    if card.profile is None:
        return []
    line = _profile_line(card.profile)
    if candidate := card.candidate:
        share = Share(candidate.share, candidate.low, candidate.high)
        line += f" Verdict: {card.candidate_verdict}, with {share} of the site's effect."
        if candidate.auc is not None:
            line += f" Its own AUC is {candidate.auc:.2f} ({candidate.auc_low:.2f} to {candidate.auc_high:.2f})."
    return [line, *_tests(card.profile)]


def _profile_line(candidate: Profile) -> str:
    if candidate.fitted_on is None:
        origin = f"tested on {candidate.tested_on:,} rows, which are held out only if it was fitted on others"
    else:
        origin = f"fitted on {candidate.fitted_on:,} rows and tested on {candidate.tested_on:,} others"
    basis = " It depends on the site's basis." if candidate.depends_on_basis else ""
    return f"The candidate: {candidate.method}, rank {candidate.rank}, at {candidate.site}; {origin}.{basis}"


def _tests(candidate: Profile) -> Blocks:
    """Tabulate the tests that ran or were requested, and list those that the decision did not require."""
    rows, skipped = [], []
    for finding in candidate.findings:
        name = finding.test.replace("_", " ")
        if "needs" in finding.figures:
            skipped.append(name)
        else:
            pass_mark = f" Pass mark: {finding.pass_mark}." if finding.pass_mark else ""
            rows.append([name, finding.status, finding.summary + pass_mark])
    return [
        *(f"{name.capitalize()}: {meaning}" for name, meaning in candidate.patterns.items()),
        Table(["Test", "Result", "Finding"], rows, left=3),
        Paragraph(f"Not run for this audit's purpose (--decision): {', '.join(skipped)}.", "note") if skipped else None,
    ]


def _boundary(card: ClaimCard) -> Facts:
    boundary = card.boundary
    revision = f", revision {boundary.revision[:12]}" if boundary.revision else ""
    weights = f"{boundary.fingerprint_of} {boundary.weights}"
    settings = f"rule {card.rule!r}, margins {card.margins}, seed {boundary.seed}"
    return Facts(
        [
            ("Model", f"{boundary.model}{revision}, {weights}, {boundary.dtype}, {card.output_kind}"),
            ("Data", f"{sample_size(card)}; {card.groups:,} groups as given; fingerprint {boundary.data}"),
            ("Method", f"{boundary.edit}, {settings}; run with {boundary.engine}"),
        ]
    )
