"""Parses in-memory files with the parsers that match them."""

import tempfile
from collections import defaultdict
from pathlib import PurePath

from proftail.daemon.state.codec import pack_state, unpack_state
from proftail.parsers.base import CHUNK_BYTES, HEAD_BYTES, ParserOptions, ReadStatus
from proftail.parsers.registry import PARSERS

NOW = 1_800_000_000.0


class MemoryRun:
    """A parser and the stream bytes that have not yet been fed to it."""

    def __init__(self, parser_class, path, options=None):
        self.parser = parser_class(PurePath(path), options or ParserOptions())
        self.unread = defaultdict(bytes)
        self.now = NOW
        self._file = None

    def get_read_status(self, **flags):
        return ReadStatus({name: len(data) for name, data in self.unread.items()}, self.now, **flags)

    def run_step(self, chunk_bytes=CHUNK_BYTES, **flags):
        """Run one iteration of the read loop. Return whether any bytes were fed, and the parser's output."""
        was_fed = False
        for stream, size in self.parser.get_read_requests(self.get_read_status(**flags)).items():
            size = min(size, chunk_bytes)
            data, self.unread[stream] = self.unread[stream][:size], self.unread[stream][size:]
            if data:
                if self.parser.WHOLE_FILE:
                    self._prefetch_file(data + self.unread[stream])
                self.parser.feed_bytes(stream, data)
                was_fed = True
        return was_fed, self.parser.drain_output(self.get_read_status(**flags))

    def iter_outputs(self, chunk_bytes=CHUNK_BYTES, restart=False, **flags):
        """Yield outputs until the parser makes no progress. With `restart`, save and restore it after each step."""
        while True:
            was_fed, output = self.run_step(chunk_bytes, **flags)
            yield output
            if restart:
                self.restart_parser()
            has_progress = was_fed or output.results or output.late_counters
            has_progress = has_progress or any(len(batch.op) for batch in output.batches)
            if not has_progress and not any(
                map(self.unread.get, self.parser.get_read_requests(self.get_read_status(**flags)))
            ):
                return

    def _prefetch_file(self, content):
        """Write `content` to a temporary file, for a parser that opens its input."""
        if self._file is None:
            self._file = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115
            self._file.write(content)
        self.parser.prefetch_file(self._file.name, self._file.fileno())

    def restart_parser(self):
        """Replace the parser with a new one restored from its serialized state."""
        state = unpack_state(pack_state(self.parser.save_state()))
        self.parser = type(self.parser)(self.parser.run, self.parser.options)
        self.parser.restore_state(state)


def find_runs(files, options=None):
    """Return the `MemoryRun`s in `files`, which maps absolute paths to contents."""
    parts = defaultdict(list)
    for path, data in files.items():
        for parser_class in PARSERS:
            if not (file_match := parser_class.match_file(PurePath(path), lambda data=data: data[:HEAD_BYTES])):
                continue
            directories = (parent for other in files for parent in PurePath(other).parents)
            is_sibling_pattern = file_match.run.name.endswith("*")
            run = (
                next((f for f in directories if f.match(str(file_match.run))), None)
                if is_sibling_pattern
                else file_match.run
            )
            if run:
                parts[parser_class, run].append((file_match.stream, file_match.part, data))
            if not is_sibling_pattern:
                break
    runs = []
    for (parser_class, path), file_parts in parts.items():
        runs.append(MemoryRun(parser_class, path, options))
        for stream, _, data in sorted(file_parts):
            runs[-1].unread[stream] += data
    return runs


def load_files(directory):
    """Return the files under `directory` in the form that `find_runs` takes."""
    return {str(path): path.read_bytes() for path in sorted(directory.rglob("*")) if path.is_file()}
