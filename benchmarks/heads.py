"""A scan of GPT-2's 144 heads on indirect objects, beside TransformerLens's own patching helper, in one run.

A scan patches both members of each pair, and the helper one. So the helper is timed on half the work.
"""

import argparse
import runpy
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from workloads import timed

import claimcard as cc

MODEL = "openai-community/gpt2"


@torch.no_grad()
def by_transformer_lens(bridge, examples):
    """`[layers, heads]`: the mean change of the logit difference when a clean text gets its partner's head."""
    from transformer_lens import patching

    texts = examples.inputs.items
    tokens = bridge.tokenizer(texts, add_special_tokens=False)["input_ids"]
    by_length = defaultdict(list)
    for row in range(0, len(texts), 2):
        by_length[len(tokens[row])].append(row)
    total = 0
    for length, rows in by_length.items():
        own, partners = (torch.tensor([tokens[row + step] for row in rows]).to(bridge.cfg.device) for step in (0, 1))
        answers = [list(examples.inputs.marks[row].answers) for row in rows]
        ids = torch.tensor([bridge.tokenizer(pair, add_special_tokens=False)["input_ids"] for pair in answers])[..., 0]

        def metric(logits, ids=ids):
            return logits[:, -1].cpu().gather(1, ids).diff().sum()

        _, cache = bridge.run_with_cache(partners)
        cells = [(layer, length - 1, head) for layer in range(12) for head in range(12)]
        helper = partial(
            patching.generic_activation_patch,
            patch_setter=patching.layer_pos_head_vector_patch_setter,
            activation_name="z",
        )
        patched = helper(bridge, own, cache, metric, index_df=_frame(cells))
        total += patched.cpu().view(12, 12) - metric(bridge(own))
    return (total / (len(texts) // 2)).numpy()


def _frame(cells):
    import pandas as pd

    return pd.DataFrame(cells, columns=["layer", "pos", "head"])


def compare(pairs, device):
    from transformer_lens.model_bridge import TransformerBridge

    examples = runpy.run_path(str(Path(__file__).parents[1] / "examples/indirect_objects.py"))["indirect_objects"](
        pairs
    )
    subject = cc.Subject.load(MODEL, device=device)
    subject.predict(examples)  # Weights are mapped from disk, and reading them in is loading.
    ours, scan = timed(lambda: cc.scan(subject, examples, "heads", pairs=pairs))
    bridge = TransformerBridge.boot_transformers(MODEL, device=device)
    theirs, expected = timed(lambda: by_transformer_lens(bridge, examples))
    error = np.abs(scan.to_frame().forward.to_numpy() - expected.ravel()).max()
    assert error < 1e-3, f"TransformerLens differs by {error}"
    print(
        f"144 heads, {pairs} pairs: claimcard {ours:.1f} s for both directions, TransformerLens {theirs:.1f} s for one."
    )
    print(f"  That is {theirs / ours:.1f} times as long, and equal to {error:.0e}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    compare(arguments.pairs, arguments.device)
