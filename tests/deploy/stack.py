"""The shipped rules and dashboards, adapted to a short-lived Prometheus."""

import dataclasses
import json
import re

from deploy.generator import rules, settings
from tests.support.requirements import REPOSITORY

BOARDS = {
    path.stem: json.loads(path.read_text()) for path in sorted((REPOSITORY / "deploy/grafana/dashboards").iterdir())
}
KERNEL = "aclnnMatMulV2_MatMulV2AiCore_MatMulV2"  # The simulator's costliest.
WINDOW_SECONDS = 20  # The daemon's window, short so that a brief job spans several.
# A loaded machine occasionally misses a scrape, and its disk may be nearly full.
ALERTS = 'ALERTS{alertname!~"ProftailDown|ProftailDiskFilling"}'


def write_rules(directory, **timing):
    """Write the shipped rules for a window of `WINDOW_SECONDS`, with `timing` overrides, and return the path."""
    shipped = settings.load_monitoring_settings()
    times = dataclasses.replace(shipped.timing, two_windows=f"{WINDOW_SECONDS * 6 // 5}s", **timing)
    files = rules.render_rule_files(dataclasses.replace(shipped, timing=times))
    (directory / "rules.yml").write_text(files["prometheus/proftail.rules.yml"])
    return directory / "rules.yml"


def write_fast_rules(directory):
    return write_rules(directory, interval="1s", usual_interval="1s", page_after="3s", warn_after="3s")


def substitute_variables(query, variables):
    """Substitute `variables` in `query` as Grafana does. A variable without a value is set to All."""
    return re.sub(r"\$(\w+)", lambda name: variables.get(name[1], ".*"), query)


def list_panel_queries(board):
    """Return (name, target) for each query of the dashboard `board`."""
    return [
        (f"{board}: {panel['title']} {target['refId']}", target)
        for panel in BOARDS[board]["panels"]
        for target in panel["targets"]
    ]


def run_query(server, target, variables, *, now, span, step):
    """Return the values, except NaN, that the query `target` gives for the last `span` seconds."""
    times = {"__range": span, "__interval": step, "__rate_interval": 4 * step}
    expr = substitute_variables(target["expr"], variables | {name: f"{time}s" for name, time in times.items()})
    if target["instant"]:
        points = [result["value"] for result in server.call_api("query", query=expr, time=now)["result"]]
    else:
        response = server.call_api("query_range", query=expr, start=now - span, end=now, step=step)
        points = [point for result in response["result"] for point in result["values"]]
    return [float(value) for _, value in points if value != "NaN"]


def list_guide_queries():
    """Return the PromQL examples of the operations guide."""
    guide = (REPOSITORY / "docs/operations.md").read_text()
    return re.findall(r"```promql\n(.*?)```", guide, re.DOTALL)
