"""Calling a model on a batch, extracting scores from its result, and reporting failed forward or backward passes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError, first_line, listing
from claimcard.core.user_code import out_of_memory, user_code_errors
from claimcard.network.devices import upload
from claimcard.network.huggingface import has_stock_forward

BACKWARD_BATCH_SIZE = 8  # The batch size of a backward pass.


class StopPass(BaseException):
    """Ends a pass early. It is a `BaseException`, so that a model's own `except Exception` does not catch it."""


class _LogitsFirst(tuple[Any, ...]):
    """The result of a transformers model with `return_dict=False`: an optional loss, the logits, and then extras."""


def tag_tuple_result(module: nn.Module, result: Any) -> Any:
    """Tag a tuple returned by a stock transformers model, whose order is known. Other results are unchanged."""
    if type(result) is tuple and has_stock_forward(module):
        return _LogitsFirst(result)
    return result


def extract_logits(result: Any) -> Tensor:
    """Extract the scores from a model's result. Raise an error if several tensors could be the scores."""
    expression = "result"
    if isinstance(result, Mapping) and "logits" in result:
        expression = "result['logits']"
        result = result["logits"]
    elif isinstance(result, Mapping) and (len(result) > 1 or "last_hidden_state" in result):
        raise InputError(
            f"The model returns {listing(result)} and no logits. Load it with its task head, "
            "or pass Subject(module, score=function) to specify what to measure."
        )
    elif hasattr(result, "logits"):
        expression = "result.logits"
        result = result.logits
    if isinstance(result, Tensor):
        return result

    tensors = _tensors_in(result, expression)
    if not tensors:
        raise InputError(f"The model returns a {type(result).__name__}. Pass Subject(module, score=function).")
    # Skip integer tensors, such as predicted classes, and scalars, such as a loss.
    tensors = {expression: tensor for expression, tensor in tensors.items() if tensor.is_floating_point()} or tensors
    tensors = {expression: tensor for expression, tensor in tensors.items() if tensor.ndim > 0} or tensors
    first = next(iter(tensors.values()))
    choices = [
        expression for expression, tensor in tensors.items() if tensor is first or _could_be_scores(tensor, first)
    ]
    if len({id(tensors[expression]) for expression in choices}) > 1 and not isinstance(result, _LogitsFirst):
        shown = ", ".join(f"{expression} of shape {list(tensors[expression].shape)}" for expression in choices[:8])
        raise InputError(
            f"The model returns several tensors that could be its scores: {shown}. Select one, "
            f"as in Subject(module, score=lambda result: {choices[-1]})."
        )
    return first


def _tensors_in(value: Any, expression: str) -> dict[str, Tensor]:
    """Return the tensors in nested tuples, lists and dicts, keyed by the Python expression that selects each."""
    if isinstance(value, Tensor):
        return {expression: value}
    parts: dict[str, Any] = {}
    if isinstance(value, Mapping):
        parts = {f"{expression}[{key!r}]": part for key, part in value.items()}
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        parts = {f"{expression}.{name}": part for name, part in zip(value._fields, value, strict=True)}
    elif isinstance(value, tuple | list):
        parts = {f"{expression}[{index}]": part for index, part in enumerate(value)}
    tensors: dict[str, Tensor] = {}
    for inner_expression, part in parts.items():
        tensors |= _tensors_in(part, inner_expression)
    return tensors


def _could_be_scores(other: Tensor, first: Tensor) -> bool:
    """Whether another tensor is shaped like scores, unlike caches, attention weights and feature maps."""
    if other.shape[:1] != first.shape[:1]:
        return False
    one_vector_per_example = all(size == 1 for size in other.shape[2:])
    one_vector_per_token = other.ndim == first.ndim == 3 and other.shape[1] == first.shape[1]
    return one_vector_per_example or one_vector_per_token or other.shape == first.shape


@dataclass(frozen=True, eq=False)
class Call:
    """One forward pass over a batch.

    Attributes:
        tokens: The length of the input sequence, if the inputs are tokens.
        answers: `[rows, k]`: the tokens to score, one per answer. If any answer has several tokens, each answer gets
            its own pass. This then holds that answer's tokens, padded with −1, and all but the last are appended to the
            text.
        read_at: For a language model, the position that predicts an answer's first token, counted from the end.
        read_at_per_row: A per-row alternative to `read_at`, for batches that the user's `preprocess` has padded.
        by_log_probability: Whether the score is the log-probability instead of the logit, as multi-token answers need.
        head: A language model's unembedding, if it should receive only the scored positions.
    """

    size: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    tokens: int | None = None
    answers: Indices | None = None
    read_at: int | None = None
    read_at_per_row: Indices | None = None
    by_log_probability: bool = False
    head: nn.Module | None = None

    def forward(self, module: nn.Module) -> Any:
        """Run the model on a copy of the arguments, in case it modifies them in place."""
        args, kwargs = map_tensors(torch.clone, (self.args, self.kwargs))
        with wrap_model_errors(), ExitStack() as hooks:
            if self.head is not None:
                hooks.enter_context(self.head.register_forward_pre_hook(self._keep_scored_positions, prepend=True))
            return tag_tuple_result(module, module(*args, **kwargs))

    def _keep_scored_positions(self, head: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        return args[0][:, self.read_at :]

    def scores(self, result: Any, score: Callable[[Any], Tensor] | None) -> Tensor:
        """Extract the scores from a result, as `[size, outputs]` in at least float32 precision."""
        if score:
            with user_code_errors("score failed", "It is called with the model's result."):
                values = score(result)
        elif isinstance(result, Mapping) and "logits_per_image" in result:
            values = result["logits_per_image"].diagonal() if self.tokens else result["logits_per_image"]
        else:
            values = extract_logits(result)
        if not isinstance(values, Tensor):
            raise InputError(f"score returned a {type(values).__name__}. Return a tensor, [examples, outputs].")
        if not score and self._is_sequence_output(values):
            values = self._answer_scores(values)
        elif not score and self.answers is not None:
            values = self._gather_answers(values.reshape(self.size, -1))
        rows_first = values.shape[:1] == (self.size,) and sum(size > 1 for size in values.shape[1:]) <= 1
        if not (rows_first or (self.size == 1 and values.ndim <= 1)):
            raise InputError(
                f"For {self.size} inputs the model returned {list(values.shape)} instead of [examples, outputs]. "
                "For a language model, name the answers. Otherwise pass Subject(module, score=function)."
            )
        return values.reshape(self.size, -1).to(torch.promote_types(values.dtype, torch.float32))

    def repeated(self, copies: int) -> "Call":
        """Return the call that scores a pass over `copies` concatenated copies of this batch."""
        return self.take(np.tile(np.arange(self.size), copies))

    def take(self, rows: Indices) -> "Call":
        """Return the call that scores a pass over these rows of the batch. Its arguments are unchanged."""
        answers = None if self.answers is None else self.answers[rows]
        read_at_per_row = None if self.read_at_per_row is None else self.read_at_per_row[rows]
        return replace(self, size=len(rows), answers=answers, read_at_per_row=read_at_per_row)

    @property
    def tails(self) -> Indices:
        """`[size, tokens]`: the answer's tokens that follow each text."""
        if self.answers is None or not self.by_log_probability:
            return np.zeros((self.size, 0), dtype=np.intp)
        return answer_tails(self.answers)

    def answer_probabilities(self, result: Any) -> tuple[Tensor, Tensor] | None:
        """Return the probability of each answer's least likely token, and the top token at that step.

        Both are `[size, answers]`. Tokens are considered one at a time, because a long answer is improbable as a whole
        even if the model would generate it. Returns None unless this pass scores a language model's answers.
        """
        if self.answers is None:
            return None
        logits = extract_logits(result)
        if self._is_sequence_output(logits):
            logits = self._step_logits(logits)
        elif self.read_at is None:
            return None
        steps = logits.reshape(self.size, -1, logits.shape[-1]).float().softmax(-1)  # [size, steps, vocabulary]
        ids = self._answer_ids(steps)
        if not self.by_log_probability:
            return steps[:, 0].gather(1, ids), steps[:, :1].argmax(-1).expand_as(ids)
        per_token = steps.gather(2, ids.clamp_min(0)[..., None])[..., 0]
        lowest, step = torch.where(ids >= 0, per_token, 1).min(1, keepdim=True)
        return lowest, steps.argmax(-1).gather(1, step)

    def _is_sequence_output(self, logits: Tensor) -> bool:
        if logits.ndim != 3:
            return False
        return self.read_at is not None or (self.read_at_per_row is not None and min(logits.shape[1:]) > 1)

    def _step_logits(self, logits: Tensor) -> Tensor:
        """Return the logits that predict an answer's tokens, `[size, steps, vocabulary]`."""
        if self.read_at is None:
            return logits[torch.arange(self.size), torch.as_tensor(self.read_at_per_row)][:, None]
        return logits[:, self.read_at :] if self.by_log_probability else logits[:, self.read_at][:, None]

    def _answer_scores(self, logits: Tensor) -> Tensor:
        steps = self._step_logits(logits)
        if self.answers is None:
            return steps[:, 0]
        if not self.by_log_probability:
            return self._gather_answers(steps[:, 0])
        ids = self._answer_ids(logits)
        steps = steps.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)
        per_token = steps.gather(2, ids.clamp_min(0)[..., None])[..., 0]  # [size, tokens]
        return torch.where(ids >= 0, per_token, 0).sum(1)

    def _gather_answers(self, logits: Tensor) -> Tensor:
        """Select the answers' logits, `[size, answers]`, from `[size, vocabulary]`."""
        return logits.gather(1, self._answer_ids(logits))

    def _answer_ids(self, logits: Tensor) -> Tensor:
        assert self.answers is not None
        check_answers(self.answers, logits.shape[-1])
        return upload(self.answers, logits.device)


def answer_tails(answers: Indices) -> Indices:
    """Return all but the last token of each padded answer. Padding is never scored, so any token can replace it."""
    return np.where(answers < 0, answers[:, :1], answers)[:, :-1]


def check_answers(tokens: Indices, outputs: int) -> None:
    if tokens.max() >= outputs:
        raise InputError(
            f"An answer is token {tokens.max()}, and the model has only {outputs} outputs. Answers are for language "
            "models, with an output for each token. For a classifier, leave out the answers (--answer)."
        )


def wrap_model_errors() -> AbstractContextManager[None]:
    """Report an exception in a forward pass as an error in the model or its inputs."""
    return user_code_errors(
        "The model failed on these inputs",
        "Check that every input has the kind, size and dtype that the model accepts in a batch, or pass "
        "Subject(module, preprocess=function).",
    )


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Apply a function to the tensors in nested tuples, lists and dicts."""
    return tree_map_only(Tensor, function, value)


class NoGradientError(InputError):
    """The model cannot be differentiated: it is quantised, uses in-place operations, or does not use the site."""


@contextmanager
def wrap_backward_errors(remedy: str) -> Iterator[None]:
    """Report an exception in a backward pass, distinguishing a lack of memory from a missing gradient."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if out_of_memory(error):
            raise InputError(
                "The backward pass ran out of memory. Use shorter or smaller inputs, --dtype bf16, or a larger device."
            ) from error
        if isinstance(error, InputError):
            raise
        raise NoGradientError(
            f"No gradient reaches this site from the output ({first_line(error)}). {remedy}"
        ) from error
