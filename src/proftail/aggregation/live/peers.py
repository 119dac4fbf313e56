"""Selects the peers of a physical device on its host, and compares it with them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.live.device import DeviceState
from proftail.aggregation.live.physical_device import PEERS, PhysicalDevice
from proftail.aggregation.live.run_metadata import RunMetadata
from proftail.aggregation.live.stragglers import compare_with_peers, is_compatible_variant
from proftail.aggregation.live.window import SLOTS_PER_WINDOW


class PeerComparison(NamedTuple):
    """The result of comparing one physical device with its peers."""

    ratios: GroupedSums
    fastest_metadata: RunMetadata  # The run metadata of the fastest peer.


def find_peers(physical_device: PhysicalDevice, devices: Collection[DeviceState]) -> tuple[PhysicalDevice, ...]:
    """Return `physical_device` and the devices of its job whose windows overlap its window."""
    peers = []
    for device in devices:
        overlapping = [
            other
            for other in device.physical_devices
            if other.job_key == physical_device.job_key
            and is_compatible_variant(other.identity.variant, physical_device.identity.variant)
            and abs(other.window.newest_slot - physical_device.window.newest_slot) <= SLOTS_PER_WINDOW
        ]
        if physical_device in overlapping:  # A device is not a peer of its own predecessor or successor.
            peers += [
                candidate
                for candidate in overlapping
                if not (candidate.is_successor_of(physical_device) or physical_device.is_successor_of(candidate))
            ]
        else:
            peers += [
                candidate for candidate in overlapping if not any(c.is_successor_of(candidate) for c in overlapping)
            ]
    return tuple(peers)


def build_peer_comparisons(
    physical_devices: Sequence[PhysicalDevice], devices: Collection[DeviceState]
) -> dict[PhysicalDevice, PeerComparison]:
    """Return the comparison of each of `physical_devices` with its peers among `devices`."""
    by_peers = defaultdict(list)
    for physical_device in physical_devices:
        by_peers[find_peers(physical_device, devices)].append(physical_device)
    comparisons: dict[PhysicalDevice, PeerComparison] = {}
    for peers, members in by_peers.items():
        profiles = [peer.get_statistics().profile for peer in peers]
        tables = compare_with_peers(profiles, [peer.window.get_busy_ns()[1] for peer in peers])
        ratios = dict(zip(peers, tables, strict=True))
        fastest = min(peers, key=lambda peer: ratios[peer]["ratio"].min(initial=1_000_000))
        comparisons |= {
            physical_device: PeerComparison(ratios[physical_device], fastest.metadata) for physical_device in members
        }
    return comparisons


def record_stragglers(physical_device: PhysicalDevice, slot: int, devices: Collection[DeviceState]) -> None:
    """Record the peer slowdowns of a job before `physical_device` advances to `slot` and stops overlapping them."""
    peers = find_peers(physical_device, devices)
    skips_window = slot - physical_device.window.newest_slot > SLOTS_PER_WINDOW
    # When peers advance together, the first to enter a slot records the result for all.
    if len(peers) > 1 and (skips_window or all(peer.window.newest_slot < slot for peer in peers)):
        for peer, comparison in build_peer_comparisons(peers, devices).items():
            peer.slowdown_trackers[PEERS].recorded = peer.compute_slowdowns(PEERS, comparison.ratios)
