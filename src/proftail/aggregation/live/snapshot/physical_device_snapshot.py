"""A snapshot of one physical device: its slowdowns, their causes, and the metadata that changed."""

from collections.abc import Iterator

import numpy as np

from proftail.aggregation.core import groupby
from proftail.aggregation.core.names import KernelName
from proftail.aggregation.core.regression import DEVICE_KEY, Evidence
from proftail.aggregation.live.attribution import attribute_slowdowns
from proftail.aggregation.live.baseline_estimator import MIN_LATENCY_SHIFT
from proftail.aggregation.live.device import DeviceState
from proftail.aggregation.live.peers import PeerComparison
from proftail.aggregation.live.physical_device import BASELINE, PEERS, REFERENCE, HostContext, PhysicalDevice
from proftail.aggregation.live.run_metadata import KernelMetadata, MetadataChange, RunMetadata, get_kernel_counters
from proftail.aggregation.live.snapshot.model import Verdict
from proftail.parsers.batch import Floats, Keys

_MAX_VERDICTS = 50  # Per physical device and comparison target.


class PhysicalDeviceSnapshot:
    """One physical device's statistics and verdicts. It refers only to data that is never mutated, so it is
    thread-safe.
    """

    def __init__(
        self,
        device: DeviceState,
        physical_device: PhysicalDevice,
        peer_comparison: PeerComparison,
        context: HostContext,
    ) -> None:
        self.statistics, self.metadata, self.variant = (
            physical_device.get_statistics(),
            physical_device.metadata,
            physical_device.identity.variant,
        )
        self.comparisons = {against: physical_device.get_comparison(against) for against in (BASELINE, REFERENCE)}
        self.ratios = {a: comparison.ratios for a, comparison in self.comparisons.items()} | {
            PEERS: peer_comparison.ratios
        }
        self.slowdowns = {
            against: physical_device.compute_slowdowns(against, table) for against, table in self.ratios.items()
        }
        self.busy_ns, self.hertz, self.history = (
            physical_device.window.get_busy_ns(),
            physical_device.hertz,
            physical_device.history,
        )
        self.position = physical_device.window.newest_slot, physical_device.last_ns
        self._descriptions = context.signature_cache.entries
        self.verdicts: list[Verdict] = []
        if any(self.slowdowns.values()):
            self.verdicts = list(self._generate_verdicts(device, physical_device, peer_comparison, context))

    def get_ratio_columns(self, against: str, keys: Keys) -> Floats:
        """Return two rows: the ratio and the consecutive slow windows of each of `keys`. NaN is unknown."""
        ratio = groupby.lookup_values(self.ratios[against], "reported_ratio", keys)
        columns: Floats = np.stack([ratio, ratio * 0])
        if slowdowns := self.slowdowns[against]:
            for row in np.flatnonzero(np.isin(keys, np.fromiter(slowdowns, np.uint64))).tolist():
                slowdown = slowdowns[int(keys[row])]
                columns[:, row] = slowdown.ratio, slowdown.windows
        return columns

    def get_slowdown_ratio(self, key: int) -> float:
        """Return the ratio of `key` to its baseline, or 0 if it was not evaluated."""
        return float(np.nan_to_num(self.get_ratio_columns(BASELINE, np.array([key], np.uint64))[0, 0]))

    def _generate_verdicts(
        self,
        device: DeviceState,
        physical_device: PhysicalDevice,
        peer_comparison: PeerComparison,
        context: HostContext,
    ) -> Iterator[Verdict]:
        """Yield up to `_MAX_VERDICTS` slowdowns for each of the baseline, the reference and the peers: the device
        first, then its kernels by lost time.
        """
        group, peer_slowdown = (
            context.baselines.get_group(physical_device.group_key),
            self.slowdowns[PEERS].get(DEVICE_KEY),
        )
        names = {DEVICE_KEY: KernelName("", "", "")} | device.kernels.names
        for against, slowdowns in self.slowdowns.items():
            provenance = (
                group.reference_provenance
                if against == REFERENCE
                else group.get_healthy_provenance(device.get_estimator_key(physical_device))
            )
            attributed = slowdowns
            if against != PEERS:
                hertz = max((provenance.get_metadata(key)[0].hertz for key in slowdowns), default=0)
                frequency_ratio = hertz / self.metadata.hertz if self.metadata.hertz else 0
                attributed = attribute_slowdowns(slowdowns, self.ratios[against], peer_slowdown, frequency_ratio)
            # A straggler that has not slowed down is compared with its fastest peer, not with an earlier run.
            by_peers = against == PEERS and self.get_slowdown_ratio(DEVICE_KEY) <= 1 + MIN_LATENCY_SHIFT
            named = [(key, slowdown) for key, slowdown in attributed.items() if key in names]
            named.sort(key=lambda item: (bool(item[0]), -item[1].lost_ratio))
            for key, slowdown in named[:_MAX_VERDICTS]:
                expected, kernel_metadata = (
                    (peer_comparison.fastest_metadata, KernelMetadata("")) if by_peers else provenance.get_metadata(key)
                )
                yield Verdict(
                    device.workload,
                    device.device,
                    f"{key:014x}" if key else None,
                    *names[key],
                    against=against,
                    evidence=Evidence(slowdown.evidence).name.lower(),
                    ratio=round(slowdown.ratio, 4 if key else 6),
                    windows=slowdown.windows,
                    host=self.metadata.host,
                    owner=self.metadata.owner,
                    before_seconds=round(slowdown.call_ns / slowdown.ratio) / 1e9 or None,
                    after_seconds=round(slowdown.call_ns) / 1e9 or None,
                    lost_ratio=float(f"{slowdown.lost_ratio:.4g}"),
                    changes=self._list_changes(key, expected, kernel_metadata, not by_peers),
                    compare=expected.build_compare_command(self.metadata) or None,
                    last_kernel_timestamp=physical_device.last_ns / 1e9 or None,
                )

    def _list_changes(
        self, key: int, expected: RunMetadata, kernel_metadata: KernelMetadata, with_owner: bool
    ) -> list[MetadataChange]:
        """Return the changes in run metadata, signature and hardware counters of `key` since the `expected` run."""
        changes = expected.list_changes(self.metadata, with_owner)
        profile, old = self.statistics.profile, self._descriptions.get(kernel_metadata.signature)
        current_signatures = profile["key"][profile["kernel"] == key].tolist()
        if old and kernel_metadata.signature not in current_signatures:
            for new in filter(None, map(self._descriptions.get, current_signatures)):
                if (new.inputs, new.outputs) == (old.inputs, old.outputs):
                    changes += map(MetadataChange._make, old.list_differences(new))
                    break
        current_counters = get_kernel_counters(
            self.statistics.contents.counters["key"], self.statistics.counter_values, [key]
        )
        return changes + kernel_metadata.find_counter_change(current_counters.get(key, {}))


def get_max_ratio_columns(physical_devices: list[PhysicalDeviceSnapshot], against: str, keys: Keys) -> Floats:
    """Return the maximum ratio and slow-window count for each of `keys` over `physical_devices`."""
    maxima = np.full((2, len(keys)), np.nan)
    for physical_device in physical_devices:
        maxima = np.fmax(maxima, physical_device.get_ratio_columns(against, keys))
    return maxima
