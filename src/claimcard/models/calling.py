"""How a model is called on some rows, and how its scores are read from what it returns."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from claimcard.core.errors import InputError, ModelError, first_line, listing
from claimcard.core.layout import first_tensor
from claimcard.models.huggingface import load_companion, pretrained_part
from claimcard.models.tokens import Ids


@dataclass
class Interface:
    """A model, and what it takes to call it. `Subject` documents the fields."""

    module: nn.Module
    tokenizer: Any = None
    preprocess: Callable[[Any], Any] | None = None
    answers: tuple[str | int, ...] = ()
    score: Callable[[Any], Tensor] | None = None
    chat: bool = False
    batch_size: int | None = None
    engine: str = "auto"
    memory: float | None = None
    cache: str | PathLike[str] | None = None
    trust_remote_code: bool = False

    def reads_text(self) -> bool:
        return any(way is not None for way in (self.tokenizer, self.preprocess, pretrained_part(self.module)))

    def load_tokenizer(self) -> Any:
        if self.tokenizer is None:
            self.tokenizer = getattr(self.preprocess, "tokenizer", None)
        if self.tokenizer is None:
            self.tokenizer = load_companion(self.module, "tokenizer", self.trust_remote_code)
        return self.tokenizer


@dataclass(frozen=True, eq=False)
class Call:
    """One forward pass over a batch.

    Attributes:
        tokens: The length of the token sequence that is fed, if the inputs are tokens.
        answers: The answers that this pass scores. If one has several tokens it is alone, and all but its last have
            been appended to the text.
        read_at: For a language model, the position that predicts an answer's first token, counted from the end.
        whole: Whether to score by log-probability, as answers of several tokens need, in place of the logit.
    """

    size: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    tokens: int | None = None
    answers: tuple[Ids, ...] = ()
    read_at: int | None = None
    whole: bool = False

    def forward(self, module: nn.Module) -> Any:
        """Run the model on a copy of the arguments, which it is free to overwrite."""
        return module(*map_tensors(torch.clone, self.args), **map_tensors(torch.clone, self.kwargs))

    def scores(self, result: Any, score: Callable[[Any], Tensor] | None) -> Tensor:
        """`[size, outputs]`, in float32 or better."""
        if score:
            try:
                values = score(result)
            except Exception as error:
                if out_of_memory(error):
                    raise
                raise ModelError(f"score failed ({first_line(error)}). It is given what the model returns.") from error
        elif isinstance(result, Mapping) and "logits_per_image" in result:
            values = result["logits_per_image"].diagonal() if self.tokens else result["logits_per_image"]
        else:
            values = logits_of(result)
        if not isinstance(values, Tensor):
            raise InputError(f"score returned a {type(values).__name__}. Return a tensor, [examples, outputs].")
        if not score and self.read_at is not None and values.ndim == 3:
            values = self._answers(values)
        elif not score and self.answers:
            values = values.reshape(self.size, -1)[:, [ids[0] for ids in self.answers]]
        rows_first = values.shape[:1] == (self.size,) and sum(size > 1 for size in values.shape[1:]) <= 1
        if not (rows_first or (self.size == 1 and values.ndim <= 1)):
            raise InputError(
                f"For {self.size} inputs the model returned {list(values.shape)}, and not [examples, outputs]. "
                "For a language model, name the answers. Otherwise pass Subject(module, score=function)."
            )
        return values.reshape(self.size, -1).to(torch.promote_types(values.dtype, torch.float32))

    def _answers(self, logits: Tensor) -> Tensor:
        assert self.read_at is not None
        if self.whole:
            (ids,) = self.answers
            steps = logits[:, self.read_at :].to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
            return steps[:, range(len(ids)), ids].sum(1)
        at = logits[:, self.read_at]
        return at[:, [ids[0] for ids in self.answers]] if self.answers else at


def out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "not enough memory", "can't allocate memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(part in str(error).lower() for part in words)


@contextmanager
def blamed_on_the_model() -> Iterator[None]:
    """For unedited passes, where a failure comes from the model or its inputs."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or out_of_memory(error):
            raise
        raise ModelError(
            f"The model failed on these inputs ({first_line(error)}). Check that all have the kind, size and "
            "type that it takes, in batches, or pass Subject(module, preprocess=function)."
        ) from error


def logits_of(result: Any) -> Tensor:
    """The tensor of scores in a model's result."""
    if isinstance(result, Mapping) and "logits" in result:
        return result["logits"]
    if isinstance(result, Mapping) and (len(result) > 1 or "last_hidden_state" in result):
        raise InputError(
            f"The model returns {listing(result)} and no logits. Load it with its task head, "
            "or pass Subject(module, score=function) to say what to measure."
        )
    values = first_tensor(getattr(result, "logits", result))
    if values is None:
        raise InputError(f"The model returns a {type(result).__name__}. Pass Subject(module, score=function).")
    return values


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply a function to the tensors in nested tuples, lists and dicts."""
    return tree_map_only(Tensor, function, value)
