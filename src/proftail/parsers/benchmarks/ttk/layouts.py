"""The column layouts of TTK result files, one per kind of test."""

from collections.abc import Collection, Mapping
from typing import NamedTuple


class ModeColumns(NamedTuple):
    """The column names of one execution mode; empty for a column that the layout lacks."""

    device: str
    precision: str
    cpu: str = ""
    kernel_count: str = ""
    kernel_details: str = ""
    kernel_name: str = ""
    blocks: str = ""
    compile: str = ""


class TtkLayout(NamedTuple):
    name: str
    marker_columns: frozenset[str]  # Any one of these columns identifies it.
    modes: Mapping[str, ModeColumns]


def _build_framework_columns(prefix: str) -> ModeColumns:
    names = ("device_perf_us", "precision", "cpu_perf_us", "kernel_count", "kernel_details")
    return ModeColumns(*(prefix + name for name in names))


def _build_kernel_columns(mode: str) -> ModeColumns:
    """Return the column names of `mode` in a kernel test's result file."""
    return ModeColumns(
        f"{mode}_perf_us",
        f"{mode}_precision",
        kernel_name=f"{mode}_kernel_name",
        blocks=f"{mode}_block_dim",
        compile=f"{mode}_compile_s",
    )


GRAPH_MODES = ("graph_cst", "graph_dyn", "graph_aclgraph")
_E2E_MODES = {mode: _build_framework_columns(f"{mode}_") for mode in ("eager", *GRAPH_MODES)}
_GEIR_MODES = ("cst", "dyn", "cst_bin", "dyn_bin")

E2E = TtkLayout("e2e", frozenset(c for mode in _E2E_MODES.values() for c in mode if c), _E2E_MODES)
UNPREFIXED = TtkLayout(
    "e2e-unprefixed", frozenset({"device_perf_us", "kernel_details"}), {"eager": _build_framework_columns("")}
)
ACLNN = TtkLayout(
    "aclnn",
    frozenset({"op_perf_us", "api_perf_us"}),
    {"aclnn": ModeColumns("op_perf_us", "precision", cpu="api_perf_us")},
)
KERNEL = TtkLayout(
    "kernel",
    frozenset({"bin_perf_us", "dyn_kernel_name", "dyn_block_dim"}),
    {mode: _build_kernel_columns(mode) for mode in ("dyn", "cst", "bin")},
)
GEIR = TtkLayout(
    "geir",
    frozenset(f"{mode}_perf_us" for mode in _GEIR_MODES),
    {mode: ModeColumns(f"{mode}_perf_us", f"{mode}_precision") for mode in _GEIR_MODES},
)
_LAYOUTS = (E2E, UNPREFIXED, ACLNN, KERNEL, GEIR)

# Columns that TTK computes, as opposed to those that it copies from the input cases.
RESULT_COLUMNS = frozenset(
    {"precision_status", "perf_status", "dyn_tiling_time_us", "soc"}.union(
        column for layout in _LAYOUTS for mode in layout.modes.values() for column in mode if column
    )
)


def detect_layout(keys: Collection[str]) -> TtkLayout:
    """Return the first layout with a marker column in `keys`, else KERNEL or ACLNN according to the name column."""
    matches = (layout for layout in _LAYOUTS if not layout.marker_columns.isdisjoint(keys))
    return next(matches, KERNEL if "op_name" in keys else ACLNN)


def is_header(keys: Collection[str]) -> bool:
    has_statuses = "testcase_name" in keys and "precision_status" in keys
    return has_statuses or not detect_layout(keys).marker_columns.isdisjoint(keys)
