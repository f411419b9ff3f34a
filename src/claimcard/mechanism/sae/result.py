"""The result of ranking a sparse autoencoder's features, and its report."""

from functools import partial
from typing import TYPE_CHECKING, Literal

from claimcard.core.record import Record
from claimcard.mechanism.patching.result import EFFECT_TITLES, Cell, Contrasted, effect_cells, input_effect
from claimcard.report.document import Blocks, Chart, Document, Paragraph, Table, number
from claimcard.report.figures import BLUE, PALE, VERMILION, drawing, intervals

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CAVEAT = "A feature's AUC shows what it responds to. Only its effect shows what the model does with it."
CAPTION = "A feature can predict the concept and have no effect. Lines are 95% intervals. Features are patched singly."


class Feature(Record):
    """A feature's AUC (oriented to be at least 0.5), its patching effect, and its fraction of active rows."""

    index: int
    auc: float
    active: float
    effect: Cell


class FeatureRanking(Contrasted):
    """An autoencoder's features: how well each predicts the concept, and the effect of patching it.

    Attributes:
        model: The model's name.
        first, second, output: The contrast: how `output` changes from the first concept value to the second.
        metric, metric_definition: As in `Scan`.
        pairs: The number of pairs that were patched.
        input_effect: The effect of changing the input itself.
        site: The site whose activations were encoded.
        site_effect: The effect of patching the whole site.
        unexplained: The fraction of the activations' variance that the autoencoder does not reconstruct.
        features: In descending order of effect.
    """

    kind: Literal["features"] = "features"
    site: str
    site_effect: Cell
    unexplained: float
    features: list[Feature]

    def _document(self) -> Document:
        return _features_document(self)


def _features_document(ranking: FeatureRanking) -> Document:
    by_auc = sorted(ranking.features, key=lambda feature: -feature.auc)
    rows = []
    for position, feature in enumerate(ranking.features, start=1):
        ranks = str(position), str(by_auc.index(feature) + 1)
        rows.append(
            [str(feature.index), *ranks, f"{feature.auc:.2f}", *effect_cells(feature.effect), f"{feature.active:.0%}"]
        )
    blocks: Blocks = [
        f"{input_effect(ranking)} Patching the whole site changes it by {number(ranking.site_effect.mean)}. The "
        f"autoencoder leaves {ranking.unexplained:.0%} of the variance unexplained, and the edits preserve that error.",
        Paragraph(CAVEAT, "callout"),
        Chart("features", partial(_figure, ranking), CAPTION) if ranking.features else None,
        Table(["Feature", "By effect", "By AUC", "AUC", *EFFECT_TITLES, "Active"], rows, caption="Features"),
    ]
    return Document(f"Features at {ranking.site}", blocks)


def _figure(ranking: FeatureRanking) -> "Figure":
    rows = range(len(ranking.features))
    with drawing(8, 1.6 + 0.22 * len(rows)) as figure:
        left, right = figure.subplots(1, 2, sharey=True)
        left.plot([feature.auc for feature in ranking.features], rows, "o", color=BLUE)
        left.set(title="Is it decodable?", xlabel="held-out AUC", xlim=(0.48, 1.02), ylim=(len(rows) - 0.5, -0.5))
        left.set_yticks(rows, [f"feature {feature.index}" for feature in ranking.features])
        right.axvline(0, color=PALE)
        intervals(
            right, [(f.effect.mean, f.effect.low, f.effect.high) for f in ranking.features], VERMILION, "the feature"
        )
        right.axvline(ranking.site_effect.mean, color="black", linestyle="--", linewidth=1, label="the whole site")
        right.set(title="Is it used?", xlabel="change of the output")
        figure.legend(loc="outside lower center", ncols=2)
    return figure
