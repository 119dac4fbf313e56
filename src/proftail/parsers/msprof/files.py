"""Names the streams of a raw run, and maps its files to them.

An `unaging` stream holds the records that a graph reports only once.
"""

import re
from collections.abc import Callable, Collection, Iterable
from functools import lru_cache
from pathlib import PurePath

from proftail.parsers.base import FileMatch
from proftail.parsers.sessions import get_session_names

API = "host/aging.api_event.data"
TASKS = "host/aging.compact.task_track"
NODES = "host/aging.compact.node_basic_info"
TENSORS = "host/aging.additional.tensor_info"
CONTEXTS = "host/aging.additional.context_id_info"
COLLECTIVE_OPS = "host/aging.compact.hccl_op_info"
COLLECTIVE_TASKS = "host/aging.additional.hccl_info"
PADDED_GRAPH_OPS = "host/aging.additional.capture_op_info"
VARIABLE_GRAPH_OPS = "host/aging.variable.capture_op_info"
GRAPH_STREAMS = "host/aging.compact.capture_stream_info"
ID_ENCODING = "host/aging.compact.expand_stream_spec"
COMMUNICATORS = "host/aging.additional.mc2_comm_info"
MSTX = "host/aging.additional.msproftx"
GRAPH_TASKS = "host/unaging.compact.task_track"
NAMES = "host/unaging.additional.hash_dic"
TYPES = "host/unaging.additional.type_info_dic"

# The runtime writes each task to both versions of its stream. Each name maps to that of the other version.
V1_TASK_STREAMS = {TASKS: f"{TASKS}_v2", GRAPH_TASKS: f"{GRAPH_TASKS}_v2"}
TASK_STREAM_ALIASES = V1_TASK_STREAMS | {v2_name: v1_name for v1_name, v2_name in V1_TASK_STREAMS.items()}


def to_aging_stream(stream: str) -> str:
    return stream.replace("/unaging.", "/aging.", 1)


def to_unaging_stream(stream: str) -> str:
    return stream.replace("/aging.", "/unaging.", 1)


HOST = "host"
_OLD_FORMAT = "host/old_format"
MAX_DEVICES = 256
_FRAMEWORK = "framework"  # The prefix of the streams that torch_npu writes next to the run.
OP_RANGES, OP_MARKS = f"{_FRAMEWORK}/torch.op_range", f"{_FRAMEWORK}/torch.op_mark"
KERNEL_DETAILS = f"{_FRAMEWORK}/kernel_details.csv"

_DIRECTORY = re.compile(r"host|device_(?:0|[1-9]\d{0,2})", re.ASCII)
_CONTROL = re.compile(r"(info\.json|sample\.json|start_info|end_info|host_start\.log|dev_start\.log)(?:\.\d+)?")
_SLICE = re.compile(r"(.+)\.slice_(\d{1,9})")
_UNMARKED_SLICE = re.compile(r"((?:aicore|ts_track)\.data\.\w+\.\d+)\.(\d{1,9})")
_OLD_HOST_FILE = re.compile(r"(?:Framework|runtime|AclModule)\.")
_FRAMEWORK_FILE = re.compile(
    r"profiler_(?:info(?:_\d{1,9})?|metadata)\.json|FRAMEWORK/torch\.op_(?:range|mark)"
    r"|ASCEND_PROFILER_OUTPUT/kernel_details\.csv"
)
_DEVICE_STREAM = re.compile(r"(\w+)\.(?:data|log)\.")


def match_raw_file(path: PurePath) -> FileMatch | None:
    """Match a raw file to a stream such as `host/aging.api_event.data`, `device_0/stars_soc` or `host/info.json`.

    A run is detected by its directory layout, because users rename the directory itself.
    """
    if path.parent.name == "data":
        directory = path.parent.parent
        match = _SLICE.fullmatch(path.name) or _UNMARKED_SLICE.fullmatch(path.name)
    else:
        directory = path.parent
        match = _CONTROL.fullmatch(path.name)
    if not match or not _DIRECTORY.fullmatch(directory.name):
        return None
    name, part = match[1], int(match[2]) if match.lastindex == 2 else 0
    stream = f"{directory.name}/{name}"
    if directory.name == HOST and _OLD_HOST_FILE.match(name):
        stream = f"{_OLD_FORMAT}.{name}"
    elif directory.name != HOST and (stream_match := _DEVICE_STREAM.match(name)):
        stream = f"{directory.name}/{stream_match[1]}"
    return FileMatch(directory.parent, stream, part, get_session_names(directory.parent))


def match_framework_file(path: PurePath, read_head: Callable[[], bytes]) -> FileMatch | None:
    """Match a file that torch_npu writes next to the run. An export matches only if it has step numbers."""
    if not path.name.startswith(("profiler_", "torch.op_", "kernel_details")):
        return None
    # The directory is identified by its layout, because users rename it.
    directory = path.parent if path.name.startswith("profiler_") else path.parent.parent
    if not _FRAMEWORK_FILE.fullmatch(path.relative_to(directory).as_posix()):
        return None
    stream = f"{_FRAMEWORK}/{path.name}"
    if stream == KERNEL_DETAILS and b"Step Id" not in read_head().partition(b"\n")[0]:
        return None
    return FileMatch(directory / "PROF_*", stream, sessions=get_session_names(directory))


def is_framework_stream(stream: str) -> bool:
    return stream.startswith(_FRAMEWORK)


@lru_cache(maxsize=4096)  # Called for every stream in every read cycle.
def is_control(stream: str) -> bool:
    return bool(_CONTROL.fullmatch(stream.partition("/")[2]))


def get_directories(streams: Iterable[str]) -> list[str]:
    """Return the sorted top-level directories of the `streams` paths, except the framework's."""
    return sorted({stream.partition("/")[0] for stream in streams} - {_FRAMEWORK})


def has_only_old_format(streams: Collection[str]) -> bool:
    return TASKS not in streams and any(stream.startswith(_OLD_FORMAT) for stream in streams)


@lru_cache(maxsize=4096)
def get_device_id(stream: str) -> int | None:
    """Return the device id of `stream`, or None for a host or framework stream."""
    directory = stream.partition("/")[0]
    return None if directory in (HOST, _FRAMEWORK) else int(directory.removeprefix("device_"))
