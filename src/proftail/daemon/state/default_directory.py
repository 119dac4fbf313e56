"""Selects the state directory of a daemon that was started without `state_dir`, and finds it for other commands.

Each daemon has a numbered directory below `$XDG_STATE_HOME/proftail/HOSTNAME`. Its `daemon.json` identifies the
daemon. The host name is part of the path because the hosts of a cluster often share one home directory.
"""

import json
import os
import socket
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from proftail.common.errors import UserError
from proftail.common.files import replace_on_success, write_and_sync
from proftail.config.settings import Root, Settings
from proftail.daemon.control_socket import is_daemon_running
from proftail.daemon.logs import log
from proftail.daemon.state.store import CHECKPOINT, StateLockedError
from proftail.daemon.tailing.files import is_within

IDENTITY_FILE = "daemon.json"


class DaemonIdentity(NamedTuple):
    """The settings that distinguish the daemons of one user on one host."""

    listen: str
    workloads: dict[str, str]  # By the canonical path of each watched directory.
    filters: list[list[str]]  # `include`, `exclude`, `include_host` and `exclude_host`.

    @classmethod
    def from_settings(cls, settings: Settings, roots: Mapping[str, Root]) -> DaemonIdentity:
        filters = settings.include, settings.exclude, settings.include_host, settings.exclude_host
        workloads = {path: root.workload for path, root in roots.items()}
        return cls(str(settings.listen), workloads, [list(patterns) for patterns in filters])

    def overlaps_paths(self, paths: Collection[str]) -> bool:
        """Return whether a watched directory is at, above or below one of the canonical `paths`."""
        return any(
            is_within(watched_path, path) or is_within(path, watched_path)
            for watched_path in self.workloads
            for path in paths
        )

    def has_same_address(self, other: DaemonIdentity) -> bool:
        """Return whether both daemons are the same Prometheus target. Port 0 is a different port at each start."""
        return self.listen == other.listen and not self.listen.endswith(":0")

    def has_same_input(self, other: DaemonIdentity) -> bool:
        return (self.workloads, self.filters) == (other.workloads, other.filters)


def open_state_directory[T](identity: DaemonIdentity, open_directory: Callable[[Path], T]) -> tuple[Path, T]:
    """Return the default state directory for `identity`, and the result of `open_directory` for it.

    A daemon continues the state of a stopped daemon that had the same address and an overlapping directory, or else
    the same input. Otherwise it gets a new directory. `open_directory` must lock the directory, and raise
    `StateLockedError` if another process holds the lock.
    """
    identities = _read_identities()
    scores = {
        directory: (identity.has_same_address(saved), identity.has_same_input(saved))
        for directory, saved in identities.items()
        if saved.overlaps_paths(identity.workloads)
    }
    for directory in sorted(scores, key=scores.__getitem__, reverse=True):
        try:
            if any(scores[directory]):
                return directory, open_directory(directory)
        except StateLockedError:
            # That daemon may be shutting down. With a new directory, this one would count every run again.
            if identity.has_same_address(identities[directory]):
                raise UserError(
                    f"cannot listen on {identity.listen}: the port is in use by the daemon with the state directory "
                    f"{directory}; choose another with --listen"
                ) from None
    unused_directories = _generate_unused_directories()
    while True:
        with suppress(StateLockedError):
            directory = next(unused_directories)
            return directory, open_directory(directory)


def write_identity(directory: Path, identity: DaemonIdentity) -> None:
    """Store `identity` in the locked state `directory`. A failure is logged, and the daemon continues."""
    temporary_file = directory / f"{IDENTITY_FILE}.new"
    try:
        with replace_on_success(directory / IDENTITY_FILE, temporary_file):
            write_and_sync(temporary_file, json.dumps(identity._asdict()).encode())
    except OSError as error:
        log.warning("cannot write to the default state directory; set state_dir", path=directory, cause=error.strerror)


def find_state_directory(paths: Collection[str] = ("/",)) -> Path:
    """Return the default state directory of the daemon that watches the canonical `paths`.

    A running daemon takes precedence over a stopped one. Raises `UserError` unless exactly one daemon matches.
    """
    matches = {directory: saved for directory, saved in _read_identities().items() if saved.overlaps_paths(paths)}
    matches = {directory: saved for directory, saved in matches.items() if is_daemon_running(directory)} or matches
    if not matches:
        raise UserError(f"no matching daemon has state in {_get_base_directory()}; give the daemon's --state-dir")
    if len(matches) > 1:
        choices = "; ".join(
            f"{path} ({', '.join(identity.workloads)} on {identity.listen})" for path, identity in matches.items()
        )
        raise UserError(f"{len(matches)} daemons match; select one with --state-dir: {choices}")
    return next(iter(matches))


def _get_base_directory() -> Path:
    """Return `proftail/<short host name>` under the XDG state directory. Raises `UserError` if there is none."""
    for state_home in (os.environ.get("XDG_STATE_HOME", ""), os.path.expanduser("~/.local/state")):
        if os.path.isabs(state_home):  # The XDG specification declares a relative path invalid.
            return Path(state_home, "proftail", socket.gethostname().partition(".")[0])
    raise UserError("neither XDG_STATE_HOME nor HOME is an absolute path; set one of them, or give --state-dir")


def _read_identities() -> dict[Path, DaemonIdentity]:
    """Return the identity in each default state directory that has a valid one."""
    identities = {}
    for file in sorted(_get_base_directory().glob(f"*/{IDENTITY_FILE}")):
        with suppress(OSError, ValueError, TypeError):
            identities[file.parent] = DaemonIdentity(**json.loads(file.read_bytes()))
    return identities


def _generate_unused_directories() -> Iterator[Path]:
    """Yield the numbered state directories that have neither an identity file nor a checkpoint."""
    for number in count(1):
        directory = _get_base_directory() / str(number)
        if not any(os.path.exists(directory / name) for name in (IDENTITY_FILE, CHECKPOINT)):
            yield directory
