"""Loading a PyTorch network, and the settings of a `Subject` that depend on what the network is."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike, fspath
from typing import Any

import torch
from torch import nn

from claimcard.core.choices import names_a_function
from claimcard.core.errors import InputError, listing
from claimcard.models import huggingface
from claimcard.models.borrowing import is_placed, placement, unwrapped
from claimcard.models.devices import chosen_device, move
from claimcard.models.inputs.chat import checked_template_kwargs
from claimcard.models.interface import Interface
from claimcard.models.judging import Judge
from claimcard.models.loading.siblings import interface_of_sibling
from claimcard.models.precision import cast, dtype_named
from claimcard.models.running.generation import check_generates
from claimcard.models.subject import Subject, as_subject


def pretrained(
    source: str,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    revision: str | None,
    trust_remote_code: bool,
) -> nn.Module:
    """The model of a Hugging Face name or folder."""
    return huggingface.load_model(source, dtype_named(dtype), revision, trust_remote_code, chosen_device(device))


def place(module: nn.Module, device: str | torch.device | None, dtype: str | torch.dtype | None) -> None:
    """Cast and move a model that the user's function built."""
    if (precision := dtype_named(dtype)) is not None:
        cast(module, precision)
    move(module, device)


def set_up(given: Interface, judge: Any) -> Interface:
    """The interface around the unwrapped network, with its judge loaded. Refuses settings that do not fit it."""
    template_kwargs = checked_template_kwargs(given.chat_template_kwargs)
    interface = replace(given, module=unwrapped(given.module), chat_template_kwargs=template_kwargs)
    _check_takes_answers(interface.module, interface.answers)
    if judge is not None:
        check_generates(interface.module)
        interface.judge = judge if isinstance(judge, Judge) else Judge(judge)
    return interface


def name_of(module: nn.Module) -> str:
    return huggingface.source_of(module) or type(module).__name__


def assumed_output(interface: Interface) -> str | None:
    """The kind of output, where the user declared none."""
    if interface.judge is not None:
        return "value"
    if interface.answers:
        return "logits"
    # A configuration says nothing of what `score` returns.
    return None if interface.score else huggingface.declared_output(interface.module)


def is_pretrained(module: nn.Module) -> bool:
    return huggingface.pretrained_part(module) is not None


def companion(interface: Interface, what: str) -> Any:
    """The model's own tokenizer or processor. A further checkpoint that has none gets the first model's."""
    borrows = interface.lender is not None and not huggingface.has_companion(interface.module, what)
    owner = interface.lender if borrows else interface.module
    return huggingface.load_companion(owner, what, interface.trust_remote_code)


def sibling(first: Subject, model: nn.Module | str | PathLike[str]) -> Subject:
    """Another checkpoint, with the settings of `first`."""
    other = as_subject(model if isinstance(model, nn.Module) else _loaded_alike(first, fspath(model)))
    _check_takes_answers(other.module, first.answers)
    result = copy.copy(first)
    result.name = other.name
    result.interface = interface_of_sibling(first.interface, other.interface, other.name)
    return result


def _loaded_alike(first: Subject, source: str) -> Subject:
    """Load another model on the first one's devices, and in its dtype."""
    device, dtype = placement(first.module)
    is_spread = bool(getattr(first.module, "hf_device_map", None)) or is_placed(first.module)
    trusted = first.interface.trust_remote_code
    if not names_a_function(source):
        return Subject.load(source, device="auto" if is_spread else device, dtype=dtype, trust_remote_code=trusted)
    other = Subject.load(source, device="auto" if is_placed(first.module) else device, trust_remote_code=trusted)
    # A function may have given its layers several dtypes on purpose, which a needless cast would undo.
    if dtype is not None and placement(other.module)[1] != dtype:
        cast(other.module, dtype)
    return other


def _check_takes_answers(module: nn.Module, answers: Sequence[str | int]) -> None:
    """A classifier has no next token. Only one that reads no text can take numbers, which pick some of its classes."""
    if not answers or not huggingface.is_classifier(module):
        return
    config = huggingface.config_of(module)
    picks_classes = all(isinstance(answer, int) and 0 <= answer < config.num_labels for answer in answers)
    if picks_classes and "input_ids" not in huggingface.parameters_of(module):
        return
    raise InputError(
        f"This model is a classifier, whose outputs are its classes ({listing(config.id2label.values())}). Answers "
        "are the words that a language model might write next. Leave out the answers (--answer)."
    )
