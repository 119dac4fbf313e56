"""Simulates a job controlled by torch_npu's dynamic profiling file, including the vendor's edge cases.

A monitor process polls the file's modification time in whole seconds. At its next step, a rank accepts the request that
the monitor has read, but only if that time is later than the last accepted one, initially the job's start time.
"""

import json
import os
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from proftail.simulator.capture import PROFILER_CHUNK_BYTES, CaptureWriter
from proftail.simulator.job import Job
from proftail.simulator.truth import GroundTruth

START_STALL_NS, STOP_STALL_NS = 100_000_000, 150_000_000  # Approximately those of a real capture.
_CONFIG_FILE_NAME = "profiler_config.json"
_TEMPLATE = {"activities": ["CPU", "NPU"], "prof_dir": "./", "active": 1, "start_step": 0}


class DynamicProfileJob:
    """A job that starts at `job.start` and profiles on request. It reads no clock: only `advance_time` moves time.

    Without `control_dir` it receives requests only from `submit_request`, as under dynolog. `truths` holds the ground
    truth of each finished window. `chunk_bytes` and `keep_executions` are those of `CaptureWriter`.
    """

    def __init__(
        self,
        job: Job,
        control_dir: Path | None,
        step_seconds: float,
        *,
        chunk_bytes: int = PROFILER_CHUNK_BYTES,
        keep_executions: bool = True,
    ) -> None:
        self.truths: list[GroundTruth] = []
        self.step = 0
        self._job, self._step_seconds = job, step_seconds
        self._chunk_bytes, self._keep_executions = chunk_bytes, keep_executions
        self._directory = control_dir
        self._last_poll_time, self._poll_seconds = job.start, 2
        self._accepted_time = int(job.start)
        self._shared_request: tuple[int, dict[str, Any]] = (0, {})
        self._request: dict[str, Any] = {}
        self._writer: CaptureWriter | None = None
        self._first_step = self._last_step = self._window_count = 0
        if control_dir:
            self._create_control_files(control_dir)

    @property
    def is_profiling(self) -> bool:
        return self._writer is not None

    @property
    def recorded_steps(self) -> int:
        """The number of steps recorded in the open window, or 0 if none is open."""
        return self.step - self._first_step if self._writer else 0

    def submit_request(self, request: dict[str, Any], unix_time: float) -> None:
        self._shared_request = (int(unix_time), request)

    def advance_time(self, now: float) -> None:
        """Run the steps that end by the Unix time `now`."""
        last = int((now - self._job.start) / self._step_seconds)
        if self.step > 10 and self._is_idle():
            self.step = max(self.step, last - 1)
        while self.step < last:
            self.step += 1
            unix_time = self._job.start + self.step * self._step_seconds
            if self._directory and unix_time >= self._last_poll_time + self._poll_seconds:
                self._last_poll_time = unix_time
                self._poll_config(self._directory / _CONFIG_FILE_NAME)
            if self.step > 10:
                self._poll_seconds = min(max(int(self._step_seconds), 1), 50)
            if self._shared_request[0] > self._accepted_time:
                self._accepted_time, self._request = self._shared_request
            if self._writer:
                self._record_step(self._writer)
            elif self._request:
                self._start_window(self._request, unix_time)

    def _is_idle(self) -> bool:
        is_changed = self._directory and self._get_mtime(self._directory / _CONFIG_FILE_NAME) != self._last_mtime
        return not (self._writer or self._request or is_changed or self._shared_request[0] > self._accepted_time)

    def _get_mtime(self, file: Path) -> int:
        return int(file.stat().st_mtime) if file.exists() else self._last_mtime

    def _create_control_files(self, directory: Path) -> None:
        """Create the control file, if missing, and the ranks' attach logs in `directory`, dated at the job's start."""
        (directory / "log").mkdir(parents=True, exist_ok=True)
        if not (file := directory / _CONFIG_FILE_NAME).exists():
            file.write_text(json.dumps(_TEMPLATE))
            os.utime(file, (self._job.start,) * 2)
        self._last_mtime = int(file.stat().st_mtime)
        timestamp = f"{datetime.fromtimestamp(self._job.start):%Y-%m-%d %H:%M:%S},000 [INFO]"
        name = f"dp_{self._job.hostname}_{int(self._job.start)}_rank"
        for rank in range(self._job.devices):
            line = f"{timestamp} Rank {rank} shared memory is {'connected' if rank else 'created'}.\n"
            (directory / "log" / f"{name}_{rank}.log").write_text(line)
        (directory / "log" / f"monitor_{name}_0.log").touch()
        os.utime(directory / "log", (self._job.start,) * 2)

    def _poll_config(self, file: Path) -> None:
        """If the mtime of `file` has changed, store its content as the shared request. Invalid JSON counts as empty."""
        if (mtime := self._get_mtime(file)) != self._last_mtime:
            self._last_mtime = mtime
            try:
                self._shared_request = (mtime, json.loads(file.read_text() or "{}"))
            except ValueError:
                self._shared_request = (mtime, {})

    def _start_window(self, request: dict[str, Any], unix_time: float) -> None:
        """Open a window if `request` starts at the current step; discard a request whose start has passed."""
        start_step = request.get("start_step", 0)
        if start_step <= self.step:
            self._request = {}
        if start_step not in (-1, self.step):
            return
        detail = request.get("experimental_config", {})
        is_detailed = detail.get("profiler_level") == "Level1"
        elapsed = unix_time - self._job.start
        self._window_count += 1
        job = replace(
            self._job,
            start=unix_time,
            seed=self._job.seed + self._window_count,
            run_per_rank=True,
            level=1 if is_detailed else 0,
            counters=is_detailed and detail.get("aic_metrics") == "PipeUtilization",
            faults=tuple(
                replace(fault, at=max(fault.at - elapsed, 0), until=fault.until - elapsed)
                for fault in self._job.faults
                if fault.until > elapsed
            ),
        )
        self._writer = CaptureWriter(
            Path(request.get("prof_dir", ".")),
            job,
            chunk_bytes=self._chunk_bytes,
            keep_executions=self._keep_executions,
        )
        self._first_step, self._last_step = self.step, self.step + request.get("active", 1)
        self._set_run_mtimes(self._writer.truth)

    def _record_step(self, writer: CaptureWriter) -> None:
        """Advance `writer` to the current step, and stop profiling after the window's last step."""
        writer.advance_time((self.step - self._first_step) * self._step_seconds)
        if self.step == self._last_step:
            self.stop()

    def kill(self) -> None:
        """Abort the job. An open window stays unfinished, and its ground truth covers only what reached the disk."""
        if self._writer:
            self.truths.append(self._writer.kill())
        self._writer = None

    def stop(self) -> None:
        """End the open window, if there is one."""
        if self._writer:
            truth, self._writer = self._writer.stop(), None
            for rank, run in enumerate(truth.paths):
                _write_info(run, rank)
            self._set_run_mtimes(truth)
            self.truths.append(truth)

    def _set_run_mtimes(self, truth: GroundTruth) -> None:
        for run in truth.paths:
            os.utime(run.parent, (self._job.start + self.step * self._step_seconds,) * 2)


def _write_info(run: Path, rank: int) -> None:
    """Add the run's start and end times, including the stalls, to `profiler_info_<rank>.json` beside `run`."""
    begin, end = (json.loads((run / "host" / n).read_text()) for n in ("start_info", "end_info"))
    info = {
        "start_info": {"start_monotonic": int(begin["clockMonotonicRaw"]) - START_STALL_NS},
        "end_info": {"collectionTimeEnd": int(end["collectionTimeEnd"]) * 1000 + STOP_STALL_NS},
    }
    file = run.parent / f"profiler_info_{rank}.json"
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | info))
