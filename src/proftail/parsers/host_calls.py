"""Parser output for the host's runtime API calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from proftail.parsers.batch import Ints

API_LEVEL_NAMES = {20000: "acl", 15000: "model", 10000: "node", 6000: "aicpu", 5500: "communication", 5000: "runtime"}
UNNAMED = "unknown"  # The API name of a call whose name is not in the run's dictionaries.

ApiKey = tuple[str, str]
"""The level name and the API name. Levels nest, so durations of different levels must not be summed."""


class CallIntervals(NamedTuple):
    """One row for each call, in no particular order."""

    apis: Sequence[ApiKey]
    api: Ints  # Index into `apis`.
    thread: Ints
    start_ns: Ints  # Unix time, by the host's clock.
    end_ns: Ints


class HostCalls(NamedTuple):
    """The API calls of one run's process. A total is emitted once its name resolves, possibly after its intervals."""

    sums: Mapping[ApiKey, tuple[int, int]]  # Increments of the call count and of nanoseconds.
    # Lazy, because the daemon needs only `sums`. Call it before the parser is used again.
    get_intervals: Callable[[], CallIntervals]
