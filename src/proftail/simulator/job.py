"""The settings of a simulated job and the faults injected into it."""

import math
from dataclasses import dataclass
from typing import Literal

from proftail.simulator.collectives import Expansion


@dataclass(frozen=True, kw_only=True)
class Fault:
    """Applies to the steps that start at or after `at` and before `until`, in seconds since the job's start."""

    at: float = 0.0
    until: float = math.inf


@dataclass(frozen=True)
class SlowKernel(Fault):
    """The kernel with this stable label takes `factor` times as long for the same work, so its pipe ratios fall."""

    kernel: str
    factor: float
    device: int | None = None  # None means every device.


@dataclass(frozen=True)
class SlowDevice(Fault):
    """Every kernel of `device` takes `factor` times as long. Other devices wait for it in their collectives."""

    device: int
    factor: float


@dataclass(frozen=True)
class ShapeShift(Fault):
    """Large shapes become the most frequent. Mean latency rises five-fold, but no signature is slower."""

    extent: float = 1.0  # The fraction of the shift to apply, from 0 to 1.


@dataclass(frozen=True)
class LongerContexts(Fault):
    """In a job with experts, attention does `factor` times the work on the same shapes. This is no regression."""

    factor: float


@dataclass(frozen=True)
class SlowHost(Fault):
    """The gaps between tasks, 10% of a fault-free job's time, grow by `factor`: a host-bound job."""

    factor: float


@dataclass(frozen=True)
class SlowNetwork(Fault):
    """Transfers, 10% of a fault-free job's time, take `factor` times as long: a network-bound job."""

    factor: float


@dataclass(frozen=True, kw_only=True)
class Job:
    """A transformer-like job on the 910B devices of one host.

    Jobs with equal `kernels`, `shapes`, `kernel_rate` and `experts` run the same model, with the same signatures and
    typical latencies. `seed` changes only the random values.

    Unless `tidy` is set, it has the irregularities of real jobs: streams overlap, task ids wrap, some tasks have no
    host record, some counter records are impossible, and the host's clock drifts by 30 ppm.
    """

    seed: int = 0
    devices: int = 1
    kernels: int = 300  # Distinct stable labels.
    shapes: int = 3  # Per kernel, so there are about `kernels * shapes` signatures.
    kernel_rate: float = 3000.0  # Per second and device, within a few percent. It sets the tensor sizes.
    collectives: bool = True
    expansion: Expansion = "host"  # Of collectives. With "aiv" or "aicpu", graphs include them.
    experts: bool = False  # Four more kernels: two wait for peers, and two vary with tensor values.
    tidy: bool = False
    faults: tuple[Fault, ...] = ()

    start: float = 1_780_000_000.0  # Unix time, rounded to the microsecond.
    hostname: str = "simulated"
    run_per_rank: bool = False  # One process and run per device, instead of one for all.
    level: Literal[0, 1] = 1
    counters: bool = True
    graph: bool = False  # Replay captured graphs, one for each of the first three shapes.
    older_graph_layout: bool = False
    expanded_ids: bool = True
    first_task_id: int | None = None  # None means 0 if tidy, otherwise just below the wrap.
    step_marks: Literal["", "framework", "mstx"] = ""  # In a raw capture.
    cann_version: str = ""  # From 9.1 it is recorded at the start, and before that after the stop.
    driver_version: int = 467992

    def __post_init__(self) -> None:
        if min(self.devices, self.kernels, self.shapes) < 1 or self.kernel_rate <= 0:
            raise ValueError(
                f"devices, kernels, shapes and kernel_rate must be positive, got {self.devices}, {self.kernels}, "
                f"{self.shapes} and {self.kernel_rate}"
            )
        if self.step_marks == "framework" and not self.run_per_rank:
            raise ValueError("step_marks='framework' requires run_per_rank=True")

    @property
    def start_ns(self) -> int:
        return round(self.start * 1e6) * 1000
