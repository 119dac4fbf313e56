"""Shared code for the parsers that keep one line reader per file."""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from pathlib import PurePath

import numpy as np

from proftail.common.arrays import group_rows
from proftail.parsers.base import Discontinuity, Parser, ParserOptions
from proftail.parsers.batch import Ints, Mask
from proftail.parsers.state import State
from proftail.parsers.text.lines import LineReader

MAX_DEVICES = 256  # Per run.


def group_by_device(devices: Ints, mask: Mask, tracked_devices: Collection[int]) -> Iterator[tuple[int, Ints]]:
    """Yield each device with its rows in `mask`. New devices are skipped once `tracked_devices` has `MAX_DEVICES`."""
    rows = np.flatnonzero(mask)
    for device, group in group_rows(devices[rows]):
        if device in tracked_devices or len(tracked_devices) < MAX_DEVICES:
            yield device, rows[group]


class StreamParser[Reader: LineReader](Parser):
    """A parser that creates a reader for each stream on demand, and checkpoints all of them."""

    def __init__(self, run: PurePath, options: ParserOptions) -> None:
        super().__init__(run, options)
        self.readers: dict[str, Reader] = {}

    @abstractmethod
    def create_reader(self, stream: str) -> Reader: ...

    def feed_bytes(self, stream: str, data: bytes) -> None:
        if stream not in self.readers:
            self.readers[stream] = self.create_reader(stream)
        self.readers[stream].feed_bytes(data)

    def reset_stream(self, stream: str, cause: Discontinuity) -> None:
        if stream in self.readers:
            self.readers[stream].reset_stream(cause)

    @property
    def pending_count(self) -> int:
        return sum(reader.is_pending for reader in self.readers.values())

    @property
    def buffered_bytes(self) -> int:
        return sum(reader.buffered_bytes for reader in self.readers.values())

    def save_state(self) -> State:
        return super().save_state() | {"readers": {s: r.save_state() for s, r in self.readers.items()}}

    def restore_state(self, state: State) -> None:
        super().restore_state(state)
        for stream, reader_state in state["readers"].items():
            self.readers[stream] = self.create_reader(stream)
            self.readers[stream].restore_state(reader_state)
