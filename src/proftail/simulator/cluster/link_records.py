"""Extends the record encoders with the groups, links and task times of a multi-host job's collectives."""

import numpy as np

from proftail.parsers.msprof.layouts import NONE, RecordLayout
from proftail.simulator.cluster.links import LINK_PART_INDEX, RDMA_SEND, LinkMode
from proftail.simulator.cluster.model import NOTIFY_NS, Integers
from proftail.simulator.cluster.program import ClusterCatalog
from proftail.simulator.host_records import HostEncoder
from proftail.simulator.job import Job
from proftail.simulator.model import Executions
from proftail.simulator.ops import SimulatedOpKind, get_op_indexes, hash_name
from proftail.simulator.records import Records, TaskExpander, repeat_indexes

# The fields of an `hccl_info` record that describe a task's link.
_LINK_FIELDS = RecordLayout(
    256,
    "name:Q@24 group:Q@40 local_rank:I@48 remote_rank:I@52 rank_count:I@56 size:Q@112 "
    "link_type:I@128 transport:I@132 rdma_type:I@136",
)
_ON_CHIP_LINK, _HCCS_LINK, _ROCE_LINK = 0, 1, 3
_SDMA_TRANSPORT, _RDMA_TRANSPORT, _LOCAL_TRANSPORT = 0, 1, 2
_RDMA_NOTIFY, _RDMA_PAYLOAD = 0, 1
_NOTIFY_BYTES = 4


class LinkExpander(TaskExpander):
    """Expands collectives into the tasks of `build_link_parts`."""

    def _build_part_rows(self, collectives: Executions, part: Integers) -> Executions:
        """Return the task rows of `collectives`: the first spans the wait, the last the tail, and the others the
        transfer.
        """
        transfers = collectives.copy()
        transfers["start"] += collectives["wait_ns"] + NOTIFY_NS
        start_ns, link_ns = transfers["start"], collectives["link_ns"]
        transfers["end"] = start_ns + link_ns
        rows = super()._build_part_rows(transfers, part)
        positions = rows["number"] - collectives["number"]
        is_first, is_last = positions == 0, positions == self._part_counts[get_op_indexes(collectives)] - 1
        rows["start"][is_first], rows["end"][is_first] = collectives["start"][is_first], transfers["start"][is_first]
        rows["start"][is_last], rows["end"][is_last] = transfers["end"][is_last], collectives["end"][is_last]
        return rows


class LinkHostEncoder(HostEncoder):
    """Adds each collective's group and size, and each of its tasks' link, to the host's records."""

    def __init__(self, job: Job, catalog: ClusterCatalog, expander: LinkExpander) -> None:
        super().__init__(job, catalog, expander)
        self._op_kinds = catalog.kind
        self._task_counts = catalog.task_counts

    def encode_descriptions(self, executions: Executions) -> dict[str, Records]:
        """Return the description records by stream, with each collective's group, element count and link fields."""
        streams = super().encode_descriptions(executions)
        is_collective = self._op_kinds[get_op_indexes(executions)] == SimulatedOpKind.COLLECTIVE
        collectives = executions[is_collective]
        op_infos = streams["compact.hccl_op_info"]
        op_infos["group"], op_infos["count"] = collectives["group_hash"], collectives["element_count"]
        if "additional.hccl_info" in streams:
            self._set_link_fields(streams["additional.hccl_info"].view(_LINK_FIELDS.dtype), collectives)
        return streams

    def _set_link_fields(self, records: Records, collectives: Executions) -> None:
        """Set the link fields of `records`, which has one record for each task of `collectives`."""
        owners, positions = repeat_indexes(self._task_counts[get_op_indexes(collectives)])
        rows = collectives[owners]
        is_payload = (positions == LINK_PART_INDEX) & (rows["link_mode"] != LinkMode.NONE)
        is_rdma = records["name"] == hash_name(RDMA_SEND)
        records["group"], records["rank_count"] = rows["group_hash"], rows["group_size"]
        records["local_rank"], records["remote_rank"] = rows["group_rank"], rows["peer_group_rank"]
        conditions = [is_payload & is_rdma, is_payload, is_rdma]
        records["size"] = np.select(conditions, [rows["link_bytes"], rows["link_bytes"], _NOTIFY_BYTES], 0)
        records["link_type"] = np.select(conditions, [_ROCE_LINK, _HCCS_LINK, _ROCE_LINK], _ON_CHIP_LINK)
        transports = [_RDMA_TRANSPORT, _SDMA_TRANSPORT, _RDMA_TRANSPORT]
        records["transport"] = np.select(conditions, transports, _LOCAL_TRANSPORT)
        records["rdma_type"] = np.select(conditions, [_RDMA_PAYLOAD, NONE, _RDMA_NOTIFY], NONE)
