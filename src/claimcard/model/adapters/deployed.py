"""The adapters for systems whose code is out of reach: an endpoint, and a column of recorded outputs."""

from claimcard.core.errors import InputError
from claimcard.model.adapters.base import Adapter
from claimcard.model.endpoint.endpoint import Endpoint
from claimcard.model.recorded import Recorded


class EndpointAdapter(Adapter):
    """The runner passes all the rows to the endpoint at once, which calls the server concurrently."""

    model: Endpoint
    method = "calls of a chat endpoint"
    accepts_tables = False

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def scale(self) -> str:
        judge = self.model._reader.judge
        return f"the score of the judge {judge.name!r}" if judge else "probabilities of the answers"


class RecordedAdapter(Adapter):
    """An audit reads the outputs from its examples. Nothing else can be done with them."""

    model: Recorded
    method = "recorded outputs"

    @property
    def name(self) -> str:
        return f"the column {self.model.column!r}"

    @property
    def scale(self) -> str:
        return "the recorded outputs"

    def call(self, batch: object) -> None:
        raise InputError("Recorded outputs cannot be computed for new inputs. Audit them, or give the model itself.")
