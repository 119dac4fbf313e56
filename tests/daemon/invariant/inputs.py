"""Writes a random job in each format that proftail reads, and records the ground truth in a `JobInput`."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from proftail.simulator.capture import CaptureWriter
from proftail.simulator.job import Job
from tests.daemon.invariant.late_arrivals import LateArrivals
from tests.parsers.catlass import sample as catlass
from tests.parsers.exports import sample as exports
from tests.parsers.pypto import sample as pypto
from tests.parsers.ttk import sample as ttk
from tests.support.database_writer import write_database
from tests.support.msmonitor_writer import MonitorWriter
from tests.support.op_summary_writer import write_op_summary

SLICE_BYTES = 16 << 10
OLD_START_TIME = 1.6e9  # A Unix time that is in the past on every machine.
_TORCH_NAMES = {
    "Op Name": "Name",
    "OP Type": "Type",
    "Task Type": "Accelerator Core",
    "Task Start Time": "Start Time",
    "Task Duration": "Duration",
}


class Export(NamedTuple):
    name: str
    content: bytes


@dataclass
class JobInput:
    """The generator's ground truth about one job."""

    calls: int = 0  # Of kernels.
    is_benchmark: bool = False
    is_damaged: bool = False  # A slice was deleted.
    has_lost_names: bool = False  # That slice had the host's task records.
    export: Export | None = None  # A complete export, which was written beside the raw data.
    file_names: tuple[str, ...] = ()  # Of msMonitor's files.
    is_split: bool = False  # At some time, no directory had all of those files under those names.
    is_export_moved: bool = False  # A CSV without raw data is no longer at the path that it was delivered to.
    is_delivered: bool = False
    delivery_seconds: float = 0.0  # For how long the watched directory had only some of the files.
    snapshots: list = field(default_factory=list)  # The seconds and file sizes of each pause in that time.
    late_arrivals: LateArrivals | None = None  # Set on delivery.


def create_random_job(rng, number):
    job = Job(seed=rng.randrange(1000), kernels=12, devices=rng.choice([1, 1, 2]))
    job = replace(job, start=OLD_START_TIME + 3600 * number, kernel_rate=rng.choice([40, 90]))
    shape = rng.choice(["eager", "eager", "ranks", "graph", "experts"])
    if shape == "experts":
        expansion = rng.choice(["aicpu", "aiv"])
        return replace(job, devices=2, run_per_rank=True, graph=True, experts=True, expansion=expansion)
    step_marks = ["", "mstx", "framework" if shape == "ranks" else ""][job.seed % 3]
    return replace(job, run_per_rank=shape == "ranks", graph=shape == "graph", step_marks=step_marks)


def write_raw_input(directory, job, rng, job_input):
    """Write a raw capture. Like every writer here, it yields wherever the daemon may run."""
    writer = CaptureWriter(directory, job, chunk_bytes=SLICE_BYTES // 2, slice_bytes=SLICE_BYTES)
    for seconds in sorted(rng.sample([1, 2, 3, 4], 3)):
        writer.advance_time(seconds)  # The profiler writes its dictionaries every second.
        yield
    writer.advance_time(kernels=rng.choice([0, 30]))
    expected = writer.kill() if rng.random() < 0.25 else writer.stop()
    job_input.calls = expected.total().calls


def write_raw_input_with_export(directory, job, rng, job_input):
    job, seconds = replace(job, run_per_rank=False, step_marks=job.step_marks and "mstx"), rng.choice([3, 4])
    writer = CaptureWriter(directory, job, chunk_bytes=SLICE_BYTES // 2, slice_bytes=SLICE_BYTES)
    writer.advance_time(seconds)
    yield
    expected = writer.stop()
    job_input.calls, (run,) = expected.total().calls, expected.paths
    yield
    if rng.random() < 0.7:
        (run / "mindstudio_profiler_output").mkdir()
        path = run / "mindstudio_profiler_output" / "op_summary_20260101000000.csv"
        write_op_summary(path, job, seconds=seconds)
    else:
        path = run / "msprof_20260101000000.db"
        write_database(path, job, seconds=seconds)
    job_input.export = Export(path.name, path.read_bytes())


def write_op_summary_input(directory, job, rng, job_input):
    job_input.calls = write_op_summary(directory / "op_summary.csv", job, kernels=200).total().calls
    yield


def write_kernel_details_input(directory, job, rng, job_input):
    path = directory / f"w_{job.seed}_20260101000000000_ascend_pt/ASCEND_PROFILER_OUTPUT"
    path.mkdir(parents=True)
    path /= "kernel_details.csv"
    job_input.calls = write_op_summary(path, job, kernels=200).total().calls
    header, rows = path.read_text().split("\n", 1)
    for vendor_name, torch_name in _TORCH_NAMES.items():
        header = header.replace(vendor_name, torch_name)
    path.write_text(f"{header}\n{rows}")
    yield


def write_database_input(directory, job, rng, job_input):
    job_input.calls = write_database(directory / "msprof_1.db", job, kernels=200).total().calls
    yield


def write_msmonitor_input(directory, job, rng, job_input):
    writer = MonitorWriter(directory / rng.choice(["", "monitor"]), job, lines_per_file=90)
    for _ in range(3):
        writer.advance_time(kernels=80)
        yield
    expected = writer.stop()
    job_input.calls, job_input.file_names = expected.total().calls, tuple(path.name for path in expected.paths)


def is_split(directory, file_names):
    """Return whether no single directory at or below `directory` has all of `file_names`."""
    return not any({*file_names} <= {*names} for _, _, names in directory.walk())


def _create_text_writer(name, texts, calls=0):
    def write_files(directory, job, rng, job_input):
        for path, text in texts.items():
            path = directory / path.split("/", 2)[2]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
        job_input.calls, job_input.is_benchmark = calls, not calls
        yield

    write_files.__name__ = name
    return write_files


# These write incrementally, so they can also run in the watched directory.
LIVE_WRITERS = (write_raw_input, write_raw_input_with_export, write_msmonitor_input)
JOB_WRITERS = (
    *(write_raw_input,) * 5,
    *(write_raw_input_with_export,) * 3,
    *(write_msmonitor_input,) * 2,
    write_op_summary_input,
    write_kernel_details_input,
    write_database_input,
    _create_text_writer("msprof_op", exports.MSPROF_OP, calls=1),
    _create_text_writer("pypto", pypto.build_files()),
    _create_text_writer("ttk", {ttk.PATH: ttk.format_results()}),
    _create_text_writer("catlass", {catlass.LOG: catlass.format_log(), catlass.CSV: catlass.format_csv()}),
)


def delete_slice(directory, rng, job_input):
    """Delete a slice that a later one of its stream shows to be missing."""
    second_slices = [*directory.rglob("stars_soc.*.slice_1"), *directory.rglob("aging.*task_track.slice_1")]
    if second_slices:
        slice_path = rng.choice(sorted(second_slices))
        slice_path = slice_path.with_suffix(".slice_2") if _has_slice(slice_path, 3) else slice_path
        slice_path = slice_path if _has_slice(slice_path, 2) else slice_path.with_suffix(".slice_0")
        slice_path.unlink()
        job_input.is_damaged, job_input.has_lost_names = True, "task_track" in slice_path.name
        return slice_path.name
    return None


def _has_slice(path, number):
    return path.with_suffix(f".slice_{number}").exists()
