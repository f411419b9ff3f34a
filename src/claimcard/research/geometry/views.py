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
from claimcard.core.constants import MOST_VALUES
from claimcard.core.errors import InputError, extra, listing
from claimcard.core.stats import split_groups, stream
from claimcard.data.columns import Column
from claimcard.data.examples import Examples
from claimcard.evidence.probes import probe
from claimcard.evidence.targets import Targets, sampled, varying
from claimcard.mechanism.fits import Fitter, along
from claimcard.research.geometry.arrangement import NEIGHBOURS, intrinsic_dimension, nearest, purity
from claimcard.research.geometry.manifolds import class_manifolds
from claimcard.research.geometry.results import Arrows, Layer, Projection, View

FEWEST_ROWS = 12
MOST_DRAWN = 600
MOST_MEASURED = 5000
MOST_ARROWS = 60
MOST_PICTURED = 6
Found = TypeVar("Found")


def _padded(states: Floats) -> Floats:
    """With a column of zeros, so that states of one feature have two components too."""
    return np.pad(states, ((0, 0), (0, 1)))


def _pca(states: Floats, seed: int) -> Floats:
    return PCA(2, random_state=seed).fit_transform(_padded(states))


def _tsne(states: Floats, seed: int) -> Floats:
    # The noise parts duplicates, and lets states on a line leave it.
    start = _pca(states, seed) + stream(seed, "start").normal(0, 1e-6, (len(states), 2))
    perplexity = min(30, (len(states) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, init=1e-4 * start / start[:, 0].std(), random_state=seed)
    return tsne.fit_transform(_padded(states))


def _umap(states: Floats, seed: int) -> Floats:
    with warnings.catch_warnings(action="ignore"):  # It warns on import, and of every seeded run.
        reducer = extra("umap", "umap").UMAP(min(15, len(states) - 1), init=_pca(states, seed), random_state=seed)
        return reducer.fit_transform(states)


METHODS: dict[str, Callable[[Floats, int], Floats]] = {"pca": _pca, "tsne": _tsne, "umap": _umap}


def method_names(methods: Sequence[str]) -> list[str]:
    """Checked now, before any long work."""
    if isinstance(methods, str):
        methods = [methods]
    names = [name.lower().replace("-", "") for name in methods]
    if unknown := [name for name in names if name not in METHODS]:
        raise InputError(f"Unknown projection {unknown[0]!r}. Use one of {listing(METHODS)}.")
    if "umap" in names:
        extra("umap", "umap")
    return list(dict.fromkeys(names))


def projection(states: Floats, targets: Targets, method: str, seed: int) -> Projection:
    states = varying(states)
    rng = stream(seed, "shuffled picture")
    points = METHODS[method](states, seed % 2**32).astype(float)
    seen = nearest(points, group=targets.group)
    full = nearest(states, group=targets.group)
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
    measured, sampling_notes = sampled(len(examples), MOST_MEASURED, seed)
    drawn, _ = sampled(len(examples), MOST_DRAWN, seed)
    notes = [*examples.notes, *sampling_notes]
    if len(drawn) < len(examples):
        notes.append(f"The pictures show {len(drawn)} examples.")
    labels = examples.label if examples.label and 1 < len(examples.label.values) <= MOST_VALUES else None

    pictured = np.linspace(0, len(layers) - 1, MOST_PICTURED).round()
    found = []
    with progress.stage("Measuring layers"):
        for index, (name, states) in enumerate(layers.items()):
            wanted = [method for method in methods if method == "pca" or index in pictured]
            layer, refusals = _layer(name, states, targets, labels, measured, drawn, wanted, seed)
            found.append(layer)
            notes += refusals
            progress.advance(len(found) / len(layers))

    values = _value_names(examples, targets)
    arrows = None
    if examples.pair:
        # Of layers that a probe reads equally well, the last.
        best = max(reversed(found), key=lambda layer: round(layer.concept.auc, 2)).name
        arrows = _arrows(best, layers[best], examples.pair, examples.concept.codes, values, targets, seed)
    return View(
        source=source,
        concept=examples.concept.name,
        examples=len(examples),
        rows=drawn.tolist(),
        values=values[drawn].tolist(),
        labels=list(map(str, labels.cells(drawn))) if labels else None,
        layers=found,
        arrows=arrows,
        notes=list(dict.fromkeys(notes)),
    )


def _layer(
    name: str,
    states: Floats,
    targets: Targets,
    labels: Column | None,
    measured: Indices,
    drawn: Indices,
    methods: Sequence[str],
    seed: int,
) -> tuple[Layer, list[str]]:
    """Figures on the rows `measured` and pictures of the rows `drawn`, with the reason for each that is missing."""
    refusals = []

    def if_possible(measure: Callable[..., Found], *arguments: object) -> Found | None:
        try:
            return measure(*arguments)
        except InputError as error:
            refusals.append(f"At {name}: {error}")
            return None

    pictures = [if_possible(projection, states[drawn], targets.take(drawn), method, seed) for method in methods]
    sample = states[measured]
    classes = labels.codes if labels else targets.categories
    manifolds = if_possible(partial(class_manifolds, seed=seed), sample, classes[measured])
    concept_probe = probe(sample, targets.take(measured), seed)
    label_probe = None
    if labels:
        label_probe = probe(sample, Targets.of(labels, None, targets.group).take(measured), seed)
    layer = Layer(
        name=name,
        concept=concept_probe,
        label=label_probe,
        dimension=if_possible(intrinsic_dimension, sample),
        participation=if_possible(intrinsic_dimension, sample, "participation"),
        capacity=manifolds["capacity"] if manifolds else None,
        projections=list(filter(None, pictures)),
    )
    return layer, refusals


def _value_names(examples: Examples, targets: Targets) -> Any:
    """Each row's concept value as a text, for a legend."""
    if examples.numeric:
        return np.array(["lower half", "upper half"])[targets.categories]
    return np.array([str(value) for value in examples.concept.values])[examples.concept.codes]


def _arrows(
    name: str, states: Floats, pair: Column, order: Indices, values: Any, targets: Targets, seed: int
) -> Arrows | None:
    """The mean shift is fitted on half of the groups, and the arrows are pairs of the other half."""
    held_out = split_groups(targets.group, 2, stream(seed, "arrows"), targets.cells) == 1
    fitting = targets.take(np.flatnonzero(~held_out))
    candidate = Fitter(states[~held_out], fitting.label).fit("mean_shift", fitting.values)
    if not candidate.rank:
        return None
    rows = []
    for code in np.unique(pair.codes[held_out])[:MOST_ARROWS]:
        members = np.flatnonzero(pair.codes == code)
        by_value = members[np.argsort(order[members])]
        rows += [by_value[0], by_value[-1]]  # An arrow runs from the lowest concept value to the highest.
    return Arrows(layer=name, points=along(candidate, states[rows]).tolist(), values=values[rows].tolist())
