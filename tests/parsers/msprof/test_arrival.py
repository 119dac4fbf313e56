"""The result does not depend on chunk boundaries, arrival order or restarts."""

import functools
import gc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proftail.parsers.msprof.device.task_log import TaskLog
from proftail.parsers.msprof.host.records import HostRecords
from tests.parsers.msprof.harness import parse_files, parse_shuffled
from tests.parsers.msprof.record_builders import build_run
from tests.support.in_memory import load_files
from tests.support.requirements import require_shared_path

CAPTURES = [
    *(f"captures/{name}" for name in ("310b-lpnorm-shapes", "910b-spmm-l2cache", "910b-pypto-mix")),
    *(f"constructed/910b-{name}" for name in ("aclgraph-variable", "ge-graph", "taskid-wrap")),
    *(f"constructed/{name}" for name in ("910b-two-devices-hccl", "910a-hwts", "950-aclgraph")),
]


@functools.cache
def parse_capture(capture):
    files = load_files(require_shared_path(f"{capture}/raw"))
    return files, parse_files(files)


@pytest.mark.parametrize("capture", CAPTURES)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**32))
def test_any_order_and_chunking_with_restarts(capture, seed):
    files, expected = parse_capture(capture)
    result = parse_shuffled(files, seed, restart=True)
    assert expected.rows and result.get_descriptions() == expected.get_descriptions()
    assert result.counters == pytest.approx(expected.counters)
    assert (result.dropped, result.skipped) == (expected.dropped, expected.skipped)


def test_byte_by_byte():
    result = parse_files(build_run(3).build_files(), chunk_bytes=1)
    assert result.get_column("Op Name") == ["k0", "k1", "k2"]
    assert result.get_column("Input Shapes") == ['"2,3"'] * 3


def test_a_parser_is_freed_without_the_cycle_collector():
    """The garbage collector counts objects, not bytes, so reference cycles would retain megabytes per run."""

    def count_live_objects():
        return sum(type(instance) in (HostRecords, TaskLog) for instance in gc.get_objects())

    gc.disable()
    try:
        before = count_live_objects()
        assert parse_files(build_run(3).build_files()).rows
        assert count_live_objects() == before
    finally:
        gc.enable()
