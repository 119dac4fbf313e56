"""Counts each host call once, although a run may be read again and its database holds the same calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from proftail.parsers.host_calls import UNNAMED, ApiKey, HostCalls
from proftail.parsers.state import State

type Totals = dict[ApiKey, tuple[int, int]]  # Calls and nanoseconds.


@dataclass
class HostCallLedger:
    """The host call totals of one run. The field names are stored keys."""

    counted: Totals | None = field(default_factory=dict)  # By every pass over the run. None once discarded.
    read: Totals = field(default_factory=dict)  # By the current pass.

    @property
    def has_misnamed_calls(self) -> bool:
        """Whether an earlier pass counted calls as `UNNAMED` that the current pass has named."""
        return any(
            api[1] == UNNAMED and call_count > self.read.get(api, (0, 0))[0]
            for api, (call_count, _) in (self.counted or {}).items()
        )

    def remove_counted(self, calls: HostCalls, others: Sequence[HostCallLedger], is_first_pass: bool) -> HostCalls:
        """Return `calls` without those that an earlier pass or `others`, of the same session, have counted."""
        if self.counted is None or any(other.counted is None for other in others):
            return calls if self.counted is None and is_first_pass else calls._replace(sums={})
        new_totals: Totals = {}
        for api, total in calls.sums.items():
            call_count, time_ns = _add_total(self.read, api, total)
            for ledger in (self, *others):
                counted_calls, counted_ns = (ledger.counted or {}).get(api, (0, 0))
                call_count, time_ns = call_count - counted_calls, time_ns - counted_ns
            if call_count > 0:
                new_totals[api] = call_count, max(time_ns, 0)
                _add_total(self.counted, api, new_totals[api])
        return calls._replace(sums=new_totals)

    def start_pass(self) -> None:
        self.read = {}

    def discard_totals(self) -> None:
        """Free the totals of a run that is complete. No later pass or other form of it then adds host calls."""
        if self.counted:
            self.counted = None
        self.read = {}

    def save_state(self) -> State:
        counted = None if self.counted is None else dict(self.counted)
        return {"counted": counted, "read": dict(self.read)}


def _add_total(totals: Totals, api: ApiKey, total: tuple[int, int]) -> tuple[int, int]:
    """Add `total`, (calls, nanoseconds), to the entry of `api` in `totals`, and return the new sum."""
    call_count, time_ns = totals.get(api, (0, 0))
    totals[api] = call_count + total[0], time_ns + total[1]
    return totals[api]
