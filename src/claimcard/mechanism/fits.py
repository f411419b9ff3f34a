"""Closed-form fits of candidate subspaces to activations. Each works within labels, so as not to fit the task."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from claimcard.core import linalg
from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.errors import InputError, listing
from claimcard.core.site import Site
from claimcard.core.stats import within
from claimcard.data.examples import Examples
from claimcard.evidence.design import targets_of
from claimcard.evidence.targets import Targets, as_matrix, prepare_probe_inputs, rounding_level
from claimcard.model.subject import Subject, as_subject
from claimcard.network.operations import open_session
from claimcard.network.subspace import Origin, Subspace

PROBE_PENALTY = 1e-2


class Fitter:
    """Activations whose decomposition is computed once and reused across fits."""

    def __init__(self, states: linalg.Matrix, label: Indices) -> None:
        states = linalg.placed(states)
        self.label = label
        self.centre = to_floats(states.mean(0))
        self.residuals = linalg.within(label, states)
        self.rounding = rounding_level(states)

    @cached_property
    def factors(self) -> tuple[Floats, Floats, Floats]:
        """The singular value decomposition `u, s, v` of the residuals, without components at rounding level."""
        u, s, vt = linalg.svd(self.residuals)
        significant = s > max(self.rounding, 1e-7 * s[0])
        return u[:, significant], s[significant], vt[significant].T

    def fit(self, method: str, values: Floats) -> Subspace:
        """Fit one of `FITS` to a concept's `Targets.values`."""
        if method not in FITS:
            raise InputError(f"Unknown fit {method!r}. Use one of {listing(FITS)}.")
        read, write = FITS[method](self, _concept_basis(self.label, values))
        return Subspace(read, write, self.centre, Origin(method))


def span(columns: Floats, tolerance: float) -> Floats:
    """Return an orthonormal basis of the columns' span, ignoring singular values up to `tolerance`."""
    if not columns.size:
        return np.zeros((len(columns), 0))
    u, s, _ = np.linalg.svd(columns, full_matrices=False)
    return u[:, s > tolerance]


def _concept_basis(label: Indices, values: Floats) -> Floats:
    return span(within(label, values), 1e-9 * float(np.linalg.norm(values)))


def _mean_shift(fitter: Fitter, concept: Floats) -> tuple[Floats, Floats]:
    basis = span(to_floats(fitter.residuals.T @ linalg.beside(fitter.residuals, concept)), fitter.rounding)
    return basis, basis


def _leace(fitter: Fitter, concept: Floats) -> tuple[Floats, Floats]:
    u, s, v = fitter.factors
    # u holds the whitened activations. Project onto what covaries with the concept there, and unwhiten to write.
    whitened = span(u.T @ concept, 1e-7)
    return v / s @ whitened, v * s @ whitened


def _probe(fitter: Fitter, concept: Floats) -> tuple[Floats, Floats]:
    u, s, v = fitter.factors
    # Ridge weights are v diag(s / (s² + λ)) uᵀ y, where λ is a fraction of the mean eigenvalue.
    penalty = PROBE_PENALTY * (s**2).sum() / max(len(s), 1)
    shrink = s / (s**2 + penalty)
    basis = span(v * shrink @ span(u.T @ concept, 1e-7), 0)
    return basis, basis


# Each fit maps an orthonormal basis of the concept's within-label residuals to the read and write matrices.
FITS: dict[str, Callable[[Fitter, Floats], tuple[Floats, Floats]]] = {
    "mean_shift": _mean_shift,
    "leace": _leace,
    "probe": _probe,
}


def _fit(method: str, states: Any, concept: Any, label: Any, numeric: bool) -> Subspace:
    matrix, targets = prepare_probe_inputs(states, concept, label, None, numeric)
    return Fitter(matrix, targets.label).fit(method, targets.values)


def mean_shift(states: Any, concept: Any, label: Any = None, *, numeric: bool = False) -> Subspace:
    """Fit the span of the differences between the concept values' mean activations, pooled within labels.

    Args:
        states: The activations, `[n, d]`.
        concept: Each row's concept value.
        label: Each row's task label. The fit is made within labels, so that it does not capture the task.
        numeric: Whether the concept is numeric rather than categorical.

    Returns:
        A subspace centred on the mean activation. Its rank is 0 if the fit finds nothing.

    Raises:
        InputError: If the activations are not finite, the lengths differ, or the concept has only one value.

    Examples:
        >>> cc.mean_shift(inputs, scanner).rank
        1
    """
    return _fit("mean_shift", states, concept, label, numeric)


def leace(states: Any, concept: Any, label: Any = None, *, numeric: bool = False) -> Subspace:
    """Fit LEACE, the smallest edit that decorrelates activations from the concept (Belrose et al. 2023).

    The covariance is estimated without shrinkage.

    Args:
        states: The activations, `[n, d]`.
        concept: Each row's concept value.
        label: Each row's task label. The fit is made within labels, so that it does not capture the task.
        numeric: Whether the concept is numeric rather than categorical.

    Returns:
        A subspace centred on the mean activation. Its rank is 0 if the fit finds nothing.

    Raises:
        InputError: If the activations are not finite, the lengths differ, or the concept has only one value.

    Examples:
        >>> erased = cc.leace(inputs, scanner).erase(inputs)
        >>> cc.linear_probe(erased, scanner, group=torch.arange(400) // 2).decodable
        False
    """
    return _fit("leace", states, concept, label, numeric)


def probe_direction(states: Any, concept: Any, label: Any = None, *, numeric: bool = False) -> Subspace:
    """Fit the span of a ridge probe's weights. A null result on it never shows that the concept is unused.

    Args:
        states: The activations, `[n, d]`.
        concept: Each row's concept value.
        label: Each row's task label. The fit is made within labels, so that it does not capture the task.
        numeric: Whether the concept is numeric rather than categorical.

    Returns:
        A subspace centred on the mean activation. Its rank is 0 if the fit finds nothing.

    Raises:
        InputError: If the activations are not finite, the lengths differ, or the concept has only one value.

    Examples:
        >>> cc.probe_direction(inputs, scanner).rank
        1
    """
    return _fit("probe", states, concept, label, numeric)


def mean_weights(values: Floats, label: Indices) -> Floats:
    """`[k, n]`: weights that map activations to each one-hot value's within-label mean, up to a common offset."""
    return to_floats(np.linalg.pinv(within(label, values), rtol=1e-9))


def candidate_plane(candidate: Subspace, states: Floats) -> Floats:
    """`[n, 2]`: coordinates on the first principal component within the candidate, and on the first outside it."""
    centred = states - states.mean(0)
    inside = centred @ to_floats(candidate.read) @ to_floats(candidate.write).T
    return np.column_stack([_first_component(inside), _first_component(centred - inside)])


def _first_component(centred: Floats) -> Floats:
    _, _, axes = np.linalg.svd(centred, full_matrices=False)
    return centred @ axes[0]


def shuffled_refits(
    fitter: Fitter, targets: Targets, fit: str, rank: int, count: int, rng: np.random.Generator
) -> list[Subspace]:
    """Fit `count` control subspaces of the given rank to concept values shuffled within labels.

    A shuffle retains a chance correlation with the real concept. If the concept dominates the activations, that
    correlation alone recovers the candidate, which then cannot beat the control. It is removed before each fit.
    """
    concept = _concept_basis(targets.label, targets.values)
    columns = np.arange(max(rank, 1)) % targets.values.shape[1]
    controls = []
    for _ in range(count):
        values = np.column_stack([targets.shuffled(rng).values[:, column] for column in columns])
        values = within(targets.label, values)
        controls.append(fitter.fit(fit, values - concept @ (concept.T @ values)))
    return controls


def fit_subspace(
    model: nn.Module | Subject, examples: Examples, site: Site | str, method: str = "mean_shift"
) -> Subspace:
    """Fit a concept's subspace at one site, on all the examples and within their labels.

    Args:
        model: A module or a `Subject`.
        examples: The inputs, their concept values and any labels. Pairs are not needed.
        site: The site whose activations are fitted.
        method: `mean_shift`, `leace` or `probe`.

    Returns:
        The subspace, which records the weights and the site that it belongs to.

    Raises:
        InputError: If the site or the method is unknown, or the activations are not finite.

    Examples:
        >>> cc.fit_subspace(model, examples, "1", "leace").rank
        1
    """
    site, targets = Site.parse(site), targets_of(examples)
    with open_session(as_subject(model), examples) as session:
        states = as_matrix(session.capture([site])[site], f"The activation at {str(site)!r}")
        weights = session.fingerprint
    return Fitter(states, targets.label).fit(method, targets.values).marked(method, weights, site)
