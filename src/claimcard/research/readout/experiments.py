"""The concept-direction experiments of Park, Choe and Veitch (2023), each with a control."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from claimcard.core import progress
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.core.stats import stream
from claimcard.model.subject import Subject, as_subject
from claimcard.network.operations import open_session
from claimcard.research.readout.directions import ConceptDirection, Token
from claimcard.research.readout.geometry import RepresentationGeometry
from claimcard.research.readout.metric import unit_length
from claimcard.research.readout.results import ContextAgreement, Intervention, LeaveOneOut, Measurement, Orthogonality

RANDOM_PAIRS = 100_000
SHUFFLES = 200
DOSES = (0.0, 0.1, 0.2, 0.4)


def readout_states(geometry: RepresentationGeometry, model: Any, texts: Sequence[str]) -> Tensor:
    """Return the head's input activation at the last token of each text.

    Args:
        geometry: A geometry created by `from_model`.
        model: The same model, or a `Subject` that wraps it.
        texts: The contexts.

    Returns:
        `[texts, d]`, in float64.

    Raises:
        InputError: If the geometry was built from a tensor, a bridge or a model with different weights.

    Examples:
        >>> module, tokenizer = language_model.module, language_model.tokenizer
        >>> geometry = cc.RepresentationGeometry.from_model(module, tokenizer, ridge=1e-4)
        >>> cc.readout_states(geometry, module, ["the soup was"]).shape
        torch.Size([1, 32])
    """
    if geometry.basis.source != "from_model" or geometry.basis.site is None:
        raise InputError("This geometry has no readout site in a model. Create it with from_model.")
    subject = as_subject(model)
    if subject.interface.tokenizer is None and geometry.vocabulary.tokenizer is not None:
        subject = Subject(subject.module, geometry.vocabulary.tokenizer)
    site = Site(geometry.basis.site, position="last")
    with open_session(subject, texts) as session, progress.stage("Capturing context activations"):
        if session.fingerprint != geometry.basis.weights:
            raise InputError("This geometry was built from a model with other weights. Rebuild it from this model.")
        return session.capture([site])[site].double()


def leave_one_out(geometry: RepresentationGeometry, direction: ConceptDirection, seed: int = 0) -> LeaveOneOut:
    """Project each pair on the direction fitted without it, and random token pairs on the full direction.

    Args:
        geometry: The geometry that the direction came from.
        direction: A result of `concept_direction`.
        seed: Random seed for the random pairs.

    Returns:
        Both sets of projections, and the fraction of real pairs above the 95th percentile of random pairs.

    Raises:
        InputError: If the direction has only one pair.

    Examples:
        >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
        >>> direction = geometry.concept_direction([(1, 0), (3, 2)])
        >>> cc.leave_one_out(geometry, direction).projections
        [2.0, 2.0]
    """
    whitened = geometry.whiten_measurement(direction.differences)
    if len(whitened) < 2:
        raise InputError("Leave-one-out needs at least two pairs. Add pairs.")
    loo_directions = unit_length(whitened.sum(0) - whitened)  # [pairs, d]
    projections = (whitened * loo_directions).sum(1).numpy()
    # A token's projection on the direction is its logit for the direction's unit intervention.
    unit_step = direction.intervention / direction.whitened.norm()
    scores = geometry.logits(unit_step, bias=False).numpy()[list(geometry.token_ids)]
    first, second = stream(seed, "random pairs").choice(scores, (2, RANDOM_PAIRS))
    random = second - first
    return LeaveOneOut(
        projections=projections.tolist(),
        random_percentiles=np.percentile(random, np.linspace(0, 100, 101)).tolist(),
        above_random=float((projections > np.percentile(random, 95)).mean()),
    )


def orthogonality(
    geometry: RepresentationGeometry, directions: Mapping[str, ConceptDirection], seed: int = 0
) -> Orthogonality:
    """Compute absolute cosines between directions in the causal metric, the Euclidean metric and a random metric.

    Args:
        geometry: The geometry that the directions came from.
        directions: Each concept's direction, by name.
        seed: Random seed for the random metric.

    Returns:
        A matrix of cosines for each metric.

    Examples:
        >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
        >>> across = geometry.concept_direction([(1, 0)])
        >>> up = geometry.concept_direction([(2, 0)])
        >>> cc.orthogonality(geometry, {"across": across, "up": up}).cosines["causal"]
        [[1.0, 0.0], [0.0, 1.0]]
    """
    raw = torch.stack([direction.measurement for direction in directions.values()])
    mixing = torch.from_numpy(abs(stream(seed, "random metric").normal(size=(geometry.d_model, geometry.d_model))))
    spaces = {"causal": geometry.whiten_measurement(raw), "Euclidean": raw, "random": raw @ mixing}
    cosines = {name: (unit_length(vectors) @ unit_length(vectors).T).abs().tolist() for name, vectors in spaces.items()}
    return Orthogonality(names=list(directions), cosines=cosines)


def measure_contexts(direction: ConceptDirection, low: Tensor, high: Tensor) -> Measurement:
    """Use the direction as a probe to distinguish two sets of readout activations.

    Args:
        direction: A result of `concept_direction`.
        low: `[n, d]`, readout activations of contexts with the `lo` value.
        high: The same for the `hi` value.

    Returns:
        Each context's score, and the AUC.

    Examples:
        >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
        >>> direction = geometry.concept_direction([(1, 0), (3, 2)])
        >>> low = torch.tensor([[-1.0, 0], [-2, 1]])
        >>> high = torch.tensor([[1.0, 1], [2, 0]])
        >>> cc.measure_contexts(direction, low, high).auc
        1.0
    """

    def scores(states: Tensor) -> list[float]:
        return (states.double() @ direction.measurement / direction.whitened.norm()).tolist()

    low_scores = scores(low)
    high_scores = scores(high)
    auc = roc_auc_score([0] * len(low) + [1] * len(high), low_scores + high_scores)
    return Measurement(low=low_scores, high=high_scores, auc=auc)


def intervene(
    geometry: RepresentationGeometry,
    direction: ConceptDirection,
    states: Tensor,
    contrasts: Sequence[tuple[Token, Token]],
    doses: Sequence[float] = DOSES,
) -> Intervention:
    """Add the direction to readout activations, and measure the change in the log-odds of token pairs.

    The head is linear, so each contrast changes by the same amount for every activation.

    Args:
        geometry: The geometry that the direction came from.
        direction: A result of `concept_direction`.
        states: Activations `[n, d]`, from `readout_states`.
        contrasts: The token pairs `(lo, hi)` whose log-odds are measured.
        doses: The step sizes, as lengths in whitened space.

    Returns:
        For each dose, the change in each contrast and the most likely token for each activation.

    Raises:
        InputError: If a contrast is not a pair of tokens, or the activations have the wrong width.

    Examples:
        >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
        >>> direction = geometry.concept_direction([(1, 0), (3, 2)])
        >>> cc.intervene(geometry, direction, torch.ones(1, 2), [(1, 0)], doses=[0, 1]).changes
        {'1 → 0': [0.0, 2.0]}
    """
    unit_step = direction.intervention / direction.whitened.norm()
    changes = {}
    for pair in contrasts:
        contrast = geometry.concept_direction([pair])
        name = " → ".join(map(str.strip, contrast.labels[0]))
        slope = float(contrast.measurement @ unit_step)
        changes[name] = (np.array(doses) * slope).tolist()

    steps = torch.tensor(doses, dtype=torch.float64)[:, None, None] * unit_step
    edited = geometry.checked(states) + steps  # [doses, states, d]
    top_tokens = []
    for ids in geometry.logits(edited).argmax(-1).tolist():
        top_tokens.append([geometry.vocabulary.label(token, token) for token in ids])
    return Intervention(doses=list(doses), changes=changes, top_tokens=top_tokens)


def context_agreement(
    geometry: RepresentationGeometry, direction: ConceptDirection, low: Tensor, high: Tensor, seed: int = 0
) -> ContextAgreement:
    """Estimate an intervention as the mean difference between two sets of contexts, and compare it with M⁻¹ g.

    Args:
        geometry: The geometry that the direction came from.
        direction: A result of `concept_direction`.
        low: `[n, d]`, readout activations of contexts with the `lo` value.
        high: The same for the `hi` value.
        seed: Random seed for the shuffles.

    Returns:
        The cosine between the two interventions, with a shuffled-context baseline.

    Raises:
        InputError: If a set has fewer than two contexts, or the activations have the wrong width.

    Examples:
        >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
        >>> direction = geometry.concept_direction([(1, 0), (3, 2)])
        >>> low = torch.tensor([[-1.0, 0], [-2, 1]])
        >>> high = torch.tensor([[1.0, 1], [3, 0]])
        >>> round(cc.context_agreement(geometry, direction, low, high).cosine, 6)
        1.0
    """
    states = geometry.checked(torch.cat([low, high]))
    rng = stream(seed, "context agreement")
    if min(len(low), len(high)) < 2:
        raise InputError("At least two contexts are needed for each concept value. Add contexts.")
    # These weights give mean(high) − mean(low). Permuting them shuffles the contexts between the sets.
    weights = np.repeat([-1 / len(low), 1 / len(high)], [len(low), len(high)])
    shuffled = [rng.permutation(weights) for _ in range(SHUFFLES)]
    fitted = torch.from_numpy(np.array([weights, *shuffled])) @ states  # [1 + shuffles, d]
    cosines = geometry.cosine(fitted, direction.intervention, space="intervention").numpy()
    return ContextAgreement(
        fitted=fitted[0].tolist(),
        cosine=cosines[0],
        euclidean_cosine=float(unit_length(fitted[0]) @ unit_length(direction.intervention)),
        shuffled_95th=float(np.percentile(abs(cosines[1:]), 95)),
    )
