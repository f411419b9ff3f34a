"""Refusing inputs that a model cannot take, and choosing what prepares the others."""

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

# The arguments through which a Hugging Face model takes each kind of input.
ARGUMENTS = {
    "text": {"input_ids"},
    "text pair": {"input_ids"},
    "conversation": {"input_ids"},
    "image": {"pixel_values"},
    "image and text": {"input_ids", "pixel_values"},
}


def interface_for(interface: Interface, inputs: Rows) -> Interface:
    """The interface, or a copy of it with the `preprocess` that these inputs need. The subject's stays as it is."""
    module, kind = interface.module, inputs.kind
    # A TransformerLens bridge shows its model's configuration, and has arguments of its own.
    pretrained = huggingface.config_of(module) and huggingface.pretrained_part(module) is not None
    if interface.preprocess is None and pretrained and kind in ARGUMENTS:
        if not huggingface.parameters_of(module).keys() >= ARGUMENTS[kind]:
            raise InputError(f"This model takes no {kind} inputs. Check the model, and the input columns.")
        if not inputs.is_text:
            interface = replace(interface, preprocess=images.own_processor(interface, kind))
    elif is_processor(interface.preprocess) and (inputs.is_text or kind == "dict"):
        # Texts alone need only the processor's tokenizer, and a dict is the processor's own output.
        interface = replace(interface, preprocess=None, tokenizer=interface.load_tokenizer())
    if kind == "image and text" and interface.preprocess is None:
        raise InputError("An image with a text needs preparing. Pass Subject(module, preprocess=processor).")
    if kind in ("image", "table") and interface.truncate:
        raise InputError("truncate cuts texts, and these inputs have none. Leave it out (--truncate).")
    if inputs.has_answers:
        _check_takes_own_answers(interface)
    if huggingface.matches_images_to_texts(module):
        if inputs.is_text:
            raise InputError("This model matches images with texts. Pass images, and name the texts as the answers.")
        if kind == "image and text" and interface.answers:
            raise InputError("Each image has its own text to be matched with. Leave out the answers, or the texts.")
    return interface


def _check_takes_own_answers(interface: Interface) -> None:
    module = interface.module
    if huggingface.is_classifier(module) or huggingface.matches_images_to_texts(module):
        raise InputError("Answers for each example are a language model's, and this is a classifier. Leave them out.")
    if interface.score or interface.judge:
        other = "score" if interface.score else "judge"
        raise InputError(f"The examples have answers, and the subject has a {other}. Only one can be the outcome.")


def check_tokens(interface: Interface, tokenizer: Any, inputs: Rows, rows: Sequence[Tokens]) -> None:
    """Refuse rows that are empty, too long, or outside the vocabulary."""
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
            cut = f", or if your deployment truncates, say so: truncate={limit - tail} (--truncate)" * (not are_ids)
            raise InputError(f"{name} is too long: {length} tokens, and the model takes {limit}. Shorten it{cut}.")
        if are_ids and interface.truncate and len(tokens.ids) > interface.truncate:
            raise InputError(
                f"{name} has {len(tokens.ids)} token ids, and truncate={interface.truncate} cuts only texts. Pass the "
                "texts, or truncate when you tokenize them."
            )
        if vocabulary and max(max(ids) for ids in (tokens.ids, *tokens.answers)) >= vocabulary:
            raise InputError(f"{name} or an answer has a token past the model's {vocabulary}. Check the tokenizer.")
        if len(set(tokens.answers)) < len(tokens.answers):
            raise InputError("Two of the answers are the same tokens for this model. Give different answers.")


# MERGED: A made-up input, for looking at a model when the user gives none.


TEXT = "The quick brown fox jumps over the lazy dog"


def sample_inputs(interface: Interface, shape: Sequence[int] | None = None) -> Any:
    """One input of the kind that the model takes, or of the given shape."""
    module = interface.module
    takes = huggingface.parameters_of(module)
    first = next((part for part in module.modules() if list(part.parameters(recurse=False))), None)
    if shape is None and (interface.tokenizer is not None or "input_ids" in takes):
        mask = f" {interface.load_tokenizer().mask_token}" if huggingface.is_masked_lm(module) else ""
        return [TEXT + mask]
    if shape is None and ("pixel_values" in takes or interface.preprocess):
        return [Image.effect_mandelbrot((224, 224), (-2, -1.5, 1, 1.5), 100).convert("RGB")]
    if isinstance(first, nn.Embedding):
        return torch.arange(shape[0] if shape else 8)[None] % first.num_embeddings
    if shape is None and isinstance(first, nn.Linear):
        shape = [first.in_features]
    if shape is None and isinstance(first, nn.Conv2d):
        shape = [first.in_channels, 32, 32]
    if shape is None:
        raise InputError("Cannot tell what inputs this model takes. Give one input's shape, such as --shape 3,32,32.")
    return torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))


# MERGED: Whether a model takes whole numbers as measurements, in floats, or as ids, in integers.
# MERGED: The numbers cannot tell: ages and token ids look alike. So the model is tried on them.


# The type that each tensor of a dict is cast to. A lone tensor has the key None.
Casts: TypeAlias = dict[str | None, torch.dtype]

# What a model does with ids, and never with measurements.
LOOKUPS = ("embedding", "embedding_bag", "one_hot", "index_select", "gather", "take", "__getitem__", "eq", "__eq__")
MOST_TRIALS = 256


class Trial(NamedTuple):
    """One pass. `looks_up` says whether the model used any integers as ids."""

    ran: bool
    looks_up: bool
    output: Tensor | None


def cast(batch: Any, casts: Casts) -> Any:
    """A tensor or a dict of tensors, in the types that `choose_casts` chose."""
    if not casts:
        return batch
    if isinstance(batch, Mapping):
        return {key: torch.as_tensor(value).to(casts[key]) if key in casts else value for key, value in batch.items()}
    return torch.as_tensor(batch).to(casts[None])


def choose_casts(batch: Any, run: Callable[[Any], Any], floating: torch.dtype) -> Casts:
    """The casts under which `run`, a pass of the model, takes this batch. Empty if it is right as it is."""
    tensors: Mapping[str | None, Any] = batch if isinstance(batch, Mapping) else {None: batch}
    whole = [key for key, value in tensors.items() if isinstance(value, Tensor) and _is_whole(value)]
    if not whole:
        return {}
    all_floats: Casts = dict.fromkeys(whole, floating)

    as_given = _try(run, batch)
    if as_given.ran:
        if as_given.looks_up:
            return {}
        # The model may treat integers in a way of its own, as by scaling 8-bit pixels. Then they stay.
        as_floats = _try(run, cast(batch, all_floats))
        return all_floats if as_floats.ran and _same(as_given.output, as_floats.output) else {}

    # An embedding takes no narrow integers, such as the codes of a pandas category. A boolean may be a mask.
    narrow = (torch.uint8, torch.int8, torch.int16)
    widened: Casts = {key: torch.int64 for key in whole if tensors[key].dtype in narrow}
    for floats in islice(_subsets(whole), MOST_TRIALS):
        casts = widened | dict.fromkeys(floats, floating)
        if not casts:  # That is the batch as it was given.
            continue
        trial = _try(run, cast(batch, casts))
        if not (trial.ran and (floats or trial.looks_up)):
            continue
        # Only what must be a float becomes one: a mask of floats, for one, would mean something else.
        if len(floats) > 1:
            for key in floats:
                fewer = widened | {other: dtype for other, dtype in casts.items() if other != key}
                if _try(run, cast(batch, fewer)).ran:
                    casts = fewer
        return casts
    # The model fails for another reason, which the next pass reports. It should not be hidden by one of type.
    return widened if as_given.looks_up else all_floats


def _subsets(keys: list[str | None]) -> Iterator[tuple[str | None, ...]]:
    """Which tensors to try as floats: none, all but a few that may be ids, or only a few."""
    for count in range(len(keys) // 2 + 1):
        for few in combinations(keys, count):
            yield few
            yield tuple(key for key in keys if key not in few)


def _is_whole(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized)


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return False
    return torch.allclose(first.double(), second.double(), equal_nan=True)


def _try(run: Callable[[Any], Any], batch: Any) -> Trial:
    watcher = _LookupWatcher()
    try:
        with torch.no_grad(), watcher:
            result = run(batch)
    except Exception as error:  # A wrong type raises whatever the model's own code makes of it.
        if out_of_memory(error):
            raise
        return Trial(False, watcher.looks_up, None)
    return Trial(True, watcher.looks_up, first_tensor(result))


class _LookupWatcher(TorchFunctionMode):
    looks_up = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in LOOKUPS:
            # In `table[index]` it is the index that counts. The table may be the input, with columns taken from it.
            operands = tree_leaves(args[1:] if name == "__getitem__" else (args, kwargs))
            self.looks_up |= any(isinstance(operand, Tensor) and _is_whole(operand) for operand in operands)
        return func(*args, **(kwargs or {}))
