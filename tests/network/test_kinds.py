"""One contract for every kind of model: an audit completes, and its effects are those of a plain hook."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
import tiny
import torch
import transformers
from PIL import Image
from torch import nn

import claimcard as cc

PAIRS = 10
TEXTS = [text for _, text, _ in tiny.taste_rows(PAIRS)]
GOOD, BAD, VERY, NOT = tiny.tokenizer().convert_tokens_to_ids(["good", "bad", "very", "not"])
VISION = {**tiny.LAYERS, "image_size": 16, "patch_size": 8, "initializer_range": 0.25}


@dataclass
class Case:
    """`scores` runs one input through `module` with no help from the library. `last` finds its last token."""

    subject: cc.Subject
    inputs: Any
    scores: Any
    module: Any = None
    last: Any = lambda item: -1
    sites: Any = None
    tolerance: float = 2e-4


def ids(text, template=None):
    return torch.tensor([tiny.tokenizer(template).encode(text)])


def next_word(model):
    return lambda text: model(ids(text)).logits[0, -1, [GOOD, BAD]]


def language_model(model, **options):
    return Case(cc.Subject(model, tiny.tokenizer(), answers=tiny.ANSWERS), TEXTS, next_word(model), **options)


def images():
    pixels = np.random.default_rng(0).integers(0, 160, (PAIRS, 16, 16, 3), dtype=np.uint8)
    return [Image.fromarray(each + shift) for each in pixels for shift in (0, 90)]


def image_processor():
    return transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)


def t5(folder):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=tiny.VOCABULARY, **sizes)).eval()

    def scores(text):
        def likelihood(answer):
            return -model(ids(text, "$A [SEP]"), labels=torch.tensor([answer])).loss * len(answer)

        return torch.stack([likelihood([VERY, GOOD]), likelihood([BAD])])

    subject = cc.Subject(model, tiny.tokenizer("$A [SEP]"), answers=("very good", "bad"))
    assert [site.path.split(".")[0] for site in subject.sites(TEXTS)] == ["encoder"] * 2 + ["decoder"] * 2
    return Case(subject, TEXTS, scores, last=lambda text: 0)


def chat(folder):
    model, tokenizer = tiny.model("llama"), tiny.tokenizer("[CLS] $A")
    tokenizer.chat_template = "[CLS] {% for turn in messages %}{{ turn.content }} [SEP] {% endfor %}so"
    subject = cc.Subject(model, tokenizer, answers=tiny.ANSWERS, chat=True)
    return Case(subject, TEXTS, lambda text: next_word(model)(f"[CLS] {text} [SEP] so"))


def long_answers(folder):
    model = tiny.model("gpt2")

    def likelihood(text, answer):
        logits = model(torch.cat([ids(text), torch.tensor([answer])], 1)).logits[0, -len(answer) - 1 : -1]
        return logits.log_softmax(-1)[range(len(answer)), answer].sum()

    return Case(
        cc.Subject(model, tiny.tokenizer(), answers=(" very good", " not very good")),
        TEXTS,
        lambda text: torch.stack([likelihood(text, [VERY, GOOD]), likelihood(text, [NOT, VERY, GOOD])]),
        last=lambda text: len(text.split()) - 1,
    )


def sentence_pairs(folder):
    model = tiny.model("bert")
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(tiny.SPECIALS + tiny.WORDS)})
    inputs = [(text, "the soup is good") for text in TEXTS]
    return Case(
        cc.Subject(model, tokenizer), inputs, lambda two: model(**tokenizer(*two, return_tensors="pt")).logits[0]
    )


def embeddings(folder):
    model, query = tiny.model("bert").bert, torch.randn(32)

    def score(result):
        return torch.cosine_similarity(result.last_hidden_state.mean(1), query[None])

    subject = cc.Subject(model, tiny.tokenizer("[CLS] $A [SEP]"), score=score, output="value")
    return Case(subject, TEXTS, lambda text: score(model(ids(text, "[CLS] $A [SEP]"))))


def clip(folder):
    config = transformers.CLIPConfig(text_config=tiny.DECODER, vision_config=VISION, projection_dim=16)
    model, tokenizer, prepare = transformers.CLIPModel(config).eval(), tiny.tokenizer("$A [SEP]"), image_processor()
    prompts = ["a very good pie", "a cake"]

    def scores(image):
        texts = tokenizer(prompts, padding=True, return_tensors="pt")
        return model(**texts, **prepare(image, return_tensors="pt")).logits_per_image[0]

    return Case(cc.Subject(model, tokenizer, preprocess=prepare, answers=prompts), images(), scores)


def llava(folder):
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION),
        text_config=transformers.LlamaConfig(**tiny.DECODER),
        image_token_index=4,
        image_seq_length=4,
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    layout = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(image_processor(), tiny.tokenizer(), image_token="[MASK]", **layout)

    def scores(item):
        return model(**processor(item[0], f"[MASK] {item[1]}", return_tensors="pt")).logits[0, -1, [GOOD, BAD]]

    inputs = [(image, tiny.TEXTS[row // 2 % 2]) for row, image in enumerate(images())]
    return Case(cc.Subject(model, preprocess=processor, answers=tiny.ANSWERS), inputs, scores)


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")).eval()


def adapter(folder):
    return language_model(with_lora(tiny.model("llama")))


def saved_adapter(folder):
    tiny.model("llama").save_pretrained(folder / "base")
    tiny.tokenizer().save_pretrained(folder / "base")
    model = with_lora(transformers.AutoModelForCausalLM.from_pretrained(folder / "base"))
    model.save_pretrained(folder / "adapter")
    return Case(cc.Subject.load(folder / "adapter", device="cpu", answers=tiny.ANSWERS), TEXTS, next_word(model), model)


def dynamically_quantised(folder):
    with warnings.catch_warnings(action="ignore"):
        return language_model(torch.ao.quantization.quantize_dynamic(tiny.model("llama"), {nn.Linear}))


def statically_quantised(folder):
    quantization, inputs = torch.ao.quantization, torch.as_tensor(tiny.paired(PAIRS).inputs.items)
    layers = (quantization.QuantStub(), nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2), quantization.DeQuantStub())
    model = nn.Sequential(*layers).eval()
    with warnings.catch_warnings(action="ignore"):
        model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        quantization.prepare(model, inplace=True)(inputs)
        quantization.convert(model, inplace=True)
    return Case(cc.Subject(model), inputs, lambda row: model(row[None])[0])


def compiled(folder):
    """Its graph is traced before any hook is set."""
    model = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 2))
    inputs = torch.as_tensor(tiny.paired(PAIRS).inputs.items)
    fast = torch.compile(model, backend="eager")
    fast(inputs)
    return Case(cc.Subject(fast), inputs, lambda row: model(row[None])[0])


def compiled_in_place(folder):
    model, twin = tiny.model("gpt2"), tiny.model("gpt2")
    model.transformer.h[1].mlp.compile(backend="eager")
    model(ids(TEXTS[0]))
    subject = cc.Subject(model, tiny.tokenizer(), answers=tiny.ANSWERS)
    return Case(subject, TEXTS, next_word(twin), twin, sites=["transformer.h.1.mlp.act@last", "transformer.h.0@last"])


def bridge(folder):
    bridges = pytest.importorskip("transformer_lens.model_bridge")
    tiny.model("gpt2").save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    model = bridges.TransformerBridge.boot_transformers(str(folder), device="cpu")
    subject = cc.Subject(model, tiny.tokenizer(), answers=tiny.ANSWERS)
    return Case(subject, TEXTS, lambda text: model(ids(text))[0, -1, [GOOD, BAD]])


def bridge_by_hook_names(folder):
    case = bridge(folder)
    case.sites = ["blocks.1.hook_resid_post@last", "blocks.0.hook_mlp_out", "blocks.2.hook_resid_pre@last"]
    return case


def spread(folder):
    """One block stays on the disk between its calls. Where there is a GPU, another is there."""
    pytest.importorskip("accelerate")
    twin = tiny.model("llama")
    twin.save_pretrained(folder)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.2", "model.norm", "lm_head"], "cpu")
    places |= {"model.layers.0": 0 if torch.cuda.is_available() else "cpu", "model.layers.1": "disk"}
    model = type(twin).from_pretrained(folder, device_map=places, offload_folder=folder / "offloaded")
    return Case(cc.Subject(model, tiny.tokenizer(), answers=tiny.ANSWERS), TEXTS, next_word(twin), twin)


def margin(case, item, site=None, donor=None):
    """The tested output for one input, with the donor's state at the site."""
    module, given, taking = case.module or case.subject.module, [], False

    def hook(_, args, output):
        state = output[0] if isinstance(output, tuple) else output
        if not taking:
            return given.append(state.clone())
        if site.position is None:
            state = given.pop(0)
        else:
            at, state = case.last(item) if site.position == "last" else 0, state.clone()
            state[:, at] = given.pop(0)[:, at]
        return (state, *output[1:]) if isinstance(output, tuple) else state

    with torch.no_grad():
        if site is None:
            scores = case.scores(item)
        else:
            part = getattr(module, "hook_dict", {}).get(site.path) or module.get_submodule(site.path)
            with part.register_forward_hook(hook):
                case.scores(donor)
                taking = True
                scores = case.scores(item)
    return float(scores[1] - scores[0] if len(scores) == 2 else scores[0])


KINDS = [t5, chat, long_answers, sentence_pairs, embeddings, clip, llava, adapter, saved_adapter, spread]
KINDS += [dynamically_quantised, statically_quantised, compiled, compiled_in_place, bridge, bridge_by_hook_names]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_an_audits_effects_are_those_of_a_plain_hook(kind, tmp_path):
    case = kind(tmp_path)
    card = cc.audit(case.subject, cc.Examples(case.inputs, [0, 1] * PAIRS, pair=np.arange(2 * PAIRS) // 2), case.sites)
    pairs = list(zip(case.inputs[::2], case.inputs[1::2], strict=True))
    swapped = np.mean([margin(case, second) - margin(case, first) for first, second in pairs])
    assert card.input_effect.mean == pytest.approx(swapped, abs=case.tolerance)
    assert abs(swapped) > 10 * case.tolerance
    for result in card.sites:
        site = cc.Site.parse(result.name)
        crossed = np.mean([margin(case, a, site, b) - margin(case, b, site, a) for a, b in pairs])
        assert result.effect.mean == pytest.approx((swapped + crossed) / 2, abs=case.tolerance), result.name
    assert sum(abs(result.effect.mean) > 10 * case.tolerance for result in card.sites) >= 1
