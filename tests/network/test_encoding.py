"""What a model is fed: chat templates, whole numbers, and inputs of several kinds in turn."""

from unittest.mock import Mock

import numpy as np
import pytest
import tiny
import torch
import transformers
from PIL import Image
from torch import nn
from torch.testing import assert_close

import claimcard as cc

TEMPLATES = {
    "markers": "[CLS] {% for turn in messages %}{{ 'a' if turn.role == 'system' else 'bar' }} {{ turn.content }} [SEP] "
    "{% endfor %}{% if add_generation_prompt %}inn {% endif %}",
    "words": "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}",
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_templated_text_is_not_templated_again(template):
    model, tokenizer = tiny.model("llama"), tiny.tokenizer()
    tokenizer.chat_template = TEMPLATES[template]
    chat = cc.Subject(model, tokenizer, answers=[10, 11], chat=True)
    user, system = {"role": "user", "content": "the soup was"}, {"role": "system", "content": "not bad"}
    templated = tokenizer.apply_chat_template([[user], [system, user]], tokenize=False, add_generation_prompt=True)
    texts = [*templated, templated[0] + " very"]
    with torch.no_grad():
        expected = torch.stack([model(torch.tensor([tokenizer.encode(t)])).logits[0, -1, [10, 11]] for t in texts])
    assert_close(chat.predict([*texts, "the soup was"]), expected[[0, 1, 2, 0]])
    plain = cc.Subject(model, tokenizer)
    assert chat.generate(templated[0], max_new_tokens=4) == plain.generate(templated[0], max_new_tokens=4)
    assert chat.generate(("not bad", "the soup was"), max_new_tokens=4) == plain.generate(texts[1], max_new_tokens=4)
    with pytest.raises(cc.InputError, match="part of the model's chat template"):
        chat.predict([tokenizer.apply_chat_template([user], tokenize=False)])
    with pytest.raises(cc.InputError, match="already in the chat template"):
        chat.predict([("not bad", templated[0])])


def test_a_call_on_images_changes_no_later_call(tmp_path, monkeypatch):
    model, processor = tiny.model("vit"), transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    load = Mock(return_value=processor)
    monkeypatch.setattr(transformers.AutoImageProcessor, "from_pretrained", load)
    subject, pixels = cc.Subject.load(tmp_path, device="cpu"), torch.rand(3, 3, 16, 16)
    images = [Image.new("RGB", (20, 20), colour) for colour in ("red", "blue")]
    for _ in range(2):
        assert_close(subject.predict(images), model(**processor(images, return_tensors="pt")).logits)
        assert_close(subject.predict(pixels), model(pixels).logits)
    assert load.call_count == 1


def test_a_call_on_texts_changes_no_later_mean_over_token_ids(tmp_path):
    model, tokenizer = tiny.model("bert"), tiny.tokenizer("[CLS] $A [SEP]")
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    subject, site = cc.Subject.load(tmp_path, device="cpu"), "bert.encoder.layer.0"
    state, _ = tiny.by_hand(cc.Subject(model, tokenizer), tiny.TEXTS[0], site)
    ids = torch.tensor([tokenizer.encode(tiny.TEXTS[0])])
    for inputs in (ids, tiny.TEXTS[:1], ids):
        assert_close(subject.capture(inputs, [site])[site][0], state[1:-1].mean(0))


def mlp():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.bool])
def test_whole_measurements_reach_the_model_as_floats(dtype):
    model, rows = mlp().double(), torch.randint(0, 4, (6, 3)).to(dtype)
    for inputs in (rows, rows.numpy(), rows.tolist(), list(rows)):
        assert_close(cc.Subject(model).predict(inputs), model(rows.double()))
    assert_close(cc.Subject(model, preprocess=lambda batch: batch.flip(1)).predict(rows), model(rows.flip(1).double()))


@pytest.mark.parametrize("scaled", [False, True])
def test_a_frame_of_integers_is_audited_as_its_floats_are(scaled):
    """A model that scales its input runs on integers too, which are then still no tokens."""
    pandas = pytest.importorskip("pandas")
    values = np.random.default_rng(0).integers(0, 5, (40, 3)).repeat(2, 0)
    values[:, 1] = np.arange(80) % 2
    model = nn.Sequential(tiny.Formula(lambda x: x / 4 if scaled else x), mlp())
    frames = pandas.DataFrame(values), pandas.DataFrame(values.astype(np.float32))
    whole, floats = (cc.Subject(model).capture(frame, ["0:input"])["0:input"] for frame in frames)
    assert_close(whole, floats)
    cards = [cc.audit(model, cc.Examples(frame, values[:, 1], pair=np.arange(80) // 2)) for frame in frames]
    assert cards[0].input_effect == cards[1].input_effect


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.towns, self.head = nn.Embedding(4, 2), nn.Linear(2, 2)

    def forward(self, town, counts=None, known=None):
        if counts is None:
            town, counts = town[:, 0].long(), town[:, 1:]
        scores = self.towns(town) + self.head(counts)
        return scores if known is None else scores * (known[:, None] if known.dtype == torch.bool else 0)


def test_ids_stay_integers_beside_measurements():
    model, rows = Tabular(), torch.randint(0, 4, (6, 3))
    assert_close(cc.Subject(model).predict(rows), model(rows.float()))
    columns = {"town": rows[:, 0].to(torch.int8), "counts": rows[:, 1:], "known": torch.ones(6, dtype=torch.bool)}
    assert_close(cc.Subject(model).predict(columns), model(rows.float()))
    bag = nn.Sequential(nn.Embedding(4, 2), nn.Flatten(), nn.Linear(6, 2))
    for ids in (rows, rows.to(torch.int8)):
        assert_close(cc.Subject(bag).predict(ids), bag(rows))


def test_a_model_that_treats_integers_in_its_own_way_gets_them():
    model = nn.Sequential(tiny.Formula(lambda x: x / 255 if x.dtype == torch.uint8 else x), mlp())
    pixels = torch.randint(0, 255, (6, 3), dtype=torch.uint8)
    assert_close(cc.Subject(model).predict(pixels), model(pixels))


def test_the_error_for_a_wrong_width_is_not_about_types():
    with pytest.raises(cc.InputError, match="shapes cannot be multiplied"):
        cc.Subject(mlp()).predict(torch.ones(4, 5, dtype=torch.long))
