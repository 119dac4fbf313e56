"""The implementation of `proftail dump`."""

import json
from typing import BinaryIO, TextIO

lazy from pyarrow import parquet

from proftail.api.arrow_loader import load_batches
from proftail.api.input import ProfileInput
from proftail.api.prescan import require_executions
from proftail.daemon.tailing.drop_reasons import ROUTINE_REASONS
from proftail.exporters.reports.dump import CsvDumpWriter, merge_headers
from proftail.exporters.reports.tables import format_quantity


def dump_csv(profile: ProfileInput, out: TextIO) -> list[str]:
    """Write the executions of `profile` to `out` as CSV, and return warnings. Raises `UserError` if there are none."""
    run_columns = []
    for run in profile.catalog.list_runs():
        run_columns.append(run.read_columns())
        run.release_parser()
    dump = CsvDumpWriter(merge_headers(run_columns), out)
    # The vendor prints impossible counters, so they are not dropped here.
    warnings = profile.read_runs(dump, ignored_drop_reasons=(*ROUTINE_REASONS, "impossible_counters")).warnings
    require_executions(profile, dump.row_count > 0)
    unattributed_warning = (
        f"no row for {format_quantity(dump.unattributed_count, 'task')} that no host record describes"
    )
    late_warning = f"{format_quantity(dump.late_row_count, 'row')} came too late to be put in order of start"
    return (
        [unattributed_warning] * bool(dump.unattributed_count) + [late_warning] * bool(dump.late_row_count) + warnings
    )


def dump_parquet(profile: ProfileInput, out: BinaryIO) -> list[str]:
    """Write the executions of `profile` to `out` as Parquet, and return warnings. Raises `UserError` if there are
    none.
    """
    batches = load_batches(profile)
    with parquet.ParquetWriter(out, batches.schema, compression="zstd") as writer:
        for batch in batches:
            writer.write_batch(batch)
    warnings: list[str] = json.loads(batches.schema.metadata[b"warnings"])
    return warnings
