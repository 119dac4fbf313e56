"""Orders the runs for reading, and limits the memory of their parsers."""

import gc
from collections.abc import Container, Iterable

from proftail.config.tailing_options import TailingOptions
from proftail.daemon.tailing.run import Run

LIVE_SECONDS = 60.0
ROUNDS_PER_TIME_SLICE = 4
NEW_PARSER_BYTES = 1 << 20
SMALL_RUN_BYTES = 4 << 20


def sort_by_priority(runs: Iterable[Run], now: float, options: TailingOptions, round_number: int) -> list[Run]:
    """Return `runs` in reading order: live runs first, then the backlog one run at a time, oldest first.

    A run that has used a time slice moves behind the others. A live run still has priority in every second round,
    because the profiler may delete its oldest slice files.
    """

    def get_priority(run: Run) -> tuple[bool, int, bool, bool, float]:
        """Return the sort key of `run`: live runs first, then those with fewer used time slices, open readers and older
        data.
        """
        idle_seconds, used_time_slices = now - run.changed_at, run.schedule.round_count // ROUNDS_PER_TIME_SLICE
        is_live = idle_seconds < LIVE_SECONDS and run.backlog_bytes < options.max_live_backlog_bytes
        has_priority = is_live and (not used_time_slices or round_number % 2 == 0)
        is_open = run.reader is not None
        timestamp = run.schedule.planned_at if has_priority and is_open else run.location.modified_at
        return (
            not has_priority,
            used_time_slices,
            not has_priority and idle_seconds >= options.settle_seconds,
            not is_open,
            timestamp,
        )

    return sorted(runs, key=get_priority)


class ParserMemoryBudget:
    """A memory budget that the parsers of all runs share."""

    def __init__(self, options: TailingOptions) -> None:
        self._options = options
        self._open_sizes: dict[Run, int] = {}  # Bytes by run, least recently read first.
        self._packed_sizes: dict[Run, int] = {}
        self._open_bytes = self._packed_bytes = self._garbage_bytes = 0

    def has_capacity_for(self, run: Run) -> bool:
        """Return whether the budget allows `run` to open a parser."""
        if run in self._open_sizes or run in self._packed_sizes:
            return True
        is_small = run.size < SMALL_RUN_BYTES
        return self._packed_bytes < self._options.max_packed_bytes and (
            is_small or self._open_bytes < self._options.max_open_bytes
        )

    def update_usage(self, run: Run) -> None:
        """Update the memory usage of `run`. Call it after each read, and after its reader is closed."""
        previous_bytes = self._open_sizes.pop(run, 0)
        self._open_bytes -= previous_bytes
        self._packed_bytes -= self._packed_sizes.pop(run, 0)
        if run.reader and run.reader.parser:
            self._open_sizes[run] = NEW_PARSER_BYTES + run.reader.parser.buffered_bytes
            self._open_bytes += self._open_sizes[run]
        else:
            self._garbage_bytes += previous_bytes
            if run.reader:
                self._packed_sizes[run] = run.reader.packed_bytes
                self._packed_bytes += self._packed_sizes[run]
        if self._garbage_bytes > self._options.max_open_bytes // 2:
            self.collect_garbage()

    def release_removed_runs(self, run_ids: Container[str]) -> None:
        """Release the memory of the runs whose id is not in `run_ids`."""
        for run in [run for run in (*self._open_sizes, *self._packed_sizes) if run.id not in run_ids]:
            self.update_usage(run)

    def pack_idle_parsers(self, now: float) -> None:
        """Compress the least recently used parsers that are not due, until the budget is met."""
        for run in list(self._open_sizes) if self._open_bytes >= self._options.max_open_bytes else ():
            if self._open_bytes >= self._options.max_open_bytes and run.reader and run.schedule.due_at > now:
                run.reader.pack_parser()
                run.schedule.invalidate_plan()
                self.update_usage(run)

    def collect_garbage(self) -> None:
        """Run the garbage collector if parsers were discarded.

        A parser may hold reference cycles, and automatic collection counts objects, not array bytes.
        """
        if self._garbage_bytes:
            self._garbage_bytes = 0
            gc.collect()
