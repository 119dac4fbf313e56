"""Parses the metadata that torch_npu writes next to a run after it stops: version, rank and group names."""

import re
from pathlib import PurePath

from proftail.parsers.batch import Communicator, DeviceInfo
from proftail.parsers.msprof.host.dictionaries import compute_name_hash
from proftail.parsers.msprof.host.op_registry import format_group_digits
from proftail.parsers.msprof.metadata import parse_json_object, sanitize_text
from proftail.parsers.state import Stateful

MAX_FILE_BYTES = 4 << 20
MAX_RANK = 2**20 - 1
_MAX_GROUPS = 256
_RANK_IN_DIRECTORY = re.compile(r"(?:^|_)rank_?([0-9]{1,9})_\d+_\d+_ascend_(?:pt|ms)$")
_RANK_IN_FILE = re.compile(r"_([0-9]{1,9})\.json$")


class FrameworkMetadata(Stateful):
    SAVED = ("unfinished", "rank", "cann_version", "group_names")

    def __init__(self, run: PurePath) -> None:
        self.unfinished: dict[str, bytes] = {}
        rank_match = _RANK_IN_DIRECTORY.search(run.parent.name)
        self.rank = int(rank_match[1]) if rank_match else None
        self.cann_version = ""
        self.group_names: dict[str, str] = {}
        self._communicators: dict[int, Communicator] = {}  # Not stored: only one-shot commands use them.

    def feed_bytes(self, stream: str, data: bytes) -> None:
        """Buffer `data` until `stream` is a complete JSON object, then take its rank, CANN version and communication
        groups.
        """
        content = (self.unfinished.pop(stream, b"") + data)[:MAX_FILE_BYTES]
        if (fields := parse_json_object(content)) is None:
            self.unfinished[stream] = content
            return
        rank = _RANK_IN_FILE.search(stream) or _RANK_IN_FILE.search(f"_{fields.get('rank_id')}.json")
        self.rank = int(rank[1]) if rank else self.rank
        self.cann_version = sanitize_text(fields.get("cann_version") or self.cann_version)
        if self.cann_version == "not known":  # torch_npu's placeholder.
            self.cann_version = ""
        groups = fields.get("parallel_group_info")
        for name, group in [*groups.items()][:_MAX_GROUPS] if isinstance(groups, dict) else ():
            if isinstance(group, dict) and group.get("group_name"):
                digits, text = format_group_digits(compute_name_hash(name[:256])), sanitize_text(group["group_name"])
                # Different communicators can have the same three digits.
                existing_names = self.group_names.get(digits, text).split("|")
                self.group_names[digits] = "|".join(dict.fromkeys([*existing_names, text]))
                key = compute_group_key(name)
                self._communicators[key] = Communicator(key, text, _parse_ranks(group.get("global_ranks")))

    def annotate_device(self, device: DeviceInfo) -> DeviceInfo:
        """Return `device` with this metadata added. Values from the run's control files take precedence."""
        return device._replace(
            rank=self.rank if device.rank is None else device.rank,
            cann_version=device.cann_version or self.cann_version,
            group_names=tuple(sorted(self.group_names.items())),
            communicators=(*device.communicators, *self._communicators.values()),
        )


def compute_group_key(name: str) -> int:
    """Return the key of the communicator `name` in `Batch.collective_ids`."""
    return int.from_bytes(compute_name_hash(name[:256]).to_bytes(8), signed=True)


def _parse_ranks(value: object) -> tuple[int, ...]:
    """Return `value` if it is a list of ranks from 0 to `MAX_RANK`, or else an empty tuple."""
    if isinstance(value, list) and all(type(rank) is int and 0 <= rank <= MAX_RANK for rank in value):
        return tuple(value)
    return ()
