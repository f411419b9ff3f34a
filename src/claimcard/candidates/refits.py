"""Controls for a candidate: subspaces of its rank, fitted to the concept shuffled within labels."""

import numpy as np

from claimcard.core.stats import within
from claimcard.core.subspace import Subspace
from claimcard.geometry.fits import Fitter, span
from claimcard.geometry.targets import Targets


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
