import os
import shutil
import signal
from dataclasses import replace

import pytest

from proftail import api
from proftail.aggregation.core.consumer import MergeableConsumer
from proftail.aggregation.core.label_index import KernelGroups
from proftail.aggregation.core.names import KernelNameNormalizer
from proftail.aggregation.offline.comparison.profile import ComparisonProfile, KernelMatcher
from proftail.aggregation.offline.comparison.thresholds import ComparisonThresholds, build_comparison
from proftail.api.input import ProfileInput
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.support.daemon import run_proftail
from tests.support.database_writer import write_database
from tests.support.one_shot import run_command
from tests.support.op_summary_writer import write_op_summary

JOB = Job(devices=4, run_per_rank=True, kernels=40)
KERNEL_COUNT = 8000


@pytest.fixture(scope="module")
def mixed_runs(tmp_path_factory):
    """Four ranks, one of them damaged, and two other sessions in three formats each."""
    root = tmp_path_factory.mktemp("mixed")
    ground_truths = [write_capture(root / "ranks", JOB, kernels=KERNEL_COUNT)]
    with next(ground_truths[0].paths[2].glob("device_*/data/ffts_profile*slice_0")).open("ab") as file:
        file.write(b"\xff" * 300)
    for n in (1, 2):
        job = replace(JOB, seed=n, devices=1, run_per_rank=False, start=JOB.start + 999 * n)
        ground_truths.append(write_capture(root / f"session{n}", job, kernels=KERNEL_COUNT))
        # The first session's exports are identified by their directory, and the second's only by their kernels.
        export_directory = ground_truths[-1].paths[0] if n == 1 else root / "a_download"
        write_op_summary(export_directory / "op_summary_1.csv", job, kernels=KERNEL_COUNT)
        write_database(export_directory / "msprof_20260528202640.db", job, kernels=KERNEL_COUNT)
    shutil.copytree(ground_truths[0].paths[0], root / "zcopy" / ground_truths[0].paths[0].name)
    return root, ground_truths


@pytest.mark.parametrize("flags", [(), ("--by", "shape"), ("--by", "run", "--step", "2")])
def test_parallel_report_equals_sequential_report(mixed_runs, flags):
    root, ground_truths = mixed_runs
    sequential_result = run_command("report", root, "--format", "json", "--jobs", 1, *flags)
    parallel_result = run_proftail("report", root, "--format", "json", "--jobs", 3, *flags)
    assert (parallel_result.stdout, parallel_result.stderr) == (sequential_result.out, sequential_result.err)
    assert sequential_result.err.count("(damaged)") == 1
    if "--step" not in flags:
        calls = sum(row["calls"] for row in sequential_result.get_json()["kernels"])
        assert calls == sum(ground_truth.total().calls for ground_truth in ground_truths)


class ProcessRecorder(MergeableConsumer):
    """Records each run's process id and row count. A worker is killed at a run whose path contains `kill_at`."""

    def __init__(self, kill_at=None):
        self.kill_at, self.parent_pid = kill_at, os.getpid()
        self.pids, self.row_counts = [], []

    def create_partial(self, origin):
        return ProcessRecorder(self.kill_at)

    def merge_partial(self, partial):
        self.pids += partial.pids
        self.row_counts += partial.row_counts

    def start_run(self, origin):
        if os.getpid() != self.parent_pid and self.kill_at and self.kill_at in origin.path:
            os.kill(os.getpid(), signal.SIGKILL)
        self.pids.append(os.getpid())
        self.row_counts.append(0)

    def add_batch(self, batch):
        self.row_counts[-1] += len(batch.op)


def record_processes(root, jobs, kill_at=None):
    recorder = ProcessRecorder(kill_at)
    ProfileInput([root], api.Settings()).read_runs(recorder, jobs=jobs)
    return recorder


def test_a_small_input_stays_in_one_process_unless_more_are_requested(mixed_runs):
    ranks = mixed_runs[0] / "ranks"
    assert set(record_processes(ranks, None).pids) == {os.getpid()}
    pids = record_processes(ranks, 2).pids
    assert len(pids) == 4
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_the_runs_of_a_killed_worker_are_still_read(mixed_runs):
    ranks = mixed_runs[0] / "ranks"
    recorder = record_processes(ranks, 2, kill_at="rank1")
    assert recorder.pids[1] == os.getpid()
    assert recorder.row_counts == record_processes(ranks, 1).row_counts


def test_workers_read_the_runs_of_an_archive(mixed_runs, tmp_path):
    ranks = mixed_runs[0] / "ranks"
    recorder = record_processes(shutil.make_archive(tmp_path / "ranks", "tar", ranks), 2)
    assert os.getpid() not in recorder.pids
    assert recorder.row_counts == record_processes(ranks, 1).row_counts


def test_a_comparison_is_the_same_with_partial_results_from_workers(mixed_runs):
    def compare_ranks(jobs):
        matching, groups = KernelMatcher(KernelNameNormalizer(), False, {}), KernelGroups(by_shape=True)
        samples = [ComparisonProfile(matching, groups, warm_up_calls=2) for _ in range(2)]
        ProfileInput([mixed_runs[0] / "ranks"], api.Settings()).read_runs(samples[0], jobs=jobs)
        ProfileInput([mixed_runs[0] / "session1"], api.Settings()).read_runs(samples[1])
        return build_comparison(*samples, ComparisonThresholds())

    expected = compare_ranks(1)
    assert expected.kernels
    assert compare_ranks(2) == expected
