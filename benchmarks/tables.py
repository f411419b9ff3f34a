"""Time audits of tables relative to the model's own predictions, and measure the memory of a very large audit.

The reference is what a plain script needs: one `predict_proba` over the paired rows, already in the model's form. An
audit also asks for the model's own decisions, so the second ratio adds one `predict`. The models have their default
sizes. Run it with OMP_NUM_THREADS=1. Commands run in this process, so imports are not timed.
"""

import argparse
import contextlib
import io
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import joblib
import numpy as np
import pandas as pd

import claimcard as cc
from claimcard.cli.main import main

LIBRARIES = ("scikit-learn", "LightGBM", "XGBoost")
ROLES = {"label": "income", "group": "household", "by": ["race"]}
FLAGS = ["--pair=pair", "--concept=origin", "--label=income", "--group=household", "--by=race"]
ROWS, LARGE_ROWS, ROWS_FOR_VALUES, BUDGET_GB = 250_000, 5_000_000, 800, 2
CATEGORIES = {"workclass": 8, "education": 16, "marital": 7, "relationship": 6, "race": 5}
STRINGS = {"occupation": 14, "country": 41}


def people(rows, values=2, seed=0):
    """Return a table like Adult: 6 numeric, 6 categorical and 2 string columns, a household id and a label."""
    rng = np.random.default_rng(seed)

    def drawn(name, count):
        weights = 1 / np.arange(1, count + 1)
        codes = rng.choice(count, rows, p=weights / weights.sum())
        return pd.Categorical.from_codes(codes, [f"{name} {code:02}" for code in range(count)])

    frame = pd.DataFrame(
        {
            "age": rng.integers(17, 90, rows),
            "weight": rng.lognormal(12, 0.5, rows).round().astype(int),
            "school_years": rng.integers(1, 17, rows),
            "gain": (rng.lognormal(8, 1, rows) * (rng.random(rows) < 0.1)).round(2),
            "loss": (rng.lognormal(7, 0.3, rows) * (rng.random(rows) < 0.05)).round(2),
            "hours": rng.normal(40, 12, rows).clip(1, 99).round(1),
            **{name: drawn(name, count) for name, count in CATEGORIES.items()},
            **{name: pd.Series(drawn(name, count)).astype("str") for name, count in STRINGS.items()},
            "origin": drawn("origin", values),
        }
    )
    score = -((frame.age - 50) ** 2) / 600 + frame.school_years / 4 + frame.hours / 30 + np.log1p(frame.gain) / 5 - 4.5
    for name in (*CATEGORIES, "origin"):
        score += 0.5 * np.cos(2.0 * frame[name].cat.codes)
    return frame.assign(household=rng.integers(0, rows // 2, rows), income=1 * (rng.logistic(size=rows) < score))


def fitted(library, values=2):
    """Fit a library's classifier with its default settings. Only scikit-learn takes strings, through an encoder."""
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OrdinalEncoder

    frame = people(30_000, values, seed=1)
    inputs = frame.drop(columns=["household", "income"])
    if library == "scikit-learn":
        encoder = make_column_transformer(
            (OrdinalEncoder(), [*CATEGORIES, *STRINGS, "origin"]), remainder="passthrough"
        )
        return make_pipeline(encoder, HistGradientBoostingClassifier(random_state=0)).fit(inputs, frame.income)
    inputs = inputs.astype(dict.fromkeys(STRINGS, "category"))
    if library == "LightGBM":
        from lightgbm import LGBMClassifier

        return LGBMClassifier(n_jobs=1, verbose=-1).fit(inputs, frame.income)
    from xgboost import XGBClassifier

    return XGBClassifier(n_jobs=1, enable_categorical=True).fit(inputs, frame.income)


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def command(*arguments):
    """Run a command quietly, and return the seconds."""
    sys.argv = ["claimcard", *map(str, arguments)]
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            main()
        except SystemExit as stopped:
            if stopped.code:
                raise RuntimeError(said.getvalue()) from None
    return time.perf_counter() - start


def saved(model, folder):
    """Save a model, and return its name for the command."""
    joblib.dump(model, path := folder / "model.joblib")
    (folder / "model.py").write_text(f"import joblib\n\n\ndef load():\n    return joblib.load({str(path)!r})\n")
    return f"{folder / 'model.py'}:load"


def reference(model, frame):
    """Return the seconds of `predict_proba` and of `predict`, over every row with every value of the concept."""
    inputs = frame.drop(columns=["household", "income"])
    if not hasattr(model, "steps"):
        inputs = inputs.astype(dict.fromkeys(STRINGS, "category"))
    values = inputs.origin.dtype
    paired = inputs.take(np.repeat(np.arange(len(inputs)), len(values.categories)))
    paired["origin"] = pd.Categorical.from_codes(np.tile(np.arange(len(values.categories)), len(inputs)), dtype=values)
    return timed(lambda: model.predict_proba(paired))[0], timed(lambda: model.predict(paired))[0]


def in_python(model, frame, folder):
    """Return the seconds to make pairs, audit and save."""
    making, pairs = timed(lambda: cc.make_pairs(frame, cc.ColumnSwap("origin"), **ROLES))
    with contextlib.redirect_stderr(io.StringIO()):
        auditing, card = timed(lambda: cc.audit(model, pairs))
    return making, auditing, timed(lambda: card.save(tempfile.mkdtemp(dir=folder)))[0]


def by_command(model, frame, folder, suffix):
    """Return the seconds of `claimcard pairs`, and of `claimcard audit`, which includes reading and saving."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    source, pairs = folder / f"people{suffix}", folder / f"pairs{suffix}"
    (frame.to_csv if suffix == ".csv" else frame.to_parquet)(source, index=False)
    making = command("pairs", source, "--column=origin", "--out", pairs)
    return making, command("audit", saved(model, folder), pairs, *FLAGS, "--out", folder / "card")


def ratios(folder):
    frame = people(ROWS)
    for library in LIBRARIES:
        model = fitted(library)
        in_python(model, frame[:1000], folder)  # Warms up the imports.
        # The median of three, alternating with the reference.
        runs = [(*reference(model, frame), *in_python(model, frame, folder)) for _ in range(3)]
        scoring, deciding, making, auditing, saving = np.median(runs, axis=0)
        print(f"{library}, {ROWS:,} rows: predict_proba {scoring:.1f} s, predict {deciding:.1f} s")
        ways = {f"Python (save {saving:.1f} s)": (making, auditing)}
        ways |= {f"commands, {suffix}": by_command(model, frame, folder, suffix) for suffix in (".parquet", ".csv")}
        for way, (making, auditing) in ways.items():
            total = making + auditing
            print(
                f"  {way:20} pairs {making:4.1f} s, audit {auditing:4.1f} s: {total / scoring:.2f} × predict_proba, "
                f"{total / (scoring + deciding):.2f} × both",
                flush=True,
            )


def growth(folder):
    model = fitted("XGBoost")
    in_python(model, people(1000), folder)
    for rows in (ROWS // 4, ROWS, 4 * ROWS):
        seconds = sum(in_python(model, people(rows), folder))
        print(f"{rows:9,} rows, 2 values: {seconds:5.1f} s, {1e6 * seconds / rows:.0f} µs a row", flush=True)
    for values in (2, 10, 40, 100):
        seconds = sum(in_python(fitted("XGBoost", values), people(ROWS_FOR_VALUES, values), folder))
        contrasts = values * (values - 1) // 2
        print(
            f"{ROWS_FOR_VALUES:9,} rows, {values} values: {seconds:5.1f} s, {1e3 * seconds / values:.0f} ms a value, "
            f"{1e3 * seconds / contrasts:.0f} ms for each two values",
            flush=True,
        )


def write_large_table(folder):
    people(LARGE_ROWS).to_parquet(folder / "large.parquet")
    return saved(fitted("XGBoost"), folder)


def peak_of_command(folder, *arguments):
    """Return a command's seconds, and its peak memory in MB beyond the libraries and the model."""
    joblib.load(folder / "model.joblib")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = command(*arguments)
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def memory(folder):
    """Run each command in a new process. It inherits the peak of this one, so this part must come first."""
    pairs = folder / "large-pairs.parquet"
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        model = pool.apply(write_large_table, (folder,))
        for arguments in (
            ("pairs", folder / "large.parquet", "--column=origin", "--out", pairs),
            ("audit", model, pairs, *FLAGS, "--out", folder / "large-card"),
        ):
            seconds, peak = pool.apply(peak_of_command, (folder, *arguments))
            print(
                f"claimcard {arguments[0]}, {2 * LARGE_ROWS:,} paired rows in Parquet: {seconds:.0f} s, "
                f"{peak:,.0f} MB of a budget of {BUDGET_GB * 1024:,}",
                flush=True,
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, ratios, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as scratch:
        for name in [only] if only else parts:
            parts[name](Path(scratch))
