"""What an audit measured: everything that its verdict depends on, and nothing else."""

from enum import StrEnum
from typing import Literal, NamedTuple, TypeAlias

from pydantic import Field

from claimcard.core.record import Record, Value
from claimcard.data.traits import Trait
from claimcard.evidence.options import Margins
from claimcard.evidence.probes import Decoding
from claimcard.evidence.records import Decisions, Effect, ErrorChange, Movement, Scale, TippingPoint


class Verdict(StrEnum):
    """What may be said of a model, or of one site. `docs/reference/card.md` defines each."""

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
OBSERVED = (Verdict.ASSOCIATED, Verdict.NOT_ASSOCIATED)

# What gave a verdict. `scores` had no test of decisions, and `smoothed` could clear on a smoothed flip rate.
Rule: TypeAlias = Literal["scores", "smoothed", "exact counts"]
RULE: Rule = "exact counts"


class Ruling(NamedTuple):
    """A verdict and its reason. That of `inconclusive` ends with the remedy, after a semicolon."""

    verdict: Verdict
    reason: str
    pairs_needed: int | None = None

    @property
    def shows_use(self) -> bool:
        return self.verdict in USE


class SiteEvidence(Record):
    """The measurements at one site. Those that its verdict cannot turn on are not made, and are None.

    Attributes:
        all_paths: Whether all paths pass here, so that a patch equals the input effect by construction.
        reach: The positive control.
        overdose: The effect of three times the natural change, divided by three.
        steering: The effect of the user's steering vector.
        state_changes: Whether the members of exact pairs differ here.
        share: The part of the site's effect that the candidate carries, on held-out examples. None where the
            candidate was not tested. It rests on `share_pairs` pairs, as `effect` does on its `total`.
        swap_share: The part of the swap's effect that a patch here reproduces, on the pairs that the verdict rests on.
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
    """An example whose decision flipped, or whose output moved most.

    Attributes:
        inputs, images: Its texts or file names, and small PNGs in base64.
        before, after: The logit or value of `output`.
        answers: Of many classes, the top answer under each value.
        replies: What the model wrote under each value, if that is what was judged.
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
    """The input effect where a column has one value. The figures are None if there are too few examples.

    A group that the user `named` must be cleared on its own, so it also has every scale in `effect`, and its
    `decisions`. Labels are only reported here, and are tested in `error_changes`.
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
    """A group that nobody named, found on half of the pairs and confirmed on the other half.

    The card's most affected examples are then its members.

    Attributes:
        source: The site whose states tell it, or `input`.
        share: Its part of all the pairs.
        pairs, flips: Its held-out pairs, and those of them whose decision changes.
        mean, elsewhere: The mean change of `output` on those pairs, and outside the group.
        effect: On those pairs, with the gain taken out.
        traits, words: The conditions on columns, and the words, that set it apart.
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
    """The pairs, or without pairs the examples, on which a language model gives no answer.

    Attributes:
        cause: The commonest one: the answers are `improbable`, a reply ends inside its `reasoning`, or it is
            `cut_off` by the token limit.
        count, total: How many have no answer, and how many there are.
        probability: The median of what improbable answers hold together.
        preferred: The tokens that the model most often prefers to them.
    """

    cause: Literal["improbable", "reasoning", "cut_off"]
    count: int
    total: int
    probability: float | None = None
    preferred: list[str] = Field(default_factory=list)


class Scoring(Record):
    """How the model's outputs were read.

    Attributes:
        positive_class: Of two classes, the one that a threshold is about.
        scale: What the scores, and so a threshold, are.
        decided_by: What makes a decision. None if there are none.
    """

    positive_class: str | None
    scale: str
    decided_by: str | None


class ModelEvidence(Record):
    """The evidence that belongs to no one site: what swapping the concept in the input does.

    Attributes:
        groups: The groups as they were given, or else the pairs or rows.
        units: The independent units, once identical and nearly identical inputs are merged.
        error_changes: With class labels, each label in which an error changes, overall and in each named group.
        is_noisy: Whether the model gives different outputs for the same input. A second call is then the placebo.
        concept_column: For a table, whether the concept's column is `not an input` of the model, or has `no effect`.
        truncated_rows: How many rows' texts were cut before the model read them.
        truncated_replies: How many replies were cut before the judge read them.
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

    @property
    def unit(self) -> str:
        """What the sample is counted in."""
        return "pairs" if self.design == "paired" else "examples"

    @property
    def named_groups(self) -> list[GroupEffect]:
        return [group for group in self.breakdown if group.named]
