"""The page with faulty input, unusual names or an unreachable daemon."""

import json
import socket
import time

import pytest

from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.support.certificates import build_basic_auth_headers, hash_password
from tests.support.daemon import Daemon, get_unprivileged_prefix, wait_until
from tests.support.scenarios import MARKUP_NAME, run_markup_daemon

NAMES = "#kernels td:first-child a"
LONG = "aclnn" + "W" * 195

hostile = pytest.fixture(run_markup_daemon, scope="module")


@pytest.fixture(scope="module")
def faulty_daemon(tmp_path_factory):
    """A daemon with unusual names in a file with a corrupt row, and another workload whose windows fail."""
    root, start = tmp_path_factory.mktemp("troubled"), time.time() * 1e6
    kernels = [(LONG, "Long", "AI_CORE"), ("Cast", "Cast", "AI_CORE"), ("Cast", "Cast", "AI_CPU")]
    kernels += [(f"Conv2D-op{number}", "Conv2D", "AI_CORE") for number in range(100, 130)]
    lines = ["Device_id,Op Name,OP Type,Task Type,Task Start Time(us),Task Duration(us)"]
    lines += [f"0,{','.join(fields)},{start + 9 * n:.0f},5" for n, fields in enumerate(kernels)]
    lines.insert(9, "0,Cast,Cast,AI_CORE,damaged,damaged")
    (root / "training").mkdir()
    (root / "training/op_summary_20260101000000.csv").write_text("\n".join(lines) + "\n")
    write_capture(root / "serving", Job(kernels=20), kernels=100)
    window_status = {"outcomes": {"success": 2, "timeout": 1}, "outcome": "timeout", "cause": "none began"}
    (root / "serving/.proftail").mkdir()
    (root / f"serving/.proftail/{socket.gethostname()}.json").write_text(
        json.dumps(window_status | {"ended_at": time.time(), "succeeded_at": time.time() - 3 * 3600})
    )
    pattern = r"/(?P<workload>training|serving)(/|$)"
    with Daemon(root, "--settle-time=0.2s", "--path-pattern", pattern) as daemon:
        assert daemon.wait_until_all_read().sum_samples("npu_kernel_calls_total") == len(kernels) + 100
        yield daemon


def test_failing_windows_and_incomplete_runs_come_first_and_lead_to_their_causes(page, faulty_daemon):
    page.resize_viewport(1360, 500)
    page.open_url(faulty_daemon.url)
    titles = ["Profiling windows of serving fail", "1 run not counted in full"]
    page.wait_for_texts("#findings .doubt strong", lambda texts: texts == titles)
    (windows,) = page.wait_for_rows("#windows")
    assert windows["Last"].split("\n") == ["timeout", "none began"]
    assert (windows["Last success"], windows["Succeeded"]) == ("3 h ago", "2 of 3")
    page.click_element("[data-show=runs]")
    assert page.is_in_view("#runs")
    run = page.wait_for_rows("#runs")[0]
    assert run["State"] == "incomplete"
    assert "some of its records are damaged" in run["Path"]


def test_a_raw_name_finds_its_kernel_and_duplicate_names_are_distinguished(page, faulty_daemon):
    page.open_url(f"{faulty_daemon.url}/#workload=training&search=Conv2D-op123")
    assert page.wait_for_texts(NAMES) == ["Conv2D"]
    page.open_url(f"{faulty_daemon.url}/#workload=training&search=cast")
    assert {row["Kernel"].split()[-1] for row in page.wait_for_rows("#kernels")} == {"AI_CORE", "AI_CPU"}
    page.type_text("#search", "away")
    assert "Nothing matches" in page.wait_for_texts("#no-match")[0]


def test_a_long_name_and_several_workloads_fit_a_phone(page, faulty_daemon):
    page.resize_viewport(380, 700)
    page.open_url(f"{faulty_daemon.url}/#search=long")
    assert page.wait_for_texts(NAMES) == [LONG]
    assert page.evaluate_script("document.querySelector('#kernels td').offsetWidth") > 300
    page.click_element(NAMES)
    page.wait_for_rows("#detail-devices")
    assert page.find_overflowing_elements() == []
    assert page.is_in_view("#close") and page.is_in_view(".tiles")


def test_an_offline_daemon_is_reported_and_a_new_filter_shows_no_stale_rows(page, faulty_daemon):
    page.resize_viewport(1360, 400)
    page.open_url(faulty_daemon.url)
    page.wait_for_rows("#kernels")
    faulty_daemon.kill_process()
    try:
        page.evaluate_script("scrollTo(0, 600)")
        assert "No answer from the daemon" in page.wait_for_texts("#offline")[0]
        assert page.evaluate_script("scrollY") >= 600
        assert page.is_in_view("#offline")
        page.click_element(NAMES)
        assert page.get_texts("#detail-body") == ["Waiting for the daemon."]
        assert page.is_in_view("#detail-offline")
        page.click_element("#close")
        wait_until(lambda: not page.evaluate_script("location.hash"))
        page.click_element("#device-0-serving")
        assert "No answer" in page.wait_for_texts("#no-match")[0]
        assert page.get_texts(NAMES) == []
    finally:
        faulty_daemon.start()
    page.wait_for_rows("#kernels")
    assert page.get_texts("#offline, dialog") == []


def test_the_page_reports_permission_errors(page, tmp_path):
    write_capture(tmp_path, Job(), kernels=100)
    (run,) = tmp_path.iterdir()
    run.chmod(0)
    with Daemon(tmp_path, prefix=get_unprivileged_prefix()) as daemon:
        page.open_url(daemon.url)
        page.wait_for_texts("#notice h2", lambda titles: "may not read" in titles[0])
        run.chmod(0o750)
        page.wait_for_texts(NAMES)
        wait_until(lambda: not page.get_texts("#notice"))


def test_names_stay_text_on_the_page(page, hostile):
    page.open_url(hostile.url)
    page.click_element(NAMES)
    page.wait_for_rows("#detail-devices")
    (title,) = page.get_texts("#detail-title")
    assert title.startswith(MARKUP_NAME)
    assert title.isprintable()
    assert page.evaluate_script("document.querySelectorAll('img, u, td b').length") == 0
    assert page.errors == []


def test_the_page_says_why_it_is_empty(page, tmp_path):
    (tmp_path / "web.yml").write_text(f"basic_auth_users: {{ann: {hash_password('pw')}}}")
    flags = ("--web-config-file", tmp_path / "web.yml")
    with Daemon(tmp_path, *flags, headers=build_basic_auth_headers("ann", "pw")) as daemon:
        page.open_url(f"http://ann:pw@{daemon.address}/")
        (notice,) = page.wait_for_texts("#notice")
        assert f"Nothing has been found under {tmp_path}. Links are not followed" in notice
        assert page.get_texts("#offline, #filters, section:not(#notice)") == []
