"""What a model's outputs mean, and the scales on which a change in them is measured."""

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

# MERGED: Where a deployed model draws the line between one decision and another.


TIED = 1e-5  # Scores that are closer than this share of their size differ only by rounding.


@dataclass(frozen=True)
class OperatingPoint:
    """A decision is a score above `threshold`, or a place in the `top` share, or else the model's largest output."""

    threshold: float | None = None
    top: float | None = None

    def __post_init__(self) -> None:
        if self.threshold is not None and self.top is not None:
            raise InputError("threshold and top each say what a decision is. Give the one that you deploy.")
        if self.threshold is not None and not (isinstance(self.threshold, Real) and math.isfinite(self.threshold)):
            raise InputError(f"threshold is {self.threshold!r}. Give a probability, or for a regressor a value.")
        if self.top is not None and not (isinstance(self.top, Real) and 0 < self.top < 1):
            raise InputError(f"top is {self.top!r}. Give a share between 0 and 1, such as 0.02 for the top 2%.")

    @property
    def is_given(self) -> bool:
        return self.threshold is not None or self.top is not None

    def cutoffs(self, scores: Floats, are_logits: bool) -> Floats | None:
        """`[outputs]`: the score that each output must pass, given the unedited scores `[rows, outputs]`."""
        if self.top is not None:
            return np.array([_below_top(column, self.top) for column in scores.T])
        if self.threshold is None:
            return None
        if are_logits and not 0 < self.threshold < 1:
            raise InputError(
                f"threshold is {self.threshold:g}, and a classifier's is a probability between 0 and 1. "
                "If the model returns a score of its own, declare output='value' (--output value)."
            )
        return np.full(scores.shape[1], logit(self.threshold) if are_logits else float(self.threshold))


def _below_top(scores: Floats, share: float) -> float:
    """Half way between the last score of the top share and the next. Ties with the last all count as top."""
    falling = np.sort(scores)[::-1]
    last = falling[max(round(share * len(scores)), 1) - 1]
    lower = falling[falling < last - TIED * max(abs(last), scores.std())]
    return float((last + lower[0]) / 2 if len(lower) else falling[-1] - 1)


OUTPUT_KINDS = ("logits", "binary_logit", "probabilities", "multilabel", "value")
SURE = float(np.finfo(np.float32).eps) / 2
TIE = 1e-11  # In logits: above the rounding of float64, and below any real difference.


class NonAnswer(NamedTuple):
    """Why a language model's output for one row may not be the answer that it would give.

    Attributes:
        cause: The answers are `improbable`, or the reply ends inside its `reasoning`, or the token limit has `cut_off`
            a reply that has an end, or a `continuation` that may have none.
        probability: What improbable answers hold together.
        preferred: The token that the model would write in their place.
    """

    cause: str
    probability: float = 0.0
    preferred: str = ""


@dataclass(frozen=True, eq=False)
class Outputs:
    """Reads a model's raw outputs as the quantities that an audit tests.

    Attributes:
        names: One for each raw output.
        bounded: Whether the raw outputs are probabilities.
        cutoffs: For each tested quantity, the logit or value at the user's operating point, if they gave one.
        top_cutoffs: For `top` on probabilities, the same on the scale of `_ranked`, where nothing is clipped.
        may_tie: Whether classes can have equal scores, as a tree's can.
        prior: What is added to each probability, so that 0 and 1 have finite logits. It changes no decision.
        positive: Of two classes, the one that an operating point is about.
        includes_threshold: Whether a score that equals the threshold gets the positive decision.
        has_margins: Whether an operating point is on the raw scores, as for `decision_function`, with no softmax.
        scale: What the raw scores are, in words, if their kind does not say it.
        non_answers: By row, the unedited outputs that may be no answer of a language model's.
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
                "All of the model's outputs lie between 0 and 1, so they may be probabilities. Say what they are: "
                "Subject(module, output='probabilities') or --output probabilities (or logits, multilabel, value)."
            )
        kind = declared or "logits"
        if kind == "logits" and count == 1:
            kind = "binary_logit"
        if kind == "binary_logit" and count > 1:
            raise InputError(
                f"The model has {count} outputs, and binary_logit means one. Declare logits or multilabel."
            )
        if kind == "probabilities" and not (bounded and sums_to_one):
            cause, remedy = ("do not sum to 1", "multilabel") if bounded else ("lie outside 0 to 1", "logits")
            raise InputError(f"The outputs are declared as probabilities, but {cause}. Declare them as {remedy}.")
        titles = list(names) if names and len(names) == count else [str(index) for index in range(count)]
        if len(set(titles)) < count:
            repeats = Counter(titles)
            titles = [f"{title} ({index})" if repeats[title] > 1 else title for index, title in enumerate(titles)]
        return cls(kind, titles, bounded and kind in ("probabilities", "multilabel"))

    @property
    def exclusive(self) -> bool:
        """Whether the outputs are rival classes."""
        return self.kind in ("logits", "probabilities") and len(self.names) > 1

    @property
    def is_binary(self) -> bool:
        return self.exclusive and len(self.names) == 2

    @property
    def tested(self) -> list[str]:
        """A name for each tested quantity. Two rival classes make only one."""
        if self.is_binary and self._cuts_margins and self.positive:
            return self.names[1:]
        return [f"{self.names[1].strip()} − {self.names[0].strip()}"] if self.is_binary else self.names

    @property
    def _cuts_margins(self) -> bool:
        return self.has_margins and self.point.is_given

    def _compared(self, raw: Floats) -> Floats:
        """`[..., tested]`: the raw scores that an operating point is about."""
        return raw[..., [self.positive]] if self.is_binary else raw

    def _ranked(self, raw: Floats) -> Floats:
        """Probabilities as logits that keep their order up to the last digit, however close to 1 they are."""
        return logit(np.clip(self._compared(raw), np.finfo(np.float32).tiny, np.nextafter(1.0, 0)))

    def logits(self, raw: Floats) -> Floats:
        """`[..., tested]`: each class's log-odds against the rest, or the values or margins that decide."""
        if self._cuts_margins:
            return self._compared(raw) * (1 if self.positive else -1)
        if self.prior:
            raw = self._with_prior(raw)
        if not self.exclusive:
            return logit(np.clip(raw, SURE, 1 - SURE)) if self.bounded else raw
        scores = raw
        if self.bounded:
            scores = np.log(np.maximum(raw, np.finfo(np.float32).tiny))
        if self.is_binary:
            return scores[..., 1:] - scores[..., :1]  # The logit difference.
        if self.may_tie:
            scores = scores - TIE * np.arange(scores.shape[-1])  # Of classes that tie, the first is the answer.

        # log-odds = score − log Σ exp(other scores), and the others' sum is the total less the class's own share.
        # The top class is done apart, since the rest may be too small to survive a subtraction from the total.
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
        """Weights on the raw outputs whose sum rises with a tested quantity."""
        weights = np.eye(1, len(self.names), tested + self.is_binary)[0]
        return weights - weights.mean() if self.exclusive else weights

    def probabilities(self, logits: Floats) -> Floats | None:
        """The second scale. A regressor has none."""
        return None if self.kind == "value" else expit(logits)

    def at(self, point: OperatingPoint, raw: Floats) -> "Outputs":
        """The same outputs, deciding at this operating point. `raw` holds the unedited outputs of all the rows."""
        sign = 1 if self.positive else -1  # The tested quantity is always the second class's lead.
        logits = replace(self, point=point).logits(raw)
        cutoffs = point.cutoffs(sign * logits, self.kind != "value" and not self.has_margins)
        if cutoffs is not None:
            if self.prior and point.threshold is not None:
                cutoffs = logit(self._with_prior(np.full_like(cutoffs, point.threshold)))
            cutoffs = sign * cutoffs
        top_cutoffs = point.cutoffs(self._ranked(raw), True) if self.bounded and point.top is not None else None
        return replace(self, point=point, cutoffs=cutoffs, top_cutoffs=top_cutoffs)

    @property
    def decides(self) -> bool:
        """Whether there are decisions. A regressor makes them only at an operating point."""
        return self.kind != "value" or self.point.is_given

    @property
    def picks_one(self) -> bool:
        """Whether the decision is the largest of many classes. Otherwise each tested quantity is a yes or a no."""
        return self.exclusive and len(self.names) > 2 and not self.point.is_given

    def leads(self, logits: Floats) -> Floats:
        """`[..., tested]`: how far each quantity lies past its cut-off, or each class ahead of its best rival."""
        if not self.picks_one:
            return logits if self.cutoffs is None else logits - self.cutoffs
        log_probabilities = log_expit(logits)
        is_top = np.arange(logits.shape[-1]) == logits.argmax(-1, keepdims=True)
        top = log_probabilities.max(-1, keepdims=True)
        runner_up = np.where(is_top, -np.inf, log_probabilities).max(-1, keepdims=True)
        # Of classes that tie, the first is the answer, so it must have a lead.
        return np.where(is_top, np.maximum(top - runner_up, 1e-30), log_probabilities - top)

    def decided(self, raw: Floats, own: Flags | None = None) -> Flags:
        """`[..., tested]`: whether each row gets each decision. `own` is what the model's `predict` gives.

        An operating point replaces those, and is compared with the very scores that the model returns.
        """
        threshold = self.point.threshold
        if own is not None and not self.point.is_given and self.decides:
            return own[..., 1:] if self.is_binary else own
        if self.top_cutoffs is not None:
            passes = self._ranked(raw) > self.top_cutoffs
        elif threshold is not None and (self.bounded or self.has_margins or self.kind == "value"):
            passes = self._compared(raw) >= threshold if self.includes_threshold else self._compared(raw) > threshold
        else:
            return (self.leads(self.logits(raw)) > 0) & self.decides
        return passes if self.positive else ~passes

    def decisions(self, logits: Floats) -> Floats:
        """`[..., tested]`: the decision that each tested quantity is part of. Constant where there are none."""
        if self.picks_one:
            return np.broadcast_to(logits.argmax(-1, keepdims=True), logits.shape).astype(float)
        return ((self.leads(logits) > 0) & self.decides).astype(float)

    def decision_name(self, tested: int, positive: bool) -> str:
        """What a case gets, in words, when a tested quantity lies above its cut-off or below it."""
        name = self.names[tested + self.is_binary].strip()
        if self.point.is_given and not self.positive:
            name, positive = self.names[0].strip(), not positive
        of_output = f" for {name!r}" if len(self.names) > 1 else ""
        if self.point.top is not None:
            side = "in" if positive else "outside"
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


# MERGED: What any model gives for some rows.


@dataclass(frozen=True, eq=False)
class Prediction:
    """Scores, their names, and the model's own decisions.

    Attributes:
        scores: `[..., outputs]`, exactly as the model gives them.
        names: One for each output, if the model has any.
        decisions: `[..., outputs]`: the class or the labels that the model's own `predict` gives, if it has one.
        non_answers: By row, the outputs that may be no answer of a language model's. Taking rows leaves them out.
    """

    scores: Floats
    names: list[str] | None = None
    decisions: Flags | None = None
    non_answers: Mapping[int, NonAnswer] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Any) -> "Prediction":
        return Prediction(self.scores[rows], self.names, None if self.decisions is None else self.decisions[rows])

    def checked(self) -> "Prediction":
        """The same prediction, unless a score is NaN or infinite."""
        if bad := int((~np.isfinite(self.scores).all(1)).sum()):
            raise InputError(f"The model's output is NaN or infinite for {bad} input(s). Check them, and its weights.")
        return self

    def read(self, outputs: Outputs) -> tuple[Floats, Flags]:
        """The logits, and the decisions that each row gets."""
        return outputs.logits(self.scores), outputs.decided(self.scores, self.decisions)

    @classmethod
    def joined(cls, parts: Sequence["Prediction"]) -> "Prediction":
        """The rows of one part after another."""
        decisions = [part.decisions for part in parts if part.decisions is not None]
        scores = np.concatenate([part.scores for part in parts])
        starts = np.cumsum([0, *map(len, parts)]).tolist()
        non_answers = {
            start + row: each
            for start, part in zip(starts, parts, strict=False)
            for row, each in part.non_answers.items()
        }
        return cls(scores, parts[0].names, np.concatenate(decisions) if decisions else None, non_answers)
