"""Preprocessing images, alone or with texts, for a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from claimcard.core.errors import InputError
from claimcard.data.images import open_image, to_pixels
from claimcard.model.adapters.pipelines import settings_restored
from claimcard.model.interface import Interface
from claimcard.network import huggingface
from claimcard.network.inputs.chat import ChatTemplate
from claimcard.network.inputs.tokens import Tokens, strip_padding, tokenize_answers
from claimcard.network.inputs.truncation import encode_with_truncation, truncation_of

# A cache of each model's saved processors. They are not stored on the `Subject`, where they would be applied to
# later inputs of other kinds.
_PROCESSORS: WeakKeyDictionary[nn.Module, dict[tuple[str, bool], Any]] = WeakKeyDictionary()


def saved_processor(interface: Interface, kind: str) -> Any:
    """Return the processor saved with the model for inputs of this kind: `image`, or `image and text`."""
    companion = "image processor" if kind == "image" else "processor"
    loaded = _PROCESSORS.setdefault(interface.module, {})
    key = (companion, interface.trust_remote_code)
    if key not in loaded:
        loaded[key] = interface.load_companion(companion)
    return loaded[key]


def image_preparer(interface: Interface) -> Callable[[Sequence[Any]], Any]:
    """Return a function from images or their paths to a batch, converted to the model's number of channels."""
    module = interface.module
    preprocess: Any = getattr(interface.preprocess, "image_processor", interface.preprocess)
    first_layer = next((part for part in module.modules() if hasattr(part, "in_channels")), None)
    mode = {1: "L", 3: "RGB"}.get(getattr(first_layer, "in_channels", 0))
    prompts = _prompts(interface) if huggingface.matches_images_to_texts(module) else {}

    def prepare(items: Sequence[Any]) -> Any:
        images = [open_image(item) for item in items]
        if huggingface.is_image_processor(preprocess):
            converted = [image.convert(mode or "RGB") for image in images]
            return {**preprocess(converted, return_tensors="pt"), **prompts}
        if preprocess is None:
            return torch.stack([torch.from_numpy(to_pixels(image.convert(mode or image.mode))) for image in images])
        # A user's function may expect colour and convert to greyscale itself, so colour is never removed.
        if mode == "RGB":
            images = [image.convert("RGB") for image in images]
        processed = preprocess(images)
        return {**processed, **prompts} if prompts and isinstance(processed, Mapping) else processed

    return prepare


def _prompts(interface: Interface) -> Mapping[str, torch.Tensor]:
    """Tokenize the answers of a model like CLIP, which are the texts that each image is matched with."""
    if not interface.answers:
        return {}
    if not all(isinstance(answer, str) for answer in interface.answers):
        raise InputError("This model matches images with texts. Give its answers as texts, such as 'a photo of a cat'.")
    # SigLIP reads the last position, and was trained on texts that were padded to its full length.
    pads_to_max = huggingface.config_of(interface.module).model_type.startswith("siglip")
    return interface.load_tokenizer()(
        list(interface.answers), padding="max_length" if pads_to_max else True, return_tensors="pt"
    )


class ImagesWithTexts:
    """Encodes `(image, text)` inputs with the processor in the interface's `preprocess`."""

    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._processor: Any = interface.preprocess
        self._template = ChatTemplate(self._processor, interface.chat_template_kwargs) if interface.chat else None
        self._truncation = truncation_of(interface)

    def tokens(self, item: tuple[Any, str], answers: Sequence[str | int]) -> Tokens:
        """Return a row's tokens, including its image tokens. The pixels are recomputed for each batch."""
        processed, is_cut = self._process(item)
        # Keep the per-token values. The other values describe the image, and only their shapes are kept.
        row = {name: value[0] for name, value in processed.items() if value.shape == processed["input_ids"].shape}
        answer_ids = tokenize_answers(self._interface.load_tokenizer(), self._with_image_token(item[1]), answers)
        shapes = [value.shape for name, value in processed.items() if name not in row]
        return replace(strip_padding(row, answer_ids), image_shape=tuple(chain.from_iterable(shapes)), is_cut=is_cut)

    def batch(self, items: Sequence[tuple[Any, str]]) -> dict[str, torch.Tensor]:
        """Return the processor's output for rows with the same number of tokens and the same image shape."""
        with settings_restored(self._processor.tokenizer):
            rows = [self._process(item)[0] for item in items]
        return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}

    def _process(self, item: tuple[Any, str]) -> tuple[Mapping[str, torch.Tensor], bool]:
        """Return the processor's output, and whether the text was truncated."""
        image = open_image(item[0]).convert("RGB")
        text = self._with_image_token(item[1])
        start = self._processor.tokenizer.bos_token
        # A chat template has already added the start token.
        needs_special_tokens = not (start and text.startswith(start))
        encode = partial(
            self._processor, images=[image], text=[text], add_special_tokens=needs_special_tokens, return_tensors="pt"
        )
        return encode_with_truncation(encode, self._truncation)

    def _with_image_token(self, text: str) -> str:
        """Return the text with the model's image placeholder added, if the model has one."""
        if self._template:
            return self._template.apply(text)
        marker = str(getattr(self._processor, "image_token", ""))
        if marker in text:
            return text
        # Qwen2-VL and related models were trained with a delimiter token on each side of the image.
        config = huggingface.config_of(self._interface.module)
        delimiter_ids = [getattr(config, f"vision_{side}_token_id", None) for side in ("start", "end")]
        if None in delimiter_ids:
            return f"{marker}\n{text}"
        before, after = self._processor.tokenizer.convert_ids_to_tokens(delimiter_ids)
        return f"{before or ''}{marker}{after or ''}{text}"
