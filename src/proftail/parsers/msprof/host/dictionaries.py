"""A run's two text dictionaries: hashes to names, and runtime task types to names."""

import re

from proftail.parsers.base import Diagnostic, ParserOptions, ParserOutput
from proftail.parsers.msprof.enums import RUNTIME_TASK_TYPES
from proftail.parsers.msprof.files import NAMES
from proftail.parsers.msprof.layouts import RUNTIME_LEVEL
from proftail.parsers.state import Stateful

MAX_NAME_BYTES = 4096
MAX_TEXT_BYTES_PER_NAME = 256  # On average; real names take about 60.

_NAME_LINE = re.compile(rb"^(\d{1,20}):([^\r\n]*)", re.MULTILINE)
_TYPE_LINE = re.compile(rb"^%d_(\d{1,4}):([^\r\n]{1,128})" % RUNTIME_LEVEL, re.MULTILINE)


def _to_signed(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def compute_name_hash(name: str) -> int:
    """Return the unsigned hash by which the profiler refers to `name`."""
    upper = lower = 0
    for byte in name.encode(errors="replace"):
        upper, lower = (upper * 29 + byte) % 2**32, (lower * 131 + byte) % 2**32
    return upper << 32 | lower


# The name of a launch that the runtime reports for a direct launch call. The task record names the kernel.
DIRECT_LAUNCH_NAME = "Refer_to_kernelName"
DIRECT_LAUNCH_HASH = _to_signed(compute_name_hash(DIRECT_LAUNCH_NAME))


class NameDictionaries(Stateful):
    """Parses the dictionary streams incrementally, within the limits of `ParserOptions`."""

    SAVED = ("names", "task_types", "tails", "text_bytes")

    def __init__(self, options: ParserOptions) -> None:
        self._options = options
        self.names: dict[int, bytes] = {}
        self.task_types: dict[int, str] = {}
        self.tails: dict[str, bytes] = {}  # The incomplete last line of each stream.
        self.text_bytes = 0

    def feed_bytes(self, stream: str, data: bytes, output: ParserOutput) -> None:
        """Add the complete `number:name` lines of `data` to the dictionary of `stream`, and buffer the partial last
        line.
        """
        lines, _, tail = (self.tails.get(stream, b"") + data).rpartition(b"\n")
        # Truncating an overlong line loses nothing, because its name is truncated to `MAX_NAME_BYTES`.
        self.tails[stream] = tail[: 2 * MAX_NAME_BYTES]
        output.record_count += lines.count(b"\n") + bool(lines)
        if stream.endswith("type_info_dic"):
            for number, name in _TYPE_LINE.findall(lines):
                self.task_types[int(number)] = name.decode(errors="replace")
            return
        for number, name in _NAME_LINE.findall(lines):
            self._add_name(_to_signed(int(number)), name, output)

    def reset_stream(self, stream: str, output: ParserOutput) -> None:
        if tail := self.tails.pop(stream, b""):
            output.skipped_bytes["partial_record"] += len(tail)

    def get_name(self, name_hash: int) -> str:
        """Return the name for `name_hash`: "" for 0, or the decimal hash if it is unknown, as the vendor does."""
        if name_hash in self.names:
            return self.names[name_hash].decode(errors="replace")
        return str(name_hash % (1 << 64)) if name_hash else ""

    def find_hash(self, name: str) -> int:
        """Return the hash of `name`, or 0 if it is not in the dictionary. This is a linear search."""
        encoded_name = name.encode()
        return next((key for key, text in self.names.items() if text == encoded_name), 0)

    def get_task_type(self, number: int) -> str:
        """Return the name of task type `number`. Numbers differ between releases, so the run's names take
        precedence.
        """
        return self.task_types.get(number) or RUNTIME_TASK_TYPES.get(number, str(number))

    def has_name(self, name_hash: int) -> bool:
        return not name_hash or name_hash in self.names

    @property
    def has_mix_task_types(self) -> bool:
        """False for older releases, which give a mix kernel the task type of any other kernel."""
        return "KERNEL_MIX_AIC" in self.task_types.values()

    @property
    def is_full(self) -> bool:
        limit = self._options.max_names
        return len(self.names) >= limit or self.text_bytes >= limit * MAX_TEXT_BYTES_PER_NAME

    def _add_name(self, name_hash: int, name: bytes, output: ParserOutput) -> None:
        """Store the truncated `name` under `name_hash`. If the dictionary is full, drop a new name and report it in
        `output`.
        """
        limit = self._options.max_names
        if self.is_full and name_hash not in self.names:
            if not output.dropped_records["dictionary_limit"]:
                message = f"the name dictionary reached its limit of {limit} names; further kernels are named by hash"
                output.diagnostics.append(Diagnostic("dictionary_limit", message, NAMES))
            output.dropped_records["dictionary_limit"] += 1
            return
        name = name[:MAX_NAME_BYTES]
        self.text_bytes += len(name) - len(self.names.get(name_hash, b""))
        self.names[name_hash] = name
