"""Attributes the waiting in a window to its origin.

All ranks of a synchronous job have the same step time, so a rank's delay is the time by which it is blocked less than
its peers. Blocked time is summed over all groups: a rank that is late in one group because it waited in another has no
delay. The delay is then split into kernel speed, amount of work and idle time.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from proftail.aggregation.core.collectives.matching import GroupTotals, Window, format_group_key
from proftail.aggregation.core.collectives.recorder import RankRun
from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.offline.ranks import peers
from proftail.aggregation.offline.ranks.links import LinkSlowdown
from proftail.common.arrays import Floats, Ints, Mask, group_rows
from proftail.parsers.roles import KernelRole

MIN_DELAY_SHARE = 0.02  # Of the profiled time.
_MIN_SECONDARY_SHARE = 0.04  # Only the largest finding may be smaller.
_MIN_ALTERNATING_SHARE = 0.1
_SIMILAR_DELAY = 0.6  # Ranks with this fraction of the largest delay of a cause share its finding.
_MIN_TRANSFER_RATIO = 1.2
_MIN_LINK_SHARE = 0.25  # Of a group's delay, for a link to be named as its cause.
_MIN_COMPARED_SHARE = 0.2
_MAX_LISTED_KERNELS = 3
_SPEED, _WORK, _IDLE = range(3)  # Components of a delay. The fourth is a late start.


class Cause(StrEnum):
    SLOW_KERNELS = "slow_kernels"
    MORE_WORK = "more_work"
    LAUNCH_LATENCY = "launch_latency"
    HOST_PAUSE = "host_pause"
    LINK = "link"
    STAGE_IMBALANCE = "stage_imbalance"
    ALTERNATING = "alternating"
    # For the next three, the input shows where the time went but not why.
    KERNEL_TIME = "kernel_time"
    IDLE = "idle"
    LATE_START = "late_start"


class Finding(NamedTuple):
    """One cause of waiting in one window."""

    cause: Cause
    runs: list[RankRun]  # The origins, by rank.
    delay_ns: int  # For the whole window.
    wait_ns: int  # The part of the other runs' waiting that the delay explains.
    share: float  # The delay divided by the window's duration.
    step_delay_ns: float | None
    hosts: tuple[str, ...] = ()  # Set if `runs` are all the ranks of these hosts.
    ratio: float = 0.0  # The origin's kernel or transfer time over its peers'.
    kernels: tuple[str, ...] = ()  # Those with the largest excess time.
    subject: str = ""  # The stage or group, for the causes that have one.
    slow_links: tuple[LinkSlowdown, ...] = ()  # For `Cause.LINK`, if the input has transfers. The costliest is first.
    is_upper_bound: bool = False  # A pipeline's bubble can absorb a part of the delay.


class WindowDiagnosis:
    """Diagnoses `window`. `signatures` has the kernel totals of each run, and `kernel_names` is by name key."""

    def __init__(self, window: Window, signatures: Sequence[GroupedSums], kernel_names: Mapping[int, str]) -> None:
        self._window, self._signatures, self._kernel_names = window, signatures, kernel_names
        runs = window.runs
        self.stages = peers.assign_stages(window)
        self._peer_sets = peers.assign_peer_sets(window, self.stages)
        compute_ns, communication_ns, self._idle_ns, self._host_ns, _ = np.array([run.split for run in runs], float).T
        fused_ns = np.array([table["time"][table["role"] == KernelRole.WAITING].sum() for table in signatures], float)
        self._compute_ns: Floats = compute_ns - fused_ns
        self._blocked_ns: Floats = communication_ns + fused_ns
        self._waited_ns: Floats = window.compute_exposed_wait_ns() + fused_ns
        span_ns = float(np.median([run.split.profiled_ns for run in runs]))
        self._min_delay_ns = max(MIN_DELAY_SHARE * span_ns, 1)
        self._duration_ns = max(span_ns, float(np.median([run.step_ns for run in runs])), 1)
        step_count = sum(run.step_count for run in runs)
        self._step_ns = sum(run.step_ns for run in runs) / step_count if step_count else None
        self._speed = peers.compare_speeds(window, signatures)
        self._slowdown_ns = self._estimate_slowdown_ns()

    @property
    def bubble_share(self) -> float:
        """The share of the time that even the busiest rank of a pipeline waits, or 0 without a pipeline."""
        return float(self._waited_ns.min()) / self._duration_ns if self.stages.max() > 0 else 0.0

    def list_findings(self, slow_links: Sequence[LinkSlowdown] = ()) -> list[Finding]:
        """Return the finding with the largest share, then the others of at least `_MIN_SECONDARY_SHARE`, in descending
        order.
        """
        if len(self._window.runs) < 2:
            return []
        findings = [*self._find_late_ranks(), *self._find_slow_transfers(slow_links), *self._find_slow_stage()]
        # Several ranks with one fault also wait for each other, for about as long as their delay.
        explained_share = 2 * max((finding.share for finding in findings if len(finding.runs) > 1), default=0)
        findings += (finding for finding in self._find_alternation() if finding.share > explained_share)
        findings.sort(key=lambda finding: -finding.share)
        return findings[:1] + [finding for finding in findings[1:] if finding.share >= _MIN_SECONDARY_SHARE]

    def _compute_excess(self, values: Floats) -> Floats:
        return values - peers.compute_lower_medians(values, self._peer_sets)

    def _estimate_slowdown_ns(self) -> Floats:
        """Return the excess time on equal shapes, extrapolated to the kernels that cannot be compared."""
        measured_ns, expected_ns = self._speed
        excess_ns = measured_ns - expected_ns
        is_representative = measured_ns >= np.maximum(_MIN_COMPARED_SHARE * self._compute_ns, 1)
        extrapolated_ns = is_representative * excess_ns * self._compute_ns / np.maximum(measured_ns, 1)
        slowdown_ns: Floats = np.maximum(excess_ns, extrapolated_ns)
        return slowdown_ns

    def _compute_stage_idle_ns(self) -> Floats:
        """Return the idle time that a run's whole stage has in excess of the other stages, if they wait for it."""
        idle_ns = peers.compute_lower_medians(self._idle_ns, self._peer_sets)
        blocked_ns = peers.compute_lower_medians(self._blocked_ns, self._peer_sets)
        excess_ns = np.zeros(len(idle_ns))
        for stage, indexes in group_rows(self.stages):
            is_other = (self.stages != stage) & (self.stages != peers.UNKNOWN_STAGE)
            if stage != peers.UNKNOWN_STAGE and is_other.any():
                extra_idle_ns = idle_ns[indexes] - np.median(idle_ns[is_other])
                excess_ns[indexes] = np.minimum(extra_idle_ns, blocked_ns[is_other].max() - blocked_ns[indexes])
        return excess_ns * (excess_ns >= self._min_delay_ns)

    def _find_late_ranks(self) -> Iterator[Finding]:
        """Yield a finding for each cause that delays some ranks: slow kernels, more work, idle time or a late start."""
        stage_slowdown_ns = peers.compute_lower_medians(self._slowdown_ns, self._peer_sets).clip(0)
        stage_idle_ns = self._compute_stage_idle_ns()
        delay_ns = self._compute_excess(-self._blocked_ns) + stage_slowdown_ns + stage_idle_ns
        delay_ns = np.minimum(delay_ns, self._waited_ns.max())
        work_ns = self._compute_excess(self._compute_ns - self._slowdown_ns)
        idle_ns = self._compute_excess(self._idle_ns) + stage_idle_ns
        start_ns = delay_ns - self._slowdown_ns - work_ns - idle_ns
        # A pause before each step also delays the first task, so a late start counts only if it dominates.
        components_ns = np.array([self._slowdown_ns, work_ns, idle_ns, start_ns / 3])
        component = components_ns.argmax(axis=0)
        for component_index, indexes in group_rows(component):
            worst = int(indexes[delay_ns[indexes].argmax()])
            if delay_ns[worst] < self._min_delay_ns:
                continue
            origins = indexes[delay_ns[indexes] >= min(self._min_delay_ns, _SIMILAR_DELAY * delay_ns[worst])]
            if component_index == _WORK:  # A rank's extra tokens also give its expert-parallel peers some work.
                origins = indexes[delay_ns[indexes] >= _SIMILAR_DELAY * delay_ns[worst]]
            elif component_index == _IDLE:
                origins = self._extend_to_hosts(origins)
            finding = self._build_finding(Cause.LATE_START, origins, float(delay_ns[worst]))
            if component_index == _SPEED:
                ratio = self._speed.measured_ns[worst] / max(self._speed.expected_ns[worst], 1)
                finding = finding._replace(cause=Cause.SLOW_KERNELS, ratio=float(ratio))
            elif component_index == _WORK:
                finding = self._explain_work(finding, worst)
            elif component_index == _IDLE:
                finding = finding._replace(cause=self._classify_idle_time(worst, float(idle_ns[worst])))
            yield finding

    def _extend_to_hosts(self, origins: Ints) -> Ints:
        """Return `origins` with all ranks of each host that has several of them, if all its ranks idle too long."""
        hosts = np.array([run.host for run in self._window.runs])
        excess_ns = self._idle_ns - self._idle_ns.min()
        for host, count in Counter(hosts[origins].tolist()).items():
            indexes = np.flatnonzero(hosts == host)
            is_other = hosts != host
            if host and count > 1 and is_other.any() and excess_ns[indexes].min() > 2 * excess_ns[is_other].max():
                origins = np.union1d(origins, indexes)
        return origins

    def _explain_work(self, finding: Finding, index: int) -> Finding:
        """Return `finding` with the kernels that differ from the median peer of run `index`. Its cause is `MORE_WORK`
        if most of that run's kernel time has shapes, or else `KERNEL_TIME`.
        """
        is_peer = self._peer_sets == self._peer_sets[index]
        finding = self._add_kernels(finding, index, self._select_median_run(np.flatnonzero(is_peer)))
        table = self._signatures[index]
        has_shapes = 2 * table["time"][peers.has_shapes(table["key"])].sum() > table["time"].sum()
        if has_shapes:
            return finding._replace(cause=Cause.MORE_WORK, hosts=())
        return finding._replace(cause=Cause.KERNEL_TIME)

    def _classify_idle_time(self, index: int, excess_ns: float) -> Cause:
        """Return the cause of the `excess_ns` idle time of run `index`: a host pause, launch latency, or else plain
        idle time.
        """
        if 2 * (self._host_ns[index] - self._host_ns.min()) < excess_ns:
            return Cause.IDLE
        pause_ns = [run.host_pause_ns for run in self._window.runs]
        return Cause.HOST_PAUSE if 2 * (pause_ns[index] - min(pause_ns)) > excess_ns else Cause.LAUNCH_LATENCY

    def _find_slow_stage(self) -> Iterator[Finding]:
        """Compare the stages' work at the job's usual kernel speed. The delay is what an even split would save."""
        work_ns = self._compute_ns - self._slowdown_ns
        stages = {stage: rows for stage, rows in group_rows(self.stages) if stage != peers.UNKNOWN_STAGE}
        medians = {stage: self._select_median_run(rows) for stage, rows in stages.items()}
        marked_steps = {self._window.runs[index].marked_steps for index in medians.values()}
        if len(stages) < 2 or len(marked_steps) > 1:
            return
        lightest, *_, heaviest = sorted(stages, key=lambda stage: work_ns[medians[stage]])
        delay_ns = float(work_ns[medians[heaviest]] - work_ns[list(medians.values())].mean())
        if self._min_delay_ns <= delay_ns <= self._waited_ns.max():
            finding = self._build_finding(Cause.STAGE_IMBALANCE, stages[heaviest], delay_ns)
            wait_ns = min(delay_ns * len(work_ns), self._waited_ns.sum())
            finding = finding._replace(subject=str(heaviest), hosts=(), wait_ns=round(wait_ns))
            yield self._add_kernels(finding, medians[heaviest], medians[lightest])

    def _find_slow_transfers(self, slow_links: Sequence[LinkSlowdown]) -> Iterator[Finding]:
        """Yield the finding of `_find_slow_groups`, narrowed to the `slow_links` that explain its delay.

        A group that has no equivalent groups is judged by its links alone.
        """
        delays_ns = [
            min(item.excess_ns, self._exposed_transfer_ns.get((item.link.source, item.link.group), 0))
            for item in slow_links
        ]
        max_delay_ns = max(delays_ns, default=0)
        finding = next(self._find_slow_groups(), None)
        if finding is None and max_delay_ns >= self._min_delay_ns:
            finding = self._build_finding(Cause.LINK, np.arange(len(self._window.runs)), max_delay_ns)
            finding = finding._replace(wait_ns=max_delay_ns * len(finding.runs), is_upper_bound=True)
        if finding is None:
            return
        members, min_delay_ns = set(finding.runs), _MIN_LINK_SHARE * finding.delay_ns
        pairs = zip(slow_links, delays_ns, strict=True)
        if links := tuple(item for item, delay_ns in pairs if item.link.source in members and delay_ns >= min_delay_ns):
            sources = {item.link.source for item in links}
            finding = finding._replace(runs=[run for run in finding.runs if run in sources], hosts=(), slow_links=links)
        yield finding

    @cached_property
    def _exposed_transfer_ns(self) -> dict[tuple[RankRun, int], int]:
        return {
            (self._window.runs[index], group.communicator.key): time_ns
            for group in self._window.groups
            for index, time_ns in zip(group.run_indexes.tolist(), group.exposed_transfer_ns.tolist(), strict=True)
        }

    def _find_slow_groups(self) -> Iterator[Finding]:
        """Compare the transfer time of groups that move the same data between the same stages and as many hosts."""
        peer_groups: dict[object, list[GroupTotals]] = {}
        for group in self._window.groups:
            if group.transfer_ns.all():
                hosts = {self._window.runs[index].host for index in group.run_indexes}
                peer_sets = tuple(self._peer_sets[group.run_indexes].tolist())
                key = (group.communicator.name, peer_sets, len(hosts), group.calls.sum(), group.payload_bytes.sum())
                if group.communicator.name or group.payload_bytes.any():
                    peer_groups.setdefault(key, []).append(group)
        slow_groups = []
        for groups in peer_groups.values():
            transfer_ns = np.array([group.transfer_ns.mean() for group in groups])
            exposed_ns = np.array([group.exposed_transfer_ns.mean() for group in groups])
            reference = np.argsort(transfer_ns)[(len(groups) - 1) // 2]
            ratios, delays_ns = transfer_ns / transfer_ns[reference], exposed_ns - exposed_ns[reference]
            is_slow: Mask = (ratios >= _MIN_TRANSFER_RATIO) & (delays_ns >= self._min_delay_ns)
            slow_groups += [(float(delays_ns[i]), float(ratios[i]), groups[i]) for i in np.flatnonzero(is_slow)]
        if slow_groups:
            delay_ns, ratio, group = max(slow_groups, key=lambda item: item[0])
            origins = np.unique(np.concatenate([item[2].run_indexes for item in slow_groups]))
            subject = f"{group.communicator.name} {format_group_key(group.communicator.key)}".strip()
            finding = self._build_finding(Cause.LINK, origins, delay_ns)
            yield finding._replace(
                ratio=ratio, subject=subject, wait_ns=finding.wait_ns + round(delay_ns * len(origins))
            )

    def _find_alternation(self) -> Iterator[Finding]:
        """Report waiting within a stage that every rank has, which no single late rank can explain."""
        wait_ns = np.zeros(len(self.stages))
        for group in self._window.groups:
            if not group.is_point_to_point and np.ptp(self.stages[group.run_indexes]) == 0:
                wait_ns[group.run_indexes] += group.exposed_wait_ns
        delay_ns = float(np.minimum(wait_ns, self._waited_ns).min())
        if delay_ns >= _MIN_ALTERNATING_SHARE * self._duration_ns:
            yield self._build_finding(Cause.ALTERNATING, np.zeros(0, np.int64), delay_ns)

    def _select_median_run(self, indexes: Ints) -> int:
        work_ns = (self._compute_ns - self._slowdown_ns)[indexes]
        return int(indexes[np.argsort(work_ns, kind="stable")[(len(indexes) - 1) // 2]])

    def _add_kernels(self, finding: Finding, index: int, reference: int) -> Finding:
        """Return `finding` with the kernels and the compute ratio of run `index` against run `reference`."""
        excess = peers.list_excess_kernels(self._signatures[index], self._signatures[reference])
        names = [self._kernel_names[key] for key, time_ns in excess if 10 * time_ns >= excess[0][1]]
        ratio = float(self._compute_ns[index] / max(self._compute_ns[reference], 1))
        return finding._replace(kernels=tuple(dict.fromkeys(names))[:_MAX_LISTED_KERNELS], ratio=ratio)

    def _build_finding(self, cause: Cause, origins: Ints, delay_ns: float) -> Finding:
        """Return a finding that the runs at indexes `origins` are late by `delay_ns`, with the other ranks' resulting
        wait.
        """
        runs = [self._window.runs[index] for index in origins]
        other_hosts = {run.host for run in set(self._window.runs).difference(runs)}
        hosts = {run.host for run in runs}
        covers_hosts = all(hosts) and hosts.isdisjoint(other_hosts) and len(runs) > len(hosts)
        wait_ns = np.delete(np.minimum(self._waited_ns, delay_ns), origins).sum()
        share = delay_ns / self._duration_ns
        step_delay_ns = self._step_ns and share * self._step_ns
        host_names = tuple(sorted(hosts)) if covers_hosts else ()
        is_upper_bound = bool(self.stages.max() > 0) and cause is not Cause.STAGE_IMBALANCE
        return Finding(
            cause,
            runs,
            round(delay_ns),
            round(wait_ns),
            share,
            step_delay_ns,
            host_names,
            is_upper_bound=is_upper_bound,
        )
