"""Views and comparisons of layers: from a model, or from states that were captured earlier."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from claimcard.core import progress
from claimcard.core.errors import InputError, suggestion
from claimcard.core.site import Site
from claimcard.data.activations import read_activations
from claimcard.data.examples import Examples
from claimcard.geometry.records import LayerMap, View
from claimcard.geometry.similarities import compared
from claimcard.geometry.targets import as_matrix
from claimcard.geometry.views import method_names, view_of
from claimcard.measure.design import targets_of
from claimcard.models.inspect.default_sites import default_sites
from claimcard.models.subject import Subject, as_subject, opened

Sites = Iterable[Site | str] | None


def layers_of(source: Any, inputs: Any, sites: Sites) -> tuple[str, dict[str, Any]]:
    """A name for the source, and an `[n, d]` array or tensor for each of its layers."""
    sites = [sites] if isinstance(sites, Site | str) else sites
    if isinstance(source, nn.Module | Subject):
        if inputs is None:
            raise InputError("A model needs inputs to run on. Pass them, or name a table and its --input column.")
        with opened(subject := as_subject(source), inputs) as session, progress.stage("Reading states"):
            states = session.capture(default_sites(session) if sites is None else list(map(Site.parse, sites)))
        return subject.name, {str(site): values for site, values in states.items()}
    name = "the states"
    if isinstance(source, str | PathLike):
        name, source = Path(source).name, read_activations(Path(source))
    layers = {str(key): value for key, value in source.items()} if isinstance(source, Mapping) else {"states": source}
    chosen = list(layers if sites is None else map(str, sites))
    for key in chosen or [""]:
        if key not in layers:
            raise InputError(f"There is no layer {key!r} in {name}. {suggestion(key, layers)}")
        layers[key] = layers[key] if hasattr(layers[key], "reshape") else as_matrix(layers[key], key)
        if layers[key].ndim != 2:
            raise InputError(
                f"{key!r} in {name} is {list(layers[key].shape)}, and not [examples, features]. Save each layer "
                f"under its own "
                "name with its positions pooled, and choose among the names with sites (--site)."
            )
    return name, {key: layers[key] for key in chosen}


def view(
    source: Any,
    examples: Any,
    *,
    label: Any = None,
    pair: Any = None,
    sites: Sites = None,
    methods: Sequence[str] = ("pca", "tsne"),
    seed: int = 0,
) -> View:
    """Each layer's decodability, dimension and capacity, and pictures coloured by concept and by label.

    Args:
        source: A model; or states, as an `[n, d]` array, a dict with one for each layer, or a file of them.
        examples: `Examples`. With states, each row's concept value will do, with its `label` and `pair` if you have
            them.
        methods: Any of `pca`, `tsne` and `umap`, which needs the umap extra.
    """
    names, whole = method_names(methods), isinstance(examples, Examples)
    if whole and (label is not None or pair is not None):
        raise InputError("The Examples hold their own label and pair. Leave those arguments out.")
    name, layers = layers_of(source, examples if whole else None, sites)
    if not whole:
        examples = Examples(np.zeros((len(next(iter(layers.values()))), 1)), examples, label, pair)
    for key, states in layers.items():
        if len(states) != len(examples):
            raise InputError(
                f"{key!r} has {len(states):,} rows, for {len(examples):,} examples. Give both the same rows, in the "
                f"same order."
            )
    matrices = {key: as_matrix(states, key) for key, states in layers.items()}
    return view_of(name, matrices, examples, targets_of(examples), names, seed)


def compare(
    first: Any,
    second: Any,
    inputs: Any = None,
    *,
    measure: str = "cka",
    sites: Sites = None,
    second_sites: Sites = None,
    permutations: int = 3,
    rows: int = 2000,
    seed: int = 0,
) -> LayerMap:
    """Every layer of one source against every layer of another, on the same examples.

    Each source is as for `view`, and `measure` and `rows` as for `similarity`.
    """
    (name, ours), (other, theirs) = layers_of(first, inputs, sites), layers_of(second, inputs, second_sites)
    found = compared(ours, theirs, measure, permutations, rows, seed)
    return LayerMap(
        sources=(name, other),
        measure=measure,
        question=found.method.question,
        ignores=found.method.ignores,
        examples=found.rows,
        first=list(ours),
        second=list(theirs),
        values=found.values.tolist(),
        chance=np.mean(found.chances, axis=0).tolist() if permutations else None,
        notes=found.notes,
    )
