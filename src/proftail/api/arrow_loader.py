"""Loads executions as Arrow data, which pandas, Polars and DuckDB read without conversion."""

from collections.abc import Iterator

lazy import pyarrow as pa  # It takes 50 MB, which the other functions seldom need.

from proftail.aggregation.core.collectives.lookup import WaitLookup
from proftail.api.input import Paths, open_input
from proftail.api.prescan import prescan_input
from proftail.config.settings import Settings
lazy from proftail.exporters.reports.arrow_batches import ArrowBatchBuilder


def load(paths: Paths, *, step_kernel: str = "", settings: Settings | None = None) -> pa.Table:
    """Return a table with one row per execution at or below `paths`: the rows of `proftail dump`.

    Warnings about skipped data are a JSON list in `schema.metadata[b"warnings"]`. Raises `UserError` if there are no
    executions.
    """
    return load_batches(paths, step_kernel=step_kernel, settings=settings).read_all()


def load_batches(paths: Paths, *, step_kernel: str = "", settings: Settings | None = None) -> pa.RecordBatchReader:
    """Return the rows of `load` as a stream, in bounded memory. The input is read once now, and again on iteration."""
    profile = open_input(paths, settings)
    prescan, warnings = prescan_input(profile, profile.resolve_step_kernel(step_kernel), include_collectives=True)
    batch_builder = ArrowBatchBuilder(
        profile.settings.create_name_normalizer(),
        prescan.steps,
        prescan.counter_keys,
        warnings,
        waits=WaitLookup(prescan.match_windows()),
    )

    def generate_batches() -> Iterator[pa.RecordBatch]:
        for run in profile.iterate_runs():
            for _ in run.read_incrementally(batch_builder):
                yield from batch_builder.drain_batches()

    return pa.RecordBatchReader.from_batches(batch_builder.schema, generate_batches())
