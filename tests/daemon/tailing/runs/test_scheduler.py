"""No run starves another, and all share one memory budget."""

from proftail.daemon.tailing import scheduler
from tests.daemon.daemon_harness import assert_totals
from tests.daemon.pipeline_harness import PipelineHarness


def test_large_file_does_not_starve_a_later_run(daemon_harness):
    (daemon_harness.root / "launch").mkdir()
    (daemon_harness.root / "launch" / "tilefwk_L1_prof_data.json").write_text('["' + "x" * 15_000_000)
    harness = PipelineHarness(daemon_harness.root, limits={"max_step_bytes": 100_000})
    harness.run_partial_round(max_steps=1)
    daemon_harness.write_capture(kernels=100)
    for _ in range(30):
        harness.run_partial_round(max_steps=1)
    metrics = harness.scrape_metrics()
    assert_totals(metrics, daemon_harness.expected_results)
    assert 1_000_000 < metrics.sum_samples("proftail_read_bytes_total", source="pypto") < 4_000_000


def start_live_runs(daemon_harness, count):
    writers = [daemon_harness.create_writer() for _ in range(count)]
    for writer in writers:
        writer.advance_time(kernels=50)
        writer.flush()
        writer.advance_time(kernels=20)  # These wait for their device records.
    return writers


def count_open_parsers(harness):
    return sum(bool(run.reader and run.reader.parser) for run in harness.pipeline.tailer.index.active_runs)


def test_waiting_parsers_are_packed_and_resume_with_exact_totals(daemon_harness):
    writers, harness = (
        start_live_runs(daemon_harness, 8),
        PipelineHarness(
            daemon_harness.root, daemon_harness.state, limits={"max_open_bytes": 3 * scheduler.NEW_PARSER_BYTES}
        ),
    )
    harness.run_until_settled()
    assert count_open_parsers(harness) == 2
    assert harness.scrape_metrics().sum_samples("proftail_pending_joins") >= 8 * 20
    harness.restart_pipeline()
    assert count_open_parsers(harness) == 2
    for writer in writers:
        writer.stop()
    harness.run_until_settled()
    assert_totals(harness.scrape_metrics(), daemon_harness.expected_results)


def test_new_runs_are_deferred_without_loss_above_the_memory_budget(daemon_harness):
    writers, harness = (
        start_live_runs(daemon_harness, 3),
        PipelineHarness(daemon_harness.root, limits={"max_open_bytes": 1, "max_packed_bytes": 1}),
    )
    harness.run_until_settled()
    assert sum(bool(run.kernels) for run in harness.pipeline.get_run_statuses()[0]) == 1
    for writer in writers:
        writer.stop()
    harness.run_until_settled()
    assert_totals(harness.scrape_metrics(), daemon_harness.expected_results)
