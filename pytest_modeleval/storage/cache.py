"""A key-value store in one size-limited SQLite file that all workers and runs share.

A database error disables the cache and logs a warning; it never fails the run.
"""

import contextlib
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.files import get_cache_directory

MAX_CACHE_BYTES = 512 << 20
_FILE_NAME = "replies-2.sqlite"
_OBSOLETE_FILES_PATTERN = "replies-1.sqlite*"
_BUSY_TIMEOUT_SECONDS = 30
_SCHEMA = """
PRAGMA synchronous = OFF;  -- a commit still survives SIGKILL
PRAGMA journal_mode = PERSIST;  -- WAL is faster, but fails if hosts share a home directory
PRAGMA journal_size_limit = 1000000;
CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, used REAL NOT NULL, value BLOB NOT NULL);
"""
_EVICT_OLDEST_QUARTER = """
DELETE FROM entries
WHERE rowid IN (SELECT rowid FROM entries ORDER BY used LIMIT (SELECT count(*) FROM entries) / 4 + 1)
"""
_SELECT_SIZE = """
SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""


def _get_directory() -> Path:
    return get_cache_directory("replies")


def clear_cache() -> int:
    """Delete the cache's files and return their size in bytes."""
    paths = list(_get_directory().iterdir())
    size_bytes = sum(path.stat().st_size for path in paths)
    for path in paths:
        path.unlink()
    return size_bytes


class Cache:
    """A connection for one thread. Its first error is passed to `warn`; after that it reads and writes nothing."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._connection: sqlite3.Connection | None = None
        self._is_disabled = False
        #: The keys whose access time the next transaction updates.
        self._accessed_keys: list[bytes] = []
        self._bytes_since_size_check = MAX_CACHE_BYTES

    def get(self, key: bytes) -> bytes | None:
        """Return the value of `key`, or None."""
        with self._disable_cache_on_error():
            if connection := self._connect():
                row = connection.execute("SELECT value FROM entries WHERE key = ?", [key]).fetchone()
                if row:
                    self._accessed_keys.append(key)
                    return bytes(row[0])
        return None

    def put(self, *entries: tuple[bytes, bytes]) -> None:
        """Store the (key, value) `entries` in one transaction."""
        with self._disable_cache_on_error():
            if connection := self._connect():
                with connection:
                    self._write_entries(connection, entries)

    def close(self) -> None:
        """Store pending access times and close the connection."""
        if self._accessed_keys:
            self.put()
        if self._connection:
            self._connection.close()
            self._connection = None

    def _write_entries(self, connection: sqlite3.Connection, entries: tuple[tuple[bytes, bytes], ...]) -> None:
        now = time.time()
        connection.executemany("REPLACE INTO entries VALUES (?, ?, ?)", [(key, now, value) for key, value in entries])
        if self._accessed_keys:
            updates = ((now, key) for key in self._accessed_keys)
            connection.executemany("UPDATE entries SET used = ? WHERE key = ?", updates)
            self._accessed_keys = []
        self._bytes_since_size_check += sum(len(key) + len(value) for key, value in entries)
        if self._bytes_since_size_check >= MAX_CACHE_BYTES // 100:
            self._bytes_since_size_check = 0
            while connection.execute(_SELECT_SIZE).fetchone()[0] > MAX_CACHE_BYTES:
                if not connection.execute(_EVICT_OLDEST_QUARTER).rowcount:
                    break

    def _connect(self) -> sqlite3.Connection | None:
        if not (self._connection or self._is_disabled):
            directory = _get_directory()
            for obsolete_path in directory.glob(_OBSOLETE_FILES_PATTERN):
                obsolete_path.unlink(missing_ok=True)
            path = directory / _FILE_NAME
            path.touch(0o600)  # replies can quote the user's data
            self._connection = sqlite3.connect(path, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level="IMMEDIATE")
            self._connection.executescript(_SCHEMA)
        return self._connection

    @contextlib.contextmanager
    def _disable_cache_on_error(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, RunError) as error:
            self._is_disabled = True
            self._accessed_keys = []
            self.close()
            if type(error) is sqlite3.DatabaseError:  # its subclasses report other causes, such as a full disk
                with contextlib.suppress(OSError):
                    clear_cache()
                self._warn(f"the reply cache was corrupt and has been deleted: {error}")
            else:
                self._warn(f"the reply cache is disabled for this run: {error}")
