"""Models whose flip rates are known, for comparisons."""

import numpy as np
import pandas as pd

import claimcard as cc


def card_with_flips(rate, seed, data_seed=0, count=2000, approved=0.4, copies=1, **roles):
    """Each approval is lost under the second value with probability `rate`. `seed` decides which ones are."""
    data = np.random.default_rng([data_seed, 0])
    is_approved, region = data.random(count) < approved, data.choice(["north", "south"], count, p=[0.8, 0.2])
    chance = np.where(region == "south", *np.broadcast_to(rate, 2)[::-1])
    is_lost = np.random.default_rng([seed, 1]).random(count) < chance
    frame = pd.DataFrame({"x": data.random(count).repeat(2), "region": region.repeat(2), "sex": ["F", "M"] * count})
    frame["out"] = np.column_stack([is_approved, is_approved & ~is_lost]).ravel()
    frame = pd.concat([frame] * copies, ignore_index=True).assign(pair=lambda rows: rows.index // 2)
    return cc.audit(cc.Recorded("out"), cc.Examples(frame, concept="sex", pair="pair", **roles))
