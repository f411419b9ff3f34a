"""The one value that every source of candidates yields."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.core.tensor_files import load_tensors, save_tensors
from claimcard.core.tensors import finite_tensor

FORMAT = 1


@dataclass(frozen=True)
class Origin:
    """How a subspace was fitted, and the model (a fingerprint of its weights) and site that it belongs to."""

    method: str
    model: str | None = None
    site: str | None = None


@dataclass(frozen=True, eq=False, init=False)
class Subspace:
    """A projection, which may be oblique. A state's part in it is `(state - centre) @ read @ write.T`.

    Args:
        read: `[d, k]`, giving a state's coordinates.
        write: `[d, k]`, turning coordinates back into a state. `read.T @ write` must be the identity.
        centre: `[d]`, the state whose coordinates are zero. The origin unless given.
    """

    read: Tensor
    write: Tensor
    centre: Tensor
    origin: Origin | None

    def __init__(self, read: Any, write: Any, centre: Any = None, origin: Origin | None = None) -> None:
        read, write = _columns(read, "read"), _columns(write, "write")
        if read.shape != write.shape:
            raise InputError(f"read is {list(read.shape)} and write is {list(write.shape)}. Both must be [d, k].")
        centre = read.new_zeros(len(read)) if centre is None else finite_tensor(centre, "centre")
        if centre.shape != (len(read),):
            raise InputError(f"centre is {list(centre.shape)}. It must be [{len(read)}], like one state.")
        left, right = read.detach().cpu().double(), write.detach().cpu().double()
        rounding = 1e-4 + 1e-6 * (left.abs().T @ right.abs())
        if bool(((left.T @ right - torch.eye(read.shape[1])).abs() > rounding).any()):
            raise InputError(
                "read.T @ write is not the identity, so these matrices are no projection. "
                "For the span of some directions, use Subspace.orthogonal(basis)."
            )
        for name, value in (("read", read), ("write", write), ("centre", centre)):
            object.__setattr__(self, name, value.clone())
        object.__setattr__(self, "origin", origin)

    @classmethod
    def orthogonal(cls, basis: Any, centre: Any = None) -> "Subspace":
        """The orthogonal projection on the span of the columns of `basis`, `[d, k]`, or on one direction, `[d]`."""
        basis = _columns(basis, "basis")
        exact = basis.cpu().double()
        lengths = exact.norm(dim=0)
        width, rank = exact.shape
        tolerance = 16 * torch.finfo(basis.dtype).eps
        if bool((lengths == 0).any()) or torch.linalg.matrix_rank((exact / lengths).detach(), rtol=tolerance) < rank:
            raise InputError(
                f"The {rank} columns of this [{width}, {rank}] basis are zero or linearly dependent. "
                "Pass [d, k] with one independent direction in each column."
            )
        q, r = torch.linalg.qr(exact / lengths)
        unit = (q * r.diagonal().sign()).to(basis)
        return cls(unit, unit, centre)

    @classmethod
    def units(cls, width: int, indices: Iterable[int], centre: Any = None) -> "Subspace":
        """Some of a state's own coordinates: neurons, channels, or the features of attention heads."""
        chosen = [int(index) for index in indices]
        if not chosen or len(set(chosen)) < len(chosen) or not 0 <= min(chosen) <= max(chosen) < width:
            raise InputError(f"The units are {chosen!s:.60}. Give different indices, from 0 to {width - 1}.")
        axes = (torch.arange(width)[:, None] == torch.tensor(chosen)).float()
        return cls(axes, axes, centre)

    def marked(self, method: str, model: str | None = None, site: Site | str | None = None) -> "Subspace":
        """The same subspace, with a record of how it was found, and of the weights and site that it belongs to."""
        return Subspace(self.read, self.write, self.centre, Origin(method, model, None if site is None else str(site)))

    @property
    def width(self) -> int:
        """d, the number of features in a state."""
        return self.read.shape[0]

    @property
    def rank(self) -> int:
        """k, the number of dimensions. A fit that finds nothing has rank 0, and edits nothing."""
        return self.read.shape[1]

    def coordinates(self, states: Any) -> Tensor:
        """The coordinates, `[..., k]`, of states `[..., d]`."""
        states = finite_tensor(states, "states")
        if states.shape[-1:] != (self.width,):
            raise InputError(f"The states are {list(states.shape)}. This subspace takes [..., {self.width}].")
        return (states - self.centre.to(states)) @ self.read.to(states)

    def erase(self, states: Any) -> Tensor:
        """The states, with their coordinates in this subspace set to zero."""
        states = finite_tensor(states, "states")
        return states - self.coordinates(states) @ self.write.to(states).T

    def transfer(self, site: Site | str | None = None) -> "Subspace":
        """Allow a fitted subspace on any model: at `site`, or at any site if none is named.

        Calling this is your statement that the two places share a basis.
        """
        if self.origin is None:
            return self
        target = None if site is None else str(Site.parse(site))
        return Subspace(self.read, self.write, self.centre, replace(self.origin, model=None, site=target))

    def save(self, path: str | PathLike[str]) -> None:
        """Write a safetensors file."""
        tensors = {name: getattr(self, name) for name in ("read", "write", "centre")}
        save_tensors(Path(path), "subspace", FORMAT, tensors, origin=self.origin and asdict(self.origin))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Subspace":
        """Read a file that `save` wrote."""
        with load_tensors(Path(path), "subspace", FORMAT) as (tensors, metadata):
            return cls(**tensors, origin=metadata["origin"] and Origin(**metadata["origin"]))


def _columns(value: Any, name: str) -> Tensor:
    matrix = finite_tensor(value, name)
    if matrix.ndim not in (1, 2) or not len(matrix):
        raise InputError(f"{name} is {list(matrix.shape)}. It must be [d, k], or [d] for one direction.")
    return matrix.unsqueeze(1) if matrix.ndim == 1 else matrix
