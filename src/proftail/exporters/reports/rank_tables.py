"""The part of `report` about a job's ranks: the diagnosis, and the tables of ranks and groups."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from proftail.aggregation.offline.ranks.descriptions import format_reason, format_title
from proftail.aggregation.offline.ranks.diagnosis import MIN_DELAY_SHARE, Finding
from proftail.aggregation.offline.ranks.summary import (
    GroupRow,
    RankAnalysis,
    RankKey,
    RankRow,
    build_rank_key,
    format_ranks,
)
from proftail.common.table import Table, TableColumn, build_table
from proftail.exporters.reports import tables

MAX_LISTED_RANKS = 16  # With more, the page summarizes them.
MAX_MISSING_RANKS = 1024  # Each row repeats the list.
_MAX_FINDINGS = 3
_RANK_NOTE = "Wait: for a later member of a collective. Caused: the others' wait when this rank arrived last."

type ListFormatter = Callable[[Sequence[Any]], Any]


def format_diagnosis(analysis: RankAnalysis) -> str:
    """Return the paragraph that opens the report, or "" if no collective was matched across ranks."""
    if not (analysis.has_matches or analysis.findings):
        return ""
    sentences = [
        f"{format_title(finding)}: {'up to ' * finding.is_upper_bound}{_format_cost(finding)}. {format_reason(finding)}"
        for finding in analysis.findings[:_MAX_FINDINGS]
    ] or [f"No rank delays its peers by {MIN_DELAY_SHARE:.0%} of the time or more."]
    if analysis.bubble_share >= MIN_DELAY_SHARE:
        sentences.append(
            f"Even the busiest rank waits for {analysis.bubble_share:.0%} of the time, which is the pipeline's bubble "
            "and no fault of a rank."
        )
    communication_ns = sum(row.communication_ns for row in analysis.ranks)
    wait_ns = sum(row.wait_ns for row in analysis.ranks)
    total_ms, wait_ms = (tables.format_milliseconds(time_ns / 1e9) for time_ns in (communication_ns, wait_ns))
    sentences.append(f"Of {total_ms} ms in collectives, {wait_ms} ms is waiting for another rank.")
    if missing_ranks := max((row.missing_ranks for row in analysis.ranks), key=len):
        sentences.append(
            f"This compares only the ranks in the input: waiting for the others ({format_ranks(missing_ranks)}) counts "
            "as transfer."
        )
    return " ".join(sentences)


def build_rank_table(rows: Sequence[RankRow], format_list: ListFormatter = list, note: str = "") -> Table:
    """Return the table of wait and transfer time by rank. `format_list` converts list cells, and `note` is appended."""
    has_several_jobs = len({row.key[:3] for row in rows}) > 1
    columns: list[TableColumn[RankRow]] = [
        TableColumn("rank", "Rank", str, lambda row: row.key.rank),
        TableColumn("", "Job", getter=lambda row: format_job(row.key) if has_several_jobs else None),
        TableColumn("host", "Host", getter=lambda row: row.key.host or None),
        TableColumn("device", "Device", str, lambda row: row.key.device),
        TableColumn("stage", "Stage", str, lambda row: row.stage),
        TableColumn(
            "communication_seconds", "Comm ms", tables.format_milliseconds, lambda row: row.communication_ns / 1e9
        ),
        TableColumn("wait_seconds", "Wait ms", tables.format_milliseconds, lambda row: row.wait_ns / 1e9),
        TableColumn(
            "transfer_seconds", "Transfer ms", tables.format_milliseconds, lambda row: _get_transfer_ns(row) / 1e9
        ),
        TableColumn(
            "caused_wait_seconds", "Caused ms", tables.format_milliseconds, lambda row: row.caused_wait_ns / 1e9
        ),
        *build_job_columns(),
        TableColumn("pod", getter=lambda row: row.key.pod or None),
        TableColumn("missing_ranks", getter=lambda row: format_list(row.missing_ranks[:MAX_MISSING_RANKS])),
        TableColumn("missing_rank_count", getter=lambda row: len(row.missing_ranks)),
    ]
    return build_table("ranks", "Wait and transfer by rank", columns, rows, f"{_RANK_NOTE} {note}".strip())


def build_group_table(rows: Sequence[GroupRow], format_list: ListFormatter = list, top: int | None = None) -> Table:
    """Return the table of the first `top` communication groups. `format_list` converts list cells."""
    columns: list[TableColumn[GroupRow]] = [
        TableColumn("group", "Group", getter=lambda row: row.group),
        TableColumn("group_name", "Name", getter=lambda row: row.name or None),
        TableColumn("", "Ranks", getter=lambda row: format_ranks(sorted(row.ranks))),
        TableColumn("ranks", getter=lambda row: format_list(row.ranks)),
        TableColumn("calls", "Calls", tables.format_count, lambda row: row.calls),
        TableColumn("wait_seconds", "Wait ms", tables.format_milliseconds, lambda row: row.wait_ns / 1e9),
        TableColumn("transfer_seconds", "Transfer ms", tables.format_milliseconds, lambda row: row.transfer_ns / 1e9),
        TableColumn("last_rank", "Mostly last", str, lambda row: row.last_rank),
        TableColumn("missing_ranks", getter=lambda row: format_list(row.missing_ranks)),
        TableColumn("window", getter=lambda row: row.window_index),
        *build_job_columns(),
    ]
    note = tables.format_truncation_note(len(rows) - len(rows[:top]), "group")
    return build_table("groups", "Groups by wait time", columns, rows[:top], note)


def build_page_tables(analysis: RankAnalysis, top: int | None) -> list[Table]:
    """Return the tables for the page. With `top` and over `MAX_LISTED_RANKS` ranks, only outliers have a row."""
    if not analysis.has_matches:
        return []
    rows = analysis.ranks
    groups = build_group_table(sorted(analysis.groups, key=lambda row: -row.wait_ns), top=top)
    if top is None or len(rows) <= MAX_LISTED_RANKS:
        return [build_rank_table(rows), groups]
    outliers = select_outliers(analysis, top)
    note = tables.format_truncation_note(len(rows) - len(outliers), "rank")
    return [
        _build_summary_table("Stage", rows, lambda row: "" if row.stage is None else str(row.stage), top),
        _build_summary_table("Host", rows, lambda row: row.key.host, top),
        build_rank_table(outliers, note=note),
        groups,
    ]


def select_outliers(analysis: RankAnalysis, top: int) -> list[RankRow]:
    """Return the ranks that findings name, then those that cause the most waiting, up to `top` or the page's limit."""
    named_keys = {build_rank_key(run) for finding in analysis.findings for run in finding.runs}
    rows = sorted(analysis.ranks, key=lambda row: (row.key not in named_keys, -row.caused_wait_ns))
    return rows[: min(top, MAX_LISTED_RANKS)]


def _build_summary_table(heading: str, rows: Sequence[RankRow], get_label: Callable[[RankRow], str], top: int) -> Table:
    """Return the means of `rows` by label, with the labels that wait least first."""
    rows_by_label: dict[tuple[str, str], list[RankRow]] = defaultdict(list)
    for row in rows:
        if label := get_label(row):
            rows_by_label[format_job(row.key), label].append(row)

    def build_mean_column(title: str, get_ns: Callable[[RankRow], int]) -> TableColumn[tuple[str, str]]:
        return TableColumn(
            "", title, tables.format_milliseconds, lambda key: statistics.fmean(map(get_ns, rows_by_label[key])) / 1e9
        )

    wait_column = build_mean_column("Wait ms", lambda row: row.wait_ns)
    has_several_jobs = len({job for job, _ in rows_by_label}) > 1
    columns: list[TableColumn[tuple[str, str]]] = [
        TableColumn("", heading, getter=lambda key: key[1]),
        TableColumn("", "Job", getter=lambda key: key[0] if has_several_jobs else None),
        TableColumn("", "Ranks", getter=lambda key: format_ranks([row.key.rank for row in rows_by_label[key]])),
        build_mean_column("Compute ms", lambda row: row.compute_ns),
        build_mean_column("Idle ms", lambda row: row.idle_ns),
        wait_column,
        build_mean_column("Transfer ms", _get_transfer_ns),
        build_mean_column("Caused ms", lambda row: row.caused_wait_ns),
    ]
    keys = sorted(rows_by_label, key=wait_column.get_cell)
    note = tables.format_truncation_note(len(keys) - len(keys[:top]), heading.lower())
    return build_table("", f"The mean rank of each {heading.lower()}, least waiting first", columns, keys[:top], note)


def build_job_columns() -> list[TableColumn[Any]]:
    return [
        TableColumn("workload", getter=lambda row: row.key.workload),
        TableColumn("namespace", getter=lambda row: row.key.namespace or None),
        TableColumn("job_id", getter=lambda row: row.key.job_id or None),
    ]


def _format_cost(finding: Finding) -> str:
    if finding.step_delay_ns is None:
        return f"{tables.format_milliseconds(finding.delay_ns / 1e9)} ms, {finding.share:.0%} of the time"
    return f"{tables.format_milliseconds(finding.step_delay_ns / 1e9)} ms per step ({finding.share:.0%})"


def format_job(key: RankKey) -> str:
    return " ".join(filter(None, (key.workload, key.namespace, key.job_id)))


def _get_transfer_ns(row: RankRow) -> int:
    return row.communication_ns - row.wait_ns
