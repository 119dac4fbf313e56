from dataclasses import replace

import numpy as np
import pytest

from proftail.aggregation.core.config import RunOrigin
from proftail.aggregation.core.names import KernelNameNormalizer
from proftail.aggregation.offline import gaps
from proftail.aggregation.offline.advice import generate_advice
from proftail.aggregation.offline.kernel_summary import ProfileSummary
from proftail.parsers.batch import DeviceInfo
from proftail.parsers.host_calls import CallIntervals, HostCalls
from tests.aggregation.harness import EPOCH, build_batch, select_batch_rows

ORIGIN, START = RunOrigin("run", "job"), EPOCH * 10**9


def build_summary(*parts):
    summary = ProfileSummary(KernelNameNormalizer())
    summary.start_run(ORIGIN)
    for part in parts:
        summary.add_host_calls(part) if isinstance(part, HostCalls) else summary.add_batch(part)
    summary.finish_run()
    return summary


def build_host_calls(*calls):
    """Return `HostCalls` for `calls`, each a level, a name, and a start and end in microseconds."""
    start, end = START + 1000 * np.array([call[2:] for call in calls]).T
    rows = CallIntervals([call[:2] for call in calls], np.arange(len(calls)), 0 * end, start, end)
    return HostCalls({}, lambda: rows)


def build_batch_without_queueing(names, start_us, micros):
    start = START + 1000 * np.array(start_us)
    return replace(build_batch(names, micros), start_ns=start, launch_ns=start)


@pytest.mark.parametrize("calls_first", [True, False])
def test_a_gap_follows_the_task_that_ended_last_and_names_the_call_in_it(calls_first):
    names = ["aclnnLong", "aclnnShort", "aclnnB", "aclnnC", "aclnnD", "aclnnE"]
    batch = build_batch_without_queueing(names, [0, 10, 500, 810, 1020, 1130], [100, 10, 10, 10, 10, 10])
    calls = build_host_calls(
        ("acl", "aclrtMalloc", 50, 490),
        ("acl", "aclrtGetDevice", 60, 70),
        ("acl", "aclnnC", 790, 810),
        ("node", "launch", 520, 810),
        ("acl", "aclnnD", 830, 1020),
    )
    first = replace(select_batch_rows(batch, slice(2)), horizon_ns=START + 200_000)
    parts = [first, select_batch_rows(batch, slice(2, None))]
    gap_rows = build_summary(*([calls, *parts] if calls_first else [*parts, calls])).bottlenecks.list_gaps()
    assert [(g.previous.kernel, g.following.kernel, g.host_ns, g.host_call) for g in gap_rows] == [
        ("aclnnLong", "aclnnB", 400_000, "aclrtMalloc"),
        ("aclnnB", "aclnnC", 300_000, ""),
        ("aclnnC", "aclnnD", 200_000, "aclnnD"),
        ("aclnnD", "aclnnE", 100_000, None),
    ]


def test_evicted_call_is_unknown_rather_than_absent(monkeypatch):
    monkeypatch.setattr(gaps, "_MAX_BUFFERED_CALLS", 1)
    calls = build_host_calls(*(("acl", "aclnnA", 100 * n, 100 * n + 90) for n in range(3)))
    batch = build_batch_without_queueing(["aclnnA", "aclnnB"], [0, 100], 10)
    assert build_summary(calls, batch).bottlenecks.list_gaps()[0].host_call is None


@pytest.mark.parametrize(("mhz", "expected_ns"), [(1350, [250_000]), (1750, [])])
def test_a_lowered_clock_is_advised_on(mhz, expected_ns):
    batch = replace(build_batch("aclnnA", 1000), device=DeviceInfo(0, "910B", rated_mhz=1800))
    summary = build_summary(batch, replace(select_batch_rows(batch, slice(0)), core_hertz=mhz * 1e6))
    advice = generate_advice(summary.bottlenecks.build_advice_input(summary.devices.build_rows()))
    assert [(item.kind, item.time_ns) for item in advice] == [("clock", ns) for ns in expected_ns]


def test_sequences_are_counted_across_batches():
    batch = build_batch(["Foo", "Bar", "Baz", "MatMul"] * 9, 10)
    batch = replace(batch, ops=[op._replace(op_type=op.name) for op in batch.ops])
    chunks = (select_batch_rows(batch, slice(first, first + 5)) for first in range(0, 36, 5))
    summary = build_summary(*chunks)
    assert summary.bottlenecks.build_advice_input([]).repeats == [(("Foo", "Bar", "Baz"), 9, 270_000)]


@pytest.mark.parametrize(
    ("period_us", "call", "remedy"),
    [(50, "aclnnA", "graph"), (9000, "aclnnA", "data loading"), (50, "aclopCompile", "jit_compile")],
)
def test_the_remedy_for_a_slow_host_fits_its_gaps(period_us, call, remedy):
    batch = build_batch_without_queueing(["aclnnA"] * 3, [0, period_us, 2 * period_us], 10)
    summary = build_summary(build_host_calls(("acl", call, 0, 2 * period_us)), batch)
    (item,) = generate_advice(summary.bottlenecks.build_advice_input(summary.devices.build_rows()))
    assert item.time_ns == 2 * (period_us - 10) * 1000
    assert remedy in item.remedy
