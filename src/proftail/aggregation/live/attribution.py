"""Attributes a slowdown either to a device or to its kernels.

The two are confounded: on a slow device every kernel is slow, and one costly slow kernel makes every device slow.
"""

from collections.abc import Mapping
from statistics import median

from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.core.regression import DEVICE_KEY
from proftail.aggregation.live.slow_windows import Slowdown

# The factor by which a kernel must be slower than a slow device's other kernels to be a separate cause. When a device
# slows down, the ratios of its rarely called kernels rise well before the others.
_OUTLIER_FACTOR = 1.25
_MIN_COMMON_KERNELS = 4
_MIN_THROTTLING_RATIO = 1.05
_FREQUENCY_MARGIN = 1.1


def attribute_slowdowns(
    slowdowns: Mapping[int, Slowdown], ratios: GroupedSums, peer_slowdown: Slowdown | None, frequency_ratio: float
) -> dict[int, Slowdown]:
    """Return those `slowdowns` of a physical device that no other explains.

    `frequency_ratio` is the earlier core frequency divided by the current one, or 0 if unknown.
    """
    kernels = {key: slowdown for key, slowdown in slowdowns.items() if key != DEVICE_KEY}
    device_slowdown = slowdowns.get(DEVICE_KEY)
    if common := _find_common_ratio(device_slowdown or peer_slowdown, kernels, ratios):
        # A slow device consumes a noisy kernel's tolerance, so a single slow window is no evidence.
        limit = common * _OUTLIER_FACTOR
        kernels = {k: s for k, s in kernels.items() if s.windows > 1 and s.ratio >= limit}
    if frequency_ratio >= _MIN_THROTTLING_RATIO:
        # Only core-bound kernels scale with the core frequency, and they may be few.
        limit = frequency_ratio * _FREQUENCY_MARGIN
        throttled = [slowdown for slowdown in kernels.values() if slowdown.ratio < limit]
        kernels = {key: slowdown for key, slowdown in kernels.items() if slowdown.ratio >= limit}
        device_slowdown, common = (
            device_slowdown or _build_device_slowdown(throttled, ratios),
            common or bool(throttled),
        )
    if not device_slowdown:
        return kernels
    explained = sum(
        slowdown.lost_ratio for slowdown in kernels.values() if slowdown.evidence <= device_slowdown.evidence
    )
    return {DEVICE_KEY: device_slowdown} | kernels if common or explained < device_slowdown.lost_ratio / 2 else kernels


def _find_common_ratio(device: Slowdown | None, kernels: Mapping[int, Slowdown], ratios: GroupedSums) -> float | None:
    """Return the slowdown ratio that is common to the device's kernels, or None.

    It is the median kernel's ratio if that explains half of the device's excess, or else the median of many slow
    kernels.
    """
    if not device:
        return None
    kernel_ratios = ratios["ratio"][ratios["key"] != DEVICE_KEY].tolist()
    if len(kernel_ratios) >= 3 and median(kernel_ratios) >= (1 + device.ratio) / 2:
        return float(median(kernel_ratios))
    slow_ratios = [slowdown.ratio for slowdown in kernels.values() if slowdown.evidence <= device.evidence]
    return median(slow_ratios) if len(slow_ratios) >= _MIN_COMMON_KERNELS else None


def _build_device_slowdown(kernels: list[Slowdown], ratios: GroupedSums) -> Slowdown | None:
    """Return the device's slowdown, with the window count of the one of `kernels` that has the best evidence."""
    if not kernels or ratios["key"][:1].tolist() != [DEVICE_KEY]:
        return None
    return min(kernels, key=lambda slowdown: (slowdown.evidence, -slowdown.lost_ratio))._replace(
        ratio=float(ratios["ratio"][0]),
        call_ns=float(ratios["typical"][0] / ratios["calls"][0]),
        lost_ratio=sum(slowdown.lost_ratio for slowdown in kernels),
    )
