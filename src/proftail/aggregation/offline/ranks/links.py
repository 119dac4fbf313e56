"""The `links` table of `report`: each rank's transfers by destination and transport, and the links that are slow."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median_high
from typing import NamedTuple

import numpy as np

from proftail.aggregation.core.collectives.matching import Window
from proftail.aggregation.core.collectives.recorder import RankRun
from proftail.common.arrays import factorize_keys, sum_by_group
from proftail.parsers.batch import Batch
from proftail.parsers.columnar.hashing import hash_rows
from proftail.parsers.transfers import Transport

MIN_SLOWDOWN = 1.2
_MIN_TRANSFER_BYTES = 1_000_000  # The mean size below which a link's time measures latency instead of bandwidth.


class GroupLink(NamedTuple):
    """A link as one run records it: by the indexes of its ends in a group."""

    group: int
    local_index: int
    remote_index: int
    transport: int


class LinkTotals(NamedTuple):
    transfer_count: int = 0
    size_bytes: int = 0
    time_ns: int = 0

    @property
    def bytes_per_second(self) -> float | None:
        return 1e9 * self.size_bytes / self.time_ns if self.time_ns else None

    def add_totals(self, other: LinkTotals) -> LinkTotals:
        return LinkTotals(*map(sum, zip(self, other, strict=True)))


class Link(NamedTuple):
    """The transfers of one run to one destination, in one group."""

    source: RankRun
    destination_rank: int | None
    transport: Transport
    group: int
    group_name: str
    totals: LinkTotals


class LinkSlowdown(NamedTuple):
    link: Link
    expected_bytes_per_second: float  # The median of comparable links.
    excess_ns: int


type RunLinks = dict[GroupLink, LinkTotals]


def add_transfers(run_links: RunLinks, batch: Batch) -> None:
    """Add the transfers of `batch` to `run_links`."""
    if not (transfers := batch.transfers) or batch.collective_ids is None:
        return
    groups = batch.collective_ids[transfers.row, 0]
    keys = np.array([groups, transfers.local_index, transfers.remote_index, transfers.transport])
    first, indexes = factorize_keys(hash_rows(*keys))
    columns = (np.ones_like(groups), transfers.size_bytes, transfers.duration_ns)
    sums = np.array([sum_by_group(indexes, column, len(first)) for column in columns])
    for key, totals in zip(map(GroupLink._make, keys[:, first].T.tolist()), sums.T.tolist(), strict=True):
        run_links[key] = run_links.get(key, LinkTotals()).add_totals(LinkTotals(*totals))


def resolve_links(window: Window, links_by_run: Mapping[RankRun, RunLinks]) -> Iterator[Link]:
    """Yield the links of `window` that moved data, with global ranks instead of group indexes."""
    communicators = {key: item for run in window.runs for key, item in run.communicators.items() if item.ranks}
    observed_ranks: dict[int, dict[int, int]] = defaultdict(dict)  # By group and index.
    for run in window.runs:
        for key in links_by_run[run]:
            observed_ranks[key.group][key.local_index] = run.rank
    identity_groups = {group for group, ranks in observed_ranks.items() if [*ranks] == [*ranks.values()]}
    for run in window.runs:
        for key, totals in links_by_run[run].items():
            communicator, index = communicators.get(key.group), key.remote_index
            destination_rank: int | None
            if index == key.local_index:
                destination_rank = run.rank
            elif communicator and index < len(communicator.ranks):
                destination_rank = communicator.ranks[index]
            else:
                default_rank = index if key.group in identity_groups else None
                destination_rank = observed_ranks[key.group].get(index, default_rank)
            if totals.size_bytes:
                group_name = communicator.name if communicator else ""
                yield Link(run, destination_rank, Transport(key.transport), key.group, group_name, totals)


def find_slow_links(links: Iterable[Link]) -> Sequence[LinkSlowdown]:
    """Return the `links` that are slower than comparable ones, by descending excess time.

    Links are comparable if they have the same transport and group name, and mean transfer sizes of the same power of 4.
    """
    peer_sets = defaultdict(list)
    for link in links:
        mean_bytes = link.totals.size_bytes // link.totals.transfer_count
        if link.transport is not Transport.LOCAL and mean_bytes >= _MIN_TRANSFER_BYTES and link.totals.time_ns:
            peer_sets[link.transport, link.group_name, mean_bytes.bit_length() // 2].append(link)
    slow_links = []
    for peers in peer_sets.values():
        bytes_per_ns = median_high(link.totals.size_bytes / link.totals.time_ns for link in peers)
        for link in peers:
            expected_ns = link.totals.size_bytes / bytes_per_ns
            if link.totals.time_ns >= MIN_SLOWDOWN * expected_ns:
                slow_links.append(LinkSlowdown(link, 1e9 * bytes_per_ns, round(link.totals.time_ns - expected_ns)))
    return sorted(slow_links, key=lambda slow_link: -slow_link.excess_ns)
