"""Measures `proftail serve` with corrupt files, very many runs and clients that do not read."""

import re
import socket
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import BenchmarkRow, WrongResultError, sum_expected_totals
from benchmarks.processes import MeasuredDaemon
from proftail.simulator.capture import CaptureWriter, write_capture
from proftail.simulator.job import Job
from tests.parsers.pypto import sample as pypto
from tests.parsers.ttk import sample as ttk
from tests.support.msmonitor_writer import write_msmonitor

_MIB = 1 << 20
_QUIET_SECONDS = 15  # A run's end is detected and saved within this time.


def _build_memory_row(measure, daemon, limit):
    peak = daemon.get_peak_megabytes()
    return BenchmarkRow(measure, f"{peak:.0f} MB", f"under {limit} MB", peak < limit)


def _build_cpu_row(measure, seconds):
    return BenchmarkRow(measure, f"{seconds:.1f} CPU seconds", "under 5", seconds < 5)


def _create_short_job(number, **settings):
    """Return a small job that starts `number` minutes after the first."""
    return Job(seed=number, kernels=40, start=Job.start + 60 * number, **settings)


def _wait_for_checkpoint(bench, daemon):
    time.sleep(bench.select_size(_QUIET_SECONDS, 0))
    daemon.wait_for_total("proftail_checkpoint_age_seconds", 0, timeout=120)


def measure_trailing_zeros(bench):
    """Measure memory on files that end in zeros, as after a power failure."""
    size = bench.select_size(15 * _MIB, _MIB)
    with bench.create_directory() as root, bench.create_directory() as state:
        truth = write_msmonitor(root, Job(devices=8), kernels=8000, keep_executions=False)
        for path in truth.paths:
            with path.open("ab") as file:
                file.write(bytes(size))
        expected = sum_expected_totals([truth], lambda device, op: (str(device), op.binary_label))
        with MeasuredDaemon(root, "--state-dir", state) as daemon:
            daemon.wait_for_totals(expected)
            daemon.wait_for_total("proftail_backlog_bytes", 0)
            _wait_for_checkpoint(bench, daemon)
            yield _build_memory_row(f"8 msMonitor files that end in {size >> 20} MiB of zeros", daemon, 400)
            daemon.stop()
            yield BenchmarkRow("Their checkpoint", f"{(state / 'checkpoint').stat().st_size / 1e6:.1f} MB")


def measure_unfinished_runs(bench):
    count, truths = bench.select_size(1200, 20), []
    with bench.create_directory() as root, bench.create_directory() as staging, bench.create_directory() as state:
        for number in range(count):
            writer = CaptureWriter(staging, _create_short_job(number), keep_executions=False)
            writer.advance_time(kernels=50)
            writer.flush()
            truths.append(writer.truth)
        for path in staging.rglob("*"):
            path.touch()  # Writing all runs takes so long that the first would count as stale.
        with MeasuredDaemon(root, "--state-dir", state) as daemon:
            for run in list(staging.iterdir()):
                run.rename(root / run.name)
            daemon.wait_for_totals(sum_expected_totals(truths))
            _wait_for_checkpoint(bench, daemon)
            yield _build_memory_row(f"{count:,} fresh runs without end_info", daemon, 400)


def measure_stalled_clients(bench):
    """Measure memory with clients that never read, spaced so that no two share a cached response."""
    count = bench.select_size(120, 3)
    with bench.create_directory() as root, ExitStack() as clients:
        truth = write_capture(root, Job(devices=8), kernels=bench.select_size(200_000, 2000), keep_executions=False)
        daemon = clients.enter_context(MeasuredDaemon(root))
        daemon.wait_for_totals(sum_expected_totals([truth]))
        host, port = daemon.address.split(":")
        for _ in range(count):
            client = clients.enter_context(socket.socket())
            # On loopback the kernel would buffer the whole body; a real network's segments are small.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.connect((host, int(port)))
            client.sendall(b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n")
            time.sleep(0.35)
        megabytes = len(daemon.scrape_metrics().text) / 1e6
        yield _build_memory_row(f"{count} clients that do not read {megabytes:.1f} MB", daemon, 250)


def measure_long_value(bench):
    size = bench.select_size(15 * _MIB, _MIB)
    with bench.create_directory() as root:
        output = root / Path(pypto.DIRECTORY).name
        output.mkdir()
        for name, text in pypto.build_files().items():
            (output / Path(name).name).write_text(text)
        program = pypto.format_program().replace('"softmax"', f'"{"x" * size}"')
        (output / "program.json").write_text(program)
        truth = write_capture(root, Job(), kernels=5000, keep_executions=False)
        with MeasuredDaemon(root) as daemon:
            daemon.wait_for_total("npu_kernel_calls_total", truth.total().calls)
            seconds = daemon.get_cpu_seconds()
            daemon.wait_for_totals(sum_expected_totals([truth]))
            yield _build_cpu_row(f"A good run beside a JSON value of {size >> 20} MiB", seconds)
            yield _build_cpu_row("Until that file is read too", daemon.get_cpu_seconds())


def measure_incremental_writes(bench):
    """Measure the bytes written for one additional run when the state already has many."""
    count = bench.select_size(3000, 70)
    with bench.create_directory() as root, bench.create_directory() as state:

        def write_run(number):
            job = _create_short_job(number, run_per_rank=True)
            return write_capture(root, job, kernels=100, keep_executions=False)

        truths = list(map(write_run, range(count)))
        with MeasuredDaemon(root, "--state-dir", state) as daemon:
            written = []
            for extra_runs in (0, 1):
                truths += map(write_run, range(count, count + extra_runs))
                daemon.wait_for_totals(sum_expected_totals(truths))
                _wait_for_checkpoint(bench, daemon)
                io = Path(f"/proc/{daemon.process.pid}/io").read_text()
                written.append(int(re.search(r"^wchar: (\d+)", io, re.MULTILINE)[1]))
            state_bytes = sum(path.stat().st_size for path in state.rglob("*") if path.is_file())
    megabytes = (written[1] - written[0]) / 1e6
    measure = f"Written for one more run beside {count:,}, with {state_bytes / 1e6:.1f} MB of state"
    yield BenchmarkRow(measure, f"{megabytes:.2f} MB", "under 1 MB", megabytes < 1)


def measure_many_cases(bench):
    count = bench.select_size(40_000, 200)
    with bench.create_directory() as root, bench.create_directory() as staging, bench.create_directory() as state:
        cases = [ttk.build_case(f"case_{number}", 20.0 + number % 50) for number in range(count)]
        (staging / "cases_result.csv").write_text(ttk.format_results(cases))
        with MeasuredDaemon(root, "--state-dir", state) as daemon:
            daemon.measure_scrape()  # Without a cached snapshot, a busy daemon responds with 503.
            (staging / "cases_result.csv").rename(root / "cases_result.csv")
            case_count, slowest, deadline = 0, 0.0, time.monotonic() + 300
            while case_count < count and time.monotonic() < deadline:
                time.sleep(1)
                seconds, metrics = daemon.measure_scrape()
                case_count, slowest = metrics.sum_samples("npu_ttk_cases"), max(slowest, seconds)
            if case_count != count:
                raise WrongResultError(f"{case_count} cases, not {count}")
            yield _build_cpu_row(f"A TTK file of {count:,} cases", daemon.get_cpu_seconds())
    yield BenchmarkRow("Slowest scrape meanwhile", f"{slowest:.2f} s", "under 1 s", slowest < 1)
