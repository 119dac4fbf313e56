"""Compares each device with the median of its peers, over the compute signatures that they share.

Kernels that wait for peers are excluded: the others wait for the slow device, so it has the shortest wait times.
"""

from collections.abc import Sequence

import numpy as np

from proftail.aggregation.core import groupby
from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.core.regression import DEVICE_KEY, Evidence, ProfileComparison, compare_profiles
from proftail.aggregation.core.signatures import MIN_SIGNATURE_CALLS, align_profiles, build_reference
from proftail.parsers.batch import Floats, Mask
from proftail.parsers.roles import KernelRole

# Peers run concurrently on similar data, so more spread is tolerated than against a baseline.
_MAX_SPREAD = 0.3
_MIN_SHARED_TIME = 0.2
_SYNC_TOLERANCE = 0.05  # The relative difference in call counts up to which devices count as synchronized.
EMPTY_RATIOS = groupby.create_empty_table("ratio", "reported_ratio", "evidence", "calls", "typical")


def is_compatible_variant(variant: str, other: str) -> bool:
    """Return whether two chip variants are compatible. An unknown variant matches any."""
    return variant == other or not variant or not other


def compare_with_peers(profiles: Sequence[GroupedSums], profiled_ns: Sequence[int]) -> list[GroupedSums]:
    """Return the `DEVICE_KEY` row of ratios for each of `profiles`, which are those of one job's devices.

    The table is empty for a device that spends under `_MIN_SHARED_TIME` of its time in signatures that a peer ran.
    """
    if len(profiles) < 2:
        return [EMPTY_RATIOS] * len(profiles)
    keys, calls, latency = align_profiles(list(profiles), MIN_SIGNATURE_CALLS)
    peer_counts = np.count_nonzero(calls, axis=0) - 1
    shared = peer_counts > 0
    keys, latency, peer_counts = keys[shared], latency[:, :, shared], peer_counts[shared]
    # Sorted once for all devices. Without the device itself, the k-th value is the k-th of all
    # if that lies below the device's own, and otherwise the next.
    ordered = np.sort(latency, axis=1)
    signature = np.arange(len(keys))
    middles = [
        (ordered[:, rank, signature], ordered[:, rank + 1, signature])
        for rank in ((peer_counts - 1) // 2, peer_counts // 2)
    ]
    counts = np.array([profile["calls"].sum() for profile in profiles])
    is_synchronized = _is_near_majority(counts) | _is_near_majority(counts / np.maximum(profiled_ns, 1))
    tables = []
    for device_index, observed in enumerate(profiles):
        device_latency = latency[:, device_index]
        lower, upper = (np.where(value < device_latency, value, following) for value, following in middles)
        reference = build_reference(keys, (lower + upper) / 2, ~np.isnan(device_latency[0]))
        comparison = compare_profiles(observed, reference, _MAX_SPREAD)
        tables.append(_compute_device_ratio(observed, comparison, bool(is_synchronized[device_index])))
    return tables


def _is_near_majority(values: Floats) -> Mask:
    """Return whether each of `values` is within `_SYNC_TOLERANCE` of more than half of the others."""
    match_counts = (np.abs(values[:, None] - values) <= _SYNC_TOLERANCE * values).sum(axis=0) - 1
    is_near: Mask = 2 * match_counts > len(values) - 1
    return is_near


def _compute_device_ratio(observed: GroupedSums, comparison: ProfileComparison, is_synchronized: bool) -> GroupedSums:
    """Return the `DEVICE_KEY` row of `comparison`, or no rows if it covers too little of `observed`."""
    compute_ns = observed["time"][observed["role"] != KernelRole.WAITING].sum()
    if observed["time"][comparison.rows].sum() < _MIN_SHARED_TIME * compute_ns:
        return EMPTY_RATIOS
    if is_synchronized:  # The ranks of one step have the same batch, but their experts get different tokens.
        has_same_work = observed["role"][comparison.rows] != KernelRole.EXPERT
        if comparison.evidence[has_same_work].any():
            comparison = comparison._replace(evidence=np.where(has_same_work, Evidence.SAME_STEP, comparison.evidence))
    ratios = comparison.aggregate_by_kernel(observed)
    return groupby.select_rows(ratios, ratios["key"] == DEVICE_KEY)
