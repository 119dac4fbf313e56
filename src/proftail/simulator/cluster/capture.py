"""Writes the raw captures of a multi-host job: one directory per host, with one run per rank."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from proftail.simulator.capture import PROFILER_CHUNK_BYTES
from proftail.simulator.cluster.job import ClusterJob
from proftail.simulator.cluster.link_records import LinkExpander, LinkHostEncoder
from proftail.simulator.cluster.model import CLUSTER_EXECUTION, ClusterModel
from proftail.simulator.cluster.truth import ClusterTruth
from proftail.simulator.device_records import DeviceEncoder
from proftail.simulator.host_calls import CallEncoder
from proftail.simulator.job import Job
from proftail.simulator.metadata_files import ProfiledProcess
from proftail.simulator.model import Executions
from proftail.simulator.run_writer import Encoders, RunWriter, SizeLimits
from proftail.simulator.truth import GroundTruth

_BATCH_TASK_COUNT = 500_000  # Steps are encoded together until they have this many tasks.
_CANN_VERSION = "8.5.0"


class HostCaptureWriter:
    """Writes the runs of one host from steps that a `ClusterModel` generated."""

    def __init__(self, output_directory: Path, model: ClusterModel, host: int, chunk_bytes: int) -> None:
        job, catalog = model.job, model.cluster_catalog
        self._ranks = job.get_host_ranks(host)
        host_job = Job(
            seed=job.seed + host,
            devices=len(self._ranks),
            start=job.start + model.clock_offsets_ns[host] / 1e9,
            hostname=job.get_hostname(host),
            run_per_rank=True,
            level=job.level,
            counters=job.counters,
            step_marks=job.step_marks,
            cann_version=_CANN_VERSION,
        )
        expander = LinkExpander(catalog)
        encoders = Encoders(
            catalog,
            LinkHostEncoder(host_job, catalog, expander),
            CallEncoder(host_job, catalog),
            DeviceEncoder(host_job, catalog, expander),
            execution_dtype=CLUSTER_EXECUTION,
        )
        self._host_truth = GroundTruth(host_job, keep_executions=False, op_table=catalog)
        limits = SizeLimits(chunk_bytes, PROFILER_CHUNK_BYTES, math.inf)
        self._run_writers = []
        for device, rank in enumerate(self._ranks):
            process = ProfiledProcess(host_job, device, self._ranks.start, model.layout.get_rank_groups(rank))
            self._run_writers.append(RunWriter(output_directory, process, encoders, self._host_truth, limits))

    def write_steps(self, steps: list[Executions]) -> None:
        """Write this host's tasks of `steps`. Device records stay buffered until they fill a chunk."""
        bounds = [self._ranks.start, self._ranks.stop]
        tasks = np.concatenate([step[slice(*step["rank"].searchsorted(bounds))] for step in steps])
        self._host_truth.add_executions(tasks)
        for run_writer in self._run_writers:
            run_writer.write_tasks(tasks)
            run_writer.write_names()

    def flush_runs(self) -> None:
        for run_writer in self._run_writers:
            run_writer.flush()
            run_writer.close_slices()

    def finish_runs(self, elapsed_ns: int) -> None:
        for run_writer in self._run_writers:
            run_writer.finish_run(elapsed_ns)


class ClusterCaptureWriter:
    """Writes the captures of `job` under `output_directory`, in whole steps. It reads no clock.

    If `hosts` is given, the whole job runs but only those hosts are written.
    """

    def __init__(
        self,
        output_directory: Path,
        job: ClusterJob,
        *,
        hosts: Iterable[int] | None = None,
        chunk_bytes: int = PROFILER_CHUNK_BYTES,
    ) -> None:
        selected_hosts = set(range(job.host_count) if hosts is None else hosts)
        if unknown_hosts := selected_hosts.difference(range(job.host_count)):
            raise ValueError(f"hosts must be from 0 to {job.host_count - 1}, got {sorted(unknown_hosts)}")
        self._cluster_model = model = ClusterModel(job)
        self.truth = ClusterTruth(model)
        directories = {host: output_directory / job.get_hostname(host) for host in sorted(selected_hosts)}
        self.truth.host_directories = directories
        self._host_writers = [HostCaptureWriter(path, model, host, chunk_bytes) for host, path in directories.items()]

    def advance_steps(self, step_count: int) -> None:
        """Run and write `step_count` more steps."""
        batch: list[Executions] = []
        for remaining_count in reversed(range(step_count)):
            batch.append(self._cluster_model.generate_step())
            self.truth.add_step(batch[-1])
            if not remaining_count or sum(map(len, batch)) >= _BATCH_TASK_COUNT:
                for host_writer in self._host_writers:
                    host_writer.write_steps(batch)
                batch = []

    def flush_runs(self) -> None:
        """Write all buffered bytes and close the open slices. The job can continue."""
        for host_writer in self._host_writers:
            host_writer.flush_runs()

    def finish_runs(self) -> ClusterTruth:
        """Stop profiling on every host, which writes the group metadata; return the ground truth."""
        for host_writer in self._host_writers:
            host_writer.finish_runs(self._cluster_model.elapsed_ns)
        return self.truth


def write_cluster_capture(
    output_directory: Path, job: ClusterJob, *, step_count: int, hosts: Iterable[int] | None = None
) -> ClusterTruth:
    """Write finished captures of `step_count` steps for `hosts`, by default all; return the ground truth."""
    writer = ClusterCaptureWriter(output_directory, job, hosts=hosts)
    writer.advance_steps(step_count)
    return writer.finish_runs()
