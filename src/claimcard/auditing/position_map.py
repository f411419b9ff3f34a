"""Where in a text or an image the effect travels: a paired patch of one region at a time, at each site."""

from dataclasses import replace

import numpy as np

from claimcard.auditing.card import PositionMap
from claimcard.causal.regions import region_names, regions_at
from claimcard.causal.study import Study
from claimcard.core import progress
from claimcard.core.edits import Patch
from claimcard.core.stats import stream

TEXT_PAIRS, IMAGE_PAIRS = 16, 8


def position_map(study: Study, output: str) -> PositionMap | None:
    """None without pairs, or where no site has positions."""
    is_text = study.session.encoded.tokens is not None
    if study.design != "paired":
        return None
    moves = study.moves.take(study.moves.sample(TEXT_PAIRS if is_text else IMAGE_PAIRS, stream(study.seed, "map")))
    names, edits = region_names(study), {}
    for site in dict.fromkeys(replace(site, position="all") for site in study.sites):
        if (regions := regions_at(study, study.session.tap(site), moves.rows)) is not None:
            for region in np.unique(regions[regions >= 0]).tolist():
                edits[str(replace(site, position=None)), region] = Patch(
                    site, donors=moves.towards, dose=regions == region
                )
    if not edits:
        return None
    column = study.outputs.tested.index(output)
    with progress.stage("Mapping positions"):
        changes = study.changes(list(edits.values()), moves.rows)[..., column] / study.baseline.sigma[0, column]
    sizes = dict(zip(edits, np.sqrt((changes**2).mean(1)).tolist(), strict=True))
    sites, regions_used = list(dict.fromkeys(site for site, _ in edits)), sorted({region for _, region in edits})
    return PositionMap(
        sites=sites,
        regions=[names[region] for region in regions_used],
        effects=[[sizes.get((site, region)) for region in regions_used] for site in sites],
        pairs=len(moves) // 2,
    )
