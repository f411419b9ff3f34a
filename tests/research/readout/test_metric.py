import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, strategies as st
from torch.testing import assert_close

import claimcard as cc

EXACT = {"atol": 1e-8, "rtol": 0}
SPACES = ["measurement", "intervention"]


def unembedding(seed=0, width=6, size=50):
    rng = np.random.default_rng(seed)
    return torch.from_numpy(rng.normal(size=(width, width)) @ rng.normal(size=(width, size)) + 3)


def euclidean(width=3):
    """A geometry whose metric is the identity."""
    return cc.RepresentationGeometry(width**0.5 * torch.cat([torch.eye(width), -torch.eye(width)], 1).double())


@given(st.integers(0, 99), st.sampled_from([None, 0.3]))
def test_whitening_gives_the_identity_keeps_the_pairing_and_inverts(seed, ridge):
    weights = unembedding(seed)
    geometry = cc.RepresentationGeometry(weights, ridge=ridge)
    metric = torch.from_numpy(np.cov(weights, bias=True) + (ridge or 0) * np.eye(6))
    assert_close(geometry.whiten_measurement(geometry.whiten_measurement(metric).T), torch.eye(6).double(), **EXACT)
    h, g = torch.randn(2, 4, 1, 6, dtype=torch.float64)
    assert_close((geometry.whiten_intervention(h) * geometry.whiten_measurement(g)).sum(-1), (h * g).sum(-1), **EXACT)
    assert_close(geometry.unwhiten_measurement(geometry.whiten_measurement(g)), g, **EXACT)
    assert_close(geometry.unwhiten_intervention(geometry.whiten_intervention(h)), h, **EXACT)
    assert_close(geometry.inner_product(g, h[:, 0], space="measurement"), g[:, 0] @ metric.inverse() @ h[:, 0].T)
    assert_close(geometry.inner_product(g, h[:, 0], space="intervention"), g[:, 0] @ metric @ h[:, 0].T)


@given(st.integers(0, 99))
def test_cosines_do_not_depend_on_the_basis(seed):
    rng, weights = np.random.default_rng(seed), unembedding(seed)
    left, right = (np.linalg.qr(rng.normal(size=(6, 6)))[0] for _ in range(2))
    mapping = torch.from_numpy(left * np.geomspace(1, 100, 6) @ right)
    plain, mapped = cc.RepresentationGeometry(weights), cc.RepresentationGeometry(mapping @ weights + 5)
    a, b = torch.from_numpy(rng.normal(size=(2, 5, 6)))
    for space, move in zip(SPACES, (mapping.T, mapping.inverse()), strict=True):
        assert_close(mapped.cosine(a @ move, b @ move, space=space), plain.cosine(a, b, space=space), atol=1e-6, rtol=0)


def test_chunks_storage_types_and_populations(monkeypatch):
    monkeypatch.setattr("claimcard.research.readout.metric.CHUNK_BYTES", 7 * 48)
    weights = unembedding().bfloat16()
    geometry = cc.RepresentationGeometry(weights, token_ids=range(5, 40))
    assert_close(geometry.covariance, weights[:, 5:40].double().cov(correction=0), **EXACT)
    fit = geometry.fit
    assert (fit.population, fit.tokens, fit.storage_dtype, fit.compute_dtype, fit.rank) == (
        "given",
        35,
        "bfloat16",
        "float64",
        6,
    )
    assert fit.condition_number == pytest.approx(np.linalg.cond(geometry.covariance))


def test_a_singular_fit_raises_unless_a_ridge_is_given():
    thin, flat = unembedding(size=4), unembedding() * torch.tensor([1, 1, 1, 1, 1, 1e-7])[:, None]
    for weights in (thin, flat, torch.ones(3, 9)):
        with pytest.raises(cc.InputError, match=r"singular.*ridge"):
            cc.RepresentationGeometry(weights)
    assert cc.RepresentationGeometry(thin, ridge=1e-3).fit.rank == 3


def test_gradients_reach_the_vectors_and_not_the_weights():
    weights, vectors = unembedding().requires_grad_(), torch.randn(2, 6, dtype=torch.float64, requires_grad=True)
    geometry = cc.RepresentationGeometry(weights)
    assert torch.autograd.gradcheck(lambda v: geometry.cosine(v[0], v[1], space="intervention"), vectors)
    geometry.whiten_measurement(vectors).sum().backward()
    assert (weights.grad, vectors.grad.shape) == (None, (2, 6))


def test_cosines_of_extreme_vectors():
    geometry, vector = euclidean(), torch.tensor([1.0, 1, 0], dtype=torch.float64)
    assert float(
        geometry.cosine(1e-300 * vector, 1e300 * vector * torch.tensor([1, 0, 0]), space="measurement")
    ) == pytest.approx(0.5**0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.cosine(torch.zeros(6), torch.ones(6), space="measurement"), "zero vector"),
        (lambda g: g.whiten_measurement(torch.ones(5)), r"\[..., 6\]"),
        (lambda g: g.whiten_intervention(torch.full((6,), torch.nan)), "NaN"),
        (lambda g: g.inner_product(torch.ones(2, 6), torch.ones(3, 6), space="measurement"), "broadcast"),
        (lambda g: g.cosine(torch.ones(6), torch.ones(6), space="both"), "Unknown space"),
        (lambda g: cc.RepresentationGeometry(unembedding(), ridge=-1), "ridge"),
        (lambda g: cc.RepresentationGeometry(unembedding() / 0), "NaN or infinite"),
        (lambda g: cc.RepresentationGeometry(unembedding().to(torch.int8)), "floating-point weights"),
        (lambda g: g.concept_direction([]), "no pairs"),
        (lambda g: g.concept_direction([(1, 1)]), "same token twice"),
        (lambda g: g.concept_direction([(1, 2), (1, 2)]), "is a duplicate"),
        (lambda g: g.concept_direction([(1, 2), (2, 1)]), "reversed duplicate"),
        (lambda g: g.concept_direction([(1, 50)]), "not a token"),
        (lambda g: g.concept_direction([(-1, 2)]), "not a token"),
        (lambda g: g.concept_direction([(True, 2)]), "not a token"),
        (lambda g: g.concept_direction([(1.0, 2)]), "not a token"),
        (lambda g: g.concept_direction([(1, 2, 3)]), "not a pair"),
        (lambda g: g.concept_direction([("a", 2)]), "no tokenizer"),
        (lambda g: g.concept_direction([(1, 2), (2, 3), (3, 1)]), "cancel"),
        (lambda g: g.categorical(torch.eye(6).double() * 1e200, "measurement"), "too far apart"),
        (lambda g: g.categorical(torch.eye(6).double() * 1e-200, "measurement"), "too close together"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(cc.InputError, match=message):
        call(cc.RepresentationGeometry(unembedding()))


def test_zero_and_non_finite_pairs_are_rejected():
    weights = unembedding()
    weights[:, 1], weights[:, 49] = weights[:, 0], torch.inf
    geometry = cc.RepresentationGeometry(weights, token_ids=range(49))
    kept, dropped = geometry.usable_pairs([(0, 1), (2, 49), (2, 3)])
    assert (kept, ["zero or not finite" in reason for _, reason in dropped]) == ([(2, 3)], [True, True])


def test_a_concept_direction_is_the_plain_mean_of_differences():
    weights = unembedding()
    direction = cc.RepresentationGeometry(weights).concept_direction([(0, 1), (np.int64(4), torch.tensor(2))])
    differences, inverse = (weights[:, [1, 2]] - weights[:, [0, 4]]).T, weights.cov(correction=0).inverse()
    half = (differences[0] - differences[1]) / 2
    assert_close((direction.differences, direction.measurement), (differences, differences.mean(0)))
    assert_close(direction.intervention, inverse @ differences.mean(0))
    assert direction.dispersion == pytest.approx(float(half @ inverse @ half) ** 0.5)
    assert (direction.token_ids, direction.intervention_kind) == (((0, 1), (4, 2)), "algebraic")
    assert cc.RepresentationGeometry(weights).concept_direction([(0, 1)]).dispersion == 0


def test_strings_are_exactly_one_known_token_and_spare_rows_stay_out():
    tokenizer = tiny.tokenizer("[CLS] $A [SEP]")
    geometry = cc.RepresentationGeometry(unembedding(), tokenizer=tokenizer)
    good, bad = tokenizer.convert_tokens_to_ids(["good", "bad"])
    direction = geometry.concept_direction([("bad", good)])
    assert (direction.token_ids, direction.labels, geometry.token_ids) == (
        ((bad, good),),
        (("bad", "good"),),
        tuple(range(tiny.VOCABULARY)),
    )
    dropped = geometry.usable_pairs([("very good", "bad"), ("fine", "bad"), ("", "bad"), (49, "bad")]).dropped
    for (_, reason), cause in zip(
        dropped, ("2 tokens", "not in the vocabulary", "0 tokens", "unused row"), strict=True
    ):
        assert cause in reason


@pytest.mark.parametrize(
    ("vertices", "rank", "simplex", "regular"),
    [
        (torch.eye(3), 2, True, True),
        (torch.eye(3).double() + 1e9, 2, True, True),
        (1e-100 * torch.eye(3).double(), 2, True, True),
        ([[0, 0, 0], [3, 0, 0], [0, 4, 0]], 2, True, False),
        ([[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]], 2, False, False),
        ([[0.1, 0.2, 0.3], [0.2, 0.4, 0.6], [0.3, 0.6, 0.9]], 1, False, False),
        ([[1, 2, 3], [1, 2, 3], [0, 0, 1]], 1, False, False),
        ([[1, 2, 3], [1, 2, 3]], 0, False, False),
    ],
)
@pytest.mark.parametrize("space", SPACES)
def test_shapes_of_categories(vertices, rank, simplex, regular, space):
    shape = euclidean().categorical(vertices, space=space)
    assert (shape.affine_rank, shape.is_simplex, shape.is_regular_simplex) == (rank, simplex, regular)
    assert torch.equal(shape.angles.isnan(), ~shape.valid)


def test_a_regular_simplex_has_the_analytic_angles_in_its_own_space():
    geometry = cc.RepresentationGeometry(unembedding())
    vertices = geometry.unwhiten_measurement(torch.eye(6)[:4])
    shape = geometry.categorical(vertices, "measurement")
    assert_close(shape.cosines, (torch.eye(4).double() * 4 - 1) / 3)
    assert_close(shape.distances, 2**0.5 * (1 - torch.eye(4).double()))
    assert (shape.is_regular_simplex, geometry.categorical(vertices, "intervention").is_regular_simplex) == (
        True,
        False,
    )
    assert euclidean().categorical([[0, 0, 0], [1, 0, 0], [2, 0, 0]], "measurement").valid.diagonal().tolist() == [
        True,
        False,
        True,
    ]
