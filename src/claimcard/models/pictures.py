"""Images, alone or with texts, as a model takes them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from claimcard.core.errors import InputError
from claimcard.data.images import open_image, to_tensor
from claimcard.models import huggingface
from claimcard.models.calling import Interface
from claimcard.models.tokens import Tokens, answers_after, special_ids, unpadded


def is_processor(preprocess: Any) -> bool:
    """Whether this is a Hugging Face processor of both images and texts."""
    return hasattr(preprocess, "image_processor") and hasattr(preprocess, "tokenizer")


def image_preparer(interface: Interface) -> Callable[[Sequence[Any]], Any]:
    """From images or their paths to a batch. Grey and colour images are brought to the channels that the model has."""
    module = interface.module
    preprocess: Any = getattr(interface.preprocess, "image_processor", interface.preprocess)
    first = next((part for part in module.modules() if hasattr(part, "in_channels")), None)
    mode = {1: "L", 3: "RGB"}.get(getattr(first, "in_channels", 0))
    prompts = _prompts(interface) if huggingface.matches_images_to_texts(module) else {}

    def prepare(items: Sequence[Any]) -> Any:
        images = [open_image(item) for item in items]
        if hasattr(preprocess, "image_processor_type") or hasattr(preprocess, "do_resize"):
            return {**preprocess([image.convert(mode or "RGB") for image in images], return_tensors="pt"), **prompts}
        if preprocess is None:
            return torch.stack([to_tensor(image.convert(mode or image.mode)) for image in images])
        made = preprocess([image.convert("RGB" if mode == "RGB" else image.mode) for image in images])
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


def processed(interface: Interface, items: Sequence[tuple[Any, str]]) -> Mapping[str, torch.Tensor]:
    """Images with their texts, which must come to one number of tokens."""
    processor: Any = interface.preprocess
    images, texts = [open_image(image).convert("RGB") for image, _ in items], [_text(interface, t) for _, t in items]
    start = processor.tokenizer.bos_token
    added = not (start and texts[0].startswith(start))
    return processor(images=images, text=texts, add_special_tokens=added, return_tensors="pt")


def tokens_beside_image(interface: Interface, item: tuple[Any, str]) -> Tokens:
    """A row's tokens, with those that stand for its image. The pixels are made again for each batch."""
    made, tokenizer = processed(interface, [item]), interface.load_tokenizer()
    row = {name: value[0] for name, value in made.items() if value.shape == made["input_ids"].shape}
    answers = answers_after(tokenizer, _text(interface, item[1]), interface.answers)
    return unpadded(row, answers, special_ids(tokenizer) - {getattr(interface.preprocess, "image_token_id", -1)})


def _text(interface: Interface, text: str) -> str:
    """The text, with the marker of its image if the model has one."""
    processor: Any = interface.preprocess
    if interface.chat:
        if not processor.chat_template:
            raise InputError("This model's processor has no chat template. Leave out chat=True (--chat).")
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}
        return processor.apply_chat_template([turn], tokenize=False, add_generation_prompt=True)
    marker = str(getattr(processor, "image_token", ""))
    return text if marker in text else f"{marker}\n{text}"
