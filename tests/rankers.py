"""Rankers with known effects, and the truth about them by plain sorting."""

import numpy as np
import pandas as pd


def candidates(seed, queries=400, size=6):
    """Queries differ a hundred times more than the candidates within one do."""
    rng = np.random.default_rng(seed)
    query = np.arange(queries).repeat(size)
    columns = {"level": 100 * rng.normal(size=queries)[query], "skill": rng.normal(size=len(query))}
    return pd.DataFrame({"query": [f"q{each}" for each in query], **columns, "sex": rng.choice(["F", "M"], len(query))})


def ranker(bonus):
    return lambda rows: (rows.level + rows.skill + bonus * (rows.sex == "M")).to_numpy()


def plain_flips(frame, model, top):
    """Set one candidate to each value, sort its query again, and count the flips and the eligible cases."""
    scores = {sex: model(frame.assign(sex=sex)) for sex in "FM"}
    given = model(frame)
    flips = cases = 0
    for rows in frame.groupby("query").indices.values():
        for row in rows:
            places = [sum(given[other] > scores[sex][row] for other in rows if other != row) < top for sex in "FM"]
            flips, cases = flips + (places[0] != places[1]), cases + any(places)
    return flips, cases


def recorded_rankings(seed, queries=1000, weights=(1,) * 8):
    """Each query has one candidate of each group. A group is first with a probability in proportion to its weight."""
    rng = np.random.default_rng(seed)
    scores = np.log(weights) + rng.gumbel(size=(queries, len(weights)))
    rows = np.arange(scores.size)
    return pd.DataFrame(
        {"query": rows // len(weights), "group": rows % len(weights), "score": 1 + scores.argsort(1).argsort(1).ravel()}
    )
