"""Read-only access to an SQLite database, without taking a lock or creating a file."""

import errno
import os
import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import Any
from urllib.parse import quote

import numpy as np

from proftail.parsers.batch import Ints
from proftail.parsers.tensors import NOT_AVAILABLE

_MAGIC = b"SQLite format 3\0"
_MAX_TEXT_LENGTH = 65_536


class UnreadableDatabaseError(Exception):
    """The database cannot be read. The message gives the cause."""


DATABASE_ERRORS = (UnreadableDatabaseError, sqlite3.Error, UnicodeError)


class ReadOnlyDatabase:
    """A connection to the database at `path`, which the caller has open as `descriptor`.

    Every method may raise one of `DATABASE_ERRORS`.
    """

    def __init__(self, path: str, descriptor: int) -> None:
        if os.pread(descriptor, len(_MAGIC), 0) != _MAGIC:
            raise UnreadableDatabaseError("it is not an SQLite database")
        others = _list_file_descriptors(descriptor)
        self._connection = _connect_read_only(os.path.realpath(path))
        # SQLite accepts only a path, in which a directory may have been replaced by a link since the caller opened it.
        if not _list_file_descriptors(descriptor) - others:
            self.close()
            raise UnreadableDatabaseError("the database was moved while it was being opened")
        self._connection.text_factory = lambda data: data.decode(errors="replace")
        self._columns: dict[str, set[str]] = {}
        self._views: set[str] = set()
        self._size = os.fstat(descriptor).st_size

    def load_schema(self) -> None:
        """Configure the connection, check the file size and read the table definitions. Call this first."""
        # An exclusive locking mode keeps the index of a write-ahead log in memory instead of a `-shm` file.
        for pragma in ("locking_mode = EXCLUSIVE", "temp_store = MEMORY", "trusted_schema = OFF"):
            self.fetch_rows(f"PRAGMA {pragma}")
        if self._size % self.fetch_rows("PRAGMA page_size")[0][0]:
            raise UnreadableDatabaseError(
                f"the database is truncated: {self._size} bytes is not a multiple of its page size"
            )
        for name, root_page in self.fetch_rows(
            "SELECT name, rootpage FROM sqlite_master WHERE type IN ('table', 'view')"
        ):
            if not root_page:
                self._views.add(str(name).upper())
            elif str(name).isidentifier():
                self._columns[name.upper()] = {row[1] for row in self.fetch_rows(f'PRAGMA table_info("{name}")')}

    def close(self) -> None:
        self._connection.close()

    def has_table(self, table: str, column: str = "") -> bool:
        """Return whether `table` exists and, if `column` is given, has that column."""
        if table in self._views:  # A view has no row ids, and its query may never end.
            raise UnreadableDatabaseError(
                f"{table} is a view or virtual table, but must be a table: export the run again"
            )
        return table in self._columns and (not column or column in self._columns[table])

    def fetch_rows(self, query: str) -> list[Any]:
        return self._connection.execute(query).fetchall()

    def fetch_integers(self, columns: Iterable[str], source: str) -> Ints:
        """Select `columns` from `source` as an array with one row per column. NULL becomes -1."""
        casts = [f"CAST(ifnull({column}, -1) AS INTEGER)" for column in columns]
        cursor = self._connection.execute(f"SELECT {', '.join(casts)} FROM {source}")
        return np.fromiter(chain.from_iterable(cursor), np.int64).reshape(-1, len(casts)).T

    def fetch_strings(self, ids: Ints) -> dict[int, str]:
        """Return the string for each of `ids`; empty for a placeholder or an unknown id."""
        distinct = np.unique(ids)
        value = f"substr(CAST(value AS TEXT), 1, {_MAX_TEXT_LENGTH})"
        rows = self.fetch_rows(f"SELECT id, {value} FROM STRING_IDS WHERE id IN {format_sql_list(distinct)}")
        strings = {string_id: text for string_id, text in rows if text and text != NOT_AVAILABLE}
        return dict.fromkeys(distinct.tolist(), "") | strings


def _connect_read_only(path: str) -> sqlite3.Connection:
    """Open the database at the canonical `path` with its write-ahead log, without locking or creating any file."""
    if _has_header(f"{path}-journal"):
        raise UnreadableDatabaseError("it is unfinished: its -journal file holds an uncommitted transaction")
    # `immutable` ignores the log, and without it SQLite would create an empty one.
    options = "mode=ro&vfs=unix-none" if _has_header(f"{path}-wal") else "immutable=1"
    connection = sqlite3.connect(f"file:{quote(os.fsencode(path))}?{options}", uri=True)
    connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
    return connection


def _has_header(path: str) -> bool:
    """Return whether the journal or log at `path` exists and is in use. SQLite zeroes or truncates an unused one."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            return any(os.pread(descriptor, 8, 0))
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENAMETOOLONG):
            return False
        raise UnreadableDatabaseError(f"cannot read {os.path.basename(path)}: {error.strerror}") from None


def format_sql_list(numbers: Ints) -> str:
    return f"({','.join(map(str, numbers.tolist()))})"


def _list_file_descriptors(descriptor: int) -> set[str]:
    """Return the names in `/dev/fd` that refer to the same file as `descriptor`."""
    names = set()
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):
            if os.path.sameopenfile(descriptor, int(name)):
                names.add(name)
    return names
