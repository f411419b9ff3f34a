"""A subspace as plain numbers, for a result that is stored as JSON."""

from typing import TYPE_CHECKING

from typing import Any
from claimcard.core import optional
from claimcard.core.record import Record



class StoredSubspace(Record):
    """`write` is None where it equals `read`."""

    read: list[list[float]]
    write: list[list[float]] | None
    centre: list[float]
    method: str
    model: str
    site: str

    @classmethod
    def of(cls, subspace: Any, method: str, model: str, site: object) -> "StoredSubspace":
        read, write, centre = subspace.read.tolist(), subspace.write.tolist(), subspace.centre.tolist()
        return cls(
            read=read, write=None if write == read else write, centre=centre, method=method, model=model, site=str(site)
        )

    def restored(self) -> Any:
        return optional.network_backend().Subspace(self.read, self.write or self.read, self.centre).marked(
            self.method, self.model, self.site
        )
