"""The run metadata under which a latency was measured, and its differences from the current run's."""

import math
import shlex
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from proftail.aggregation.core.config import RunOrigin
from proftail.aggregation.core.names import sanitize_label
from proftail.aggregation.core.regression import DEVICE_KEY
from proftail.parsers.batch import Batch, CounterKey, Floats, Keys

RECORDED_LABELS = ("chip", "rank", "cann_version", "driver_version")  # All other labels identify the owner.
MAX_KERNELS = 256
_MAX_PATH_LENGTH = 1024
_FREQUENCY_TOLERANCE = 0.02
_COUNTER_TOLERANCE = 0.05
_LABEL_DISPLAY_NAMES = {"cann_version": "CANN", "driver_version": "driver"}


class MetadataChange(NamedTuple):
    """One property that differs between two runs, with both values as display text."""

    what: str
    before: str
    after: str


class RunMetadata(NamedTuple):
    """The metadata of one run on one device. An unknown field is empty or 0."""

    labels: Mapping[str, str] = {}  # The labels of npu_run_info.
    host: str = ""
    path: str = ""
    hertz: float = 0.0

    def merge_batch(self, origin: RunOrigin, batch: Batch) -> RunMetadata:
        """Return a copy updated from `origin` and `batch`. Some metadata is written only when the run stops."""
        info = batch.device
        rank = "" if info.rank is None else str(info.rank)
        recorded = (info.chip, rank, info.cann_version, info.driver_version)
        labels = dict(origin.labels) | dict(zip(RECORDED_LABELS, recorded, strict=True))
        return RunMetadata(
            {name: sanitize_label(value) or self.labels.get(name, "") for name, value in labels.items()},
            sanitize_label(info.hostname) or self.host,
            sanitize_label(origin.path, _MAX_PATH_LENGTH),
            batch.core_hertz or self.hertz,
        )

    @property
    def owner(self) -> dict[str, str]:
        return {name: value for name, value in self.labels.items() if name not in RECORDED_LABELS}

    def list_changes(self, current: RunMetadata, with_owner: bool = True) -> list[MetadataChange]:
        """Return the differences from `current` in the fields that both sides know."""
        pairs = {
            display_name: (self.labels.get(n), current.labels.get(n))
            for n, display_name in _LABEL_DISPLAY_NAMES.items()
        }
        if self.hertz and current.hertz and abs(current.hertz / self.hertz - 1) >= _FREQUENCY_TOLERANCE:
            pairs["core clock"] = f"{self.hertz / 1e6:.0f} MHz", f"{current.hertz / 1e6:.0f} MHz"
        if with_owner:
            pairs |= {name: (self.labels.get(name), value) for name, value in current.owner.items()}
            if (self.host, current.host) != pairs.get("pod"):
                pairs["host"] = self.host, current.host
        return [MetadataChange(field_name, a, b) for field_name, (a, b) in pairs.items() if a and b and a != b]

    def build_compare_command(self, current: RunMetadata) -> str:
        """Return the `proftail compare` command for this run and `current`, or "" unless they have distinct paths."""
        has_distinct_paths = self.path and current.path and self.path != current.path
        return shlex.join(["proftail", "compare", self.path, current.path]) if has_distinct_paths else ""


class KernelMetadata(NamedTuple):
    """The run, top signature and hardware counters of one kernel's baseline sample."""

    run_id: str
    signature: int = 0  # The key of its costliest signature.
    counters: Mapping[str, float] = {}  # By `CounterKey`, joined with slashes.

    def find_counter_change(self, current: Mapping[str, float]) -> list[MetadataChange]:
        """Return the most significant counter change in `current`, as a list of at most one.

        A pipe ratio that rose takes precedence: it is a cause, and the other ratios fall as a consequence.
        """
        changes = []
        for name in self.counters.keys() & current.keys():
            counter_key, before, after = CounterKey(*name.split("/")), self.counters[name], current[name]
            is_rate = counter_key.family == "bandwidth"
            delta = (after - before) / (max(before, after, 1) if is_rate else 1)
            if abs(delta) >= _COUNTER_TOLERANCE:
                field_name = " ".join(filter(None, (counter_key.core, counter_key.name, counter_key.family)))
                texts = (f"{v / 1e9:.3g} GB/s" if is_rate else f"{v:.0%}" for v in (before, after))
                change = MetadataChange(field_name.replace("_", " ").replace("cube cube", "cube"), *texts)
                changes.append((counter_key.family == "pipe" and delta > 0, abs(delta), change))
        return [max(changes)[2]] if changes else []


class Provenance(Struct, frozen=True):
    """Metadata by kernel. The `DEVICE_KEY` entry is the default for a kernel that has none."""

    kernels: Mapping[int, KernelMetadata] = field(name="kernels", default_factory=dict)
    runs: dict[str, RunMetadata] = field(name="runs", default_factory=dict)

    def get_metadata(self, kernel: int) -> tuple[RunMetadata, KernelMetadata]:
        kernel_metadata = self.kernels.get(kernel) or self.kernels.get(DEVICE_KEY) or KernelMetadata("")
        return self.runs.get(kernel_metadata.run_id, RunMetadata()), kernel_metadata

    def replace_kernels(self, kernels: Mapping[int, KernelMetadata], other: Provenance) -> Provenance:
        """Return a copy with `kernels` instead of its own. Their runs come from this provenance or `other`."""
        retained = dict(sorted(kernels.items())[:MAX_KERNELS])
        runs, used_run_ids = self.runs | other.runs, {kernel_metadata.run_id for kernel_metadata in retained.values()}
        return Provenance(retained, {run_id: runs[run_id] for run_id in sorted(used_run_ids & runs.keys())})

    def merge_sample(self, sample: Provenance, slow_kernels: set[int] | None) -> Provenance:
        """Return a copy updated with `sample`, except for `slow_kernels`.

        If `slow_kernels` is None (unknown), `sample` is used only if this provenance is empty.
        """
        if slow_kernels is None:
            return self if self.kernels else sample
        retained = {key: self.get_metadata(key)[1] for key in slow_kernels} if self.kernels else {}
        return self.replace_kernels({**sample.kernels, **retained}, sample)

    def update_run_metadata(self, run_id: str, metadata: RunMetadata) -> None:
        if run_id in self.runs:
            self.runs[run_id] = metadata


def get_kernel_counters(
    keys: Keys, counter_values: Mapping[CounterKey, Floats], kernels: list[int]
) -> dict[int, dict[str, float]]:
    """Return the finite counter values of `kernels`, given all `counter_values` by row of `keys`."""
    rows = np.flatnonzero(np.isin(keys, np.array(kernels, np.uint64)))
    columns = {"/".join(counter_key): values[rows].tolist() for counter_key, values in counter_values.items()}
    return {
        key: {name: values[row] for name, values in columns.items() if math.isfinite(values[row])}
        for row, key in enumerate(keys[rows].tolist())
    }
