import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, strategies as st

import claimcard as cc


@given(st.integers(1, 5), st.integers(0, 99), st.sampled_from([1e-12, 1.0, 1e9]))
def test_orthogonal_projects_on_the_span_at_any_scale(rank, seed, scale):
    rng = np.random.default_rng(seed)
    basis, states = rng.normal(size=(7, rank)) * scale, rng.normal(size=(4, 7))
    expected = states - (basis @ np.linalg.lstsq(basis, states.T)[0]).T
    np.testing.assert_allclose(cc.Subspace.orthogonal(basis).erase(states), expected, atol=1e-9)


@pytest.mark.parametrize("basis", [torch.ones(4, 2), torch.zeros(4), torch.randn(2, 3), torch.tensor([1, torch.nan])])
def test_bad_bases_are_refused(basis):
    with pytest.raises(cc.InputError, match=r"dependent|NaN"):
        cc.Subspace.orthogonal(basis)


def test_matrices_that_are_no_projection_are_refused():
    with pytest.raises(cc.InputError, match=r"Subspace\.orthogonal"):
        cc.Subspace(2 * torch.eye(3)[:, :1], 2 * torch.eye(3)[:, :1])


def test_a_subspace_is_frozen_and_owns_its_tensors():
    read = torch.eye(3)[:, :1]
    subspace = cc.Subspace(read, read)
    read.zero_()
    assert subspace.read.sum() == 1
    with pytest.raises(AttributeError):
        subspace.read = read


def test_a_fitted_subspace_moves_only_by_transfer():
    subject, other = tiny.subject("gpt2"), tiny.subject("gpt2", seed=1)
    here, there = "transformer.h.0@last", "transformer.h.1@last"
    fitted = cc.fit_subspace(subject, tiny.taste_examples(20), here)
    with pytest.raises(cc.InputError, match="transfer"):
        cc.Erase(there, fitted)
    with pytest.raises(cc.InputError, match="other weights"):
        other.run(tiny.TEXTS, [cc.Erase(here, fitted)])
    moved, loose = other.run(tiny.TEXTS, [cc.Erase(there, s) for s in (fitted.transfer(there), fitted.transfer())])
    torch.testing.assert_close(moved, loose)


def test_a_saved_subspace_gives_the_same_logits_in_a_new_process(tmp_path):
    fitted = cc.fit_subspace(tiny.subject("gpt2"), tiny.taste_examples(20), "transformer.h.1@last", "leace")
    fitted.save(tmp_path / "s.safetensors")
    script = (
        f"import sys; sys.path.insert(0, {tiny.__file__.removesuffix('tiny.py')!r}); import tiny, claimcard as cc;"
        f"edit = cc.Erase('transformer.h.1@last', cc.Subspace.load({str(tmp_path / 's.safetensors')!r}));"
        "print(*tiny.subject('gpt2').run(tiny.TEXTS, [edit]).flatten().tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    expected = tiny.subject("gpt2").run(tiny.TEXTS, [cc.Erase("transformer.h.1@last", fitted)])
    assert list(map(float, printed.split())) == pytest.approx(expected.flatten().tolist(), abs=1e-5)


def test_a_file_that_is_no_subspace_is_refused(tmp_path):
    (tmp_path / "s").write_text("text")
    with pytest.raises(cc.InputError, match="subspace file that was written by save"):
        cc.Subspace.load(tmp_path / "s")
