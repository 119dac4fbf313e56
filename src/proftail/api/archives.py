"""Extracts archives and compressed files into a temporary directory for the one-shot commands."""

import errno
import os
import re
import shutil
import stat
import tarfile
import tempfile
import time
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any
lazy from compression import bz2, gzip, lzma, zstd

from proftail.daemon.tailing.discovery.directory_lister import DiscoveredFile
from proftail.daemon.tailing.files import FileDiagnostic
from proftail.parsers import registry
from proftail.parsers.base import HEAD_BYTES

# The limits apply to one archive together with the archives nested in it.
MAX_BYTES = 16 << 30
MAX_MEMBERS = 200_000
MAX_RATIO = 250  # Profiles compress 5 to 50 times.
RATIO_EXEMPT_BYTES = 256 << 20  # `MAX_RATIO` does not apply below this extracted size.
MAX_ARCHIVE_DEPTH = 3
_MAX_PATH_DEPTH = 64
_MAX_TAR_HEADER_BYTES = 1 << 20
_COPY_BYTES = 1 << 20
# Browsers and wget append a number to the name of a repeated download.
_SUFFIX = re.compile(
    r"\.(?:(?P<archive>zip|7z|rar|tar(?:\.\w{2,3})?|tgz|tbz2?|txz|tzst)|gz|bz2|xz|zst)(?:\.\d+| \(\d+\))?$", re.I
)
_SQLITE_SUFFIXES = (".db-wal", ".db-journal")  # SQLite reads these with their database.
_INVALID_NAME_ERRORS = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.EILSEQ)


class _ArchiveRejectedError(Exception):
    """The archive is unsupported or exceeds a limit. The message is shown to the user."""


class ArchiveExtractor:
    """Extracts each archive to `<temporary directory>/<its absolute path>`, until this object is collected.

    An archive becomes a directory, and a compressed file becomes the file without its suffix.
    """

    def __init__(self) -> None:
        self.diagnostics: list[FileDiagnostic] = []
        self._temporary_directory = ""
        self._targets: dict[str, str] = {}  # Extraction target by source path; empty after an error.
        self._compressed_paths: dict[str, str] = {}  # Source path by that path without its suffix.

    def restore_source_paths(self, text: str) -> str:
        """Return `text` with the paths of extracted files replaced by their source paths."""
        if not self._temporary_directory:
            return text
        text = text.replace(self._temporary_directory, "")
        path = next((path for path in self._compressed_paths if text.endswith(path)), "")
        return text.removesuffix(path) + self._compressed_paths.get(path, "")

    def restore_diagnostic_paths(self, diagnostic: FileDiagnostic) -> FileDiagnostic:
        """Return `diagnostic` with the paths of extracted files replaced by their source paths."""
        return FileDiagnostic(
            self.restore_source_paths(diagnostic.path), diagnostic.reason, self.restore_source_paths(diagnostic.message)
        )

    def expand_archives(self, path: str) -> list[str]:
        """Extract every archive at or below the absolute `path`, and return the paths to search for runs."""
        if os.path.isfile(path) and _SUFFIX.search(path):
            paths = [self._extract_once(path)]
        elif [source for source in find_archives(path) if self._extract_once(source)]:
            paths = [path, self._temporary_directory + path]
        else:
            paths = [path]
        return [path for path in paths if os.path.exists(path)]

    def assign_to_source_run(self, discovered_file: DiscoveredFile) -> DiscoveredFile:
        """Return `discovered_file` in the run at its source location if it was compressed in place, else unchanged.

        The other files of that run, such as `profiler_info_0.json`, need not be compressed.
        """
        prefix = self._temporary_directory
        if self._compressed_paths.get(discovered_file.file.path.removeprefix(prefix)) not in self._targets:
            return discovered_file
        return discovered_file._replace(
            run_key=discovered_file.run_key._replace(path=discovered_file.run_key.path.removeprefix(prefix)),
            session_names=tuple(session.removeprefix(prefix) for session in discovered_file.session_names),
        )

    def _extract_once(self, source: str) -> str:
        """Return the extraction target of `source`, or an empty string after recording the error."""
        if source in self._targets:
            return self._targets[source]
        if not self._temporary_directory:
            self._temporary_directory = os.path.realpath(tempfile.mkdtemp(prefix="proftail-"))
            weakref.finalize(self, shutil.rmtree, self._temporary_directory, ignore_errors=True)
        target = Path(self._temporary_directory + source)
        try:
            with open(source, "rb") as file:
                status = os.fstat(file.fileno())
                extraction = _Extraction(status.st_size)
                self._targets[source] = str(extraction.extract_archive(file, target, status.st_mtime, depth=1))
        # Each decompressor raises its own exception types for corrupt data.
        except Exception as error:
            shutil.rmtree(target, ignore_errors=True)
            self.diagnostics.append(FileDiagnostic(source, "unreadable", _describe_error(error)))
            self._targets[source] = ""
            return ""
        for compressed in extraction.compressed_files:
            source_path = str(compressed).removeprefix(self._temporary_directory)
            self._compressed_paths[_SUFFIX.sub("", source_path)] = source_path
        self.diagnostics += map(self.restore_diagnostic_paths, extraction.diagnostics)
        return self._targets[source]


class _BoundedReader:
    """A file wrapper that bounds what `tarfile` reads, since it loads an extended header of any size."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable
        self.remaining_bytes = _MAX_TAR_HEADER_BYTES

    def read(self, size: int) -> bytes:
        """Read `size` bytes and subtract them from `remaining_bytes`. Reject the archive if that is exceeded."""
        self.remaining_bytes -= size
        if self.remaining_bytes < 0:
            raise _ArchiveRejectedError(f"it has a tar header of more than {_MAX_TAR_HEADER_BYTES:,} bytes")
        return self._file.read(size)


class _Extraction:
    """The extraction of one archive of `archive_bytes` bytes. It never creates a symbolic link."""

    def __init__(self, archive_bytes: int) -> None:
        self.diagnostics: list[FileDiagnostic] = []
        self.compressed_files: list[Path] = []
        self._archive_bytes = archive_bytes
        self._extracted_bytes = self._member_count = 0

    def extract_archive(self, file: IO[bytes], target: Path, mtime: float, depth: int) -> Path:
        """Extract the seekable `file`, whose nesting level is `depth`, and return the path of its content."""
        magic = _peek_header(file)
        if magic.startswith(b"PK"):
            self._extract_zip(file, target, depth)
            return target
        with _open_decompressor(file, magic) as content:
            if _is_tar_header(_peek_header(content)):
                self._extract_tar(content, target, depth)
                return target
            if (suffix := _SUFFIX.search(target.name)) is None or suffix["archive"]:
                raise _ArchiveRejectedError("it is not a zip or tar archive")
            self.compressed_files.append(target)
            target = target.with_name(target.name[: suffix.start()] or target.name)
            self._write_file(content, target, mtime, count_bytes=True)
            return target

    def _extract_zip(self, file: IO[bytes], directory: Path, depth: int) -> None:
        """Extract the zip archive `file` into `directory` within the limits. `depth` is its nesting level in other
        archives.
        """
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            self._check_limits(sum(member.file_size for member in members), len(members))
            for member in members:
                name = member.filename.replace("\\", "/")
                is_link = stat.S_ISLNK(member.external_attr >> 16)
                if member.flag_bits & 1:
                    raise _ArchiveRejectedError("it is encrypted")
                if not name.endswith("/") and (target := self._resolve_member(directory, name, is_link)):
                    with archive.open(member) as content:
                        self._extract_member(content, target, time.mktime((*member.date_time, 0, 0, -1)), depth)

    def _extract_tar(self, file: IO[bytes], directory: Path, depth: int) -> None:
        """Extract the regular files and hard links of the tar stream `file` into `directory`, and verify its end
        marker. `depth` is its nesting level in other archives.
        """
        reader: Any = _BoundedReader(file)
        with tarfile.TarFile(fileobj=reader) as archive:
            for member in archive:
                self._check_limits(member.size, 1)
                is_special = not (member.isreg() or member.islnk())
                if not member.isdir() and (target := self._resolve_member(directory, member.name, is_special)):
                    reader.remaining_bytes = member.size
                    if member.isreg() and (content := archive.extractfile(member)):
                        self._extract_member(content, target, member.mtime, depth)
                    elif (original := self._resolve_member(directory, member.linkname)) and os.path.isfile(original):
                        target.parent.mkdir(parents=True, exist_ok=True)
                        with suppress(FileExistsError):
                            os.link(original, target)
                reader.remaining_bytes = _MAX_TAR_HEADER_BYTES
        # `tarfile` treats a missing or corrupt header as the end, and stops before the stream's checksum.
        if not (trailer := file.read(_COPY_BYTES)) or trailer.strip(b"\0"):
            raise tarfile.ReadError("invalid header or missing end-of-archive marker")

    def _resolve_member(self, directory: Path, name: str, is_special: bool = False) -> Path | None:
        """Return the target path of the member `name`, or None if it must be skipped."""
        parts = PurePosixPath(name.lstrip("/")).parts
        if not parts or parts[0] == "__MACOSX" or parts[-1].startswith("._"):
            return None
        if is_special or ".." in parts or len(parts) > _MAX_PATH_DEPTH:
            self._report_skipped(directory, f"skipped links, and paths with '..' or over {_MAX_PATH_DEPTH} components")
            return None
        return directory.joinpath(*parts)

    def _extract_member(self, content: IO[bytes], target: Path, mtime: float, depth: int) -> None:
        """Write an archive member to `target`, or extract it there if it is itself an archive or a compressed file."""
        if not _SUFFIX.search(target.name):
            self._write_file(content, target, mtime)
        elif depth >= MAX_ARCHIVE_DEPTH:
            self._report_skipped(target, f"skipped: archives are nested more than {MAX_ARCHIVE_DEPTH} levels deep")
        else:
            with tempfile.TemporaryFile() as nested:
                shutil.copyfileobj(content, nested)
                try:
                    self.extract_archive(nested, target, mtime, depth + 1)
                except Exception as error:  # An invalid nested archive does not invalidate the outer one.
                    self._check_limits()
                    shutil.rmtree(target, ignore_errors=True)
                    self.diagnostics.append(FileDiagnostic(str(target), "unreadable", _describe_error(error)))

    def _write_file(self, content: IO[bytes], target: Path, mtime: float, count_bytes: bool = False) -> None:
        """Write `content` to `target`. A large file that no parser recognises is written empty.

        `count_bytes` is for content whose size no header has declared.
        """
        data = content.read(HEAD_BYTES)
        is_recognised = target.name.endswith(_SQLITE_SUFFIXES) or registry.match_file(target, lambda: data) is not None
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)  # It may be a hard link to an earlier member.
            with target.open("wb") as output:
                while data and (is_recognised or len(data) < HEAD_BYTES):
                    self._check_limits(len(data) * count_bytes)
                    output.write(data)
                    data = content.read(_COPY_BYTES)
            os.utime(target, (mtime := min(max(mtime, 0), time.time()), mtime))
        except Exception as error:
            with suppress(OSError):
                target.unlink()
            if not (isinstance(error, OSError) and error.errno in _INVALID_NAME_ERRORS):
                raise
            if is_recognised:
                self._report_skipped(target, f"skipped: {_describe_error(error)}")

    def _check_limits(self, added_bytes: int = 0, added_members: int = 0) -> None:
        """Add to the totals, and raise `_ArchiveRejectedError` if one of them exceeds its limit."""
        self._extracted_bytes += added_bytes
        self._member_count += added_members
        limits = {
            f"{MAX_BYTES >> 30} GiB": self._extracted_bytes > MAX_BYTES,
            f"{MAX_MEMBERS:,} files": self._member_count > MAX_MEMBERS,
            f"{MAX_RATIO} times its own size": self._extracted_bytes
            > max(RATIO_EXEMPT_BYTES, MAX_RATIO * self._archive_bytes),
        }
        for limit, is_exceeded in limits.items():
            if is_exceeded:
                raise _ArchiveRejectedError(f"it contains more than {limit}: extract it first")

    def _report_skipped(self, path: Path, message: str) -> None:
        if (diagnostic := FileDiagnostic(str(path), "left_out", message)) not in self.diagnostics[-1:]:
            self.diagnostics.append(diagnostic)


def find_archives(root: str) -> Iterator[str]:
    """Yield the archives and compressed files below `root`, except those beside their decompressed file."""
    if os.path.isfile(root) and _SUFFIX.search(root):
        yield root
    visited = {root}
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        real_paths = {os.path.realpath(os.path.join(directory, name)): name for name in sorted(subdirectories)}
        subdirectories[:] = [name for real_path, name in real_paths.items() if real_path not in visited]
        visited.update(real_paths)
        for name in sorted(filter(_SUFFIX.search, names)):
            path = os.path.join(directory, name)
            if os.path.isfile(path) and not os.path.isfile(_SUFFIX.sub("", path)):
                yield path


def _peek_header(file: IO[bytes]) -> bytes:
    """Return the first tar block of `file`, and rewind it."""
    file.seek(0)
    head = file.read(tarfile.BLOCKSIZE)
    file.seek(0)
    return head


def _open_decompressor(file: IO[bytes], magic: bytes) -> Any:
    """Return a file of the decompressed content, or `file` itself if `magic` is of no compression format."""
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    if magic.startswith(b"BZh"):
        return bz2.open(file)
    if magic.startswith(b"\xfd7zXZ"):
        return lzma.open(file)
    if magic.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):  # pzstd begins with a skippable frame.
        return zstd.open(file)
    return file


def _is_tar_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def _describe_error(error: Exception) -> str:
    """Return why an extraction failed, as a clause for an error message."""
    if isinstance(error, _ArchiveRejectedError):
        return str(error)
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return f"no space left to extract it in {tempfile.gettempdir()}: set TMPDIR"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return f"it is truncated or corrupt ({error})"
