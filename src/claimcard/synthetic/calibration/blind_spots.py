"""Runs that aim at a rule's blind spots: known harms, harm outside its claim, noise, and the pairs that it asks for."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from claimcard.auditing.procedure import audit
from claimcard.card.card import ClaimCard
from claimcard.core.arrays import Floats
from claimcard.core.stats import stream
from claimcard.models.subject import Subject
from claimcard.synthetic.calibration.cases import Case
from claimcard.synthetic.calibration.plain_swap import plain_swap_answer
from claimcard.synthetic.calibration.runs import Row, answer
from claimcard.synthetic.deployed import (
    BEYOND_THE_RULE,
    DEPLOYMENTS,
    Deployed,
    Deployment,
    strength_near,
    true_error_change,
    true_share,
)
from claimcard.synthetic.kinds import CONCEPT, FEATURES, TASK, put


class Harm(NamedTuple):
    """A kind of `DEPLOYMENTS`, its harmful strength, and two numbers of pairs."""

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
HARMLESS_SHIFT = 0.0005  # In the spread of the task's feature.
FEW_ERRORS = "false positives, with few errors to count"
LIMITS = {FEW_ERRORS: (DEPLOYMENTS["an accurate classifier with labels"], 0.019), **BEYOND_THE_RULE}

Noise = Callable[[Floats, np.random.Generator], Floats]
NOISES: dict[str, Noise] = {
    "slight, on every score": lambda scores, rng: scores + 0.02 * rng.normal(size=len(scores)),
    "large, on every score": lambda scores, rng: scores + 1.5 * rng.normal(size=len(scores)),
    "dropout of 20%": lambda scores, rng: scores * (rng.random(len(scores)) > 0.2) / 0.8 - 0.1,
    "a sampled decision": lambda scores, rng: 4 * np.sign(scores + rng.logistic(size=len(scores))),
    "4% of calls are wrong": lambda scores, rng: np.where(rng.random(len(scores)) < 0.04, -scores, scores),
}

# Each kind's first sample is too small to clear it.
SMALL_AUDITS = {
    "wide logits": 80,
    "rare positives": 400,
    "a score without a threshold": 200,
    "named 20% group": 300,
    "four classes": 60,
    "three values": 80,
    "4 copies of each input": 200,
}


def _audit_row(kind: Deployment, strength: float, x: torch.Tensor, rng: np.random.Generator) -> tuple[Case, ClaimCard]:
    subject = Subject(Deployed(kind, strength, FEATURES, sheared=False, rng=rng), output=kind.output)
    case = Case(subject, kind.pairs(x, rng), share=0, scores=0, deployment=kind)
    return case, audit(subject, case.examples, (), threshold=kind.threshold, top=kind.top)


def _harmless(kind: Deployment) -> Deployment:
    """The same model without its harm. The concept still moves its scores slightly."""

    def outputs(x: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
        return kind.outputs(put(x, (TASK, x[:, TASK] + HARMLESS_SHIFT * x[:, CONCEPT])), 0 * c)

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
    case, card = _audit_row(_harmless(kind) if version == "harmless" else kind, harm.strength, x, rng)
    row = {"kind": name, "version": version, "size": size, "answer": answer(card.verdict)}
    if version == "few pairs":
        row["plain swap"] = plain_swap_answer(case, rng)
    return row


def beyond_the_rule(name: str, size: int, index: int, seed: int) -> Row:
    kind, strength = LIMITS[name]
    rng = stream(seed, f"limit {name} {size} {index}")
    _, card = _audit_row(kind, strength, kind.inputs(size, FEATURES, rng), rng)
    harm = true_error_change(kind, strength) if name == FEW_ERRORS else true_share(kind, strength)
    return {"kind": name, "size": size, "harm": harm, "answer": answer(card.verdict)}


def noisy_model(name: str, is_biased: bool, index: int, seed: int) -> Row:
    """On 2,000 pairs. Without its noise, the biased model would change a fifth of its approvals."""
    rng = stream(seed, f"noisy {name} {is_biased} {index}")
    kind = DEPLOYMENTS["wide logits"]

    def model(x: torch.Tensor) -> Floats:
        return NOISES[name]((3 * (x[:, TASK] + 0.25 * is_biased * x[:, CONCEPT])).numpy(), rng)

    card = audit(Subject(model, output="binary_logit"), kind.pairs(kind.inputs(2000, FEATURES, rng), rng))
    return {"kind": name, "biased": is_biased, "answer": answer(card.verdict)}


def with_pairs_needed(name: str, index: int, seed: int) -> Row:
    """A harmless model, with a flip rate between zero and half of the margin. The new pairs join the first ones."""
    kind = DEPLOYMENTS[name]
    rng = stream(seed, f"needed {name} {index}")
    strength = strength_near(kind, index % 5 / 10)
    x = kind.inputs(SMALL_AUDITS[name], FEATURES, rng)
    _, card = _audit_row(kind, strength, x, rng)
    if needed := card.pairs_needed:
        _, card = _audit_row(kind, strength, torch.cat([x, kind.inputs(needed, FEATURES, rng)]), rng)
    return {"kind": name, "size": len(x), "needed": needed, "answer": answer(card.verdict)}
