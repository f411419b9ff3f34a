"""Writing a result atomically: lock the folder, stage the files, and publish all of them or none.

A manifest in the folder records the digest of every file that a run wrote. A file is replaced or removed only if its
digest is unchanged and it is not an input of the current run. `saved_files` covers folders that have no manifest.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from claimcard.core.errors import OutputError
from claimcard.core.files import LOCK, is_file, is_folder, locked, write_errors
from claimcard.core.record import Record, read_record
from claimcard.core.saved_files import report_files
from claimcard.core.transaction import STAGING, Transaction, is_inner_name

MANIFEST = ".claimcard-manifest.json"
FORMAT = 1
SHARED_LOCK_WAIT_SECONDS = 10
CONFLICT_REMEDY = "Move or delete it, or save to another folder."


def _validate_inner_name(name: str) -> str:
    if not is_inner_name(name):
        raise ValueError("the path points outside the folder")
    return name


InnerName = Annotated[str, AfterValidator(_validate_inner_name)]


class Entry(Record):
    """One result in a manifest: each file's SHA-256, and its parts (subfolders that have their own manifests)."""

    files: dict[InnerName, str] = Field(default_factory=dict)
    parts: list[InnerName] = Field(default_factory=list)


class Manifest(Record):
    format: int = FORMAT
    results: dict[str, Entry] = Field(default_factory=dict)


@dataclass(frozen=True)
class Kind:
    """A kind of result. A folder holds at most one result of each kind.

    Attributes:
        name: Its key in the manifest, and its name in messages.
        files: The file names that must be available before work starts. `NAME/` reserves a whole subfolder.
        recognise: Lists the files, and the parts as `NAME/`, that claimcard recognisably wrote. It is used when the
            folder's manifest has no entry for this kind.
        kept: Lists the earlier result's files that the user now depends on. They are treated as the user's files.
        part: The kind of its parts.
    """

    name: str
    files: tuple[str, ...] = ()
    recognise: Callable[[Path], Iterable[str]] = lambda _: ()
    kept: Callable[["OutputFolder"], Iterable[str]] = lambda _: ()
    part: "Kind | None" = None


class OutputFolder:
    """A locked folder, and the result that is being staged for it. Create one with `output_folder`.

    Attributes:
        recorded: The digest of each file of the earlier result of this kind.
        replaceable: The recorded files that are unchanged.
        extends: Whether to retain the earlier result's files that are not overwritten.
    """

    def __init__(self, path: Path, kind: Kind, staged: Path, inputs: Iterable[Path], extends: bool = False) -> None:
        self.path = path
        self.kind = kind
        self.extends = extends
        self._staged = staged
        self._inputs = list(inputs)
        self._parts: dict[str, OutputFolder] = {}
        self._load_state()

    def _load_state(self) -> None:
        self._manifest = read_manifest(self.path)
        entry = self._manifest.results.get(self.kind.name) or self._recognise_entry()
        self.recorded = entry.files
        self.replaceable = {name for name, digest in entry.files.items() if self._digest(name) == digest}
        self.replaceable -= set(self.kind.kept(self))
        self._earlier_parts = {name: self._open_part(name) for name in entry.parts if self._is_plain_folder(name)}
        self.protect([])

    def _recognise_entry(self) -> Entry:
        others = {name for entry in self._manifest.results.values() for name in entry.files}
        names = [name for name in self.kind.recognise(self.path) if name not in others and is_inner_name(name)]
        digests = {name: digest for name in names if (digest := self._digest(name))}
        return Entry(files=digests, parts=[name.rstrip("/") for name in names if name.endswith("/")])

    def _open_part(self, name: str) -> "OutputFolder":
        if self._conflicting_path(f"{name}/{MANIFEST}") == name:
            raise self._conflict_error(name)
        if any(os.path.lexists(self.path / name / marker) for marker in (LOCK, STAGING)):
            with _locked_transaction(self.path / name):  # Another run is writing to the part, or was killed.
                pass
        return OutputFolder(self.path / name, self.kind.part or self.kind, self._staged / name, self._inputs)

    def part(self, name: str) -> "OutputFolder":
        """Return a subfolder that is published with this folder, and that can later be rewritten on its own."""
        if name not in self._parts:
            self._parts[name] = self._earlier_parts.get(name) or self._open_part(name)
            self._parts[name].check(self._parts[name].kind.files)
        return self._parts[name]

    def protect(self, inputs: Iterable[Path]) -> None:
        """Register more input files or folders. Raise an error if the new result would replace one."""
        inputs = list(inputs)
        self._inputs += inputs
        for name in () if self.extends else sorted(self.replaceable):
            if self.is_input(name):
                raise self._conflict_error(name)
        for part in self._earlier_parts.values():
            part.protect(inputs)

    def is_input(self, name: str) -> bool:
        """Whether the file is an input, or is inside an input subfolder."""
        places = [self.path / inner for inner in (Path(name), *Path(name).parents[:-1])]
        return any(_is_same_file(place, path) for place in places for path in self._inputs)

    def is_free(self, name: str) -> bool:
        """Whether a file of this name may be written."""
        conflict = self._conflicting_path(name)
        return conflict is None or (conflict in self.replaceable and not self.is_input(conflict))

    def check(self, names: Iterable[str]) -> None:
        """Raise an error unless all of these names may be written."""
        for name in names:
            if name.endswith("/") and self._is_plain_folder(name):
                inside = (f"{name}{file}" for file in _files_in(self.path / name))
                self.check(file for file in inside if not Path(file).name.startswith("."))
            elif not self.is_free(name.rstrip("/")):
                raise self._conflict_error(self._conflicting_path(name) or name)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Yield the staging folder. `publish` publishes every file that is left in it."""
        with write_errors(self.path):
            self._staged.mkdir(parents=True, exist_ok=True)
            yield self._staged

    def write(self, files: Mapping[str, bytes]) -> None:
        """Stage files, given as a mapping from name to content."""
        with self.staging() as staged:
            for name, content in files.items():
                (staged / name).write_bytes(content)

    def publish(self) -> None:
        """Replace the earlier result with the staged one."""
        with write_errors(self.path):
            Transaction(self.path).commit(self._stage_changes())

    def _stage_changes(self) -> list[str]:
        """Stage the manifest, and return the names to write or remove."""
        self._load_state()  # The folder may have changed during the run.
        with self.staging() as staged:
            staged_names = [name for name in _files_in(staged) if name.partition("/")[0] not in self._parts]
        written = {name: _digest(staged / name) for name in staged_names}
        # A user's file that already has the new content is left alone, and is not added to the manifest.
        written = {name: new for name, new in written.items() if self.is_free(name) or self._digest(name) != new}
        self.check([*written, *(name for name in self.kind.files if name.endswith("/") and not self.extends)])

        names = list(written)
        if self.extends:
            entry = Entry(files=self.recorded | written, parts=list(self._earlier_parts | self._parts))
        else:
            entry = Entry(files=written, parts=list(self._parts))
            names += self.replaceable - written.keys()
        for name, part in (self._parts if self.extends else self._earlier_parts | self._parts).items():
            names += [f"{name}/{inner}" for inner in part._stage_changes()]

        # Drop entries whose files are all gone, so that the manifest does not grow indefinitely.
        others = self._manifest.results.items()
        results = {kind: old for kind, old in others if any(is_file(self.path / name) for name in old.files)}
        results.pop(self.kind.name, None)
        results |= {self.kind.name: entry} if entry.files else {}
        if results:
            manifest = Manifest(results=dict(sorted(results.items())))
            self.write({MANIFEST: manifest.model_dump_json(indent=1).encode()})
        return [*names, MANIFEST]

    def _conflicting_path(self, name: str) -> str | None:
        """Return the existing path that has this name, or that blocks one of its parent folders."""
        for inner in reversed(Path(name).parents[:-1]):
            if os.path.lexists(self.path / inner) and not self._is_plain_folder(str(inner)):
                return inner.as_posix()
        return name.rstrip("/") if os.path.lexists(self.path / name) else None

    def _is_plain_folder(self, name: str) -> bool:
        return is_folder(self.path / name) and not (self.path / name).is_symlink()

    def _digest(self, name: str) -> str | None:
        """Return the digest of a readable regular file, and otherwise None. A symlink always belongs to the user."""
        if self._conflicting_path(name) == name and is_file(self.path / name) and not (self.path / name).is_symlink():
            with suppress(OSError):
                return _digest(self.path / name)
        return None

    def _conflict_error(self, name: str) -> OutputError:
        path = str(self.path / name)
        if self.is_input(name):
            return OutputError(f"{path!r} is an input of this run, and would be replaced. Save to another folder.")
        if name in self.recorded:
            return OutputError(f"{path!r} was changed after the earlier {self.kind.name} wrote it. {CONFLICT_REMEDY}")
        return OutputError(
            f"{path!r} is in the way, and no earlier {self.kind.name} is known to have written it. {CONFLICT_REMEDY}"
        )


@contextmanager
def output_folder(
    path: Path, kind: Kind, inputs: Iterable[Path] = (), *, extends: bool = False, wait: float = 0
) -> Iterator[OutputFolder]:
    """Lock a folder, and raise an error immediately if a result of this kind could not be saved there.

    Args:
        path: The folder. If it is created here and ends up empty, it is removed.
        kind: The kind of result to be saved.
        inputs: The files and folders that the run reads.
        extends: Whether to keep the earlier result's other files.
        wait: How many seconds to wait for another run's lock.

    Yields:
        The folder. Nothing in it changes before its `publish` is called.
    """
    with _locked_transaction(path, wait) as transaction:
        _wait_for_parent(Path(os.path.realpath(path)))
        with write_errors(path):
            folder = OutputFolder(path, kind, transaction.new, inputs, extends)
            folder.check(kind.files)
        yield folder


def check_output_file(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise, before the work starts, any error that `output_file` would raise afterwards."""
    with _open_parent_folder(path, inputs):
        pass


@contextmanager
def output_file(path: Path, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Write one named file, and any companion files, in a folder that other runs may share.

    The folder is locked only during the block, and has one manifest for all such files. The companion files of an
    earlier version are retained, since a copy of that version may still refer to them.

    Yields:
        A temporary path with the same file name. That file and any written beside it are published.
    """
    with _open_parent_folder(path, inputs) as folder:
        with folder.staging() as staged:
            yield staged / path.name
        folder.publish()


@contextmanager
def _open_parent_folder(path: Path, inputs: Iterable[Path]) -> Iterator[OutputFolder]:
    kind = Kind(f"run for {path.name}", (path.name,))
    with output_folder(path.parent, kind, inputs, extends=True, wait=SHARED_LOCK_WAIT_SECONDS) as folder:
        yield folder


@contextmanager
def _locked_transaction(folder: Path, wait: float = 0) -> Iterator[Transaction]:
    """Hold the folder's lock. Complete or roll back a killed run's transaction on entry, and this run's on exit."""
    transaction = Transaction(folder)
    with ExitStack() as stack:
        with write_errors(folder):
            stack.enter_context(locked(folder / LOCK, wait))
            transaction.settle()
        try:
            yield transaction
        finally:
            with suppress(OSError):  # The folder is consistent either way, and the next run retries.
                transaction.settle()


def _wait_for_parent(folder: Path) -> None:
    """Synchronise with a run in the parent folder that also writes this one, as a suite writes its audits."""
    parent = folder.parent
    if parent == folder or not any(os.path.lexists(parent / name) for name in (LOCK, STAGING)):
        return
    is_listed = any(folder.name in entry.parts for entry in read_manifest(parent).results.values())
    if is_listed or f"{folder.name}/{MANIFEST}" in Transaction(parent).names:
        with _locked_transaction(parent):
            pass


def read_manifest(folder: Path) -> Manifest:
    if not is_file(folder / MANIFEST):
        return Manifest()
    return read_record(folder / MANIFEST, "manifest", FORMAT, lambda _: Manifest, CONFLICT_REMEDY)


def _files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_same_file(first: Path, second: Path) -> bool:
    with suppress(OSError, ValueError):
        return first.samefile(second)
    return False


def report_kind(kind: str) -> Kind:
    """Return the `Kind` of a result that consists of one JSON file and one HTML page."""
    return Kind(kind, (f"{kind}.json", f"{kind}.html"), lambda folder: report_files(folder, kind))
