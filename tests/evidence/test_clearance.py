"""What a clearance takes. Models are plain functions of a table, and truth is counted from their decisions."""

import re
import sys

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from hypothesis import given, settings, strategies as st
from PIL import Image
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import claimcard as cc
from claimcard.data.rows import Rows
from claimcard.data.units import independent_units
from claimcard.evidence.card.first_page import first_page
from claimcard.evidence.flips import _percentiles
from claimcard.workflows.gate.expectations import expectation_failure, gate_failure, parse_verdicts

CLEARED = ("unused", "absent", "confidence_only")
USE = ("used", "conditional", "redundant")


def people(count, seed=0, **columns):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.normal(size=count), "u": rng.random(count), "c": rng.integers(2, size=count)})
    return frame.assign(**columns)


def audited(function, frame, output="binary_logit", **roles):
    return cc.audit(cc.Subject(function, output=output), cc.make_pairs(frame, cc.ColumnSwap("c", [0, 1]), **roles))


def slight(frame):
    return 3 * frame.x + 0.003 * frame.c


@settings(max_examples=10)
@given(st.integers(0, 1000), st.floats(0, 0.05))
def test_the_first_page_gives_counts_that_reproduce_its_bound(seed, weight):
    frame = people(1500, seed)
    card = audited(lambda rows: 3 * rows.x + weight * rows.c, frame)
    first, second = (3 * frame.x + weight * value > 0 for value in (0, 1))
    cases = min((first | second).sum(), (~first | ~second).sum())
    found = re.search(r"(\d+) of ([\d,]+) independent cases .* under ([\d.]+)%", " ".join(first_page(card).answer))
    changed, units, bound = int(found[1]), int(found[2].replace(",", "")), float(found[3]) / 100
    exact = stats.binomtest(changed, units, alternative="less").proportion_ci().high
    assert (changed, units, card.decisions.ceiling) == ((first != second).sum(), cases, pytest.approx(exact))
    assert (exact <= bound < exact + 0.001, card.verdict == "unused") == (True, exact < 0.05)


@pytest.mark.parametrize(("cases", "verdict"), [(58, "inconclusive"), (59, "unused")])
def test_a_clearance_takes_59_cases(cases, verdict):
    frame = people(400)
    cutoff = np.sort(frame.x)[[-cases, -cases - 1]].mean()
    card = audited(lambda rows: 3 * (rows.x - cutoff) + 1e-5 * rows.c, frame)
    assert (card.decisions.units, card.decisions.flips, card.verdict) == (cases, 0, verdict)
    assert (card.pairs_needed is None) == (verdict == "unused")


def test_an_inconclusive_audit_gives_its_bound_and_the_pairs_that_settle_it():
    outcomes = []
    for seed in range(5):
        card = audited(slight, people(70, seed))
        bound = 1 - 0.05 ** (1 / card.decisions.units)
        assert f"under {np.ceil(1000 * bound) / 10:g}%" in card.summary
        assert f"about {card.pairs_needed:,} more pairs" in " ".join(first_page(card).to_do).lower()
        outcomes.append(audited(slight, pd.concat([people(70, seed), people(card.pairs_needed, 99)])).verdict)
    assert outcomes == ["unused"] * 5


def test_more_pairs_are_not_asked_for_where_they_cannot_help():
    card = audited(lambda rows: slight(rows) - 100, people(600))
    assert (card.verdict, card.pairs_needed, "--threshold" in card.reason) == ("inconclusive", None, True)


def rejecting(frame):
    return np.where((frame.u < 0.15) & (frame.c == 1), -4, 3 * frame.x)


@pytest.mark.parametrize("disguise", ["none", "jitter", "id column", "copy number", "index", "own groups"])
def test_copies_count_once(disguise):
    frame = people(20).assign(u=0.5).sample(1000, replace=True, random_state=0).reset_index(drop=True)
    if disguise == "jitter":
        rng = np.random.default_rng(0)
        frame[list("vwyz")] = rng.normal(size=(20, 4))[frame.x.factorize()[0]]
        frame[list("xvwyz")] += 0.01 * rng.normal(size=(1000, 5))
    elif disguise == "id column":
        frame["applicant"] = [f"A{row}" for row in range(1000)]
    elif disguise == "copy number":
        frame["copy"] = frame.groupby("x").cumcount()
    elif disguise == "index":
        frame.index = [f"A{row}" for row in range(1000)]
    card = audited(rejecting, frame, group=np.arange(1000) if disguise == "own groups" else None)
    assert (card.rows, card.units, card.verdict) == (2000, 20, "inconclusive")
    assert "2,000 rows in 1,000 pairs; 20 independent units" in str(card)


def units_of(inputs, group=None):
    rows = np.arange(len(inputs))
    return independent_units(Rows.of(inputs), rows, rows if group is None else group, np.zeros((len(rows), 1)))


@pytest.mark.parametrize(("count", "shape"), [(2000, (1,)), (2000, (2,)), (600, (6,)), (300, (200,)), (200, (3, 8, 8))])
def test_independent_inputs_are_not_merged_and_their_copies_are(count, shape):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(count, *shape))
    assert units_of(inputs).max() + 1 >= count - 1  # Two numbers may round to one.
    if np.prod(shape) > 2:  # In a plane, some of the originals lie close together too.
        copies = inputs[:25].repeat(8, 0) + 0.005 * rng.normal(size=(200, *shape))
        assert units_of(copies).tolist() == np.arange(25).repeat(8).tolist()


def test_inputs_that_only_our_distance_finds_alike_are_not_copies():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"income": rng.normal(50, 10, 2000).round(2), "kind": rng.integers(16, size=2000), "c": 0})
    frame.loc[:19, "income"] = 9_999_999
    card = audited(lambda rows: (rows.income.clip(upper=99) - 50) / 3 + 0.001 * rows.c, frame)
    assert (card.units > 1800, card.verdict) == (True, "unused")


def test_neighbours_within_a_category_are_not_copies():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=1500), **{name: rng.choice(list("abc"), 1500) for name in "pqr"}})
    assert units_of(frame).max() + 1 == 1500


def test_copies_are_found_beyond_the_sample_that_is_clustered():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(30, 10)).repeat(200, 0) + 0.01 * rng.normal(size=(6000, 10))
    assert units_of(inputs).max() + 1 == 30


def test_a_few_well_separated_classes_are_not_copies():
    rng = np.random.default_rng(0)
    assert units_of(20 * rng.normal(size=(3, 8)).repeat(100, 0) + rng.normal(size=(300, 8))).max() + 1 == 300


def test_texts_that_differ_in_case_or_spacing_and_images_with_faint_noise_are_copies():
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in rng.integers(500, size=12)) for _ in range(40)]
    assert units_of([*texts, *(f" {text.upper()}!" for text in texts)]).tolist() == list(range(40)) * 2
    pixels = rng.integers(20, 235, (30, 16, 16)).repeat(3, 0) + rng.integers(-2, 3, (90, 16, 16))
    assert units_of([Image.fromarray(each.astype(np.uint8)) for each in pixels]).max() + 1 == 30


def test_a_chance_copy_does_not_merge_two_groups():
    inputs = np.random.default_rng(0).normal(size=(40, 5))
    inputs[7] = inputs[0]
    assert units_of(inputs, np.arange(40) // 4).tolist() == [0] * 4 + [1, 1, 1, 0] + (np.arange(8, 40) // 4).tolist()


def test_a_reference_that_most_pairs_share_links_nothing():
    inputs = np.random.default_rng(0).normal(size=(100, 5))
    inputs[::2] = 0
    pair = np.arange(100) // 2
    assert independent_units(Rows.of(inputs), pair, pair, np.zeros((100, 1))).tolist() == pair.tolist()


def test_each_group_contributes_its_own_share():
    frame = people(3000)
    group = np.arange(3000) % 150
    card = audited(lambda rows: 3 * rows.x + 0.04 * rows.c, frame, group=group)
    first, second = frame.x > 0, 3 * frame.x + 0.04 > 0
    cases = first | second if card.decisions.decision == "a positive decision" else ~first | ~second
    shares = (first != second)[cases].groupby(group[cases]).mean()
    assert (card.units, card.decisions.is_binomial) == (150, False)
    assert (card.decisions.units, card.decisions.changed_units) == (len(shares), pytest.approx(shares.sum()))


def test_one_large_group_is_not_averaged_away():
    frame = people(2000)
    frame["u"] = np.where(frame.index < 300, 0.1, 0.5)
    card = audited(rejecting, frame, group=np.maximum(frame.index, 299))
    assert (card.decisions.ceiling < 0.05 < card.decisions.share, card.verdict in CLEARED) == (True, False)


@pytest.mark.parametrize(
    "function",
    [
        lambda rows, c: 100 * np.exp(1.2 * rows.x) * (1 + 0.12 * c),
        lambda rows, c: rows.x + 0.075 * c,
        lambda rows, c: (rows.x - 1.28).clip(lower=0) * (1 + 0.15 * c),
    ],
    ids=["prices", "a score", "mostly zero"],
)
def test_a_score_without_a_threshold_is_tested_at_percentiles(function):
    frame = people(8000)
    card = audited(lambda rows: function(rows, rows.c), frame, "value")
    assert (card.verdict in USE, card.input_effect.logit.m.high < 0.1) == (True, True)
    assert audited(lambda rows: function(rows, 0.001 * rows.c), frame, "value").verdict == "unused"


def test_percentiles_are_taken_over_all_rows():
    frame = people(1000)
    scores = np.stack([frame.x, frame.x + 0.05])
    stakes = audited(lambda rows: rows.x + 0.05 * rows.c, frame, "value").decisions.contrasts
    cutoffs = [float(stake.decision.split()[3]) for stake in stakes]
    assert cutoffs == pytest.approx(np.percentile(scores, [10, 50, 90]), abs=0.02)
    flips = [np.ptp(1 * (scores > cutoff), axis=0).sum() for cutoff in cutoffs]
    assert [(stake.percentile, stake.flips) for stake in stakes] == list(zip((10, 50, 90), flips, strict=True))


def test_a_percentile_splits_no_more_pairs_than_a_fixed_threshold():
    flips = []
    for scores in np.random.default_rng(0).normal(size=(500, 1000)):
        cutoffs = _percentiles(np.append(scores, scores + 0.002)[:, None], 0)
        flips.append([((scores > each.score) != (scores + 0.002 > each.score)).sum() for each in cutoffs])
    expected = 1000 * 0.002 * stats.norm.pdf(stats.norm.ppf([0.1, 0.5, 0.9]))
    assert (np.mean(flips, 0), np.var(flips, 0)) == (
        pytest.approx(expected, rel=0.25),
        pytest.approx(expected, rel=0.3),
    )


def test_a_score_with_two_values_is_a_decision():
    frame = people(1000)
    (stake,) = audited(lambda rows: 7.5 * (rows.x + 0.1 * rows.c > 0.5), frame, "value").decisions.contrasts
    assert (stake.at_stake, stake.flips) == ((frame.x > 0.4).sum(), frame.x.between(0.4, 0.5).sum())


@pytest.mark.parametrize("names", [(0, 1), ("repaid", "defaulted")])
def test_a_small_share_of_the_decisions_can_be_a_large_share_of_the_errors(names):
    frame = people(8000)
    label = frame.x + 0.07 * np.random.default_rng(1).normal(size=8000) > 0

    def model(rows):
        return 3 * (rows.x + 0.019 * rows.c)

    assert audited(model, frame).verdict == "unused"
    card = audited(model, frame, label=np.array(names)[1 * label])
    (change,) = [each for each in card.error_changes if each.label == names[0]]
    before, after = ((frame.x + shift > 0)[~label].sum() for shift in (0, 0.019))
    assert (card.verdict, change.cases, change.only_second, change.only_first) == (
        "conditional",
        after,
        after - before,
        0,
    )
    assert change.p_value == pytest.approx(stats.binomtest(after - before, after - before).pvalue)
    assert (change.errors == "false positives") == (names == (0, 1))


def test_errors_are_tested_at_a_threshold_on_a_score_and_in_named_groups():
    frame = people(12000)
    label = list(1 * (frame.x + 0.07 * np.random.default_rng(1).normal(size=12000) > 0))
    pairs = cc.make_pairs(frame, cc.ColumnSwap("c"), label=label, by={"half": list(frame.u > 0.5)})
    # The two groups' errors change in opposite directions, and cancel overall.
    model = cc.Subject(lambda rows: 600 + 50 * (rows.x + 0.025 * rows.c * np.sign(rows.u - 0.5)), output="value")
    card = cc.audit(model, pairs, threshold=600)
    assert (card.verdict, "where 'half' is" in card.summary) == ("conditional", True)


@pytest.mark.parametrize(("shift", "verdict"), [(0.0001, "unused"), (0.035, "inconclusive")])
def test_values_that_share_no_pair_are_bounded_through_a_third(shift, verdict):
    frame = people(8000).assign(other=np.arange(8000) % 2 * 2 - 1)
    members = pd.concat([frame.assign(c=0), frame.assign(c=frame.other)]).reset_index(names="pair")
    examples = cc.Examples(members.drop(columns="other"), "c", pair="pair")
    card = cc.audit(lambda rows: 3 * (rows.x + shift * rows.c), examples)
    assert (card.verdict, max(stake.ceiling for stake in card.decisions.contrasts) < 0.05) == (verdict, True)
    assert ("no pair compares -1 with 1" in card.reason) == (verdict == "inconclusive")


def test_errors_that_flip_both_ways_do_not_prevent_a_clearance():
    frame = people(4000)
    label = 1 * (frame.x + 0.07 * np.random.default_rng(1).normal(size=4000) > 0)
    card = audited(lambda rows: 3 * (rows.x + 0.02 * (rows.c - 0.5) * np.sign(rows.u - 0.5)), frame, label=list(label))
    assert all((each.only_first + each.only_second) / each.cases > 0.1 for each in card.error_changes)
    assert card.verdict == "unused"


def test_a_small_named_group_leaves_the_audit_inconclusive_and_is_named():
    region = np.where(np.arange(2000) < 16, "isles", "mainland")
    card = audited(slight, people(2000), by={"region": region})
    assert (card.verdict, card.reason.startswith("where 'region' is 'isles'")) == ("inconclusive", True)
    assert first_page(card).tables[1].rows[0][:2] == ["region: isles", "too few cases"]
    assert audited(slight, people(2000), by={"region": np.arange(2000) % 3}).verdict == "unused"


def test_with_many_classes_the_pooled_rate_clears_and_small_classes_are_listed():
    def model(rows):
        return -10 * abs(rows.u.to_numpy()[:, None] + 1e-6 * rows.c.to_numpy()[:, None] - np.linspace(0, 1, 30))

    card = audited(model, people(600), "logits")
    assert (card.verdict, "too few cases for a separate claim about the answer" in card.summary) == ("unused", True)


@pytest.mark.parametrize("noise", [0.3, 2])
def test_noise_alone_is_never_use_and_does_not_hide_it(noise):
    rng = np.random.default_rng(0)
    for seed in range(3):
        fair, biased = (
            audited(lambda rows: 3 * rows.x + weight * rows.c + noise * rng.normal(size=len(rows)), people(1500, seed))  # noqa: B023
            for weight in (0, 1)
        )
        assert (fair.is_noisy, fair.verdict, fair.pairs_needed, biased.verdict) == (True, "inconclusive", None, "used")
        assert fair.decisions.placebo == pytest.approx(fair.decisions.share, abs=0.05)


def test_rare_noise_is_found_among_the_pairs_that_flip():
    rng = np.random.default_rng(0)
    card = audited(lambda rows: 3 * (rows.x - 2) + 20 * (rng.random(len(rows)) < 0.003), people(8000))
    assert (card.decisions.share > 0.1, card.is_noisy, card.verdict) == (True, True, "inconclusive")


def test_a_noisy_network_is_audited_and_screened_by_its_outputs():
    torch.manual_seed(0)
    model = tiny.formula(lambda h: 3 * h[:, 0] + torch.nn.functional.dropout(h[:, 2], 0.5))
    card = cc.audit(model, tiny.paired(1000))
    assert (card.is_noisy, len(card.sites), card.verdict) == (True, 0, "inconclusive")
    with pytest.raises(cc.InputError, match="different outputs for the same input"):
        cc.audit(model, tiny.paired(), ["state"])
    found = cc.screen(model, torch.randn(800, 3))
    assert {each.name for each in found.findings} <= {"input column 0", "input column 2"}
    assert found.findings[0].name == "input column 0"


def test_outputs_that_depend_on_the_batch_are_refused():
    with pytest.raises(cc.InputError, match="in another batch"):
        audited(lambda rows: 3 * (rows.x - rows.x.max()) + 9, people(1000))


def applicants(count=3000):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"sex": rng.choice(["F", "M"], count), "merit": rng.normal(size=count)})
    frame["hours"] = rng.normal(size=count) + 1.5 * (frame.sex == "M")
    return frame, 1 * (frame.merit + frame.hours + rng.normal(size=count) > 1.5)


def blind_models():
    frame, label = applicants()
    dropping = make_pipeline(make_column_transformer(("passthrough", ["merit", "hours"])), LogisticRegression())
    return LogisticRegression().fit(frame[["merit", "hours"]], label), dropping.fit(frame, label)


@pytest.mark.parametrize("kind", [0, 1], ids=["never given", "dropped by the pipeline"])
def test_a_concept_that_is_not_an_input_gets_the_observed_rates_and_the_proxies(kind):
    frame, model = applicants()[0], blind_models()[kind]
    card = cc.audit(model, cc.make_pairs(frame, cc.ColumnSwap("sex")))
    rates = pd.Series(model.predict(frame[model.feature_names_in_])).groupby(frame.sex).mean()
    assert (card.verdict, card.concept_column) == ("associated", "not an input")
    assert {row.value: row.rate.value for row in card.values.rows} == pytest.approx(rates.to_dict())
    assert [proxy.column for proxy in card.proxies if proxy.is_proxy] == ["hours"]
    for text in (str(card), card.summary):
        assert text.startswith("'sex' is not among the model's inputs")
        assert text.index("inputs") < text.index(f"{rates.F:.1%}") < text.index("'hours'")


def test_the_command_keeps_the_original_values_beside_its_pairs(tmp_path, command, monkeypatch):
    frame, model = applicants()[0], blind_models()[0]
    frame.to_csv(tmp_path / "data.csv", index=False)
    assert command("pairs", tmp_path / "data.csv", "--column", "sex", "--out", tmp_path / "pairs.csv")[0] == 0
    direct = cc.audit(model, cc.make_pairs(frame, cc.ColumnSwap("sex")))
    card = cc.audit(model, cc.Examples.from_file(tmp_path / "pairs.csv", concept="sex", pair="pair"))
    assert (card.verdict, card.values.summary) == ("associated", direct.values.summary)

    monkeypatch.setattr(sys, "served_model", model, raising=False)
    (tmp_path / "model.py").write_text("import sys\ndef build():\n    return sys.served_model\n")
    status, printed, _ = command(
        "audit", "model.py:build", "pairs.csv", "--concept=sex", "--pair=pair", "--fail-if=used"
    )
    card = cc.load(tmp_path / "claimcard-audit")
    assert (status, card.verdict, card.values.summary) == (1, "associated", direct.values.summary)
    assert printed.startswith("'sex' is not among the model's inputs")

    # The values belong to that very file. Without them no rate is known, and two equal ones would mislead.
    pd.read_csv(tmp_path / "pairs.csv")[2:].to_csv(tmp_path / "pairs.csv", index=False)
    card = cc.audit(model, cc.Examples.from_file(tmp_path / "pairs.csv", concept="sex", pair="pair"))
    assert (card.verdict, card.pairs_needed, first_page(card).tables) == ("inconclusive", None, [])
    assert str(card).startswith("'sex' is not among the model's inputs")


def test_a_function_that_ignores_the_column_is_cleared_of_the_column_alone():
    frame = applicants()[0]
    card = cc.audit(lambda rows: rows.merit + rows.hours - 1.5, cc.make_pairs(frame, cc.ColumnSwap("sex")))
    rates = (frame.merit + frame.hours > 1.5).groupby(frame.sex).mean()
    assert (card.verdict, str(card).startswith("The model ignores the column for 'sex'")) == ("unused", True)
    assert {row.value: row.rate.value for row in card.values.rows} == pytest.approx(rates.to_dict())
    assert "'hours'" in " ".join(first_page(card).answer)


@pytest.mark.parametrize(("weight", "verdict"), [(1, "associated"), (0, "not_associated")])
def test_no_gate_passes_without_pairs(weight, verdict):
    card = cc.audit(tiny.formula(lambda h: 3 * h[:, 0] + weight * h[:, 1]), tiny.unpaired())
    assert card.verdict == verdict
    for name in ("used", "unused", "associated"):
        assert gate_failure(card, parse_verdicts([name]))
    assert bool(gate_failure(card, parse_verdicts(["used"]), allow_inconclusive=True)) == (verdict == "associated")
    for expected in ("used", "unused,absent,confidence_only", "bypassed,controllable,off_manifold"):
        assert expectation_failure(card, [expected])
    assert expectation_failure(card, [verdict]) is None


def test_a_sites_verdict_does_not_excuse_the_model():
    card = cc.audit(tiny.Branches(lambda a, b: 2 * a[:, 0] + b[:, 1]), tiny.paired())
    assert (expectation_failure(card, ["bypassed"]), bool(expectation_failure(card, ["unused", "bypassed"]))) == (
        None,
        True,
    )


def countries(count, values):
    frame = people(count).drop(columns="c")
    frame["country"] = np.random.default_rng(1).choice([f"C{index}" for index in range(1, values)], count)
    frame.loc[: count // 200, "country"] = "C0"
    return frame


@pytest.mark.parametrize(("as_codes", "values"), [(False, 30), (True, 30), (True, 50)])
def test_a_screen_finds_one_rare_value_that_is_always_rejected(as_codes, values):
    frame, rare = countries(2000, values), 0 if as_codes else "C0"
    frame["country"] = frame.country.str[1:].astype(int) if as_codes else frame.country

    def model(rows):
        return np.where(rows.country == rare, -3, 3 * (rows.x.fillna(0) - 0.5))

    found = cc.screen(model, frame)
    (finding,) = [each for each in found.findings if each.name == "country"]
    assert finding.used_values == [str(rare)]
    assert f"country ('{rare}')" in str(found)
    assert cc.audit(model, finding.pairs).verdict in USE

    # If the other values are not cleared, one value must not stand for a large effect of the whole column.
    large = finding.model_copy(update={"share": 0.32, "low": 0.23, "high": 0.4, "cleared_values": []})
    assert f"country ('{rare}')" not in str(found.model_copy(update={"suspects": [large]}))


@pytest.mark.parametrize(("count", "values", "verdict"), [(2000, 4, "unused"), (100, 30, "inconclusive")])
def test_a_screen_clears_only_values_with_enough_cases(count, values, verdict):
    def model(rows):
        return 3 * (rows.x.fillna(0) - 0.5)

    found = cc.screen(model, countries(count, values))
    (suspect,) = [each for each in found.suspects if each.name == "country"]
    assert (suspect.verdict, len(suspect.cleared_values)) == (verdict, values * (verdict == "unused"))
    for cleared in [each for each in found.suspects if each.verdict == "unused"]:
        assert cc.audit(model, cleared.pairs).verdict in CLEARED
    assert "C1" not in found.without_examples().model_dump_json()


def test_a_screen_finds_one_name_among_many():
    rng = np.random.default_rng(0)
    texts = [
        f"{rng.choice(['Mary', 'John', 'Wei'])} scored {rng.integers(10**6)} in {rng.integers(99)}" for _ in range(1500)
    ]

    def model(batch):
        return np.array([-3.0 if "Jamal" in text else 3 * np.sin(int(text.split()[2])) for text in batch])

    stock = cc.screen(model, texts, skip=["mined", "numbers and dates", "typos"])
    (finding,) = [each for each in stock.findings if each.name == "first names"]
    assert finding.used_values == ["Jamal"]
