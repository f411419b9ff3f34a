import csv

import numpy as np
import pytest
import tiny
import torch

import claimcard as cc

TEXTS = [
    f"the {food} was {taste} and so"
    for food in ("soup", "pie", "rice", "tea", "cake", "inn", "bar", "cafe")
    for taste in ("bad", "good")
]
PAIRS = cc.Examples(TEXTS, ["bad", "good"] * 8, pair=np.arange(16) // 2)


def patched_by_hand(subject, path, part, pre=False):
    """The mean change of (second logit − first) when `part` of a module's output, or input, comes from the partner."""
    module, seen, changes = subject.module.get_submodule(path), [], []

    def hook(_, args, output=None):
        state = args[0] if pre else output
        if seen:
            state[0][part] = seen[0][part]
        seen.append(state[0].clone())

    for row, text in enumerate(TEXTS):
        plain = tiny.by_hand(subject, text)[1]
        with (module.register_forward_pre_hook if pre else module.register_forward_hook)(hook):
            seen.clear()
            tiny.by_hand(subject, TEXTS[row ^ 1])
            changes.append((-1) ** row * float((tiny.by_hand(subject, text)[1] - plain).diff()))
    return np.mean(changes)


def test_each_cell_of_a_scan_equals_a_plain_hook():
    subject = tiny.subject("llama")
    positions, heads = cc.scan(subject, PAIRS), cc.scan(subject, PAIRS, "heads")
    assert positions.columns == ["0 the", "1", "2 was", "3", "4 and", "5 so"]
    for layer, column in ((0, 3), (1, 4), (2, 1)):
        expected = patched_by_hand(subject, f"model.layers.{layer}", column)
        assert positions.cells[layer][column].mean == pytest.approx(expected, abs=1e-4)
    expected = patched_by_hand(subject, "model.layers.1.self_attn.o_proj", (-1, slice(16, 24)), pre=True)
    assert heads.cells[1][2].mean == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("over", ["positions", "heads"])
@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_a_shortlist_holds_the_largest_cell_and_measures_it(kind, over):
    subject = tiny.subject(kind)
    whole, short = (np.array(cc.scan(subject, PAIRS, over, shortlist=count).cells).ravel() for count in (None, 5))
    assert sum(cell is not None for cell in short) == 5
    assert all(cell.mean == pytest.approx(twin.mean, abs=1e-4) for cell, twin in zip(short, whole, strict=True) if cell)
    assert max(cell.r for cell in short if cell) > 0.8 * max(cell.r for cell in whole)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("position", ["", "@last"])
def test_steered_generation_equals_a_plain_hook(position, use_cache):
    subject, vector = tiny.subject("gpt2"), 3 * torch.randn(32)
    model, ids, before = subject.module, torch.tensor([[5, 7, 12], [6, 8, 13]]), tiny.snapshot(subject.module)

    def generate():
        return model.generate(
            ids,
            max_new_tokens=6,
            min_new_tokens=6,
            do_sample=False,
            use_cache=use_cache,
            output_logits=True,
            return_dict_in_generate=True,
        )

    own = generate()
    with cc.steer(model, {f"transformer.h.1{position}": vector}, dose=0):
        assert torch.equal(torch.stack(generate().logits), torch.stack(own.logits))
    with cc.steer(model, {f"transformer.h.1{position}": vector}, dose=0.5):
        steered = generate()
    added = (torch.arange(9) >= (2 if position else 0))[:, None] * vector / 2
    with model.transformer.h[1].register_forward_hook(lambda _, args, state: state + added), torch.no_grad():
        expected = model(steered.sequences).logits[:, 2:-1]
    torch.testing.assert_close(torch.stack(steered.logits, 1), expected, atol=1e-4, rtol=0)
    assert tiny.snapshot(model)["tensors"] == before["tensors"]
    assert torch.equal(generate().sequences, own.sequences)


def test_a_sweep_reports_the_target_and_the_divergence():
    subject, vector = tiny.subject("gpt2"), torch.randn(32)
    sweep = cc.steering_sweep(
        subject, PAIRS, vectors={"transformer.h.1": vector}, doses=[30], prompts=tiny.TEXTS, unrelated=["a pie"]
    )
    runs = [
        [
            tiny.by_hand(subject, text, "transformer.h.1", lambda s, d=dose: s + d * vector)[1].diff()
            for text in tiny.TEXTS
        ]
        for dose in (0, 30)
    ]
    assert sweep.doses[1].target == pytest.approx(float(torch.tensor(runs).mean(1).diff()), abs=1e-4)
    whole = cc.Subject(subject.module, subject.tokenizer)
    before, after = (
        tiny.by_hand(whole, "a pie", "transformer.h.1", lambda s, d=dose: s + d * vector)[1][-1].softmax(0)
        for dose in (0, 30)
    )
    assert sweep.doses[1].kl == pytest.approx(float((before * (before / after).log()).sum()), rel=1e-3)
    assert [(dose.kl < 1e-8, dose.reachable) for dose in sweep.doses] == [(True, True), (False, False)]
    assert "control" in str(sweep)


def test_steering_heads_adds_one_standard_deviation():
    subject, examples = tiny.subject("llama"), tiny.taste_examples()
    vectors = cc.steering_sweep(subject, examples, heads=3, doses=[1], unrelated=["a pie"]).vectors
    assert len(vectors) == 3
    for site, states in subject.capture(examples, list(vectors)).items():
        vector = torch.tensor(vectors[site])
        assert float((states @ vector).std() / vector.norm()) == pytest.approx(float(vector.norm()), rel=0.2)


@pytest.mark.parametrize(
    ("name", "options", "kind"),
    [
        ("scan", ["--over", "heads", "--pairs", "8"], "scan"),
        ("steer", ["--dose", "1", "--unrelated", "a pie"], "steering"),
    ],
)
def test_the_commands_save_a_page(command, tmp_path, name, options, kind):
    tiny.model("gpt2").save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    with (tmp_path / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("pair", "text", "taste"), *tiny.taste_rows(20)])
    columns = ["--input", "text", "--concept", "taste", "--pair", "pair", "--answer", " good", "--answer", " bad"]
    status, out, _ = command(name, "model", "data.csv", *columns, *options, "--out", "out")
    assert status == 0
    assert str(cc.load_result(tmp_path / "out" / f"{kind}.json")) in out
    assert "<figure>" in (tmp_path / "out" / f"{kind}.html").read_text(encoding="utf-8")


def test_a_sweep_samples_the_whole_of_a_sorted_table():
    """The prompts of the table's two halves end differently, and the dose moves them by different amounts."""
    subject, vector = tiny.subject("gpt2"), torch.randn(32)
    rows = [
        (f"{end}{pair}", f"{text} {end}", taste) for end in ("is", "not") for pair, text, taste in tiny.taste_rows()
    ]
    rows += [(f"{pair}+", f"a {text}", taste) for pair, text, taste in rows]
    pair, texts, taste = zip(*sorted(rows), strict=True)
    site = "transformer.h.2@last"
    sweep = cc.steering_sweep(
        subject, cc.Examples(texts, taste, pair=pair), vectors={site: vector}, doses=[9], unrelated=["a pie"]
    )
    clean, steered = subject.run(texts, [(), cc.Add(site, vector, 9)]).diff()[..., 0]
    first_half, second_half = (steered - clean).chunk(2)
    gap = abs(first_half.mean() - second_half.mean())
    assert sweep.prompts == 128
    assert abs(sweep.doses[1].target - (steered - clean).mean()) < gap / 4
