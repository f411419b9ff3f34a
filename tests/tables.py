"""A small census, and models of it whose use of each column is known."""

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder


def census(count=800, seed=0):
    rng = np.random.default_rng(seed)
    sex = rng.choice(["Female", "Male"], count)
    married = rng.random(count) < 0.5
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 80, count),
            "skill": rng.normal(size=count).round(3),
            "sex": sex,
            "role": np.where(married, np.where(sex == "Male", "Husband", "Wife"), "Single"),
            "town": pd.Categorical(rng.choice(["north", "south", "east"], count)),
        }
    )
    frame["paid"] = np.where(rng.random(count) < expit(2 * frame.skill + 1.5 * (sex == "Male") - 1), "high", "low")
    return frame


def pipeline(frame, columns=("skill", "sex", "town")):
    columns = list(columns)
    numbers = [name for name in columns if frame[name].dtype.kind in "if"]
    encode = make_column_transformer(
        (SimpleImputer(), numbers), (OneHotEncoder(), [name for name in columns if name not in numbers])
    )
    return make_pipeline(encode, LogisticRegression()).fit(frame[columns], frame.paid)


def with_a_proxy(seed, carried=1.0, count=2000):
    """Ten columns that the model reads. `c3` follows the concept by `carried`, and `c7` follows it but is not read."""
    rng = np.random.default_rng(seed)
    concept = rng.integers(2, size=count)
    frame = pd.DataFrame(rng.normal(size=(count, 10)), columns=[f"c{index}" for index in range(10)])
    frame["c3"] += carried * concept
    frame["c7"] += 1.5 * concept
    weights = rng.uniform(0.5, 1.5, 10) * rng.choice([-1, 1], 10)
    weights[7] = 0
    return lambda rows: expit(np.asarray(rows) @ weights), frame, concept
