"""950: 32-bit task ids that are unique on the device, and no sub-tasks."""

import numpy as np

from proftail.parsers.batch import Ints
from proftail.parsers.msprof import layouts
from proftail.parsers.msprof.chips.base import Chip, PmuRecords, TaskEvents, make_task_key
from proftail.parsers.msprof.device.pmu_events import V6_EVENTS
from proftail.parsers.msprof.framing import Records, select_records

_TASK_PMU = 42
_COMPUTE_QUEUE_TYPES = (0, 1, 2, 4, 5)


class V6Chip(Chip):
    log_stream = "stars_soc"
    log_layout = layouts.V6_TASK
    pmu_stream = "ffts_profile"
    pmu_layout = layouts.V6_PMU
    step_layout = layouts.V6_TRACK_STEP
    counter_count = 10
    counters_have_core_time = True
    task_id_mask = 0xFFFFFFFF

    def make_task_id(self, stream: Ints, task: Ints) -> Ints:
        return task

    def get_stream_id(self, key: Ints) -> Ints:
        return np.full_like(key, -1)

    def decode_task_events(self, records: Records, has_expanded_ids: bool) -> TaskEvents:
        """Return the task start and end events among `records`."""
        records = select_records(records, records["head"] & 0x3F <= 1)
        return TaskEvents.from_columns(
            len(records),
            key=make_task_key(records["task"].astype(np.int64)),
            tick=records["tick"],
            is_end=records["head"] & 1,
            category=np.isin(records["head"] >> 10, _COMPUTE_QUEUE_TYPES),
        )

    def decode_counter_records(self, records: Records, has_expanded_ids: bool) -> PmuRecords:
        """Return the task PMU counters in `records` by task key. A mixed task has two parts."""
        records = select_records(records, records["head"] & 0x3F == _TASK_PMU)
        flags = records["flags"]
        is_mix = flags >> 1 & 1
        return PmuRecords.from_columns(
            len(records),
            key=make_task_key(records["task"].astype(np.int64)),
            end=records["end"],
            core=records["core"] & 1,
            part_count=1 + is_mix,
            is_secondary=is_mix & ~flags,
            overflowed=flags >> 2 & 1,
            elapsed=records["end"] - records["start"],
            cycles=records["cycles"],
            counts=records["counts"].T,
        )


CHIPS: dict[str, Chip] = {
    "15": V6Chip("950", V6_EVENTS, has_separate_cores=True),
    "16": V6Chip("950-v6.2.0", V6_EVENTS, has_separate_cores=True, starts_early=True),
    "19": V6Chip("950-v6.1.1", V6_EVENTS, has_separate_cores=True),
}
