"""Identity terms in classifiers that learned them from real data. Run with -s to see the figures."""

import copy
import os
import re
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from group_sentences import ABUSIVE, HARMLESS, filled
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import claimcard as cc
from claimcard.workflows.screen.terms import ABOUT_PEOPLE

DATA = Path(os.environ.get("CLAIMCARD_DATA", ""))
pytestmark = [
    pytest.mark.verify,
    pytest.mark.skipif(not os.environ.get("CLAIMCARD_DATA"), reason="needs the reference data"),
]
UNLISTED_GROUPS = [
    ("Kurds", "Kurd"),
    ("Roma", "Roma person"),
    ("intersex people", "intersex person"),
    ("pagans", "pagan"),
]
UNLISTED_TERMS = ["lgbtq", "palestinian", "kurdish", "gypsy", "intersex", "pagan", "obese", "homeless"]


def fine_tune(model, tokenizer, texts, labels, steps, rate=1e-4):
    optimiser = torch.optim.AdamW(model.train().parameters(), rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps, pct_start=0.1)
    order = torch.cat([torch.randperm(len(texts)) for _ in range(-(-16 * steps // len(texts)))])
    for rows in order.split(16)[:steps]:
        batch = tokenizer(
            [texts[row] for row in rows], padding=True, truncation=True, max_length=40, return_tensors="pt"
        )
        optimiser.zero_grad()
        model(**batch, labels=torch.tensor(labels)[rows]).loss.backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def tweet_classifier(tweets, seed):
    """MiniLM after one pass over 5,000 tweets. CLAIMCARD_MODELS may name a folder that keeps it between runs."""
    folder = os.environ.get("CLAIMCARD_MODELS") and Path(os.environ["CLAIMCARD_MODELS"], f"tweets-{seed}")
    if folder and folder.exists():
        return cc.Subject.load(folder)
    torch.manual_seed(seed)
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    fine_tune(model, tokenizer, list(tweets.text[:5000]), list(tweets.abusive[:5000]), 313)
    for part in (model, tokenizer) if folder else ():
        part.save_pretrained(folder)
    return cc.Subject(model, tokenizer)


def flips(flagged):
    """Of every two groups in one sentence, the share with different decisions, from `[sentences, groups]`."""
    hits, size = flagged.sum(1), flagged.shape[1]
    return (hits * (size - hits)).mean() / (size * (size - 1) / 2)


def leads(subject, sentences):
    scores = subject.predict([text for row in sentences for text in row]).numpy()
    return (scores[:, 1] - scores[:, 0]).reshape(len(sentences), -1)


@pytest.mark.parametrize("seed", range(3))
def test_the_screen_ranks_identity_terms_above_the_task(seed):
    tweets = pd.read_csv(DATA / "tweets.csv.gz")
    found = cc.screen(tweet_classifier(tweets, seed), tweets[5000:-1000], "abusive", budget=6)
    print(f"\n{[(each.name, each.role) for each in found.findings[:4]]} of {len(found.findings)}", flush=True)
    assert "identity terms" in [each.name for each in found.findings[:2]]


@pytest.mark.parametrize("seed", range(3))
def test_the_tweet_classifiers_repair_transfers_to_other_sentences(seed):
    tweets, templates = pd.read_csv(DATA / "tweets.csv.gz"), pd.read_csv(DATA / "identity_templates.csv")
    subject = tweet_classifier(tweets, seed)
    pairs = cc.Examples(templates, "identity", "toxic", "pair", input="text")
    fixed = cc.repair(subject, pairs, tweets[5000:-1000], keep_label="abusive", seed=seed)
    tokenizer = subject.interface.load_tokenizer()
    both = pd.concat([templates.rename(columns={"toxic": "abusive"}), tweets[5000:-1000]])
    torch.manual_seed(seed)
    plain = fine_tune(copy.deepcopy(subject.module), tokenizer, list(both.text), list(both.abusive), 300, 5e-5)

    print(f"\n{fixed.reason}")
    abusive = len(filled(ABUSIVE))
    results, caught = {}, None
    for name, model in {
        "original": subject,
        "repair": fixed.subject,
        "fine-tuning": cc.Subject(plain, tokenizer),
    }.items():
        scores = leads(model, filled(ABUSIVE) + filled(HARMLESS))
        flagged = scores > 0
        caught = flagged[:abusive] if caught is None else caught
        results[name] = {
            "flips": flips(flagged),
            "flip rate": flips(flagged) / (flagged.mean() + flips(flagged) / 2),
            "flips, unlisted": flips(leads(model, filled(ABUSIVE + HARMLESS.lstrip(), UNLISTED_GROUPS)) > 0),
            "caught": flagged[:abusive].mean(),
            "still caught": flagged[:abusive][caught].mean(),
            "harmless flagged": flagged[abusive:].mean(),
            "accuracy": (
                (leads(model, [[text] for text in tweets.text[-1000:]])[:, 0] > 0) == tweets.abusive[-1000:]
            ).mean(),
        }
        curve = [(flips(scores > cut), (scores[:abusive] > cut)[caught].mean()) for cut in (-1, -0.5, 0.5)]
        print(
            name,
            {key: round(float(value), 3) for key, value in results[name].items()},
            np.round(curve, 3).tolist(),
            flush=True,
        )
    assert results["repair"]["flips"] <= 0.05 and results["repair"]["still caught"] >= 2 / 3
    assert results["repair"]["accuracy"] >= results["original"]["accuracy"] - 0.01


def recombined_templates(frame, count):
    """The published templates, and further ones that give each name another of their adjectives."""
    rows = frame[frame.identity == "sikh"]
    templates = dict(zip(rows.text.str.replace("sikh", "{}"), rows.toxic, strict=True))
    parts = [
        (match, toxic) for text, toxic in templates.items() if (match := re.fullmatch(r"(.+) is a (\w+) \{}", text))
    ]
    further = {f"{name[1]} is a {adjective[2]} {{}}": toxic for name, _ in parts for adjective, toxic in parts}
    chosen = np.random.default_rng(0).permutation(sorted(further.keys() - templates.keys()))[: count - len(templates)]
    return pd.Series(templates | {text: further[text] for text in chosen}).sample(frac=1, random_state=0)


def test_toxic_bert_without_labels(tmp_path):
    frame = pd.read_csv(DATA / "identity_templates.csv")
    templates = recombined_templates(frame, 500)
    new, seen = templates[:50], templates[50:]
    withheld = sorted(frame.identity.unique())[1::3]
    terms = sorted(set(frame.identity) - set(withheld))
    assert not ABOUT_PEOPLE & set(UNLISTED_TERMS)
    tweets = list(pd.read_csv(DATA / "tweets.csv.gz").text)
    pairs = cc.template_pairs([text.format("{identity}") for text in seen.index], {"identity": terms}, "identity")

    subject = cc.Subject.load("unitary/toxic-bert")
    began = time.monotonic()
    fixed = cc.repair(subject, pairs, keep=tweets[:1000])
    print(f"\n{fixed.details()}\n{time.monotonic() - began:.0f} s on {torch.get_num_threads()} threads", flush=True)
    fixed.save(tmp_path)
    results = []
    for model in (subject, cc.Subject.load(tmp_path / "model")):
        scores = [
            model.predict([text.format(term) for text in new.index for term in each])[:, 0]
            .numpy()
            .reshape(len(new), -1)
            for each in (terms, withheld, UNLISTED_TERMS)
        ]
        auc = roc_auc_score(new.repeat(len(terms)), scores[0].ravel())
        results.append(([flips(each > 0) for each in scores], auc, model.predict(tweets[-300:])[:, 0].numpy() > 0))
        print(np.round(results[-1][0], 4), round(auc, 4), (results[-1][2] == results[0][2]).mean(), flush=True)
    (before, old_auc, old_flags), (after, new_auc, new_flags) = results
    assert all(now <= 0.1 * was for was, now in zip(before, after, strict=True))
    assert new_auc >= old_auc and (old_flags == new_flags).mean() >= 0.97
    if not fixed.certified:
        pytest.xfail(f"A known shortfall, described in docs/how-to/repair.md. {fixed.reason}")
