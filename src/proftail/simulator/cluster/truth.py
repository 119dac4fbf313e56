"""The ground truth of a simulated multi-host job."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from proftail.simulator.cluster.job import ClusterJob
from proftail.simulator.cluster.links import LinkMode
from proftail.simulator.cluster.model import ClusterModel
from proftail.simulator.model import FIRST_TASK_NS, Executions
from proftail.simulator.ops import SimulatedOpKind, get_op_indexes


@dataclass
class ExpectedRank:
    """A rank's totals. Of members that start a collective in the same tick, the lowest rank causes the wait."""

    compute_seconds: float = 0.0
    communication_seconds: float = 0.0
    wait_seconds: float = 0.0
    caused_wait_seconds: float = 0.0

    @property
    def transfer_seconds(self) -> float:
        return self.communication_seconds - self.wait_seconds


@dataclass
class ExpectedLink:
    """A link's totals over all groups."""

    transport: Literal["HCCS", "RDMA"]
    bytes: int = 0
    seconds: float = 0.0


class ClusterTruth:
    """The totals of all ranks and links, including those of hosts whose captures are not written."""

    def __init__(self, model: ClusterModel) -> None:
        self.job = model.job
        self.groups = model.layout.groups
        self.clock_offsets_ns = model.clock_offsets_ns  # By host.
        self.host_directories: dict[int, Path] = {}
        self.step_seconds: list[float] = []
        self.ranks = [ExpectedRank() for _ in range(self.job.rank_count)]
        self.links: dict[tuple[int, int], ExpectedLink] = {}  # By the rank that ran the tasks, and its peer.
        self._op_kinds = model.cluster_catalog.kind
        self._last_step_end_ns = FIRST_TASK_NS

    def add_step(self, tasks: Executions) -> None:
        """Add a result of `ClusterModel.generate_step` to the totals."""
        end_ns = int(tasks["end"].max())
        self.step_seconds.append((end_ns - self._last_step_end_ns) / 1e9)
        self._last_step_end_ns = end_ns

        kinds, durations = self._op_kinds[get_op_indexes(tasks)], tasks["end"] - tasks["start"]
        columns = (
            durations * (kinds == SimulatedOpKind.KERNEL),
            durations * (kinds == SimulatedOpKind.COLLECTIVE),
            tasks["wait_ns"],
            tasks["caused_wait_ns"],
        )
        rank_seconds = [(np.bincount(tasks["rank"], column) / 1e9).tolist() for column in columns]
        for rank, compute, communication, wait, caused_wait in zip(self.ranks, *rank_seconds, strict=True):
            rank.compute_seconds += compute
            rank.communication_seconds += communication
            rank.wait_seconds += wait
            rank.caused_wait_seconds += caused_wait

        transfers = tasks[["rank", "peer_rank", "link_mode", "link_bytes", "link_ns"]][tasks["link_mode"] > 0]
        for source, destination, mode, byte_count, nanoseconds in transfers.tolist():
            if (link := self.links.get((source, destination))) is None:
                link = self.links[source, destination] = ExpectedLink("RDMA" if mode == LinkMode.RDMA else "HCCS")
            link.bytes += byte_count
            link.seconds += nanoseconds / 1e9


def simulate_cluster(job: ClusterJob, *, step_count: int) -> ClusterTruth:
    """Return the ground truth of the first `step_count` steps of `job`, without writing files."""
    model = ClusterModel(job)
    truth = ClusterTruth(model)
    for _ in range(step_count):
        truth.add_step(model.generate_step())
    return truth
