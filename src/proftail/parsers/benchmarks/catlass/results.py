"""Converts a tuned GEMM problem to metric samples, table rows, a JSON record and a timing."""

import json
import statistics
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from proftail.common.metrics import MetricSpec
from proftail.common.table import Table, TableColumn
from proftail.parsers.benchmark_result import (
    BenchmarkResult,
    BenchmarkTiming,
    MetricSample,
    ResultRow,
    create_samples,
    microseconds_to_seconds,
)
from proftail.parsers.benchmarks.catlass.candidates import Gemm, TilingCandidate, parse_tiling

SOURCE = "catlass"
_TOOL = "CATLASS"
TOP_CANDIDATE_COUNT = 10

_TILING_LABELS = ("description", "kind", "l1_tile_shape", "l0_tile_shape", "swizzle")


def _define_gauge(name: str, help_text: str, extra_labels: tuple[str, ...] = ()) -> MetricSpec:
    return MetricSpec(f"npu_catlass_{name}", "gauge", help_text, Gemm._fields + extra_labels)


_DURATION = _define_gauge("duration_seconds", "One cold-cache launch of each of the best ten.", _TILING_LABELS)
_FLOPS = _define_gauge("flops_per_second", "`2*m*n*k` over the duration; not for grouped kinds.", _TILING_LABELS)
_BEST_INFO = _define_gauge("best_info", "1 for the fastest candidate.", _TILING_LABELS)
# Each field's table column, whose key also names it in the JSON record, and its metric.
_PROBLEM_FIELDS = {
    TableColumn("tried", "Tried", "count"): _define_gauge(
        "candidates", "Candidates tried, including those that failed."
    ),
    TableColumn("failed", "Failed", "count"): _define_gauge(
        "failed_candidates", "Candidates that failed or were not measured."
    ),
    TableColumn("best_seconds", "Best us", "microseconds"): _define_gauge(
        "best_duration_seconds", "Duration of the fastest candidate."
    ),
    TableColumn("median_seconds", "Median us", "microseconds"): _define_gauge(
        "median_duration_seconds", "Median duration of the candidates."
    ),
    TableColumn("worst_seconds", "Worst us", "microseconds"): _define_gauge(
        "worst_duration_seconds", "Duration of the slowest candidate."
    ),
}
_TIMESTAMP = MetricSpec(
    "npu_catlass_best_timestamp_seconds",
    "timestamp",
    "When the file that has the fastest candidate was modified.",
    (*Gemm._fields, "path"),
)
_PROGRESS = MetricSpec(
    "npu_catlass_progress_ratio",
    "gauge",
    "Share of the announced candidates that the tuner's log has reached.",
    ("device", "m", "n", "k"),
)
METRICS = (_DURATION, _FLOPS, _BEST_INFO, _TIMESTAMP, *_PROBLEM_FIELDS.values(), _PROGRESS)

_PROBLEMS = Table(
    _TOOL,
    "catlass_problems",
    "Problems",
    (TableColumn("problem", "Problem"), *map(TableColumn, Gemm._fields), *_PROBLEM_FIELDS),
    "Each time is a single launch with a cold cache.",
)
_CANDIDATES = Table(
    _TOOL,
    "catlass_candidates",
    "Best candidates",
    (
        *map(TableColumn, Gemm._fields),
        TableColumn("rank", "Rank", "count"),
        TableColumn("case_id", "Case", "count"),
        TableColumn("description"),
        TableColumn("unparsed_description", "Description"),
        TableColumn("kind", "Kind"),
        TableColumn("l1_tile_shape", "L1 tile"),
        TableColumn("l0_tile_shape", "L0 tile"),
        TableColumn("swizzle", "Swizzle"),
        TableColumn("duration_seconds", "Time us", "microseconds"),
        TableColumn("flops_per_second", "TFLOP/s", "tera"),
    ),
)


def build_result(gemm: Gemm, candidates: Sequence[TilingCandidate], is_complete: bool) -> BenchmarkResult:
    """Rank `candidates`, which are sorted by case id. `is_complete` is false for a log without its final table."""
    ranked = sorted(candidates, key=lambda c: c.microseconds or float("inf"))
    records = [_build_candidate_record(gemm, candidate) for candidate in ranked]
    times = [c.microseconds for c in ranked if c.microseconds]
    best = records[: min(TOP_CANDIDATE_COUNT, len(times))]
    summary = {
        "tried": len(ranked),
        "failed": len(ranked) - len(times),
        "best_seconds": microseconds_to_seconds(times[0]) if times else None,
        "median_seconds": microseconds_to_seconds(statistics.median(times)) if times else None,
        "worst_seconds": microseconds_to_seconds(times[-1]) if times else None,
    }
    name, variant = gemm.operation, _format_variant(gemm)
    title = f"{name} {variant} on device {gemm.device}"
    notes = [] if is_complete else ["The log has no end yet: a better candidate may follow."]
    return BenchmarkResult(
        SOURCE,
        tuple(map(str, gemm)),
        list(_build_samples(gemm, summary, best)),
        [ResultRow(_PROBLEMS, {"problem": title, **gemm._asdict(), **summary}), *_build_rows(gemm, title, best)],
        {**gemm._asdict(), "complete": is_complete, **summary, "candidates": records},
        [BenchmarkTiming(name, variant, c["duration_seconds"], _format_tiling(c)) for c in best[:1]],
        notes,
        b"".join(zlib.crc32(repr(tuple(c)).encode()).to_bytes(4, "big")[:2] for c in candidates),
        measurements=zlib.compress(json.dumps([gemm, candidates]).encode(), 1),
    )


def merge_measurements(measurements: Sequence[bytes]) -> tuple[list[MetricSample], int]:
    """Rank one problem's candidates across files. `measurements` are those of each `BenchmarkResult`, newest first.

    A tiling that occurs in several files takes its duration from the newest. Return the samples and the index of the
    file with the fastest candidate.
    """
    candidates: list[TilingCandidate] = []
    file_indexes: dict[str, int] = {}  # By description.
    for index, encoded in enumerate(measurements):
        gemm_fields, rows = json.loads(zlib.decompress(encoded))
        for candidate in map(TilingCandidate._make, rows):
            if file_indexes.setdefault(candidate.description, index) == index:
                candidates.append(candidate)
    fastest = min(candidates, key=lambda candidate: candidate.microseconds or float("inf"))
    return list(build_result(Gemm(*gemm_fields), candidates, is_complete=True).samples), file_indexes[
        fastest.description
    ]


def build_progress_result(gemm: Gemm, progress_ratio: float) -> BenchmarkResult:
    labels = tuple(map(str, (gemm.device, gemm.m, gemm.n, gemm.k)))
    return BenchmarkResult(SOURCE, labels, [MetricSample(_PROGRESS, labels, progress_ratio)])


def _format_variant(gemm: Gemm) -> str:
    return f"{gemm.m}x{gemm.n}x{gemm.k} {gemm.a} {gemm.b} {gemm.c} {gemm.extra}".strip()


def _format_tiling(candidate: dict[str, Any]) -> str:
    if not candidate["l1_tile_shape"]:
        return str(candidate["description"])
    return "{kind} L1 {l1_tile_shape} L0 {l0_tile_shape} {swizzle}".format_map(candidate).strip()


def _build_candidate_record(gemm: Gemm, candidate: TilingCandidate) -> dict[str, Any]:
    """Return the JSON record of `candidate`: its tiling, its duration in seconds and its FLOP/s, if known."""
    duration = microseconds_to_seconds(candidate.microseconds)
    # Group sizes are random, so the FLOP count of a grouped kernel is unknown.
    is_grouped = "grouped" in candidate.description or "group_count=" in gemm.extra
    flop_count = 0 if is_grouped else 2 * gemm.m * gemm.n * gemm.k
    return {
        "case_id": candidate.case_id,
        "description": candidate.description,
        **parse_tiling(candidate.description)._asdict(),
        "duration_seconds": duration,
        "flops_per_second": flop_count / duration if flop_count and duration else None,
    }


def _build_samples(gemm: Gemm, summary: dict[str, Any], best: list[dict[str, Any]]) -> Iterator[MetricSample]:
    """Yield the metric samples of the problem's `summary` and of its `best` candidates, which are ordered fastest
    first.
    """
    problem = tuple(map(str, gemm))
    yield MetricSample(_TIMESTAMP, problem, 0)
    yield from create_samples(*((metric, problem, summary[column.key]) for column, metric in _PROBLEM_FIELDS.items()))
    # Slowest first, so that the faster of two candidates with the same labels overwrites the slower.
    for candidate in reversed(best):
        labels = problem + tuple(candidate[key] for key in _TILING_LABELS)
        yield from create_samples(
            (_DURATION, labels, candidate["duration_seconds"]),
            (_FLOPS, labels, candidate["flops_per_second"]),
            (_BEST_INFO, labels, 1 if candidate is best[0] else None),
        )


def _build_rows(gemm: Gemm, title: str, best: list[dict[str, Any]]) -> Iterator[ResultRow]:
    for rank, candidate in enumerate(best, 1):
        unparsed = None if candidate["kind"] else candidate["description"]
        cells = {**gemm._asdict(), "rank": rank, **candidate, "unparsed_description": unparsed}
        yield ResultRow(_CANDIDATES, cells, title)
