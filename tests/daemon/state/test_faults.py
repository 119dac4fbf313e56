"""Injects faults into saving and loading the daemon's state."""

import errno
import os
import shutil
from unittest import mock

import pytest

from proftail.aggregation.live.aggregator import Aggregator
from proftail.common.errors import UserError
from proftail.daemon.state.schema import VERSION
from tests.daemon.daemon_harness import CALLS, assert_totals, list_files
from tests.daemon.pipeline_harness import PipelineHarness
from tests.daemon.state.sample import encode_state_file, read_state_file

AGE = "proftail_checkpoint_age_seconds"


def read_directory_contents(directory):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in list_files(directory)}


@pytest.fixture
def stopped_daemon(daemon_harness):
    """A stopped daemon that has written both checkpoints and published 200 calls."""
    pipeline_harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    for _ in range(2):
        daemon_harness.write_capture(kernels=100)
        pipeline_harness.run_until_settled()
        pipeline_harness.write_checkpoint()
    assert pipeline_harness.scrape_metrics().sum_samples(CALLS) == 200
    pipeline_harness.checkpointer.close()
    return pipeline_harness


def get_startup_error(pipeline_harness, daemon_harness):
    """Return the error with which the daemon refuses to start, and assert that the state is unchanged."""
    before = read_directory_contents(daemon_harness.state)
    with pytest.raises(UserError) as refused:
        pipeline_harness.start_pipeline()
    assert read_directory_contents(daemon_harness.state) == before
    return str(refused.value)


def test_a_bug_while_restoring_stops_the_start_and_keeps_the_files(daemon_harness, stopped_daemon):
    with mock.patch.object(Aggregator, "restore_state", lambda *_: 1 / 0):
        message = get_startup_error(stopped_daemon, daemon_harness)
    assert "bug in proftail" in message and "ZeroDivisionError" in message
    stopped_daemon.start_pipeline()
    assert_totals(stopped_daemon.scrape_metrics(), daemon_harness.expected_results)


def test_intact_checkpoint_with_a_missing_key_is_not_quarantined(daemon_harness, stopped_daemon):
    version, checkpoint = read_state_file(daemon_harness.state / "checkpoint")
    del checkpoint["catalog"]["runs"][0]["source"]
    (daemon_harness.state / "checkpoint").write_bytes(encode_state_file(version, checkpoint))
    assert "/catalog/runs/*/source is missing" in get_startup_error(stopped_daemon, daemon_harness)


def test_counters_do_not_freeze_when_both_checkpoints_are_damaged(daemon_harness, stopped_daemon):
    for name in ("checkpoint", "checkpoint.previous"):
        (daemon_harness.state / name).write_bytes(b"")
    shutil.rmtree(daemon_harness.root)
    daemon_harness.expected_results.clear()
    daemon_harness.write_capture(kernels=30)
    for errors in (2, 0):
        stopped_daemon.start_pipeline()
        stopped_daemon.run_until_settled()
        metrics = stopped_daemon.scrape_metrics()
        assert_totals(metrics, daemon_harness.expected_results)
        assert metrics.sum_samples("proftail_errors_total", reason="checkpoint_damaged") >= errors
        stopped_daemon.checkpointer.close()


@pytest.mark.parametrize("name", ["checkpoint.previous", "published"])
def test_newer_file_is_refused_before_a_damaged_one_is_quarantined(daemon_harness, stopped_daemon, name):
    (daemon_harness.state / "checkpoint").write_bytes(b"")
    (daemon_harness.state / name).write_bytes(encode_state_file(VERSION + 1, "who knows"))
    assert f"{name}: written by a newer proftail" in get_startup_error(stopped_daemon, daemon_harness)


@pytest.mark.parametrize("parsers", [{"msprof": 99}, {"telepathy": 1}])
def test_the_state_of_a_newer_parser_is_refused(daemon_harness, stopped_daemon, parsers):
    version, checkpoint = read_state_file(daemon_harness.state / "checkpoint")
    assert checkpoint["parsers"].keys() == {"msprof"}
    (daemon_harness.state / "checkpoint").write_bytes(encode_state_file(version, checkpoint | {"parsers": parsers}))
    message = get_startup_error(stopped_daemon, daemon_harness)
    assert "newer proftail" in message and next(iter(parsers)) in message


def test_failed_checkpoint_stays_unsaved_after_an_earlier_one_succeeds(daemon_harness):
    pipeline_harness, prepared = PipelineHarness(daemon_harness.root, daemon_harness.state), []
    for _ in range(2):
        daemon_harness.write_capture(kernels=100)
        pipeline_harness.run_until_settled()
        prepared.append(pipeline_harness.checkpointer.prepare_checkpoint(pipeline_harness.now, force=True))
    pipeline_harness.checkpointer.write_files(prepared[0])
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))):
        pipeline_harness.checkpointer.write_files(prepared[1])
    assert pipeline_harness.scrape_metrics().sum_samples(AGE) > 0
    pipeline_harness.write_checkpoint()
    assert pipeline_harness.scrape_metrics().sum_samples(AGE) == 0
    (daemon_harness.state / "published").unlink()
    pipeline_harness.simulate_crash()
    assert pipeline_harness.scrape_metrics().sum_samples(CALLS) == 200


def test_age_is_not_zero_when_an_earlier_checkpoint_is_written_during_a_scrape(daemon_harness):
    pipeline_harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    daemon_harness.write_capture(kernels=100)
    pipeline_harness.run_until_settled()
    pipeline_harness.scrape_metrics()
    daemon_harness.write_capture(kernels=100)
    pipeline_harness.run_round()
    pending_writes = pipeline_harness.checkpointer.prepare_checkpoint(pipeline_harness.now, force=True)
    pipeline_harness.run_until_settled()
    with mock.patch("time.time", return_value=pipeline_harness.now + 60):  # After the scrape has begun.
        pipeline_harness.checkpointer.write_files(pending_writes)
    assert pending_writes and not pipeline_harness.checkpointer.is_saved
    assert pipeline_harness.scrape_metrics().sum_samples(AGE) >= 6 * pipeline_harness.settings.settle_time


def test_a_counter_that_is_new_since_the_checkpoint_starts_at_zero(daemon_harness, stopped_daemon):
    version, checkpoint = read_state_file(daemon_harness.state / "checkpoint")
    del checkpoint["meter"]["counts"]["lost_slices"]
    (daemon_harness.state / "checkpoint").write_bytes(encode_state_file(version, checkpoint))
    stopped_daemon.start_pipeline()
    metrics = stopped_daemon.scrape_metrics()
    assert [sample.value for sample in metrics.get_samples("proftail_lost_slices_total")] == [0]
    assert metrics.sum_samples("proftail_read_bytes_total") > 0
