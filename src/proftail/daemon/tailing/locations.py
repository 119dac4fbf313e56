"""The locations of a run, and the ids that identify it after a move."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from proftail.daemon.tailing.discovery.directory_lister import DiscoveredFile, RunKey
from proftail.daemon.tailing.files import FileMetadata, is_within
from proftail.parsers.base import SourceKind

FileId = tuple[int, int, int]
"""Inode, size and timestamp, which survive a rename. It is a hint for runs without a content id."""


@dataclass(eq=False)
class RunLocation:
    """One path that holds a run's files. A run that was copied has several locations."""

    run_key: RunKey
    root: str
    session_names: frozenset[str]
    files: dict[str, dict[int, FileMetadata]] = field(default_factory=dict)
    size: int = 0
    changed_at: float = 0.0
    modified_at: float = 0.0
    is_marked_complete: bool = False  # Its files are not listed, and have not changed since they were read.
    stream_identities: dict[str, str] = field(default_factory=dict)  # Each stream's `FileMatch.identity`.
    temporary_files: dict[str, DiscoveredFile] = field(default_factory=dict)  # Temporary files, by path.

    # The path from the innermost session directory on. For an export, whose content decides, it is the whole path.
    name: str = field(init=False)
    session_directory: str | None = field(init=False)  # The outermost session directory.

    def __post_init__(self) -> None:
        parts = self.run_key.path.split("/")
        session_indexes = [index for index, part in enumerate(parts) if part in self.session_names]
        self.name = (
            "/".join(parts[session_indexes[-1] :])
            if session_indexes and self.run_key.parser_class.SOURCE_KIND is not SourceKind.EXPORT
            else self.run_key.path
        )
        self.session_directory = "/".join(parts[: session_indexes[0] + 1]) if session_indexes else None

    @property
    def real_path(self) -> str:
        """The run's path, or the directory of its files if they are not below that path."""
        file = next(self.iter_files(), None)
        if file is None or self.run_key.parser_class.NUMBERED_PARTS or is_within(file.path, self.run_key.path):
            return self.run_key.path
        return os.path.dirname(file.path)

    def add_file(self, discovered_file: DiscoveredFile) -> None:
        """Add or replace a part of a stream, and update the identities, size and times. A temporary file is kept
        separately.
        """
        self.changed_at = max(self.changed_at, discovered_file.changed_at)
        if discovered_file.is_temporary:
            self.temporary_files[discovered_file.file.path] = discovered_file
            return
        self.stream_identities.pop(discovered_file.stream, None)
        if discovered_file.identity:
            self.stream_identities[discovered_file.stream] = discovered_file.identity
        parts = self.files.setdefault(discovered_file.stream, {})
        previous_file = parts.get(discovered_file.part)
        parts[discovered_file.part] = discovered_file.file
        self.size += discovered_file.file.size - (previous_file.size if previous_file else 0)
        self.modified_at = max(self.modified_at, discovered_file.file.modified_ns / 1e9)

    def remove_file(self, discovered_file: DiscoveredFile) -> None:
        """Remove the file unless another has replaced its part, and remove its stream once that has no parts."""
        self.temporary_files.pop(discovered_file.file.path, None)
        parts = self.files.get(discovered_file.stream, {})
        if discovered_file.part not in parts or parts[discovered_file.part].path != discovered_file.file.path:
            return
        self.size -= parts.pop(discovered_file.part).size
        if not parts:
            del self.files[discovered_file.stream]
            self.stream_identities.pop(discovered_file.stream, None)

    def get_content_ids(self) -> Collection[str]:
        return self.run_key.parser_class.get_identities(self.stream_identities)

    def iter_files(self) -> Iterator[FileMetadata]:
        for parts in self.files.values():
            yield from parts.values()

    def get_file_id(self, file: FileMetadata) -> FileId:
        """Return the id of `file`.

        It includes the size and a timestamp because inodes are reused. A standalone file uses its mtime, because
        renaming a file changes its ctime.
        """
        is_standalone = file.path == self.run_key.path and self.session_directory is None
        return file.inode, file.size, file.modified_ns if is_standalone else file.changed_ns

    def iter_file_ids(self) -> Iterator[FileId]:
        return map(self.get_file_id, self.iter_files())

    def has_file_id(self, file_id: FileId | None) -> bool:
        return file_id is not None and file_id in self.iter_file_ids()

    def get_stable_file_id(self) -> FileId:
        """Return the id of the file that is the run itself, or else of its oldest non-empty file."""
        return self.get_file_id(
            min(self.iter_files(), key=lambda file: (file.path != self.run_key.path, not file.size, file.changed_ns))
        )
