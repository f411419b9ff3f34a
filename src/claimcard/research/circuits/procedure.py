"""Finding a circuit on some pairs, and measuring its faithfulness on others."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from claimcard.core import progress
from claimcard.core.arrays import Flags, Floats, Indices
from claimcard.core.errors import InputError, TooFewExamplesError, check_at_least
from claimcard.core.stats import codes, split_groups, stream
from claimcard.data.examples import Examples
from claimcard.data.ordering import select_examples
from claimcard.evidence.bounds import ALPHA, estimate_mean, jackknife_ratio
from claimcard.mechanism.patching.contrast import main_contrast, needs_placeholder_answers
from claimcard.mechanism.patching.metrics import Metric, MetricChoice, check_metric
from claimcard.mechanism.states import ObservedStates
from claimcard.model.subject import as_subject
from claimcard.research.circuits.graph import Graph
from claimcard.research.circuits.layers import matrix_of, unsupported
from claimcard.research.circuits.patching import EdgePatcher
from claimcard.research.circuits.result import MIB_FRACTIONS, Circuit, Faithfulness, Shape, read_edges
from claimcard.research.circuits.search import Search, faithfulness_of

DEFAULT_FAITHFULNESS = 0.9
MIN_UNITS = 8  # For the search, and again for the evaluation.
RANDOM_CIRCUITS = 10
PERCENTILES = (5, 25, 50, 75, 95)


def circuit(
    model: Any,
    examples: Examples,
    *,
    edges: int | Iterable[str] | Circuit | PathLike[str] | None = None,
    faithfulness: float | None = None,
    metric: MetricChoice = "logit_diff",
    pairs: int = 128,
    steps: int = 5,
    seed: int = 0,
) -> Circuit:
    """Find a circuit by edge attribution patching with integrated gradients, and test it on held-out pairs.

    A circuit is a set of edges. When it runs, every other edge carries its activation from the corrupted input. Its
    faithfulness is 1 if the metric is then the whole model's, and 0 if it is that of the corrupted input.

    Args:
        model: A Hugging Face causal language model built like GPT-2, Pythia or Llama, or its `Subject`.
        examples: Pairs of texts with equally many tokens. Each pair's first member is the clean one.
        edges: The circuit's size. Or your own circuit to evaluate: names such as `"a9.h1->m10"`, a `Circuit`, or the
            path of a saved circuit or of MIB's JSON.
        faithfulness: Instead of a size, find the smallest circuit whose faithfulness is this close to 1, from either
            side. The default is 0.9.
        metric: As in `scan`. Each answer must be one token, or a list of single tokens.
        pairs: The most pairs for the search, and again for the evaluation. Half of the groups go to each.
        steps: The number of points at which the gradients are integrated.
        seed: Seeds the split, the random circuits and the resamples.

    Returns:
        The circuit, with its faithfulness and its controls.

    Raises:
        InputError: If the model's parts do not add up to its residual stream, a pair's texts differ in length, or the
            metric does not differ between the clean and the corrupted inputs.

    Examples:
        >>> found = cc.circuit(language_model, sentences, edges=20, metric="kl")
        >>> len(found.edges), found.edges[0].count("->")
        (20, 1)
    """
    subject = as_subject(model)
    own = _check_options(edges, faithfulness, metric, pairs, steps, seed)
    if subject.interface.score or subject.interface.judge:
        raise InputError("A circuit is measured on the next token. Give answers in place of a score or a judge.")
    sample = _sample(examples, pairs * (1 + (own is None)), seed)
    has_answers = not needs_placeholder_answers(subject, sample, metric)
    subject = subject if has_answers else subject.configured(answers=(0, 1))
    with main_contrast(subject, sample, None, seed, patched=lambda setup: ()) as (runner, contrast):
        observed = contrast.observed
        given = observed.data.given_rows
        swaps = observed.swaps.take(given[observed.swaps.rows] < given[observed.swaps.towards])
        swaps = replace(swaps, forward=np.ones(len(swaps), dtype=bool))
        _check_inputs(observed, swaps.rows, swaps.towards)
        bound = Metric(metric, runner, observed, swaps, contrast.output, has_answers)
        patcher = EdgePatcher(runner.session(bound.needs_vocabulary), swaps.rows, swaps.towards, bound.of_scores)
        graph, units = patcher.graph, codes(observed.units[swaps.rows])
        searched, held_out = _split(units, is_searching=own is None, seed=seed)

        fields: dict[str, Any] = {}
        curve: list[Flags] = []
        if own is None:
            search = Search.of(patcher, searched, units, steps, seed)
            if isinstance(edges, Integral):
                size, opposing = search.best_of_size(min(int(edges), graph.size))
            else:
                size, opposing = search.smallest(fields.setdefault("target", faithfulness or DEFAULT_FAITHFULNESS))
            mask = search.circuit(size, opposing)
            by_size = search.ranking(1.0)
            order = by_size[mask.flat[by_size]]
            curve = [graph.mask(by_size[: int(fraction * graph.size)]) for fraction in MIB_FRACTIONS[:-1]]
            fields |= {
                "scores": [float(f"{score:.5g}") for score in search.scores[graph.full]],
                "stability": search.frequencies(size, opposing, seed).flat[order].tolist(),
                "checked_edges": search.check_top_edges(),
            }
        else:
            mask = graph.parse(own)
            order = np.flatnonzero(mask)

        controls = _random_circuits(graph, len(order), seed)
        with progress.stage("Evaluating on held-out pairs"):
            values = patcher.evaluate([mask, graph.full & ~mask, *controls, *curve], held_out)

    _check_gap(values, units[held_out], bound.name)
    shares = faithfulness_of(values).tolist()
    gaps = values[0] - values[1]
    return Circuit(
        model=subject.name,
        shape=Shape(**asdict(graph), width=len(matrix_of(patcher.layers[0].output))),
        metric=bound.name,
        metric_definition=bound.definition,
        edges=graph.names(order),
        searched_pairs=len(searched),
        held_out_pairs=len(held_out),
        faithfulness=_faithfulness(values, 2, units[held_out]),
        without_circuit=_faithfulness(values, 3, units[held_out]),
        model_score=values[0].mean(),
        empty_score=values[1].mean(),
        score=values[2].mean(),
        percentiles=dict(
            zip(
                PERCENTILES,
                np.percentile((values[2] - values[1])[gaps != 0] / gaps[gaps != 0], PERCENTILES),
                strict=True,
            )
        ),
        random=shares[2 : 2 + len(controls)],
        curve=[*shares[2 + len(controls) :], 1.0] if curve else [],
        seed=seed,
        **fields,
    )


def _check_options(edges: Any, faithfulness: Any, metric: Any, pairs: int, steps: int, seed: int) -> list[str] | None:
    """Return the names of the user's own edges, if there are any."""
    check_metric(metric)
    check_at_least(MIN_UNITS, pairs=pairs)
    check_at_least(1, steps=steps)
    check_at_least(0, seed=seed)
    if edges is not None and faithfulness is not None:
        raise InputError("edges and faithfulness are alternatives. Give the circuit's size, or what it must reach.")
    if faithfulness is not None and not (isinstance(faithfulness, Real) and 0 < float(faithfulness) < 1):
        raise InputError(f"faithfulness is {faithfulness!r}. Give a share between 0 and 1, such as 0.9.")
    if isinstance(edges, Circuit):
        return edges.edges
    if isinstance(edges, str | PathLike):
        return [edges] if isinstance(edges, str) and "->" in edges else read_edges(Path(edges))
    if isinstance(edges, Iterable):
        return list(edges)
    check_at_least(0, edges=0 if edges is None else edges)
    return None


def _sample(examples: Examples, pairs: int, seed: int) -> Examples:
    """Return at most this many pairs, with their members in the given order."""
    if not (isinstance(examples, Examples) and examples.pair):
        raise InputError("A circuit needs pairs of a clean and a corrupted text. Pass Examples with pair ids (--pair).")
    pair = examples.pair.codes
    if (sizes := np.bincount(pair)).max() > 2:
        name = examples.pair.values[sizes.argmax()]
        raise InputError(f"Pair {name!r} has {sizes.max()} members. Give each pair one clean and one corrupted text.")
    chosen = stream(seed, "circuit pairs").permutation(len(sizes))[:pairs]
    return select_examples(examples, np.flatnonzero(np.isin(pair, chosen)))


def _check_inputs(observed: ObservedStates, clean: Indices, corrupted: Indices) -> None:
    encoded, pair = observed.model.inputs, observed.examples.pair
    assert pair is not None
    if not observed.model.predicts_next_token or any(tokens.image_shape for tokens in encoded.tokens or ()):
        raise unsupported("it is not a Hugging Face causal language model that reads plain tokens")
    if encoded.has_long_answers:
        raise InputError("A circuit is measured on the next token, and some answers have several. Use their first.")
    if len(unequal := clean[encoded.lengths[clean] != encoded.lengths[corrupted]]):
        raise InputError(
            f"In {len(unequal)} pair(s), such as {pair.at(unequal[0])!r}, the two texts have different numbers of "
            "tokens, so their edges do not correspond. Replace words with others of the same length."
        )


def _split(units: Indices, is_searching: bool, seed: int) -> tuple[Indices, Indices]:
    if (count := units.max() + 1) < (needed := MIN_UNITS * (1 + is_searching)):
        raise TooFewExamplesError(
            f"Too few examples: {count} independent pair(s) or groups, and a circuit needs {needed}. Add pairs, or use "
            "finer groups."
        )
    is_searched = (split_groups(units, 2, stream(seed, "circuit split")) == 0) & is_searching
    return np.flatnonzero(is_searched), np.flatnonzero(~is_searched)


def _random_circuits(graph: Graph, size: int, seed: int) -> list[Flags]:
    """Draw circuits that connect the input to the logits. Unconnected edges would be too easy to beat."""
    rng = stream(seed, "random circuits")
    return [graph.best(graph.ranked(rng.random(graph.full.shape)), size) for _ in range(RANDOM_CIRCUITS)]


def _check_gap(values: Floats, units: Indices, metric: str) -> None:
    gap = estimate_mean(values[0] - values[1], units)
    if gap.low <= 0 <= gap.high:
        raise InputError(
            f"The metric {metric!r} does not differ between the clean and the corrupted inputs ({gap.value:+.3g}, 95% "
            f"interval {gap.low:+.3g} to {gap.high:+.3g}), so there is nothing for a circuit to explain. Put the clean "
            "text first in every pair, and order its answers as (wrong, right)."
        )


def _faithfulness(values: Floats, index: int, units: Indices) -> Faithfulness:
    direction = np.sign((values[0] - values[1]).mean())
    ratio = jackknife_ratio(direction * (values[index] - values[1]), direction * (values[0] - values[1]), units)
    half_width = ratio.quantile(ALPHA) * ratio.error
    return Faithfulness(value=ratio.value, low=ratio.value - half_width, high=ratio.value + half_width)
