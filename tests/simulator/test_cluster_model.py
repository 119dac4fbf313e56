"""The multi-host timing model: coupling through collectives, and the effect of each fault."""

from dataclasses import replace

import numpy as np
import pytest

from proftail.simulator.cluster.job import (
    ClusterJob,
    HostBoundRank,
    HotExpert,
    LateDataLoader,
    SlowFabric,
    SlowHostCpu,
    SlowHostDevices,
    SlowLink,
    SlowRankDevice,
    UnbalancedStages,
    UnequalTokens,
)
from proftail.simulator.cluster.model import ClusterModel
from proftail.simulator.cluster.truth import simulate_cluster
from proftail.simulator.job import SlowDevice

JOB = ClusterJob(expert_parallel=4, layers_per_stage=2, microbatch_count=2)


def simulate_faults(*faults, step_count=1):
    return simulate_cluster(replace(JOB, faults=faults), step_count=step_count)


@pytest.fixture(scope="module")
def healthy():
    return simulate_faults()


def test_groups_follow_megatron_rank_order(healthy):
    assert {group.role: group.ranks for group in healthy.groups if 21 in group.ranks} == {
        "default_group": tuple(range(32)),
        "tp": (20, 21, 22, 23),
        "dp": (17, 21, 25, 29),
        "ep": (17, 21, 25, 29),
        "pp": (5, 21),
    }
    assert len({group.name for group in healthy.groups}) == len(healthy.groups)


@pytest.mark.parametrize("point_to_point", ["batched", "separate"])
@pytest.mark.parametrize(("stage_count", "microbatch_count"), [(1, 2), (2, 4), (4, 2), (4, 6)])
def test_pipeline_bubble_matches_the_1f1b_formula(point_to_point, stage_count, microbatch_count):
    job = ClusterJob(
        tensor_parallel=1,
        data_parallel=1,
        pipeline_parallel=stage_count,
        microbatch_count=microbatch_count,
        layers_per_stage=8,
        point_to_point=point_to_point,
    )
    truth = simulate_cluster(job, step_count=1)
    bubble_share = (stage_count - 1) / (microbatch_count + stage_count - 1)
    for rank in truth.ranks:
        assert rank.wait_seconds / truth.step_seconds[0] == pytest.approx(bubble_share, abs=0.025)


def test_tasks_of_a_rank_run_in_order_after_their_launches():
    model = ClusterModel(replace(JOB, faults=(HostBoundRank(3, 10), LateDataLoader(20, 0.01))))
    tasks = np.concatenate([model.generate_step().reshape(-1) for _ in range(2)])
    assert (tasks["launch"] < tasks["start"]).all()
    for rank in range(JOB.rank_count):
        rank_tasks = tasks[tasks["rank"] == rank]
        assert (rank_tasks["start"][1:] > rank_tasks["end"][:-1]).all()


def test_healthy_hosts_have_clock_offsets_of_milliseconds(healthy):
    assert 1e6 < np.ptp(healthy.clock_offsets_ns) < 1e7


@pytest.mark.parametrize(
    ("fault", "adds_compute"),
    [
        (SlowRankDevice(13, 1.4), True),
        (SlowHostDevices(2, 1.4), True),
        (HotExpert(13, 3), True),
        (UnequalTokens(1, 1.6), True),
        (UnbalancedStages(0, 1), True),
        (HostBoundRank(13, 10), False),
        (SlowHostCpu(1, 10), False),
        (LateDataLoader(13, 0.02), False),
    ],
    ids=str,
)
def test_other_ranks_wait_for_the_faulty_ranks(healthy, fault, adds_compute):
    truth = simulate_faults(fault)
    fault_ranks = JOB.get_fault_ranks(fault)
    assert truth.step_seconds[0] > 1.05 * healthy.step_seconds[0]
    rank_pairs = list(zip(truth.ranks, healthy.ranks, strict=True))
    compute_ratios = np.array([rank.compute_seconds / baseline.compute_seconds for rank, baseline in rank_pairs])
    assert np.flatnonzero(compute_ratios > 1.2).tolist() == (fault_ranks if adds_compute else [])
    added_waits = np.array([rank.wait_seconds - baseline.wait_seconds for rank, baseline in rank_pairs])
    assert np.delete(added_waits, fault_ranks).min() > max(added_waits[fault_ranks].max(), 0)


@pytest.mark.parametrize("fault", [SlowLink(1, 2, 4), SlowLink(4, 8, 4), SlowFabric(4)], ids=str)
def test_link_faults_slow_only_their_links(healthy, fault):
    truth = simulate_faults(fault)
    expected = {key for key in healthy.links if key[0] // 8 != key[1] // 8}
    assert expected == {key for key, link in healthy.links.items() if link.transport == "RDMA"}
    if isinstance(fault, SlowLink):
        expected = {(fault.source, fault.destination)}
    for key, link in truth.links.items():
        assert link.bytes == healthy.links[key].bytes
        assert link.seconds / healthy.links[key].seconds == pytest.approx(4 if key in expected else 1, rel=0.05)
    assert truth.step_seconds[0] > 1.05 * healthy.step_seconds[0]


def test_a_fault_applies_to_the_steps_that_start_in_its_interval(healthy):
    step_seconds = healthy.step_seconds[0]
    truth = simulate_faults(LateDataLoader(0, 1, at=step_seconds / 2, until=step_seconds * 1.5), step_count=3)
    assert truth.step_seconds == pytest.approx([step_seconds, step_seconds + 1, step_seconds], abs=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data_parallel": 0}, "data_parallel must be positive"),
        ({"devices_per_host": 17}, "devices_per_host must be at most 16"),
        ({"expert_parallel": 3}, "must divide data_parallel"),
        ({"token_count": 10**6}, "above the limit"),
        ({"faults": (SlowRankDevice(32, 2),)}, "rank must be from 0 to 31"),
        ({"faults": (SlowHostCpu(4, 2),)}, "host must be from 0 to 3"),
        ({"faults": (SlowFabric(0),)}, "factor must be positive"),
        ({"faults": (SlowFabric(2),), "data_parallel": 1}, "requires more than one host"),
        ({"faults": (HotExpert(0, 2),)}, "requires expert_parallel"),
        ({"faults": (SlowLink(0, 2, 2),)}, "no collective of the job uses the link"),
        ({"faults": (SlowDevice(0, 2),)}, "is not a fault of"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        simulate_cluster(ClusterJob(**settings), step_count=1)
