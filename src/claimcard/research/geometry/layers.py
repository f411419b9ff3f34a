"""Views and comparisons of layers: from a model, or from states that were captured earlier."""

import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from claimcard.core import progress
from claimcard.core.errors import InputError, at_least, first_line, suggestion
from claimcard.core.files import read_array
from claimcard.core.site import Site
from claimcard.core.stats import stream
from claimcard.data.examples import Examples
from claimcard.data.rows import Rows
from claimcard.evidence.design import targets_of
from claimcard.evidence.targets import as_matrix, sampled
from claimcard.model.subject import Subject, as_subject
from claimcard.network.default_sites import default_sites
from claimcard.network.inspection import state_function
from claimcard.network.operations import opened
from claimcard.research.geometry.results import LayerMap, Measures, View, measures_beside_chance
from claimcard.research.geometry.similarity import cka, compared
from claimcard.research.geometry.views import method_names, view_of

# MERGED: Reading states that were saved earlier, by any program.


def read_activations(path: Path) -> dict[str, Any]:
    """An array for each layer. A safetensors file keeps no order, so its names are sorted, with 2 before 10."""
    if path.suffix.lower() == ".npy":
        return {path.stem: read_array(path)}
    try:
        if path.suffix.lower() == ".npz":
            with path.open("rb") as file:
                return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        tensors = safetensors.torch.load_file(path)
    except (OSError, ValueError, BadZipFile, zlib.error, safetensors.SafetensorError) as error:
        raise InputError(
            f"Cannot read {str(path)!r} ({first_line(error)}). Save an [n, d] array of numbers for each layer."
        ) from error
    return {
        name: tensors[name]
        for name in sorted(tensors, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    }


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


# MERGED: STIR (Nanda et al. 2022): does one model ignore the changes of input that another ignores?


RATE = 0.2
LARGEST_RESIDUAL = 0.1
QUESTIONS = {
    "second_given_first": "On inputs that the first model cannot tell from the real ones, does the second see them "
    "alike too?",
    "first_given_second": "The same the other way round.",
    "cka": "Are their states alike on the real inputs?",
    "first_residual": "How far did the inversion of the first stay from its aim, as a share of the states' spread?",
    "second_residual": "The same for the second.",
}


def stir(
    first: nn.Module | Subject,
    second: nn.Module | Subject,
    inputs: Any,
    site: Site | str | None = None,
    second_site: Site | str | None = None,
    *,
    steps: int = 1000,
    rows: int = 200,
    seed: int = 0,
) -> Measures:
    """Shared invariance: on inputs that one model cannot tell from the real ones, does the other see them alike too?

    Args:
        first: A module or a `Subject`.
        second: Another, which takes the same floating-point input.
        inputs: Real inputs.
        site: The first model's site. By default its last usual one.
        second_site: The second model's.
        steps: The number of steps of each inversion.
        rows: With more inputs than this, a random sample is used.
        seed: Chooses the sample, and the noise that the inversions start from.

    Returns:
        `second_given_first`, `first_given_second` and plain `cka`, each beside the same on the noise, and each
        inversion's residual.

    Raises:
        InputError: If the models prepare their inputs differently, or the states do not vary.

    Examples:
        >>> cc.stir(model, model, inputs, steps=100, rows=50)["second_given_first"].value > 0.9
        True
    """
    at_least(1, steps=steps, rows=rows)
    every = Rows.of(getattr(inputs, "inputs", inputs))
    kept, notes = sampled(len(every), rows, seed)
    with (
        opened(as_subject(first), every.take(kept), grad=True) as one,
        opened(as_subject(second), every.take(kept), grad=True) as other,
    ):
        real, ours = state_function(one, default_sites(one)[-1] if site is None else Site.parse(site))
        twin, theirs = state_function(
            other, default_sites(other)[-1] if second_site is None else Site.parse(second_site)
        )
        if real.shape != twin.shape or not torch.allclose(real, twin.to(real), atol=1e-2):
            raise InputError(
                "The two models prepare their inputs differently. Pass tensors that both take as they are."
            )
        standard_noise = torch.from_numpy(stream(seed, "noise").normal(size=real.shape)).to(real)
        noise = real.mean() + real.std() * standard_noise
        like_first, first_residual = _inverted(ours, real, noise, steps)
        like_second, second_residual = _inverted(theirs, real, noise, steps)
        found = {
            "second_given_first": cka(theirs(real), theirs(like_first)),
            "first_given_second": cka(ours(real), ours(like_second)),
            "cka": cka(ours(real), theirs(real)),
            "first_residual": first_residual,
            "second_residual": second_residual,
        }
        chance = {
            "second_given_first": cka(theirs(real), theirs(noise)),
            "first_given_second": cka(ours(real), ours(noise)),
            "cka": cka(ours(real), theirs(noise)),
        }
    if max(first_residual, second_residual) > LARGEST_RESIDUAL:
        notes.append("An inversion did not reach its aim, which lowers STIR whatever the models share. Raise steps.")
    return measures_beside_chance(
        "Shared invariance (STIR)",
        "the same on the noise that the inversions start from",
        QUESTIONS,
        found,
        [chance],
        notes,
    )


def _inverted(states: Callable[[Tensor], Tensor], real: Tensor, noise: Tensor, steps: int) -> tuple[Tensor, float]:
    """Inputs with the real ones' states, and how far they miss."""
    aim = states(real)
    spread = (aim - aim.mean(0)).square().sum()
    if not spread:
        raise InputError("The states are the same for every input, so there is nothing to invert. Choose another site.")

    def squared_miss(guess: Tensor) -> Tensor:
        return (states(guess) - aim).square().sum() / spread

    inputs = noise.clone().requires_grad_()
    # A single pixel's gradient is tiny, and Adam's usual eps would drown it.
    optimiser = torch.optim.Adam([inputs], RATE * float(real.std()), eps=1e-20)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    with progress.stage("Inverting states"):
        for step in range(steps):
            optimiser.zero_grad()
            squared_miss(inputs).backward()
            optimiser.step()
            schedule.step()
            progress.advance((step + 1) / steps)
    return inputs.detach(), float(squared_miss(inputs.detach()).sqrt())
