"""Padded batches, spared tokens and hybrid models: less work, and the results of plain hooks."""

import copy

import families
import pytest
import tiny
import torch
from torch import nn
from torch.testing import assert_close

import claimcard as cc
from claimcard.network.engine.fast import kernels, partial_layers
from claimcard.network.operations import open_session

CLOSE = {"atol": 5e-4, "rtol": 1e-4}


def ragged(lengths, each=4):
    return [torch.randint(5, tiny.VOCABULARY, (length,)) for length in lengths for _ in range(each)]


def pushes(site, count):
    return [cc.Add(site, torch.randn(32)) for _ in range(count)]


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "bloom", "bert"])
def test_256_texts_of_64_lengths_take_few_passes_and_equal_each_alone(kind):
    longer = {"gpt2": {"n_positions": 80}, "bloom": {}}.get(kind, {"max_position_embeddings": 80})
    model, texts, passes = tiny.model(kind, **longer), ragged(range(4, 68)), []
    subject = cc.Subject(model, answers=None if kind == "bert" else (7, 8))
    with model.register_forward_pre_hook(lambda *_: passes.append(1)):
        found = subject.predict(texts)
    assert len(passes) <= 16
    sites = [tiny.block(kind, 1) + position for position in ("", "@first", "@last", "@2")]
    states = subject.capture(texts, sites)
    for row in range(0, 256, 37):
        own, scores = tiny.by_hand(cc.Subject(model), texts[row], tiny.block(kind, 1))
        assert_close(found[row], scores if kind == "bert" else scores[-1, 7:9], **CLOSE)
        assert_close([states[site][row] for site in sites], [own.mean(0), own[0], own[-1], own[2]], **CLOSE)


def test_a_model_that_ignores_its_mask_is_not_padded():
    class Careless(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(tiny.VOCABULARY, 2)

        def forward(self, input_ids, attention_mask=None):
            return self.embed(input_ids).mean(1)

    model, texts = Careless(), ragged(range(3, 9), each=1)
    assert_close(cc.Subject(model).predict(texts), torch.cat([model(text[None]) for text in texts]).detach())


@pytest.fixture
def computed(computed, monkeypatch):
    """The tokens that each linear layer has been given, with even a tiny model's tokens spared."""
    monkeypatch.setattr(partial_layers, "MIN_BLOCK_WEIGHTS", 1)
    monkeypatch.setattr(partial_layers, "MIN_TOKENS", 1)
    return computed


def test_an_encoder_computes_only_the_tokens_that_change_and_are_read(computed):
    fast, plain = (tiny.subject("bert", engine=engine) for engine in ("auto", "plain"))
    texts, edits = ragged([12], each=8), pushes("bert.encoder.layer.0@first", 50)
    assert_close(fast.run(texts, edits), plain.run(texts, edits), **CLOSE)
    _, following, last = fast.module.bert.encoder.layer
    every_token = 50 * 8 * 12
    spared = [
        following.attention.self.key,
        following.attention.self.value,
        last.attention.self.query,
        last.output.dense,
    ]
    assert max(computed[layer] for layer in spared) < every_token / 5
    assert min(computed[layer] for layer in (following.output.dense, last.attention.self.key)) >= every_token


@pytest.mark.parametrize("kind", ["bert", "llama", "vit"])
def test_spared_tokens_never_show_in_a_capture_or_an_edit(kind, computed):
    fast, plain = (tiny.subject(kind, engine=engine) for engine in ("auto", "plain"))
    inputs = tiny.inputs(kind)
    last = fast.sites(inputs)[-1]
    inside = next(
        f"{last.path}.{name}"
        for name, part in fast.module.get_submodule(last.path).named_modules()
        if getattr(part, "out_features", 0) == 48
    )
    for sites in ([last], [last.path], [f"{inside}@1", last], [f"{inside}@{last.position}"]):
        assert_close(fast.capture(inputs, sites), plain.capture(inputs, sites), **CLOSE)
    edits = [*pushes(last, 3), *pushes(f"{last.path}:input@1", 3), cc.Patch(last.path, donors=[0, 1, 2, 3, 4])]
    assert_close(fast.run(inputs, edits), plain.run(inputs, edits), **CLOSE)


def test_edits_of_the_state_that_the_head_reads_run_no_block_again(computed):
    subject, site = tiny.subject("bert"), cc.Site("bert.encoder.layer.2", position="first")
    texts, run = ragged([9, 12], each=20), (cc.Patch(site, donors=torch.randperm(40)),)
    with open_session(subject, texts) as session:
        session.capture([site])
        computed.clear()
        found = session.run([run])
    assert computed[subject.module.bert.encoder.layer[0].output.dense] < 100
    assert_close(found, tiny.subject("bert", engine="plain").run(texts, [run]), **CLOSE)


@pytest.mark.parametrize(
    ("family", "path"),
    [
        ("qwen3_next", "a copied cache"),
        ("jamba", "a copied cache"),
        ("lfm2", "a copied cache"),
        ("gemma4_text", "a shared prefix"),
    ],
)
def test_hybrids_and_models_that_share_keys_keep_a_fast_path(family, path):
    model, texts = families.model("causal", family, "eager"), ragged([9, 7], each=2)
    fast, plain = (cc.Subject(model, answers=(5, 6), engine=engine) for engine in ("auto", "plain"))
    edits = [*pushes("model.layers.0@last", 2), *pushes("model.layers.2@last", 2)]
    assert_close(fast.run(texts, edits), plain.run(texts, edits), **CLOSE)
    assert fast.last_engine == path
    # Gemma 4 drops all tokens but the last from its later layers, if it is told that only that one is read.
    (first,) = fast.capture(texts, ["model.layers.3@first"]).values()
    assert_close(first[0], tiny.by_hand(cc.Subject(model), texts[0], "model.layers.3")[0][0], **CLOSE)


def test_a_cache_is_checked_on_a_row_that_has_a_prefix():
    """Jamba cannot go on from its cache by two tokens, and the shortest text here would not show that."""
    model, texts = families.model("causal", "jamba", "eager"), ragged([2, 3, 10], each=2)
    fast, plain = (cc.Subject(model, answers=(5, 6), engine=engine) for engine in ("auto", "plain"))
    edits = pushes("model.layers.0@-2", 4)
    assert_close(fast.run(texts, edits), plain.run(texts, edits), **CLOSE)


@pytest.mark.parametrize("family", ["jamba", "lfm2"])
def test_a_hybrids_mlps_are_scanned(family):
    subject = cc.Subject(families.model("causal", family, "eager"), tiny.tokenizer(), answers=tiny.ANSWERS)
    found = cc.scan(subject, tiny.taste_examples(8), "mlps", pairs=2)
    assert found.sites == [
        f"model.layers.{index}.feed_forward@last" for index in range(len(subject.module.model.layers))
    ]


def test_16_bit_products_are_widened_where_the_processor_lacks_them(monkeypatch):
    monkeypatch.setattr(kernels, "_lacks_arithmetic_for", lambda dtype: True)
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)).bfloat16()
    rows = torch.randn(16, 256).bfloat16()
    first, last = (copy.deepcopy(layer).float() for layer in model)
    # The first layer rounds once, and the last not at all.
    assert_close(cc.Subject(model).predict(rows), last(first(rows.float()).bfloat16().float()), atol=1e-5, rtol=0)


def test_flash_attention_is_given_no_mask_of_ours(monkeypatch):
    from transformers import AttentionInterface, AttentionMaskInterface

    def flash(module, query, key, value, attention_mask, **options):
        """As the real kernel, it takes only a mask of padding, and aligns its queries with the last keys."""
        assert attention_mask is None or attention_mask.ndim == 2
        allowed = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(key.shape[2] - query.shape[2])
        result = nn.functional.scaled_dot_product_attention(query, key, value, allowed, enable_gqa=True)
        return result.transpose(1, 2), None

    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_stand_in", flash)
    masks = AttentionMaskInterface._global_mapping
    monkeypatch.setitem(masks, "flash_stand_in", masks["flash_attention_2"])
    fast, plain = (tiny.subject("llama", engine=engine) for engine in ("auto", "plain"))
    fast.module.config._attn_implementation_internal = "flash_stand_in"
    texts, edits = ragged([8]), pushes("model.layers.1@-2", 5)
    assert_close(fast.run(texts, edits), plain.run(texts, edits), **CLOSE)
    assert fast.last_engine == "a copied cache"


@pytest.mark.parametrize(("most", "options"), [(1, {}), (6, {"batch_size": 64})])
def test_running_out_of_memory_in_the_survey_or_at_a_given_batch_size(most, options):
    def limited(states):
        if len(states) > most:
            raise torch.OutOfMemoryError("out of memory")
        return 2 * states

    rows, vectors = torch.randn(20, 3), torch.randn(9, 3)
    found = cc.Subject(tiny.formula(limited), **options).run(rows, [cc.Add("state", vector) for vector in vectors])
    assert_close(found, 2 * (rows + vectors[:, None]))


@pytest.mark.parametrize("memory", [None, 2e-3])
def test_an_audit_does_not_rerun_the_layers_before_a_site(computed, memory):
    """With little memory only some rows are kept, and the others are run again."""
    subject, examples = tiny.subject("bert", memory=memory), tiny.taste_examples()
    found = cc.audit(subject, examples, ["bert.encoder.layer.1@first"])
    passes = computed[subject.module.bert.encoder.layer[0].output.dense] / sum(
        len(subject.tokenizer.encode(text)) for text in examples.inputs.items
    )
    assert (1 < passes < 1.5) if memory is None else passes > 2
    expected = cc.audit(tiny.subject("bert", engine="plain"), examples, ["bert.encoder.layer.1@first"])
    assert found.sites[0].effect.m == pytest.approx(expected.sites[0].effect.m, abs=1e-4)
