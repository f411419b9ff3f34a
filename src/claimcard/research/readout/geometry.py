"""A language model's readout, with the metric that its unembedding gives."""

import copy
import math
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.core.tensor_files import load_tensors, save_tensors
from claimcard.network.tensors import finite_tensor
from claimcard.research.readout import adapters, directions, metric
from claimcard.research.readout.adapters import GeometryBasis
from claimcard.research.readout.directions import ConceptDirection, Token, UsablePairs, Vocabulary
from claimcard.research.readout.metric import CategoricalGeometry, Fit, Metric, Space, moments

FORMAT = 1
WIDEST = 16_384


class RepresentationGeometry(Metric):
    """The causal inner product of an unembedding. It keeps its own copy of the weights and the tokenizer.

    Args:
        unembedding: `[d_model, d_vocab]`.
        ridge: ε in M = Σ + εI, where Σ is the covariance of the tokens' vectors. Without it a singular fit raises.
        tokenizer: Lets strings name tokens.
        token_ids: The tokens that Σ is taken over. By default the tokenizer's, or every column without one.
        bias: The head's bias. It is outside the metric, and `logits` adds it back.
        basis: Where the vectors live. `from_model` and `from_bridge` fill it in.

    Attributes:
        fit: The population, types, rank, thresholds, condition number and ridge.
        basis: Where the vectors live.

    Raises:
        InputError: If the weights are not finite, the dimensions do not match, or the metric is nearly singular.

    Examples:
        >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
        >>> geometry.metric.tolist()
        [[1.0, 0.0], [0.0, 4.0]]
    """

    def __init__(
        self,
        unembedding: Any,
        ridge: float | None = None,
        *,
        tokenizer: Any = None,
        token_ids: Iterable[int] | None = None,
        bias: Any = None,
        basis: GeometryBasis | None = None,
    ) -> None:
        if not isinstance(ridge, int | float | None) or isinstance(ridge, bool) or not 0 <= (ridge or 0) < math.inf:
            raise InputError(f"ridge is {ridge!r}. Give a finite number, 0 or more.")
        self._rows = _snapshot(unembedding)
        self._bias = None if bias is None else finite_tensor(bias, "bias").detach().to("cpu", copy=True)
        if self._bias is not None and self._bias.shape != (self.d_vocab,):
            raise InputError(
                f"The dimensions are mismatched: bias is {list(self._bias.shape)}, for {self.d_vocab} tokens."
            )
        self.basis = basis or GeometryBasis(has_bias=bias is not None)
        self.vocabulary = Vocabulary(self.d_vocab, copy.deepcopy(tokenizer))
        population, self._population = _population(self.d_vocab, tokenizer, token_ids)
        self._mean, covariance = moments(self._rows, self._population)
        dtype = str(self._rows.dtype).removeprefix("torch.")
        super().__init__(
            covariance, ridge or 0.0, population=population, tokens=len(self._population), storage_dtype=dtype
        )

    @classmethod
    def from_model(
        cls,
        model: Any,
        tokenizer: Any = None,
        *,
        ridge: float | None = None,
        token_ids: Iterable[int] | None = None,
        verify: bool = False,
    ) -> "RepresentationGeometry":
        """Snapshot a Hugging Face causal decoder's head, which reads the output of its final norm.

        The model is only inspected, unless `verify` is on.

        Args:
            model: The decoder, with its language-model head.
            tokenizer: Lets strings name tokens.
            ridge: Added to the diagonal of the covariance. Without it a singular fit raises.
            token_ids: The tokens that the covariance is taken over.
            verify: Whether to run one forward pass, and compare its logits.

        Returns:
            The geometry, which knows its readout site.

        Raises:
            InputError: If the logits are not a linear readout of the final norm, or inspection cannot tell and `verify`
                is off.

        Examples:
            >>> module, tokenizer = language_model.module, language_model.tokenizer
            >>> geometry = cc.RepresentationGeometry.from_model(module, tokenizer, ridge=1e-4)
            >>> geometry.basis.site
            'transformer.ln_f'
        """
        found = adapters.model_readout(model, verify)
        return cls(
            found.unembedding, ridge, tokenizer=tokenizer, token_ids=token_ids, bias=found.bias, basis=found.basis
        )

    @classmethod
    def from_bridge(
        cls, bridge: Any, *, ridge: float | None = None, token_ids: Iterable[int] | None = None, verify: bool = False
    ) -> "RepresentationGeometry":
        """Snapshot the head and the tokenizer of a TransformerLens bridge.

        Args:
            bridge: A `TransformerBridge` with unprocessed weights.
            ridge: Added to the diagonal of the covariance. Without it a singular fit raises.
            token_ids: The tokens that the covariance is taken over.
            verify: Whether to run one forward pass, and compare its logits.

        Returns:
            The geometry.

        Raises:
            InputError: If the weights were processed, or as for `from_model`.

        Examples:
            >>> geometry = cc.RepresentationGeometry.from_bridge(bridge)  # doctest: +SKIP
        """
        found = adapters.bridge_readout(bridge, verify)
        tokenizer = bridge.tokenizer
        return cls(
            found.unembedding, ridge, tokenizer=tokenizer, token_ids=token_ids, bias=found.bias, basis=found.basis
        )

    def __repr__(self) -> str:
        return f"<RepresentationGeometry: {self.d_model} × {self.d_vocab}, condition {self.fit.condition_number:.3g}>"

    @property
    def d_vocab(self) -> int:
        """The number of columns of the unembedding."""
        return len(self._rows)

    @property
    def token_ids(self) -> tuple[int, ...]:
        """The population."""
        return tuple(self._population.tolist())

    @property
    def mean(self) -> Tensor:
        """The population's mean vector."""
        return torch.tensor(self._mean)

    def token_vectors(self, tokens: Iterable[Token]) -> Tensor:
        """Columns of the unembedding, which are measurements.

        Args:
            tokens: Ids, or strings that are one token each.

        Returns:
            `[tokens, d]`.

        Raises:
            InputError: If one is no token.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> geometry.token_vectors([0]).tolist()
            [[1.0, 2.0]]
        """
        return self._rows[[self.vocabulary.id_of(token) for token in tokens]].double()

    def logits(self, states: Any, bias: bool = True) -> Tensor:
        """What the head gives.

        Args:
            states: `[..., d]`, after the final norm.
            bias: Whether to add the head's bias.

        Returns:
            `[..., d_vocab]`.

        Raises:
            InputError: If the states have another width, or are not finite.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> geometry.logits([1, 1]).tolist()
            [3.0, 1.0, -1.0, -3.0]
        """
        states = self.checked(states)
        # In chunks, so that the whole unembedding is never held in float64.
        logits = torch.cat([states @ chunk.to(states).T for chunk in self._rows.split(4096)], -1)
        if bias and self._bias is not None:
            return logits + self._bias.to(logits)
        return logits

    def concept_direction(self, pairs: Iterable[Any]) -> ConceptDirection:
        """The mean difference between the tokens of counterfactual pairs.

        Args:
            pairs: Each is `(lo, hi)`, as ids or strings. A string must be exactly one token, with its leading space.

        Returns:
            The direction, as a measurement and as an intervention.

        Raises:
            InputError: If a pair is unusable or repeated, or the pairs cancel.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> geometry.concept_direction([(1, 0), (3, 2)]).measurement.tolist()
            [2.0, 0.0]
        """
        return directions.concept_direction(self, self._rows, self.vocabulary, self.basis, pairs)

    def usable_pairs(self, pairs: Iterable[Any]) -> UsablePairs:
        """Split a word list into the pairs that `concept_direction` accepts, and the others with their reasons.

        Args:
            pairs: Each is `(lo, hi)`, as ids or strings. A string must be exactly one token, with its leading space.

        Returns:
            The named tuple `(kept, dropped)`.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> geometry.usable_pairs([(1, 0), (2, 2)]).kept
            [(1, 0)]
        """
        return directions.usable_pairs(self._rows, self.vocabulary, pairs)

    def categorical(
        self,
        vertices: Any,
        space: Space,
        *,
        labels: Sequence[str] | None = None,
        tolerance: float = 1e-5,
        rank_tolerance: float | None = None,
    ) -> CategoricalGeometry:
        """The shape that some vertices make, in the causal metric.

        Args:
            vertices: `[k, d]`, two or more.
            space: `measurement` for token vectors, or `intervention` for states.
            labels: A name for each vertex.
            tolerance: In a regular simplex, distances agree within this share of their mean.
            rank_tolerance: The relative size below which a singular value does not count. By default, that of rounding.

        Returns:
            Their rank, distances and angles.

        Raises:
            InputError: If the shapes or the tolerances are wrong, or float64 cannot hold the distances.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> shape = geometry.categorical(geometry.token_vectors([0, 1, 2]), "measurement")
            >>> shape.is_simplex, shape.is_regular_simplex
            (True, False)
        """
        return metric.categorical(self, vertices, space, labels, tolerance, rank_tolerance)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file, with the tokenizer in it.

        Args:
            path: The file's name.

        Raises:
            InputError: If the tokenizer is not a fast one, or the file cannot be written.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> geometry.save("geometry.safetensors")
        """
        tokenizer = np.frombuffer(self.vocabulary.serialised(), dtype=np.uint8)
        arrays = {
            "population": self._population,
            "mean": self._mean,
            "covariance": self._covariance,
            "tokenizer": tokenizer,
        }
        tensors = {"rows": self._rows, **{name: torch.tensor(array) for name, array in arrays.items()}}
        if self._bias is not None:
            tensors["bias"] = self._bias
        save_tensors(Path(path), "geometry", FORMAT, tensors, fit=self.fit.model_dump(), basis=self.basis.model_dump())

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "RepresentationGeometry":
        """Read a file that `save` wrote.

        Args:
            path: The file's name.

        Returns:
            The geometry, with its tokenizer.

        Raises:
            InputError: If the file is damaged, holds something else, or comes from a later release.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> geometry.save("geometry.safetensors")
            >>> cc.RepresentationGeometry.load("geometry.safetensors").d_vocab
            4
        """
        with load_tensors(Path(path), "geometry", FORMAT) as (tensors, metadata):
            fit = Fit(**metadata["fit"])
            geometry = cls.__new__(cls)  # The moments are stored, so they are not computed again.
            geometry._rows = tensors["rows"]
            geometry._bias = tensors.get("bias")
            geometry._population = tensors["population"].numpy()
            geometry._mean = tensors["mean"].numpy()
            geometry.basis = GeometryBasis(**metadata["basis"])
            tokenizer = Vocabulary.restored_tokenizer(tensors["tokenizer"].numpy().tobytes())
            geometry.vocabulary = Vocabulary(geometry.d_vocab, tokenizer)
            provenance = fit.model_dump(include={"population", "tokens", "storage_dtype"})
            Metric.__init__(geometry, tensors["covariance"].numpy(), fit.ridge, **provenance)
        return geometry


def _snapshot(unembedding: Any) -> Tensor:
    """A copy on the host, in the stored type, with a row for each token."""
    matrix = unembedding if isinstance(unembedding, Tensor) else finite_tensor(unembedding, "The unembedding")
    if matrix.ndim != 2 or not matrix.numel() or not matrix.is_floating_point() or matrix.is_meta:
        raise InputError(
            f"The unembedding is {list(matrix.shape)}, {matrix.dtype}. Pass real weights, [d_model, d_vocab]."
        )
    if len(matrix) > WIDEST:
        raise InputError(
            f"d_model is {len(matrix):,}, and the limit is {WIDEST:,}. If that is the vocabulary, transpose."
        )
    return matrix.detach().T.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _population(size: int, tokenizer: Any, token_ids: Iterable[int] | None) -> tuple[str, Indices]:
    if token_ids is None and tokenizer is None:
        return "all columns", np.arange(size)
    if token_ids is None:
        ids = np.unique(list(tokenizer.get_vocab().values()))
        if ids[-1] >= size:
            raise InputError(
                f"The dimensions are mismatched: the tokenizer has ids up to {ids[-1]}, and the head has "
                f"{size} tokens. "
                "Use the model's own tokenizer, or name the population with token_ids=."
            )
        return "tokenizer", ids
    ids = np.array([Vocabulary(size).id_of(token) for token in token_ids], dtype=np.intp)
    if len(ids) < 2 or len(np.unique(ids)) < len(ids):
        raise InputError("token_ids must hold at least two ids, each once: every token has the same weight.")
    return "given", np.sort(ids)
