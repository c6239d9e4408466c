"""What an unfinished store of documents keeps, so that its build can be resumed.

One SQLite file holds both the hashes of the documents seen and how far the work has got. They are
committed together, after the shards are on disk, so they always agree.
"""

import os
import sqlite3
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from lm.data.store.manifest import WORK_FILE
from lm.data.store.splits import WrittenSource
from lm.ingest.summary import Summary


class BuildProgress(BaseModel):
    key: str
    sources: dict[int, WrittenSource]
    position: tuple[int, int, int] = (0, 0, 0)  # the part and document being read; its chunks done
    counts: tuple[int, int] = (0, 0)  # tokens written for training, and held out
    given: int = 0  # of those held out, the tokens of the validation sets that the user gave
    summary: Summary = Summary()


class WorkFile:
    def __init__(self, folder: Path):
        self._path = folder / WORK_FILE
        self._database = self._connect()

    def saved_progress(self) -> BuildProgress | None:
        """None if the file is new, or damaged."""
        try:
            [[saved]] = self._database.execute("SELECT json FROM state")
            return BuildProgress.model_validate_json(saved)
        except (sqlite3.Error, ValueError):
            return None

    def start_anew(self) -> None:
        self._database.close()
        os.truncate(self._path, 0)
        self._database = self._connect()
        self._database.execute("CREATE TABLE seen (digest BLOB PRIMARY KEY) WITHOUT ROWID")
        self._database.execute("CREATE TABLE state (json TEXT)")

    def add_digest(self, digest: bytes) -> bool:
        """Whether it is new."""
        added = self._database.execute("INSERT OR IGNORE INTO seen VALUES (?)", [digest])
        return added.rowcount > 0

    def commit(self, progress: BuildProgress) -> None:
        self._database.execute("DELETE FROM state")
        self._database.execute("INSERT INTO state VALUES (?)", [progress.model_dump_json()])
        self._database.commit()

    def close(self) -> None:
        self._database.close()

    def _connect(self) -> sqlite3.Connection:
        """The store's own lock is held, and SQLite's would fail on a disk that has none."""
        # With `nolock=1`, it would still ask for locks once it finds a journal.
        system = "win32-none" if os.name == "nt" else "unix-none"
        database = sqlite3.connect(f"{self._path.as_uri()}?vfs={system}", uri=True)
        with suppress(sqlite3.DatabaseError):  # A damaged one is made again.
            # By default SQLite deletes its journal by name, which may be the next builder's.
            database.execute("PRAGMA journal_mode=TRUNCATE")
            database.execute("PRAGMA fullfsync=ON")  # See `sync_open_file`.
        return database
