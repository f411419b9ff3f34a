"""Time each main workload on a model of Llama 3 8B's shape, in bfloat16 with random weights. Nothing is downloaded.

Each time is given as a ratio to plain transformers code, or to the necessary matrix products, in the same run. With
`--shape tiny` the same code runs in a minute on a CPU, which tests the benchmark but measures nothing of interest.
"""

import argparse
import random
import zlib

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from whole_audit import plain_pass, warm_up
from workloads import timed

import claimcard as cc

SHAPES = {
    "8b": {"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32},
    "tiny": {"vocab_size": 2000, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3},
}
HEADS = {"8b": (32, 8), "tiny": (4, 2)}  # For queries, and for keys and values.
SCALES = {"8b": 1, "tiny": 1 / 32}  # Of the numbers of rows, edits and tokens.
WORDS = 1000
ANSWERS = (" w10", " w11")
REPLY_TOKENS = 32


def build(shape, device):
    heads, groups = HEADS[shape]
    config = transformers.LlamaConfig(
        **SHAPES[shape], num_attention_heads=heads, num_key_value_heads=groups, max_position_embeddings=8192
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    words = ["<pad>", "<unknown>", "<end>", *(f"w{index}" for index in range(3, config.vocab_size))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unknown>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<pad>")
    return cc.Subject(model, tokenizer, answers=ANSWERS)


def pairs(count, shared, own=30):
    """Build pairs with `shared` tokens of instructions, and `own` tokens that differ in one, at a random place."""
    rng = random.Random(0)
    words = [f"w{index}" for index in range(20, WORDS)]
    instructions = rng.choices(words, k=shared)
    texts = []
    for _ in range(count):
        text, place = rng.choices(words, k=own - 1), rng.randrange(own)
        texts += [" ".join([*instructions, *text[:place], word, *text[place:]]) for word in ("w5", "w6")]
    return cc.Examples(texts, ["a", "b"] * count, pair=np.arange(2 * count) // 2)


def one_pass(subject, examples, max_tokens=2**17):
    """Time a plain pass, extrapolated from the first rows."""
    texts = examples.inputs.items
    length = len(texts[0].split())
    sample = texts[: max(max_tokens // length, 8)]
    plain_pass(subject, sample[:8])
    return timed(lambda: plain_pass(subject, sample))[0] * len(texts) / len(sample)


def site_of(subject):
    return f"model.layers.{subject.module.config.num_hidden_layers // 2 - 1}@last"


def audits(subject, scaled):
    for count, shared in ((2000, 0), (2000, 100), (500, scaled(2000))):
        examples = pairs(scaled(count), shared)
        one = one_pass(subject, examples)
        swap = timed(lambda examples=examples: cc.audit(subject, examples, sites=()))[0]
        seconds, card = timed(lambda examples=examples: cc.audit(subject, examples))
        yield (
            f"{len(examples):,} rows with {shared:,} shared tokens: the swap {swap / one:.2f} passes, and the card "
            f"{seconds / one:.2f}, or {seconds:.0f} s, with {card.boundary.engine}"
        )


@torch.no_grad()
def products(subject, tokens):
    """Time the matrix products of one layer on this many tokens, in large batches."""
    layers = [part for part in subject.module.model.layers[0].modules() if isinstance(part, torch.nn.Linear)]
    batch = min(tokens, 8192)
    inputs = [layer.weight.new_ones(batch, layer.in_features).normal_() for layer in layers]
    seconds = [timed(lambda: list(map(lambda layer, rows: layer(rows), layers, inputs)))[0] for _ in range(7)]
    return np.median(seconds) * tokens / batch


def edits(subject, scaled):
    config, site = subject.module.config, site_of(subject)
    texts = pairs(16, 0, own=24).inputs.items
    erasures = [cc.Erase(site, cc.Subspace.orthogonal(row)) for row in torch.randn(scaled(4096), config.hidden_size)]
    subject.run(texts, erasures[:8])
    seconds = timed(lambda: subject.run(texts, erasures))[0]
    later_layers = config.num_hidden_layers - config.num_hidden_layers // 2
    needed = products(subject, len(texts) * (24 * config.num_hidden_layers + len(erasures) * later_layers))
    yield f"{len(erasures):,} edits of 32 prompts: {seconds / needed:.2f} times their products, or {seconds:.1f} s"


def head_scan(subject, scaled):
    examples = pairs(16, 0)
    seconds, found = timed(lambda: cc.scan(subject, examples, "heads", pairs=16))
    heads = sum(map(len, found.cells))
    yield f"{heads:,} heads on 16 pairs: {seconds / (heads * one_pass(subject, examples)):.3f} of a pass for each head"


def replies(subject, scaled):
    examples = pairs(scaled(500), 100)
    writer = subject.configured(generate=REPLY_TOKENS, judge=lambda reply: zlib.crc32(reply.encode()) % 100)
    ids = torch.tensor(subject.tokenizer(examples.inputs.items)["input_ids"], device=subject.module.device)

    def generate(batches):
        for batch in batches:
            subject.module.generate(batch, max_new_tokens=REPLY_TOKENS, do_sample=False, pad_token_id=0)

    generate([ids[:8]])
    one = timed(lambda: generate(ids.split(256)))[0]
    unedited = timed(lambda: writer.predict(examples))[0]
    seconds, card = timed(lambda: cc.audit(writer, examples, [site_of(subject)]))
    yield (
        f"{len(examples):,} replies: {unedited / one:.2f} times plain generation, and an audit of one site "
        f"{seconds / one:.2f} times, with {card.boundary.engine}"
    )


def repair(subject, scaled):
    examples = pairs(scaled(500), 0)
    seconds = timed(lambda: cc.repair(subject, examples, steps=scaled(100)))[0]
    yield f"{seconds / one_pass(subject, examples):.0f} passes, or {seconds:.0f} s"


WORKLOADS = {work.__name__: work for work in (audits, edits, head_scan, replies, repair)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", action="append", choices=WORKLOADS)
    parser.add_argument("--shape", default="8b", choices=SHAPES)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    warm_up()
    built = build(arguments.shape, arguments.device)
    for name in arguments.work or WORKLOADS:
        for line in WORKLOADS[name](built, lambda count: max(int(count * SCALES[arguments.shape]), 40)):
            print(f"{name}: {line}.", flush=True)
