"""Parts of heads and direct paths, against hooks that know each architecture."""

from contextlib import ExitStack

import numpy as np
import pytest
import tiny
import torch
from torch.testing import assert_close

import claimcard as cc

CLOSE = {"atol": 2e-4, "rtol": 1e-4}
PAIRS = tiny.taste_examples(8)
TEXTS = PAIRS.inputs.items
# For head 3 of 4, of size 8: the layer and the first feature of its query, key and value.
PLACES = {
    "gpt2": ("transformer.h.1.attn", [("c_attn", 24), ("c_attn", 56), ("c_attn", 88)]),
    "neox": ("gpt_neox.layers.1.attention", [("query_key_value", first) for first in (72, 80, 88)]),
    "bloom": ("transformer.h.1.self_attention", [("query_key_value", first) for first in (72, 80, 88)]),
    "llama": ("model.layers.1.self_attn", [("q_proj", 24), ("k_proj", 8), ("v_proj", 8)]),
    "bert": ("bert.encoder.layer.1.attention", [("self.query", 24), ("self.key", 24), ("self.value", 24)]),
}


@pytest.mark.parametrize("kind", PLACES)
def test_a_heads_query_key_and_value_are_the_slices_that_it_attends_with(kind):
    subject, vector = tiny.subject(kind), torch.randn(8)
    before = tiny.snapshot(subject.module)
    attention, places = PLACES[kind]
    sites = [f"{attention}/head=3/{part}" for part in ("query", "key", "value")]
    states = subject.capture(tiny.TEXTS, sites, pool=False)
    pushed = subject.run(tiny.TEXTS, [cc.Add(site, vector) for site in sites])
    for site, scores, (layer, first) in zip(sites, pushed, places, strict=True):
        push = torch.nn.functional.pad(vector, (first, 96 - first - 8))
        for row, text in enumerate(tiny.TEXTS):
            own, expected = tiny.by_hand(subject, text, f"{attention}.{layer}", lambda s, p=push: s + p[: s.shape[1]])
            assert_close((states[site][row], scores[row]), (own[:, first : first + 8], expected), **CLOSE)
    assert tiny.snapshot(subject.module) == before


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_pattern_is_the_heads_attention_weights(kind, implementation):
    subject, eager = tiny.subject(kind), tiny.model(kind)
    subject.module.set_attn_implementation(implementation)
    eager.set_attn_implementation("eager")
    attention = PLACES[kind][0]
    (found,) = subject.capture(tiny.TEXTS, [f"{attention}/head=3/pattern"], pool=False).values()
    for pattern, text in zip(found, tiny.TEXTS, strict=True):
        weights = eager(torch.tensor([subject.tokenizer.encode(text)]), output_attentions=True).attentions[1]
        assert_close(pattern, weights[0, 3].detach(), **CLOSE)

    # A donor's queries and keys make the donor's pattern. Heads 2 and 3 share their keys in Llama.
    def patches(*parts):
        return [cc.Patch(f"{attention}/head={head}/{part}", donors=[1, 0]) for head in (2, 3) for part in parts]

    clean, by_pattern, by_parts = subject.run(TEXTS[:2], [(), patches("pattern"), patches("query", "key")])
    assert_close(by_pattern, by_parts, **CLOSE)
    assert (by_pattern - clean).abs().max() > 0.01
    with pytest.raises(cc.InputError, match="different lengths"):
        subject.run(tiny.TEXTS[:2], patches("pattern"))


def pass_of(subject, text, replaced):
    """Each hooked module's state, and the logit difference. `replaced` has (features, states) for the last token."""
    seen = {}

    def visit(name, state):
        if name in replaced:
            features, states = replaced[name]
            state[0, -1, features] = states[features]
        seen[name] = state[0, -1].clone()

    with ExitStack() as hooks:
        for layer, block in enumerate(subject.module.transformer.h):
            heads = block.attn.c_proj.register_forward_pre_hook(lambda _, a, n=("z", layer): visit(n, a[0]))
            fused = block.attn.c_attn.register_forward_hook(lambda _, a, out, n=("qkv", layer): visit(n, out))
            mlp = block.mlp.register_forward_hook(lambda _, a, out, n=("mlp", layer): visit(n, out))
            for handle in (heads, fused, mlp):
                hooks.enter_context(handle)
        return seen, float(tiny.by_hand(subject, text)[1].diff())


def path_by_hand(subject, sender, features, queries, held):
    changes = []
    for row, text in enumerate(TEXTS):
        own, before = pass_of(subject, text, {})
        sent = own[sender].clone()
        sent[features] = pass_of(subject, TEXTS[row ^ 1], {})[0][sender][features]
        replaced = {name: (slice(None), state) for name, state in own.items() if name[0] in held}
        seen, after = pass_of(subject, text, replaced | {sender: (slice(None), sent)})
        if queries:
            _, after = pass_of(subject, text, {("qkv", layer): (at, seen["qkv", layer]) for layer, at in queries})
        changes.append((-1) ** row * (after - before))
    return np.mean(changes)


@pytest.mark.parametrize("through_mlps", [False, True])
@pytest.mark.parametrize("to", ["output", ["transformer.h.1.attn/head=0/query", "transformer.h.2.attn/head=3/query"]])
def test_direct_paths_equal_hooks_that_hold_everything_else(to, through_mlps):
    subject = tiny.subject("gpt2")
    queries = [] if to == "output" else [(1, slice(0, 8)), (2, slice(24, 32))]
    held = ("z",) if through_mlps else ("z", "mlp")
    heads, mlps = (cc.scan(subject, PAIRS, over, to=to, through_mlps=through_mlps) for over in ("heads", "mlps"))
    effect = dict(zip(heads.to_frame().site, heads.to_frame().effect, strict=True))
    expected = path_by_hand(subject, ("z", 0), slice(16, 24), queries, held)
    assert effect["transformer.h.0.attn@last/head=2"] == pytest.approx(expected, abs=1e-4)
    assert mlps.cells[0][0].mean == pytest.approx(
        path_by_hand(subject, ("mlp", 0), slice(None), queries, held), abs=1e-4
    )
    assert len(effect) == (8 if queries else 12)


@pytest.mark.parametrize("to", [None, "output"])
def test_an_estimate_is_the_slope_in_the_dose_and_says_so(to):
    subject = cc.Subject(tiny.model("llama").double(), tiny.tokenizer(), answers=tiny.ANSWERS)
    estimated, real = (cc.scan(subject, PAIRS, "heads", to=to, estimate=estimate) for estimate in (True, False))
    frame = estimated.to_frame().set_index("site")
    site = "model.layers.1.self_attn@last/head=2"
    held = ["model.layers.1.mlp", "model.layers.2.self_attn", "model.layers.2.mlp"] if to else []
    small = (cc.Patch(site, donors=np.arange(16) ^ 1, dose=1e-3), *map(cc.Rescue, held))
    change = subject.run(PAIRS, [(), small]).diff()[..., 0].diff(dim=0)[0] * torch.tensor([1, -1] * 8)
    assert frame.effect[site] == pytest.approx(1e3 * float(change.mean()), rel=0.02, abs=1e-4)
    assert frame.estimated.all()
    assert frame.measured.to_numpy() == pytest.approx(real.to_frame().effect.to_numpy(), abs=1e-6)
    assert estimated.agreement.correlation == pytest.approx(frame.effect.corr(frame.measured))
    assert "gradient estimates, not measurements" in " ".join(str(estimated).split())


def test_the_share_of_the_gap_is_whole_at_the_last_token_of_the_last_block():
    subject = tiny.subject("gpt2")
    ends = [f"{text} {word}" for text in tiny.TEXTS * 2 for word in ("bad", "good")][:10]
    ends += [f"so {text}" for text in ends]
    found = cc.scan(subject, cc.Examples(ends, [0, 1] * 10, pair=np.arange(20) // 2))
    frame = found.to_frame().set_index("site")
    assert frame.share["transformer.h.2@diff"] == pytest.approx(1, abs=1e-4)
    assert frame.share.to_numpy() == pytest.approx(frame.effect.to_numpy() / found.input_effect.mean)
