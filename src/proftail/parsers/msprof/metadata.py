"""Parses the control files that are written when a run starts, and decides whether the run can be read."""

import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from proftail.parsers.base import HEAD_BYTES, BootInfo, Diagnostic, ReadStatus
from proftail.parsers.batch import DeviceInfo, Ints
from proftail.parsers.msprof import files
from proftail.parsers.msprof.chips import CHIPS, UNSUPPORTED_CHIPS
from proftail.parsers.msprof.chips.base import Chip
from proftail.parsers.msprof.framing import MAX_TICK
from proftail.parsers.msprof.watermarks import StreamWatermarks
from proftail.parsers.state import Stateful
from proftail.parsers.text.lines import decode_head

MAX_CONTROL_BYTES = 1 << 20
EXPORT_HINT = "export the run with msprof, and proftail reads its op_summary CSV instead"

IDENTITY_FIELDS = {
    "info.json": ("hostname", "pid", "rank_id"),
    "sample.json": ("result_dir",),  # The directory's original name.
    "start_info": ("collectionTimeBegin", "clockMonotonicRaw"),
}
_MAX_RATE_ERROR = 5e-5  # `DeviceClock.get_latest_launch` tolerates twice this error.
_LOG_LINE = re.compile(rb"^(\w+): *(-?\d{1,19})[ \r]*\n", re.MULTILINE)
_EVENT = re.compile(r"(?:0x)?([0-9a-f]{1,8})", re.IGNORECASE)


class NotReadyError(Exception):
    """A control file is missing, incomplete or corrupt. These cases are indistinguishable until the run is quiet."""

    def __init__(self, stream: str, cause: str) -> None:
        super().__init__(f"{stream} {cause}")
        self.stream = stream


class UnsupportedError(Exception):
    """The run's chip is not supported."""


@dataclass(frozen=True)
class RunSetup:
    chip: Chip
    level: int  # 0, or 1 for anything higher.
    host_mhz: float


@dataclass(frozen=True)
class DeviceClock:
    """Converts device ticks to other time bases. Differences are computed as integers, to avoid precision loss."""

    mhz: float
    anchor_tick: int
    anchor_unix_ns: int
    anchor_host_tick: int
    host_mhz: float
    anchor_monotonic_ns: int
    start_unix_ns: int  # When the collection began.
    rounds_down: bool
    # Device seconds per host second. It is not 1 where `mhz`, which the vendor's times use, is not the true rate.
    time_scale: float = 1.0

    def to_unix_ns(self, ticks: Ints) -> Ints:
        elapsed = _scale_ticks(ticks - self.anchor_tick, 1000 / self.mhz, round_down=self.rounds_down)
        return self.anchor_unix_ns + elapsed

    def get_duration_ns(self, start: Ints, end: Ints) -> Ints:
        if self.rounds_down:
            return self.to_unix_ns(end) - self.to_unix_ns(start)
        return _scale_ticks(end - start, 1000 / self.mhz)

    def host_to_unix_ns(self, host_ticks: Ints) -> Ints:
        elapsed = _scale_ticks(host_ticks - self.anchor_host_tick, 1000 / self.host_mhz * self.time_scale)
        return self.anchor_unix_ns + elapsed

    def framework_to_unix_ns(self, times: Ints) -> Ints:
        """Return Unix times for torch_npu's `times`, which are host ticks or monotonic nanoseconds.

        torch_npu records the unit only after it stops, so the interpretation closer to the anchor is used.
        """
        by_ticks = self.host_to_unix_ns(times)
        elapsed = _scale_ticks(times - self.anchor_monotonic_ns, self.time_scale)
        is_ticks = np.abs(by_ticks - self.anchor_unix_ns) <= np.abs(elapsed)
        return np.where(is_ticks, by_ticks, self.anchor_unix_ns + elapsed)

    def get_latest_launch(self, start_ticks: Ints) -> Ints:
        """Return the latest host tick at which a task that started at `start_ticks` can have been launched.

        The clocks initially differ by tens of microseconds and drift by about 30 ppm, so the tolerance is 1 ms plus 100
        ppm.
        """
        return self.to_host_ticks(start_ticks, slack_sign=1)

    def to_host_ticks(self, ticks: Ints, slack_sign: int) -> Ints:
        """Return the latest (`slack_sign` 1) or earliest (-1) host ticks that can coincide with device `ticks`."""
        elapsed = _scale_ticks(ticks - self.anchor_tick, self.host_mhz / self.mhz / self.time_scale)
        slack = round(1000 * self.host_mhz) + np.abs(elapsed) // 10_000
        host_ticks: Ints = self.anchor_host_tick + elapsed + slack_sign * slack
        return host_ticks


@dataclass(frozen=True)
class DeviceSetup:
    device: DeviceInfo
    clock: DeviceClock
    events: tuple[tuple[int, ...], tuple[int, ...]]  # Empty without per-task counters.
    counter_group: str


def _scale_ticks(values: Ints, factor: float, round_down: bool = False) -> Ints:
    """Return `values` times `factor` as integers, rounded to nearest or down, and clipped to `MAX_TICK`."""
    exact = (values * factor).clip(-float(MAX_TICK), float(MAX_TICK))
    scaled: Ints = (np.floor(exact) if round_down else np.rint(exact)).astype(np.int64)
    return scaled


def _parse_number(value: object, minimum: float, maximum: float) -> float:
    """Return `value`, which may be text, as a number. Return 0 if it is invalid or outside `minimum` to `maximum`."""
    try:
        number = float(value)  # type: ignore[arg-type]
    except TypeError, ValueError, OverflowError:
        return 0
    return number if math.isfinite(number) and minimum <= number <= maximum else 0


def _get_first_object(fields: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the first item of the list `fields[key]` if it is an object, or else an empty dict."""
    entries = fields.get(key)
    first = entries[0] if isinstance(entries, list) and entries else None
    return first if isinstance(first, dict) else {}


def sanitize_text(value: object) -> str:
    return str(value).encode(errors="replace").decode()[:256]


def _get_host_mhz(info: dict[str, Any]) -> float:
    """Return the frequency of the host's counter, or 0 if the host's timestamps are nanoseconds."""
    return _parse_number(_get_first_object(info, "CPU").get("Frequency"), 0.001, 1e5)


def _get_time_scale(info: dict[str, Any], stated_mhz: float, host_tick: int, device_tick: int) -> float:
    """Return the true rate of the device's counter divided by `stated_mhz`.

    The rate is measured only for the host's counter. On a system on chip, such as the 310B, the device reads the same
    counter, so that `host_tick` and `device_tick` are less than a second apart.
    """
    measured_mhz = 1000 * _parse_number(_get_first_object(info, "cycleToTime").get("realCpuFreq"), 1e-6, 100)
    is_shared_counter = abs(host_tick - device_tick) < measured_mhz * 1e6
    scale = measured_mhz / stated_mhz
    return scale if is_shared_counter and abs(scale - 1) > _MAX_RATE_ERROR else 1.0


def _parse_level(sample: dict[str, Any]) -> int:
    """Return the profiler level in `sample.json`, or 1 if it is not recognised."""
    level = str(sample.get("profLevel") or sample.get("prof_level"))
    match = re.fullmatch(r"l(?:evel)?([0-9])", level)
    return int(match[1]) if match else 1


def _parse_events(sample: dict[str, Any], core: str) -> tuple[int, ...]:
    """Return the event ids configured for `core`, with -1 for an invalid one. Sample-based mode has none."""
    if sample.get(f"{core}_profiling_mode") == "sample-based":
        return ()
    event_texts = str(sample.get(f"{core}_profiling_events", "")).split(",")
    matches = [_EVENT.fullmatch(event.strip()) for event in event_texts]
    return tuple(int(event[1], 16) if event else -1 for event in matches) if any(matches) else ()


def parse_json_object(content: bytes) -> dict[str, Any] | None:
    try:
        fields = json.loads(decode_head(content))
    except ValueError, RecursionError:
        return None
    return fields if isinstance(fields, dict) else None


def read_identity(stream: str, read_head: Callable[[], bytes]) -> str:
    """Return the run identity recorded in the control file `stream`, or "" if it has none or is incomplete."""
    if not (keys := IDENTITY_FIELDS.get(stream.partition("/")[2])):
        return ""
    if (fields := parse_json_object(content := read_head())) is None:
        return "long" * (len(content) >= HEAD_BYTES)
    return " ".join(sanitize_text(fields.get(key)) for key in keys)


class ControlFiles(Stateful):
    """Buffers the content of a run's control files, and parses it on demand."""

    SAVED = ("contents", "finished")

    def __init__(self, watermarks: StreamWatermarks) -> None:
        self.contents: dict[str, bytes] = {}
        self.finished: list[str] = []  # Files that have stopped growing.
        self.hostname: str | None = None  # Set even if the chip is unsupported.
        self._watermarks = watermarks

    def feed_bytes(self, stream: str, data: bytes) -> None:
        self.contents[stream] = (self.contents.get(stream, b"") + data)[:MAX_CONTROL_BYTES]

    def parse_run_setup(self, directory: str) -> RunSetup:
        """Return the run's setup from `directory`; each directory has a copy. Raises NotReadyError or
        UnsupportedError.
        """
        stream = f"{directory}/info.json"
        info = self._parse_json(stream)
        if "platform_version" not in info:
            raise NotReadyError(stream, "has no platform_version")
        self.hostname = sanitize_text(info.get("hostname", ""))
        platform = sanitize_text(info["platform_version"])
        if platform not in CHIPS:
            name = UNSUPPORTED_CHIPS.get(platform, "unknown")
            raise UnsupportedError(f"unsupported chip: {name} (platform_version {platform}); {EXPORT_HINT}")
        sample = self._parse_json(f"{directory}/sample.json")
        return RunSetup(CHIPS[platform], min(_parse_level(sample), 1), _get_host_mhz(info) or 1000)

    def parse_device_setup(self, device: int, chip: Chip) -> DeviceSetup:
        """Return the setup of `device`. Raises NotReadyError."""
        directory = f"device_{device}"
        info, sample = self._parse_json(f"{directory}/info.json"), self._parse_json(f"{directory}/sample.json")
        hardware = _get_first_object(info, "DeviceInfo")
        rank = sanitize_text(info.get("rank_id"))
        cube = _parse_events(sample, "ai_core")[: chip.counter_count]
        vector = _parse_events(sample, "aiv")[: chip.counter_count] if chip.has_separate_cores and cube else ()
        return DeviceSetup(
            DeviceInfo(
                device,
                chip.name,
                int(rank) if re.fullmatch(r"[0-9]{1,9}", rank) else None,
                sanitize_text(info.get("cannVersion", "")),
                sanitize_text(info.get("drvVersion", "")),
                cube_cores=int(_parse_number(hardware.get("ai_core_num"), 1, 1e4)),
                vector_cores=int(_parse_number(hardware.get("aiv_num"), 1, 1e4)),
                rated_mhz=round(_parse_number(hardware.get("aic_frequency"), 1, 1e5)),
                level=_parse_level(sample),
                hostname=sanitize_text(info.get("hostname", "")),
            ),
            self._parse_clock(directory, info, chip),
            (cube, vector),
            sanitize_text(sample.get("ai_core_metrics", "")) if cube else "",
        )

    def _parse_clock(self, directory: str, info: dict[str, Any], chip: Chip) -> DeviceClock:
        """Return the clock of the device `directory`, from `info` and its start files. Raises `NotReadyError` if a
        value is missing or unusable.
        """
        mhz = _parse_number(_get_first_object(info, "DeviceInfo").get("hwts_frequency"), 0.001, 1e5)
        if not mhz:
            raise NotReadyError(f"{directory}/info.json", "has no usable hwts_frequency")
        stream = f"{directory}/start_info"
        start = self._parse_json(stream)
        begin_us, begin_raw = (
            _parse_integer(stream, start, key, limit)
            for key, limit in (("collectionTimeBegin", 1 << 52), ("clockMonotonicRaw", 1 << 60))
        )
        stream = f"{directory}/host_start.log"
        host = self._parse_log(stream)
        if "cntvct_diff" not in host and stream not in self.finished:
            raise NotReadyError(stream, "is not finished")
        host_mhz = _get_host_mhz(info)
        correction = round(host.get("cntvct_diff", 0) * 1000 / (host_mhz or 1000))
        anchor_ns = _parse_integer(stream, host, "clock_monotonic_raw", 1 << 60) + correction
        if abs(correction) > 1 << 50:
            raise NotReadyError(stream, "has no usable cntvct_diff")
        # Without a usable counter the host records nanoseconds, and states either no rate or 1000 MHz.
        counter_tick = host.get("cntvct", 0)
        is_nanoseconds = not host_mhz or (host_mhz == 1000 and abs(counter_tick - anchor_ns) > anchor_ns // 4)
        host_tick = anchor_ns if is_nanoseconds else _parse_integer(stream, host, "cntvct", MAX_TICK)
        stream = f"{directory}/dev_start.log"
        device_tick = _parse_integer(stream, self._parse_log(stream), "cntvct", MAX_TICK)
        return DeviceClock(
            mhz,
            device_tick,
            begin_us * 1000 + anchor_ns - begin_raw,
            host_tick,
            host_mhz or 1000,
            anchor_ns,
            begin_us * 1000,
            chip.rounds_down,
            _get_time_scale(info, mhz, counter_tick, device_tick),
        )

    def _get_content(self, stream: str) -> bytes:
        if stream not in self.contents:
            raise NotReadyError(stream, "is missing or empty")
        return self.contents[stream]

    def _parse_json(self, stream: str) -> dict[str, Any]:
        if (fields := parse_json_object(self._get_content(stream))) is None:
            raise NotReadyError(stream, "is not a complete JSON object")
        return fields

    def _parse_log(self, stream: str) -> dict[str, int]:
        """Return the integer fields of the log `stream`. Mark an idle log as finished, so that its unterminated last
        line counts.
        """
        content = self._get_content(stream)
        if stream not in self.finished and self._watermarks.is_idle(stream):
            self.finished.append(stream)
        content += b"\n" * (stream in self.finished)
        return {key.decode(): int(value) for key, value in _LOG_LINE.findall(content)}


def _parse_integer(stream: str, fields: dict[str, Any], key: str, limit: int) -> int:
    """Return `fields[key]` as an integer from 0 to `limit`. Raises `NotReadyError` for `stream` otherwise."""
    text = str(fields.get(key))
    if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) > limit:
        raise NotReadyError(stream, f"has no usable {key}")
    return int(text)


class RunInitializer:
    """Retries parsing the control files until the run and its devices are initialised or rejected."""

    def __init__(self, control: ControlFiles) -> None:
        self.setup: RunSetup | None = None
        self.fatal_error: Diagnostic | None = None
        self._control = control
        self._errors: list[NotReadyError] = []

    def try_initialize_run(self, read_status: ReadStatus) -> None:
        """Set `setup` or `fatal_error`, if the control files are ready."""
        self._errors = []
        if read_status.quiet and files.has_only_old_format(read_status.unread_bytes):
            message = "unsupported host format from before 2023 (Framework.*, runtime.*)"
            self.fatal_error = Diagnostic("unsupported_format", f"{message}; {EXPORT_HINT}")
        for directory in () if self.setup or self.fatal_error else files.get_directories(read_status.unread_bytes):
            try:
                self.setup = self._control.parse_run_setup(directory)
                self._errors = []
                break
            except NotReadyError as error:
                self._errors.append(error)
            except UnsupportedError as error:
                self.fatal_error = Diagnostic("unsupported_chip", str(error), f"{directory}/info.json")

    def try_initialize_device(self, device_id: int) -> DeviceSetup | None:
        """Return the setup of `device_id`, or record the error and return None if its control files are not ready."""
        assert self.setup
        try:
            return self._control.parse_device_setup(device_id, self.setup.chip)
        except NotReadyError as error:
            self._errors.append(error)
            return None

    def get_diagnostics(self, read_status: ReadStatus) -> list[Diagnostic]:
        """Return diagnostics for unusable control files. Directories without data files may belong to another
        program.
        """
        if not self._errors:
            return []
        data_streams = [stream for stream in read_status.unread_bytes if not files.is_control(stream)]
        data_directories = files.get_directories(data_streams)
        return [
            Diagnostic("bad_control_file", f"{error}, so its records cannot be read", error.stream)
            for error in self._errors
            if (error.stream.partition("/")[0] in data_directories if self.setup else data_directories)
        ]


def read_boot(control_files: Mapping[str, bytes]) -> BootInfo | None:
    """Return the boot time from the first directory whose `info.json` and `start_info` record it, or None."""
    for stream in sorted(control_files):
        directory, _, name = stream.partition("/")
        if name == "info.json":
            info = parse_json_object(control_files[stream]) or {}
            start_info = parse_json_object(control_files.get(f"{directory}/start_info", b"")) or {}
            with suppress(KeyError, ValueError):
                uptime_seconds = float(str(info["upTime"]).partition(" ")[0])  # A copy of /proc/uptime.
                started_at = float(str(start_info["collectionTimeBegin"])) / 1e6
                return BootInfo(started_at - uptime_seconds, started_at)
    return None
