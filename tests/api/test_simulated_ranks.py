"""The `ranks` table and the diagnosis on raw captures of a simulated job on several hosts."""

import pytest

from proftail import api
from proftail.simulator.cluster.capture import write_cluster_capture
from proftail.simulator.cluster.job import ClusterJob, HostBoundRank, LateDataLoader, SlowHostDevices, UnbalancedStages


def write_job(directory, *faults, **options):
    job = ClusterJob(tensor_parallel=2, data_parallel=2, devices_per_host=4, faults=faults, **options)
    return write_cluster_capture(directory, job, step_count=2)


@pytest.mark.parametrize(("point_to_point", "jobs"), [("batched", 1), ("separate", 2)])
def test_a_healthy_job_matches_the_ground_truth_and_has_no_finding(tmp_path, point_to_point, jobs):
    truth = write_job(tmp_path, point_to_point=point_to_point)
    report = api.report(tmp_path, jobs=jobs).to_dict()
    assert [row["rank"] for row in report["ranks"]] == list(range(8))
    for row in report["ranks"]:
        for column in ("communication_seconds", "wait_seconds", "transfer_seconds", "caused_wait_seconds"):
            assert row[column] == pytest.approx(getattr(truth.ranks[row["rank"]], column), abs=2e-5)
    assert [row["stage"] for row in report["ranks"]] == [0] * 4 + [1] * 4
    assert [item for item in report["advice"] if item["cause"]] == []


@pytest.mark.parametrize(
    ("fault", "cause", "ranks"),
    [
        (SlowHostDevices(1, 1.3), "slow_kernels", [4, 5, 6, 7]),  # The host runs the whole second stage.
        (HostBoundRank(5, 12), "launch_latency", [5]),
        (LateDataLoader(2, 0.1), "host_pause", [2]),
        (UnbalancedStages(0, 2), "stage_imbalance", [0, 1, 2, 3]),
    ],
)
def test_a_fault_is_one_item_with_its_ranks_and_cause(tmp_path, fault, cause, ranks):
    write_job(tmp_path, fault)
    items = [item for item in api.report(tmp_path).to_dict()["advice"] if item["cause"] or item["kind"] == "straggler"]
    assert [(item["cause"], item["ranks"]) for item in items] == [(cause, ranks)]
