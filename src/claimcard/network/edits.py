"""What is done to a site. Edits are plain values: `Subject.run` carries them out."""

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


@dataclass(frozen=True, eq=False)
class Edit:
    """The form that all edits share.

    A state moves towards a target, within `subspace` if there is one, by `dose` times the way there. The target is
    `values`, or the unedited state of the row that `donors` names, or else the row's own unedited state. Only `Add`
    differs: it moves by `dose` times `values`. Where rows have different numbers of positions, `values` is padded, and
    `counts` has those numbers.
    """

    site: Site
    subspace: Subspace | None = None
    values: Tensor | None = None
    donors: Indices | None = None
    dose: Tensor | None = None
    counts: Indices | None = None

    def __post_init__(self) -> None:
        if self.subspace is not None and not isinstance(self.subspace, Subspace):
            raise InputError(f"Expected a Subspace, not a {type(self.subspace).__name__}. Use Subspace.orthogonal.")
        origin = self.subspace.origin if self.subspace else None
        if origin and origin.site not in (None, str(self.site)):
            raise InputError(
                f"This subspace was fitted at {origin.site!r}, and {str(self.site)!r} may have another basis. "
                "Fit it there, or pass subspace.transfer(site) if the bases agree."
            )
        if self.dose is not None and self.dose.ndim > 2:
            raise InputError(f"dose is {list(self.dose.shape)}. Give one number, [rows] or [rows, positions].")


class Erase(Edit):
    """Ablate a subspace: set a state's coordinates in it to those of its centre.

    Args:
        site: Where to edit.
        subspace: What to remove. With the mean state as its centre, this is mean ablation.

    Raises:
        InputError: If `subspace` is no `Subspace`, or was fitted at another site.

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
    """Add `dose` times `vector` to a state, as in activation steering.

    Args:
        site: Where to edit.
        vector: `[d]`, or `[rows, d]` for one of each row's own. For a card's subspace it is the natural step.
        dose: A number, or `[rows]`.

    Raises:
        InputError: If the vector or the dose holds anything but finite numbers.

    Examples:
        >>> pushes = [cc.Add("1", torch.ones(16), dose) for dose in (-1, 0, 1)]
        >>> cc.Subject(model).run(inputs, pushes).shape
        torch.Size([3, 400, 2])
    """

    def __init__(self, site: Site | str, vector: Any, dose: Any = 1.0) -> None:
        if isinstance(vector, Subspace):
            vector = step_at(Site.parse(site), vector)
        super().__init__(Site.parse(site), None, finite_tensor(vector, "vector"), dose=finite_tensor(dose, "dose"))


def step_at(site: Site, subspace: Subspace) -> Tensor:
    """A subspace's natural step. It may be added at any position of the place that it was fitted at."""
    if subspace.step is None:
        raise InputError(
            "This subspace has no natural step, so a dose has no size. Use an audit's card.subspace, or pass a vector."
        )
    home = subspace.origin and subspace.origin.site
    if home and replace(Site.parse(home), position=site.position) != site:
        raise InputError(
            f"This subspace was fitted at {home!r}, and {str(site)!r} may have another basis. "
            "Fit it there, or pass subspace.transfer(site) if the bases agree."
        )
    return subspace.step


class Patch(Edit):
    """Activation patching: put other states in place of a site's own, whole or within `subspace`.

    Args:
        site: Where to edit.
        states: `[d]`, `[rows, d]` or `[rows, positions, d]`, or a list with each row's `[positions, d]`, as
            `Subject.capture` returns them. Where a site has several positions
            and the states have none, all positions shift alike until their mean matches.
        subspace: The part of the state to replace. All of it unless given.
        donors: In place of `states`: for each row, the index of the input that gives its state. Each text uses its
            own token positions.
        dose: 1 is the patch itself, 0.5 goes half way, and 3 goes three times as far. It may be `[rows]`, or
            `[rows, positions]` to edit only some positions.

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
                raise InputError("The rows' states differ in width. To patch attention patterns, name donors.")
            counts = np.array([len(row) for row in states])
            states = pad_sequence(states, batch_first=True)
        values = None if states is None else finite_tensor(states, "states")
        rows = None if donors is None else row_indices(donors, "donors")
        dose = None if dose is None else finite_tensor(dose, "dose")
        super().__init__(Site.parse(site), subspace, values, rows, dose, counts)


class Rescue(Edit):
    """Restore the row's own unedited state, after an earlier edit in the same run.

    Args:
        site: Where to restore it.
        subspace: The part of the state to restore. All of it unless given.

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
    """Rotate a site's features on their way into the nonlinearity that reads them, and rotate its result back.

    That changes nothing where the site's basis is free. It is always alone in its run, and `values` is the rotation.
    """

    def __init__(self, site: Site, rotation: Any) -> None:
        super().__init__(site, None, finite_tensor(rotation, "rotation"))


class Read(Edit):
    """Change nothing, and keep the state that the run's earlier edits have led to. That is a capture on a fast path.

    Attributes:
        found: Each row's `[positions, d]`, by its place among the rows that were run.
    """

    found: dict[int, Tensor]

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        object.__setattr__(self, "found", {})


def takes_a_donor(edit: Edit) -> bool:
    return edit.values is None and not isinstance(edit, Read)


Run: TypeAlias = tuple[Edit, ...]


def as_runs(edits: Iterable[Edit | Iterable[Edit]]) -> list[Run]:
    """One tuple of jointly acting edits for each run."""
    if not isinstance(edits, Iterable):
        raise InputError("edits must be a list, with an edit or a tuple of edits for each run. Write [edit].")
    runs = [tuple(item) if isinstance(item, Iterable) else (item,) for item in edits]
    for edit in chain(*runs):
        if not isinstance(edit, Edit):
            raise InputError(f"A {type(edit).__name__} is no edit. Use Erase, Add, Patch or Rescue.")
    return runs


def contents(run: Run) -> Iterator[Any]:
    """All that sets a run's result."""
    yield len(run)
    for edit in run:
        yield from (isinstance(edit, Add), str(edit.site), edit.values, edit.donors, edit.dose, edit.counts)
        yield from (edit.subspace.read, edit.subspace.write) if edit.subspace else [None]


def row_indices(value: Any, name: str) -> Indices:
    """`value` as a flat array of row numbers."""
    rows = np.asarray(value.cpu() if isinstance(value, Tensor) else value)
    if rows.ndim != 1 or not len(rows) or rows.dtype.kind not in "iu" or rows.min() < 0:
        raise InputError(f"{name} must be a flat list of row indices, counted from 0.")
    return rows.astype(np.intp)
