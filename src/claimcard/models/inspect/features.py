"""Views of a session that controls need: the raw inputs as features, and a language model's other tokens."""

from collections import Counter
from dataclasses import replace
from itertools import chain

import numpy as np
from torch.nn.functional import adaptive_avg_pool1d, adaptive_avg_pool2d

from claimcard.core.arrays import Floats, Ids, Indices
from claimcard.core.layout import first_tensor
from claimcard.core.site import Site
from claimcard.data.rows import Rows
from claimcard.models.inputs.encoding import Encoded
from claimcard.models.inputs.positions import select_in_text
from claimcard.models.running.session import Session

MOST_FEATURES = 1024
THUMBNAIL = 16
RECURS_IN = 8  # Texts.


def input_features(encoded: Encoded, rows: Indices) -> Floats:
    """What the input offers with no model: counts of the commonest tokens, a thumbnail, or the numbers themselves."""
    if encoded.tokens:
        return _token_counts([encoded.tokens[row].ids for row in rows])
    features: dict[int, Floats] = {}
    width = 0
    for batch in encoded.batches(rows, 256):
        values = first_tensor((batch.calls[0].args, batch.calls[0].kwargs))
        assert values is not None
        values = values.cpu().double()
        if values.ndim == 4:  # [rows, channels, height, width]
            size = (min(THUMBNAIL, values.shape[2]), min(THUMBNAIL, values.shape[3]))
            values = adaptive_avg_pool2d(values, size)
        flat = values.reshape(len(values), 1, -1)
        # Batches may differ in shape, so all are pooled to the width of the first.
        width = width or min(flat.shape[-1], MOST_FEATURES)
        pooled = adaptive_avg_pool1d(flat, width)[:, 0]  # [rows, width]
        features.update(zip(batch.items, pooled.numpy(), strict=True))
    return np.array([features[item] for item in range(len(rows))])


def _token_counts(texts: list[Ids]) -> Floats:
    """`[texts, tokens]`: a bag of words, over the tokens that occur in the most texts."""
    counts = list(map(Counter, texts))
    texts_with = Counter(chain.from_iterable(counts))
    vocabulary = [token for token, _ in texts_with.most_common(MOST_FEATURES)]
    table = np.zeros((len(texts), len(vocabulary)))
    for row, count in enumerate(counts):
        table[row] = [count[token] for token in vocabulary]
    return table


def token_types(encoded: Encoded, site: Site, rows: Indices) -> Indices | None:
    """The token at the site in each text. Where that hardly varies, the text's rarest token that still recurs."""
    if not (tokens := encoded.tokens):
        return None
    if isinstance(site.position, int):
        site = replace(site, position="last")
    at_site = []
    for row in rows:
        at_site.append(tokens[row].ids[select_in_text(site, encoded, row)[-1]])
    if max(Counter(at_site).values()) <= len(rows) / 2:
        return np.array(at_site)

    texts_with: Counter[int] = Counter()
    for row in rows:
        texts_with.update(set(tokens[row].ids))

    def rarest_that_recurs(token: int) -> tuple[bool, int, int]:
        return texts_with[token] < RECURS_IN, texts_with[token], token

    return np.array([min(tokens[row].ids, key=rarest_that_recurs) for row in rows])


def over_vocabulary(session: Session, inputs: Rows, pair: Indices | None = None) -> Session:
    """The same language model on these inputs, with every token as an answer."""
    interface = replace(session.encoded.interface, answers=(), score=None, generate=None, judge=None)
    marks = inputs.marks and [replace(own, answers=()) for own in inputs.marks]
    return Session(Encoded(interface, replace(inputs, marks=marks), pair))
