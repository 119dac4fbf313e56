"""Filters a run's parser output to the selected steps."""

from collections.abc import Mapping, Sequence

import numpy as np

from proftail.aggregation.core.run_analyzer import StepRow, find_step_numbers
from proftail.common.arrays import sum_by_group
from proftail.parsers.batch import Batch
from proftail.parsers.host_calls import ApiKey, HostCalls

StepsByDevice = Mapping[int, Sequence[StepRow]]


def filter_batch_by_steps(batch: Batch, selected_steps: StepsByDevice) -> Batch:
    """Return the rows of `batch` in `selected_steps`, by their recorded step number or else by their start time."""
    steps = selected_steps.get(batch.device.id, ())
    numbers = np.where(batch.step >= 0, batch.step, find_step_numbers(steps, batch.start_ns))
    return batch.select_rows(np.flatnonzero(np.isin(numbers, [step.number for step in steps])))


def filter_calls_by_steps(calls: HostCalls, selected_steps: StepsByDevice) -> HostCalls:
    """Return the `calls` that start between the first start and the last end of `selected_steps`, on any device."""
    rows, steps = calls.get_intervals(), [step for device_steps in selected_steps.values() for step in device_steps]
    first = min((step.start_ns for step in steps), default=0)
    last = max((step.end_ns for step in steps), default=0)
    is_selected = (rows.start_ns >= first) & (rows.start_ns < last)
    counts = np.bincount(rows.api[is_selected], minlength=len(rows.apis)).tolist()
    times = sum_by_group(rows.api[is_selected], (rows.end_ns - rows.start_ns)[is_selected], len(rows.apis)).tolist()
    sums: dict[ApiKey, tuple[int, int]] = {}
    for api, count, time_ns in zip(rows.apis, counts, times, strict=True):
        if count:
            earlier = sums.get(api, (0, 0))
            sums[api] = earlier[0] + count, earlier[1] + time_ns
    return HostCalls(sums, lambda: rows)
