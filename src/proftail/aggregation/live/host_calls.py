"""The counters of the host's calls into the runtime, within their share of the series budget."""

from collections.abc import Mapping

from proftail.aggregation.core.names import OTHER, sanitize_label
from proftail.aggregation.live.series_table import BoundedSeriesTable
from proftail.parsers.host_calls import API_LEVEL_NAMES, ApiKey

_LEVELS = frozenset(API_LEVEL_NAMES.values())


class HostCallSeries(BoundedSeriesTable[int]):
    """Calls and nanoseconds by workload, level and API.

    Past `limit` series, the API label becomes `__other__`. Past 1.25 times `limit`, so does the workload.
    """

    def add_calls(self, workload: str, sums: Mapping[ApiKey, tuple[int, int]], limit: int, now: float) -> bool:
        """Count calls and nanoseconds by API, the costliest first. Return whether any overflowed."""
        has_overflowed = False
        for (raw_level, api), api_sums in sorted(sums.items(), key=lambda item: -item[1][1]):
            level = raw_level if raw_level in _LEVELS else OTHER
            labels = workload, level, sanitize_label(api)
            candidates = [
                (labels, len(self.rows) < limit),
                ((workload, level, OTHER), len(self.rows) < limit * 5 // 4),
                ((OTHER, level, OTHER), True),
            ]
            has_overflowed |= self.add_sums(candidates, api_sums, now) != labels
        return has_overflowed

    def expire_series(self, limit: int, cutoff: float, cutoff_when_full: float) -> None:
        """Remove the series last updated before `cutoff`, or before `cutoff_when_full` if `limit` is reached."""
        if len(self.rows) >= limit:
            cutoff = max(cutoff, cutoff_when_full)
        self.expire_rows(cutoff)
        max_rows = limit * 5 // 4 + len(_LEVELS) + 1  # Exceeded only after `max_series` was lowered.
        self.remove_rows(self.sort_series(1)[max_rows:])
