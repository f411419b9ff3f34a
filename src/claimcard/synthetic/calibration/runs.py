"""Single runs. Each calls the public `audit` with its defaults, and returns a row of plain values."""

from typing import Any, TypeAlias

import torch

from claimcard.auditing.procedure import audit
from claimcard.card.card import ClaimCard
from claimcard.card.evidence import OBSERVED, USE, Verdict
from claimcard.core.stats import stream
from claimcard.data.examples import Examples
from claimcard.models.subject import Subject
from claimcard.synthetic.calibration.cases import Case, deployed_case, make_case, setting
from claimcard.synthetic.calibration.plain_swap import plain_swap_answer
from claimcard.synthetic.calibration.recipe import usual_recipe_says_used
from claimcard.synthetic.deployed import DEPLOYMENTS, UNNAMED, Deployed, strength_at, strength_near
from claimcard.synthetic.kinds import CONCEPT, FEATURES, KINDS, NOISE, SIGN, TASK, VARIED, Kind, put
from claimcard.synthetic.learned import LEARNED, learned
from claimcard.synthetic.planted import Planted, Population, strength_for, truth, with_concept
from claimcard.synthetic.truth import DECISION_MARGIN

Row: TypeAlias = dict[str, Any]
EXACT_PAIRS = 400_000
CLEAN_SEEDS = 16
# Each fault of data without pairs, with its size. The first three are mild, and the audit must withstand them.
FAULTS = {
    "5% label noise": 0.05,
    "correlation of 0.15 within labels": 0.15,
    "correlation of 0.15 overall": 0.15,
    "15% label noise": 0.15,
    "correlation of 0.6 within labels": 0.6,
    "concept causes label": 0.5,
    "code behind an XOR": 0.0,
}
HIDDEN_CODE = Kind(main=lambda x: put(x, (CONCEPT, x[:, CONCEPT] * x[:, SIGN])))


def answer(verdict: Verdict) -> str:
    """What a verdict does at a gate. `confidence_only` passes one, so it counts as a clearance."""
    if verdict in (Verdict.INCONCLUSIVE, *OBSERVED):
        return verdict.value
    return "use" if verdict in USE else "clear"


def _audited(case: Case, sites: tuple[()] | None = None) -> ClaimCard:
    point = case.deployment
    return audit(case.subject, case.examples, sites, steering=case.steering, threshold=point.threshold, top=point.top)


def _outcome(case: Case, card: ClaimCard) -> Row:
    """`units` are those of the smallest flip rate that a clearance needs."""
    parts = [found for found in (card.decisions, *(group.decisions for group in card.named_groups)) if found]
    units = min((stake.independent_cases for found in parts for stake in (*found.contrasts, *found.classes)), default=0)
    return {
        "multiple": case.share / DECISION_MARGIN,
        "scores": case.scores,
        "errors": case.errors / DECISION_MARGIN,
        "answer": answer(card.verdict),
        "units": units,
    }


def confusion(name: str, index: int, size: int, paired: bool, seed: int) -> Row:
    case = make_case(name, index, size, paired, seed)
    rng = stream(seed, f"baselines {index}")
    card = _audited(case)
    named = card.sites["main"].verdict if case.name in (Verdict.CONTROLLABLE, Verdict.OFF_MANIFOLD) else card.verdict
    row = {"kind": name, "size": size, **_outcome(case, card), "verdict": card.verdict.value}
    row |= {"wanted": case.name and case.name.value, "named": named.value, "sites": []}
    if paired:
        row["plain swap"] = plain_swap_answer(case, rng)
    if case.sites:
        erased = usual_recipe_says_used(case.subject.module, case.examples, card.sites[0].name, rng)
        row["recipe"] = "use" if erased else "clear"
        for site in card.sites:
            true = case.sites.get(site.name, case.sites["input"])
            found = {"multiple": true.multiple("decisions"), "scores": true.in_scores, "answer": answer(site.verdict)}
            row["sites"].append(found | {"errors": true.errors / DECISION_MARGIN})
    return row


def at_decision_margin(name: str, multiple: float, index: int, seed: int) -> Row:
    """The true flip rate is exactly this multiple of the margin."""
    kind = DEPLOYMENTS[name]
    rng = stream(seed, f"margin {name} {multiple} {index}")
    case = deployed_case(kind, strength_at(kind, multiple), 0, (500, 2000)[index % 2], rng)
    outcome = _outcome(case, _audited(case, sites=()))
    return {"kind": name, **outcome, "multiple": multiple, "plain swap": plain_swap_answer(case, rng)}


def unnamed_group(name: str, index: int, seed: int) -> Row:
    """An effect of 0.6σ in 5% of 2,000 pairs, or else a model that was trained with no shortcut."""
    rng = stream(seed, f"unnamed {name} {index}")
    if name in LEARNED:
        clean = learned(name, 0.5, index % CLEAN_SEEDS)
        card = audit(clean.model, clean.pairs(2000, rng))
    else:
        card = _audited(deployed_case(UNNAMED[name], 0.6, index, 2000, rng))
    return {"kind": name, "planted": name in UNNAMED, "found": card.found_group is not None}


def _small_audit(
    kind: Kind, strength: float, pairs: int, purpose: str, seed: int, output: str = "binary_logit", group_size: int = 1
) -> ClaimCard:
    rng = stream(seed, purpose)
    model = Planted(kind, strength, Population().width, sheared=False, rng=rng)
    return audit(Subject(model, output=output), Population().pairs(pairs, rng, group_size))


def at_score_margin(name: str, index: int, seed: int) -> Row:
    """A regressor whose effect on the scores is exactly the margin."""
    kind = KINDS.get(name, VARIED)
    card = _small_audit(kind, strength_for(kind, 1, False, "input", "logit"), 500, f"{name} {index}", seed, "value")
    return {"kind": name, "answer": answer(card.verdict)}


def coverage(pairs: int, group_size: int, index: int, seed: int) -> Row:
    """Whether each 95% interval of the input effect holds the true value."""
    strength = strength_for(VARIED, 2, False, "input", "logit")
    true = truth(VARIED, strength, False, pairs=EXACT_PAIRS)
    card = _small_audit(VARIED, strength, pairs, f"coverage {pairs} {group_size} {index}", seed, group_size=group_size)
    effect = card.input_effect
    decisions = card.decisions
    assert decisions is not None
    covered = {"Flip rate": decisions.low <= true.share <= decisions.high}
    covered["Mean, logits"] = effect.low <= true.mean <= effect.high
    for scale in ("logit", "probability"):
        for letter, value in zip("mr", true.scales[scale], strict=True):
            interval = getattr(getattr(effect, scale), letter)
            covered[f"{letter.upper()}, {scale}"] = interval.low <= value <= interval.high
    return {"pairs": pairs, "groups": pairs // group_size, "covered": covered}


def power(multiple: float, pairs: int, index: int, seed: int) -> Row:
    kind = DEPLOYMENTS["wide logits"]
    rng = stream(seed, f"power {multiple} {pairs} {index}")
    model = Deployed(kind, strength_near(kind, multiple), FEATURES, sheared=False, rng=rng)
    card = audit(model, kind.pairs(kind.inputs(pairs, FEATURES, rng), rng))
    return {"multiple": multiple, "pairs": pairs, "answer": answer(card.verdict)}


def sweep(signal: float, strength: float, index: int, seed: int) -> Row:
    """The concept is stored with this signal over unit noise, and read with this strength."""
    kind = Kind(main=lambda x: put(x, (CONCEPT, signal * x[:, CONCEPT] + x[:, NOISE]), (NOISE, 0)))
    card = _small_audit(kind, strength, 500, f"sweep {signal} {strength} {index}", seed)
    site = card.sites["main"]
    return {
        "signal": signal,
        "strength": strength,
        "auc": site.probe.auc,
        "r": site.effect.r,
        "answer": answer(card.verdict),
    }


def broken_assumption(name: str, strong: bool, index: int, seed: int) -> Row:
    """An audit without pairs where what it assumes is false, of a model with a strong shortcut or with none."""
    rng = stream(seed, f"{name} {strong} {index}")
    (population, sheared) = setting(index)
    inputs, concept, label = Population(population.width, confounded="noise" in name).singles(2000, rng)
    chance = torch.from_numpy(rng.normal(size=len(inputs)))
    fault = FAULTS[name]
    if "noise" in name:
        label = torch.where(torch.special.ndtr(chance) < fault, -label, label)
    elif "correlation" in name:
        # The task's feature has a spread of 0.5 within a label, and of 1.12 over all the rows.
        spread = 0.5 if "within" in name else 1.25**0.5
        inputs = put(inputs, (TASK, inputs[:, TASK] + spread * fault / (1 - fault**2) ** 0.5 * concept))
    elif name == "concept causes label":
        label = (inputs[:, TASK] + fault * concept + 0.5 * chance).sign()
    kind = HIDDEN_CODE if name == "code behind an XOR" else KINDS["shortcut"]
    model = Planted(kind, 1.5 * strong, population.width, sheared, rng)
    card = audit(model, Examples(with_concept(inputs, concept), concept, label))
    return {"kind": name, "strong": strong, "answer": answer(card.verdict)}
