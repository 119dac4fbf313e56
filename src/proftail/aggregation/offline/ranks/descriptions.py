"""The sentences that describe a `Finding`."""

from typing import NamedTuple

from proftail.aggregation.offline.ranks.diagnosis import Cause, Finding
from proftail.aggregation.offline.ranks.links import Link
from proftail.aggregation.offline.ranks.summary import format_ranks

_MAX_LISTED_HOSTS = 4


class CauseText(NamedTuple):
    kind: str  # Of the advice item.
    reason: str  # A format string with the fields `excess`, `kernels` and `subject`.
    remedy: str


CAUSE_TEXTS = {
    Cause.SLOW_KERNELS: CauseText(
        "late_rank",
        "Kernels with equal shapes take {excess:.0%} longer there.",
        "checking the clock, temperature and other users with npu-smi, or replacing the hardware",
    ),
    Cause.MORE_WORK: CauseText(
        "imbalance",
        "There is {excess:.0%} more work there, mostly in {kernels}.",
        "balancing tokens and sequence lengths across ranks, or the routing across experts",
    ),
    Cause.LAUNCH_LATENCY: CauseText(
        "late_rank",
        "The cause is host launch latency: the device idles between kernels.",
        "checking that host's CPU load, affinity and throttling",
    ),
    Cause.HOST_PAUSE: CauseText(
        "late_rank",
        "The cause is host launch latency: the device idles during long pauses of the host.",
        "a Python profiler on that rank, for data loading, logging or garbage collection",
    ),
    Cause.LINK: CauseText(
        "slow_link",
        "Transfers in group {subject} take {excess:.0%} longer than in equivalent groups.",
        "checking the links of these ranks with npu-smi and hccn_tool",
    ),
    Cause.STAGE_IMBALANCE: CauseText(
        "imbalance",
        "It has {excess:.0%} more compute than the lightest stage, mostly in {kernels}.",
        "moving layers from that stage to the others",
    ),
    Cause.ALTERNATING: CauseText(
        "imbalance",
        "No rank is always last: the late rank changes from one collective to the next.",
        "balancing each micro-batch's tokens across ranks, or the routing across experts",
    ),
    Cause.KERNEL_TIME: CauseText(
        "late_rank",
        "Kernels take {excess:.0%} longer there, mostly {kernels}. Without shapes, it is unknown whether they are "
        "slower or have more work.",
        "profiling at level 1, which records shapes",
    ),
    Cause.IDLE: CauseText(
        "late_rank",
        "The device idles longer than its peers, and the input does not show why.",
        "checking that rank's host and data loader; a raw capture or database has the launch times",
    ),
    Cause.LATE_START: CauseText(
        "late_rank",
        "Its first task starts later, so the cause precedes the profile and is unknown.",
        "profiling several steps, to tell a late data loader from a late start of the profiler",
    ),
}


def format_title(finding: Finding) -> str:
    if finding.cause is Cause.ALTERNATING:
        return "The ranks wait for each other"
    if len(finding.slow_links) == 1:
        return f"The job waits for the {_format_link(finding.slow_links[0].link)}"
    if finding.slow_links:
        return f"The job waits for {len(finding.slow_links):,} slow links from {_format_origins(finding)}"
    if finding.cause is Cause.LINK:
        return f"The job waits for a slow link among {_format_origins(finding)}"
    return f"The other ranks wait for {_format_origins(finding)}"


def format_reason(finding: Finding) -> str:
    """Return the evidence for `finding`: the bandwidth of its first slow link, or else the text of its cause."""
    if finding.slow_links:
        link, expected_bytes_per_second, _ = finding.slow_links[0]
        subject = "It" if len(finding.slow_links) == 1 else f"The {_format_link(link)}"
        return (
            f"{subject} moves {(link.totals.bytes_per_second or 0) / 1e9:.1f} GB/s, and comparable links move "
            f"{expected_bytes_per_second / 1e9:.1f} GB/s."
        )
    kernels = ", ".join(finding.kernels) or "small kernels"
    return CAUSE_TEXTS[finding.cause].reason.format(excess=finding.ratio - 1, kernels=kernels, subject=finding.subject)


def _format_link(link: Link) -> str:
    host = f" (on {link.source.host})" * bool(link.source.host)
    destination = "an unknown rank" if link.destination_rank is None else f"rank {link.destination_rank}"
    return f"{link.transport.name} link from rank {link.source.rank}{host} to {destination}"


def _format_origins(finding: Finding) -> str:
    """Return the ranks of `finding` as a phrase, with their pipeline stage, hosts or device."""
    first = finding.runs[0]
    noun = "device" if first.device.rank is None else "rank"
    ranks = f"{noun}{'s' * (len(finding.runs) > 1)} {format_ranks([run.rank for run in finding.runs])}"
    if finding.cause is Cause.STAGE_IMBALANCE:
        return f"pipeline stage {finding.subject} ({ranks})"
    if 0 < len(finding.hosts) <= _MAX_LISTED_HOSTS:
        return f"host{'s' * (len(finding.hosts) > 1)} {', '.join(finding.hosts)} ({ranks})"
    location = [f"device {first.device.id}"] * (len(finding.runs) == 1 and first.device.rank is not None)
    if first.host and all(run.host == first.host for run in finding.runs):
        location.append(f"on {first.host}")
    return ranks + f" ({' '.join(location)})" * bool(location)
