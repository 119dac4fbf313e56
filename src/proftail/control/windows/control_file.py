"""Triggers torch_npu's dynamic profile: the job polls a control file, and profiles some steps when it changes."""

import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from proftail.common.files import open_directory
from proftail.control.windows import preflight, safe_files
from proftail.control.windows.status_store import LockedStatusFile
from proftail.control.windows.trigger import PreflightWarning, ProfilerTrigger, WindowError
from proftail.daemon.window_status import WindowOutcome

CONTROL_FILE_NAME = "profiler_config.json"
_TEMPORARY_NAME = f".{CONTROL_FILE_NAME}.new"
_START_SECONDS = 120  # The ranks of one job attach within this time.
_ATTACH_SECONDS = 2  # From the creation of a log until its rank polls.
_MAX_SCANNED_LOGS = 256
_ATTACH_LOG_PATTERN = re.compile(rb"^(\d{4}-\S+ [\d:]{8}).*shared memory is (created|connected)", re.M)
_VALID_PATH_PATTERN = re.compile(r"[./\w\s~\u4e00-\u9fa5-]+", re.ASCII)


class ControlFileTrigger(ProfilerTrigger):
    """Requests windows by rewriting `profiler_config.json` in the job's `PROF_CONFIG_PATH`."""

    _last_request: tuple[int, str, float]  # The directory descriptor, the request, and its write time.

    @property
    def _directory(self) -> Path:
        assert self.target.control_dir is not None
        return self.target.control_dir

    def get_job_environment(self) -> dict[str, str | None]:
        return {"PROF_CONFIG_PATH": str(self._directory)}

    def get_attach_time(self) -> float:
        """Return the mtime of the log directory, in which each process of a job creates a log when it attaches."""
        return safe_files.get_mtime(self._directory / "log")

    def probe_job(self) -> str:
        """Return a description of the attached job. Raises `WindowError` if none has attached."""
        with self._open_control_directory():
            logs = [name for name in safe_files.list_directory(self._directory / "log") if name.startswith("dp_")]
        if not self.get_attach_time():
            raise self._build_no_job_error()
        return f"a job has attached, and left {len(logs)} logs; whether it still runs is unknown"

    @contextmanager
    def request_window(self, steps: int, status_file: LockedStatusFile) -> Iterator[None]:
        """Lock the control directory and write a request for `steps` steps, first waiting for a second in which the job
        will notice the new mtime. Refine the cause of a timeout raised in the `with` block.
        """
        request = {
            "activities": ["NPU"],
            "prof_dir": self.target.destination,
            "start_step": -1,
            "warmup": 0,
            "active": steps,
            "analyse": False,
            "experimental_config": {"profiler_level": "Level1", "aic_metrics": "PipeUtilization"},
        }
        with self._open_control_directory() as directory:
            safe_files.lock_file(directory)
            # The job compares the mtime, in whole seconds, with the previous change and with its own start time.
            last_change_at = max(safe_files.get_mtime(self._directory / CONTROL_FILE_NAME), self.get_attach_time() + 1)
            while 0 < (wait_seconds := int(last_change_at) + 1 - self.clock.get_time()) <= 2:
                if not self.clock.sleep_for(wait_seconds):
                    raise WindowError(WindowOutcome.INTERRUPTED, "interrupted before the request was written")
            self._write_request(directory, json.dumps(request, indent=2))
            try:
                yield
            except WindowError as window_error:
                if window_error.outcome is WindowOutcome.TIMEOUT and not self.get_attach_time():
                    raise self._build_no_job_error() from None
                if window_error.outcome is WindowOutcome.TIMEOUT and last_change_at > self.clock.get_time():
                    window_error.cause += ". The file was dated ahead, and the job ignores earlier ones"
                raise

    def repeat_request(self) -> None:
        """Rewrite the request if the job attached after it was written, since a job ignores older requests."""
        directory, text, written_at = self._last_request
        if written_at <= self.get_attach_time() < self.clock.get_time() - _ATTACH_SECONDS:
            self._write_request(directory, text)

    def check_preflight(self) -> Iterator[PreflightWarning]:
        """Yield the warnings in order of decreasing certainty."""
        yield from self._check_logs()
        for path in (str(self._directory), self.target.destination):
            if not _VALID_PATH_PATTERN.fullmatch(path):
                fix = "Keep to letters, digits, spaces and . / _ - ~."
                yield PreflightWarning(f"Some releases of torch_npu refuse the path {path}.", fix)
        if safe_files.get_mtime(self._directory / CONTROL_FILE_NAME) > self.clock.get_time() + 2:
            text = f"{CONTROL_FILE_NAME} is dated ahead. A job that has read it takes no window until then."
            yield PreflightWarning(text, "Set the clocks right, and restart the job.")
        yield from preflight.check_running_job(self.target)

    def _check_logs(self) -> Iterator[PreflightWarning]:
        """Scan the job's dynamic-profile logs. Yield a warning if no process polls the control directory, and one if
        torch_npu rejected `start_step: -1`.
        """
        directory = self._directory / "log"
        logs = [directory / name for name in safe_files.list_directory(directory) if name.startswith("dp_")]
        logs = sorted(logs, key=safe_files.get_mtime)[-_MAX_SCANNED_LOGS:]
        newest = {b"created": 0.0, b"connected": 0.0}
        for log in logs:
            with suppress(ValueError):
                if match := _ATTACH_LOG_PATTERN.search(safe_files.read_bytes(log, 4096)):
                    attached_at = datetime.fromisoformat(match[1].decode()).timestamp()
                    newest[match[2]] = max(newest[match[2]], attached_at)
        has_poller = any(name.startswith("monitor_dp_") for name in safe_files.list_directory(directory))
        if newest[b"connected"] > newest[b"created"] + _START_SECONDS or (logs and not has_poller):
            yield PreflightWarning(
                "No process of the job polls this directory: it found the shared memory of another "
                "job, or of a killed one.",
                preflight.PRIVATE_SHM_FIX,
            )
        if logs and b"Start step is not valid" in safe_files.read_bytes(logs[-1]):
            yield PreflightWarning("The job's torch_npu is too old for `start_step: -1`.", preflight.UPGRADE_FIX)

    @contextmanager
    def _open_control_directory(self) -> Iterator[int]:
        """Yield a descriptor of the control directory. Raises `WindowError` if it is missing, or if the control file is
        not a regular file.
        """
        if not os.path.lexists(self._directory):
            raise self._build_no_job_error()
        with open_directory(self._directory) as directory:
            with suppress(FileNotFoundError):
                if not stat.S_ISREG(os.stat(CONTROL_FILE_NAME, dir_fd=directory, follow_symlinks=False).st_mode):
                    cause = (
                        f"{self._directory / CONTROL_FILE_NAME} is not a regular file (links are refused); remove it"
                    )
                    raise WindowError(WindowOutcome.REFUSED, cause)
            yield directory

    def _write_request(self, directory: int, text: str) -> None:
        """Replace the control file atomically, because the job would read a partial file once and never retry."""
        self._last_request = (directory, text, self.clock.get_time())
        try:
            with suppress(FileNotFoundError):
                os.unlink(_TEMPORARY_NAME, dir_fd=directory)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(_TEMPORARY_NAME, flags, dir_fd=directory), "w") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(text)
                file.flush()
                # The kernel's timestamp may lag into the previous second, and a file server's by more.
                os.utime(file.fileno(), (self.clock.get_time(),) * 2)
            os.rename(_TEMPORARY_NAME, CONTROL_FILE_NAME, src_dir_fd=directory, dst_dir_fd=directory)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._directory / CONTROL_FILE_NAME)) from None

    def _build_no_job_error(self) -> WindowError:
        cause = f"no job has attached; start it with PROF_CONFIG_PATH={self._directory}"
        return WindowError(WindowOutcome.NO_JOB, cause)
