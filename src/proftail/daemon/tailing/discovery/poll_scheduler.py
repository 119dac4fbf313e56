"""Polls any number of paths in round-robin order within a fixed CPU budget."""

import time
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator

MAX_CREDIT_SECONDS = 0.05
MAX_DEBT_SECONDS = 3.0  # The longest time by which one poll can delay the next.
MAX_ROUND_SECONDS = 0.2  # Wall time: on network storage a poll uses little CPU but is slow.


class PollScheduler:
    """Uses about `cpu_share` of a core, and yields a path at most once per `interval` seconds."""

    def __init__(self, cpu_share: float, interval: float, paths: Iterable[str] = ()) -> None:
        self._cpu_share = cpu_share
        self._interval = interval
        self._last_polled_at = OrderedDict.fromkeys(paths, 0.0)  # In polling order.
        self._credit_seconds = MAX_CREDIT_SECONDS
        self._now = 0.0
        self._expensive_paths: dict[str, tuple[float, float]] = {}  # CPU seconds and the next due time.

    @property
    def oldest_poll_time(self) -> float:
        return next(iter(self._last_polled_at.values()), self._now)

    def add_path(self, path: str) -> None:
        self._last_polled_at.setdefault(path, self._now)

    def iter_due_paths(self, now: float, active_paths: Collection[str]) -> Iterator[str]:
        """Yield the `active_paths` to poll at `now`. The caller's CPU time for each is charged to the budget."""
        earned_seconds = max(now - self._now, 0.0) * self._cpu_share
        self._credit_seconds = min(self._credit_seconds + earned_seconds, MAX_CREDIT_SECONDS)
        self._now = now
        if len(self._last_polled_at) > 2 * len(active_paths) + 64:
            self._last_polled_at = OrderedDict(item for item in self._last_polled_at.items() if item[0] in active_paths)
            self._expensive_paths = {
                path: entry for path, entry in self._expensive_paths.items() if path in active_paths
            }
        deadline = time.monotonic() + MAX_ROUND_SECONDS
        while self._last_polled_at and self._credit_seconds > 0 and time.monotonic() < deadline:
            path, polled_at = next(iter(self._last_polled_at.items()))
            if 0 <= now - polled_at < self._interval * 0.9:  # Timers are not exact.
                return
            del self._last_polled_at[path]
            if path not in active_paths:
                self._expensive_paths.pop(path, None)
                continue
            self._last_polled_at[path] = now
            if path not in self._expensive_paths or now >= self._expensive_paths[path][1]:
                start_cpu_time = time.thread_time()
                yield path
                self._charge_cpu_time(path, time.thread_time() - start_cpu_time)

    def _charge_cpu_time(self, path: str, cpu_seconds: float) -> None:
        """Charge `cpu_seconds` to the budget, capped so that one path cannot delay the others.

        A path that exceeds the cap repeatedly is polled less often.
        """
        max_charge = MAX_DEBT_SECONDS * self._cpu_share
        self._credit_seconds -= min(cpu_seconds, max_charge)
        previous_entry = self._expensive_paths.pop(path, None)
        if cpu_seconds > max_charge:
            total_cpu_seconds = cpu_seconds + sum(other_seconds for other_seconds, _ in self._expensive_paths.values())
            self._expensive_paths[path] = (
                cpu_seconds,
                self._now + (total_cpu_seconds / self._cpu_share if previous_entry else 0),
            )
