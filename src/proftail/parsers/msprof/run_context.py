"""The state that the host reader and the device readers of one run share."""

from pathlib import PurePath
from typing import ClassVar

from proftail.parsers.base import ParserOptions
from proftail.parsers.msprof.framework import FrameworkMetadata
from proftail.parsers.msprof.host.dictionaries import NameDictionaries
from proftail.parsers.msprof.host.op_registry import OpRegistry
from proftail.parsers.msprof.host.operands import OperandStore
from proftail.parsers.msprof.host.step_marks import HostStepMarks
from proftail.parsers.msprof.links import LinkJoin
from proftail.parsers.msprof.watermarks import StreamWatermarks
from proftail.parsers.state import Stateful


class RunContext(Stateful):
    SAVED: ClassVar = {
        "waiting": "watermarks",
        "dictionaries": "dictionaries",
        "operands": "operands",
        "descriptions": "descriptions",
        "step_marks": "step_marks",
        "facts": "framework_metadata",
    }

    def __init__(self, run: PurePath, options: ParserOptions) -> None:
        self.max_pending = options.max_pending
        self.tasks_per_read = options.tasks_per_read
        self.watermarks = StreamWatermarks()
        self.dictionaries = NameDictionaries(options)
        self.operands = OperandStore()
        self.descriptions = OpRegistry(self.dictionaries, options.max_names)
        self.step_marks = HostStepMarks()
        self.framework_metadata = FrameworkMetadata(run)
        self.links = LinkJoin() if options.reads_transfers else None
        self.is_torch = run.parent.name.endswith("_ascend_pt")

    @property
    def buffered_bytes(self) -> int:
        entry_count = len(self.dictionaries.names) + len(self.descriptions.table)
        return self.dictionaries.text_bytes + 200 * entry_count + 300 * len(self.operands.lists)
