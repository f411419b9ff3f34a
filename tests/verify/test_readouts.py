"""The readouts of pretrained models."""

import subprocess
import sys

import pytest
import torch

import claimcard as cc

pytestmark = pytest.mark.verify


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_the_post_norm_state_reproduces_the_logits(name):
    subject, texts = cc.Subject.load(name), ["Long live the", "The keys to the cabinet"]
    geometry = cc.RepresentationGeometry.from_model(subject.module, subject.tokenizer)
    expected = torch.cat(
        [subject.module(**subject.tokenizer(text, return_tensors="pt")).logits[:, -1] for text in texts]
    )
    error = (geometry.logits(cc.readout_states(geometry, subject, texts)) - expected).abs().max()
    assert error < 1e-5 * expected.abs().max()
    assert geometry.fit.tokens == len(subject.tokenizer)


def test_a_large_unembedding_fits_in_little_more_than_its_snapshot():
    script = (
        "import resource, torch, claimcard as cc; fit = cc.RepresentationGeometry; weights = torch.randn(2304, 256000);"
        "peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024; before = peak();"
        "fit(weights); print(peak() - before - weights.nbytes)"
    )
    extra = int(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)
    print(f"{extra / 1e6:.0f} MB beyond the source and its snapshot")
    assert extra < 1e9
