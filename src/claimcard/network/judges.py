"""Scoring generated replies with the user's function or a text classifier."""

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
from claimcard.core.user_code import load_function, user_code_errors
from claimcard.data.columns import fold
from claimcard.network import huggingface, loading

BATCH_SIZE = 16
MAX_FLOAT: Any = sys.float_info.max


class Judge:
    """Scores each distinct reply once, so that equal replies get equal scores even from a random judge.

    Attributes:
        name: The judge's name on a card.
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
        with user_code_errors("The judge failed", "It is called with one reply as a string, which may be empty."):
            scores = self._score(new) if new else []
        for reply, score in zip(new, scores, strict=True):
            self._scores[reply] = _as_number(score, reply)
        return [self._scores[reply] for reply in replies]

    def truncates(self, reply: str) -> bool:
        """Whether the reply exceeds a classifier's maximum length, so that only part of it is scored."""
        return self._classifier is not None and self._classifier.truncates(reply)


def _as_number(score: Any, reply: str) -> float:
    if isinstance(score, torch.Tensor | np.ndarray | np.generic) and math.prod(score.shape) == 1:
        score = score.item()
    if not (isinstance(score, Real) and -MAX_FLOAT <= score <= MAX_FLOAT):
        raise InputError(
            f"The judge returned {score!r:.40} for the reply {reply[:60]!r}. Return one finite number for every reply."
        )
    return float(score)


class _Classifier:
    """Scores a reply by the probability of the class in `name:LABEL`. A binary model defaults to its second class."""

    def __init__(self, spec: str) -> None:
        name, _, label = spec.rpartition(":")
        if not name or Path(spec).is_dir():
            name, label = spec, ""
        self._classify = _load_pipeline(name)
        self._limit = huggingface.max_input_length(self._classify.model, self._classify.tokenizer)
        classes = [str(class_name) for _, class_name in sorted(self._classify.model.config.id2label.items())]
        if label:
            chosen = [class_name for class_name in classes if fold(class_name) == fold(label)]
        else:
            chosen = classes[-1:] if len(classes) <= 2 else []
        if len(chosen) != 1:
            raise InputError(
                f"Specify which of the judge's classes to score, as in '{name}:{classes[-1]}': {listing(classes)}."
            )
        self._label = chosen[0]
        self.name = f"{Path(name).name} ({self._label})"

    def __call__(self, replies: list[str]) -> list[Any]:
        size = BATCH_SIZE if self._classify.tokenizer.pad_token else 1
        truncation = {"truncation": True, "max_length": self._limit} if self._limit else {}
        results = self._classify(replies, top_k=None, batch_size=size, **truncation)
        return [next(entry["score"] for entry in result if entry["label"] == self._label) for result in results]

    def truncates(self, reply: str) -> bool:
        return self._limit is not None and len(self._classify.tokenizer.encode(reply, verbose=False)) > self._limit


def _load_pipeline(name: str) -> Any:
    import transformers

    module: Any = loading.load_model(name, torch.float32, None, trust_remote_code=False)
    if not huggingface.is_classifier(module) or "input_ids" not in huggingface.forward_parameters(module):
        raise InputError(f"The judge {name!r} is not a text classifier. Name one, or pass a function of the reply.")
    tokenizer = loading.load_companion(module, "tokenizer")
    return transformers.pipeline("text-classification", module, tokenizer=tokenizer)
