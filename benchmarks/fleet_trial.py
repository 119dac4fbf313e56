"""Runs simulated 8-device hosts, each with a real daemon, under Prometheus and VictoriaMetrics.

One host is slow from the start. Both systems must page for it and for nothing else. Prints the values quoted in
docs/sizing.md. Requires the `dev` extra, Prometheus, Alertmanager and VictoriaMetrics.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from rich.console import Console
from rich.table import Table

from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job, SlowDevice
from tests.deploy.stack import KERNEL, WINDOW_SECONDS, list_panel_queries, run_query, write_rules
from tests.support.daemon import Daemon, Metrics, wait_until
from tests.support.prometheus import MonitoringServer, build_scrape_config, run_alertmanager, run_prometheus, run_server
from tests.support.requirements import REPOSITORY

DEVICES = 8
SCRAPE_INTERVAL = "30s"
MIN_BURSTS, MAX_BURSTS = 3, 10
CONCURRENCY = 4  # Hosts that start, or are profiled, concurrently.
PAGES_QUERY = 'last_over_time(ALERTS{severity="critical", alertstate="firing"}[1h])'
LEAN_MAX_SERIES = tomllib.loads((REPOSITORY / "deploy/config/fleet.toml").read_text())["max_series"]
log = Console(stderr=True).log


class MonitoringSystem(NamedTuple):
    database: MonitoringServer
    evaluator: MonitoringServer  # Evaluates the rules.

    def sum_self_metric(self, name):
        """Return the self-metric `name`, summed over the system's one or two processes."""
        return sum(scrape_self_metrics(server).sum_samples(name) for server in set(self))

    def get_cpu_seconds(self):
        return self.sum_self_metric("process_cpu_seconds_total")

    def format_memory(self):
        return f"{self.sum_self_metric('process_resident_memory_bytes') / 1e6:.0f} MB"

    def query_sum(self, expr):
        return sum(value for _, value in self.database.run_query(expr))


def start_hosts(stack, directory, count):
    def start_host(number):
        root = directory / f"host{number}"
        root.mkdir()
        daemon = Daemon(root, "--max-series", LEAN_MAX_SERIES, "--window", WINDOW_SECONDS, "--workload", "train")
        return root, stack.enter_context(daemon)

    with ThreadPoolExecutor(CONCURRENCY) as pool:
        return dict(pool.map(start_host, range(count)))


def start_victoria_metrics(stack, directory, targets, rules, pager):
    (directory / "scrape.yml").write_text(json.dumps(build_scrape_config(targets, SCRAPE_INTERVAL)))
    flags = "-promscrape.config=scrape.yml", "-storageDataPath=victoria"
    database = stack.enter_context(
        run_server(directory, "victoria-metrics", "-httpListenAddr", *flags, ready_path="/health")
    )
    flags = [f"-{role}.url=http://{database.address}" for role in ("datasource", "remoteWrite")]
    flags += [f"-notifier.url=http://{pager.address}", f"-rule={rules}"]
    ruler = run_server(directory, "vmalert", "-httpListenAddr", *flags, ready_path="/health")
    return MonitoringSystem(database, stack.enter_context(ruler))


def profile_hosts(daemons, burst):
    """Write one run on each host, wait until all are read, and return the kernel count."""
    seconds = 2 * WINDOW_SECONDS if burst == 1 else 10  # The first burst establishes the baselines.

    def profile_host(number, root, daemon):
        slow = tuple(SlowDevice(device, 1.3) for device in range(DEVICES) if number == 0)
        job = Job(
            seed=MAX_BURSTS * number + burst,
            devices=DEVICES,
            kernel_rate=200,
            faults=slow,
            start=time.time() - seconds,
            hostname=root.name,
        )
        calls = write_capture(root, job, seconds=seconds).total().calls
        daemon.wait_until(lambda: len(daemon.read_logs("run finished")) == burst, 300)
        for path in root.rglob("*.slice_*"):  # Frees disk space.
            path.unlink()
        return calls

    with ThreadPoolExecutor(CONCURRENCY) as pool:
        return sum(pool.map(profile_host, range(len(daemons)), daemons, daemons.values()))


def profile_until_alerted(daemons, systems):
    """Profile in bursts until every system has a critical alert, and return the kernel count.

    vmalert needs more bursts, because a rule there sees another rule's result one interval later.
    """
    calls = 0
    for burst in range(1, MAX_BURSTS + 1):
        next_burst_time = time.time() + 60
        calls += profile_hosts(daemons, burst)
        log(f"burst {burst} is read")
        time.sleep(max(next_burst_time - time.time(), 0))
        alert_counts = (system.query_sum('ALERTS{severity="critical"}') for system in systems)
        if burst >= MIN_BURSTS and all(alert_counts):
            break
    return calls


def scrape_self_metrics(server):
    return Metrics(server.get("/metrics").decode())


def get_rule_seconds(system):
    """Return the total seconds spent on rule evaluation so far."""
    names = "prometheus_rule_group_duration_seconds", "vmalert_iteration_duration_seconds"
    return sum(system.sum_self_metric(f"{name}_sum") for name in names)


def measure_steady_state(systems, minutes):
    before = {
        name: (monitoring_system.get_cpu_seconds(), get_rule_seconds(monitoring_system))
        for name, monitoring_system in systems.items()
    }
    time.sleep(60 * minutes)
    count = 'count({__name__=~"%s"})'
    return {
        name: {
            "CPU, of one core": f"{(system.get_cpu_seconds() - before[name][0]) / 60 / minutes:.1%}",
            "All rules, once": f"{(get_rule_seconds(system) - before[name][1]) / minutes:.2f} s",
            "Resident memory": system.format_memory(),
            "Scraped series": f"{system.query_sum(count % '(npu|proftail)_[^:]*'):,.0f}",
            "Recorded series": f"{system.query_sum(count % '.+:.+'):,.0f}",
        }
        for name, system in systems.items()
    }


def measure_dashboard(system, dashboard, variables, span):
    """Return the formatted time of running the dashboard's queries in sequence, and the empty queries' names."""
    times, empty, cpu = [], set(), system.get_cpu_seconds()
    for _ in range(5):
        start_time = time.perf_counter()
        period = {"now": time.time(), "span": span, "step": 60}
        for name, target in list_panel_queries(dashboard):
            if not run_query(system.database, target, variables, **period):
                empty.add(name)
        times.append(time.perf_counter() - start_time)
    cpu = (system.get_cpu_seconds() - cpu) / len(times)
    return f"{statistics.median(times):.2f} s, {cpu:.2f} s CPU", empty


def evaluate_system(system, slow_host, calls, span):
    """Return the alert and dashboard measurements of `system`, and a list of failed checks."""
    page_samples = wait_until(lambda: system.database.run_query(PAGES_QUERY), 600)
    pages = [(labels["alertname"], labels["instance"]) for labels, _ in page_samples]
    others = system.database.run_query('last_over_time(ALERTS{severity!="critical"}[1h])')
    largest = system.query_sum("max(max_over_time(scrape_samples_scraped[1h]))")
    recorded = system.query_sum("sum(sum_over_time(workload_kernel:npu_kernel_calls:growth[1h]))")
    measurements = {
        "Series of the largest host": f"{largest:,.0f}",
        "Pages": ", ".join(" ".join(page) for page in pages),
        "Warnings": ", ".join(sorted({labels["alertname"] for labels, _ in others})) or "none",
        "Recorded calls, of all run": f"{recorded / calls:.3%}",
    }
    failures = [] if pages == [("NpuHostSlow", slow_host)] else ["the pages are wrong"]
    failures += ["a host has too many series"] * (largest > LEAN_MAX_SERIES)
    failures += ["the recorded totals are off by over 1%"] * (abs(recorded / calls - 1) > 0.01)
    dashboards = {
        "fleet": {},
        "host": {"host": slow_host},
        "kernel": {"workload": "train", "kernel": KERNEL},
        "daemons": {},
    }
    for dashboard, variables in dashboards.items():
        measurements[f"Dashboard: {dashboard}"], empty = measure_dashboard(system, dashboard, variables, span)
        if dashboard == "fleet":  # Raw captures mark no steps.
            failures += [f"no data for {name}" for name in sorted(empty) if "Step time" not in name]
    return measurements, failures


def run_trial(directory, hosts, minutes):
    """Run the trial; return the measurements by system and a list of failed checks."""
    with ExitStack() as stack:
        daemons = start_hosts(stack, directory, hosts)
        targets = [daemon.address for daemon in daemons.values()]
        rules = write_rules(directory)
        pager = stack.enter_context(run_alertmanager(directory))
        server = stack.enter_context(run_prometheus(directory, targets, [rules], pager, SCRAPE_INTERVAL))
        systems = {
            "Prometheus": MonitoringSystem(server, server),
            "VictoriaMetrics": start_victoria_metrics(stack, directory, targets, rules, pager),
        }
        log(f"{hosts} daemons are up; the slow one is {targets[0]}")
        # The values in a host's first scrapes are not counted as an increase.
        for system in systems.values():
            system.database.wait_for_query(f"sum(up offset 1m) == {hosts}", 600)
        idle = {name: system.format_memory() for name, system in systems.items()}
        start_time = time.time()
        calls = profile_until_alerted(daemons, systems.values())
        columns, failures = measure_steady_state(systems, minutes), []
        log(columns)
        for name, system in systems.items():
            measurements, system_failures = evaluate_system(system, targets[0], calls, round(time.time() - start_time))
            columns[name] |= {"Resident memory before any data": idle[name], **measurements}
            failures += [f"{name}: {failure}" for failure in system_failures]
        log(f"{calls:,} kernels in {(time.time() - start_time) / 60:.0f} min")
        log(f"load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")
    return columns, failures


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet_trial", description=__doc__)
    parser.add_argument("--hosts", type=int, default=64, help="at least 3 (default: %(default)s)")
    parser.add_argument("--minutes", type=int, default=4, help="to measure (default: %(default)s)")
    args = parser.parse_args()
    if args.hosts < 3 or args.minutes < 1:
        parser.error("--hosts must be at least 3 and --minutes at least 1")
    with tempfile.TemporaryDirectory(prefix="proftail-fleet-") as directory:
        columns, failures = run_trial(Path(directory), args.hosts, args.minutes)
    table = Table(f"{args.hosts} hosts", *columns)
    for row in columns["Prometheus"]:
        table.add_row(row, *(column[row] for column in columns.values()))
    Console().print(table)
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
