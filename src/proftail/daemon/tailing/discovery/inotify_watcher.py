"""Collects file system events as hints, which trigger an early scan and name the paths to check.

Only the open directories of a `DirectoryScanner` are watched. watchdog's observers would watch every directory of every
finished run, or use a thread for each, so this module uses only its inotify binding.
"""

import asyncio
import ctypes
import errno
import os
import struct
from collections.abc import Callable

from watchdog.observers import inotify_c
from watchdog.observers.inotify_c import InotifyConstants

MAX_HINTS = 10_000
# Write events are excluded: the profiler causes thousands per second, and active files are polled anyway.
_EVENT_MASK = (
    InotifyConstants.IN_CREATE
    | InotifyConstants.IN_DELETE
    | InotifyConstants.IN_MOVE
    | InotifyConstants.IN_ONLYDIR
    | InotifyConstants.IN_DONT_FOLLOW
)
_EVENT_HEADER = struct.Struct("iIII")  # `inotify_event`: watch, mask, cookie and the name's length.
_LIMIT_MESSAGES = {errno.ENOSPC: "inotify watch limit reached", errno.EMFILE: "inotify instance limit reached"}


class InotifyWatcher:
    """Watches directories with inotify.

    The scan thread calls `add_watch` and `remove_watch`; the event loop calls the other methods. `on_failure` is called
    once, with the cause, if an inotify limit is reached.
    """

    def __init__(self, on_failure: Callable[[str], object]) -> None:
        self._on_failure: Callable[[str], object] | None = on_failure
        self._loop = asyncio.get_running_loop()
        self.hints_available = asyncio.Event()  # Set while there are hints.
        self._hints: set[str] = set()
        self._paths: dict[int, str] = {}
        self._watches: dict[str, int] = {}
        self._descriptor = inotify_c.inotify_init()
        if self._descriptor < 0:
            self._report_failure()
        else:
            os.set_inheritable(self._descriptor, False)
            self._loop.add_reader(self._descriptor, self._read_events)

    def add_watch(self, path: str) -> None:
        if self._descriptor >= 0:
            watch = inotify_c.inotify_add_watch(self._descriptor, os.fsencode(path), _EVENT_MASK)
            if watch < 0:
                self._report_failure()
            else:
                self._paths[watch], self._watches[path] = path, watch

    def remove_watch(self, path: str) -> None:
        watch = self._watches.pop(path, -1)
        if self._paths.get(watch) == path:  # A moved directory keeps its watch under the new path.
            del self._paths[watch]
            inotify_c.inotify_rm_watch(self._descriptor, watch)  # type: ignore[arg-type]

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            self._loop.remove_reader(descriptor)
            os.close(descriptor)

    def pop_hints(self) -> set[str]:
        """Return the paths that were created, deleted or moved since the previous call."""
        self.hints_available.clear()
        hints, self._hints = self._hints, set()
        return hints

    def _read_events(self) -> None:
        """Read the pending inotify events, add their paths to the hints up to `MAX_HINTS`, and set
        `hints_available`.
        """
        events, offset = os.read(self._descriptor, 1 << 16), 0
        while offset < len(events):
            watch, _, _, length = _EVENT_HEADER.unpack_from(events, offset)
            offset += _EVENT_HEADER.size + length
            name = events[offset - length : offset].rstrip(b"\0")
            if name and (directory := self._paths.get(watch)) and len(self._hints) < MAX_HINTS:
                self._hints.add(os.path.join(directory, os.fsdecode(name)))
                self.hints_available.set()

    def _report_failure(self) -> None:
        """Report an inotify limit. Any other error concerns one directory, and is reported when that is listed."""
        if (cause := _LIMIT_MESSAGES.get(ctypes.get_errno())) and self._on_failure:
            self._on_failure(cause)
            self._on_failure = None
