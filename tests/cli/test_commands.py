import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import transformers
from PIL import Image

import claimcard as cc

COLUMNS = ["--input", "text", "--concept", "taste", "--pair", "pair"]
ANSWERS = ["--answer", " good", "--answer", " bad"]


def write_table(rows, name="data.csv"):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([("pair", "text", "taste"), *rows])
    return name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny.model("gpt2").save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return path


def test_audit_prints_and_saves_what_python_gives(command, folder):
    status, printed, _ = command("audit", folder, write_table(tiny.taste_rows()), *COLUMNS, *ANSWERS, "--out", "out")
    card = cc.audit(cc.Subject.load(folder, answers=tiny.ANSWERS), tiny.taste_examples())
    assert (status, cc.load("out")) == (0, card)
    assert printed.startswith(str(card))
    assert Path("out/report.html").read_text().startswith("<!doctype html>")


@pytest.mark.parametrize("is_suite", [False, True])
def test_details_and_figures_are_given_on_request(command, folder, is_suite):
    data = write_table(tiny.taste_rows(10))
    arguments = [folder, data, *COLUMNS, *ANSWERS, "--no-sites"]
    if is_suite:
        keys = f"model = '{folder}'\ndata = '{data}'\ninput = 'text'\nconcept = 'taste'\npair = 'pair'\n"
        answers = f"answer = {ANSWERS[1::2]}\nno_sites = true\nexpect = 'used'\n"
        Path("suite.toml").write_text(f"format = 1\n[[audit]]\nname = 'taste'\n{keys}{answers}")
        arguments = ["suite.toml"]
    for flags in ([], ["--details", "--figures"]):
        printed = command("audit", *arguments, *flags, "--out", "out")[1]
        (report,) = Path("out").rglob("report.html")
        assert (cc.load(report.parent).details() in printed) == bool(flags)
        assert ("<figure>" in report.read_text(encoding="utf-8")) == bool(flags)


def test_audit_of_image_files(command):
    tiny.model("vit").save_pretrained("vit")
    Path("vit/preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}})
    )
    rows, rng = [], np.random.default_rng(0)
    for pair in range(10):
        pixels = rng.integers(128, size=(20, 24, 3), dtype=np.uint8)
        for taste, gain in (("dark", 1), ("light", 2)):
            Image.fromarray(pixels * gain).save(f"{pair}{taste}.png")
            rows.append((pair, f"{pair}{taste}.png", taste))
    assert command("audit", "vit", write_table(rows), *COLUMNS, "--out", "out")[0] == 0
    batch = transformers.AutoImageProcessor.from_pretrained("vit")(
        [Image.open(row[1]).copy() for row in rows], return_tensors="pt"
    )
    logits = tiny.model("vit")(**batch).logits.detach().diff()[:, 0]
    assert cc.load("out").input_effect.mean == pytest.approx(float((logits[1::2] - logits[::2]).mean()), abs=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--concept", "flavour"], "no column 'flavour'"),
        (["--site", "transformer.h.7"], "no module 'transformer.h.7'"),
        (["--site", "transformer.h.0@middle"], "Unknown position"),
        (["--fail-if", "guilty"], "Unknown verdict"),
        (["--output", "scores"], "Unknown output kind"),
        (["--dtype", "int3"], "Unknown dtype"),
        (["--device", "abacus"], "Cannot use the device"),
        (["--candidate", "magic"], "Unknown candidate"),
        (["--margin", "0"], "positive numbers"),
        (["--out", "data.csv"], "Cannot write"),
    ],
)
def test_bad_input_exits_2_and_keeps_the_earlier_result(command, folder, change, message):
    Path("out").mkdir()
    earlier = (Path(__file__).parent.parent / "formats" / "card-2.json").read_bytes()
    Path("out/card.json").write_bytes(earlier)
    status, _, error = command(
        "audit", folder, write_table(tiny.taste_rows(10)), *COLUMNS, *ANSWERS, "--out", "out", *change
    )
    assert (status, message in error, "Traceback" in error) == (2, True, False)
    assert [path.read_bytes() for path in Path("out").iterdir()] == [earlier]


def test_an_unknown_model_exits_2(command):
    status, _, error = command("audit", "./no/such/folder", write_table(tiny.taste_rows(10)), *COLUMNS)
    assert (status, "Give a Hugging Face name" in error) == (2, True)


def test_an_internal_error_exits_3(command, folder, monkeypatch):
    monkeypatch.setattr("claimcard.workflows.audit.procedure.run_audit", lambda *args, **kwargs: 1 / 0)
    assert command("audit", folder, write_table(tiny.taste_rows(10)), *COLUMNS)[0] == 3


WIDE = ["--margin", "50", "--decision-margin", "0.99"]


@pytest.mark.parametrize(
    ("pairs", "flags", "status"),
    [
        (120, ["--fail-if", "used"], 1),
        (120, ["--fail-if", "used", *WIDE], 0),
        (120, ["--fail-if", "absent,unused", *WIDE], 1),
        (20, [*WIDE], 0),
        (20, ["--fail-if", "used", *WIDE], 1),
        (20, ["--fail-if", "used", *WIDE, "--allow-inconclusive"], 0),
    ],
)
def test_the_gate(command, folder, pairs, flags, status):
    assert command("audit", folder, write_table(tiny.taste_rows(pairs)), *COLUMNS, *ANSWERS, *flags)[0] == status


def test_the_operating_point_reaches_the_card_from_the_command_and_from_a_suite(command, folder):
    data = write_table(tiny.taste_rows(20))
    assert command("audit", folder, data, *COLUMNS, *ANSWERS, "--threshold", 0.2, "--out", "one")[0] == 0
    Path("suite.toml").write_text(
        f"model = '{folder}'\ndata = '{data}'\ninput = 'text'\nconcept = 'taste'\npair = 'pair'\nthreshold = 0.2\n"
        "answer = [' good', ' bad']\nexpect = 'used'\n[[audit]]\nname = 'a'\n[[audit]]\nname = 'b'\ntop = 0.25"
    )
    command("audit", "suite.toml", "--out", "all")
    found = [cc.load(name).decisions for name in ("one", "all/1-a", "all/2-b")]
    assert [(each.threshold, each.top) for each in found] == [(0.2, None), (0.2, None), (None, 0.25)]


def test_sites_lists_shapes(command, folder):
    status, printed, _ = command("sites", folder)
    assert status == 0
    assert "transformer.h.2@last GPT2Block [n, 9, 32] 32" in " ".join(printed.split())
    assert "transformer.h.0.mlp.c_fc" in command("sites", folder, "--all")[1]


def test_the_command_starts_without_torch():
    script = "import sys, claimcard.cli.main; assert not {'torch', 'numpy', 'transformers'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
