"""The timeouts and limits with which runs are read."""

from dataclasses import dataclass

from proftail.parsers.base import ParserOptions


@dataclass(frozen=True)
class TailingOptions(ParserOptions):
    """The parser options, extended with those of the tailer."""

    settle_seconds: float = 5.0  # A run that is unchanged for this long is idle.
    max_step_bytes: int = 8 << 20  # The maximum read from one run in one step.
    # A run with a larger backlog loses its priority. This is 6 s of a busy device's output, and 0.5 s of decoding.
    max_live_backlog_bytes: int = 128 << 20
    max_open_bytes: int = 96 << 20  # Over all live parsers. Above it, idle ones are serialized.
    max_packed_bytes: int = 48 << 20  # Over all serialized parsers. Above it, no new run is started.
