"""Encodes the host records, written once per run, that describe the graphs that a device replays."""

from typing import Any

import numpy as np

from proftail.parsers.msprof import layouts
from proftail.simulator.host_calls import get_thread_id
from proftail.simulator.host_records import HostEncoder, build_host_records, encode_blocks_word, encode_tensor_words
from proftail.simulator.metadata_files import to_host_ticks
from proftail.simulator.model import COLLECTIVE_STREAM, FIRST_GRAPH_STREAM, GRAPH_COUNT, MAIN_STREAM, JobModel
from proftail.simulator.ops import SimulatedOpKind, get_op_indexes, hash_name

_ORIGIN_STREAMS = np.array([MAIN_STREAM, MAIN_STREAM - 1, MAIN_STREAM - 2, COLLECTIVE_STREAM])


def get_graph_index(stream: Any) -> Any:
    return (stream - FIRST_GRAPH_STREAM) % GRAPH_COUNT


def get_model_id(stream: Any) -> Any:
    return 48 + get_graph_index(stream)


def encode_graph(model: JobModel, host: HostEncoder, device: int, graph: int) -> dict[str, bytes]:
    """Return the records that the runtime writes at a graph's first replay, as bytes by stream name."""
    tasks = model.build_graph_tasks(device, graph)
    times = to_host_ticks(model.job, tasks["launch"])
    tracks = host.encode_task_tracks(tasks)
    streams = np.unique(tracks["stream"])
    captures = build_host_records(
        layouts.CAPTURE_STREAM_INFO,
        "capture_stream_info",
        len(streams),
        thread=get_thread_id(device),
        time=times[0] - 50,
        stream=streams,
        origin=_ORIGIN_STREAMS[(streams - FIRST_GRAPH_STREAM) // GRAPH_COUNT],
        model=get_model_id(streams),
        device=device,
    )
    kernels = np.flatnonzero(model.catalog.kind[get_op_indexes(tasks)] == SimulatedOpKind.KERNEL)
    ops = [_encode_graph_op(model, device, tasks[kernel], times[kernel]) for kernel in kernels]
    padded = layouts.PADDED_GRAPH_OP.size
    return {
        "compact.capture_stream_info": captures.tobytes(),
        "compact.task_track": tracks.tobytes(),
        "additional.capture_op_info": b"".join(op.ljust(padded, b"\0") for op in ops if len(op) <= padded),
        "variable.capture_op_info": b"".join(op for op in ops if len(op) > padded),
    }


def _encode_graph_op(model: JobModel, device: int, task: np.void, time: int) -> bytes:
    """Return the `capture_op_info` record of a graph's `task`, followed by its tensor words."""
    layout = layouts.OLDER_GRAPH_OP if model.job.older_graph_layout else layouts.GRAPH_OP
    op = model.catalog.ops[task["op"]]
    tokens = int(model.catalog.tokens[task["shape"]])
    tensors = op.tensors if model.job.level else ()
    words = np.array([encode_tensor_words(tensor, tokens) for tensor in tensors], "<u4")
    fixed = build_host_records(
        layout,
        "capture_op_info",
        1,
        thread=get_thread_id(device),
        data_len=layout.size - layouts.HOST_HEADER.size + words.nbytes,
        time=time,
        model=get_model_id(task["stream"]),
        device=device,
        stream=task["stream"],
        task=task["number"],
        task_type=op.core,
        blocks=encode_blocks_word(op),
        name=hash_name(op.name),
        op_type=hash_name(op.op_type),
        count=len(tensors),
    )
    return fixed.tobytes() + words.tobytes()
