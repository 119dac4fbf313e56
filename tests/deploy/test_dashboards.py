"""Every query of every dashboard, on a real Prometheus that scrapes three daemons."""

import json
import re
import shutil
import socket
import time
from contextlib import ExitStack

from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job, SlowDevice
from tests.deploy.stack import (
    BOARDS,
    KERNEL,
    WINDOW_SECONDS,
    list_guide_queries,
    list_panel_queries,
    run_query,
    substitute_variables,
    write_fast_rules,
)
from tests.support.daemon import Daemon, wait_until
from tests.support.msmonitor_writer import write_msmonitor
from tests.support.prometheus import run_prometheus
from tests.support.requirements import require_shared_path

RECORDED = {
    "ttk": "samples/ttk/constructed-e2e-four-modes/raw",
    "catlass": "samples/catlass/constructed-basic-csv-and-log/raw",
    "pypto": "samples/pypto/real-simulator-matmul-softmax/raw",
    "cache": "captures/910b-spmm-l2cache/raw",
    "memory": "exports/msprof-op-gemv",
}


def populate_roots(roots):
    """Write one job on three hosts. The first has a straggler, windows, every source and a corrupt file."""
    start = time.time() - 8 * WINDOW_SECONDS
    small = {"kernels": 10, "kernel_rate": 100, "start": start}
    for seed, root in enumerate(roots):
        faults = () if seed else (SlowDevice(1, 1.3, at=4 * WINDOW_SECONDS),)
        job = Job(seed=seed, devices=1 if seed else 3, faults=faults, **small)
        write_capture(root / "train", job, seconds=7 * WINDOW_SECONDS)
    serving = roots[0] / "serve"
    write_msmonitor(serving, Job(**small), seconds=WINDOW_SECONDS)
    with max(serving.iterdir()).open("a") as newest:
        newest.write('{"kind":"Kernel",damaged\n')
    window_status = {"outcomes": {"success": 1, "timeout": 1}, "succeeded_at": start, "ended_at": start}
    (roots[0] / "train/.proftail").mkdir()
    (roots[0] / f"train/.proftail/{socket.gethostname()}.json").write_text(json.dumps(window_status))
    for workload, sample in RECORDED.items():
        shutil.copytree(require_shared_path(sample), roots[0] / workload)


def get_variable_options(server, variable, selection):
    series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
    return server.call_api(f"label/{label}/values", **{"match[]": substitute_variables(series, selection)})


def find_empty_queries(server, host):
    """Return the queries and variables that are empty for `host`, even for a workload that has their source."""
    choices = {board: [{}] for board in BOARDS}
    choices["host"] = [{"host": host}]
    choices["kernel"] = [{"workload": "train", "kernel": KERNEL}] + [
        {name: labels[name] for name in ("workload", "kernel")}
        for metric in ("npu_kernel_cache_hit_ratio", "npu_kernel_bandwidth_bytes_per_second")
        for labels, _ in server.run_query(metric)[:1]
    ]
    period = {"now": time.time(), "span": 120, "step": 2}
    return [
        name
        for board in BOARDS
        for name, target in list_panel_queries(board)
        if not any(run_query(server, target, selection, **period) for selection in choices[board])
    ] + [
        f"{board}: variable {variable['name']}"
        for board in BOARDS
        for variable in BOARDS[board]["templating"]["list"][1:]
        if not get_variable_options(server, variable, choices[board][0])
    ]


def test_every_panel_and_variable_gets_data(tmp_path):
    roots = [tmp_path / f"host{number}" for number in range(3)]
    options = "--window", WINDOW_SECONDS, "--path-pattern", r"/host\d/(?P<workload>\w+)/"
    with ExitStack() as stack:
        hosts = []
        for root in roots:
            root.mkdir()
            daemon = Daemon(root, *options, "--settle-time", "0.2s", "--state-dir", f"{root}-state")
            hosts.append(stack.enter_context(daemon).address)
        server = stack.enter_context(run_prometheus(tmp_path, hosts, [write_fast_rules(tmp_path)]))
        server.wait_for_query("sum(up offset 3s) == 3")
        populate_roots(staged := [tmp_path / f"staged{number}" for number in range(3)])
        for source, root in zip(staged, roots, strict=True):
            # Moved atomically, since a pause in writing could exceed the settle time.
            for workload in list(source.iterdir()):
                workload.rename(root / workload.name)
        server.wait_for_query('ALERTS{severity="critical", alertstate="firing"}')

        empty_queries = set(find_empty_queries(server, hosts[0]))

        def have_all_had_data():
            """Accumulate over attempts, since a missed scrape empties its host's instant queries."""
            empty_queries.intersection_update(find_empty_queries(server, hosts[0]))
            return not empty_queries

        wait_until(have_all_had_data, explain=lambda: empty_queries)

        rules = [rule for group in server.call_api("rules")["groups"] for rule in group["rules"]]
        assert [rule["name"] for rule in rules if rule["health"] == "err"] == []
        quantile, owner, _ = list_guide_queries()
        assert server.wait_for_query(quantile) and server.wait_for_query(owner)
