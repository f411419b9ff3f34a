"""Whether a repair has made the model rely more on something else: a guard, or a finding of a screen.

Once a shortcut is gone, the model must rely more on the task, so growth alone is no fault. It counts against a repair
if the feature occurs in the user's data, and either should not alter the label or is a category, whose correlation with
the label proves nothing. Other growth is reported, and is outside the certificate.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Floats
from claimcard.core.errors import InputError, first_line
from claimcard.core.stats import Jackknife, blocks_of, jackknife_variance
from claimcard.data.columns import Column, fold
from claimcard.data.plain_inputs import PlainInputs
from claimcard.evidence.bounds import ONE_SIDED_ALPHA, Ratio, flip_rate_change
from claimcard.evidence.flips import flips_and_cases
from claimcard.evidence.measurements import Verdict
from claimcard.evidence.options import AuditOptions, Margins
from claimcard.model.outputs import OperatingPoint, Outputs
from claimcard.model.subject import Subject
from claimcard.workflows.repair.samples import FIT, TEST, VALIDATION, InputSet, Sample, rule_and_logits
from claimcard.workflows.screen.changes import MAX_PAIRS, MIN_PREVALENCE, Change, Pool, examples_of, predict_pairs
from claimcard.workflows.screen.confirmation import OUT_OF_BUDGET, TestedChange, confirm
from claimcard.workflows.screen.findings import role_of
from claimcard.workflows.screen.procedure import build_pool, propose_changes

MIN_ROWS, MAX_ROWS = 1000, 15_000  # The budget of one screen, in rows that the model is run on.
SCREEN_WORK = 3e12  # The budget of all the screens together, in multiplications.
CONFIRMING_SHARE, MINING_SHARE = 1 / 5, 1 / 10  # Of the budget.
DISCRETE_KINDS = ("person", "form", "category")
KIND_ORDER = (*DISCRETE_KINDS, "quality", "content")


class Growth(NamedTuple):
    """A feature's flip rate under both models or, without decisions, its effect in standard deviations of the output.

    `low` and `high` are one-sided 95% bounds on the increase, and `limit` is the margin.
    """

    before: float
    after: float
    low: float
    high: float
    limit: float

    @property
    def exceeds_limit(self) -> bool:
        return not self.after - self.before <= self.limit


def measure_growth(sample: Sample, raw: Floats, outputs: Outputs, point: OperatingPoint, margins: Margins) -> Growth:
    """Compare the two models on the same pairs. `raw` holds the repaired model's outputs."""
    couples = sample.couples
    group = sample.group[couples.rows]

    def counts(model_raw: Floats) -> tuple[Any, Any]:
        rule, logits = rule_and_logits(outputs, point, model_raw)
        if not outputs.decides:
            squares = (logits[couples.rows] - logits[couples.towards]) ** 2 / np.maximum(logits.var(0), 1e-30)
            return squares.mean(1), np.ones(len(couples))
        gets = rule.leads(logits) > 0
        return flips_and_cases(gets[couples.rows], gets[couples.towards], rule.picks_one)

    old, new = counts(sample.raw), counts(raw)
    before, after = (float(top.sum() / max(bottom.sum(), 1)) for top, bottom in (old, new))
    if outputs.decides:
        growth, limit = flip_rate_change(old, new, group), margins.share
    else:
        jackknife = Jackknife(blocks_of(group))
        sums = jackknife.sums(np.column_stack([old[0], new[0], old[1]]))
        change = np.diff(np.sqrt(sums[:, :2].clip(0) / sums[:, 2:].clip(1)), axis=1)[:, 0]
        growth = Ratio(change[0], float(np.sqrt(jackknife_variance(change))), jackknife.degrees)
        before, after, limit = before**0.5, after**0.5, margins.in_sigmas(float(outputs.logits(raw).std()))[1]
    # Even if no pair changed, a sample of this many groups could have missed a share of the population.
    width = max(growth.quantile(ONE_SIDED_ALPHA) * growth.error, 1 - ONE_SIDED_ALPHA ** (1 / len(np.unique(group))))
    return Growth(before, after, growth.value - width, growth.value + width, limit)


@dataclass(frozen=True, eq=False)
class SideEffect:
    """A finding of the repaired model's screen, with the pairs on which both models were compared.

    Attributes:
        standard: `bounded` if its growth must be shown to be within the margin. `alarm` if it fails only when its
            growth is shown to exceed the margin: for a matter of degree, such as brightness or a quantity that the
            labels contradict. `reported` if it cannot fail.
    """

    name: str
    standard: Literal["bounded", "alarm", "reported"]
    is_task: bool
    growth: Growth
    sample: Sample

    @property
    def has_grown(self) -> bool:
        return self.growth.low > self.growth.limit

    @property
    def fails(self) -> bool:
        if self.standard == "bounded":
            return self.growth.high > self.growth.limit
        return self.standard == "alarm" and self.has_grown

    def __str__(self) -> str:
        return f"{self.name} ({self.growth.before:.0%} before, {self.growth.after:.0%} after)"


@dataclass
class SideEffects:
    """The result of screening a repaired model.

    Attributes:
        unsettled: The features that can fail a repair, and that the budget left untested.
        errors: The cause, for each set of inputs on which the screen failed.
    """

    findings: list[SideEffect] = field(default_factory=list)
    tested: set[str] = field(default_factory=set)
    not_tried: set[str] = field(default_factory=set)
    unsettled: set[str] = field(default_factory=set)
    errors: list[str] = field(default_factory=list)


def find_side_effects(
    repaired: Subject,
    sets: Sequence[tuple[InputSet, float]],
    is_test: bool,
    options: AuditOptions,
    allowed: Collection[str],
    rng: np.random.Generator,
) -> SideEffects:
    """Screen the repaired model on one member of each pair, and compare each finding with the original.

    Args:
        sets: The inputs, each with the work of one forward pass.
        is_test: Whether findings are confirmed on the test split. If not, that split is left alone.
        allowed: The names of the features that the user accepts.
    """
    result = SideEffects()
    accepted = set(map(fold, allowed))
    for given, work in sets:
        budget = int(np.clip(SCREEN_WORK / len(sets) / work, MIN_ROWS, MAX_ROWS))
        order = rng.permutation(len(given.inputs))
        rows = rng.permutation(order[np.unique(given.pair[order], return_index=True)[1]])
        confirming, mining = ([TEST], [FIT, VALIDATION]) if is_test else ([FIT], [VALIDATION])
        confirms = rows[np.isin(given.part[rows], confirming)][: int(CONFIRMING_SHARE * budget)]
        proposes = rows[np.isin(given.part[rows], mining)][: int(MINING_SHARE * budget)]
        rows = np.append(confirms, proposes)
        label = given.label and given.label.take(rows)
        inputs = PlainInputs(given.inputs.take(rows), label, Column.of("group", given.group[rows], len(rows)))
        try:
            pool = build_pool(repaired, inputs, options, budget / len(rows), for_mining=np.isin(rows, proposes))
            proposals = propose_changes(pool, {}, set())
            if not proposals.changes:
                raise InputError("A screen needs single texts, images or a table")
            # A small budget goes first to the features that can fail a repair.
            changes = sorted(proposals.changes, key=lambda each: (not _occurs(each), KIND_ORDER.index(each.kind)))
            tested, not_tried = confirm(pool, changes, options.margins)
        except InputError as error:
            result.errors.append(first_line(error))
            continue
        result.tested |= {each.change.name for each in tested}
        result.not_tried |= {each.name for each in changes if each.name in not_tried and _occurs(each)}
        bounded = {each.name for each in changes if _must_be_bounded(each) and fold(each.name) not in accepted}
        result.unsettled |= {name for name in bounded if not_tried.get(name) == OUT_OF_BUDGET}
        # An inconclusive test does not show that a feature has not grown, so a large estimate is compared too.
        for finding in tested:
            is_open = finding.change.name in bounded and finding.ruling.verdict is Verdict.INCONCLUSIVE
            if not (finding.ruling.shows_use or (is_open and _may_exceed_margin(finding))):
                continue
            is_allowed = fold(finding.change.name) in accepted
            with progress.stage("Comparing a finding with the original", silent=True):
                effect = _compare(given.original, pool, finding, options, is_allowed, budget == MAX_ROWS)
            result.findings += [effect] if effect else []
    result.not_tried -= result.tested
    result.unsettled -= result.tested
    return result


def _occurs(change: Change) -> bool:
    return change.occurs >= MIN_PREVALENCE


def _must_be_bounded(change: Change) -> bool:
    return _occurs(change) and change.kind in DISCRETE_KINDS


def _may_exceed_margin(finding: TestedChange) -> bool:
    decisions = finding.evidence.decisions
    return bool(decisions and decisions.share > finding.evidence.margins.share)


def _compare(
    original: Subject, pool: Pool, finding: TestedChange, options: AuditOptions, is_allowed: bool, is_cheap: bool
) -> SideEffect | None:
    change = finding.change
    can_fail = _occurs(change) and not is_allowed
    is_discrete = change.kind in DISCRETE_KINDS
    role = role_of(pool, finding)
    if not (is_cheap or (can_fail and (is_discrete or role == "shortcut"))):
        return None
    # The screen stops as soon as it has a finding, but a bound on the growth needs all the pairs.
    if can_fail and (is_discrete or role != "task") and len(further := change.rows[finding.pairs : MAX_PAIRS]):
        finding = replace(finding, answers=finding.answers.joined(predict_pairs(pool, change.make, further)))
        role = role_of(pool, finding)
    given = InputSet.of(original, examples_of(pool, change, np.arange(finding.pairs)))
    sample = given.sample(given.inputs.rows, pool.outputs)
    raw = finding.answers.members.scores.reshape(len(sample), -1)
    growth = measure_growth(sample, raw, pool.outputs, options.operating_point, options.margins)
    standard: Literal["bounded", "alarm", "reported"] = "reported"
    if can_fail and (is_discrete or (role == "shortcut" and change.is_a_presence)):
        standard = "bounded"
    elif can_fail and role == "shortcut" and (change.kind != "quality" or growth.before > growth.limit):
        # Blur or low contrast troubles any model that reads the image. It is a shortcut only if the original had it.
        standard = "alarm"
    return SideEffect(change.name, standard, role == "task" or is_allowed, growth, sample)
