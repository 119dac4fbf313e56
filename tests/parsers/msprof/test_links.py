"""The join of `hccl_info` records to the sub-tasks of a fused collective task."""

import struct

from proftail import api
from proftail.parsers.msprof.host.dictionaries import compute_name_hash
from proftail.parsers.msprof.layouts import COMMUNICATION_LEVEL, MASTER_STEP
from tests.parsers.msprof.record_builders import RawRunBuilder, to_host_tick


def test_each_sub_task_has_its_own_link_and_duration(tmp_path):
    run, name = RawRunBuilder(), "hcom_allReduce_"
    run.add_task(0, 102, "FFTS_PLUS")
    step = (0x5A5A, COMMUNICATION_LEVEL, MASTER_STEP, 1, 0, to_host_tick(101), to_host_tick(104), run.intern_name(name))
    run.append_host_bytes("aging.api_event.data", struct.pack("<HHIIIQQQ", *step))
    run.add_launch(name, 100, 105)
    run.add_node(name, 105, op_type=name)
    run.add_host_record("aging.additional.context_id_info", 256, 103, struct.pack("<Q3I", 0, 2, 0, 2), level=5500)
    run.add_task_event(0, 0, 119)
    for context, task_name in enumerate(("Notify_Wait", "Memcpy", "Reduce_Inline")):
        link_fields = compute_name_hash(task_name), 0, 77, 0, context, 3, 0, context, context
        body = struct.pack("<3Q6I40xQ8x3I", *link_fields, 1000 * context + 4, 1, 0, 0xFFFFFFFF)
        run.add_host_record("aging.additional.hccl_info", 256, 103, body, level=COMMUNICATION_LEVEL)
        run.add_task_event(34, 0, 120 + 10 * context, context)
        run.add_task_event(35, 0, 124 + 11 * context, context)
    run.add_task_event(1, 0, 150)
    for file_name, data in run.build_files().items():
        path = tmp_path / file_name.lstrip("/")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    links = api.report(tmp_path).to_dict()["links"]
    assert [(row["destination_rank"], row["bytes"], row["seconds"]) for row in links] == [
        (1, 1004, 5e-6),
        (2, 2004, 6e-6),
    ]
