"""Measures how often step inference is right, is wrong or declines: `python -m benchmarks.step_trials`."""

import argparse
import random
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from proftail.aggregation.core.names import KernelNameNormalizer
from proftail.aggregation.core.run_analyzer import DeviceAnalyzer
from proftail.api.report_builder import report
from proftail.parsers.batch import END_OF_TIME, DeviceInfo, ExecutionKind, Op
from proftail.parsers.plain_batch import create_plain_batch
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job

Names = list[str]
NORM = ["Cast", "Pows", "ReduceMean", "Add", "Rsqrt", "Mul"]
HEAD, TAIL = ["Embedding", "Range", "Cos", "Sin"], [*NORM, "MatMul", "ArgMax"]


def build_layer(attention: str = "FlashAttentionScore", experts: int = 1) -> Names:
    block = ["Index", "MatMul", "Swish", "Mul", "MatMul"] * experts
    return [*NORM, "MatMul", "Transpose", attention, "MatMul", "Add", *NORM, *block, "Add"]


def create_forward_model(rng: random.Random) -> Callable[[], Names]:
    layers = rng.randint(4, 32)
    return lambda: [*HEAD, *build_layer() * layers, *TAIL]


def create_serving_model(rng: random.Random) -> Callable[[], Names]:
    """Return a step generator in which some steps are prefills, and the sampling kernels vary."""
    layers = rng.randint(8, 32)

    def build_step() -> Names:
        attention = "PromptFlashAttention" if rng.random() < 0.1 else "PagedAttention"
        extra = rng.choices(["TopK", "Sort", "Fill", "Scatter"], k=rng.randint(0, 6))
        return ["GatherV2", "Range", *build_layer(attention) * layers, *extra, *TAIL]

    return build_step


def create_expert_loop_model(rng: random.Random) -> Callable[[], Names]:
    """Return a step generator in which each layer loops over a random number of experts."""
    layers = rng.randint(4, 12)
    return lambda: [*HEAD, *chain(*(build_layer(experts=rng.randint(12, 16)) for _ in range(layers))), *TAIL]


def create_grouped_layers_model(rng: random.Random) -> Callable[[], Names]:
    """Return a step generator in which every fifth layer differs."""
    groups = rng.randint(3, 8)
    return lambda: [*HEAD, *[*build_layer() * 4, "Triu", *build_layer()] * groups, *TAIL]


def create_accumulation_model(rng: random.Random) -> Callable[[], Names]:
    layers, batches = rng.randint(4, 8), rng.randint(2, 6)
    backward = [f"{name}Grad" for name in reversed(build_layer())] * layers
    micro = [*HEAD, *build_layer() * layers, "Loss", *backward]
    return lambda: [*micro * batches, "Norm", *["ApplyAdamW"] * layers, "ZerosLike"]


def create_loop_model(rng: random.Random) -> Callable[[], Names]:
    body = rng.choice([["MatMul"], ["Fill", "MatMul"], NORM, build_layer(), build_layer(experts=16)])
    return lambda: body * 40


def classify_inference(inferred: list[int | None], expected: list[int]) -> str:
    """Return "right", "wrong" or "declined" from the kernel counts of the `inferred` and `expected` steps."""
    if not inferred:
        return "declined"
    is_within_tolerance = expected and all(
        calls and min(expected) * 0.95 <= calls <= max(expected) * 1.05 for calls in inferred
    )
    return "right" if is_within_tolerance and len(inferred) <= len(expected) else "wrong"


def run_sequence_trial(
    model: Callable[[random.Random], Callable[[], Names]], steps: int, is_truncated: bool, seed: int
) -> Iterator[str]:
    rng = random.Random(seed)
    step = model(rng)
    step_sequences = [step() for _ in range(steps)]
    names = list(chain(*step_sequences))
    pauses = [rng.randint(1, 30) + 200 * (n == 0) for step_item in step_sequences for n in range(len(step_item))]
    first, last = (rng.randrange(len(step_sequences[n]) * 9 // 20) * is_truncated * min(steps, 2) for n in (0, -1))
    ops, op = np.unique(names[first : len(names) - last], return_inverse=True)
    start = 10**18 + np.cumsum(np.array(pauses[first : len(names) - last]) * 1000 + 10_000)
    kernels = [Op(ExecutionKind.KERNEL, name) for name in ops.tolist()]
    batch = create_plain_batch(DeviceInfo(0), kernels, op, start, np.full(len(op), 10_000), END_OF_TIME)
    analyzer = DeviceAnalyzer()
    analyzer.add_batch(batch, KernelNameNormalizer().normalize_batch(batch))
    analyzer.finish_run()
    expected = [] if model is create_loop_model else list(map(len, step_sequences))
    yield classify_inference([step_item.kernel_calls for step_item in analyzer.steps], expected)


def run_capture_trial(seed: int, **options: object) -> Iterator[str]:
    """Yield one outcome for each of the job's two ranks. The capture ends in mid-step."""
    rng = random.Random(seed)
    size = rng.choice([20, 60, 300])
    job = Job(seed=seed, devices=2, run_per_rank=True, kernels=size, tidy=False, **options)
    with tempfile.TemporaryDirectory() as directory:
        truth = write_capture(Path(directory), job, kernels=rng.randint(5000, 20_000))
        steps = report(directory).steps
    kernels = truth.get_executions()
    for device in range(job.devices):
        inferred = [step_row.step.kernel_calls for step_row in steps if step_row.key.device == device]
        expected = np.bincount(kernels["step"][kernels["device"] == device])[:-1].tolist()
        yield classify_inference(inferred, expected + expected[-1:])


SCENARIOS: dict[str, Callable[[int], Iterator[str]]] = {
    "Untidy job": run_capture_trial,
    "Untidy MoE job in graphs": partial(run_capture_trial, graph=True, experts=True, expansion="aicpu"),
    "Two whole steps": partial(run_sequence_trial, create_forward_model, 2, False),
    "Window that begins and ends in mid-step": partial(run_sequence_trial, create_forward_model, 6, True),
    "Serving, with steps that differ": partial(run_sequence_trial, create_serving_model, 30, True),
    "Layers that loop over experts": partial(run_sequence_trial, create_expert_loop_model, 6, True),
    "Layers in groups of five": partial(run_sequence_trial, create_grouped_layers_model, 6, True),
    "Gradient accumulation": partial(run_sequence_trial, create_accumulation_model, 6, True),
    "One step of those four kinds, whole or cut": lambda seed: run_sequence_trial(
        (create_forward_model, create_expert_loop_model, create_grouped_layers_model, create_accumulation_model)[
            seed % 4
        ],
        1,
        seed % 8 > 3,
        seed,
    ),
    "A loop of one kernel or one layer": partial(run_sequence_trial, create_loop_model, 5, False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    trials = parser.parse_args().trials
    print("| Scenario | Right | Wrong | Declined |\n| --- | ---: | ---: | ---: |")
    for name, trial in SCENARIOS.items():
        outcome_counts = Counter(chain(*map(trial, range(trials))))
        print(
            f"| {name} | {outcome_counts['right']} | {outcome_counts['wrong']} | {outcome_counts['declined']} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
