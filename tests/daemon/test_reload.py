"""SIGHUP, and `serve --check`."""

import os
import signal

import pytest

from proftail.common.errors import UserError
from proftail.config.converters import Address
from proftail.config.settings import Settings
from proftail.daemon.reload import check_reload
from tests.daemon.daemon_harness import CALLS, SHORT_TIMEOUT_FLAGS, parse_counters
from tests.support.certificates import CertificateAuthority, build_basic_auth_headers, hash_password
from tests.support.daemon import Daemon, run_proftail

RELOAD_METRIC = "proftail_config_last_reload_successful"
RELOADED_EVENT, REJECTED_EVENT = "configuration reloaded", "keeping the previous configuration"
INVALID_CONFIGS = {
    "dirs = [": "not valid TOML",
    'dirs = ["root"]\nmax_serie = 900': "did you mean max_series",
    'dirs = ["root"]\nmax_series = 3': "max_series: expected a value between",
    'dirs = ["root"]\nweb_config_file = "missing.yml"': "missing.yml",
    "": "no directory given",
}


@pytest.fixture
def file(daemon_harness):
    (daemon_harness.directory / "proftail.toml").write_text('dirs = ["root"]')
    return daemon_harness.directory / "proftail.toml"


def reload_config(daemon, file, text, outcome=RELOADED_EVENT):
    """Write `text` to `file`, send SIGHUP, and return the new log entry with the event `outcome`."""
    file.write_text(text)
    before = len(daemon.read_logs(outcome))
    daemon.process.send_signal(signal.SIGHUP)
    return daemon.wait_until(lambda: daemon.read_logs(outcome)[before:])[0]


@pytest.mark.parametrize("has_state", [True, False])
def test_a_reload_during_a_run_applies_the_settings_and_preserves_counters(daemon_harness, file, has_state):
    state = ("--state-dir", daemon_harness.state) * has_state
    daemon = daemon_harness.daemon = Daemon("--config", file, *state, *SHORT_TIMEOUT_FLAGS).start()
    with daemon_harness.suspend_daemon():
        writer = daemon_harness.create_writer(devices=2)
        writer.advance_time(kernels=500)
        writer.flush()
        writer.advance_time(kernels=50)
    before = parse_counters(daemon.scrape_until(lambda metrics: metrics.sum_samples(CALLS)))
    daemon_harness.write_capture(daemon_harness.unwatched_directory, kernels=70)

    reload_config(daemon, file, 'dirs = ["root", {path = "out", workload = "new"}]\nmax_series = 9000')
    with daemon_harness.suspend_daemon():
        writer.advance_time(kernels=500)
        writer.stop()
    metrics = daemon_harness.wait_for_final_totals()
    assert before <= parse_counters(metrics)
    assert metrics.sum_samples(CALLS, workload="new") == 70
    assert (metrics.sum_samples("proftail_series_limit"), metrics.sum_samples(RELOAD_METRIC)) == (9000, 1)
    assert metrics.sum_by_label("root", "proftail_root_up") == {"0": 1, "1": 1}

    reload_config(daemon, file, 'dirs = ["root"]')
    daemon_harness.write_capture(daemon_harness.unwatched_directory, counts=False)
    assert not daemon_harness.wait_for_final_totals().sum_samples("proftail_errors_total")
    if has_state:
        daemon_harness.restart_daemon()
        daemon_harness.wait_for_final_totals()


def test_a_bad_configuration_leaves_the_old_one_in_force(daemon_harness, file):
    daemon = daemon_harness.start_daemon("--config", file, roots=[])
    for text, cause in INVALID_CONFIGS.items():
        assert cause in reload_config(daemon, file, text, REJECTED_EVENT)["cause"]
    assert daemon_harness.wait_for_final_totals().sum_samples(RELOAD_METRIC) == 0
    reload_config(daemon, file, 'dirs = ["root"]')
    daemon.wait_for_total(RELOAD_METRIC, 1)


def test_a_reload_fails_if_a_change_needs_a_restart(daemon_harness, file):
    CertificateAuthority(daemon_harness.directory).issue_certificate("server")
    (daemon_harness.directory / "tls.yml").write_text(
        "tls_server_config: {cert_file: server.crt, key_file: server.key}"
    )
    daemon = daemon_harness.daemon = Daemon("--config", file).start()
    for line, cause in (('state_dir = "state"', "changing state_dir"), ('web_config_file = "tls.yml"', "TLS on")):
        assert (
            cause in reload_config(daemon, file, f'dirs = ["root"]\nmax_series = 9000\n{line}', REJECTED_EVENT)["cause"]
        )
    daemon.wait_for_total(RELOAD_METRIC, 0)
    assert daemon.scrape_metrics().sum_samples("proftail_series_limit") == 20000
    assert daemon.stop() == 0
    assert not daemon_harness.state.exists()


def test_a_reload_cannot_change_the_address():
    with pytest.raises(UserError, match=r"changing listen from 127\.0\.0\.1:10910 to 127\.0\.0\.1:1 needs a restart"):
        check_reload(Settings(), Settings(listen=Address("127.0.0.1", 1)))


def test_a_reload_adds_a_password_but_does_not_remove_it(daemon_harness, file):
    (daemon_harness.directory / "web.yml").write_text(f"basic_auth_users: {{ann: {hash_password('secret')}}}")
    daemon = daemon_harness.daemon = Daemon("--config", file).start()

    def get_statuses():
        return [daemon.get("/metrics", headers)[0] for headers in ({}, build_basic_auth_headers("ann", "secret"))]

    reload_config(daemon, file, 'dirs = ["root"]\nweb_config_file = "web.yml"')
    assert get_statuses() == [401, 200]
    assert "removing a protection" in reload_config(daemon, file, 'dirs = ["root"]', REJECTED_EVENT)["cause"]
    assert get_statuses() == [401, 200]


def test_reloads_leave_no_threads_or_descriptors_behind(daemon_harness, file):
    daemon = daemon_harness.start_daemon("--config", file, roots=[])
    daemon_harness.wait_for_final_totals()

    def count_threads_and_descriptors():
        return [len(os.listdir(f"/proc/{daemon.process.pid}/{kind}")) for kind in ("task", "fd")]

    before = count_threads_and_descriptors()
    for limit in range(9000, 9010):
        reload_config(daemon, file, f'dirs = ["root"]\nmax_series = {limit}')
    daemon_harness.wait_for_final_totals()
    daemon.wait_until(
        lambda: all(map(int.__le__, count_threads_and_descriptors(), before, strict=True)),
        explain=lambda: (count_threads_and_descriptors(), before),
    )


def test_check_reports_startup_errors_and_creates_no_state(daemon_harness, file):
    for text, cause in INVALID_CONFIGS.items():
        file.write_text(text)
        result = run_proftail("serve", "--check", "--config", file)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
        assert cause in result.stderr
    file.write_text('dirs = ["root", "later"]\nstate_dir = "state"')
    result = run_proftail("serve", "--check", "--config", file)
    assert (result.returncode, result.stdout) == (0, "The configuration is valid.\n")
    assert f"{daemon_harness.directory}/later does not exist" in result.stderr
    assert not daemon_harness.state.exists()
