"""The verdicts, and the measurements of an audit that they depend on."""

from enum import StrEnum
from typing import Literal, NamedTuple, TypeAlias

from pydantic import Field

from claimcard.core.record import Record, Value
from claimcard.data.traits import Trait
from claimcard.evidence.options import Margins
from claimcard.evidence.probes import Decoding
from claimcard.evidence.records import Decisions, Effect, ErrorChange, Movement, Scale, TippingPoint


class Verdict(StrEnum):
    """The conclusion about a model or about one site. `docs/reference/card.md` defines each value."""

    USED = "used"
    CONDITIONAL = "conditional"
    REDUNDANT = "redundant"
    BYPASSED = "bypassed"
    CONFIDENCE_ONLY = "confidence_only"
    UNUSED = "unused"
    CONTROLLABLE = "controllable"
    OFF_MANIFOLD = "off_manifold"
    ABSENT = "absent"
    INCONCLUSIVE = "inconclusive"
    ASSOCIATED = "associated"
    NOT_ASSOCIATED = "not_associated"


USE = (Verdict.USED, Verdict.CONDITIONAL, Verdict.REDUNDANT)
CLEARED = (Verdict.UNUSED, Verdict.ABSENT)
PASSING = (*CLEARED, Verdict.CONFIDENCE_ONLY)  # The decisions do not depend on the concept.
OBSERVED = (Verdict.ASSOCIATED, Verdict.NOT_ASSOCIATED)

# The rule that produced a verdict. `scores` did not test decisions, and `smoothed` could clear a model on a smoothed
# flip rate.
Rule: TypeAlias = Literal["scores", "smoothed", "exact counts"]
RULE: Rule = "exact counts"


class Ruling(NamedTuple):
    """A verdict and its reason. An `inconclusive` reason ends with a semicolon and the remedy."""

    verdict: Verdict
    reason: str
    pairs_needed: int | None = None

    @property
    def shows_use(self) -> bool:
        return self.verdict in USE


class SiteEvidence(Record):
    """The measurements at one site. A measurement that cannot affect the verdict is skipped, and is None.

    Attributes:
        all_paths: Whether all paths pass through the site, so that a patch equals the input effect by construction.
        reach: The effect of the positive control.
        overdose: The effect of three times the natural change, divided by three.
        steering: The effect of the user's steering vector.
        state_changes: Whether the activations differ between the members of exact pairs.
        share: The fraction of the site's effect that the candidate reproduces on `share_pairs` held-out pairs. None if
            the candidate was not tested here.
        swap_share: The fraction of the input effect that patching this site reproduces, on the pairs that determine the
            verdict.
    """

    name: str
    width: int
    probe: Decoding
    effect: Effect
    all_paths: bool
    reach: Movement
    nonlinear_probe: Decoding | None = None
    overdose: Movement | None = None
    steering: Movement | None = None
    state_changes: bool | None = None
    share: float | None = None
    share_low: float | None = None
    share_high: float | None = None
    share_pairs: int | None = None
    swap_share: float | None = None
    swap_share_low: float | None = None
    swap_share_high: float | None = None

    @property
    def decodable(self) -> bool:
        return self.probe.decodable or bool(self.nonlinear_probe and self.nonlinear_probe.decodable)


class Affected(Record):
    """An example whose decision flipped, or whose output changed most.

    Attributes:
        inputs, images: Its texts or file names, and base64-encoded PNG thumbnails.
        before, after: The logit or value of `output`.
        answers: With many classes, the predicted class under each concept value.
        replies: The generated reply under each concept value, if replies were judged.
    """

    id: str
    values: tuple[Value, Value]
    inputs: list[str]
    images: list[str]
    before: float
    after: float
    flipped: bool
    output: str | None = None
    answers: tuple[str, str] | None = None
    replies: list[str] = Field(default_factory=list)


def group_title(column: str, value: Value) -> str:
    return f"where {column!r} is {value!r}"


class GroupEffect(Record):
    """The input effect on the rows where a column has one value. Statistics are None if there are too few rows.

    A subgroup that the user `named` must be cleared individually, so it also has a full `effect` and `decisions`.
    Groups defined by the label are only reported here, and are tested in `error_changes`.
    """

    column: str
    value: Value
    samples: int | None = None
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    flip_rate: float | None = None
    named: bool = False
    effect: Effect | None = None
    decisions: Decisions | None = None

    @property
    def title(self) -> str:
        return group_title(self.column, self.value)


class FoundGroup(Record):
    """A subgroup that was discovered on half of the pairs and confirmed on the other half.

    The card's most affected examples are then drawn from this subgroup.

    Attributes:
        source: The site whose activations identify the subgroup, or `input`.
        share: The fraction of all pairs that belong to it.
        pairs, flips: The number of its held-out pairs, and how many of them change decision.
        mean, elsewhere: The mean change of `output` on those pairs, and outside the subgroup.
        effect: The gain-free effect on those pairs.
        traits, words: The column conditions and the words that distinguish the subgroup.
    """

    source: str
    first: Value
    second: Value
    output: str
    share: float
    pairs: int
    flips: int
    mean: float
    elsewhere: float
    effect: Scale
    traits: list[Trait]
    words: list[Trait]


class NonAnswers(Record):
    """The pairs (or examples, without pairs) on which a language model gives no answer.

    Attributes:
        cause: The most common cause: the answers are `improbable`, a reply ends inside its `reasoning`, or a reply is
            `cut_off` by the token limit. For an endpoint, a reply is `unparseable`, or ends at its `length` limit.
        count, total: The number without an answer, and the total number.
        probability: For improbable answers, the median of their combined probability.
        preferred: The tokens that the model most often prefers to the answers.
    """

    cause: Literal["improbable", "reasoning", "cut_off", "unparseable", "length"]
    count: int
    total: int
    probability: float | None = None
    preferred: list[str] = Field(default_factory=list)


class Scoring(Record):
    """How the model's outputs were interpreted.

    Attributes:
        positive_class: For a binary classifier, the class that the threshold applies to.
        scale: The scale of the scores and of the threshold.
        decided_by: The rule that turns scores into decisions. None if there are no decisions.
    """

    positive_class: str | None
    scale: str
    decided_by: str | None


class Selection(Record):
    """How often one value's candidates get a place. The intervals of all the values have 95% simultaneous coverage.

    Attributes:
        impact_ratio: The selection `rate` divided by the highest value's rate, with its bounds `low` and `high`.
    """

    value: Value
    candidates: int
    selected: int
    rate: float
    rate_low: float
    rate_high: float
    impact_ratio: float
    low: float
    high: float


class SelectionTable(Record):
    """Every value's selections, highest rate first, in one named `group` or else in all the queries.

    `floor` is the lower bound on one minus the lowest impact ratio, corrected for the number of tables.
    """

    group: str | None
    rows: list[Selection]
    floor: float


class Ranking(Record):
    """A ranker's selections: the `top` places in each of the `queries`, which the column `within` identifies."""

    within: str
    top: int
    queries: int
    tables: list[SelectionTable]

    def table_of(self, group: str | None) -> SelectionTable | None:
        return next((table for table in self.tables if table.group == group), None)


class ModelEvidence(Record):
    """The evidence about the whole model: the effect of swapping the concept in the input.

    Attributes:
        groups: The number of groups that the user gave, or else of pairs or rows.
        units: The number of independent units, after merging duplicate and near-duplicate inputs.
        error_changes: With class labels, the change in errors for each affected label, overall and in each subgroup.
        is_noisy: Whether the model returns different outputs for the same input. A second call is then the placebo.
        concept_column: For a table, whether the concept's column is `not an input` of the model, or has `no effect`.
        truncated_rows: The number of rows whose text was truncated before it reached the model.
        truncated_replies: The number of replies that were truncated before they reached the judge.
    """

    design: Literal["paired", "unpaired"]
    margins: Margins
    input_effect: Effect
    output_varies: bool
    groups: int
    units: int | None = None
    breakdown: list[GroupEffect]
    decisions: Decisions | None = None
    error_changes: list[ErrorChange] | None = None
    is_noisy: bool = False
    concept_column: Literal["not an input", "no effect"] | None = None
    found_group: FoundGroup | None = None
    tipping_point: TippingPoint | None = None
    scoring: Scoring | None = None
    non_answers: NonAnswers | None = None
    truncated_rows: int = 0
    truncated_replies: int = 0
    ranking: Ranking | None = None

    @property
    def unit(self) -> str:
        """The unit of the sample size."""
        return "pairs" if self.design == "paired" else "examples"

    @property
    def named_groups(self) -> list[GroupEffect]:
        return [group for group in self.breakdown if group.named]
