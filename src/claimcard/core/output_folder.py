"""The one way to write a result: lock the folder, stage the files, and publish all of them or none.

A manifest in the folder holds the digest of every file that a run wrote. Only a file that still has its digest, and
that is no input of this run, is ever replaced or removed.
"""

import gzip
import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import safetensors
from pydantic import AfterValidator, Field

from claimcard.core.errors import OutputError
from claimcard.core.files import LOCK, content_of, is_file, is_folder, locked, write_errors
from claimcard.core.record import Record, read_record
from claimcard.core.transaction import STAGING, Transaction, is_inner_name

MANIFEST = ".claimcard-manifest.json"
FORMAT = 1
SECONDS_FOR_A_SHARED_FOLDER = 10
MOVE_IT = "Move or delete it, or save to another folder."


def _inner(name: str) -> str:
    if not is_inner_name(name):
        raise ValueError("the name leads out of the folder")
    return name


InnerName = Annotated[str, AfterValidator(_inner)]


class Entry(Record):
    """One result: the SHA-256 of each file, and its parts, which are subfolders with manifests of their own."""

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
        files: The names that must be free before work starts. `NAME/` claims a whole subfolder.
        recognise: For a folder whose manifest lacks this kind: the files, and the parts as `NAME/`, that are
            recognisably claimcard's own.
        kept: The earlier result's files that the user has come to depend on. They become the user's.
        part: The kind of its parts.
    """

    name: str
    files: tuple[str, ...] = ()
    recognise: Callable[[Path], Iterable[str]] = lambda _: ()
    kept: Callable[["OutputFolder"], Iterable[str]] = lambda _: ()
    part: "Kind | None" = None


class OutputFolder:
    """A locked folder, and the result that is being staged for it. `output_folder` makes one.

    Attributes:
        recorded: The digest of each file of the earlier result of this kind.
        replaceable: Those of them that are unchanged.
        extends: Whether the earlier result's files stay, except those that are written again.
    """

    def __init__(self, path: Path, kind: Kind, staged: Path, inputs: Iterable[Path], extends: bool = False) -> None:
        self.path = path
        self.kind = kind
        self.extends = extends
        self._staged = staged
        self._inputs = list(inputs)
        self._parts: dict[str, OutputFolder] = {}
        self._read()

    def _read(self) -> None:
        self._manifest = _manifest_of(self.path)
        entry = self._manifest.results.get(self.kind.name) or self._recognised()
        self.recorded = entry.files
        self.replaceable = {name for name, digest in entry.files.items() if self._digest(name) == digest}
        self.replaceable -= set(self.kind.kept(self))
        self._earlier_parts = {name: self._opened(name) for name in entry.parts if self._is_plain_folder(name)}
        self.protect([])

    def _recognised(self) -> Entry:
        others = {name for entry in self._manifest.results.values() for name in entry.files}
        names = [name for name in self.kind.recognise(self.path) if name not in others and is_inner_name(name)]
        digests = {name: digest for name in names if (digest := self._digest(name))}
        return Entry(files=digests, parts=[name.rstrip("/") for name in names if name.endswith("/")])

    def _opened(self, name: str) -> "OutputFolder":
        if self._obstacle(f"{name}/{MANIFEST}") == name:
            raise self._refusal(name)
        if any(os.path.lexists(self.path / name / each) for each in (LOCK, STAGING)):
            with _settled(self.path / name):  # A run into the part itself is under way, or was killed.
                pass
        return OutputFolder(self.path / name, self.kind.part or self.kind, self._staged / name, self._inputs)

    def part(self, name: str) -> "OutputFolder":
        """A subfolder that is published with this one, and that can also be written alone later."""
        if name not in self._parts:
            self._parts[name] = self._earlier_parts.get(name) or self._opened(name)
            self._parts[name].check(self._parts[name].kind.files)
        return self._parts[name]

    def protect(self, inputs: Iterable[Path]) -> None:
        """Name further files or folders that the run reads. Refuses if the new result would replace one."""
        inputs = list(inputs)
        self._inputs += inputs
        for name in () if self.extends else sorted(self.replaceable):
            if self.is_input(name):
                raise self._refusal(name)
        for part in self._earlier_parts.values():
            part.protect(inputs)

    def is_input(self, name: str) -> bool:
        """Whether the file is an input, or lies in a subfolder that is one."""
        places = [self.path / inner for inner in (Path(name), *Path(name).parents[:-1])]
        return any(_is_same(place, path) for place in places for path in self._inputs)

    def is_free(self, name: str) -> bool:
        """Whether a file of this name may be written."""
        obstacle = self._obstacle(name)
        return obstacle is None or (obstacle in self.replaceable and not self.is_input(obstacle))

    def check(self, names: Iterable[str]) -> None:
        """Refuse unless all of these names are free."""
        for name in names:
            if name.endswith("/") and self._is_plain_folder(name):
                inside = (f"{name}{each}" for each in _files_in(self.path / name))
                self.check(each for each in inside if not Path(each).name.startswith("."))
            elif not self.is_free(name.rstrip("/")):
                raise self._refusal(self._obstacle(name) or name)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A temporary folder for the block to write to. Whatever is left in it is published."""
        with write_errors(self.path):
            self._staged.mkdir(parents=True, exist_ok=True)
            yield self._staged

    def write(self, files: Mapping[str, bytes]) -> None:
        """Stage files, by their names."""
        with self.staging() as staged:
            for name, content in files.items():
                (staged / name).write_bytes(content)

    def publish(self) -> None:
        """Put the staged result in the place of the earlier one."""
        with write_errors(self.path):
            Transaction(self.path).commit(self._changes())

    def _changes(self) -> list[str]:
        """Stage the manifest, and list the names to write or remove. The folder may have changed during the work."""
        self._read()
        with self.staging() as staged:
            own = [name for name in _files_in(staged) if name.partition("/")[0] not in self._parts]
        written = {name: _digest(staged / name) for name in own}
        # A file of the user's that already has the right content stays theirs.
        written = {name: new for name, new in written.items() if self.is_free(name) or self._digest(name) != new}
        self.check([*written, *(name for name in self.kind.files if name.endswith("/") and not self.extends)])

        names = list(written)
        if self.extends:
            entry = Entry(files=self.recorded | written, parts=list(self._earlier_parts | self._parts))
        else:
            entry = Entry(files=written, parts=list(self._parts))
            names += self.replaceable - written.keys()
        for name, part in (self._parts if self.extends else self._earlier_parts | self._parts).items():
            names += [f"{name}/{inner}" for inner in part._changes()]

        # An entry goes once none of its files is left, so the manifest does not grow without end.
        others = self._manifest.results.items()
        results = {kind: old for kind, old in others if any(is_file(self.path / name) for name in old.files)}
        results.pop(self.kind.name, None)
        results |= {self.kind.name: entry} if entry.files else {}
        if results:
            manifest = Manifest(results=dict(sorted(results.items())))
            self.write({MANIFEST: manifest.model_dump_json(indent=1).encode()})
        return [*names, MANIFEST]

    def _obstacle(self, name: str) -> str | None:
        """What has this name already, or stands where one of its folders should be."""
        for inner in reversed(Path(name).parents[:-1]):
            if os.path.lexists(self.path / inner) and not self._is_plain_folder(str(inner)):
                return inner.as_posix()
        return name.rstrip("/") if os.path.lexists(self.path / name) else None

    def _is_plain_folder(self, name: str) -> bool:
        return is_folder(self.path / name) and not (self.path / name).is_symlink()

    def _digest(self, name: str) -> str | None:
        """None unless this is a plain file that can be read. A link is always the user's."""
        if self._obstacle(name) == name and is_file(self.path / name) and not (self.path / name).is_symlink():
            with suppress(OSError):
                return _digest(self.path / name)
        return None

    def _refusal(self, name: str) -> OutputError:
        path = str(self.path / name)
        if self.is_input(name):
            return OutputError(f"{path!r} is an input of this run, and would be replaced. Save to another folder.")
        if name in self.recorded:
            return OutputError(f"{path!r} was changed after the earlier {self.kind.name} wrote it. {MOVE_IT}")
        return OutputError(
            f"{path!r} is in the way, and no earlier {self.kind.name} is known to have written it. {MOVE_IT}"
        )


@contextmanager
def output_folder(
    path: Path, kind: Kind, inputs: Iterable[Path] = (), *, extends: bool = False, wait: float = 0
) -> Iterator[OutputFolder]:
    """Lock a folder, and refuse now if a result of this kind could not be saved there.

    Args:
        path: The folder. If it has to be made and nothing is left in it, it is removed again.
        kind: What will be saved.
        inputs: The files and folders that the run reads.
        extends: Whether to keep the earlier result's other files.
        wait: How many seconds to wait for another run's lock.

    Yields:
        The folder. Nothing in it changes before its `publish` is called.
    """
    with _settled(path, wait) as transaction:
        _wait_for_the_parent(Path(os.path.realpath(path)))
        with write_errors(path):
            folder = OutputFolder(path, kind, transaction.new, inputs, extends)
            folder.check(kind.files)
        yield folder


def check_output_file(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse now what `output_file` would refuse after the work."""
    with _folder_of(path, inputs):
        pass


@contextmanager
def output_file(path: Path, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Write one named file, with any files beside it, in a folder that other runs may share.

    The folder is locked only during the block, and has one manifest however many files are written to it. Files beside
    an earlier version stay, since a copy of that version may still name them.

    Yields:
        A temporary path with the same file name. All that the block writes there, and beside it, is published.
    """
    with _folder_of(path, inputs) as folder:
        with folder.staging() as staged:
            yield staged / path.name
        folder.publish()


@contextmanager
def _folder_of(path: Path, inputs: Iterable[Path]) -> Iterator[OutputFolder]:
    kind = Kind(f"run for {path.name}", (path.name,))
    with output_folder(path.parent, kind, inputs, extends=True, wait=SECONDS_FOR_A_SHARED_FOLDER) as folder:
        yield folder


@contextmanager
def _settled(folder: Path, wait: float = 0) -> Iterator[Transaction]:
    """Hold the lock. What a killed run left is settled first, and what this run leaves is settled last."""
    transaction = Transaction(folder)
    with ExitStack() as stack:
        with write_errors(folder):
            stack.enter_context(locked(folder / LOCK, wait))
            transaction.settle()
        try:
            yield transaction
        finally:
            with suppress(OSError):  # The folder reads as one result either way, and the next run tries again.
                transaction.settle()


def _wait_for_the_parent(folder: Path) -> None:
    """A part, such as one audit of a suite, is also written by runs into the folder above it."""
    parent = folder.parent
    if parent == folder or not any(os.path.lexists(parent / name) for name in (LOCK, STAGING)):
        return
    is_listed = any(folder.name in entry.parts for entry in _manifest_of(parent).results.values())
    if is_listed or f"{folder.name}/{MANIFEST}" in Transaction(parent).names:
        with _settled(parent):
            pass


def _manifest_of(folder: Path) -> Manifest:
    if not is_file(folder / MANIFEST):
        return Manifest()
    return read_record(folder / MANIFEST, "manifest", FORMAT, lambda _: Manifest, MOVE_IT)


def _files_in(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_same(first: Path, second: Path) -> bool:
    with suppress(OSError, ValueError):
        return first.samefile(second)
    return False


# MERGED: The names of each result's files, and how to recognise those files in a folder that has no manifest.
# MERGED: Earlier releases wrote no manifest, and a copy of a folder may leave out the hidden file.


CARD, PAGE, MARKDOWN = "card.json", "report.html", "report.md"
SUBSPACE, DATE, ROWS = "card.subspace.safetensors", "card.date.json", "card.rows.json.gz"
TABLES = {name: f"card.{name}.csv" for name in ("values", "pairs", "groups", "sites", "tests", "proxies")}
INDEX = "index.html"
SECONDS_OF_ONE_SAVE = 2

_PAGE_START = b'<!doctype html>\n<html lang="en">\n<head>'
_PAGE_END = re.compile(rb"</main>\s*</body>\s*</html>\s*\Z")
_MARKDOWN_START = re.compile(rb"(\*\*Out of date: [^\n]*\n\n)?## Audit of ")
_LINKED_FOLDER = re.compile(rb'<a href="(\d+-[a-z0-9-]*)/report\.html">')


def json_object(content: bytes) -> dict[str, Any]:
    """Empty if the content is anything else."""
    with suppress(ValueError, RecursionError):
        if isinstance(stored := json.loads(content), dict):
            return stored
    return {}


def has_keys(path: Path, *keys: str) -> bool:
    """Whether this is a JSON file with a format number and these keys."""
    return json_object(content_of(path)).keys() >= {"format", *keys}


def is_our_page(path: Path) -> bool:
    page = content_of(path)
    return page.startswith(_PAGE_START) and b'<main class="claimcard">' in page and bool(_PAGE_END.search(page[-99:]))


def is_not_newer(path: Path, than: Path) -> bool:
    """A file that was written before the last file of its result, and is newer now, has been changed."""
    return is_file(path) and is_file(than) and path.stat().st_mtime_ns <= than.stat().st_mtime_ns


def _was_saved_with(path: Path, *others: Path) -> bool:
    """False for a file that is clearly newer than the others, and so was edited after they were saved."""
    times = [other.stat().st_mtime for other in others if is_file(other)]
    return not times or path.stat().st_mtime <= max(times) + SECONDS_OF_ONE_SAVE


def tensor_file_kind(path: Path) -> str | None:
    """What a safetensors file of claimcard's holds, such as `subspace`. None for any other file."""
    if is_file(path):
        with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, framework="np") as file:
            return (file.metadata() or {}).get("claimcard")
    return None


def card_files(folder: Path) -> Iterator[str]:
    """A card's files, except its tables."""
    if has_keys(folder / CARD, "verdict", "boundary"):
        yield CARD
    page, markdown = folder / PAGE, folder / MARKDOWN
    is_marked = b"<title>Out of date: " in content_of(page, 999)  # An earlier release did that as a run began.
    if is_our_page(page) and (is_marked or _was_saved_with(page, folder / CARD, markdown)):
        yield PAGE
    if _MARKDOWN_START.match(content_of(markdown, 999)) and _was_saved_with(markdown, page):
        yield MARKDOWN
    if tensor_file_kind(folder / SUBSPACE) == "subspace":
        yield SUBSPACE
    if has_keys(folder / DATE, "date", "card"):
        yield DATE
    with suppress(OSError, EOFError, zlib.error):
        if json_object(gzip.decompress(content_of(folder / ROWS))).keys() >= {"format", "card", "rows"}:
            yield ROWS


def suite_files(folder: Path) -> Iterator[str]:
    """A suite's index, and the folders that it links to. After a failed run, an earlier release kept it aside."""
    for name in (INDEX, "index-earlier.html"):
        page = content_of(folder / name)
        linked = _LINKED_FOLDER.findall(page)
        if linked and is_our_page(folder / name):
            yield from (name, *(f"{each.decode()}/" for each in linked))
        elif page.startswith(_PAGE_START) and b'<a href="index-earlier.html">results of the earlier suite' in page:
            yield name


def report_files(folder: Path, kind: str) -> Iterator[str]:
    """`KIND.json` and `KIND.html`."""
    stored = json_object(content_of(folder / f"{kind}.json"))
    if "format" in stored and stored.get("kind") == kind:
        yield f"{kind}.json"
    if is_our_page(page := folder / f"{kind}.html") and _was_saved_with(page, folder / f"{kind}.json"):
        yield f"{kind}.html"


def report_kind(kind: str) -> Kind:
    """A result that is one JSON file and one page."""
    return Kind(kind, (f"{kind}.json", f"{kind}.html"), lambda folder: report_files(folder, kind))


_DATA_LINE = re.compile(rb'^data = "(pairs(?:-\d+)?/[a-z0-9-]+\.[a-z]+)"\r?$', re.MULTILINE)


def written_suite(folder: Path, comment: str, report: str) -> Iterator[str]:
    """In a folder without a manifest: the unchanged suite that was saved just before this report, and its pairs."""
    for suite in sorted(folder.glob("suite*.toml")):
        text = content_of(suite)
        is_named_by_us = re.fullmatch(r"suite(-\d+)?", suite.stem)
        if is_named_by_us and text.startswith(f"# {comment}".encode()) and is_not_newer(suite, folder / report):
            yield suite.name
            tables = [folder / name.decode() for name in _DATA_LINE.findall(text)]
            files = [*tables, *(image for table in tables for image in table.parent.glob(f"{table.stem}-images/*.png"))]
            if all(is_not_newer(path, folder / report) for path in files):
                yield from (path.relative_to(folder).as_posix() for path in files)
