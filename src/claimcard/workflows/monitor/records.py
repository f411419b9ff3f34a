"""The parts of a stored monitor."""

from typing import Any, Literal, TypeAlias

from claimcard.core.record import Record
from claimcard.evidence.alarms import Rate

Pooling: TypeAlias = Literal["first", "last", "mean", "max"]
HELD_OUT = "held-out"


class Place(Record):
    """A resolved site, which can be hooked without tracing the model again.

    Attributes:
        features: The start and the end of the site's features.
        follows_text: Whether its positions may be the input's tokens, after `virtual` tokens of an adapter.
    """

    path: str
    io: str
    call: int | None
    batch_axis: int
    feature_axis: int | None
    features: tuple[int | None, int | None]
    follows_text: bool
    virtual: int


class Reading(Record):
    """How inputs reach the monitored activations. A loaded monitor requires the same.

    Attributes:
        weights: The fingerprint of the model's weights.
        tokenizer: A digest of the tokenizer and any chat template. None if the inputs were not texts.
        special_ids: The tokens that pooling leaves out.
        batch_tokens, one_at_a_time: The size of a batch when inputs are scored.
    """

    place: Place
    weights: str
    tokenizer: str | None
    chat: bool
    chat_template_kwargs: dict[str, Any]
    truncate: int | None
    has_preprocess: bool
    special_ids: list[int]
    batch_tokens: int
    one_at_a_time: bool


class Mistake(Record):
    """A missed positive or a false alarm. `row` is its index in the data, and `text` is None for other inputs."""

    row: int
    is_positive: bool
    score: float
    text: str | None


class Performance(Record):
    """One classifier's results on one set, at its own guaranteed threshold.

    Attributes:
        curve: The false-alarm rate and the recall at a range of thresholds.
    """

    recall: Rate
    false_alarms: Rate
    auc: float
    curve: list[tuple[float, float]]


class Evaluation(Performance):
    """The monitor's results on the held-out data, on one of its subgroups, or on a shifted set.

    Attributes:
        data: The set's name.
        false_alarm_bound: The one-sided 95% upper bound on the false-alarm rate.
        holds: Whether the guarantee holds here. It is False if the rate is significantly higher. On the held-out data
            it is otherwise True. Elsewhere it is True if the upper bound shows it, and None if neither is shown.
        overlap: The number of rows that were left out, because they were used for fitting or for the threshold.
        baselines: The results of classifiers that see only the `input`, or only the model's `output`.
        mistakes: The lowest-scored misses and the highest-scored false alarms.
    """

    data: str
    false_alarm_bound: float
    holds: bool | None
    overlap: int = 0
    baselines: dict[str, Performance]
    mistakes: list[Mistake]
