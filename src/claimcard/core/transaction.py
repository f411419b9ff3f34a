"""Replacing several files in a folder atomically, without touching the other files there.

Only a single rename is atomic, so the files are switched through one symbolic link:

1. The old files are hard-linked into `old`, and the symlink `current` points to `old`.
2. Each name becomes a symlink to `current/NAME`. Its content is unchanged, and the link for a new name dangles.
3. One rename points `current` to `new`. Every name then resolves to the new result.
4. Each symlink is replaced by its target.

If the process is killed at any point, a reader sees one complete result. Swapping two directories would not work: the
folder may be the working directory or a mount point, and may contain the user's files.

On a file system without links, all old files are moved out before any new one is moved in. A kill can then leave a
partial result, but never a mixture of two, and `settle` completes that result.
"""

import errno
import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from claimcard.core.errors import OutputError
from claimcard.core.files import is_file

STAGING = ".claimcard-staging"
NO_LINK_ERRNOS = {errno.EPERM, errno.EACCES, errno.EINVAL, errno.EMLINK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}


def is_inner_name(name: str) -> bool:
    """Whether an untrusted relative path stays inside its folder, on every operating system."""
    path = PureWindowsPath(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts


class Transaction:
    """An atomic update of a folder. The caller holds the folder's lock, and writes the new files under `new`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._root = folder / STAGING
        self.new = self._root / "new"
        self._old = self._root / "old"
        self._current = self._root / "current"
        self._plan = self._root / "plan.json"
        self._moved_out = self._root / "moved-out"

    @property
    def names(self) -> list[str]:
        """The file names in an unfinished commit."""
        if not is_file(self._plan):
            return []
        return list(filter(is_inner_name, json.loads(self._plan.read_bytes())["names"]))

    def commit(self, names: Iterable[str]) -> None:
        """Replace each named file with its version in `new`, or else remove it. After an error, call `settle`."""
        # Without links, this order removes the files that state a verdict first, and adds them last.
        ordered = sorted(names, key=lambda name: (-name.count("/"), name.endswith((".html", ".json")), name))
        draft = self._root / "draft.json"
        draft.write_text(json.dumps({"format": 1, "names": ordered}))
        for path in (draft, *(self.new / name for name in ordered)):
            if is_file(path):
                with path.open("r+b") as file:
                    os.fsync(file.fileno())  # A network file system may report a full disk only now.
        draft.replace(self._plan)

        existing = [name for name in ordered if is_file(self.folder / name)]
        if self._link_old_files(existing):
            for name in ordered:
                self._set_symlink(self.folder / name, self._link_text(name))
            self._set_symlink(self._current, self.new.name)
            with suppress(OSError):  # Readers already see the new result.
                self.settle()
        else:
            for name in reversed(existing):
                _move(self.folder / name, self._old / name)
            self._moved_out.touch()
            try:
                self.settle()
            except OSError as error:
                raise OutputError(
                    f"The result in {str(self.folder)!r} may be incomplete: {error.strerror}. Run the command again."
                ) from error

    def settle(self) -> None:
        """Complete a commit that has switched to the new files, roll back any other, and remove the staging folder."""
        is_switched = self._moved_out.exists() or _link_target(self._current) == self.new.name
        side = self.new if is_switched else self._old
        names = self.names
        for name in names:
            path = self.folder / name
            if _link_target(path) == self._link_text(name) or not os.path.lexists(path):
                if is_file(side / name):
                    _move(side / name, path)
                else:
                    path.unlink(missing_ok=True)
        for inner in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
            with suppress(OSError):
                (self.folder / inner).rmdir()
        if os.path.lexists(self._root):
            self._plan.unlink(missing_ok=True)  # First, so that a half-removed staging folder is never acted on.
            shutil.rmtree(self._root)

    def _link_old_files(self, names: list[str]) -> bool:
        """Return False if links are unsupported. Windows cannot replace a link to a folder atomically."""
        if os.name != "posix":
            return False
        try:
            self._current.symlink_to(self._old.name)
            for name in names:
                (self._old / name).parent.mkdir(parents=True, exist_ok=True)
                (self._old / name).hardlink_to(self.folder / name)
        except OSError as error:
            if error.errno not in NO_LINK_ERRNOS:
                raise
            if self._old.exists():
                shutil.rmtree(self._old)
            return False
        return True

    def _link_text(self, name: str) -> str:
        """Return the symlink target for a name. It is relative, so that the folder can be moved or copied."""
        return f"{'../' * name.count('/')}{STAGING}/{self._current.name}/{name}"

    def _set_symlink(self, path: Path, target: str) -> None:
        link = self._root / "link"
        link.symlink_to(target)
        _move(link, path)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _link_target(path: Path) -> str | None:
    return str(path.readlink()) if os.path.islink(path) else None  # noqa: PTH114
