"""`--scheduler`, with a Dask scheduler and workers on loopback. Each worker has its own working directory."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import dask
import distributed
import pytest

from proftail import api
from proftail.api.cluster import ClusterInput
from proftail.simulator.capture import write_capture
from proftail.simulator.cluster.capture import write_cluster_capture
from proftail.simulator.cluster.job import ClusterJob, SlowRankDevice
from proftail.simulator.job import Job
from tests.support.certificates import CertificateAuthority
from tests.support.one_shot import run_command, run_json_report
from tests.support.op_summary_writer import write_op_summary

JOB = ClusterJob(
    tensor_parallel=1,
    data_parallel=3,
    pipeline_parallel=1,
    devices_per_host=1,
    layers_per_stage=1,
    faults=(SlowRankDevice(1, 1.5),),
)


class Cluster:
    """The workers `a` and `b`. The path `profiles` is one host's runs on each, and `shared` has the third host's."""

    def __init__(self, root, address):
        self.root, self.address, self.workers = root, address, {}
        self.paths = ["profiles", root / "shared"]
        self.local_paths = [root / "a/profiles", root / "b/profiles", root / "shared"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    root = tmp_path_factory.mktemp("cluster")
    for host, directory in enumerate(("a/profiles", "b/profiles", "shared")):
        write_cluster_capture(root / directory, JOB, step_count=2, hosts=[host])
    authority = CertificateAuthority(root)
    certificate, key = map(str, authority.issue_certificate("dask"))
    tls = {role: {"cert": certificate, "key": key} for role in ("client", "scheduler", "worker")}
    config = {
        "distributed": {"comm": {"require-encryption": True, "tls": tls | {"ca-file": str(authority.certificate)}}}
    }
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(dask.config.merge(dask.config.config, config)))
        options = {"host": "127.0.0.1", "protocol": "tls", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}
        scheduler = stack.enter_context(distributed.LocalCluster(n_workers=0, **options))
        cluster = Cluster(root, scheduler.scheduler_address)
        environment = os.environ | {"DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(config)}
        command = [sys.executable, "-m", "dask", "worker", cluster.address, "--no-nanny", "--nthreads", "1"]
        command += ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
        for name in "ab":
            cluster.workers[name] = stack.enter_context(subprocess.Popen(command, cwd=root / name, env=environment))
            stack.callback(cluster.workers[name].kill)
        scheduler.wait_for_workers(2, timeout=120)
        yield cluster


def test_report_equals_the_local_report(cluster):
    report = run_json_report(*cluster.paths, "--scheduler", cluster.address, "--latest")
    assert report == run_json_report(*cluster.local_paths)
    assert [row["rank"] for row in report["ranks"]] == [0, 1, 2] and report["links"]
    assert [item["ranks"] for item in report["advice"] if item["kind"] == "late_rank"] == [[1]]


def test_compare_equals_the_local_comparison(cluster):
    result = api.compare(cluster.paths, "profiles", scheduler=cluster.address)
    assert result.to_dict() == api.compare(cluster.local_paths, cluster.local_paths[:2]).to_dict()


def test_exports_and_copies_on_other_workers_count_once(cluster):
    job = Job(tidy=True, kernels=10)
    write_capture(cluster.root / "a/copies", job, kernels=300)
    (capture,) = cluster.root.glob("a/copies/**/PROF_*")
    (capture / "mindstudio_profiler_output").mkdir()
    write_op_summary(capture / "mindstudio_profiler_output/op_summary_1.csv", job, kernels=300)
    shutil.copytree(cluster.root / "a/copies", cluster.root / "b/copies")
    report = api.report("copies", scheduler=cluster.address).to_dict()
    assert report["kernels"] == api.report(cluster.root / "a/copies").to_dict()["kernels"]
    assert report["warnings"] and all("b/copies" in warning and "skipped" in warning for warning in report["warnings"])


def test_unusable_input_is_named(cluster):
    assert "absent: no worker of" in run_command("report", "absent", "--scheduler", cluster.address).err
    (cluster.root / "a/run.zip").touch()
    assert "run.zip: --scheduler does not read" in run_command("report", "run.zip", "--scheduler", cluster.address).err


def test_an_invalid_address_is_a_user_error(tmp_path):
    with pytest.raises(api.UserError, match=r"--scheduler invalid://\S+: cannot connect"):
        api.report(tmp_path, scheduler="invalid://127.0.0.1:1")


def test_a_lost_worker_is_replaced_for_shared_runs_and_its_own_ranks_are_missing(cluster):
    """This must be the last test that uses `cluster`, because it kills a worker."""
    profile = ClusterInput(cluster.paths, api.Settings(), cluster.address)
    cluster.workers["b"].kill()
    report = api.report(profile).to_dict()
    assert [(row["rank"], row["missing_ranks"]) for row in report["ranks"]] == [(0, [1]), (2, [1])]
    assert any("b/profiles" in warning and "was lost" in warning for warning in report["warnings"])
