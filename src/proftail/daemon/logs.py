"""Logs to standard error, as text on a terminal and as JSON lines otherwise."""

import atexit
import logging
import os
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from functools import cache
from logging.handlers import QueueHandler, QueueListener
from queue import Full, Queue
from threading import Event, Lock
from typing import override

import structlog
from structlog.stdlib import ProcessorFormatter
from structlog.typing import EventDict, FilteringBoundLogger, Processor, WrappedLogger

from proftail.common.escaping import escape_unprintable

log: FilteringBoundLogger = structlog.get_logger()

MAX_QUEUED_LINES = 10_000
FLUSH_SECONDS = 2.0
_STANDARD_ERROR = 2


class _DroppingQueueHandler(QueueHandler):
    """Never blocks its caller: a line is dropped and counted if the queue is full."""

    def __init__(self) -> None:
        super().__init__(_queue)
        self._dropped_count = 0
        self._count_lock = Lock()

    @override
    def enqueue(self, record: logging.LogRecord) -> None:
        try:
            super().enqueue(record)
        except Full:
            self.count_dropped_line()

    def count_dropped_line(self) -> None:
        with self._count_lock:
            self._dropped_count += 1

    def take_dropped_count(self) -> int:
        """Return the number of lines dropped since the last call."""
        with self._count_lock:
            dropped_count, self._dropped_count = self._dropped_count, 0
        return dropped_count


class _StandardErrorListener(QueueListener):
    """Writes the queued lines. It has no `Handler`, whose lock `logging.shutdown` would wait for on a full pipe."""

    _is_line_incomplete = False

    @override
    def handle(self, record: logging.LogRecord | Event) -> None:
        if isinstance(record, Event):
            record.set()
            return
        remaining = b"\n" * self._is_line_incomplete + f"{record.message}\n".encode(errors="backslashreplace")
        try:
            while remaining:
                remaining = remaining[os.write(_STANDARD_ERROR, remaining) :]
                self._is_line_incomplete = bool(remaining)
        except OSError:
            _handler.count_dropped_line()


_queue: Queue[logging.LogRecord | Event] = Queue(MAX_QUEUED_LINES)
_handler = _DroppingQueueHandler()
take_dropped_lines = _handler.take_dropped_count


@cache
def _start_listener() -> None:
    _StandardErrorListener(_queue).start()
    atexit.register(flush_logs)


def flush_logs() -> None:
    """Wait until all queued lines are written, for at most twice `FLUSH_SECONDS`."""
    with suppress(Full):
        _queue.put(written := Event(), timeout=FLUSH_SECONDS)
        written.wait(FLUSH_SECONDS)


def configure_logging(level: str = "info", log_format: str = "auto") -> None:
    """Send the logs of proftail and its libraries to standard error. `log_format` is auto, json or text."""
    _start_listener()
    is_terminal = os.isatty(_STANDARD_ERROR)
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
        _escape_event,
    ]
    renderer: Processor = (
        structlog.dev.ConsoleRenderer(colors=is_terminal, sort_keys=False)
        if log_format == "text" or (log_format == "auto" and is_terminal)
        else structlog.processors.JSONRenderer()
    )
    logger = logging.getLogger("proftail")
    logger.setLevel(level.upper())
    structlog.configure(
        processors=[*processors, ProcessorFormatter.wrap_for_formatter],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: logger,
    )
    _handler.setFormatter(ProcessorFormatter(processor=renderer, foreign_pre_chain=processors))
    # `basicConfig` would remove the handler for a moment, and a reload would lose the lines of other threads.
    logging.root.handlers = [_handler]


def _escape_event(_logger: WrappedLogger, _method: str, event: EventDict) -> EventDict:
    """Escape unprintable characters in `event`, whose paths and names come from untrusted files."""
    for key, value in event.items():
        if key == "exception":
            event[key] = "\n".join(map(escape_unprintable, value.split("\n")))
        elif not key.startswith("_") and not isinstance(value, int | float | list | dict | None):
            event[key] = escape_unprintable(str(value))
    return event


class DeduplicatingLogger:
    """Logs a warning on its first occurrence, and repeats at debug level. Thread-safe.

    It remembers the `limit` most recent keys.
    """

    def __init__(self, limit: int = 10_000) -> None:
        self._limit = limit
        self._counts: OrderedDict[Hashable, int] = OrderedDict()
        self._lock = Lock()

    def log_warning(self, key: Hashable, event: str, **fields: object) -> int:
        """Log `event` and return the number of occurrences of `key`."""
        with self._lock:
            count = self._counts[key] = self._counts.get(key, 0) + 1
            self._counts.move_to_end(key)
            if len(self._counts) > self._limit:
                self._counts.popitem(last=False)
        if count == 1:
            log.warning(event, **fields)
        else:
            log.debug(event, **fields, times=count)
        return count

    def clear_key(self, key: Hashable) -> int:
        """Forget `key`, so that its next occurrence is a warning again, and return its count."""
        with self._lock:
            return self._counts.pop(key, 0)
