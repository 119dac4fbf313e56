"""The current results of benchmark tools, as a bounded set of series."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from msgspec import Struct, field

from proftail.aggregation.core.config import RunOrigin
from proftail.aggregation.core.metric_family import Labels, MetricFamily
from proftail.aggregation.core.names import OTHER, sanitize_label
from proftail.aggregation.live.series_table import BoundedSeriesTable
from proftail.common.metrics import MetricSpec
from proftail.parsers.benchmark_result import BenchmarkResult, MetricSample, replace_surrogates
from proftail.parsers.benchmarks.catlass import results as catlass

MAX_LABEL_LENGTH = 200
MAX_KEYS = 50_000  # Per source. Tallies cover this many results.
MAX_FILES_PER_KEY = 3  # An older file's result is published again when the newer one is removed.
MAX_MERGED_FILES_PER_KEY = 100
MAX_COUNTED_DIGESTS = 10_000
EXPIRY_SECONDS = 8 * 24 * 3600  # Longer than the interval between weekly runs.
_MAX_PATH_LENGTH = 1024
_TRIM_INTERVAL = 8192  # In results. Their gauges are not computed before the next trim.
# The counter's usage below which each of `_list_overflow_forms` is used.
_OVERFLOW_THRESHOLDS = (0.6, 0.9, 1.0, math.inf)
# By source: takes the `BenchmarkResult.measurements` of one key, newest first, and returns the samples of
# their union and the index of the file that those cite.
_MERGE_FUNCTIONS: dict[str, Callable[[Sequence[bytes]], tuple[list[MetricSample], int]]] = {
    catlass.SOURCE: catlass.merge_measurements
}

type Series = tuple[str, ...]  # A metric's name, then its label values, `workload` first.
type SeriesValues = dict[Series, float]

UNPUBLISHED_RESULTS = MetricSpec(
    "proftail_unpublished_results", "gauge", "Benchmark results left out to keep within the series budget.", ("source",)
)


class ResultFile(NamedTuple):
    """The file or directory of a run that has results. The newer of two compares greater."""

    modified_at: float
    path: str


class ResultRecord(Struct, array_like=True):
    """One run's result for one key."""

    run_id: str
    read_at: float
    tallies: SeriesValues
    gauges: SeriesValues | None  # None until they are computed, and once the budget has excluded them.
    measurements: bytes


class _MergedGauges(NamedTuple):
    measurements: list[bytes]
    gauges: SeriesValues
    cited_index: int


class BenchmarkSeries(Struct, dict=True, eq=False):
    """The newest result for each workload and key, and the totals of counters.

    The modification time of the files decides which result is newest, not the order of reading.
    """

    metrics: dict[str, MetricSpec] = field(name="metrics", default_factory=dict)
    # By source, then by workload and key. After `trim_records`, keys and records are sorted oldest first.
    records: dict[str, dict[Labels, list[ResultRecord]]] = field(name="records", default_factory=dict)
    files: dict[str, ResultFile] = field(name="files", default_factory=dict)  # By run id.
    counters: BoundedSeriesTable[float] = field(name="counters", default_factory=BoundedSeriesTable)
    # Of the results last added to `counters`.
    counted_digests: dict[bytes, None] = field(name="counted_digests", default_factory=dict)

    def set_series_limit(self, max_series: int) -> Self:
        """Set the largest budget that `build_families` will get. Call this before any other method.

        Each counter may use a twentieth of `max_series`; further series count under `__other__`.
        """
        self._max_series = max_series
        self._series_counts = Counter(series[0] for series in self.counters.rows)
        self._deferred_gauges: dict[tuple[str, Labels, str], Callable[[], Iterable[MetricSample]]] = {}
        self._merge_cache: dict[tuple[str, Labels], _MergedGauges] = {}
        self._families_cache: tuple[tuple[int, float], list[MetricFamily]] | None = None
        return self

    def add_results(self, origin: RunOrigin, results: Sequence[BenchmarkResult], now: float) -> None:
        """Add the results of the run `origin`, and update the path and time of its earlier ones."""
        run_id, workload = origin.run_id, sanitize_label(origin.workload)
        file = ResultFile(origin.modified_at, sanitize_label(origin.path, _MAX_PATH_LENGTH))
        if not results and self.files.get(run_id, file) == file:
            return
        self._families_cache = None
        for result in results:
            if not result.key:
                self._remove_records(run_id)
                continue
            self.files[run_id] = file
            summed_samples, get_gauges = result.split_samples()
            increments = [sample for sample in summed_samples if sample.metric.kind == "counter"]
            if increments and self._register_digest(workload, result):
                for sample in increments:
                    self._increment_counter(_build_series(workload, sample), sample, now)
            tallies = self._index_samples(workload, [s for s in summed_samples if s.metric.kind == "tally"])
            key = tuple(map(_shorten_label, (workload, *result.key)))
            by_key = self.records.setdefault(result.source, {})
            others = [record for record in by_key.pop(key, ()) if record.run_id != run_id]
            by_key[key] = [*others, ResultRecord(run_id, now, tallies, None, result.measurements)]
            self._deferred_gauges[result.source, key, run_id] = get_gauges
            if len(self._deferred_gauges) >= _TRIM_INTERVAL:
                self.trim_records()
        self.files[run_id] = file

    def remove_run(self, run_id: str) -> None:
        """Remove the gauges of a run whose files were deleted. Counters keep their totals."""
        if self.files.pop(run_id, None):
            self._remove_records(run_id)
            self._families_cache = None

    def build_families(self, now: float, budget: int) -> list[MetricFamily]:
        """Return counters and tallies, and the newest results' gauges up to `budget` series in all.

        The same list is returned until something changes.
        """
        cache_key = (budget, now // 3600)
        if self._families_cache is None or self._families_cache[0] != cache_key:
            self._expire_records(now - EXPIRY_SECONDS)
            self.trim_records()
            self._families_cache = cache_key, self._select_families(budget)
        return self._families_cache[1]

    def trim_records(self) -> None:
        """Sort by age, apply the limits, and compute the gauges that can be published. Call it before saving."""
        if self._families_cache:  # Nothing has been added since the last trim.
            return

        def get_file(record: ResultRecord) -> ResultFile:
            return self.files[record.run_id]

        for source, by_key in self.records.items():
            max_files = MAX_MERGED_FILES_PER_KEY if source in _MERGE_FUNCTIONS else MAX_FILES_PER_KEY
            for records in by_key.values():
                records[:] = sorted(records, key=get_file)[-max_files:]
            self.records[source] = dict(sorted(by_key.items(), key=lambda item: get_file(item[1][-1]))[-MAX_KEYS:])
            self._trim_gauges(source)
        self._deferred_gauges.clear()
        run_ids = {r.run_id for by_key in self.records.values() for records in by_key.values() for r in records}
        self.files = {run_id: file for run_id, file in self.files.items() if run_id in run_ids}

    def _trim_gauges(self, source: str) -> None:
        """Keep the gauges of at most `max_series` series: current results first, and the newest of those."""
        by_key, free_series = self.records[source], self._max_series
        for depth in range(1, max(map(len, by_key.values()), default=0) + 1):
            for key, records in reversed(by_key.items()):
                if len(records) < depth:
                    continue
                record = records[-depth]
                if free_series and (get_gauges := self._deferred_gauges.get((source, key, record.run_id))):
                    record.gauges = self._index_samples(key[0], get_gauges())
                series_count = len(record.gauges or ())
                if series_count > free_series:
                    record.gauges = None
                if series_count <= self._max_series:  # One oversized result does not exclude the others.
                    free_series = max(free_series - series_count, 0)
                if records[-1].gauges is None:
                    record.measurements = b""

    def _remove_records(self, run_id: str) -> None:
        for source, by_key in self.records.items():
            remaining = ((key, [r for r in records if r.run_id != run_id]) for key, records in by_key.items())
            self.records[source] = {key: records for key, records in remaining if records}

    def _index_samples(self, workload: str, samples: Iterable[MetricSample]) -> SeriesValues:
        """Return the values of `samples` by series, and register their metrics in `metrics`."""
        values = {}
        for sample in samples:
            self.metrics[sample.metric.name] = sample.metric
            values[_build_series(workload, sample)] = sample.value
        return values

    def _register_digest(self, workload: str, result: BenchmarkResult) -> bool:
        """Remember the digest of `result`. Return False if it has been counted before."""
        if not result.measurement_digest:
            return True
        digest = _compute_digest(repr((workload, result.source, result.measurement_digest)))
        if digest in self.counted_digests:
            return False
        self.counted_digests[digest] = None
        if len(self.counted_digests) > MAX_COUNTED_DIGESTS:
            del self.counted_digests[next(iter(self.counted_digests))]
        return True

    def _increment_counter(self, series: Series, sample: MetricSample, now: float) -> None:
        """Add `sample.value` to `series`, or to one of its overflow series if the metric has used its share of the
        budget.
        """
        self.metrics[sample.metric.name] = sample.metric
        name, usage = series[0], self._series_counts[series[0]] * 20 / self._max_series
        is_allowed = (usage < threshold for threshold in _OVERFLOW_THRESHOLDS)
        row_count = len(self.counters.rows)
        self.counters.add_sums(
            zip(_list_overflow_forms(series, sample.metric), is_allowed, strict=True), [sample.value], now
        )
        self._series_counts[name] += len(self.counters.rows) - row_count

    def _expire_records(self, cutoff: float) -> None:
        """Remove the counters and keys last updated before `cutoff`. A key expires with all its records, so that an
        older result never replaces an expired one.
        """
        self.counters.expire_rows(cutoff)
        self._series_counts = Counter(series[0] for series in self.counters.rows)
        for source, by_key in self.records.items():
            self.records[source] = {k: rs for k, rs in by_key.items() if any(r.read_at >= cutoff for r in rs)}

    def _merge_gauges(
        self, source: str, key: Labels, previous_cache: dict[tuple[str, Labels], _MergedGauges]
    ) -> tuple[SeriesValues | None, ResultFile]:
        """Return the gauges of one key over all its files, and the file that they cite."""
        records = self.records[source][key]
        mergeable = [record for record in reversed(records) if record.measurements]
        measurements = [record.measurements for record in mergeable]
        if not records[-1].measurements or len(set(measurements)) == 1:
            return records[-1].gauges, self.files[records[-1].run_id]
        merged = previous_cache.get((source, key))
        if merged is None or merged.measurements != measurements:
            samples, cited_index = _MERGE_FUNCTIONS[source](measurements)
            merged = _MergedGauges(measurements, self._index_samples(key[0], samples), cited_index)
        self._merge_cache[source, key] = merged
        return merged.gauges, self.files[mergeable[merged.cited_index].run_id]

    def _select_families(self, budget: int) -> list[MetricFamily]:
        """Return the counters and as many gauges as fit in `budget` series, shared fairly among the sources."""
        values: SeriesValues = defaultdict(float, {series: row.sums[0] for series, row in self.counters.rows.items()})
        previous_cache, self._merge_cache = self._merge_cache, {}
        current = {
            source: [self._merge_gauges(source, key, previous_cache) for key in reversed(by_key)]
            for source, by_key in self.records.items()
            if by_key
        }
        for by_key in self.records.values():
            for records in by_key.values():
                for series, value in records[-1].tallies.items():
                    values[series] += value
        # The smallest source goes first, and the unused part of its share passes to the others.
        sources = sorted(current, key=lambda source: sum(len(gauges or ()) for gauges, _ in current[source]))
        unpublished_counts = dict.fromkeys(sources, 0)
        for index, source in enumerate(sources):
            limit = len(values) + (budget - len(sources) - len(values)) // (len(sources) - index)
            for gauges, file in current[source]:
                if gauges is None or len(gauges) > max(limit - len(values), 0):
                    unpublished_counts[source] += 1
                    continue
                for series, value in gauges.items():
                    if self.metrics[series[0]].kind == "timestamp":
                        values[*series, file.path] = file.modified_at
                    else:
                        values[series] = value
        return self._group_families(values, unpublished_counts)

    def _group_families(self, values: SeriesValues, unpublished_counts: dict[str, int]) -> list[MetricFamily]:
        """Group `values` into families by metric name, and add a family of each source's unpublished result count."""
        by_name: dict[str, dict[Labels, float]] = defaultdict(dict)
        for series in sorted(values):
            by_name[series[0]][series[1:]] = values[series]
        families = [MetricFamily.from_mapping(add_workload_label(self.metrics[name]), v) for name, v in by_name.items()]
        if unpublished_counts:
            families.append(
                MetricFamily.from_mapping(UNPUBLISHED_RESULTS, {(s,): n for s, n in sorted(unpublished_counts.items())})
            )
        return families


def add_workload_label(metric: MetricSpec) -> MetricSpec:
    return metric._replace(label_names=("workload", *metric.label_names))


def _build_series(workload: str, sample: MetricSample) -> Series:
    return (sample.metric.name, workload, *map(_shorten_label, sample.labels))


def _list_overflow_forms(series: Series, metric: MetricSpec) -> Iterator[Series]:
    """Yield `series`, and then forms of it with more and more labels replaced by `__other__`."""
    yield series
    labels = list(zip(metric.label_names, series[2:], strict=True))
    yield (*series[:2], *(OTHER if name in metric.detail_labels else value for name, value in labels))
    overflow_labels = [value if name in metric.retained_labels else OTHER for name, value in labels]
    yield (*series[:2], *overflow_labels)
    yield (metric.name, OTHER, *overflow_labels)


def _compute_digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()


def _shorten_label(value: str) -> str:
    """Return valid UTF-8 of at most `MAX_LABEL_LENGTH` characters. Truncated values end in a hash."""
    if len(value) <= MAX_LABEL_LENGTH and value.isascii():
        return value
    if len(value) > MAX_LABEL_LENGTH:
        value = f"{value[: MAX_LABEL_LENGTH - 9]}~{_compute_digest(value).hex()[:8]}"
    return replace_surrogates(value)
