"""Encodes torch_npu's `ProfilerStep#N` ranges, as framework records or as mstx ranges."""

import struct

import numpy as np

from proftail.parsers.msprof import layouts
from proftail.parsers.msprof.layouts import RecordLayout
from proftail.simulator.host_calls import get_thread_id
from proftail.simulator.metadata_files import ProfiledProcess, to_device_ticks, to_host_ticks
from proftail.simulator.model import MAIN_STREAM
from proftail.simulator.records import build_records
from proftail.simulator.truth import ExpectedStep

_MSTX = RecordLayout(
    256,
    "magic:H@0 level:H@2 data_len:I@12 info:H@24 pid:I@36 thread:I@40 event:I@48 start:Q@64 end:Q@72 mark:Q@80",
    layouts.HOST_MAGIC,
)
_MSTX_TEXT_OFFSET, _MSTX_LEVEL, _RANGE = 100, 20500, 2
_STEP_TAG, _RANGE_MARK = 10, 12
_OP_RANGE, _NAME_FIELD = 1, 2


def _format_step_name(step: ExpectedStep) -> bytes:
    return f"ProfilerStep#{step.number}".encode()


def _get_host_range(process: ProfiledProcess, step: ExpectedStep) -> list[int]:
    ticks: list[int] = to_host_ticks(process.job, np.array([step.start, step.end])).tolist()
    return ticks


def encode_framework_range(process: ProfiledProcess, device: int, step: ExpectedStep) -> bytes:
    """Return the `FRAMEWORK/torch.op_range` record of `step`."""
    thread = get_thread_id(device)
    times = _get_host_range(process, step)
    body = struct.pack("<3q4QB?", *times, -1, process.pid, thread, thread, 0, 7, False)
    body += struct.pack("<HI", _NAME_FIELD, len(_format_step_name(step))) + _format_step_name(step)
    return struct.pack("<HI", _OP_RANGE, len(body)) + body


def encode_mstx_range(process: ProfiledProcess, device: int, step: ExpectedStep) -> tuple[bytes, bytes]:
    """Return the host's record of `step`, and the two records that the device adds to `ts_track`."""
    mark = 1 + step.number * process.job.devices + device
    start, end = _get_host_range(process, step)
    host = build_records(
        _MSTX,
        1,
        level=_MSTX_LEVEL,
        data_len=232,
        info=1,
        pid=process.pid,
        thread=get_thread_id(device),
        event=_RANGE,
        start=start,
        end=end,
        mark=mark,
    )
    track = build_records(
        layouts.TRACK_STEP,
        2,
        mode=1,
        tag=_STEP_TAG,
        size=layouts.TRACK_STEP.size,
        tick=to_device_ticks(device, np.array([step.start, step.end])),
        index=mark,
        model=layouts.NONE,
        stream=MAIN_STREAM,
        mark=_RANGE_MARK,
    )
    return (host.tobytes()[:_MSTX_TEXT_OFFSET] + _format_step_name(step)).ljust(_MSTX.size, b"\0"), track.tobytes()
