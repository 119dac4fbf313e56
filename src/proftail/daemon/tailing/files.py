"""Performs all reads of watched files, and rejects symbolic links, FIFOs and devices."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from proftail.common.files import open_regular
from proftail.parsers.base import HEAD_BYTES

# A file's content is verified by two samples of this size: its first bytes and those before the read position.
SAMPLE_BYTES = 4096
# The trailing whitespace proves that the number is not truncated.
_DONE_SIZE_PATTERN = re.compile(rb"filesize:\s*(\d{1,19})\s")


class FileDiagnostic(NamedTuple):
    """A problem with a file or directory, which is reported to the user once."""

    path: str
    reason: str  # From a small fixed set, because it becomes a metric label.
    message: str

    @classmethod
    def from_os_error(cls, path: str, error: OSError) -> FileDiagnostic:
        reason = "permission_denied" if isinstance(error, PermissionError) else "unreadable"
        return cls(path, reason, (error.strerror or str(error)).lower())

    def __str__(self) -> str:
        return f"{self.path}: {self.message}"


class FileMetadata(NamedTuple):
    """The metadata of a regular file at the time of a scan."""

    path: str
    size: int
    changed_ns: int  # The ctime, which a copy cannot preserve.
    modified_ns: int
    inode: int


class FileReadRequest(NamedTuple):
    """A request to read a byte range of one part of a stream."""

    stream: str
    part: int
    file: FileMetadata
    offset: int
    size: int  # A size of 0 only verifies the bytes that were already read.
    has_done_file: bool  # The writer records the final size in `<file>.done`.
    prefetch: Callable[[str, int], object] | None = None  # See `Parser.prefetch_file`.


class FileChunk(NamedTuple):
    """The result of a `FileReadRequest`, with the samples that verify the earlier content."""

    data: bytes
    head: bytes  # The file's first bytes, up to the offset.
    tail: bytes  # The bytes just before the offset.
    file_size: int
    modified_ns: int
    final_size: int | None  # From the `.done` file.


def read_head(path: str, follow_links: bool) -> bytes:
    """Return the first `HEAD_BYTES` of the regular file at `path`."""
    descriptor = open_regular(path, follow_links)
    try:
        return os.read(descriptor, HEAD_BYTES)
    finally:
        os.close(descriptor)


def read_chunks(requests: Sequence[FileReadRequest], follow_links: bool) -> list[FileChunk | OSError]:
    """Return the chunk or the error for each of `requests`. No file stays open."""
    chunks: list[FileChunk | OSError] = []
    for request in requests:
        try:
            chunks.append(_read_chunk(request, follow_links))
        except OSError as error:
            chunks.append(error.with_traceback(None))
    return chunks


def _read_chunk(request: FileReadRequest, follow_links: bool) -> FileChunk:
    """Read the range of `request`, with samples of the earlier bytes, the file's size and mtime, and the final size
    from its `.done` file.
    """
    final_size = None
    if request.has_done_file and request.offset + request.size >= request.file.size:
        with suppress(OSError):
            if match := _DONE_SIZE_PATTERN.match(read_head(request.file.path + ".done", follow_links)):
                final_size = int(match[1])
    descriptor = open_regular(request.file.path, follow_links)
    try:
        if request.prefetch and request.size:
            request.prefetch(request.file.path, descriptor)
        data = os.pread(descriptor, request.size, request.offset)
        # The samples are read after the data, so they detect a rewrite that overlapped the read.
        sample_size = min(request.offset, SAMPLE_BYTES)
        head = os.pread(descriptor, sample_size, 0)
        tail = os.pread(descriptor, sample_size, request.offset - sample_size)
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return FileChunk(data, head, tail, status.st_size, status.st_mtime_ns, final_size)


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or is below it."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")
