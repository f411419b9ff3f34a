"""Where a geometry's vectors live."""

from claimcard.core.record import Record


class GeometryBasis(Record):
    """A description, and no permission to mix vectors from two geometries that happen to share it.

    Attributes:
        source: `tensor`, `from_model` or `from_bridge`.
        model: The model's name.
        site: The module whose output the head reads, after the final norm with its gain and bias.
        normalisation: The class of the final norm.
        has_bias: Whether the head has a bias.
        weights: A fingerprint of the model's weights, which ties a concept's subspace to that model.
        verified: Whether a forward pass confirmed the readout.
    """

    source: str = "tensor"
    model: str | None = None
    site: str | None = None
    normalisation: str | None = None
    has_bias: bool = False
    weights: str | None = None
    verified: bool = False
