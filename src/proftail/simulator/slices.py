"""Writes byte streams as the profiler does: in chunks, to slice files with `.done` markers."""

from collections import deque
from pathlib import Path


def write_with_done_marker(path: Path, content: bytes) -> None:
    """Write `content` to `path`, followed by its `.done` marker."""
    path.write_bytes(content)
    _mark_done(path, len(content))


def _mark_done(path: Path, size: int) -> None:
    _get_marker_path(path).write_text(f"filesize:{size}\nstarttime:0\nendtime  :0\n")


def _get_marker_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.done")


class StorageLimiter:
    """Keeps one directory within `budget` bytes by deleting its oldest closed slices.

    Each stream keeps its newest closed slice, and `unaging` streams keep all.
    """

    def __init__(self, budget: float) -> None:
        self._free_bytes = budget
        self._newest: dict[str, Path] = {}
        self._older: deque[Path] = deque()

    def register_closed_slice(self, path: Path, size: int) -> None:
        """Count the closed slice of `size` bytes, and delete the oldest slices while over the limit. Unaging slices and
        each stream's newest slice are kept.
        """
        if path.name.startswith("unaging"):
            return
        if path.stem in self._newest:
            self._older.append(self._newest[path.stem])
        self._newest[path.stem] = path
        self._free_bytes -= size
        while self._free_bytes < 0 and self._older:
            oldest = self._older.popleft()
            self._free_bytes += oldest.stat().st_size
            oldest.unlink()
            _get_marker_path(oldest).unlink()


class SliceWriter:
    """Writes the slice files of `stem`. A slice is closed by the write that takes it to `slice_bytes` or more.

    If `chunk_bytes` is set, bytes are buffered until there are that many. A write is split at a multiple of
    `alignment`, so a record can straddle slices unless `alignment` is the record size.
    """

    def __init__(
        self, stem: Path, storage_limiter: StorageLimiter, slice_bytes: float, alignment: int, chunk_bytes: int = 0
    ) -> None:
        self._stem = stem
        self._storage_limiter = storage_limiter
        self._alignment = alignment
        self._slice_bytes = slice_bytes
        self._chunk_bytes = -(-chunk_bytes // alignment) * alignment
        self._buffer = bytearray()
        self._slice_number = 0
        self._size = 0
        self.written_bytes = 0

    def append_bytes(self, data: bytes | memoryview) -> None:
        """Write `data` at once, or in whole chunks if a chunk size is set, buffering the remainder."""
        if not self._chunk_bytes:
            self._write_bytes(memoryview(data))
            return
        self._buffer += data
        while len(self._buffer) >= self._chunk_bytes:
            self._write_bytes(memoryview(self._buffer[: self._chunk_bytes]))
            del self._buffer[: self._chunk_bytes]

    def flush(self) -> None:
        self._write_bytes(memoryview(self._buffer))
        self._buffer = bytearray()

    def close_slice(self) -> None:
        """Write the `.done` marker of a non-empty slice, apply the storage limit, and start the next slice."""
        if self._size:
            _mark_done(self._get_slice_path(), self._size)
            self._storage_limiter.register_closed_slice(self._get_slice_path(), self._size)
            self._slice_number += 1
            self._size = 0

    def _get_slice_path(self) -> Path:
        return self._stem.with_name(f"{self._stem.name}.slice_{self._slice_number}")

    def _write_bytes(self, data: memoryview) -> None:
        """Append `data` to the slice files, closing each slice that reaches the slice size."""
        while data:
            size = len(data)
            if not self._chunk_bytes:  # Simulates many small writes, one of which fills the slice.
                free_bytes = int(min(self._slice_bytes - self._size, size))
                size = min(-(-free_bytes // self._alignment) * self._alignment, size)
            self._stem.parent.mkdir(exist_ok=True)
            with self._get_slice_path().open("ab") as file:
                file.write(data[:size])
            data = data[size:]
            self._size += size
            self.written_bytes += size
            if self._size >= self._slice_bytes:
                self.close_slice()
