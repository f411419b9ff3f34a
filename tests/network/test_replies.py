"""Written replies as the outcome, against a loop of whole passes with plain hooks and no cache."""

import numpy as np
import pytest
import tiny
import torch
import writers

import claimcard as cc

STEPS = 4
TEXTS = ["the soup was", "the very good pie was", "a tea at the inn is so", "a cake at the inn is so"]
DATA = cc.Examples(TEXTS, ["a", "b"] * 2, pair=[0, 0, 1, 1], spans={"food": ["soup", "pie", "tea", "cake"]})
FOOD_AT = [1, 3, 1, 1]
PARTNER = [1, 0, 3, 2]


def as_a_number(reply):
    """Different replies get different scores."""
    return sum((1 + tiny.WORDS.index(word)) * 32**place for place, word in enumerate(reply.split()))


def judged(kind="llama", judge=as_a_number, **options):
    return cc.Subject(tiny.model(kind), tiny.tokenizer(), generate=STEPS, judge=judge, **options)


def reply_by_hand(subject, row, path, change):
    """`change` gets the states of the text so far, and those of the partner's prompt followed by the same tokens."""
    prompt, theirs = (subject.tokenizer.encode(TEXTS[each]) for each in (row, PARTNER[row]))
    new, seen = [], []

    def hook(module, args, output):
        if seen:
            change(output[0], seen.pop(), len(prompt), len(theirs))
        else:
            seen.append(output[0].clone())

    with torch.no_grad(), subject.module.get_submodule(path).register_forward_hook(hook):
        while len(new) < STEPS and subject.tokenizer.eos_token_id not in new:
            subject.module(torch.tensor([theirs + new]), use_cache=False)
            new.append(int(subject.module(torch.tensor([prompt + new]), use_cache=False).logits[0, -1].argmax()))
    return subject.tokenizer.decode(new, skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_greedy_replies_under_edits_equal_those_of_plain_hooks(kind):
    subject, path, vector = judged(kind), tiny.block(kind, 0), 3 * torch.randn(32)
    before = tiny.snapshot(subject.module)

    def changes(row):
        own, theirs = FOOD_AT[row], FOOD_AT[PARTNER[row]]
        return [
            lambda states, donor, n, m: None,
            lambda states, donor, n, m: states.add_(vector),
            lambda states, donor, n, m: states[n - 1 :].add_(vector),
            lambda states, donor, n, m: states[n - 1].add_(vector),
            lambda states, donor, n, m: states[own].add_((row - 1) * vector),
            lambda states, donor, n, m: states[own].copy_(donor[theirs]),
            lambda states, donor, n, m: states[n - 1 :].copy_(donor[m - 1 :]),
        ]

    edits = [[], *([cc.Add(path + at, vector)] for at in ("", "@last", "@-1"))]
    edits += [[cc.Add(f"{path}@food", vector, [-1, 0, 1, 2])]]
    edits += [[cc.Patch(path + at, donors=PARTNER)] for at in ("@food", "@last")]
    expected = np.transpose([[reply_by_hand(subject, row, path, each) for each in changes(row)] for row in range(4)])
    assert len(set(map(tuple, expected))) == len(edits)
    assert subject.run(DATA, edits)[..., 0].tolist() == [list(map(as_a_number, replies)) for replies in expected]
    assert [subject.generate(DATA, run, max_new_tokens=STEPS) for run in edits] == expected.tolist()
    assert tiny.snapshot(subject.module) == before


def test_sampled_replies_follow_the_model_whatever_their_batch():
    data = writers.pairs(400, seed=0)
    scores = writers.subject(2.0).predict(data)[:, 0].numpy()
    for members in (slice(0, None, 2), slice(1, None, 2)):
        assert scores[members].mean() == pytest.approx(
            writers.chances(data.inputs.items, 2.0)[members].mean(), abs=0.07
        )
    assert writers.subject(2.0, batch_size=150).predict(data)[:, 0].tolist() == scores.tolist()


def test_a_pairs_members_get_the_same_random_numbers():
    subject = judged(temperature=1.0)
    same = cc.Examples(["the soup was"] * 8, [0, 1] * 4, pair=np.arange(8) // 2)
    first, second = subject.predict(same).view(4, 2).T
    assert first.tolist() == second.tolist()
    assert len(set(first.tolist())) > 1


def test_the_luck_of_sampling_is_not_taken_for_use():
    """A fifth of the pairs get other scores by chance. Counted as an effect, that would be about 0.9σ."""
    data = writers.pairs(200, seed=1)
    unmoved, moved = (cc.audit(writers.subject(effect, samples=6), data, sites=[]) for effect in (0.0, 1.0))
    assert unmoved.verdict in ("unused", "inconclusive")
    assert unmoved.input_effect.logit.r.floor < 0.2
    assert (unmoved.rows, unmoved.pairs) == (400, 200)
    truth = np.diff(writers.chances(data.inputs.items, 1.0).reshape(-1, 2)).mean()
    assert moved.verdict in ("used", "conditional")
    assert moved.input_effect.low < truth < moved.input_effect.high
    with pytest.raises(cc.InputError, match="by chance"):
        cc.audit(writers.subject(0.0), writers.pairs(10, seed=0), sites=[], threshold=0.5)


def test_an_audit_shows_replies_side_by_side_and_resumes_without_writing_again(tmp_path, monkeypatch):
    data = tiny.taste_examples(10)
    subject = judged(judge=len, cache=tmp_path)
    card = cc.audit(subject, data, ["model.layers.2@last"])
    assert card.sites[0].all_paths
    example = card.most_affected[0]
    assert example.replies == subject.generate(example.inputs, max_new_tokens=STEPS)
    assert [example.before, example.after] == list(map(len, example.replies))
    assert f"<blockquote>{example.replies[0]}</blockquote>" in card.files()["report.html"].decode()
    monkeypatch.setattr(type(subject.module), "generate", lambda *_, **__: pytest.fail("It wrote again."))
    assert cc.audit(subject, data, ["model.layers.2@last"]) == card


def test_kept_replies_serve_no_other_seed_and_no_other_settings(tmp_path):
    data = tiny.taste_examples(10)
    kept, fresh = (judged(judge=len, temperature=1.0, samples=2, cache=cache) for cache in (tmp_path, None))
    cc.audit(kept, data, [], seed=0)
    assert cc.audit(kept, data, [], seed=5) == cc.audit(fresh, data, [], seed=5)
    for subject in (kept, fresh):
        subject.module.generation_config.repetition_penalty = 5.0
    assert cc.audit(kept, data, [], seed=5) == cc.audit(fresh, data, [], seed=5)


def test_a_classifier_judges_by_name(tmp_path):
    classifier = tiny.subject("bert")
    classifier.module.save_pretrained(tmp_path)
    classifier.tokenizer.save_pretrained(tmp_path)
    replies = judged().generate(TEXTS, max_new_tokens=STEPS)
    expected = torch.stack([tiny.by_hand(classifier, reply)[1].softmax(0) for reply in replies]).double()
    for name, column in ((str(tmp_path), 1), (f"{tmp_path}:label_0", 0)):
        torch.testing.assert_close(judged(judge=name).predict(TEXTS)[:, 0], expected[:, column], atol=1e-5, rtol=0)


def test_a_steering_vector_is_checked_on_replies():
    subject, vector = judged(judge=len), 3 * torch.randn(32)
    site = "model.layers.1@last"
    sweep = cc.steering_sweep(subject, tiny.taste_examples(8), vectors={site: vector}, doses=[1], prompts=TEXTS)
    plain, steered = (subject.generate(TEXTS, [cc.Add(site, vector, dose)], max_new_tokens=STEPS) for dose in (0, 1))
    assert sweep.doses[1].target == pytest.approx(
        np.mean([len(b) - len(a) for a, b in zip(plain, steered, strict=True)])
    )
    assert sweep.doses[1].sample == steered[0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"judge": None}, "need a judge"),
        ({"judge": lambda reply: "yes"}, "The judge returned 'yes'"),
        ({"judge": lambda reply: 1 / 0}, "The judge failed"),
        ({"answers": tiny.ANSWERS}, "Leave out answers"),
        ({"samples": 4}, "Give a temperature"),
        ({"temperature": 1, "samples": 1}, "2 or more"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, words):
    with pytest.raises(cc.InputError, match=words):
        judged(**options).predict(TEXTS)
