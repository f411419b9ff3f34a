"""Views of a session that controls need: the raw inputs as features, and a language model's other tokens."""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from claimcard.core.arrays import Floats, Indices
from claimcard.core.layout import first_tensor
from claimcard.core.site import Site
from claimcard.data.inputs import Inputs
from claimcard.models.inputs.encoding import Encoded
from claimcard.models.inputs.positions import select
from claimcard.models.running.session import Session

MOST_FEATURES = 1024
THUMBNAIL = 16


def input_features(encoded: Encoded, rows: Indices) -> Floats:
    """What the input offers with no model: counts of the commonest tokens, a thumbnail, or the numbers themselves."""
    if tokens := encoded.tokens:
        counts = [Counter(tokens[row].ids) for row in rows]
        common = Counter(token for count in counts for token in count).most_common(MOST_FEATURES)
        return np.array([[count[token] for token, _ in common] for count in counts], dtype=float)
    features: dict[int, Floats] = {}
    for batch in encoded.batches(rows, 256):
        values = first_tensor((batch.calls[0].args, batch.calls[0].kwargs))
        assert values is not None
        values = values.cpu().double()
        if values.ndim == 4:
            values = torch.nn.functional.adaptive_avg_pool2d(
                values, (min(THUMBNAIL, values.shape[2]), min(THUMBNAIL, values.shape[3]))
            )
        values = values.reshape(len(values), 1, -1)
        width = len(next(iter(features.values()))) if features else min(values.shape[-1], MOST_FEATURES)
        features |= dict(
            zip(batch.items, torch.nn.functional.adaptive_avg_pool1d(values, width)[:, 0].numpy(), strict=True)
        )
    return np.array([features[item] for item in range(len(rows))])


def token_types(encoded: Encoded, site: Site, rows: Indices) -> Indices | None:
    """The token at the site in each text. Where that hardly varies, the text's rarest token that still recurs."""
    if not (tokens := encoded.tokens):
        return None
    position = replace(site, position="last") if isinstance(site.position, int) else site
    ends = [
        select(position, encoded, np.array([row]), encoded.length(row), encoded.length(row)).stop[0] for row in rows
    ]
    types = [tokens[row].ids[end - 1] for row, end in zip(rows, ends, strict=True)]
    if Counter(types).most_common(1)[0][1] > len(rows) / 2:
        texts_with = Counter(token for row in rows for token in set(tokens[row].ids))
        types = [
            min(tokens[row].ids, key=lambda token: (texts_with[token] < 8, texts_with[token], token)) for row in rows
        ]
    return np.array(types)


def over_vocabulary(session: Session, inputs: Inputs, pair: Indices | None = None) -> Session:
    """The same language model on these inputs, with every token as an answer."""
    return Session(Encoded(replace(session.encoded.interface, answers=(), score=None), inputs, pair))
