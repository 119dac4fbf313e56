"""Publishes the costliest signatures of each workload, so that Prometheus can compare hosts."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct, field

from proftail.aggregation.core import groupby
from proftail.aggregation.core.metric_family import Labels
from proftail.aggregation.live.budget import INCUMBENT_BONUS
from proftail.aggregation.live.signature_cache import SignatureDescription
from proftail.aggregation.live.snapshot.device_snapshot import DeviceSnapshot
from proftail.aggregation.live.snapshot.physical_device_snapshot import PhysicalDeviceSnapshot
from proftail.parsers.roles import KernelRole

SIGNATURES_PER_WORKLOAD = 20
SIGNATURE_SERIES = 2


class TopSignatures(Struct):
    """Selects the signatures to publish. Those already published get a cost bonus, so the set does not flap."""

    published_keys: dict[tuple[str, str], list[int]] = field(
        name="shown", default_factory=dict
    )  # By workload and chip.

    def generate_samples(
        self, snapshots: Sequence[DeviceSnapshot], descriptions: Mapping[int, SignatureDescription], capacity: int
    ) -> Iterator[tuple[str, Labels, float]]:
        """Yield the metric name, labels and value of up to `capacity` series, and remember the selection."""
        groups: dict[tuple[str, str], list[PhysicalDeviceSnapshot]] = defaultdict(list)
        for snapshot in snapshots:
            for physical_device in snapshot.physical_devices:
                if physical_device.statistics.compute_ns:
                    groups[snapshot.identity[0], physical_device.metadata.labels.get("chip", "")].append(
                        physical_device
                    )
        limit = min(SIGNATURES_PER_WORKLOAD, capacity // SIGNATURE_SERIES // max(len(groups), 1))
        previous_keys, self.published_keys = self.published_keys, {}
        for group_key, physical_devices in groups.items():
            sums = groupby.merge_tables(
                {c: profile[c] for c in ("key", "calls", "time", "role")}
                | {"levels": profile["level"] * profile["calls"]}
                for profile in (physical_device.statistics.profile for physical_device in physical_devices)
            )
            sums = groupby.select_rows(sums, sums["role"] != KernelRole.WAITING)
            was_published = np.isin(sums["key"], np.array(previous_keys.get(group_key, ()), np.uint64))
            order = np.argsort(-sums["time"] * np.where(was_published, INCUMBENT_BONUS, 1), kind="stable")
            rows: dict[Labels, int] = {}
            for row in order[: 4 * limit].tolist():
                # Signatures that differ only in tensor formats share a label; the costliest is published.
                if (description := descriptions.get(int(sums["key"][row]))) and len(rows) < limit:
                    rows.setdefault((*group_key, description.kernel, description.label), row)
            self.published_keys[group_key] = sums["key"][list(rows.values())].tolist()
            variants = {physical_device.variant for physical_device in physical_devices if physical_device.variant} or {
                ""
            }
            total_ns = sum(physical_device.statistics.compute_ns for physical_device in physical_devices)
            for labels, row in sorted(rows.items()):
                typical_ns = math.exp(sums["levels"][row] / sums["calls"][row])
                yield "npu_signature_latency_seconds", labels, round(typical_ns * 100) / 1e11
                if len(variants) == 1 and sums["key"][row] & 1 and not sums["role"][row]:
                    share = round(int(sums["time"][row]) / total_ns, 6)
                    yield "npu_signature_time_ratio", (*labels, *variants), share
