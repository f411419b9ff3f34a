"""Concept directions from counterfactual pairs of tokens."""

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

# MERGED: Turning strings and ids into single tokens.


Token: TypeAlias = str | int


@dataclass(frozen=True)
class Vocabulary:
    """`size` columns, and the tokenizer that names them, if there is one."""

    size: int
    tokenizer: Any = None

    def id_of(self, token: Any) -> int:
        """A string must be exactly one known token, as written: no marker is added, and its spaces are kept."""
        if isinstance(token, str):
            if self.tokenizer is None:
                raise InputError(f"{token!r} is a string, and this geometry has no tokenizer. Pass token ids.")
            ids = self.tokenizer.encode(token, add_special_tokens=False)
            if len(ids) != 1:
                raise InputError(f"{token!r} is {len(ids)} tokens, and must be one. Check its leading space.")
            if ids[0] == self.tokenizer.unk_token_id and token != self.tokenizer.unk_token:
                raise InputError(f"{token!r} is not in the vocabulary. Choose another word.")
            token = ids[0]
        is_boolean = "bool" in str(getattr(token, "dtype", type(token)))  # True would pass for the id 1.
        try:
            number = -1 if is_boolean else index(token)
        except TypeError:
            number = -1
        if not 0 <= number < self.size:
            raise InputError(f"{token!r} is no token. Pass a string, or an id from 0 to {self.size - 1}.")
        if self.tokenizer is not None and self.tokenizer.convert_ids_to_tokens(number) is None:
            raise InputError(f"The id {number} is a spare row of the head, which no text maps to. Choose a real token.")
        return number

    def label(self, token: Token, number: int) -> str:
        """A token as the user wrote it, or else as the tokenizer spells it."""
        if isinstance(token, str):
            return token
        return self.tokenizer.decode([number]) if self.tokenizer else str(number)

    def usable(self, words: Iterable[str]) -> list[int]:
        """The distinct ids of those words that are one token."""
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
            raise InputError("Only a fast tokenizer can be saved with a geometry. Fit with token_ids= in its place.")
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


UNKNOWN_SITE = "an unnamed readout"


@dataclass(frozen=True, eq=False)
class ConceptDirection:
    """The mean of `W_U[:, hi] − W_U[:, lo]` over pairs `(lo, hi)`. Nothing is normalised.

    Attributes:
        measurement: That mean, g.
        whitened: M^(-1/2) g.
        intervention: M⁻¹ g. It is an algebraic construction, as `intervention_kind` says: no state was observed.
        differences: `[pairs, d]`, each pair's own.
        dispersion: The root mean square distance of the pairs from their mean, in the metric. One pair has none,
            which is no sign of confidence.
        token_ids: Each pair's two ids.
        labels: Each pair's two tokens, as texts.
        basis: Where the vectors live.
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
        """The subspace that reads along g and writes along M⁻¹ g, for `audit(candidate=...)` and for edits.

        It belongs to the readout site. Any other site has another basis, and needs `transfer(site)`.

        Args:
            position: The tokens that it applies to.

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
        """An edit at the readout that raises `hi` over `lo` by so many logits, on average over the pairs.

        Args:
            logits: How far to raise it.
            position: The tokens to edit.

        Returns:
            The edit.

        Raises:
            InputError: If the geometry came from a tensor, and so has no site.

        Examples:
            >>> module, tokenizer = language_model.module, language_model.tokenizer
            >>> geometry = cc.RepresentationGeometry.from_model(module, tokenizer, ridge=1e-4)
            >>> direction = geometry.concept_direction([("bad", "good")])
            >>> edit = direction.steer(2.0)
        """
        if self.basis.site is None:
            raise InputError(
                "This geometry came from a tensor, and has no site. Use Add(site, direction.intervention)."
            )
        # The contrast moves by g·M⁻¹g for each unit of M⁻¹g, so this step moves it by one logit.
        return Add(Site(self.basis.site, position=position), self.intervention / self.whitened.square().sum(), logits)


class UsablePairs(NamedTuple):
    """A word list, split in two.

    Attributes:
        kept: The pairs that can make a direction.
        dropped: Each of the others, with the reason.

    Examples:
        >>> geometry = cc.RepresentationGeometry([[1.0, -1, 1, -1], [2, 2, -2, -2]])  # M = diag(1, 4)
        >>> kept, dropped = geometry.usable_pairs([(1, 0), (2, 2)])
    """

    kept: list[tuple[Token, Token]]
    dropped: list[tuple[Any, str]]


class _Pairs:
    """Pairs as they are accepted, one by one."""

    def __init__(self, rows: Tensor, vocabulary: Vocabulary) -> None:
        self.rows = rows
        self.vocabulary = vocabulary
        self.labels: dict[tuple[int, int], tuple[str, str]] = {}
        self.differences: list[Tensor] = []

    def add(self, pair: Any) -> None:
        if isinstance(pair, str | set) or not hasattr(pair, "__len__") or len(pair) != 2:
            raise InputError(f"{pair!r} is no pair. Pass a list of (lo, hi), such as [(' king', ' queen')].")
        lo, hi = map(self.vocabulary.id_of, pair)
        if lo == hi:
            raise InputError(f"The pair {pair!r} is one token twice. Remove it.")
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
    accepted = _Pairs(rows, vocabulary)
    for pair in pairs:
        accepted.add(pair)
    if not accepted.differences:
        raise InputError("There are no pairs. Pass at least one (lo, hi).")
    differences = torch.stack(accepted.differences)
    mean = differences.mean(0)
    if mean.abs().max() <= 8 * torch.finfo(mean.dtype).eps * differences.abs().max():
        raise InputError("The pairs cancel, so their mean is zero. Orient them alike, each as (lo, hi).")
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
    accepted = _Pairs(rows, vocabulary)
    result = UsablePairs([], [])
    for pair in pairs:
        try:
            accepted.add(pair)
        except InputError as error:
            result.dropped.append((pair, str(error)))
        else:
            result.kept.append((pair[0], pair[1]))
    return result
