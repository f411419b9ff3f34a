"""Small models and data for the tests, and a plain hook to check the library against."""

from collections import OrderedDict
from itertools import product

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn

import claimcard as cc

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = ["the", "a", "soup", "pie", "rice", "tea", "cake", "was", "is", "are", "very", "not", "quite", "good", "bad"]
WORDS += ["at", "cafe", "diner", "inn", "bar", "home", "today", "and", "so"]
TEXTS = [
    "the soup was",
    "the pie at the cafe was very very good and so is",
    "a cake is not quite bad",
    "the tea is",
    "a rice at home was so",
]
VOCABULARY = len(SPECIALS) + len(WORDS)


def tokenizer(template=None, padding_side="right"):
    vocabulary = {word: index for index, word in enumerate(SPECIALS + WORDS)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    if template:
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("[CLS]", 2), ("[SEP]", 3)])
    names = dict(zip(["pad_token", "unk_token", "bos_token", "eos_token", "mask_token"], SPECIALS, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, padding_side=padding_side, **names)


def spelling_tokenizer():
    """transformers finds how tokens are spelled, for stop strings, by putting `abcdef` before each."""
    backend = tokenizer().backend_tokenizer.to_str().replace('"today"', '"abcdef"')
    tokens = tokenizer().special_tokens_map
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(backend), **tokens)


TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3, "initializer_range": 0.25}
STACK = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
LAYERS = {**STACK, "intermediate_size": 48}
DECODER = {**TEXT, **LAYERS, "max_position_embeddings": 32}
# For each kind: the model's class, its settings, and the path of its blocks.
KINDS = {
    "gpt2": ("GPT2LMHeadModel", {**TEXT, **STACK, "n_positions": 32}, "transformer.h"),
    "neox": ("GPTNeoXForCausalLM", DECODER, "gpt_neox.layers"),
    "llama": ("LlamaForCausalLM", {**DECODER, "num_key_value_heads": 2}, "model.layers"),
    "gemma2": (
        "Gemma2ForCausalLM",
        {**DECODER, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 4, "final_logit_softcapping": 3.0},
        "model.layers",
    ),
    "bloom": ("BloomForCausalLM", {**TEXT, "hidden_size": 32, "n_layer": 3, "n_head": 4}, "transformer.h"),
    "bert": ("BertForSequenceClassification", DECODER, "bert.encoder.layer"),
    "masked": ("BertForMaskedLM", DECODER, "bert.encoder.layer"),
    "albert": ("AlbertForSequenceClassification", {**DECODER, "embedding_size": 16}, None),
    "vit": (
        "ViTForImageClassification",
        {**LAYERS, "image_size": 16, "patch_size": 4, "initializer_range": 0.25},
        None,
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 2], "num_labels": 3},
        None,
    ),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2},
        None,
    ),
}
CAUSAL = ["gpt2", "neox", "llama", "gemma2", "bloom"]
IMAGE = ["vit", "resnet", "swin"]
ANSWERS = (" good", " bad")


def model(kind, seed=0, **changes):
    name, settings, _ = KINDS[kind]
    cls = getattr(transformers, name)
    torch.manual_seed(seed)
    return cls(cls.config_class(**{**settings, **changes})).eval()


def subject(kind, seed=0, **options):
    if kind in IMAGE:
        return cc.Subject(model(kind, seed), **options)
    if kind in CAUSAL:
        return cc.Subject(model(kind, seed), tokenizer(), **{"answers": ANSWERS, **options})
    return cc.Subject(model(kind, seed), tokenizer("[CLS] $A [SEP]"), **options)


def inputs(kind):
    return torch.randn(5, 3, 16, 16, generator=torch.Generator().manual_seed(1)) if kind in IMAGE else TEXTS


def block(kind, index):
    return f"{KINDS[kind][2]}.{index}"


def by_hand(subject, item, path=None, change=None):
    """One input alone through a plain hook. Gives the module's output before `change`, and the model's scores."""
    seen = []

    def hook(module, args, output):
        state = output[0] if isinstance(output, tuple) else output
        seen.append(state.clone()[0])
        state = state if change is None else change(state.clone()[0])[None]
        return (state, *output[1:]) if isinstance(output, tuple) else state

    handles = [subject.module.get_submodule(path).register_forward_hook(hook)] if path else []
    batch = torch.tensor([subject.tokenizer.encode(item)]) if isinstance(item, str) else item[None]
    with torch.no_grad():
        result = subject.module(batch)
    for handle in handles:
        handle.remove()
    scores = getattr(result, "logits", result)[0]
    if subject.answers:
        scores = scores[-1, [subject.tokenizer.encode(answer)[-1] for answer in subject.answers]]
    return (seen[0] if seen else None), scores


def taste_rows(count=120):
    """Rows of (pair, text, taste)."""
    frames = list(
        product(
            ["soup", "pie", "rice", "tea", "cake"],
            ["cafe", "diner", "inn", "bar"],
            ["", "very ", "quite "],
            ["", " today"],
        )
    )
    return [
        (str(pair), f"the {food} at the {place} was {degree}{taste}{when} and so", taste)
        for pair, (food, place, degree, when) in enumerate(frames[:count])
        for taste in ("bad", "good")
    ]


def taste_examples(count=120):
    pair, texts, taste = zip(*taste_rows(count), strict=True)
    return cc.Examples(texts, taste, pair=pair, name="taste")


class Formula(nn.Module):
    """A function of the state."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, state):
        return self.function(state)


def formula(function, encode=lambda x: x):
    """A model with one site, `state`, whose output is a function of that state."""
    return nn.Sequential(OrderedDict(state=Formula(encode), head=Formula(function)))


class Branches(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.left, self.right, self.combine = nn.Identity(), nn.Identity(), combine

    def forward(self, x):
        return self.combine(self.left(x), self.right(x))


def paired(count=400, values=(-1, 1), seed=0, width=3, **columns):
    """Pairs of inputs: a standard normal task feature, the concept's value, and standard normal filler."""
    base = np.repeat(np.random.default_rng(seed).normal(size=(count, width)), len(values), axis=0)
    base[:, 1] = np.tile(values, count)
    ids = np.repeat(np.arange(count), len(values))
    return cc.Examples(base.astype(np.float32), np.tile(values, count), pair=ids, **columns)


def unpaired(count=2000, agreement=0.8, seed=0):
    """A task feature that shows the label, a concept that agrees with the label this often, and filler."""
    rng = np.random.default_rng(seed)
    label = rng.choice([-1, 1], count)
    concept = np.where(rng.random(count) < agreement, label, -label)
    values = np.stack([label, concept, 0 * label], axis=1) + rng.normal(size=(count, 3)) * [0.3, 0.3, 1]
    return cc.Examples(values.astype(np.float32), concept, label)


def snapshot(module):
    """All that an audit must leave as it was."""
    return {
        "tensors": {name: value.tolist() for name, value in [*module.named_parameters(), *module.named_buffers()]},
        "gradients": [(p.requires_grad, p.grad is None) for p in module.parameters()],
        "modules": [
            (
                name,
                id(part),
                part.training,
                list(part._forward_hooks),
                list(part._forward_pre_hooks),
                sorted(vars(part)),
            )
            for name, part in module.named_modules()
        ],
    }
