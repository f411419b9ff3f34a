"""The cost of a whole audit of GPT-2, with 19 controls at each block, in plain passes over the same texts."""

import argparse
from collections import defaultdict

import torch
from workloads import timed

import claimcard as cc


@torch.no_grad()
def plain_pass(subject, texts):
    """Batches of one length, and logits for the last position alone."""
    by_length = defaultdict(list)
    for ids in subject.tokenizer(texts)["input_ids"]:
        by_length[len(ids)].append(ids)
    for rows in by_length.values():
        subject.module(torch.tensor(rows, device=subject.module.device), logits_to_keep=1, use_cache=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="with the columns pair, text and number, for the answers ' is' and ' are'")
    examples = cc.Examples.from_file(parser.parse_args().table, input="text", concept="number", pair="pair")
    subject = cc.Subject.load("openai-community/gpt2", answers=(" is", " are"))
    one = min(timed(lambda: plain_pass(subject, examples.inputs.items))[0] for _ in range(2))
    seconds, card = timed(lambda: cc.audit(subject, examples, controls=19))
    controls = sum(len(site.controls["control_shares"]) for site in card.sites)
    print(
        f"One plain pass: {one:.2f} s. The audit, with {controls} controls: {seconds:.1f} s, or "
        f"{seconds / one:.1f} passes."
    )
