"""Candidate subspaces fitted to states. Every fit works within labels, so that it does not pick up the task."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError, listing
from claimcard.core.site import Site
from claimcard.core.stats import within
from claimcard.data.examples import Examples
from claimcard.evidence.design import targets_of
from claimcard.evidence.targets import Targets, as_matrix, prepared, rounding_level
from claimcard.model.subject import Subject, as_subject
from claimcard.network.operations import opened
from claimcard.network.subspace import Origin, Subspace

PROBE_PENALTY = 1e-2


class Fitter:
    """States, factored once for any number of fits and refits."""

    def __init__(self, states: Floats, label: Indices) -> None:
        self.label = label
        self.centre = states.mean(0)
        self.residuals = within(label, states)
        self.rounding = rounding_level(states)

    @cached_property
    def factors(self) -> tuple[Floats, Floats, Floats]:
        """The singular value decomposition `u, s, v` of the residuals, less what is only rounding."""
        u, s, vt = np.linalg.svd(self.residuals, full_matrices=False)
        kept = s > max(self.rounding, 1e-7 * s[0])
        return u[:, kept], s[kept], vt[kept].T

    def fit(self, method: str, values: Floats) -> Subspace:
        """Fit one of `FITS` to a concept's `Targets.values`."""
        if method not in FITS:
            raise InputError(f"Unknown fit {method!r}. Use one of {listing(FITS)}.")
        concept = span(within(self.label, values), 1e-9 * float(np.linalg.norm(values)))
        read, write = FITS[method](self, concept)
        return Subspace(read, write, self.centre, Origin(method))


def span(columns: Floats, negligible: float) -> Floats:
    """An orthonormal basis of the columns' span."""
    if not columns.size:
        return np.zeros((len(columns), 0))
    u, s, _ = np.linalg.svd(columns, full_matrices=False)
    return u[:, s > negligible]


def _mean_shift(fitter: Fitter, concept: Floats) -> tuple[Floats, Floats]:
    basis = span(fitter.residuals.T @ concept, fitter.rounding)
    return basis, basis


def _leace(fitter: Fitter, concept: Floats) -> tuple[Floats, Floats]:
    u, s, v = fitter.factors
    # Whitened, the states are u. Project there on what covaries with the concept, and undo the whitening to write.
    whitened = span(u.T @ concept, 1e-7)
    return v / s @ whitened, v * s @ whitened


def _probe(fitter: Fitter, concept: Floats) -> tuple[Floats, Floats]:
    u, s, v = fitter.factors
    # Ridge weights are v diag(s / (s² + λ)) uᵀ y, with λ a share of the mean eigenvalue.
    penalty = PROBE_PENALTY * (s**2).sum() / max(len(s), 1)
    shrink = s / (s**2 + penalty)
    basis = span(v * shrink @ span(u.T @ concept, 1e-7), 0)
    return basis, basis


# Each takes an orthonormal basis of the concept's within-label residuals, and returns the read and write matrices.
FITS: dict[str, Callable[[Fitter, Floats], tuple[Floats, Floats]]] = {
    "mean_shift": _mean_shift,
    "leace": _leace,
    "probe": _probe,
}


def _fit(method: str, states: Any, concept: Any, label: Any, numeric: bool) -> Subspace:
    matrix, targets = prepared(states, concept, label, None, numeric)
    return Fitter(matrix, targets.label).fit(method, targets.values)


def mean_shift(states: Any, concept: Any, label: Any = None, *, numeric: bool = False) -> Subspace:
    """The span of the differences between the concept's mean states, pooled within labels.

    Args:
        states: `[n, d]`.
        concept: Each row's concept value.
        label: Each row's task label. The fit is made within labels, so that it does not pick up the task.
        numeric: Whether the concept is a quantity, and not a set of categories.

    Returns:
        A subspace centred on the mean state. Its rank is 0 if the fit finds nothing.

    Raises:
        InputError: If the states are not finite, the lengths differ, or the concept has one value.

    Examples:
        >>> cc.mean_shift(inputs, scanner).rank
        1
    """
    return _fit("mean_shift", states, concept, label, numeric)


def leace(states: Any, concept: Any, label: Any = None, *, numeric: bool = False) -> Subspace:
    """The smallest change that leaves states uncorrelated with the concept (Belrose et al. 2023), unshrunk.

    Args:
        states: `[n, d]`.
        concept: Each row's concept value.
        label: Each row's task label. The fit is made within labels, so that it does not pick up the task.
        numeric: Whether the concept is a quantity, and not a set of categories.

    Returns:
        A subspace centred on the mean state. Its rank is 0 if the fit finds nothing.

    Raises:
        InputError: If the states are not finite, the lengths differ, or the concept has one value.

    Examples:
        >>> erased = cc.leace(inputs, scanner).erase(inputs)
        >>> cc.linear_probe(erased, scanner, group=torch.arange(400) // 2).decodable
        False
    """
    return _fit("leace", states, concept, label, numeric)


def probe_direction(states: Any, concept: Any, label: Any = None, *, numeric: bool = False) -> Subspace:
    """The span of a ridge probe's weights. A null result on it never shows that the concept is unused.

    Args:
        states: `[n, d]`.
        concept: Each row's concept value.
        label: Each row's task label. The fit is made within labels, so that it does not pick up the task.
        numeric: Whether the concept is a quantity, and not a set of categories.

    Returns:
        A subspace centred on the mean state. Its rank is 0 if the fit finds nothing.

    Raises:
        InputError: If the states are not finite, the lengths differ, or the concept has one value.

    Examples:
        >>> cc.probe_direction(inputs, scanner).rank
        1
    """
    return _fit("probe", states, concept, label, numeric)


def mean_weights(values: Floats, label: Indices) -> Floats:
    """`[k, n]`. Multiplied with states, it gives each one-hot value's within-label mean, up to a common offset."""
    return to_floats(np.linalg.pinv(within(label, values), rtol=1e-9))


# MERGED: The plane in which to look along a candidate.


def along(candidate: Subspace, states: Floats) -> Floats:
    """`[n, 2]`: the candidate's largest direction, and the largest direction of what it leaves."""
    centred = states - states.mean(0)
    inside = centred @ to_floats(candidate.read) @ to_floats(candidate.write).T
    return np.column_stack([_first_component(inside), _first_component(centred - inside)])


def _first_component(centred: Floats) -> Floats:
    _, _, axes = np.linalg.svd(centred, full_matrices=False)
    return centred @ axes[0]


# MERGED: Controls for a candidate: subspaces of its rank, fitted to the concept shuffled within labels.


def refits(
    fitter: Fitter, targets: Targets, fit: str, rank: int, count: int, rng: np.random.Generator
) -> list[Subspace]:
    """A shuffle keeps a chance correlation with the real concept. Where the concept dominates the states, that alone
    finds the candidate again, and such a control cannot lose. So the correlation is taken out before the fit.
    """
    concept = span(within(targets.label, targets.values), 1e-9 * float(np.linalg.norm(targets.values)))
    columns = np.arange(max(rank, 1)) % targets.values.shape[1]
    controls = []
    for _ in range(count):
        values = np.column_stack([targets.shuffled(rng).values[:, column] for column in columns])
        values = within(targets.label, values)
        controls.append(fitter.fit(fit, values - concept @ (concept.T @ values)))
    return controls


# MERGED: Fitting a subspace at a model's site.


def fit_subspace(
    model: nn.Module | Subject, examples: Examples, site: Site | str, method: str = "mean_shift"
) -> Subspace:
    """Fit a concept's subspace at one site, on all the examples and within their labels.

    Args:
        model: A module or a `Subject`.
        examples: With the concept, and the labels if there are any. Pairs are not needed.
        site: Where to fit.
        method: `mean_shift`, `leace` or `probe`.

    Returns:
        The subspace, which records the weights and the site that it belongs to.

    Raises:
        InputError: If the site or the method is unknown, or the states are not finite.

    Examples:
        >>> cc.fit_subspace(model, examples, "1", "leace").rank
        1
    """
    site, targets = Site.parse(site), targets_of(examples)
    with opened(as_subject(model), examples) as session:
        states = as_matrix(session.capture([site])[site], f"The state at {str(site)!r}")
        weights = session.fingerprint
    return Fitter(states, targets.label).fit(method, targets.values).marked(method, weights, site)
