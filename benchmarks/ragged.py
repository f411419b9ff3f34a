"""Count and time the forward passes for 256 texts of 64 lengths, compared with one pass per length."""

import argparse

import torch
from workloads import WORKLOADS, timed

LENGTHS, EACH = range(8, 72), 4


@torch.no_grad()
def compare(name, device):
    work = WORKLOADS[name]
    subject = work.subject(device)
    generator = torch.Generator().manual_seed(0)
    groups = [torch.randint(1000, 20000, (EACH, length), generator=generator) for length in LENGTHS]
    rows = [row for group in groups for row in group]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    options = {"logits_to_keep": 1, "use_cache": False} if work.kind == "causal" else {}
    subject.module(groups[0].to(device), **options)  # Page in the memory-mapped weights before timing.

    theirs, results = timed(lambda: [subject.module(group.to(device), **options).logits.cpu() for group in groups])
    expected = torch.cat(results)
    if work.kind == "causal":
        expected = expected[:, -1, [subject.tokenizer.encode(answer)[0] for answer in subject.answers]]
    sizes = []
    with subject.module.get_input_embeddings().register_forward_hook(lambda _, args, out: sizes.append(len(out))):
        ours, found = timed(lambda: subject.predict(inputs))
    error = float((found - expected).abs().max())
    assert error < 1e-3, f"The unpadded result differs by {error}"
    print(
        f"{work.model}: {len(sizes)} passes with the checks, of {sizes} rows; {ours:.1f} s, or {ours / theirs:.2f} "
        f"times a pass for each length; equal to {error:.0e}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    for name in ("distilbert", "gpt2-last"):
        compare(name, parser.parse_args().device)
