"""The process groups of a multi-host job."""

import itertools

import numpy as np
from numpy.typing import NDArray

from proftail.simulator.cluster.job import ClusterJob
from proftail.simulator.collectives import ProcessGroup
from proftail.simulator.ops import hash_name

WORLD, TENSOR, DATA, PIPELINE, EXPERT = "default_group", "tp", "dp", "pp", "ep"


class GroupLayout:
    """Every group of a job. Each rank is in one group of each role."""

    def __init__(self, job: ClusterJob) -> None:
        grid = np.arange(job.rank_count).reshape(job.pipeline_parallel, job.data_parallel, job.tensor_parallel)
        data_groups = grid.transpose(0, 2, 1).reshape(-1, job.data_parallel)
        # By role: one row of ranks for each group.
        self.member_ranks: dict[str, NDArray[np.int64]] = {
            WORLD: grid.reshape(1, -1),
            TENSOR: grid.reshape(-1, job.tensor_parallel),
            DATA: data_groups,
            PIPELINE: grid.reshape(job.pipeline_parallel, -1).T,
        }
        if job.expert_parallel > 1:
            self.member_ranks[EXPERT] = data_groups.reshape(-1, job.expert_parallel)

        self.groups: list[ProcessGroup] = []
        # By role, then by rank: the hash of its group's name, and its index in that group.
        self.name_hashes = {role: np.zeros(job.rank_count, np.uint64) for role in self.member_ranks}
        self.group_ranks = {role: np.zeros(job.rank_count, np.int64) for role in self.member_ranks}
        self._rank_groups: list[list[ProcessGroup]] = [[] for _ in range(job.rank_count)]
        group_numbers = itertools.count()
        for role, rows in self.member_ranks.items():
            for ranks in rows:
                group = ProcessGroup(f"group_name_{next(group_numbers)}", role, tuple(ranks.tolist()))
                self.groups.append(group)
                self.name_hashes[role][ranks] = hash_name(group.name)
                self.group_ranks[role][ranks] = np.arange(len(ranks))
                for rank in group.ranks:
                    self._rank_groups[rank].append(group)

    def get_rank_groups(self, rank: int) -> tuple[ProcessGroup, ...]:
        return tuple(self._rank_groups[rank])
