"""The `links` table of `report`."""

from collections.abc import Sequence

from proftail.aggregation.offline.ranks.summary import LinkRow
from proftail.common.table import Table, TableColumn, build_table
from proftail.exporters.reports import tables
from proftail.exporters.reports.rank_tables import build_job_columns, format_job
from proftail.parsers.transfers import Transport

_NOTE = "The source is the rank that ran the transfer. Small transfers measure latency, not bandwidth."


def build_link_table(rows: Sequence[LinkRow], title: str = "", note: str = "") -> Table:
    """Return the table of transfers, bytes, time and bandwidth by source rank, destination rank and transport."""
    has_several_jobs = len({row.key[:3] for row in rows}) > 1
    columns: list[TableColumn[LinkRow]] = [
        TableColumn("source_rank", "Source", str, lambda row: row.key.rank),
        TableColumn("destination_rank", "Destination", str, lambda row: row.destination_rank),
        TableColumn("", "Job", getter=lambda row: format_job(row.key) if has_several_jobs else None),
        TableColumn("transport", "Transport", getter=lambda row: row.transport.name),
        TableColumn("transfers", "Transfers", tables.format_count, lambda row: row.totals.transfer_count),
        TableColumn("bytes", "MB", lambda size: tables.format_decimal(size / 1e6), lambda row: row.totals.size_bytes),
        TableColumn("seconds", "Time ms", tables.format_milliseconds, lambda row: row.totals.time_ns / 1e9),
        TableColumn("bytes_per_second", "GB/s", tables.format_giga, lambda row: row.totals.bytes_per_second),
        TableColumn("host", "Source host", getter=lambda row: row.key.host or None),
        TableColumn("device", getter=lambda row: row.key.device),
        *build_job_columns(),
    ]
    return build_table("links", title, columns, rows, note)


def build_page_table(rows: Sequence[LinkRow], top: int | None) -> Table:
    """Return the `top` links between different devices that took the most time."""
    rows = sorted((row for row in rows if row.transport is not Transport.LOCAL), key=lambda row: -row.totals.time_ns)
    truncation_note = tables.format_truncation_note(len(rows) - len(rows[:top]), "link")
    return build_link_table(rows[:top], "Links between devices by time", f"{_NOTE} {truncation_note}".strip())
