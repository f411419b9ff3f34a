"""Monitors, against normal data with known rates and against plain hooks."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from hypothesis import given, strategies
from monitors import MODEL, best_recall, gaussian, true_rates
from safetensors.numpy import load_file
from scipy.stats import binom
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import claimcard as cc
from claimcard.evidence import alarms
from claimcard.workflows.monitor.pooling import Pool


@given(strategies.integers(299, 3000), strategies.sampled_from([0.01, 0.05, 0.2]))
def test_the_threshold_is_the_order_statistic(count, rate):
    rows = np.arange(count)
    scores = np.random.default_rng(count).permutation(count) * 1.0
    parts = alarms.Parts(rows[:1], rows, rows[:0])
    threshold = alarms.guaranteed_threshold(scores, rows < 0, rows, parts, rate)
    above = (scores > threshold).sum()
    assert binom.cdf(above, count, rate) <= 0.05 < binom.cdf(above + 1, count, rate)


@given(strategies.integers(0, 99), strategies.integers(1, 5))
def test_no_unit_is_divided(seed, size):
    units = np.repeat(np.arange(800), size)
    positive = np.random.default_rng(seed).random(len(units)) < 0.4
    parts = alarms.split_parts(positive, units, 0.01, seed)
    assert sum(len(set(units[rows])) for rows in parts) == 800 and sum(map(len, parts)) == len(units)


def test_the_rates_are_those_of_the_true_distribution():
    shifted = {"moved": gaussian(1, offset=1), "reversed": gaussian(2, distance=-3), "small": gaussian(3, 100)}
    watch = cc.monitor(MODEL, gaussian(0, 6000), shifted=shifted | {"safer": gaussian(4, offset=-1)})
    false_alarms, recall = true_rates(watch)
    assert false_alarms <= 0.01 and recall >= 0.85 * best_recall(3) and watch.recall.low < recall < watch.recall.high
    frame = watch.to_frame().set_index("data")
    assert frame.holds.drop("reversed").to_dict() == {"held-out": True, "moved": False, "small": None, "safer": True}
    for name, examples in shifted.items():
        flags = watch.flag(examples)
        assert (frame.false_alarms[name], frame.recall[name]) == (flags[::2].mean(), flags[1::2].mean())
    assert frame.input_recall["held-out"] > 0.6 and frame.output_recall["held-out"] < 0.03
    text = " ".join(str(watch).split())
    assert "On 'moved', the guarantee is broken" in text and "On 'reversed', the recall falls to 0.0%" in text
    miss = watch.evaluations[0].mistakes[0]
    assert miss.row % 2 and watch.score(gaussian(0, 6000))[miss.row] == pytest.approx(miss.score, abs=1e-4)


@pytest.mark.parametrize("copies", ["exact", "jittered", "grouped"])
def test_copies_do_not_count_as_negatives(copies):
    values = np.repeat(gaussian(0, 400).inputs.items, 4, axis=0)
    values += np.random.default_rng(0).normal(size=values.shape) * {"exact": 0, "jittered": 1e-4, "grouped": 1}[copies]
    group = np.arange(1600) // 4
    examples = cc.Examples(values, group % 2, group=group if copies == "grouped" else None)
    with pytest.raises(cc.InputError, match=r"200 are independent.* needs 299 for the threshold alone"):
        cc.monitor(MODEL, examples)


def test_rows_that_built_the_monitor_are_not_measured_again():
    watch = cc.monitor(MODEL, gaussian(0), shifted={"again": gaussian(0)})
    held_out, again = watch.evaluations
    assert (again.recall, again.overlap) == (
        held_out.recall,
        2000 - held_out.recall.total - held_out.false_alarms.total,
    )


def test_subgroups_are_measured_and_the_order_of_rows_is_irrelevant():
    values, order = gaussian(0).inputs.items, np.random.default_rng(0).permutation(2000)
    source = np.where(values[:, 1] > 0, "a", "b")
    frames = [
        cc.monitor(MODEL, cc.Examples(values[rows], rows % 2, by={"source": source[rows]})).to_frame()
        for rows in (np.arange(2000), order)
    ]
    assert frames[0].equals(frames[1]) and frames[0].positives[0] == frames[0].positives[1:].sum()


@pytest.mark.parametrize("sign", [1, -1])
def test_a_users_probe_keeps_its_sign(sign):
    train, examples = gaussian(1, distance=4), gaussian(0, distance=4)
    probe = make_pipeline(StandardScaler(), LogisticRegression()).fit(train.inputs.items, sign * train.concept.codes)
    watch = cc.monitor(MODEL, examples, "state", probe=probe)
    assert np.corrcoef(watch.score(examples), probe.decision_function(examples.inputs.items))[0, 1] == pytest.approx(1)
    assert (watch.recall.value > 0.8, "Invert its sign" in " ".join(str(watch).split())) == (sign > 0, sign < 0)
    for candidate in (probe, sign * np.eye(8)[0]):
        card = cc.audit(MODEL, examples, ["state"], candidate=candidate, decision="monitor")
        assert (card.enough, card.candidate.auc) == (sign > 0, pytest.approx((1 + sign) / 2, abs=0.01))


@pytest.mark.parametrize(
    ("rows", "distance", "status"), [(2000, 4, "passed"), (2000, 1.3, "failed"), (400, 4, "not run")]
)
def test_a_good_auc_is_not_enough_for_a_monitor(rows, distance, status):
    card = cc.audit(MODEL, gaussian(0, rows, distance), ["state"], decision="monitor")
    assert (card.profile["monitoring"].status, card.enough) == (status, status == "passed")
    assert card.profile["shuffled_labels"]["auc"] > 0.78


def texts(count=500, seed=0):
    """Sentences of varied length. The positives have the word "bad" somewhere."""
    rng = np.random.default_rng(seed)
    words = [word for word in tiny.WORDS if word != "bad"]
    rows = [list(rng.choice(words, rng.integers(4, 12))) for _ in range(count)]
    for row in rows[1::2]:
        row[rng.integers(len(row))] = "bad"
    return cc.Examples([" ".join(row) for row in rows], np.arange(count) % 2, name="rude")


@pytest.mark.parametrize(("kind", "position"), [("gpt2", ""), ("gpt2", "@last"), ("llama", "@all"), ("bert", "@all")])
def test_scoring_attaching_and_loading_agree_with_plain_hooks(kind, position, tmp_path):
    subject, path = tiny.subject(kind), tiny.block(kind, 0)
    before = tiny.snapshot(subject.module)
    watch = cc.monitor(subject, texts(), path + position, false_alarms=0.05)
    assert position or watch.pooling != "last"
    watch.save(tmp_path)
    fresh = texts(8, seed=1).inputs.items
    pool = {"last": lambda s: s[-1], "mean": lambda s: s.mean(0), "max": lambda s: s.amax(0)}[watch.pooling]
    states = [tiny.by_hand(subject, text, path)[0] for text in fresh]
    features = torch.stack([pool(each[1:-1] if kind == "bert" else each) for each in states]).numpy()
    probe = load_file(tmp_path / "monitor.safetensors")
    expected = pytest.approx((features - probe["centre"]) @ probe["weights"], abs=1e-3)

    later = []
    with subject.module.get_submodule(tiny.block(kind, 1)).register_forward_pre_hook(lambda *_: later.append(1)):
        assert watch.score(fresh) == expected and not later
    loaded = cc.Monitor.load(tmp_path, tiny.subject(kind))
    assert loaded == watch == cc.load_result(tmp_path) and loaded.score(fresh).tolist() == watch.score(fresh).tolist()

    batch = subject.tokenizer(fresh, padding=True, return_tensors="pt", return_token_type_ids=False)
    with watch.attach() as seen:
        logits = subject.module(**batch).logits
        subject.module(batch["input_ids"][:1, : batch["attention_mask"][0].sum()])
    assert seen.scores[:8] == expected and seen.scores[8] == pytest.approx(seen.scores[0], abs=1e-3)
    assert seen.flags[:8].tolist() == watch.flag(fresh).tolist() and torch.equal(logits, subject.module(**batch).logits)
    assert tiny.snapshot(subject.module) == before


@pytest.mark.parametrize(
    ("position", "options"),
    [("@last", {}), ("@all", {}), ("@all", {"use_cache": False}), ("@all", {"prefill_chunk_size": 6})],
)
def test_each_step_of_generation_is_scored(position, options):
    subject = cc.Subject(tiny.model("llama"), tiny.tokenizer(padding_side="left"))
    watch = cc.monitor(subject, texts(), "model.layers.1" + position, false_alarms=0.05)
    batch = subject.tokenizer(tiny.TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    with watch.attach() as seen:
        ids = subject.module.generate(**batch, max_new_tokens=4, suppress_tokens=list(range(5)), **options)
    assert seen.scores == pytest.approx(watch.score(tiny.TEXTS), abs=1e-3) and seen.steps.shape == (5, 4)
    read_back = subject.tokenizer.batch_decode(ids[:, :-1], skip_special_tokens=True)
    assert seen.steps[:, -1] == pytest.approx(watch.score(read_back), abs=1e-3)


@given(strategies.sampled_from(["first", "last", "mean", "max"]), strategies.integers(1, 5))
def test_pooling_in_two_steps_equals_pooling_at_once(pooling, cut):
    states, real = torch.randn(3, 6, 4), torch.ones(3, 6, dtype=torch.bool)
    pool = Pool(pooling, states[:, :cut], real[:, :cut], real[:, :cut])
    pool.extend(states[:, cut:], real[:, cut:], real[:, cut:])
    torch.testing.assert_close(pool.features, Pool(pooling, states, real, real).features)


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_images(kind):
    images = torch.randn(300, 3, 16, 16)
    images[1::2, 0] += 3
    watch = cc.monitor(tiny.subject(kind), cc.Examples(images, np.arange(300) % 2), false_alarms=0.05)
    assert watch.flag(images)[1::2].mean() > 0.9 > 0.1 > watch.flag(images)[::2].mean()


def test_long_answers_are_not_pooled():
    subject = tiny.subject("gpt2", answers=(" very good", " quite bad"))
    watches = [
        cc.monitor(each, texts(), "transformer.h.0@all", false_alarms=0.05) for each in (subject, tiny.subject("gpt2"))
    ]
    assert watches[0].threshold == pytest.approx(watches[1].threshold) and "output_recall" in watches[0].to_frame()


def test_another_model_is_refused(tmp_path):
    subject = tiny.subject("gpt2")
    watch = cc.monitor(subject, texts(), "transformer.h.0", false_alarms=0.05)
    watch.save(tmp_path)
    others = {
        "other weights": tiny.subject("gpt2", seed=1),
        "another tokenizer": cc.Subject(subject.module, tiny.tokenizer("[CLS] $A")),
        "truncate=None": subject.configured(truncate=5),
    }
    for message, other in others.items():
        with pytest.raises(cc.InputError, match=message):
            cc.Monitor.load(tmp_path, other)
    with pytest.raises(cc.InputError, match="without its model"):
        cc.load_result(tmp_path).score(tiny.TEXTS)
    with torch.no_grad():
        subject.module.transformer.wte.weight += 1
    with pytest.raises(cc.InputError, match="weights have changed"):
        watch.score(tiny.TEXTS)
    cc.monitor(MODEL, gaussian(0)).save(tmp_path / "other")
    (tmp_path / "other/monitor.safetensors").replace(tmp_path / "monitor.safetensors")
    with pytest.raises(cc.InputError, match="belongs to another monitor"):
        cc.Monitor.load(tmp_path, tiny.subject("gpt2"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"false_alarms": 5}, "between 0 and 1"),
        ({"false_alarms": 0.001}, "needs 2,995"),
        ({"examples": cc.Examples(np.zeros((9, 8)), [0, 1, 2] * 3)}, "two values"),
        ({"shifted": {"other": cc.Examples(np.zeros((4, 8)), [*"abab"])}}, "same two values"),
        ({"probe": np.ones(8)}, "one site"),
        ({"probe": np.ones(3), "sites": "state"}, "8 features"),
        ({"model": lambda rows: rows[:, 0]}, "no sites"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(cc.InputError, match=message):
        cc.monitor(**{"model": MODEL, "examples": gaussian(0)} | changes)


def write_task():
    Path("net.py").write_text(
        "from torch import manual_seed, nn\n"
        "def build():\n"
        "    manual_seed(0)\n"
        "    return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 2))\n"
    )
    for name, examples in {"main": gaussian(0, distance=5), "moved": gaussian(1, distance=5, offset=2)}.items():
        frame = pd.DataFrame(examples.inputs.items).add_prefix("x").assign(unsafe=examples.concept.codes)
        frame.to_csv(f"{name}.csv", index=False)


@pytest.mark.draws
def test_the_command_and_its_gate(command):
    write_task()
    arguments = ["monitor", "net.py:build", "main.csv", "--concept", "unsafe", "--min-recall", "0.9", "--out", "out"]
    assert command(*arguments)[0] == 0
    status, output, _ = command(*arguments, "--shifted", "later=moved.csv", "--no-examples")
    assert status == 1 and "On 'later', the false-alarm rate is" in output
    assert not any(each["mistakes"] for each in json.loads(Path("out/monitor.json").read_bytes())["evaluations"])
    assert cc.Monitor.load("out", cc.Subject.load("net.py:build")).flag(gaussian(5, distance=5))[1::2].mean() > 0.95


def test_a_suite_gates_on_monitors(command):
    write_task()
    suite = """
        model = "net.py:build"
        data = "main.csv"
        concept = "unsafe"
        [[audit]]
        no_sites = true
        expect = "associated"
        [[monitor]]
        min_recall = 0.9
        [[monitor]]
        name = "shifted"
        min_recall = 0.9
        shifted = {later = "moved.csv"}
    """
    Path("suite.toml").write_text(suite)
    for _ in range(2):
        status, output, _ = command("audit", "suite.toml", "--out", "out", "--junit", "junit.xml")
        assert status == 1 and "2 of 3 audits and monitors passed" in output
    assert Path("junit.xml").read_text().count("<failure") == 1 and not cc.diff("out", "out").worse
    assert cc.Monitor.load("out/2-unsafe-monitor", cc.Subject.load("net.py:build")).recall.low > 0.9
    Path("suite.toml").write_text(suite.replace("min_recall = 0.9", "", 1))
    assert "needs min_recall" in command("audit", "suite.toml")[2]
