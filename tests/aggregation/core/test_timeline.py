import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from proftail.aggregation.core.device_totals import DeviceTimeTotals
from proftail.aggregation.core.timeline import DeviceTimeline
from proftail.parsers.batch import DeviceInfo, ExecutionKind, Op
from proftail.parsers.plain_batch import create_plain_batch
from tests.aggregation.harness import AggregatorHarness, build_batch

OPS = [Op(ExecutionKind.KERNEL, "k"), Op(ExecutionKind.COLLECTIVE, "hcom_allReduce_")]
TASKS = st.lists(st.tuples(st.integers(1, 200), st.integers(0, 30), st.integers(0, 1)), min_size=1)


@given(TASKS, st.integers(1, 5))
def test_breakdown_equals_a_count_of_nanoseconds_for_any_batch_size(tasks, size):
    compute, busy = (
        {ns for start, length, kind in tasks if kind in kinds for ns in range(start, start + length)}
        for kinds in ((0,), (0, 1))
    )
    span = max(start + length for start, length, _ in tasks) - min(tasks)[0]
    timeline, time, tasks = DeviceTimeline(), DeviceTimeTotals(), sorted(tasks)
    for first in range(0, len(tasks), size):
        start, length, kind = np.array(tasks[first : first + size]).T
        batch = create_plain_batch(DeviceInfo(0), OPS, kind, start, length, int(start[-1]))
        time.add_intervals(timeline.add_batch(batch, kind))
    time.add_intervals(timeline.flush_intervals())
    assert time.split[:3] == (len(compute), len(busy - compute), span - len(busy))


def test_host_bound_and_network_bound_jobs_have_different_breakdowns():
    harness = AggregatorHarness()
    harness.add_executions("aclnnA", 1e6, start_seconds=0, workload="host", run="host")
    harness.add_executions("aclnnA", 1e6, start_seconds=9, workload="host", run="host")
    harness.add_executions([OPS[0], OPS[1], OPS[0]], [1e6, 8e6, 1e6], workload="network", run="network")
    seconds = {
        part: harness.get_values_by_label("workload", f"npu_device_{part}_seconds_total")
        for part in ("profiled", "compute", "communication", "idle")
    }
    assert seconds == {
        "profiled": {"host": 10, "network": 10},
        "compute": {"host": 2, "network": 2},
        "communication": {"host": 0, "network": 8},
        "idle": {"host": 8, "network": 0},
    }
    assert harness.get_values_by_label("workload", "npu_device_busy_ratio") == {"host": 0.2, "network": 1}


def test_time_between_runs_and_across_lost_records_is_not_profiled():
    harness = AggregatorHarness()
    harness.now = 100
    harness.add_batch(build_batch("aclnnA", 1e6, start_seconds=0), run="first")
    harness.add_batch(build_batch("aclnnA", 1e6, start_seconds=20), run="second")
    harness.add_batch(build_batch("aclnnA", 1e6, start_seconds=40, after_gap=True), run="second")
    assert harness.get_value("npu_device_profiled_seconds_total") == 3
