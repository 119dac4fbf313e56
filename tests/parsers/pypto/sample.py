"""A small PyPTO output directory: two calls of one leaf on a cube core, and one on a vector core."""

import json

DIRECTORY = "/y/output_20260101_000000_000001_7_host"
PROGRAM, TOPOLOGY = f"{DIRECTORY}/program.json", f"{DIRECTORY}/dyn_topo.txt"
TIMING, SWIMLANE = f"{DIRECTORY}/tilefwk_L1_prof_data.json", f"{DIRECTORY}/merged_swimlane.json"
ROOT, CUBE_LEAF, VECTOR_LEAF = 2**64 - 3, 2**64 - 2, 2**64 - 1  # Equal as floats.
_TASKS = [("AIC", 0, 0, 500), ("AIC", 1, 600, 900), ("AIV", 2, 800, 1000)]  # Core, id and ticks.
_COLUMNS = "seqNo,taskId,rootIndex,rootHash,opmagic,leafIndex,leafHash,coreType,psgId"


def _build_hash_order(kind, order, count):
    return {"op_attr": {f"{kind}_hashOrder": order, f"{kind}_subgraphCount": count}}


def _build_call(opmagic, label, **extra_fields):
    operands = {"ioperands": [1, 1], "ooperands": [2]}
    label = {"semantic_label": {"label": label}}
    return {"opcode": "CALL", "opmagic": opmagic, **label, **operands, **extra_fields}


def _build_function(number, name, magic, graph_type, operations):
    return {
        "func_magicname": f"TENSOR_{name}_{magic}",
        "funcmagic": magic,
        "graphtype": graph_type,
        "hash": str(number),
        "operations": operations,
        "rawname": f"TENSOR_{name}",
        "rawtensors": [{"rawmagic": 5, "datatype": 17}, {"rawmagic": 6, "datatype": 7}],
        "tensors": [
            {"magic": 1, "shape": [16, 32], "rawtensor": 5, "mem_type": {"tobe": 15}},
            {"magic": 2, "shape": [16], "rawtensor": 6, "mem_type": {"tobe": 0}},
        ],
    }


def format_program():
    calls = [_build_call(10, "查询", **_build_hash_order("cube_merge", "func1_0", 4)), _build_call(11, "key")]
    inner = _build_call(1, "inner", **_build_hash_order("l1_reuse", "func1_1", 2))
    functions = [
        _build_function(1, "attention", 1, 0, []),
        _build_function(ROOT, "root", 2, 2, [*calls, _build_call(12, "softmax")]),
        _build_function(CUBE_LEAF, "cube", 3, 3, [inner]),
        _build_function(VECTOR_LEAF, "vector", 4, 3, []),
    ]
    document = {"entryhash": "1", "functions": functions, "version": "2.0"}
    return json.dumps(document, indent=1, ensure_ascii=False)


def format_topology(last_columns="wrapId,staticSuccCount,successors"):
    leaves = (CUBE_LEAF, CUBE_LEAF, VECTOR_LEAF)
    rows = (f"0,{n},0,{ROOT},{10 + n},0,{leaf},1,0,-1,0\n" for n, leaf in enumerate(leaves))
    return f"{_COLUMNS},{last_columns}\n{''.join(rows)}"


def format_timing(launch=1, core_indexes=(0, 24)):
    """Return a timing file. Every `launch` has the same durations, at later ticks."""
    lanes = {"AIC": [], "AIV": []}
    for core, task, *ticks in _TASKS:
        start, end = (2**60 + launch * 10**6 + tick for tick in ticks)
        lanes[core].append({"seqNo": 0, "taskId": task, "execStart": start, "execEnd": end})
    return json.dumps(
        [
            {"blockIdx": index, "coreType": core, "tasks": lanes[core]}
            for index, core in zip(core_indexes, lanes, strict=True)
        ]
    )


def format_swimlane(ticks_per_us):
    events = [
        {"args": {"seqNo": 0, "taskId": task}, "dur": (end - start) / ticks_per_us} for _, task, start, end in _TASKS
    ]
    return json.dumps({"traceEvents": events})


def build_files():
    return {
        PROGRAM: format_program(),
        TOPOLOGY: format_topology(),
        TIMING: format_timing(),
        SWIMLANE: format_swimlane(50),
    }


def build_static_files():
    tasks = [{"taskId": n, "funcName": f"leaf{n // 2}", "semanticLabel": "all"} for n in range(3)]
    return {f"{DIRECTORY}/topo.json": json.dumps(tasks), f"{DIRECTORY}/tilefwk_prof_data.json": format_timing()}


_JIT = "/b/_jit_decode_20260101_000000/dfx_outputs"
RECORDS, DEPS, NAMES = (f"{_JIT}/{name}.json" for name in ("chip_swimlane_records", "deps", "name_map_decode"))
_MIXED = 2**32 + 1  # A task that runs on both types of core.
JIT_TASKS = [[0, 0, 1, 9000, 12_000, 4], [0, _MIXED, 2, 13_000, 14_000, 4], [1, _MIXED, 1, 13_000, 17_000]]


def build_jit_files(tasks=JIT_TASKS):
    metadata = {"clock_freq_hz": 10**9, "core_types": ["aic", "aiv"]}
    kernels = {0: [3, -1, -1], _MIXED: [4, -1, 5]}
    documents = {
        RECORDS: {"metadata": metadata, "aicore_tasks": tasks, "aicpu_tasks": [[0, 1, 5, 6]]},
        DEPS: {"tasks": [{"task_id": str(t), "kernel_ids": k} for t, k in kernels.items()]},
        NAMES: {"callable_id_to_name": {"3": "query", "4": "score"}},
    }
    return {path: json.dumps(document) for path, document in documents.items()}
