"""Fitting a subspace at a model's site."""

from torch import nn

from claimcard.core.site import Site
from claimcard.core.subspace import Subspace
from claimcard.data.examples import Examples
from claimcard.geometry.fits import Fitter
from claimcard.geometry.targets import as_matrix
from claimcard.measure.design import targets_of
from claimcard.models.sessions import opened
from claimcard.models.subject import Subject, as_subject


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
