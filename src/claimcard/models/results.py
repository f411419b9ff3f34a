"""Finding the scores in what a model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from claimcard.core.errors import InputError, listing
from claimcard.models.huggingface import is_stock


class _LogitsFirst(tuple[Any, ...]):
    """What a model from transformers returns with `return_dict=False`: a loss perhaps, the logits, and then extras."""


def marked(module: nn.Module, result: Any) -> Any:
    """The module's result. A tuple is marked if one of transformers' own models made it, since its order is known."""
    if type(result) is tuple and is_stock(module):
        return _LogitsFirst(result)
    return result


def logits_of(result: Any) -> Tensor:
    """The tensor of scores in a model's result. A result with several that could be the scores is refused."""
    place = "result"
    if isinstance(result, Mapping) and "logits" in result:
        place = "result['logits']"
        result = result["logits"]
    elif isinstance(result, Mapping) and (len(result) > 1 or "last_hidden_state" in result):
        raise InputError(
            f"The model returns {listing(result)} and no logits. Load it with its task head, "
            "or pass Subject(module, score=function) to say what to measure."
        )
    elif hasattr(result, "logits"):
        place = "result.logits"
        result = result.logits
    if isinstance(result, Tensor):
        return result

    tensors = _tensors_in(result, place)
    if not tensors:
        raise InputError(f"The model returns a {type(result).__name__}. Pass Subject(module, score=function).")
    # Scores are neither integers, such as predicted classes, nor one number for the whole batch, such as a loss.
    tensors = {place: tensor for place, tensor in tensors.items() if tensor.is_floating_point()} or tensors
    tensors = {place: tensor for place, tensor in tensors.items() if tensor.ndim > 0} or tensors
    first = next(iter(tensors.values()))
    choices = [place for place, tensor in tensors.items() if tensor is first or _could_be_scores(tensor, first)]
    if len({id(tensors[place]) for place in choices}) > 1 and not isinstance(result, _LogitsFirst):
        shown = ", ".join(f"{place} of shape {list(tensors[place].shape)}" for place in choices[:8])
        raise InputError(
            f"The model returns several tensors that could be its scores: {shown}. Say which to measure, "
            f"as in Subject(module, score=lambda result: {choices[-1]})."
        )
    return first


def _tensors_in(value: Any, place: str) -> dict[str, Tensor]:
    """Each tensor in nested tuples, lists and dicts, keyed by the Python expression that picks it."""
    if isinstance(value, Tensor):
        return {place: value}
    parts: dict[str, Any] = {}
    if isinstance(value, Mapping):
        parts = {f"{place}[{key!r}]": part for key, part in value.items()}
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        parts = {f"{place}.{name}": part for name, part in zip(value._fields, value, strict=True)}
    elif isinstance(value, tuple | list):
        parts = {f"{place}[{index}]": part for index, part in enumerate(value)}
    found: dict[str, Tensor] = {}
    for inner_place, part in parts.items():
        found |= _tensors_in(part, inner_place)
    return found


def _could_be_scores(other: Tensor, first: Tensor) -> bool:
    """Whether a further tensor has the shape of scores. Caches, attention weights and feature maps have not."""
    if other.shape[:1] != first.shape[:1]:
        return False
    one_vector_per_example = all(size == 1 for size in other.shape[2:])
    one_vector_per_token = other.ndim == first.ndim == 3 and other.shape[1] == first.shape[1]
    return one_vector_per_example or one_vector_per_token or other.shape == first.shape
