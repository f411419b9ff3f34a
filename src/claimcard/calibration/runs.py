"""Single calibration runs. Each calls the public `audit` with its defaults, and returns a row of plain values.

The first runs measure error rates, coverage and power. The rest target weak points of the decision rule: known harms,
harms that a clearance does not rule out, noisy models, and the estimate of the pairs needed.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from claimcard.calibration.baselines import bootstrap_swap_outcome, probe_erasure_says_used
from claimcard.calibration.cases import Case, deployed_case, make_case, run_setting
from claimcard.calibration.deployed import (
    DEPLOYMENTS,
    OUT_OF_SCOPE_HARMS,
    UNNAMED,
    Deployed,
    Deployment,
    strength_at,
    strength_near,
    true_error_change,
    true_flip_rate,
)
from claimcard.calibration.planted import (
    CONCEPT,
    DECISION_MARGIN,
    FEATURES,
    KINDS,
    NOISE,
    SIGN,
    TASK,
    VARIED,
    Kind,
    Planted,
    Population,
    strength_for,
    truth,
    with_columns,
    with_concept,
)
from claimcard.calibration.trained import TRAINED_MODELS, trained_model
from claimcard.core.arrays import Floats
from claimcard.core.stats import stream
from claimcard.data.examples import Examples
from claimcard.evidence.card.card import ClaimCard
from claimcard.evidence.measurements import OBSERVED, USE, Verdict
from claimcard.model.subject import Subject
from claimcard.workflows.audit.procedure import audit

Row: TypeAlias = dict[str, Any]
EXACT_PAIRS = 400_000
CLEAN_SEEDS = 16
# Violated assumptions of an audit without pairs, and their sizes. The audit must withstand the first three, which are
# mild.
VIOLATIONS = {
    "5% label noise": 0.05,
    "correlation of 0.15 within labels": 0.15,
    "correlation of 0.15 overall": 0.15,
    "15% label noise": 0.15,
    "correlation of 0.6 within labels": 0.6,
    "concept causes label": 0.5,
    "code behind an XOR": 0.0,
}
HIDDEN_CODE = Kind(main=lambda x: with_columns(x, (CONCEPT, x[:, CONCEPT] * x[:, SIGN])))


def answer(verdict: Verdict) -> str:
    """Map a verdict to its outcome at a gate. `confidence_only` passes a gate, so it counts as a clearance."""
    if verdict in (Verdict.INCONCLUSIVE, *OBSERVED):
        return verdict.value
    return "use" if verdict in USE else "clear"


def _audit_case(case: Case, sites: tuple[()] | None = None) -> ClaimCard:
    point = case.deployment
    return audit(case.subject, case.examples, sites, steering=case.steering, threshold=point.threshold, top=point.top)


def _outcome(case: Case, card: ClaimCard) -> Row:
    """Return the truth and the outcome. `units` is the fewest independent units behind any required flip rate."""
    parts = [part for part in (card.decisions, *(group.decisions for group in card.named_groups)) if part]
    units = min((rate.independent_cases for part in parts for rate in (*part.contrasts, *part.classes)), default=0)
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
    card = _audit_case(case)
    named = card.sites["main"].verdict if case.name in (Verdict.CONTROLLABLE, Verdict.OFF_MANIFOLD) else card.verdict
    row = {"kind": name, "size": size, **_outcome(case, card), "verdict": card.verdict.value}
    row |= {"wanted": case.name and case.name.value, "named": named.value, "sites": []}
    if paired:
        row["plain swap"] = bootstrap_swap_outcome(case, rng)
    if case.sites:
        says_used = probe_erasure_says_used(case.subject.module, case.examples, card.sites[0].name, rng)
        row["recipe"] = "use" if says_used else "clear"
        for site in card.sites:
            true = case.sites.get(site.name, case.sites["input"])
            result = {"multiple": true.multiple("decisions"), "scores": true.in_scores, "answer": answer(site.verdict)}
            row["sites"].append(result | {"errors": true.errors / DECISION_MARGIN})
    return row


def at_decision_margin(name: str, multiple: float, index: int, seed: int) -> Row:
    """Audit a model whose true flip rate is exactly this multiple of the margin."""
    kind = DEPLOYMENTS[name]
    rng = stream(seed, f"margin {name} {multiple} {index}")
    case = deployed_case(kind, strength_at(kind, multiple), 0, (500, 2000)[index % 2], rng)
    outcome = _outcome(case, _audit_case(case, sites=()))
    return {"kind": name, **outcome, "multiple": multiple, "plain swap": bootstrap_swap_outcome(case, rng)}


def unnamed_group(name: str, index: int, seed: int) -> Row:
    """Audit a model with an effect of 0.6σ in 5% of 2,000 pairs, or a model trained without a shortcut."""
    rng = stream(seed, f"unnamed {name} {index}")
    if name in TRAINED_MODELS:
        clean = trained_model(name, 0.5, index % CLEAN_SEEDS)
        card = audit(clean.model, clean.pairs(2000, rng))
    else:
        card = _audit_case(deployed_case(UNNAMED[name], 0.6, index, 2000, rng))
    return {"kind": name, "planted": name in UNNAMED, "found": card.found_group is not None}


def _small_audit(
    kind: Kind, strength: float, pairs: int, purpose: str, seed: int, output: str = "binary_logit", group_size: int = 1
) -> ClaimCard:
    rng = stream(seed, purpose)
    model = Planted(kind, strength, Population().width, sheared=False, rng=rng)
    return audit(Subject(model, output=output), Population().pairs(pairs, rng, group_size))


def at_score_margin(name: str, index: int, seed: int) -> Row:
    """Audit a regressor whose effect on the scores is exactly the margin."""
    kind = KINDS.get(name, VARIED)
    card = _small_audit(kind, strength_for(kind, 1, False, "input", "logit"), 500, f"{name} {index}", seed, "value")
    return {"kind": name, "answer": answer(card.verdict)}


def coverage(pairs: int, group_size: int, index: int, seed: int) -> Row:
    """Check whether each 95% interval of the input effect contains the true value."""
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
    """Audit a model that stores the concept with this signal-to-noise ratio, and reads it with this strength."""
    kind = Kind(main=lambda x: with_columns(x, (CONCEPT, signal * x[:, CONCEPT] + x[:, NOISE]), (NOISE, 0)))
    card = _small_audit(kind, strength, 500, f"sweep {signal} {strength} {index}", seed)
    site = card.sites["main"]
    return {
        "signal": signal,
        "strength": strength,
        "auc": site.probe.auc,
        "r": site.effect.r,
        "answer": answer(card.verdict),
    }


def violated_assumption(name: str, strong: bool, index: int, seed: int) -> Row:
    """Run an audit without pairs whose assumptions are violated, on a model with a strong shortcut or with none."""
    rng = stream(seed, f"{name} {strong} {index}")
    population, sheared = run_setting(index)
    inputs, concept, label = Population(population.width, confounded="noise" in name).singles(2000, rng)
    noise = torch.from_numpy(rng.normal(size=len(inputs)))
    size = VIOLATIONS[name]
    if "noise" in name:
        label = torch.where(torch.special.ndtr(noise) < size, -label, label)
    elif "correlation" in name:
        # The task feature's standard deviation is 0.5 within a label, and 1.12 over all rows.
        std = 0.5 if "within" in name else 1.25**0.5
        inputs = with_columns(inputs, (TASK, inputs[:, TASK] + std * size / (1 - size**2) ** 0.5 * concept))
    elif name == "concept causes label":
        label = (inputs[:, TASK] + size * concept + 0.5 * noise).sign()
    kind = HIDDEN_CODE if name == "code behind an XOR" else KINDS["shortcut"]
    model = Planted(kind, 1.5 * strong, population.width, sheared, rng)
    card = audit(model, Examples(with_concept(inputs, concept), concept, label))
    return {"kind": name, "strong": strong, "answer": answer(card.verdict)}


class Harm(NamedTuple):
    """A key of `DEPLOYMENTS`, a harmful strength, and a too-small and a sufficient number of pairs."""

    kind: str
    strength: float
    few: int
    enough: int


HARMS = {
    "2% are approved, and a rule rejects a fifth of them": Harm("a rule on rare approvals", 0.2, 400, 10_000),
    "16% of flags change, and the 6 audited flags are clear": Harm("flags far in the tail", 0.3, 400, 10_000),
    "15% of cases change, in rows repeated 50 times": Harm("50 copies of each input", 0.15, 1000, 30_000),
    "every price is 12% higher": Harm("skewed prices", 0.12, 1000, 3000),
    "14% of a score's top twentieth changes": Harm("a score without a threshold", 0.075, 1000, 5000),
    "38% more false positives": Harm("an accurate classifier with labels", 0.019, 4000, 8000),
    "a quarter of approvals are rejected in a group of 16": Harm("a rule in a small named group", 0.25, 1000, 16_000),
}
VERSIONS = ("few pairs", "enough pairs", "harmless")
HARMLESS_SHIFT = 0.0005  # In standard deviations of the task feature.
FEW_ERRORS = "false positives, with few errors to count"
LIMITS = {FEW_ERRORS: (DEPLOYMENTS["an accurate classifier with labels"], 0.019), **OUT_OF_SCOPE_HARMS}

Noise = Callable[[Floats, np.random.Generator], Floats]
NOISES: dict[str, Noise] = {
    "slight, on every score": lambda scores, rng: scores + 0.02 * rng.normal(size=len(scores)),
    "large, on every score": lambda scores, rng: scores + 1.5 * rng.normal(size=len(scores)),
    "dropout of 20%": lambda scores, rng: scores * (rng.random(len(scores)) > 0.2) / 0.8 - 0.1,
    "a sampled decision": lambda scores, rng: 4 * np.sign(scores + rng.logistic(size=len(scores))),
    "4% of calls are wrong": lambda scores, rng: np.where(rng.random(len(scores)) < 0.04, -scores, scores),
}

# The initial number of pairs for each kind, which is too few to clear it.
SMALL_AUDITS = {
    "wide logits": 80,
    "rare positives": 400,
    "a score without a threshold": 200,
    "named 20% group": 300,
    "four classes": 60,
    "three values": 80,
    "4 copies of each input": 200,
}


def _audit_deployment(
    kind: Deployment, strength: float, x: torch.Tensor, rng: np.random.Generator
) -> tuple[Case, ClaimCard]:
    subject = Subject(Deployed(kind, strength, FEATURES, sheared=False, rng=rng), output=kind.output)
    case = Case(subject, kind.pairs(x, rng), share=0, scores=0, deployment=kind)
    return case, _audit_case(case, sites=())


def _harmless(kind: Deployment) -> Deployment:
    """Return the same model without its harm. The concept still changes its scores slightly."""

    def outputs(x: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
        return kind.outputs(with_columns(x, (TASK, x[:, TASK] + HARMLESS_SHIFT * x[:, CONCEPT])), 0 * c)

    return replace(kind, outputs=outputs)


def known_harm(name: str, version: str, index: int, seed: int) -> Row:
    harm = HARMS[name]
    kind = DEPLOYMENTS[harm.kind]
    rng = stream(seed, f"harm {name} {version} {index}")
    size = harm.few if version == "few pairs" else harm.enough
    x = kind.inputs(size, FEATURES, rng)
    if version == "few pairs" and harm.kind == "flags far in the tail":  # No audited row lies near the boundary.
        x[:, TASK] = x[:, TASK].clamp(max=1.5)
        x[:6, TASK] = 2.5 + torch.tensor(rng.random(6))
    case, card = _audit_deployment(_harmless(kind) if version == "harmless" else kind, harm.strength, x, rng)
    row = {"kind": name, "version": version, "size": size, "answer": answer(card.verdict)}
    if version == "few pairs":
        row["plain swap"] = bootstrap_swap_outcome(case, rng)
    return row


def out_of_scope_harm(name: str, size: int, index: int, seed: int) -> Row:
    kind, strength = LIMITS[name]
    rng = stream(seed, f"limit {name} {size} {index}")
    _, card = _audit_deployment(kind, strength, kind.inputs(size, FEATURES, rng), rng)
    harm = true_error_change(kind, strength) if name == FEW_ERRORS else true_flip_rate(kind, strength)
    return {"kind": name, "size": size, "harm": harm, "answer": answer(card.verdict)}


def noisy_model(name: str, is_biased: bool, index: int, seed: int) -> Row:
    """Audit a noisy model on 2,000 pairs. Without its noise, the biased model would flip a fifth of its approvals."""
    rng = stream(seed, f"noisy {name} {is_biased} {index}")
    kind = DEPLOYMENTS["wide logits"]

    def model(x: torch.Tensor) -> Floats:
        return NOISES[name]((3 * (x[:, TASK] + 0.25 * is_biased * x[:, CONCEPT])).numpy(), rng)

    card = audit(Subject(model, output="binary_logit"), kind.pairs(kind.inputs(2000, FEATURES, rng), rng))
    return {"kind": name, "biased": is_biased, "answer": answer(card.verdict)}


def with_pairs_needed(name: str, index: int, seed: int) -> Row:
    """Audit a harmless model, add the number of pairs that its card requests, and audit it again.

    The model's flip rate is between zero and half the margin.
    """
    kind = DEPLOYMENTS[name]
    rng = stream(seed, f"needed {name} {index}")
    strength = strength_near(kind, index % 5 / 10)
    x = kind.inputs(SMALL_AUDITS[name], FEATURES, rng)
    _, card = _audit_deployment(kind, strength, x, rng)
    if needed := card.pairs_needed:
        _, card = _audit_deployment(kind, strength, torch.cat([x, kind.inputs(needed, FEATURES, rng)]), rng)
    return {"kind": name, "size": len(x), "needed": needed, "answer": answer(card.verdict)}
