"""The experiments of Park, Choe and Veitch (2023) on concept directions, each beside its control."""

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
from claimcard.models.subject import Subject, as_subject, opened
from claimcard.readout.directions import ConceptDirection
from claimcard.readout.geometry import RepresentationGeometry
from claimcard.readout.metric import unit
from claimcard.readout.results import ContextAgreement, Intervention, LeaveOneOut, Measurement, Orthogonality
from claimcard.readout.vocabulary import Token

RANDOM_PAIRS = 100_000
SHUFFLES = 200
DOSES = (0.0, 0.1, 0.2, 0.4)


def readout_states(geometry: RepresentationGeometry, model: Any, texts: Sequence[str]) -> Tensor:
    """`[texts, d]`: the state that the head reads at each text's last token."""
    if geometry.basis.source != "from_model" or geometry.basis.site is None:
        raise InputError("This geometry does not know its model's readout site. Make it with from_model.")
    subject = as_subject(model)
    if subject.interface.tokenizer is None and geometry.vocabulary.tokenizer is not None:
        subject = Subject(subject.module, geometry.vocabulary.tokenizer)
    site = Site(geometry.basis.site, position="last")
    with opened(subject, texts) as session, progress.stage("Reading contexts"):
        if session.fingerprint != geometry.basis.weights:
            raise InputError("This geometry was made from a model with other weights. Make one from this model.")
        return session.capture([site])[site].double()


def leave_one_out(geometry: RepresentationGeometry, direction: ConceptDirection, seed: int = 0) -> LeaveOneOut:
    """Project each pair on the direction fitted without it, and random pairs of tokens on the whole direction."""
    whitened = geometry.whiten_measurement(direction.differences)
    if len(whitened) < 2:
        raise InputError("Leaving one pair out needs at least two. Add pairs.")
    own = (whitened * unit(whitened.sum(0) - whitened)).sum(1).numpy()
    scores = geometry.logits(direction.intervention / direction.whitened.norm(), bias=False).numpy()[
        list(geometry.token_ids)
    ]
    first, second = stream(seed, "random pairs").choice(scores, (2, RANDOM_PAIRS))
    random = second - first
    return LeaveOneOut(
        projections=own.tolist(),
        random_percentiles=np.percentile(random, np.linspace(0, 100, 101)).tolist(),
        above_random=float((own > np.percentile(random, 95)).mean()),
    )


def orthogonality(
    geometry: RepresentationGeometry, directions: Mapping[str, ConceptDirection], seed: int = 0
) -> Orthogonality:
    """Absolute cosines between directions: in the causal metric, the Euclidean one, and a random one."""
    raw = torch.stack([direction.measurement for direction in directions.values()])
    mixing = torch.from_numpy(abs(stream(seed, "random metric").normal(size=(geometry.d_model, geometry.d_model))))
    spaces = {"causal": geometry.whiten_measurement(raw), "Euclidean": raw, "random": raw @ mixing}
    cosines = {name: (unit(vectors) @ unit(vectors).T).abs().tolist() for name, vectors in spaces.items()}
    return Orthogonality(names=list(directions), cosines=cosines)


def measure_contexts(direction: ConceptDirection, low: Tensor, high: Tensor) -> Measurement:
    """Does the direction, as a probe, tell two sets of readout states apart?"""
    scores = [(states.double() @ direction.measurement / direction.whitened.norm()).tolist() for states in (low, high)]
    auc = roc_auc_score([0] * len(low) + [1] * len(high), scores[0] + scores[1])
    return Measurement(low=scores[0], high=scores[1], auc=auc)


def intervene(
    geometry: RepresentationGeometry,
    direction: ConceptDirection,
    states: Tensor,
    contrasts: Sequence[tuple[Token, Token]],
    doses: Sequence[float] = DOSES,
) -> Intervention:
    """Add the direction to readout states, at whitened lengths `doses`, and follow the log-odds of each `(lo, hi)`.

    The head is linear, so each contrast moves by the same amount for every state.
    """
    step = direction.intervention / direction.whitened.norm()
    read = [geometry.concept_direction([contrast]) for contrast in contrasts]
    edited = geometry.checked(states) + torch.tensor(doses, dtype=torch.float64)[:, None, None] * step
    return Intervention(
        doses=list(doses),
        changes={
            " → ".join(label.strip() for label in r.labels[0]): (np.array(doses) * float(r.measurement @ step)).tolist()
            for r in read
        },
        top_tokens=[
            [geometry.vocabulary.label(top, top) for top in row] for row in geometry.logits(edited).argmax(-1).tolist()
        ],
    )


def context_agreement(
    geometry: RepresentationGeometry, direction: ConceptDirection, low: Tensor, high: Tensor, seed: int = 0
) -> ContextAgreement:
    """Fit an intervention from contexts alone, as their mean difference, and compare it with the derived M⁻¹ g."""
    states, rng = geometry.checked(torch.cat([low, high])), stream(seed, "context agreement")
    if min(len(low), len(high)) < 2:
        raise InputError("Fitting from contexts needs at least two for each value. Add contexts.")
    weights = np.repeat([-1 / len(low), 1 / len(high)], [len(low), len(high)])
    fitted = torch.from_numpy(np.array([weights, *(rng.permutation(weights) for _ in range(SHUFFLES))])) @ states
    cosines = geometry.cosine(fitted, direction.intervention, space="intervention").numpy()
    return ContextAgreement(
        fitted=fitted[0].tolist(),
        cosine=cosines[0],
        euclidean_cosine=float(unit(fitted[0]) @ unit(direction.intervention)),
        shuffled_95th=float(np.percentile(abs(cosines[1:]), 95)),
    )
