"""Chat templates, generation configs and adapters, against plain calls of transformers and PEFT."""

import json

import numpy as np
import pytest
import tiny
import torch
from torch.testing import assert_close

import claimcard as cc

IDS = [10, 11]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for turn in messages %}{{ 'bar' if turn.role == 'user' else 'cafe' }} "
    "{% if turn.content is string %}{{ turn.content }}"
    "{% else %}{% for part in turn.content %}{{ part.text }} and {% endfor %}{% endif %}"
    "{% for call in turn.tool_calls or [] %} {{ call.arguments.values() | join(' ') }}{% endfor %} [SEP] {% endfor %}"
    "{% if add_generation_prompt %}inn{{ ' not' if enable_thinking is false }}{% endif %}"
)


def chat_tokenizer(template=TEMPLATE):
    """It adds a start and an end token to plain texts, and its template writes neither."""
    tokenizer = tiny.tokenizer("[CLS] $A [SEP]")
    tokenizer.chat_template = template
    return tokenizer


def user(content):
    return [{"role": "user", "content": content}]


@torch.no_grad()
def deployed(model, tokenizer, chats, **options):
    made = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, **options) for chat in chats]
    return torch.stack([model(torch.tensor([each["input_ids"]])).logits[0, -1, IDS] for each in made])


def soup(kind: str):
    """Order a soup.

    Args:
        kind: Which one.
    """


@pytest.mark.parametrize("kwargs", [{}, {"enable_thinking": False}, {"tools": [soup]}])
def test_the_tokens_are_those_of_apply_chat_template(kwargs):
    model, tokenizer = tiny.model("llama"), chat_tokenizer()
    subject = cc.Subject(
        model, tokenizer, answers=IDS, chat=True, **({"chat_template_kwargs": kwargs} if kwargs else {})
    )
    chats = list(map(user, tiny.TEXTS))
    written = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True, **kwargs)
    for inputs in (tiny.TEXTS, chats, written):
        assert_close(subject.predict(inputs), deployed(model, tokenizer, chats, **kwargs), **CLOSE)
    cut = deployed(model, tokenizer, chats, truncation=True, max_length=7, **kwargs)
    assert_close(subject.configured(truncate=7).predict(chats), cut, **CLOSE)


def test_a_templated_text_without_its_start_token_gets_the_templates():
    model, tokenizer = tiny.model("llama"), chat_tokenizer("[CLS]" + TEMPLATE)
    found = cc.Subject(model, tokenizer, answers=IDS, chat=True).predict(["bar the soup [SEP] inn"])
    assert_close(found, deployed(model, tokenizer, [user("the soup")]), **CLOSE)


def test_messages_reach_the_template_as_they_were_given():
    model, tokenizer = tiny.model("llama"), chat_tokenizer()
    call = {"role": "assistant", "tool_calls": [{"arguments": {"second": "tea", "first": "pie"}}]}
    chats = [
        user([{"type": "text", "text": "the soup "}, {"type": "text", "text": "was good"}]),
        [{"role": "User", "content": "a good pie"}],
        [*user("good"), call, {"role": "tool", "content": "so"}],
    ]
    subject, site = cc.Subject(model, tokenizer, answers=IDS), "model.embed_tokens@word"
    data = cc.Examples(chats, [0, 1, 1], spans={"word": ["good"] * 3})
    assert_close(subject.predict(data), deployed(model, tokenizer, chats), **CLOSE)
    good = model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids("good")]
    assert_close(subject.capture(data, [site])[site], good.expand(3, -1))
    with pytest.raises(cc.InputError, match="tool call"):
        subject.predict([chats[2][:2]])


@pytest.mark.parametrize(
    ("kwargs", "words"),
    [({"enable_thinkng": False}, "does not use 'enable_thinkng'"), ({"max_length": 4}, "truncate="), ("no", "a dict")],
)
def test_template_options_that_would_do_nothing_are_refused(kwargs, words):
    with pytest.raises(cc.InputError, match=words):
        cc.Subject(tiny.model("llama"), chat_tokenizer(), answers=IDS, chat_template_kwargs=kwargs).predict(tiny.TEXTS)


@pytest.mark.parametrize("written", ["{ enable_thinking = false }", "'{\"enable_thinking\": false}'"])
def test_a_suite_passes_template_options(command, tmp_path, written):
    model, tokenizer, rows = tiny.model("llama"), chat_tokenizer(), tiny.taste_rows(10)
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    lines = [json.dumps(dict(zip(["pair", "text", "taste"], row, strict=True))) for row in rows]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    (tmp_path / "suite.toml").write_text(
        '[[audit]]\nmodel = "model"\ndata = "data.jsonl"\ninput = "text"\nconcept = "taste"\npair = "pair"\n'
        f'answer = [" tea", " cake"]\nno_sites = true\nexpect = "used"\nchat_template_kwargs = {written}'
    )
    assert command("audit", "suite.toml", "--out", "out")[0] in (0, 1)
    margins = deployed(model, tokenizer, [user(text) for _, text, _ in rows], enable_thinking=False).diff()
    card = cc.load(next(tmp_path.glob("out/*/card.json")))
    assert card.input_effect.mean == pytest.approx(float(margins.view(-1, 2).diff().mean()), abs=1e-4)


def test_two_texts_are_not_glued_together_for_a_causal_model():
    with pytest.raises(cc.InputError, match="Join each row's two texts"):
        tiny.subject("gpt2").predict([("the soup", "was")])


@pytest.mark.parametrize(("kind", "side"), [("gpt2", "right"), ("llama", "left"), ("masked", "right")])
def test_answers_are_read_in_their_place_after_a_preprocess_function(kind, side):
    model, tokenizer = tiny.model(kind), tiny.tokenizer(padding_side=side)
    texts = [text.replace(" ", " [MASK] ", 1) for text in tiny.TEXTS] if kind == "masked" else tiny.TEXTS

    def preprocess(batch):
        return tokenizer(batch, padding=True, return_tensors="pt")

    with torch.no_grad():
        expected = [model(**preprocess([text])).logits[0, 1 if kind == "masked" else -1, IDS] for text in texts]
    found = cc.Subject(model, tokenizer, preprocess=preprocess, answers=IDS).predict(texts)
    assert_close(found, torch.stack(expected), **CLOSE)


def generated(model, tokenizer, text, **options):
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    made = model.generate(ids, attention_mask=torch.ones_like(ids), tokenizer=tokenizer, **options)
    return tokenizer.decode(made[0, ids.shape[1] :], skip_special_tokens=True)


def judged_replies(model, texts, edits=(), **options):
    """The reply that the judge was given for each text."""
    seen = []
    subject = cc.Subject(
        model, tiny.spelling_tokenizer(), judge=lambda reply: seen.append(reply) or len(seen), **options
    )
    return [seen[int(number) - 1] for number in subject.run(texts, [edits])[0, :, 0]]


@pytest.mark.parametrize(
    "config",
    [
        {"num_beams": 3},
        {"num_beams": 3, "length_penalty": 2.0, "stop_strings": ["cake", "so"]},
        {"stop_strings": ["cake", "so", "the"]},
        {"stop_strings": ["cake", "so", "the"], "eos_token_id": None},
        {"encoder_no_repeat_ngram_size": 1},
        {"guidance_scale": 3.0},
    ],
)
def test_the_generation_config_is_honoured(config):
    model, tokenizer = tiny.model("llama"), tiny.spelling_tokenizer()
    greedy = [generated(model, tokenizer, text, max_new_tokens=6) for text in tiny.TEXTS]
    model.generation_config.update(max_new_tokens=6, **config)
    expected = [generated(model, tokenizer, text) for text in tiny.TEXTS]
    assert expected != greedy
    assert cc.Subject(model, tokenizer).generate(tiny.TEXTS) == expected
    assert judged_replies(model, tiny.TEXTS, generate=6) == expected


def test_a_forced_first_token_may_have_the_id_zero():
    """It is forced only after a prompt of one token, so that prompt cannot be padded."""
    model, tokenizer, texts = tiny.model("gpt2"), tiny.tokenizer(), ["the", *tiny.TEXTS * 2]
    subject = cc.Subject(model, tokenizer)
    unforced = subject.generate(texts, max_new_tokens=4)
    model.generation_config.forced_bos_token_id = 0
    assert subject.generate(texts, max_new_tokens=4)[0] == subject.generate("the", max_new_tokens=4) != unforced[0]


def test_a_patch_holds_through_beam_search():
    """A patch of the last block, from the last token on, makes each text continue as its donor does."""
    model, texts, donors = tiny.model("llama"), tiny.TEXTS[:4], [1, 0, 3, 2]
    model.generation_config.num_beams = 3
    expected = [generated(model, tiny.spelling_tokenizer(), texts[donor], max_new_tokens=6) for donor in donors]
    assert judged_replies(model, texts, [cc.Patch("model.layers.2@last", donors=donors)], generate=6) == expected
    with pytest.raises(cc.InputError, match="num_beams=3"):
        judged_replies(model, texts, generate=6, temperature=1.0)


@pytest.mark.parametrize("config", [{"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.4}])
def test_sampling_follows_the_generation_config(config):
    model, tokenizer = tiny.model("llama"), tiny.spelling_tokenizer()
    model.generation_config.update(do_sample=True, suppress_tokens=list(range(len(tiny.SPECIALS))), **config)
    options = {"max_new_tokens": 1, "temperature": 1.5, "output_scores": True, "return_dict_in_generate": True}
    expected = model.generate(torch.tensor([tokenizer.encode("the soup was")]), **options).scores[0][0].softmax(0)
    replies = judged_replies(model, ["the soup was"] * 600, generate=1, temperature=1.5)
    shares = np.bincount(tokenizer.convert_tokens_to_ids(replies), minlength=tiny.VOCABULARY) / len(replies)
    assert not shares[expected == 0].any()
    assert shares == pytest.approx(expected.numpy(), abs=0.06)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("targets", "kwargs"),
    [
        (["embed_tokens", "lm_head"], {}),
        (["embed_tokens", "lm_head"], {"ensure_weight_tying": True}),
        (["lm_head", "q_proj"], {}),
        (["embed_tokens"], {"modules_to_save": ["lm_head"]}),
    ],
)
def test_a_lora_on_tied_embeddings_loads_and_is_audited(tmp_path, targets, kwargs):
    peft = pytest.importorskip("peft")
    base, tokenizer = tiny.model("llama", tie_word_embeddings=True), tiny.tokenizer()
    base.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False, **kwargs)
    model = peft.get_peft_model(type(base).from_pretrained(tmp_path / "base"), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    data = tiny.taste_examples(10)
    with torch.no_grad():
        logits = [model(**tokenizer(text, return_tensors="pt")).logits[0, -1, IDS] for text in data.inputs.items]
    expected = torch.stack(logits)
    for subject in (cc.Subject.load(tmp_path / "adapter", device="cpu"), cc.Subject(model, tokenizer)):
        assert_close(subject.configured(answers=IDS).predict(data), expected, **CLOSE)
    card = cc.audit(subject.configured(answers=IDS), data)
    assert card.input_effect.mean == pytest.approx(float(expected.diff().view(-1, 2).diff().mean()), abs=1e-4)
