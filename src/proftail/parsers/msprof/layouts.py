"""Byte layouts of the raw records. Each is declared once, for `struct` and for NumPy."""

import struct

import numpy as np

HOST_MAGIC = 0x5A5A
DEVICE_MAGIC = 0x6BD3
NONE = 0xFFFFFFFF
EVENT_END = 2**64 - 1  # As the end of an API record, it marks an event rather than a call.

MODEL_LEVEL = 15000
NODE_LEVEL = 10000
COMMUNICATION_LEVEL = 5500
RUNTIME_LEVEL = 5000

TASK_TRACK_WITH_BLOCKS = 40  # The `data_len` of a task record that has block counts.
SIMT_TASK = 600  # Its record has a grid instead of block counts.
MASTER_STEP = 65537  # The type of the communication steps that time a collective.

TENSOR_WORDS = 11  # Side, format, dtype and eight dimensions.
TENSOR_BYTES = 4 * TENSOR_WORDS
TENSORS_PER_RECORD = 5
CONTEXTS_PER_RECORD = 55


class RecordLayout:
    """A little-endian record, from fields written as `name:code@offset` with `struct` codes."""

    def __init__(self, size: int, fields: str, magic: int | None = None) -> None:
        names, formats, offsets = [], [], []
        packed, position = "<", 0
        for field in fields.split():
            name, code, offset = field.replace("@", ":").split(":")
            names.append(name)
            formats.append((f"<{code[-1]}", (int(code[:-1]),)) if code[:-1] else f"<{code}")
            offsets.append(int(offset))
            packed += f"{int(offset) - position}x{code}"
            position = struct.calcsize(packed)
        self.size = size
        self.magic = magic
        self.struct = struct.Struct(f"{packed}{size - position}x")
        self.dtype: np.dtype[np.void] = np.dtype(
            {"names": names, "formats": formats, "offsets": offsets, "itemsize": size}
        )


def _create_host_layout(size: int, fields: str) -> RecordLayout:
    header = "magic:H@0 level:H@2 type:I@4 thread:I@8 data_len:I@12 time:Q@16"
    return RecordLayout(size, f"{header} {fields}", HOST_MAGIC)


def _create_device_layout(size: int, fields: str) -> RecordLayout:
    return RecordLayout(size, f"head:H@0 magic:H@2 {fields}", DEVICE_MAGIC)


API = RecordLayout(40, "magic:H@0 level:H@2 type:I@4 thread:I@8 request:I@12 begin:Q@16 end:Q@24 item:Q@32", HOST_MAGIC)
TASK_TRACK = _create_host_layout(
    64,
    "device:H@24 stream:H@26 task:H@28 flip:H@30 task_type:Q@32 kernel:Q@40 "
    "blocks:H@48 argument_bytes:H@50 ratio:H@52 simt_block:3H@54",
)
TASK_TRACK_V2 = _create_host_layout(
    64, "device:H@24 stream:H@28 task:H@32 flip:H@34 task_type:I@36 kernel:Q@40 blocks:H@48 ratio:H@52"
)
NODE_INFO = _create_host_layout(64, "name:Q@24 task_type:I@32 op_type:Q@36 blocks:I@44 op_flag:I@48")
TENSOR_INFO = _create_host_layout(256, "name:Q@24 count:I@32 tensors:55I@36")
CONTEXT_INFO = _create_host_layout(256, "name:Q@24 count:I@32 ids:55I@36")
EXPAND_STREAM_SPEC = _create_host_layout(64, "expanded:B@24")
HCCL_OP_INFO = _create_host_layout(64, "flags:B@24 dtype:B@25 algorithm:Q@26 count:Q@34 group:Q@42")
HCCL_INFO = _create_host_layout(
    256,
    "name:Q@24 tag:Q@32 group:Q@40 local_rank:I@48 remote_rank:I@52 plane:I@64 context:I@68 "
    "size:Q@112 link_type:I@128 transport:I@132 rdma_type:I@136",
)
MC2_COMM_INFO = _create_host_layout(256, "group:Q@24 stream:I@44 count:I@48 filled:8I@52")
MSTX = _create_host_layout(256, "segment:H@26 event:I@48 begin:Q@64 end:Q@72 mark:Q@80 text:156B@100")
CAPTURE_STREAM_INFO = _create_host_layout(64, "status:H@24 stream:H@26 origin:H@28 model:H@30 device:H@32")

# The fixed part of a captured graph's operator; its tensors follow.
_GRAPH_OP = "model:I@24 device:I@28 stream:I@32 task:I@36 task_type:I@40 blocks:I@44 name:Q@48"
GRAPH_OP = _create_host_layout(88, f"{_GRAPH_OP} op_type:Q@56 attributes:Q@64 op_flag:I@80 count:I@84")
OLDER_GRAPH_OP = _create_host_layout(72, f"{_GRAPH_OP} op_type:Q@56 op_flag:I@64 count:I@68")
PADDED_GRAPH_OP = _create_host_layout(256, "body:232B@24")
HOST_HEADER = _create_host_layout(24, "")

STARS_TASK = _create_device_layout(64, "stream:H@4 task:H@6 tick:Q@8 sub_type:H@16 context:H@18 flags:H@20 thread:H@22")
STARS_PMU = _create_device_layout(
    128,
    "stream:H@4 task:H@6 sub_type:H@16 context:H@18 flags:H@20 sub_block:H@28 block:H@30 "
    "cycles:Q@32 counts:8Q@48 start:Q@112 end:Q@120",
)
V6_TASK = _create_device_layout(32, "task:I@4 tick:Q@8")
V6_PMU = _create_device_layout(128, "task:I@4 cycles:Q@8 flags:B@17 core:B@20 counts:10Q@32 start:Q@112 end:Q@120")
HWTS_TASK = _create_device_layout(64, "task:H@6 tick:Q@8 stream:I@16")
HWTS_PMU = _create_device_layout(128, "task:H@6 cycles:Q@16 counts:8Q@32 stream:I@96")

# `ts_track` has no magic number; the tag selects one of these layouts.
_TRACK = "mode:B@0 tag:B@1 size:H@2 tick:Q@8"
TRACK = RecordLayout(40, _TRACK)
TRACK_TASK_STATE = RecordLayout(40, f"{_TRACK} stream:H@16 task:H@18 task_type:H@20 state:B@22")
TRACK_STEP = RecordLayout(40, f"{_TRACK} index:Q@16 model:Q@24 stream:H@32 task:H@34 mark:H@36")
V6_TRACK_STEP = RecordLayout(40, f"{_TRACK} index:Q@16 model:Q@24 mark:H@32 stream:H@34 task:I@36")
TRACK_FLIP = RecordLayout(40, f"{_TRACK} stream:H@16 flip:H@18 task:H@22")

# `aicpu.data` has a dozen record types. Only one is decoded, so no record is treated as corrupt.
AI_CPU_MARK = RecordLayout(256, "magic:H@0 type:I@4 tick:Q@16 stream:H@28 task:H@30 place:H@32")
AI_CPU_WRITER = RecordLayout(256, "stream:H@24 task:H@26")

FREQUENCY = RecordLayout(888, "count:I@0 kind:I@4 entries:110Q@8")  # Pairs of a tick and a 32-bit value.
