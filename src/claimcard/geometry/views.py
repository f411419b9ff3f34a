"""Pictures and figures of each layer's states, each beside its control."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE, trustworthiness

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices
from claimcard.core.errors import InputError, extra, listing
from claimcard.core.stats import split_groups, stream
from claimcard.data.columns import Column
from claimcard.data.examples import Examples
from claimcard.data.limits import MOST_VALUES
from claimcard.geometry.capacity import class_manifolds
from claimcard.geometry.dimension import intrinsic_dimension
from claimcard.geometry.fits import Fitter
from claimcard.geometry.neighbours import NEIGHBOURS, nearest, purity
from claimcard.geometry.planes import along
from claimcard.geometry.probes import probe
from claimcard.geometry.records import Arrows, Layer, Projection, View
from claimcard.geometry.targets import Targets, sampled, varying

FEWEST_ROWS, MOST_DRAWN, MOST_MEASURED, MOST_ARROWS, MOST_PICTURED = 12, 600, 5000, 60, 6
Found = TypeVar("Found")


def _pca(states: Floats, seed: int) -> Floats:
    return PCA(2, random_state=seed).fit_transform(np.pad(states, ((0, 0), (0, 1))))


def _tsne(states: Floats, seed: int) -> Floats:
    start = _pca(states, seed) + stream(seed, "start").normal(0, 1e-6, (len(states), 2))
    return TSNE(
        perplexity=min(30, (len(states) - 1) / 3), init=1e-4 * start / start[:, 0].std(), random_state=seed
    ).fit_transform(np.pad(states, ((0, 0), (0, 1))))


def _umap(states: Floats, seed: int) -> Floats:
    with warnings.catch_warnings(action="ignore"):  # It warns on import, and of every seeded run.
        reducer = extra("umap", "umap").UMAP(min(15, len(states) - 1), init=_pca(states, seed), random_state=seed)
        return reducer.fit_transform(states)


METHODS: dict[str, Callable[[Floats, int], Floats]] = {"pca": _pca, "tsne": _tsne, "umap": _umap}


def method_names(methods: Sequence[str]) -> list[str]:
    """Checked now, before any long work."""
    names = [name.lower().replace("-", "") for name in ([methods] if isinstance(methods, str) else methods)]
    if unknown := [name for name in names if name not in METHODS]:
        raise InputError(f"Unknown projection {unknown[0]!r}. Use one of {listing(METHODS)}.")
    if "umap" in names:
        extra("umap", "umap")
    return list(dict.fromkeys(names))


def projection(states: Floats, targets: Targets, method: str, seed: int) -> Projection:
    states, rng = varying(states), stream(seed, "shuffled picture")
    points = METHODS[method](states, seed % 2**32).astype(float)
    seen, full = (nearest(part, group=targets.group) for part in (points, states))
    return Projection(
        method=method,
        points=points.round(4).tolist(),
        trustworthiness=trustworthiness(states, points, n_neighbors=min(NEIGHBOURS, (len(states) - 1) // 2)),
        purity=purity(seen, targets.categories),
        full_purity=purity(full, targets.categories),
        shuffled_purity=float(np.mean([purity(seen, targets.shuffled(rng).categories) for _ in range(19)])),
    )


def view_of(
    source: str, layers: Mapping[str, Floats], examples: Examples, targets: Targets, methods: Sequence[str], seed: int
) -> View:
    """Every layer gets its figures and a PCA. The slower projections are made for a few, evenly spaced."""
    if len(examples) < FEWEST_ROWS:
        raise InputError(f"A view needs {FEWEST_ROWS} examples, and has {len(examples)}. Add more.")
    (measured, notes), drawn = sampled(len(examples), MOST_MEASURED, seed), sampled(len(examples), MOST_DRAWN, seed)[0]
    notes = [
        *examples.notes,
        *notes,
        *([f"The pictures show {len(drawn)} examples."] if len(drawn) < len(examples) else []),
    ]
    labels = examples.label if examples.label and 1 < len(examples.label.values) <= MOST_VALUES else None
    pictured, found = np.linspace(0, len(layers) - 1, MOST_PICTURED).round(), []

    def possible(name: str, measure: Callable[..., Found], *arguments: object) -> Found | None:
        try:
            return measure(*arguments)
        except InputError as error:
            notes.append(f"At {name}: {error}")
            return None

    with progress.stage("Measuring layers"):
        for index, (name, every) in enumerate(layers.items()):
            states, classes = every[measured], (labels.codes if labels else targets.categories)[measured]
            made = [m for m in methods if m == "pca" or index in pictured]
            pictures = [possible(name, projection, every[drawn], targets.take(drawn), method, seed) for method in made]
            manifolds = possible(name, partial(class_manifolds, seed=seed), states, classes)
            found.append(
                Layer(
                    name=name,
                    concept=probe(states, targets.take(measured), seed),
                    label=probe(states, Targets.of(labels, None, targets.group).take(measured), seed)
                    if labels
                    else None,
                    dimension=possible(name, intrinsic_dimension, states),
                    participation=possible(name, intrinsic_dimension, states, "participation"),
                    capacity=manifolds["capacity"] if manifolds else None,
                    projections=list(filter(None, pictures)),
                )
            )
            progress.advance(len(found) / len(layers))
    best, pair = max(reversed(found), key=lambda layer: round(layer.concept.auc, 2)).name, examples.pair
    values = np.array([str(value) for value in examples.concept.values])[examples.concept.codes]
    values = np.array(["lower half", "upper half"])[targets.categories] if examples.numeric else values
    return View(
        source=source,
        concept=examples.concept.name,
        examples=len(examples),
        rows=drawn.tolist(),
        values=values[drawn].tolist(),
        labels=list(map(str, labels.cells(drawn))) if labels else None,
        layers=found,
        arrows=_arrows(best, layers[best], pair, examples.concept.codes, values, targets, seed) if pair else None,
        notes=list(dict.fromkeys(notes)),
    )


def _arrows(
    name: str, states: Floats, pair: Column, order: Indices, values: Any, targets: Targets, seed: int
) -> Arrows | None:
    """The mean shift is fitted on half of the groups, and the arrows are pairs of the other half."""
    held_out = split_groups(targets.group, 2, stream(seed, "arrows"), targets.cells) == 1
    fitting = targets.take(np.flatnonzero(~held_out))
    candidate = Fitter(states[~held_out], fitting.label).fit("mean_shift", fitting.values)
    members = [np.flatnonzero(pair.codes == code) for code in np.unique(pair.codes[held_out])[:MOST_ARROWS]]
    rows = np.array([own[np.argsort(order[own])][[0, -1]] for own in members]).ravel()
    return (
        Arrows(layer=name, points=along(candidate, states[rows]).tolist(), values=values[rows].tolist())
        if candidate.rank
        else None
    )
