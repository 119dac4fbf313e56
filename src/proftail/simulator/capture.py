"""Writes a simulated job's raw capture, at once or incrementally as the profiler does."""

import math
from pathlib import Path

from proftail.simulator.job import Job
from proftail.simulator.metadata_files import ProfiledProcess
from proftail.simulator.model import JobModel
from proftail.simulator.run_writer import Encoders, RunWriter, SizeLimits
from proftail.simulator.truth import GroundTruth, get_run_limits

PROFILER_CHUNK_BYTES = 2 << 20  # The profiler's size for both a device chunk and a slice.


class CaptureWriter:
    """Writes the capture of `job` into `root`. It reads no clock: only `advance_time` moves time.

    Host records are written immediately, and new names at each whole second. A device stream is flushed whenever it has
    buffered `chunk_bytes`. The capture ends with `stop` or `kill`. When the host's or a device's directory exceeds
    `storage_bytes`, its oldest slices are deleted. `truth` covers every task that has run, including those whose
    records are still buffered.
    """

    def __init__(
        self,
        root: Path,
        job: Job,
        *,
        chunk_bytes: int = PROFILER_CHUNK_BYTES,
        slice_bytes: int = PROFILER_CHUNK_BYTES,
        storage_bytes: float = math.inf,
        keep_executions: bool = True,
    ) -> None:
        self._model = JobModel(job)
        self.truth = GroundTruth(job, keep_executions=keep_executions)
        ranks = range(job.devices) if job.run_per_rank else [-1]
        sizes = SizeLimits(chunk_bytes, slice_bytes, storage_bytes)
        encoders = Encoders.from_model(self._model)
        self._runs = [RunWriter(root, ProfiledProcess(job, rank), encoders, self.truth, sizes) for rank in ranks]
        self.truth.paths = [run.path for run in self._runs]
        self._now_ns = 0

    def advance_time(self, seconds: float | None = None, *, kernels: int | None = None) -> None:
        """Run the job until `seconds` after its start, or for `kernels` more kernels over all devices."""
        for tasks in self._model.generate_tasks(**get_run_limits(seconds, kernels)):
            self.truth.add_executions(tasks)
            for run in self._runs:
                run.write_tasks(tasks)
            self._advance_clock(int(tasks["end"].max()))
        if seconds is not None and kernels is None:
            self._advance_clock(round(seconds * 1e9))

    def flush(self) -> None:
        """Write all buffered bytes and close the open slices. The job can continue."""
        for run in self._runs:
            run.flush()
            run.close_slices()

    def stop(self) -> GroundTruth:
        """Write the buffered bytes, `end_info` and the last `.done` files, in that order; return the ground truth."""
        for run in self._runs:
            run.finish_run(self._now_ns)
        return self.truth

    def kill(self) -> GroundTruth:
        """Abort the job and return the ground truth, without the executions whose records were still buffered.

        Names less than a second old are lost as well. The host records include launches of tasks that never ran.
        """
        for run in self._runs:
            run.abort_run(self._model.get_queued_tasks(self._now_ns))
        return self.truth

    def _advance_clock(self, now_ns: int) -> None:
        """Advance the simulated time to `now_ns`, and write the name dictionaries when a new second starts."""
        if now_ns // 10**9 > self._now_ns // 10**9:
            for run in self._runs:
                run.write_names()
        self._now_ns = max(self._now_ns, now_ns)


def write_capture(
    root: Path, job: Job, *, seconds: float | None = None, kernels: int | None = None, keep_executions: bool = True
) -> GroundTruth:
    """Write a finished capture of `seconds`, or of exactly `kernels` kernels, and return its ground truth.

    If `keep_executions` is false, the ground truth has only totals and steps.
    """
    writer = CaptureWriter(root, job, keep_executions=keep_executions)
    writer.advance_time(seconds, kernels=kernels)
    return writer.stop()
