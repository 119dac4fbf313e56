"""A field type for a table that is stored in the form of `groupby.compress_table`."""

from proftail.aggregation.core import groupby
from proftail.aggregation.core.groupby import GroupedSums
from proftail.parsers.state import State, Stateful


class CompactTable(Stateful):
    def __init__(self, columns: GroupedSums | None = None) -> None:
        self.columns = columns or {}

    def save_state(self) -> State:
        return groupby.compress_table(self.columns)

    def restore_state(self, state: State) -> None:
        self.columns = groupby.decompress_table(state)
