"""Checks traces against `dump`, the simulator's ground truth and Chromium's trace engine."""

import io
import json
from collections import Counter, defaultdict
from decimal import Decimal

import pytest
from pytest import approx

from proftail import api
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.support import vendor_csv
from tests.support.browser import Browser
from tests.support.daemon import wait_until
from tests.support.one_shot import run_command
from tests.support.requirements import require_shared_path
from tests.support.vendor_csv import DURATION, NAME, START, RowGenerator

QWEN_CAPTURE = "captures/910b-torch-qwen/raw"
DUMPED_KINDS = ("kernel", "collective", "collective_part", "scheduler")
CLUSTER_JOB = Job(tidy=False, devices=2, run_per_rank=True, graph=True, expansion="aicpu", experts=True, kernels=40)


class ParsedTrace:
    """The result of `api.timeline` for `paths`, parsed with exact decimal times."""

    def __init__(self, *paths, **options):
        self.warnings = api.timeline(paths, out := io.StringIO(), **options)
        self.text = out.getvalue()
        document = json.loads(self.text, parse_float=Decimal)
        self.origin = Decimal(document["otherData"]["origin_unix_ns"]) / 1000
        self.events = document["traceEvents"]

    def get_slices(self, *categories):
        return [event for event in self.events if event["ph"] == "X" and event["cat"] in categories]

    def get_names(self, kind):
        return [event["args"]["name"] for event in self.events if event["name"] == f"{kind}_name"]

    def sum_microseconds(self, category):
        sums = Counter()
        for event in self.get_slices(category):
            sums[event["name"]] += float(event["dur"])
        return sums


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cluster")
    return directory, write_capture(directory, CLUSTER_JOB, kernels=1500)


def assert_slices_match_dump(path):
    trace, rows = ParsedTrace(path), run_command("dump", path).get_csv_rows()
    assert Counter((event["ts"] + trace.origin, event["dur"]) for event in trace.get_slices(*DUMPED_KINDS)) == Counter(
        (Decimal(row[START]), Decimal(row[DURATION])) for row in rows
    )
    return trace


@pytest.mark.parametrize(
    "capture", [QWEN_CAPTURE, "captures/910b-pypto-mix/raw", "constructed/910b-two-devices-hccl/raw"]
)
def test_every_row_of_dump_is_a_slice_to_the_nanosecond(capture):
    assert_slices_match_dump(require_shared_path(capture))


def test_ranks_share_one_clock_and_slices_never_partly_overlap(cluster):
    trace = assert_slices_match_dump(cluster[0])
    assert {"rank 0 device 0", "rank 1 device 1"} <= {n.split(" (")[0] for n in trace.get_names("process")}
    tracks = defaultdict(list)
    for event in trace.events:
        if event["ph"] == "X":
            assert event["ts"] >= 0
            tracks[event["pid"], event["tid"]].append((event["ts"], -event["ts"] - event["dur"]))
    for spans in tracks.values():
        ends = []
        for start, end in sorted(spans):
            ends = [other for other in ends if other > start]
            assert all(-end <= other for other in ends)
            ends.append(-end)


def test_a_real_run_has_its_steps_gaps_host_calls_and_arrows():
    trace = ParsedTrace(require_shared_path(QWEN_CAPTURE))
    steps = trace.get_slices("step")
    assert [step["name"] for step in steps] == [f"step {n} (inferred)" for n in (1, 2, 3)]
    assert [float(step["dur"]) for step in steps[:2]] == approx([25_505, 24_869], abs=1)
    idle = trace.sum_microseconds("idle")
    assert idle == approx({"idle: host": 20_193, "idle: queued": 9_876}, abs=3000)
    assert idle.total() == approx(20_193 + 9_876, abs=2)
    assert Counter(event["name"] for event in trace.get_slices("host_call"))["aclnnMul"] == 654
    starts = {event["id"]: event for event in trace.events if event["ph"] == "s"}
    ends = {event["id"]: event for event in trace.events if event["ph"] == "f"}
    assert starts.keys() == ends.keys()
    assert all(starts[number]["ts"] < end["ts"] for number, end in ends.items())
    assert {(event["tid"], event["ts"]) for event in ends.values()} == {
        (event["tid"], event["ts"]) for event in trace.get_slices("kernel")
    }


def test_trace_is_filtered_by_step_or_time_range():
    assert len(ParsedTrace(require_shared_path(QWEN_CAPTURE), step=2).get_slices("kernel")) == 1319
    all_slices = ParsedTrace(require_shared_path(QWEN_CAPTURE)).get_slices("kernel")
    middle = all_slices[2000]["ts"]
    filtered_trace = ParsedTrace(
        require_shared_path(QWEN_CAPTURE), since=float(middle) / 1e6, until=float(middle + 5000) / 1e6
    )
    assert filtered_trace.get_slices("kernel")[0]["ts"] == middle
    assert len(filtered_trace.get_slices("kernel")) == sum(
        middle <= event["ts"] < middle + 5000 for event in all_slices
    )
    assert (
        ParsedTrace(require_shared_path(QWEN_CAPTURE), since=1000).warnings[0] == "no execution lies in the chosen time"
    )
    with pytest.raises(api.UserError, match="from 1 to 3"):
        ParsedTrace(require_shared_path(QWEN_CAPTURE), step=range(4, 9))


def test_names_are_escaped_and_rows_without_start_times_are_rejected(tmp_path):
    name = 'a"},{\\<b>\x1b'
    trace = ParsedTrace(vendor_csv.write_rows(tmp_path / "a" / "op_summary.csv", RowGenerator()(name, 5, 2)))
    assert [event["name"] for event in trace.get_slices("kernel")] == ['a"},{\\<b>\\x1b'] * 2
    rows = [{NAME: "Add", "Task Type": "AI_CORE", "Task ID": 1, DURATION: 5}]
    with pytest.raises(api.UserError):
        ParsedTrace(vendor_csv.write_rows(tmp_path / "b" / "op_summary.csv", rows))


def test_the_command_writes_a_trace_that_chromium_reads(cluster, tmp_path):
    outcome = run_command("timeline", cluster[0], "-o", tmp_path / "trace.json")
    assert (outcome.status, outcome.out) == (0, "")
    script = f"""import("./models/trace/trace.js").then(async engine => {{
        const model = engine.TraceModel.Model.createWithAllHandlers();
        await model.parse(({(tmp_path / "trace.json").read_text()}).traceEvents);
        const parsed = model.parsedTrace(), data = parsed.data ?? parsed;
        const entries = engine.Handlers.Threads.threadsInTrace(data).flatMap(each => each.entries);
        const own = entries.filter(entry => {json.dumps(DUMPED_KINDS)}.includes(entry.cat));
        window.found = [own.length, own.reduce((sum, entry) => sum + entry.dur, 0)];
    }}).catch(error => window.found = String(error))"""
    with Browser(tmp_path / "profile") as browser:
        browser.open_url("devtools://devtools/bundled/inspector.html")
        wait_until(lambda: browser.evaluate_script("location.protocol + document.readyState") == "devtools:complete")
        browser.evaluate_script(script)
        totals = wait_until(lambda: browser.evaluate_script("window.found"))
    rows = run_command("dump", cluster[0]).get_csv_rows()
    assert totals == [len(rows), approx(sum(float(row[DURATION]) for row in rows))]
