"""Concept directions estimated from counterfactual token pairs, and the lookup of those tokens."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from operator import index
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.network.edits import Add
from claimcard.network.subspace import Origin, Subspace
from claimcard.research.readout.adapters import GeometryBasis
from claimcard.research.readout.metric import Metric

Token: TypeAlias = str | int
UNKNOWN_SITE = "an unnamed readout"


@dataclass(frozen=True)
class Vocabulary:
    """A vocabulary of `size` tokens, with an optional tokenizer for looking them up by string."""

    size: int
    tokenizer: Any = None

    def id_of(self, token: Any) -> int:
        """Return a token's id. A string must encode to one known token, with spaces kept and no special tokens."""
        if isinstance(token, str):
            if self.tokenizer is None:
                raise InputError(f"{token!r} is a string, but this geometry has no tokenizer. Pass token ids.")
            ids = self.tokenizer.encode(token, add_special_tokens=False)
            if len(ids) != 1:
                raise InputError(f"{token!r} is {len(ids)} tokens, but must be one. Check its leading space.")
            if ids[0] == self.tokenizer.unk_token_id and token != self.tokenizer.unk_token:
                raise InputError(f"{token!r} is not in the vocabulary. Choose another word.")
            token = ids[0]
        is_boolean = "bool" in str(getattr(token, "dtype", type(token)))  # True would be accepted as id 1.
        try:
            token_id = -1 if is_boolean else index(token)
        except TypeError:
            token_id = -1
        if not 0 <= token_id < self.size:
            raise InputError(f"{token!r} is not a token. Pass a string or an id from 0 to {self.size - 1}.")
        if self.tokenizer is not None and self.tokenizer.convert_ids_to_tokens(token_id) is None:
            raise InputError(f"The id {token_id} is an unused row of the head, with no token. Choose another id.")
        return token_id

    def label(self, token: Token, token_id: int) -> str:
        """Return a token's display text: the user's string, or else the decoded id."""
        if isinstance(token, str):
            return token
        return self.tokenizer.decode([token_id]) if self.tokenizer else str(token_id)

    def usable(self, words: Iterable[str]) -> list[int]:
        """Return the distinct ids of the words that are single tokens."""
        ids = []
        for word in words:
            try:
                ids.append(self.id_of(word))
            except InputError:
                continue
        return list(dict.fromkeys(ids))

    def serialised(self) -> bytes:
        if self.tokenizer is None:
            return b""
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise InputError("Only a fast tokenizer can be saved with a geometry. Fit with token_ids= instead.")
        special = {name: token for name, token in self.tokenizer.special_tokens_map.items() if isinstance(token, str)}
        return json.dumps({"backend": self.tokenizer.backend_tokenizer.to_str(), "special": special}).encode()

    @staticmethod
    def restored_tokenizer(content: bytes) -> Any:
        if not content:
            return None
        from tokenizers import Tokenizer
        from transformers import PreTrainedTokenizerFast

        stored = json.loads(content)
        return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(stored["backend"]), **stored["special"])


@dataclass(frozen=True, eq=False)
class ConceptDirection:
    """The mean of `W_U[:, hi] − W_U[:, lo]` over pairs `(lo, hi)`. Nothing is normalised.

    Attributes:
        measurement: That mean, g.
        whitened: M^(-1/2) g.
        intervention: M⁻¹ g. It is derived from the weights, not from activations (see `intervention_kind`).
        differences: `[pairs, d]`, the difference for each pair.
        dispersion: The root mean square distance of the pairs from their mean, in the metric. It is 0 for a
            single pair, which does not indicate confidence.
        token_ids: Each pair's two ids.
        labels: Each pair's two tokens, as strings.
        basis: The model and site that the vectors belong to.
        intervention_kind: Always `algebraic`.

    Examples:
        >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
        >>> direction = geometry.concept_direction([(1, 0), (3, 2)])
        >>> direction.dispersion
        0.0
    """

    measurement: Tensor
    whitened: Tensor
    intervention: Tensor
    differences: Tensor
    dispersion: float
    token_ids: tuple[tuple[int, int], ...]
    labels: tuple[tuple[str, str], ...]
    basis: GeometryBasis
    intervention_kind: str = "algebraic"

    def subspace(self, position: int | str | None = "last") -> Subspace:
        """Return the subspace that reads along g and writes along M⁻¹ g, for `audit(candidate=...)` and for edits.

        It is valid only at the readout site. Other sites have a different basis and require `transfer(site)`.

        Args:
            position: The token positions that the subspace applies to.

        Returns:
            A subspace of rank 1.

        Examples:
            >>> module, tokenizer = language_model.module, language_model.tokenizer
            >>> geometry = cc.RepresentationGeometry.from_model(module, tokenizer, ridge=1e-4)
            >>> direction = geometry.concept_direction([("bad", "good")])
            >>> direction.subspace().origin.site
            'transformer.ln_f@last'
        """
        length = self.whitened.norm()
        site = UNKNOWN_SITE if self.basis.site is None else str(Site(self.basis.site, position=position))
        origin = Origin("concept direction", self.basis.weights, site)
        return Subspace(self.measurement / length, self.intervention / length, origin=origin)

    def steer(self, logits: float, position: int | str | None = "all") -> Add:
        """Return an edit at the readout that raises the logit difference `hi` − `lo`, averaged over the pairs.

        Args:
            logits: The increase in the mean logit difference.
            position: The token positions to edit.

        Returns:
            The edit.

        Raises:
            InputError: If the geometry was built from a tensor, so it has no site.

        Examples:
            >>> module, tokenizer = language_model.module, language_model.tokenizer
            >>> geometry = cc.RepresentationGeometry.from_model(module, tokenizer, ridge=1e-4)
            >>> direction = geometry.concept_direction([("bad", "good")])
            >>> edit = direction.steer(2.0)
        """
        if self.basis.site is None:
            raise InputError(
                "This geometry was built from a tensor, so it has no site. Use Add(site, direction.intervention)."
            )
        # Adding M⁻¹g changes the logit difference by g·M⁻¹g, so this step changes it by 1.
        return Add(Site(self.basis.site, position=position), self.intervention / self.whitened.square().sum(), logits)


class UsablePairs(NamedTuple):
    """A list of word pairs, split into usable and unusable pairs.

    Attributes:
        kept: The pairs that `concept_direction` accepts.
        dropped: The other pairs, each with the reason that it was rejected.

    Examples:
        >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
        >>> kept, dropped = geometry.usable_pairs([(1, 0), (2, 2)])
    """

    kept: list[tuple[Token, Token]]
    dropped: list[tuple[Any, str]]


class _PairCollector:
    """Validates token pairs one at a time, and collects their labels and differences."""

    def __init__(self, rows: Tensor, vocabulary: Vocabulary) -> None:
        self.rows = rows
        self.vocabulary = vocabulary
        self.labels: dict[tuple[int, int], tuple[str, str]] = {}
        self.differences: list[Tensor] = []

    def add(self, pair: Any) -> None:
        if isinstance(pair, str | set) or not hasattr(pair, "__len__") or len(pair) != 2:
            raise InputError(f"{pair!r} is not a pair. Pass a list of (lo, hi), such as [(' king', ' queen')].")
        lo, hi = map(self.vocabulary.id_of, pair)
        if lo == hi:
            raise InputError(f"The pair {pair!r} has the same token twice. Remove it.")
        if (lo, hi) in self.labels:
            raise InputError(f"The pair {pair!r} is a duplicate. Remove it.")
        if (hi, lo) in self.labels:
            raise InputError(f"The pair {pair!r} is a reversed duplicate. Remove it.")
        difference = self.rows[hi].double() - self.rows[lo].double()
        if not bool(difference.isfinite().all() and difference.any()):
            raise InputError(f"The difference of the pair {pair!r} is zero or not finite. Remove it.")
        self.labels[lo, hi] = self.vocabulary.label(pair[0], lo), self.vocabulary.label(pair[1], hi)
        self.differences.append(difference)


def concept_direction(
    metric: Metric, rows: Tensor, vocabulary: Vocabulary, basis: GeometryBasis, pairs: Iterable[Any]
) -> ConceptDirection:
    accepted = _PairCollector(rows, vocabulary)
    for pair in pairs:
        accepted.add(pair)
    if not accepted.differences:
        raise InputError("There are no pairs. Pass at least one (lo, hi).")
    differences = torch.stack(accepted.differences)
    mean = differences.mean(0)
    if mean.abs().max() <= 8 * torch.finfo(mean.dtype).eps * differences.abs().max():
        raise InputError("The pairs cancel, so their mean is zero. Order every pair consistently, as (lo, hi).")
    whitened = metric.whiten_measurement(mean)
    return ConceptDirection(
        measurement=mean,
        whitened=whitened,
        intervention=metric.unwhiten_intervention(whitened),
        differences=differences,
        dispersion=float(metric.whiten_measurement(differences - mean).norm() / len(differences) ** 0.5),
        token_ids=tuple(accepted.labels),
        labels=tuple(accepted.labels.values()),
        basis=basis,
    )


def usable_pairs(rows: Tensor, vocabulary: Vocabulary, pairs: Iterable[Any]) -> UsablePairs:
    accepted = _PairCollector(rows, vocabulary)
    result = UsablePairs([], [])
    for pair in pairs:
        try:
            accepted.add(pair)
        except InputError as error:
            result.dropped.append((pair, str(error)))
        else:
            result.kept.append((pair[0], pair[1]))
    return result
