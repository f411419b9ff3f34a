"""Ranking a sparse autoencoder's features by the effect of patching them, and by how well they predict the concept."""

import numpy as np
import torch
from torch import Tensor, nn

from claimcard.core.arrays import Floats
from claimcard.core.errors import InputError, check_at_least
from claimcard.core.site import Site
from claimcard.data.examples import Examples
from claimcard.evidence.comparisons import Swaps
from claimcard.mechanism.interventions import concept_edit
from claimcard.mechanism.patching.contrast import main_contrast
from claimcard.mechanism.patching.metrics import MetricChoice, check_metric
from claimcard.mechanism.sae.autoencoder import SparseAutoencoder, provenance_of
from claimcard.mechanism.sae.result import Feature, FeatureRanking
from claimcard.mechanism.states import split_in_half
from claimcard.model.subject import Subject, as_subject
from claimcard.network.edits import Add

MAX_PAIRS = 256


def rank_features(
    model: nn.Module | Subject,
    examples: Examples,
    site: Site | str,
    autoencoder: SparseAutoencoder,
    *,
    metric: MetricChoice = "logit_diff",
    top: int = 16,
    seed: int = 0,
) -> FeatureRanking:
    """Rank an autoencoder's features by the effect of patching them.

    One half of the groups shortlists the `top` features that best predict the concept, and the `top` that change most
    with it. The other half measures each feature's AUC, and the effect of setting it to its value in the partner input.

    Args:
        model: A module or a `Subject`.
        examples: Paired examples.
        site: A single token position at the site that the autoencoder was trained on. If its folder names a hook, any
            other site is rejected.
        autoencoder: The autoencoder whose features are ranked.
        metric: As in `scan`.
        top: The number of features in each of the two shortlists.
        seed: Seeds the split into halves, and the sample of pairs in each.

    Returns:
        The shortlisted features, in descending order of effect.

    Raises:
        InputError: If there are no pairs, or the site is not the one that the autoencoder was trained on.

    Examples:
        >>> states = cc.Subject(model).capture(examples, ["1"])["1"]
        >>> autoencoder = cc.train_autoencoder(states, features=32, k=4, steps=20)
        >>> ranking = cc.rank_features(model, examples, "1", autoencoder, top=2)
        >>> 2 <= len(ranking.features) <= 4
        True
    """
    from sklearn.metrics import roc_auc_score  # Slow to import.

    check_at_least(1, top=top)
    check_metric(metric)
    site = Site.parse(site)
    with main_contrast(as_subject(model), examples, [site], seed) as (runner, contrast):
        observed = contrast.observed
        if observed.model.at(site).is_sequence and site.position in (None, "all"):
            raise InputError(f"An autoencoder encodes one token at a time. Name a position, as in '{site.path}@last'.")
        provenance_of(autoencoder).check(observed.model, site)
        split = split_in_half(observed, seed)
        states = torch.from_numpy(observed.states(site))
        shortlisting = contrast.sample(MAX_PAIRS, np.isin(observed.swaps.rows, split.fit))
        held_out = contrast.sample(MAX_PAIRS, np.isin(observed.swaps.rows, split.held_out))

        chosen = _shortlist(autoencoder, states[shortlisting.rows], top)
        edits = [concept_edit(observed, site, held_out), *_feature_patches(autoencoder, site, states, held_out, chosen)]
        measurer = contrast.measure(runner, held_out, metric)
        site_effect, *effects = measurer.cells(edits)

        activations = autoencoder.encode(states[held_out.rows]).numpy()  # [swaps, features]
        features = []
        for index, effect in zip(chosen, effects, strict=True):
            auc = roc_auc_score(held_out.forward, activations[:, index])
            active = (activations[:, index] > 0).mean()
            features.append(Feature(index=index, auc=max(auc, 1 - auc), active=active, effect=effect))
        return FeatureRanking(
            **measurer.heading(),
            site=str(site),
            site_effect=site_effect,
            unexplained=_unexplained_variance(autoencoder, states[held_out.rows]),
            features=sorted(features, key=lambda feature: -feature.effect.r),
        )


def _shortlist(autoencoder: SparseAutoencoder, states: Tensor, top: int) -> list[int]:
    """Return the features that best predict the concept or change most with it. Partners are adjacent in `states`."""
    activations = autoencoder.encode(states).numpy()  # [2 × pairs, features]
    steps = activations[1::2] - activations[::2]
    separation = abs(steps.mean(0)) / np.maximum(activations.std(0), 1e-30)
    # A feature's contribution is its change in activation times the norm of its decoder direction.
    contribution = np.linalg.norm(steps, axis=0) * autoencoder.directions.norm(dim=1).numpy()
    return sorted(_top_indices(separation, top) | _top_indices(contribution, top))


def _top_indices(scores: Floats, top: int) -> set[int]:
    return {int(index) for index in np.argsort(-scores)[:top] if scores[index] > 0}


def _feature_patches(
    autoencoder: SparseAutoencoder, site: Site, states: Tensor, swaps: Swaps, features: list[int]
) -> list[Add]:
    """For each feature, build the edit that sets it to the partner's value and changes nothing else."""
    original = states[swaps.rows]
    partners = autoencoder.encode(states[swaps.towards])
    return [Add(site, autoencoder.edit(original, {index: partners[:, index]}) - original) for index in features]


def _unexplained_variance(autoencoder: SparseAutoencoder, states: Tensor) -> float:
    """Return the fraction of the activations' variance that the autoencoder does not reconstruct."""
    error = float((states - autoencoder.reconstruct(states)).square().sum())
    variance = float(provenance_of(autoencoder).as_trained(states - states.mean(0)).square().sum())
    return error / (variance or 1)
