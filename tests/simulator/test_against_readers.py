"""`report` matches the ground truth of untidy and cluster jobs, in every input format."""

from dataclasses import replace

import pytest

from proftail.simulator.capture import CaptureWriter, write_capture
from proftail.simulator.job import Job, SlowHost
from proftail.simulator.ops import SimulatedOpKind
from tests.support.msmonitor_writer import write_msmonitor
from tests.support.one_shot import run_command
from tests.support.op_summary_writer import write_op_summary

EAGER = Job(devices=2, kernels=30)
CLUSTER = replace(EAGER, run_per_rank=True, graph=True, experts=True)
JOBS = {
    "eager": EAGER,
    "eager, AI CPU": replace(EAGER, expansion="aicpu"),
    "graph, AI CPU": replace(CLUSTER, expansion="aicpu"),
    "graph, AIV": replace(CLUSTER, expansion="aiv"),
}
WRITERS = {
    "raw": write_capture,
    "export": lambda directory, *job, **size: write_op_summary(directory / "op_summary_1.csv", *job, **size),
    "msMonitor": write_msmonitor,
}


def run_report(directory):
    return run_command("report", directory, "--format", "json", "--top", "0").get_json()


def sum_rows(rows):
    return sum(row["calls"] for row in rows), sum(row["total_seconds"] for row in rows)


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("job", JOBS)
def test_kernels_and_collectives(tmp_path, job, form):
    truth = WRITERS[form](tmp_path, JOBS[job], kernels=4000)
    actual = run_report(tmp_path)
    assert sum_rows(actual["kernels"]) == pytest.approx(tuple(truth.total()), rel=1e-9)
    assert sum_rows(actual["collectives"]) == pytest.approx(tuple(truth.total(SimulatedOpKind.COLLECTIVE)), rel=1e-9)


@pytest.mark.parametrize("seed", [0, 1], ids=["host clock gains", "host clock loses"])
@pytest.mark.parametrize("job", [EAGER, replace(EAGER, faults=(SlowHost(5),)), JOBS["graph, AIV"]])
def test_idle_time_by_cause(tmp_path, job, seed):
    truth = write_capture(tmp_path, replace(job, seed=seed), seconds=3)
    for device in run_report(tmp_path)["devices"]:
        idle = truth.compute_idle_seconds(device["device"])
        actual = {cause: device[f"idle_{cause}_seconds"] for cause in idle}
        assert actual == pytest.approx(idle, abs=0.02 * sum(idle.values()))


@pytest.mark.parametrize("job", JOBS)
def test_host_calls(tmp_path, job):
    truth = write_capture(tmp_path, JOBS[job], kernels=3000)
    actual = {(row["level"], row["api"]): sum_rows([row]) for row in run_report(tmp_path)["host_calls"]}
    assert actual == {key: pytest.approx(tuple(call_total)) for key, call_total in truth.get_host_calls().items()}


@pytest.mark.parametrize("marks", ["", "framework", "mstx"])
def test_steps(tmp_path, marks):
    job = replace(JOBS["graph, AIV"], shapes=1, step_marks=marks, cann_version="9.1.0")
    truth = write_capture(tmp_path, job, seconds=1.5)
    steps = [row for row in run_report(tmp_path)["steps"] if row["device"] == 1]
    assert {row["inferred"] for row in steps} == {not marks}
    seconds = [(step.end - step.start) / 1e9 for step in truth.steps[1]]
    actual = [row["seconds"] for row in steps][: len(seconds)]
    # Inferred steps are bounded by their kernels, so the first and last differ.
    compared = slice(None) if marks else slice(1, -1)
    assert actual[compared] == pytest.approx(seconds[compared], rel=1e-4 if marks else 0.01)


@pytest.mark.parametrize("job", JOBS)
def test_a_killed_job_leaves_the_kernels_of_its_flushed_chunks(tmp_path, job):
    writer = CaptureWriter(tmp_path, JOBS[job], chunk_bytes=100_000)
    writer.advance_time(1.2)
    executed_calls = writer.truth.total().calls
    truth = writer.kill()
    assert 0 < len(truth.get_executions()) == truth.total().calls < executed_calls
    assert sum_rows(run_report(tmp_path)["kernels"]) == pytest.approx(tuple(truth.total()), rel=1e-9)
