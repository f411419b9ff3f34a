"""Time a scan of GPT-2's 144 heads on indirect object identification against TransformerLens's patching helper."""

import argparse
import runpy
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from workloads import timed

import claimcard as cc

MODEL = "openai-community/gpt2"
EXAMPLES = Path(__file__).parents[1] / "examples/indirect_objects.py"


@torch.no_grad()
def by_transformer_lens(bridge, examples):
    """Return `[heads, 2]`: each patched head's mean change in logit difference, on clean and on corrupted texts."""
    from transformer_lens import patching

    tokens = bridge.tokenizer(examples.inputs.items, add_special_tokens=False)["input_ids"]
    by_length = defaultdict(list)
    for row, ids in enumerate(tokens):
        by_length[len(ids)].append(row)
    total = 0
    for length, rows in by_length.items():
        own = torch.tensor([tokens[row] for row in rows], device=bridge.cfg.device)
        partners = own.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
        answers = [list(examples.inputs.marks[row].answers) for row in rows]
        ids = torch.tensor([bridge.tokenizer(pair, add_special_tokens=False)["input_ids"] for pair in answers])[..., 0]
        sums = []

        def metric(logits, ids=ids, sums=sums):
            """Record both patching directions, since the helper stores only one number per cell."""
            sums.append(logits[:, -1].cpu().gather(1, ids).diff().view(-1, 2).sum(0))
            return sums[-1][0]

        metric(bridge(own))
        _, cache = bridge.run_with_cache(partners)
        cells = [(layer, length - 1, head) for layer in range(12) for head in range(12)]
        index = pd.DataFrame(cells, columns=["layer", "pos", "head"])
        setter = patching.layer_pos_head_vector_patch_setter
        patching.generic_activation_patch(bridge, own, cache, metric, setter, "z", index_df=index)
        total += torch.stack(sums[1:]) - sums[0]
    return (total / (len(tokens) // 2)).numpy()


METRICS = {
    "logit_diff": lambda scores, clean, ids: scores.gather(1, ids).diff()[:, 0],
    "prob_diff": lambda scores, clean, ids: scores.gather(1, ids).exp().diff()[:, 0],
    "log_prob": lambda scores, clean, ids: scores.gather(1, ids)[:, 1],
    "kl": lambda scores, clean, ids: (clean.exp() * (clean - scores)).sum(1),
}


@torch.no_grad()
def check_metrics(subject, bridge, examples, layer=9, heads=(6, 9)):
    """Return the largest difference from TransformerLens's hooks, over every metric and edit."""
    hook = f"blocks.{layer}.attn.hook_z"
    texts = [torch.tensor([ids]) for ids in bridge.tokenizer(examples.inputs.items, add_special_tokens=False).input_ids]
    answers = [bridge.tokenizer(list(marks.answers), add_special_tokens=False) for marks in examples.inputs.marks]
    ids = torch.tensor([each.input_ids for each in answers], device=bridge.cfg.device)[..., 0]
    logits, caches = zip(
        *(bridge.run_with_cache(text.to(ids.device), names_filter=hook) for text in texts), strict=True
    )
    before = torch.stack([each[0, -1] for each in logits]).double().log_softmax(1)
    states = torch.stack([cache[hook][0, -1] for cache in caches])  # [texts, heads, d]
    rows = np.arange(len(texts))
    targets = {"patch": states[rows ^ 1], "mean": states.mean(0).expand_as(states), "zero": 0 * states}

    def edited(row, head, target):
        def replace(z, hook):
            z[0, -1, head] = target[row, head]

        return bridge.run_with_hooks(texts[row].to(ids.device), fwd_hooks=[(hook, replace)])[0, -1]

    error = 0.0
    for edit, target in targets.items():
        after = [torch.stack([edited(row, head, target) for row in rows]).double().log_softmax(1) for head in heads]
        for name, metric in METRICS.items():
            scan = cc.scan(
                subject, examples, "heads", sites=[f"transformer.h.{layer}.attn@last"], metric=name, edit=edit
            )
            for head, scores in zip(heads, after, strict=True):
                change = metric(scores, before[rows & ~1], ids) - metric(before, before[rows & ~1], ids)
                forward, backward = change.view(-1, 2).mean(0).tolist()
                cell = scan.cells[0][head]
                backward *= -1 if edit == "patch" else 1
                error = max(error, abs(cell.forward - forward), abs(cell.backward - backward))
    return error


def compare(pairs, device):
    from transformer_lens.model_bridge import TransformerBridge

    examples = runpy.run_path(str(EXAMPLES))["indirect_objects"](pairs)
    subject = cc.Subject.load(MODEL, device=device)
    subject.predict(examples)  # Page in the memory-mapped weights, so that loading is not timed.
    ours, scan = timed(lambda: cc.scan(subject, examples, "heads", pairs=pairs))
    bridge = TransformerBridge.boot_transformers(MODEL, device=device)
    theirs, expected = timed(lambda: by_transformer_lens(bridge, examples))
    # A scan reports both directions with the sign of clean to corrupted.
    error = np.abs(scan.to_frame()[["forward", "backward"]].to_numpy() - expected * [1, -1]).max()
    assert error < 1e-3, f"TransformerLens differs by {error}"
    print(f"144 heads, {pairs} pairs, both directions: claimcard {ours:.1f} s, TransformerLens {theirs:.1f} s.")
    print(f"  That is {theirs / ours:.1f} times as long, and equal to {error:.0e}.")
    for options in ({"edit": "mean"}, {"metric": "kl"}):
        seconds, _ = timed(lambda options=options: cc.scan(subject, examples, "heads", pairs=pairs, **options))
        print(f"  With {options}, claimcard takes {seconds:.1f} s.")
    error = check_metrics(subject, bridge, runpy.run_path(str(EXAMPLES))["indirect_objects"](8))
    assert error < 1e-4, f"A metric or an ablation differs from TransformerLens by {error}"
    print(f"  Every metric, under patching and both ablations, is equal to {error:.0e}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    compare(arguments.pairs, arguments.device)
