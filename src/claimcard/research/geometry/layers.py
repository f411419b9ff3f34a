"""Views and comparisons of layers, from a model or from saved activations.

`view` describes each layer, `compare` measures the similarity of every pair of layers, and `stir` tests whether one
model shares another's invariances (Nanda et al. 2022).
"""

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
from claimcard.core.errors import InputError, check_at_least, first_line, suggestion
from claimcard.core.files import read_array
from claimcard.core.site import Site
from claimcard.core.stats import stream
from claimcard.data.examples import Examples
from claimcard.data.rows import Rows
from claimcard.evidence.design import targets_of
from claimcard.evidence.targets import as_matrix, subsample_with_note
from claimcard.model.subject import Subject, as_subject
from claimcard.network.default_sites import default_sites
from claimcard.network.inspection import state_function
from claimcard.network.operations import open_session
from claimcard.research.geometry.results import LayerMap, Measures, View, measures_with_baseline
from claimcard.research.geometry.similarity import cka, compare_layers
from claimcard.research.geometry.views import build_view, parse_methods

Sites = Iterable[Site | str] | None
INVERSION_RATE = 0.2
MAX_RESIDUAL = 0.1
STIR_QUESTIONS = {
    "second_given_first": "If the first model represents two inputs alike, does the second too?",
    "first_given_second": "If the second model represents two inputs alike, does the first too?",
    "cka": "How similar are the two models' activations on the real inputs?",
    "first_residual": "How large is the first model's inversion error, relative to the spread of its activations?",
    "second_residual": "How large is the second model's inversion error?",
}


def read_activations(path: Path) -> dict[str, Any]:
    """Read an array for each layer. Safetensors files are unordered, so their names are sorted with 2 before 10."""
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


def _load_layers(source: Any, inputs: Any, sites: Sites) -> tuple[str, dict[str, Any]]:
    """Return a name for the source, and an `[n, d]` array or tensor for each of its layers."""
    if isinstance(sites, Site | str):
        sites = [sites]
    if isinstance(source, nn.Module | Subject):
        return _capture_layers(source, inputs, sites)
    if isinstance(source, str | PathLike):
        name = Path(source).name
        return name, _select_layers(read_activations(Path(source)), name, sites)
    return "the states", _select_layers(source, "the states", sites)


def _capture_layers(model: nn.Module | Subject, inputs: Any, sites: Sites) -> tuple[str, dict[str, Any]]:
    if inputs is None:
        raise InputError("A model needs inputs to run on. Pass them, or name a table and its --input column.")
    subject = as_subject(model)
    with open_session(subject, inputs) as session, progress.stage("Capturing activations"):
        states = session.capture(default_sites(session) if sites is None else list(map(Site.parse, sites)))
    return subject.name, {str(site): values for site, values in states.items()}


def _select_layers(source: Any, name: str, sites: Sites) -> dict[str, Any]:
    """Select layers from saved activations. Arrays are not converted, because they may be memory-mapped."""
    if not isinstance(source, Mapping):
        source = {"states": source}
    available = {str(key): states for key, states in source.items()}
    keys = list(available if sites is None else map(str, sites))
    layers = {}
    for key in keys or [""]:  # With no keys, raise the error that lists the available layers.
        if key not in available:
            raise InputError(f"There is no layer {key!r} in {name}. {suggestion(key, available)}")
        states = available[key]
        if not hasattr(states, "reshape"):
            states = as_matrix(states, key)
        if states.ndim != 2:
            raise InputError(
                f"{key!r} in {name} has shape {list(states.shape)}, not [examples, features]. Save each layer under "
                "its own name with its positions pooled, and select layers with sites (--site)."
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
    """Measure each layer's decodability, dimension and capacity, and plot it coloured by concept and by label.

    Args:
        source: A model, or activations as an `[n, d]` array, a dict of such arrays by layer, or a file path.
        examples: An `Examples` object. With activations, this may instead be each row's concept value.
        label: Each row's label, if `examples` are plain values.
        pair: Each row's pair id, if `examples` are plain values.
        sites: The layers. By default, a model's default sites, or all supplied layers.
        methods: Any of `pca`, `tsne` and `umap`, which needs the umap extra.
        seed: Random seed for the samples, the folds and the initialisation of the projections.

    Returns:
        The statistics and projections of each layer.

    Raises:
        InputError: If there are fewer than 12 examples, the numbers of rows differ, or a layer or a method is unknown.

    Examples:
        >>> cc.view(model, examples, sites=["1"], methods=["pca"]).layers[0].concept.decodable
        True
    """
    names = parse_methods(methods)
    has_inputs = isinstance(examples, Examples)
    if has_inputs and (label is not None or pair is not None):
        raise InputError("Examples already contain the label and pair. Omit those arguments.")
    name, layers = _load_layers(source, examples if has_inputs else None, sites)
    if not has_inputs:
        # Only the activations are used, so placeholder inputs are enough to validate the columns.
        rows = len(next(iter(layers.values())))
        examples = Examples(np.zeros((rows, 1)), examples, label, pair)
    for key, states in layers.items():
        if len(states) != len(examples):
            raise InputError(
                f"{key!r} has {len(states):,} rows, but there are {len(examples):,} examples. Pass the same rows in "
                "the same order."
            )
    matrices = {key: as_matrix(states, key) for key, states in layers.items()}
    return build_view(name, matrices, examples, targets_of(examples), names, seed)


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
    """Compare every layer of one source with every layer of another, on the same examples.

    Args:
        first: A model, or activations as an `[n, d]` array, a dict of such arrays by layer, or a file path.
        second: The second source, in any of the same forms.
        inputs: The inputs to run the models on. Not needed for activations.
        measure: `cka`, `rbf_cka`, `svcca`, `pwcca`, `procrustes`, `rsa` or `overlap`.
        sites: The first source's layers. By default, a model's default sites, or all supplied layers.
        second_sites: The second source's layers.
        permutations: The number of shuffles used to estimate the chance level.
        rows: The maximum number of examples. Larger inputs are sampled at random, and the result notes this.
        seed: Random seed for the sample and the shuffles.

    Returns:
        The similarity of every pair of layers, with its chance level.

    Raises:
        InputError: If a model has no inputs, the numbers of rows differ, or a layer or the measure is unknown.

    Examples:
        >>> found = cc.compare(model, {"raw": inputs}, inputs, sites=["0", "1"])
        >>> found.first, found.second
        (['0', '1'], ['raw'])
    """
    first_name, first_layers = _load_layers(first, inputs, sites)
    second_name, second_layers = _load_layers(second, inputs, second_sites)
    comparison = compare_layers(first_layers, second_layers, measure, permutations, rows, seed)
    return LayerMap(
        sources=(first_name, second_name),
        measure=measure,
        question=comparison.method.question,
        ignores=comparison.method.ignores,
        examples=comparison.rows,
        first=list(first_layers),
        second=list(second_layers),
        values=comparison.values.tolist(),
        chance=np.mean(comparison.chances, axis=0).tolist() if permutations else None,
        notes=comparison.notes,
    )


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
    """Measure shared invariance (STIR): whether inputs that one model represents alike are also alike to the other.

    Args:
        first: A module or a `Subject`.
        second: A second model that accepts the same floating-point input.
        inputs: Real inputs.
        site: The first model's site. By default, the last of its default sites.
        second_site: The second model's site.
        steps: The number of optimisation steps in each inversion.
        rows: The maximum number of inputs. Larger sets are sampled at random.
        seed: Random seed for the sample and the noise that the inversions start from.

    Returns:
        `second_given_first`, `first_given_second` and plain `cka`, each with a baseline on the initial noise, and each
        inversion's residual.

    Raises:
        InputError: If the models preprocess their inputs differently, or the activations do not vary.

    Examples:
        >>> cc.stir(model, model, inputs, steps=100, rows=50)["second_given_first"].value > 0.9
        True
    """
    check_at_least(1, steps=steps, rows=rows)
    all_rows = Rows.of(getattr(inputs, "inputs", inputs))
    sample, notes = subsample_with_note(len(all_rows), rows, seed)
    with (
        open_session(as_subject(first), all_rows.take(sample), grad=True) as first_session,
        open_session(as_subject(second), all_rows.take(sample), grad=True) as second_session,
    ):
        real, first_states = state_function(
            first_session, default_sites(first_session)[-1] if site is None else Site.parse(site)
        )
        second_inputs, second_states = state_function(
            second_session, default_sites(second_session)[-1] if second_site is None else Site.parse(second_site)
        )
        if real.shape != second_inputs.shape or not torch.allclose(real, second_inputs.to(real), atol=1e-2):
            raise InputError(
                "The two models preprocess their inputs differently. Pass tensors that both accept unchanged."
            )
        standard_noise = torch.from_numpy(stream(seed, "noise").normal(size=real.shape)).to(real)
        noise = real.mean() + real.std() * standard_noise
        first_inverted, first_residual = _invert(first_states, real, noise, steps)
        second_inverted, second_residual = _invert(second_states, real, noise, steps)
        values = {
            "second_given_first": cka(second_states(real), second_states(first_inverted)),
            "first_given_second": cka(first_states(real), first_states(second_inverted)),
            "cka": cka(first_states(real), second_states(real)),
            "first_residual": first_residual,
            "second_residual": second_residual,
        }
        chance = {
            "second_given_first": cka(second_states(real), second_states(noise)),
            "first_given_second": cka(first_states(real), first_states(noise)),
            "cka": cka(first_states(real), second_states(noise)),
        }
    if max(first_residual, second_residual) > MAX_RESIDUAL:
        notes.append("An inversion did not converge, which biases STIR downwards. Increase `steps`.")
    return measures_with_baseline(
        "Shared invariance (STIR)",
        "the value on the noise that the inversions start from",
        STIR_QUESTIONS,
        values,
        [chance],
        notes,
    )


def _invert(states: Callable[[Tensor], Tensor], real: Tensor, noise: Tensor, steps: int) -> tuple[Tensor, float]:
    """Optimise noise to match the real inputs' activations. Return the result and its relative error."""
    target = states(real)
    spread = (target - target.mean(0)).square().sum()
    if not spread:
        raise InputError("The activations are the same for every input and cannot be inverted. Choose another site.")

    def squared_error(candidate: Tensor) -> Tensor:
        return (states(candidate) - target).square().sum() / spread

    inputs = noise.clone().requires_grad_()
    # A single pixel's gradient is tiny, so Adam's default eps would dominate it.
    optimiser = torch.optim.Adam([inputs], INVERSION_RATE * float(real.std()), eps=1e-20)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    with progress.stage("Inverting activations"):
        for step in range(steps):
            optimiser.zero_grad()
            squared_error(inputs).backward()
            optimiser.step()
            schedule.step()
            progress.advance((step + 1) / steps)
    return inputs.detach(), float(squared_error(inputs.detach()).sqrt())
