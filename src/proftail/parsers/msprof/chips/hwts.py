"""910A and 310P: the older HWTS task scheduler."""

import numpy as np

from proftail.parsers.batch import Ints
from proftail.parsers.msprof import layouts
from proftail.parsers.msprof.chips.base import Chip, PmuRecords, TaskEvents, make_task_key
from proftail.parsers.msprof.device.pmu_events import EVENTS_310P
from proftail.parsers.msprof.framing import Records, select_records

_LAST_COMPUTE_QUEUE_TYPE = 2


class HwtsChip(Chip):
    log_stream = "hwts"
    log_layout = layouts.HWTS_TASK
    pmu_stream = "aicore"
    pmu_layout = layouts.HWTS_PMU
    sequence_shift = 4
    counters_have_ticks = False
    has_mix_columns = False

    def make_task_id(self, stream: Ints, task: Ints) -> Ints:
        return super().make_task_id(stream & 0x7FF, task)

    def decode_task_events(self, records: Records, has_expanded_ids: bool) -> TaskEvents:
        """Return the task start and end events among the HWTS `records`."""
        records = select_records(records, records["head"] & 7 <= 1)
        return TaskEvents.from_columns(
            len(records),
            key=self._decode_keys(records),
            tick=records["tick"],
            is_end=records["head"] & 1,
            category=records["head"] >> 8 <= _LAST_COMPUTE_QUEUE_TYPE,
        )

    def decode_counter_records(self, records: Records, has_expanded_ids: bool) -> PmuRecords:
        keys = self._decode_keys(records)
        counters = PmuRecords.from_columns(len(records), key=keys, part_count=1, cycles=records["cycles"])
        counters.counts[: self.counter_count] = records["counts"].T
        return counters

    def _decode_keys(self, records: Records) -> Ints:
        stream, task = records["stream"].astype(np.int64), records["task"].astype(np.int64)
        return make_task_key(self.make_task_id(stream, task))


CHIPS: dict[str, Chip] = {
    "1": HwtsChip("910A", ai_cpu_in_track=True),
    "2": HwtsChip("310P-v3.1.0", EVENTS_310P),
    "3": HwtsChip("310P-v3.2.0", EVENTS_310P),
    "4": HwtsChip("310P", EVENTS_310P),
}
