"""Compare the values and running times of CKA, manifold capacity and TwoNN with those of other packages."""

import tracemalloc

import ckatorch
import cvxopt
import numpy as np
import repsim
import skdim
import torch
from workloads import timed

import claimcard as cc
from claimcard.research.geometry.manifolds import manifold_coordinates, project_onto_cone

LAYERS, ROWS, WIDTH = 13, 2000, 768


def layer_map(rng):
    shared = rng.normal(size=(ROWS, WIDTH))
    first, second = (
        {str(depth): (shared + depth / 4 * rng.normal(size=shared.shape)).astype(np.float32) for depth in range(LAYERS)}
        for _ in range(2)
    )
    # Warm up the lazy imports, since those of the other packages are not timed either.
    cc.compare(shared[:10], shared[:10])
    ours, found = timed(lambda: cc.compare(first, second, permutations=0))
    with_baseline = timed(lambda: cc.compare(first, second))[0]
    print(f"A {LAYERS} x {LAYERS} CKA map: {ours:.1f} s, or {with_baseline:.1f} s with three permutations")

    def by_ckatorch():
        rows, columns = ([torch.from_numpy(states) for states in side.values()] for side in (first, second))
        return [[float(ckatorch.cka_base(x, y, unbiased=True)) for y in columns] for x in rows]

    def by_repsim():
        """repsim compares all pairs of layers. This is its fastest estimator, not the usual unbiased one."""
        return repsim.cka([*first.values(), *second.values()], "linear", "song")[:LAYERS, LAYERS:]

    for name, peer in (("ckatorch", by_ckatorch), ("repsim", by_repsim)):
        seconds, values = timed(peer)
        gap = abs(np.subtract(values, found.values)).max()
        print(f"  {name}: {seconds:.1f} s, {seconds / ours:.1f} times as long; values differ by {gap:.0e}")


def streamed_cka(rng):
    x, y = rng.standard_normal((2, 100_000, WIDTH), dtype=np.float32)
    tracemalloc.start()
    cc.cka(x, y)
    print(f"Linear CKA of 100,000 x {WIDTH} states: {tracemalloc.get_traced_memory()[1] / 2**20:.0f} MB more")
    tracemalloc.stop()


def capacity(rng):
    manifolds = [manifold_coordinates(rng.normal(size=(50, WIDTH))) for _ in range(10)]
    draws = rng.normal(size=(200, manifolds[0].shape[1]))

    def by_solver(points):
        unit, limits = cvxopt.matrix(np.eye(points.shape[1])), (cvxopt.matrix(points), cvxopt.matrix(0.0, (50, 1)))
        options = {"show_progress": False}
        nearest = [cvxopt.solvers.qp(unit, cvxopt.matrix(-draw), *limits, options=options)["x"] for draw in draws]
        return draws - np.array(nearest)[..., 0]

    ours, found = timed(lambda: [project_onto_cone(points, draws) for points in manifolds])
    theirs, expected = timed(lambda: list(map(by_solver, manifolds)))
    gap = abs(np.square(found).sum() / np.square(expected).sum() - 1)
    print(f"Capacity: {ours:.2f} s; cvxopt takes {theirs / ours:.0f} times as long, and differs by {gap:.0e} of it")


def twonn(rng):
    for dimension in (2, 5, 8):
        points = rng.normal(size=(5000, dimension + 1))
        points /= np.linalg.norm(points, axis=1, keepdims=True)
        bent = np.sin(points @ rng.normal(size=(dimension + 1, 200)) + rng.uniform(0, 7, 200))
        theirs = skdim.id.TwoNN().fit(bent).dimension_
        print(f"TwoNN on a {dimension}-sphere: {cc.intrinsic_dimension(bent):.3f}; scikit-dimension {theirs:.3f}")


if __name__ == "__main__":
    for measure in (twonn, capacity, streamed_cka, layer_map):
        measure(np.random.default_rng(0))
