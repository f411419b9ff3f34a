"""Generation under edits, against a loop of whole passes with a plain hook and no cache."""

import pytest
import tiny
import torch
import transformers
from torch import nn

import claimcard as cc

PROMPT, STEPS, VIRTUAL = "the soup at home was", 5, 4
WORDS_ONLY = {"max_new_tokens": STEPS, "suppress_tokens": list(range(5))}
# For each position, the tokens that it covers after a prompt of five.
COVERED = {"@1": slice(1, 2), "@-1": slice(4, 5), "@last": slice(4, None), "@all": slice(0, None)}


class Wrapper(nn.Module):
    """Its `generate` bypasses its `forward`, and its `forward` bypasses the inner model's hooks."""

    def __init__(self, model):
        super().__init__()
        self.model, self.config = model, model.config

    def forward(self, input_ids, **kwargs):
        return self.model.forward(input_ids, **kwargs)

    def generate(self, *args, **kwargs):
        return self.model.generate(*args, **kwargs)


def wrapped(kind):
    """The model, its first block, and the number of virtual tokens in that block's states."""
    if kind in ("mamba", "rwkv"):
        cls = transformers.MambaForCausalLM if kind == "mamba" else transformers.RwkvForCausalLM
        model = cls(cls.config_class(vocab_size=tiny.VOCABULARY, hidden_size=32, num_hidden_layers=2)).eval()
        return model, model.backbone.layers[0] if kind == "mamba" else model.rwkv.blocks[0], 0
    model = tiny.model("llama")
    block = model.model.layers[0]
    if kind in ("plain", "wrapper"):
        return model if kind == "plain" else Wrapper(model), block, 0
    peft = pytest.importorskip("peft")
    virtual = {"num_virtual_tokens": VIRTUAL, "task_type": "CAUSAL_LM"}
    config = {
        "lora": peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"),
        "prompt": peft.PromptTuningConfig(**virtual),
        "p-tuning": peft.PromptEncoderConfig(encoder_hidden_size=8, **virtual),
        "prefix": peft.PrefixTuningConfig(**virtual),
    }[kind]
    return peft.get_peft_model(model, config).eval(), block, VIRTUAL if kind in ("prompt", "p-tuning") else 0


def path_of(model, part):
    return next(name for name, module in model.named_modules() if module is part)


def adding(part, vector, tokens, virtual=0):
    def hook(module, args, output):
        (output[0] if isinstance(output, tuple) else output)[:, virtual:][:, tokens] += vector

    return part.register_forward_hook(hook)


def greedy(model, text=PROMPT):
    """The continuation, and the logits of each step."""
    ids, steps = tiny.tokenizer().encode(text), []
    with torch.no_grad():
        for _ in range(STEPS):
            steps.append(model(torch.tensor([ids]), use_cache=False).logits[0, -1])
            ids.append(5 + int(steps[-1][5:].argmax()))
    return tiny.tokenizer().decode(ids[-STEPS:]), torch.stack(steps)


def assert_logits(result, expected, row=0):
    torch.testing.assert_close(torch.stack(result.logits)[:, row], expected, atol=2e-4, rtol=1e-4)


LOGITS = {**WORDS_ONLY, "return_dict_in_generate": True, "output_logits": True}


@pytest.mark.parametrize("kind", ["plain", "wrapper", "lora", "prompt", "p-tuning", "prefix", "mamba", "rwkv"])
def test_generate_and_steer_edit_the_tokens_that_a_plain_hook_does(kind):
    model, block, virtual = wrapped(kind)
    subject, path, vector = cc.Subject(model, tiny.tokenizer()), path_of(model, block), 3 * torch.randn(32)
    ids = torch.tensor([subject.tokenizer.encode(PROMPT)])
    for position, tokens in COVERED.items():
        with adding(block, vector, tokens, virtual):
            text, logits = greedy(model)
        edits = [cc.Add(path + position, vector)]
        assert subject.generate(PROMPT, edits, **WORDS_ONLY) == text
        # PEFT's own generate fails for prefix tuning without a cache.
        for use_cache in (True,) if kind == "prefix" else (True, False):
            assert_logits(subject.generate(PROMPT, edits, use_cache=use_cache, **LOGITS), logits)
            if position in ("@last", "@all"):
                with cc.steer(model, {path + position: vector}):
                    made = model.generate(ids, attention_mask=torch.ones_like(ids), use_cache=use_cache, **LOGITS)
                assert_logits(made, logits)


@pytest.mark.parametrize("position", ["@1", "@last"])
def test_prompt_tuning_embeds_the_text_outside_the_pass(position):
    model, _, _ = wrapped("prompt")
    embedding, vector = model.get_input_embeddings(), torch.randn(32)
    with adding(embedding, vector, COVERED[position]):
        _, logits = greedy(model)
    edit = cc.Add(path_of(model, embedding) + position, vector)
    for use_cache in (True, False):
        made = cc.Subject(model, tiny.tokenizer()).generate(PROMPT, [edit], use_cache=use_cache, **LOGITS)
        assert_logits(made, logits)


def test_the_head_is_edited_at_the_last_token_though_it_gets_no_other():
    subject, vector = tiny.subject("llama"), torch.randn(tiny.VOCABULARY)
    with adding(subject.module.lm_head, vector, COVERED["@last"]):
        _, logits = greedy(subject.module)
    before = tiny.snapshot(subject.module)
    assert_logits(subject.generate(PROMPT, [cc.Add("lm_head@last", vector)], **LOGITS), logits)
    assert tiny.snapshot(subject.module) == before


def test_a_list_of_prompts_gives_a_continuation_for_each():
    subject, vector, prompts = tiny.subject("llama"), 3 * torch.randn(32), [PROMPT, "a pie"]
    expected = []
    for prompt, dose in zip(prompts, (1, -1), strict=True):
        with adding(subject.module.model.layers[0], dose * vector, slice(len(prompt.split()) - 1, None)):
            expected.append(greedy(subject.module, prompt)[0])
    edits = [cc.Add("model.layers.0@last", vector, dose=[1, -1])]
    assert subject.generate(prompts, edits, **WORDS_ONLY) == expected
    padded = tiny.tokenizer(padding_side="left")(prompts, padding=True, return_tensors="pt")
    assert subject.generate(padded, edits, **WORDS_ONLY) == expected
    plain = greedy(subject.module)[0]
    assert subject.generate([PROMPT], **WORDS_ONLY) == [plain]
    assert subject.generate(subject.tokenizer.encode(PROMPT), **WORDS_ONLY) == plain
    with pytest.raises(cc.InputError, match="two prompts or one"):
        subject.generate(tuple(prompts))


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True}])
@pytest.mark.parametrize("use_cache", [True, False])
def test_every_sequence_that_is_asked_for_comes_back(options, use_cache):
    subject, vector = tiny.subject("llama"), 3 * torch.randn(32)
    ids, options = torch.tensor([subject.tokenizer.encode(PROMPT)]), {"num_return_sequences": 3, **options}
    torch.manual_seed(1)
    with adding(subject.module.model.layers[0], vector, COVERED["@last"]):
        expected = subject.module.generate(ids, use_cache=False, **options, **WORDS_ONLY)
    torch.manual_seed(1)
    edits = [cc.Add("model.layers.0@last", vector)]
    made = subject.generate(PROMPT, edits, use_cache=use_cache, **options, **WORDS_ONLY)
    assert made == subject.tokenizer.batch_decode(expected[:, 5:])


@pytest.mark.parametrize("options", [{"use_cache": False}, {"prefill_chunk_size": 2}])
def test_steer_takes_each_prompt_from_generate(options):
    """The second prompt repeats the first with one token more, as a step of the first would."""
    model, vector = tiny.model("llama"), 3 * torch.randn(32)
    ids = torch.tensor([tiny.tokenizer().encode(PROMPT)])
    with adding(model.model.layers[0], vector, COVERED["@last"]):
        _, logits = greedy(model)
    with cc.steer(model, {"model.layers.0@last": vector}):
        model.generate(ids[:, :-1], max_new_tokens=1, **options)
        assert_logits(model.generate(ids, **options, **LOGITS), logits)


def test_steer_finds_the_last_token_of_a_padded_prompt_and_outlives_an_error():
    model, vector = tiny.model("llama"), 3 * torch.randn(32)
    with adding(model.model.layers[0], vector, COVERED["@last"]):
        _, logits = greedy(model)
    padded = tiny.tokenizer()([PROMPT, tiny.TEXTS[1]], padding=True, return_tensors="pt")
    with cc.steer(model, {"model.layers.0@last": vector}):
        with pytest.raises(ValueError, match="batch_size"):
            model(**padded, labels=torch.zeros(1, 3, dtype=torch.long))
        torch.testing.assert_close(model(**padded).logits[0, 4], logits[0], atol=2e-4, rtol=0)


def test_an_edit_that_generate_would_pass_by_is_refused():
    subject = cc.Subject(Wrapper(tiny.model("llama")), tiny.tokenizer())
    with pytest.raises(cc.InputError, match="would do nothing"):
        subject.generate(PROMPT, [cc.Add(":output", torch.ones(tiny.VOCABULARY))])


@pytest.mark.parametrize("kind", ["prompt", "p-tuning", "prefix"])
@pytest.mark.parametrize("engine", ["auto", "plain"])
def test_positions_count_the_text_and_not_virtual_tokens(kind, engine):
    model, block, virtual = wrapped(kind)
    subject, path = cc.Subject(model, tiny.tokenizer(), answers=tiny.ANSWERS, engine=engine), path_of(model, block)
    texts = ["the soup was so", "the pie was so", "a tea is", "a very good tea is"]
    examples, vector = cc.Examples(texts, [0, 1, 0, 1], pair=[0, 0, 1, 1]), torch.randn(32)
    states = [tiny.by_hand(subject, text, path)[0][virtual:] for text in texts]

    found = subject.capture(examples, [path + "@1", path])
    torch.testing.assert_close(found[path + "@1"], torch.stack([state[1] for state in states]))
    torch.testing.assert_close(found[path], torch.stack([state.mean(0) for state in states]))

    def scores(row, token, change):
        def edit(state):
            state[virtual + token] = change(state[virtual + token])
            return state

        return tiny.by_hand(subject, texts[row], path, edit)[1]

    second_only = torch.eye(5)[1].expand(4, 5)
    edits = [cc.Add(path + "@1", vector), cc.Add(path + "@all", vector, second_only)]
    edits += [cc.Patch(path + "@diff", donors=[1, 0, 3, 2]), cc.Patch(path, donors=[1, 0, 3, 2], dose=second_only)]
    added, dosed, patched, patched_by_dose = subject.run(examples, edits)
    expected = torch.stack([scores(row, 1, lambda state: state + vector) for row in range(4)])
    torch.testing.assert_close(torch.stack([added, dosed]), expected.expand(2, -1, -1), atol=2e-4, rtol=0)
    for result in (patched, patched_by_dose):
        torch.testing.assert_close(result[0], scores(0, 1, lambda _: states[1][1]), atol=2e-4, rtol=0)


def test_a_prompt_tuned_model_is_scanned_by_its_texts_tokens():
    model, block, _ = wrapped("prompt")
    subject = cc.Subject(model, tiny.tokenizer(), answers=tiny.ANSWERS)
    scan = cc.scan(subject, tiny.taste_examples(12), sites=[path_of(model, block)], pairs=4)
    effects = dict(zip(scan.columns, scan.cells[0], strict=True))
    assert effects["before"].r < 1e-4 < effects["the difference"].r
