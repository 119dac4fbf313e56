"""Builds daemon snapshots for tests of the API, the page and `top`."""

import json
from dataclasses import dataclass, fields
from typing import get_args

from proftail.aggregation.live.snapshot.model import DeviceDetail, DrillDown, KernelDetail, Snapshot, Verdict
from proftail.exporters.http.api import ROUTES, ApiHandlers, DaemonInfo
from proftail.exporters.http.conversion import encode_response
from proftail.exporters.http.daemon_snapshot import DaemonSnapshot, RootStatus, RunStatus

NOW = 1_800_000_000.0


def _create_record(record_class, values):
    """Return a `record_class` with `values`. Other fields are None if optional, and otherwise 0."""
    defaults = {field.name: None if type(None) in get_args(field.type) else 0 for field in fields(record_class)}
    return record_class(**defaults | values)


def create_device(number, workload="w", **values):
    defaults = {"workload": workload, "device": str(number), "run": {"chip": "910B"}}
    defaults |= {"idle_cause_seconds": {}}
    return _create_record(DeviceDetail, defaults | {"last_kernel_timestamp": NOW} | values)


def create_kernel(name, device=0, seconds=1.0, calls=10, workload="w", **values):
    defaults = {"id": name, "kernel": name, "workload": workload, "device": str(device)}
    defaults |= {"op_type": "Op", "task_type": "AI_CORE", "trend": [], "avg_seconds": seconds / calls}
    defaults |= {"calls": calls, "seconds": seconds, "window_calls": calls, "window_seconds": seconds}
    defaults |= {"raw_names": ()}
    return _create_record(KernelDetail, defaults | values)


def create_run(kernels=0, problem=""):
    return RunStatus("/data/PROF_1", "msprof", "w", "reading", 100, 0, kernels, NOW, problem, None)


@dataclass
class _FakeDeviceSnapshot:
    device: DeviceDetail
    all_kernels: list
    collectives = ()

    @property
    def identity(self):
        return self.device.workload, self.device.device

    def get_summary(self):
        return self.device

    def list_kernels(self):
        return [detail for detail in self.all_kernels if (detail.workload, detail.device) == self.identity]

    def list_verdicts(self):
        """Return a verdict per slow kernel, without attributing any to a slow device."""
        defaults = {"against": "baseline", "evidence": "same_shapes", "owner": {}, "changes": []}
        return [
            _create_record(
                Verdict,
                {name: getattr(detail, name) for name in ("workload", "device", "kernel")}
                | {"kernel_id": detail.id, "ratio": detail.slowdown_ratio, "windows": detail.slow_windows}
                | defaults,
            )
            for detail in self.list_kernels()
            if detail.slow_windows
        ]

    def get_history(self):
        return []

    def get_kernel_drill_down(self, kernel_id):
        matches = [detail for detail in self.list_kernels() if detail.id == kernel_id]
        return DrillDown(matches[0], [], 0, [], [], False, []) if matches else None


def create_json_api(devices=(), kernels=(), runs=(), root_problem=""):
    snapshot = Snapshot(
        NOW, 300.0, (), [_FakeDeviceSnapshot(device_detail, list(kernels)) for device_detail in devices], (), ()
    )
    daemon_snapshot = DaemonSnapshot(NOW, (), snapshot, [RootStatus("/data", root_problem)], runs, len(runs), ())
    return JsonApi(daemon_snapshot)


class JsonApi:
    """Has a method per route, which takes the query and returns the decoded JSON body for `daemon_snapshot`."""

    def __init__(self, daemon_snapshot):
        self._handlers = ApiHandlers(daemon_snapshot, DaemonInfo("1.0", "host", False))

    def __getattr__(self, route):
        return lambda query: json.loads(encode_response(ROUTES[f"/api/v1/{route}"](self._handlers, query)))
