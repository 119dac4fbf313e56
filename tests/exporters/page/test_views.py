"""The page's values, compared with the vendor's files and the simulator's ground truth."""

import csv
import json
import re
import shutil

import pytest

from tests.support.daemon import Daemon, run_proftail
from tests.support.requirements import REPOSITORY, require_shared_path
from tests.support.scenarios import COSTLIEST_KERNEL, SLOW_KERNEL, write_slowdown_scenario

REAL = {
    "hccl": "exports/torch-level1-hccl",
    "level2": "exports/torch-level2-communication",
    "qwen": "captures/910b-torch-qwen/raw",
    "ttk": "samples/ttk/constructed-e2e-four-modes",
    "catlass": "samples/catlass/real-readme-transcript",
    "pypto": "samples/pypto/real-simulator-matmul-softmax",
}
UNITS = {"s": 1e6, "ms": 1e3, "µs": 1}


def parse_microseconds(text):
    """Parse a displayed duration to approximate microseconds. The page prints three significant digits."""
    value, unit = text.split()
    return pytest.approx(float(value) * UNITS[unit], rel=0.006)


def read_vendor_rows(name):
    (path,) = require_shared_path(REAL[name]).rglob("kernel_details.csv")
    return list(csv.DictReader(path.read_text().splitlines()))


def load_expected(name):
    return json.loads((require_shared_path(REAL[name]) / "expected.json").read_text())


@pytest.fixture(scope="module")
def real_data_daemon(tmp_path_factory):
    root = tmp_path_factory.mktemp("real")
    for workload, directory in REAL.items():
        shutil.copytree(require_shared_path(directory), root / f"of-{workload}")
    with Daemon(root, "--settle-time=0.2s", "--path-pattern", r"/of-(?P<workload>\w+)/") as daemon:
        daemon.wait_until_all_read()
        yield daemon


@pytest.fixture(scope="module")
def restarted_daemon(tmp_path_factory):
    """A daemon restarted three hours after reading the slowdown scenario and exports that are months apart."""
    root, state, site = map(tmp_path_factory.mktemp, ("later", "state", "site"))
    for name in ("torch-level2-communication", "op-summary-mlp"):
        shutil.copytree(require_shared_path(f"exports/{name}"), root / name)
    write_slowdown_scenario(root / "story")
    (site / "sitecustomize.py").write_text("import time\nclock = time.time\ntime.time = lambda: clock() + 3 * 3600\n")
    flags = "--window=10s", "--settle-time=0.2s", "--path-pattern", "/(?P<workload>story)/"
    with Daemon(root, *flags, "--state-dir", state) as daemon:
        daemon.wait_until_all_read()
        daemon.stop()
        daemon.env = {"PYTHONPATH": str(site)}
        daemon.start()
        assert not daemon.wait_until_all_read().get_samples("npu_kernel_latency_avg_seconds")
        yield daemon


def test_ttk_cases_show_their_modes_side_by_side(page, real_data_daemon):
    page.open_url(f"{real_data_daemon.url}/#workload=ttk")
    rows = {row["Case"].split()[0]: row for row in page.wait_for_rows("#ttk")}
    (cases,) = (file["cases"] for file in load_expected("ttk")["files"])
    assert {name: row["Status"] for name, row in rows.items()} == {c["case"]: c["status"] for c in cases}
    assert next(iter(rows.values()))["Status"] != "PASS"
    for mode, mode_values in cases[0]["modes"].items():
        assert mode_values["device_us"] == parse_microseconds(rows[cases[0]["case"]][mode])
    assert page.get_texts("#kernels, #collectives, #catlass, #pypto, #notice") == []


def test_catlass_shows_the_best_tiling(page, real_data_daemon):
    (file,) = load_expected("catlass")["files"]
    best = next(case for case in file["cases"] if case["case_id"] == file["best_case_id"])
    page.open_url(f"{real_data_daemon.url}/#search={best['l1_tile_shape']}")
    (row,) = page.wait_for_rows("#catlass")
    assert row["Problem"].startswith(f"Gemm {best['m']}\u00d7{best['n']}\u00d7{best['k']}")
    assert best["l0_tile_shape"] in row["Best tiling"]
    assert best["duration_us"] == parse_microseconds(row["Time"])


def test_pypto_shows_tasks_and_time_per_label(page, real_data_daemon):
    page.open_url(f"{real_data_daemon.url}/#workload=pypto")
    rows = {row["Label"].split()[0]: row for row in page.wait_for_rows("#pypto")}
    displayed = {name: (int(row["Tasks"]), parse_microseconds(row["Total time"])) for name, row in rows.items()}
    labels = load_expected("pypto")["runs"][0]["labels"]
    assert {item["label"]: (item["tasks"], item["total_us"]) for item in labels} == displayed


@pytest.mark.parametrize(
    ("search", "section"), [("linear_bf16", "ttk"), ("swizzle3x1", "catlass"), ("qk_matmul", "pypto")]
)
def test_a_search_leaves_only_the_section_that_matches(page, real_data_daemon, search, section):
    page.open_url(real_data_daemon.url)
    page.wait_for_rows("#kernels")
    page.type_text("#search", search)
    page.wait_for_texts("#lists section", lambda sections: len(sections) == 1)
    assert len(page.wait_for_rows(f"#{section}")) == 1


def test_a_search_finds_the_collective_that_takes_most_of_the_time(page, real_data_daemon):
    rows = read_vendor_rows("hccl")
    times = [float(row["Duration(us)"]) for row in rows if "allReduce" in row["Name"]]
    page.open_url(f"{real_data_daemon.url}/#workload=hccl&search=allreduce")
    (collective,) = page.wait_for_rows("#collectives")
    assert (len(times), sum(times)) == (int(collective["Calls"]), parse_microseconds(collective["Total time"]))
    assert page.get_texts("#kernels, #no-match") == []
    (run,) = (run for run in page.wait_for_rows("#runs") if run["Workload"] == "hccl")
    assert run["Counted"] == str(len(rows)) == "191"


def test_the_bound_fits_the_counters(page, real_data_daemon):
    page.open_url(f"{real_data_daemon.url}/#workload=level2")
    page.click_element("#kernels td a")
    counters = dict(text.rsplit(None, 1) for text in page.wait_for_texts(".counters > div"))
    assert counters["fixpipe cube"].startswith("7")
    assert page.get_texts(".tiles [data-key='Bound by'] b") == ["near fixpipe"]


def test_advice_and_idle_causes_are_those_of_report(page, real_data_daemon):
    report = json.loads(run_proftail("report", "--format=json", require_shared_path(REAL["qwen"])).stdout)
    items = [item for item in real_data_daemon.get_json("/api/v1/status")["advice"] if item["workload"] == "qwen"]
    expected_seconds = {item["title"]: item["seconds"] for item in report["advice"]}
    assert items[0]["kind"] == report["advice"][0]["kind"] == "host_bound"
    assert [expected_seconds[item["title"]] for item in items] == pytest.approx([e["seconds"] for e in items])
    page.open_url(real_data_daemon.url)
    page.click_element("#advice-section summary")
    assert items[0]["title"] in page.get_texts("#advice-section strong")
    (device,) = report["devices"]
    total_seconds = sum(device[f"{part}_seconds"] for part in ("compute", "communication", "idle"))
    for cause in ("host", "queued"):
        (label,) = page.get_texts(f"#devices [data-key='0 qwen'] .{cause}")
        assert label.startswith(f"{device[f'idle_{cause}_seconds'] / total_seconds:.0%}")


def test_old_kernels_are_ranked_by_their_true_time(page, restarted_daemon):
    page.open_url(f"{restarted_daemon.url}/#workload=default")
    rows = page.wait_for_rows("#kernels")
    name, remark = rows[0]["Kernel"].split("\n")
    times = [float(row["Duration(us)"]) for row in read_vendor_rows("level2") if row["Name"] == name]
    assert sum(times) == parse_microseconds(rows[0]["Total time"]) and sum(times) > 60_000
    assert sum(times) / len(times) == parse_microseconds(rows[0]["Avg"])
    assert "not in the latest window" in remark
    page.click_element("#kernels td a")
    assert "It has not run lately" in page.wait_for_texts("#detail-age")[0]
    assert "level 1" not in page.get_texts("#detail-body")[0]


def test_stale_values_and_history_are_shown_with_their_age(page, restarted_daemon):
    page.open_url(f"{restarted_daemon.url}/#workload=story")
    first = page.wait_for_rows("#kernels")[0]
    assert first["Kernel"].startswith(COSTLIEST_KERNEL) and first["p99"].endswith("s")
    assert page.get_texts("#kernels-note")[0].endswith("from 3 h ago")
    assert page.get_texts(".card.past strong") == ["Device 2 is straggling", SLOW_KERNEL]
    assert all("data from 3 h ago" in finding_text for finding_text in page.get_texts(".card.past"))
    assert restarted_daemon.get_json("/api/v1/status")["findings"] == []
    page.click_element(".card.kernel")
    assert page.wait_for_texts("#detail-age")[0].endswith("its last window, 3 h ago.")
    assert "mte2" in page.get_texts(".counters")[0]
    titles = "[...document.querySelectorAll('#detail-history title')].map(t => t.textContent)"
    windows = [dict(line.split(": ") for line in t.split("\n")[1:]) for t in page.evaluate_script(titles)]
    assert len(windows) >= 3
    mean, baseline, reference = (parse_microseconds(text).expected for text in windows[-1].values())
    straggling = 1.3 if "on=2" in page.evaluate_script("location.hash") else 1
    assert mean / baseline == pytest.approx(1.6 * straggling, rel=0.1)
    assert reference == pytest.approx(baseline, rel=0.1)
    assert page.errors == []


def test_every_field_of_the_api_is_documented(slowdown_daemon, real_data_daemon):
    def collect_keys(value):
        if isinstance(value, dict):
            inner = (value[name] for name in value.keys() - {"run", "dropped", "skipped_bytes"})
            return {*value, *collect_keys(list(inner))}
        return {key for item in value for key in collect_keys(item)} if isinstance(value, list) else set()

    kernels = slowdown_daemon.get_json("/api/v1/kernels")
    detail = slowdown_daemon.get_json(f"/api/v1/kernel?workload=default&id={kernels['kernels'][0]['id']}")
    lists = [real_data_daemon.get_json(f"/api/v1/{route}") for route in ("collectives", "ttk", "catlass", "pypto")]
    documented = re.findall(r"`(\w+)`", (REPOSITORY / "docs/web.md").read_text())
    labels = re.findall(r'[{,](\w+)="', real_data_daemon.scrape_metrics().text)
    assert collect_keys([slowdown_daemon.get_json("/api/v1/status"), kernels, detail]) - set(documented) == set()
    assert collect_keys(lists) - {*documented, *labels} == set()
