"""`report --latest`, `--since` and `--until`."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from proftail import api
from proftail.simulator.cluster.capture import write_cluster_capture
from proftail.simulator.cluster.job import ClusterJob
from tests.support.one_shot import run_command, run_json_report

JOB = ClusterJob(tensor_parallel=1, data_parallel=2, pipeline_parallel=1, devices_per_host=1, layers_per_stage=1)
OFFSETS_SECONDS = (0, 600, 620)  # The last two windows are separated only by their repeated ranks.


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("windows")
    for offset in reversed(OFFSETS_SECONDS):  # Modification times have the opposite order.
        write_cluster_capture(root / str(offset), replace(JOB, seed=offset, start=JOB.start + offset), step_count=1)
    return root


def format_time(offset_seconds):
    return datetime.fromtimestamp(JOB.start + offset_seconds, UTC).isoformat()


@pytest.mark.parametrize(
    ("flags", "expected_offsets"),
    [
        (["--latest"], [620]),
        (["--since", format_time(300)], [600, 620]),
        (["--until", format_time(300)], [0]),
        (["--until", format_time(610), "--latest"], [600]),
    ],
)
def test_flags_select_whole_windows_across_hosts(root, flags, expected_offsets):
    report = run_json_report(root, *flags)
    assert report == run_json_report(*(root / str(offset) for offset in expected_offsets))
    assert [row["rank"] for row in report["ranks"]] == [0, 1]


def test_an_empty_selection_gives_the_range_of_the_windows(root):
    with pytest.raises(api.UserError, match="no window starts between --since and --until; they start from 2026-05-2"):
        api.report(root, since=datetime.fromisoformat(format_time(700)))


@pytest.mark.parametrize("value", ["yesterday", "1780000000"])
def test_an_invalid_time_is_a_usage_error(root, value):
    assert "expected a time such as" in run_command("report", root, "--since", value).err
