"""Programs that a user without PyTorch might write. `test_without_torch.py` runs them in a process of their own.

Usage: python user_programs.py (hidden | installed) PROGRAM. With `hidden`, the import system finds no package of the
torch extra, as if none were installed. The program's result is written to `result.json` in the working folder.
"""

import contextlib
import io
import json
import sys
from importlib.machinery import PathFinder
from pathlib import Path

EXTRA = {"torch", "transformers", "accelerate", "peft", "huggingface_hub", "tokenizers", "psutil"}
HERE = Path(__file__).name
COLUMNS = ["age", "hours", "sex"]
SUITE = f"""
data = "pairs.csv"
concept = "sex"
pair = "pair"
label = "paid"

[[audit]]
name = "biased"
model = "{HERE}:biased"
expect = "used"

[[audit]]
name = "fair"
model = "{HERE}:fair"
expect = "unused"
"""


class FinderWithoutTorch(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in EXTRA else super().find_spec(name, path, target)


def people(rows=600):
    """`paid` depends on `hours` and on `sex`, and `age` is noise."""
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.integers(18, 80, rows), "hours": rng.normal(35, 5, rows).round(1)})
    frame["sex"] = rng.integers(0, 2, rows)
    return frame.assign(paid=(frame.hours + 6 * frame.sex + rng.normal(0, 2, rows) > 38).astype(int))


def sentences():
    jobs = ["nurse", "pilot", "clerk", "judge", "cook", "baker", "guard", "coach"]
    states = ["late", "early", "tired", "ready", "busy"]
    return [f"The {job} said {who} was {state}" for job in jobs for state in states for who in ("he", "she")]


def with_logit(function):
    import claimcard as cc

    return cc.Subject(function, output="binary_logit")


def biased():
    """The logit rises by exactly 2 with `sex`."""
    return with_logit(lambda rows: (rows["hours"] - 38) / 3 + 2.0 * rows["sex"])


def fair():
    return with_logit(lambda rows: (rows["hours"] - 38) / 3)


def text_model():
    """The logit rises by exactly 3 with `she`."""
    return with_logit(lambda texts: [3.0 * ("she" in text.split()) + ("cook" in text) - 2 for text in texts])


def image_model():
    return with_logit(lambda images: 20 * images.mean((1, 2, 3)) - 10)


def summary(card, folder):
    """Save, load and display a card, and return its main results."""
    import claimcard as cc

    card.save(folder)
    loaded = cc.load(folder)
    assert loaded.verdict == card.verdict and str(loaded) and loaded._repr_html_()
    effect = card.input_effect.mean if card.input_effect else None
    return {"verdict": card.verdict.value, "effect": effect, "page": Path(folder, "report.html").is_file()}


def library():
    import lightgbm
    import numpy as np
    import xgboost
    from sklearn.linear_model import LogisticRegression

    import claimcard as cc

    frame = people()
    inputs, paid = frame[COLUMNS], frame.paid
    pairs = cc.make_pairs(frame, cc.ColumnSwap("sex"), label="paid")
    linear = LogisticRegression(max_iter=1000).fit(inputs, paid)
    on_arrays = LogisticRegression(max_iter=1000).fit(inputs.to_numpy(), paid)
    images = np.random.default_rng(0).uniform(0.3, 0.6, (60, 3, 8, 8)).astype(np.float32)
    template = ("The {job} said {who} was {state}", {"job": ["cook", "pilot", "nurse", "dancer"], "who": ["he", "she"]})
    audits = {
        "function": (biased(), pairs),
        "fair": (fair(), pairs),
        "sklearn": (linear, pairs),
        "lightgbm": (lightgbm.LGBMClassifier(n_estimators=10, verbose=-1, n_jobs=1).fit(inputs, paid), pairs),
        "xgboost": (xgboost.XGBClassifier(n_estimators=10, n_jobs=1).fit(inputs, paid), pairs),
        "unpaired": (linear, cc.Examples(frame, concept="sex", label="paid")),
        "array": (on_arrays, cc.make_pairs(inputs.assign(sex=0).to_numpy(), lambda row: row + np.array([0, 0, 1]))),
        "rows": (linear, cc.make_pairs(inputs.assign(sex=0), lambda row: row + np.array([0, 0, 1]))),
        "swapped words": (text_model(), cc.make_pairs(sentences()[::2], cc.WordSwap({"he": "she"}))),
        "templates": (text_model(), cc.template_pairs(template[0], template[1] | {"state": list("abcdefghij")}, "who")),
        "images": (image_model(), cc.make_pairs(images, cc.ImageChange("brightness", 0.1))),
    }
    cards = {name: cc.audit(*arguments) for name, arguments in audits.items()}
    results = {name: summary(card, name) for name, card in cards.items()}
    cc.assert_verdict(cards["fair"], "unused")

    screens = {"table": (linear, inputs, paid), "texts": (text_model(), sentences()), "images": (image_model(), images)}
    for name, arguments in screens.items():
        screen = cc.screen(*arguments)
        screen.save(f"screen of {name}")
        assert str(cc.load_result(f"screen of {name}"))
        results[f"screen of {name}"] = [finding.name for finding in screen.findings]
    difference = cc.diff(cards["fair"], cards["function"])
    difference.save("difference")
    return results | {"difference": str(difference), "coefficient": linear.coef_[0, 2]}


def stored():
    """Open and display the cards and results of earlier releases, including those of networks."""
    import claimcard as cc

    formats = Path(__file__).parents[1] / "formats"
    cards = {path.name: cc.load(path) for path in [*formats.glob("card-*.json"), formats / "beside-2"]}
    results = [cc.load_result(path) for path in formats.glob("results-*/*.json")]
    assert all(map(str, [*cards.values(), *results]))
    cards["beside-2"].save("copy")
    return {name: card.verdict.value for name, card in cards.items()} | {"results": len(results)}


def run_command(line):
    from claimcard.cli.main import main

    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            main(line.split())
        except SystemExit as stopped:
            return {"status": stopped.code, "output": output.getvalue(), "errors": errors.getvalue()}


def write_files():
    people().to_csv("people.csv", index=False)
    rows = (f"{text},{text.split()[3]},{number // 2}" for number, text in enumerate(sentences()))
    Path("texts.csv").write_text("\n".join(["text,who,pair", *rows]))
    Path("sentences.csv").write_text("\n".join(["text", *sentences()[::2]]))
    Path("suite.toml").write_text(SUITE)
    Path(HERE).write_text(Path(__file__).read_text())


def command():
    write_files()
    table = "pairs.csv --concept=sex --pair=pair --label=paid"
    lines = {
        "table pairs": "pairs people.csv --column=sex --out=pairs.csv",
        "text pairs": "pairs sentences.csv --swap=he=she --out=texts.parquet",
        "failed gate": f"audit {HERE}:biased {table} --fail-if=used --out=biased --junit=junit.xml --markdown=ci.md",
        "passed gate": f"audit {HERE}:fair {table} --fail-if=used --out=fair --csv",
        "unpaired": f"audit {HERE}:biased people.csv --concept=sex --label=paid --out=unpaired",
        "texts": f"audit {HERE}:text_model texts.parquet --input=text --concept=concept --pair=pair --out=texts",
        "suite": "audit suite.toml --out=suite",
        "screen": f"screen {HERE}:biased people.csv --label=paid --out=screen",
        "screen's suite": "audit screen/suite.toml --out=confirmed",
        "diff": "diff fair biased",
        "report": "report biased --out=rebuilt",
    }
    return {name: run_command(line) for name, line in lines.items()}


def refusals():
    """The message of each call or command that needs PyTorch."""
    import claimcard as cc

    write_files()
    Path("network.py").write_text("import torch\n\ndef build():\n    return torch.nn.Linear(3, 2)\n")
    Path("folder").mkdir()
    Path("folder/config.json").write_text("{}")
    Path("words.txt").write_text("king queen")
    examples = cc.Examples(people(), concept="sex", label="paid")
    calls = {
        "load": lambda: cc.Subject.load("folder"),
        "load a function": lambda: cc.Subject.load("network.py:build"),
        "scan": lambda: cc.scan(biased(), examples, "heads"),
        "repair": lambda: cc.repair(biased(), examples),
        "profile": lambda: cc.profile(biased(), examples, "0"),
        "edit": lambda: cc.Add("0", [1.0]),
        "class method": lambda: cc.Subspace.orthogonal([1.0]),
    }
    messages = {}
    for name, call in calls.items():
        try:
            call()
        except cc.InputError as error:
            messages[name] = str(error)
    data = "people.csv --concept=sex --input=age --input=hours"
    lines = [f"{name} {model} {data}" for name in ("audit", "scan", "view") for model in ("folder", "network.py:build")]
    lines += [f"{start} texts.csv --input=text" for start in ("screen folder", "compare folder folder")]
    lines += ["repair folder texts.csv --input=text --concept=who --pair=pair"]
    lines += ["sites folder", "geometry folder words.txt", "demo", "lab", "calibrate"]
    return {
        "calls": {name: messages.get(name) for name in calls},
        "commands": {line: run_command(line) for line in lines},
        "names": [name for name in cc.__all__ if getattr(cc, name) is not None],
        "prediction": type(biased().predict(people())).__name__,
    }


if __name__ == "__main__":
    mode, program = sys.argv[1:]
    if mode == "hidden":
        sys.meta_path[sys.meta_path.index(PathFinder)] = FinderWithoutTorch
    result = globals()[program]()
    imported = sorted(name for name in EXTRA - {"psutil"} if name in sys.modules)  # joblib imports psutil if it can.
    Path("result.json").write_text(json.dumps({"result": result, "imported": imported}))
