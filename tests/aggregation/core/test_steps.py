import random
from collections import Counter
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest

from benchmarks import step_trials
from benchmarks.step_trials import HEAD, TAIL, build_layer
from proftail.aggregation.core import step_inference
from proftail.aggregation.core.names import KernelNameNormalizer
from proftail.aggregation.core.run_analyzer import DeviceAnalyzer, find_step_numbers
from proftail.parsers.batch import END_OF_TIME, DeviceInfo, ExecutionKind, Op
from proftail.parsers.plain_batch import create_plain_batch
from tests.aggregation.harness import EPOCH, AggregatorHarness, select_batch_rows

STEP = [*HEAD, *build_layer() * 4, *TAIL]
START = EPOCH * 10**9
KERNEL_PERIOD_NS = 1000  # Each kernel runs for 600 ns of this period.


def build_kernel_batch(names, first=0):
    ops, op = np.unique(names, return_inverse=True)
    start = START + KERNEL_PERIOD_NS * (first + np.arange(len(op)))
    ops = [Op(ExecutionKind.KERNEL, name) for name in ops.tolist()]
    return create_plain_batch(DeviceInfo(0), ops, op, start, np.full(len(op), 600), END_OF_TIME)


def build_marker_batch(*spans, first_number=7):
    start, end = START + KERNEL_PERIOD_NS * np.array(spans).T
    batch = create_plain_batch(DeviceInfo(0), [Op(ExecutionKind.STEP, "step")], 0 * start, start, end - start, 0)
    return replace(batch, step=first_number + np.arange(len(spans)))


def split_batch(batch, size):
    for first in range(0, len(batch.op), size):
        chunk = select_batch_rows(batch, slice(first, first + size))
        yield replace(chunk, horizon_ns=int(chunk.start_ns[-1]))


def analyze_batches(*batches, step_kernel=""):
    analyzer = DeviceAnalyzer(step_kernel)
    for batch in batches:
        analyzer.add_batch(batch, KernelNameNormalizer().normalize_batch(batch))
    analyzer.finish_run()
    return analyzer


def list_step_spans(analyzer):
    return [((s.start_ns - START) / KERNEL_PERIOD_NS, (s.end_ns - START) / KERNEL_PERIOD_NS) for s in analyzer.steps]


@pytest.fixture
def small_detection_buffers(monkeypatch):
    monkeypatch.setattr(step_inference, "FIRST_ATTEMPT_KERNELS", 400)
    monkeypatch.setattr(step_inference, "LAST_ATTEMPT_KERNELS", 1000)


@pytest.mark.parametrize("scenario", step_trials.SCENARIOS)
def test_no_simulated_job_gets_wrong_steps(scenario):
    trials = 1 if "Untidy" in scenario else 16
    outcome_counts = Counter(chain(*map(step_trials.SCENARIOS[scenario], range(trials))))
    expected_outcome = "declined" if scenario.startswith(("One step", "A loop")) else "right"
    assert not outcome_counts["wrong"]
    assert outcome_counts[expected_outcome] >= 0.9 * outcome_counts.total()


def test_last_step_ends_with_its_last_kernel_and_a_truncated_one_is_dropped():
    n = len(STEP)
    assert list_step_spans(analyze_batches(build_kernel_batch(STEP * 3))) == [(0, n), (n, 2 * n), (2 * n, 3 * n - 0.4)]
    assert list_step_spans(analyze_batches(build_kernel_batch((STEP * 3)[:-3]))) == [(0, n), (n, 2 * n)]


def test_steps_have_separate_time_breakdowns():
    first, _, last = analyze_batches(*split_batch(build_kernel_batch(STEP * 3), 50)).steps
    assert first.kernel_calls == last.kernel_calls == len(STEP)
    assert first.split == (600 * len(STEP), 0, 400 * len(STEP), 0, 0)
    assert last.split.idle_ns == first.split.idle_ns - 400


@pytest.mark.parametrize("size", [7, 333, 10_000])
def test_steps_are_independent_of_batching_and_restarts_when_the_model_changes(small_detection_buffers, size):
    other = ["aclnnEmbedding_GatherV2", *build_layer("PagedAttention") * 3, "TopK"]
    batch = build_kernel_batch(STEP[30:] + STEP * 8 + other * 40)
    unsplit_steps = analyze_batches(batch).steps
    assert {step.kernel_calls for step in unsplit_steps} == {len(STEP), len(other)}
    harness, generator = AggregatorHarness(), random.Random(size)
    for chunk in split_batch(batch, size):
        harness.add_batch(chunk)
        if generator.random() < size / 300:
            harness.restart_aggregator()
    harness.aggregator.end_run("run")
    assert (
        harness.get_value("npu_steps_total")
        == len(unsplit_steps)
        == harness.build_snapshot().list_devices()[0].inferred_steps
    )
    assert harness.get_value("npu_step_time_seconds_total") == sum(s.end_ns - s.start_ns for s in unsplit_steps) / 1e9


def test_run_without_steps_buffers_a_bounded_number_of_kernels(small_detection_buffers):
    harness, buffer_sizes = AggregatorHarness(), []
    for chunk in split_batch(build_kernel_batch(["Add"] * 10_000), 300):
        harness.add_batch(chunk)
        ((state, *_),) = harness.aggregator.save_state()["timelines"].values()
        buffer_sizes.append(len(state["finder"]["held"].get("start", ())))
    assert 400 < max(buffer_sizes) <= 1000
    assert harness.get_value("npu_steps_total") is None


def test_no_step_spans_lost_records(small_detection_buffers):
    n = len(STEP)
    later = replace(build_kernel_batch(STEP[9:] + STEP * 2, first=20 * n + 9), after_gap=True)
    starts = [
        start / n for start, _ in list_step_spans(analyze_batches(build_kernel_batch(STEP * 5 + STEP[:9]), later))
    ]
    assert starts == [0, 1, 2, 3, 4, 21, 22]


def test_late_markers_replace_inferred_steps(small_detection_buffers):
    n, harness = len(STEP), AggregatorHarness()
    batches = build_kernel_batch(STEP * 10), build_marker_batch(*((k * n, (k + 1) * n) for k in range(10)))
    detected_steps = analyze_batches(*batches).steps
    assert [(s.number, s.inferred, s.kernel_calls) for s in detected_steps] == [(7 + k, False, n) for k in range(10)]
    for batch in batches:
        harness.add_batch(batch)
    harness.aggregator.end_run("run")
    assert harness.get_value("npu_steps_total") == 10


def test_marked_time_outside_the_kernels_is_idle():
    (step,) = analyze_batches(build_marker_batch((-5, 15)), build_kernel_batch(["Add"] * 10)).steps
    assert step.split[:3] == (6000, 0, 14_000)


def test_the_user_can_name_the_first_kernel_of_a_step():
    batch = build_kernel_batch(["Add"] + ["Fill", "Add", "Add"] * 3)
    assert list_step_spans(analyze_batches(batch)) == []
    analyzer = analyze_batches(*split_batch(batch, 2), step_kernel="Fill")
    assert list_step_spans(analyzer) == [(1, 4), (4, 7), (7, 9.6)]
    assert find_step_numbers(analyzer.steps, batch.start_ns).tolist() == [-1, 1, 1, 1, 2, 2, 2, 3, 3, 3]
