"""What a ranking of features found, as plain data."""

from functools import partial
from typing import TYPE_CHECKING, Literal

from claimcard.core.record import Record
from claimcard.mechanism.patching.result import EFFECT_TITLES, Cell, Contrasted, effect_cells, input_effect
from claimcard.report.document import Blocks, Chart, Document, Paragraph, Table, number
from claimcard.report.figures import BLUE, PALE, VERMILION, drawing, intervals

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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


# MERGED: The report of a ranking of a sparse autoencoder's features.


LIMIT = "A feature's AUC shows what it responds to. Only its effect shows what the model does with it."
CAPTION = "A feature can predict the concept and have no effect. Lines are 95% intervals. Each is patched on its own."


def _features_document(found: FeatureRanking) -> Document:
    by_auc = sorted(found.features, key=lambda feature: -feature.auc)
    rows = []
    for place, each in enumerate(found.features, start=1):
        places = str(place), str(by_auc.index(each) + 1)
        rows.append([str(each.index), *places, f"{each.auc:.2f}", *effect_cells(each.effect), f"{each.active:.0%}"])
    blocks: Blocks = [
        f"{input_effect(found)} The whole site gives {number(found.site_effect.mean)}. The autoencoder leaves "
        f"{found.unexplained:.0%} of the variance unexplained, and the edits keep that error.",
        Paragraph(LIMIT, "callout"),
        Chart("features", partial(_figure, found), CAPTION) if found.features else None,
        Table(["Feature", "By effect", "By AUC", "AUC", *EFFECT_TITLES, "Active"], rows, caption="Features"),
    ]
    return Document(f"Features at {found.site}", blocks)


def _figure(found: FeatureRanking) -> "Figure":
    rows = range(len(found.features))
    with drawing(8, 1.6 + 0.22 * len(rows)) as figure:
        left, right = figure.subplots(1, 2, sharey=True)
        left.plot([feature.auc for feature in found.features], rows, "o", color=BLUE)
        left.set(title="Is it decodable?", xlabel="held-out AUC", xlim=(0.48, 1.02), ylim=(len(rows) - 0.5, -0.5))
        left.set_yticks(rows, [f"feature {feature.index}" for feature in found.features])
        right.axvline(0, color=PALE)
        intervals(
            right, [(f.effect.mean, f.effect.low, f.effect.high) for f in found.features], VERMILION, "the feature"
        )
        right.axvline(found.site_effect.mean, color="black", linestyle="--", linewidth=1, label="the whole site")
        right.set(title="Is it used?", xlabel="change of the output")
        figure.legend(loc="outside lower center", ncols=2)
    return figure
