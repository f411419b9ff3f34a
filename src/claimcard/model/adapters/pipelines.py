"""The adapters for transformers pipelines and sentence-transformers CrossEncoders, which prepare their own inputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from claimcard.core.arrays import Flags
from claimcard.data.images import open_image
from claimcard.model.adapters.base import Adapter
from claimcard.model.scores import Scores, inferred_kind, scores_of

CLASSIFIERS = ("TextClassificationPipeline", "ImageClassificationPipeline")


class PipelineAdapter(Adapter):
    """A classification pipeline, with its own truncation and activation. Its classes keep the model's order."""

    method = "calls of the pipeline"
    scores_are_final = True
    accepts_tables = False

    def __init__(self, model: Any, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(model)
        self.truncates = model.tokenizer is not None
        self._options = dict(options or {})

    def truncating(self, length: int | None) -> Adapter:
        return PipelineAdapter(self.model, {"truncation": True, "max_length": length}) if length else self

    def truncated_rows(self, texts: Sequence[Any]) -> int:
        options = self.model._preprocess_params | self._options
        if not (self.truncates and options.get("truncation")):
            return 0
        tokenizer = self.model.tokenizer
        return _count_longer_than(options.get("max_length") or tokenizer.model_max_length, tokenizer, texts)

    @property
    def name(self) -> str:
        return self.model.model.name_or_path.rpartition("/")[2] or super().name

    @property
    def _classes(self) -> list[str]:
        return [label for _, label in sorted(self.model.model.config.id2label.items())]

    def call(self, batch: Any) -> Any:
        if self.model.tokenizer is None:
            return self.model(list(map(open_image, batch)), top_k=len(self._classes))
        texts = [{"text": item[0], "text_pair": item[1]} if isinstance(item, tuple) else item for item in batch]
        return self.model(texts, top_k=None, **self._options)

    def scores(self, result: Any, rows: int) -> Scores:
        by_label = [{entry["label"]: entry["score"] for entry in row} for row in result]
        values = [[row[label] for label in self._classes] for row in by_label]
        return scores_of(np.array(values), rows)._replace(names=self._classes)

    @property
    def _activation(self) -> str:
        """The activation that the pipeline applies to the logits, chosen by the same rule as in transformers."""
        config = self.model.model.config
        configured = self.model._postprocess_params.get("function_to_apply") or getattr(
            config, "function_to_apply", None
        )
        if configured:
            return str(getattr(configured, "value", configured)).lower()
        if config.problem_type == "regression":
            return "none"
        return "sigmoid" if config.problem_type == "multi_label_classification" or config.num_labels == 1 else "softmax"

    def kind(self, scores: Scores, decisions: Flags | None) -> str:
        is_single = scores.values.shape[1] == 1
        problem = self.model.model.config.problem_type
        if self._activation == "none":
            if is_single or problem == "regression":
                return "value"
            return "multilabel" if problem == "multi_label_classification" else "logits"
        if is_single or self._activation == "softmax":
            return "probabilities"
        # After a sigmoid, the classes are still mutually exclusive if only the highest is returned.
        returns_one = self.model._postprocess_params.get("top_k", 1 if self.truncates else 5) == 1
        return "logits" if returns_one and problem != "multi_label_classification" else "multilabel"

    @property
    def scale(self) -> str:
        return "the pipeline's scores" + ("" if self._activation == "none" else f", after its {self._activation}")


class CrossEncoderAdapter(Adapter):
    """Scores are those of `CrossEncoder.predict`, after its activation."""

    method = "predict"
    scores_are_final = True
    accepts_tables = False

    def truncated_rows(self, texts: Sequence[Any]) -> int:
        return _count_longer_than(self.model.tokenizer.model_max_length, self.model.tokenizer, texts)

    def call(self, batch: Any) -> Any:
        was_training = [part for part in self.model.modules() if part.training]
        try:
            return self.model.predict(batch, show_progress_bar=False)
        finally:
            for part in was_training:  # `predict` calls `eval`, so restore training mode.
                part.training = True

    def scores(self, result: Any, rows: int) -> Scores:
        scores = scores_of(result, rows)
        names = [label for _, label in sorted(self.model.config.id2label.items())]
        return scores._replace(names=names if len(names) > 1 else None)

    @property
    def _activation(self) -> str:
        return type(self.model.activation_fn).__name__

    def kind(self, scores: Scores, decisions: Flags | None) -> str:
        if scores.values.shape[1] == 1:
            return "probabilities" if self._activation == "Sigmoid" else "value"
        return {"Identity": "logits", "Sigmoid": "multilabel"}.get(self._activation) or inferred_kind(scores)

    @property
    def scale(self) -> str:
        return f"CrossEncoder.predict, with its {self._activation} activation"


def _count_longer_than(length: int, tokenizer: Any, texts: Sequence[Any]) -> int:
    with settings_restored(tokenizer):
        encoded = (tokenizer(*(item if isinstance(item, tuple) else [item]), verbose=False) for item in texts)
        return sum(len(encoding["input_ids"]) > length for encoding in encoded)


def pipeline_adapter(model: Any) -> Adapter | None:
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(model).__mro__}
    if ("sentence_transformers", "CrossEncoder") in kinds:
        return CrossEncoderAdapter(model)
    if any(("transformers", name) in kinds for name in CLASSIFIERS):
        return PipelineAdapter(model)
    return Adapter(model) if ("transformers", "Pipeline") in kinds else None


@contextmanager
def settings_restored(tokenizer: Any) -> Iterator[None]:
    """Restore a fast tokenizer's truncation and padding, which a call overwrites and `save_pretrained` would save."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        yield
        return
    truncation, padding = backend.truncation, backend.padding
    try:
        yield
    finally:
        backend.enable_truncation(**truncation) if truncation else backend.no_truncation()
        backend.enable_padding(**padding) if padding else backend.no_padding()
