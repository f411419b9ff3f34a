"""`Subspace`, the common representation of every candidate.

A probe direction, an eraser, a set of neurons and autoencoder features are all projections. Representing them in one
form means that each edit and check is implemented once.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.core.tensor_files import load_tensors, save_tensor_file, tensor_file
from claimcard.network.tensors import finite_tensor

FORMAT = 2  # Format 1 has no `step`.


@dataclass(frozen=True)
class Origin:
    """How a subspace was fitted, and the model (a fingerprint of its weights) and site that it belongs to."""

    method: str
    model: str | None = None
    site: str | None = None


@dataclass(frozen=True, eq=False, init=False)
class Subspace:
    """A projection, possibly oblique. An activation's component in it is `(state - centre) @ read @ write.T`.

    Args:
        read: `[d, k]`, which maps an activation to coordinates.
        write: `[d, k]`, which maps coordinates back to an activation. `read.T @ write` must be the identity.
        centre: `[d]`, the activation whose coordinates are zero. By default, the zero vector.
        origin: The fitting method, weights and site. Set it with `marked`.
        step: `[d]`, the concept's natural change within the subspace, which is a dose of 1 for `Add` and `steer`. A
            card's subspace has one.

    Raises:
        InputError: If the shapes do not agree, a value is not finite, or the matrices do not form a projection.

    Examples:
        >>> oblique = cc.Subspace(read=[1.0, 1.0], write=[1.0, 0.0])
        >>> oblique.erase([2.0, 3.0]).tolist()
        [-3.0, 3.0]
    """

    read: Tensor
    write: Tensor
    centre: Tensor
    origin: Origin | None
    step: Tensor | None

    def __init__(
        self, read: Any, write: Any, centre: Any = None, origin: Origin | None = None, step: Any = None
    ) -> None:
        read = _as_columns(read, "read")
        write = _as_columns(write, "write")
        if read.shape != write.shape:
            raise InputError(f"read is {list(read.shape)} and write is {list(write.shape)}. Both must be [d, k].")
        centre = read.new_zeros(len(read)) if centre is None else finite_tensor(centre, "centre")
        step = None if step is None else finite_tensor(step, "step").clone()
        for name, vector in (("centre", centre), ("step", step)):
            if vector is not None and vector.shape != (len(read),):
                raise InputError(
                    f"{name} has shape {list(vector.shape)}. It must be [{len(read)}], like one activation."
                )
        if not _is_projection(read, write):
            raise InputError(
                "read.T @ write is not the identity, so these matrices do not form a projection. To project onto the "
                "span of some directions, use Subspace.orthogonal(basis)."
            )
        for name, value in (("read", read), ("write", write), ("centre", centre)):
            object.__setattr__(self, name, value.clone())
        object.__setattr__(self, "origin", origin)
        object.__setattr__(self, "step", step)

    @classmethod
    def orthogonal(cls, basis: Any, centre: Any = None) -> "Subspace":
        """Create the orthogonal projection onto the span of some directions.

        Args:
            basis: `[d, k]` with a direction in each column, or `[d]` for one. They need not be orthonormal.
            centre: `[d]`, the activation whose coordinates are zero.

        Returns:
            A subspace whose `read` and `write` are the same orthonormal basis.

        Raises:
            InputError: If the directions are zero or linearly dependent.

        Examples:
            >>> cc.Subspace.orthogonal([0.0, 2.0]).coordinates([5.0, 3.0]).tolist()
            [3.0]
        """
        basis = _as_columns(basis, "basis")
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
        unit = (q * r.diagonal().sign()).to(basis)  # Undo any sign flips made by QR.
        return cls(unit, unit, centre)

    @classmethod
    def units(cls, width: int, indices: Iterable[int], centre: Any = None) -> "Subspace":
        """Create an axis-aligned subspace of neurons, channels or attention head features.

        Args:
            width: The number of features in an activation.
            indices: The features to include, counted from 0.
            centre: `[width]`, the activation whose coordinates are zero.

        Returns:
            A subspace with one dimension for each index.

        Raises:
            InputError: If there are no indices, or one is repeated or out of range.

        Examples:
            >>> cc.Subspace.units(16, [3, 7]).rank
            2
        """
        chosen = [int(index) for index in indices]
        if not chosen or len(set(chosen)) < len(chosen) or not 0 <= min(chosen) <= max(chosen) < width:
            raise InputError(f"The unit indices are {chosen!s:.60}. Pass distinct indices from 0 to {width - 1}.")
        axes = (torch.arange(width)[:, None] == torch.tensor(chosen)).float()
        return cls(axes, axes, centre)

    def marked(self, method: str, model: str | None = None, site: Site | str | None = None) -> "Subspace":
        """Record the subspace's origin, so that using it on other weights or at another site raises an error.

        Args:
            method: How the subspace was found.
            model: The fingerprint of the weights that it belongs to. By default, any.
            site: The site that it belongs to. By default, any.

        Returns:
            A copy with that `origin`.

        Examples:
            >>> cc.Subspace.units(16, [3]).marked("neurons", site="1").origin.site
            '1'
        """
        return replace(self, origin=Origin(method, model, None if site is None else str(site)))

    @property
    def width(self) -> int:
        """d, the number of features in an activation."""
        return self.read.shape[0]

    @property
    def rank(self) -> int:
        """k, the number of dimensions. A fit that finds nothing has rank 0, and its edits have no effect."""
        return self.read.shape[1]

    def coordinates(self, states: Any) -> Tensor:
        """Compute the coordinates of activations in the subspace: `(states - centre) @ read`.

        Args:
            states: `[..., d]`.

        Returns:
            The coordinates, `[..., k]`.

        Raises:
            InputError: If the activations have the wrong width, or are not finite.

        Examples:
            >>> cc.Subspace.units(3, [2]).coordinates([4.0, 5.0, 6.0]).tolist()
            [6.0]
        """
        states = finite_tensor(states, "states")
        if states.shape[-1:] != (self.width,):
            raise InputError(f"states has shape {list(states.shape)}. This subspace expects [..., {self.width}].")
        return (states - self.centre.to(states)) @ self.read.to(states)

    def erase(self, states: Any) -> Tensor:
        """Remove the activations' component in the subspace.

        Args:
            states: `[..., d]`.

        Returns:
            Activations of the same shape, whose coordinates in the subspace are zero.

        Raises:
            InputError: If the activations have the wrong width, or are not finite.

        Examples:
            >>> cc.Subspace.units(3, [2]).erase([4.0, 5.0, 6.0]).tolist()
            [4.0, 5.0, 0.0]
        """
        states = finite_tensor(states, "states")
        return states - self.coordinates(states) @ self.write.to(states).T

    def transfer(self, site: Site | str | None = None) -> "Subspace":
        """Allow a fitted subspace to be used on any model. By calling this you assert that the bases agree.

        Args:
            site: The site at which it may be used. By default, any.

        Returns:
            The same projection, no longer tied to its weights.

        Raises:
            InputError: If the site cannot be parsed.

        Examples:
            >>> fitted = cc.Subspace.units(16, [3]).marked("neurons", site="1")
            >>> fitted.transfer("0").origin.site
            '0'
        """
        if self.origin is None:
            return self
        target = None if site is None else str(Site.parse(site))
        return replace(self, origin=replace(self.origin, model=None, site=target))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the subspace and its origin as a safetensors file.

        Args:
            path: The file to write.

        Raises:
            InputError: If the file cannot be written, or already exists and is another kind of file.

        Examples:
            >>> cc.Subspace.units(16, [3, 7]).save("neurons.safetensors")
        """
        save_tensor_file(Path(path), "subspace", subspace_to_bytes(self))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Subspace":
        """Read a subspace from a file.

        Args:
            path: A file that `save` wrote.

        Returns:
            The subspace, with its origin.

        Raises:
            InputError: If the file is missing or damaged, contains no subspace, or has a newer format.

        Examples:
            >>> cc.Subspace.units(16, [3, 7]).save("neurons.safetensors")
            >>> cc.Subspace.load("neurons.safetensors").rank
            2
        """
        return _load_file(Path(path))


def subspace_to_bytes(subspace: Subspace) -> bytes:
    tensors = {name: getattr(subspace, name) for name in ("read", "write", "centre")}
    if subspace.step is not None:
        tensors["step"] = subspace.step
    return tensor_file("subspace", FORMAT, tensors, origin=subspace.origin and asdict(subspace.origin))


def subspace_from_bytes(content: bytes) -> Subspace:
    with TemporaryDirectory() as folder:  # safetensors reads metadata only from a file.
        path = Path(folder, "subspace.safetensors")
        path.write_bytes(content)
        return _load_file(path)


def _load_file(path: Path) -> Subspace:
    with load_tensors(path, "subspace", FORMAT) as (tensors, metadata):
        return Subspace(**tensors, origin=metadata["origin"] and Origin(**metadata["origin"]))


def _is_projection(read: Tensor, write: Tensor) -> bool:
    read = read.detach().cpu().double()
    write = write.detach().cpu().double()
    error = (read.T @ write - torch.eye(read.shape[1])).abs()  # [k, k]
    # In an oblique projection large terms cancel, so the rounding error grows with their magnitude.
    tolerance = 1e-4 + 1e-6 * (read.abs().T @ write.abs())
    return not bool((error > tolerance).any())


def _as_columns(value: Any, name: str) -> Tensor:
    matrix = finite_tensor(value, name)
    if matrix.ndim not in (1, 2) or not len(matrix):
        raise InputError(f"{name} is {list(matrix.shape)}. It must be [d, k], or [d] for one direction.")
    return matrix.unsqueeze(1) if matrix.ndim == 1 else matrix
