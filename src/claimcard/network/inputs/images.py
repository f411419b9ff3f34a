"""Images, alone or with texts, as a model takes them."""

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
from claimcard.network.inputs.tokens import Tokens, answers_after, unpadded
from claimcard.network.inputs.truncation import truncated, truncation_of

# Each model's own processors, kept so that they load once. They stay out of the `Subject`, where they would be
# applied to later inputs of other kinds.
_PROCESSORS: WeakKeyDictionary[nn.Module, dict[tuple[str, bool], Any]] = WeakKeyDictionary()


def own_processor(interface: Interface, kind: str) -> Any:
    """What was saved with the model to prepare inputs of this kind: `image`, or `image and text`."""
    what = "image processor" if kind == "image" else "processor"
    loaded = _PROCESSORS.setdefault(interface.module, {})
    key = (what, interface.trust_remote_code)
    if key not in loaded:
        loaded[key] = interface.load_companion(what)
    return loaded[key]


def image_preparer(interface: Interface) -> Callable[[Sequence[Any]], Any]:
    """From images or their paths to a batch. Grey and colour images are brought to the channels that the model has."""
    module = interface.module
    preprocess: Any = getattr(interface.preprocess, "image_processor", interface.preprocess)
    first = next((part for part in module.modules() if hasattr(part, "in_channels")), None)
    mode = {1: "L", 3: "RGB"}.get(getattr(first, "in_channels", 0))
    prompts = _prompts(interface) if huggingface.matches_images_to_texts(module) else {}

    def prepare(items: Sequence[Any]) -> Any:
        images = [open_image(item) for item in items]
        is_hugging_face = hasattr(preprocess, "image_processor_type") or hasattr(preprocess, "do_resize")
        if is_hugging_face:
            converted = [image.convert(mode or "RGB") for image in images]
            return {**preprocess(converted, return_tensors="pt"), **prompts}
        if preprocess is None:
            return torch.stack([torch.from_numpy(to_pixels(image.convert(mode or image.mode))) for image in images])
        # A user's own function may expect colour and make grey itself, so colour is never taken away.
        if mode == "RGB":
            images = [image.convert("RGB") for image in images]
        made = preprocess(images)
        return {**made, **prompts} if prompts and isinstance(made, Mapping) else made

    return prepare


def _prompts(interface: Interface) -> Mapping[str, torch.Tensor]:
    """For a model like CLIP, the answers are the texts that each image is matched with."""
    if not interface.answers:
        return {}
    if not all(isinstance(answer, str) for answer in interface.answers):
        raise InputError("This model matches images with texts. Give its answers as texts, such as 'a photo of a cat'.")
    # SigLIP reads the last position, and was trained on texts that were padded to its full length.
    full = huggingface.config_of(interface.module).model_type.startswith("siglip")
    return interface.load_tokenizer()(
        list(interface.answers), padding="max_length" if full else True, return_tensors="pt"
    )


class ImagesWithTexts:
    """Inputs of the form `(image, text)`, through the processor that is the interface's `preprocess`."""

    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._processor: Any = interface.preprocess
        self._template = ChatTemplate(self._processor, interface.chat_template_kwargs) if interface.chat else None
        self._truncation = truncation_of(interface)

    def tokens(self, item: tuple[Any, str], answers: Sequence[str | int]) -> Tokens:
        """A row's tokens, with those that stand for its image. The pixels are made again for each batch."""
        made, is_cut = self._processed(item)
        # What has an entry for each token is kept. Of the rest, which describes the image, only the shape is.
        row = {name: value[0] for name, value in made.items() if value.shape == made["input_ids"].shape}
        answer_ids = answers_after(self._interface.load_tokenizer(), self._text(item[1]), answers)
        shapes = [value.shape for name, value in made.items() if name not in row]
        return replace(unpadded(row, answer_ids), image_shape=tuple(chain.from_iterable(shapes)), is_cut=is_cut)

    def batch(self, items: Sequence[tuple[Any, str]]) -> dict[str, torch.Tensor]:
        """The processor's output for rows that have one number of tokens, and one shape of image."""
        with settings_restored(self._processor.tokenizer):
            rows = [self._processed(item)[0] for item in items]
        return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}

    def _processed(self, item: tuple[Any, str]) -> tuple[Mapping[str, torch.Tensor], bool]:
        """The processor's output, and whether the text was cut."""
        image = open_image(item[0]).convert("RGB")
        text = self._text(item[1])
        start = self._processor.tokenizer.bos_token
        # A chat template has already written the start marker.
        added = not (start and text.startswith(start))
        encode = partial(self._processor, images=[image], text=[text], add_special_tokens=added, return_tensors="pt")
        return truncated(encode, self._truncation)

    def _text(self, text: str) -> str:
        """The text, with the marker of its image if the model has one."""
        if self._template:
            return self._template.apply(text)
        marker = str(getattr(self._processor, "image_token", ""))
        if marker in text:
            return text
        # Qwen2-VL and its kin were trained with a token on each side of the image.
        config = huggingface.config_of(self._interface.module)
        sides = [getattr(config, f"vision_{side}_token_id", None) for side in ("start", "end")]
        if None in sides:
            return f"{marker}\n{text}"
        before, after = self._processor.tokenizer.convert_ids_to_tokens(sides)
        return f"{before or ''}{marker}{after or ''}{text}"
