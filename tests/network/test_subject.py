import pytest
import tiny
import torch
import transformers
from PIL import Image
from torch import nn
from torch.testing import assert_close

import claimcard as cc


def names(model, inputs=None):
    return [str(site) for site in (model if isinstance(model, cc.Subject) else cc.Subject(model)).sites(inputs)]


def test_default_sites_of_transformers_are_at_the_position_that_the_head_reads():
    assert names(tiny.subject("gpt2")) == [f"transformer.h.{index}@last" for index in range(3)]
    assert names(tiny.subject("bert")) == [f"bert.encoder.layer.{index}@first" for index in range(3)]
    assert [site.position for site in tiny.subject("vit").sites(tiny.inputs("vit"))] == ["first"] * 3


def test_default_sites_of_a_resnet_are_its_whole_blocks():
    expected = [f"resnet.encoder.stages.{stage}.layers.{layer}" for stage in (0, 1) for layer in (0, 1)]
    assert names(tiny.subject("resnet"), tiny.inputs("resnet")) == expected


def test_default_sites_of_plain_models():
    relu = nn.ReLU()
    assert names(
        nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    ) == ["1", "4"]
    assert names(nn.Sequential(nn.Linear(3, 8), relu, nn.Linear(8, 8), relu, nn.Linear(8, 1), nn.Sigmoid())) == [
        "1#0",
        "1#1",
    ]
    assert names(nn.Linear(3, 2)) == [":input"]
    convolutions = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    assert names(nn.Sequential(*convolutions, nn.Linear(4, 2))) == ["2"]


def test_a_head_that_averages_tokens_gets_whole_sites():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    model = nn.Sequential(nn.Embedding(9, 8), encoder, tiny.Formula(lambda h: h.mean(1)), nn.Linear(8, 2))
    assert names(model) == ["1.layers.0", "1.layers.1"]


def test_a_decoder_classifier_without_a_padding_id_runs():
    model = transformers.GPT2ForSequenceClassification(tiny.model("gpt2", pad_token_id=None).config).eval()
    subject = cc.Subject(model, tiny.tokenizer())
    assert_close(subject.predict(tiny.TEXTS), torch.stack([tiny.by_hand(subject, text)[1] for text in tiny.TEXTS]))
    assert subject.sites()[0].position == "last"


def test_images_and_dicts_reach_a_plain_module():
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.AdaptiveAvgPool2d(1))
    images = [Image.new("RGB", (4, 4), (255, 0, 51)), Image.new("L", (6, 5), 102)]
    expected = model(torch.tensor([[1, 0, 0.2], [0.4, 0.4, 0.4]])[..., None, None]).flatten(1)
    assert_close(cc.Subject(model).predict(images), expected.detach())
    bilinear, left, right = nn.Bilinear(2, 3, 2), torch.randn(4, 2), torch.randn(4, 3)
    assert_close(cc.Subject(bilinear).predict({"input1": left, "input2": right}), bilinear(left, right).detach())


def test_a_model_without_a_head_can_be_captured_and_needs_a_score():
    model, tokenizer = tiny.model("bert").bert, tiny.tokenizer()
    assert cc.Subject(model, tokenizer).capture(tiny.TEXTS, ["encoder.layer.0"])["encoder.layer.0"].shape == (5, 32)
    with pytest.raises(cc.InputError, match="score=function"):
        cc.Subject(model, tokenizer).predict(tiny.TEXTS)
    assert cc.Subject(model, tokenizer, score=lambda result: result.pooler_output[:, :3]).predict(tiny.TEXTS).shape == (
        5,
        3,
    )


def test_a_text_longer_than_the_model_takes_is_refused():
    with pytest.raises(cc.InputError, match="33 tokens, and the model accepts 32"):
        tiny.subject("gpt2").predict(["so " * 33])


def test_loading_a_function(tmp_path):
    (tmp_path / "m.py").write_text("import torch\ndef build():\n    return torch.nn.Linear(3, 1)\n")
    assert cc.Subject.load(f"{tmp_path / 'm.py'}:build", output="value").output == "value"
    for source, message in [
        ("m.py:bild", "Did you mean 'build'"),
        ("m.py", "file.py:function"),
        ("n.py:f", "not exist"),
    ]:
        with pytest.raises(cc.InputError, match=message):
            cc.Subject.load(tmp_path / source)


def test_a_folder_of_pickled_weights_or_without_a_tokenizer_is_refused(tmp_path):
    model = tiny.model("bert")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(cc.InputError, match="safetensors"):
        cc.Subject.load(tmp_path)
    model.save_pretrained(tmp_path)
    with pytest.raises(cc.InputError, match="tokenizer"):
        cc.Subject.load(tmp_path).predict(tiny.TEXTS)
