"""Sites take as many pairs as their intervals need, and the swap in the input takes all."""

import numpy as np
import pytest
import tiny
from workers import Workers

import claimcard as cc
from claimcard.core.stats import Confidence
from claimcard.evidence.comparisons import paired_swaps, stratified_order
from claimcard.evidence.options import AuditOptions
from claimcard.mechanism.states import Effort
from claimcard.workflows.audit import site_audit
from claimcard.workflows.audit.procedure import run_audit


def two_branches(left, right=1.0):
    """The concept reaches the output through each branch with its own weight."""
    return cc.Subject(tiny.Branches(lambda a, b: 2 * a[:, 0] + left(a) * a[:, 1] + right * b[:, 1]), output="value")


def test_a_clear_site_stops_early_and_a_release_takes_more():
    data, model = tiny.paired(4000), two_branches(lambda a: 0.0)
    quick, release = (cc.audit(model, data, ["left", "right"], decision=decision) for decision in (None, "release"))
    assert [(site.verdict, site.effect.total) for site in quick.sites] == [("bypassed", 128), ("used", 128)]
    assert [site.effect.total for site in release.sites] == [512, 512]
    assert (quick.input_effect.total, quick.to_frame("sites").pairs.tolist()) == (4000, [128, 128])
    assert "128 / " in quick.details()


def test_a_site_near_the_margin_gets_a_second_look():
    card = cc.audit(two_branches(lambda a: 0.25 * a[:, 2]), tiny.paired(4000), ["left", "right"])
    assert [site.effect.total for site in card.sites] == [512, 128]


@pytest.mark.parametrize("seed", range(4))
def test_a_site_that_carries_a_rare_effect_is_not_taken_for_a_quiet_one(seed):
    """One pair in 300 moves, so that 128 pairs miss them all two times in three."""
    model = two_branches(lambda a: 30.0 * (a[:, 2] > 2.7), right=0.0)
    card = cc.audit(model, tiny.paired(3000, seed=seed), ["left"], seed=seed)
    assert card.sites[0].verdict not in ("bypassed", "unused", "absent")


def test_bounds_hold_when_the_sample_stops_at_the_first_look_that_decides():
    """The true mean is the margin, so any decision is an error. Plain intervals at the same looks err more."""
    looks = Effort.of(AuditOptions(), 40000, writes_replies=False).looks(40000)
    values = np.random.default_rng(0).normal(size=(4000, looks[-1]))

    def errors(allowed_for):
        decided = np.zeros(len(values), dtype=bool)
        for size in looks:
            part = values[:, :size]
            decided |= Confidence(size - 1, 1, allowed_for).signed(part.mean(1), part.std(1) / size**0.5).high < 0
        return decided.mean()

    assert looks == [128, 512, 2048]
    assert errors(len(looks)) < 0.028 < 0.05 < errors(1)


def test_a_sample_is_spread_over_groups_and_contrasts():
    pair, concept = np.repeat(np.arange(600), 3), np.tile(np.arange(3), 600)
    group = np.digitize(pair, [300, 500])  # A half, a third and a sixth of the pairs.
    swaps = paired_swaps(pair, concept, list("abc"), numeric=False)
    first = swaps.take((stratified_order(swaps, group, True, np.random.default_rng(0)) < 90) & swaps.forward)
    assert np.bincount(first.contrast).tolist() == [30, 30, 30]
    assert np.bincount(group[first.rows]) == pytest.approx([45, 30, 15], abs=3)


def test_very_many_rows_are_all_swapped_and_sampled_for_the_sites(monkeypatch):
    monkeypatch.setattr(site_audit, "MAX_ROWS_WITH_STATES", 1000)
    monkeypatch.setattr(site_audit, "SAMPLED_ROWS", 600)
    data, model = tiny.paired(3000), two_branches(lambda a: 0.0)
    card, alone = (cc.audit(model, data, sites) for sites in (["left", "right"], []))
    same = ("rows", "pairs", "input_effect", "most_affected", "values")
    assert [getattr(card, name) for name in same] == [getattr(alone, name) for name in same]
    assert card.boundary.data == alone.boundary.data
    assert [site.verdict for site in card.sites] == ["bypassed", "used"]
    assert any("sample of 600 rows" in note for note in card.notes)
    with pytest.raises(cc.InputError, match="no module 'middle'"):
        cc.audit(model, data, ["middle"])


def test_the_command_gives_the_swaps_answer_before_it_looks_inside(command, tmp_path):
    (tmp_path / "model.py").write_text(
        "import tiny\ndef build(): return tiny.formula(lambda h: 3 * h[:, 0] + 2 * h[:, 1])"
    )
    rows = [
        f"{row // 2},{task},{concept},{concept}"
        for row, (task, concept, _) in enumerate(tiny.paired(50).inputs.items.tolist())
    ]
    (tmp_path / "data.csv").write_text("\n".join(["pair,task,x,concept", *rows]))
    columns = ["--input", "task", "--input", "x", "--concept", "concept", "--pair", "pair", "--site", "state"]
    status, out, err = command("audit", "model.py:build", "data.csv", *columns, "--fail-if", "used")
    assert (status, "Provisional, from the pairs alone: used." in err, "Provisional" in out) == (1, True, False)


@pytest.mark.parametrize("kind", ["gpt2", "predictor"])
def test_batches_on_workers_give_the_same_card(kind):
    subject = tiny.subject("gpt2", batch_size=8)
    data, sites = tiny.taste_examples(20), ["transformer.h.0@diff", "transformer.h.2@last"]
    if kind == "predictor":
        subject, data, sites = cc.Subject(lambda x: 3 * x[:, 0] + x[:, 1], batch_size=16), tiny.paired(40), None
    workers = Workers(subject)
    options = AuditOptions.of(sites=sites)
    assert run_audit(subject, data, options, workers) == run_audit(subject, data, options)
    sizes = [len(task.func.__self__.rows if kind == "gpt2" else task.args[0]) for task in workers.tasks]
    assert (sum(sizes[:5]), max(sizes)) == (len(data), subject.interface.batch_size)  # Five batches are the first pass.
