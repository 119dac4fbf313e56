"""The `ranks` and `groups` tables of `report`, and the findings of all windows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from proftail.aggregation.core import groupby, signatures
from proftail.aggregation.core.collectives import recorder
from proftail.aggregation.core.collectives.matching import Window, format_group_key, match_collectives
from proftail.aggregation.core.collectives.recorder import CollectiveRecorder, RankRun
from proftail.aggregation.core.config import RunOrigin
from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.core.run_analyzer import AnalyzedBatch, DeviceAnalysis
from proftail.aggregation.offline.ranks.diagnosis import Finding, WindowDiagnosis
from proftail.aggregation.offline.ranks.links import (
    Link,
    LinkTotals,
    RunLinks,
    add_transfers,
    find_slow_links,
    resolve_links,
)
from proftail.aggregation.offline.ranks.peers import UNKNOWN_STAGE
from proftail.parsers.batch import Batch
from proftail.parsers.transfers import Transport

MAX_SIGNATURES_PER_RUN = 2048  # The costliest are kept, at 40 bytes each.
_MAX_LISTED_RANGES = 8


class RankKey(NamedTuple):
    namespace: str
    job_id: str
    workload: str
    rank: int
    device: int
    host: str
    pod: str


@dataclass
class RankRow:
    """One rank's totals over all windows."""

    key: RankKey
    stage: int | None = None
    missing_ranks: Sequence[int] = ()  # Of the window that lacks the most ranks.
    communication_ns: int = 0
    wait_ns: int = 0
    caused_wait_ns: int = 0
    compute_ns: int = 0
    idle_ns: int = 0


class GroupRow(NamedTuple):
    """One communicator in one window."""

    key: RankKey  # Of its first member.
    window_index: int
    group: str
    name: str
    ranks: Sequence[int]  # As recorded, or else the ranks that ran its collectives.
    missing_ranks: list[int]
    calls: int
    wait_ns: int
    transfer_ns: int
    last_rank: int | None  # The rank that caused the most waiting.


class LinkRow(NamedTuple):
    """One rank's transfers to one destination over one transport, in all groups and windows."""

    key: RankKey  # Of the source.
    destination_rank: int | None
    transport: Transport
    totals: LinkTotals


@dataclass
class RankAnalysis:
    ranks: list[RankRow] = field(default_factory=list)
    groups: list[GroupRow] = field(default_factory=list)
    links: list[LinkRow] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # By descending `wait_ns`.
    warnings: list[str] = field(default_factory=list)
    exposed_wait_ns: int = 0  # Includes point-to-point operations without a known peer, which are mostly waiting.
    bubble_share: float = 0.0  # The largest of any window.
    has_matches: bool = False


class RankSummary:
    """Collects the collectives and kernel totals of each rank, for one run at a time."""

    def __init__(self) -> None:
        self._recorder = CollectiveRecorder()
        self._signatures: dict[RankRun, GroupedSums] = {}
        self._kernel_names: dict[int, str] = {}
        self._links: dict[RankRun, RunLinks] = {}
        self._device_links: dict[int, RunLinks] = {}  # Of the current run, by device id.

    def add_batch(self, batch: Batch, analyzed: AnalyzedBatch) -> None:
        self._recorder.add_batch(batch, analyzed)
        add_transfers(self._device_links.setdefault(batch.device.id, {}), batch)
        op_types = (name.op_type for name in analyzed.named.names)
        self._kernel_names.update(zip(analyzed.named.keys.tolist(), op_types, strict=True))

    def finish_run(
        self, origin: RunOrigin, analyses: Mapping[int, DeviceAnalysis], cells: Mapping[int, GroupedSums]
    ) -> None:
        """Complete the current run. `cells` has the signature cells of each device id."""
        for run in self._recorder.finish_run(origin, analyses):
            profile = signatures.build_profile(cells[run.device.id])
            table = {name: profile[name] for name in ("key", *signatures.CELL_COLUMNS)}
            self._signatures[run] = groupby.select_rows(table, np.argsort(-table["time"])[:MAX_SIGNATURES_PER_RUN])
            self._links[run] = self._device_links.pop(run.device.id)

    def merge_partial(self, partial: RankSummary) -> None:
        self._recorder.merge_partial(partial._recorder)
        self._signatures |= partial._signatures
        self._links |= partial._links
        self._kernel_names |= partial._kernel_names

    def analyze_ranks(self) -> RankAnalysis:
        """Match the recorded collectives, and return the rank, group and link rows, findings and warnings of all
        windows.
        """
        analysis = RankAnalysis()
        rows: dict[RankKey, RankRow] = {}
        findings: list[Finding] = []
        links: list[Link] = []
        for window_index, window in enumerate(match_collectives(self._recorder.runs)):
            diagnosis = WindowDiagnosis(window, [self._signatures[run] for run in window.runs], self._kernel_names)
            links += (window_links := list(resolve_links(window, self._links)))
            _add_rank_rows(rows, window, diagnosis.stages.tolist())
            analysis.groups += _build_group_rows(window, window_index)
            analysis.warnings += _list_warnings(window)
            analysis.exposed_wait_ns += int(window.compute_exposed_wait_ns().sum())
            analysis.has_matches |= window.has_matches
            if not any(run.exceeds_limit for run in window.runs):
                findings += diagnosis.list_findings(find_slow_links(window_links))
                analysis.bubble_share = max(analysis.bubble_share, diagnosis.bubble_share)
        analysis.ranks = [rows[key] for key in sorted(rows)]
        analysis.links = _build_link_rows(links)
        analysis.findings = _merge_findings(findings)
        analysis.warnings = list(dict.fromkeys(analysis.warnings))
        return analysis


def format_ranks(ranks: Sequence[int]) -> str:
    """Return ascending `ranks` as ranges, such as `0-3, 8`. Past `_MAX_LISTED_RANGES` it gives only their count."""
    ranges = np.split(np.array(ranks), np.flatnonzero(np.diff(ranks) != 1) + 1) if ranks else []
    texts = [f"{part[0]}-{part[-1]}" if len(part) > 1 else str(part[0]) for part in ranges[:_MAX_LISTED_RANGES]]
    omitted_count = sum(map(len, ranges[_MAX_LISTED_RANGES:]))
    return ", ".join(texts) + f" and {omitted_count:,} more" * bool(omitted_count)


def build_rank_key(run: RankRun) -> RankKey:
    labels = dict(run.origin.labels)
    namespace, job_id, pod = (labels.get(name, "") for name in ("namespace", "job_id", "pod"))
    return RankKey(namespace, job_id, run.origin.workload, run.rank, run.device.id, run.host, pod)


def _add_rank_rows(rows: dict[RankKey, RankRow], window: Window, stages: Sequence[int]) -> None:
    """Add the times of each run of `window` to its rank's entry in `rows`. `stages` has each run's pipeline stage."""
    waits_ns, caused_waits_ns = (window.sum_by_run(name).tolist() for name in ("wait_ns", "caused_wait_ns"))
    is_pipeline = any(stages)
    for run, stage, wait_ns, caused_wait_ns in zip(window.runs, stages, waits_ns, caused_waits_ns, strict=True):
        key = build_rank_key(run)
        row = rows.setdefault(key, RankRow(key))
        row.stage = stage if is_pipeline and stage != UNKNOWN_STAGE else row.stage
        row.missing_ranks = max(row.missing_ranks, window.missing_ranks, key=len)
        row.communication_ns += run.communication_ns
        row.wait_ns += wait_ns
        row.caused_wait_ns += caused_wait_ns
        row.compute_ns += run.split.compute_ns
        row.idle_ns += run.split.idle_ns


def _build_group_rows(window: Window, window_index: int) -> Iterator[GroupRow]:
    """Yield a row for each identified communication group of `window`, by descending wait time."""
    for group in sorted(window.groups, key=lambda group: (-group.wait_ns.sum(), group.communicator.key)):
        if key := group.communicator.key:
            present_ranks = [window.runs[index].rank for index in group.run_indexes]
            yield GroupRow(
                key=build_rank_key(window.runs[group.run_indexes[0]]),
                window_index=window_index,
                group=format_group_key(key),
                name=group.communicator.name,
                ranks=group.communicator.ranks or present_ranks,
                missing_ranks=sorted(set(group.communicator.ranks).difference(present_ranks)),
                calls=int(group.calls.max()),
                wait_ns=int(group.wait_ns.sum()),
                transfer_ns=int(group.transfer_ns.sum()),
                last_rank=present_ranks[group.caused_wait_ns.argmax()] if group.wait_ns.any() else None,
            )


def _build_link_rows(links: Sequence[Link]) -> list[LinkRow]:
    """Return the totals of `links`, summed and sorted by source rank, destination rank and transport."""
    totals: dict[tuple[RankKey, int | None, Transport], LinkTotals] = {}
    for link in links:
        key = build_rank_key(link.source), link.destination_rank, link.transport
        totals[key] = totals.get(key, LinkTotals()).add_totals(link.totals)
    rows = (LinkRow(*key, link_totals) for key, link_totals in totals.items())
    return sorted(rows, key=lambda row: (row.key, row.destination_rank is None, row.destination_rank, row.transport))


def _list_warnings(window: Window) -> Iterator[str]:
    """Yield warnings about missing ranks, inconsistent groups and runs that exceed the collective limits."""
    if window.missing_ranks and len(window.runs) > 1:
        yield (
            f"the input lacks rank{'s' * (len(window.missing_ranks) > 1)} {format_ranks(window.missing_ranks)}, "
            "so wait times are lower bounds, and the rank that arrives last may be absent"
        )
    for group in window.groups:
        if group.is_inconsistent:
            ranks = format_ranks([window.runs[index].rank for index in group.run_indexes])
            yield (
                f"group {format_group_key(group.communicator.key)} is not matched and counts as transfer: ranks "
                f"{ranks} have different operations or sizes under one sequence number, or repeat a number"
            )
    if ranks_over_limit := [run.rank for run in window.runs if run.exceeds_limit]:
        yield (
            f"the collectives of ranks {format_ranks(ranks_over_limit)} are not matched and count as transfer: the "
            f"limits are {recorder.MAX_COLLECTIVES_PER_DEVICE:,} per device and run, and {recorder.MAX_COLLECTIVES:,} "
            "in total; select fewer with --step"
        )


def _merge_findings(findings: Sequence[Finding]) -> list[Finding]:
    """Combine the findings of different windows that have the same cause and ranks. The costliest describes them."""
    merged: dict[object, Finding] = {}
    for finding in sorted(findings, key=lambda finding: -finding.wait_ns):
        key = (finding.cause, *map(build_rank_key, finding.runs))
        if first := merged.get(key):
            finding = first._replace(
                wait_ns=first.wait_ns + finding.wait_ns, delay_ns=first.delay_ns + finding.delay_ns
            )
        merged[key] = finding
    return sorted(merged.values(), key=lambda finding: -finding.wait_ns)
