from dataclasses import replace

import numpy as np
import pytest

from proftail.simulator.job import Job, ShapeShift, SlowDevice, SlowHost, SlowKernel, SlowNetwork
from proftail.simulator.model import JobModel, compute_task_ids
from proftail.simulator.ops import SimulatedOpKind, hash_name
from proftail.simulator.truth import simulate_job

MATMUL = "aclnnMatMulV2_MatMulV2AiCore_MatMulV2"


def compute_mean_latency(truth, key=(0, MATMUL)):
    total = truth.get_kernel_totals()[key]
    return total.seconds / total.calls


def test_schedule_is_independent_of_batching():
    job = Job(devices=3, faults=(SlowDevice(1, 1.3, at=2, until=4),))
    model = JobModel(job)
    batches = [*model.generate_tasks(kernels=7), *model.generate_tasks(seconds=0.9), *model.generate_tasks(seconds=6)]
    single_call_batches = list(JobModel(job).generate_tasks(seconds=6))
    assert np.array_equal(np.concatenate(batches), np.concatenate(single_call_batches))


def test_seeds_share_the_model_but_not_the_noise():
    one, other = (simulate_job(Job(seed=seed), seconds=30) for seed in (1, 2))
    assert one.total() != other.total()
    assert compute_mean_latency(one) == pytest.approx(compute_mean_latency(other), rel=0.08)


@pytest.mark.parametrize("rate", [100, 3000, 20_000, 100_000])
def test_the_kernel_rate_is_kept(rate):
    truth = simulate_job(Job(devices=2, kernel_rate=rate), seconds=30_000 / rate)
    assert truth.total().calls == pytest.approx(60_000, rel=0.06)


@pytest.mark.parametrize("kernels", [1, 27, 300, 2000])
def test_label_count_equals_the_kernels_setting(kernels):
    truth = simulate_job(Job(kernels=kernels), kernels=5000)
    assert len(truth.get_kernel_totals()) == kernels
    assert truth.total().calls == 5000


def test_every_shape_has_a_distinct_size():
    assert len(set(simulate_job(Job(shapes=1000), kernels=1).catalog.tokens)) == 1000


@pytest.mark.parametrize("tidy", [True, False])
def test_streams_overlap_unless_the_job_is_tidy(tidy):
    tasks = np.concatenate(list(JobModel(Job(devices=4, tidy=tidy)).generate_tasks(seconds=8)))
    device_tasks = tasks[tasks["device"] == 2]
    assert (np.diff(device_tasks["start"]) > 0).all() and (np.diff(device_tasks["launch"]) > 0).all()
    assert (device_tasks["start"][1:] > device_tasks["end"][:-1]).all() == tidy
    for stream in np.unique(device_tasks["stream"]):
        stream_tasks = device_tasks[device_tasks["stream"] == stream]
        assert (stream_tasks["start"][1:] > stream_tasks["end"][:-1]).all()


@pytest.mark.parametrize(("faults", "least", "most"), [((), 0.1, 0.25), ((SlowHost(5),), 0.99, 1)])
def test_the_hosts_share_of_idle_time(faults, least, most):
    idle = simulate_job(Job(faults=faults), seconds=5).compute_idle_seconds(0)
    assert least < idle["host"] / sum(idle.values()) <= most


def test_experts_wait_for_a_slow_device_and_so_hide_it():
    job = Job(devices=4, experts=True, faults=(SlowDevice(2, 1.3),))
    truth = simulate_job(job, seconds=5)
    seconds = {k: t.seconds for k, t in truth.group_totals(lambda d, op: (d, op.is_synchronizing)).items()}
    assert seconds[2, False] > 1.2 * seconds[0, False] and seconds[2, True] < seconds[0, True] / 2


def test_a_slow_kernel_is_slow_only_while_its_fault_lasts():
    truth = simulate_job(Job(shapes=1, faults=(SlowKernel(MATMUL, 1.3, at=3, until=6),)), seconds=9)
    tasks = truth.get_executions()
    is_matmul = truth.catalog.build_column(lambda op: op.label == MATMUL)[tasks["op"]]
    second = tasks["start"] // 10**9

    def compute_ratio_to_first_second(is_selected, later):
        durations = tasks["end"] - tasks["start"]
        return durations[is_selected & (second == later)].mean() / durations[is_selected & (second == 0)].mean()

    ratios = [compute_ratio_to_first_second(is_matmul, later) for later in (2, 4, 5, 7)]
    assert ratios == pytest.approx([1, 1.3, 1.3, 1], abs=0.02)
    assert compute_ratio_to_first_second(~is_matmul, 4) == pytest.approx(1, abs=0.05)


def test_a_shape_shift_moves_mean_latency_five_fold():
    baseline, shifted = (simulate_job(Job(faults=f), kernels=100_000) for f in ((), (ShapeShift(),)))
    assert compute_mean_latency(shifted) / compute_mean_latency(baseline) == pytest.approx(5, rel=0.05)


def test_the_slow_device_has_the_shortest_collectives():
    truth = simulate_job(Job(devices=4, faults=(SlowDevice(2, 1.3),)), seconds=5)
    assert compute_mean_latency(truth, (2, MATMUL)) / compute_mean_latency(truth) == pytest.approx(1.3, rel=0.02)
    waits = truth.group_totals(lambda device, op: device, SimulatedOpKind.COLLECTIVE)
    assert all(waits[device].seconds > 3 * waits[2].seconds for device in (0, 1, 3))


@pytest.mark.parametrize(
    ("faults", "compute", "communication"),
    [((), 0.8, 0.1), ((SlowHost(11),), 0.4, 0.05), ((SlowNetwork(11),), 0.4, 0.55)],
)
def test_compute_and_communication_time_shares(faults, compute, communication):
    truth = simulate_job(Job(faults=faults), seconds=20)
    assert truth.total().seconds / 20 == pytest.approx(compute, abs=0.02)
    assert truth.total(SimulatedOpKind.COLLECTIVE).seconds / 20 == pytest.approx(communication, abs=0.02)


def test_leaving_collectives_out_changes_no_kernel():
    job = Job(devices=2)
    without = simulate_job(replace(job, collectives=False), seconds=2)
    assert without.total(SimulatedOpKind.COLLECTIVE).calls == 0
    assert without.get_kernel_totals() == simulate_job(job, seconds=2).get_kernel_totals()


def test_task_ids_skip_the_flip_task():
    ids, wraps = compute_task_ids(np.array([0, 1, 65534, 65535, 131068, 131069]))
    assert ids.tolist() == [0, 1, 65534, 1, 65534, 1]
    assert wraps.tolist() == [0, 0, 0, 1, 1, 2]


def test_names_hash_as_in_real_captures():
    assert hash_name("Add") == 247669290252505


@pytest.mark.parametrize("fault", [SlowKernel("MatMul", 2), SlowDevice(1, 2)])
def test_a_fault_on_an_unknown_kernel_or_device_is_rejected(fault):
    with pytest.raises(ValueError, match="the job"):
        JobModel(Job(faults=(fault,)))
