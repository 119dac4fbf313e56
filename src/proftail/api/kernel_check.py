"""Checks that a profiling window recorded something."""

from contextlib import suppress
from pathlib import Path

from proftail.api.input import ProfileInput
from proftail.common.errors import UserError
from proftail.config.settings import Settings


def has_kernels(run: Path) -> bool:
    """Return whether the directory `run` holds a kernel execution. Reading stops at the first one."""
    with suppress(UserError):
        for reader in ProfileInput([run], Settings()).iterate_runs():
            if any(reader.row_count for _ in reader.read_incrementally()):
                return True
    return False
