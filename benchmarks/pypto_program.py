"""Measures `proftail serve` reading a very large PyPTO `program.json` while it is scraped."""

import json
import time

from benchmarks.harness import BenchmarkRow, WrongResultError
from benchmarks.processes import MeasuredDaemon

_CALLS_PER_ROOT = 20
_OPERATIONS_PER_LEAF = 60
_TICKS_PER_TASK, _TICKS_PER_SECOND = 500, 50e6
_LABELS = ("attention", "softmax", "projection", "norm")
_TOPOLOGY_HEADER = (
    "seqNo,taskId,rootIndex,rootHash,opmagic,leafIndex,leafHash,coreType,psgId,wrapId,staticSuccCount,successors\n"
)


def measure_large_program(bench):
    with bench.create_directory() as root, bench.create_directory() as staging, bench.create_directory() as state:
        output = staging / "output_20260528_202640_000001_20000_simulated"
        tasks = _write_launch(output, bench.select_size(200e6, 3e6))
        megabytes = (output / "program.json").stat().st_size / 1e6
        with MeasuredDaemon(root, "--state-dir", state) as daemon:
            output.rename(root / output.name)
            elapsed_seconds, slowest = _scrape_until_read(daemon, tasks)
            peak = daemon.get_peak_megabytes()
    yield BenchmarkRow(f"A program.json of {megabytes:.0f} MB, until on /metrics", f"{elapsed_seconds:.1f} s")
    yield BenchmarkRow("Peak memory", f"{peak:.0f} MB", "under 400 MB", peak < 400)
    yield BenchmarkRow("Slowest scrape meanwhile", f"{slowest * 1000:.0f} ms", "under 250 ms", slowest < 0.25)


def _scrape_until_read(daemon, tasks):
    start_time, slowest = time.monotonic(), 0
    while True:
        seconds, metrics = daemon.measure_scrape()
        elapsed_seconds, slowest = time.monotonic() - start_time, max(slowest, seconds)
        if metrics.sum_samples("npu_pypto_tasks_total") >= tasks or elapsed_seconds > 300:
            break
        time.sleep(0.05)
    tasks_per_label = tasks / len(_LABELS)
    for label in _LABELS:
        calls = metrics.sum_samples("npu_pypto_tasks_total", label=label)
        seconds = metrics.sum_samples("npu_pypto_time_seconds_total", label=label)
        if (calls, round(seconds * _TICKS_PER_SECOND)) != (tasks_per_label, tasks_per_label * _TICKS_PER_TASK):
            raise WrongResultError(f"{label}: {calls} tasks in {seconds} s, not {tasks_per_label} of 10 µs each")
    return elapsed_seconds, slowest


def _write_launch(output, size):
    """Write a program of about `size` bytes in which every call runs once, and return the call count."""
    output.mkdir()
    roots = 0
    with (output / "program.json").open("w") as file:
        file.write('{"entryhash":"0","functions":[')
        file.write(json.dumps(_build_function(0, "TENSOR_model", 0, [])))
        while file.tell() < size:
            roots += 1
            file.writelines(f",{json.dumps(function)}" for function in _generate_functions(roots))
        file.write('],"version":"2.0"}')

    calls = [(root, call) for root in range(1, roots + 1) for call in range(_CALLS_PER_ROOT)]
    rows = (
        f"0,{root << 16 | call},{root},{_compute_hash(root)},{10_000 + call},{call},"
        f"{_compute_hash(root, call)},1,{call},-1,0\n"
        for root, call in calls
    )
    (output / "dyn_topo.txt").write_text(_TOPOLOGY_HEADER + "".join(rows))
    lanes = [{"blockIdx": core, "coreType": "AIC" if core < 20 else "AIV", "tasks": []} for core in range(24)]
    for number, (root, call) in enumerate(calls):
        start = 1_000_000 + number // len(lanes) * 2 * _TICKS_PER_TASK
        lanes[number % len(lanes)]["tasks"].append(
            {"seqNo": 0, "taskId": root << 16 | call, "execStart": start, "execEnd": start + _TICKS_PER_TASK}
        )
    (output / "tilefwk_L1_prof_data.json").write_text(json.dumps(lanes))
    return len(calls)


def _compute_hash(root, call=-1):
    return 10**19 + 100 * root + call + 1


def _generate_functions(root):
    calls = [
        _build_operation("CALL", call, _LABELS[call % len(_LABELS)]) | {"calleehash": str(_compute_hash(root, call))}
        for call in range(_CALLS_PER_ROOT)
    ]
    yield _build_function(_compute_hash(root), f"TENSOR_loop{root}", 2, calls)
    body = [_build_operation("COPY_IN", n, "inner") for n in range(_OPERATIONS_PER_LEAF)]
    for call in range(_CALLS_PER_ROOT):
        yield _build_function(_compute_hash(root, call), f"TENSOR_loop{root}_leaf{call}", 3, body)


def _build_operation(opcode, number, label):
    return {
        "opcode": opcode,
        "opmagic": 10_000 + number,
        "ioperands": [number],
        "ooperands": [number + 1],
        "semantic_label": {"label": label, "filename": "model.py", "lineno": number},
    }


def _build_function(function_hash, name, graph_type, operations):
    magics = range(len(operations) + 1)
    shape = [128, 512]
    return {
        "hash": str(function_hash),
        "funcmagic": function_hash % 10**6,
        "func_magicname": f"{name}_{function_hash % 10**6}",
        "rawname": name,
        "graphtype": graph_type,
        "operations": operations,
        "tensors": [
            {"magic": n, "shape": shape, "offset": [0, 0], "mem_type": {"tobe": 15}, "rawtensor": n} for n in magics
        ],
        "rawtensors": [{"rawmagic": n, "datatype": 8, "rawshape": shape} for n in magics],
    }
