"""A real capture, through the daemon and a real Prometheus, against the vendor's export."""

import csv
import math
import shutil

import pytest

from tests.deploy.stack import ALERTS, write_fast_rules
from tests.support.daemon import Daemon
from tests.support.prometheus import run_prometheus
from tests.support.requirements import require_shared_path

KERNEL = "aclnnMatmul_MatMulCommon_MatMulV2"


def test_promql_gives_the_vendors_latency_and_old_captures_raise_nothing(tmp_path):
    capture = require_shared_path("captures/910b-torch-qwen")
    with next((capture / "expected").glob("*.csv")).open(newline="") as export:
        rows = [row for row in csv.DictReader(export) if row["Name"] == KERNEL]
    durations = sorted(float(row["Duration(us)"]) / 1e6 for row in rows)
    root = tmp_path / "profiles"
    root.mkdir()

    with (
        Daemon(root, "--settle-time", "0.2s") as daemon,
        run_prometheus(tmp_path, [daemon.address], [write_fast_rules(tmp_path)]) as server,
    ):

        def query_value(expr):
            ((_, sample_value),) = server.wait_for_query(expr.replace("KERNEL", f'{{kernel="{KERNEL}"}}'))
            return sample_value

        server.wait_for_query("up offset 3s == 1")
        shutil.copytree(capture / "raw", tmp_path / "copy").rename(root / "qwen")
        query_value(f"npu_kernel_calls_totalKERNEL == {len(durations)}")

        mean = pytest.approx(sum(durations) / len(durations), rel=1e-5)
        assert query_value("npu_kernel_time_seconds_totalKERNEL / npu_kernel_calls_total") == mean
        assert query_value("npu_kernel_latency_avg_secondsKERNEL") == mean
        assert query_value("npu_kernel_latency_max_secondsKERNEL") == pytest.approx(durations[-1], rel=1e-4)
        p99 = durations[math.ceil(0.99 * len(durations)) - 1]
        assert query_value("npu_kernel_latency_p99_secondsKERNEL") == pytest.approx(p99, rel=0.01)

        assert query_value("device:npu_data_age:seconds") > 86400
        # Healthy captures drop some records and skip some bytes, which must not alert as data loss.
        others = [raw for raw in capture.parent.glob("*/raw") if raw.parent != capture]
        for raw in others:
            shutil.copytree(raw, tmp_path / "copy").rename(root / raw.parent.name)
        server.wait_for_query(
            f"proftail_backlog_bytes offset 5s == 0 and on () sum(proftail_runs offset 5s) > {len(others)}"
        )
        server.wait_for_query("proftail_dropped_records_total and on () proftail_skipped_bytes_total")
        assert server.run_query(f"device:npu_live:timestamp_seconds or {ALERTS}") == []
