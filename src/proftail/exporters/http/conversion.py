"""Converts the daemon's internal records to the objects of the JSON API."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from proftail.aggregation.live.snapshot.model import (
    CounterDetail,
    DeviceDetail,
    HostCallDetail,
    SignatureDetail,
    WindowDetail,
)
from proftail.exporters.http import responses
from proftail.exporters.http.daemon_snapshot import RootStatus, RunStatus, WindowStatus


def convert_device(device: DeviceDetail, is_stale: bool) -> responses.DeviceJson:
    return responses.DeviceJson(
        workload=device.workload,
        device=device.device,
        run=device.run,
        calls=device.calls,
        kernel_seconds=device.kernel_seconds,
        compute_seconds=device.compute_seconds,
        communication_seconds=device.communication_seconds,
        idle_seconds=device.idle_seconds,
        steps=device.steps,
        step_seconds=device.step_seconds,
        last_kernel_timestamp=device.last_kernel_timestamp,
        busy_ratio=device.busy_ratio,
        slowdown_ratio=device.slowdown_ratio,
        slow_windows=device.slow_windows,
        baseline_coverage_ratio=device.baseline_coverage_ratio,
        straggler_ratio=device.straggler_ratio,
        straggler_windows=device.straggler_windows,
        idle_cause_seconds=device.idle_cause_seconds,
        inferred_steps=device.inferred_steps,
        waiting_seconds=device.waiting_seconds,
        drift_ratio=device.drift_ratio,
        drift_windows=device.drift_windows,
        frequency_hertz=device.frequency_hertz,
        variant=device.variant,
        stale=is_stale,
    )


def convert_host_call(call: HostCallDetail) -> responses.HostCallJson:
    return responses.HostCallJson(
        workload=call.workload, level=call.level, api=call.api, calls=call.calls, seconds=call.seconds
    )


def convert_root(root: RootStatus) -> responses.RootJson:
    return responses.RootJson(path=root.path, problem=root.problem)


def convert_run(run: RunStatus) -> responses.RunJson:
    return responses.RunJson(
        path=run.path,
        source=run.source,
        workload=run.workload,
        state=run.state,
        read_bytes=run.read_bytes,
        backlog_bytes=run.backlog_bytes,
        kernels=run.kernels,
        changed=run.changed,
        problem=run.problem,
        account=run.account,
    )


def convert_profiling_windows(status: WindowStatus) -> responses.ProfilingWindowsJson:
    return responses.ProfilingWindowsJson(
        workload=status.workload,
        outcomes=status.outcomes,
        last_outcome=status.last_outcome,
        last_cause=status.last_cause,
        last_time=status.last_time,
        last_success_time=status.last_success_time,
        interval_seconds=status.interval_seconds,
        scheduled_time=status.scheduled_time,
        open_seconds=status.open_seconds,
        stall_seconds=status.stall_seconds,
        written_bytes=status.written_bytes,
    )


def convert_signature(signature: SignatureDetail) -> responses.SignatureJson:
    return responses.SignatureJson(
        signature=signature.signature,
        inputs=signature.inputs,
        outputs=signature.outputs,
        blocks=signature.blocks,
        calls=signature.calls,
        seconds=signature.seconds,
        typical_seconds=signature.typical_seconds,
        baseline_seconds=signature.baseline_seconds,
        slowdown_ratio=signature.slowdown_ratio,
        reference_seconds=signature.reference_seconds,
        drift_ratio=signature.drift_ratio,
    )


def convert_counter(counter: CounterDetail) -> responses.CounterJson:
    return responses.CounterJson(family=counter.family, core=counter.core, name=counter.name, value=counter.value)


def convert_history_point(window: WindowDetail) -> responses.HistoryPointJson:
    return responses.HistoryPointJson(
        timestamp=window.timestamp,
        avg_seconds=window.avg_seconds,
        slowdown_ratio=window.slowdown_ratio,
        drift_ratio=window.drift_ratio,
    )


def convert_advice(item: Mapping[str, Any]) -> responses.AdviceJson:
    return responses.AdviceJson(
        workload=item["workload"],
        kind=item["kind"],
        title=item["title"],
        text=item["text"],
        seconds=item["seconds"],
        share=item["share"],
    )


def encode_response(response: msgspec.Struct) -> bytes:
    """Return `response` as ASCII JSON. Unlike msgspec, `json` can escape the surrogates of a non-UTF-8 path."""
    builtins = msgspec.to_builtins(response, enc_hook=float)  # The hook converts NumPy's floats.
    return json.dumps(builtins, allow_nan=False).encode()
