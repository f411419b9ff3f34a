"""A language model's readout, equipped with the causal inner product derived from its unembedding."""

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
from claimcard.research.readout.metric import CategoricalGeometry, Fit, Metric, Space, mean_and_covariance

FORMAT = 1
MAX_D_MODEL = 16_384


class RepresentationGeometry(Metric):
    """The causal inner product of an unembedding. The weights and the tokenizer are copied.

    Args:
        unembedding: `[d_model, d_vocab]`.
        ridge: ε in M = Σ + εI, where Σ is the covariance of the token vectors. Required if Σ is singular.
        tokenizer: Allows tokens to be specified as strings.
        token_ids: The tokens used to compute Σ. By default, the tokenizer's, or all columns if there is no tokenizer.
        bias: The head's bias. It does not affect the metric, but `logits` includes it.
        basis: The model and site that the vectors belong to. `from_model` and `from_bridge` set it.

    Attributes:
        fit: The token population, dtypes, rank, thresholds, condition number and ridge.
        basis: The model and site that the vectors belong to.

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
            raise InputError(f"ridge is {ridge!r}. Pass a finite, non-negative number.")
        self._rows = _snapshot(unembedding)
        self._bias = None if bias is None else finite_tensor(bias, "bias").detach().to("cpu", copy=True)
        if self._bias is not None and self._bias.shape != (self.d_vocab,):
            raise InputError(
                f"The dimensions are mismatched: bias is {list(self._bias.shape)}, for {self.d_vocab} tokens."
            )
        self.basis = basis or GeometryBasis(has_bias=bias is not None)
        self.vocabulary = Vocabulary(self.d_vocab, copy.deepcopy(tokenizer))
        population, self._population = _population(self.d_vocab, tokenizer, token_ids)
        self._mean, covariance = mean_and_covariance(self._rows, self._population)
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
        """Build the geometry from a Hugging Face causal decoder's head, whose input is the final norm's output.

        The model is inspected but not run, unless `verify` is true.

        Args:
            model: The decoder, with its language-model head.
            tokenizer: Allows tokens to be specified as strings.
            ridge: Added to the diagonal of the covariance. Required if the covariance is singular.
            token_ids: The tokens used to compute the covariance.
            verify: Whether to run one forward pass and check that the readout reproduces its logits.

        Returns:
            The geometry, with its readout site in `basis.site`.

        Raises:
            InputError: If the logits are not a linear readout of the final norm, or if inspection cannot confirm
                that they are and `verify` is false.

        Examples:
            >>> module, tokenizer = language_model.module, language_model.tokenizer
            >>> geometry = cc.RepresentationGeometry.from_model(module, tokenizer, ridge=1e-4)
            >>> geometry.basis.site
            'transformer.ln_f'
        """
        readout = adapters.model_readout(model, verify)
        return cls(
            readout.unembedding, ridge, tokenizer=tokenizer, token_ids=token_ids, bias=readout.bias, basis=readout.basis
        )

    @classmethod
    def from_bridge(
        cls, bridge: Any, *, ridge: float | None = None, token_ids: Iterable[int] | None = None, verify: bool = False
    ) -> "RepresentationGeometry":
        """Build the geometry from the head and the tokenizer of a TransformerLens bridge.

        Args:
            bridge: A `TransformerBridge` with unprocessed weights.
            ridge: Added to the diagonal of the covariance. Required if the covariance is singular.
            token_ids: The tokens used to compute the covariance.
            verify: Whether to run one forward pass and check that the readout reproduces its logits.

        Returns:
            The geometry.

        Raises:
            InputError: If the weights were processed, or as for `from_model`.

        Examples:
            >>> geometry = cc.RepresentationGeometry.from_bridge(bridge)  # doctest: +SKIP
        """
        readout = adapters.bridge_readout(bridge, verify)
        tokenizer = bridge.tokenizer
        return cls(
            readout.unembedding, ridge, tokenizer=tokenizer, token_ids=token_ids, bias=readout.bias, basis=readout.basis
        )

    def __repr__(self) -> str:
        return f"<RepresentationGeometry: {self.d_model} × {self.d_vocab}, condition {self.fit.condition_number:.3g}>"

    @property
    def d_vocab(self) -> int:
        """The number of columns of the unembedding."""
        return len(self._rows)

    @property
    def token_ids(self) -> tuple[int, ...]:
        """The ids of the tokens used to compute the covariance."""
        return tuple(self._population.tolist())

    @property
    def mean(self) -> Tensor:
        """The mean vector of the tokens in `token_ids`."""
        return torch.tensor(self._mean)

    def token_vectors(self, tokens: Iterable[Token]) -> Tensor:
        """Return the tokens' columns of the unembedding, which are vectors in measurement space.

        Args:
            tokens: Ids, or strings that are one token each.

        Returns:
            `[tokens, d]`.

        Raises:
            InputError: If a token is invalid.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> geometry.token_vectors([0]).tolist()
            [[1.0, 2.0]]
        """
        return self._rows[[self.vocabulary.id_of(token) for token in tokens]].double()

    def logits(self, states: Any, bias: bool = True) -> Tensor:
        """Apply the head to activations.

        Args:
            states: Activations `[..., d]`, after the final norm.
            bias: Whether to add the head's bias.

        Returns:
            `[..., d_vocab]`.

        Raises:
            InputError: If the activations have the wrong width or are not finite.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> geometry.logits([1, 1]).tolist()
            [3.0, 1.0, -1.0, -3.0]
        """
        states = self.checked(states)
        # Chunking avoids a float64 copy of the whole unembedding.
        logits = torch.cat([states @ chunk.to(states).T for chunk in self._rows.split(4096)], -1)
        if bias and self._bias is not None:
            return logits + self._bias.to(logits)
        return logits

    def concept_direction(self, pairs: Iterable[Any]) -> ConceptDirection:
        """Compute the mean difference between the tokens of counterfactual pairs.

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
        """Split a word list into the pairs that `concept_direction` accepts, and those it rejects, with reasons.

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
        """Describe the polytope spanned by a set of vertices, in the causal metric.

        Args:
            vertices: `[k, d]`, with k at least 2.
            space: `measurement` for token vectors, or `intervention` for activations.
            labels: A name for each vertex.
            tolerance: The largest range of pairwise distances, relative to their mean, for a regular simplex.
            rank_tolerance: Relative threshold below which a singular value is zero. By default, the rounding error.

        Returns:
            Their rank, distances and angles.

        Raises:
            InputError: If a shape or tolerance is invalid, or the distances are not representable in float64.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> shape = geometry.categorical(geometry.token_vectors([0, 1, 2]), "measurement")
            >>> shape.is_simplex, shape.is_regular_simplex
            (True, False)
        """
        return metric.categorical(self, vertices, space, labels, tolerance, rank_tolerance)

    def save(self, path: str | PathLike[str]) -> None:
        """Save the geometry and its tokenizer to one safetensors file.

        Args:
            path: The file path.

        Raises:
            InputError: If the tokenizer is not a fast tokenizer, or the file cannot be written.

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
        """Load a geometry written by `save`.

        Args:
            path: The file path.

        Returns:
            The geometry, with its tokenizer.

        Raises:
            InputError: If the file is damaged, is not a geometry, or was written by a later release.

        Examples:
            >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
            >>> geometry.save("geometry.safetensors")
            >>> cc.RepresentationGeometry.load("geometry.safetensors").d_vocab
            4
        """
        with load_tensors(Path(path), "geometry", FORMAT) as (tensors, metadata):
            fit = Fit(**metadata["fit"])
            geometry = cls.__new__(cls)  # Skip __init__, which would recompute the stored moments.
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
    """Return a CPU copy of the unembedding in its original dtype, with one row per token."""
    matrix = unembedding if isinstance(unembedding, Tensor) else finite_tensor(unembedding, "The unembedding")
    if matrix.ndim != 2 or not matrix.numel() or not matrix.is_floating_point() or matrix.is_meta:
        raise InputError(
            f"The unembedding is {list(matrix.shape)}, {matrix.dtype}. Pass floating-point weights, [d_model, d_vocab]."
        )
    if len(matrix) > MAX_D_MODEL:
        raise InputError(
            f"d_model is {len(matrix):,}, above the limit of {MAX_D_MODEL:,}. If that is the vocabulary size, "
            "transpose the matrix."
        )
    return matrix.detach().T.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _population(size: int, tokenizer: Any, token_ids: Iterable[int] | None) -> tuple[str, Indices]:
    if token_ids is None and tokenizer is None:
        return "all columns", np.arange(size)
    if token_ids is None:
        ids = np.unique(list(tokenizer.get_vocab().values()))
        if ids[-1] >= size:
            raise InputError(
                f"The dimensions are mismatched: the tokenizer has ids up to {ids[-1]}, but the head has {size} "
                "tokens. Use the model's own tokenizer, or pass token_ids=."
            )
        return "tokenizer", ids
    ids = np.array([Vocabulary(size).id_of(token) for token in token_ids], dtype=np.intp)
    if len(ids) < 2 or len(np.unique(ids)) < len(ids):
        raise InputError(
            "token_ids must contain at least two ids and no duplicates, since tokens are weighted equally."
        )
    return "given", np.sort(ids)
