import os
import resource
import shutil
import time

import pytest

from tests.daemon.daemon_harness import list_files

FAST_POLL_STARTUP = (
    "from proftail.daemon import resource_usage as usage; usage.POLL_SECONDS, usage.WALK_CPU_SHARE = 0.1, 1"
)


def test_roots_report_used_free_and_total_bytes(daemon_harness):
    run = daemon_harness.write_capture()
    (daemon_harness.unwatched_directory / "large").write_bytes(bytes(5000))
    (daemon_harness.root / "link").symlink_to(daemon_harness.unwatched_directory)
    (daemon_harness.root / "datasets").mkdir()
    (daemon_harness.root / "datasets" / "large").write_bytes(bytes(7000))
    roots = [daemon_harness.root, daemon_harness.directory / "missing", daemon_harness.unwatched_directory / "large"]
    daemon = daemon_harness.start_daemon("--exclude", "datasets", roots=roots, startup=FAST_POLL_STARTUP)
    size = sum(path.stat().st_size for path in list_files(run))
    metrics = daemon.scrape_until(
        lambda scraped: scraped.sum_by_label("root", "proftail_root_bytes") == {"0": size, "2": 5000}
    )
    disk = shutil.disk_usage(daemon_harness.root)
    assert metrics.sum_by_label("root", "proftail_root_capacity_bytes") == {"0": disk.total, "2": disk.total}
    free = metrics.sum_samples("proftail_root_free_bytes", root=0)
    assert free == pytest.approx(disk.free, abs=disk.total / 20)  # Other processes write concurrently.
    daemon_harness.wait_for_totals()
    shutil.rmtree(run)
    daemon.wait_for_total("proftail_root_bytes", 0, root=0)


def test_standard_process_metrics(daemon_harness):
    started_at = time.monotonic()
    daemon = daemon_harness.start_daemon()
    metrics = daemon.scrape_metrics()
    assert "# TYPE process_cpu_seconds_total counter" in metrics.text
    max_cpu_seconds = os.cpu_count() * (time.monotonic() - started_at)
    assert 0 < metrics.sum_samples("process_cpu_seconds_total") < max_cpu_seconds
    resident = metrics.sum_samples("process_resident_memory_bytes")
    assert 20e6 < resident < metrics.sum_samples("process_virtual_memory_bytes")
    assert metrics.sum_samples("process_start_time_seconds") > 0
    limit = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)[0]
    assert 3 < metrics.sum_samples("process_open_fds") < metrics.sum_samples("process_max_fds") == limit
