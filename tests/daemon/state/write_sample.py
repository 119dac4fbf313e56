"""Writes a state that later releases must load: `python -m tests.daemon.state.write_sample DIR`.

Run it once for each version, when that is released. It stops every source in mid-file, and stores the input files and
the expected totals beside the state. `sample.py` reads the result.
"""

import io
import json
import os
import shutil
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from re import compile as pattern
from unittest import mock

from proftail.daemon.state import pages
from proftail.simulator.capture import CaptureWriter
from proftail.simulator.job import Job, SlowKernel
from proftail.simulator.op_catalog import get_catalog
from proftail.simulator.ops import SimulatedOpKind
from tests.daemon.daemon_harness import CALLS, SECONDS, list_files
from tests.daemon.pipeline_harness import PipelineHarness
from tests.parsers.catlass import sample as catlass
from tests.parsers.exports import sample as exports
from tests.parsers.pypto import sample as pypto
from tests.parsers.ttk import sample as ttk
from tests.support.database_writer import write_database
from tests.support.msmonitor_writer import MonitorWriter
from tests.support.op_summary_writer import write_op_summary

START = 1_700_000_000.0  # The start of the first job. Each further job starts an hour later.
CLOCK = 1_790_000_000.0  # The daemon's clock: later than the data of every source.
WORKLOADS = "/runs/(?P<workload>[^/]+)"
SLOW_FACTOR = 2.0


class SampleInputs:
    """Writes complete input files to `final`, and copies all or a prefix of each to the watched `root`."""

    def __init__(self, directory):
        self.final, self.root = directory / "final", directory / "runs"
        self.root.mkdir()
        self.expected_totals = {}
        self._job_count = 0

    def create_job(self, **settings):
        self._job_count += 1
        settings = {"kernels": 6, "shapes": 1} | settings
        return Job(seed=self._job_count, start=START + 3600 * self._job_count, **settings)

    def add_expected_value(self, name, value, **labels):
        key = (name, *sorted(labels.items()))
        self.expected_totals[key] = self.expected_totals.get(key, 0) + value

    def expect_kernels(self, workload, expected, label="label"):
        totals = expected.group_totals(lambda device, op: (str(device), getattr(op, label)))
        for (device, kernel), (calls, seconds) in totals.items():
            self.add_expected_value(CALLS, calls, workload=workload, device=device, kernel=kernel)
            self.add_expected_value(SECONDS, seconds, workload=workload, device=device, kernel=kernel)
        collectives = expected.total(SimulatedOpKind.COLLECTIVE).calls
        self.add_expected_value("npu_collective_calls_total", collectives, workload=workload)

    def create_writer(self, workload, job):
        return CaptureWriter(self.final / workload, job, chunk_bytes=16 << 10, slice_bytes=32 << 10)

    def write_capture(self, workload, job, kernels):
        writer = self.create_writer(workload, job)
        writer.advance_time(kernels=kernels)
        self.expect_kernels(workload, writer.stop())
        return writer.truth.paths[0]

    def write_partial_capture(self, workload, job, host=1.0, device=1.0):
        """Write a capture and expose its first part, with only the `host` and `device` shares of the last flush."""
        writer = self.create_writer(workload, job)
        writer.advance_time(kernels=60)
        writer.flush()
        self.copy_to_root(writer.truth.paths[0])
        writer.advance_time(kernels=60)
        writer.flush()
        for side in writer.truth.paths[0].iterdir():
            self.copy_to_root(side / "data", host if side.name == "host" else device)
        writer.advance_time(kernels=60)
        self.expect_kernels(workload, writer.stop())

    def write_text_file(self, workload, name, text, share=1.0):
        path = self.final / workload / name.split("/", 2)[2]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        self.copy_to_root(path, share)

    def copy_to_root(self, path, share=1.0):
        for source in list_files(path) if path.is_dir() else [path]:
            target = self.root / source.relative_to(self.final)
            if target.exists() and target.stat().st_size == source.stat().st_size:
                continue
            if share == 1 or source.suffix != ".done":
                target.parent.mkdir(parents=True, exist_ok=True)
                data = source.read_bytes()
                target.write_bytes(data[: int(len(data) * share)])


def write_idle_runs(inputs, pipeline_harness):
    """Write three runs: one that set a baseline and was deleted, one with its export, and one that became idle."""
    deleted_run = inputs.write_capture("train", inputs.create_job(collectives=False), 1500)
    inputs.copy_to_root(deleted_run)
    pipeline_harness.run_until_settled()
    shutil.rmtree(deleted_run)
    shutil.rmtree(inputs.root / "train")
    job = inputs.create_job(collectives=False)
    finished = inputs.write_capture("train", job, 60)
    write_op_summary(finished / "op_summary_1.csv", job, kernels=60)
    inputs.copy_to_root(finished)
    inputs.write_partial_capture("idle", inputs.create_job())
    pipeline_harness.run_until_settled()
    pipeline_harness.run_round(700)


def write_exports(inputs):
    path = inputs.final / "op_summary" / "op_summary_2.csv"
    inputs.expect_kernels("op_summary", write_op_summary(path, inputs.create_job(devices=2), kernels=80))
    inputs.copy_to_root(path, 0.6)
    path = inputs.final / "database" / "msprof_1.db"
    inputs.expect_kernels("database", write_database(path, inputs.create_job(), kernels=40))
    inputs.copy_to_root(path)
    inputs.write_text_file("kernel_details", exports.PATH, exports.format_export(), 0.9)
    inputs.add_expected_value(CALLS, 2, workload="kernel_details", device="2")
    inputs.add_expected_value(SECONDS, 1601e-6, workload="kernel_details", device="2")


def write_live_runs(inputs):
    slow = next(op.label for op in get_catalog(inputs.create_job()).ops if op.kind == SimulatedOpKind.KERNEL)
    job = inputs.create_job(collectives=False, faults=(SlowKernel(slow, SLOW_FACTOR),))
    inputs.write_partial_capture("train", job, device=0.43)
    inputs.write_partial_capture("host_behind", inputs.create_job(devices=2, shapes=2), host=0.43)
    inputs.write_partial_capture("graph", inputs.create_job(graph=True), device=0.71)
    cluster = {"run_per_rank": True, "graph": True, "expansion": "aicpu", "step_marks": "framework"}
    inputs.write_partial_capture("cluster", inputs.create_job(**cluster), host=0.8, device=0.6)

    monitor = MonitorWriter(inputs.final / "msmonitor", inputs.create_job(devices=2), lines_per_file=70)
    monitor.advance_time(kernels=200)
    inputs.expect_kernels("msmonitor", monitor.stop(), "binary_label")
    for rank in "01":
        first, second, *_ = sorted(p for p in monitor.truth.paths if p.stem.endswith(rank))
        inputs.copy_to_root(first)
        inputs.copy_to_root(second, 0.37)

    for name, text in exports.MSPROF_OP.items():
        inputs.write_text_file("msprof_op", name, text, 1.0 if "Basic" in name else 0.9)
    inputs.add_expected_value(CALLS, 1, workload="msprof_op", device="3")
    inputs.add_expected_value(SECONDS, 12.5e-6, workload="msprof_op", device="3")

    inputs.write_text_file("ttk", ttk.PATH, ttk.format_results(), 0.8)
    for case, seconds in (("small", 20e-6), ("wrong", 40.5e-6)):
        inputs.add_expected_value("npu_ttk_device_time_seconds", seconds, case=case, mode="eager")
    inputs.add_expected_value("npu_ttk_cases", len(ttk.CASES))

    inputs.write_text_file("catlass", catlass.LOG, catlass.format_log(), 0.4)
    inputs.add_expected_value("npu_catlass_candidates", len(catlass.TIMES))
    inputs.add_expected_value("npu_catlass_best_duration_seconds", min(filter(None, catlass.TIMES)) / 1e6)

    # One launch is counted, one waits for its program, and one has a truncated timing file.
    truncated_files = {"pypto": None, "pypto_join": pypto.PROGRAM, "pypto_cut": pypto.TIMING}
    for launch, (workload, truncated_file) in enumerate(truncated_files.items(), 1):
        for name, text in (pypto.build_files() | {pypto.TIMING: pypto.format_timing(launch)}).items():
            unique_name = name.replace("_7_host", f"_{launch}_host")  # Otherwise the launches would be duplicates.
            inputs.write_text_file(workload, unique_name, text, 0.6 if name == truncated_file else 1.0)
        inputs.add_expected_value("npu_pypto_launches_total", 1, workload=workload)
        for label, seconds in (("查询", 10e-6), ("key", 6e-6), ("softmax", 4e-6)):
            inputs.add_expected_value("npu_pypto_time_seconds_total", seconds, workload=workload, label=label)
    for name, text in pypto.build_jit_files().items():
        inputs.write_text_file("pypto_jit", name, text, 0.6 if "records" in name else 1.0)
    inputs.add_expected_value("npu_pypto_launches_total", 1, workload="pypto_jit")
    return slow


def archive_inputs(target, inputs, **metadata):
    """Store the complete input files, and the size of each when the state was saved."""
    with tarfile.open(target / "inputs.tar.xz", "w:xz") as archive:
        for path in list_files(inputs.final):
            member = tarfile.TarInfo(str(path.relative_to(inputs.final)))
            member.size = path.stat().st_size
            archive.addfile(member, io.BytesIO(path.read_bytes()))
    visible_files = {
        str(path.relative_to(inputs.root)): [path.stat().st_size, path.stat().st_mtime_ns]
        for path in list_files(inputs.root)
    }
    expected = [[name, dict(labels), value] for (name, *labels), value in inputs.expected_totals.items()]
    metadata = {"root": str(inputs.root), **metadata, "shown": visible_files, "truth": expected}
    (target / "sample.json").write_text(json.dumps(metadata) + "\n")


def write_sample(target):
    """Write a new sample to `target`. Raises `FileExistsError` if it exists."""
    target.mkdir()
    offset, clock = CLOCK - time.time(), time.time
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch("time.time", lambda: clock() + offset),
        mock.patch.object(pages, "MIN_ENTRIES", 8),  # So that some of the runs are stored in pages.
    ):
        inputs, state = SampleInputs(Path(os.path.realpath(name))), Path(name, "state")
        pipeline_harness = PipelineHarness(inputs.root, state, path_pattern=pattern(WORKLOADS))
        write_idle_runs(inputs, pipeline_harness)
        write_exports(inputs)
        pipeline_harness.run_until_settled()
        slow = write_live_runs(inputs)
        for _ in range(3):
            pipeline_harness.run_round()
        pipeline_harness.scrape_metrics()
        pipeline_harness.write_checkpoint()
        pipeline_harness.checkpointer.close()
        shutil.copytree(state, target, ignore=shutil.ignore_patterns("*.previous"), dirs_exist_ok=True)
        archive_inputs(target, inputs, saved_at=pipeline_harness.now, path_pattern=WORKLOADS, slow_kernel=slow)


if __name__ == "__main__":
    write_sample(Path(sys.argv[1]))
