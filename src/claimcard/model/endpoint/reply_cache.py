"""The replies of finished calls, each stored as soon as it arrives."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from claimcard.core import progress
from claimcard.core.errors import UnavailableError
from claimcard.model.replies import Reply

FORMAT = 1
FILE = "claimcard-replies.sqlite"
LOCK_WAIT_SECONDS = 60


class ReplyCache:
    """Replies by key: in memory, and also in `folder` if there is one. Several processes may share the folder."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.replies: dict[str, Reply] = {}

    def load(self, keys: Iterable[str]) -> None:
        """Read these entries into `replies`. A damaged entry is skipped, so its call is made again."""
        if self.folder is None:
            return
        with self._connected() as database:
            for key in set(keys) - self.replies.keys():
                for (stored,) in database.execute("SELECT reply FROM replies WHERE key = ?", [key]):
                    with suppress(ValidationError):
                        self.replies[key] = Reply.model_validate_json(stored)

    @contextmanager
    def writing(self) -> Iterator[Callable[[str, Reply], None]]:
        """Yield a function that stores a reply. Any thread may call it, but only one at a time."""
        if self.folder is None:
            yield self.replies.__setitem__
            return
        with self._connected() as database:

            def store(key: str, reply: Reply) -> None:
                self.replies[key] = reply
                database.execute("INSERT OR REPLACE INTO replies VALUES (?, ?)", [key, reply.model_dump_json()])

            yield store

    def announce(self, cached: int) -> None:
        if cached and self.folder:
            progress.say(f"Reusing {cached:,} replies from {self.folder}. Delete them if the model has changed.")

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        assert self.folder is not None
        path = self.folder / FILE
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(path, LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False)) as db:
                (version,) = db.execute("PRAGMA user_version").fetchone()
                if version > FORMAT:
                    raise UnavailableError(
                        f"{str(path)!r} has cache format {version}, and this release reads up to {FORMAT}. Upgrade "
                        "claimcard."
                    )
                db.execute("PRAGMA synchronous = OFF")  # An entry survives a kill, without a wait for the disk.
                if version < FORMAT:
                    db.execute("CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply TEXT NOT NULL)")
                    db.execute(f"PRAGMA user_version = {FORMAT}")
                yield db
        except (OSError, sqlite3.Error) as error:
            raise UnavailableError(
                f"Cannot use the cache {str(path)!r} ({error}). Check the disk, or choose another folder (--cache)."
            ) from error
