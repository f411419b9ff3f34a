"""Interventions on a site. An edit only describes the intervention, and `Subject.run` applies it."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.network.subspace import Subspace
from claimcard.network.tensors import finite_tensor

# An edit's field with fewer axes than this is broadcast to every row.
PER_ROW_AXES = {"donors": 1, "values": 2, "dose": 1, "counts": 1}


@dataclass(frozen=True, eq=False)
class Edit:
    """The base class of all edits.

    An edit adds `dose * (target - activation)` to the activation, projected onto `subspace` if one is given. The target
    is `values` if set, else the unedited activation of the row in `donors`, else the row's own unedited activation.
    `Add` is the exception: it adds `dose * values`. If rows differ in their number of positions, `values` is padded and
    `counts` holds each row's length.
    """

    site: Site
    subspace: Subspace | None = None
    values: Tensor | None = None
    donors: Indices | None = None
    dose: Tensor | None = None
    counts: Indices | None = None

    def _for_items(self, items: Indices) -> "Edit":
        """Return the edit for a subset of the rows that are run."""
        part = copy.copy(self)
        for name, per_row_axes in PER_ROW_AXES.items():
            if (value := getattr(self, name)) is not None and value.ndim >= per_row_axes:
                object.__setattr__(part, name, value[items])
        return part

    def __post_init__(self) -> None:
        if self.subspace is not None and not isinstance(self.subspace, Subspace):
            raise InputError(f"Expected a Subspace, not a {type(self.subspace).__name__}. Use Subspace.orthogonal.")
        origin = self.subspace.origin if self.subspace else None
        if origin and origin.site not in (None, str(self.site)):
            raise _wrong_site_error(str(origin.site), self.site)
        if self.dose is not None and self.dose.ndim > 2:
            raise InputError(f"dose has shape {list(self.dose.shape)}. Pass a scalar, [rows] or [rows, positions].")


class Erase(Edit):
    """Ablate a subspace, by setting the activation's coordinates in it to those of its centre.

    Args:
        site: Where to edit.
        subspace: The subspace to remove. If its centre is the mean activation, this is mean ablation.

    Raises:
        InputError: If `subspace` is not a `Subspace`, or was fitted at another site.

    Examples:
        >>> scanner_column = cc.Subspace.units(4, [3])
        >>> (erased,) = cc.Subject(model).run(inputs, [cc.Erase(":input", scanner_column)])
        >>> torch.allclose(erased[0], erased[1], atol=1e-5)  # A pair's members now get the same outputs.
        True
    """

    def __init__(self, site: Site | str, subspace: Subspace) -> None:
        if subspace is None:
            raise InputError("Erase needs a Subspace. Make one with Subspace.orthogonal or fit_subspace.")
        super().__init__(Site.parse(site), subspace, getattr(subspace, "centre", None))


class Add(Edit):
    """Add `dose` times `vector` to an activation, as in activation steering.

    Args:
        site: Where to edit.
        vector: `[d]`, or `[rows, d]` for one vector per row. Pass a card's subspace to add its natural step.
        dose: A number, or `[rows]`.

    Raises:
        InputError: If the vector or the dose is not numeric and finite.

    Examples:
        >>> pushes = [cc.Add("1", torch.ones(16), dose) for dose in (-1, 0, 1)]
        >>> cc.Subject(model).run(inputs, pushes).shape
        torch.Size([3, 400, 2])
    """

    def __init__(self, site: Site | str, vector: Any, dose: Any = 1.0) -> None:
        if isinstance(vector, Subspace):
            vector = natural_step_at(Site.parse(site), vector)
        super().__init__(Site.parse(site), None, finite_tensor(vector, "vector"), dose=finite_tensor(dose, "dose"))


def natural_step_at(site: Site, subspace: Subspace) -> Tensor:
    """Return a subspace's natural step. `site` may differ from the fitted site only in its position."""
    if subspace.step is None:
        raise InputError(
            "This subspace has no natural step, so the dose has no scale. "
            "Use an audit's card.subspace, or pass a vector."
        )
    fitted_site = subspace.origin and subspace.origin.site
    if fitted_site and replace(Site.parse(fitted_site), position=site.position) != site:
        raise _wrong_site_error(fitted_site, site)
    return subspace.step


def _wrong_site_error(fitted_site: str, site: Site) -> InputError:
    return InputError(
        f"This subspace was fitted at {fitted_site!r}, and {str(site)!r} may have another basis. "
        "Fit a subspace at the new site, or pass subspace.transfer(site) if the bases agree."
    )


class Patch(Edit):
    """Activation patching: replace a site's activations, entirely or within `subspace`.

    Args:
        site: Where to edit.
        states: `[d]`, `[rows, d]` or `[rows, positions, d]`, or a list with each row's `[positions, d]`, as
            `Subject.capture` returns them. If the site has several positions and `states` has no position axis, all
            positions are shifted by the same amount so that their mean matches.
        subspace: The part of the activation to replace. By default, all of it.
        donors: An alternative to `states`: for each row, the index of the input to take its activation from. Token
            positions are resolved separately for each text.
        dose: A multiplier of the change: 1 is the full patch, 0.5 interpolates, and 3 extrapolates. It may be `[rows]`,
            or `[rows, positions]` to edit only some positions.

    Raises:
        InputError: Unless exactly one of `states` and `donors` is given, or if the subspace was fitted at another site.

    Examples:
        >>> clean, patched = cc.Subject(model).run(inputs[:2], [(), cc.Patch("1", donors=[1, 0])])
        >>> torch.allclose(patched, clean.flip(0), atol=1e-5)  # The two rows have exchanged their outputs.
        True
    """

    def __init__(
        self,
        site: Site | str,
        states: Any = None,
        subspace: Subspace | None = None,
        *,
        donors: Any = None,
        dose: Any = None,
    ) -> None:
        if (states is None) == (donors is None):
            raise InputError("Patch needs either states, or donors (row indices), and not both.")
        counts = None
        if isinstance(states, list) and states and all(isinstance(row, Tensor) and row.ndim == 2 for row in states):
            if len({row.shape[1] for row in states}) > 1:
                raise InputError("The rows' states differ in width. To patch attention patterns, pass donors.")
            counts = np.array([len(row) for row in states])
            states = pad_sequence(states, batch_first=True)
        values = None if states is None else finite_tensor(states, "states")
        rows = None if donors is None else row_indices(donors, "donors")
        dose = None if dose is None else finite_tensor(dose, "dose")
        super().__init__(Site.parse(site), subspace, values, rows, dose, counts)


class Rescue(Edit):
    """Restore the row's unedited activation, after an earlier edit in the same run.

    Args:
        site: Where to restore it.
        subspace: The part of the activation to restore. By default, all of it.

    Raises:
        InputError: If the subspace was fitted at another site.

    Examples:
        >>> damage = cc.Add("0", torch.ones(16))
        >>> clean, rescued = cc.Subject(model).run(inputs, [(), (damage, cc.Rescue("1"))])
        >>> torch.allclose(rescued, clean, atol=1e-5)
        True
    """

    def __init__(self, site: Site | str, subspace: Subspace | None = None) -> None:
        super().__init__(Site.parse(site), subspace)


class RotateThrough(Edit):
    """Rotate a site's features before the nonlinearity that follows it, and apply the inverse rotation afterwards.

    This has no effect unless the site has a privileged basis. It must be the only edit in its run, and `values` is the
    rotation matrix.
    """

    def __init__(self, site: Site, rotation: Any) -> None:
        super().__init__(site, None, finite_tensor(rotation, "rotation"))


class Read(Edit):
    """Record the activation after the run's earlier edits, without changing it. Fast paths capture in this way.

    Attributes:
        found: Each row's `[positions, d]` activation, keyed by its index among the rows that were run.
    """

    found: dict[int, Tensor]

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        object.__setattr__(self, "found", {})


def needs_donor(edit: Edit) -> bool:
    return edit.values is None and not isinstance(edit, Read)


Run: TypeAlias = tuple[Edit, ...]


def as_runs(edits: Iterable[Edit | Iterable[Edit]]) -> list[Run]:
    """Normalise `edits` to a list with one tuple of simultaneous edits per run."""
    if not isinstance(edits, Iterable):
        raise InputError("edits must be a list, with an edit or a tuple of edits for each run. Write [edit].")
    runs = [tuple(item) if isinstance(item, Iterable) else (item,) for item in edits]
    for edit in chain(*runs):
        if not isinstance(edit, Edit):
            raise InputError(f"A {type(edit).__name__} is not an edit. Use Erase, Add, Patch or Rescue.")
    return runs


def sites_of(runs: Iterable[Run]) -> tuple[Site, ...]:
    return tuple(dict.fromkeys(edit.site for edit in chain(*runs)))


def run_key_parts(run: Run) -> Iterator[Any]:
    """Yield every value that determines a run's result, for use in a cache key."""
    yield len(run)
    for edit in run:
        yield from (isinstance(edit, Add), str(edit.site), edit.values, edit.donors, edit.dose, edit.counts)
        yield from (edit.subspace.read, edit.subspace.write) if edit.subspace else [None]


def row_indices(value: Any, name: str) -> Indices:
    """Validate `value` and return it as a 1-D array of row indices."""
    rows = np.asarray(value.cpu() if isinstance(value, Tensor) else value)
    if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu" or rows.min() < 0:
        raise InputError(f"{name} must be a flat list of row indices, counted from 0.")
    return rows.astype(np.intp)
