"""Training a small top-k autoencoder on captured activations (Gao et al. 2024)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from claimcard.core import progress
from claimcard.core.errors import InputError, check_at_least
from claimcard.core.stats import stream
from claimcard.evidence.targets import as_matrix
from claimcard.mechanism.sae.autoencoder import Config, SparseAutoencoder, keep_largest

BATCH_SIZE = 256
LEARNING_RATE = 0.05
RESAMPLE_INTERVAL = 200


def train_autoencoder(states: Any, features: int, k: int, *, steps: int = 2000, seed: int = 0) -> SparseAutoencoder:
    """Fit a top-k sparse autoencoder to captured activations.

    Args:
        states: The activations, `[n, d]`.
        features: The size of the dictionary.
        k: The number of active features per row.
        steps: The number of Adam steps, each on a batch of 256 rows.
        seed: Seeds the initial weights and the batches.

    Returns:
        The autoencoder, which accepts activations on their original scale.

    Raises:
        InputError: If `k` exceeds `features`, or the activations are all equal or not finite.

    Examples:
        >>> cc.train_autoencoder(inputs, features=8, k=2, steps=20).directions.shape
        torch.Size([8, 4])
    """
    check_at_least(1, features=features, k=k, steps=steps)
    matrix = torch.tensor(as_matrix(states))
    rng = stream(seed, "autoencoder")
    width = matrix.shape[1]
    mean = matrix.mean(0)
    scale = (matrix - mean).square().sum(1).mean().sqrt()
    if k > features or not scale:
        raise InputError("k is larger than the number of features, or the activations are all equal. Check both.")

    # Train on activations of norm about 1, so that one learning rate suits every model, then rescale the biases.
    tensors = _train(((matrix - mean) / scale).float(), features, k, steps, rng)
    tensors["b_enc"] = tensors["b_enc"] * scale
    tensors["b_dec"] = tensors["b_dec"] * scale + mean
    config = Config(
        architecture="topk",
        d_in=width,
        d_sae=features,
        k=k,
        apply_b_dec_to_input=True,
        metadata={"sae_lens_version": "6.0.0"},
        dtype="float32",  # sae-lens cannot open a folder without it.
    )  # type: ignore[call-arg]
    return SparseAutoencoder(config, {name: tensor.detach().float() for name, tensor in tensors.items()})


def _train(data: Tensor, features: int, k: int, steps: int, rng: np.random.Generator) -> dict[str, Tensor]:
    """Train the weights, and return them under their sae-lens names."""
    width = data.shape[1]
    decoder = normalize(torch.tensor(rng.normal(size=(features, width)), dtype=torch.float32)).requires_grad_()
    encoder = decoder.detach().T.clone().requires_grad_()  # [d, features]
    bias = torch.zeros(features, requires_grad=True)
    centre = torch.zeros(width, requires_grad=True)
    optimiser = torch.optim.Adam([encoder, decoder, bias, centre], LEARNING_RATE / width**0.5)
    # The learning rate decays to zero over the last third of the steps.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(1, 3 * (1 - step / steps)))

    has_fired = torch.zeros(features, dtype=torch.bool)
    with torch.enable_grad(), progress.stage("Training the autoencoder"):
        for step in range(1, steps + 1):
            batch = data[rng.integers(len(data), size=BATCH_SIZE)] - centre
            active = keep_largest(batch @ encoder + bias, k)  # [batch, features]
            error = batch - active @ normalize(decoder)
            optimiser.zero_grad()
            error.square().sum(1).mean().backward()
            optimiser.step()
            schedule.step()

            has_fired |= (active > 0).any(0)
            if step % RESAMPLE_INTERVAL == 0 and step < 0.7 * steps:
                # A dead feature gets no gradient, so reinitialise it along one of the largest reconstruction errors.
                dead = (~has_fired).nonzero()[:BATCH_SIZE, 0]
                worst = error.norm(dim=1).topk(len(dead)).indices
                fresh = normalize(error.detach()[worst])
                decoder.data[dead] = fresh
                encoder.data[:, dead] = fresh.T
                bias.data[dead] = 0
                has_fired[:] = False
            progress.advance(step / steps)
    return {"W_enc": encoder, "W_dec": normalize(decoder), "b_enc": bias, "b_dec": centre}
