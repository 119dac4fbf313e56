"""TTK, CATLASS and PyPTO under the real daemon, as their files grow and are rewritten."""

import json
import subprocess

import pytest

from tests.parsers.catlass import sample as catlass
from tests.parsers.pypto import sample as pypto
from tests.parsers.result_collector import write_files
from tests.parsers.ttk import sample as ttk
from tests.support.daemon import Daemon
from tests.support.requirements import require_program, require_shared_path

FAST_POLL_FLAGS = ("--poll-interval", "0.1", "--settle-time", "0.5")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def daemon(root, tmp_path):
    with Daemon(root, "--state-dir", tmp_path / "state", *FAST_POLL_FLAGS) as daemon:
        yield daemon


def append_text(root, path, text):
    with (root / path.lstrip("/")).open("ab") as file:
        file.write(text.encode())


def test_ttk_rows_are_followed_through_a_rerun_and_a_crash(root, daemon):
    def wait_for_times(**expected):
        name = "npu_ttk_device_time_seconds"
        return daemon.scrape_until(lambda m: m.sum_by_label("case", name, mode="eager") == expected)

    second = ttk.format_rows(ttk.build_case("b", 30.0))
    write_files(root, {ttk.PATH: ttk.format_results([ttk.build_case("a")]) + second[:-4]})
    wait_for_times(a=20e-6)
    daemon.stop()
    append_text(root, ttk.PATH, second[-4:])
    daemon.start()
    wait_for_times(a=20e-6, b=30e-6)
    # The rerun's file exceeds the old size before the next scan.
    write_files(root, {ttk.PATH: ttk.format_results([ttk.build_case("a"), ttk.build_case("c", 5.0), *ttk.CASES[1:]])})
    wait_for_times(a=20e-6, c=5e-6, wrong=40.5e-6)
    daemon.kill_process()
    daemon.start()
    metrics = wait_for_times(a=20e-6, c=5e-6, wrong=40.5e-6)
    assert metrics.sum_by_label("status", "npu_ttk_cases") == {"PASS": 2, "FAIL": 1, "FAILURE": 1}
    write_files(root, {ttk.PATH: ttk.format_results([])})
    wait_for_times()


def test_a_tuner_log_grows_and_then_its_csv_comes(root, daemon):
    rows, later = catlass.build_candidates(), catlass.format_blocks(catlass.build_candidates()[2:])
    write_files(root, {catlass.LOG: catlass.format_preamble(4)})
    append_text(root, catlass.LOG, catlass.format_blocks(rows[:2]) + later[:80])
    metrics = daemon.wait_for_total("npu_catlass_candidates", 2)
    assert metrics.sum_samples("npu_catlass_best_duration_seconds") == 20.5e-6
    assert metrics.sum_samples("npu_catlass_progress_ratio") == 0.5
    daemon.stop()
    daemon.start()
    append_text(root, catlass.LOG, later[80:] + catlass.format_final_table(rows))
    write_files(root, {catlass.CSV: catlass.format_csv()})
    daemon.wait_until(lambda: any(catlass.CSV in run["path"] for run in daemon.read_logs("run found")))
    metrics = daemon.wait_for_total("npu_catlass_progress_ratio", 1)
    assert metrics.sum_samples("npu_catlass_candidates") == 4
    assert metrics.sum_samples("npu_catlass_best_duration_seconds") == 12.25e-6


def test_every_pypto_launch_counts_once(root, daemon):
    write_files(root, pypto.build_files())
    daemon.wait_for_total("npu_pypto_launches_total", 1)
    write_files(root, {pypto.TIMING: pypto.format_timing(2)})
    daemon.wait_for_total("npu_pypto_launches_total", 2)
    daemon.stop()
    write_files(root, {pypto.TIMING: pypto.format_timing(2)})
    daemon.start()
    daemon.wait_for_total("proftail_backlog_bytes", 0)
    write_files(root, {pypto.TIMING: pypto.format_timing(3).replace("AIV", "AI-CPU")})
    metrics = daemon.wait_for_total("npu_pypto_tasks_total", 1, core_type="AI-CPU")
    assert metrics.sum_by_label("label", "npu_pypto_time_seconds_total") == pytest.approx(
        {"查询": 30e-6, "key": 18e-6, "softmax": 12e-6}
    )


def test_every_sample_is_served(tmp_path):
    expected = {
        source: [json.loads(p.read_text()) for p in require_shared_path("samples").glob(f"{source}/*/*.json")]
        for source in ("ttk", "catlass", "pypto")
    }
    kernels = [k for sample in expected["ttk"] for file in sample["files"] for k in file["kernels"]]
    tuned = [case for sample in expected["catlass"] for case in sample["files"][0]["cases"]]
    labels = [label for s in expected["pypto"] for run in s["runs"] for label in run["labels"]]
    totals = {
        "npu_ttk_kernel_calls": sum(kernel["calls"] for kernel in kernels),
        "npu_ttk_kernel_time_seconds": sum(kernel["total_us"] for kernel in kernels) / 1e6,
        "npu_catlass_candidates": len(tuned),
        "npu_pypto_tasks_total": sum(label["tasks"] for label in labels),
        "npu_pypto_time_seconds_total": sum(label["total_us"] for label in labels) / 1e6,
    }
    workload_pattern_flags = ("--path-pattern", "samples/[^/]+/(?P<workload>[^/]+)")
    with Daemon(require_shared_path("samples"), *workload_pattern_flags, *FAST_POLL_FLAGS) as daemon:
        for name, total in totals.items():
            metrics = daemon.wait_for_total(name, pytest.approx(total, abs=1e-8))
        assert not daemon.read_logs("trouble")
    check = [require_program("promtool"), "check", "metrics"]
    assert subprocess.run(check, input=metrics.text, text=True).returncode == 0


def test_pypto_api_has_no_time_for_an_unknown_tick_rate(root, daemon):
    files = pypto.build_files() | {pypto.TIMING: pypto.format_timing(core_indexes=(0, 40))}
    del files[pypto.SWIMLANE]
    write_files(root, files)
    daemon.wait_for_total("npu_pypto_tasks_total", 3)
    assert [(row["calls"], row["seconds"]) for row in daemon.get_json("/api/v1/pypto")["rows"]] == [(1, None)] * 3
