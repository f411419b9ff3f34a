"""The PyTorch backend of `Subject`: loading and configuring a network, and computing its unedited outputs.

`model/runner.py` computes the outputs of black-box predictors.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from os import PathLike, fspath
from typing import Any

import numpy as np
import torch
from torch import nn

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.constants import names_a_function
from claimcard.core.errors import InputError, listing
from claimcard.data.rows import Rows
from claimcard.model.interface import Interface, OnWorkers, is_processor
from claimcard.model.outputs import OperatingPoint, Outputs, Prediction
from claimcard.model.protocol import DecisionMode, ModelFacts, OutputRunner
from claimcard.model.replies import Judge
from claimcard.model.subject import Subject, as_subject
from claimcard.network import huggingface, loading
from claimcard.network.anatomy import NetworkFacts, check_outcome_defined, network_outputs, output_names
from claimcard.network.devices import move_to_device, resolve_device
from claimcard.network.engine.capture import ScoreTable
from claimcard.network.engine.generation import check_generates
from claimcard.network.huggingface import origins_of, vocabulary_size
from claimcard.network.inputs.chat import validate_template_kwargs
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.inputs.tokens import Tokens
from claimcard.network.inputs.truncation import truncation_of
from claimcard.network.judges import ClassifierJudge
from claimcard.network.loading import has_companion
from claimcard.network.operations import capture, generate, open_session, run, sites
from claimcard.network.precision import cast, parse_dtype
from claimcard.network.runner import ModuleRunner
from claimcard.network.state_guard import evaluation_mode, has_fixed_placement, placement, unwrap_model
from claimcard.network.subspace import Subspace, subspace_from_bytes

# `Subject` and the other PyTorch-free layers reach these names through `core.optional.network_backend`.
__all__ = [
    "ClassifierJudge",
    "NetworkModel",
    "Subspace",
    "assumed_output",
    "capture",
    "companion",
    "connected",
    "first_pass",
    "generate",
    "is_pretrained",
    "name_of",
    "place",
    "pretrained",
    "run",
    "set_up",
    "sibling",
    "sites",
    "subspace_from_bytes",
    "tokens_of",
    "trial_outputs",
    "truncates",
]


@dataclass(frozen=True)
class NetworkModel:
    """A PyTorch module, plain or from Hugging Face."""

    subject: Subject
    decisions: DecisionMode

    def predict(self, rows: Rows) -> Prediction:
        subject = self.subject
        with open_session(subject, rows) as session:
            if (subject.answers or rows.has_answers) and not subject.interface.judge:
                # This pass also finds the rows where the answers have negligible probability.
                table = ScoreTable(1, len(rows))
                session.read((), rows.rows, table=table)
                scores = table.scores
            else:
                scores = session.run([()])
            session.needs_own_decisions = self.decisions != "skipped" and subject.output != "value"
            decisions = None
            with nullcontext() if self.decisions == "required" else suppress(InputError):
                decisions = session.own_decisions(rows.rows)
            return Prediction(to_floats(scores[0]), output_names(subject, rows), decisions, session.non_answers)


@contextmanager
def connected(
    subject: Subject, inputs: Rows, pair: Indices | None, fingerprint: str, workers: OnWorkers | None
) -> Iterator[tuple[OutputRunner, ModelFacts]]:
    """Open the network for an audit without sites. `fingerprint` identifies the examples."""
    with open_session(subject, inputs, pair) as session:
        yield ModuleRunner(session, fingerprint, workers), NetworkFacts(subject, session, ())


def first_pass(subject: Subject, inputs: Rows, point: OperatingPoint) -> tuple[Prediction, Outputs]:
    """Predict on the inputs of a screen or a repair, and describe the outputs."""
    if subject.interface.temperature:
        raise InputError(
            "Sampled replies differ by chance, which only an audit accounts for. Leave out the temperature."
        )
    if hasattr(subject.module, "lm_head"):
        check_outcome_defined(subject, inputs)
    first = NetworkModel(subject, "skipped" if point.is_given else "required").predict(inputs).checked()
    return first, network_outputs(subject, inputs, first, point)


def trial_outputs(interface: Interface, inputs: Rows, batch_size: int) -> Floats:
    """Score the inputs with plain, untraced forward passes, to check that the network accepts them."""
    with evaluation_mode(interface.module):
        encoded = Encoded(interface, inputs)
        starts = range(0, len(inputs), batch_size)
        calls = [encoded.calls(inputs.rows[start : start + batch_size])[0] for start in starts]
        scores = [call.scores(call.forward(interface.module), interface.score) for call in calls]
        return np.concatenate(list(map(to_floats, scores)))


def truncates(subject: Subject) -> bool:
    """Whether the user or the tokenizer's saved settings ask for truncation."""
    return truncation_of(subject.interface) is not None


def tokens_of(subject: Subject, inputs: Rows) -> list[Tokens]:
    """Return each input's tokens, or an empty list if claimcard cannot access them."""
    return Encoded(subject.interface, inputs).tokens or []


def _sibling_interface(first: Interface, other: Interface, name: str) -> Interface:
    """Apply the first model's settings to another checkpoint, preferring the checkpoint's own tokenizer or processor.

    `other` has a tokenizer or a preprocess only if the user's function supplied one. `name` identifies the checkpoint
    in error messages.
    """
    sibling = replace(
        first,
        module=other.module,
        fallback_module=first.module if first.fallback_module is None else first.fallback_module,
    )
    # A copy of the first model keeps its settings, because the user may have overridden the saved ones.
    is_copy = origins_of(other.module) == origins_of(first.module)

    kind = _companion_kind(first.preprocess)
    if other.preprocess is not None:
        sibling.preprocess = other.preprocess
    elif kind and not is_copy and has_companion(other.module, kind):
        sibling.preprocess = sibling.load_companion(kind)

    if other.tokenizer is not None:
        sibling.tokenizer = other.tokenizer
    elif not is_copy and has_companion(other.module, "tokenizer"):
        sibling.tokenizer = None  # The checkpoint's own tokenizer is loaded on first use.
    else:
        _check_vocabulary_sizes(first, other, name)
    _check_answer_ids(first, sibling, name)
    return sibling


def _companion_kind(preprocess: Any) -> str | None:
    """Return the kind of Hugging Face processor, or None for a user's function, which applies to every checkpoint."""
    if is_processor(preprocess):
        return "processor"
    return "image processor" if huggingface.is_image_processor(preprocess) else None


def _check_vocabulary_sizes(first: Interface, other: Interface, name: str) -> None:
    first_size = vocabulary_size(first.module)
    other_size = vocabulary_size(other.module)
    sizes_differ = first_size and other_size and first_size != other_size
    if sizes_differ and (first.tokenizer is not None or has_companion(first.module, "tokenizer")):
        raise InputError(
            f"The checkpoint {name!r} has no tokenizer, and the first model's does not fit: their vocabulary sizes are "
            f"{other_size} and {first_size}. Save a tokenizer with the checkpoint, or pass Subject(module, tokenizer)."
        )


def _check_answer_ids(first: Interface, sibling: Interface, name: str) -> None:
    """Check that answers given as token ids denote the same tokens in both models."""
    ids = [answer for answer in first.answers if isinstance(answer, int)]
    if not ids or first.tokenizer is None or sibling.tokenizer is first.tokenizer:
        return
    if sibling.load_tokenizer().convert_ids_to_tokens(ids) != first.tokenizer.convert_ids_to_tokens(ids):
        raise InputError(
            f"The answer ids {ids} denote other tokens in the checkpoint {name!r}, which has its own tokenizer. Give "
            "the answers as texts."
        )


def pretrained(
    source: str,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    revision: str | None,
    trust_remote_code: bool,
) -> nn.Module:
    """Load a model from a Hugging Face name or folder."""
    return loading.load_model(source, parse_dtype(dtype), revision, trust_remote_code, resolve_device(device))


def place(module: nn.Module, device: str | torch.device | None, dtype: str | torch.dtype | None) -> None:
    """Cast and move a model that the user's function built."""
    if (precision := parse_dtype(dtype)) is not None:
        cast(module, precision)
    move_to_device(module, device)


def set_up(settings: Interface, judge: Any) -> Interface:
    """Unwrap the network, load its judge and validate the settings. Return the updated interface."""
    template_kwargs = validate_template_kwargs(settings.chat_template_kwargs)
    interface = replace(settings, module=unwrap_model(settings.module), chat_template_kwargs=template_kwargs)
    _check_accepts_answers(interface.module, interface.answers)
    if judge is not None:
        check_generates(interface.module)
        interface.judge = judge if isinstance(judge, Judge) else Judge(judge)
    return interface


def name_of(module: nn.Module) -> str:
    return huggingface.source_of(module) or type(module).__name__


def assumed_output(interface: Interface) -> str | None:
    """Infer the output kind when the user has not declared one."""
    if interface.judge is not None:
        return "value"
    if interface.answers:
        return "logits"
    # The configuration does not describe what a custom `score` returns.
    return None if interface.score else huggingface.declared_output(interface.module)


def is_pretrained(module: nn.Module) -> bool:
    return huggingface.pretrained_part(module) is not None


def companion(interface: Interface, kind: str) -> Any:
    """Load the model's tokenizer or processor. A further checkpoint without one falls back on the first model's."""
    falls_back = interface.fallback_module is not None and not loading.has_companion(interface.module, kind)
    owner = interface.fallback_module if falls_back else interface.module
    return loading.load_companion(owner, kind, interface.trust_remote_code)


def sibling(first: Subject, model: nn.Module | str | PathLike[str]) -> Subject:
    """Return a subject for another checkpoint, with the settings of `first`."""
    other = as_subject(model if isinstance(model, nn.Module) else _load_like(first, fspath(model)))
    _check_accepts_answers(other.module, first.answers)
    result = copy.copy(first)
    result.name = other.name
    result.interface = _sibling_interface(first.interface, other.interface, other.name)
    return result


def _load_like(first: Subject, source: str) -> Subject:
    """Load another model with the first model's devices and dtype."""
    device, dtype = placement(first.module)
    is_spread = bool(getattr(first.module, "hf_device_map", None)) or has_fixed_placement(first.module)
    trusted = first.interface.trust_remote_code
    if not names_a_function(source):
        return Subject.load(source, device="auto" if is_spread else device, dtype=dtype, trust_remote_code=trusted)
    other = Subject.load(
        source, device="auto" if has_fixed_placement(first.module) else device, trust_remote_code=trusted
    )
    # The user's function may mix dtypes deliberately, which an unnecessary cast would undo.
    if dtype is not None and placement(other.module)[1] != dtype:
        cast(other.module, dtype)
    return other


def _check_accepts_answers(module: nn.Module, answers: Sequence[str | int]) -> None:
    """Reject answers for a classifier. A classifier of non-text inputs accepts integers, which select classes."""
    if not answers or not huggingface.is_classifier(module):
        return
    config = huggingface.config_of(module)
    picks_classes = all(isinstance(answer, int) and 0 <= answer < config.num_labels for answer in answers)
    if picks_classes and "input_ids" not in huggingface.forward_parameters(module):
        return
    raise InputError(
        f"This model is a classifier, whose outputs are its classes ({listing(config.id2label.values())}). Answers "
        "are the words that a language model might write next. Leave out the answers (--answer)."
    )
