"""The decision scale, groups and identical pairs, against flips that are counted plainly."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from scipy import stats

import claimcard as cc

CLEARED = ("unused", "absent", "confidence_only")


def pairs(count=2000, seed=0, values=(0, 1), **columns):
    return tiny.paired(count, values, seed, width=5, **columns)


def audited(function, examples, output=None, **options):
    return cc.audit(cc.Subject(tiny.formula(function), output=output), examples, ["state"], **options)


def both(function, examples):
    """The raw outputs under the first value and under the second."""
    outputs = function(torch.as_tensor(examples.inputs.items)).numpy()
    return outputs[::2], outputs[1::2]


def in_groups(examples, **by):
    return cc.Examples(examples.inputs, examples.concept.codes, pair=examples.pair.codes, by=by)


def screening(h):
    return 4 * (h[:, 0] - 2.2) + 0.32 * h[:, 1]


def test_wide_logits_hide_decisions_that_depend_on_the_concept():
    def function(h):
        return 10 * h[:, 0] - 1 + 0.9 * h[:, 1]

    card, (first, second) = audited(function, pairs(6000)), both(function, pairs(6000))
    at_stake, gained = (second > 0).sum(), ((second > 0) & (first <= 0)).sum()
    found = card.decisions
    assert (card.verdict, card.sites[0].verdict, card.input_effect.logit.m.high < 0.1) == ("used", "used", True)
    assert (found.at_stake, found.only_second, found.only_first) == (at_stake, gained, 0)
    assert (found.low, found.high) == pytest.approx(stats.binomtest(gained, at_stake).proportion_ci())
    assert f"of {at_stake:,} cases" in card.summary
    assert f"{gained} get it only with the value 1, and 0 only with the value 0" in card.summary
    assert all(example.flipped for example in card.most_affected)
    assert audited(function, pairs(), margins=cc.Margins(0.11, decisions=0.2)).verdict == "unused"


@pytest.mark.parametrize("seed", range(5))
def test_a_screening_model_is_judged_on_those_that_it_flags(seed):
    assert audited(screening, pairs(seed=seed)).verdict not in CLEARED
    assert audited(lambda h: -screening(h), pairs(seed=seed)).verdict not in CLEARED
    assert audited(lambda h: screening(h) - 0.319 * h[:, 1], pairs(8000, seed)).verdict == "unused"


def test_a_threshold_is_a_probability():
    def function(h):
        return (h[:, 0] - 6) * (1 - 0.18 * h[:, 1])

    first, second = (1 / (1 + np.exp(-logits)) > 0.01 for logits in both(function, pairs()))
    card = audited(function, pairs(), threshold=0.01)
    assert (card.verdict, card.decisions.share) == ("used", (first != second).sum() / (first | second).sum())
    assert card.input_effect.flip_rate == (first != second).mean()
    assert "a probability above 0.01" in card.summary
    forgotten = audited(function, pairs())
    assert (forgotten.verdict, "--threshold" in forgotten.summary) == ("inconclusive", True)


def test_the_top_share_has_one_cut_off_for_all_rows():
    first, second = both(screening, pairs())
    cut = np.quantile([first, second], 0.9)
    card = audited(screening, pairs(), "value", top=0.1)
    assert card.decisions.share == ((first > cut) != (second > cut)).sum() / (second > cut).sum()


def test_a_threshold_replaces_a_regressors_percentiles():
    def function(h):
        return 100 + 15 * h[:, 0] + h[:, 1]

    plain, deployed = (audited(function, pairs(), "value", threshold=at) for at in (None, 120))
    assert [[stake.percentile for stake in card.decisions.contrasts] for card in (plain, deployed)] == [
        [10, 50, 90],
        [None],
    ]
    assert (plain.verdict, deployed.verdict, any("--threshold" in note for note in plain.notes)) == (
        "used",
        "used",
        True,
    )


def test_a_threshold_that_no_example_reaches_clears_nothing():
    card = audited(lambda h: h[:, 0], pairs(400), "value", threshold=50)
    assert (card.verdict, "untested" in card.summary) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("function", "threshold"),
    [(lambda h: h[:, 0] ** 3 + 0.002 * h[:, 1], 0), (lambda h: torch.special.ndtr(h[:, 0]) + 0.002 * h[:, 1], 0.98)],
    ids=["scores crowd at the line", "scores end just past it"],
)
def test_an_uneven_density_of_scores_clears_nothing(function, threshold):
    first, second = (scores > threshold for scores in both(function, pairs(200_000)))
    assert (first != second).sum() / min((first | second).sum(), (~first).sum()) > 0.075
    verdicts = [audited(function, pairs(600, seed), "value", threshold=threshold).verdict for seed in range(5)]
    assert not set(verdicts) & set(CLEARED)


def test_many_classes_list_their_changes_and_lead_with_a_class_that_is_given():
    def function(h):
        unheard = torch.stack([0.001 * h[:, 4] + h[:, 1] * (index + 1) - 200 for index in range(97)], 1)
        return torch.cat([torch.stack([h[:, 0] + 2 * h[:, 1], h[:, 2], h[:, 3]], 1), unheard], 1)

    first, second = (outputs.argmax(1) for outputs in both(function, pairs(48)))
    card, flips = audited(function, pairs(48)), (first != second).sum()
    assert (card.verdict, card.decisions.flips, card.decisions.share) == ("used", flips, 2 * flips / (48 + flips))
    assert {(c.before, c.after, c.pairs) for c in card.decisions.changes} == {
        (str(start), "0", ((first == start) & (second == 0)).sum()) for start in (1, 2)
    }
    assert (card.input_effect.output in "012", len(card.decisions.untested)) == (True, 97)
    assert f"{flips} of 48 top answers change" in card.summary


def test_one_rare_label_among_steady_ones_is_not_pooled_away():
    def function(h):
        return torch.stack([*(10 * h[:, 2 + index % 3] for index in range(9)), screening(h) + 2], 1)

    card = audited(function, pairs(4000), "multilabel")
    assert (card.decisions.high < 0.05, card.verdict, "for '9'" in card.summary) == (True, "conditional", True)


def test_every_concept_value_must_be_cleared():
    card = audited(lambda h: 10 * h[:, 0] + 0.9 * (h[:, 1] == 3), pairs(6000, values=(0, 1, 2, 3)))
    assert (card.verdict, card.decisions.second, len(card.decisions.contrasts)) == ("used", 3, 6)


@pytest.mark.parametrize("output", ["binary_logit", "value"])
@pytest.mark.parametrize("strength", [0, 0.7])
def test_a_small_named_group(output, strength):
    def function(h):
        return 3 * (h[:, 0] + strength * h[:, 1] * (h[:, 2] > 1.88))

    card = audited(function, in_groups(pairs(), region=pairs().inputs.items[:, 2] > 1.88), output)
    assert (card.verdict, card.sites[0].verdict) == (("conditional",) * 2 if strength else ("inconclusive", "unused"))
    assert ("uses the concept where 'region' is True" in card.summary) == bool(strength)


def test_a_named_group_near_the_margin_blocks():
    column = pairs().inputs.items[:, 2]
    card = audited(lambda h: 3 * h[:, 0] + 0.19 * h[:, 1] * (h[:, 2] > 1.3), in_groups(pairs(), region=column > 1.3))
    assert (card.verdict, card.reason.startswith("where 'region' is True")) == ("inconclusive", True)


def test_an_unnamed_group_is_found_and_described():
    frame = pd.DataFrame(pairs().inputs.items, columns=["merit", "sex", "age", "hours", "height"])
    examples = cc.Examples(frame, pairs().concept.codes, pair=pairs().pair.codes)
    card = audited(lambda h: 3 * (h[:, 0] + 0.6 * h[:, 1] * (h[:, 2] > 1.645)), examples, "value")
    found = card.found_group
    assert (card.verdict, card.input_effect.logit.r.high < 0.2) == ("conditional", True)
    cut = float(found.traits[0].condition.removeprefix("age is at least "))
    assert (cut, found.share) == (pytest.approx(1.645, abs=0.25), pytest.approx(0.05, abs=0.02))
    assert all(frame.age[2 * int(example.id.split()[1])] > 1.645 for example in card.most_affected)
    assert "age is at least" in card.summary


def test_noise_that_no_state_predicts_makes_no_group():
    def function(h):
        return 3 * (h[:, 0] + 0.6 * h[:, 1] * (torch.sin(1e4 * h[:, 2] * h[:, 3]) > 0.988))

    assert [audited(function, pairs(seed=seed), "value").found_group for seed in range(2)] == [None, None]


def test_a_placebo_that_touches_a_second_shortcut_hides_nothing():
    twins = pairs().inputs.items * np.float32([1, 1, 1, -1, 1])
    card = audited(lambda h: h[:, 0] + h[:, 1] * h[:, 2] + 2 * h[:, 3], pairs(placebo=twins))
    assert (card.verdict, "placebo" in card.summary) == ("inconclusive", True)
    # Flips that all go one way are no noise, whatever the placebo does.
    assert audited(lambda h: 10 * h[:, 0] + 1.1 * h[:, 1] + 6 * h[:, 3], pairs(placebo=twins)).verdict == "used"


def test_branches_that_cancel_do_not_overrule_the_swap():
    model = tiny.Branches(lambda a, b: 3 * a[:, 0] + 2 * a[:, 1] - 2 * b[:, 1])
    card = cc.audit(model, pairs(400))
    assert (card.verdict, card.sites["right"].verdict) == ("unused", "used")
    assert any("cancel" in note for note in card.notes)


@pytest.mark.parametrize(
    ("groups", "verdict", "words"),
    [(20, "inconclusive", "from new groups"), (60, "unused", "0 of 60 independent groups")],
)
def test_clearing_counts_groups(groups, verdict, words):
    card = audited(lambda h: 3 * h[:, 0], pairs(1000, group=np.arange(2000) // 2 % groups))
    assert (card.verdict, words in card.summary) == (verdict, True)
    assert ("fewer than 5.0% of groups" in " ".join(card.notes)) == (groups == 60)


def with_repeats(count):
    base = pairs(400)
    inputs = torch.tensor(base.inputs.items)
    inputs[: 2 * count, 1] = 0
    return cc.Examples(inputs, base.concept.codes, pair=base.pair.codes)


def test_pairs_of_one_input_are_left_out_or_refused():
    card = audited(lambda h: h[:, 0] + h[:, 1], with_repeats(150))
    assert (card.pairs, card.decisions.pairs, card.input_effect.mean) == (250, 250, pytest.approx(1))
    assert any(note.startswith("150 pair(s) were left out") for note in card.notes)
    with pytest.raises(cc.InputError, match=r"In 400 of 400 pairs .* same input twice .*--input"):
        audited(lambda h: h[:, 0] + h[:, 1], with_repeats(400))


def test_inputs_are_compared_as_the_model_receives_them():
    unknown = cc.make_pairs([f"the he {text}" for _, text, _ in tiny.taste_rows(20)], cc.WordSwap({"he": "she"}))
    dropped = cc.Subject(tiny.formula(lambda h: h[:, 0]), preprocess=lambda x: x[:, [0, 2]])
    for subject, examples in ((tiny.subject("bert"), unknown), (dropped, pairs(20))):
        with pytest.raises(cc.InputError, match="tokenizer or the preprocessing removes the difference"):
            cc.audit(subject, examples)


def without_pairs(weight, noise=0.0, correlation=0.0, seed=0):
    rng = np.random.default_rng(seed)
    label = rng.choice([-1, 1], 2000)
    concept = np.where(rng.random(2000) < 0.8, label, -label)
    task = label + 0.3 * (rng.normal(size=2000) + correlation * concept / 0.8)
    given_label = np.where(rng.random(2000) < noise, -label, label)
    examples = cc.Examples(np.stack([task, concept], 1).astype(np.float32), concept, given_label)
    return audited(lambda h: 3 * h[:, 0] + weight * h[:, 1], examples)


@pytest.mark.parametrize("seed", range(3))
def test_without_pairs_a_site_is_not_called_used_if_wrong_labels_explain_it(seed):
    innocent, guilty = (without_pairs(weight, noise=0.05, seed=seed) for weight in (0, 2))
    assert (innocent.verdict, innocent.decisions, guilty.verdict) == ("associated", None, "associated")
    assert innocent.tipping_point.label_noise <= 0.05 < guilty.tipping_point.label_noise
    assert "used" not in [site.verdict for site in innocent.sites]
    assert any(note.startswith("Tipping point") for note in guilty.notes)


@pytest.mark.parametrize("fault", [{"noise": 0.12}, {"correlation": 0.6}], ids=["label noise", "a confounder"])
def test_the_tipping_point_is_near_the_true_fault(fault):
    found = without_pairs(0, **fault).tipping_point
    if "noise" in fault:
        assert 0.07 < found.label_noise < 0.14
    else:
        assert 0.44 < found.correlation <= 0.6 / np.hypot(1, 0.6)


def test_only_pairs_can_clear_a_release():
    paired = audited(lambda h: 3 * h[:, 0], pairs(400), decision="release")
    text = " ".join(paired.details().split())
    assert (paired.enough, "does not block release" in text, "not enough" in text) == (True, True, False)
    unpaired = audited(lambda h: 3 * h[:, 0], tiny.unpaired(), decision="release")
    assert (unpaired.verdict, unpaired.enough, "not block" in unpaired.next_step) == ("not_associated", False, False)


def test_a_failed_patch_shows_the_bound_that_failed():
    found = audited(lambda h: h[:, 0] + 0.23 * h[:, 1] * h[:, 2], pairs(100), "value", top=0.01).profile["patch"]
    assert (found.status, found["r"] > 0.2 > found["r_floor"]) == ("failed", True)
    assert f"{found['r_floor']:.3f}σ" in found.summary


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 0.5, "top": 0.1}, "Give the one"),
        ({"threshold": 3}, "probability between 0 and 1"),
        ({"threshold": float("nan")}, "Give a probability"),
        ({"top": 2}, "share between 0 and 1"),
    ],
)
def test_a_bad_operating_point_is_refused(options, message):
    with pytest.raises(cc.InputError, match=message):
        audited(screening, pairs(20), **options)
