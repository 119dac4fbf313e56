"""Decides whether a run on a network file system was recorded on this machine."""

import re
import time
from pathlib import Path

from proftail.daemon.tailing.files import is_within

MOUNT_TABLE = Path("/proc/self/mounts")
# Runs of one real machine agree within 0.02 s. The machines of a rack may boot within seconds of each other.
BOOT_TOLERANCE_SECONDS = 0.5
_NETWORK_TYPE = re.compile(
    r"nfs\d?|cifs|smb\d?|lustre|gpfs|ceph|beegfs|wekafs|panfs|dpc|dtfs|(fuse\.)?glusterfs"
    r"|fuse\.(ceph-fuse|juicefs|sshfs|s3fs|obsfs|alluxio-fuse)"
)


def get_boot_time() -> float:
    """Return the Unix time at which this machine booted. Its containers share that time."""
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def is_on_network_file_system(path: str) -> bool:
    """Return whether the canonical `path` is on a network mount. It reads only the mount table, so it cannot hang."""
    try:
        mounts = [line.split(" ")[1:3] for line in MOUNT_TABLE.read_text(errors="surrogateescape").split("\n") if line]
    except OSError:
        return False
    types = {re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point): type_ for point, type_ in mounts}
    mount_point = max((point for point in types if is_within(path, point)), key=len, default=None)
    return mount_point is not None and bool(_NETWORK_TYPE.fullmatch(types[mount_point]))
