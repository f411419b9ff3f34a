"""Per-layer statistics and two-dimensional projections of activations, with shuffled-label controls."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE, trustworthiness

from claimcard.core import progress
from claimcard.core.arrays import Floats, Indices
from claimcard.core.constants import MAX_DISTINCT_VALUES
from claimcard.core.errors import InputError, import_extra, listing
from claimcard.core.stats import split_groups, stream
from claimcard.data.columns import Column
from claimcard.data.examples import Examples
from claimcard.evidence.probes import probe
from claimcard.evidence.targets import Targets, normalise_states, subsample_with_note
from claimcard.mechanism.fits import Fitter, candidate_plane
from claimcard.research.geometry.arrangement import NEIGHBOURS, intrinsic_dimension, nearest_neighbours, purity
from claimcard.research.geometry.manifolds import class_manifolds
from claimcard.research.geometry.results import Arrows, Layer, Projection, View

MIN_ROWS = 12
MAX_PLOTTED_ROWS = 600
MAX_MEASURED_ROWS = 5000
MAX_ARROWS = 60
MAX_NONLINEAR_LAYERS = 6
T = TypeVar("T")


def _padded(states: Floats) -> Floats:
    """Append a column of zeros, so that activations with a single feature still have two components."""
    return np.pad(states, ((0, 0), (0, 1)))


def _pca(states: Floats, seed: int) -> Floats:
    return PCA(2, random_state=seed).fit_transform(_padded(states))


def _tsne(states: Floats, seed: int) -> Floats:
    # Jitter separates duplicates, and stops collinear points from staying on their line.
    start = _pca(states, seed) + stream(seed, "start").normal(0, 1e-6, (len(states), 2))
    perplexity = min(30, (len(states) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, init=1e-4 * start / start[:, 0].std(), random_state=seed)
    return tsne.fit_transform(_padded(states))


def _umap(states: Floats, seed: int) -> Floats:
    with warnings.catch_warnings(action="ignore"):  # UMAP warns on import and on every seeded run.
        reducer = import_extra("umap", "umap").UMAP(
            min(15, len(states) - 1), init=_pca(states, seed), random_state=seed
        )
        return reducer.fit_transform(states)


METHODS: dict[str, Callable[[Floats, int], Floats]] = {"pca": _pca, "tsne": _tsne, "umap": _umap}


def parse_methods(methods: Sequence[str]) -> list[str]:
    """Normalise and validate the projection names, so that mistakes are reported before any slow work."""
    if isinstance(methods, str):
        methods = [methods]
    names = [name.lower().replace("-", "") for name in methods]
    if unknown := [name for name in names if name not in METHODS]:
        raise InputError(f"Unknown projection {unknown[0]!r}. Use one of {listing(METHODS)}.")
    if "umap" in names:
        import_extra("umap", "umap")
    return list(dict.fromkeys(names))


def projection(states: Floats, targets: Targets, method: str, seed: int) -> Projection:
    states = normalise_states(states)
    rng = stream(seed, "shuffled picture")
    points = METHODS[method](states, seed % 2**32).astype(float)
    projected_neighbours = nearest_neighbours(points, group=targets.group)
    full_neighbours = nearest_neighbours(states, group=targets.group)
    return Projection(
        method=method,
        points=points.round(4).tolist(),
        trustworthiness=trustworthiness(states, points, n_neighbors=min(NEIGHBOURS, (len(states) - 1) // 2)),
        purity=purity(projected_neighbours, targets.categories),
        full_purity=purity(full_neighbours, targets.categories),
        shuffled_purity=float(
            np.mean([purity(projected_neighbours, targets.shuffled(rng).categories) for _ in range(19)])
        ),
    )


def build_view(
    source: str, layers: Mapping[str, Floats], examples: Examples, targets: Targets, methods: Sequence[str], seed: int
) -> View:
    """Compute statistics and PCA for every layer, and the slower projections for a few evenly spaced layers."""
    if len(examples) < MIN_ROWS:
        raise InputError(f"A view needs at least {MIN_ROWS} examples, but got {len(examples)}. Add more.")
    measured, sampling_notes = subsample_with_note(len(examples), MAX_MEASURED_ROWS, seed)
    plotted, _ = subsample_with_note(len(examples), MAX_PLOTTED_ROWS, seed)
    notes = [*examples.notes, *sampling_notes]
    if len(plotted) < len(examples):
        notes.append(f"The plots show {len(plotted)} examples.")
    labels = examples.label if examples.label and 1 < len(examples.label.values) <= MAX_DISTINCT_VALUES else None

    nonlinear_layers = np.linspace(0, len(layers) - 1, MAX_NONLINEAR_LAYERS).round()
    results = []
    with progress.stage("Measuring layers"):
        for index, (name, states) in enumerate(layers.items()):
            layer_methods = [method for method in methods if method == "pca" or index in nonlinear_layers]
            layer, skip_notes = _measure_layer(name, states, targets, labels, measured, plotted, layer_methods, seed)
            results.append(layer)
            notes += skip_notes
            progress.advance(len(results) / len(layers))

    values = _value_names(examples, targets)
    arrows = None
    if examples.pair:
        # Break ties in probe AUC in favour of the last layer.
        best = max(reversed(results), key=lambda layer: round(layer.concept.auc, 2)).name
        arrows = _arrows(best, layers[best], examples.pair, examples.concept.codes, values, targets, seed)
    return View(
        source=source,
        concept=examples.concept.name,
        examples=len(examples),
        rows=plotted.tolist(),
        values=values[plotted].tolist(),
        labels=list(map(str, labels.cells(plotted))) if labels else None,
        layers=results,
        arrows=arrows,
        notes=list(dict.fromkeys(notes)),
    )


def _measure_layer(
    name: str,
    states: Floats,
    targets: Targets,
    labels: Column | None,
    measured: Indices,
    plotted: Indices,
    methods: Sequence[str],
    seed: int,
) -> tuple[Layer, list[str]]:
    """Compute statistics on the rows `measured` and projections of the rows `plotted`, noting any that fail."""
    skip_notes = []

    def try_measure(measure: Callable[..., T], *arguments: object) -> T | None:
        try:
            return measure(*arguments)
        except InputError as error:
            skip_notes.append(f"At {name}: {error}")
            return None

    projections = [try_measure(projection, states[plotted], targets.take(plotted), method, seed) for method in methods]
    sample = states[measured]
    classes = labels.codes if labels else targets.categories
    manifolds = try_measure(partial(class_manifolds, seed=seed), sample, classes[measured])
    concept_probe = probe(sample, targets.take(measured), seed)
    label_probe = None
    if labels:
        label_probe = probe(sample, Targets.of(labels, None, targets.group).take(measured), seed)
    layer = Layer(
        name=name,
        concept=concept_probe,
        label=label_probe,
        dimension=try_measure(intrinsic_dimension, sample),
        participation=try_measure(intrinsic_dimension, sample, "participation"),
        capacity=manifolds["capacity"] if manifolds else None,
        projections=list(filter(None, projections)),
    )
    return layer, skip_notes


def _value_names(examples: Examples, targets: Targets) -> Any:
    """Return each row's concept value as a string, for the legend."""
    if examples.numeric:
        return np.array(["lower half", "upper half"])[targets.categories]
    return np.array([str(value) for value in examples.concept.values])[examples.concept.codes]


def _arrows(
    name: str, states: Floats, pair: Column, order: Indices, values: Any, targets: Targets, seed: int
) -> Arrows | None:
    """Fit the mean shift on half of the groups, and project pairs from the other half along it."""
    held_out = split_groups(targets.group, 2, stream(seed, "arrows"), targets.cells) == 1
    fitting = targets.take(np.flatnonzero(~held_out))
    candidate = Fitter(states[~held_out], fitting.label).fit("mean_shift", fitting.values)
    if not candidate.rank:
        return None
    rows = []
    for code in np.unique(pair.codes[held_out])[:MAX_ARROWS]:
        members = np.flatnonzero(pair.codes == code)
        by_value = members[np.argsort(order[members])]
        rows += [by_value[0], by_value[-1]]  # An arrow runs from the lowest concept value to the highest.
    return Arrows(layer=name, points=candidate_plane(candidate, states[rows]).tolist(), values=values[rows].tolist())
