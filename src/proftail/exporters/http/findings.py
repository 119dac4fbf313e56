"""Builds the findings and the notice of the status response: what has slowed down, and why data is missing."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from proftail.aggregation.live.snapshot.model import KernelDetail, Verdict
from proftail.exporters.http.daemon_snapshot import DaemonSnapshot
from proftail.exporters.http.responses import ChangeJson, FindingJson, NoticeJson

IDLE_RUN_SECONDS = 600  # After this long without a write, a run's job has probably exited.
_COMPARISON_ORDER = ("peers", "baseline", "reference")
_KIND_ORDER = ("straggler", "device", "kernel")
_EVIDENCE_TEXTS = {
    "same_shapes": "on the same shapes",
    "same_step": "in the same steps",
    "no_shapes": "by name alone (shapes are not recorded, so larger batches look the same)",
    "varying_work": "where work depends on tensor values (so more load looks the same)",
}


def build_findings(verdicts: Sequence[Verdict]) -> list[FindingJson]:
    """Return one finding per cause: firm verdicts first, slowdowns before drift, and devices before kernels.

    A straggler is not also listed as slow, and nothing that is slow is also listed as drifted.
    """
    primary_verdicts: dict[tuple[object, ...], Verdict] = {}
    for verdict in sorted(verdicts, key=lambda v: (not v.is_firm, _COMPARISON_ORDER.index(v.against))):
        device_key = verdict.workload, verdict.device, verdict.host, *verdict.owner.values()
        primary_verdicts.setdefault((*device_key, verdict.kernel_id), verdict)
    groups: dict[tuple[object, ...], list[Verdict]] = defaultdict(list)
    for kernel_key, verdict in primary_verdicts.items():
        cause = verdict.workload, verdict.kernel_id, verdict.against, verdict.evidence
        job = verdict.owner.get("namespace"), verdict.owner.get("job_id")
        # A slowing kernel crosses the lower drift threshold first, on some device, so omit that drift.
        baseline_key = verdict.workload, verdict.kernel_id, "baseline", verdict.evidence, *job
        if not (verdict.against == "reference" and verdict.kernel_id and baseline_key in groups):
            groups[kernel_key if verdict.against == "peers" else (*cause, *job)].append(verdict)

    def get_sort_key(group: list[Verdict]) -> tuple[bool, bool, int, float]:
        """Order firm findings first, drift last among equals, then by kind and by descending lost time."""
        first_verdict, lost_ratio = group[0], sum(verdict.lost_ratio for verdict in group)
        return (
            not first_verdict.is_firm,
            first_verdict.against == "reference",
            _KIND_ORDER.index(_get_finding_kind(first_verdict)),
            -lost_ratio,
        )

    return [_build_finding(group) for group in sorted(groups.values(), key=get_sort_key)]


def merge_slowdown_ratios(kernels: Sequence[KernelDetail], ratio_field: str = "slowdown_ratio") -> float | None:
    """Return the actual over the expected time of one kernel on several devices, or None if none has a ratio.

    `ratio_field` names the `KernelDetail` field that gives each device's ratio.
    """
    measurements = [(k.window_seconds, getattr(k, ratio_field)) for k in kernels if getattr(k, ratio_field)]
    expected_seconds = sum(seconds / ratio for seconds, ratio in measurements)
    return sum(seconds for seconds, _ in measurements) / expected_seconds if expected_seconds else None


def _get_finding_kind(verdict: Verdict) -> str:
    return "straggler" if verdict.against == "peers" else "kernel" if verdict.kernel else "device"


def _build_finding(group: Sequence[Verdict]) -> FindingJson:
    """Return the finding for `group`, whose verdicts share one cause."""
    slowest = max(group, key=lambda verdict: verdict.ratio)
    kind, ratio = _get_finding_kind(slowest), median(verdict.ratio for verdict in group)
    devices = sorted({verdict.device for verdict in group}, key=lambda name: (len(name), name))
    device_text, evidence_text, against = _format_devices(devices), _EVIDENCE_TEXTS[slowest.evidence], slowest.against
    slowdown_text = f"{ratio - 1:.0%} slower than"
    if kind == "straggler":
        title = f"Device {slowest.device} is straggling"
        text = f"{slowdown_text} the job's other devices {evidence_text}"
    elif kind == "device":
        title = f"{'Drift' if against == 'reference' else 'Slowdown'} across {device_text}"
        text = f"kernels are {slowdown_text} their {against}s {evidence_text}"
    else:
        title, text = slowest.kernel, f"{slowdown_text} its {against} {evidence_text}, on {device_text}"
    return FindingJson(
        kind=kind,
        workload=slowest.workload,
        devices=devices,
        kernel_id=slowest.kernel_id,
        ratio=ratio,
        windows=max(verdict.windows for verdict in group),
        last_kernel_timestamp=slowest.last_kernel_timestamp,
        title=title,
        text=text + _format_owners(group),
        against=against,
        evidence=slowest.evidence,
        host=slowest.host,
        owner=slowest.owner,
        before_seconds=slowest.before_seconds,
        after_seconds=slowest.after_seconds,
        lost_ratio=slowest.lost_ratio,
        changes=[ChangeJson(what=what, before=before, after=after) for what, before, after in slowest.changes],
        compare=slowest.compare,
        explanation=_format_explanation(slowest),
        device=slowest.device,
    )


def _format_owners(group: Sequence[Verdict]) -> str:
    """Return a text suffix that names the pods of `group`, or else its hosts, or an empty string."""
    pods = sorted({verdict.owner["pod"] for verdict in group if verdict.owner.get("pod")})
    hosts = sorted({verdict.host for verdict in group if verdict.host})
    prefix, names = ("in pod", pods) if pods else ("recorded on", hosts)
    return f", {prefix} {', '.join(names)}" if names else ""


def _format_explanation(verdict: Verdict) -> str:
    """Return the sentences on the latency change of `verdict`, its cost per step, and what else changed."""
    duration_text = ""
    if verdict.before_seconds and verdict.after_seconds:
        before, after = (f"{s * 1e6:,.1f}" for s in (verdict.before_seconds, verdict.after_seconds))
        duration_text = f"A typical call takes {after} us instead of {before}, which costs "
        duration_text += f"{verdict.lost_ratio:.1%} of a step. "
    return f"{duration_text}Changed: {verdict.changed}."


def _format_devices(devices: Sequence[str]) -> str:
    if len(devices) > 2 and list(devices) == [str(number) for number in range(len(devices))]:
        return f"devices 0 to {devices[-1]}"
    return f"device{'s' if len(devices) > 1 else ''} {', '.join(devices)}"


def build_notice(daemon_snapshot: DaemonSnapshot, has_data: bool) -> NoticeJson | None:
    """Return why data is missing and how to fix it, or None if there is data and every root is readable."""
    if unreadable_roots := [root for root in daemon_snapshot.roots if root.problem]:
        return NoticeJson(
            reason="unreadable_root",
            title="A watched directory cannot be read",
            text="; ".join(f"{root.path}: {root.problem}" for root in unreadable_roots),
            advice="Check the path, the mount and the daemon's permissions. It keeps trying.",
        )
    if has_data:
        return None
    if _has_permission_errors(daemon_snapshot) and not any(run.kernels for run in daemon_snapshot.runs):
        return NoticeJson(
            reason="permission_denied",
            title="The daemon may not read some directories or files",
            text="Its log names them. The profiler writes directories as 0750 and files as 0640.",
            advice="Run the daemon as the job's user or in its group, or as the systemd service. "
            "`proftail doctor DIR`, run as the daemon's user, shows what is denied.",
        )
    if not daemon_snapshot.runs:
        return NoticeJson(
            reason="no_runs",
            title="No profiler output yet",
            text=f"Nothing has been found under {', '.join(root.path for root in daemon_snapshot.roots)}. "
            "Links are not followed: watch the directory that they point to.",
            advice="Send the profiler's output there, as in `msprof --output=DIR --task-time=l1 "
            "python3 train.py`. If it is there already, `proftail doctor DIR` says what is wrong.",
        )
    if any(run.kernels for run in daemon_snapshot.runs):
        return NoticeJson(
            reason="no_kernels",
            title="No kernel executions to show",
            text="The runs' kernel series and benchmark results have expired.",
            advice="`proftail report DIR` prints any run in full.",
        )
    if all(run.problem for run in daemon_snapshot.runs):
        return NoticeJson(
            reason="unusable_runs",
            title="No run has given any kernels",
            text=f"{daemon_snapshot.runs[0].path}: {daemon_snapshot.runs[0].problem}",
            advice="`proftail doctor DIR` explains each run and what to switch on.",
        )
    if all(daemon_snapshot.time - run.changed > IDLE_RUN_SECONDS for run in daemon_snapshot.runs):
        return NoticeJson(
            reason="waiting",
            title="The job is idle or was killed",
            text=f"Nothing has been written for over {IDLE_RUN_SECONDS // 60} minutes, and no run has "
            "ended. A device writes its timings only after about 16,000 tasks, or at stop.",
            advice="A killed job's buffer is lost: profile in short windows, as each stop flushes it. "
            "`proftail doctor DIR` shows what has arrived.",
        )
    return NoticeJson(
        reason="waiting",
        title="Waiting for the first kernels",
        text="A device writes its timings only after about 16,000 tasks, or when profiling stops.",
        advice="Let the job run, or stop profiling. `proftail doctor DIR` shows what has arrived.",
    )


def _has_permission_errors(daemon_snapshot: DaemonSnapshot) -> bool:
    errors = (family for family in daemon_snapshot.families if family.name == "proftail_errors_total")
    return any(("permission_denied",) in family.series for family in errors)
