import csv
import json
from collections import Counter

import pytest

from proftail.simulator.job import Job
from proftail.simulator.ops import SimulatedOpKind
from tests.support.msmonitor_writer import MonitorWriter
from tests.support.op_summary_writer import write_op_summary
from tests.support.requirements import require_shared_path


def test_op_summary_rows_add_up_to_the_truth(tmp_path):
    truth = write_op_summary(tmp_path / "op_summary_1.csv", Job(devices=2), kernels=3000)
    seconds = Counter()
    with truth.paths[0].open() as file:
        for row in csv.DictReader(file):
            assert None not in row and None not in row.values()
            name = row["OP Type" if row["Task Type"] == "COMMUNICATION" else "Op Name"]
            seconds[int(row["Device_id"]), name] += float(row["Task Duration(us)"]) / 1e6
    expected = truth.group_totals(lambda device, op: (device, op.name)) | truth.get_kernel_totals(
        SimulatedOpKind.COLLECTIVE
    )
    assert seconds == pytest.approx({key: total.seconds for key, total in expected.items()})


def test_op_summary_has_the_vendors_header(tmp_path):
    vendor = require_shared_path("constructed/910b-two-devices-hccl/expected/op_summary.csv")
    (summary_path,) = write_op_summary(tmp_path / "op_summary_1.csv", Job(), kernels=1).paths
    assert summary_path.read_text().splitlines()[0] == vendor.read_text().splitlines()[0]


def test_msmonitor_lines_add_up_to_the_truth(tmp_path):
    writer = MonitorWriter(tmp_path, Job(devices=2), lines_per_file=1000)
    writer.advance_time(1.1)
    assert not writer.truth.paths[-1].read_text().endswith("\n")
    writer.advance_time(2)
    truth = writer.stop()

    files = [path.read_text().splitlines() for path in tmp_path.glob("msmonitor_*_1.jsonl")]
    assert sorted(map(len, files))[1:] == [1000] * (len(files) - 1)
    calls, seconds = Counter(), Counter()
    for line in (line for lines in files for line in lines):
        record = json.loads(line)
        assert line == json.dumps(record, sort_keys=True, separators=(",", ":"))
        if record.get("deviceId") == 1:
            calls[record["kind"]] += 1
            seconds[record["kind"]] += (record["endNs"] - record["startNs"]) / 1e9
    for name, total in (
        ("Kernel", truth.group_totals(lambda device, op: device)[1]),
        ("Communication", truth.group_totals(lambda device, op: device, SimulatedOpKind.COLLECTIVE)[1]),
        ("Marker", writer.get_step_total(1)),
    ):
        assert (calls[name], seconds[name]) == pytest.approx(total)
        assert total.calls
