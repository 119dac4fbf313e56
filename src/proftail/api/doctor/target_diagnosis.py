"""Diagnoses a target of profiling windows, for `proftail doctor`. It opens no window and writes no file."""

import time
from contextlib import suppress

from proftail.api.doctor.checks import CheckMessage
from proftail.api.doctor.run_diagnosis import Diagnosis
from proftail.api.kernel_check import has_kernels
from proftail.control.windows import preflight, runs, schedule, status_store, vllm
from proftail.control.windows.controller import WindowController, to_window_error
from proftail.control.windows.target import Target
from proftail.control.windows.trigger import InterruptibleClock, WindowError
from proftail.daemon.window_status import WindowOutcome, WindowStatusRecord
from proftail.exporters.reports.tables import format_quantity


def diagnose_target(target: Target, clock: InterruptibleClock | None = None) -> Diagnosis:
    """Return the result of the preflight checks of `target`, with the history in its status file."""
    controller, status = (
        WindowController(target, clock or InterruptibleClock(), has_kernels),
        status_store.read_status(target.output),
    )
    properties = {"Way in": str(target.control_dir or target.dynolog or target.vllm)}
    messages = []
    for heading, run_check in (
        ("Job", controller.trigger.probe_job),
        ("", lambda: controller.check_preconditions(status)),
    ):
        try:
            if description := run_check():
                properties[heading] = description
        except (WindowError, OSError) as error:
            failure = to_window_error(error)
            messages.append(CheckMessage(failure.outcome is not WindowOutcome.BUSY, _format_sentence(failure.cause)))
    preflight_warnings = list(controller.trigger.check_preflight())
    if newest_run := runs.find_newest_run(target.output):
        with suppress(LookupError, TypeError):
            properties["Version"] = "torch_npu " + runs.read_framework_info(newest_run)["torch_npu_version"]
            preflight_warnings += () if target.vllm else preflight.check_version(properties["Version"].split()[1])
    messages += (CheckMessage(True, warning.text, warning.fix) for warning in preflight_warnings)
    if status.consecutive_failures >= schedule.MAX_CONSECUTIVE_FAILURES:
        text = f"Scheduled windows have stopped after {status.consecutive_failures} failures in a row."
        messages.append(CheckMessage(True, text, "Open one by hand; if it succeeds, they go on."))
    if target.vllm:
        messages.append(CheckMessage(False, vllm.format_warning(target)))
    return Diagnosis("run", str(target.output), properties | _describe_window_history(status), messages)


def _describe_window_history(status: WindowStatusRecord) -> dict[str, str]:
    """Return the properties to print about past windows: counts by outcome, the last outcome and the total cost."""
    if not status.outcome:
        return {"Windows": "none so far"}
    counts = ", ".join(f"{count:,} {outcome.value}" for outcome, count in status.outcomes.items())
    end_time = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(min(status.ended_at, 2**33)))
    return {
        "Windows": f"{format_quantity(sum(status.outcomes.values()), 'window')}: {counts}",
        "Last": f"{status.outcome.value} at {end_time}" + f": {status.cause}" * bool(status.cause),
        "Cost": f"{status.open_seconds:,.1f} s profiled, {status.stall_seconds:,.1f} s seen stalled",
    }


def _format_sentence(cause: str) -> str:
    return f"{cause[:1].upper()}{cause[1:]}."
