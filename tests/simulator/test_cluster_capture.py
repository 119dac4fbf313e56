"""The captures of a multi-host job match its ground truth."""

import json
import struct
from collections import Counter
from dataclasses import replace

import pytest

from proftail.simulator.cluster.capture import ClusterCaptureWriter, write_cluster_capture
from proftail.simulator.cluster.job import ClusterJob, LateDataLoader
from proftail.simulator.cluster.truth import simulate_cluster
from proftail.simulator.ops import hash_name
from tests.support.one_shot import run_command

JOB = ClusterJob(
    tensor_parallel=2, data_parallel=2, expert_parallel=2, devices_per_host=3, layers_per_stage=1, microbatch_count=2
)


def read_cluster_report(directory):
    return run_command("report", directory, "--format", "json", "--top", "0").get_json()


@pytest.mark.parametrize(
    "job",
    [
        replace(JOB, counters=True, faults=(LateDataLoader(5, 0.02),)),
        replace(JOB, level=0, step_marks="mstx"),
        replace(JOB, tensor_parallel=1, pipeline_parallel=3, point_to_point="separate"),
    ],
    ids=["level 1", "level 0", "send and receive"],
)
def test_report_matches_the_ground_truth(tmp_path, job):
    truth = write_cluster_capture(tmp_path, job, step_count=2)
    report = read_cluster_report(tmp_path)
    devices = {device["rank"]: device for device in report["devices"]}
    assert sorted(devices) == list(range(job.rank_count))
    for rank, expected in enumerate(truth.ranks):
        assert devices[rank]["device"] == rank % 3
        assert devices[rank]["kernel_seconds"] == pytest.approx(expected.compute_seconds, rel=1e-9)
        assert devices[rank]["collective_seconds"] == pytest.approx(expected.communication_seconds, rel=1e-9)
        assert devices[rank]["idle_host_seconds"] == pytest.approx(0.02 if job.faults and rank == 5 else 0, abs=0.001)
        steps = [step for step in report["steps"] if step["rank"] == rank]
        assert [step["seconds"] for step in steps] == pytest.approx(truth.step_seconds, abs=2e-4)
        expected_offset = 0.001 + truth.clock_offsets_ns[job.get_host(rank)] / 1e9
        assert steps[0]["start_timestamp_seconds"] - job.start == pytest.approx(expected_offset, abs=2e-4)
    assert not report["warnings"]


def test_link_records_name_the_group_peer_transport_and_size(tmp_path):
    truth = write_cluster_capture(tmp_path, JOB, step_count=1)
    link_bytes = Counter()
    for metadata_path in tmp_path.glob("*/*/profiler_metadata.json"):
        group_infos = json.loads(metadata_path.read_text())["parallel_group_info"]
        group_members = {hash_name(name): info["global_ranks"] for name, info in group_infos.items()}
        (records_path,) = metadata_path.parent.glob("PROF_*/host/data/aging.additional.hccl_info.slice_0")
        for fields in struct.iter_unpack("<40xQ2I56xQ8x3I116x", records_path.read_bytes()):
            group_hash, local_index, remote_index, size, *link_codes = fields
            if transport := {(1, 0, 0xFFFFFFFF): "HCCS", (3, 1, 1): "RDMA"}.get(tuple(link_codes)):
                members = group_members[group_hash]
                assert metadata_path.parent.name.startswith(f"rank{members[local_index]}_")
                link_bytes[members[local_index], members[remote_index], transport] += size
    assert link_bytes == {(*key, link.transport): link.bytes for key, link in truth.links.items()}
    assert {link.transport for link in truth.links.values()} == {"HCCS", "RDMA"}


def test_one_host_can_be_written_incrementally(tmp_path):
    expected = simulate_cluster(JOB, step_count=2)
    writer = ClusterCaptureWriter(tmp_path, JOB, hosts=[2])
    writer.advance_steps(1)
    writer.flush_runs()
    assert {device["rank"] for device in read_cluster_report(tmp_path)["devices"]} == {6, 7}
    writer.advance_steps(1)
    truth = writer.finish_runs()
    assert (truth.ranks, truth.links) == (expected.ranks, expected.links)
    assert truth.host_directories == {2: tmp_path / "host-002"}
    actual = {device["rank"]: device["collective_seconds"] for device in read_cluster_report(tmp_path)["devices"]}
    assert actual == pytest.approx({rank: expected.ranks[rank].communication_seconds for rank in (6, 7)}, rel=1e-9)


def test_an_unknown_host_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"hosts must be from 0 to 2, got \[3\]"):
        ClusterCaptureWriter(tmp_path, JOB, hosts=[3])
