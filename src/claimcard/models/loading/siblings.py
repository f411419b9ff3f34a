"""How a further checkpoint is called: like the first model, but with what was saved beside its own weights."""

from dataclasses import replace
from typing import Any

from claimcard.core.errors import InputError
from claimcard.models.huggingface import has_companion, origins_of, vocabulary_size
from claimcard.models.interface import Interface, is_processor


def interface_of_sibling(first: Interface, other: Interface, name: str) -> Interface:
    """The first model's settings around the other's module.

    `other` has a tokenizer or a preprocess only if a function gave it one. `name` is the checkpoint's, for messages.
    """
    sibling = replace(first, module=other.module, lender=first.module if first.lender is None else first.lender)
    # A copy of the first model keeps the first one's settings, which the user may have chosen over the saved ones.
    is_copy = origins_of(other.module) == origins_of(first.module)

    kind = _companion_kind(first.preprocess)
    if other.preprocess is not None:
        sibling.preprocess = other.preprocess
    elif kind and not is_copy and has_companion(other.module, kind):
        sibling.preprocess = sibling.load_companion(kind)

    if other.tokenizer is not None:
        sibling.tokenizer = other.tokenizer
    elif not is_copy and has_companion(other.module, "tokenizer"):
        sibling.tokenizer = None  # Its own is loaded when it is first needed.
    else:
        _check_vocabulary_sizes(first, other, name)
    _check_answer_ids(first, sibling, name)
    return sibling


def _companion_kind(preprocess: Any) -> str | None:
    """Which of a model's companions this is. None for a function of the user's own, which serves every checkpoint."""
    if is_processor(preprocess):
        return "processor"
    return (
        "image processor" if hasattr(preprocess, "image_processor_type") or hasattr(preprocess, "do_resize") else None
    )


def _check_vocabulary_sizes(first: Interface, other: Interface, name: str) -> None:
    first_size = vocabulary_size(first.module)
    other_size = vocabulary_size(other.module)
    differ = first_size and other_size and first_size != other_size
    if differ and (first.tokenizer is not None or has_companion(first.module, "tokenizer")):
        raise InputError(
            f"The checkpoint {name!r} has no tokenizer, and the first model's does not fit: it has {other_size} "
            f"tokens, and the first model {first_size}. Save its tokenizer with it, or pass Subject(module, tokenizer)."
        )


def _check_answer_ids(first: Interface, sibling: Interface, name: str) -> None:
    """An answer that is given as a token id must be the same token for both models."""
    ids = [answer for answer in first.answers if isinstance(answer, int)]
    if not ids or first.tokenizer is None or sibling.tokenizer is first.tokenizer:
        return
    if sibling.load_tokenizer().convert_ids_to_tokens(ids) != first.tokenizer.convert_ids_to_tokens(ids):
        raise InputError(
            f"The answers {ids} are other tokens for the checkpoint {name!r}, which has its own tokenizer. "
            "Give the answers as texts."
        )
