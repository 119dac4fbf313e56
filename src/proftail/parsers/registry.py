"""The registry of supported formats. To add one, subclass `Parser` and list it in `PARSERS`."""

from collections.abc import Callable
from pathlib import PurePath

from proftail.parsers.base import FileMatch, Parser
from proftail.parsers.benchmarks.catlass.parser import CatlassParser
from proftail.parsers.benchmarks.pypto.jit import JitParser
from proftail.parsers.benchmarks.pypto.parser import PyptoParser
from proftail.parsers.benchmarks.ttk.parser import TtkParser
from proftail.parsers.database.parser import DatabaseParser
from proftail.parsers.exports.msprof_op import MsprofOpParser
from proftail.parsers.exports.parser import KernelDetailsParser, OpSummaryParser
from proftail.parsers.msmonitor.parser import MsmonitorParser
from proftail.parsers.msprof.parser import RawParser
from proftail.parsers.unsupported import UnsupportedParser

PARSERS: tuple[type[Parser], ...] = (
    RawParser,
    MsmonitorParser,
    MsprofOpParser,
    DatabaseParser,  # Preferred to a CSV, which has no collective sizes, launch times or host calls.
    OpSummaryParser,
    KernelDetailsParser,
    PyptoParser,
    JitParser,
    TtkParser,
    CatlassParser,
    UnsupportedParser,
)


def match_file(path: PurePath, read_head: Callable[[], bytes]) -> tuple[type[Parser], FileMatch] | None:
    """Return the first parser class that matches `path`, with its `FileMatch`, or None."""
    for parser in PARSERS:
        if file_match := parser.match_file(path, read_head):
            return parser, file_match
    return None
