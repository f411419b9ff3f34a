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
from claimcard.models.sessions import opened
from claimcard.models.subject import Subject, as_subject

Sites = Iterable[Site | str] | None


def layers_of(source: Any, inputs: Any, sites: Sites) -> tuple[str, dict[str, Any]]:
    """A name for the source, and an `[n, d]` array or tensor for each of its layers."""
    if isinstance(sites, Site | str):
        sites = [sites]
    if isinstance(source, nn.Module | Subject):
        return _captured(source, inputs, sites)
    if isinstance(source, str | PathLike):
        name = Path(source).name
        return name, _chosen(read_activations(Path(source)), name, sites)
    return "the states", _chosen(source, "the states", sites)


def _captured(model: nn.Module | Subject, inputs: Any, sites: Sites) -> tuple[str, dict[str, Any]]:
    if inputs is None:
        raise InputError("A model needs inputs to run on. Pass them, or name a table and its --input column.")
    subject = as_subject(model)
    with opened(subject, inputs) as session, progress.stage("Reading states"):
        states = session.capture(default_sites(session) if sites is None else list(map(Site.parse, sites)))
    return subject.name, {str(site): values for site, values in states.items()}


def _chosen(given: Any, name: str, sites: Sites) -> dict[str, Any]:
    """Some layers of states that were captured earlier. Arrays stay as they are, since they may be on disk."""
    if not isinstance(given, Mapping):
        given = {"states": given}
    available = {str(key): states for key, states in given.items()}
    keys = list(available if sites is None else map(str, sites))
    layers = {}
    for key in keys or [""]:  # With no keys, the refusal names those that there are.
        if key not in available:
            raise InputError(f"There is no layer {key!r} in {name}. {suggestion(key, available)}")
        states = available[key]
        if not hasattr(states, "reshape"):
            states = as_matrix(states, key)
        if states.ndim != 2:
            raise InputError(
                f"{key!r} in {name} is {list(states.shape)}, and not [examples, features]. Save each layer under its "
                "own name with its positions pooled, and choose among the names with sites (--site)."
            )
        layers[key] = states
    return layers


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
        examples: `Examples`. With states, each row's concept value will do.
        label: Each row's label, if `examples` are plain values.
        pair: Each row's pair id, likewise.
        sites: The layers. By default, a model's usual sites or all that were given.
        methods: Any of `pca`, `tsne` and `umap`, which needs the umap extra.
        seed: Chooses the samples, the folds and the projections' starts.

    Returns:
        The figures and the pictures.

    Raises:
        InputError: If there are under 12 examples, the numbers of rows differ, or a layer or a method is unknown.

    Examples:
        >>> cc.view(model, examples, sites=["1"], methods=["pca"]).layers[0].concept.decodable
        True
    """
    names = method_names(methods)
    has_inputs = isinstance(examples, Examples)
    if has_inputs and (label is not None or pair is not None):
        raise InputError("The Examples hold their own label and pair. Leave those arguments out.")
    name, layers = layers_of(source, examples if has_inputs else None, sites)
    if not has_inputs:
        # The states stand for the inputs, so blank ones will do to check the columns.
        rows = len(next(iter(layers.values())))
        examples = Examples(np.zeros((rows, 1)), examples, label, pair)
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

    Args:
        first: A model; or states, as an `[n, d]` array, a dict with one for each layer, or a file of them.
        second: Another.
        inputs: What to run the models on. States need none.
        measure: `cka`, `rbf_cka`, `svcca`, `pwcca`, `procrustes`, `rsa` or `overlap`.
        sites: The first source's layers. By default, a model's usual sites or all that were given.
        second_sites: The second source's.
        permutations: How many shuffles measure chance.
        rows: With more examples than this, a random sample is used, and the result says so.
        seed: Chooses the sample and the shuffles.

    Returns:
        The map, beside what chance gives.

    Raises:
        InputError: If a model has no inputs, the numbers of rows differ, or a layer or the measure is unknown.

    Examples:
        >>> found = cc.compare(model, {"raw": inputs}, inputs, sites=["0", "1"])
        >>> found.first, found.second
        (['0', '1'], ['raw'])
    """
    name, ours = layers_of(first, inputs, sites)
    other, theirs = layers_of(second, inputs, second_sites)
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
