"""Qwen2-VL, whose processor and vision blocks join all the images' patches along one axis."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from PIL import Image

import claimcard as cc

START, IMAGE, END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
MARKER = START + IMAGE + END
ANSWERS = tiny.tokenizer().convert_tokens_to_ids(["good", "bad"])
BLOCK = "model.visual.blocks.0"


class Processor(transformers.Qwen2VLProcessor):
    def check_argument_for_proper_class(self, name, argument):
        """Lets it do without a video processor, which needs torchvision."""


@pytest.fixture(scope="module")
def qwen():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": [START, IMAGE, END, "<|video_pad|>"]})
    start, image, end, video = range(tiny.VOCABULARY, tiny.VOCABULARY + 4)
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    text = {**tiny.DECODER, "vocab_size": len(tokenizer), "num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4, "initializer_range": 0.2}
    config = transformers.Qwen2VLConfig(
        text_config=text,
        vision_config=vision,
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    torch.manual_seed(0)
    model = transformers.Qwen2VLForConditionalGeneration(config).eval().requires_grad_(False)
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
    return model, Processor(images, tokenizer, None)


def picture(seed, height=16, width=16):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, (height, width, 3), dtype=np.uint8))


# The last has as many tokens as the first, with a smaller image, and the third has as many patches as tokens.
ITEMS = [
    (picture(0), "the soup was"),
    (picture(1), "the soup was"),
    (picture(2), "the pie at the cafe was very very good and"),
    (picture(3, 8), "the soup at home was"),
]


def by_hand(qwen, images, text, change=None, path=BLOCK):
    """One example alone: a module's states, and the answers' logits."""
    (model, processor), seen = qwen, []

    def hook(module, args, states):
        seen.append(states.clone())
        return states if change is None else change(states)

    with model.get_submodule(path).register_forward_hook(hook):
        logits = model(**processor(images=images or None, text=[text], return_tensors="pt")).logits
    return seen[0] if seen else None, logits[0, -1, ANSWERS]


def close(found, expected):
    torch.testing.assert_close(found, torch.stack(list(expected)), atol=2e-4, rtol=1e-4)


def forms(qwen, items):
    """The same examples as the processor's output, and as (image, text)."""
    images, texts = zip(*items, strict=True)
    made = qwen[1](images=list(images), text=[MARKER + text for text in texts], padding=True, return_tensors="pt")
    return {"dict": made, "pairs": items}


@pytest.mark.parametrize("form", ["dict", "pairs"])
@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_vision_blocks_are_sites(qwen, form, engine):
    subject = cc.Subject(qwen[0], preprocess=qwen[1], answers=tiny.ANSWERS, engine=engine)
    inputs, vector = forms(qwen, ITEMS)[form], 3 * torch.randn(16)
    alone = [([image], MARKER + text) for image, text in ITEMS]
    states, logits = zip(*(by_hand(qwen, *item) for item in alone), strict=True)
    close(subject.predict(inputs), logits)
    found = subject.capture(inputs, [BLOCK, BLOCK + "@2", "model.visual.merger"])
    close(found[BLOCK], (state.mean(0) for state in states))
    close(found[BLOCK + "@2"], (state[2] for state in states))
    close(found["model.visual.merger"], (by_hand(qwen, *item, path="model.visual.merger")[0].mean(0) for item in alone))

    donors = [1, 2, 0, 3]
    edits = [cc.Add(BLOCK + "@2", vector), cc.Add(BLOCK + "@2", -vector), cc.Patch(BLOCK, donors=donors)]
    added, _, patched = subject.run(inputs, edits)
    at_two = (torch.arange(16) == 2)[:, None] * vector
    close(added, (by_hand(qwen, *item, lambda own: own + at_two[: len(own)])[1] for item in alone))
    close(patched, (by_hand(qwen, *alone[row], lambda _, d=donor: states[d])[1] for row, donor in enumerate(donors)))
    assert subject.last_engine == ("a resumed pass" if engine == "auto" else "plain hooks")


def test_rows_may_have_no_image_or_several(qwen):
    rows = [([picture(0), picture(1, 8)], f"{MARKER} and {MARKER} are"), ([], "a pie is"), ([picture(2)], MARKER)]
    images = [picture(0), picture(1, 8), picture(2)]
    made = qwen[1](images=images, text=[text for _, text in rows], padding=True, return_tensors="pt")
    subject = cc.Subject(qwen[0], answers=ANSWERS)
    close(subject.predict(made), (by_hand(qwen, *row)[1] for row in rows))
    with pytest.raises(cc.InputError, match="does not describe"):
        subject.predict({name: tensor[:2] for name, tensor in made.items()})


@pytest.mark.parametrize("form", ["dict", "pairs"])
def test_an_audit_covers_the_vision_blocks(qwen, form):
    items = [(picture(row, 8 if row < 6 else 16), "the soup was") for row in range(20)]
    examples = cc.Examples(forms(qwen, items)[form], [0, 1] * 10, pair=np.arange(20) // 2)
    card = cc.audit(cc.Subject(qwen[0], preprocess=qwen[1], answers=tiny.ANSWERS), examples)
    margins = torch.stack([by_hand(qwen, [image], MARKER + text)[1].diff()[0] for image, text in items])
    # All of the difference is in the image, so a whole vision block carries all of the effect.
    effects = {result.name: result.effect.mean for result in card.sites}
    assert effects[BLOCK] == pytest.approx(float((margins[1::2] - margins[::2]).mean()), abs=2e-4)


def joined_again(batch):
    return batch | {"pixel_values": batch["pixel_values"].flatten(0, 1)}


@pytest.mark.parametrize("form", ["dict", "rows"])
@pytest.mark.parametrize("preprocess", [joined_again, None])
def test_patches_may_be_regrouped_by_image(qwen, form, preprocess):
    """The texts are padded behind, so each is read at its own last token."""
    items = [(picture(row), "the soup was" if row % 4 < 2 else "a pie is not so") for row in range(20)]
    made = dict(forms(qwen, items)["dict"])
    made["pixel_values"] = made["pixel_values"].unflatten(0, (len(items), -1))
    inputs = made if form == "dict" else [{name: made[name][row] for name in made} for row in range(len(items))]
    subject = cc.Subject(qwen[0], preprocess=preprocess, answers=ANSWERS)
    expected = torch.stack([by_hand(qwen, [image], MARKER + text)[1] for image, text in items])
    close(subject.predict(inputs), expected)
    card = cc.audit(subject, cc.Examples(inputs, [0, 1] * 10, pair=np.arange(20) // 2), [BLOCK])
    margins = expected.diff()[:, 0]
    assert card.sites[0].effect.mean == pytest.approx(float((margins[1::2] - margins[::2]).mean()), abs=2e-4)


def test_a_text_beside_an_image_is_truncated(qwen):
    (model, processor), (image, text) = qwen, ITEMS[2]
    made = processor(images=[image], text=[MARKER + text], truncation=True, max_length=9, return_tensors="pt")
    subject = cc.Subject(model, preprocess=processor, answers=ANSWERS, truncate=9)
    close(subject.predict([ITEMS[2]]), model(**made).logits[:, -1, ANSWERS])
    with pytest.raises(cc.InputError, match="cannot be truncated to 3"):
        subject.configured(truncate=3).predict([ITEMS[2]])


def test_generation_sees_the_image_and_edits_it(qwen):
    (model, processor), vector = qwen, 3 * torch.randn(16)
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    options["suppress_tokens"] = list(range(tiny.VOCABULARY, tiny.VOCABULARY + 4))
    with model.get_submodule(BLOCK).register_forward_hook(lambda _, args, states: states + vector):
        expected = model.generate(**forms(qwen, ITEMS[:1])["dict"], **options).logits
    made = cc.Subject(model, preprocess=processor).generate(ITEMS[0], [cc.Add(BLOCK, vector)], **options)
    close(torch.stack(made.logits), expected)


def test_a_templated_text_beside_an_image_is_not_templated_again(qwen, monkeypatch):
    template = (
        "{% for turn in messages %}[CLS] bar {% for part in turn.content %}"
        "{{ part.text if part.type == 'text' else '" + MARKER + "' }}{% endfor %} [SEP] {% endfor %}"
        "{% if add_generation_prompt %}[CLS] inn {% endif %}"
    )
    monkeypatch.setattr(qwen[1], "chat_template", template)
    subject, image = cc.Subject(qwen[0], preprocess=qwen[1], answers=ANSWERS, chat=True), picture(0)
    templated = f"[CLS] bar {MARKER}the soup [SEP] [CLS] inn "
    expected = by_hand(qwen, [image], templated)[1]
    close(subject.predict([(image, text) for text in ("the soup", MARKER + "the soup", templated)]), [expected] * 3)
