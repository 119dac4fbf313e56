"""The base class for PyPTO's JSON files, and validators that admit only values that a checkpoint can store."""

import json
import reprlib
from typing import Any, ClassVar

from proftail.parsers.base import HEAD_BYTES, ParserOptions
from proftail.parsers.benchmark_result import replace_surrogates
from proftail.parsers.state import Stateful
from proftail.parsers.text.json_stream import JsonStream
from proftail.parsers.text.lines import compute_digest

MAX_NAME_LENGTH = 1000

VALUE_ERRORS = (ValueError, TypeError, KeyError, AttributeError)
"""The exceptions that accessing a JSON value of the wrong type raises."""


class JsonFile(Stateful):
    """An incrementally parsed JSON file. Subclasses consume the values at `PATHS`."""

    PATHS: ClassVar[tuple[str, ...]]  # JSON paths of the values to extract.

    def __init__(self, options: ParserOptions, stream: str) -> None:
        self.options = options
        self.json = JsonStream(self.PATHS, options.max_line_bytes, stream)
        self.reset_state()

    def reset_state(self) -> None:
        self.json.reset_state()

    def feed_bytes(self, data: bytes) -> None:
        self.json.feed_bytes(data)


def compute_timing_identity(head: bytes) -> str:
    """Return a digest of a device's timing file, whose ticks never repeat; empty while `head` may still grow."""
    try:
        return compute_digest(head) if len(head) >= HEAD_BYTES or json.loads(head) else ""
    except ValueError, RecursionError:
        return ""


def require_integer(value: Any, minimum: int = -(2**63), limit: int = 2**63) -> int:
    """Return `value` if it is an integer with `minimum <= value < limit`; otherwise raise `ValueError`."""
    if not isinstance(value, int) or not minimum <= value < limit:
        raise ValueError(f"expected an integer from {minimum} to {limit - 1}, got {reprlib.repr(value)}")
    return int(value)


def sanitize_name(value: Any) -> str:
    """Return a string `value` truncated to `MAX_NAME_LENGTH`, or an empty string for any other type."""
    return replace_surrogates(value[:MAX_NAME_LENGTH]) if isinstance(value, str) else ""


def normalize_function_hash(value: Any) -> str:
    """Return the hash as a decimal string. Old files have an integer, which a float would round."""
    return sanitize_name(str(value) if isinstance(value, int) else value)


def build_task_key(sequence: Any, task_id: Any) -> int:
    """Combine the sequence number and the task id, which is unique only within a sequence."""
    return require_integer(sequence, 0, 2**32) << 32 | require_integer(task_id, 0, 2**32)
