"""Writes this folder's autoencoders, and what they give on some states, with the sae-lens package (6.57)."""

from pathlib import Path

import sae_lens
import torch
from safetensors.torch import save_file

VARIANTS = {
    "standard": ("Standard", {}),
    "unshifted": ("Standard", {"apply_b_dec_to_input": False}),
    "constant_norm": ("Standard", {"normalize_activations": "constant_norm_rescale"}),
    "layer_norm": ("TopK", {"k": 3, "normalize_activations": "layer_norm"}),
    "topk": ("TopK", {"k": 3}),
    "rescaled": ("TopK", {"k": 3, "rescale_acts_by_decoder_norm": True}),
    "jumprelu": ("JumpReLU", {}),
    "gated": ("Gated", {}),
}

torch.manual_seed(0)
for name, (kind, settings) in VARIANTS.items():
    sae = getattr(sae_lens, f"{kind}SAE")(getattr(sae_lens, f"{kind}SAEConfig")(d_in=6, d_sae=10, **settings))
    folder, states = Path(__file__).parent / name, 2 * torch.randn(16, 6)
    with torch.no_grad():
        for weight in sae.parameters():
            weight.normal_(0, 0.5)
        sae.save_model(folder)
        expected = {"states": states, "features": sae.encode(states), "reconstruction": sae(states)}
    save_file(expected, folder / "expected.safetensors")
