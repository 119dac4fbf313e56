"""Measures how often `report` names the ranks and the cause of a simulated fault in a job of 32 ranks.

Run it as `python -m benchmarks.rank_diagnosis --seeds 50`. It exits with 1 if any diagnosis is wrong.
"""

import argparse
import random
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from proftail import api
from proftail.simulator.cluster import job as cluster
from proftail.simulator.cluster.capture import write_cluster_capture
from proftail.simulator.cluster.truth import simulate_cluster

STEP_COUNT = 2
MIN_COST = 0.05  # The relative increase in step time from which a fault must be diagnosed.
EXPECTED_CAUSES = {
    "healthy": (),
    "slow_device": ("slow_kernels",),
    "slow_host": ("slow_kernels",),
    "slow_host_cpu": ("launch_latency", "host_pause"),
    "host_bound_rank": ("launch_latency", "host_pause"),
    "late_data_loader": ("host_pause",),
    "hot_expert": ("more_work",),
    "unequal_tokens": ("more_work",),
    "unbalanced_stages": ("stage_imbalance",),
    "slow_link": ("link",),
    "slow_fabric": ("link",),
}


class Trial(NamedTuple):
    cost: float
    is_correct: bool
    description: str


def build_job(scenario, seed):
    """Return a job with the fault `scenario`. The seed selects its layout, and the fault's location and size."""
    generator = random.Random(f"{scenario} {seed}")
    stage_count, replica_count = generator.choice(
        [(2, 4), (4, 2), (1, 8)][: 2 if scenario == "unbalanced_stages" else 3]
    )
    job = cluster.ClusterJob(
        seed=seed,
        pipeline_parallel=stage_count,
        data_parallel=replica_count,
        expert_parallel=replica_count if scenario == "hot_expert" else generator.choice([1, 1, 2]),
        point_to_point=generator.choice(["batched", "separate"]),
    )
    rank, host = generator.randrange(job.rank_count), generator.randrange(job.host_count)
    healthy = simulate_cluster(job, step_count=STEP_COUNT)
    step_seconds = sum(healthy.step_seconds) / STEP_COUNT
    faults = {
        "slow_device": cluster.SlowRankDevice(rank, generator.uniform(1.15, 1.5)),
        "slow_host": cluster.SlowHostDevices(host, generator.uniform(1.15, 1.5)),
        "slow_host_cpu": cluster.SlowHostCpu(host, generator.uniform(8, 16)),
        "host_bound_rank": cluster.HostBoundRank(rank, generator.uniform(8, 16)),
        "late_data_loader": cluster.LateDataLoader(
            rank % (job.rank_count // stage_count), step_seconds * generator.uniform(0.07, 0.3)
        ),
        "hot_expert": cluster.HotExpert(rank, generator.uniform(1.5, 3)),
        "unequal_tokens": cluster.UnequalTokens(generator.randrange(replica_count), generator.uniform(1.15, 1.5)),
        "unbalanced_stages": cluster.UnbalancedStages(generator.randrange(stage_count), generator.randint(1, 2)),
        "slow_link": cluster.SlowLink(*generator.choice(sorted(healthy.links)), generator.uniform(4, 12)),
        "slow_fabric": cluster.SlowFabric(generator.uniform(3, 8)),
    }
    return replace(job, faults=(faults[scenario],) if scenario in faults else ()), step_seconds


def run_trial(scenario, seed):
    """A diagnosis is correct if it is the only item about waiting, and has the fault's cause and exactly its ranks."""
    job, healthy_step_seconds = build_job(scenario, seed)
    with tempfile.TemporaryDirectory() as directory:
        truth = write_cluster_capture(Path(directory), job, step_count=STEP_COUNT)
        advice = api.report(directory).to_dict()["advice"]
    items = [item for item in advice if item["cause"] or item["kind"] == "straggler"]
    is_correct = len(items) == len(job.faults)
    for item, fault in zip(items, job.faults, strict=False):
        expected_ranks = set(job.get_fault_ranks(fault))
        if scenario == "slow_link":
            has_ranks = fault.source in item["ranks"] and set(item["ranks"]) <= {fault.source, fault.destination}
        elif scenario == "unequal_tokens":  # The experts of the other replicas in its group get more tokens too.
            expert_group = fault.replica // job.expert_parallel
            is_in_group = (job.get_replica(rank) // job.expert_parallel == expert_group for rank in item["ranks"])
            has_ranks = expected_ranks <= set(item["ranks"]) and all(is_in_group)
        else:
            has_ranks = scenario == "slow_fabric" or set(item["ranks"]) == expected_ranks
        is_correct &= has_ranks and item["cause"] in EXPECTED_CAUSES[scenario]
    cost = sum(truth.step_seconds) / STEP_COUNT / healthy_step_seconds - 1
    layout = f"pp={job.pipeline_parallel} ep={job.expert_parallel} {job.point_to_point}"
    diagnoses = [f"{item['cause']}: {item['title']} ({item['step_ratio'] or 0:.1%})" for item in items]
    return Trial(cost, is_correct, f"{layout} {job.faults} costs {cost:.1%}: {diagnoses}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("scenarios", nargs="*", choices=EXPECTED_CAUSES, default=list(EXPECTED_CAUSES))
    arguments = parser.parse_args()
    trial_counts, correct_counts = Counter(), Counter()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        for scenario in arguments.scenarios:
            trial = run_trial(scenario, seed)
            outcome = "below the minimum cost"
            if scenario == "healthy" or trial.cost >= MIN_COST:
                trial_counts[scenario] += 1
                correct_counts[scenario] += trial.is_correct
                outcome = "correct" if trial.is_correct else "WRONG"
            print(f"{scenario} seed {seed}: {outcome}; {trial.description}", file=sys.stderr)
    for scenario in arguments.scenarios:
        print(f"{scenario}: {correct_counts[scenario]} of {trial_counts[scenario]}")
    return int(correct_counts != trial_counts)


if __name__ == "__main__":
    sys.exit(main())
