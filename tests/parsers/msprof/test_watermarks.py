"""An execution waits for its description until a timeout."""

import pytest

from proftail.parsers.batch import ExecutionKind
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.parsers.msprof.harness import IncrementalRun, parse_files
from tests.parsers.msprof.record_builders import RawRunBuilder, build_run
from tests.support.in_memory import NOW, load_files

EAGER = ("api_event", "task_track", "node_basic_info", "tensor_info", "context_id_info")
ALWAYS = ("hash_dic", "expand_stream_spec", "info.json", "dev_start", "hccl_op_info")


@pytest.mark.parametrize(
    ("graph", "delayed_stream"),
    [
        *((False, stream) for stream in (*EAGER, *ALWAYS)),
        *((True, stream) for stream in ("unaging.compact.task_track", "capture_op_info")),
        *((True, f"{form}.capture_op_info") for form in ("additional", "variable")),
    ],
)
def test_any_stream_may_arrive_last(tmp_path, graph, delayed_stream):
    ground_truth = write_capture(tmp_path, Job(graph=graph, start=NOW), kernels=1500)
    files = {path: data for path, data in load_files(tmp_path).items() if "end_info" not in path}
    incremental_run = IncrementalRun(files)
    incremental_run.deliver_all_except(delayed_stream)
    assert incremental_run.undelivered
    incremental_run.parse_available()
    incremental_run.parse_available(is_stream_idle=lambda stream: delayed_stream not in stream)
    incremental_run.deliver_all_except()
    result = incremental_run.parse_available(quiet=True)
    assert result.calls[ExecutionKind.KERNEL] == ground_truth.total().calls
    assert result.get_descriptions() == parse_files(files).get_descriptions()


@pytest.mark.parametrize("is_overdue", [False, True])
def test_early_counters_do_not_finalize_the_id_encoding(tmp_path, is_overdue):
    ground_truth = write_capture(tmp_path, Job(seed=325, expanded_ids=True, start=NOW), kernels=1500)
    files = {path: data for path, data in load_files(tmp_path).items() if "end_info" not in path}
    incremental_run = IncrementalRun(files)
    incremental_run.deliver_all_except("host/", "stars_soc")
    incremental_run.parse_available(quiet=True, overdue=is_overdue)
    incremental_run.deliver_all_except()
    result = incremental_run.parse_available(quiet=True)
    assert result.calls[ExecutionKind.KERNEL] == ground_truth.total().calls
    assert result.get_descriptions() == parse_files(files).get_descriptions()
    expected = parse_files(files)
    if is_overdue:
        # The counter records were decoded under the default encoding, which misreads only those of mix kernels.
        mix_count = sum(task_type.startswith("MIX") for task_type in expected.get_column("Task Type"))
        assert result.dropped["counters_without_task"] >= mix_count > 0
        assert result.counters.keys() == expected.counters.keys()
        assert all(result.counters[key] <= total for key, total in expected.counters.items())
        assert result.counters.total() > expected.counters.total() / 2
    else:
        assert (result.counters, result.dropped) == (expected.counters, expected.dropped)


def test_described_kernels_are_emitted_immediately():
    incremental_run = IncrementalRun(build_run(3).build_files())
    incremental_run.deliver_all_except()
    assert incremental_run.parse_available().get_column("Op Name") == ["k0", "k1", "k2"]


@pytest.mark.parametrize("missing", ["tensor_info", "hash_dic", "expand_stream_spec"])
def test_a_missing_stream_times_out_when_the_reader_reports_it_idle(missing):
    incremental_run = IncrementalRun(build_run(6).build_files())
    incremental_run.deliver_all_except(missing, "stars_soc")
    incremental_run.deliver_stream("device_0/stars_soc", 3 * 128)
    incremental_run.run.now += 86_400
    assert not incremental_run.parse_available().rows
    assert len(incremental_run.parse_available(is_stream_idle=lambda stream: True).rows) == 3


@pytest.mark.parametrize("missing", ["tensor_info", "hash_dic"])
def test_an_idle_stream_is_still_awaited_within_the_writer_lag(missing):
    run = RawRunBuilder()
    for number, time in enumerate((100, 5000, 1e6, 2.5e6)):
        run.add_kernel(f"k{number}", number, time)
    incremental_run = IncrementalRun(run.build_files())
    incremental_run.deliver_all_except(missing)
    assert (
        len(incremental_run.parse_available(is_stream_idle=lambda stream: "aging.compact.task" not in stream).rows) == 2
    )


def test_a_missing_record_is_skipped_once_its_stream_has_later_records():
    run = build_run(3)
    stream = "host/data/aging.additional.tensor_info"
    run.streams[stream] = run.streams[stream][256:]
    incremental_run = IncrementalRun(run.build_files())
    incremental_run.deliver_all_except()
    assert incremental_run.parse_available().get_column("Input Shapes") == ["N/A", '"2,3"', '"2,3"']


def test_host_records_do_not_expire_by_the_clock():
    incremental_run = IncrementalRun(build_run(3).build_files())
    incremental_run.deliver_all_except("stars_soc")
    incremental_run.parse_available()
    incremental_run.run.now += 86_400
    incremental_run.parse_available(quiet=True)
    incremental_run.deliver_all_except()
    assert incremental_run.parse_available().get_column("Op Name") == ["k0", "k1", "k2"]
