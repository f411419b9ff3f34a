"""A subspace as plain numbers, for a result that is stored as JSON."""

from typing import TYPE_CHECKING

from claimcard.core import torch_modules
from claimcard.core.record import Record

if TYPE_CHECKING:
    from claimcard.core.torch_modules import Subspace


class StoredSubspace(Record):
    """`write` is None where it equals `read`."""

    read: list[list[float]]
    write: list[list[float]] | None
    centre: list[float]
    method: str
    model: str
    site: str

    @classmethod
    def of(cls, subspace: "Subspace", method: str, model: str, site: object) -> "StoredSubspace":
        read, write, centre = subspace.read.tolist(), subspace.write.tolist(), subspace.centre.tolist()
        return cls(
            read=read, write=None if write == read else write, centre=centre, method=method, model=model, site=str(site)
        )

    def restored(self) -> "Subspace":
        return torch_modules.subspace.Subspace(self.read, self.write or self.read, self.centre).marked(
            self.method, self.model, self.site
        )
