from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.support.daemon import Daemon


def has_all_metrics(metrics):
    measured = len(metrics.get_samples("proftail_root_bytes")) == 200
    return measured and metrics.sum_samples("npu_device_kernel_calls_total") == 2000


def test_the_daemons_own_series_count_towards_the_limit(tmp_path):
    roots = [tmp_path / str(number) for number in range(200)]
    for root in roots:
        root.mkdir()
    write_capture(roots[0], Job(kernels=200), kernels=2000)
    with Daemon(*roots, "--max-series", "4000", "--settle-time", "100ms") as daemon:
        text = daemon.scrape_until(has_all_metrics).text
    assert "npu_kernel_latency_p99_seconds{" in text
    assert sum(not line.startswith("#") for line in text.splitlines()) <= 4000
