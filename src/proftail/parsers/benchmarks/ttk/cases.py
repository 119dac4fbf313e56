"""Parses one row of a TTK result file. Times are in seconds, and None means "not measured"."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import msgspec

from proftail.parsers.benchmark_result import microseconds_to_seconds
from proftail.parsers.benchmarks.ttk.layouts import RESULT_COLUMNS, ModeColumns, detect_layout
from proftail.parsers.text.csv_values import PLACEHOLDERS, parse_integer, parse_number

CRASH_STATUSES = ("FAILURE", "PROFILE_CRASH")
STATUSES = ("PASS", "FAIL", "COMPILE_ONLY", "SUPPRESSED", "UNKNOWN", *CRASH_STATUSES)
_AUXILIARY_COLUMNS = ("deterministic_status", "batch_consistency_id", "precision_metrics", "xpu_metrics")
_MAX_ERROR_LENGTH = 2000
_DISABLED_MARKERS = frozenset({"DYN_OFF", "CST_OFF", "BIN_OFF"})
_NUMERIC = re.compile(r"[-+]?[.,]?\d")
_SIMPLE_INTEGER = r"(?:[0-9]{0,15}|[A-Za-z][^\0]*|--+)"  # Also matches a status word.
_SIMPLE_NUMBER = rf"(?:[0-9]{{1,15}}\.[0-9]+|{_SIMPLE_INTEGER})"
_PERCENTAGE = re.compile(r"(\d{1,3}(?:[.,]\d+)?)\s?%[\s,]*")


class KernelDetails(msgspec.Struct, gc=False):
    """One entry of a `kernel_details` cell. Times are in microseconds."""

    name: str
    calls: Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
    total: float | None = None
    avg: float | None = None
    min: float | None = None
    max: float | None = None

    def to_record(self) -> dict[str, Any]:
        """Return the kernel's name, call count and times in seconds. A missing total is derived from the mean."""
        raw_times = {name: getattr(self, name) for name in ("total", "avg", "min", "max")}
        times = {name: time if time and 0 < time < 2**53 else 0 for name, time in raw_times.items()}
        times["total"] = times["total"] or times["avg"] * self.calls
        in_seconds = {f"{name}_seconds": microseconds_to_seconds(time or None) for name, time in times.items()}
        return {"kernel": self.name, "calls": self.calls, **in_seconds}


_DECODER = msgspec.json.Decoder(tuple[KernelDetails, ...])


def parse_kernel_details(column: str, cell: str) -> tuple[KernelDetails, ...]:
    try:
        return _DECODER.decode(cell.replace('": NaN', '": null'))  # Python's `json` writes NaN unquoted.
    except msgspec.DecodeError, RecursionError:
        message = f"{column} is not a JSON list of kernels with a name, calls and times"
        raise ValueError(message) from None


class ModeResult(NamedTuple):
    """The measurements of one case in one execution mode."""

    precision: str | None
    precision_ratio: float | None
    device_seconds: float | None
    cpu_seconds: float | None
    kernel_count: int | None
    kernel_name: str | None
    blocks: int | None
    compile_seconds: float | None
    kernels: Sequence[KernelDetails]


class TtkCase(NamedTuple):
    """One test case. The field names are those of the JSON report."""

    case: str
    op: str
    layout: str
    status: str  # One of `STATUSES`, or OTHER.
    modes: Mapping[str, ModeResult]  # Only the enabled modes.
    error: str | None = None
    soc: str | None = None
    memory_bytes: int | None = None
    deterministic_status: str | None = None
    batch_consistency_id: str | None = None
    precision_metrics: str | None = None
    xpu_metrics: str | None = None


class CaseReader:
    """Parses the rows below one header, whose column keys are `keys`."""

    def __init__(self, keys: Collection[str], delimiter: str) -> None:

        self._delimiter = delimiter
        self._layout = detect_layout(keys)
        self._results = [key for key in dict.fromkeys(keys) if key in RESULT_COLUMNS]
        modes = self._layout.modes.items()
        self._modes = [(mode, columns) for mode, columns in modes if {*columns} & {*keys} - {""}]
        used = [columns for _, columns in self._modes]
        float_columns = ["npu_memory", *(name for c in used for name in (c.device, c.cpu, c.compile))]
        integer_columns = [name for c in used for name in (c.kernel_count, c.blocks)]
        patterns = dict.fromkeys(float_columns, _SIMPLE_NUMBER) | dict.fromkeys(integer_columns, _SIMPLE_INTEGER)
        self._numbers = [name for name in patterns if name and name in keys]
        self._match_simple_numbers = re.compile("\0".join(map(patterns.__getitem__, self._numbers))).fullmatch
        self._details = [c.kernel_details for c in used if c.kernel_details in {*keys} - {""}]

    def parse_summary(self, cells: dict[str, str], default_name: str) -> TtkCase:
        """Validate the row like `parse_case`, but return only names and status if a quick check shows it is valid."""
        with suppress(ValueError):
            for column in self._details:
                if _get_text(cells[column]):
                    parse_kernel_details(column, cells[column])
            if self._match_simple_numbers("\0".join(map(cells.__getitem__, self._numbers))):
                return self.parse_case(cells, default_name, with_measurements=False)
        return self.parse_case(cells, default_name)

    def parse_case(self, cells: dict[str, str], default_name: str, with_measurements: bool = True) -> TtkCase:
        """Parse a row, or raise `ValueError`. `default_name` is used if the file has no name column."""
        cells.pop("", None)  # Layouts use the empty key for a column that they lack.
        name = cells.get("testcase_name", default_name)
        if not name:
            raise ValueError("testcase_name is empty")
        op = _get_text(cells.get("api_name")) or _get_text(cells.get("op_name")) or ""
        results = [cells[column] for column in self._results]
        for crash in CRASH_STATUSES:
            # The crash status fills every result cell except the first, which holds the error.
            if results.count(crash) >= max(len(results) - 1, 1):
                error = "".join(cell for cell in results if cell != crash)
                return TtkCase(name, op, self._layout.name, crash, {}, _truncate_error(error))
        raw_status = _get_text(cells.get("precision_status")) or "UNKNOWN"
        is_standard_status = raw_status.upper() in STATUSES
        status = raw_status.upper() if is_standard_status else "OTHER"
        if not with_measurements:
            return TtkCase(name, op, self._layout.name, status, {})
        modes = {}
        for mode, columns in self._modes:
            mode_cells = [*map(cells.get, columns)]
            if any(mode_cells) and _DISABLED_MARKERS.isdisjoint(mode_cells):
                modes[mode] = self._parse_mode(columns, mode_cells)
        return TtkCase(
            name,
            op,
            self._layout.name,
            status,
            modes,
            None if is_standard_status else _truncate_error(raw_status),
            _get_text(cells.get("soc")),
            self._parse_memory_bytes(cells.get("npu_memory", "")),
            *map(_get_text, map(cells.get, _AUXILIARY_COLUMNS)),
        )

    def _parse_mode(self, columns: ModeColumns, cells: Sequence[str | None]) -> ModeResult:
        """Return one mode's result from its `cells`, with times in seconds. A time or block count of 0 becomes None."""
        device, precision, cpu, kernel_count, details, kernel_name, blocks, compile_time = cells
        precision = _get_text(precision)
        return ModeResult(
            precision,
            _parse_min_precision(precision or ""),
            microseconds_to_seconds(self._parse_numeric(columns.device, device, parse_number) or None),
            microseconds_to_seconds(self._parse_numeric(columns.cpu, cpu, parse_number) or None),
            self._parse_numeric(columns.kernel_count, kernel_count, parse_integer),
            _get_text(kernel_name),
            self._parse_numeric(columns.blocks, blocks, parse_integer) or None,
            self._parse_numeric(columns.compile, compile_time, parse_number) or None,
            parse_kernel_details(columns.kernel_details, details) if details and _get_text(details) else (),
        )

    def _parse_memory_bytes(self, cell: str) -> int | None:
        """Parse `npu_memory`: an integer is a workspace size in bytes, and a fraction is a peak in MB."""
        if cell.isdecimal():
            return self._parse_numeric("npu_memory", cell, parse_integer)
        megabytes = self._parse_numeric("npu_memory", cell, parse_number)
        return None if megabytes is None else round(megabytes * 1e6)

    def _parse_numeric[Number: (int, float)](
        self, column: str, cell: str | None, parse: Callable[[str, str], Number | None]
    ) -> Number | None:
        """Parse `cell`. TTK writes arbitrary status words for missing numbers, which give None. A malformed number
        raises.
        """
        if not cell or not _NUMERIC.match(cell):
            return None
        try:
            value = parse(cell, self._delimiter)
        except ValueError as error:
            raise ValueError(f"{column}: {error}") from None
        return value if value is not None and 0 <= value < 2**53 else None


def _get_text(cell: str | None) -> str | None:
    return None if not cell or cell == "{}" or cell.lower() in PLACEHOLDERS else cell


def _truncate_error(text: str) -> str | None:
    return text[-_MAX_ERROR_LENGTH:] or None  # The cause is at the end of a traceback.


@lru_cache(256)
def _parse_min_precision(precision: str) -> float | None:
    """Return the minimum of a list of percentages, one per output, as a ratio; None for any other text."""
    if not precision or _PERCENTAGE.sub("", precision):
        return None
    return round(min(float(p.replace(",", ".")) for p in _PERCENTAGE.findall(precision)) / 100, 12)
