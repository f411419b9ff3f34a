"""Features ranked by how well they tell the concept, beside what patching them does."""

import numpy as np
import torch
from torch import nn

from claimcard.core.edits import Add
from claimcard.core.errors import InputError, at_least
from claimcard.core.site import Site
from claimcard.data.examples import Examples
from claimcard.measure.interventions import concept_edit
from claimcard.measure.split import split_in_half
from claimcard.models.subject import Subject, as_subject
from claimcard.patching.contrast import main_contrast, measure_cells
from claimcard.patching.records import Feature, FeatureRanking
from claimcard.sae.autoencoder import SparseAutoencoder, provenance_of

MOST_PAIRS = 256


def rank_features(
    model: nn.Module | Subject,
    examples: Examples,
    site: Site | str,
    autoencoder: SparseAutoencoder,
    *,
    top: int = 16,
    seed: int = 0,
) -> FeatureRanking:
    """On one half of the groups, shortlist the `top` features that best tell the concept and the `top` that it moves
    most. On the other half, measure each one's AUC, and the effect of giving it its partner's value.

    Args:
        model: A module or a `Subject`.
        examples: Paired examples.
        site: One token's state, at the place where the autoencoder was trained. If its folder names a hook, any other
            place is refused.
        autoencoder: Whose features are ranked.
        top: How many features each of the two shortlists holds.
        seed: Chooses the halves, and the pairs among them.
    """
    from sklearn.metrics import roc_auc_score  # Slow to import.

    at_least(1, top=top)
    site = Site.parse(site)
    with main_contrast(as_subject(model), examples, [site], seed) as (runner, contrast):
        observed = contrast.observed
        if observed.model.at(site).is_sequence and site.position in (None, "all"):
            raise InputError(f"An autoencoder reads one token's state. Name a position, as in '{site.path}@last'.")
        provenance = provenance_of(autoencoder)
        provenance.check(observed.model, site)
        split, states = split_in_half(observed, seed), torch.from_numpy(observed.states(site))
        fitting, swaps = (
            contrast.sample(MOST_PAIRS, np.isin(observed.swaps.rows, rows)) for rows in (split.fit, split.held_out)
        )
        seen, held_out = (autoencoder.encode(states[part.rows]).numpy() for part in (fitting, swaps))
        # Each pair's two swaps are next to each other.
        steps, lengths = seen[1::2] - seen[::2], autoencoder.directions.norm(dim=1).numpy()
        merits = abs(steps.mean(0)) / np.maximum(seen.std(0), 1e-30), np.linalg.norm(steps, axis=0) * lengths
        chosen = sorted({int(index) for merit in merits for index in np.argsort(-merit)[:top] if merit[index] > 0})
        own, partners = states[swaps.rows], autoencoder.encode(states[swaps.towards])
        edits = [Add(site, autoencoder.edit(own, {index: partners[:, index]}) - own) for index in chosen]
        whole, *effects = measure_cells(runner, contrast, [concept_edit(observed, site, swaps), *edits], swaps)
        aucs = [roc_auc_score(swaps.forward, held_out[:, index]) for index in chosen]
        features = [
            Feature(index=index, auc=max(auc, 1 - auc), active=(held_out[:, index] > 0).mean(), effect=effect)
            for index, auc, effect in zip(chosen, aucs, effects, strict=True)
        ]
        error = float((own - autoencoder.reconstruct(own)).square().sum())
        spread = float(provenance.as_trained(own - own.mean(0)).square().sum())
        return FeatureRanking(
            **contrast.heading(swaps),
            site=str(site),
            site_effect=whole,
            unexplained=error / (spread or 1),
            features=sorted(features, key=lambda feature: -feature.effect.r),
        )
