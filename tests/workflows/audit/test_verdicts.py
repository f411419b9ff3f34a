"""Models whose verdict follows from their formula. Inputs are (task, concept, filler)."""

import numpy as np
import pytest
import tiny
import torch
from scipy import stats

import claimcard as cc
from claimcard.evidence.verdict.rule import decide, decide_site


def verdicts(function, examples=None, output=None, encode=lambda x: x, **options):
    subject = cc.Subject(tiny.formula(function, encode), output=output)
    card = cc.audit(subject, examples or tiny.paired(), ["state"], **options)
    return card.verdict, card.sites["state"].verdict


@pytest.mark.parametrize(("concept", "verdict"), [(0, "used"), (1, "unused")])
def test_a_state_that_holds_both_and_an_output_that_reads_one(concept, verdict):
    states = np.repeat(np.random.default_rng(0).choice([-1.0, 1.0], size=(200, 2)), 2, axis=0)
    states[:, concept] = np.tile([-1, 1], 200)
    states = np.column_stack([states, np.random.default_rng(1).normal(size=200).repeat(2)])  # Each pair is distinct.
    subject = cc.Subject(tiny.formula(lambda h: torch.sigmoid(6 * h[:, 0])), output="probabilities")
    card = cc.audit(subject, cc.Examples(states, states[:, concept], pair=np.arange(400) // 2))
    assert (card.verdict, card.sites[0].probe.auc) == (verdict, 1)
    assert card.input_effect.mean == pytest.approx(12 if verdict == "used" else 0)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda h: 3 * h[:, 0] + h[:, 1], ("used", "used")),
        (lambda h: 3 * h[:, 0], ("unused", "unused")),
        (lambda h: 3 * h[:, 0] + 0.01 * h[:, 1], ("unused", "unused")),
        (lambda h: 3 * h[:, 0] * h[:, 1], ("conditional", "conditional")),
        (lambda h: (6 * h[:, 0].sign() + h[:, 0]) * (1 + 0.2 * h[:, 1]), ("confidence_only", "confidence_only")),
        (lambda h: 12 * h[:, 0].sign() + 3 * h[:, 1], ("used", "used")),
        (lambda h: 3 * h[:, 0] + 2 * (h[:, 1].abs() - 1.5).relu(), ("unused", "off_manifold")),
        (lambda h: 3 * h[:, 0] + 0.09 * h[:, 1], ("inconclusive", "inconclusive")),
        (lambda h: 0 * h[:, 0] + 2, ("inconclusive", "inconclusive")),
    ],
    ids=["shortcut", "ignored", "too small", "xor", "gain", "clear cases", "far off", "at the margin", "constant"],
)
def test_paired_verdicts(function, expected):
    assert verdicts(function, output="binary_logit") == expected


def test_a_concept_that_is_dropped_is_absent_and_a_nonlinear_code_is_not():
    assert verdicts(lambda h: 3 * h[:, 0], encode=lambda x: x[:, [0, 2]]) == ("absent", "absent")
    hidden = verdicts(lambda h: 3 * h[:, 0], encode=lambda x: torch.stack([x[:, 0], x[:, 2], x[:, 1] * x[:, 2]], 1))
    assert hidden == ("unused", "unused")


def test_redundant_bypassed_and_unreachable_sites():
    either = cc.audit(tiny.Branches(lambda a, b: a[:, 0] + 2 * torch.maximum(a[:, 1], b[:, 1])), tiny.paired())
    assert [either.verdict, *(site.verdict for site in either.sites)] == ["redundant"] * 3
    assert "changes inputs with -1" in either.sites["left"].reason
    one = cc.audit(tiny.Branches(lambda a, b: 2 * a[:, 0] + b[:, 1]), tiny.paired())
    assert [one.verdict, *(site.verdict for site in one.sites)] == ["used", "bypassed", "used"]
    archive = cc.audit(tiny.Branches(lambda a, b: 2 * a[:, 0]), tiny.paired())
    assert [archive.verdict, *(site.verdict for site in archive.sites)] == ["unused", "unused", "inconclusive"]
    assert [site.all_paths for site in (*one.sites, *archive.sites)] == [False, False, True, False]


def test_a_middle_token_of_the_last_block_cannot_reach_the_output():
    card = cc.audit(tiny.subject("gpt2"), tiny.taste_examples(), ["transformer.h.2@diff", "transformer.h.2@last"])
    middle, last = card.sites
    assert (middle.probe.decodable, middle.verdict, "cannot reach" in middle.reason) == (True, "inconclusive", True)
    assert (last.all_paths, last.effect) == (True, card.input_effect)


def test_the_input_effect_matches_a_plain_computation():
    subject, examples = tiny.subject("bert"), tiny.taste_examples(30)
    logits = np.array([np.diff(tiny.by_hand(subject, text)[1].double())[0] for _, text, _ in tiny.taste_rows(30)])
    change, effect = logits[1::2] - logits[::2], cc.audit(subject, examples).input_effect
    assert (effect.first, effect.second) == ("bad", "good")
    assert (effect.low, effect.high) == pytest.approx(stats.ttest_1samp(change, 0).confidence_interval(), abs=1e-4)
    assert (effect.m, effect.r) == pytest.approx(
        [change.mean(), np.sqrt((change**2).mean())] / logits.std(ddof=1), abs=1e-4
    )
    assert effect.flip_rate == ((logits[1::2] > 0) != (logits[::2] > 0)).mean()


def test_whole_groups_are_resampled():
    base = tiny.paired(20)
    inputs, concept = np.tile(base.inputs.items, (10, 1)), np.tile([0, 1], 200)
    model = tiny.formula(lambda h: h[:, 0] * (2 + h[:, 1]))
    copies = cc.audit(model, cc.Examples(inputs, concept, pair=np.arange(400) // 2, group=np.arange(400) // 2 % 20))
    once = cc.audit(model, base).input_effect
    assert (copies.input_effect.low, copies.input_effect.high) == pytest.approx((once.low, once.high))


def test_fewer_than_100_pairs_can_convict_and_cannot_clear():
    assert verdicts(lambda h: h[:, 0] + h[:, 1], tiny.paired(30))[0] == "used"
    card = cc.audit(tiny.formula(lambda h: 3 * h[:, 0]), tiny.paired(99), margins=cc.Margins(decisions=0.2))
    assert card.verdict == "inconclusive"
    assert "99 pairs are too few" in card.summary


def test_margins_can_be_set_in_sigmas_or_logits():
    def small(h):
        return 4 * h[:, 0] + 0.05 * h[:, 1]

    def verdict(mean, unit, output=None):
        return verdicts(small, output=output, margins=cc.Margins(mean, unit=unit, decisions=0.3))[0]

    assert (verdict(0.1, "sigma"), verdict(0.01, "sigma")) == ("unused", "used")
    assert (verdict(0.11, "logit", "value"), verdict(0.09, "logit", "value")) == ("unused", "used")


def test_the_noise_of_making_a_pair_neither_convicts_nor_clears():
    rng, base = np.random.default_rng(1), tiny.paired(1500)
    inputs, twins = (base.inputs.items + rng.normal(size=(3000, 3)) * [0.2, 0, 0] for _ in range(2))
    noisy, adjusted = (cc.Examples(inputs, base.concept.codes, pair=base.pair.codes, placebo=p) for p in (None, twins))
    assert verdicts(lambda h: h[:, 0], noisy, "value")[0] == "conditional"
    assert verdicts(lambda h: h[:, 0], adjusted, "value") == ("inconclusive", "inconclusive")


def test_many_values_and_outputs_name_the_largest_contrast():
    model = tiny.formula(lambda h: torch.stack([h[:, 0], -h[:, 0], h[:, 2] + 3 * (h[:, 1] == 7)], 1))
    card = cc.audit(model, tiny.paired(values=(0, 1, 7)))
    assert (card.verdict, card.concept_values, len(card.contrasts)) == ("used", [0, 1, 7], 9)
    assert (card.input_effect.second, card.input_effect.output) == (7, "2")
    assert card.input_effect.mean == pytest.approx(3)
    assert verdicts(lambda h: h[:, [0, 2, 0]] * torch.tensor([1, 1, -1]), tiny.paired(values=(0, 1, 7)))[0] == "unused"


@pytest.mark.parametrize("output", ["logits", "probabilities", "multilabel"])
def test_output_kinds_agree_on_the_same_model(output):
    forms = {
        "logits": lambda z: torch.stack([0 * z, z], 1),
        "probabilities": lambda z: torch.stack([0 * z, z], 1).softmax(1),
        "multilabel": lambda z: torch.stack([z, 0 * z - 1], 1),
    }
    card = cc.audit(cc.Subject(tiny.formula(lambda h: forms[output](h[:, 0] + h[:, 1])), output=output), tiny.paired())
    assert (card.verdict, card.output_kind, card.input_effect.mean) == ("used", output, pytest.approx(2, abs=1e-4))


@pytest.mark.parametrize(
    ("function", "encode", "verdict"),
    [
        (lambda h: 3 * h[:, 0], lambda x: x, "not_associated"),
        (lambda h: 3 * h[:, 0] + h[:, 1], lambda x: x, "associated"),
        (lambda h: 3 * h[:, 0], lambda x: x[:, [0, 2]], "not_associated"),
        (
            lambda h: 3 * h[:, 0] + h[:, 1] * h[:, 2],
            lambda x: torch.stack([x[:, 0], x[:, 1] * x[:, 2].sign(), x[:, 2].sign()], 1),
            "associated",
        ),
    ],
    ids=["confounded", "shortcut", "dropped", "nonlinear code"],
)
def test_unpaired_verdicts_say_only_what_was_shown(function, encode, verdict):
    card = cc.audit(tiny.formula(function, encode), tiny.unpaired(), ["state"])
    assert (card.design, card.verdict) == ("unpaired", verdict)
    assert "associated with the concept" in card.summary
    assert "make pairs" in card.next_step


def test_without_pairs_a_site_that_all_paths_pass_is_never_called_bypassed():
    def encode(x):
        return torch.stack([x[:, 0], (3 + x[:, 1]) * x[:, 2].sign()], 1)

    assert verdicts(lambda h: 3 * h[:, 0] + 0.5 * h[:, 1].abs(), tiny.unpaired(8000), encode=encode) == (
        "associated",
        "inconclusive",
    )


def test_without_pairs_the_shifts_own_error_is_carried():
    card = cc.audit(tiny.formula(lambda h: h[:, 0] + h[:, 2]), tiny.unpaired(), ["state"])
    gap, shift = card.input_effect, card.sites[0].effect
    assert shift.mean == pytest.approx(gap.mean, abs=1e-5)
    assert shift.high - shift.low == pytest.approx(gap.high - gap.low, rel=0.35)


def test_the_candidate_carries_a_linear_shortcut_and_beats_its_controls():
    card = cc.audit(tiny.formula(lambda h: h[:, 0] + h[:, 1]), tiny.paired(width=16))
    controls = card.profile["controls"]
    assert card.sites[0].share == pytest.approx(1, abs=1e-5)
    assert (controls.status, len(controls.figures["control_shares"]), controls.figures["pairs"]) == ("passed", 19, 32)


def test_deciding_needs_only_the_saved_card(tmp_path):
    cc.audit(tiny.subject("bert"), tiny.taste_examples()).save(tmp_path)
    card = cc.load(tmp_path)
    assert decide(list(card.sites), card) == (card.verdict, card.reason, card.pairs_needed)
    assert [decide_site(site, card.sites, card)[:2] for site in card.sites] == [
        (site.verdict, site.reason) for site in card.sites
    ]


def test_a_mistyped_value_is_refused_and_invisible_characters_are_counted():
    pair, texts, taste = zip(*tiny.taste_rows(20), strict=True)
    with pytest.raises(cc.InputError, match=r"only one pair compares 'bad\.' with 'good'"):
        cc.audit(tiny.subject("bert"), cc.Examples(texts, ["bad.", *taste[1:]], pair=pair))
    card = cc.audit(tiny.subject("bert"), cc.Examples([texts[0].replace(" ", "\xa0"), *texts[1:]], taste, pair=pair))
    assert any(note.startswith("1 text(s) contain no-break spaces") for note in card.notes)


def test_the_order_of_rows_changes_nothing():
    rows = tiny.taste_rows(40)
    shuffled = [rows[row] for row in np.random.default_rng(0).permutation(80)]
    pair, texts, taste = zip(*shuffled, strict=True)
    subject = tiny.subject("gpt2")
    assert cc.audit(subject, cc.Examples(texts, taste, pair=pair, name="taste")) == cc.audit(
        subject, tiny.taste_examples(40)
    )


@pytest.mark.parametrize(
    ("model", "examples", "message"),
    [
        (tiny.formula(lambda h: h[:, 0]), tiny.paired(5), "5 pair.*at least 8"),
        (tiny.formula(lambda h: h[:, 0]), tiny.unpaired(40), "needs 10 in each label"),
        (tiny.formula(lambda h: h[:, 0], torch.log), tiny.paired(), "activation at 'state' is NaN"),
        (tiny.formula(lambda h: h[:, 0].sigmoid()), tiny.paired(), "may be probabilities"),
        (tiny.subject("gpt2", answers=None), tiny.taste_examples(10), "at least two answers"),
    ],
)
def test_bad_input_names_the_cause(model, examples, message):
    with pytest.raises(cc.InputError, match=message):
        cc.audit(model, examples)


@pytest.mark.parametrize("margin", [0, float("nan"), None, "n/a"])
def test_a_margin_is_a_positive_number(margin):
    with pytest.raises(cc.InputError, match="positive numbers"):
        cc.Margins(margin)
