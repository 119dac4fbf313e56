"""The one interface between files and formats.

A *run* is the input of one parser: a directory or a file. It has *streams*, each a byte sequence made
of one or more files. The reader repeats, while `get_read_requests` names a stream that it can read:

    for stream, size in parser.get_read_requests(read_status).items():
        parser.feed_bytes(stream, read(stream, max_bytes=size))
    output = parser.drain_output(read_status_after_reading)

and drains again whenever a timeout may have expired (`pending_count` is not 0). Any
drain, even without new data, can change the read requests.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import PurePath
from typing import ClassVar, NamedTuple

from proftail.parsers.batch import Batch, LateCounters
from proftail.parsers.benchmark_result import BenchmarkResult
from proftail.parsers.host_calls import HostCalls
from proftail.parsers.state import State, Stateful

CHUNK_BYTES = 4 << 20
HEAD_BYTES = 16 << 10


@dataclass(frozen=True)
class ParserOptions:
    """Limits and settings that all parsers share."""

    max_pending: int = 262_144  # Rows that wait for a join, in any one table of a device.
    max_names: int = 500_000  # Entries of a run's name dictionary.
    max_line_bytes: int = 16 << 20  # One line, CSV record or variable-length record.
    pypto_ticks_per_us: float | None = None
    tasks_per_read: int = 32_768  # Applies to raw captures, and bounds the memory of one read cycle.
    reads_transfers: bool = False  # Sets `Batch.transfers`. For one-shot reads only: `save_state` omits them.


class FileMatch(NamedTuple):
    """A file's position in a run. Files with the same parser class and `run` are read together."""

    # The run's directory or only file. It need not exist if several runs share a directory. A final component that ends
    # in `*` resolves to the first matching directory.
    run: PurePath
    stream: str
    part: int = 0  # Order within the stream.
    # Names of the profiling session (its `PROF_*` and `*_ascend_pt` directories), if other runs may contain the same
    # executions in another format.
    sessions: tuple[str, ...] = ()
    identity: str = ""  # The origin recorded in the file's content: see `get_identities`.


class ReadStatus(NamedTuple):
    """The reader's view of a run. Parsers have no timers, and take all timeouts from here.

    Each of `quiet`, `overdue` and `complete` implies the preceding ones. An `overdue` run must emit all the executions
    that a `complete` one would, because the run of a killed job never becomes complete.
    """

    # Bytes on disk but not yet consumed, for every discovered stream. This includes bytes that cannot be read yet
    # because an earlier part is missing.
    unread_bytes: Mapping[str, int]
    now: float = 0.0  # Seconds on a monotonic clock that approximates Unix time.
    quiet: bool = False  # The run has stopped changing, and no more data is expected.
    complete: bool = False  # No more data will ever arrive.
    overdue: bool = False  # The run has been quiet for so long that even slow writers have timed out.
    # Returns whether a stream, which need not exist, has timed out while other streams still grow.
    is_stream_idle: Callable[[str], bool] = lambda stream: False


class SourceKind(Enum):
    """A source's relation to its profiling session, which is counted once across all its sources."""

    RECORD = "record"  # The profiler's raw output.
    EXPORT = "export"  # Derived from the raw output. The registry lists preferred exports first.


class Discontinuity(Enum):
    """The reason why a stream's next bytes do not continue the previous ones."""

    GAP = "gap"  # Bytes were lost; what follows may begin in the middle of a record.
    REWRITE = "rewrite"  # The file was rewritten; the next byte is its first.


class BootInfo(NamedTuple):
    """Identifies the machine that recorded a run, even in a container. Both are Unix times."""

    booted_at: float
    run_started_at: float


class Diagnostic(NamedTuple):
    """A warning to report to the user once. The reader adds the path."""

    reason: str  # From a small fixed set, since it becomes a label.
    message: str
    stream: str = ""


@dataclass
class ParserOutput:
    """Everything that was decoded since the previous drain."""

    batches: list[Batch] = field(default_factory=list)
    results: list[BenchmarkResult] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    record_count: int = 0
    dropped_records: Counter[str] = field(default_factory=Counter)  # By reason.
    skipped_bytes: Counter[str] = field(default_factory=Counter)  # By reason.
    late_counters: list[LateCounters] = field(default_factory=list)
    host_calls: list[HostCalls] = field(default_factory=list)


class Parser(Stateful, ABC):
    """Decodes one run. Invalid input is counted in `ParserOutput`; any exception is a bug."""

    SOURCE: ClassVar[str]  # Names the format in checkpoints, logs and labels.
    NUMBERED_PARTS: ClassVar[bool] = False  # Parts are numbered 0, 1, 2, so a missing number means lost data.
    REWRITES: ClassVar[bool] = False  # Rewriting a file produces new results, even if they are equal.
    WHOLE_FILE: ClassVar[bool] = False  # With `REWRITES`: a file that grows also counts as rewritten.
    SEPARATE_FILES: ClassVar[bool] = False  # Each file can be moved or copied without the others.
    SOURCE_KIND: ClassVar[SourceKind | None] = None
    IS_SUMMARY: ClassVar[bool] = False  # An export without launch times and collective sizes.
    READ_BYTES: ClassVar[int] = CHUNK_BYTES  # The default maximum size of one read.
    # The format version of `save_state`. Increment it when a stored key changes.
    STATE_VERSION: ClassVar[int] = 1

    def __init__(self, run: PurePath, options: ParserOptions) -> None:
        self.run = run
        self.options = options

    @classmethod
    @abstractmethod
    def match_file(cls, path: PurePath, read_head: Callable[[], bytes]) -> FileMatch | None:
        """Return a `FileMatch` if this parser reads the file at the absolute `path`, or None.

        `read_head` returns up to `HEAD_BYTES`; call it only if the name is not sufficient. A file that was shorter than
        that is matched again after it grows.
        """

    @classmethod
    def is_run(cls, streams: Collection[str]) -> bool:
        """Return False if `streams` are only metadata of a run whose data files have not appeared."""
        return True

    @classmethod
    def get_identities(cls, stream_identities: Mapping[str, str]) -> Collection[str]:
        """Return strings that uniquely identify the run, from the `FileMatch.identity` of each stream.

        Two directories contain the same run if they share a string, unless two differing strings have the same first
        word.
        """
        return stream_identities.values()

    @classmethod
    def upgrade_state(cls, state: State, version: int) -> State:
        """Convert `state` from format `version` to `version + 1`."""
        raise NotImplementedError(f"{cls.SOURCE} has no upgrade from state version {version}")

    def get_read_requests(self, read_status: ReadStatus) -> Mapping[str, int]:
        """Return the maximum number of bytes to read next, by stream.

        Once the run is quiet, every unread byte is eventually requested, unless the run is rejected.
        """
        return {stream: self.READ_BYTES for stream, size in read_status.unread_bytes.items() if size}

    def prefetch_file(self, path: str, descriptor: int) -> None:
        """Load a format that needs random access to its file. The reader calls this without holding the lock.

        It must not change the result of `save_state`.
        """

    @abstractmethod
    def feed_bytes(self, stream: str, data: bytes) -> None:
        """Consume the next bytes of `stream`. `data` may end in the middle of a record."""

    @abstractmethod
    def reset_stream(self, stream: str, cause: Discontinuity) -> None:
        """Discard the partial record of `stream`, because the next bytes do not continue it."""

    @abstractmethod
    def drain_output(self, read_status: ReadStatus) -> ParserOutput:
        """Return all finalized output. Rows whose description may still arrive stay buffered."""

    @property
    def pending_count(self) -> int:
        """The number of records that are buffered for a join."""
        return 0

    @property
    def buffered_bytes(self) -> int:
        """The approximate memory use, beyond that of a new parser."""
        return 256 * self.pending_count

    @property
    def incomplete_reason(self) -> str:
        """A description of the data that is known to be missing (not yet copied, or deleted), or ""."""
        return ""

    @property
    def is_unreadable(self) -> bool:
        """Whether a file cannot currently be decoded. Unlike `fatal_error`, this ends when the file is rewritten."""
        return False

    @property
    def may_be_killed(self) -> bool:
        """Whether a killed writer would explain all of `incomplete_reason`."""
        return True

    @property
    def started_at(self) -> float:
        """The Unix time at which the writer began, if it records that."""
        return math.inf

    @property
    def is_finished(self) -> bool:
        """Whether the writer has marked the run's end. Other files may still follow."""
        return False

    @property
    def fatal_error(self) -> Diagnostic | None:
        """The reason why this run can never be read, such as an unsupported chip, or None."""
        return None

    @property
    def hostname(self) -> str | None:
        """The recorded host name: empty if the format has none, None until it has been read."""
        return ""

    def get_boot(self) -> BootInfo | None:
        """Return the recording machine's boot time, or None if it is not recorded or has not been read."""
        return None

    @property
    def columns(self) -> Sequence[str] | None:
        """The `op_summary` columns of this run's batches; None until they are known."""
        return ()

    def get_empty_reason(self) -> str:
        """Return the reason why the fully read run produced no output."""
        return "it holds no measurements"
