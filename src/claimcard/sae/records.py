"""What a ranking of features found, as plain data."""

from typing import Literal
from claimcard.core.record import Record
from claimcard.patching.records import Cell, Contrasted
from claimcard.report.document import Document

class Feature(Record):
    """A feature's AUC, taken the better way round, beside the effect of patching it. `active` is a share of rows."""

    index: int
    auc: float
    active: float
    effect: Cell


class FeatureRanking(Contrasted):
    """An autoencoder's features: how well each tells the concept, and what patching it does.

    Attributes:
        model: The model's name.
        first, second, output: The contrast: how `output` changes from the first concept value to the second.
        pairs: The number of pairs that were patched.
        input_effect: The effect of changing the input itself.
        site: Where the features were read.
        site_effect: The effect of patching the whole site.
        unexplained: The share of the states' variance that is left in the reconstruction error.
        features: From the largest effect down.
    """

    kind: Literal["features"] = "features"
    site: str
    site_effect: Cell
    unexplained: float
    features: list[Feature]

    def _document(self) -> Document:
        return _features_document(self)
