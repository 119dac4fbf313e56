"""Real captures, written incrementally while the real daemon tails them."""

import csv
import random
from collections import Counter

import pytest

from tests.daemon.daemon_harness import CALLS, SECONDS, list_files
from tests.support.daemon import Metrics, run_proftail
from tests.support.requirements import require_shared_path

LONG_SETTLE_FLAGS = ("--settle-time", "3s")  # The test may stall while it writes.
# A published signature has a cost bonus, which makes the selection depend on the order of arrival.
NO_SIGNATURE_HYSTERESIS = (
    "from proftail.aggregation.live.snapshot import top_signatures; top_signatures.INCUMBENT_BONUS = 1"
)


def replay_files(paths, directory, target, daemon, seed):
    """Copy `paths` from `directory` to `target` in chunks of random size, interleaving the files at random."""
    rng = random.Random(seed)
    chunks = {}
    for path in paths:
        data = path.read_bytes()
        split_offsets = sorted(rng.randint(0, len(data)) for _ in range(2 + len(data) // 100_000))
        chunks[path] = [
            data[start:end] for start, end in zip([0, *split_offsets], [*split_offsets, len(data)], strict=True)
        ]
    write_order = [path for path in paths for _ in chunks[path]]
    rng.shuffle(write_order)
    for number, path in enumerate(write_order):
        copy = target / path.relative_to(directory)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("ab") as file:
            file.write(chunks[path].pop(0))
        if number % (len(write_order) // 12 + 1) == 0:
            status_time = daemon.get_json("/api/v1/status")["time"]
            daemon.wait_until(lambda status_time=status_time: daemon.get_json("/api/v1/status")["time"] > status_time)


def parse_npu_samples(metrics):
    lines = (line.rpartition(" ") for line in metrics.text.split("\n") if line.startswith("npu_"))
    return {series: float(value) for series, _, value in lines}


@pytest.mark.parametrize("collection", ["captures", "constructed", "exports", "samples"])
def test_serve_ends_with_the_metrics_of_report(daemon_harness, collection):
    directory = require_shared_path(collection)
    # Of two TTK files with the same case, the later one counts, so each file is a workload here.
    labels = ("--path-pattern", f"/{collection}/(?P<workload>ttk/.*|(?:(?:catlass|pypto)/)?[^/]+)")
    labels += ("--max-series", "60000")  # Past the limit, the order of arrival decides which series are kept.
    # These repeat runs of other directories, and `serve` gives a run the workload of the form that arrives first.
    duplicates = ("torch-level1-database", "torch-level2-communication")
    directories = sorted(path for path in directory.iterdir() if path.is_dir() and path.name not in duplicates)
    daemon = daemon_harness.start_daemon(*LONG_SETTLE_FLAGS, *labels, startup=NO_SIGNATURE_HYSTERESIS)
    replay_files(
        [path for run_directory in directories for path in list_files(run_directory)],
        directory.parent,
        daemon_harness.root,
        daemon,
        seed=collection,
    )
    # `report` reads the copies, because benchmark metrics include the path and modification time of their file.
    copies = [daemon_harness.root / collection / run_directory.name for run_directory in directories]
    report = run_proftail("report", *copies, "--format", "prometheus", *labels)
    expected = pytest.approx(parse_npu_samples(Metrics(report.stdout)), rel=1e-9, abs=0)
    assert len(expected.expected) > 100

    def describe_differences():
        actual_samples, expected_samples = parse_npu_samples(daemon.scrape_metrics()), expected.expected
        pairs = {
            key: (actual_samples.get(key), expected_samples.get(key))
            for key in sorted({*actual_samples, *expected_samples})
        }
        return "\n".join([f"{key} {pair}" for key, pair in pairs.items() if pair[0] != pytest.approx(pair[1])][:20])

    daemon.wait_until(lambda: parse_npu_samples(daemon.scrape_metrics()) == expected, explain=describe_differences)


def test_qwen_has_the_vendors_calls_and_time_before_the_run_ends(daemon_harness):
    capture = require_shared_path("captures/910b-torch-qwen")
    calls, seconds = Counter(), Counter()
    with (capture / "expected" / "op_summary.csv").open() as file:
        for row in csv.DictReader(file):
            calls[row["Name"]] += 1
            seconds[row["Name"]] += float(row["Duration(us)"]) / 1e6
    paths_without_end_info = [path for path in list_files(capture / "raw") if "end_info" not in path.name]

    daemon = daemon_harness.start_daemon(*LONG_SETTLE_FLAGS)
    replay_files(paths_without_end_info, capture, daemon_harness.root, daemon, seed=1)

    metrics = daemon.wait_for_total(CALLS, calls.total())
    assert metrics.sum_by_label("kernel", CALLS) == calls
    for kernel, actual_seconds in metrics.sum_by_label("kernel", SECONDS).items():
        # The vendor rounds each duration to a nanosecond.
        assert actual_seconds == pytest.approx(seconds[kernel], abs=calls[kernel] * 1e-9)
    assert metrics.sum_samples("proftail_runs", state="reading") == 1
