"""Builds small 910B runs record by record, with struct formats independent of the parser's. Times are in µs."""

import json
import struct
from collections import defaultdict

from tests.support.in_memory import NOW

TASK_TYPES = {"KERNEL_AICORE": 0, "KERNEL_AICPU": 1, "EVENT_RECORD": 2, "FFTS_PLUS": 52}
TASK_TYPES |= {"KERNEL_AIVEC": 66, "KERNEL_MIX_AIC": 108}
CUBE_PIPES = "0x416,0x417,0x9,0x302,0xc,0x303,0x54,0x55"
ND, FLOAT16 = 2, 1
CORE_MHZ, CORES = 1000, 20
ORIGIN = 10**9  # The value of both clocks at time 0.


def to_host_tick(time):
    return ORIGIN + round(time * 1000)


def to_device_tick(time):
    return ORIGIN + round(time * 50)


def pack_tensor(*dimensions, output=False, layout=ND, dtype=FLOAT16):
    return struct.pack("<11I", output, layout, dtype, *(*dimensions, *[0] * 8)[:8])


class RawRunBuilder:
    def __init__(self, level=1, platform="5", events="", start=NOW):
        self.streams = defaultdict(bytes)
        self.names = {}
        self.framework_files = {}  # The files that torch_npu writes next to the run.
        self._sequence = 0
        hardware = {"hwts_frequency": "50", "aic_frequency": str(CORE_MHZ)}
        hardware |= {"ai_core_num": CORES, "aiv_num": 2 * CORES}
        info = {"platform_version": platform, "hostname": "npu1", "DeviceInfo": [hardware]}
        sample = {"profLevel": f"l{level}"}
        sample |= {"ai_core_profiling_events": events, "aiv_profiling_events": events}
        begin = {"collectionTimeBegin": str(round(start * 1e6)), "clockMonotonicRaw": str(ORIGIN)}
        clock = f"clock_monotonic_raw: {ORIGIN}\ncntvct: {ORIGIN}\ncntvct_diff: 0\n"
        self.control = {
            "host/info.json": json.dumps(info),
            "host/sample.json": json.dumps(sample),
            "device_0/info.json.0": json.dumps(info),
            "device_0/sample.json": json.dumps(sample),
            "device_0/start_info.0": json.dumps(begin),
            "device_0/host_start.log.0": clock,
            "device_0/dev_start.log.0": clock,
        }
        for name, number in TASK_TYPES.items():
            self.append_host_bytes("unaging.additional.type_info_dic", f"5000_{number}:{name}\n".encode())
        self.add_host_record("unaging.compact.expand_stream_spec", 64, 0, b"\1")

    def build_files(self):
        files = {name: text.encode() for name, text in self.control.items()}
        files |= {f"{name}.slice_0": data for name, data in self.streams.items() if data}
        directory = "/profiles/tp3_rank3_9_20270115080000000_ascend_pt" if self.framework_files else "/profiles"
        files = {f"PROF_1/{name}": data for name, data in files.items()} | self.framework_files
        return {f"{directory}/{name}": data for name, data in files.items()}

    def append_host_bytes(self, stream, data):
        self.streams[f"host/data/{stream}"] += data

    def append_device_bytes(self, stream, data):
        self.streams[f"device_0/data/{stream}.data.0"] += data

    def intern_name(self, name):
        if name and name not in self.names:
            self.names[name] = (1 << 63) + len(self.names)
            self.append_host_bytes("unaging.additional.hash_dic", f"{self.names[name]}:{name}\n".encode())
        return self.names.get(name, 0)

    def add_host_record(self, stream, size, time, body, thread=1, level=10000, data_len=None):
        length = len(body) if data_len is None else data_len
        head = struct.pack("<HHIIIQ", 0x5A5A, level, 0, thread, length, to_host_tick(time))
        self.append_host_bytes(stream, (head + body).ljust(size, b"\xee"))

    def add_launch(self, name, begin, end, thread=1):
        times = to_host_tick(begin), to_host_tick(end)
        call = struct.pack("<HHIIIQQQ", 0x5A5A, 10000, 5, thread, 0, *times, self.intern_name(name))
        self.append_host_bytes("aging.api_event.data", call)

    def add_node(self, name, time, op_type="Type", task_type=0, blocks=8, thread=1):
        body = struct.pack("<QIQII", self.intern_name(name), task_type, self.intern_name(op_type), blocks, 0)
        self.add_host_record("aging.compact.node_basic_info", 64, time, body, thread)

    def add_tensors(self, name, time, tensors, thread=1):
        for first in range(0, len(tensors), 5):
            chunk = tensors[first : first + 5]
            body = struct.pack("<QI", self.intern_name(name), len(chunk)) + b"".join(chunk)
            self.add_host_record("aging.additional.tensor_info", 256, time, body, thread)

    def add_contexts(self, name, time, *ids):
        body = struct.pack(f"<QI{len(ids)}I", self.intern_name(name), len(ids), *ids)
        self.add_host_record("aging.additional.context_id_info", 256, time, body)

    def add_task(self, task, time, kind="KERNEL_AICORE", binary="", thread=1, extra_bytes=b"", **options):
        stream, file = options.get("stream", 5), options.get("file", "aging.compact.task_track")
        number = TASK_TYPES.get(kind, kind)
        body = struct.pack("<HHHHQQ", 0, stream, task, 0, number, self.intern_name(binary)) + extra_bytes
        self.add_host_record(file, 64, time, body, thread, level=5000)

    def add_task_event(self, function, task, time, context=0, stream=5, queue_type=0):
        head = function | self._sequence % 16 << 6 | queue_type << 10
        self._sequence += 1
        fields = head, 0x6BD3, stream, task, to_device_tick(time), 0, context, 0, 0
        self.append_device_bytes("stars_soc", struct.pack("<4HQ4H", *fields).ljust(64, b"\0"))

    def add_execution(self, task, start, duration, **options):
        self.add_task_event(0, task, start, **options)
        self.add_task_event(1, task, start + duration, **options)

    def add_counters(self, task, end, cycles, counts, flags=0, vector=False):
        head = struct.pack("<4H8x3H10xQ", 40, 0x6BD3, 5, task, flags, 0, vector << 13, cycles)
        ticks = struct.pack("<QQ", 0, to_device_tick(end))
        self.append_device_bytes("ffts_profile", head + struct.pack("<8x8Q", *counts) + ticks)

    def add_kernel(self, name, task, time, duration=10, tensors=None, thread=1, **options):
        """Add a complete launch at `time`, whose kernel starts on the device 20 µs later."""
        self.add_node(name, time + 1, thread=thread)
        self.add_tensors(name, time + 1, tensors or [pack_tensor(2, 3)], thread)
        self.add_task(task, time + 2, thread=thread, **options)
        self.add_launch(name, time, time + 5, thread)
        self.add_execution(task, time + 20, duration, **options)


def build_run(count, **settings):
    """Return a run of `count` kernels named k0, k1 and so on, which start 2 ms apart and take 10 µs each."""
    run = RawRunBuilder(**settings)
    for number in range(count):
        run.add_kernel(f"k{number}", number, 100 + 2000 * number)
    return run
