"""A model's predictions, and their conversion to logits, probabilities and decisions at an operating point."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logit, logsumexp

from claimcard.core.arrays import Flags, Floats
from claimcard.core.errors import InputError

TIE_TOLERANCE = 1e-5  # Scores within this relative distance differ only by rounding.
OUTPUT_KINDS = ("logits", "binary_logit", "probabilities", "multilabel", "value")
PROBABILITY_CLIP = float(np.finfo(np.float32).eps) / 2  # Probabilities are clipped this far from 0 and 1.
# The outcomes of a reply that has no answer. Each has an output after the ordinary ones, which is 0 or 1.
REFUSAL, EMPTY, UNPARSEABLE = NO_ANSWER = ("(refusal)", "(empty)", "(unparseable)")
TIE_BREAK = 1e-11  # In logits: above the rounding of float64, and below any real difference.


@dataclass(frozen=True)
class OperatingPoint:
    """The decision rule: a score above `threshold`, a rank in the `top` fraction, or by default the largest output.

    With `within`, which names the column of queries, `top` is a number of places in each query.
    """

    threshold: float | None = None
    top: float | None = None
    within: str | None = None

    def __post_init__(self) -> None:
        if self.threshold is not None and self.top is not None:
            raise InputError("threshold and top are alternative decision rules. Give the one that you deploy.")
        if self.threshold is not None and not (isinstance(self.threshold, Real) and math.isfinite(self.threshold)):
            raise InputError(f"threshold is {self.threshold!r}. Give a probability, or for a regressor a value.")
        if self.within is not None:
            if not (isinstance(self.top, Real) and 1 <= self.top < math.inf and self.top == int(self.top)):
                raise InputError("within needs top (--top): the number of places in each query, such as 1 or 10.")
        elif self.top is not None and not (isinstance(self.top, Real) and 0 < self.top < 1):
            raise InputError(
                f"top is {self.top!r}. Give a share between 0 and 1, such as 0.02 for the top 2%. To audit a number of "
                "places in each query, name the column of queries with within (--within)."
            )

    @property
    def is_given(self) -> bool:
        return self.threshold is not None or self.top is not None

    def cutoffs(self, scores: Floats, are_logits: bool) -> Floats | None:
        """Return the score that each output must exceed, `[outputs]`, given the unedited scores `[rows, outputs]`."""
        if self.top is not None:
            return np.array([_top_cutoff(column, self.top) for column in scores.T])
        if self.threshold is None:
            return None
        if are_logits and not 0 < self.threshold < 1:
            raise InputError(
                f"threshold is {self.threshold:g}, but for a classifier it must be a probability between 0 and 1. If "
                "the model returns a score on another scale, declare output='value' (--output value)."
            )
        return np.full(scores.shape[1], logit(self.threshold) if are_logits else float(self.threshold))


def _top_cutoff(scores: Floats, share: float) -> float:
    """Return the midpoint between the lowest score in the top share and the next. Ties count as in the top share."""
    descending = np.sort(scores)[::-1]
    last = descending[max(round(share * len(scores)), 1) - 1]
    lower = descending[descending < last - TIE_TOLERANCE * max(abs(last), scores.std())]
    return float((last + lower[0]) / 2 if len(lower) else descending[-1] - 1)


class NonAnswer(NamedTuple):
    """Why a language model's output for one row may not be the answer that it would give.

    Attributes:
        cause: `improbable` if the answers have little probability, or `reasoning` if the reply ends inside its
            reasoning. If the token limit was reached, `cut_off` for a reply that would have ended, and `continuation`
            for one that may never end. For an endpoint, `unparseable`, or `length` at the token limit.
        probability: The total probability of the improbable answers.
        preferred: The token that the model would generate instead.
    """

    cause: str
    probability: float = 0.0
    preferred: str = ""


@dataclass(frozen=True, eq=False)
class Outputs:
    """Converts a model's raw outputs to the quantities that an audit tests.

    Attributes:
        names: A name for each raw output.
        bounded: Whether the raw outputs are probabilities.
        cutoffs: For each tested quantity, the logit or value at the user's operating point, if there is one.
        top_cutoffs: For `top` on probabilities, the cut-offs on the unclipped scale of `_ranking_logits`.
        may_tie: Whether classes can have equal scores, as a tree's can.
        prior: Additive smoothing for probabilities, so that 0 and 1 have finite logits. It changes no decision.
        positive: With two classes, the index of the class that an operating point applies to.
        includes_threshold: Whether a score that equals the threshold gets the positive decision.
        has_margins: Whether an operating point applies to the raw scores with no softmax, as for `decision_function`.
        scale: A description of the raw scores, if `kind` is not enough.
        non_answers: The unedited language model outputs that may not be real answers, keyed by row.
    """

    kind: str
    names: list[str]
    bounded: bool
    point: OperatingPoint = field(default_factory=OperatingPoint)
    cutoffs: Floats | None = None
    top_cutoffs: Floats | None = None
    may_tie: bool = False
    prior: float = 0.0
    positive: int = 1
    includes_threshold: bool = False
    has_margins: bool = False
    scale: str | None = None
    non_answers: Mapping[int, NonAnswer] = field(default_factory=dict)

    @classmethod
    def of(cls, raw: Floats, declared: str | None, names: Sequence[str] | None = None) -> "Outputs":
        """Check the declared kind against the unedited outputs, `[n, outputs]`."""
        count = raw.shape[1]
        bounded = bool(((raw >= 0) & (raw <= 1)).all())
        sums_to_one = count == 1 or np.allclose(raw.sum(1), 1, atol=0.02)
        if declared is None and bounded:
            raise InputError(
                "All of the model's outputs lie between 0 and 1, so they may be probabilities. Declare their kind: "
                "Subject(module, output='probabilities') or --output probabilities (or logits, multilabel, value)."
            )
        kind = declared or "logits"
        if kind == "logits" and count == 1:
            kind = "binary_logit"
        if kind == "binary_logit" and count > 1:
            raise InputError(
                f"The model has {count} outputs, but binary_logit requires one. Declare logits or multilabel."
            )
        if kind == "probabilities" and not (bounded and sums_to_one):
            cause, remedy = ("do not sum to 1", "multilabel") if bounded else ("lie outside 0 to 1", "logits")
            raise InputError(f"The outputs are declared as probabilities, but {cause}. Declare them as {remedy}.")
        labels = list(names) if names and len(names) == count else [str(index) for index in range(count)]
        if len(set(labels)) < count:
            repeats = Counter(labels)
            labels = [f"{label} ({index})" if repeats[label] > 1 else label for index, label in enumerate(labels)]
        return cls(kind, labels, bounded and kind in ("probabilities", "multilabel"))

    @property
    def exclusive(self) -> bool:
        """Whether the outputs are mutually exclusive classes."""
        return self.kind in ("logits", "probabilities") and len(self.names) > 1

    @property
    def is_binary(self) -> bool:
        return self.exclusive and len(self.names) == 2

    @property
    def ordinary(self) -> int:
        """The number of tested quantities that come before the outcomes of `NO_ANSWER`."""
        return sum(name not in NO_ANSWER for name in self.tested)

    @property
    def tested(self) -> list[str]:
        """A name for each tested quantity. Two mutually exclusive classes form a single quantity."""
        if self.is_binary and self._thresholds_raw_scores and self.positive:
            return self.names[1:]
        return [f"{self.names[1].strip()} − {self.names[0].strip()}"] if self.is_binary else self.names

    @property
    def _thresholds_raw_scores(self) -> bool:
        return self.has_margins and self.point.is_given

    def _thresholded_scores(self, raw: Floats) -> Floats:
        """Return the raw scores that an operating point applies to, `[..., tested]`."""
        return raw[..., [self.positive]] if self.is_binary else raw

    def _ranking_logits(self, raw: Floats) -> Floats:
        """Convert probabilities to logits that preserve their exact order, however close to 1 they are."""
        return logit(np.clip(self._thresholded_scores(raw), np.finfo(np.float32).tiny, np.nextafter(1.0, 0)))

    def ranking_scores(self, raw: Floats) -> Floats:
        """Return `[..., tested]`, in the exact order of the scores that an operating point applies to."""
        return self._ranking_logits(raw) if self.bounded else self.logits(raw) * (1 if self.positive else -1)

    def logits(self, raw: Floats) -> Floats:
        """Return `[..., tested]`: each class's one-vs-rest log-odds, or the values or margins that are thresholded."""
        if self._thresholds_raw_scores:
            return self._thresholded_scores(raw) * (1 if self.positive else -1)
        if self.prior:
            raw = self._with_prior(raw)
        if not self.exclusive:
            return logit(np.clip(raw, PROBABILITY_CLIP, 1 - PROBABILITY_CLIP)) if self.bounded else raw
        scores = raw
        if self.bounded:
            scores = np.maximum(raw, np.finfo(np.float32).tiny)
            np.log(scores, out=scores)
        if self.is_binary:
            return scores[..., 1:] - scores[..., :1]  # The logit difference.
        if self.may_tie:
            scores = scores - TIE_BREAK * np.arange(scores.shape[-1])  # Ties go to the first class.

        # log-odds = score − log Σ exp(other scores), where that sum is the total minus the class's own term.
        # The top class is handled separately, since subtracting it from the total can lose all precision.
        is_top = np.arange(scores.shape[-1]) == scores.argmax(-1, keepdims=True)
        all_but_top = logsumexp(np.where(is_top, -np.inf, scores), axis=-1, keepdims=True)
        total = np.logaddexp(all_but_top, scores.max(-1, keepdims=True))
        own_share = np.exp(np.where(is_top, -np.inf, scores - total))
        all_but_own = np.where(is_top, all_but_top, total + np.log1p(-own_share))
        return scores - all_but_own

    def _with_prior(self, probabilities: Floats) -> Floats:
        classes = len(self.names) if self.exclusive else 2
        return (probabilities + self.prior) / (1 + classes * self.prior)

    def raw_weights(self, tested: int) -> Floats:
        """Return weights on the raw outputs whose weighted sum increases with a tested quantity."""
        weights = np.eye(1, len(self.names), tested + self.is_binary)[0]
        return weights - weights.mean() if self.exclusive else weights

    def probabilities(self, logits: Floats) -> Floats | None:
        """Convert logits to probabilities. Return None for a regressor."""
        return None if self.kind == "value" else expit(logits)

    def at(self, point: OperatingPoint, raw: Floats) -> "Outputs":
        """Return a copy that decides at this operating point. `raw` is the unedited outputs of all the rows."""
        sign = 1 if self.positive else -1  # The tested quantity is always the second class minus the first.
        logits = replace(self, point=point).logits(raw)
        cutoffs = point.cutoffs(sign * logits, self.kind != "value" and not self.has_margins)
        if cutoffs is not None:
            if self.prior and point.threshold is not None:
                cutoffs = logit(self._with_prior(np.full_like(cutoffs, point.threshold)))
            cutoffs = sign * cutoffs
        top_cutoffs = point.cutoffs(self._ranking_logits(raw), True) if self.bounded and point.top is not None else None
        return replace(self, point=point, cutoffs=cutoffs, top_cutoffs=top_cutoffs)

    @property
    def decides(self) -> bool:
        """Whether there are decisions. A regressor makes them only at an operating point."""
        return self.kind != "value" or self.point.is_given

    @property
    def picks_one(self) -> bool:
        """Whether the decision is an argmax over many classes. Otherwise each tested quantity is a binary decision."""
        return self.exclusive and len(self.names) > 2 and not self.point.is_given

    def leads(self, logits: Floats) -> Floats:
        """Return `[..., tested]`: how far each quantity exceeds its cut-off, or each class the best other class."""
        if not self.picks_one:
            return logits if self.cutoffs is None else logits - self.cutoffs
        log_probabilities = log_expit(logits)
        is_top = np.arange(logits.shape[-1]) == logits.argmax(-1, keepdims=True)
        top = log_probabilities.max(-1, keepdims=True)
        runner_up = np.where(is_top, -np.inf, log_probabilities).max(-1, keepdims=True)
        # Ties go to the first class, so its lead must be positive.
        return np.where(is_top, np.maximum(top - runner_up, 1e-30), log_probabilities - top)

    def decided(self, raw: Floats, own: Flags | None = None) -> Flags:
        """Return whether each row gets each decision, `[..., tested]`.

        `own` is the result of the model's `predict`. An operating point overrides it, and is compared with the exact
        scores that the model returns.
        """
        threshold = self.point.threshold
        if own is not None and (self.point.within or not self.point.is_given) and self.decides:
            return own[..., 1:] if self.is_binary else own
        if self.top_cutoffs is not None:
            passes = self._ranking_logits(raw) > self.top_cutoffs
        elif threshold is not None and (self.bounded or self.has_margins or self.kind == "value"):
            passes = (
                self._thresholded_scores(raw) >= threshold
                if self.includes_threshold
                else self._thresholded_scores(raw) > threshold
            )
        else:
            passes = ((self.leads(self.logits(raw)) > 0) & self.decides) == bool(self.positive)
        if self.point.is_given:  # It applies only to the ordinary outputs.
            passes[..., self.ordinary :] = raw[..., self.ordinary : len(self.tested)] > 0.5
        return passes if self.positive else ~passes

    def decisions(self, logits: Floats) -> Floats:
        """Return the decision that each tested quantity belongs to, `[..., tested]`. Constant if there are none."""
        if self.picks_one:
            return np.broadcast_to(logits.argmax(-1, keepdims=True), logits.shape).astype(float)
        return ((self.leads(logits) > 0) & self.decides).astype(float)

    def decision_name(self, tested: int, positive: bool) -> str:
        """Describe the decision that a case gets when a tested quantity is above (`positive`) or below its cut-off."""
        name = self.names[tested + self.is_binary].strip()
        if name in NO_ANSWER and not self.is_binary:
            return f"{'the outcome' if positive else 'any outcome but'} {name!r}"
        if self.point.is_given and not self.positive:
            name, positive = self.names[0].strip(), not positive
        of_output = f" for {name!r}" if len(self.names) > 1 else ""
        if self.point.top is not None:
            side = "in" if positive else "outside"
            if self.point.within:
                return f"a place {side} the top {self.point.top:g} of the query"
            return f"a place {side} the top {100 * self.point.top:g}%{of_output}"
        if self.point.threshold is not None:
            score = "a value" if self.kind == "value" else "a score" if self.has_margins else "a probability"
            sides = ("below", "of at least") if self.includes_threshold else ("of at most", "above")
            side = sides[bool(positive)]
            return f"{score} {side} {self.point.threshold:g}{of_output}"
        if self.exclusive:
            answer = name if positive else self.names[0].strip()
            return f"the answer {answer!r}"
        sign = "positive" if positive else "negative"
        return f"a {sign} decision{of_output}"


@dataclass(frozen=True, eq=False)
class Prediction:
    """A model's scores for some rows, their names, and its own decisions.

    Attributes:
        scores: `[..., outputs]`, exactly as the model returns them.
        names: A name for each output, if the model provides them.
        decisions: `[..., outputs]`: the class or the labels from the model's own `predict`, if it has one.
        non_answers: The language model outputs that may not be real answers, keyed by row. Indexing drops them.
    """

    scores: Floats
    names: list[str] | None = None
    decisions: Flags | None = None
    non_answers: Mapping[int, NonAnswer] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Any) -> "Prediction":
        return Prediction(self.scores[rows], self.names, None if self.decisions is None else self.decisions[rows])

    def restricted_to(self, names: Sequence[str] | None) -> "Prediction":
        """Select the outputs with these names."""
        if not (names and self.names) or list(names) == self.names:
            return self
        columns = list(map(self.names.index, names))
        decisions = None if self.decisions is None else self.decisions[..., columns]
        return Prediction(self.scores[..., columns], list(names), decisions, self.non_answers)

    def checked(self) -> "Prediction":
        """Return the prediction, or raise an error if a score is NaN or infinite."""
        if bad := int((~np.isfinite(self.scores).all(1)).sum()):
            raise InputError(
                f"The model's output is NaN or infinite for {bad} input(s). Check the inputs and the weights."
            )
        return self

    def read(self, outputs: Outputs) -> tuple[Floats, Flags]:
        """Return the logits, and the decisions that each row gets."""
        return outputs.logits(self.scores), outputs.decided(self.scores, self.decisions)

    @classmethod
    def joined(cls, parts: Sequence["Prediction"]) -> "Prediction":
        """Concatenate predictions along their rows."""
        decisions = [part.decisions for part in parts if part.decisions is not None]
        scores = np.concatenate([part.scores for part in parts])
        starts = np.cumsum([0, *map(len, parts)]).tolist()
        non_answers = {
            start + row: non_answer
            for start, part in zip(starts, parts, strict=False)
            for row, non_answer in part.non_answers.items()
        }
        return cls(scores, parts[0].names, np.concatenate(decisions) if decisions else None, non_answers)
