"""The HTTP server of the real process."""

import gzip
import http.client
import socket
import ssl
import urllib.error
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import yaml

from proftail.exporters.http.listener import MAX_CONNECTIONS
from proftail.exporters.http.response_limiter import MAX_BUFFERED_BYTES
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.support import prometheus
from tests.support.certificates import CertificateAuthority, build_basic_auth_headers, hash_password
from tests.support.daemon import TIMEOUT_SECONDS, Daemon, Metrics, run_proftail

AUTHENTICATED_ROUTES = ("/metrics", "/", "/page.js", "/api/v1/status", "/api/v1/kernels")
PROBES = ("/-/healthy", "/-/ready")
PASSWORD = "pä:ss" + "x" * 80
AUTH_HEADERS = build_basic_auth_headers("ann", PASSWORD)
CALLS = 20_000
RESIDENT = "process_resident_memory_bytes"
LARGE_BODIES = """
from proftail.daemon import service
from proftail.exporters.prometheus import PrometheusRenderer
service.MIN_SNAPSHOT_CACHE_SECONDS = service.MAX_SNAPSHOT_CACHE_SECONDS = 0
service.RECENT_SNAPSHOT_TIMEOUT_SECONDS = service.SNAPSHOT_TIMEOUT_SECONDS = 30
render = PrometheusRenderer.render_families
PrometheusRenderer.render_families = lambda *arguments: render(*arguments) + b"#" * (8 << 20) + b"\\n"
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("capture")
    write_capture(root, Job(devices=4), kernels=CALLS)
    return root


@pytest.fixture(scope="module")
def plain(root):
    with Daemon(root) as daemon:
        daemon.wait_for_total("npu_kernel_calls_total", CALLS)
        yield daemon


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return CertificateAuthority(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def scraper(authority):
    return authority.issue_certificate("scraper", "DNS:prometheus.example")


@pytest.fixture(scope="module")
def guarded(root, authority, scraper):
    authority.issue_certificate("server")
    file = authority.directory / "web.yml"
    file.write_text(f"""
        tls_server_config:
          cert_file: server.crt
          key_file: server.key
          client_auth_type: RequireAndVerifyClientCert
          client_ca_file: ca.crt
          client_allowed_sans: [prometheus.example]
          min_version: TLS13
        http_server_config:
          http2: false
          headers: {{X-Frame-Options: deny}}
        basic_auth_users:
          ann: {hash_password(PASSWORD.encode()[:72].decode())}
    """)
    tls = authority.create_client_context(*scraper)
    with Daemon(root, "--web-config-file", file, tls=tls, headers=AUTH_HEADERS) as daemon:
        daemon.wait_for_total("npu_kernel_calls_total", CALLS)
        yield daemon


def get_statuses(daemon, paths, tls, headers):
    with closing(http.client.HTTPSConnection(daemon.address, context=tls, timeout=TIMEOUT_SECONDS)) as client:
        status_codes = set()
        for path in paths:
            client.request("GET", path, headers=headers)
            response = client.getresponse()
            response.read()
            status_codes.add(response.status)
        return status_codes


def connect_client(daemon):
    host, port = daemon.address.split(":")
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(TIMEOUT_SECONDS)
    client.connect((host, int(port)))
    return client


@pytest.mark.parametrize(("accepted", "is_gzipped"), [("gzip, br", True), ("identity", False), ("gzip;q=0", False)])
def test_metrics_are_gzipped_if_the_client_accepts_gzip(plain, accepted, is_gzipped):
    _, headers, body = plain.get("/metrics", {"Accept-Encoding": accepted})
    assert headers["Content-Type"].startswith("text/plain; version=0.0.4")
    assert headers["Content-Encoding"] == ("gzip" if is_gzipped else None)
    assert b"\nnpu_kernel_calls_total{" in (gzip.decompress(body) if is_gzipped else body)


def test_metrics_can_be_chosen_by_name(plain):
    metrics = Metrics(plain.get("/metrics?name[]=npu_kernel_calls_total")[2].decode())
    assert metrics.sum_samples("npu_kernel_calls_total") == CALLS
    assert "npu_kernel_time_seconds_total" not in metrics.text


def test_routes(plain):
    assert {plain.get(path)[0] for path in (*AUTHENTICATED_ROUTES, *PROBES)} == {200}
    assert plain.get("/server.py")[0] == 404
    assert plain.get("/api/v1/kernels?sort=luck")[0] == 400


def test_a_malformed_request_is_refused_and_not_logged(plain):
    with connect_client(plain) as client:
        client.sendall(b"not http\r\n\r\n")
        assert b" 400 " in client.recv(100)
    assert plain.get("/-/healthy")[0] == 200
    assert not [entry for entry in plain.read_logs() if entry["level"] == "error"]


def test_a_busy_port_is_one_line(plain, root):
    result = run_proftail("serve", root, "--listen", plain.address)
    assert result.returncode == 2
    assert result.stderr == (
        f"proftail: cannot listen on {plain.address}: the port is in use; choose another with --listen\n"
    )


def test_a_bad_web_configuration_is_one_line(root, tmp_path):
    (tmp_path / "web.yml").write_text("rate_limit: {burst: 1}")
    result = run_proftail("serve", root, "--listen=127.0.0.1:0", "--web-config-file", tmp_path / "web.yml")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "web.yml: Object contains unknown field `rate_limit`" in result.stderr


@pytest.mark.parametrize(
    ("kind", "request_bytes"),
    [
        ("plain", b""),
        ("plain", b"GET /metrics HTTP/1.1\r\nHo"),
        ("plain", b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n" * 4),
        ("guarded", b""),
    ],
    ids=["idle", "half a request", "never reading", "no handshake"],
)
def test_stalled_clients_block_no_scrape_and_use_bounded_descriptors(request, kind, request_bytes):
    daemon = request.getfixturevalue(kind)
    descriptors = Path(f"/proc/{daemon.process.pid}/fd")
    with ExitStack() as clients:
        for _ in range(2 * MAX_CONNECTIONS):
            clients.enter_context(connect_client(daemon)).sendall(request_bytes)
        assert daemon.scrape_metrics().sum_samples("npu_kernel_calls_total") == CALLS
        daemon.wait_until(lambda: len(list(descriptors.iterdir())) < MAX_CONNECTIONS + 40, 8)
    assert not [entry for entry in daemon.read_logs() if entry["level"] == "error"]


def test_clients_that_do_not_read_share_one_budget_of_memory(root, tmp_path):
    """Each client requests a separate body, which is far larger than the socket buffers."""
    (tmp_path / "sitecustomize.py").write_text(LARGE_BODIES)
    with Daemon(root, env={"PYTHONPATH": str(tmp_path)}) as daemon, ExitStack() as clients:
        before = daemon.wait_for_total("npu_kernel_calls_total", CALLS).sum_samples(RESIDENT)
        for _ in range(30):
            client = clients.enter_context(connect_client(daemon))
            client.sendall(b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n")
            assert client.recv(12) == b"HTTP/1.1 200"
        metrics = daemon.scrape_metrics()
        assert metrics.sum_samples("npu_kernel_calls_total") == CALLS
        # Buffering every body would take 10 times the limit.
        assert metrics.sum_samples(RESIDENT) - before < 5 * MAX_BUFFERED_BYTES


def test_every_route_but_the_probes_needs_the_password(guarded, authority, scraper):
    tls = authority.create_client_context(*scraper)
    assert get_statuses(guarded, AUTHENTICATED_ROUTES, tls, AUTH_HEADERS) == {200}
    wrong = [
        build_basic_auth_headers("ann", "guess"),
        build_basic_auth_headers("bob", PASSWORD),
        {"Authorization": "Basic é"},
        {},
    ]
    for headers in wrong:
        assert get_statuses(guarded, (*AUTHENTICATED_ROUTES, "/unknown"), tls, headers) == {401}
    assert get_statuses(guarded, PROBES, tls, {}) == {200}
    assert guarded.get("/")[1]["X-Frame-Options"] == "deny"


def test_every_route_but_the_probes_needs_an_allowed_certificate(guarded, authority):
    assert get_statuses(guarded, PROBES, authority.create_client_context(), {}) == {200}
    assert get_statuses(guarded, AUTHENTICATED_ROUTES, authority.create_client_context(), AUTH_HEADERS) == {403}
    other_name = authority.create_client_context(*authority.issue_certificate("other", "DNS:other.example"))
    assert get_statuses(guarded, AUTHENTICATED_ROUTES, other_name, AUTH_HEADERS) == {403}
    untrusted_identity = CertificateAuthority(authority.directory, "stranger").issue_certificate(
        "foreign", "DNS:prometheus.example"
    )
    with pytest.raises((ssl.SSLError, ConnectionError)):
        get_statuses(guarded, AUTHENTICATED_ROUTES, authority.create_client_context(*untrusted_identity), AUTH_HEADERS)


def test_a_real_prometheus_authenticates(guarded, authority, scraper, tmp_path):
    files = {"ca_file": authority.certificate, "cert_file": scraper[0], "key_file": scraper[1]}
    config = prometheus.build_scrape_config([guarded.address], "2s")
    config["scrape_configs"][0] |= {
        "scheme": "https",
        "tls_config": {key: str(file) for key, file in files.items()},
        "basic_auth": {"username": "ann", "password": PASSWORD},
    }
    (tmp_path / "prometheus.yml").write_text(yaml.dump(config))
    with prometheus.run_server(
        tmp_path, "prometheus", "--web.listen-address", "--config.file=prometheus.yml", "--storage.tsdb.path=data"
    ) as server:
        assert server.wait_for_query("sum(npu_kernel_calls_total)") == [({}, CALLS)]


def test_an_old_tls_version_is_refused(guarded, authority):
    old = authority.create_client_context()
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises((ssl.SSLError, ConnectionError)):
        get_statuses(guarded, PROBES, old, {})


def test_a_new_certificate_and_password_need_no_restart(tmp_path):
    old, new = CertificateAuthority(tmp_path, "old"), CertificateAuthority(tmp_path, "new")
    file = tmp_path / "web.yml"
    text = "tls_server_config: {cert_file: a.crt, key_file: a.key}\nbasic_auth_users:\n  ann: "
    old.issue_certificate("a")
    file.write_text(text + hash_password("first"))
    with Daemon(tmp_path, "--web-config-file", file, tls=old.create_client_context()) as daemon:
        assert daemon.get("/metrics", build_basic_auth_headers("ann", "first"))[0] == 200
        new.issue_certificate("a")
        with pytest.raises(urllib.error.URLError, match="CERTIFICATE_VERIFY_FAILED"):
            daemon.get("/metrics")
        file.write_text(text + hash_password("second"))
        assert get_statuses(
            daemon, AUTHENTICATED_ROUTES, new.create_client_context(), build_basic_auth_headers("ann", "second")
        ) == {200}
        assert get_statuses(
            daemon, AUTHENTICATED_ROUTES, new.create_client_context(), build_basic_auth_headers("ann", "first")
        ) == {401}


def test_certificates_may_be_written_inline(tmp_path, authority, scraper):
    files = zip(
        ("cert", "key", "client_ca"), (*authority.issue_certificate("inline"), authority.certificate), strict=True
    )
    tls = {key: file.read_text() for key, file in files}
    tls["client_auth_type"] = "RequireAndVerifyClientCert"
    file = tmp_path / "web.yml"
    file.write_text(yaml.dump({"tls_server_config": tls, "http_server_config": {"http2": True}}))
    with Daemon(tmp_path, "--web-config-file", file, tls=authority.create_client_context(*scraper)) as daemon:
        assert daemon.get("/metrics")[0] == 200
        assert get_statuses(daemon, AUTHENTICATED_ROUTES, authority.create_client_context(), {}) == {403}


def test_top_authenticates_and_names_missing_credentials(guarded, authority, scraper, tmp_path):
    (tmp_path / "password").write_text(PASSWORD + "\n")
    steps = [
        ("certificate is not trusted", ["--ca-file", authority.certificate]),
        ("client certificate is required", ["--cert-file", scraper[0], "--key-file", scraper[1]]),
        ("password are required", ["--user", "ann", "--password-file", tmp_path / "password"]),
    ]
    arguments = []
    for expected_error, flags in steps:
        result = run_proftail("top", guarded.url, *arguments)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1)
        assert expected_error in result.stderr
        arguments += flags
    assert "MatMulV2" in run_proftail("top", guarded.url, *arguments).stdout
