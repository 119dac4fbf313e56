"""Writes a simulated job as msMonitor's JSON lines, with one process and one series of files per device."""

from collections.abc import Iterator
from pathlib import Path

from proftail.simulator.collectives import ALGORITHM, GROUP
from proftail.simulator.host_calls import get_thread_id
from proftail.simulator.job import Job
from proftail.simulator.metadata_files import ProfiledProcess, format_file_timestamp
from proftail.simulator.model import MAIN_STREAM, Executions, JobModel
from proftail.simulator.op_catalog import OpCatalog
from proftail.simulator.ops import SimulatedOpKind
from proftail.simulator.records import TaskExpander
from proftail.simulator.truth import ExpectedTotal, GroundTruth, get_run_limits

_BUFFER_BYTES = 8192


class MonitorWriter:
    """Writes msMonitor files for `job` into `directory`, and is advanced like a `CaptureWriter`.

    Kernels are named after their binaries, so their labels are `OpSpec.binary_label`. Only whole buffers are written
    until a file is full or flushed, so it usually ends in the middle of a line.
    """

    def __init__(
        self, directory: Path, job: Job, *, lines_per_file: int = 10_000, keep_executions: bool = True
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._model = JobModel(job)
        self.truth = GroundTruth(job, keep_executions=keep_executions)
        ranks = [ProfiledProcess(job, device) for device in range(job.devices)]
        self._formatters = [_RecordFormatter(rank, self.truth.catalog) for rank in ranks]
        self._files = [_RotatingFileWriter(directory, rank, lines_per_file, self.truth.paths) for rank in ranks]

    def advance_time(self, seconds: float | None = None, *, kernels: int | None = None) -> None:
        """Run the job until `seconds` after its start, or for `kernels` more kernels over all devices."""
        for tasks in self._model.generate_tasks(**get_run_limits(seconds, kernels)):
            self.truth.add_executions(tasks)
            for device, (lines, files) in enumerate(zip(self._formatters, self._files, strict=True)):
                files.append_lines(
                    list(lines.format_records(tasks[tasks["device"] == device])), int(tasks["end"].max())
                )

    def get_step_total(self, device: int) -> ExpectedTotal:
        """Return the count and duration of the marked steps. A step is marked when the next begins."""
        return self._formatters[device].steps

    def flush(self) -> None:
        for files in self._files:
            files.flush()

    def stop(self) -> GroundTruth:
        for device, files in enumerate(self._files):
            files.append_lines([f'{{"device":[{device}],"kind":"rank_device_map","rank":{device}}}\n'], 0)
        self.flush()
        return self.truth


def write_msmonitor(
    directory: Path, job: Job, *, seconds: float | None = None, kernels: int | None = None, keep_executions: bool = True
) -> GroundTruth:
    writer = MonitorWriter(directory, job, keep_executions=keep_executions)
    writer.advance_time(seconds, kernels=kernels)
    return writer.stop()


class _RecordFormatter:
    """Formats the records of one process, with sorted keys and no spaces as msMonitor does."""

    def __init__(self, process: ProfiledProcess, catalog: OpCatalog) -> None:
        self._process = process
        self._ops = catalog.ops
        self._expander = TaskExpander(catalog)
        self._launch_count = 0
        self._step = -1
        self._first_step_start_ns = self._step_start_ns = 0

    @property
    def steps(self) -> ExpectedTotal:
        return ExpectedTotal(max(self._step, 0), (self._step_start_ns - self._first_step_start_ns) / 1e9)

    def format_records(self, tasks: Executions) -> Iterator[str]:
        tasks = self._expander.get_exported_tasks(tasks)
        device, origin = self._process.rank, self._process.job.start_ns
        columns = [tasks[name].tolist() for name in ("op", "step", "stream")]
        columns += [(tasks[name] + origin).tolist() for name in ("start", "end")]
        for index, step, stream, start, end in zip(*columns, strict=True):
            if step != self._step:
                yield from self._begin_step(step, start)
            self._launch_count += 1
            op = self._ops[index]
            if op.kind != SimulatedOpKind.COLLECTIVE:
                yield (
                    f'{{"correlationId":{self._launch_count},"deviceId":{device},"endNs":{end},'
                    f'"kind":"Kernel","name":"{op.binary}","startNs":{start},"streamId":{stream},'
                    f'"type":"{op.runtime.name}"}}\n'
                )
            else:
                yield (
                    f'{{"algType":"{ALGORITHM}","commName":"{GROUP}",'
                    f'"correlationId":{self._launch_count},"count":{op.elements},"dataType":"FP16",'
                    f'"deviceId":{device},"endNs":{end},"kind":"Communication","name":"{op.name}",'
                    f'"startNs":{start},"streamId":{stream}}}\n'
                )

    def _begin_step(self, step: int, now: int) -> Iterator[str]:
        if step == 0:
            self._first_step_start_ns = now
        else:
            device = self._process.rank
            common = f'"domain":"default","endNs":{now},"id":{step},"kind":"Marker","name":"step {self._step}"'
            yield (
                f'{{{common},"processId":{self._process.pid},"sourceKind":"Host",'
                f'"startNs":{self._step_start_ns},"threadId":{get_thread_id(device)}}}\n'
            )
            yield (
                f'{{"deviceId":{device},{common},"sourceKind":"Device",'
                f'"startNs":{self._step_start_ns},"streamId":{MAIN_STREAM}}}\n'
            )
        self._step, self._step_start_ns = step, now


class _RotatingFileWriter:
    """The rotating files of one process. Each new one is appended to `paths`."""

    def __init__(self, directory: Path, process: ProfiledProcess, lines_per_file: int, paths: list[Path]) -> None:
        self._directory = directory
        self._process = process
        self._lines_per_file = lines_per_file
        self._paths = paths
        self._opened_ns = 0
        self._remaining_lines = 0
        self._buffer = ""

    def append_lines(self, lines: list[str], elapsed_ns: int) -> None:
        while lines:
            if not self._remaining_lines:
                self._rotate_file(elapsed_ns)
            fitting, lines = lines[: self._remaining_lines], lines[self._remaining_lines :]
            self._remaining_lines -= len(fitting)
            self._buffer += "".join(fitting)
            self._write_buffer(len(self._buffer) // _BUFFER_BYTES * _BUFFER_BYTES)

    def flush(self) -> None:
        self._write_buffer(len(self._buffer))

    def _rotate_file(self, elapsed_ns: int) -> None:
        self.flush()
        self._opened_ns = max(elapsed_ns, self._opened_ns + 1_000_000)  # Names must differ.
        self._paths.append(self._get_path())
        self._get_path().touch()
        self._remaining_lines = self._lines_per_file

    def _get_path(self) -> Path:
        timestamp = format_file_timestamp(self._process.job.start_ns + self._opened_ns)
        return self._directory / f"msmonitor_{self._process.pid}_{timestamp}_{self._process.rank}.jsonl"

    def _write_buffer(self, size: int) -> None:
        if size:
            with self._get_path().open("a") as file:
                file.write(self._buffer[:size])
            self._buffer = self._buffer[size:]
