"""A mistake in the arguments is refused before torch is imported."""

import json
import subprocess
import sys

import pytest

AUDIT = "audit model.py:build data.csv --input=text --concept=taste"
SCAN, STEER, VIEW = (AUDIT.replace("audit", name) for name in ("scan", "steer", "view"))
COMPARE = "compare model.py:build model.py:build data.csv"
GEOMETRY = "geometry model.py:build words.txt"
CASES = {
    f"{AUDIT} --fail-if=usd": "Unknown verdict",
    f"{AUDIT} --decision=ship": "Unknown decision",
    f"{AUDIT} --role=noise": "'nuisance' or 'intended'",
    f"{AUDIT} --output=scores": "Unknown output kind",
    f"{AUDIT} --engine=quick": "Unknown engine",
    f"{AUDIT} --candidate=magic": "Unknown candidate",
    f"{AUDIT} --candidate=gone.safetensors": "does not exist",
    f"{AUDIT} --margin=0": "positive numbers",
    f"{AUDIT} --margin-unit=miles": "'sigma' or 'logit'",
    f"{AUDIT} --decision-margin=5": "between 0 and 1",
    f"{AUDIT} --threshold=0.1 --top=0.1": "threshold and top",
    f"{AUDIT} --controls=3": "too few",
    f"{AUDIT} --memory=-1": "gigabytes",
    f"{AUDIT} --replicate-seed=-1": "negative",
    f"{AUDIT} --steering=gone.npy --site=a": "gone.npy",
    f"{AUDIT} --checkpoint=./gone": "does not exist",
    f"{AUDIT} --pair=pear": "no column 'pear'",
    f"{AUDIT} --encoding=utf-9": "utf-9",
    f"{SCAN} --output=scores": "Unknown output kind",
    f"{SCAN} --over=tails": "Cannot scan over",
    f"{SCAN} --ray=local:two": "local:N",
    f"{STEER} --vector=gone.npy --site=a": "gone.npy",
    f"{VIEW} --method=sne": "Unknown projection",
    f"{COMPARE} --measure=cosine": "Unknown measure",
    f"{COMPARE} --second-site=a@b@c": "Cannot read the site",
    "compare gone.npy gone.npz": "does not exist",
    f"{GEOMETRY} --contrast=king": "equals sign",
    "geometry model.py:build gone.txt": "gone.txt",
    "sites model.py:build --shape=big": "Cannot read the shape",
    "sites model.py": "names no function",
    "pairs gone.csv --function=model.py:build": "does not exist",
    "pairs data.csv --function=gone.py:change": "does not exist",
    "pairs data.csv --swap=he": "equals sign",
    "pairs data.csv --image=glow": "Unknown image change",
    "pairs data.csv --swap=a=b --out=data.csv/pairs.csv": "is a file",
    "pairs --template={a} --slot=concept=x,y": "slot 'a'",
    "calibrate --part=pared": "Unknown part",
    "demo --out=data.csv": "is a file",
    "report gone": "Cannot read a card",
    "diff gone gone": "Cannot read a card",
    "audit gone.toml": "gone.toml",
    "audit key.toml": "Did you mean 'margin'",
    "audit value.toml": "In the audit 'second' of value.toml: Unknown dtype",
    "audit file.toml": "does not exist",
}
for start in (AUDIT, SCAN, STEER, VIEW, COMPARE):
    CASES[start.replace("data.csv", "gone.csv")] = "does not exist"
    CASES[f"{start} --site=a@middle"] = "Unknown position"
for start in (AUDIT, SCAN, STEER, VIEW, COMPARE, GEOMETRY):
    CASES[start.replace("model.py", "gone.py")] = "does not exist"
    CASES[f"{start} --dtype=fp33"] = "Unknown dtype"
    CASES[f"{start} --out=data.csv"] = "is a file"

SUITE = """model = "model.py:build"
data = "data.csv"
input = "text"
concept = "taste"
expect = "unused"
[[audit]]
[[audit]]
name = "second"
"""
SCRIPT = """
import contextlib, io, json, sys
from claimcard.cli.main import main
results = {}
for line in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            main(line.split())
        except SystemExit as stopped:
            results[line] = stopped.code, said.getvalue(), "torch" in sys.modules
print(json.dumps(results))
"""


def test_mistakes_are_refused_without_torch(tmp_path):
    """One process tries them all, so the first that fails is the one that imported torch."""
    files = {"data.csv": "text,taste\na,bad\nb,good", "model.py": "import torch", "words.txt": "king queen"}
    faults = {"key.toml": "margn = 1", "value.toml": 'dtype = "fp33"', "file.toml": 'data = "gone.csv"'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for name, fault in faults.items():
        (tmp_path / name).write_text(SUITE + fault)
    done = subprocess.run([sys.executable, "-c", SCRIPT, *CASES], cwd=tmp_path, capture_output=True, text=True)
    results = json.loads(done.stdout)
    for line, message in CASES.items():
        status, said, imported_torch = results[line]
        assert (status, message in said, imported_torch) == (2, True, False), (line, said)


def test_every_listed_name_has_code_behind_it_and_the_reverse():
    import torch

    from claimcard.calibration import suite
    from claimcard.core import constants
    from claimcard.mechanism import fits
    from claimcard.mechanism.candidates.sources import SOURCES
    from claimcard.network.precision import DTYPES
    from claimcard.research.geometry import similarity, views

    assert set(SOURCES) == set(constants.CANDIDATE_SOURCES) > set(fits.FITS)
    assert (tuple(views.METHODS), tuple(similarity.METHODS)) == (constants.PROJECTIONS, constants.MEASURES)
    assert tuple(suite._parts(1)) == constants.CALIBRATION_PARTS
    for name, spellings in constants.DTYPE_NAMES.items():
        assert {getattr(torch, spelling) for spelling in spellings} == {DTYPES[name]}


@pytest.mark.parametrize("name", ["bfloat16", "half", "fp64"])
def test_torchs_own_names_of_types_are_taken(name):
    from claimcard.workflows.gate.jobs import check_dtype

    check_dtype(name)
