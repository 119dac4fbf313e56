"""Plans the reads of one run's streams, verifies their results, and manages the run's parser."""

from collections.abc import Container, Iterator, Mapping, Sequence
from enum import Enum
from pathlib import PurePath

from proftail.config.tailing_options import TailingOptions
from proftail.daemon.state.codec import compress_state, decompress_state
from proftail.daemon.state.parser_states import restore_parser, save_parser
from proftail.daemon.tailing.files import SAMPLE_BYTES, FileChunk, FileDiagnostic, FileMetadata, FileReadRequest
from proftail.daemon.tailing.streams import FileStream, StreamReadResult, StreamSegment, format_slice_path
from proftail.daemon.tailing.timeouts import TimeoutPolicy
from proftail.parsers.base import Parser, ReadStatus
from proftail.parsers.state import State

MAX_KEPT_PARSER_BYTES = 64 << 10  # An idle parser up to this compressed size is kept instead of replayed.

StreamFiles = Mapping[str, Mapping[int, FileMetadata]]


class NextAction(Enum):
    """The action that a run needs after a read."""

    READ = "more"  # Read again immediately.
    WAIT = "wait"  # Wait for a timeout or a file change.
    IDLE = "rest"  # It is fully read, and has ended or reached the idle timeout.


class RunStreamReader:
    """Reads one run without doing I/O: `plan_reads` returns requests, and `accept_chunks` takes their results.

    A released reader keeps only its read positions. If the run grows again, a new parser is fed the bytes up to those
    positions in a *replay*, whose output is discarded.
    """

    def __init__(self, parser_class: type[Parser], path: str, options: TailingOptions, is_one_shot: bool) -> None:
        self.parser_class = parser_class
        self.path = path
        self.parser: Parser | None = None
        self.timeout_policy = TimeoutPolicy(options.settle_seconds, is_one_shot)
        self._options = options
        self._streams: dict[str, FileStream] = {}
        self._unread_bytes: dict[str, int] = {}
        self._pending_streams: dict[str, FileStream] = {}  # The streams with pending parts.
        self._emptied_at: dict[str, float] = {}
        self._replay_streams: dict[str, FileStream] = {}
        self._packed_parser: bytes | None = None
        self._packed_pending_count: int | None = None  # Set while the parser is compressed to save memory.
        self._was_interrupted = False  # The parser was discarded before any of its waits timed out.
        self._rollback_state: State = {}  # The stream states before the latest read.
        self._reported_diagnostic: FileDiagnostic | None = None
        self._is_inaccessible = False
        self._timed_out_streams: set[str] = set()
        self._requested_streams: Container[str] = ()  # The streams that the parser requested in the latest plan.
        self._failing_paths: set[str] = set()  # Files whose last read failed.

    @property
    def backlog_bytes(self) -> int:
        return sum(self._unread_bytes[name] for name in self._pending_streams)

    @property
    def pending_count(self) -> int:
        return self.parser.pending_count if self.parser else self._packed_pending_count or 0

    @property
    def packed_bytes(self) -> int:
        return len(self._packed_parser or b"")

    @property
    def needs_polling(self) -> bool:
        """Whether the reader waits for something other than a deadline or a change that a scan detects."""
        return bool(
            self._failing_paths or self._is_inaccessible or (self.pending_count and not self.parser_class.SOURCE_KIND)
        )

    @property
    def vanished_bytes(self) -> int:
        return sum(stream.vanished_bytes for stream in self._streams.values())

    @property
    def incomplete_reason(self) -> str:
        """The key of `INCOMPLETE_REASONS` that applies once all waits have ended, or an empty string."""
        if self._failing_paths or (self.parser and self.parser.is_unreadable):
            return "unreadable"
        if self.timeout_policy.has_temporary_file:
            return "missing_files"
        if diagnostic := self._find_absent_file():
            return diagnostic.reason
        is_blocked = self.parser_class.NUMBERED_PARTS and self.backlog_bytes > 0
        return "missing_files" if is_blocked or self.timeout_policy.is_awaiting_files else ""

    def is_overdue(self, now: float) -> bool:
        """Return whether raw data that should be complete by `now` lacks a file."""
        return (
            self.parser_class.NUMBERED_PARTS
            and self.timeout_policy.is_overdue(now)
            and self._find_absent_file() is not None
        )

    @property
    def is_replaying(self) -> bool:
        return bool(self._replay_streams)

    @property
    def has_late_bytes(self) -> bool:
        """Whether some bytes on disk arrived after their position was skipped, and were not read."""
        return any(stream.late_bytes for stream in self._streams.values())

    def get_stream_path(self, name: str) -> str | None:
        """Return the path of the most recently read file of the stream `name`, or None."""
        return self._streams[name].path if name in self._streams else None

    def set_files(self, files: StreamFiles, now: float) -> None:
        """Replace the files of all streams, after the run was discovered, moved or deleted."""
        is_one_file = any(candidate.path == self.path for parts in files.values() for candidate in parts.values())
        for file in (file for parts in files.values() for file in parts.values()):
            self.timeout_policy.record_file(file)
        for name in sorted(files.keys() | self._streams.keys()):  # Reads follow this order.
            if is_one_file and name not in files:
                self._streams[name].clear_expected_sizes()  # The file continues under another stream name.
            self._get_or_create_stream(name).set_files(files.get(name, {}))
            self._refresh_stream(name, now)
            self.timeout_policy.record_growth(name, now)
        if self._replay_streams:
            self.parser, self._replay_streams = None, {}

    def update_file(self, name: str, part: int, file: FileMetadata | None, now: float) -> None:
        """Record that `part` of the stream `name` was created or changed, or deleted if `file` is None."""
        stream = self._get_or_create_stream(name)
        if file == stream.files.get(part):
            return
        if file:
            self.timeout_policy.record_file(file)
            self.timeout_policy.record_growth(name, now, stream.is_out_of_order(part))
        stream.update_file(part, file)
        self._refresh_stream(name, now)

    def plan_reads(self, now: float, is_inaccessible: bool) -> list[FileReadRequest]:
        """Return the next read requests. `is_inaccessible` means that a directory of the run cannot be listed."""
        self._is_inaccessible, self._rollback_state = is_inaccessible, {}
        if self._packed_pending_count is not None:
            self.parser, self._packed_pending_count = self._create_parser(), None
        progress = self.get_read_status(now)
        self._timed_out_streams = {
            stream_name
            for stream_name, pending_stream in self._pending_streams.items()
            if self.timeout_policy.may_skip_gap(pending_stream, now)
        }
        if self.parser is None:
            verification_requests = [
                request
                for name in sorted(self._pending_streams)
                for request in self._pending_streams[name].plan_verification()
            ]
            if verification_requests or (self._has_started and not self.backlog_bytes):
                return verification_requests
            self.parser = self._create_parser()
            progress = self.get_read_status(now)
        requested_streams = self._requested_streams = self.parser.get_read_requests(progress)
        streams = self._replay_streams or self._pending_streams
        # The parser never requests a stream without unread bytes, but it may have a change to verify.
        streams_to_verify = {name: 0 for name in sorted(streams) if not progress.unread_bytes[name]}
        requests: list[FileReadRequest] = []
        remaining_bytes = self._options.max_step_bytes
        for name, budget in {**requested_streams, **streams_to_verify}.items():
            if name in streams and remaining_bytes > 0:
                stream_requests = streams[name].plan_reads(min(budget, remaining_bytes), self._may_skip_gap(name))
                remaining_bytes -= sum(request.size + 2 * SAMPLE_BYTES for request in stream_requests)
                requests += [request._replace(prefetch=self.parser.prefetch_file) for request in stream_requests]
        return requests

    def accept_chunks(
        self,
        requests: Sequence[FileReadRequest],
        chunks: list[FileChunk | OSError],
        result: StreamReadResult,
        now: float,
    ) -> Iterator[StreamSegment]:
        """Yield the verified segments for the parser. `chunks` is emptied progressively, to free memory."""
        invalidated_streams: set[str] = set()
        self._rollback_state = {
            name: self._streams[name].save_state() for name in {request.stream for request in requests}
        }
        for request in requests:
            chunk, stream = chunks.pop(0), (self._replay_streams or self._streams)[request.stream]
            if request.stream in invalidated_streams:
                continue
            if isinstance(chunk, OSError):
                self._record_read_error(stream, request, chunk, result)
                invalidated_streams.add(request.stream)
                continue
            self._failing_paths.discard(request.file.path)
            if self.parser is None:
                stream.verify_chunk(request, chunk, self._may_skip_gap(request.stream), result)
            elif (segment := stream.accept_chunk(request, chunk, self._may_skip_gap(request.stream), result)) is None:
                invalidated_streams.add(request.stream)
            elif segment.data:
                result.read_bytes += len(segment.data)
                yield segment
        for name in {request.stream for request in requests}:
            self._refresh_stream(name, now)

    def get_read_status(self, now: float) -> ReadStatus:
        """Update the run's timeout, and return the parser's `ReadStatus` at `now`: each stream's unread bytes, and
        whether the settle timeout (quiet) and the long timeout (overdue) have expired. A replay uses no timeouts.
        """
        if self._replay_streams:
            unread = {name: stream.unread_bytes for name, stream in self._replay_streams.items()}
            is_quiet = not self._was_interrupted or any(unread.values())
            return ReadStatus(unread, now, is_quiet, overdue=is_quiet)
        if self._failing_paths:
            self._failing_paths &= {
                candidate.path
                for pending_stream in self._pending_streams.values()
                for candidate in pending_stream.pending_parts.values()
            }
        self.timeout_policy.update_timeout(
            self._streams.values(), self.parser, self._is_inaccessible or bool(self._failing_paths), now
        )
        return self.timeout_policy.get_read_status(self._unread_bytes, not self._pending_streams, now)

    def get_next_action(self, result: StreamReadResult, progress: ReadStatus) -> NextAction:
        """Return the run's next action after a drain with `progress`. Add permanently missing files to `result`."""
        action = self._choose_next_action(result, progress)
        is_final = action is NextAction.IDLE or (action is NextAction.WAIT and self.is_overdue(progress.now))
        if is_final and self.parser_class.NUMBERED_PARTS:
            if (diagnostic := self._find_absent_file()) and diagnostic != self._reported_diagnostic:
                result.diagnostics.append(diagnostic)
            self._reported_diagnostic = diagnostic
        return action

    def _choose_next_action(self, result: StreamReadResult, progress: ReadStatus) -> NextAction:
        """Return whether to read again now, wait for data, or make the run idle. This may also end a replay, advance
        the timeout stage, and report late bytes in `result`.
        """
        parser = self.parser
        requested_streams = (
            [
                stream_name
                for stream_name in parser.get_read_requests(progress)
                if progress.unread_bytes.get(stream_name)
            ]
            if parser
            else []
        )
        # Even a drain without output can unblock a stream. A stream that was just requested is blocked on disk.
        has_new_request = any(name not in self._requested_streams for name in requested_streams)
        if self._replay_streams:
            if not (result.has_progress or result.has_rows or has_new_request):
                self._replay_streams, self._was_interrupted = {}, False
            return NextAction.READ
        for stream in self._streams.values():
            stream.report_late_bytes(result)
        has_progress = result.has_progress or has_new_request
        if progress.quiet and self.timeout_policy.advance_stage(
            has_progress, bool(self._pending_streams), progress.now
        ):
            return NextAction.READ
        if parser is None:
            if result.has_progress or (self.backlog_bytes and not self._failing_paths):
                return NextAction.READ
            return NextAction.WAIT if self._pending_streams else NextAction.IDLE
        if has_new_request or ((result.has_progress or result.has_rows) and (progress.quiet or requested_streams)):
            return NextAction.READ
        if self.timeout_policy.is_one_shot or (
            self.timeout_policy.is_awaiting_files and self.timeout_policy.is_idle(progress.now)
        ):
            return NextAction.IDLE
        if not progress.quiet:
            return NextAction.WAIT
        if self._pending_streams:
            # Without a usable control file, the parser never requests the other streams.
            is_blocked = self.parser_class.NUMBERED_PARTS and self.backlog_bytes > 0 and not requested_streams
            has_timed_out = self.timeout_policy.is_overdue(progress.now) or self.timeout_policy.is_idle(progress.now)
            return NextAction.IDLE if is_blocked and has_timed_out else NextAction.WAIT
        if parser.is_finished:
            return NextAction.IDLE if progress.complete else NextAction.READ
        return NextAction.IDLE if self.timeout_policy.is_idle(progress.now) else NextAction.WAIT

    def remove_deleted_streams(self, deleted_before: float, result: StreamReadResult) -> list[str]:
        """Remove the streams whose files were deleted before `deleted_before`, and return their names.

        A source that rotates its files has one stream per file, so their number is otherwise unbounded.
        """
        names = [name for name, emptied_at in self._emptied_at.items() if emptied_at < deleted_before]
        for name in names:
            del self._emptied_at[name], self._unread_bytes[name]
            if vanished_bytes := self._streams.pop(name).vanished_bytes:
                result.output.skipped_bytes["deleted"] += vanished_bytes
        return names

    def pack_parser(self) -> None:
        """Compress the parser to free its memory until the next `plan_reads`."""
        if self.parser and not self._replay_streams:
            self._packed_parser, self._packed_pending_count = (
                compress_state(save_parser(self.parser)),
                self.pending_count,
            )
            self.parser = None

    def commit_read(self) -> None:
        """Confirm that the output of the latest read has been delivered, so it is never rolled back."""
        self._rollback_state = {}

    def roll_back_and_release(self) -> bytes:
        """Like `release_state`, after a parser failure: the latest read is rolled back and will be repeated."""
        for name, stream_state in self._rollback_state.items():
            self._streams[name].restore_state(stream_state)
        self._was_interrupted |= self._packed_parser is None
        return self.release_state(keep_parser=False)

    def release_state(self, keep_parser: bool) -> bytes:
        """Return the compressed state that is needed to resume. The reader must not be used afterwards."""
        self._was_interrupted |= self.timeout_policy.is_awaiting_files
        if keep_parser and self.parser is not None and not self._replay_streams:
            packed = compress_state(save_parser(self.parser))
            self._packed_parser = packed if len(packed) <= MAX_KEPT_PARSER_BYTES else None
        self.parser = None
        return compress_state(self.save_state())

    def save_state(self) -> State:
        """Return the stream positions and the parser state. The live parser's state is omitted during a replay."""
        return {
            "streams": {name: stream.save_state() for name, stream in self._streams.items()},
            "parser": save_parser(self.parser) if self.parser and not self._replay_streams else None,
            "kept_parser": self._packed_parser,
            "packed_pending": self._packed_pending_count,
            "was_cut": self._was_interrupted,
        }

    def restore_state(self, state: State) -> None:
        """Restore the stream positions from `state`, and recreate the parser if one was saved."""
        for name, stream_state in state["streams"].items():
            self._get_or_create_stream(name).restore_state(stream_state)
        self._packed_parser, self._packed_pending_count = state["kept_parser"], state["packed_pending"]
        self._was_interrupted = state["was_cut"]
        if state["parser"] is not None:
            self.parser = self.parser_class(PurePath(self.path), self._options)
            restore_parser(self.parser, state["parser"])

    @property
    def _has_started(self) -> bool:
        return any(stream.has_started for stream in self._streams.values())

    def _find_absent_file(self) -> FileDiagnostic | None:
        """Return the most direct evidence that a file of the run is absent or truncated."""
        if self.timeout_policy.has_temporary_file:
            return FileDiagnostic(
                self.path, "missing_files", "a file still has a temporary name, so a copy is unfinished"
            )
        for stream in self._streams.values():
            if description := stream.describe_current_gap():
                return FileDiagnostic(self.path, "lost_slices", description)
        for path in sorted(self.timeout_policy.missing_files.absent_slices):
            file_match = self.parser_class.match_file(PurePath(path), bytes)
            if file_match and not (
                file_match.stream in self._streams
                and self._streams[file_match.stream].has_reached_part(file_match.part)
            ):
                return FileDiagnostic(self.path, "lost_slices", f"{format_slice_path(path)} is missing")
        if self.parser and (description := self.parser.incomplete_reason):
            return FileDiagnostic(self.path, "missing_files", description)
        return None

    def _may_skip_gap(self, name: str) -> bool:
        return bool(self._replay_streams) or name in self._timed_out_streams

    def _get_or_create_stream(self, name: str) -> FileStream:
        if name not in self._streams:
            self._streams[name], self._unread_bytes[name] = FileStream(name, self.parser_class), 0
        return self._streams[name]

    def _refresh_stream(self, name: str, now: float) -> None:
        """Update the cached totals of the stream `name` after it has changed."""
        stream = self._streams[name]
        self._unread_bytes[name] = stream.unread_bytes
        if stream.pending_parts:
            self._pending_streams[name] = stream
        else:
            self._pending_streams.pop(name, None)
        if stream.files or self.parser_class.NUMBERED_PARTS or self.parser_class.REWRITES:
            self._emptied_at.pop(name, None)
        else:
            self._emptied_at.setdefault(name, now)

    def _record_read_error(
        self, stream: FileStream, request: FileReadRequest, error: OSError, result: StreamReadResult
    ) -> None:
        """Mark the file as failing and report `error` once; the daemon does not report a missing file. In a one-shot
        read or a replay, also drop the part so that reading continues.
        """
        path, is_one_shot = request.file.path, self.timeout_policy.is_one_shot
        if is_one_shot or (path not in self._failing_paths and not isinstance(error, FileNotFoundError)):
            result.diagnostics.append(FileDiagnostic.from_os_error(path, error))
        self._failing_paths.add(path)
        if is_one_shot or self._replay_streams:
            stream.update_file(request.part, None)
            result.has_progress = True

    def _create_parser(self) -> Parser:
        """Create a parser. Restore it from its compressed state, or else start a replay if data has been read."""
        parser = self.parser_class(PurePath(self.path), self._options)
        if self._packed_parser is not None:
            restore_parser(parser, decompress_state(self._packed_parser))
            self._packed_parser, self._was_interrupted = None, False
        elif self._has_started:
            self._replay_streams = {name: stream.create_replay_stream() for name, stream in self._streams.items()}
        return parser
