"""Decides when and what the daemon saves and loads, and handles failures to do so."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from proftail.aggregation.core.metric_family import MetricFamily
from proftail.config.settings import Root, Settings
from proftail.daemon.logs import DeduplicatingLogger, log, take_dropped_lines
from proftail.daemon.pipeline import Pipeline
from proftail.daemon.self_metrics import build_family
from proftail.daemon.state.codec import pack_state, unpack_state
from proftail.daemon.state.high_water import HighWaterMarks
from proftail.daemon.state.pages import Pages, split_into_pages
from proftail.daemon.state.store import CHECKPOINT, PREVIOUS, PUBLISHED, DamagedStateError, StateStore
from proftail.daemon.tailing.files import FileDiagnostic

T = TypeVar("T")

RETRY_SECONDS = 10.0


class PendingWrite(NamedTuple):
    """The encoded content of one state file that is yet to be written."""

    name: str
    packed: bytes
    revision: int = 0  # Set only for a checkpoint.
    pages: Mapping[str, bytes] = {}
    taken_at: float = 0.0  # When the state was captured, which may be well before it is written.


class Checkpointer:
    """Loads the pipeline and prepares the writes of its state. Raises `UserError` for an unusable state directory.

    `write_files` may block on the disk, and runs on its own thread. All other methods require the pipeline's lock.
    """

    def __init__(self, settings: Settings, roots: Mapping[str, Root], now: float) -> None:
        self._store = StateStore(settings.state_dir) if settings.state_dir else None
        self._interval = settings.checkpoint_interval
        self._logger = DeduplicatingLogger()
        self._failures = self._counted_failures = 0
        self._published: Sequence[MetricFamily] = ()
        self._attempted_at = self._saved_at = now
        if self._store:
            self._try_store_operation(self._store.acquire_lock)
        try:
            self.pipeline, self._marks = self._load_pipeline(partial(Pipeline, settings, roots, now))
        except BaseException:
            self.close()
            raise
        self._earlier_revisions = 0  # The revisions of the pipelines before this one.
        # The revisions last prepared and last written. Several checkpoints may be pending.
        self._prepared_revision = self._saved_revision = self._revision
        self._epoch = self.pipeline.aggregator.series_epoch
        self._marks_epoch = self._epoch

    @property
    def is_saved(self) -> bool:
        return self._revision == self._saved_revision

    def apply_settings(self, settings: Settings, roots: Mapping[str, Root], now: float) -> None:
        """Transfer all state to a new pipeline, as a restart would. On an error nothing changes."""
        successor = Pipeline(settings, roots, now, unpack_state(pack_state(self.pipeline.save_state())))
        self._earlier_revisions = self._revision + 1
        self.pipeline, self._interval = successor, settings.checkpoint_interval
        successor.checkpoint_due_at = now

    def prepare_checkpoint(self, now: float, force: bool = False) -> list[PendingWrite]:
        """Return the write of a checkpoint if one is due. With `force`, any unsaved change makes one due."""
        pipeline = self.pipeline
        if not self._store or self.is_saved:
            self._saved_at = now
            return []
        is_retry = self._prepared_revision != self._saved_revision
        interval = min(self._interval, RETRY_SECONDS) if is_retry else self._interval
        if not force and now < pipeline.checkpoint_due_at and 0 <= now - self._attempted_at < interval:
            return []
        self._attempted_at, self._prepared_revision = now, self._revision
        self._epoch = pipeline.aggregator.series_epoch
        state, pages = pipeline.save_state(), Pages()
        state["catalog"] = split_into_pages(state["catalog"], pages)
        return [PendingWrite(CHECKPOINT, pack_state(state), self._revision, pages, now)]

    def prepare_publication(
        self, families: Sequence[MetricFamily], now: float
    ) -> tuple[list[MetricFamily], list[PendingWrite]]:
        """Return the families to publish for the aggregator's `families`, and the writes that must finish first."""
        pipeline, failures = self.pipeline, self._failures
        pipeline.self_metrics.increment_counter("checkpoint_failures", failures - self._counted_failures)
        self._counted_failures = failures
        pipeline.self_metrics.increment_counter("dropped_log_lines", take_dropped_lines())
        families = [*families, *pipeline.build_families()]
        if not self._store:
            return list(families), []
        # The set of series depends on timing, so a replay could not reproduce it.
        epoch = pipeline.aggregator.series_epoch
        writes = self.prepare_checkpoint(now, force=True) if epoch != self._epoch else []
        if epoch != self._marks_epoch and not pipeline.is_catching_up:
            self._marks.drop_absent(families)
            self._marks_epoch = epoch
        published_families = self._marks.apply_marks(families, pipeline.is_catching_up)
        if (counters := self._marks.save_state(published_families)) != self._published:
            self._published = counters
            writes.append(PendingWrite(PUBLISHED, pack_state(counters)))
        age = {"": 0.0 if self.is_saved else max(now - self._saved_at, 0.0)}
        return [*published_families, build_family("checkpoint_age_seconds", age)], writes

    def write_files(self, writes: Sequence[PendingWrite]) -> None:
        """Write `writes` to the store, and record the revision and time of a saved checkpoint. Failures do not
        raise.
        """
        for name, packed, revision, pages, taken_at in writes:
            assert self._store is not None
            written = self._try_store_operation(self._store.write_file, name, packed, pages)
            if not written:
                self._published = ()
            elif name == CHECKPOINT:
                self._saved_revision, self._saved_at = revision, taken_at
                if self._logger.clear_key("write"):
                    log.info("state is being saved again")

    def lock_directory(self) -> None:
        """Lock the state directory, or raise `OSError` or `UserError`. This may block."""
        if self._store:
            self._store.acquire_lock()

    def has_saved(self, writes: Sequence[PendingWrite]) -> bool:
        return all(write.revision <= self._saved_revision for write in writes)

    def close(self) -> None:
        if self._store:
            self._store.close()

    @property
    def _revision(self) -> int:
        return self._earlier_revisions + self.pipeline.revision

    def _try_store_operation(self, action: Callable[..., None], *arguments: object) -> bool:
        """Call `action` with `arguments` and return whether it succeeded. An OSError is counted and logged."""
        assert self._store is not None
        try:
            action(*arguments)
        except OSError as error:
            self._failures += 1
            event = "cannot save state; counting goes on, but a restart will read again"
            self._logger.log_warning("write", event, path=self._store.directory, cause=error.strerror)
            return False
        return True

    def _load_pipeline(self, build: Callable[[Any], Pipeline]) -> tuple[Pipeline, HighWaterMarks]:
        """Return the restored pipeline and its high-water marks.

        Damaged files are quarantined only after all files are read, so a `UserError` leaves the directory unchanged.
        """
        if not (store := self._store):
            return build(None), HighWaterMarks()
        errors_by_file: dict[str, str] = {}

        def read_file(name: str, build: Callable[[Any], T]) -> T | None:
            """Return the state file `name` as built by `build`. If it is corrupt, record the error and return None."""
            try:
                return store.read_file(name, build)
            except DamagedStateError as error:
                errors_by_file[name] = f"{error}; set aside as {name}.damaged"
                return None

        loaded = read_file(CHECKPOINT, build) or read_file(PREVIOUS, build)
        is_lost = bool(errors_by_file) and not loaded
        marks = read_file(PUBLISHED, HighWaterMarks)
        if is_lost:  # Counters restart from zero, and might not exceed the marks for weeks.
            marks = None
            store.quarantine_file(PUBLISHED)
        pipeline = loaded or build(None)
        for name, message in errors_by_file.items():
            store.quarantine_file(name)
            pipeline.report_diagnostics([FileDiagnostic(str(store.directory / name), "checkpoint_damaged", message)])
        if loaded:
            log.info("checkpoint loaded", runs=len(loaded.tailer.index.runs))
        return pipeline, marks or HighWaterMarks()
