"""A run that an exception stopped is retried, and none of its executions is counted twice."""

import pytest

from proftail.parsers import registry
from tests.daemon.daemon_harness import CALLS, create_small_job, list_files
from tests.daemon.pipeline_harness import PipelineHarness
from tests.support.msmonitor_writer import MonitorWriter
from tests.support.op_summary_writer import write_op_summary


def write_input(source, daemon_harness):
    if source == "msprof":
        daemon_harness.write_capture(kernels=600)
    elif source == "op_summary":
        write_op_summary(daemon_harness.root / "op_summary.csv", create_small_job(), kernels=600)
    else:
        writer = MonitorWriter(daemon_harness.root, create_small_job(), lines_per_file=250)
        writer.advance_time(kernels=600)
        writer.stop()


@pytest.mark.parametrize("source", ["msprof", "op_summary", "msmonitor"])
@pytest.mark.parametrize("kernels_before", [0, 100])
@pytest.mark.parametrize("retry_trigger", ["a restart", "a change"])
def test_run_is_retried_after_a_memory_error(daemon_harness, monkeypatch, source, kernels_before, retry_trigger):
    def drain_or_raise(parser, progress):
        output = drain(parser, progress)
        if sum(batch_sizes) >= kernels_before:
            raise MemoryError
        batch_sizes.extend(len(batch.op) for batch in output.batches)
        return output

    parser_class = next(parser_class for parser_class in registry.PARSERS if source == parser_class.SOURCE)
    drain, batch_sizes = parser_class.drain_output, []
    write_input(source, daemon_harness)
    harness = PipelineHarness(daemon_harness.root, daemon_harness.state, limits={"max_step_bytes": 30_000})
    with monkeypatch.context() as patch:
        patch.setattr(parser_class, "drain_output", drain_or_raise)
        harness.run_until_settled()
    harness.run_until_settled()
    metrics = harness.scrape_metrics()
    assert metrics.sum_samples("proftail_runs", state="failed") == 1
    assert metrics.sum_by_label("reason", "proftail_incomplete_runs_total") == {"failed": 1}
    assert kernels_before / 2 <= metrics.sum_samples(CALLS) < 600

    if retry_trigger == "a restart":
        harness.restart_pipeline()
    else:
        for path in list_files(daemon_harness.root):
            path.write_bytes(path.read_bytes())
    harness.run_until_settled()
    metrics = harness.scrape_metrics()
    assert metrics.sum_samples(CALLS) == 600
    assert metrics.sum_samples("proftail_run_accounts", verdict="complete") == 1
