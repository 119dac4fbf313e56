"""Determines the tick rate of a timing file, which the file does not state."""

from typing import Any, NamedTuple

import numpy as np

from proftail.parsers.base import ParserOptions, ParserOutput, ReadStatus
from proftail.parsers.benchmark_result import microseconds_to_seconds
from proftail.parsers.benchmarks.pypto.fields import VALUE_ERRORS, JsonFile, build_task_key
from proftail.parsers.benchmarks.pypto.timing import DEVICE_RATES, END, KEY, START, Launch
from proftail.parsers.state import Stateful

_SIMULATOR_RATE = 1800
PROVISIONAL_ORIGINS = ("core_indexes", "unknown")  # A swim-lane or machine trace overrides these.
_EVENT_PATH, _FREQUENCY_PATH = ".traceEvents[]", "[].freq"
_SAMPLE_EVENT_COUNT = 256
_PLACEHOLDER_DURATION = 1  # The swim-lane's duration for a task that has no timing.


class TickRate(NamedTuple):
    ticks_per_us: float | None
    origin: str  # setting, swimlane, machine_trace, records, simulator, core_indexes or unknown.

    def to_seconds(self, ticks: float) -> float | None:
        """Return `ticks` in seconds, or None if the rate is unknown."""
        return microseconds_to_seconds(ticks / self.ticks_per_us) if self.ticks_per_us else None


class Swimlane(JsonFile):
    """The durations of the first tasks in `merged_swimlane.json`, which are in microseconds."""

    SAVED = ("json", "durations")
    PATHS = (_EVENT_PATH,)

    def reset_state(self) -> None:
        super().reset_state()
        self.durations: dict[int, float] = {}

    def parse_available(self, output: ParserOutput, progress: ReadStatus) -> None:
        """Collect task durations from the bytes fed so far, and stop after `_SAMPLE_EVENT_COUNT`."""
        for path, event in self.json.read_values(output, progress):
            if path == _EVENT_PATH and len(self.durations) < _SAMPLE_EVENT_COUNT:
                self.durations.update(_parse_event_duration(event))
        if len(self.durations) >= _SAMPLE_EVENT_COUNT:
            self.json.skip_remainder()

    def infer_rate(self, launch: Launch) -> int | None:
        """Return the device rate within a factor of 1.5 of the observed one, or None.

        The tolerance lets the previous launch's swim-lane match too. A manually generated one may be in ticks, which
        matches no rate.
        """
        tasks = launch["tasks"]
        tasks = tasks[np.isin(tasks[:, KEY], np.array(list(self.durations), np.uint64))]
        if not len(tasks):
            return None
        durations = [self.durations[key] for key in tasks[:, KEY].tolist()]
        observed_rate = np.median((tasks[:, END] - tasks[:, START]) / durations)
        return next((rate for rate in DEVICE_RATES if rate / 1.5 < observed_rate < rate * 1.5), None)


class MachineTrace(JsonFile):
    """Reads the tick rate from `machine_trace_perf_data_<n>.json`."""

    SAVED = ("json", "rate")
    PATHS = (_FREQUENCY_PATH,)
    rate: int | None = None

    def parse_available(self, output: ParserOutput, progress: ReadStatus) -> None:
        """Take `rate` from the buffered frequency field, and skip the rest of the file once it is known."""
        for path, value in self.json.read_values(output, progress):
            if path == _FREQUENCY_PATH and value in DEVICE_RATES:
                self.rate = int(value)
        if self.rate:
            self.json.skip_remainder()


class TickRateDetector(Stateful):
    """Selects a launch's tick rate from the setting and the files that imply one."""

    SAVED = ("swimlane", "machine_trace", "swimlane_rate")

    def __init__(self, options: ParserOptions, swimlane: str, machine_trace: str) -> None:
        """`swimlane` and `machine_trace` are the stream names of the two files."""
        self._setting = options.pypto_ticks_per_us
        self.swimlane = Swimlane(options, swimlane)
        self.machine_trace = MachineTrace(options, machine_trace)
        self.swimlane_rate: int | None = None  # Cached, because a directory has only one device.

    def detect_rate(self, launch: Launch) -> TickRate:
        """Return the tick rate of `launch` and its origin, from the first available of: the simulator, the setting, the
        swim lane, the machine trace and the core indexes.
        """
        if launch["simulated"]:
            return TickRate(_SIMULATOR_RATE, "simulator")
        if self._setting:
            return TickRate(self._setting, "setting")
        self.swimlane_rate = self.swimlane_rate or self.swimlane.infer_rate(launch)
        if self.swimlane_rate:
            return TickRate(self.swimlane_rate, "swimlane")
        if self.machine_trace.rate:
            return TickRate(self.machine_trace.rate, "machine_trace")
        return TickRate(launch["implied_rate"], "core_indexes" if launch["implied_rate"] else "unknown")


def _parse_event_duration(event: Any) -> dict[int, float]:
    """Return `{task key: duration}` for a timed task, and an empty dict for any other event."""
    try:
        key, duration = (build_task_key(event["args"].get("seqNo", 0), event["args"]["taskId"]), event["dur"])
        is_timed = 1e-6 < duration < 2**53 and duration != _PLACEHOLDER_DURATION
    except VALUE_ERRORS:
        return {}
    return {key: float(duration)} if is_timed else {}
