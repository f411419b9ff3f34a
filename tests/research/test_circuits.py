"""Circuits, against a slow implementation that gives every target its own copy of the residual stream."""

import json
from pathlib import Path

import families
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from hypothesis import given, strategies
from transformers.models.llama.modeling_llama import rotate_half

import claimcard as cc
from claimcard.network.operations import open_session
from claimcard.research.circuits.graph import Graph
from claimcard.research.circuits.patching import EdgePatcher

EXAMPLES = tiny.taste_examples(48)
FEW = tiny.taste_examples(8)
ANSWERS = [tiny.tokenizer().encode(answer)[0] for answer in tiny.ANSWERS]


def slow_nodes(kind, model):
    """Return the embedding, and each node's name, its targets, and its output as a function of their inputs."""

    def attend(query, key, value):
        weights = (query @ key.T / 8**0.5).masked_fill(torch.ones(len(key), len(key)).triu(1) > 0, -torch.inf)
        return weights.softmax(1) @ value

    def rotated(states):
        cos, sin = (each[0] for each in base.rotary_emb(states[None], torch.arange(len(states))[None]))
        part = states[:, : cos.shape[1]]
        return torch.cat([part * cos + rotate_half(part) * sin, states[:, cos.shape[1] :]], 1)

    def head(block, index, inputs):
        own = slice(8 * index, 8 * index + 8)
        if kind == "gpt2":
            q, k, v = (block.attn.c_attn(block.ln_1(x))[:, 32 * part :][:, own] for part, x in enumerate(inputs))
            return attend(q, k, v) @ block.attn.c_proj.weight[own] + block.attn.c_proj.bias / 4
        states = list(map(block.input_layernorm, inputs))
        if kind == "neox":
            layer, output = block.attention.query_key_value, block.attention.dense
            q, k, v = (layer(x).view(-1, 4, 3, 8)[:, index, part] for part, x in enumerate(states))
        else:
            layer, output, shared = block.self_attn, block.self_attn.o_proj, slice(index // 2 * 8, index // 2 * 8 + 8)
            q, k, v = (
                layer.q_proj(states[0])[:, own],
                layer.k_proj(states[1])[:, shared],
                layer.v_proj(states[2])[:, shared],
            )
        return attend(rotated(q), rotated(k), v) @ output.weight[:, own].T + (
            0 if output.bias is None else output.bias / 4
        )

    base = model.base_model
    nodes = []
    for layer, block in enumerate(base.h if kind == "gpt2" else base.layers):
        for index in range(4):
            name = f"a{layer}.h{index}"
            nodes.append((name, [f"{name}<{part}>" for part in "qkv"], lambda xs, b=block, i=index: head(b, i, xs)))
        norm = block.ln_2 if kind == "gpt2" else block.post_attention_layernorm
        nodes.append((f"m{layer}", [f"m{layer}"], lambda xs, b=block, n=norm: b.mlp(n(xs[0]))))
    final = getattr(base, {"gpt2": "ln_f", "neox": "final_layer_norm", "llama": "norm"}[kind])
    nodes.append(("logits", ["logits"], lambda xs: model.get_output_embeddings()(final(xs[0]))[-1, ANSWERS].diff()[0]))
    return lambda ids: base.get_input_embeddings()(ids) + (base.wpe.weight[: len(ids)] if kind == "gpt2" else 0), nodes


def slow_run(kind, nodes, embedding, is_kept=lambda edge: True, corrupted=None):
    """Return each node's output, and each target's input."""
    outputs, inputs = {"input": embedding}, {}
    for name, targets, compute in nodes:
        layer = name[1:].partition(".")[0]
        hidden = f"a{layer}." if name[0] == "a" or kind == "neox" else "none"
        sources = [source for source in outputs if not source.startswith(hidden)]
        for target in targets:
            inputs[target] = sum((outputs if is_kept(f"{u}->{target}") else corrupted)[u] for u in sources)
        outputs[name] = compute([inputs[target] for target in targets])
    return outputs, inputs


def embedded_pairs(embed, examples):
    states = [embed(torch.tensor(tiny.tokenizer().encode(text))) for text in examples.inputs.items]
    return zip(states[::2], states[1::2], strict=True)


@pytest.mark.parametrize("kind", ["gpt2", "neox", "llama"])
def test_edge_patching_and_scores_equal_the_slow_implementation(kind):
    subject = tiny.subject(kind)
    before = tiny.snapshot(subject.module)
    embed, nodes = slow_nodes(kind, subject.module)
    rng = np.random.default_rng(0)
    with open_session(subject, FEW) as session:
        patcher = EdgePatcher(
            session, np.arange(0, 16, 2), np.arange(1, 16, 2), lambda scores, _: scores.diff()[..., 0]
        )
        graph = patcher.graph
        masks = [graph.full & (rng.random(graph.full.shape) < share) for share in (1, 0, 0.2, 0.5, 0.9)]
        values = patcher.evaluate(masks, np.arange(8))
        scores = patcher.attribute(np.arange(8), np.arange(8), steps=2)
    assert tiny.snapshot(subject.module) == before and graph.is_parallel == (kind == "neox")
    assert values[2:4] == pytest.approx(subject.predict(FEW).diff().view(8, 2).T.numpy(), abs=1e-4)

    for pair, (clean, other) in list(enumerate(embedded_pairs(embed, FEW)))[::3]:
        own, corrupted = (slow_run(kind, nodes, each)[0] for each in (clean, other))
        for mask, value in zip(masks, values[2:, pair], strict=True):
            kept = set(graph.names(np.flatnonzero(mask)))
            assert value == pytest.approx(
                slow_run(kind, nodes, clean, kept.__contains__, corrupted)[0]["logits"].item(), abs=1e-4
            )
        expected = 0
        for share in (0.25, 0.75):
            outputs, inputs = slow_run(kind, nodes, other + share * (clean - other))
            gradients = torch.autograd.grad(outputs["logits"], [inputs[target] for target in graph.targets])
            changes = torch.stack([own[source] - corrupted[source] for source in graph.sources]).detach()
            expected += torch.einsum("std,vtd->sv", changes, torch.stack(gradients)).numpy() / 2
        assert scores[pair] == pytest.approx(expected * graph.full, abs=2e-4)


def test_the_size_of_gpt2s_graph():
    assert Graph(12, 12, is_parallel=False).size == 32_491


@given(strategies.integers(0, 99), strategies.integers(0, 150), strategies.booleans())
def test_a_chosen_circuit_is_connected_and_no_larger_than_asked(seed, size, is_parallel):
    graph = Graph(3, 4, is_parallel)
    mask = graph.best(graph.ranked(np.random.default_rng(seed).random(graph.full.shape)), size)
    assert min(size, 1) <= mask.sum() <= size and (graph.pruned(mask) == mask).all() and not (mask & ~graph.full).any()
    assert (graph.parse(graph.names(np.flatnonzero(mask))) == mask).all()


def planted():
    """Only head 2 of layer 0 copies the taste, and only the MLP of layer 2 turns it into an answer."""
    subject = tiny.subject("llama")
    model = subject.module
    good, bad = ANSWERS
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 1 if weight.ndim == 1 else 0.02
        model.model.embed_tokens.weight[:, 3] = 1
        model.model.embed_tokens.weight[:, 0] = 0
        model.model.embed_tokens.weight[[good, bad], 0] = torch.tensor([1.0, -1])
        attention, mlp = model.model.layers[0].self_attn, model.model.layers[2].mlp
        attention.v_proj.weight[8, 0] = attention.o_proj.weight[1, 16] = 1
        mlp.gate_proj.weight[0, 3] = mlp.up_proj.weight[0, 1] = model.lm_head.weight[good, 2] = 1
        mlp.down_proj.weight[2, 0] = 0.02
    return subject


PLANTED = {"input->a0.h2<v>", "a0.h2->m2", "m2->logits"}


@pytest.mark.parametrize("metric", ["logit_diff", "prob_diff", "kl"])
def test_a_planted_circuit_is_found(metric):
    found = cc.circuit(planted(), EXAMPLES, metric=metric, faithfulness=0.85)
    assert (
        set(found.edges)
        == PLANTED
        == set(found.to_frame(all_edges=True).score.abs().nlargest(3).index.map(found.to_frame(True).edge))
    )
    assert found.faithfulness.value == pytest.approx(1, abs=0.15) and abs(found.without_circuit.value) < 0.15
    assert (
        max(found.random) < 0.15 and found.stability == [1, 1, 1] and found.searched_pairs + found.held_out_pairs == 48
    )


def test_the_clean_member_is_the_first_whatever_its_value():
    order = np.arange(96) ^ 1
    texts = [EXAMPLES.inputs.items[row] for row in order]
    reverse = cc.Examples(texts, EXAMPLES.concept.cells(order), pair=order // 2)
    first, second = (cc.circuit(planted(), each, edges=PLANTED) for each in (EXAMPLES, reverse))
    assert (first.model_score, first.empty_score) == pytest.approx((second.empty_score, second.model_score))
    assert first.model_score == pytest.approx(float(planted().predict(EXAMPLES)[::2].diff().mean()), abs=1e-5)


def test_both_members_are_scored_on_the_clean_members_answers():
    answers = [tiny.ANSWERS, tiny.ANSWERS[::-1]] * 48
    own = cc.Examples(
        EXAMPLES.inputs.items, [0, 1] * 48, pair=np.arange(96) // 2, answers=answers, keep_answer_order=True
    )
    first, second = (cc.circuit(planted(), each, edges=[]) for each in (EXAMPLES, own))
    assert first.empty_score == pytest.approx(second.empty_score) == second.score


def test_the_held_out_pairs_take_no_part_in_the_search(monkeypatch):
    seen = []
    batches = EdgePatcher._passes
    monkeypatch.setattr(EdgePatcher, "_passes", lambda self, items: seen.append(set(items)) or batches(self, items))
    found = cc.circuit(planted(), EXAMPLES, edges=10)
    assert len(seen[-1]) == found.held_out_pairs and seen[-1].isdisjoint(set().union(*seen[:-1]))
    assert len(found.edges) == 10 and found.curve[-1] == 1 and found.agreement > 0.9


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tiny.subject("gemma2"), "do not add up"),
        (
            lambda: cc.Subject(
                families.model("causal", "granite", "eager", residual_multiplier=0.9),
                tiny.tokenizer(),
                answers=tiny.ANSWERS,
            ),
            "do not add up",
        ),
        (lambda: tiny.subject("bloom"), "no edge graph"),
        (lambda: tiny.subject("bert"), "causal language model"),
        (lambda: tiny.subject("gpt2", answers=(" very good", " bad")), "some answers have several"),
    ],
)
def test_an_unsuitable_model_is_refused(build, message):
    with pytest.raises(cc.InputError, match=message):
        cc.circuit(build(), EXAMPLES, edges=5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"edges": ["m1->m0"]}, "not an edge"),
        ({"edges": 5, "faithfulness": 0.9}, "alternatives"),
        ({"faithfulness": 90}, "between 0 and 1"),
        ({"examples": FEW}, "needs 16"),
        (
            {
                "examples": cc.Examples(
                    ["so " * (row % 2) + text for row, text in enumerate(FEW.inputs.items)],
                    [0, 1] * 8,
                    pair=np.arange(16) // 2,
                )
            },
            "different numbers of tokens",
        ),
        (
            {
                "examples": cc.Examples(
                    [EXAMPLES.inputs.items[row ^ (row // 2 % 2)] for row in range(96)],
                    [0, 1] * 48,
                    pair=np.arange(96) // 2,
                ),
                "edges": PLANTED,
            },
            "nothing for a circuit to explain",
        ),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(cc.InputError, match=message):
        cc.circuit(**{"model": planted(), "examples": EXAMPLES} | changes)


@pytest.mark.draws
def test_the_command_saves_a_circuit_that_it_can_evaluate_again(command):
    subject = planted()
    for part in (subject.module, subject.tokenizer):
        part.save_pretrained("model")
    frame = pd.DataFrame(tiny.taste_rows(48), columns=["pair", "text", "taste"])
    frame.assign(answers='[[" bad", " not"], " good"]').to_csv("pairs.csv", index=False)
    arguments = ["circuit", "model", "pairs.csv", "--input", "text", "--concept", "taste", "--pair", "pair"]
    arguments += ["--answer-column", "answers"]
    status, output, _ = command(*arguments, "--edges", 3, "--out", "found")
    assert status == 0 and "3 edges out of" in output
    exported = json.loads(Path("found/circuit.mib.json").read_bytes())
    assert {name for name, edge in exported["edges"].items() if edge["in_graph"]} == PLANTED
    assert {name for name, node in exported["nodes"].items() if node["in_graph"]} == {"input", "a0.h2", "m2", "logits"}
    for source in ("found", "found/circuit.mib.json"):
        assert command(*arguments, "--evaluate", source, "--out", "own")[0] == 0
        own = cc.load_result("own")
        assert (set(own.edges), own.held_out_pairs, own.cmd) == (PLANTED, 48, None)
