"""Detects a run's missing data, from its streams and the references between their records."""

from collections.abc import Collection, Iterator, Mapping

from proftail.parsers.msprof import files
from proftail.parsers.msprof.device.reader import DeviceReader
from proftail.parsers.msprof.files import API, GRAPH_TASKS, NODES, TASKS, TYPES
from proftail.parsers.msprof.framing import RecordFramer
from proftail.parsers.msprof.host.completeness import GRAPH_OPS
from proftail.parsers.msprof.run_context import RunContext
from proftail.parsers.msprof.watermarks import DICTIONARY_STREAMS, StreamWatermarks

_ANY_DEVICE_LOG = "device_*/"
_INITIAL_FILES = (f"{files.HOST}/info.json", f"{files.HOST}/sample.json")


def find_missing_data(
    watermarks: StreamWatermarks, devices: Collection[DeviceReader], framers: Mapping[str, RecordFramer]
) -> dict[str, str]:
    """Return a message for each incomplete stream or directory, by its name."""
    streams = watermarks.read_status.unread_bytes
    if all(files.is_control(stream) or files.is_framework_stream(stream) for stream in streams):
        return {}
    # The profiler finishes all directories together, but a copy delivers them one at a time.
    directories = {files.HOST, *files.get_directories(streams)}
    unfinished_directories = [name for name in directories if f"{name}/end_info" not in streams]
    if 0 < len(unfinished_directories) < len(directories):
        return {
            name: f"{name}/end_info is missing, but other directories have theirs" for name in unfinished_directories
        }
    # A stream with unread bytes may hold the records that were absent at the last drain.
    absent = {
        *filter(watermarks.is_drained, watermarks.incomplete_streams),
        *_find_incomplete_streams(watermarks, devices),
    }
    # A graph's operators are written at its first replay, and nothing else shows where they end.
    absent.update(s for s in GRAPH_OPS if s in framers and framers[s].carry and watermarks.is_drained(s))
    messages = {stream: _describe_absent_stream(stream, stream in streams) for stream in absent}
    if TASKS in streams and not watermarks.has_ended:
        messages |= {name: f"{name} is missing" for name in _INITIAL_FILES if name not in streams}
    return messages


def get_unflushed_streams(watermarks: StreamWatermarks) -> set[str]:
    """Return the streams that a killed job may lack: it has no dictionaries in its first second, or on old releases."""
    return set() if watermarks.read_status.unread_bytes.keys() & DICTIONARY_STREAMS else DICTIONARY_STREAMS


def _describe_absent_stream(stream: str, exists: bool) -> str:
    """Return a message that `stream` is truncated if it `exists`, or else that it is missing."""
    directory, _, name = stream.partition("/")
    pattern = f"{directory}/data/{name}*"
    if exists:
        return f"{pattern} lacks records that other files refer to: its last slices are truncated or missing"
    if directory != files.HOST:
        return f"it has no device task records: task timing was off, or {pattern} is missing"
    return f"{pattern} is missing, but other files refer to its records"


def _find_incomplete_streams(watermarks: StreamWatermarks, devices: Collection[DeviceReader]) -> Iterator[str]:
    """Yield the streams that the other streams show to be missing or truncated."""
    streams, logs = watermarks.read_status.unread_bytes, [device.log_stream for device in devices]
    # A node is recorded when its launch ends, so the launch's record follows immediately.
    launched = watermarks.latest_ticks.get(API, 0) + watermarks.disorder_ticks
    if watermarks.latest_ticks.get(NODES, 0) > launched and watermarks.is_drained(API):
        yield API
    yield from (device.log_stream for device in devices if device.is_log_incomplete)
    if any(log in streams for log in logs):
        if TASKS not in streams and GRAPH_TASKS not in streams:
            yield TASKS
        if watermarks.has_ended and TYPES not in streams:
            yield TYPES
    elif watermarks.has_ended and TASKS in streams:
        yield min(logs, default=_ANY_DEVICE_LOG)


def get_empty_reason(context: RunContext, devices: Collection[DeviceReader]) -> str:
    """Return why the run has no kernels, as a clause for the user."""
    if not any(context.watermarks.consumed_bytes.get(device.log_stream) for device in devices):
        if context.watermarks.has_ended:
            return "it has no device task records: task timing was off, or nothing ran"
        return (
            "it has no device task records and no end_info: the job is still running, or was "
            "killed, and a device writes its records only every 2 MiB and at stop"
        )
    if len(context.descriptions.table) > 1:
        return "kernels were launched, but none finished while the profiler ran"
    if not context.watermarks.consumed_bytes.get(TASKS):
        return "it has no host task records, so no device task can be named"
    return "no kernel ran: the device executed only control tasks"
