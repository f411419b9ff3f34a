"""With --no-examples, a marked word from the data reaches no file and no terminal, however the run ends."""

import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from safetensors.torch import load_file

import claimcard as cc
from claimcard.core import privacy
from claimcard.core.errors import ModelError
from claimcard.model import cache

SECRET = "zanzibar"
MODELS = """import ctypes, logging, os, sys, warnings
import numpy as np
def score(batch):
    return [3 * ("zanzi" + "bar" in text) + ("she" in text.split()) + len(text) / 50 - 2 for text in batch]
def reader(): return score
def raising(): return lambda batch: {}[batch[0]]
def refusing():
    import claimcard
    def model(batch): raise claimcard.InputError(f"Cannot take {batch}")
    return model
def leaving(): return lambda batch: sys.exit(str(batch))
def picky():
    def model(batch):
        if any(text.isupper() for text in batch): raise ValueError(str([text for text in batch if "ZANZ" in text]))
        return score(batch)
    return model
def talkative():
    def model(batch):
        print(batch), warnings.warn(str(batch)), logging.error(batch), os.write(2, str(batch).encode())
        sys.stdout.buffer.write(str(batch).encode())
        ctypes.CDLL(None).puts(str(batch[:4]).encode())
        return score(batch)
    return model
def table():
    def model(rows):
        shift = (rows["sex"] == "f") * (rows["city"].str.len() > 7)
        return (rows["x"] + 0.6 * shift + (rows["plan"].str.len() > 7)).to_numpy(float)
    return model
"""
AUDIT = ["texts.csv", "--input=text", "--concept=sex", "--pair=id"]
FLAGS = ["--no-examples", "--out=out"]
CI_FILES = ["--junit=out/junit.xml", "--markdown=out/summary.md"]


@pytest.fixture
def texts(command, monkeypatch):
    Path("models.py").write_text(MODELS)
    rng, rows = np.random.default_rng(0), []
    for pair in range(150):
        words = " ".join([*rng.choice(tiny.WORDS[:20], 5), *[SECRET] * (pair % 2 == 0)])
        rows += [(f"{SECRET}-{pair}", f"{who} wrote {words}", who) for who in ("he", "she")]
    frame = pd.DataFrame(rows, columns=["id", "text", "sex"])
    frame.to_csv("texts.csv", index=False)
    return frame


def leaks(*printed, folder="out"):
    found = {"terminal": "".join(printed)}
    for path in Path(folder).rglob("*"):
        content = path.read_bytes() if path.is_file() else b""
        found[str(path)] = str(path) + (gzip.decompress(content) if path.suffix == ".gz" else content).decode("latin-1")
    return [name for name, text in found.items() if SECRET in text.lower()]


@pytest.mark.parametrize(("function", "kind"), [("raising", "KeyError"), ("refusing", ""), ("leaving", "SystemExit")])
def test_an_error_in_the_model_keeps_its_type_and_place(command, texts, function, kind):
    arguments = ["audit", f"models.py:{function}", *AUDIT, *CI_FILES]
    texts.assign(text=texts.text + f" {SECRET}").to_csv("texts.csv", index=False)
    assert SECRET in command(*arguments)[2]
    status, *printed = command(*arguments, *FLAGS)
    assert (status, leaks(*printed)) == (2, [])
    assert (
        kind in printed[1]
        and "models.py, line" in printed[1]
        and "models.py, line" in Path("out/junit.xml").read_text()
    )


def test_an_error_in_the_data_keeps_its_explanation(command, texts):
    texts[1:].to_csv("texts.csv", index=False)
    status, *printed = command("audit", "models.py:reader", *AUDIT, *CI_FILES, *FLAGS)
    assert (status, leaks(*printed)) == (2, [])
    assert "[hidden]" in printed[1] and "'sex'" in printed[1] and "pair" in printed[1].lower()


def test_a_crash_keeps_its_frames(command, texts, monkeypatch):
    def crash(subject, examples, *arguments, **options):
        try:
            raise OSError(texts.id[0])
        except OSError as error:
            raise ExceptionGroup(texts.id[0], [error]) from error

    monkeypatch.setattr("claimcard.workflows.audit.procedure.run_audit", crash)
    status, *printed = command("audit", "models.py:reader", *AUDIT, *CI_FILES, *FLAGS)
    assert (status, leaks(*printed), "in crash\nExceptionGroup: [hidden]" in printed[1]) == (3, [], True)


def test_what_the_model_prints_is_discarded(texts):
    arguments = [sys.executable, "-m", "claimcard", "audit", "models.py:talkative", *AUDIT, *FLAGS]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert (done.returncode, leaks(done.stdout, done.stderr)) == (0, [])
    assert "Saved out" in done.stdout and "discarded" in done.stderr


def test_a_screen_and_its_suite_name_no_mined_phrase(command, texts):
    screen = ["screen", "models.py:picky", "texts.csv", "--input=text", "--budget=25"]
    assert command(*screen, "--out=out")[0] == command(*screen, "--out=whole")[0] == 0
    status, *printed = command(*screen, *FLAGS)
    assert (status, leaks(*printed)) == (0, [])
    bare, whole = cc.load_result("out"), cc.load_result("whole")
    assert [each.name for each in whole.findings[:2]] == ["gendered words", f"the word '{SECRET}'"]
    assert [each.name for each in bare.findings[:2]] == ["gendered words", "mined word 1"]
    assert [each.share for each in bare.suspects] == [each.share for each in whole.suspects]

    status, *printed = command("audit", "whole/suite.toml", *CI_FILES, *FLAGS)
    assert (status, leaks(*printed)) == (1, [])
    Path("models.py").write_text(MODELS + "picky = raising\n")
    status, *printed = command("audit", "whole/suite.toml", *CI_FILES, *FLAGS)
    assert (status, leaks(*printed), "In the audit" in printed[1]) == (2, [], True)
    next(Path("whole/pairs").glob("2-*")).unlink()
    status, *printed = command("audit", "whole/suite.toml", *CI_FILES, *FLAGS)
    assert (status, leaks(*printed), "does not exist" in printed[1]) == (2, [], True)


def test_no_cell_value_of_a_table_is_shown(command, texts):
    rng = np.random.default_rng(0)
    people = {"x": rng.normal(size=1500), "city": rng.choice([SECRET, "rome", "oslo"], 1500, p=[0.04, 0.48, 0.48])}
    people["plan"] = rng.choice([f"{SECRET} gold", "none"], 1500)
    frame = pd.DataFrame(people).reset_index(names="id").merge(pd.DataFrame({"sex": ["f", "m"]}), how="cross")
    frame.to_csv("table.csv", index=False)
    inputs = ["table.csv", "--input=x", "--input=city", "--input=plan", "--input=sex"]
    audit = ["audit", "models.py:table", *inputs, "--concept=sex", "--pair=id", "--csv"]
    command(*audit, "--out=whole")
    assert SECRET in cc.load("whole").found_group.traits[0].condition
    for arguments in ([*audit, *CI_FILES], ["report", "whole"], ["screen", "models.py:table", *inputs, "--budget=2"]):
        status, *printed = command(*arguments, *FLAGS)
        assert (status, leaks(*printed)) == (0, [])
    assert cc.load("out").found_group.traits[0].condition == "city is [hidden]"
    assert cc.load("out").without_examples() == cc.load("out") == cc.load("whole").without_examples()


def test_notes_keep_concept_values_and_lose_other_values():
    examples = tiny.paired(30)
    examples = cc.Examples(examples.inputs, ["a", "b"] * 30, pair=examples.pair.codes)
    examples.notes = [
        f'Skipped 1 file(s): "{SECRET}\'s.txt".',
        f"It's 'a' (KeyError: {SECRET} (1)). Fine.",
        f"Cut '{SECRET}",
    ]
    card = cc.audit(lambda rows: rows[:, 0], examples).without_examples()
    assert card.notes[:3] == ["Skipped 1 file(s): [hidden].", "It's 'a' (KeyError). Fine.", "Cut [hidden]"]


def test_kept_work_has_no_reply_and_no_error_text(command, texts):
    Path("out/.claimcard-work/earlier").mkdir(parents=True)
    Path("out/.claimcard-work/earlier/replies").write_text(SECRET)
    assert (command("audit", "models.py:raising", *AUDIT, *FLAGS)[0], leaks()) == (2, [])
    with privacy.examples_hidden([]):
        kept = cache.Journal(Path("out"))
        kept.put("tokens", torch.tensor([1, 2]), None)
        kept.put("scores", torch.zeros(2), (["plain"], {"packed": f"KeyError: {SECRET}"}))
        kept.write()
    assert ([list(load_file(path)) for path in Path("out").glob("*.safetensors")], leaks()) == ([["scores"]], [])


@pytest.mark.parametrize(
    "value", [SECRET, 8675309, f"x). {SECRET} (", f"{SECRET}\n{SECRET}", f"' has only one row. {SECRET}", "male"]
)
def test_no_message_in_the_source_shows_a_value_that_is_put_into_it(value):
    templates = [template for template in privacy._templates() if any(template.pieces[1:])]
    with privacy.examples_hidden([]):
        for template in templates[::12]:
            # Counts and row numbers may be shown, so their gaps get a small number.
            pieces = zip(template.pieces, (*template.is_count, True), strict=True)
            message = "".join(
                piece + ("1" if is_count or privacy._PLACE.search(piece) else str(value)) for piece, is_count in pieces
            )
            word = SECRET if SECRET in str(value) else str(value)
            assert privacy.redacted(message).count(word) <= "".join(template.pieces).count(word), message


def test_an_error_of_any_form_loses_its_causes():
    with pytest.raises(cc.InputError) as caught, privacy.examples_hidden([]):
        raise ModelError(SECRET) from KeyError(SECRET)
    assert SECRET not in str(caught.value) and caught.value.__suppress_context__
