"""A text classifier as the judge of generated replies."""

from pathlib import Path
from typing import Any

import torch

from claimcard.core.errors import InputError, listing
from claimcard.data.columns import fold
from claimcard.network import huggingface, loading

BATCH_SIZE = 16


class ClassifierJudge:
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
