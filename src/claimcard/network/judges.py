"""Scoring written replies, by the user's function or by a text classifier."""

import math
import sys
from collections.abc import Callable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from claimcard.core.constants import names_a_function
from claimcard.core.errors import InputError, listing
from claimcard.core.user_code import blamed_on_the_user, load_function
from claimcard.data.columns import fold
from claimcard.network import huggingface

REPLIES_AT_ONCE = 16
LARGEST: Any = sys.float_info.max


class Judge:
    """Scores each different reply once, so that equal replies get equal scores whatever the judge.

    Attributes:
        name: What a card calls it.
    """

    def __init__(self, judge: Callable[[str], Any] | str) -> None:
        self._scores: dict[str, float] = {}
        self._classifier = None
        self._score: Callable[[list[str]], list[Any]]
        if isinstance(judge, str) and not names_a_function(judge):
            self._score = self._classifier = _Classifier(judge)
            self.name = self._classifier.name
            return
        function = load_function(judge) if isinstance(judge, str) else judge
        self._score = lambda replies: list(map(function, replies))
        self.name = getattr(function, "__name__", type(function).__name__).strip("<>")

    def __call__(self, replies: Sequence[str]) -> list[float]:
        new = [reply for reply in dict.fromkeys(replies) if reply not in self._scores]
        with blamed_on_the_user("The judge failed", "It is given one reply, which may be empty, as a text."):
            scores = self._score(new) if new else []
        for reply, score in zip(new, scores, strict=True):
            self._scores[reply] = _as_number(score, reply)
        return [self._scores[reply] for reply in replies]

    def truncates(self, reply: str) -> bool:
        """Whether the reply is longer than a classifier takes, so that only part of it is scored."""
        return self._classifier is not None and self._classifier.truncates(reply)


def _as_number(score: Any, reply: str) -> float:
    if isinstance(score, torch.Tensor | np.ndarray | np.generic) and math.prod(score.shape) == 1:
        score = score.item()
    if not (isinstance(score, Real) and -LARGEST <= score <= LARGEST):
        raise InputError(
            f"The judge gave {score!r:.40} for the reply {reply[:60]!r}. Return one finite number for every reply."
        )
    return float(score)


class _Classifier:
    """The probability of one class, from `name:LABEL`. Of two classes, the second needs no label."""

    def __init__(self, given: str) -> None:
        name, _, label = given.rpartition(":")
        if not name or Path(given).is_dir():
            name, label = given, ""
        self._classify = _pipeline(name)
        self._limit = huggingface.longest_text(self._classify.model, self._classify.tokenizer)
        classes = [str(title) for _, title in sorted(self._classify.model.config.id2label.items())]
        if label:
            chosen = [title for title in classes if fold(title) == fold(label)]
        else:
            chosen = classes[-1:] if len(classes) <= 2 else []
        if len(chosen) != 1:
            raise InputError(
                f"Say which of the judge's classes to score, as in '{name}:{classes[-1]}': {listing(classes)}."
            )
        self._label = chosen[0]
        self.name = f"{Path(name).name} ({self._label})"

    def __call__(self, replies: list[str]) -> list[Any]:
        size = REPLIES_AT_ONCE if self._classify.tokenizer.pad_token else 1
        truncation = {"truncation": True, "max_length": self._limit} if self._limit else {}
        results = self._classify(replies, top_k=None, batch_size=size, **truncation)
        return [next(each["score"] for each in result if each["label"] == self._label) for result in results]

    def truncates(self, reply: str) -> bool:
        return self._limit is not None and len(self._classify.tokenizer.encode(reply, verbose=False)) > self._limit


def _pipeline(name: str) -> Any:
    import transformers

    module: Any = huggingface.load_model(name, torch.float32, None, trust_remote_code=False)
    if not huggingface.is_classifier(module) or "input_ids" not in huggingface.parameters_of(module):
        raise InputError(f"The judge {name!r} is no text classifier. Name one, or pass a function of the reply.")
    tokenizer = huggingface.load_companion(module, "tokenizer")
    return transformers.pipeline("text-classification", module, tokenizer=tokenizer)
