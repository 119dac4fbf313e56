import os
import time

import pytest

from proftail.daemon.tailing.discovery import directory_lister
from proftail.daemon.tailing.discovery.scanner import MAX_DEPTH
from proftail.daemon.tailing.files import read_head
from tests.daemon.pipeline_harness import PipelineHarness


def test_directory_replaced_by_a_symlink_after_the_scan_is_not_followed(tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private" / "op_summary.csv").write_text("secret")
    (tmp_path / "run").symlink_to("private")
    path = str(tmp_path.resolve() / "run" / "op_summary.csv")
    assert read_head(path, follow_links=True) == b"secret"
    with pytest.raises(FileNotFoundError):
        read_head(path, follow_links=False)


@pytest.mark.parametrize("follow_links", [True, False])
def test_a_device_is_not_read(follow_links):
    with pytest.raises(OSError, match="not a regular file"):
        read_head(os.devnull, follow_links)


def test_unrelated_files_are_opened_at_most_once_and_yield_no_run(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(
        directory_lister, "read_head", lambda path, follow_links: opened.append(path) or read_head(path, follow_links)
    )
    for name in ("model.safetensors", "train.py", "trace_view.json", "loss.csv", "train.log"):
        (tmp_path / name).write_text("step,loss\n" * 5000)
    (tmp_path / "latest").symlink_to(".")
    os.mkfifo(tmp_path / "pipe.log")
    harness = PipelineHarness(tmp_path)
    for _ in range(3):
        harness.run_until_settled()
        with (tmp_path / "train.log").open("a") as log:
            log.write("more\n")
    assert sorted(map(os.path.basename, opened)) == ["loss.csv", "train.log"]
    metrics = harness.scrape_metrics()
    assert metrics.sum_samples("proftail_runs") == metrics.sum_samples("proftail_errors_total") == 0


def test_expensive_scan_does_not_delay_later_polls(daemon_harness, monkeypatch):
    (daemon_harness.root / "jobs").mkdir()
    harness = PipelineHarness(daemon_harness.root)
    harness.run_until_settled()
    match_calls = []
    match_file = directory_lister.registry.match_file
    monkeypatch.setattr(
        directory_lister.registry,
        "match_file",
        lambda *arguments: match_calls.append(arguments) or match_file(*arguments),
    )
    monkeypatch.setattr(time, "thread_time", lambda: len(match_calls))  # A second for each file.
    for runs in (1, 2):
        daemon_harness.write_capture(daemon_harness.root / "jobs")
        harness.run_until_settled()
        assert harness.scrape_metrics().sum_samples("proftail_runs") == runs


def test_an_archive_that_replaced_its_run_is_reported_once(tmp_path):
    for name in ("host_1_2_ascend_pt.tar.gz", "host_1_3_ascend_pt.tar.gz", "notes.tar.gz"):
        (tmp_path / name).touch()
    (tmp_path / "host_1_3_ascend_pt").mkdir()
    harness = PipelineHarness(tmp_path)
    harness.run_until_settled()
    (tmp_path / "later.txt").touch()
    harness.run_until_settled()
    assert harness.scrape_metrics().sum_by_label("reason", "proftail_errors_total") == {"archived_run": 1}


def test_a_tree_too_deep_is_reported(tmp_path):
    tmp_path.joinpath(*"d" * (MAX_DEPTH + 2)).mkdir(parents=True)
    harness = PipelineHarness(tmp_path)
    harness.run_until_settled()
    assert harness.scrape_metrics().sum_by_label("reason", "proftail_errors_total") == {"too_deep": 1}
