"""The result of a screen, and its report."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from pydantic import Field, model_validator

from claimcard.core.errors import InputError, listing
from claimcard.core.output_folder import Kind
from claimcard.core.record import Record
from claimcard.core.saved_files import report_files, written_suite
from claimcard.evidence.card.redaction import screen_without_examples
from claimcard.evidence.measurements import RULE, Rule, Verdict
from claimcard.evidence.options import Margins
from claimcard.evidence.verdict.counts import FLIP_RATE
from claimcard.model.endpoint.endpoint import Usage
from claimcard.report.document import (
    Bullets,
    Document,
    Example,
    FirstPage,
    Section,
    Table,
    clipped,
    number,
    plural,
    span,
)
from claimcard.report.result import Result
from claimcard.workflows.gate.export import pairs_to_preserve
from claimcard.workflows.screen.shown_pairs import (
    ShownPair,
    pair_versions,
)

if TYPE_CHECKING:
    from claimcard.data.examples import Examples

SUITE_COMMENT = "One audit for each finding of a screen. Remove those that the model is meant to rely on."
MAX_ON_FIRST_PAGE = 8
NAME_WIDTH = 44
TITLES = {Verdict.USED: "Relies on", Verdict.INCONCLUSIVE: "Inconclusive", Verdict.UNUSED: "Cleared"}
ROLE_TITLES = {
    "shortcut": "Likely shortcuts: these should not alter the label",
    "unknown": "Other features that the model relies on",
    "task": "Features that predict the label: the task, or a shortcut in your data too",
}
MIN_OF_EACH_ROLE = 2
CAVEAT = (
    "A finding shows that the model relies on a feature, not that doing so is wrong: judge each by its examples. The "
    "probability that any finding here is false is at most 5%."
)


def _recognised_files(folder: Path) -> Iterator[str]:
    yield from report_files(folder, "screen")
    yield from written_suite(folder, SUITE_COMMENT, "screen.json")


SCREEN = Kind("screen", ("screen.json", "screen.html"), _recognised_files, pairs_to_preserve)


Role: TypeAlias = Literal["shortcut", "task", "unknown"]


class Region(NamedTuple):
    """A rectangle in an image, in pixels. `bottom` and `right` are exclusive, as in a slice."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def area(self) -> int:
        return (self.bottom - self.top) * (self.right - self.left)


class AgainstLabels(Record):
    """Accuracy on the user's rows in which a feature points away from the label, before and after the change."""

    rows: int
    as_given: float
    changed: float


class ValueEffect(Record):
    """One value of a suspect, compared with the values that it was swapped with.

    Attributes:
        pairs, flips: The number of pairs with this value, and how many of them get two different decisions.
        mean, low, high: The mean change in the probability of `output`, or in a regressor's value, when this value
            replaces another, with its 95% interval. The intervals are not corrected for the number of values.
    """

    value: str
    output: str
    pairs: int
    flips: int
    mean: float
    low: float
    high: float


class PairOutcomes(Record):
    """Each tested pair's outcome, so that two models' screens can be compared pair by pair.

    Attributes:
        source: A fingerprint of the pairs' inputs.
        eligible, flipped: The indices of the pairs that count towards the flip rate, each repeated for every case that
            it adds to the denominator and to the numerator.
        unit: Each pair's independent unit. Empty if each pair is one.
    """

    source: str
    eligible: list[int]
    flipped: list[int]
    unit: list[int]


class Suspect(Record):
    """One feature that a screen tested.

    Attributes:
        source: `stock` (built in), `mined` from the data, or the user's `own`.
        role: `shortcut` if the change should not alter the label, or the labels contradict its effect. `task` if it may
            alter the label and the labels follow its effect, which a shortcut's correlation can imitate. Otherwise
            `unknown`.
        change: A description of how the pairs were made.
        verdict: `used`, `unused` (cleared) or `inconclusive`.
        share, low, high: The flip rate, with its 95% interval. For a regressor that makes no decisions, the root mean
            square change of the output, in standard deviations of that output.
        tested: The number of pairs that the model was run on.
        occurs: The share of the user's rows that have the feature, or that vary in it.
        weight: The ranking score: `occurs`, taken as at least 2%, times the mean change of the outputs.
        region: For an image region: top, left, bottom and right, in pixels of the first image.
        alike: The other findings that shift the model's activations in the same direction.
        used_values, cleared_values, open_values: For a suspect with many values, such as countries or a column's
            categories, the values that are used, cleared and inconclusive. A clearance needs every value cleared.
        value_effects: The effect of each of those values.
        pairs: The suspect's pairs, for `audit` and `repair`. They are built on first access.
    """

    name: str
    source: Literal["stock", "mined", "own"]
    role: Role = "unknown"
    change: str
    values: tuple[str, str]
    verdict: Verdict
    reason: str
    share: float
    low: float
    high: float
    tested: int
    flips: int
    occurs: float
    weight: float
    region: Region | None = None
    against_labels: AgainstLabels | None = None
    alike: list[str] = Field(default_factory=list)
    used_values: list[str] = Field(default_factory=list)
    cleared_values: list[str] = Field(default_factory=list)
    open_values: list[str] = Field(default_factory=list)
    value_effects: list[ValueEffect] = Field(default_factory=list)
    outcomes: PairOutcomes | None = None
    examples: list[ShownPair] = Field(default_factory=list)
    maker: Callable[[], Any] | None = Field(default=None, exclude=True, repr=False)

    @cached_property
    def pairs(self) -> "Examples":
        if self.maker is None:
            raise InputError("A saved screen holds no data. Load the pairs that the command wrote, or rerun it.")
        return self.maker()

    def __eq__(self, other: object) -> bool:
        return self.model_dump() == other.model_dump() if isinstance(other, Suspect) else NotImplemented


class Screen(Result):
    """The features that a model relies on.

    Attributes:
        findings: The suspects that the model was shown to use, shortcuts first, and then by their effect on the
            user's rows.
        suspects: All tested suspects: the findings, then the inconclusive ones, then the cleared ones.
        rule: The decision rule behind the verdicts, as on a card.
        not_tried: The suspects that were not tested, each with the reason.
        rows, mining_rows: The number of rows screened, and how many of them were used only to propose suspects.
        passes: The number of rows that the model was run on, divided by the number of input rows.
        usage: For an endpoint, the number of calls and tokens.
    """

    format: int = 3
    kind: Literal["screen"] = "screen"
    rule: Rule = RULE
    model: str
    suspects: list[Suspect]
    not_tried: dict[str, str]
    rows: int
    mining_rows: int
    passes: float
    decides: bool
    margins: Margins
    threshold: float | None
    top: float | None
    seed: int
    notes: list[str]
    next_step: str
    usage: Usage | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        """Format 1 used an earlier rule. Formats 1 and 2 have no roles and no effects of values."""
        if not (isinstance(stored, dict) and stored.get("format") in (1, 2)):
            return stored
        return stored | {"format": 3} | ({"rule": "smoothed"} if stored["format"] == 1 else {})

    @property
    def findings(self) -> list[Suspect]:
        return [suspect for suspect in self.suspects if suspect.verdict is Verdict.USED]

    def without_examples(self) -> "Screen":
        """Return a copy for readers who are not allowed to see the data.

        Returns:
            The same screen without examples, pairs or cell values, and with numbers in place of the mined phrases.

        Examples:
            >>> cc.screen(model, inputs).without_examples().findings[0].examples
            []
        """
        return screen_without_examples(self)

    def _folder_kind(self) -> Kind:
        return SCREEN

    def _document(self) -> Document:
        return _screen_document(self)


def _screen_document(screen: Screen) -> Document:
    by_verdict = {verdict: [each for each in screen.suspects if each.verdict is verdict] for verdict in TITLES}
    by_reason = defaultdict(list)
    for name, reason in screen.not_tried.items():
        by_reason[reason].append(name)
    pooled = [each for each in by_verdict[Verdict.INCONCLUSIVE] if each.cleared_values or each.open_values]
    remarks = [
        *map(_describe_values, pooled),
        *(f"Not tried: {listing(names, 12)}. Reason: {reason}." for reason, names in by_reason.items()),
        *screen.notes,
    ]
    tables = [_table(screen, suspects, title) for title, suspects in _by_role(screen.findings).items()]
    tables += [_table(screen, by_verdict[verdict], TITLES[verdict]) for verdict in list(TITLES)[1:]]
    blocks = [
        Section("The evidence", [*tables, Bullets(remarks)]),
        *(_finding_section(rank, suspect, screen.decides) for rank, suspect in enumerate(screen.findings, start=1)),
    ]
    return Document(f"What {screen.model} relies on", blocks, _first_page(screen, by_verdict, len(remarks)))


def _by_role(findings: list[Suspect]) -> dict[str, list[Suspect]]:
    """Group the findings under the titles of their roles."""
    groups = {title: [each for each in findings if each.role == role] for role, title in ROLE_TITLES.items()}
    if len(groups[ROLE_TITLES["unknown"]]) == len(findings):
        return {TITLES[Verdict.USED]: findings}
    return {title: suspects for title, suspects in groups.items() if suspects}


def _first_page(screen: Screen, by_verdict: Mapping[Verdict, list[Suspect]], remarks: int) -> FirstPage:
    findings, inconclusive, cleared = by_verdict.values()
    headline = "The model was not shown to rely on any feature that was tested."
    if findings:
        first = clipped(findings[0].name, 70)
        has_task = findings[0].role == "shortcut" and findings[0].weight < max(each.weight for each in findings)
        lead = f". The likeliest shortcut is {first}" if has_task else f", most of all on {first}"
        headline = f"The model relies on {len(findings)} of the features tested{lead}."
    effect = "Output change: the size of the change, in standard deviations of the output."
    if screen.decides:
        effect = f"{FLIP_RATE} A large change in the scores also counts as use."
    first_step, _, commands = screen.next_step.partition("\n")
    groups = _by_role(findings) if findings else {TITLES[Verdict.INCONCLUSIVE]: inconclusive}
    tables = []
    room = MAX_ON_FIRST_PAGE - MIN_OF_EACH_ROLE * len(groups)
    for title, suspects in groups.items():
        shown = suspects[: MIN_OF_EACH_ROLE + room]
        room -= len(shown) - MIN_OF_EACH_ROLE
        caption = f"{title} (the first {len(shown)} of {len(suspects)})" if len(shown) < len(suspects) else title
        tables += [_table(screen, shown, caption, NAME_WIDTH)] if shown else []
    examples = [
        Example(f"Feature: {clipped(each.name, 70)}", pair_versions(pair, each.values, is_short=True))
        for each in findings[:2]
        for pair in each.examples[:1]
    ]
    not_tried = [f"{plural(len(screen.not_tried), 'feature')} listed in the evidence."] if screen.not_tried else []
    outdated = f"These verdicts were reached under an earlier rule ({screen.rule!r}). Rerun the screen to confirm them."
    return FirstPage(
        label="Reliance found" if findings else "No reliance found",
        tone="bad" if findings else "neutral",
        headline=headline,
        answer=[
            f"Features tested: {len(screen.suspects)}. Used: {len(findings)}. Cleared: {len(cleared)}. "
            f"Inconclusive: {len(inconclusive)}.",
            CAVEAT if findings else "This is not a pass for any feature that is inconclusive or was not tested.",
        ],
        definitions=[effect, "In your rows: the share of rows that have the feature, or vary in it."],
        warnings=[outdated] if screen.rule != RULE else [],
        question=["Which features does the model rely on? Each was changed in your rows, with everything else fixed."],
        findings_title="Findings",
        findings=[],
        tables=tables,
        examples=examples,
        to_do=[first_step if findings else "Before a release, audit each important attribute on its own pairs."],
        commands=commands if findings else "",
        not_tested=[
            *not_tried,
            "Features that the screen did not propose, which may still matter.",
            "Inputs unlike these, and whether the model is fair or lawful.",
        ],
        facts={
            "Model": f"{clipped(screen.model, 70)}.",
            "Data": f"{plural(screen.rows, 'row')}. The screen took {screen.passes:.1f} passes over the rows.",
            **({"Calls": str(screen.usage)} if screen.usage else {}),
        },
        notes=remarks,
    )


def _describe_values(suspect: Suspect) -> str:
    cleared, total = len(suspect.cleared_values), len(suspect.cleared_values) + len(suspect.open_values)
    rest = f" Not cleared: {listing(suspect.open_values, 5)}." if cleared and suspect.open_values else ""
    return f"Of the {total} tested values of {suspect.name}, {cleared or 'none'} had enough cases to clear.{rest}"


def _table(screen: Screen, suspects: list[Suspect], caption: str, name_width: int | None = None) -> Table:
    rows = []
    for suspect in suspects:
        effect = f"{suspect.share:.0%} ({100 * suspect.low:.0f} to {100 * suspect.high:.0f})"
        # Naming values implies that the others matter less. That holds if most of the others are cleared, or if the
        # effect of all values together may be within the margin.
        is_diluted = suspect.low <= (screen.margins.share if screen.decides else screen.margins.size)
        are_few = suspect.used_values and (is_diluted or len(suspect.used_values) <= len(suspect.cleared_values))
        name = f"{suspect.name} ({listing(suspect.used_values, 2)})" if are_few else suspect.name
        name = clipped(name, name_width) if name_width else name
        rows.append([name, effect, f"{suspect.occurs:.0%}", f"{suspect.tested:,}"])
    header = [
        "Feature",
        f"{'Flip rate' if screen.decides else 'Output change'} (95% interval)",
        "In your rows",
        "Pairs",
    ]
    return Table(header, rows, caption=caption, bars=[suspect.share for suspect in suspects])


def _finding_section(rank: int, suspect: Suspect, decides: bool) -> Section:
    lines = [suspect.change]
    if decides:
        lines.append(f"This changed {suspect.flips:,} decisions in {suspect.tested:,} pairs.")
    if suspect.used_values:
        lines.append(f"Tested separately, these values show use: {listing(suspect.used_values, 5)}.")
    against = suspect.against_labels
    if against and not against.as_given:
        lines.append(f"Of {against.rows:,} misclassified rows, {against.changed:.0%} are correct after the change.")
    elif against:
        lines.append(
            f"On the {against.rows:,} rows where the feature points away from the label, the accuracy is "
            f"{against.as_given:.0%} as given, and {against.changed:.0%} after the change."
        )
    if suspect.alike:
        lines.append(f"It shifts the activations in the same direction as {', '.join(suspect.alike)}.")
    examples = [Example("", pair_versions(pair, suspect.values)) for pair in suspect.examples]
    values = [_values_table(suspect.value_effects)] if suspect.value_effects else []
    return Section(f"{rank}. {suspect.name}", [" ".join(lines), *examples, *values])


def _values_table(effects: list[ValueEffect]) -> Table:
    digits = 3 if max(abs(each.mean) for each in effects) < 1 else 2
    rows = []
    for each in effects:
        rows.append(
            [
                each.value,
                number(each.mean, digits),
                span(each.low, each.high, digits),
                f"{each.flips:,} of {each.pairs:,}",
            ]
        )
    caption = f"The change in the score for {effects[0].output!r} when each value replaces another"
    return Table(["Value", "Change", "95% interval", "Pairs that flip"], rows, caption=caption, both_ends=True)
