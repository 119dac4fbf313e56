"""Optimisation advice. Each rule in `RULES` declares its input, and is skipped if that is unavailable."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

from proftail.aggregation.core.collectives.recorder import MIN_PAUSE_NS
from proftail.aggregation.core.config import AggregatorOptions
from proftail.aggregation.core.timeline import TimeBreakdown
from proftail.aggregation.offline.core_utilization import LONG_CALL_NS, KernelTotal
from proftail.aggregation.offline.devices import DeviceKey
from proftail.aggregation.offline.fusion import RepeatedSequence
from proftail.aggregation.offline.gaps import GapRow, SynchronizationStalls
from proftail.aggregation.offline.ranks.descriptions import CAUSE_TEXTS, format_reason, format_title
from proftail.aggregation.offline.ranks.diagnosis import Cause
from proftail.aggregation.offline.ranks.summary import RankAnalysis, build_rank_key

MIN_SHARE = 0.01
_MIN_CLOCK_RATIO = 0.95
_SMALL_KERNEL_NS = 200_000
_WEAK_EVIDENCE = ("no_shapes", "varying_work")

# Patterns for a sequence's op types, joined by spaces, and the operator that replaces it.
FUSED_OPERATORS = {
    r"(Pows?|Square) ReduceMean.* Rsqrt": "torch_npu.npu_rms_norm",
    r"Neg .*Concat": "torch_npu.npu_rotary_mul",
    r"(Swish|Silu|Sigmoid Mul) Mul": "torch_npu.npu_swiglu",
    r"Gelu\w* Mul": "torch_npu.npu_geglu",
    r"(Add|Muls?|MaskedFill) (Cast )?Softmax": "torch_npu.npu_fusion_attention",
    r"Add RmsNorm\b": "torch_npu.npu_add_rms_norm",
    r"Add LayerNorm(V\d)?\b": "torch_npu.npu_add_layer_norm",
    r"Sqrt .*Addcdiv": "torch_npu.optim.NpuFusedAdamW",
}


class Advice(NamedTuple):
    """One optimisation suggestion, with the measurement that supports it."""

    kind: str
    title: str
    evidence: str
    remedy: str
    time_ns: int  # The measured time over all devices, not an estimate of the saving.
    calls: int | None = None
    op_types: tuple[str, ...] = ()
    cause: Cause | None = None  # This and the next two fields describe waiting for ranks.
    ranks: tuple[int, ...] = ()
    step_share: float | None = None


class DeviceTotals(NamedTuple):
    """The totals of one device, which both `report` and the daemon keep."""

    key: DeviceKey
    split: TimeBreakdown
    kernel_ns: int
    waiting_ns: int  # The part of `kernel_ns` in kernels that wait for peers.
    step_count: int
    straggler_ratio: float | None
    straggler_evidence: str | None
    clock_ratio: float | None  # The measured core frequency divided by the rated one.


@dataclass(frozen=True, kw_only=True)
class AdviceInput:
    """The measurements that the rules read, costliest first. None means that the caller does not collect one."""

    devices: Sequence[DeviceTotals]
    kernels: Sequence[KernelTotal]
    collective_calls: int | None = None
    low_occupancy_kernels: Sequence[KernelTotal] | None = None  # Long calls on under half of the cores.
    repeats: Sequence[RepeatedSequence] | None = None
    stalls: SynchronizationStalls | None = None
    gaps: Sequence[GapRow] | None = None
    ranks: RankAnalysis | None = None
    omitted_collective_ns: int | None = None  # Idle time in graph replays where eager mode has a collective.

    @cached_property
    def split(self) -> TimeBreakdown:
        return reduce(TimeBreakdown.add_breakdown, (device.split for device in self.devices), TimeBreakdown())

    @cached_property
    def step_count(self) -> int:
        return sum(device.step_count for device in self.devices)

    @cached_property
    def kernel_ns(self) -> int:
        return sum(device.kernel_ns for device in self.devices)

    @property
    def total_ns(self) -> int:
        """The profiled time, or the kernel time if the source has no timestamps."""
        return self.split.profiled_ns or self.kernel_ns

    @cached_property
    def unexplained_devices(self) -> list[DeviceTotals]:
        """The devices whose kernel time no finding about waiting reports already."""
        findings = self.ranks.findings if self.ranks else []
        causes = (Cause.SLOW_KERNELS, Cause.KERNEL_TIME, Cause.MORE_WORK)
        keys = (build_rank_key(run) for finding in findings if finding.cause in causes for run in finding.runs)
        # A `DeviceKey` has no host unless that is needed to distinguish it.
        explained = {(*key[:5], host) for key in keys for host in (key.host, "")}

        def is_explained(key: DeviceKey) -> bool:
            rank = key.device if key.rank is None else key.rank
            return (key.namespace, key.job_id, key.workload, rank, key.device, key.host) in explained

        return [device for device in self.devices if not is_explained(device.key)]

    def sum_delays_ns(self, *causes: Cause) -> int:
        """Return the time that the late ranks themselves lose to `causes`."""
        findings = self.ranks.findings if self.ranks else []
        return sum(finding.delay_ns * len(finding.runs) for finding in findings if finding.cause in causes)

    def format_share(self, time_ns: int) -> str:
        return f"{time_ns / max(self.kernel_ns, 1):.0%} of kernel time"


class AdviceRule[Input](NamedTuple):
    get_input: Callable[[AdviceInput], Input | None]  # If it returns None, the rule is skipped.
    evaluate: Callable[[Input, AdviceInput], Iterable[Advice]]

    def evaluate_profile(self, profile: AdviceInput) -> Iterable[Advice]:
        rule_input = self.get_input(profile)
        return () if rule_input is None else self.evaluate(rule_input, profile)


def _check_launch_latency(split: TimeBreakdown, profile: AdviceInput) -> Iterator[Advice]:
    """Report host-bound idle time, less what the synchronization rule reports. Gaps refine the remedy."""
    evidence = "The device waited for tasks that were not launched yet."
    remedy = "launching more as a graph (torch.npu.graph, or torch.compile with torchair)"
    gaps = profile.gaps or ()
    compilation_ns = sum(gap.host_ns for gap in gaps if "Compile" in (gap.host_call or ""))
    pauses = [gap for gap in gaps if gap.host_ns > gap.gaps * MIN_PAUSE_NS]
    if 2 * compilation_ns > split.host_ns:
        evidence = "Most of the waiting was for operators that go through the compiler."
        remedy = "torch.npu.set_compile_mode(jit_compile=False), and a warm-up before profiling"
    elif 2 * sum(gap.host_ns for gap in pauses) > split.host_ns:
        evidence = f"Most of it is long pauses, above all before {pauses[0].following.kernel}."
        remedy = "a Python profiler on what runs there, such as data loading or garbage collection"
    time_ns = split.host_ns - sum(advice.time_ns for advice in _SYNCHRONIZATION_RULE.evaluate_profile(profile))
    time_ns -= profile.sum_delays_ns(Cause.LAUNCH_LATENCY, Cause.HOST_PAUSE)
    yield Advice("host_bound", "The host launches too slowly", evidence, remedy, time_ns)


def _check_synchronization(stalls: SynchronizationStalls, profile: AdviceInput) -> Iterator[Advice]:
    """Yield advice if host synchronizations leave the device idle more than twice per step."""
    # A job has to fetch its result, so up to two synchronizations per step are normal.
    if stalls.gaps > 2 * max(profile.step_count, 2 * len(profile.devices)):
        yield Advice(
            "synchronization",
            "The host synchronises too often",
            f"The device ran dry {stalls.gaps:,} times while the host waited for it.",
            "moving .item(), .cpu() and prints out of the loop, with ASCEND_LAUNCH_BLOCKING unset",
            stalls.host_ns,
            stalls.gaps,
        )


def _check_queueing(split: TimeBreakdown, profile: AdviceInput) -> Iterator[Advice]:
    """Yield advice on the idle time in which tasks had been launched but had not started."""
    yield Advice(
        "queued",
        "Launched tasks start late",
        "They waited for an event, a copy, another stream, the scheduler or the profiler.",
        "fewer, larger kernels where the table of gaps shows the longest waits",
        split.queued_ns,
    )


def _check_unexplained_idle_time(split: TimeBreakdown, profile: AdviceInput) -> Iterator[Advice]:
    """Yield advice on the idle time of unknown cause that no omitted collective or rank finding explains."""
    yield Advice(
        "idle",
        "The device idles for an unknown cause",
        "The input has no launch times for the tasks that end these gaps.",
        "the run's raw PROF_* directory or its database, if this is a CSV",
        split.idle_causes["unknown"] - (profile.omitted_collective_ns or 0) - profile.sum_delays_ns(Cause.IDLE),
    )


def _check_omitted_collectives(time_ns: int, profile: AdviceInput) -> Iterator[Advice]:
    """Yield advice on the `time_ns` of gaps in graph replays that are probably collectives missing from the export."""
    yield Advice(
        "graph_collectives",
        "Gaps inside graph replays are probably collectives",
        "The eager step has a collective between the same kernels, and the export has no row for it in a replay.",
        "the run's raw PROF_* directory, or a profile in eager mode, to measure them",
        time_ns,
    )


def _check_waiting(analysis: RankAnalysis, profile: AdviceInput) -> Iterator[Advice]:
    """Yield advice for each finding about what the ranks wait for."""
    for finding in analysis.findings:
        kind, _, remedy = CAUSE_TEXTS[finding.cause]
        yield Advice(
            kind,
            format_title(finding),
            format_reason(finding),
            remedy,
            finding.wait_ns,
            op_types=finding.kernels,
            cause=finding.cause,
            ranks=tuple(run.rank for run in finding.runs),
            step_share=finding.share,
        )


def _find_stragglers(devices: Sequence[DeviceTotals]) -> Iterator[tuple[DeviceTotals, int, int]]:
    """Yield each straggler, the nanoseconds that it costs itself and its peers, and the part spent in collectives."""
    for device in devices:
        if (ratio := device.straggler_ratio or 0) >= AggregatorOptions.straggler_ratio:
            excess_ns = round((device.kernel_ns - device.waiting_ns) * (1 - 1 / ratio))
            cost_ns, collective_ns = excess_ns, 0
            for peer in (peer for peer in devices if peer.key.job == device.key.job):
                delta_ns = peer.split.communication_ns - device.split.communication_ns
                cost_ns += min(max(delta_ns + peer.waiting_ns - device.waiting_ns, 0), excess_ns)
                collective_ns += min(max(delta_ns, 0), excess_ns)
            yield device, cost_ns, collective_ns


def _check_stragglers(devices: Sequence[DeviceTotals], profile: AdviceInput) -> Iterator[Advice]:
    """Yield advice for each device that is slower than its peers, unless a rank finding explains it."""
    unexplained_keys = {device.key for device in profile.unexplained_devices}
    stragglers_by_job = defaultdict(list)
    for device, cost_ns, _ in _find_stragglers(devices):
        if device.key in unexplained_keys:
            stragglers_by_job[device.key.job].append((device, cost_ns))
    for stragglers in stragglers_by_job.values():
        device, cost_ns = max(stragglers, key=lambda item: item[1])
        others = f", like {len(stragglers) - 1} more" * (len(stragglers) > 1)
        yield Advice(
            "straggler",
            f"{device.key.title} is slower than its peers{others}",
            f"The same kernels take {(device.straggler_ratio or 1) - 1:.0%} longer on it."
            + " It may only have had more work." * (device.straggler_evidence in _WEAK_EVIDENCE),
            "checking its clock, temperature and other users with npu-smi, or swapping it out",
            cost_ns,
        )


def _check_exposed_communication(devices: Sequence[DeviceTotals], profile: AdviceInput) -> Iterator[Advice]:
    """Yield advice on the communication time that no compute overlaps, excluding waits with a known cause."""
    if profile.ranks and profile.ranks.has_matches:
        excluded_ns = profile.ranks.exposed_wait_ns + profile.sum_delays_ns(Cause.LINK)
        evidence = "Only transfers ran in this time, which excludes waiting for the other ranks in the input."
    else:
        excluded_ns = sum(collective_ns for *_, collective_ns in _find_stragglers(devices))
        evidence = "Only collectives ran in this time, which includes waiting for other ranks."
    title = "Nothing overlaps the communication"
    remedy = "starting them asynchronously (async_op=True), with compute that does not need them"
    if profile.ranks and any(row.missing_ranks for row in profile.ranks.ranks):
        title = "Communication is exposed, or waits for missing ranks"
        remedy = "a report on all ranks first, because this time may be waiting for a missing one"
    yield Advice(
        "communication",
        title,
        evidence,
        remedy,
        profile.split.communication_ns - excluded_ns,
        profile.collective_calls,
    )


def _check_clocks(devices: Sequence[DeviceTotals], profile: AdviceInput) -> Iterator[Advice]:
    """Yield advice for each device whose cores ran below `_MIN_CLOCK_RATIO` of their rated frequency."""
    for device in devices:
        if device.clock_ratio and device.clock_ratio < _MIN_CLOCK_RATIO:
            yield Advice(
                "clock",
                f"{device.key.title} ran at a lowered clock",
                f"Its cores had {device.clock_ratio:.0%} of their rated frequency.",
                "checking its cooling and power limit with npu-smi",
                round(device.kernel_ns * (1 - device.clock_ratio)),
            )


def _check_fusions(repeats: Sequence[RepeatedSequence], profile: AdviceInput) -> Iterator[Advice]:
    """Yield advice for each repeated sequence that has a known fused operator, or is a frequent run of small
    kernels.
    """
    for op_types, calls, time_ns in repeats:
        operator = next((op for pattern, op in FUSED_OPERATORS.items() if re.search(pattern, " ".join(op_types))), "")
        is_small = time_ns <= calls * len(op_types) * _SMALL_KERNEL_NS
        if operator or (is_small and len(op_types) > 2 and calls >= 2 * profile.step_count):
            yield Advice(
                "fusion",
                f"{len(op_types)} kernels could be one",
                f"{', '.join(op_types)} ran {calls:,} times: {profile.format_share(time_ns)}.",
                operator or "torch.compile, or one Triton or Ascend C kernel for them",
                time_ns,
                calls,
                op_types,
            )


def _report_kernels(
    kind: str, title: str, remedy: str, kernels: Sequence[KernelTotal], profile: AdviceInput
) -> Iterator[Advice]:
    """Yield one item that covers all of `kernels`, unless there are none."""
    if not kernels:
        return
    op_types = tuple(dict.fromkeys(kernel.name.op_type for kernel in kernels))
    calls, time_ns = sum(kernel.calls for kernel in kernels), sum(kernel.time_ns for kernel in kernels)
    names = ", ".join(op_types[:3]) + f" and {len(op_types) - 3} more" * (len(op_types) > 3)
    evidence = f"{names} ran {'once' if calls == 1 else f'{calls:,} times'}: {profile.format_share(time_ns)}."
    yield Advice(kind, title, evidence, remedy, time_ns, calls, op_types)


def _build_data_movement_rule(op_type_pattern: str, title: str, remedy: str) -> AdviceRule[Sequence[KernelTotal]]:
    """Return a rule that reports the kernels whose op type matches `op_type_pattern`, with any version suffix."""
    pattern = re.compile(rf"({op_type_pattern})(D|V\d)*")
    return AdviceRule(
        lambda profile: [kernel for kernel in profile.kernels if pattern.fullmatch(kernel.name.op_type)],
        partial(_report_kernels, "data_movement", title, remedy),
    )


_SYNCHRONIZATION_RULE = AdviceRule(lambda profile: profile.stalls, _check_synchronization)

RULES: list[AdviceRule[Any]] = [
    AdviceRule(lambda profile: profile.split, _check_launch_latency),
    _SYNCHRONIZATION_RULE,
    AdviceRule(lambda profile: profile.split, _check_queueing),
    AdviceRule(lambda profile: profile.split, _check_unexplained_idle_time),
    AdviceRule(lambda profile: profile.omitted_collective_ns, _check_omitted_collectives),
    AdviceRule(lambda profile: profile.ranks, _check_waiting),
    AdviceRule(lambda profile: profile.devices, _check_stragglers),
    AdviceRule(lambda profile: profile.devices, _check_exposed_communication),
    AdviceRule(lambda profile: profile.unexplained_devices, _check_clocks),
    AdviceRule(lambda profile: profile.repeats, _check_fusions),
    _build_data_movement_rule(
        "Transpose|TransData",
        "Kernels only change the layout",
        "keeping tensors in the layout and format that the next operator takes",
    ),
    _build_data_movement_rule(
        "Cast",
        "Kernels only convert the dtype",
        "keeping one dtype from operator to operator, and converting weights once",
    ),
    _build_data_movement_rule(
        "TensorMove|ViewCopy|AsStrided|BroadcastTo|Tile|Concat|Split|(Strided)?Slice|Pack",
        "Kernels only copy",
        "views or writing in place, instead of slicing, repeating and joining tensors",
    ),
    AdviceRule(
        lambda profile: [kernel for kernel in profile.kernels if kernel.name.task_type == "AI_CPU"],
        partial(
            _report_kernels,
            "ai_cpu",
            "Kernels run on the AI CPU",
            "a dtype that the AI cores take, such as int32 for int64, or another operator",
        ),
    ),
    AdviceRule(
        lambda profile: profile.low_occupancy_kernels,
        partial(
            _report_kernels,
            "few_cores",
            f"Calls of over {LONG_CALL_NS // 1000} us use under half of the cores",
            "a tiling with more blocks, or larger batches",
        ),
    ),
]


def generate_advice(profile: AdviceInput) -> list[Advice]:
    """Return the items that reach `MIN_SHARE` of the total time, costliest first. Their times may overlap."""
    min_time_ns = max(profile.total_ns * MIN_SHARE, 1)
    items = (advice for rule in RULES for advice in rule.evaluate_profile(profile) if advice.time_ns >= min_time_ns)
    return sorted(items, key=lambda advice: -advice.time_ns)
