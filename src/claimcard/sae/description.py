"""The report of a ranking of a sparse autoencoder's features."""

from functools import partial
from typing import TYPE_CHECKING

from claimcard.patching.description import EFFECT_TITLES, effect_cells, input_effect
from claimcard.report.document import Blocks, Chart, Document, Paragraph, Table
from claimcard.report.formatting import number
from claimcard.report.style import BLUE, PALE, VERMILION, drawing, intervals
from claimcard.sae.records import FeatureRanking

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
