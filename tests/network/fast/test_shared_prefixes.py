"""Texts with common prefixes: each is computed once, and the results are those of each text alone."""

import math
import zlib
from functools import cache
from unittest import mock

import families
import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.testing import assert_close

import claimcard as cc
from claimcard.network.engine import reply_batches
from claimcard.network.engine.fast import decoding, tree_passes
from claimcard.network.tracing import trace

CLOSE = {"atol": 5e-4, "rtol": 1e-4}
SHARED = "a shared prefix"
SITE = "model.layers.1@last"


def prompts(count=24, shared=14):
    """Pairs of token ids with common instructions, a start of their own, and endings of different lengths."""
    generator = torch.Generator().manual_seed(0)

    def words(length):
        return torch.randint(5, tiny.VOCABULARY, (length,), generator=generator)

    instructions = words(shared)
    starts = [torch.cat([instructions, words(1 + pair % 3)]) for pair in range(count // 2)]
    return [torch.cat([start, words(extra)]) for start in starts for extra in (1, 3)]


def both(model, **options):
    return [cc.Subject(model, tiny.tokenizer(), engine=engine, **options) for engine in ("auto", "plain")]


@pytest.mark.parametrize("kind", ["gpt2", "neox", "llama", "gemma2"])
@pytest.mark.parametrize("options", [{}, {"memory": 1e-6}, {"batch_size": 5}])
def test_outputs_and_activations_are_those_of_each_text_alone(kind, options):
    model, texts, block = tiny.model(kind), prompts(), tiny.block(kind, 1)
    texts += [texts[0], texts[1][:16], texts[2][:1]]  # A repeat, a prefix of another text, and a single token.
    subject = cc.Subject(model, answers=(7, 8), **options)
    alone = [tiny.by_hand(cc.Subject(model), text, block) for text in texts]
    assert_close(subject.predict(texts), torch.stack([scores[-1, 7:9] for _, scores in alone]), **CLOSE)
    assert subject.last_engine == SHARED
    assert_close(
        subject.capture(texts, [f"{block}@last"])[f"{block}@last"][:, None],
        torch.stack([own[-1:] for own, _ in alone]),
        **CLOSE,
    )
    assert_close(subject.capture(texts, [block], pool=False)[block], [own for own, _ in alone], **CLOSE)


def test_an_audit_computes_the_instructions_and_each_pairs_start_once(computed):
    texts = prompts(400, shared=24)
    subject = cc.Subject(tiny.model("llama"), answers=(7, 8))
    examples = cc.Examples(texts, [0, 1] * 200, pair=np.arange(400) // 2)
    layer = subject.module.model.layers[0].mlp.up_proj
    distinct = len({tuple(text[:stop].tolist()) for text in texts for stop in range(1, len(text) + 1)})
    plain = sum(map(len, texts))
    checks = 20 * 30  # The trace, the verification and the rows that are run again, of at most 30 tokens each.
    assert cc.audit(subject, examples, sites=()).boundary.engine == SHARED
    assert distinct <= computed[layer] <= distinct + checks < 0.2 * plain
    computed.clear()
    cc.audit(subject, examples)
    assert computed[layer] < 0.4 * plain


def test_a_patch_of_every_position_reruns_only_the_tokens_after_the_first_difference(computed):
    texts, edit = prompts(200, shared=24), cc.Patch("model.layers.0@all", donors=np.arange(200) ^ 1)
    fast, plain = both(tiny.model("llama"), answers=(7, 8))
    found = fast.run(texts, [edit] * 10)
    assert computed[fast.module.model.layers[1].mlp.up_proj] < 0.15 * 10 * sum(map(len, texts))
    assert_close(found[:1], plain.run(texts, [edit]), **CLOSE)


def local_by_column(window):
    settings = {**tiny.TEXT, "hidden_size": 32, "num_layers": 2, "num_heads": 4, "window_size": window}
    config = transformers.GPTNeoConfig(**settings, attention_types=[[["global", "local"], 1]])
    return transformers.GPTNeoForCausalLM(config), "transformer.h.0@last"


def scaled_by_length():
    scales = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 17}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 2.0, **scales}
    return tiny.model("llama", rope_parameters=rope), SITE


@pytest.mark.parametrize("build", [lambda: local_by_column(22), scaled_by_length])
def test_a_model_whose_tokens_depend_on_the_layout_does_not_share(build):
    """Every text fits in GPT-Neo's window, which a lane of several texts would exceed."""
    model, site = build()
    fast, plain = both(model, answers=(7, 8))
    texts, edits = prompts(), [(), *(cc.Add(site, torch.randn(32)) for _ in range(4))]
    assert_close(fast.run(texts, edits), plain.run(texts, edits), **CLOSE)
    assert SHARED not in fast.last_engine


def test_texts_with_equal_ids_and_other_token_types_are_not_taken_for_one():
    ids = torch.stack([prompts()[0]] * 40)
    inputs = {"input_ids": ids, "token_type_ids": torch.randint(0, 2, ids.shape)}
    model = tiny.model("gpt2")
    assert_close(
        cc.Subject(model, answers=(7, 8)).predict(inputs), model(**inputs).logits[:, -1, 7:9].detach(), **CLOSE
    )


@pytest.mark.parametrize("sites", [(), [SITE]])
def test_a_wrong_cache_is_caught_even_after_the_first_verification(sites, monkeypatch):
    start = tree_passes.Tree.start

    def corrupting(self, texts, stops):
        found = start(self, texts, stops)
        if not self.spreads_keys:
            self._buffers[0, 1][0] += 1
        return found

    monkeypatch.setattr(tree_passes.Tree, "start", corrupting)
    examples = cc.Examples(prompts(60), [0, 1] * 30, pair=np.arange(60) // 2)
    found, expected = (cc.audit(subject, examples, sites) for subject in both(tiny.model("llama"), answers=(7, 8)))
    assert found.input_effect.mean == pytest.approx(expected.input_effect.mean, abs=1e-4)
    assert [site.effect.mean for site in found.sites] == pytest.approx(
        [s.effect.mean for s in expected.sites], abs=1e-4
    )
    assert any(SHARED in note and "differs from that of plain hooks" in note for note in found.notes), found.notes


def test_long_texts_get_masks_within_the_budget(monkeypatch):
    cells, masks = [], tree_passes._masks
    monkeypatch.setattr(tree_passes, "_masks", lambda *given: cells.append(given[1].numel()) or masks(*given))
    monkeypatch.setattr(trace, "BATCH_BYTES", 2**20)
    fast, plain = both(tiny.model("llama", max_position_embeddings=2048), answers=(7, 8))
    texts, edits = prompts(8, shared=1500), [(), *(cc.Add(SITE, torch.randn(32)) for _ in range(2))]
    assert_close(fast.run(texts, edits), plain.run(texts, edits), **CLOSE)
    assert fast.last_engine == SHARED and max(cells) < 2 * 2**20


@pytest.mark.parametrize(("position", "is_shared"), [("last", True), ("all", False), ("5", False)])
def test_long_texts_with_nothing_in_common_share_only_for_late_edits(position, is_shared):
    subject = cc.Subject(tiny.model("llama", max_position_embeddings=1024), answers=(7, 8))
    texts = torch.randint(5, tiny.VOCABULARY, (2, 600))
    subject.run(texts, [cc.Add(f"model.layers.1@{position}", torch.randn(32)) for _ in range(2)])
    assert (subject.last_engine == SHARED) == is_shared


def test_an_edit_that_overflows_leaves_the_other_edits_alone():
    fast, plain = both(tiny.model("gpt2"), answers=(7, 8))
    site = f"{tiny.block('gpt2', 0)}@13"
    edits = [cc.Add(site, torch.randn(32).sign() * (3e38 if index == 4 else 1)) for index in range(12)]
    found, expected = (subject.run(prompts(), edits) for subject in (fast, plain))
    assert expected.isnan().any((1, 2)).tolist() == [index == 4 for index in range(12)]
    assert_close(found, expected, equal_nan=True, **CLOSE)


@pytest.mark.parametrize("options", [{"answers": (7, 8)}, {"generate": 4, "judge": lambda reply: len(reply)}])
def test_a_text_that_overflows_leaves_the_other_texts_alone(options):
    model, texts = tiny.model("llama"), [text.clamp_min(6) for text in prompts(80)]
    model.generation_config.suppress_tokens = [5]
    model.get_input_embeddings().weight.data[5] = math.inf
    texts[40][-1] = 5
    found, expected = (subject.run(texts, [()]) for subject in both(model, **options))
    assert expected[0, :40].isfinite().all()
    assert_close(found, expected, equal_nan=True, **CLOSE)


def test_running_out_of_memory_in_a_tree_goes_on_with_smaller_passes(monkeypatch):
    forward = nn.Linear.forward

    def limited(self, states):
        if states.shape[:-1].numel() > 64:
            raise torch.OutOfMemoryError("out of memory")
        return forward(self, states)

    fast, plain = both(tiny.model("llama"), answers=(7, 8))
    texts, edits = prompts(80), [(), *(cc.Add(SITE, torch.randn(32)) for _ in range(9))]
    expected = plain.run(texts, edits)
    monkeypatch.setattr(nn.Linear, "forward", limited)
    assert_close(fast.run(texts, edits), expected, **CLOSE)
    assert fast.last_engine == SHARED


def by_the_models_generate(subject, texts, runs):
    with mock.patch.object(reply_batches, "MIN_SEQUENCES", math.inf):
        return subject.run(texts, runs)


def by_words(reply):
    """A judge whose score identifies the reply."""
    return zlib.crc32(reply.encode())


@cache
def writer(kind, setting):
    model = tiny.model(kind)
    model.generation_config.update(
        **{
            "ends": {"eos_token_id": list(range(3, 14))},
            "stops": {"stop_strings": tiny.WORDS[::3], "repetition_penalty": 1.5, "suppress_tokens": [9]},
            "samples": {"top_k": 5},
        }[setting]
    )
    return cc.Subject(
        model, tiny.spelling_tokenizer(), generate=4, judge=by_words, temperature=0.8 * (setting == "samples")
    )


@pytest.mark.parametrize(("kind", "setting"), [("llama", "ends"), ("gemma2", "samples"), ("gpt2", "stops")])
@settings(max_examples=8)
@given(data=st.data(), seed=st.integers(0, 999))
def test_replies_under_any_edits_are_those_of_the_models_own_generate(kind, setting, data, seed):
    torch.manual_seed(seed)
    paths = [tiny.block(kind, 0), tiny.block(kind, 1), tiny.block(kind, 1) + ".mlp", tiny.block(kind, 2) + ":input"]
    sites = st.tuples(st.sampled_from(paths), st.sampled_from(["", "@last", "@last", "@all", "@15"])).map("".join)
    makers = [
        lambda site: cc.Patch(site, donors=torch.randperm(10)),
        lambda site: cc.Patch(site, None, cc.Subspace.orthogonal(torch.randn(32, 8)), donors=torch.randperm(10)),
        lambda site: cc.Patch(site, donors=torch.randperm(10), dose=torch.rand(10, 20)),
        lambda site: cc.Patch(site, torch.randn(32), dose=0.5),
        lambda site: cc.Add(site, torch.randn(10, 32), torch.randn(10)),
        lambda site: cc.Erase(site, cc.Subspace.orthogonal(torch.randn(32, 8))),
        cc.Rescue,
    ]
    forms = data.draw(st.lists(st.lists(st.tuples(st.sampled_from(makers), sites), max_size=2), min_size=1, max_size=3))
    runs = [[make(site) for make, site in form] for form in forms * 2]
    subject = writer(kind, setting)
    assert torch.equal(by_the_models_generate(subject, prompts(10), runs), subject.run(prompts(10), runs))
    assert subject.last_engine == f"{SHARED} and generation"


def test_replies_reuse_the_prompts_and_the_unedited_layers_and_finished_ones_leave(computed):
    model, texts = tiny.model("llama"), prompts(16)
    model.generation_config.eos_token_id = list(range(3, 14))
    fast = cc.Subject(model, tiny.tokenizer(), generate=12, judge=by_words)
    lengths = [len(model.generate(text[None], max_new_tokens=12, pad_token_id=0)[0]) - len(text) for text in texts]
    assert sum(lengths) < 16 * max(lengths) / 2
    counts = []
    for copies in (4, 8):
        computed.clear()
        fast.run(texts, [cc.Add(SITE, torch.zeros(32))] * copies)
        counts.append([computed[model.model.layers[layer].mlp.up_proj] for layer in (0, 2)])
    before_site, after_site = np.diff(counts, axis=0)[0] / 4  # The tokens for one more edit.
    assert (before_site, after_site) == pytest.approx((16, sum(lengths)), rel=0.1)


def test_an_edit_that_is_dropped_from_new_tokens_is_caught(monkeypatch):
    monkeypatch.setattr(decoding, "_edits_of_new_tokens", lambda *arguments: [])
    fast, plain = both(tiny.model("llama"), generate=4, judge=by_words)
    edits = [cc.Add(SITE, torch.randn(32))]
    assert torch.equal(fast.run(prompts(10), edits), plain.run(prompts(10), edits))
    assert fast.last_engine == "generation"


def test_generate_shares_prefixes_too():
    fast, plain = both(tiny.model("llama"))
    edits = [cc.Add(SITE, torch.randn(32))]
    assert fast.generate(prompts(), edits, max_new_tokens=5) == plain.generate(prompts(), edits, max_new_tokens=5)
    assert fast.last_engine == SHARED


FAMILIES = "mistral qwen3 qwen3_moe phi3 gemma3_text gemma4_text olmo2 opt gptj gpt_oss deepseek_v3 llama4_text falcon"


@pytest.mark.verify
@pytest.mark.parametrize("family", FAMILIES.split())
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_other_families_share_prefixes_exactly(family, attention):
    windows = {"llama4_text": {"attention_chunk_size": 6}, "mistral": {"sliding_window": 6}}
    if (model := families.model("causal", family, attention, **windows.get(family, {}))) is None:
        pytest.skip("The family lacks this attention.")
    texts = prompts()
    fast, plain = both(model, answers=(7, 8))
    edits = [(), *(cc.Patch(site, donors=np.arange(24) ^ 1) for site in fast.sites(texts))]
    assert_close(fast.run(texts, edits), plain.run(texts, edits), **CLOSE)
    assert fast.last_engine == SHARED
    fast, _ = both(model, generate=4, judge=by_words)
    assert torch.equal(by_the_models_generate(fast, texts, edits), fast.run(texts, edits))
    assert fast.last_engine == f"{SHARED} and generation"
