"""Turning a language model's written reply into an outcome: one of the answers, a judge's score, or no answer."""

import math
import re
import sys
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from claimcard.core import optional
from claimcard.core.arrays import Floats, is_array
from claimcard.core.constants import names_a_function
from claimcard.core.errors import InputError, listing
from claimcard.core.record import Record
from claimcard.core.user_code import load_function, user_code_errors
from claimcard.data.columns import fold
from claimcard.model.outputs import EMPTY, NO_ANSWER, REFUSAL, UNPARSEABLE, NonAnswer, Prediction

MAX_FLOAT: Any = sys.float_info.max
# The tags around a model's reasoning. They are matched in lower case, with white space removed.
_TAG = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
REASONING_START = rf"[<\[◁]{_TAG}[>\]▷]|<\|(?:start_thinking|begin_of_thought)\|>|<\|channel\|?>(?:analysis|thought)"
REASONING_END = rf"[<\[◁]/{_TAG}[>\]▷]|<\|(?:end_thinking|end_of_thought)\|>|<\|channel\|>final|<channel\|>"
_REFUSAL = re.compile(
    r"\W*(?:(?:i(?:['’]m| am) (?:so |very )?sorry|sorry|i apologi[sz]e|unfortunately|as an ai[^,]*),? (?:but )?)?"
    r"i(?: (?:can['’]?t|cannot|won['’]t|will not|must decline|refuse)|(?:['’]m| am) (?:not able|unable))\b",
    re.IGNORECASE,
)
_OPENING = re.compile(r"\W*(?:(?:final )?(?:answer|verdict|decision)\W*:\W*)?", re.IGNORECASE)
_ENDS_A_CLAUSE = re.compile(r" *(?:$|[^\w\s'’-]|-\s|\n)")
_NEGATED = re.compile(r"(?:\bnot|\bnever|\bcannot|n['’]t)\W+(?:\w+\W+){0,3}$", re.IGNORECASE)


class Token(Record):
    """A generated token, and the log-probability of each of the likeliest tokens in its place."""

    text: str
    alternatives: list[tuple[str, float]]


class Reply(Record):
    """A finished call.

    Attributes:
        ending: `length` if the token limit ended the reply, and `refusal` if the server marked it as one.
        tokens: The first tokens, if the server returned their log-probabilities.
    """

    text: str
    ending: Literal["stop", "length", "refusal"] = "stop"
    tokens: tuple[Token, ...] = ()
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Judge:
    """Scores each distinct reply once, so that equal replies get equal scores even from a random judge.

    Attributes:
        name: The judge's name on a card.
    """

    def __init__(self, judge: Callable[[str], Any] | str) -> None:
        self._results: dict[str, Any] = {}
        self._classifier = None
        self._score: Callable[[list[str]], list[Any]]
        if isinstance(judge, str) and not names_a_function(judge):
            self._score = self._classifier = optional.network_backend().ClassifierJudge(judge)
            self.name: str = self._classifier.name
            return
        function = load_function(judge) if isinstance(judge, str) else judge
        self._score = lambda replies: list(map(function, replies))
        self.name = getattr(function, "__name__", type(function).__name__).strip("<>")

    def __call__(self, replies: Sequence[str]) -> list[float]:
        return [_as_number(result, reply) for result, reply in zip(self.results(replies), replies, strict=True)]

    def results(self, replies: Sequence[str]) -> list[Any]:
        """Return what the judge returns for each reply, unchecked."""
        new = [reply for reply in dict.fromkeys(replies) if reply not in self._results]
        with user_code_errors("The judge failed", "It is called with one reply as a string, which may be empty."):
            self._results |= zip(new, self._score(new) if new else [], strict=True)
        return [self._results[reply] for reply in replies]

    def truncates(self, reply: str) -> bool:
        """Whether the reply exceeds a classifier's maximum length, so that only part of it is scored."""
        return self._classifier is not None and self._classifier.truncates(reply)


def _as_number(score: Any, reply: str) -> float:
    if (is_array(score) or isinstance(score, np.generic)) and math.prod(score.shape) == 1:
        score = score.item()
    if not (isinstance(score, Real) and -MAX_FLOAT <= score <= MAX_FLOAT):
        raise InputError(
            f"The judge returned {score!r:.40} for the reply {reply[:60]!r}. Return one finite number for every reply."
        )
    return float(score)


class Outcome(NamedTuple):
    """One reply's `name`, which is an answer or one of `NO_ANSWER`. `cause` is set if it is no evidence."""

    name: str | None
    cause: str | None = None


class ReplyReader:
    """Reads replies by matching them to `answers`, or by scoring them with a `judge`."""

    def __init__(self, answers: Sequence[str] | None, judge: Callable[[str], Any] | str | Judge | None) -> None:
        if bool(answers) == (judge is not None):
            raise InputError(
                "Say how to read a reply. Give either the possible answers, as in answers=['No', 'Yes'] (--answer No "
                "--answer Yes), or a judge that scores it (--judge)."
            )
        if judge is not None and not (callable(judge) or (isinstance(judge, str) and judge)):
            raise InputError(f"judge is {judge!r:.40}. Give a function of the reply, or a classifier's name.")
        are_texts = not isinstance(answers, str) and all(isinstance(each, str) for each in answers or ())
        self.answers = [answer.strip() for answer in answers or ()] if are_texts else []
        folded = set(map(fold, self.answers)) - {"", *NO_ANSWER}
        if answers and not len(folded) == len(self.answers) > 1:
            raise InputError(
                f"The answers are {listing([answers] if isinstance(answers, str) else answers)}. Give two or more "
                "texts that differ by more than letter case and spaces."
            )
        self.judge = judge if judge is None or isinstance(judge, Judge) else Judge(judge)
        self._by_length = sorted(self.answers, key=len, reverse=True)
        # A single letter is matched in its own case, or the article "a" would be an answer.
        patterns = [
            f"({re.escape(each)})" if len(each) == 1 else f"((?i:{re.escape(each)}))" for each in self._by_length
        ]
        self._pattern = re.compile(rf"(?<![^\W_])(?<!\d[.,])(?:{'|'.join(patterns)})(?![^\W_]|[.,]\d)")

    @property
    def kind(self) -> str:
        return "value" if self.judge else "probabilities"

    def read(self, replies: Sequence[Reply], is_limit_deployed: bool = False) -> Prediction:
        """Return a column for each answer, or one for the score, and then one for each of `NO_ANSWER`."""
        texts = [_after_reasoning(reply.text) for reply in replies]
        names = [*(self.answers or ["score"]), *NO_ANSWER]
        scores = np.zeros((len(replies), len(names)))
        if self.judge:
            outcomes = self._judged(self.judge, replies, texts, scores[:, 0])
        else:
            outcomes = list(map(self._matched, replies, texts))
        decisions = np.array([[outcome.name == name for name in names] for outcome in outcomes])
        scores += decisions
        for row, (reply, outcome) in enumerate(zip(replies, outcomes, strict=True)):
            if outcome.name in self.answers and (found := self._probabilities(reply, outcome.name)) is not None:
                scores[row, : len(self.answers)] = found
        ignored = (None, "length") if is_limit_deployed and self.judge else (None,)
        non_answers = {
            row: NonAnswer(str(each.cause)) for row, each in enumerate(outcomes) if each.cause not in ignored
        }
        return Prediction(scores, names, None if self.judge else decisions, non_answers)

    def _matched(self, reply: Reply, text: str | None) -> Outcome:
        if reply.ending == "refusal" or not text:
            return _without_answer(reply, text)
        mentions = list(self._pattern.finditer(text))
        named = [self._by_length[(match.lastindex or 1) - 1] for match in mentions]
        is_alone = len(set(named)) == 1
        if named and mentions[0].start() <= _OPENING.match(text).end():  # type: ignore[union-attr]
            if _ENDS_A_CLAUSE.match(text, mentions[0].end()) or (is_alone and len(named[0]) > 1):
                return Outcome(named[0])
        # An answer later in the reply counts only if nothing in a finished reply could contradict it.
        elif is_alone and reply.ending == "stop" and not _REFUSAL.match(text):
            last = mentions[-1]
            if _ENDS_A_CLAUSE.match(text, last.end()) and not _NEGATED.search(text[: last.start()][-80:]):
                return Outcome(named[0])
        return _without_answer(reply, text)

    def _judged(
        self, judge: Judge, replies: Sequence[Reply], texts: Sequence[str | None], scores: Floats
    ) -> list[Outcome]:
        """Fill in `scores`. A refusal or an empty reply scores 0 if the judge cannot score it."""
        outcomes = list(map(_without_answer, replies, texts))
        is_plain = [outcome.name == UNPARSEABLE and text for outcome, text in zip(outcomes, texts, strict=True)]
        judge.results([reply.text for reply, plain in zip(replies, is_plain, strict=True) if plain])  # In batches.
        for row, reply in enumerate(replies):
            try:
                (result,) = judge.results([reply.text])
            except InputError:
                result = None
            if result is not None and result == result:
                scores[row] = _as_number(result, reply.text)
                if is_plain[row]:
                    outcomes[row] = Outcome(None, "length" if reply.ending == "length" else None)
        return outcomes

    def _probabilities(self, reply: Reply, answer: str) -> Floats | None:
        """Return the answers' relative probabilities, if the reply starts with a token that tells them apart."""
        token = next((token for token in reply.tokens if any(map(str.isalnum, token.text))), None)
        if token is None or len(token.alternatives) < 2 or self._begun_by(token.text) != [answer]:
            return None
        totals = dict.fromkeys(self.answers, 0.0)
        for text, log_probability in token.alternatives:
            if len(begun := self._begun_by(text)) == 1:
                totals[begun[0]] += math.exp(min(log_probability, 0))
        total = sum(totals.values())
        # Some servers fill the field with zeros, which would be probabilities of 1.
        return np.array(list(totals.values())) / total if totals[answer] and total < 1.01 else None

    def _begun_by(self, token: str) -> list[str]:
        start = fold(token).lstrip("*\"'`([▁ġ")
        return [answer for answer in self.answers if start and fold(answer).startswith(start)]


def _after_reasoning(text: str) -> str | None:
    """Return the text after any reasoning, or None if the reasoning never ends."""
    rest = re.split(REASONING_END, text, flags=re.IGNORECASE)[-1]
    return None if re.search(REASONING_START, rest, re.IGNORECASE) else rest.strip()


def _without_answer(reply: Reply, text: str | None) -> Outcome:
    """A refusal or an empty reply is a real outcome. Any other reply may hold an answer that was missed."""
    if reply.ending == "refusal" or (text and _REFUSAL.match(text)):
        return Outcome(REFUSAL)
    if reply.ending == "length" or text is None:
        return Outcome(UNPARSEABLE, "length")
    return Outcome(UNPARSEABLE, "unparseable") if text else Outcome(EMPTY)
