"""Small TTK result files, written as TTK writes them."""

import csv
import io
import json

PATH = "/t/cases_result.csv"
_MODE_COLUMNS = ("precision", "device_perf_us", "cpu_perf_us", "kernel_count", "kernel_details")
_RESULTS = [
    "precision_status",
    *(f"{mode}_{name}" for mode in ("eager", "graph_cst") for name in _MODE_COLUMNS),
    *("precision_metrics", "deterministic_status", "npu_memory"),
]
HEADER = ["testcase_name", "api_name", *_RESULTS, "remark"]
KERNEL_LAYOUT = (
    "testcase_name,op_name,dyn_kernel_name,dyn_block_dim,dyn_compile_s,dyn_perf_us,"
    "cst_perf_us,bin_perf_us,precision_status,soc\r\n"
    'relu,relu,dyn_op_relu,40,2.5,7.25,"OK,OK",BIN_OFF,PASS,Ascend910B3\r\n'
)


def build_mode_cells(name, microseconds, kernel="Add"):
    """Return the cells of a mode that launched one kernel in each of three iterations."""
    times = {"total": 3 * microseconds, "avg": microseconds}
    times |= {"min": microseconds - 1, "max": microseconds + 1}
    details = json.dumps([{"name": kernel, "calls": 3, **times}], ensure_ascii=False)
    cells = ("100.0%", f"{microseconds:.3f}", "90.500", "1", details)
    return {f"{name}_{column}": cell for column, cell in zip(_MODE_COLUMNS, cells, strict=True)}


def build_case(name, eager=20.0, **cells):
    names = {"testcase_name": name, "api_name": "torch.add", "remark": "none"}
    return {**names, "precision_status": "PASS", **build_mode_cells("eager", eager), **cells}


def build_crashed_case(name, error):
    return build_case(name) | dict.fromkeys(_RESULTS, "FAILURE") | {"precision_status": error}


CASES = [
    build_case("small", **build_mode_cells("graph_cst", 16.0, "加法"), deterministic_status="PASS", npu_memory="2.5"),
    build_case("wrong", 40.5, precision_status="FAIL", eager_precision="100.0%,97.5%"),
    build_crashed_case("broken", 'Traceback:\n  File "a.py"\nValueError: rank, not 1'),
]


def format_rows(*cases, **dialect):
    out = io.StringIO()
    csv.DictWriter(out, HEADER, **dialect).writerows(cases)
    return out.getvalue()


def format_results(cases=CASES, **dialect):
    return format_rows(dict(zip(HEADER, HEADER, strict=True)), *cases, **dialect)
