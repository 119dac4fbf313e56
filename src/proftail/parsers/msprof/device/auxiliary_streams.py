"""The device's auxiliary streams, which are written at stop: `ts_track` and the core frequencies."""

import numpy as np

from proftail.parsers.batch import Floats, Ints
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.msprof import layouts
from proftail.parsers.msprof.chips.base import Chip, TaskEvents, make_task_key
from proftail.parsers.msprof.framing import Records, select_records
from proftail.parsers.state import Stateful

TRACK_STREAM = "ts_track"
FREQUENCY_STREAMS = ("lpmFreqConv", "lpmInfoConv")
_MAX_FREQUENCIES = 65_536
_MAX_SAMPLES = 1024

_TASK_STATE_TAG = 12
_AI_CPU, _STARTED, _ENDED = 1, 1, 2


def decode_ai_cpu_events(records: Records, chip: Chip) -> TaskEvents:
    """Return the start and end events of AI CPU tasks among the `ts_track` `records`."""
    states = select_records(records, records["tag"] == _TASK_STATE_TAG).view(layouts.TRACK_TASK_STATE.dtype)
    is_ai_cpu_event = (states["task_type"] == _AI_CPU) & np.isin(states["state"], (_STARTED, _ENDED))
    states = select_records(states, is_ai_cpu_event)
    task_id = chip.make_task_id(states["stream"].astype(np.int64), states["task"].astype(np.int64))
    return TaskEvents.from_columns(
        len(states), key=make_task_key(task_id), tick=states["tick"], is_end=states["state"] == _ENDED, category=1
    )


class _FrequencyChanges(ColumnTable):
    tick = IntColumn()
    mhz = IntColumn()


class FrequencyHistory(Stateful):
    """The core frequency history. It is written at stop, so a sample of kernel timestamps is buffered until then."""

    SAVED = ("changes", "samples", "stride", "kernel_ticks")

    def __init__(self) -> None:
        self.changes = _FrequencyChanges()
        self.samples = np.zeros(0, np.int64)  # One for each `stride` of the `kernel_ticks`.
        self.stride, self.kernel_ticks = 1, 0

    def sample_intervals(self, start: Ints, end: Ints) -> None:
        """Extend `samples` with ticks that are evenly spaced over the kernel intervals from `start` to `end`."""
        if not len(start):
            return
        total = self.kernel_ticks + np.cumsum(end - start)
        self.kernel_ticks = int(total[-1])
        while self.kernel_ticks // self.stride > _MAX_SAMPLES:
            self.samples, self.stride = self.samples[1::2], 2 * self.stride
        sample_offsets = self.stride * np.arange(len(self.samples) + 1, self.kernel_ticks // self.stride + 1)
        row = np.searchsorted(total, sample_offsets)
        self.samples = np.append(self.samples, end[row] - (total[row] - sample_offsets) - 1)

    @property
    def mean_hertz(self) -> float:
        """The mean frequency during kernels, or 0 if unknown. Idle time is excluded, since the clock drops then."""
        mhz = self.get_mhz(self.samples, 0) if len(self.changes) else np.zeros(0)
        return float(mhz[mhz > 0].mean()) * 1e6 if mhz.any() else 0.0

    def add_records(self, records: Records, stream: str) -> None:
        """Append the frequency changes (tick and MHz) in `records`, keeping the last `_MAX_FREQUENCIES`."""
        if stream == "lpmInfoConv":  # Its other kinds are voltages.
            records = select_records(records, records["kind"] == 0)
        entries = records["entries"].reshape(-1, 55, 2)
        entry_counts: Ints = records["count"].reshape(-1, 1)
        is_used = np.arange(55) < entry_counts
        used = entries[is_used]
        new = _FrequencyChanges.from_columns(len(used), tick=used[:, 0], mhz=used[:, 1] & layouts.NONE)
        self.changes = (self.changes + new)[-_MAX_FREQUENCIES:]

    def get_mhz(self, ticks: Ints, nominal: float) -> Floats:
        """Return the frequency in MHz at each of `ticks`, or `nominal` where it is unknown."""
        if not self.changes.mhz.all():  # The vendor ignores the whole series if any value is 0.
            return np.full(len(ticks), nominal)
        changes = self.changes[np.argsort(self.changes.tick, kind="stable")]
        mhz: Floats = np.append(nominal, changes.mhz)[np.searchsorted(changes.tick, ticks, "right")]
        return mhz
