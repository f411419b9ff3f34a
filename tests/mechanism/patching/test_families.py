"""Direct paths and parts of heads in many architectures, against references that do not look for sublayers."""

from contextlib import ExitStack

import families
import numpy as np
import pytest
import tiny
import torch
from torch import nn

import claimcard as cc

QUICK = "opt llama4_text granitemoe gemma4_text falcon_h1"
# With QUICK, these are the families that the manual lists.
WIDE = "gpt2 gpt_neox gptj bloom falcon llama mistral mixtral qwen2 qwen3 qwen3_moe gemma2 gemma3_text phi phi3"
WIDE += " olmo2 gpt_oss deepseek_v3"
IDS = torch.randint(3, 60, (8, 7), generator=torch.Generator().manual_seed(0)).repeat_interleave(2, 0)
IDS[1::2, 2] = 61
PAIRS = cc.Examples(IDS, [0, 1] * 8, pair=np.arange(16) // 2)


def built(family, **changes):
    model = families.model("causal", family, "eager", **changes)
    if model is None:
        pytest.skip("This transformers lacks the family.")
    return model


def direct_effect_by_hand(model, projection, features):
    """Patch a head, while every other module with weights in the blocks repeats its unedited output."""
    blocks = next(part for part in model.modules() if isinstance(part, nn.ModuleList))
    layers = [part for part in blocks.modules() if any(weight.ndim > 1 for weight in part.parameters(recurse=False))]
    outputs, heads = {}, []

    def run(hook, on_heads):
        with ExitStack() as hooks, torch.no_grad():
            hooks.enter_context(projection.register_forward_pre_hook(on_heads))
            for layer in set(layers) - {projection}:
                hooks.enter_context(layer.register_forward_hook(hook))
            return model(IDS, use_cache=False).logits[:, -1, [5, 6]].diff()[:, 0]

    def patch(_, args):
        states = heads[0].clone()
        states[:, -1, features] = heads[0][np.arange(16) ^ 1, -1, features]
        return states

    def record(layer, _, result):
        outputs[layer] = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, result)

    before = run(record, lambda _, args: heads.append(args[0].clone()))
    return float(((run(lambda layer, *_: outputs[layer], patch) - before) * torch.tensor([1, -1] * 8)).mean())


@pytest.mark.parametrize(
    "family", [*QUICK.split(), *(pytest.param(family, marks=pytest.mark.verify) for family in WIDE.split())]
)
def test_direct_paths_equal_plain_hooks(family):
    model = built(family)
    found = cc.scan(cc.Subject(model, answers=(5, 6)), PAIRS, "heads", to="output")
    attention = model.get_submodule(found.sites[0].partition("@")[0])
    projection = next(
        getattr(attention, name) for name in ("o_proj", "out_proj", "c_proj", "dense") if hasattr(attention, name)
    )
    size = getattr(projection, "in_features", 32) // len(found.columns)
    expected = direct_effect_by_hand(model, projection, slice(size, 2 * size))
    assert found.cells[0][1].mean == pytest.approx(expected, rel=1e-2, abs=2e-6) and abs(expected) > 1e-5


@pytest.mark.parametrize(
    ("family", "name"), [("opt", "fc2"), ("granitemoe", "block_sparse_moe"), ("falcon_h1", "feed_forward")]
)
def test_the_mlps_are_the_writers_that_treat_each_token_alone(family, name):
    found = cc.scan(cc.Subject(built(family), answers=(5, 6)), PAIRS, "mlps")
    assert [site.rpartition(".")[2] for site in found.sites] == [f"{name}@last"] * 4


@pytest.mark.parametrize("writer", [torch.tanh, lambda states: states.roll(1, 1), lambda states: -2e-3 * states.abs()])
def test_a_writer_that_is_not_a_module_is_refused(writer):
    subject = tiny.subject("llama")
    block = subject.module.model.layers[1]
    forward = block.forward
    block.forward = lambda states, **kwargs: forward(states, **kwargs) + writer(states)
    with pytest.raises(cc.InputError, match=r"in 'model\.layers\.1', .* do not add up to the residual stream"):
        cc.scan(subject, tiny.taste_examples(8), "heads", to="output")


def test_an_earlier_token_has_no_direct_path_to_the_output():
    subject = tiny.subject("gpt2")
    direct, total = (
        cc.scan(subject, tiny.taste_examples(8), "mlps", position="diff", to=to) for to in ("output", None)
    )
    assert direct.to_frame().r.max() < 1e-4 < 0.01 < total.to_frame().r.max()


def test_a_sink_is_not_part_of_a_pattern():
    model = built("gpt_oss")
    rows, site = [IDS[0, :4], IDS[1]], "model.layers.1.self_attn/head=1/pattern"
    subject = cc.Subject(model, answers=(5, 6))
    weights = model(rows[0][None], output_attentions=True).attentions[1][0, 1].detach()
    assert weights.sum(1).max() < 0.99
    torch.testing.assert_close(subject.capture(rows, [site])[site][0], nn.functional.pad(weights.mean(0), (0, 3)))


@pytest.mark.parametrize(
    ("changes", "layer", "part", "message"),
    [
        ({}, 0, "key", "Later layers reuse"),
        ({}, 2, "value", "comes from another layer"),
        (
            {"num_kv_shared_layers": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 2},
            1,
            "value",
            "another part",
        ),
    ],
)
def test_shared_keys_and_values_are_refused(changes, layer, part, message):
    subject = cc.Subject(built("gemma4_text", **changes), answers=(5, 6))
    subject.capture(IDS, [f"model.layers.{layer}.self_attn/head=1/query"])
    with pytest.raises(cc.InputError, match=message):
        subject.capture(IDS, [f"model.layers.{layer}.self_attn/head=1/{part}"])


@pytest.mark.parametrize(("task", "family"), [("masked", "bert"), ("masked", "albert"), ("seq2seq", "bart")])
def test_normalising_the_stream_itself_is_not_a_hidden_writer(task, family):
    """The last MLP has no later sublayer, so its direct effect is its total effect."""
    subject = cc.Subject(families.model(task, family, "eager"), tiny.tokenizer(), answers=(5, 6))
    examples = cc.Examples(
        torch.cat([IDS[:, :6].clamp_min(5), torch.full((16, 1), 4)], 1), [0, 1] * 8, pair=np.arange(16) // 2
    )
    direct, total = (cc.scan(subject, examples, "mlps", to=to).to_frame().effect for to in ("output", None))
    assert direct.iloc[-1] == pytest.approx(total.iloc[-1], abs=1e-5) and abs(direct - total).max() > 1e-3
