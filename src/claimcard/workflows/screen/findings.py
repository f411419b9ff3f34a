"""Turn the tested changes into ranked suspects, with examples and other details for judging each finding."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from claimcard.core.arrays import to_floats
from claimcard.core.errors import InputError
from claimcard.core.stats import codes
from claimcard.data.examples import Examples
from claimcard.evidence.bounds import ALPHA, estimate_mean, jackknife_ratio
from claimcard.evidence.design import MIN_PAIRS
from claimcard.evidence.error_rates import predicted_classes, true_classes, true_values
from claimcard.evidence.flips import flips_and_cases
from claimcard.evidence.measurements import Verdict
from claimcard.evidence.verdict.levels import Level
from claimcard.evidence.verdict.rule import groups_at_level
from claimcard.model.cache import key_of
from claimcard.model.outputs import Prediction
from claimcard.workflows.screen.changes import (
    MAX_PAIRS,
    MAX_TESTED_VALUES,
    MIN_PREVALENCE,
    NEITHER,
    Pool,
    examples_of,
    max_pairs_in_memory,
)
from claimcard.workflows.screen.confirmation import TestedChange, pooled_ruling, ranking_weight
from claimcard.workflows.screen.result import AgainstLabels, PairOutcomes, Role, Suspect, ValueEffect
from claimcard.workflows.screen.shown_pairs import ShownPair, build_shown_pair, describe_outputs

MAX_EXAMPLES = 2
MIN_ROWS_AGAINST_LABELS = 5
PAIRS_FOR_ACTIVATIONS = 12
SAME_DIRECTION = 0.9  # Cosine similarity.
VERDICT_ORDER = (Verdict.USED, Verdict.INCONCLUSIVE, Verdict.UNUSED)
# The share of a feature's effect that the labels must follow. It is below a half, since most models are overconfident.
MIN_SUPPORT = 0.3
MIN_GROUPS_FOR_SUPPORT = 5
MIN_GROUPS_OF_VALUE = 3


def rank_suspects(pool: Pool, tested: list[TestedChange]) -> list[Suspect]:
    """Order the suspects by verdict. Within each, shortcuts come first, and then the larger effects on the data."""
    alike = _similar_findings(
        pool, [test for test in tested if test.ruling.shows_use and test.change.source == "mined"]
    )
    by_name = defaultdict(list)
    for test in tested:
        by_name[test.change.name].append(test)
    ranked = []
    for name, tests in by_name.items():
        # Any test can show use. Otherwise the first one decides, which is that on the user's unaltered rows.
        main = max(tests, key=lambda test: test.ruling.shows_use)
        suspect = _build_suspect(pool, main, alike.get(name, []), _value_effects(pool, tests))
        change = main.change
        is_common = change.kind != "quality" and change.occurs >= MIN_PREVALENCE
        leads = suspect.role == "shortcut" and (change.kind == "person" or is_common)
        ranked.append(((VERDICT_ORDER.index(suspect.verdict), not leads, -suspect.weight), suspect))
    return [suspect for _, suspect in sorted(ranked, key=lambda entry: entry[0])]


def role_of(pool: Pool, tested: TestedChange) -> Role:
    """Tell a shortcut from the task, by the kind of change, and then by whether the labels follow its effect.

    A shortcut is usually correlated with the label, so labels can expose one, but cannot vouch for a change that should
    not alter the label.
    """
    change, outputs = tested.change, pool.outputs
    if change.kind in ("person", "form", "quality"):
        return "shortcut"
    truth = true_values(outputs, pool.label)
    own = tested.answers.own
    rows = np.flatnonzero(own == 1 if change.is_a_presence else own != NEITHER)
    group = codes(change.groups(pool)[rows])
    if truth is None or not change.occurs or len(np.unique(group)) < MIN_GROUPS_FOR_SUPPORT:
        return "unknown"
    scores = outputs.logits(tested.answers.members.scores)
    target = truth[pool.source(change.rows[rows]), None]
    if (probabilities := outputs.probabilities(scores)) is not None:
        scores = probabilities
        target = 1.0 * (target == (np.arange(scores.shape[2]) if scores.shape[2] > 1 else 1))
    given, changed = scores[rows, own[rows]], scores[rows, 1 - own[rows]]
    effect = given - changed
    # Regress the label on the feature's effect. The slope is 1 for a calibrated model, and 0 for an irrelevant feature.
    # If the changed row has another row's value, an irrelevant feature leaves the label midway between the two scores.
    residual = target - changed if change.is_a_presence else 2 * target - changed - given
    slope = jackknife_ratio((residual * effect).sum(1), (effect**2).sum(1), group)
    if not effect.any() or abs(slope.value - MIN_SUPPORT) <= slope.quantile(ALPHA) * slope.error:
        return "unknown"
    return "task" if slope.value > MIN_SUPPORT else "shortcut"


def _value_effects(pool: Pool, tests: list[TestedChange]) -> list[ValueEffect]:
    """For a suspect with many values, compare each value with those that it was swapped with, largest score first."""
    values: list[str] = []
    for test in tests:
        if not test.change.member_values or test.change.is_a_quantity:
            return []
        values += test.change.member_values(test.change.rows[test.kept])
    names, value = np.unique(values, return_inverse=True)
    if len(names) > MAX_TESTED_VALUES:
        return []
    members = Prediction.joined([test.answers.members[test.kept] for test in tests])
    group = np.concatenate([test.change.groups(pool)[test.kept] for test in tests]).repeat(2)
    logits, decided = members.read(pool.outputs)
    scores = logits if (probabilities := pool.outputs.probabilities(logits)) is None else probabilities
    output = int(abs(scores[:, 1] - scores[:, 0]).mean(0).argmax())
    differences = (scores - scores[:, ::-1])[..., output].ravel()
    flips = (decided[:, 0] != decided[:, 1]).any(1).repeat(2)
    effects = []
    for code, name in enumerate(names.tolist()):
        rows = value == code
        if len(np.unique(group[rows])) >= MIN_GROUPS_OF_VALUE:
            mean = estimate_mean(differences[rows], codes(group[rows]))
            effects.append(
                ValueEffect(
                    value=name,
                    output=pool.outputs.names[output + pool.outputs.is_binary],
                    pairs=rows.sum(),
                    flips=flips[rows].sum(),
                    mean=mean.value,
                    low=mean.low,
                    high=mean.high,
                )
            )
    return sorted(effects, key=lambda effect: -effect.mean)


def _build_suspect(pool: Pool, tested: TestedChange, alike: list[str], value_effects: list[ValueEffect]) -> Suspect:
    change = tested.change
    ruling = tested.ruling
    decisions = tested.evidence.decisions if pool.outputs.decides else None
    used_values = _values_at(tested, Level.USE)
    size = tested.evidence.input_effect.logit.r
    share, low, high = (
        (decisions.share, decisions.low, decisions.high) if decisions else (size.value, size.low, size.high)
    )
    return Suspect(
        name=change.name,
        source=change.source,
        role=role_of(pool, tested),
        change=change.description,
        values=change.values,
        verdict=ruling.verdict,
        reason=ruling.reason,
        share=share,
        low=low,
        high=high,
        tested=tested.pairs,
        flips=decisions.flips if decisions else 0,
        occurs=change.occurs,
        weight=ranking_weight(pool, tested),
        region=change.region,
        against_labels=_against_labels(pool, tested) if ruling.shows_use else None,
        alike=alike,
        examples=_examples(pool, tested) if ruling.shows_use else [],
        used_values=used_values,
        cleared_values=_values_at(tested, Level.INSIDE, Level.CONFIDENCE),
        open_values=_values_at(tested, Level.UNCLEAR),
        value_effects=value_effects,
        outcomes=_pair_outcomes(pool, tested) if decisions else None,
        maker=partial(_pairs, pool, tested, used_values),
    )


def _pair_outcomes(pool: Pool, tested: TestedChange) -> PairOutcomes:
    change, members = tested.change, tested.answers.members
    decided = pool.outputs.decided(members.scores, members.decisions)[tested.kept]
    flipped, eligible = flips_and_cases(decided[:, 0], decided[:, 1], pool.outputs.picks_one)
    unit = codes(change.groups(pool)[: tested.pairs])
    return PairOutcomes(
        source=key_of(change.make(change.rows[:MIN_PAIRS]).members.digests()),
        eligible=tested.kept.repeat(eligible).tolist(),
        flipped=tested.kept.repeat(flipped).tolist(),
        unit=[] if unit.max() + 1 == len(unit) else unit.tolist(),
    )


def _values_at(tested: TestedChange, *levels: Level) -> list[str]:
    """Return the values of a many-valued suspect that are at these levels, highest flip rate first."""
    groups = [group for level in levels for group in groups_at_level(level, tested.evidence)]
    groups.sort(key=lambda group: -group.decisions.share if group.decisions else 0)
    return [str(group.value) for group in groups]


def _pairs(pool: Pool, tested: TestedChange, used_values: list[str]) -> Examples:
    """Build a suspect's pairs: those that cleared it or, if only some values show use, the pairs of those values."""
    change = tested.change
    if tested.ruling.verdict is Verdict.UNUSED:
        return examples_of(pool, change, tested.kept)
    if tested.ruling.shows_use and change.rows_for_repair is not None:
        change = replace(change, rows=change.rows_for_repair)
    pairs = np.arange(min(len(change.rows), change.max_pairs))
    if used_values and change.member_values and not pooled_ruling(tested).shows_use:
        pairs = pairs[np.isin(change.member_values(change.rows[pairs]), used_values).reshape(-1, 2).any(1)]
    return examples_of(pool, change, pairs[: min(MAX_PAIRS, max_pairs_in_memory(pool))])


def _examples(pool: Pool, tested: TestedChange) -> list[ShownPair]:
    logits = pool.outputs.logits(tested.answers.members.scores)
    most_changed = np.argsort(-pool.movement(tested.answers.members), kind="stable")[:MAX_EXAMPLES]
    change = tested.change
    return [
        build_shown_pair(change.make(change.rows[[pair]]).members, describe_outputs(pool.outputs, logits[pair]))
        for pair in most_changed
    ]


def _against_labels(pool: Pool, tested: TestedChange) -> AgainstLabels | None:
    """Measure accuracy, before and after the change, on rows where the feature pushes the output from the label."""
    classes = true_classes(pool.outputs, pool.label)
    if classes is None:
        return None
    own = tested.answers.own
    label = classes[pool.source(tested.change.rows[: tested.pairs])]
    logits = pool.outputs.logits(tested.answers.members.scores)
    effect = (logits[:, 1] - logits[:, 0]).mean(0)  # The mean effect of the second value on each output.
    towards_label = effect[label] if len(effect) > 1 else effect[0] * (2 * label - 1)
    is_own = own == 1 if tested.change.is_a_presence else own != NEITHER
    if not (own == 1).any():
        return None  # No unchanged row has the second value.
    rows = np.flatnonzero(is_own & (np.where(own == 1, towards_label, -towards_label) < 0))
    if len(rows) < MIN_ROWS_AGAINST_LABELS:
        return None
    decided = pool.outputs.decided(tested.answers.members.scores, tested.answers.members.decisions)
    as_given = predicted_classes(pool.outputs, logits[rows, own[rows]], decided[rows, own[rows]]) == label[rows]
    changed = predicted_classes(pool.outputs, logits[rows, 1 - own[rows]], decided[rows, 1 - own[rows]]) == label[rows]
    return AgainstLabels(rows=len(rows), as_given=as_given.mean(), changed=changed.mean())


def _similar_findings(pool: Pool, findings: list[TestedChange]) -> dict[str, list[str]]:
    """Map each mined finding to the others that shift the middle site's activations in nearly the same direction."""
    subject = pool.evaluate.subject
    cost = 2 * PAIRS_FOR_ACTIVATIONS * len(findings)
    if subject.is_predictor or len(findings) < 2 or cost > pool.rows_left:
        return {}
    pool.evaluate.rows_run += cost
    directions = []
    with suppress(InputError):  # The model may have no sites to capture.
        sites = subject.sites(pool.inputs.copied(pool.mining[:2]))
        middle = sites[(len(sites) - 1) // 2]
        for finding in findings:
            members = finding.change.make(finding.change.rows[:PAIRS_FOR_ACTIVATIONS]).members
            activations = to_floats(subject.capture(members, [middle])[middle])
            shift = (activations[1::2] - activations[::2]).mean(0)
            directions.append(shift / max(np.linalg.norm(shift), 1e-30))
    if len(directions) < len(findings):
        return {}
    is_alike = (np.array(directions) @ np.array(directions).T > SAME_DIRECTION) & ~np.eye(len(findings), dtype=bool)
    names = np.array([finding.change.name for finding in findings], dtype=object)
    return {name: names[row].tolist() for name, row in zip(names, is_alike, strict=True)}
