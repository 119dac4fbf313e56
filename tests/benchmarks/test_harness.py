import sys
from collections import Counter

import numpy as np
import pytest

from benchmarks.harness import WrongResultError, check_totals
from benchmarks.live import count_kernels_by_chunk
from benchmarks.processes import measure_command
from proftail.parsers.msprof import layouts
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from proftail.simulator.metadata_files import to_device_ticks


@pytest.mark.parametrize(
    ("calls", "seconds"), [({"a": 1_999_999}, {"a": 1.0}), ({"a": 2_000_000}, {"a": 1.000001}), ({}, {})]
)
def test_any_wrong_total_is_rejected(calls, seconds):
    truth = Counter(a=2_000_000), Counter(a=1.0)
    check_totals(truth, truth)
    with pytest.raises(WrongResultError):
        check_totals((Counter(calls), Counter(seconds)), truth)


def test_peak_memory_excludes_the_parent_process():
    allocation = b"x" * 100_000_000
    small, _ = measure_command(sys.executable, "-c", "pass")
    large, _ = measure_command(sys.executable, "-c", f"b'x' * {len(allocation)}")
    assert large.peak_megabytes - small.peak_megabytes == pytest.approx(100, abs=10)


def test_a_chunk_covers_the_kernels_that_ended_in_it(tmp_path):
    job = Job(kernel_rate=20_000)
    truth = write_capture(tmp_path, job, seconds=1.7)
    ends = to_device_ticks(0, truth.get_executions()["end"])
    for chunk_index, covered in enumerate(count_kernels_by_chunk(job, 1.7)[:2]):
        path = truth.paths[0] / f"device_0/data/stars_soc.data.0.slice_{chunk_index}"
        last = np.fromfile(path, layouts.STARS_TASK.dtype)["tick"][-1]
        assert covered == (ends <= last).sum()
