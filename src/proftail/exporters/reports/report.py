"""The result of `report` in three formats: a text page, flat tables and a JSON document."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from proftail.aggregation.core.timeline import TimeBreakdown
from proftail.aggregation.offline.advice import Advice
from proftail.aggregation.offline.devices import DeviceRow, DeviceStep
from proftail.aggregation.offline.gaps import GapRow
from proftail.aggregation.offline.host_calls import HostCallRow
from proftail.aggregation.offline.kernel_summary import Grouping, KernelRanking
from proftail.aggregation.offline.ranks.summary import RankAnalysis
from proftail.common.table import Table
from proftail.exporters.reports import device_tables, link_table, rank_tables, summary_tables, tables
from proftail.exporters.reports.result_tables import ResultSet

_MAX_SECONDARY_ROWS = 5
_NO_ADVICE_NOTE = "No advice is given, because the results of a run are implausible; see the warnings."
_NO_COUNTERS_NOTE = "These kernels have no hardware counters to say what bounds them; see `proftail doctor`."


@dataclass(frozen=True)
class Report:
    """The result of `report`. `str()` returns the page that the command prints."""

    by: Grouping
    kernels: KernelRanking
    collectives: KernelRanking
    devices: list[DeviceRow]
    results: ResultSet
    warnings: list[str]
    steps: list[DeviceStep]
    gaps: list[GapRow]
    host_calls: list[HostCallRow]
    advice: list[Advice]
    ranks: RankAnalysis
    top: int | None = None  # `top` and `is_filtered` only shorten the text page.
    is_filtered: bool = False
    dump_only_counter_groups: Sequence[str] = ()  # Counter groups in the input that only `dump` prints.
    is_plausible: bool = True

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `--format json` prints. Each list of records is valid input for
        `pandas.DataFrame`.
        """
        return {
            "kernels": summary_tables.build_kernel_records(self.kernels, self.by),
            **{table.name: tables.build_records(table) for table in self._build_non_kernel_tables(list)},
            **self.results.build_records(),
            "warnings": self.warnings,
        }

    def build_flat_tables(self) -> list[Table]:
        """Return the tables that `--format csv` can print."""
        profile_tables = [
            summary_tables.build_kernel_table(self.kernels, self.by),
            *self._build_non_kernel_tables(_join_values),
        ]
        return profile_tables * bool(self.devices) + self.results.build_flat_tables()

    def build_page(self) -> list[Table | str]:
        """Return the paragraphs and tables of the text output. With a filter, those about all kernels are omitted."""
        kernel_rows, devices, is_unfiltered = self.kernels.rows, self.devices, not self.is_filtered
        breakdown = reduce(TimeBreakdown.add_breakdown, (row.split for row in devices), TimeBreakdown())
        secondary_row_limit = self.top and min(self.top, _MAX_SECONDARY_ROWS)
        summary_sentences = [
            summary_tables.format_headline(devices),
            device_tables.describe_steps(self.steps),
            device_tables.describe_idle_time(breakdown),
        ]
        advice = device_tables.describe_advice(
            self.advice, breakdown.profiled_ns or self.kernels.time_ns, secondary_row_limit
        )
        bottleneck_tables = [
            device_tables.build_step_table(self.steps, self.top),
            device_tables.build_gap_table(self.gaps, secondary_row_limit),
            device_tables.build_host_call_table(self.host_calls, secondary_row_limit),
        ]
        return [
            rank_tables.format_diagnosis(self.ranks) if is_unfiltered and self.is_plausible else "",
            " ".join(filter(None, summary_sentences)),
            *(advice if self.is_plausible else [_NO_ADVICE_NOTE]) * (is_unfiltered and bool(devices)),
            summary_tables.build_kernel_table(self.kernels, self.by),
            summary_tables.build_bound_table(self.kernels, self.by),
            self._describe_missing_counters() if kernel_rows and not any(row.measures for row in kernel_rows) else "",
            summary_tables.build_collective_table(self.collectives),
            *rank_tables.build_page_tables(self.ranks, self.top) * is_unfiltered,
            link_table.build_page_table(self.ranks.links, secondary_row_limit) if is_unfiltered else "",
            device_tables.build_device_table(devices, self.top) if breakdown.profiled_ns else "",
            *bottleneck_tables * is_unfiltered,
            *self.results.build_page(),
        ]

    def __str__(self) -> str:
        return tables.render_page(self.build_page())

    def _describe_missing_counters(self) -> str:
        if not (groups := " and ".join(self.dump_only_counter_groups)):
            return _NO_COUNTERS_NOTE
        return f"These kernels have {groups} counters, which only `proftail dump` shows."

    def _build_non_kernel_tables(self, format_list: Callable[[Sequence[Any]], Any]) -> list[Table]:
        """Return the CSV and JSON tables other than the kernels'. `format_list` converts a list of strings to a
        cell.
        """
        return [
            summary_tables.build_collective_table(self.collectives),
            device_tables.build_device_table(self.devices),
            device_tables.build_step_table(self.steps),
            device_tables.build_gap_table(self.gaps),
            device_tables.build_host_call_table(self.host_calls),
            device_tables.build_advice_table(self.advice, format_list),
            rank_tables.build_rank_table(self.ranks.ranks, format_list),
            rank_tables.build_group_table(self.ranks.groups, format_list),
            link_table.build_link_table(self.ranks.links),
        ]


def _join_values(values: Sequence[object]) -> str:
    return " ".join(map(str, values))
