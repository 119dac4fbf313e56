"""Collects benchmark results for `report` and `compare`. Unlike the daemon's series, their number is not limited."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from proftail.aggregation.core.config import RunOrigin
from proftail.aggregation.core.consumer import MergeableConsumer
from proftail.common.table import Table, TableColumn
from proftail.exporters.reports.tables import format_quantity
from proftail.parsers.benchmark_result import BenchmarkResult, BenchmarkTiming, ResultRow, is_digest_prefix


class ResultSet(MergeableConsumer):
    """The last benchmark result of each key in each run. Duplicates of the same measurements count once."""

    def __init__(self) -> None:
        self._runs: dict[str, dict[tuple[str, ...], BenchmarkResult]] = defaultdict(dict)
        self._run_path = ""

    def create_partial(self, origin: RunOrigin) -> ResultSet:
        return ResultSet()

    def merge_partial(self, partial: ResultSet) -> None:
        for path, results in partial._runs.items():
            self._runs[path] |= results

    def start_run(self, origin: RunOrigin) -> None:
        self._run_path = origin.path

    def add_results(self, results: Iterable[BenchmarkResult]) -> None:
        """Store `results` under the current run. A result with an empty key clears that run."""
        for result in results:
            if result.key:
                self._runs[self._run_path][result.key] = result
            else:
                self._runs[self._run_path].clear()

    def filter_results(self, predicate: Callable[[str], object]) -> None:
        """Remove the results that have no text cell for which `predicate` is true."""
        for run in self._runs.values():
            for key, result in list(run.items()):
                cells = (cell for row in result.rows for cell in row.cells.values())
                if not any(isinstance(cell, str) and predicate(cell) for cell in cells):
                    del run[key]

    def __bool__(self) -> bool:
        return any(self._runs.values())

    def list_results_with_rows(self) -> list[BenchmarkResult]:
        """Return the deduplicated results that have table rows."""
        return [result for run in self._deduplicate_results().values() for result in run if result.rows]

    def build_page(self) -> list[Table | str]:
        """Return the text output: each run's headline, its notes, and a table for each kind and section."""
        page: list[Table | str] = []
        for path, results in self._deduplicate_results().items():
            groups: dict[tuple[Table, str], list[tuple[str, ResultRow]]] = defaultdict(list)
            for result in results:
                for row in result.rows:
                    groups[row.table, row.section].append((path, row))
            if groups:
                page.append(_format_headline(path, results))
                page.append(" ".join(dict.fromkeys(note for result in results for note in result.notes)))
            for (table, section), rows in groups.items():
                title = f"{table.title}: {section}" if section else table.title
                page.append(_fill_table(table, title, rows))
        return page

    def build_flat_tables(self) -> list[Table]:
        """Return the CSV tables: one of each kind, with the rows of all runs."""
        groups: dict[Table, list[tuple[str, ResultRow]]] = defaultdict(list)
        for path, results in self._deduplicate_results().items():
            for result in results:
                for row in result.rows:
                    groups[row.table._replace(note="")].append((path, row))
        return [_fill_table(table, table.title, rows) for table, rows in groups.items()]

    def build_records(self) -> dict[str, list[dict[str, Any]]]:
        """Return the JSON records of all results by source, and each run's verdict counts."""
        records = defaultdict(list)
        for path, results in self._deduplicate_results().items():
            for result in results:
                if result.record:
                    records[result.source].append({"path": path, **result.record})
            if verdicts := _count_verdicts(results):
                records[f"{results[0].source}_verdicts"].append({"path": path, **verdicts})
        return dict(records)

    def get_timings(self) -> dict[tuple[str, str, str], list[BenchmarkTiming]]:
        """Return one timing from each run that measured it, by source, name and variant."""
        timings = defaultdict(list)
        for results in self._deduplicate_results().values():
            for result in results:
                for timing in result.timings:
                    timings[result.source, timing.name, timing.variant].append(timing)
        return dict(timings)

    def get_outcomes(self) -> dict[tuple[str, str], list[str]]:
        """Return each test case's verdict in every run, by source and name."""
        outcomes = defaultdict(list)
        for results in self._deduplicate_results().values():
            for result in results:
                if result.verdict:
                    outcomes[result.source, " ".join(result.key).strip()].append(result.verdict)
        return dict(outcomes)

    def _deduplicate_results(self) -> dict[str, list[BenchmarkResult]]:
        """Return the results by run path, without those whose readings repeat a result with at least as many."""
        runs = {path: dict(self._runs[path]) for path in sorted(self._runs)}
        readings_by_key: dict[tuple[str, ...], list[bytes]] = defaultdict(list)
        results_with_readings = [
            (path, result) for path, run in runs.items() for result in run.values() if result.measurement_digest
        ]
        for path, result in sorted(results_with_readings, key=lambda pair: -len(pair[1].measurement_digest)):
            longer_readings = readings_by_key[(result.source, *result.key)]
            if any(is_digest_prefix(result.measurement_digest, readings) for readings in longer_readings):
                del runs[path][result.key]
            else:
                longer_readings.append(result.measurement_digest)
        return {path: list(run.values()) for path, run in runs.items()}


def _count_verdicts(results: list[BenchmarkResult]) -> Counter[str]:
    return Counter(result.verdict for result in results if result.verdict)


def _format_headline(path: str, results: list[BenchmarkResult]) -> str:
    """Return a line with the tool, `path`, and the number of cases by verdict."""
    tool = next(row.table.tool for result in results for row in result.rows)
    headline = f"{tool} results in {path}"
    if not (verdicts := _count_verdicts(results)):
        return headline
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.most_common())
    return f"{headline}: {format_quantity(verdicts.total(), 'case')}, {counts}"


def _fill_table(table: Table, title: str, rows: list[tuple[str, ResultRow]]) -> Table:
    """Return `table` with `title`, the cells of `rows`, and an added column for their run paths."""
    cells = [[*(column.get_cell(row.cells) for column in table.columns), path] for path, row in rows]
    return table._replace(title=title, columns=(*table.columns, TableColumn("path")), rows=cells)
