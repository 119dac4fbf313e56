"""Maps each task to its call: from `dyn_topo.txt` for dynamic kernels, and `topo.json` for static ones."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from proftail.parsers.base import Discontinuity, ParserOptions, ParserOutput, ReadStatus
from proftail.parsers.benchmarks.pypto.fields import (
    VALUE_ERRORS,
    JsonFile,
    build_task_key,
    require_integer,
    sanitize_name,
)
from proftail.parsers.state import Stateful
from proftail.parsers.text.json_stream import CONTAINER_END
from proftail.parsers.text.lines import LineReader

MAX_ROWS = 2_000_000  # Above this, the highest keys are kept, because sequence numbers increase.

CallSite = tuple[Any, ...]
"""Root hash, opmagic and leaf hash; in a static graph, the label and the function's name."""


class Topology(Stateful):
    """Maps task keys to call sites, at 12 bytes per task. A later row for a key replaces an earlier one."""

    SAVED: ClassVar[tuple[str, ...]] = ("keys", "site_ids", "sites")

    def __init__(self, options: ParserOptions) -> None:
        self.options = options
        self.reset_state()

    def reset_state(self) -> None:
        self.keys: NDArray[np.uint64] = np.empty(0, np.uint64)  # Sorted.
        self.site_ids: NDArray[np.int32] = np.empty(0, np.int32)
        self.sites: dict[CallSite, int] = {}

    def find_site_ids(self, keys: NDArray[np.uint64]) -> NDArray[np.int32]:
        """Return the index into `sites` for each of `keys`, or -1."""
        if not len(self.keys):
            return np.full(len(keys), -1, np.int32)
        indexes = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[indexes] == keys, self.site_ids[indexes], np.int32(-1))

    def intern_site(self, site: CallSite) -> int:
        """Return the id of `site`, adding it if it is new; -1 for a new site beyond `max_names`."""
        if len(self.sites) >= self.options.max_names:
            return self.sites.get(site, -1)
        return self.sites.setdefault(site, len(self.sites))

    def add_rows(self, rows: dict[int, int]) -> None:
        """Insert or replace `rows`, which map task keys to site ids."""
        if not rows:
            return
        ordered = sorted(rows)
        keys = np.array(ordered, np.uint64)
        site_ids = np.array([rows[key] for key in ordered], np.int32)
        indexes = np.searchsorted(self.keys, keys)
        is_new = indexes == np.searchsorted(self.keys, keys, "right")
        shifted = indexes + np.cumsum(is_new) - is_new
        self.keys = np.insert(self.keys, indexes[is_new], keys[is_new])[-MAX_ROWS:]
        merged = np.insert(self.site_ids, indexes[is_new], 0)
        merged[shifted] = site_ids
        self.site_ids = merged[-MAX_ROWS:]


class DynamicTopology(Topology):
    SAVED = (*Topology.SAVED, "lines", "header")

    def __init__(self, options: ParserOptions, stream: str) -> None:
        self.lines = LineReader(options.max_line_bytes, stream)
        super().__init__(options)

    def reset_state(self) -> None:
        super().reset_state()
        self.lines.reset_stream(Discontinuity.REWRITE)
        self.header = ""

    def feed_bytes(self, data: bytes) -> None:
        self.lines.feed_bytes(data)

    def parse_available(self, output: ParserOutput, progress: ReadStatus) -> None:
        """Parse the buffered lines into a call site for each task key. Report invalid rows in `output`."""
        lines = self.lines.take_lines(output, self.lines.is_at_end(progress))
        rows = {}
        for line_number, line in enumerate(lines.split_lines(), lines.first):
            if line.startswith("seqNo,"):
                self.header = sanitize_name(line)
            elif line.strip():
                try:
                    sequence, task, _, root, opmagic, _, leaf, _, _ = map(int, line.split(",", 9)[:9])
                    hashes = [str(require_integer(value, limit=2**64)) for value in (root, leaf)]
                    key = build_task_key(sequence, task)
                    rows[key] = self.intern_site((hashes[0], require_integer(opmagic), hashes[1]))
                except ValueError:
                    self.lines.reject_row(output, line_number, "a row must start with nine integers")
        self.add_rows(rows)


class StaticTopology(JsonFile, Topology):
    SAVED = (*Topology.SAVED, "json")
    PATHS = ("[]",)

    def reset_state(self) -> None:
        Topology.reset_state(self)
        JsonFile.reset_state(self)

    def parse_available(self, output: ParserOutput, progress: ReadStatus) -> None:
        """Parse the buffered tasks into a label and function name for each task key. Report invalid tasks in
        `output`.
        """
        rows = {}
        for _, task in self.json.read_values(output, progress):
            if task is not CONTAINER_END:
                try:
                    site = sanitize_name(task.get("semanticLabel")), sanitize_name(task.get("funcName"))
                    rows[build_task_key(task.get("seqNo", 0), task["taskId"])] = self.intern_site(site)
                except VALUE_ERRORS:
                    self.json.reject_value(output, "a task has no valid taskId")
        self.add_rows(rows)
