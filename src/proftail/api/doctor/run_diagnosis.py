"""Diagnoses the runs below some paths, for `proftail doctor`."""

import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

from proftail.api.doctor import checks
from proftail.api.doctor.run_info import RunInfo
from proftail.api.input import ProfileInput
from proftail.common.errors import UserError
from proftail.daemon.tailing.files import is_within
from proftail.daemon.tailing.run import Status


class Diagnosis(NamedTuple):
    """One section of the output of `doctor`: about a run, a duplicate of a run, or the search for runs."""

    subject: Literal["run", "copy", "search"]
    title: str
    properties: dict[str, str]
    messages: list[checks.CheckMessage]


def diagnose_runs(profile: ProfileInput) -> Iterator[Diagnosis]:
    """Yield a diagnosis of each run as it is read, then one of the remaining scan errors.

    Raises `UserError` if there are neither runs nor scan errors.
    """
    scan_diagnostics, has_run = list(profile.diagnostics), False
    for run in profile.iterate_runs():
        run_info = RunInfo(run, time.time())
        if run.status is Status.DUPLICATE:
            yield Diagnosis("copy", run.path, {"Skipped": run.empty_reason}, [])
            continue
        run_diagnostics = [diagnostic for diagnostic in scan_diagnostics if is_within(diagnostic.path, run.path)]
        scan_diagnostics = [diagnostic for diagnostic in scan_diagnostics if not is_within(diagnostic.path, run.path)]
        has_run = True
        yield Diagnosis("run", run.path, run_info.format_properties(), checks.check_run(run_info, run_diagnostics))
    if scan_diagnostics:
        yield Diagnosis("search", "While searching", {}, list(checks.explain_diagnostics(scan_diagnostics)))
    elif not has_run:
        raise UserError(
            f"{', '.join(profile.paths)}: no profiler output found (a PROF_* directory, an op_summary "
            "or kernel_details CSV, a database, or msMonitor, TTK, CATLASS or PyPTO output)"
            "; is this where the profiler writes, and is it switched on?"
        )
