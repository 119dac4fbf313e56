"""Collects the results that benchmark sources emit, for assertions."""

from collections import Counter

from proftail.aggregation.core.config import RunOrigin
from proftail.exporters.reports.result_tables import ResultSet
from tests.support.in_memory import find_runs


class ResultCollector:
    def __init__(self, outputs=()):
        self.emitted, self.diagnostics, self.dropped = [], [], Counter()
        self.current = ResultSet()
        self.add_outputs(outputs)

    def add_outputs(self, outputs, path=""):
        self.current.start_run(RunOrigin(path, "", path=path))
        for output in outputs:
            self.emitted += output.results
            self.current.add_results(output.results)
            self.diagnostics += [problem.message for problem in output.diagnostics]
            self.dropped += output.dropped_records
        return self

    def get_records(self, source):
        return self.current.build_records().get(source, [])

    def get_values(self, metric, *labels):
        """Return the latest samples of `metric`, keyed by the values of `labels`."""
        return {
            tuple(s.labels[s.metric.label_names.index(label)] for label in labels): s.value
            for result in self.emitted
            for s in result.samples
            if s.metric.name == metric
        }


def find_text_runs(files, options=None):
    return find_runs({p: d.encode() if isinstance(d, str) else d for p, d in files.items()}, options)


def parse_results(files, options=None, small_chunk_size=1, restart_chunk_size=61):
    """Parse `files` in one chunk, in small chunks and with restarts; assert that all three agree."""

    def collect_results(**read_options):
        results = ResultCollector()
        for run in find_text_runs(files, options):
            results.add_outputs(run.iter_outputs(**read_options, quiet=True, complete=True), str(run.parser.run))
        return results

    expected = collect_results()
    for actual in (
        collect_results(chunk_bytes=small_chunk_size),
        collect_results(chunk_bytes=restart_chunk_size, restart=True),
    ):
        assert actual.current.build_records() == expected.current.build_records()
        assert (sorted(actual.diagnostics), actual.dropped) == (sorted(expected.diagnostics), expected.dropped)
    return expected


def write_files(directory, files):
    """Write `files`, a dict of text by path, below `directory`, and return `directory`."""
    for path, text in files.items():
        target = directory / path.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(text.encode())
    return directory
