"""Real Prometheus and Alertmanager processes, and a webhook, all on loopback."""

import json
import socket
import subprocess
import threading
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

from tests.support.daemon import TIMEOUT_SECONDS, wait_until
from tests.support.requirements import REPOSITORY, require_program

CONFIG_DIRECTORY = REPOSITORY / "deploy/prometheus"
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def find_free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


class MonitoringServer:
    """A running program with Prometheus's HTTP API, or part of it."""

    def __init__(self, address, process):
        self.address, self.process = address, process

    def get(self, path, **parameters):
        url = f"http://{self.address}{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with _OPENER.open(url, timeout=TIMEOUT_SECONDS) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{path} {parameters}: {error.read().decode()}") from None

    def call_api(self, name, **parameters):
        return json.loads(self.get(f"/api/v1/{name}", **parameters))["data"]

    def run_query(self, expr):
        """Return the (labels, value) pairs of the instant query `expr`."""
        results = self.call_api("query", query=expr)["result"]
        return [(result["metric"], float(result["value"][1])) for result in results]

    def wait_for_query(self, expr, timeout=TIMEOUT_SECONDS):
        return wait_until(lambda: self.run_query(expr), timeout, lambda: f"no result for {expr}")


@contextmanager
def run_server(directory, name, listen_flag, *flags, ready_path="/-/ready"):
    """Start the program `name` on a free port, and yield its `MonitoringServer` once `ready_path` responds."""
    address, log = find_free_address(), directory / f"{name}.log"
    command = [require_program(name), f"{listen_flag}={address}", *flags]
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=directory)
    server = MonitoringServer(address, process)

    def is_ready():
        assert process.poll() is None, log.read_text()
        try:
            return server.get(ready_path) is not None
        except OSError, AssertionError:
            return False

    try:
        wait_until(is_ready, explain=log.read_text)
        yield server
    finally:
        process.kill()
        process.wait()


def build_scrape_config(targets, interval):
    """Return a configuration with the shipped scrape job, for the addresses `targets`."""
    jobs = yaml.safe_load((CONFIG_DIRECTORY / "prometheus.yml").read_text())["scrape_configs"]
    jobs[0]["static_configs"] = [{"targets": list(targets)}]
    return {"global": {"scrape_interval": interval}, "scrape_configs": jobs}


def run_prometheus(directory, targets, rule_files=(), alertmanager=None, interval="1s"):
    """Return a context manager that runs a Prometheus which scrapes `targets` as job "proftail"."""
    config = build_scrape_config(targets, interval) | {"rule_files": [str(path) for path in rule_files]}
    if alertmanager:
        receivers = [{"static_configs": [{"targets": [alertmanager.address]}]}]
        config["alerting"] = {"alertmanagers": receivers}
    (directory / "prometheus.yml").write_text(json.dumps(config))
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=prometheus"
    return run_server(directory, "prometheus", "--web.listen-address", *flags, "--rules.alert.resend-delay=1s")


@contextmanager
def run_alertmanager(directory):
    """Run the shipped configuration with short group delays. `.notifications` lists what the webhook received."""
    notifications = []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            notifications.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as webhook:
        config = yaml.safe_load((CONFIG_DIRECTORY / "alertmanager.yml").read_text())
        config["route"] |= {"group_wait": "1s", "group_interval": "1s"}
        hook = {"url": f"http://127.0.0.1:{webhook.server_port}/"}
        config["receivers"][0]["webhook_configs"] = [hook]
        (directory / "alertmanager.yml").write_text(json.dumps(config))
        # With a cluster address, it would listen on every interface.
        flags = "--config.file=alertmanager.yml", "--storage.path=am", "--cluster.listen-address="
        threading.Thread(target=webhook.serve_forever, daemon=True).start()
        try:
            with run_server(directory, "prometheus-alertmanager", "--web.listen-address", *flags) as server:
                server.notifications = notifications
                yield server
        finally:
            webhook.shutdown()
