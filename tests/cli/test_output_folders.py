"""A second run into a folder never costs the user a file."""

import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from faults import AUDIT, REPAIR, RUNS, SCREEN, visible, write_project

import claimcard as cc


@pytest.fixture
def run(command, monkeypatch):
    write_project()
    return lambda *arguments, out="out": command(*arguments, f"--out={out}")


def refused(run, *arguments, naming, out="out"):
    before = visible(".")
    status, _, said = run(*arguments, out=out)
    return (status, naming in said, visible(".") == before) == (2, True, True)


def append(name):
    with Path(name).open("a") as file:
        file.write("\n# Signed off.\n")


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["audit", "models.py:failing", *AUDIT], "report.html"),
        (["audit", "models.py:failing", *AUDIT], "card.json"),
        (["audit", "models.py:failing", *AUDIT, "--csv"], "card.values.csv"),
        (["audit", "old.toml"], "index.html"),
        (["audit", "old.toml"], "2-b/report.html"),
        (["screen", "models.py:failing", *SCREEN], "screen.json"),
        (["scan", "models.py:failing", *AUDIT[:-1]], "scan.html"),
        (["repair", "models.py:failing", *REPAIR], "repaired.py"),
        (["repair", "models.py:failing", *REPAIR], "model/config.json"),
        (["repair", "models.py:failing", *REPAIR], "after/card.json"),
        (["calibrate"], "calibration.md"),
        (["demo"], "twin/report.html"),
    ],
)
def test_a_file_of_the_users_is_named_before_the_model_loads(run, arguments, name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("mine")
    assert refused(run, *arguments, naming=f"'out/{name}' is in the way")


def test_an_edited_file_is_never_replaced(run):
    audit = ["audit", "models.py:old", *AUDIT]
    run(*audit)
    run("report", "out")
    append("out/report.md")
    assert refused(run, "report", "out", naming="'out/report.md' was changed")
    assert run(*audit)[0] == 0 and "Signed off" in Path("out/report.md").read_text()
    append("out/report.html")
    assert refused(run, *audit, naming="'out/report.html' was changed")
    with pytest.raises(cc.InputError, match="was changed"):
        cc.load("out").save("out")


def test_a_candidate_in_the_folder_is_an_input(run):
    Path("net.py").write_text(
        "import torch\nbuild = lambda: torch.nn.Sequential(*map(torch.nn.Linear, (3, 4), (4, 1)))"
    )
    audit = ["audit", "net.py:build", *AUDIT[:-1], "--site=0"]
    assert run(*audit)[0] == 0
    assert refused(run, *audit, "--candidate=out/card.subspace.safetensors", naming="is an input")


def test_a_second_repair(run):
    repair = ["repair", "models.py:new", *REPAIR]
    assert run(*repair)[0] in (0, 1)
    first = visible()
    for name in ("model/README.md", "model/source/model.safetensors"):
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).write_text("mine")
        assert refused(run, *repair, naming=name)
        Path("out", name).unlink()
    append("out/repaired.py")
    assert refused(run, *repair, naming="'out/repaired.py' was changed")
    Path("out/repaired.py").write_bytes(first["repaired.py"])

    # A repair that was read back has no weights, and must not remove these.
    cc.load_result("out").save("out")
    assert visible() == first
    with pytest.raises(cc.InputError, match="another repair's model"):
        cc.load_result(Path(__file__).parent.parent / "formats/results-1/repair.json").save("out")

    (pairs,) = Path("out/pairs").iterdir()
    content = pairs.read_bytes()
    assert run("repair", "models.py:other", pairs, *REPAIR[1:4], "--concept=concept", *REPAIR[5:])[0] in (0, 1)
    assert pairs.read_bytes() == content and "pairs-2/" in Path("out/suite.toml").read_text()
    assert run("audit", "out/suite.toml", out="gate")[0] in (0, 1)


def test_a_repair_never_replaces_what_its_own_model_is_loaded_from(run):
    run("repair", "models.py:new", *REPAIR)
    assert refused(run, "repair", "out/repaired.py:build", *REPAIR, naming="is an input")
    assert run("repair", "out/repaired.py:build", *REPAIR, out="second")[0] in (0, 1)
    assert refused(run, "repair", "second/repaired.py:build", *REPAIR, naming="is an input")
    Path("mine.py").write_text(
        "import torch, safetensors.torch as st\ndef build():\n    model = torch.nn.Linear(3, 1, bias=False)\n"
        "    model.load_state_dict(st.load_file('out/model/model.safetensors'))\n    return model"
    )
    assert refused(run, "repair", "mine.py:build", *REPAIR, naming="being repaired")


@pytest.mark.parametrize("kept", ["out/suite.toml", "out/gate.toml", "gate.toml"])
def test_a_kept_suite_keeps_its_pairs(run, kept):
    run("screen", "models.py:other", *SCREEN)
    text = Path("out/suite.toml").read_text().partition("\n")[2]
    Path(kept).write_text(text if "/" in kept else text.replace("pairs/", "out/pairs/").replace("../", ""))
    before = visible("out/pairs"), Path(kept).read_bytes()
    for flags in (["--seed=1"], ["--seed=2"], ["--no-examples"]):
        assert run("screen", "models.py:other", *SCREEN, *flags)[0] == 0
        assert (visible("out/pairs"), Path(kept).read_bytes()) == before
        assert Path("out/pairs-2").exists() == (flags != ["--no-examples"])
    assert run("audit", kept, out="gate")[0] == 1


def test_a_second_run_is_refused_while_the_first_holds_the_folder(run):
    Path("meanwhile.py").write_text(
        "import subprocess, sys, pathlib, runpy\ndef build():\n"
        f"    arguments = [sys.executable, '-m', 'claimcard', 'screen', 'models.py:new', *{SCREEN}, '--out=link']\n"
        "    done = subprocess.run(arguments, capture_output=True, text=True)\n"
        "    pathlib.Path('second').write_text(f'{done.returncode} {done.stderr}')\n"
        "    return runpy.run_path('models.py')['old']()"
    )
    Path("link").symlink_to("out")
    assert run("audit", "meanwhile.py:build", *AUDIT)[0] == 0
    assert Path("second").read_text().startswith("2 Error: Another run is writing to 'link'")
    assert set(visible()) == set(cc.load("out").files())


def test_results_of_all_kinds_share_the_working_directory(run):
    mine = visible(".")
    flags = ["--junit=junit.xml", "--markdown=summary.md", "--cache=cache"]
    for _ in range(2):
        for arguments in (
            RUNS["screen"][1],
            RUNS["repair"][0],
            ["audit", "old.toml"],
            ["audit", "models.py:new", *AUDIT, *flags],
        ):
            assert run(*arguments, out=".")[0] in (0, 1)
        assert run("report", "1-a", out="1-a")[0] == run("report", ".", out=".")[0] == 0
    assert mine.items() < visible(".").items()
    assert {"suite.toml", "suite-2.toml", "screen.html", "repair.html", "index.html", "report.md"} < set(visible("."))
    assert (Path("suite-3.toml").exists(), [path.name for path in Path().glob(".*")]) == (
        False,
        [".claimcard-manifest.json"],
    )


@pytest.mark.parametrize("name", ["audit", "suite", "screen", "repair"])
def test_a_folder_without_a_manifest_is_recognised(run, name):
    """The earlier releases wrote the same files, with a screen's or a repair's report last."""
    earlier, later = RUNS[name]
    run(*earlier)
    shutil.copytree("out", "with")
    for manifest in list(Path("out").rglob(".claimcard-manifest.json")):
        manifest.unlink()
    for report in Path("out").glob(f"{name}.json"):
        os.utime(report)
    assert run(*later)[0] == run(*later, out="with")[0] != 2
    assert visible().keys() == visible("with").keys()


@pytest.mark.parametrize(("name", "file"), [("audit", "report.html"), ("repair", "model/model.safetensors")])
def test_without_a_manifest_a_later_edit_is_told_by_its_time(run, name, file):
    run(*RUNS[name][0])
    Path("out/.claimcard-manifest.json").unlink()
    later = Path("out", file).stat().st_mtime + 60
    os.utime(f"out/{file}", (later, later))
    assert refused(run, *RUNS[name][1], naming=file)


def test_two_gates_share_a_step_summary(run, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "job.md")
    Path("job.md").write_text("Built in 3 minutes.")
    gate = [*AUDIT, "--fail-if=used", "--markdown=job.md"]
    assert [run("audit", f"models.py:{model}", *gate)[0] for model in ("new", "failing", "old")] == [1, 2, 0]
    assert run("audit", "old.toml", "--markdown=job.md")[0] == 0
    text = Path("job.md").read_text()
    titles = [line.removeprefix("## claimcard: ") for line in text.splitlines() if line.startswith("## ")]
    assert titles == ["1 of 1 audit failed", "no result", "1 of 1 audit passed", "2 of 2 audits passed"]
    assert text.startswith("Built in 3 minutes.\n\n## ") and "not finished" not in text


def test_a_ci_file_replaces_only_an_unchanged_one_of_its_kind(run):
    audit = ["audit", "models.py:old", *AUDIT]
    Path("README.md").write_text("# Mine")
    Path("pom.xml").write_text('<?xml version="1.0"?><project/>')
    assert refused(run, *audit, "--markdown=README.md", naming="README.md")
    assert refused(run, *audit, "--junit=pom.xml", naming="pom.xml")
    for _ in range(2):
        assert run(*audit, "--markdown=summary.md")[0] == 0
    assert Path("summary.md").read_text().count("## claimcard") == 1
    append("summary.md")
    assert refused(run, *audit, "--markdown=summary.md", naming="summary.md")


def test_the_junit_cases_of_two_suites_differ(run, monkeypatch):
    Path(".git").mkdir()
    cases = []
    for name in ("hiring", "credit"):
        with monkeypatch.context() as patch:
            Path(name).mkdir()
            patch.chdir(name)
            write_project()
            run("audit", "old.toml", "--junit=junit.xml")
            case = next(ElementTree.parse("junit.xml").iter("testcase"))
            cases.append((case.get("classname"), case.get("name")))
    assert cases == [("claimcard.hiring/old.toml", "a"), ("claimcard.credit/old.toml", "a")]
