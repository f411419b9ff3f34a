"""Validating inputs against a model, choosing their preprocessing and dtypes, and generating a sample input."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, islice
from typing import Any, NamedTuple, TypeAlias

import torch
from PIL import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from claimcard.core.errors import InputError
from claimcard.core.user_code import out_of_memory
from claimcard.data.rows import Rows
from claimcard.model.interface import Interface, is_processor
from claimcard.network import huggingface
from claimcard.network.inputs import images
from claimcard.network.inputs.tokens import Tokens
from claimcard.network.inputs.truncation import token_limit
from claimcard.network.tensors import first_tensor

# The `forward` arguments that a Hugging Face model needs for each kind of input.
REQUIRED_ARGUMENTS = {
    "text": {"input_ids"},
    "text pair": {"input_ids"},
    "conversation": {"input_ids"},
    "image": {"pixel_values"},
    "image and text": {"input_ids", "pixel_values"},
}

SAMPLE_TEXT = "The quick brown fox jumps over the lazy dog"

# The dtype to cast each tensor of a dict to. A single tensor has the key None.
Casts: TypeAlias = dict[str | None, torch.dtype]

# Operations that a model applies to ids, and never to measurements.
LOOKUPS = ("embedding", "embedding_bag", "one_hot", "index_select", "gather", "take", "__getitem__", "eq", "__eq__")
MAX_TRIALS = 256


def interface_for(interface: Interface, inputs: Rows) -> Interface:
    """Return the interface, or a copy with the `preprocess` that these inputs need. The original is not modified."""
    module, kind = interface.module, inputs.kind
    # A TransformerLens bridge exposes its model's configuration, but has different arguments.
    pretrained = huggingface.config_of(module) and huggingface.pretrained_part(module) is not None
    if interface.preprocess is None and pretrained and kind in REQUIRED_ARGUMENTS:
        if not huggingface.forward_parameters(module).keys() >= REQUIRED_ARGUMENTS[kind]:
            raise InputError(f"This model does not accept {kind} inputs. Check the model and the input columns.")
        if not inputs.is_text:
            interface = replace(interface, preprocess=images.saved_processor(interface, kind))
    elif is_processor(interface.preprocess) and (inputs.is_text or kind == "dict"):
        # Texts alone need only the processor's tokenizer, and a dict is the processor's own output.
        interface = replace(interface, preprocess=None, tokenizer=interface.load_tokenizer())
    if kind == "image and text" and interface.preprocess is None:
        raise InputError("Image-and-text inputs need a processor. Pass Subject(module, preprocess=processor).")
    if kind in ("image", "table") and interface.truncate:
        raise InputError("truncate applies only to texts, and these inputs have none. Leave it out (--truncate).")
    if inputs.has_answers:
        _check_per_example_answers(interface)
    if huggingface.matches_images_to_texts(module):
        if inputs.is_text:
            raise InputError("This model matches images with texts. Pass images, and name the texts as the answers.")
        if kind == "image and text" and interface.answers:
            raise InputError("Each image has its own text to be matched with. Leave out the answers, or the texts.")
    return interface


def _check_per_example_answers(interface: Interface) -> None:
    module = interface.module
    if huggingface.is_classifier(module) or huggingface.matches_images_to_texts(module):
        raise InputError("Per-example answers need a language model, and this is a classifier. Leave them out.")
    if interface.score or interface.judge:
        other = "score" if interface.score else "judge"
        raise InputError(f"The examples have answers, and the subject has a {other}. Only one can be the outcome.")


def check_tokens(interface: Interface, tokenizer: Any, inputs: Rows, rows: Sequence[Tokens]) -> None:
    """Reject rows that are empty, too long, or outside the vocabulary."""
    module = interface.module
    limit = token_limit(module, tokenizer)
    are_ids = inputs.kind in ("tensor", "dict")
    vocabulary = huggingface.vocabulary_size(module)
    has_decoder = bool(huggingface.decoder_prompt(module))
    for row, tokens in enumerate(rows):
        name = f"The text {text[:50]!r}" if (text := inputs.describe(row)) else f"Input {row}"
        tail = 0 if has_decoder else max(map(len, tokens.answers), default=1) - 1
        length = len(tokens.ids) + tail
        if not tokens.ids:
            raise InputError(f"{name} is all padding. Check its attention mask.")
        if limit and length > limit:
            truncation_hint = f", or if your deployment truncates, pass truncate={limit - tail} (--truncate)" * (
                not are_ids
            )
            raise InputError(
                f"{name} is too long: {length} tokens, and the model accepts {limit}. Shorten it{truncation_hint}."
            )
        if are_ids and interface.truncate and len(tokens.ids) > interface.truncate:
            raise InputError(
                f"{name} has {len(tokens.ids)} token ids, and truncate={interface.truncate} applies only to texts. "
                "Pass the texts, or truncate when you tokenize them."
            )
        if vocabulary and max(max(ids) for ids in (tokens.ids, *tokens.answers)) >= vocabulary:
            raise InputError(
                f"{name} or an answer has a token outside the model's vocabulary of {vocabulary}. Check the tokenizer."
            )
        if len(set(tokens.answers)) < len(tokens.answers):
            raise InputError("Two of the answers are the same tokens for this model. Give different answers.")


def sample_inputs(interface: Interface, shape: Sequence[int] | None = None) -> Any:
    """Generate one input of the model's kind, or of the given shape, for when the user supplies none."""
    module = interface.module
    parameters = huggingface.forward_parameters(module)
    first_layer = next((part for part in module.modules() if list(part.parameters(recurse=False))), None)
    if shape is None and (interface.tokenizer is not None or "input_ids" in parameters):
        mask = f" {interface.load_tokenizer().mask_token}" if huggingface.is_masked_lm(module) else ""
        return [SAMPLE_TEXT + mask]
    if shape is None and ("pixel_values" in parameters or interface.preprocess):
        return [Image.effect_mandelbrot((224, 224), (-2, -1.5, 1, 1.5), 100).convert("RGB")]
    if isinstance(first_layer, nn.Embedding):
        return torch.arange(shape[0] if shape else 8)[None] % first_layer.num_embeddings
    if shape is None and isinstance(first_layer, nn.Linear):
        shape = [first_layer.in_features]
    if shape is None and isinstance(first_layer, nn.Conv2d):
        shape = [first_layer.in_channels, 32, 32]
    if shape is None:
        raise InputError("Cannot infer this model's input shape. Give one input's shape, such as --shape 3,32,32.")
    return torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))


class Trial(NamedTuple):
    """The outcome of a trial pass. `looks_up` is whether the model used any integers as ids."""

    ran: bool
    looks_up: bool
    output: Tensor | None


def cast(batch: Any, casts: Casts) -> Any:
    """Cast a tensor or a dict of tensors to the dtypes from `choose_casts`."""
    if not casts:
        return batch
    if isinstance(batch, Mapping):
        return {key: torch.as_tensor(value).to(casts[key]) if key in casts else value for key, value in batch.items()}
    return torch.as_tensor(batch).to(casts[None])


def choose_casts(batch: Any, run: Callable[[Any], Any], floating: torch.dtype) -> Casts:
    """Find the casts with which the forward pass `run` accepts this batch. Empty if none are needed.

    Integers may be measurements, which the model needs as floats, or ids. The values alone are ambiguous, since ages
    and token ids look alike, so the model is tried on them.
    """
    tensors: Mapping[str | None, Any] = batch if isinstance(batch, Mapping) else {None: batch}
    integer_keys = [key for key, value in tensors.items() if isinstance(value, Tensor) and _is_integer(value)]
    if not integer_keys:
        return {}
    all_floats: Casts = dict.fromkeys(integer_keys, floating)

    uncast = _run_trial(run, batch)
    if uncast.ran:
        if uncast.looks_up:
            return {}
        # Integers stay as they are if the model treats them specially, as by scaling 8-bit pixels.
        as_floats = _run_trial(run, cast(batch, all_floats))
        return all_floats if as_floats.ran and _outputs_match(uncast.output, as_floats.output) else {}

    # An embedding rejects narrow integers, such as the codes of a pandas category. A boolean may be a mask.
    narrow = (torch.uint8, torch.int8, torch.int16)
    widened: Casts = {key: torch.int64 for key in integer_keys if tensors[key].dtype in narrow}
    for floats in islice(_subsets(integer_keys), MAX_TRIALS):
        casts = widened | dict.fromkeys(floats, floating)
        if not casts:  # The uncast batch has already been tried.
            continue
        trial = _run_trial(run, cast(batch, casts))
        if not (trial.ran and (floats or trial.looks_up)):
            continue
        # Cast as few tensors as possible: a float mask, for example, would have a different meaning.
        if len(floats) > 1:
            for key in floats:
                fewer = widened | {other: dtype for other, dtype in casts.items() if other != key}
                if _run_trial(run, cast(batch, fewer)).ran:
                    casts = fewer
        return casts
    # The model fails for another reason, which the next pass reports. A dtype error must not hide that reason.
    return widened if uncast.looks_up else all_floats


def _subsets(keys: list[str | None]) -> Iterator[tuple[str | None, ...]]:
    """Yield the subsets of keys to try as floats: the smallest first, each followed by its complement."""
    for count in range(len(keys) // 2 + 1):
        for subset in combinations(keys, count):
            yield subset
            yield tuple(key for key in keys if key not in subset)


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized)


def _outputs_match(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return False
    return torch.allclose(first.double(), second.double(), equal_nan=True)


def _run_trial(run: Callable[[Any], Any], batch: Any) -> Trial:
    watcher = _LookupWatcher()
    try:
        with torch.no_grad(), watcher:
            result = run(batch)
    except Exception as error:  # The model's code may raise any exception for a wrong dtype.
        if out_of_memory(error):
            raise
        return Trial(False, watcher.looks_up, None)
    return Trial(True, watcher.looks_up, first_tensor(result))


class _LookupWatcher(TorchFunctionMode):
    looks_up = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in LOOKUPS:
            # In `table[index]`, only the index counts. The table may be the input, from which columns are selected.
            operands = tree_leaves(args[1:] if name == "__getitem__" else (args, kwargs))
            self.looks_up |= any(isinstance(operand, Tensor) and _is_integer(operand) for operand in operands)
        return func(*args, **(kwargs or {}))
