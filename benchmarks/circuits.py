"""Time edge scoring and circuit evaluation in GPT-2 against the same steps written with TransformerLens's hooks.

Each library runs in a process of its own, so that its peak memory can be measured. Both score every edge with five
steps of EAP-IG, and then evaluate the highest-scored edges at MIB's sizes, on the same indirect-object pairs.
"""

import argparse
import resource
import runpy
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from workloads import timed

import claimcard as cc
from claimcard.network.operations import open_session
from claimcard.research.circuits.graph import Graph
from claimcard.research.circuits.patching import EdgePatcher
from claimcard.research.circuits.result import MIB_FRACTIONS

MODEL = "openai-community/gpt2"
GRAPH = Graph(12, 12, is_parallel=False)
STEPS = 5
indirect_objects = runpy.run_path(str(Path(__file__).parents[1] / "examples/indirect_objects.py"))["indirect_objects"]


def circuits_from(scores):
    ranking = GRAPH.ranked(abs(scores))
    return [GRAPH.pruned(GRAPH.mask(ranking[: int(fraction * GRAPH.size)])) for fraction in MIB_FRACTIONS[:-1]]


def by_claimcard(pairs, device):
    subject, examples, items = cc.Subject.load(MODEL, device=device), indirect_objects(pairs), np.arange(pairs)
    with torch.no_grad():  # Page in the memory-mapped weights, so that loading is not timed.
        subject.module(torch.zeros(2, 8, dtype=torch.long, device=device))

    def work():
        with open_session(subject, examples) as session:
            patcher = EdgePatcher(session, 2 * items, 2 * items + 1, lambda scores, _: scores.diff()[..., 0])
            scores = patcher.attribute(items, 0 * items, STEPS)[0] / pairs
            return scores, patcher.evaluate(circuits_from(scores), items)[2:].mean(1)

    return *timed(work), peak_megabytes(device)


class Hooked:
    """One batch of equal length in TransformerLens. `changes` is `[rows, tokens, sources, d]`."""

    def __init__(self, bridge, clean, corrupted, answers):
        self.bridge, self.clean, self.answers = bridge, clean, answers
        self.sources = {"blocks.0.hook_resid_pre": slice(0, 1)}
        self.targets = {}
        for layer in range(GRAPH.layers):
            source, target = GRAPH.first_source(layer), GRAPH.first_target(layer)
            self.sources[f"blocks.{layer}.attn.hook_result"] = slice(source, source + 12)
            self.sources[f"blocks.{layer}.hook_mlp_out"] = slice(source + 12, source + 13)
            for index, part in enumerate("qkv"):
                self.targets[f"blocks.{layer}.attn.hook_{part}_input"] = slice(
                    target + 12 * index, target + 12 * index + 12
                )
            self.targets[f"blocks.{layer}.hook_mlp_in"] = slice(target + 36, target + 37)
        self.targets["blocks.11.hook_resid_post"] = slice(len(GRAPH.targets) - 1, None)
        self.corrupted = torch.zeros(*clean.shape, len(GRAPH.sources), 768, device=clean.device)
        self.changes = torch.zeros_like(self.corrupted)
        with torch.no_grad():
            self.run(corrupted, self.hooks(self.sources, lambda where, value: self.corrupted[:, :, where].copy_(value)))

    def hooks(self, places, function):
        """Give each hook's tensor an axis for its heads. A result that is not a stored copy replaces the tensor."""

        def call(where, value, hook):
            result = function(where, value.view(*value.shape[:2], -1, value.shape[-1]))
            return result.view_as(value) if places is self.targets and result is not None else None

        return [(name, partial(call, where)) for name, where in places.items()]

    def run(self, ids, hooks):
        with self.bridge.hooks(fwd_hooks=hooks):
            return self.bridge(ids)[:, -1].gather(1, self.answers).diff().sum()

    def record_change(self, where, value):
        self.changes[:, :, where] = value - self.corrupted[:, :, where]

    def scores(self):
        with torch.no_grad():
            self.run(self.clean, self.hooks(self.sources, self.record_change))
        totals = torch.zeros(GRAPH.full.shape, device=self.clean.device)

        def add(where, gradient):
            count = GRAPH.visible[where.start]
            totals[:count, where] += torch.einsum("rtsd,rthd->sh", self.changes[:, :, :count], gradient)

        def watch(where, value):
            copy = value.clone()
            copy.register_hook(partial(add, where))
            return copy

        for step in range(STEPS):
            mixed = (self.corrupted[:, :, 0] + (step + 0.5) / STEPS * self.changes[:, :, 0]).requires_grad_()
            embed = ("blocks.0.hook_resid_pre", lambda value, hook, mixed=mixed: mixed)
            self.run(self.clean, [embed, *self.hooks(self.targets, watch)]).backward()
        return totals.cpu().numpy() / STEPS

    @torch.no_grad()
    def evaluate(self, mask):
        removed = torch.tensor(GRAPH.full & ~mask).to(self.changes)

        def patch(where, value):
            count = GRAPH.visible[where.start]
            return value - torch.einsum("rtsd,sh->rthd", self.changes[:, :, :count], removed[:count, where])

        return float(
            self.run(self.clean, [*self.hooks(self.sources, self.record_change), *self.hooks(self.targets, patch)])
        )


def by_transformer_lens(pairs, device):
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(MODEL, device=device).eval().requires_grad_(False)
    for enable in (bridge.set_use_attn_result, bridge.set_use_split_qkv_input, bridge.set_use_hook_mlp_in):
        enable(True)
    examples, encode = indirect_objects(pairs), partial(bridge.tokenizer, add_special_tokens=False)
    by_length = defaultdict(list)
    for row in range(0, 2 * pairs, 2):
        clean, corrupted = encode(examples.inputs.items[row : row + 2]).input_ids
        answers = [ids[0] for ids in encode(list(examples.inputs.marks[row].answers)).input_ids]
        by_length[len(clean)].append((clean, corrupted, answers))
    batches = [[torch.tensor(part, device=device) for part in zip(*rows, strict=True)] for rows in by_length.values()]
    bridge(batches[0][0][:2])

    def work():
        scores = sum(Hooked(bridge, *batch).scores() for batch in batches) / pairs
        circuits = circuits_from(scores)
        return scores, sum(np.array(list(map(Hooked(bridge, *batch).evaluate, circuits))) for batch in batches) / pairs

    return *timed(work), peak_megabytes(device)


def peak_megabytes(device):
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def compare(pairs, device):
    results = []
    for function in (by_claimcard, by_transformer_lens):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            results.append(process.submit(function, pairs, device).result())
    (ours, found, our_memory), (theirs, expected, their_memory) = results
    errors = [abs(first - second).max() for first, second in zip(found, expected, strict=True)]
    print(f"{pairs} pairs: claimcard takes {ours:.1f} s, and TransformerLens {theirs:.1f} s.")
    print(f"  Their peak memory is {our_memory:,.0f} MB and {their_memory:,.0f} MB.")
    print(f"  That is {theirs / ours:.1f} times as long, with {their_memory / our_memory:.1f} times the peak memory.")
    print(f"  The scores are equal to {errors[0]:.0e}, and the circuits' logit differences to {errors[1]:.0e}.")
    assert errors[0] < 1e-3 and errors[1] < 1e-2, "TransformerLens gives other results."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=64)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    compare(arguments.pairs, arguments.device)
