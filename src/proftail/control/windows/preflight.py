"""Preflight checks for the failure modes of torch_npu's trigger that are visible from outside the job.

Its shared memory segment is named by the hour, not by the job, and only the process that creates it polls.
"""

import fcntl
import os
import re
import shutil
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from proftail.common.files import open_regular
from proftail.control.windows.target import Target
from proftail.control.windows.trigger import PreflightWarning

SEGMENT_PREFIX = "DynamicProfileNpuShm"
PRIVATE_SHM_FIX = "Give each job its own /dev/shm, emptied before each start, and restart it."
UPGRADE_FIX = "Upgrade it to 2.7.1, 2.6.0.post3, 2.1.0.post17 or later, or profile from the job's code."
VLLM_STEP_OPTION = """--additional-config '{"msmonitor_use_daemon":true}'"""
NO_STEPS_HINT = (
    f"vLLM-Ascend counts steps only with {VLLM_STEP_OPTION}, and a job's second optimizer only once it has taken "
    "more steps than the first"
)
# The first post releases of the 7.2.0 line, which added `start_step: -1`.
_MIN_POST_RELEASES = {(2, 1, 0): 17, (2, 6, 0): 3}

Environment = Mapping[str, str]


def check_running_job(target: Target) -> Iterator[PreflightWarning]:
    """Yield the warnings about the shared memory and environment of the running job of `target`."""
    for segment, processes in _map_segment_processes(target.shm_dir).items():
        target_processes = [
            process_environment for process_environment in processes if _is_target_process(process_environment, target)
        ]
        if target_processes and (other_process := _describe_other_job_process(processes, target)):
            text = f"The job shares {segment} with another ({other_process}), and both obey the first."
            yield PreflightWarning(
                f"{text} Their kernels would land in one directory.", PRIVATE_SHM_FIX, is_blocking=True
            )
        if not processes and _is_current_hour_segment(segment):
            yield _build_stale_segment_warning(segment)
        if target_processes:
            yield from _check_environment(target_processes[0])


def check_new_job(target: Target, command: Sequence[str], environment: Environment) -> Iterator[PreflightWarning]:
    """Yield the warnings about starting `command` with `environment` as the job of `target`."""
    for segment, processes in _map_segment_processes(target.shm_dir).items():
        if _is_current_hour_segment(segment) and not processes:
            yield _build_stale_segment_warning(segment)
        elif _is_current_hour_segment(segment) and (other_process := _describe_other_job_process(processes, target)):
            text = f"Another job ({other_process}) made {segment}, so this one would obey its windows."
            yield PreflightWarning(text, PRIVATE_SHM_FIX, is_blocking=True)
    yield from _check_environment(environment)
    is_vllm = any(
        os.path.basename(argument) == "vllm" or argument.startswith("vllm.entrypoints") for argument in command[:3]
    )
    if is_vllm and not any(re.search("msmonitor[_-]use[_-]daemon", argument) for argument in command):
        yield PreflightWarning("vLLM-Ascend does not step the profiler by default.", f"Add {VLLM_STEP_OPTION}.")
    if program := shutil.which(command[0], path=environment.get("PATH")):
        for dist_info in Path(program).parent.parent.glob("lib*/python*/*/torch_npu-*.dist-info"):
            yield from check_version(dist_info.stem.partition("-")[2])


def remove_stale_segments(shm_dir: Path) -> list[Path]:
    """Remove the segments in `shm_dir` that no process has open, and return their paths.

    A killed job leaves its segment, and a job that attaches to it takes no windows. The kernel grants a read lease
    only if no process in any container has the file open for writing, and only to its owner or with CAP_LEASE.
    """
    removed_paths = []
    for path in shm_dir.glob(SEGMENT_PREFIX + "[0-9]" * 10):
        with suppress(OSError), open(open_regular(str(path), follow_links=False), "rb") as file:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # A broken lease would otherwise send a fatal SIGIO.
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            path.unlink()
            removed_paths.append(path)
    return removed_paths


def check_version(version: str) -> Iterator[PreflightWarning]:
    """Yield a warning if torch_npu `version` does not support `start_step: -1`."""
    if match := re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})(?:\.post(\d{1,9}))?", version):
        *release, post = (int(number or 0) for number in match.groups())
        first_post = _MIN_POST_RELEASES.get((release[0], release[1], release[2]))
        if release < [2, 7, 1] and (first_post is None or post < first_post):
            yield PreflightWarning(f"torch_npu {match[0]} is too old for `start_step: -1`.", UPGRADE_FIX)


def _check_environment(environment: Environment) -> Iterator[PreflightWarning]:
    """Yield a warning for each variable in the job's `environment` that disables torch_npu's profiler."""
    for name in ("PROFILING_MODE", "PROFILER_SAMPLECONFIG"):
        if environment.get(name):
            text = f"The job has {name} set, which switches torch_npu's profiler off."
            yield PreflightWarning(text, "Start it without.")


def _build_stale_segment_warning(segment: Path) -> PreflightWarning:
    return PreflightWarning(
        f"No process seen from here uses {segment}. If a killed job left it, a job that starts "
        "in the same hour opens no window.",
        "Then remove it, and restart the job.",
    )


def _is_current_hour_segment(segment: Path) -> bool:
    return segment.name == SEGMENT_PREFIX + time.strftime("%Y%m%d%H")


def _is_target_process(process_environment: Environment, target: Target) -> bool:
    """Return whether the process with `process_environment` belongs to the job of `target`."""
    path = process_environment.get("PROF_CONFIG_PATH")
    if not (path and target.control_dir):
        return not (path or target.control_dir)
    with suppress(OSError):  # The job may have other mounts, and another working directory.
        base = f"/proc/{process_environment['=pid']}/{'root' if path.startswith('/') else 'cwd/'}"
        return os.path.samefile(base + path, target.control_dir)
    return False


def _describe_other_job_process(processes: list[Environment], target: Target) -> str:
    """Return "process PID" for one of `processes` that belongs to another job, or "". A process with neither variable
    sets its control directory in code, so it may belong to `target`.
    """
    foreign = (
        process_environment
        for process_environment in processes
        if not _is_target_process(process_environment, target)
        and (process_environment.get("PROF_CONFIG_PATH") or process_environment.get("MSMONITOR_USE_DAEMON"))
    )
    return next((f"process {process_environment['=pid']}" for process_environment in foreign), "")


def _map_segment_processes(shm_dir: Path) -> dict[Path, list[Environment]]:
    """Return, for each segment in `shm_dir`, the environments of the processes that have it open. The key `=pid` holds
    the PID.
    """
    segments: dict[Path, list[Environment]] = {path: [] for path in shm_dir.glob(f"{SEGMENT_PREFIX}*")}
    for pid in filter(str.isdecimal, os.listdir("/proc") if segments else ()):
        with suppress(OSError):
            for segment in _find_open_segments(pid, shm_dir) & segments.keys():
                segments[segment].append({**read_environment(pid), "=pid": pid})
    return segments


def _find_open_segments(pid: str, shm_dir: Path) -> set[Path]:
    """Return the shared memory segments in `shm_dir` that process `pid` has open."""
    opened = set()
    for descriptor in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError):
            name = os.path.basename(os.readlink(link := f"/proc/{pid}/fd/{descriptor}"))
            if name.startswith(SEGMENT_PREFIX) and os.path.samefile(link, shm_dir / name):
                opened.add(shm_dir / name)
    return opened


def read_environment(pid: str) -> dict[str, str]:
    """Return the initial environment of process `pid`."""
    entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (e.partition("=") for e in entries) if name}
