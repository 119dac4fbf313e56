"""The checks of `proftail doctor`: why data is missing from a run, and which settings would record more."""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from proftail.api.doctor.run_info import RunInfo
from proftail.daemon.tailing import drop_reasons
from proftail.daemon.tailing.files import FileDiagnostic
from proftail.exporters.http.findings import IDLE_RUN_SECONDS
from proftail.exporters.reports.tables import format_quantity
from proftail.exporters.reports.top_columns import format_time_span
from proftail.parsers.batch import ExecutionKind
from proftail.parsers.msprof.chips import CHIPS

_MAX_UNATTRIBUTED_SHARE = 0.1  # A few unnamed tasks are usual at the start of a window.
_MAX_LISTED_DIAGNOSTICS = 5
_PERMISSION_FIX = (
    "The profiler writes directories as 0750 and files as 0640. Run as the job's user or in its "
    "group, or with CAP_DAC_READ_SEARCH as the systemd service does. That capability does not "
    "help on NFS with root_squash."
)
_DEVICE_BUFFER_NOTE = "A device writes only once it holds 2 MiB (about 16,000 tasks), or when profiling stops."
_LIMIT_FLAGS = {"pending_limit": "--max-pending-joins", "dictionary_limit": "--max-names"}


class CheckMessage(NamedTuple):
    """The result of a check: a problem if data is missing, or else advice on how to record more."""

    is_problem: bool
    text: str
    fix: str = ""
    snippet: tuple[str, ...] = ()  # Configuration lines for the user to paste.


def check_run(run_info: RunInfo, scan_diagnostics: Iterable[FileDiagnostic]) -> list[CheckMessage]:
    """Return the messages about a run, problems first. `scan_diagnostics` are the errors from listing its directory."""
    run = run_info.run
    errors = [*scan_diagnostics, *run.diagnostics]
    if not run.row_count:  # A file that cannot be opened also appears missing, which would name a wrong cause.
        errors = [error for error in errors if error.reason == "permission_denied"] or errors
    messages = list(explain_diagnostics(errors))
    if not run.row_count:
        return messages or [_explain_empty_run(run_info)]
    messages += _explain_missing_data(run_info)
    messages += _explain_results(run_info)
    if run_info.call_counts[ExecutionKind.KERNEL] and run.source != "msprof_op":
        messages += _suggest_profiler_settings(run_info)
    return sorted(messages, key=lambda message: not message.is_problem)


def explain_diagnostics(diagnostics: Iterable[FileDiagnostic]) -> Iterator[CheckMessage]:
    """Yield one problem for all denied paths, and one each for up to `_MAX_LISTED_DIAGNOSTICS` other diagnostics."""
    unique_diagnostics = list(dict.fromkeys(diagnostics))
    denied = [diagnostic for diagnostic in unique_diagnostics if diagnostic.reason == "permission_denied"]
    if denied:
        count_suffix = f", and on {len(denied) - 1} more" if len(denied) > 1 else ""
        location = f"{denied[0].path}{_describe_ownership(denied[0].path)}"
        yield CheckMessage(True, f"Permission denied on {location}{count_suffix}.", _PERMISSION_FIX)
    other_diagnostics = [diagnostic for diagnostic in unique_diagnostics if diagnostic.reason != "permission_denied"]
    yield from (CheckMessage(True, str(diagnostic)) for diagnostic in other_diagnostics[:_MAX_LISTED_DIAGNOSTICS])
    if len(other_diagnostics) > _MAX_LISTED_DIAGNOSTICS:
        yield CheckMessage(True, f"And {len(other_diagnostics) - _MAX_LISTED_DIAGNOSTICS} more.")


def _explain_empty_run(run_info: RunInfo) -> CheckMessage:
    """Return the problem that explains why a run without read errors has no executions or results."""
    raw, reason = run_info.raw_metadata, run_info.run.empty_reason
    if raw and raw.devices and not raw.ended and not _has_task_log(raw.stream_bytes):
        return CheckMessage(True, "No device has flushed its task records yet.", _describe_unflushed_buffer(run_info))
    fix = ""
    if raw and raw.devices and raw.ended:
        fix = (
            "Check that task timing is on, that the profiled span covers the work, and that the "
            "program waits for its kernels (synchronises) before profiling stops."
        )
    return CheckMessage(True, f"{reason[:1].upper()}{reason[1:]}.", fix)


def _has_task_log(stream_bytes: Mapping[str, int]) -> bool:
    logs = tuple(f"/{chip.log_stream}" for chip in CHIPS.values())
    return any(size for stream, size in stream_bytes.items() if stream.endswith(logs))


def _describe_unflushed_buffer(run_info: RunInfo) -> str:
    """Return advice for a run whose data is still in the device's buffer, depending on whether the run is idle."""
    if run_info.age_seconds < IDLE_RUN_SECONDS:
        return f"{_DEVICE_BUFFER_NOTE} If the job still runs, wait or stop profiling."
    return (
        f"{_DEVICE_BUFFER_NOTE} Nothing has been written for {format_time_span(run_info.age_seconds)}, so "
        f"the job is idle or was "
        "killed. A killed job's buffer is lost: profile in short windows, as each stop flushes it."
    )


def _explain_missing_data(run_info: RunInfo) -> Iterator[CheckMessage]:
    """Yield messages about the data that is missing from a run that has kernels."""
    run, raw = run_info.run, run_info.raw_metadata
    loss_reasons = sorted({*+run.dropped_records, *+run.skipped_bytes} - {*drop_reasons.HARMLESS_REASONS})
    if loss_reasons:
        flags = " and ".join(_LIMIT_FLAGS[reason] for reason in loss_reasons if reason in _LIMIT_FLAGS)
        text = f"Kernels may be missing or unnamed: it lost {run_info.describe_losses(loss_reasons)}."
        yield CheckMessage(True, text, f"Raise {flags}." if flags else "")
    if raw:
        empty_device_ids = [str(setup.device.id) for setup in raw.devices if setup.device.id not in run_info.devices]
        if empty_device_ids:
            text = f"No task has been recorded on device {', '.join(empty_device_ids)}."
            yield CheckMessage(False, text, "The job may not use it." * raw.ended)
        if not raw.ended:
            text = "It has not ended, so its latest kernels have not been flushed yet."
            yield CheckMessage(False, text, _describe_unflushed_buffer(run_info))
    if task_count := run_info.call_counts[ExecutionKind.UNATTRIBUTED]:
        yield CheckMessage(
            task_count > run_info.call_counts[ExecutionKind.KERNEL] * _MAX_UNATTRIBUTED_SHARE,
            f"{format_quantity(task_count, 'task')} with no host record: timed, but not as a named kernel.",
            "That happens to work launched before profiling began, or if host buffers overflow.",
        )


def _explain_results(run_info: RunInfo) -> Iterator[CheckMessage]:
    """Yield the notes of the benchmark results, and a message if none has a timing."""
    notes = dict.fromkeys(note for result in run_info.results for note in result.notes)
    yield from (CheckMessage(False, note) for note in notes)
    if run_info.results and not any(result.timings for result in run_info.results):
        text = "Nothing in it was timed on the device."
        yield CheckMessage(False, text, "`proftail report` shows what became of each result.")


def _suggest_profiler_settings(run_info: RunInfo) -> Iterator[CheckMessage]:
    """Yield advice on missing shapes and pipe counters. A setting that is already enabled is not suggested."""
    missing_data = []
    if not run_info.calls_with_shapes:
        if run_info.raw_metadata and run_info.raw_metadata.level == 1:
            text = "It has no shapes, although it is at level 1."
            yield CheckMessage(False, text, "No setting adds them: a direct kernel launch reports none.")
        else:
            missing_data.append("shapes (to compare like with like)")
    if "pipe" not in run_info.counter_families:
        if "Pipe" in run_info.counter_groups:
            text = f"It has no usable pipe counters, although {run_info.counter_groups} is on."
            yield CheckMessage(False, text, "The device recorded none, or impossible values.")
        else:
            missing_data.append("pipe counters (to say what bounds a kernel)")
    if missing_data:
        fix = "Profile at level 1 with the PipeUtilization counters:"
        if run_info.run.source == "msmonitor":
            fix = "msMonitor never records them. For a short window, use the profiler:"
        yield CheckMessage(False, f"It has no {' and no '.join(missing_data)}.", fix, _build_config_snippet(run_info))


def _build_config_snippet(run_info: RunInfo) -> tuple[str, ...]:
    """Return the lines that enable level 1 and pipe counters in the profiler that wrote the run."""
    if "_ascend_ms" in run_info.run.path:
        module, metrics = "mindspore.profiler", "AicoreMetrics"
    elif "_ascend_pt" in run_info.run.path or run_info.run.source == "kernel_details":
        module, metrics = "torch_npu.profiler", "AiCMetrics"
    else:
        return (
            "msprof --task-time=l1 --aic-metrics=PipeUtilization ...",
            "or, in PROFILING_OPTIONS or acl.json:",
            '"task_time": "l1", "aic_metrics": "PipeUtilization"',
        )
    return (
        f"experimental_config={module}._ExperimentalConfig(",
        f"    profiler_level={module}.ProfilerLevel.Level1,",
        f"    aic_metrics={module}.{metrics}.PipeUtilization)",
    )


def _describe_ownership(path: str) -> str:
    """Return the uid, gid and mode of `path` in parentheses, or an empty string if `stat` fails."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    return f" (uid {status.st_uid}, gid {status.st_gid}, mode {stat.S_IMODE(status.st_mode):04o})"
