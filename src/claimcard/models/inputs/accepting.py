"""Refusing inputs that a model cannot take, and choosing what prepares the others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from claimcard.core.errors import InputError
from claimcard.data.rows import Rows
from claimcard.models import huggingface
from claimcard.models.inputs import images as pictures
from claimcard.models.inputs.tokens import Tokens
from claimcard.models.inputs.truncation import token_limit
from claimcard.models.interface import Interface, is_processor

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
            interface = replace(interface, preprocess=pictures.own_processor(interface, kind))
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
