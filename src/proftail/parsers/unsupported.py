"""Detects output formats of the vendor's tools that proftail does not support."""

import re
from collections.abc import Callable, Mapping
from pathlib import PurePath

from proftail.parsers.base import Diagnostic, Discontinuity, FileMatch, Parser, ParserOutput, ReadStatus

_SIMULATOR = "simulator"
_SIMULATOR_FILE = re.compile(r".*_(instr|code)_exe.*\.csv|visualize_data\.bin|trace\.json")
_JOB = re.compile(r"JOB[0-9A-Z_]+")
_JOB_FILE = re.compile(r".*\.slice_\d+|(host_start\.log|start_info|info\.json|sample\.json)[.\d]*")


class UnsupportedParser(Parser):
    """Rejects its run with an error that names the format, which is more useful than finding no input."""

    SOURCE = "unsupported"

    @classmethod
    def match_file(cls, path: PurePath, read_head: Callable[[], bytes]) -> FileMatch | None:
        """Match a file of `msprof op simulator` or of an old JOB directory. That directory is the run."""
        if _SIMULATOR_FILE.fullmatch(path.name):
            is_unambiguous = path.suffix != ".json" or "/OPPROF_" in str(path)
            directories = [
                directory for directory in path.parents[:3] if is_unambiguous and directory.name == _SIMULATOR
            ]
        elif _JOB_FILE.fullmatch(path.name):
            directories = [directory for directory in path.parents[:3] if _JOB.fullmatch(directory.name)]
        else:
            return None
        return FileMatch(directories[0], str(path.relative_to(directories[0]))) if directories else None

    def get_read_requests(self, read_status: ReadStatus) -> Mapping[str, int]:
        return {}

    def feed_bytes(self, stream: str, data: bytes) -> None:
        pass

    def reset_stream(self, stream: str, cause: Discontinuity) -> None:
        pass

    def drain_output(self, read_status: ReadStatus) -> ParserOutput:
        return ParserOutput()

    @property
    def fatal_error(self) -> Diagnostic:
        """The diagnostic that refuses the run, with a supported alternative."""
        if self.run.name == _SIMULATOR:
            message = (
                "output of `msprof op simulator`, whose times are modelled, is not read; run `msprof op` on a device"
            )
        else:
            message = (
                "a JOB directory of an old MindSpore or CANN is not read; "
                "give an op_summary CSV of it, or profile with a release that writes PROF_* directories"
            )
        return Diagnostic("unsupported_format", message)
