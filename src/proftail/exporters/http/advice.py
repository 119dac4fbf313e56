"""Applies the advice rules of `report` to the daemon's running totals."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from proftail.aggregation.core.names import KernelName
from proftail.aggregation.core.timeline import TimeBreakdown
from proftail.aggregation.live.device_labels import SEPARATOR
from proftail.aggregation.live.snapshot.model import DeviceDetail, KernelDetail, Verdict
from proftail.aggregation.offline.advice import AdviceInput, DeviceTotals, generate_advice
from proftail.aggregation.offline.core_utilization import KernelTotal
from proftail.aggregation.offline.devices import DeviceKey

_RATED_MHZ_PATTERN = re.compile(r"(\d+)MHz")


def build_advice_items(
    devices: Sequence[DeviceDetail], kernels: Sequence[KernelDetail], verdicts: Sequence[Verdict]
) -> list[dict[str, Any]]:
    """Return advice items by descending time, with stragglers first because totals understate a recent one.

    The daemon stores no kernel order, gaps or block counts, so the rules that need them are skipped.
    """
    straggler_verdicts = {(v.workload, v.device): v for v in verdicts if v.against == "peers"}
    advice_items: list[dict[str, Any]] = []
    for workload in dict.fromkeys(device.workload for device in devices):
        totals = (
            KernelTotal(
                KernelName(kernel.kernel, kernel.op_type, kernel.task_type),
                kernel.calls,
                _convert_to_ns(kernel.seconds),
            )
            for kernel in kernels
            if kernel.workload == workload
        )
        profile = AdviceInput(
            devices=[
                _build_device_totals(device, straggler_verdicts) for device in devices if device.workload == workload
            ],
            kernels=sorted(totals, key=lambda total: -total.time_ns),
        )
        advice_items += [
            {
                "workload": workload,
                "kind": item.kind,
                "title": item.title,
                "text": f"{item.evidence} Try {item.remedy}.",
                "seconds": item.time_ns / 1e9,
                "share": item.time_ns / profile.total_ns,
            }
            for item in generate_advice(profile)
        ]
    return sorted(advice_items, key=lambda item: (item["kind"] != "straggler", -item["seconds"]))


def _build_device_totals(device: DeviceDetail, straggler_verdicts: Mapping[tuple[str, str], Verdict]) -> DeviceTotals:
    """Convert `device` to the input of the advice rules, with times in nanoseconds and its straggler verdict, if
    any.
    """
    run, causes = device.run, device.idle_cause_seconds
    device_id, separator, _ = device.device.partition(SEPARATOR)
    key = DeviceKey(
        device.workload,
        run.get("job_id", ""),
        int(device_id) if device_id.isdecimal() else -1,
        int(run["rank"]) if run.get("rank", "").isdecimal() else None,
        run.get("chip", ""),
        namespace=run.get("namespace", ""),
        pod=(run.get("pod") or device.device) if separator else "",
    )
    component_seconds = (device.compute_seconds, device.communication_seconds, device.idle_seconds)
    split = TimeBreakdown(*map(_convert_to_ns, (*component_seconds, causes.get("host", 0), causes.get("queued", 0))))
    verdict = straggler_verdicts.get((device.workload, device.device))
    rated_match, frequency_hertz = _RATED_MHZ_PATTERN.search(device.variant or ""), device.frequency_hertz
    return DeviceTotals(
        key=key,
        split=split,
        kernel_ns=_convert_to_ns(device.kernel_seconds),
        step_count=device.steps,
        straggler_ratio=verdict.ratio if verdict else None,
        clock_ratio=frequency_hertz / (int(rated_match[1]) * 1e6) if rated_match and frequency_hertz else None,
        waiting_ns=_convert_to_ns(device.waiting_seconds),
        straggler_evidence=verdict.evidence if verdict else None,
    )


def _convert_to_ns(seconds: float) -> int:
    return round(seconds * 1e9)
