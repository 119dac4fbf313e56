"""Tests paged checkpoints with many runs."""

import random
import shutil

import pytest

from proftail.daemon.state import pages
from proftail.daemon.state.codec import pack_state, unpack_state
from tests.daemon.daemon_harness import assert_totals, list_files
from tests.daemon.pipeline_harness import PipelineHarness

RUNS = 12


def generate_entries(count):
    rng = random.Random(0)
    return [{"id": n, "positions": rng.randbytes(1000)} for n in range(count)]


def test_split_and_join_round_trip():
    large = {"parser": bytes(200_000)}
    value = {
        "serial": 3,
        "few": generate_entries(3),
        "runs": [large, *generate_entries(300), large, large, *generate_entries(100)],
        "sealed": {"/root": {f"/root/\udcff{n}": n for n in range(3000)}},
    }
    page_contents = {}
    packed = pack_state(pages.split_into_pages(value, page_contents))
    assert len(packed) < 3 * 200_000 + 100_000 and max(map(len, page_contents.values())) < 200_000
    assert pack_state(pages.join_pages(unpack_state(packed), page_contents.get)) == pack_state(value)


@pytest.mark.parametrize("index", [0, 1500, 3000])
def test_one_more_entry_changes_few_bytes(index):
    before, after, runs = {}, {}, generate_entries(3000)
    pages.split_into_pages(runs, before)
    runs.insert(index, {"id": "new", "positions": bytes(1000)})
    packed = pack_state(pages.split_into_pages(runs, after))
    new = sum(len(page) for name, page in after.items() if name not in before)
    assert len(packed) + new < len(pack_state(runs)) / 30


@pytest.fixture
def pipeline_harness(daemon_harness, monkeypatch):
    """A pipeline that has saved `RUNS + 1` runs, each in a separate page."""
    monkeypatch.setattr(pages, "MIN_ENTRIES", RUNS)
    monkeypatch.setattr(pages, "PAGE_BYTES", 1)
    pipeline_harness = PipelineHarness(daemon_harness.root, daemon_harness.state)
    for count in (RUNS, 1):
        for _ in range(count):
            daemon_harness.write_capture(kernels=10)
        pipeline_harness.run_until_settled()
        pipeline_harness.write_checkpoint()
    return pipeline_harness


def get_page_inodes(daemon_harness):
    return {path: path.stat().st_ino for path in list_files(daemon_harness.state / "pages")}


def test_new_run_keeps_other_pages_and_pages_of_deleted_runs_are_removed(daemon_harness, pipeline_harness):
    before = get_page_inodes(daemon_harness)
    pipeline_harness.simulate_crash()
    daemon_harness.write_capture(kernels=10)
    pipeline_harness.run_until_settled()
    pipeline_harness.write_checkpoint()
    assert len(get_page_inodes(daemon_harness).items() - before.items()) == len(before) / (RUNS + 1) > 0
    for run in daemon_harness.root.iterdir():
        shutil.rmtree(run)
    for _ in range(2):
        pipeline_harness.run_until_settled()
        pipeline_harness.run_round(after_seconds=pipeline_harness.settings.forget_after)
        daemon_harness.write_capture(kernels=10)
        pipeline_harness.run_until_settled()
        pipeline_harness.write_checkpoint()
    assert not get_page_inodes(daemon_harness)
    pipeline_harness.simulate_crash()
    assert_totals(pipeline_harness.scrape_metrics(), daemon_harness.expected_results)


def test_damaged_page_is_restored_from_its_copy(daemon_harness, pipeline_harness):
    for copy in "ab":
        for path in daemon_harness.state.glob(f"pages/*.{copy}"):
            path.write_bytes(path.read_bytes()[::-1])
        pipeline_harness.simulate_crash()
        daemon_harness.write_capture(kernels=10)
        pipeline_harness.run_until_settled()
        pipeline_harness.write_checkpoint()
    metrics = pipeline_harness.scrape_metrics()
    assert_totals(metrics, daemon_harness.expected_results)
    assert not metrics.sum_samples("proftail_errors_total")


def test_the_previous_checkpoint_keeps_its_pages(daemon_harness, pipeline_harness):
    shutil.rmtree(daemon_harness.expected_results[0].paths[0])
    for _ in range(2):
        pipeline_harness.run_until_settled()
        pipeline_harness.run_round(after_seconds=pipeline_harness.settings.forget_after)
    pipeline_harness.write_checkpoint()
    (daemon_harness.state / "checkpoint").write_bytes(b"")
    pipeline_harness.simulate_crash()
    pipeline_harness.run_until_settled()
    metrics = pipeline_harness.scrape_metrics()
    assert_totals(metrics, daemon_harness.expected_results)
    assert metrics.sum_samples("proftail_errors_total") == 1


def test_without_its_pages_a_checkpoint_is_damaged_and_nothing_counts_twice(daemon_harness, pipeline_harness):
    shutil.rmtree(daemon_harness.state / "pages")
    pipeline_harness.simulate_crash()
    pipeline_harness.run_until_settled()
    metrics = pipeline_harness.scrape_metrics()
    assert_totals(metrics, daemon_harness.expected_results)
    assert metrics.sum_by_label("reason", "proftail_errors_total") == {"checkpoint_damaged": 2}
