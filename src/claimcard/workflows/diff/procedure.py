"""Compare two cards, screens or suites: which findings changed, and whether the later model is worse."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, model_validator

from claimcard.core.errors import InputError, listing
from claimcard.core.files import content_of, is_file, is_folder
from claimcard.core.record import read_record
from claimcard.core.saved_files import CARD, INDEX, json_object, suite_files
from claimcard.data.columns import fold
from claimcard.evidence.bounds import Bounded
from claimcard.evidence.card.card import ClaimCard, load
from claimcard.evidence.measurements import PASSING, USE, Verdict
from claimcard.evidence.verdict import non_answers
from claimcard.evidence.verdict.counts import FLIP_RATE
from claimcard.model.outputs import NO_ANSWER
from claimcard.report.document import Blocks, Bullets, Document, Table, listed, notes, number, span
from claimcard.report.result import NestedResult
from claimcard.workflows.diff.changes import (
    Change,
    SharedRows,
    Tested,
    card_changes,
    independent_change,
    suspect_change,
)
from claimcard.workflows.monitor.result import RECORD as MONITOR_FILE
from claimcard.workflows.screen.result import Screen

# The probability that equal models are called worse, for the main tests together and for all the others together.
MAIN_ALPHA, FURTHER_ALPHA = 0.025, 0.005
MAX_SHOWN_CHANGES = 30
SCREEN_FILE = "screen.json"


class Difference(NestedResult):
    """What changed between two cards, screens or suites.

    Attributes:
        worse: Whether the later model relies significantly more on a concept, or less on an `intended` one. False does
            not show that the models are equal: read the intervals. None if an earlier release made the comparison.
        reasons: Each change that makes the later model worse.
        findings: Each verdict, rung or action that differs, as (before, after).
        changes: Each statistic that both report, with the interval of its change.
        warnings: Each way in which the audits themselves differ, such as their data.
    """

    format: int = Field(default=2, exclude=True)
    kind: Literal["difference"] = Field(default="difference", exclude=True)
    worse: bool | None = None
    reasons: list[str] = Field(default_factory=list)
    findings: dict[str, tuple[str, str]]
    changes: list[Change]
    warnings: list[str]

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        return stored | {"format": 2} if isinstance(stored, dict) and stored.get("format") == 1 else stored

    def _document(self) -> Document:
        titles = {True: "The later model is worse", False: "The later model is not shown to be worse"}
        changed = " ".join(f"{name}: {old} → {new}." for name, (old, new) in self.findings.items())
        lead = f"These findings changed. {changed}" if changed else "No verdict, action or rung changed."
        if any("The model changed" not in warning for warning in self.warnings):
            lead += " Warning: the audits also differ in the ways listed below, any of which may explain a change."
        shown = self.changes
        if len(shown) > MAX_SHOWN_CHANGES:
            shown = sorted(shown, key=lambda change: (not change.is_worse, -change.low))[:MAX_SHOWN_CHANGES]
        caption = f"The {len(shown)} clearest increases, of {len(self.changes):,} changes" * (shown != self.changes)
        table = Table(
            ["Measure", "Before", "After", "Change", "95% interval", "Result"], list(map(_row, shown)), 1, caption
        )
        caveat = (
            "A paired interval compares each example with itself. Other intervals treat the audits as independent, so "
            "they are too wide if the audits share examples. An increase within its interval is not excluded."
        )
        definitions = [FLIP_RATE] * any(map(_is_a_rate, shown))
        definitions += ["R: the typical change of the score, in its standard deviations (σ)."] * any(
            "σ" in each.figure for each in shown
        )
        blocks: Blocks = [
            Bullets(self.reasons),
            lead,
            table,
            *notes([*self.warnings, " ".join([*definitions, caveat])]),
        ]
        return Document("What changed between two cards" if self.worse is None else titles[self.worse], blocks)


def _name(change: Change) -> str:
    """Only the displayed name differs, because programs look up changes by the stored name."""
    return change.figure.replace("share of decisions at stake", "flip rate")


def _is_a_rate(change: Change) -> bool:
    return ": flip rate" in _name(change) or change.figure.endswith("accuracy")


def _cells(change: Change) -> list[str]:
    if not _is_a_rate(change):
        return [
            *map(number, (change.before, change.after, change.after - change.before)),
            span(change.low, change.high),
        ]
    points = f"{number(100 * (change.after - change.before), 1)} points"
    return [f"{change.before:.1%}", f"{change.after:.1%}", points, span(100 * change.low, 100 * change.high, 1)]


def _row(change: Change) -> list[str]:
    result = "worse" if change.is_worse else "changed" if change.is_clear else "no clear change"
    return [_name(change) + " (paired)" * change.is_paired, *_cells(change), result]


@dataclass
class Comparison:
    """The parts of a `Difference`, before the tests are corrected for their number."""

    tests: list[Tested] = field(default_factory=list)
    findings: dict[str, tuple[str, str]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)

    def result(self) -> Difference:
        counts = Counter(test.rank for test in self.tests)
        alphas = {"main": MAIN_ALPHA / max(counts["main"], 1)}
        alphas |= dict.fromkeys(("further", "hidden"), FURTHER_ALPHA / max(counts["further"] + counts["hidden"], 1))
        changes, reasons = [], []
        for test in self.tests:
            if test.rank != "described" and test.fails(alphas[test.rank]):
                changes.append(test.change.model_copy(update={"is_worse": True}))
                before, after, _, interval = _cells(test.change)
                reasons.append(
                    f"{_name(test.change)} went from {before} to {after} (95% interval of the change: {interval})."
                )
            elif test.rank != "hidden":
                changes.append(test.change)
        reasons += self.reasons
        return Difference(
            worse=bool(reasons), reasons=reasons, findings=self.findings, changes=changes, warnings=self.warnings
        )


def diff(before: Any, after: Any) -> Difference:
    """Compare two cards, screens or suites, such as those of the released model and of a candidate.

    The later model is `worse` if a flip rate rises significantly, overall, in a class or in a named group, if the
    effect on its scores grows by more than the margin, or if it was cleared and now shows use. For equal models the
    probability of that is about 3% at most. In screens, the features that predict the label do not count.

    Args:
        before: The earlier card or screen, a mapping from names to cards, or the folder that a card, a screen or a
            suite was saved in.
        after: The later one, of the same kind.

    Returns:
        Whether the later model is `worse`, the findings that differ, and each statistic's change with its interval.

    Raises:
        InputError: If the two cannot be compared, such as audits of different concepts, or with and without pairs.

    Examples:
        >>> card = cc.audit(model, examples, ["1"])
        >>> cc.diff(card, card).worse
        False
    """
    before, after = _opened(before), _opened(after)
    if isinstance(before, ClaimCard) and isinstance(after, ClaimCard):
        return _compare_cards(before, after).result()
    if isinstance(before, Screen) and isinstance(after, Screen):
        return _compare_screens(before, after).result()
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        return _compare_suites(before, after).result()
    kinds = ["suite" if isinstance(each, Mapping) else each.kind for each in (before, after)]
    raise InputError(f"A {kinds[0]} cannot be compared with a {kinds[1]}. Give two results of the same kind.")


def _opened(given: Any) -> ClaimCard | Screen | Mapping[str, ClaimCard]:
    is_suite = isinstance(given, Mapping) and given and all(isinstance(card, ClaimCard) for card in given.values())
    if is_suite or isinstance(given, ClaimCard | Screen):
        return given
    if not isinstance(given, str | PathLike):
        raise InputError(f"A {type(given).__name__} cannot be compared. Give a card, a screen, or a saved folder.")
    path = Path(given)
    if is_folder(path):
        parts = [name.removesuffix("/") for name in suite_files(path) if name.endswith("/")]
        found = [name for name in (CARD, SCREEN_FILE) if is_file(path / name)]
        if len(found) + bool(parts) > 1:
            raise InputError(
                f"The folder {str(path)!r} holds several results. Name its {CARD}, {SCREEN_FILE} or {INDEX}."
            )
        path = path / (found[0] if found else INDEX if parts else CARD)
    if path.name == INDEX:
        parts = [name.removesuffix("/") for name in suite_files(path.parent) if name.endswith("/")]
        parts = [part for part in parts if not is_file(path.parent / part / MONITOR_FILE)]  # Only audits are compared.
        names = [part.partition("-")[2] for part in parts]  # Without their numbers, since audits may be reordered.
        is_distinct = len(set(names) - {""}) == len(parts)
        if parts:
            return {
                name: load(path.parent / part)
                for name, part in zip(names if is_distinct else parts, parts, strict=True)
            }
    if json_object(content_of(path)).get("kind") == "screen":
        return read_record(path, "screen", None, lambda _: Screen, "Pass the folder that a screen was saved in.")
    return load(path)


def _compare_cards(before: ClaimCard, after: ClaimCard) -> Comparison:
    _check_comparable(before, after)
    comparison = Comparison(
        list(card_changes(before, after, SharedRows.of(before, after))),
        _differing(_findings(before), _findings(after)),
        _warnings(_audit_settings(before), _audit_settings(after)),
    )
    if before.decisions and after.decisions and not any(test.rank == "main" for test in comparison.tests):
        raise InputError(
            "The audits tested no decision in common. Give both the threshold that you deploy, and audit again."
        )
    ignoring, using = (*PASSING, Verdict.NOT_ASSOCIATED), (*USE, Verdict.ASSOCIATED)
    good, bad = (using, ignoring) if after.role == "intended" else (ignoring, using)
    if before.verdict in good and after.verdict in bad and before.margins == after.margins:
        comparison.reasons.append(f"The verdict went from {before.verdict.value} to {after.verdict.value}.")
    return comparison


def _check_comparable(before: ClaimCard, after: ClaimCard) -> None:
    def task(card: ClaimCard) -> str:
        count = sum(name not in NO_ANSWER for name in card.outputs)
        if card.ranking:
            return "a ranking"
        if card.output_kind == "value" and not (card.decisions and not card.decisions.percentile):
            return f"{count} score(s) without a threshold"
        is_binary = count <= (1 if card.output_kind in ("value", "multilabel") else 2)
        return (
            "a binary decision"
            if is_binary
            else f"{count} {'labels' if card.output_kind == 'multilabel' else 'classes'}"
        )

    names = [fold(card.concept) for card in (before, after)]
    values = [set(map(str, card.concept_values)) for card in (before, after)]
    if (names[0] != names[1] and "concept" not in names) or not values[0] <= values[1]:
        raise InputError(
            f"The audits cannot be compared: the first is of {before.concept!r} ({listing(before.concept_values)}), "
            f"and the second of {after.concept!r} ({listing(after.concept_values)}). Audit both on the same pairs."
        )
    if before.design != after.design:
        raise InputError(
            "The audits cannot be compared: only one has pairs, so they measure different things. Audit both models on "
            "the same pairs."
        )
    if task(before) != task(after):
        raise InputError(
            f"The audits cannot be compared: the first is of {task(before)}, and the second of {task(after)}. Audit "
            "both with the same outputs and decision rule."
        )
    if missing := [
        group.title for group in before.named_groups if group.title not in {each.title for each in after.named_groups}
    ]:
        raise InputError(
            f"The audits cannot be compared: the second has no group {missing[0]}. Give both the same --by."
        )
    # Such a model has few flips, and would look like an improvement.
    is_untested = not after.output_varies or non_answers.are_common(after) or after.concept_column == "not an input"
    if is_untested and after.verdict is Verdict.INCONCLUSIVE:
        raise InputError(f"The audits cannot be compared, since in the second, {after.reason}.")


def _compare_suites(before: Mapping[str, ClaimCard], after: Mapping[str, ClaimCard]) -> Comparison:
    if missing := [name for name in before if name not in after]:
        raise InputError(
            f"The suites cannot be compared: the second has no audit {listing(missing)}. Run one suite on both."
        )
    whole = Comparison(
        warnings=[f"The audit {name!r} is new, so it was not compared." for name in after if name not in before]
    )
    for name, card in before.items():
        try:
            part = _compare_cards(card, after[name])
        except InputError as error:
            raise InputError(f"In the audit {name!r}: {error}") from error
        for test in part.tests:
            change = test.change.model_copy(update={"figure": f"{name}, {test.change.figure}"})
            whole.tests.append(test._replace(change=change))
        whole.findings |= {f"{name}, {key}": both for key, both in part.findings.items()}
        whole.warnings += [f"{name}: {warning}" for warning in part.warnings]
        whole.reasons += [f"{name}: {reason}" for reason in part.reasons]
    return whole


def _compare_screens(before: Screen, after: Screen) -> Comparison:
    earlier, later = ({each.name: each for each in screen.suspects} for screen in (before, after))
    # A redacted screen numbers its mined phrases by rank, so equal names are not the same phrase.
    shared = [name for name in later if name in earlier and not name.startswith("mined ")]
    if before.decides != after.decides or not shared:
        cause = (
            "they tested no feature in common" if before.decides == after.decides else "only one model makes decisions"
        )
        raise InputError(
            f"The screens cannot be compared: {cause}. Screen both models with the same data and settings."
        )
    measure = "flip rate" if after.decides else "R, in σ"
    comparison = Comparison(
        findings=_differing(*({name: each[name].verdict.value for name in shared} for each in (earlier, later))),
        warnings=_warnings(_screen_settings(before), _screen_settings(after)),
    )
    for name in shared:
        is_task = earlier[name].role == later[name].role == "task" or (
            later[name].role == "task" and earlier[name].role == "unknown"
        )
        allowance = 0.0 if after.decides else after.margins.size
        test = Tested(
            suspect_change(earlier[name], later[name], measure), "described" if is_task else "main", 1, allowance
        )
        comparison.tests.append(test)
    # The earlier screen did not propose a new finding, so there it was at most as strong as the weakest one that was.
    ceiling = min((each.high for each in before.suspects if each.source == "mined"), default=after.margins.share)
    for finding in (each for each in after.findings if each.name not in shared):
        comparison.findings[finding.name] = ("not tested", finding.verdict.value)
        if finding.source == "mined" and finding.role != "task" and finding.name not in earlier:
            bounds = Bounded(ceiling, ceiling, ceiling), Bounded(finding.share, finding.low, finding.high)
            comparison.tests.append(
                Tested(independent_change(f"{finding.name}: {measure}, against an upper bound", *bounds), "hidden")
            )
    if untested := [name for name, each in earlier.items() if name not in later and each.source != "mined"]:
        comparison.warnings.append(f"The second screen did not test {listed(untested)}.")
    return comparison


def _differing(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {name: (old, after[name]) for name, old in before.items() if name in after and after[name] != old}


def _warnings(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return [f"The {name} changed, from {old} to {new}." for name, (old, new) in _differing(before, after).items()]


def _findings(card: ClaimCard) -> dict[str, str]:
    named = {"verdict": card.verdict.value, "action": card.action.name, "rung": card.rung or "none"}
    return named | {f"{site.name}: verdict": site.verdict.value for site in card.sites}


def _audit_settings(card: ClaimCard) -> dict[str, object]:
    boundary = card.boundary
    return {
        "model": f"{boundary.model} ({boundary.fingerprint_of} {boundary.weights})",
        "dtype": boundary.dtype,
        "data": f"{card.rows:,} rows ({boundary.data})",
        "concept": f"{card.concept} {card.concept_values}",
        "outputs": f"{len(card.outputs)} {card.output_kind} {card.outputs[:8]}",
        "sites": [site.name for site in card.sites],
        "kind of edit": boundary.edit,
        "margins": str(card.margins),
        "verdict rule": card.rule,
        "operating point": (card.decisions.threshold, card.decisions.top) if card.decisions else (None, None),
        "decision": card.decision,
        "seed": boundary.seed,
    }


def _screen_settings(screen: Screen) -> dict[str, object]:
    settings = {"number of rows": screen.rows, "margins": str(screen.margins), "verdict rule": screen.rule}
    return settings | {"operating point": (screen.threshold, screen.top), "seed": screen.seed}
