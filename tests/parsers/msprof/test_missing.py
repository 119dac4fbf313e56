"""The parser distinguishes a partial copy from a complete run by the references between records."""

from dataclasses import replace
from pathlib import PurePath

import pytest

from proftail.parsers.batch import ExecutionKind
from proftail.parsers.msprof.parser import RawParser
from proftail.parsers.registry import match_file
from proftail.simulator.capture import CaptureWriter
from proftail.simulator.job import Job
from tests.parsers.msprof.harness import IncrementalRun, parse_files
from tests.parsers.msprof.record_builders import RawRunBuilder, build_run
from tests.support.in_memory import load_files
from tests.support.requirements import require_shared_path


@pytest.mark.parametrize("kind", ["captures", "constructed"])
def test_nothing_is_missing_from_any_capture(kind):
    directories = sorted(require_shared_path(kind).glob("*/raw"))
    assert directories
    for directory in directories:
        incremental_run = IncrementalRun({p: data for p, data in load_files(directory).items() if "/PROF_" in p})
        incremental_run.deliver_all_except()
        for flags in ({}, {"quiet": True}):
            for _ in incremental_run.run.iter_outputs(**flags):
                pass
            assert not incremental_run.run.parser.incomplete_reason, directory


@pytest.mark.parametrize(
    ("capture", "delayed_stream"),
    [
        *(
            ("constructed/910b-two-devices-hccl", delayed_stream)
            for delayed_stream in ("task_track", "api_event", "node_basic", "hash_dic", "hccl_")
        ),
        *(("captures/910b-pypto-mix", delayed_stream) for delayed_stream in ("type_info", "stars_soc")),
        ("constructed/910b-aclgraph-variable", "variable.capture_op_info"),
    ],
)
def test_a_pause_in_a_copy_is_noticed_and_changes_nothing(capture, delayed_stream):
    files = load_files(require_shared_path(f"{capture}/raw"))
    incremental_run = IncrementalRun(files)
    incremental_run.deliver_all_except(delayed_stream)
    incremental_run.parse_available()
    assert incremental_run.run.parser.incomplete_reason
    incremental_run.deliver_all_except()
    result = incremental_run.parse_available(quiet=True, complete=True)
    assert result.get_descriptions() == parse_files(files).get_descriptions()
    assert not incremental_run.run.parser.incomplete_reason


def test_trailing_names_wait_until_overdue_and_are_not_reported_missing():
    run, names = build_run(3), "host/data/unaging.additional.hash_dic"
    run.streams[names] = run.streams[names].partition(b"k2")[0].rpartition(b"\n")[0] + b"\n"
    incremental_run = IncrementalRun(run.build_files())
    incremental_run.deliver_all_except()
    assert (
        len(incremental_run.parse_available(quiet=True).rows) == 2 and not incremental_run.run.parser.incomplete_reason
    )
    assert len(incremental_run.parse_available(quiet=True, overdue=True).rows) == 3


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("seconds", [1.5, 3.5])
def test_nothing_is_missing_from_a_killed_job(tmp_path, graph, seconds):
    job = Job(devices=2, graph=graph, expansion="aiv")
    writer = CaptureWriter(tmp_path, job, chunk_bytes=1 << 16)
    writer.advance_time(seconds)
    expected = writer.kill()
    incremental_run = IncrementalRun(load_files(tmp_path))
    incremental_run.deliver_all_except()
    for flags in ({}, {"quiet": True}, {"quiet": True, "overdue": True}):
        for output in incremental_run.run.iter_outputs(**flags):
            incremental_run.collector.add_output(
                replace(output, batches=[replace(b, cells=dict) for b in output.batches])
            )
        assert not incremental_run.run.parser.incomplete_reason
    assert incremental_run.collector.calls[ExecutionKind.KERNEL] == expected.total().calls > 0


def test_a_run_is_identified_by_its_process_and_start():
    def get_identities(run: RawRunBuilder):
        file_matches = [match_file(PurePath(p), lambda d=d: d)[1] for p, d in run.build_files().items()]
        return RawParser.get_identities({file_match.stream: file_match.identity for file_match in file_matches})

    assert get_identities(build_run(1)) == get_identities(build_run(2)) != []
    assert get_identities(build_run(1)) != get_identities(build_run(1, start=5))
