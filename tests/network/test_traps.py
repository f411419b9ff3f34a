"""Ways in which running a model goes silently wrong, each with its right answer."""

import socket

import pytest
import tiny
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import claimcard as cc

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("padded", [False, True])
def test_a_short_text_gives_the_same_state_beside_a_long_one(kind, side, padded):
    subject, path = tiny.subject(kind), tiny.block(kind, 1)
    subject.tokenizer.padding_side = side
    alone = tiny.by_hand(subject, tiny.TEXTS[0], path)[0]
    inputs = subject.tokenizer(tiny.TEXTS[:2], padding=True, return_tensors="pt") if padded else tiny.TEXTS[:2]
    states = subject.capture(inputs, [f"{path}@last", f"{path}@first", f"{path}@all"])
    ordinary = alone[1:-1] if kind == "bert" else alone
    assert_close([value[0] for value in states.values()], [alone[-1], alone[0], ordinary.mean(0)], **CLOSE)
    assert subject.tokenizer.padding_side == side


def test_each_member_of_a_pair_uses_its_own_positions():
    texts = ["the soup was good today and", "the soup was not very bad today and"]
    subject, path = tiny.subject("gpt2"), "transformer.h.0"
    short, long = (tiny.by_hand(subject, text, path)[0] for text in texts)
    examples = cc.Examples(texts, ["good", "bad"], pair=[0, 0])
    found = subject.run(examples, [cc.Patch(f"{path}@{position}", donors=[1, 0]) for position in ("last", "diff")])
    states = [
        (torch.cat([short[:-1], long[-1:]]), torch.cat([long[:-1], short[-1:]])),
        (torch.cat([short[:3], long[5:6], short[4:]]), torch.cat([long[:3], short[[3, 3, 3]], long[6:]])),
    ]
    for run, pair in zip(found, states, strict=True):
        for scores, text, state in zip(run, texts, pair, strict=True):
            assert_close(scores, tiny.by_hand(subject, text, path, lambda _, state=state: state)[1], **CLOSE)


def test_a_chat_template_gives_one_start_token():
    tokenizer = tiny.tokenizer("[CLS] $A")
    tokenizer.chat_template = "{{ bos_token }} {{ messages[0]['content'] }}{% if add_generation_prompt %} so{% endif %}"
    plain, chat = (cc.Subject(tiny.model("llama"), tokenizer, answers=tiny.ANSWERS, chat=on) for on in (False, True))
    expected = tiny.by_hand(plain, "the soup so")[1]
    assert_close(chat.predict(["the soup"])[0], expected, **CLOSE)
    assert_close(plain.predict(["[CLS] the soup so"])[0], expected, **CLOSE)


def test_answers_resolve_in_context():
    with pytest.raises(cc.InputError, match="Begin the answer with a space"):
        tiny.subject("gpt2", answers=("good", "bad")).predict(["the soup was"])
    with pytest.raises(cc.InputError, match="not in the model's vocabulary"):
        tiny.subject("gpt2", answers=(" good", " fine")).predict(["the soup was"])


def test_a_longer_answer_is_scored_whole():
    subject = tiny.subject("llama", answers=(" very good", " very bad", " bad"))
    expected = []
    for answer in subject.answers:
        ids = torch.tensor(subject.tokenizer.encode("the soup was" + answer))
        steps = subject.module(ids[None]).logits[0].log_softmax(-1)
        expected.append(sum(steps[at - 1, ids[at]] for at in range(3, len(ids))))
    assert_close(subject.predict(["the soup was"])[0], torch.stack(expected).detach(), **CLOSE)


def test_a_masked_model_is_read_at_its_mask():
    subject, texts = (
        tiny.subject("masked", answers=("good", "bad")),
        ["the soup was [MASK] today", "[MASK] tea is so bad"],
    )
    ids = subject.tokenizer.convert_tokens_to_ids(["good", "bad"])
    logits = subject.module(torch.tensor(subject.tokenizer(texts)["input_ids"])).logits.detach()
    assert_close(subject.predict(texts), logits[[0, 1], [4, 1]][:, ids], **CLOSE)
    assert subject.sites(texts)[0].position == "mask"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_loads_as_fp32_unless_asked(tmp_path, dtype):
    tiny.model("neox").to(dtype).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    full, half = (cc.Subject.load(tmp_path, answers=tiny.ANSWERS, dtype=asked) for asked in (None, dtype))
    assert (full.module.dtype, half.module.dtype) == (torch.float32, dtype)
    site, edit = "gpt_neox.layers.1@last", cc.Add("gpt_neox.layers.1@last", torch.randn(32))
    assert half.capture(tiny.TEXTS, [site])[site].dtype == torch.float32
    assert_close(half.run(tiny.TEXTS, [edit]), full.run(tiny.TEXTS, [edit]), atol=0.3, rtol=0)


def test_tensor_and_tuple_outputs_give_the_same_result():
    as_tensor, as_tuple = tiny.formula(lambda h: h), tiny.formula(lambda h: h[0], lambda x: (x, None, -x))
    rows, edits = torch.randn(4, 3), [cc.Patch("state", donors=[1, 2, 3, 0])]
    for subject in map(cc.Subject, (as_tensor, as_tuple)):
        assert torch.equal(subject.capture(rows, ["state"])["state"], rows)
        assert torch.equal(subject.run(rows, edits)[0], rows.roll(-1, 0))


def test_in_place_operations_overwrite_no_capture_donor_or_input():
    model = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True), nn.Linear(3, 2))
    rows, donor = torch.randn(6, 3), torch.randn(6, 3)
    kept = rows.clone(), donor.clone()
    assert torch.equal(cc.Subject(model).capture(rows, ["0"])["0"], kept[0])
    first, second = cc.Subject(model).run(rows, [cc.Patch("0", donor)] * 2)
    assert_close((rows, donor, first), (*kept, second))


def test_a_module_that_fires_twice_or_never_is_an_error():
    albert = tiny.subject("albert")
    shared = "albert.encoder.albert_layer_groups.0"
    with pytest.raises(cc.InputError, match=r"runs 3 time.*#0"):
        albert.capture(tiny.TEXTS, [shared])
    first, last = albert.capture(tiny.TEXTS, [f"{shared}#0@first", f"{shared}#2@first"]).values()
    assert not torch.allclose(first, last)
    assert [site.call for site in albert.sites()] == [0, 1, 2]
    with pytest.raises(cc.InputError, match=r"never runs.*transformer\.h\.0"):
        tiny.subject("gpt2").capture(tiny.TEXTS, ["transformer.h"])


def test_an_edit_that_does_not_land_on_some_inputs_is_an_error():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.expert = nn.Identity()

        def forward(self, x):
            return self.expert(x) if x.min() >= 0 else x

    rows = torch.tensor([[1.0], [1.0], [1.0], [-1.0]])
    with pytest.raises(cc.InputError, match="ran 0 time"):
        cc.Subject(Routed()).run(rows, [cc.Add("expert", [1.0])])


def test_the_feature_axis_is_inferred_or_declared():
    first = nn.Sequential(nn.Conv2d(3, 5, 1), nn.ReLU(), nn.Flatten())
    last = nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Flatten())
    images = torch.randn(2, 3, 5, 5)
    assert_close(cc.Subject(first).capture(images, ["1"])["1"], first[:2](images).mean((2, 3)))
    assert_close(cc.Subject(last).capture(images, ["1"])["1"], last[:2](images).mean((1, 2)))
    assert_close(cc.Subject(last).capture(images, ["1/axis=1"])["1/axis=1"], last[:2](images).mean((2, 3)))


def test_the_batch_axis_is_checked():
    swin = tiny.subject("swin")
    windows = next(name for name, _ in swin.module.named_modules() if name.endswith("attention"))
    with pytest.raises(cc.InputError, match="split into windows"):
        swin.capture(tiny.inputs("swin"), [windows])
    time_first, rows = tiny.formula(lambda h: h[-1], lambda x: x.transpose(0, 1)), torch.randn(3, 3, 4)
    assert torch.equal(cc.Subject(time_first).capture(rows, ["state@last"])["state@last"], rows[:, -1])


@pytest.mark.parametrize("fail_at", [1, 2, 5, 9, None])
def test_the_model_is_left_as_it_was_found(fail_at):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(1))

        def forward(self, x):
            self.seen += 1
            calls.append(1)
            if len(calls) == fail_at:
                raise RuntimeError("midway")
            return x

    calls = []
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.ReLU(), Counter(), nn.Linear(8, 2))
    model[2].eval()
    model[0].bias.requires_grad_(False)
    model[0].register_forward_hook(lambda module, args, output: output * 2)
    before, random_state = tiny.snapshot(model), torch.get_rng_state()
    if fail_at is None:
        cc.audit(model, tiny.paired(20))
    else:
        with pytest.raises(RuntimeError, match="midway"):
            cc.audit(model, tiny.paired(20))
    assert tiny.snapshot(model) == before
    assert torch.equal(torch.get_rng_state(), random_state)


def test_results_repeat_with_dropout_left_on():
    subject = tiny.subject("bert")
    expected = subject.predict(tiny.TEXTS)
    subject.module.train()
    assert torch.equal(subject.predict(tiny.TEXTS), expected)


@pytest.mark.parametrize(
    ("function", "message"),
    [(nn.functional.dropout, "different outputs for the same input"), (lambda h: h - h.mean(0), "others in its batch")],
)
def test_a_model_whose_output_wanders_is_refused(function, message):
    with pytest.raises(cc.InputError, match=message):
        cc.Subject(tiny.formula(function)).predict(torch.randn(8, 16))


@pytest.mark.parametrize("kind", ["gpt2", "vit"])
def test_the_last_block_is_captured_before_the_final_norm_by_our_own_hooks(kind):
    subject, inputs = tiny.subject(kind), tiny.inputs(kind)
    site, before = subject.sites(inputs)[-1], tiny.snapshot(subject.module)
    state = subject.capture(inputs, [site])[site][0]
    assert tiny.snapshot(subject.module) == before
    assert_close(state, tiny.by_hand(subject, inputs[0], site.path)[0][-(kind == "gpt2")], **CLOSE)


def test_a_cache_among_the_inputs_is_refused_and_not_grown():
    cache = transformers.DynamicCache()
    with pytest.raises(cc.InputError, match="cache"):
        tiny.subject("gpt2").predict({"input_ids": torch.tensor([[5, 6]]), "past_key_values": cache})
    assert cache.get_seq_length() == 0


def test_head_sites_work_with_grouped_query_attention():
    subject, path = tiny.subject("llama"), "model.layers.1.self_attn"
    joined = subject.capture(tiny.TEXTS, [f"{path}.o_proj:input@last"])[f"{path}.o_proj:input@last"]
    heads = subject.capture(tiny.TEXTS, [cc.Site(path, position="last", head=head) for head in range(4)])
    assert_close(torch.cat(list(heads.values()), 1), joined)

    def second_key_head(state):
        state[:, 8:] += 1
        return state

    found = subject.run(tiny.TEXTS[:1], [cc.Add(f"{path}.k_proj/head=1", torch.ones(8))])
    assert_close(found[0, 0], tiny.by_hand(subject, tiny.TEXTS[0], f"{path}.k_proj", second_key_head)[1], **CLOSE)
    with pytest.raises(cc.InputError, match="has 2 heads"):
        subject.capture(tiny.TEXTS, [f"{path}.k_proj/head=2"])


@pytest.mark.parametrize("device", DEVICES)
def test_edits_follow_the_activations_device_and_type(device):
    subject = tiny.subject("gpt2")
    site = "transformer.h.1@last"
    edits = [cc.Erase(site, cc.Subspace.orthogonal(torch.randn(32, 2))), cc.Patch(site, donors=[1, 2, 3, 4, 0])]
    expected = subject.run(tiny.TEXTS, edits)
    subject.module.to(device, torch.float64)
    assert_close(subject.run(tiny.TEXTS, edits), expected.double(), **CLOSE)


def test_edits_follow_an_activation_that_moves_to_another_device():
    seen = []
    model = tiny.formula(lambda h: seen.append(h.device.type) or torch.ones(len(h), 2), lambda x: x.to("meta"))
    edits = [cc.Erase("state", cc.Subspace.orthogonal(torch.randn(3))), cc.Add("state", torch.randn(3), 2)]
    assert cc.Subject(model).run(torch.randn(4, 3), edits).shape == (2, 4, 2)
    assert set(seen) == {"meta"}


def test_nothing_stale_survives_a_change_of_weights():
    subject, edit = tiny.subject("gpt2"), cc.Patch("transformer.h.1@last", donors=[1, 2, 3, 4, 0])
    subject.run(tiny.TEXTS, [edit] * 3)
    subject.module.load_state_dict(tiny.model("gpt2", seed=1).state_dict())
    assert_close(subject.run(tiny.TEXTS, [edit] * 3), tiny.subject("gpt2", seed=1).run(tiny.TEXTS, [edit] * 3))


@pytest.mark.parametrize("kind", [*tiny.CAUSAL, "bert", "albert", *tiny.IMAGE])
def test_patching_the_last_default_site_gives_the_donors_logits(kind):
    subject, inputs, donors = tiny.subject(kind), tiny.inputs(kind), [1, 2, 3, 4, 0]
    patched = subject.run(inputs, [cc.Patch(subject.sites(inputs)[-1], donors=donors)])[0]
    assert_close(patched, torch.stack([tiny.by_hand(subject, inputs[donor])[1] for donor in donors]), **CLOSE)


def test_blocks_are_found_in_a_wrapped_model():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.anything = nn.ModuleDict({"inner": tiny.model("bert")})

        def forward(self, ids):
            return self.anything["inner"](ids).logits

    sites = cc.Subject(Wrapper(), tiny.tokenizer("[CLS] $A [SEP]")).sites(tiny.TEXTS)
    assert list(map(str, sites)) == [f"anything.inner.bert.encoder.layer.{index}@first" for index in range(3)]


def test_a_saved_folder_loads_without_a_network(tmp_path, monkeypatch):
    subject = tiny.subject("bert")
    subject.module.save_pretrained(tmp_path)
    subject.tokenizer.save_pretrained(tmp_path)
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **kwargs: attempts.append(args) or [])
    assert_close(cc.Subject.load(tmp_path).predict(tiny.TEXTS), subject.predict(tiny.TEXTS), **CLOSE)
    assert not attempts


@pytest.mark.parametrize("position", ["first", 2, "last", "all"])
def test_generation_counts_positions_from_the_start(position):
    subject, text = tiny.subject("llama"), "the soup at home was"
    vector = 20 * torch.randn(32)
    edit = cc.Add(cc.Site("model.layers.0", position=position), vector)
    cached, uncached = (
        subject.generate(text, [edit], max_new_tokens=6, use_cache=on, suppress_tokens=list(range(5)))
        for on in (True, False)
    )

    def push(module, args, state):
        state[:, {"first": 0, 2: 2, "last": slice(4, None), "all": slice(None)}[position]] += vector

    ids = subject.tokenizer.encode(text)
    with subject.module.model.layers[0].register_forward_hook(push), torch.no_grad():
        for _ in range(6):
            ids.append(5 + int(subject.module(torch.tensor([ids])).logits[0, -1, 5:].argmax()))
    assert cached == uncached == subject.tokenizer.decode(ids[5:])


def test_a_doubted_device_must_match_the_cpu(monkeypatch):
    class Faulty(nn.Linear):
        def forward(self, x):
            return super().forward(x) + (self is faulty)

    faulty = Faulty(3, 2)
    monkeypatch.setattr("claimcard.network.tracing.trace.CPU_CHECKED_DEVICES", ("cpu",))
    assert cc.Subject(nn.Linear(3, 2)).predict(torch.randn(4, 3)).shape == (4, 2)
    with pytest.raises(cc.InputError, match="differs from the CPU's"):
        cc.Subject(faulty).predict(torch.randn(4, 3))
