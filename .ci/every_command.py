"""Runs each command of the installed proftail on simulated jobs, in the current directory.

The commands come from the program's own `COMMANDS`, so a command without a `check_` function here fails.
"""

import csv
import importlib
import json
import math
import os
import pkgutil
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from pyarrow import parquet

import proftail
from proftail.cli.help import COMMANDS
from proftail.simulator.capture import write_capture
from proftail.simulator.dynamic_profile import DynamicProfileJob
from proftail.simulator.job import Job, SlowKernel

PROGRAM = Path(sys.executable).with_name("proftail")
PAGE_DIRECTORY = Path(__file__).parents[1] / "src/proftail/exporters/page"  # In the checkout.
JOB = Job(devices=2, run_per_rank=True, kernels=6, shapes=1, collectives=False, tidy=True)
SLOW_KERNEL = "aclnnAdd_AddAiCore_Add"
KERNEL_COUNT = 3000
TIMEOUT_SECONDS = 120
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def create_capture(directory, hour=0, faults=()):
    job = replace(JOB, seed=hour, start=JOB.start + 3600 * hour, faults=faults)
    return write_capture(Path(directory), job, kernels=KERNEL_COUNT)


def run_proftail(*arguments, status=0):
    """Run proftail with `arguments`, assert exit `status` and an empty stderr, and return its stdout."""
    command = [PROGRAM, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert (result.returncode, result.stderr) == (status, ""), result
    return result.stdout


@contextmanager
def start_proftail(*arguments):
    with (
        open("out", "w") as out,
        open("err", "w") as err,
        subprocess.Popen([PROGRAM, *arguments], stdout=out, stderr=err) as process,
    ):
        try:
            yield process
        except BaseException:
            process.kill()
            print(Path("err").read_text(), file=sys.stderr)
            raise


@contextmanager
def run_daemon(*arguments):
    """Start a daemon, yield its URL, then assert that it terminates cleanly."""
    with start_proftail(*arguments, "--listen", "127.0.0.1:0") as process:

        def find_listen_url():
            assert process.poll() is None
            return re.search(r'"(http://127\.0\.0\.1:\d+)"', Path("err").read_text())

        yield wait_until(find_listen_url)[1]
        process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 0
        assert all(line.startswith("{") for line in Path("err").read_text().splitlines())


@contextmanager
def run_loaded_daemon():
    """Yield the URL of a daemon that has read two windows of a fault-free job, and their ground truths."""
    truths = [create_capture(f"window{hour}", hour) for hour in range(2)]
    Path("prof").mkdir()
    with run_daemon("serve", "prof", "--state-dir", "state", "--settle-time", "200ms") as url:
        # Atomically and in order, so that the second window makes the first a reference.
        for hour in range(2):
            shutil.move(f"window{hour}", "prof")
            runs = JOB.devices * (hour + 1)
            wait_until(lambda runs=runs: scrape_total(url, "proftail_runs", state="finished") == runs)
        yield url, truths


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.05)
    return value


def fetch_text(url):
    with OPENER.open(url, timeout=TIMEOUT_SECONDS) as response:
        return response.read().decode()


def scrape_total(url, name, **labels):
    return sum_samples(fetch_text(f"{url}/metrics"), name, **labels)


def sum_samples(exposition, name, **labels):
    lines = "\n".join(line for line in exposition.splitlines() if line.startswith(name))
    samples = (sample for family in text_string_to_metric_families(lines) for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def assert_expected_totals(calls, seconds, *truths):
    expected = [sum(column) for column in zip(*(truth.total() for truth in truths), strict=True)]
    assert calls == expected[0] and math.isclose(seconds, expected[1]), (calls, seconds, expected)


def assert_expected_metrics(exposition, *truths):
    names = "npu_kernel_calls_total", "npu_kernel_time_seconds_total"
    assert_expected_totals(*(sum_samples(exposition, name) for name in names), *truths)


def check_serve():
    with run_loaded_daemon() as (url, truths):
        assert_expected_metrics(fetch_text(f"{url}/metrics"), *truths)
        assert SLOW_KERNEL in fetch_text(f"{url}/api/v1/kernels")
        assert fetch_text(f"{url}/") == (PAGE_DIRECTORY / "index.html").read_text()
        for file in (*PAGE_DIRECTORY.glob("*.js"), *PAGE_DIRECTORY.glob("*.css")):
            assert fetch_text(f"{url}/{file.name}") == file.read_text(), file


def check_top():
    with run_loaded_daemon() as (url, truths):
        screen = run_proftail("top", url, "--once")
    assert all(kernel in screen for _, kernel in truths[0].get_kernel_totals()), screen


def check_baseline():
    def run_baseline(*arguments):
        return run_proftail("baseline", *arguments, "--state-dir", "state")

    with run_loaded_daemon() as (_, truths):
        run_baseline("export", "good.json")
        run_baseline("accept", "--workload", "default")
        assert SLOW_KERNEL not in run_baseline("list")
        run_baseline("import", "good.json")
        (row,) = json.loads(run_baseline("list", "--kernel", SLOW_KERNEL, "--format", "json"))["references"]
    calls, seconds = truths[0].get_kernel_totals()[0, SLOW_KERNEL]
    assert math.isclose(row["reference_seconds"], seconds / calls, rel_tol=0.1), row


def check_prune():
    with run_loaded_daemon():
        create_capture("unread", hour=2)
    shutil.move("unread", "prof")
    run_proftail("prune", "prof", "--state-dir", "state", "--older-than", "0", "--include-good")
    assert [path.parts[1] for path in Path("prof").rglob("PROF_*")] == ["unread"] * JOB.devices


def check_demo():
    with run_daemon("demo") as url:
        wait_until(lambda: scrape_total(url, "npu_kernel_calls_total"))
    assert "SIMULATED" in Path("out").read_text()


def check_window():
    job = DynamicProfileJob(replace(JOB, start=time.time()), Path("control").resolve(), 0.1)
    flags = "--control-dir control --output prof --shm-dir control --min-free 0 --steps 3"
    with start_proftail("window", *flags.split()) as process:
        wait_until(lambda: job.advance_time(time.time()) or process.poll() is not None)
        assert process.returncode == 0
    (truth,) = job.truths
    assert Path("out").read_text().split() == sorted(str(run_path.parent) for run_path in truth.paths)


def check_report():
    truth = create_capture("prof")
    text = run_proftail("report", "prof", "--format", "json", "--jobs", "2")
    rows = json.loads(text)["kernels"]
    assert_expected_totals(*(sum(row[key] for row in rows) for key in ("calls", "total_seconds")), truth)
    assert run_proftail("report", "prof", "--format", "json", "--jobs", "1") == text
    assert_expected_metrics(run_proftail("report", "prof", "--format", "prometheus"), truth)
    archive = shutil.make_archive("prof", "gztar", base_dir="prof")
    assert f"{KERNEL_COUNT:,} kernel calls" in run_proftail("report", archive)


def check_compare():
    create_capture("before"), create_capture("after", 1, (SlowKernel(SLOW_KERNEL, 2),))
    assert SLOW_KERNEL in run_proftail("compare", "before", "after", status=1)
    assert "PASS" in run_proftail("compare", "after", "before", "--format", "markdown")


def check_dump():
    truth = create_capture("prof")
    rows = list(csv.DictReader(run_proftail("dump", "prof").splitlines()))
    assert_expected_totals(len(rows), sum(float(row["Task Duration(us)"]) for row in rows) / 1e6, truth)
    run_proftail("dump", "prof", "--format", "parquet", "-o", "prof.parquet")
    durations = parquet.read_table("prof.parquet")["duration_ns"].to_pylist()
    assert_expected_totals(len(durations), sum(durations) / 1e9, truth)


def check_timeline():
    truth = create_capture("prof")
    run_proftail("timeline", "prof", "-o", "trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    durations = [event["dur"] for event in events if event.get("cat") == "kernel"]
    assert_expected_totals(len(durations), sum(durations) / 1e6, truth)


def check_doctor():
    truth = create_capture("prof")
    assert run_proftail("doctor", "prof").endswith(f"{len(truth.paths)} runs, no problem.\n")


def main():
    for module in pkgutil.walk_packages(proftail.__path__, "proftail."):
        if not module.name.endswith("__main__"):
            assert importlib.import_module(module.name).__file__.startswith(sys.prefix)
    assert run_proftail("--version").startswith("proftail ")
    home = Path.cwd()
    for command in COMMANDS:
        (home / command).mkdir()
        os.chdir(home / command)
        globals()[f"check_{command}"]()


if __name__ == "__main__":
    main()
