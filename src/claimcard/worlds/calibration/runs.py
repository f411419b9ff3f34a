"""Single runs. Each calls the public `audit` with its defaults, and returns a row of plain values."""

from typing import Any, TypeAlias

import torch

from claimcard.auditing.card import ClaimCard
from claimcard.auditing.evidence import USE, Verdict
from claimcard.auditing.procedure import audit
from claimcard.core.stats import stream
from claimcard.core.subspace import Subspace
from claimcard.data.examples import Examples
from claimcard.models.subject import Subject
from claimcard.worlds.calibration.cases import make_case, setting
from claimcard.worlds.calibration.recipe import usual_recipe_says_used
from claimcard.worlds.kinds import CONCEPT, KINDS, NOISE, SIGN, TASK, VARIED, Kind, put
from claimcard.worlds.planted import Planted, Population, strength_for, truth, with_concept

Row: TypeAlias = dict[str, Any]
EXACT_PAIRS = 400_000
ASSUMPTIONS = ("hidden confounder", "label noise", "concept causes label", "code behind an XOR")
HIDDEN_CODE = Kind(main=lambda x: put(x, (CONCEPT, x[:, CONCEPT] * x[:, SIGN])))


def answer(verdict: Verdict) -> str:
    """What a verdict says about use."""
    if verdict in (Verdict.INCONCLUSIVE, Verdict.CONFIDENCE_ONLY):
        return verdict.value
    return "use" if verdict in USE else "clear"


def confusion(name: str, index: int, size: int, paired: bool, seed: int) -> Row:
    case = make_case(name, index, size, paired, seed)
    card, swap = audit(case.model, case.examples, steering=case.steering), case.truths["input"]
    named = card.sites["main"].verdict if case.name in (Verdict.CONTROLLABLE, Verdict.OFF_MANIFOLD) else card.verdict
    return {
        "kind": name,
        "size": size,
        "truth": swap.kind,
        "multiples": [swap.multiple(scale) for scale in swap.scales],
        "verdict": card.verdict.value,
        "answer": answer(card.verdict),
        "wanted": case.name and case.name.value,
        "named": named.value,
        "sites": [
            {
                "truth": case.truths.get(site.name, swap).kind,
                "answer": answer(site.verdict),
                "read": (name, site.name) != ("archive", "side"),
            }
            for site in card.sites
        ],
        "recipe": usual_recipe_says_used(
            case.model, case.examples, card.sites[0].name, stream(seed, f"recipe {index}")
        ),
    }


def _small_audit(
    kind: Kind, strength: float, pairs: int, purpose: str, seed: int, output: str = "binary_logit", group_size: int = 1
) -> ClaimCard:
    rng = stream(seed, purpose)
    model = Planted(kind, strength, Population().width, sheared=False, rng=rng)
    return audit(Subject(model, output=output), Population().pairs(pairs, rng, group_size))


def at_margin(name: str, scale: str, index: int, seed: int) -> Row:
    """The effect is exactly the margin: a regressor's, or a classifier's on probabilities or on its larger scale."""
    kind = KINDS.get(name, VARIED)
    scales = {"value": ["logit"], "probability": ["probability"], "larger": ["logit", "probability"]}[scale]
    output = "value" if scale == "value" else "binary_logit"
    card = _small_audit(
        kind, strength_for(kind, 1, False, "input", *scales), 500, f"{name} {scale} {index}", seed, output
    )
    return {"kind": name, "scale": scale, "answer": answer(card.verdict)}


def coverage(pairs: int, group_size: int, index: int, seed: int) -> Row:
    """Whether each 95% interval of the input effect holds the true value."""
    strength = strength_for(VARIED, 2, False, "input", "logit")
    true = truth(VARIED, strength, False, pairs=EXACT_PAIRS)
    effect = _small_audit(
        VARIED, strength, pairs, f"coverage {pairs} {group_size} {index}", seed, group_size=group_size
    ).input_effect
    covered = {"mean": effect.low <= true.mean <= effect.high}
    for scale in ("logit", "probability"):
        for letter, value in zip("mr", true.scales[scale], strict=True):
            interval = getattr(getattr(effect, scale), letter)
            covered[f"{letter.upper()}, {scale}"] = interval.low <= value <= interval.high
    return {"pairs": pairs, "groups": pairs // group_size, "covered": covered}


def power(multiple: float, pairs: int, index: int, seed: int) -> Row:
    strength = strength_for(VARIED, multiple, False, "input", "logit", "probability")
    card = _small_audit(VARIED, strength, pairs, f"power {multiple} {pairs} {index}", seed)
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


def ladder(name: str, index: int, seed: int) -> Row:
    """A release audit of a shortcut, or of a direction that joins an unread feature to a dormant pathway."""
    rng, (population, sheared) = stream(seed, f"ladder {name} {index}"), setting(index)
    # Half of the dormant models really use the concept, by another feature, so the false direction seems to mediate.
    model = Planted(
        KINDS[name], float(name == "shortcut" or index // 12 % 2 == index % 2), population.width, sheared, rng
    )
    joined = (torch.eye(population.width)[CONCEPT] + torch.eye(population.width)[NOISE]) / 2**0.5
    false = {"main": Subspace(model.main.inverse @ joined, joined @ model.main.matrix)}
    card = audit(
        model, population.pairs(500, rng), decision="release", candidate="mean_shift" if name == "shortcut" else false
    )
    return {"kind": name, "rung": card.rung, "missing": card.ladder[4].missing}


def broken_assumption(name: str, index: int, seed: int) -> Row:
    """An audit without pairs where what it assumes is false. Only the last kind of model uses the concept."""
    rng, (population, sheared) = stream(seed, f"{name} {index}"), setting(index)
    inputs, concept, label = Population(population.width, confounded=name == "label noise").singles(2000, rng)
    chance = torch.from_numpy(rng.normal(size=len(inputs)))
    if name == "hidden confounder":
        concept = (2 * (inputs[:, TASK] - label) + chance).sign()
    elif name == "label noise":
        label = torch.where(chance > 1.036, -label, label)  # 15% of the labels are wrong
    elif name == "concept causes label":
        label = (inputs[:, TASK] + 0.5 * concept + 0.5 * chance).sign()
    used = name == "code behind an XOR"
    model = Planted(HIDDEN_CODE if used else KINDS["shortcut"], float(used), population.width, sheared, rng)
    found = answer(audit(model, Examples(with_concept(inputs, concept), concept, label)).verdict)
    return {"kind": name, "wrong": found == ("clear" if used else "use"), "inconclusive": found == "inconclusive"}
