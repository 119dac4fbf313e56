import ssl

import pytest

from proftail.common.errors import UserError
from proftail.control.windows import status_store
from proftail.daemon.window_status import WindowOutcome
from tests.control.windows.fakes import FakeDynolog, run_server
from tests.support.certificates import CertificateAuthority


@pytest.fixture
def dynolog(sandbox):
    with run_server(FakeDynolog(sandbox)) as server:
        server.job = sandbox.start_job(polls=False)
        yield server


def test_no_dynolog_and_no_job(sandbox, dynolog, closed_port):
    dynolog.job = None
    for address, cause in ((closed_port, "no dynolog"), (dynolog.address, "no job has registered")):
        window = sandbox.open_window(dynolog=address)
        assert window.outcome is WindowOutcome.NO_JOB
        assert cause in window.cause
    assert status_store.read_status(sandbox.output).consecutive_failures == 0


@pytest.mark.parametrize("state", ["is_monitoring", "is_unfetched", "is_tracing"])
def test_a_busy_job_gets_no_request(sandbox, dynolog, state):
    setattr(dynolog, state, True)
    if state == "is_tracing":
        other_request = {"start_step": -1, "active": 9, "prof_dir": sandbox.directory / "other"}
        dynolog.job.submit_request(other_request, sandbox.now + 1)
        sandbox.sleep_for(3)
    assert (sandbox.open_window(dynolog=dynolog.address).outcome, dynolog.configs) == (WindowOutcome.BUSY, [])


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        ({"commandStatus": "ineffective"}, WindowOutcome.NO_JOB),
        ({"commandStatus": "unknown"}, WindowOutcome.REFUSED),
        ({"status": "failed with exception = x"}, WindowOutcome.REFUSED),
        ([], WindowOutcome.REFUSED),
        (b"", WindowOutcome.REFUSED),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", WindowOutcome.REFUSED),
        ({"commandStatus": "effective", "activityProfilersTriggered": [7]}, WindowOutcome.TIMEOUT),
    ],
)
def test_no_response_counts_as_success_without_a_run(sandbox, dynolog, answer, outcome):
    dynolog.canned_response = answer
    assert sandbox.open_window(dynolog=dynolog.address).outcome is outcome


def test_a_path_that_the_job_would_drop_is_refused(sandbox, dynolog):
    with pytest.raises(UserError, match="cannot pass on"):
        sandbox.create_target(dynolog=dynolog.address, output=sandbox.directory / "lr=3")


def test_npu_monitor_is_restarted_after_a_job_restart(sandbox, dynolog):
    controller = sandbox.create_controller(dynolog=dynolog.address, monitor=True)
    assert (controller.open_window().runs, dynolog.is_monitoring) == ([sandbox.output], True)
    dynolog.job, dynolog.is_monitoring = None, False
    assert controller.open_window().outcome is WindowOutcome.NO_JOB
    sandbox.sleep_for(60)
    dynolog.job = sandbox.start_job(polls=False)
    assert (controller.open_window().outcome, dynolog.is_monitoring) == (WindowOutcome.SUCCESS, True)
    assert int(dynolog.configs[0]["JSONL_ROTATE_LOG_FILES"]) > 0


def test_old_lines_do_not_prove_that_npu_monitor_runs(sandbox, dynolog):
    controller = sandbox.create_controller(dynolog=dynolog.address, monitor=True)
    controller.open_window()
    dynolog.is_monitoring = False
    dynolog.canned_response = {"commandStatus": "effective", "activityProfilersTriggered": [7]}
    assert controller.open_window().outcome is WindowOutcome.TIMEOUT
    assert status_store.read_status(sandbox.output).consecutive_failures == 0  # Repeating a start is harmless.


def test_a_running_npu_monitor_is_not_reconfigured(sandbox, dynolog):
    dynolog.is_monitoring = True
    window = sandbox.open_window(dynolog=dynolog.address, monitor=True)
    assert (window.outcome, dynolog.configs) == (WindowOutcome.TIMEOUT, [])
    assert "already running" in window.cause


def test_only_one_request_is_queued_for_a_job_that_takes_no_steps(sandbox, dynolog):
    sandbox.kill_jobs()
    windows = [sandbox.open_window(dynolog=dynolog.address) for _ in range(4)]
    assert [window.outcome for window in windows] == [WindowOutcome.TIMEOUT, *[WindowOutcome.BUSY] * 3]
    assert (len(dynolog.configs), status_store.read_status(sandbox.output).consecutive_failures) == (1, 1)
    assert all("msmonitor_use_daemon" in window.cause and "second optimizer" in window.cause for window in windows)
    sandbox.jobs.append(dynolog.job)
    sandbox.sleep_for(60)
    assert sandbox.open_window(dynolog=dynolog.address).outcome is WindowOutcome.SUCCESS


def test_tls_with_a_client_certificate(sandbox):
    authority = CertificateAuthority(sandbox.directory)
    (sandbox.directory / "other").mkdir()
    CertificateAuthority(sandbox.directory / "other").issue_certificate("client")
    authority.issue_certificate("client")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_verify_locations(authority.certificate)
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain(*authority.issue_certificate("server"))
    with run_server(FakeDynolog(sandbox, tls)) as server:
        server.job = sandbox.start_job(polls=False)
        assert "--certs-dir" in sandbox.open_window(dynolog=server.address).cause
        untrusted = sandbox.open_window(dynolog=server.address, certs_dir=sandbox.directory / "other")
        assert "certificate verify failed" in untrusted.cause
        assert "cannot load" in sandbox.open_window(dynolog=server.address, certs_dir=sandbox.output).cause
        assert sandbox.open_window(dynolog=server.address, certs_dir=sandbox.directory).outcome is WindowOutcome.SUCCESS
