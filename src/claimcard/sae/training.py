"""Training a small top-k autoencoder on captured states (Gao et al. 2024)."""

from typing import Any

import torch
from torch.nn.functional import normalize

from claimcard.core import progress
from claimcard.core.errors import InputError, at_least
from claimcard.core.stats import stream
from claimcard.geometry.targets import as_matrix
from claimcard.sae.autoencoder import Config, SparseAutoencoder, keep_largest

BATCH = 256
RATE = 0.05
REVIVE_EVERY = 200


def train_autoencoder(states: Any, features: int, k: int, *, steps: int = 2000, seed: int = 0) -> SparseAutoencoder:
    """Fit so many features to `states`, `[n, d]`, with `k` of them active in each state."""
    at_least(1, features=features, k=k, steps=steps)
    matrix, rng = torch.tensor(as_matrix(states)), stream(seed, "autoencoder")
    mean, width = matrix.mean(0), matrix.shape[1]
    if k > features or not (scale := (matrix - mean).square().sum(1).mean().sqrt()):
        raise InputError("k is larger than the number of features, or the states are all equal. Check both.")
    data = ((matrix - mean) / scale).float()
    decoder = normalize(torch.tensor(rng.normal(size=(features, width)), dtype=torch.float32)).requires_grad_()
    encoder = decoder.detach().T.clone().requires_grad_()
    bias, centre = torch.zeros(features, requires_grad=True), torch.zeros(width, requires_grad=True)
    optimiser = torch.optim.Adam([encoder, decoder, bias, centre], RATE / width**0.5)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min(1, 3 * (1 - step / steps)))
    fired = torch.zeros(features, dtype=torch.bool)
    with torch.enable_grad(), progress.stage("Training the autoencoder"):
        for step in range(1, steps + 1):
            batch = data[rng.integers(len(data), size=BATCH)] - centre
            active = keep_largest(batch @ encoder + bias, k)
            error = batch - active @ normalize(decoder)
            optimiser.zero_grad()
            error.square().sum(1).mean().backward()
            optimiser.step()
            schedule.step()
            fired |= (active > 0).any(0)
            if step % REVIVE_EVERY == 0 and step < 0.7 * steps:
                # A feature that never fires gets no gradient, so it starts again on one of the largest errors.
                dead = (~fired).nonzero()[:BATCH, 0]
                fresh = normalize(error.detach()[error.norm(dim=1).topk(len(dead)).indices])
                decoder.data[dead], encoder.data[:, dead], bias.data[dead] = fresh, fresh.T, 0
                fired[:] = False
            progress.advance(step / steps)
    tensors = {"W_enc": encoder, "W_dec": normalize(decoder), "b_enc": bias * scale, "b_dec": centre * scale + mean}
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
