"""Each execution has its launch time, so that idle time can be attributed."""

import numpy as np
import pytest

from proftail.parsers.batch import ExecutionKind
from tests.parsers.msprof.harness import find_raw_runs
from tests.parsers.msprof.record_builders import build_run
from tests.support.in_memory import NOW, load_files
from tests.support.requirements import require_shared_path


def parse_batches(files, **read_options):
    (run,) = find_raw_runs(files)
    return [b for out in run.iter_outputs(quiet=True, complete=True, **read_options) for b in out.batches]


def test_an_eager_task_has_the_launch_time_of_its_host_record():
    batches = parse_batches(build_run(3).build_files())
    assert batches[0].clock_anchor_ns == NOW * 10**9
    launches = np.concatenate([batch.launch_ns - batch.clock_anchor_ns for batch in batches])
    assert launches.tolist() == [102_000, 2_102_000, 4_102_000]


@pytest.mark.parametrize("chunk_size", [1 << 20, 1024])
@pytest.mark.parametrize("mode", ["aicpu", "aiv"])
def test_a_graph_task_is_launched_by_its_replay(mode, chunk_size):
    batches = parse_batches(
        load_files(require_shared_path(f"constructed/910b-{mode}-collectives-graph/raw")), chunk_bytes=chunk_size
    )
    rows = [
        (int(start), int(launch))
        for b in batches
        for op, start, launch in zip(b.op, b.start_ns, b.launch_ns, strict=True)
        if b.ops[op].kind == ExecutionKind.COLLECTIVE or b.ops[op].op_type == "MatMulV2"
    ]
    start, launch = np.array(sorted(rows)).T.reshape(2, 5, 40)  # Five replays of 20 layers.
    assert (launch == launch[:, :1]).all()
    assert (start[:, 0] - launch[:, 0]).tolist() == pytest.approx([500_000] * 5, abs=500_000)


def test_a_device_has_its_rated_properties():
    device = parse_batches(load_files(require_shared_path("captures/910b-torch-qwen/raw")))[0].device
    assert (device.variant, device.level, device.hostname) == ("24c48v-1800MHz", 0, "host-0000000000000")
