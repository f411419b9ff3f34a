"""The one way to write a result: what it may replace, its lock, and its transaction."""

import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
from faults import FullDisk, before_each_change, visible
from hypothesis import given, strategies

import claimcard as cc
from claimcard.core.output_folder import MANIFEST, Kind, check_output_file, output_file, output_folder

KIND = Kind("test", part=Kind("part"))
OLD = {"a.json": b"old", "gone": b"old", "in/b": b"old", "old/c": b"old"}
NEW = {"a.json": b"new", "added": b"new", "in/b": b"new", "new/deep/c": b"new"}
USERS = {"mine": b"mine", "in/mine": b"mine"}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def save(path, files, kind=KIND, inputs=()):
    with output_folder(path, kind, inputs) as folder:
        with folder.staging() as staged:
            put(staged, files)
        folder.publish()


@pytest.fixture
def out(tmp_path):
    put(tmp_path / "out", USERS)
    save(tmp_path / "out", OLD)
    return tmp_path / "out"


@pytest.fixture(params=["links", "no symlink", "no link"])
def has_links(request, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EPERM, "Operation not permitted")

    if request.param != "links":
        monkeypatch.setattr(os, request.param.removeprefix("no "), refuse)
    return request.param == "links"


def is_tidy(folder):
    return not any(
        path.is_symlink() or (path.name != MANIFEST and path.name.startswith(".")) for path in folder.rglob("*")
    )


def test_a_kill_at_any_point_leaves_one_result_and_the_next_run_tidies_up(out, tmp_path, has_links):
    copies = []
    with before_each_change(lambda _: copies.append(shutil.copytree(out, tmp_path / str(len(copies)), symlinks=True))):
        save(out, NEW)
    results = [OLD | USERS, NEW | USERS]
    settled = []
    for copy in copies:
        seen = visible(copy)
        assert seen in results if has_links else any(USERS.items() <= seen.items() <= each.items() for each in results)
        # A kill while the next run is tidying up changes nothing either.
        later = []
        with before_each_change(lambda _, copy=copy, later=later: later.append(visible(copy))):  # noqa: SIM117
            with output_folder(copy, KIND):
                pass
        assert not has_links or all(each == seen for each in later)
        settled.append(results.index(visible(copy)))
        assert is_tidy(copy)
        save(copy, {"a.json": b"third"})
        assert visible(copy) == USERS | {"a.json": b"third"}
    assert settled == sorted(settled) and set(settled) == {0, 1}


@pytest.mark.parametrize("stays", [True, False])
def test_a_full_disk_at_any_point_gives_an_error_and_the_old_result_or_else_the_new(out, stays):
    for first in count(1):
        expected = OLD
        with before_each_change(disk := FullDisk(first, stays)), suppress(cc.InputError):
            save(out, NEW)
            expected = NEW
        assert visible(out) == expected | USERS
        if disk.count < first:
            break
        save(out, OLD)
    assert first > 40


NAMES = strategies.sets(strategies.sampled_from(["a", "b", "d/a", "d/b", "d/e/a"]), min_size=1)


@given(strategies.lists(strategies.tuples(strategies.sampled_from(["user", "one", "two"]), NAMES), max_size=8))
def test_no_sequence_of_runs_loses_a_file_of_the_users_or_of_another_kind(tmp_path_factory, steps):
    folder, owners = tmp_path_factory.mktemp("sequence"), {}
    for number, (who, names) in enumerate(steps):
        files = dict.fromkeys(names, str(number).encode())
        if who == "user":
            put(folder, files)
        elif any(owners[name][0] != who for name in names & owners.keys()):
            with pytest.raises(cc.InputError, match="Move or delete it"):
                save(folder, files, Kind(who))
            continue
        else:
            save(folder, files, Kind(who))
            owners = {name: owner for name, owner in owners.items() if owner[0] != who}
        owners |= {name: (who, content) for name, content in files.items()}
        assert visible(folder) == {name: content for name, (_, content) in owners.items()}


def test_a_file_that_appears_during_the_work_is_kept(out):
    with pytest.raises(cc.InputError, match="added"), output_folder(out, KIND) as folder:
        put(out, {"added": b"mine"})
        folder.write({"added": b"new"})
        folder.publish()
    assert visible(out) == OLD | USERS | {"added": b"mine"}


def test_a_link_is_the_users_and_nothing_is_written_through_it(out, tmp_path):
    put(tmp_path / "elsewhere", {"c": b"old"})
    shutil.rmtree(out / "old")
    (out / "old").symlink_to(tmp_path / "elsewhere")
    (out / "added").symlink_to(tmp_path / "nowhere")
    for name in ("old/c", "added", "mine/c"):
        with pytest.raises(cc.InputError, match="in the way"):
            save(out, {name: b"new"})
    save(out, {"a.json": b"new"})
    assert (visible(tmp_path / "elsewhere"), (out / "added").is_symlink()) == ({"c": b"old"}, True)


def test_an_input_is_kept_under_any_spelling(out, tmp_path):
    (tmp_path / "link").symlink_to(out / "gone")
    for path in (out / "in" / ".." / "gone", tmp_path / "link", out / "old"):
        with pytest.raises(cc.InputError, match="is an input"):
            save(out, NEW, inputs=[path])
    save(out, NEW, inputs=[tmp_path, out])


@pytest.mark.parametrize(
    ("manifest", "message"),
    [({"format": 2}, "Upgrade"), ({"format": 1, "results": {"test": {"files": {"../x": ""}}}}, "damaged")],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(out, manifest, message):
    (out / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(cc.InputError, match=message):
        save(out, NEW)


def test_a_part_and_its_parent_exclude_each_other(tmp_path):
    with output_folder(tmp_path, KIND) as folder:
        folder.write({"index": b""})
        folder.part("1").write({"card": b"old"})
        folder.publish()
    for first, second in ((tmp_path, tmp_path / "1"), (tmp_path / "1", tmp_path)):
        with output_folder(first, KIND), pytest.raises(cc.InputError, match="Another run"):
            save(second, {})
    with output_folder(tmp_path, KIND):
        save(tmp_path / "unrelated", {"card": b"new"})


def test_a_run_that_saves_nothing_leaves_nothing(tmp_path):
    with output_folder(tmp_path / "a" / "b", KIND) as folder:
        folder.write({"a": b""})
    assert not list(tmp_path.iterdir())


def test_named_files_share_a_folder_and_one_manifest(tmp_path):
    def write(name, image="1.png"):
        check_output_file(tmp_path / name)
        with output_file(tmp_path / name) as path:
            put(path.parent, {path.name: image.encode(), f"{path.stem}-images/{image}": b"pixels"})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, ["a.csv", "b.csv", "c.csv", "a.tsv"]))
    write("a.csv", "2.png")
    assert [path.name for path in tmp_path.glob(".*")] == [MANIFEST]
    assert sorted(visible(tmp_path / "a-images")) == ["1.png", "2.png"]
    (tmp_path / "b.csv").write_text("edited")
    with pytest.raises(cc.InputError, match="was changed"):
        write("b.csv")
    with pytest.raises(cc.InputError, match="is an input"):
        check_output_file(tmp_path / "c.csv", [tmp_path / "c.csv"])


def test_a_subspace_or_an_autoencoder_replaces_only_its_own_kind(tmp_path):
    shutil.copytree(Path(__file__).parent.parent / "mechanism" / "sae" / "sae_lens" / "topk", tmp_path / "theirs")
    before = visible(tmp_path)
    autoencoder, subspace = cc.SparseAutoencoder.load(tmp_path / "theirs"), cc.Subspace.units(4, [1])
    with pytest.raises(cc.InputError, match=r"cfg\.json"):
        autoencoder.save(tmp_path / "theirs")
    with pytest.raises(cc.InputError, match="is not a subspace file"):
        subspace.save(tmp_path / "theirs" / "sae_weights.safetensors")
    assert visible(tmp_path) == before
    for _ in range(2):
        subspace.save(tmp_path / "subspace.safetensors")
        autoencoder.save(tmp_path / "ours")
        (tmp_path / "ours" / MANIFEST).unlink()
