"""A run's directory name, its clocks, and the metadata files that describe them."""

import json
import random
import re
import string
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from proftail.simulator.collectives import GROUP, ProcessGroup
from proftail.simulator.counters import CORE_MHZ, CUBE_EVENTS, VECTOR_EVENTS
from proftail.simulator.job import Job
from proftail.simulator.model import TICK_NS
from proftail.simulator.ops import CUBE_CORES, VECTOR_CORES
from proftail.simulator.slices import write_with_done_marker

HOST_TICK_NS = 10
_SKEW_NS, _DRIFT_PPM = 50_000, 30
# The clock values at the job's start.
HOST_ORIGIN = 900_000_000_000
_MONOTONIC_ORIGIN_NS = 8_000_000_000_000


def to_device_ticks(device: int, nanoseconds: NDArray[np.int64]) -> NDArray[np.int64]:
    """Convert nanoseconds since the job's start to ticks of the clock of `device`."""
    return _get_device_origin(device) + nanoseconds // TICK_NS


def to_host_ticks(job: Job, nanoseconds: NDArray[np.int64]) -> NDArray[np.int64]:
    """Convert nanoseconds since the job's start to host ticks.

    Unless the job is tidy, the host clock has a positive offset and drift, or negative ones for an odd seed.
    """
    error = _SKEW_NS + nanoseconds * _DRIFT_PPM // 10**6
    sign = 0 if job.tidy else (-1) ** job.seed
    ticks: NDArray[np.int64] = HOST_ORIGIN + (nanoseconds + int(sign) * error) // HOST_TICK_NS
    return ticks


def _get_device_origin(device: int) -> int:
    return 400_000_000_000 + device * 7_777_777_777


@dataclass(frozen=True)
class ProfiledProcess:
    """One profiled process of a job. `rank` is -1 if it drives all the devices."""

    job: Job
    rank: int
    first_global_rank: int = 0  # Of its host, in a multi-host job.
    cluster_groups: tuple[ProcessGroup, ...] = ()

    @property
    def global_rank(self) -> int:
        return self.first_global_rank + self.rank

    @property
    def process_groups(self) -> tuple[ProcessGroup, ...]:
        return self.cluster_groups or (ProcessGroup(GROUP, "tp", tuple(range(self.job.devices))),)

    @property
    def devices(self) -> range:
        return range(self.job.devices) if self.rank < 0 else range(self.rank, self.rank + 1)

    @property
    def pid(self) -> int:
        return 20_000 + self.job.seed % 10_000 * 100 + self.rank

    def get_run_path(self, root: Path) -> Path:
        """Return the run directory under `root`, named as msprof does or, for a rank, as torch_npu does."""
        timestamp = format_file_timestamp(self.job.start_ns)
        rng = random.Random(f"{self.job.hostname} {self.job.seed} {self.rank}")
        letters = "".join(rng.choices(string.ascii_uppercase[:18], k=8))
        if self.rank >= 0:
            root /= f"rank{self.global_rank}_{self.pid}_{timestamp}_ascend_pt"
        return root / f"PROF_000001_{timestamp}_{self.pid:08}{letters}"

    def write_start_files(self, run: Path) -> None:
        """Create the host and device directories under `run`, with their start-time control files and `.done`
        markers.
        """
        clock = f"clock_monotonic_raw: {_MONOTONIC_ORIGIN_NS}\n"
        for device in (None, *self.devices):
            directory, suffix = _get_directory_and_suffix(run, device)
            directory.mkdir(parents=True)
            title = "Host" if device is None else f"Device{device}"
            files = {
                "sample.json": _format_compact_json(self._build_sample_config(device)),
                f"info.json{suffix}": _format_compact_json(self._build_info(device)),
                f"host_start.log{suffix}": (f"[{title}]\n{clock}cntvct: {HOST_ORIGIN}\ncntvct_diff: 0\n"),
                f"start_info{suffix}": self._format_time_info("Begin", 0),
            }
            if device is not None:
                files[f"dev_start.log{suffix}"] = f"{clock}cntvct: {_get_device_origin(device)}\n"
            for name, text in files.items():
                write_with_done_marker(directory / name, text.encode())

    def write_end_files(self, run: Path, elapsed_ns: int) -> None:
        for device in (*self.devices, None):
            directory, suffix = _get_directory_and_suffix(run, device)
            write_with_done_marker(directory / f"end_info{suffix}", self._format_time_info("End", elapsed_ns).encode())

    def write_framework_files(self, run: Path, elapsed_ns: int) -> None:
        """Write the metadata files that torch_npu adds beside a rank's run when profiling stops."""
        if self.rank < 0 or not (self.job.cann_version or self.job.step_marks):
            return
        info = {
            "start_info": {
                "syscnt_enable": True,
                "freq": 1000 // HOST_TICK_NS,
                "start_cnt": HOST_ORIGIN,
                "start_monotonic": _MONOTONIC_ORIGIN_NS,
            },
            "end_info": {
                "collectionTimeEnd": self.job.start_ns + elapsed_ns,
                "MonotonicTimeEnd": _MONOTONIC_ORIGIN_NS + elapsed_ns,
            },
            "rank_id": self.global_rank,
            "torch_npu_version": "2.7.1",
            "cann_version": self.job.cann_version or "not known",
        }
        group_infos = {
            name: {"group_name": role, "group_rank": ranks.index(self.global_rank), "global_ranks": ranks}
            for name, role, ranks in self.process_groups
        }
        metadata = {"parallel_group_info": group_infos}
        (run.parent / f"profiler_info_{self.global_rank}.json").write_text(json.dumps(info, indent=4))
        (run.parent / "profiler_metadata.json").write_text(json.dumps(metadata))

    def _format_time_info(self, edge: str, elapsed_ns: int) -> str:
        """Return the JSON of `start_info` or `end_info`; `edge` is "Begin" or "End"."""
        microseconds = -(-elapsed_ns // 1000)
        unix_ns = self.job.start_ns + microseconds * 1000
        fields = {f"collection{a}{b}": "" for a in ("Date", "Time") for b in ("Begin", "End")}
        fields["clockMonotonicRaw"] = str(_MONOTONIC_ORIGIN_NS + microseconds * 1000)
        fields[f"collectionDate{edge}"] = f"{_to_datetime(unix_ns):%Y-%m-%d %H:%M:%S.%f}"
        fields[f"collectionTime{edge}"] = str(unix_ns // 1000)
        return _format_compact_json(fields)

    def _build_info(self, device: int | None) -> dict[str, object]:
        """Return the content of `info.json` for `device`, or for the host if it is None."""
        chip = {
            "id": device,
            "ai_core_num": CUBE_CORES,
            "aiv_num": VECTOR_CORES,
            "ai_cpu_core_num": 6,
            "aic_frequency": str(CORE_MHZ),
            "aiv_frequency": str(CORE_MHZ),
            "hwts_frequency": str(1000 // TICK_NS),
        }
        version = self.job.cann_version
        has_version = [int(n) for n in re.findall(r"\d+", version)] >= [9, 1]
        return {
            **({"cannVersion": version} if has_version else {}),
            "CPU": [{"Frequency": f"{1000 / HOST_TICK_NS:f}", "Id": 0, "Name": "simulated"}],
            "DeviceInfo": [] if device is None else [chip],
            "OS": "Linux",
            "devices": "" if device is None else str(device),
            "drvVersion": self.job.driver_version,
            "hostname": self.job.hostname,
            "jobInfo": "NA",
            "pid": str(self.pid),
            "pid_name": "simulated",
            "platform_version": "5",
            "rank_id": self.global_rank,
            "version": "1.0",
        }

    def _build_sample_config(self, device: int | None) -> dict[str, object]:
        """Return the content of `sample.json` for `device`, or for the host if it is None."""
        fields: dict[str, object] = {
            "devices": "64" if device is None else str(device),  # The profiler's id for the host.
            "llc_profiling": "read",
            "profLevel": f"l{self.job.level}",
            "stars_acsq_task": "on",
        }
        has_counters = self.job.counters
        for core, group, events in (
            ("ai_core", "PipeUtilizationExct", CUBE_EVENTS),
            ("aiv", "PipeUtilization", VECTOR_EVENTS),
        ):
            fields[f"{core}_profiling"] = "on" if has_counters else "off"
            fields[f"{core}_profiling_mode"] = "task-based"
            fields[f"{core}_metrics"] = group if has_counters else ""
            fields[f"{core}_profiling_events"] = events if has_counters else ""
        return fields


def format_file_timestamp(unix_ns: int) -> str:
    """Format `unix_ns` as profilers do in file names, to the millisecond. The host's time zone is UTC."""
    return f"{_to_datetime(unix_ns):%Y%m%d%H%M%S%f}"[:-3]


def _to_datetime(unix_ns: int) -> datetime:
    return datetime(1970, 1, 1) + timedelta(microseconds=unix_ns // 1000)


def _get_directory_and_suffix(run: Path, device: int | None) -> tuple[Path, str]:
    """Return the directory and file name suffix of `device`, or of the host for None."""
    return (run / "host", "") if device is None else (run / f"device_{device}", f".{device}")


def _format_compact_json(fields: object) -> str:
    return json.dumps(fields, separators=(",", ":"), sort_keys=True)
