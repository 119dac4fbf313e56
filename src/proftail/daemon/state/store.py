"""The state directory: files that are replaced atomically, checksummed and versioned."""

import fcntl
import os
import struct
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from proftail.common.errors import UserError, format_internal_error
from proftail.common.files import replace_on_success, write_and_sync
from proftail.daemon.state import schema
from proftail.daemon.state.codec import unpack_state
from proftail.daemon.state.migrations import migrate_checkpoint, migrate_published
from proftail.daemon.state.pages import compute_page_name, join_pages
from proftail.daemon.state.parser_states import NewerStateError, check_parser_versions, check_state_version
from proftail.daemon.state.schema_types import find_mismatches

T = TypeVar("T")

CHECKPOINT = "checkpoint"
PREVIOUS = "checkpoint.previous"
PUBLISHED = "published"
PAGES = "pages"
_COPIES = ("a", "b")  # Both checkpoints may refer to the same page, so each page is stored twice.

# The frame stays the same in every version: magic, version, msgpack, and a CRC-32 of all that.
_HEADER = struct.Struct("<8sI")
_CHECKSUM = struct.Struct("<I")
_MAGIC = b"proftail"


class DamagedStateError(Exception):
    """A state file or one of its pages is corrupt."""


class StateLockedError(UserError):
    """Another process holds the lock on the state directory."""


class StateStore:
    """Reads and writes the files of one state directory, under an exclusive lock."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._lock_descriptor: int | None = None
        # The page files of the latest checkpoint that are known to be intact.
        self._intact_pages: set[str] = set()

    def acquire_lock(self) -> None:
        """Create the directory and lock it until `close`. Raises `StateLockedError` if another process has the lock."""
        if self._lock_descriptor is not None and os.fstat(self._lock_descriptor).st_nlink:
            return
        self.close()
        self.directory.mkdir(0o750, parents=True, exist_ok=True)
        descriptor = os.open(self.directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                raise StateLockedError(f"{self.directory}: another proftail uses this state directory") from None
            raise
        self._lock_descriptor = descriptor

    def close(self) -> None:
        """Release the lock on the state directory."""
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None

    def read_file(self, name: str, build: Callable[[Any], T]) -> T | None:
        """Return the result of `build` for the content of the file `name`, or None if there is no such file.

        Raises `DamagedStateError`, or `UserError` for an intact file that cannot be used. No file is modified.
        """
        path = self.directory / name
        try:
            framed = memoryview(path.read_bytes())
        except FileNotFoundError, NotADirectoryError:
            return None
        body, checksum = framed[: -_CHECKSUM.size], framed[-_CHECKSUM.size :]
        if len(body) < _HEADER.size or checksum != _CHECKSUM.pack(zlib.crc32(body)):
            raise DamagedStateError("its checksum is wrong")
        magic, version = _HEADER.unpack_from(body)
        if magic != _MAGIC:
            raise DamagedStateError("it is not a state file")
        state = None
        try:
            check_state_version("state", version, schema.VERSION)
            state = unpack_state(body[_HEADER.size :])
            if name == PUBLISHED:
                migrate_published(state, version)
            else:
                self._intact_pages = set()
                state["catalog"] = join_pages(state["catalog"], self._read_page)
                migrate_checkpoint(state, version)
                check_parser_versions(state["parsers"])
            return build(state)
        except NewerStateError as error:
            advice = "upgrade, or choose another --state-dir"
            raise UserError(f"{path}: written by a newer proftail ({error}); {advice}") from None
        except UserError, DamagedStateError, OSError:
            raise
        except Exception as error:
            file_schema = schema.PUBLISHED if name == PUBLISHED else schema.CHECKPOINT
            cause = "; ".join([format_internal_error(error), *islice(find_mismatches(state, file_schema), 1)])
            raise UserError(
                f"{path}: it is intact and has been kept, but a bug in proftail stops it from "
                f"loading ({cause}); go back to the last release, or choose another --state-dir"
            ) from error

    def quarantine_file(self, name: str) -> None:
        with suppress(OSError):
            os.replace(self.directory / name, self.directory / f"{name}.damaged")

    def write_file(self, name: str, packed: bytes, pages: Mapping[str, bytes]) -> None:
        """Replace the file `name` atomically, so that a crash or power failure leaves the old or the new content."""
        self.acquire_lock()
        referenced_pages = self._write_pages(pages)
        header = _HEADER.pack(_MAGIC, schema.VERSION)
        checksum = _CHECKSUM.pack(zlib.crc32(packed, zlib.crc32(header)))
        path, temporary = self.directory / name, self.directory / f"{name}.new"
        with replace_on_success(path, temporary):
            write_and_sync(temporary, header, packed, checksum)
            if name == CHECKPOINT:
                with suppress(FileNotFoundError):
                    os.replace(path, self.directory / PREVIOUS)
        _sync_directory(self.directory)
        if name == CHECKPOINT:
            previous, self._intact_pages = self._intact_pages, referenced_pages
            for unused in self._list_page_files() - referenced_pages - previous:
                (self.directory / PAGES / unused).unlink()

    def _read_page(self, name: str) -> bytes:
        """Return page `name` from a copy whose hash matches, and record the intact copies. Raises `DamagedStateError`
        if there is none.
        """
        intact_page = None
        for file in (f"{name}.{copy}" for copy in _COPIES):
            with suppress(FileNotFoundError):
                if compute_page_name(page := (self.directory / PAGES / file).read_bytes()) == name:
                    intact_page = page
                    self._intact_pages.add(file)
        if intact_page is None:
            raise DamagedStateError(f"both copies of its page {name} are missing or corrupt")
        return intact_page

    def _write_pages(self, pages: Mapping[str, bytes]) -> set[str]:
        """Write those `pages` that are not yet stored, and return the file names of all of them."""
        files = {f"{name}.{copy}": page for name, page in pages.items() for copy in _COPIES}
        if files and (new := files.keys() - (self._intact_pages & self._list_page_files())):
            directory = self.directory / PAGES
            directory.mkdir(0o750, exist_ok=True)
            for file in new:
                with replace_on_success(directory / file, directory / "new"):
                    write_and_sync(directory / "new", files[file])
            _sync_directory(directory)
            _sync_directory(self.directory)
        return set(files)

    def _list_page_files(self) -> set[str]:
        return {path.name for path in self.directory.glob(f"{PAGES}/*")}


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
