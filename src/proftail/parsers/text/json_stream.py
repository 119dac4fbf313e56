"""Extracts values from a JSON document that arrives in chunks and may be very large.

Streaming JSON libraries keep their position in a generator or in C, where a checkpoint cannot save it. This module
traverses only the ancestors of the requested paths, and the standard decoder parses everything else.
"""

import codecs
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from proftail.parsers.base import Diagnostic, ParserOutput, ReadStatus
from proftail.parsers.state import Stateful

MAX_DEPTH = 64
CONTAINER_END = object()  # Yielded as the value of an ancestor of a requested path when that container closes.

_decode = json.JSONDecoder().raw_decode
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_SEPARATOR = re.compile(r"[ \t\r\n]*(,?)[ \t\r\n]*")
_COLON = re.compile(r"[ \t\r\n]*(:?)[ \t\r\n]*")
_UNTERMINATED_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+\\?\Z', re.DOTALL)
_MAX_PARTIAL_TOKEN_LENGTH = len(r"\ud83d\ude00")
_IGNORED_PATH = "?"
_ALWAYS_DECODE_LENGTH = 64 << 10
_TRUNCATED_MESSAGE = "the file ends before its JSON does"


class _IncompleteInputError(Exception):
    """The buffered text ends before the next token or value does."""


class JsonStream(Stateful):
    """Yields the values at `paths`, such as `.functions[].hash`, in document order.

    At most `limit` characters are buffered, so no requested value or single string may be longer. A document that
    exceeds a limit or has a syntax error is reported once, and the remainder is skipped.
    """

    SAVED: ClassVar[Mapping[str, str]] = {
        "undecoded": "undecoded",
        "text": "text",
        "lines": "line_offset",
        "open": "open_containers",
        "has_members": "has_members",
        "status": "status",
        "complained": "has_reported_rejection",
    }

    def __init__(self, paths: Iterable[str], limit: int, stream: str) -> None:
        self._paths = frozenset(paths)
        self._ancestor_paths = {p[: m.start()] for p in self._paths for m in re.finditer(r"[.\[]", p)}
        self._limit = limit
        self.stream = stream
        self.reset_state()

    def reset_state(self) -> None:
        """Prepare for the first byte of a new document."""
        self.undecoded = b""
        self.text = ""
        self.line_offset = 0  # The number of line feeds before `text`.
        self.open_containers: list[tuple[str, str]] = []  # Each open container's path and closing bracket.
        self.has_members = False  # Whether the innermost container has a member yet.
        self.status = "empty"  # Then "open", and finally "whole" or "broken". These values are stored.
        self.has_reported_rejection = False
        self._position = 0
        self._attempted_length = 0  # The length of the prefix of `text` that has no complete value.
        self._has_reported_truncation = False

    @property
    def is_pending(self) -> bool:
        """Whether the document is unfinished and has not yet been reported as truncated."""
        return self.status == "open" and not self._has_reported_truncation

    @property
    def buffered_bytes(self) -> int:
        return sys.getsizeof(self.text)

    def feed_bytes(self, data: bytes) -> None:
        data = self.undecoded + data
        text, consumed_bytes = codecs.utf_8_decode(data, "replace", False)
        self.text += text
        self.undecoded = data[consumed_bytes:]
        if self.status == "empty":
            self.status = "open"

    def skip_remainder(self) -> None:
        """Skip the remainder of the document. Do not call it while iterating over `read_values`."""
        self.status = "whole"

    def read_values(self, output: ParserOutput, progress: ReadStatus) -> Iterator[tuple[str, Any]]:
        """Yield the path and value of each requested value that has arrived. The caller must exhaust the iterator.

        An unfinished document is reported when it is overdue, and becomes invalid when the input is complete.
        """
        is_read = not progress.unread_bytes.get(self.stream)
        final = is_read and progress.complete
        # Decoding a long value again after each chunk would be quadratic, so wait until its text has doubled.
        is_long = (
            _ALWAYS_DECODE_LENGTH
            < self._attempted_length
            <= len(self.text)
            <= min(2 * self._attempted_length, self._limit)
        )
        has_stopped = is_read and progress.quiet and len(self.text) > self._attempted_length
        if final or has_stopped or not is_long:
            yield from self._parse_values(output, final)
        if is_read and progress.overdue and self.is_pending:
            self._has_reported_truncation, self._position = True, len(self.text.rstrip())
            self._emit_diagnostic(output, "bad_json", _TRUNCATED_MESSAGE)
            self._position = 0

    def _parse_values(self, output: ParserOutput, final: bool) -> Iterator[tuple[str, Any]]:
        """Yield `(path, value)` for the selected values in the buffer, and discard the consumed text. Report invalid
        JSON in `output`, and also an incomplete document if `final`.
        """
        try:
            while self.status == "open":
                path, value = self._parse_next()
                if path in (self._ancestor_paths if value is CONTAINER_END else self._paths):
                    yield path, value
        except _IncompleteInputError:
            if len(self.text) - self._position > self._limit:
                self._mark_invalid(output, f"a value is longer than {self._limit} characters")
            elif final:
                self._position = len(self.text.rstrip())
                self._mark_invalid(output, _TRUNCATED_MESSAGE)
        except json.JSONDecodeError as error:
            self._position = error.pos
            self._mark_invalid(output, f"not valid JSON ({error.msg})")
        except ValueError, RecursionError:
            self._mark_invalid(output, "a value is nested too deeply, or a number is too long")
        if self.status == "broken" and self.text:
            output.skipped_bytes["bad_json"] += len(self.text)
        self.line_offset += self.text.count("\n", 0, self._position)
        self.text = self.text[self._position :] if self.status == "open" else ""
        self._position, self._attempted_length = 0, len(self.text)

    def reject_value(self, output: ParserOutput, message: str, reason: str = "bad_row") -> None:
        """Count the last yielded value as dropped. Only the document's first rejection emits a diagnostic."""
        output.dropped_records[reason] += 1
        if not self.has_reported_rejection:
            self.has_reported_rejection = True
            self._emit_diagnostic(output, reason, message)

    def _mark_invalid(self, output: ParserOutput, message: str) -> None:
        self.status = "broken"
        self._emit_diagnostic(output, "bad_json", message)

    def _emit_diagnostic(self, output: ParserOutput, reason: str, message: str) -> None:
        line = self.line_offset + self.text.count("\n", 0, self._position) + 1
        output.diagnostics.append(Diagnostic(reason, f"line {line}: {message}", self.stream))

    def _parse_next(self) -> tuple[str, Any]:
        """Consume one bracket or one complete value. The position is unchanged if this raises."""
        if not self.open_containers:
            return self._parse_value("", self._match_separator(_SPACE, self._position).end())
        path, closing_bracket = self.open_containers[-1]
        separator = self._match_separator(_SEPARATOR, self._position)
        start = separator.end()
        if self.text[start] == closing_bracket and not separator[1]:
            self.open_containers.pop()
            self._finish_value(start + 1)
            return path, CONTAINER_END
        if bool(separator[1]) != self.has_members:
            raise json.JSONDecodeError("Misplaced or missing ','", self.text, start)
        if closing_bracket == "]":
            return self._parse_value(f"{path}[]", start)
        key, end = self._decode_value(start)
        colon = self._match_separator(_COLON, end)
        if not isinstance(key, str) or not colon[1]:
            raise json.JSONDecodeError("Expecting a name and ':'", self.text, start)
        return self._parse_value(f"{path}.{key}", colon.end())

    def _parse_value(self, path: str, start: int) -> tuple[str, Any]:
        """Consume the value at offset `start` and return `(path, value)`. For a container that is an ancestor of a
        selected path, or is unselected and incomplete, only open it and return `(_IGNORED_PATH, None)`.
        """
        closing_bracket = {"{": "}", "[": "]"}.get(self.text[start])
        if not (closing_bracket and path in self._ancestor_paths):
            try:
                value, end = self._decode_value(start)
            except _IncompleteInputError:
                if not closing_bracket or path in self._paths:
                    raise
                path = _IGNORED_PATH  # Descend into it, so that its size is not limited.
            else:
                self._finish_value(end)
                return path, value
        if len(self.open_containers) >= MAX_DEPTH:
            raise RecursionError
        self.open_containers.append((path, closing_bracket))
        self._position, self.has_members = start + 1, False
        return _IGNORED_PATH, None

    def _decode_value(self, start: int) -> tuple[Any, int]:
        """Return the JSON value at offset `start` and its end offset. Raises `_IncompleteInputError` if it may
        continue.
        """
        text = self.text
        try:
            value, end = _decode(text, start)
        except json.JSONDecodeError as error:
            if len(text) - error.pos <= _MAX_PARTIAL_TOKEN_LENGTH or _UNTERMINATED_STRING.match(text, error.pos):
                raise _IncompleteInputError from None
            raise
        if isinstance(value, int | float) and not text[end : end + 3].strip(".eE+-"):
            raise _IncompleteInputError  # More digits may follow.
        return value, end

    def _match_separator(self, pattern: re.Pattern[str], start: int) -> re.Match[str]:
        """Match the separator `pattern` at `start`. Raises `_IncompleteInputError` until the next token has begun."""
        match = pattern.match(self.text, start)
        if match is None or match.end() == len(self.text):
            raise _IncompleteInputError
        return match

    def _finish_value(self, end: int) -> None:
        """Advance to the offset `end`, and mark the document as whole if no container is open."""
        self._position, self.has_members = end, True
        if not self.open_containers:
            self.status = "whole"
