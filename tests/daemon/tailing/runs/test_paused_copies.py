"""A copy that pauses before any end mark has come is told from a killed job, where it can be."""

import shutil
import time
from dataclasses import replace

import pytest

from proftail.simulator.job import Job
from tests.daemon.daemon_harness import CALLS, SECONDS, assert_totals, create_small_writer, list_files
from tests.daemon.invariant.inputs import OLD_START_TIME
from tests.daemon.pipeline_harness import PipelineHarness

SUB_TASK_SECONDS = 2e-6  # A mix kernel without its context record is timed by its whole task.
EAGER = Job(seed=3, kernels=12, kernel_rate=90, start=OLD_START_TIME)
GRAPH = replace(EAGER, graph=True)
EXPERTS = replace(GRAPH, experts=True, devices=2, expansion="aicpu")


def list_slices(run, stream):
    paths = run.glob(f"host/data/*{stream}*[0-9]")
    return sorted(paths, key=lambda path: int(path.name.rpartition("_")[2]))


def get_done_path(path):
    return path.with_name(f"{path.name}.done")


def create_truncator(stream, fraction, unit=1):
    """Only that share of a stream has come, as if its writer had stopped there."""

    def truncate_stream(run):
        paths = list_slices(run, stream)
        remaining_bytes = int(fraction * sum(path.stat().st_size for path in paths)) // unit * unit
        for path in paths:
            data = path.read_bytes()
            if len(data) > remaining_bytes:
                get_done_path(path).unlink(missing_ok=True)
                path.write_bytes(data[:remaining_bytes]) if remaining_bytes > 0 else path.unlink()
            remaining_bytes -= len(data)

    return truncate_stream


def create_deleter(*patterns):
    def delete_files(run):
        for path in [path for pattern in patterns for path in run.glob(f"host/{pattern}")]:
            path.unlink()

    return delete_files


def truncate_last_slice(run):
    last = list_slices(run, "api_event")[-1]
    last.write_bytes(last.read_bytes()[:-800])


def delete_slice_and_done_file(run):
    list_slices(run, "api_event")[1].unlink()
    get_done_path(list_slices(run, "tensor_info")[0]).unlink()


class PausedCopy:
    def __init__(self, daemon_harness, job, damage_run):
        writer = create_small_writer(daemon_harness.unwatched_directory, job)
        writer.advance_time(4)
        self.expected = writer.stop()
        (self._source,) = self.expected.paths
        self._copy = shutil.copytree(self._source, daemon_harness.root / self._source.name)
        for path in list(self._copy.glob("*/end_info*")):
            path.unlink()
        damage_run(self._copy)
        self.harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
        self.harness.run_round()

    def scrape_after(self, seconds):
        self.harness.run_round(seconds)
        return self.harness.scrape_metrics()

    def finish_copy(self):
        for path in list_files(self._source):
            copy = self._copy / path.relative_to(self._source)
            if not copy.exists() or copy.stat().st_size < path.stat().st_size:
                shutil.copyfile(path, copy)
        self.harness.run_until_settled()
        return self.harness.scrape_metrics()

    @property
    def incomplete_reason(self):
        (run,) = self.harness.pipeline.get_run_statuses()[0]
        return run.account["reason"]


PARTIAL_COPIES = {
    "launches end early": (EAGER, create_truncator("api_event", 0.75)),
    "types but no names": (EAGER, create_truncator("hash_dic", 0)),
    "half a name": (EAGER, create_truncator("hash_dic", 0.9)),
    "nodes but no launches": (GRAPH, create_deleter("data/aging.api_event*")),
    "half an operator": (GRAPH, create_truncator("variable.capture_op_info", 0.5)),
    "no start files": (EAGER, create_deleter("sample.json*", "data/*_dic.*")),
    "only the done files": (EAGER, create_deleter("data/*_dic.*[0-9]")),
    "short of its done file": (EAGER, truncate_last_slice),
    "a hole and no done file": (EAGER, delete_slice_and_done_file),
}


@pytest.mark.parametrize("case", PARTIAL_COPIES)
def test_recognizable_partial_copy_is_awaited(daemon_harness, case):
    copy = PausedCopy(daemon_harness, *PARTIAL_COPIES[case])
    copy.harness.restart_pipeline()
    copy.harness.run_round()
    copy.scrape_after(4000)
    assert copy.incomplete_reason in ("missing_files", "lost_slices")
    assert_totals(copy.finish_copy(), [copy.expected])
    assert not copy.incomplete_reason


def test_temporary_done_file_extends_the_timeout(daemon_harness):
    def damage_run(run):
        create_truncator("variable.capture_op_info", 0)(run)
        done_path = get_done_path(list_slices(run, "unaging.compact.task_track")[-1])
        done_path.rename(done_path.with_name(f".{done_path.name}.a1B2c3"))

    copy = PausedCopy(daemon_harness, replace(GRAPH, seed=298, kernel_rate=40), damage_run)
    assert not copy.scrape_after(500).sum_samples(CALLS)
    assert_totals(copy.finish_copy(), [copy.expected])
    assert not copy.incomplete_reason


def test_run_written_directly_is_counted_despite_missing_data(daemon_harness):
    copy = PausedCopy(daemon_harness, replace(EAGER, start=time.time()), create_truncator("api_event", 0.5))
    assert copy.scrape_after(601).sum_samples(CALLS) == copy.expected.total().calls


@pytest.mark.parametrize(
    ("job", "damage_run", "pause_seconds", "is_recent"),
    [
        (EAGER, create_truncator("api_event", 0.95, 40), 61, False),
        (EAGER, create_deleter("data/*_dic.*"), 601, False),
        (EXPERTS, create_deleter("data/*_dic.*"), 601, False),
    ],
    ids=["its last launches", "dictionaries", "those of collectives"],
)
def test_copy_that_resembles_a_killed_job_keeps_its_totals(daemon_harness, job, damage_run, pause_seconds, is_recent):
    # The start is set here, not at collection: a run that started 10 minutes before its files were written is a copy.
    copy = PausedCopy(daemon_harness, replace(job, start=time.time()) if is_recent else job, damage_run)
    total = copy.expected.total()
    assert copy.scrape_after(pause_seconds).sum_samples(CALLS) == total.calls
    metrics = copy.finish_copy()
    assert copy.incomplete_reason == "came_late"
    assert metrics.sum_samples(CALLS) == total.calls
    excess = metrics.sum_samples(SECONDS) - total.seconds
    assert -1e-9 < excess < total.calls * SUB_TASK_SECONDS


@pytest.mark.parametrize("is_recent", [False, True])
def test_typed_mix_kernels_have_exact_totals_without_context_records(daemon_harness, is_recent):
    copy = PausedCopy(
        daemon_harness, replace(EAGER, start=time.time()) if is_recent else EAGER, create_truncator("context_id", 0)
    )
    assert_totals(copy.scrape_after(601), [copy.expected])
    assert_totals(copy.finish_copy(), [copy.expected])
    assert not copy.incomplete_reason
