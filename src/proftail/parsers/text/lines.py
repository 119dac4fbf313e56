"""Splits bytes that arrive in chunks into complete lines of text."""

import codecs
import hashlib
import io
import sys
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from proftail.parsers.base import Diagnostic, Discontinuity, ParserOutput, ReadStatus
from proftail.parsers.state import Stateful

_BOM_BYTES = 2
_SKIP_NONCRITICAL = 2  # A value of `skipping`: the line was emitted, and its remainder cannot change any time.
_UNWRITTEN_BLOCK = "\N{REPLACEMENT CHARACTER}" * 256  # Unwritten blocks, as after a power failure.


def decode_head(head: bytes) -> str:
    """Decode the first bytes of a file as `LineReader` would."""
    return _replace_nul(_create_decoder(_detect_encoding(head)).decode(head, final=True))


def compute_digest(data: bytes) -> str:
    """Return a hash of `data` for `FileMatch.identity`."""
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def hash_first_lines(head: bytes, count: int) -> str:
    """Return a digest of the first `count` lines of `head`, or an empty string until all are terminated."""
    *lines, _ = head.split(b"\n", count)
    return compute_digest(b"\n".join(lines)) if len(lines) == count else ""


def _replace_nul(text: str) -> str:
    """Replace NUL like an invalid byte, so that `_UNWRITTEN_BLOCK` also matches zero-filled blocks."""
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}")


def _detect_encoding(head: bytes) -> str:
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def _create_decoder(encoding: str) -> io.IncrementalNewlineDecoder:
    return io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("replace"), True)


class LineBlock(NamedTuple):
    first: int  # The first line's number in the file, from 1.
    text: str  # Empty, or lines that each end in a line feed.
    line_count: int  # The line count. Recounting would add 10% to the decoding time.

    def append_block(self, following: LineBlock) -> LineBlock:
        return LineBlock(self.first, self.text + following.text, self.line_count + following.line_count)

    def split_lines(self) -> list[str]:
        return self.text.split("\n")[:-1]


class LineReader(Stateful):
    """Splits one stream of UTF-8, or UTF-16 with a byte-order mark, into lines with any terminator.

    A line of more than `limit` characters, or one that contains unwritten blocks, is rejected and returned empty so
    that line numbers stay correct. At most `limit` characters remain buffered after `take_lines`.
    """

    SAVED: ClassVar[Mapping[str, str]] = {
        "encoding": "encoding",
        "decoder_state": "decoder_state",
        "text": "text",
        "tail": "partial_line",
        "line": "line",
        "skipping": "skipping",
        "reported": "reported_reasons",
        "waiting": "is_pending",
    }

    def __init__(self, limit: int, stream: str = "") -> None:
        self.limit = limit
        self.stream = stream
        self.reset_stream(Discontinuity.REWRITE)

    def reset_stream(self, cause: Discontinuity) -> None:
        """Discard buffered text. After a gap, the remainder of the interrupted line is skipped too."""
        if cause is Discontinuity.REWRITE:
            self.encoding = ""
            self.decoder_state = (b"", 0)
            self.line = 1
            self.reported_reasons: list[str] = []
        self.text: list[str] = []
        self.partial_line = ""  # The start of a line whose terminator has not arrived.
        self.skipping: int = cause is Discontinuity.GAP
        self.is_pending = False  # Whether `partial_line` is still to be evaluated when the input is overdue.

    def feed_bytes(self, data: bytes) -> None:
        """Decode `data` and buffer the text. The encoding is detected from the stream's first bytes."""
        if not self.encoding:
            data = self.decoder_state[0] + data
            if len(data) < _BOM_BYTES:
                self.decoder_state = (data, 0)
                return
            self.encoding = _detect_encoding(data)
            self.decoder_state = _create_decoder(self.encoding).getstate()
        decoder = _create_decoder(self.encoding)
        decoder.setstate((self.decoder_state[0], self.decoder_state[1]))
        self.text.append(_replace_nul(decoder.decode(data)))
        self.decoder_state = decoder.getstate()

    def take_lines(self, output: ParserOutput, final: bool = False) -> LineBlock:
        """Return the lines completed since the last call. With `final`, an unterminated last line is included.

        Such a line does not advance the line number, because its terminator may still follow.
        """
        text, self.text = "".join(self.text), []
        if self.skipping:
            skipped, terminator, text = text.partition("\n")
            if skipped:
                output.skipped_bytes["partial_record" if self.skipping == _SKIP_NONCRITICAL else "broken_line"] += len(
                    skipped
                )
            self.skipping = False if terminator else self.skipping
            self.line += bool(terminator)
        end = text.rfind("\n") + 1
        complete_text, self.partial_line = (
            (self.partial_line + text[:end], text[end:]) if end else ("", self.partial_line + text)
        )
        first, line_count = self.line, complete_text.count("\n")
        self.line += line_count
        if len(complete_text) > self.limit or _UNWRITTEN_BLOCK in complete_text:
            lines = enumerate(complete_text.split("\n"), first)
            complete_text = "\n".join("" if self._reject_if_invalid(output, *line) else line[1] for line in lines)
        if self._reject_if_invalid(output, self.line, self.partial_line):
            self.partial_line, self.skipping = "", True
        elif final and self.partial_line:
            complete_text, line_count, self.partial_line = f"{complete_text}{self.partial_line}\n", line_count + 1, ""
        if (offset := complete_text.find("\N{REPLACEMENT CHARACTER}")) >= 0:
            message = "it has bytes that are not valid text and were replaced: save the file as UTF-8"
            self.report_once(output, "bad_encoding", f"line {first + complete_text.count('\n', 0, offset)}: {message}")
        return LineBlock(first, complete_text, line_count)

    def read_lines(self, output: ParserOutput, progress: ReadStatus) -> LineBlock:
        """Like `take_lines`, but include an unterminated last line if no more input is expected.

        That applies when the input is complete, or when the line appears complete and the input is overdue. Quiet input
        is sufficient if the remainder of the line could not change any result.
        """
        lines = self.take_lines(output, self.is_at_end(progress))
        is_quiet = progress.quiet and not progress.unread_bytes.get(self.stream)
        is_overdue = is_quiet and progress.overdue
        is_complete = self.partial_line and is_quiet and self.is_complete_record(self.partial_line, is_overdue)
        if is_complete and ((is_noncritical := self.is_last_cell_noncritical()) or is_overdue):
            lines = lines.append_block(self.take_lines(output, final=True))
            self.skipping = _SKIP_NONCRITICAL if is_noncritical else True  # A remainder is not a new row.
        self.is_pending = bool(self.partial_line) and not is_overdue
        return lines

    @property
    def buffered_bytes(self) -> int:
        return sys.getsizeof(self.partial_line)

    def is_at_end(self, progress: ReadStatus) -> bool:
        return progress.complete and not progress.unread_bytes.get(self.stream)

    def is_complete_record(self, line: str, is_overdue: bool) -> bool:
        """Return whether the unterminated `line` appears to be a complete record. Subclasses override this."""
        return False

    def is_last_cell_noncritical(self) -> bool:
        """Return whether truncation of a line's last field would leave all counts and times correct."""
        return True

    def reject_row(self, output: ParserOutput, line: int, message: str, reason: str = "bad_row") -> None:
        """Count a dropped row. The file's first for each `reason` also emits a diagnostic."""
        output.dropped_records[reason] += 1
        self.report_once(output, reason, f"line {line}: {message}")

    def report_once(self, output: ParserOutput, reason: str, message: str) -> None:
        """Emit a diagnostic, unless this file has already had one with the same `reason`."""
        if reason not in self.reported_reasons:
            self.reported_reasons.append(reason)
            output.diagnostics.append(Diagnostic(reason, message, self.stream))

    def _reject_if_invalid(self, output: ParserOutput, line_number: int, line: str) -> bool:
        """Reject `line` and return True if it contains unwritten blocks or exceeds `limit`."""
        if _UNWRITTEN_BLOCK in line:
            self.reject_row(output, line_number, "zeros or other non-text bytes, probably left by a crash")
        elif len(line) > self.limit:
            self.reject_row(output, line_number, f"longer than {self.limit} characters", "line_too_long")
        else:
            return False
        output.skipped_bytes["broken_line"] += len(line)
        return True
