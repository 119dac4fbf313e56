"""Interns operator descriptions as small integer ids, and resolves the text of each only once."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import ExecutionKind, Ints, Mask, Op
from proftail.parsers.columnar.hashing import DirectMappedCache, hash_rows
from proftail.parsers.columnar.table import ColumnTable, IntColumn
from proftail.parsers.msprof.enums import OP_TASK_TYPES, get_implied_task_type
from proftail.parsers.msprof.host.dictionaries import DIRECT_LAUNCH_HASH, DIRECT_LAUNCH_NAME, NameDictionaries
from proftail.parsers.roles import classify_op
from proftail.parsers.state import Stateful
from proftail.parsers.tensors import NOT_AVAILABLE

UNATTRIBUTED = 0
_NOT_LISTED_TYPES = ("WRITE_BACK", "INVALID", "FFTS_PLUS")
_CORE_TYPES = ("AI_CORE", "AI_CPU", "AI_VECTOR_CORE", "MIX_AIC", "MIX_AIV")  # The runtime's record decides these.
_COMMUNICATION = "COMMUNICATION"


class DescriptionKind(IntEnum):
    """Which host records describe an operator."""

    UNATTRIBUTED = 0
    NAME_ONLY = 1  # A launch with no node record.
    BINARY_ONLY = 2  # No launch: the vendor shows the binary's name as name and type.
    DYNAMIC = 3
    STATIC = 4
    IN_COLLECTIVE = 5
    COLLECTIVE = 6
    DYNAMIC_IN_COLLECTIVE = 7  # The collective has a node record.
    STATIC_IN_COLLECTIVE = 8


_STATES = {
    **dict.fromkeys((DescriptionKind.DYNAMIC, DescriptionKind.DYNAMIC_IN_COLLECTIVE), "dynamic"),
    **dict.fromkeys((DescriptionKind.STATIC, DescriptionKind.STATIC_IN_COLLECTIVE), "static"),
}


class DescriptionTable(ColumnTable):
    """Unresolved descriptions, which consist of name hashes and enum values."""

    form = IntColumn()
    name = IntColumn()
    op_type = IntColumn()
    binary = IntColumn()
    task_type = IntColumn()
    runtime_type = IntColumn()
    op_flag = IntColumn()
    group = IntColumn()


class OpDescription(NamedTuple):
    """A description with its names resolved to text."""

    op: Op
    is_listed: bool  # Whether the vendor's table includes its executions.
    cells: tuple[str, str, str, str]  # OP Type, OP State, Task Type, HF32 Eligible.


class OpRegistry(Stateful):
    """Assigns ids to a run's distinct descriptions, and caches their resolved text."""

    SAVED = ("table",)

    def __init__(self, dictionaries: NameDictionaries, limit: int) -> None:
        self.table = DescriptionTable.from_columns(1, form=DescriptionKind.UNATTRIBUTED)
        self.level = 1
        self._dictionaries = dictionaries
        self._limit = limit
        self._ids_by_hash: dict[int, int] = {}
        self._cache = DirectMappedCache(1)
        self._resolved_count = 0  # All lower ids have all their names in the dictionary.
        self._descriptions: dict[int, OpDescription] = {}

    def intern_descriptions(self, descriptions: DescriptionTable, output: ParserOutput) -> Ints:
        """Return the id of each of `descriptions`. Beyond the limit, a new description gets `UNATTRIBUTED`."""
        if not self._ids_by_hash:
            existing_keys = hash_rows(*self.table.data).tolist()
            self._ids_by_hash = {key: op_id for op_id, key in enumerate(existing_keys)}
        keys = hash_rows(*descriptions.data)
        cached, missing = self._cache.get_values(keys)
        op_ids: Ints = cached[0]
        if missing.any():
            rows = np.flatnonzero(missing)
            new, first, inverse = np.unique(keys[rows], return_index=True, return_inverse=True)
            assigned_ids = np.array([self._ids_by_hash.get(key, -1) for key in new.tolist()])
            unknown = np.flatnonzero(assigned_ids < 0)
            added = unknown[: max(0, self._limit - len(self.table))]
            if len(added) < len(unknown):
                output.dropped_records["dictionary_limit"] += len(unknown) - len(added)
            assigned_ids[unknown] = UNATTRIBUTED
            assigned_ids[added] = len(self.table) + np.arange(len(added))
            self._ids_by_hash.update(zip(new[added].tolist(), assigned_ids[added].tolist(), strict=True))
            self.table += descriptions[rows[first[added]]]
            self._cache.put_values(new, assigned_ids[None])
            op_ids[rows] = assigned_ids[inverse]
        return op_ids

    def factorize_ids(self, op_ids: Ints) -> tuple[list[int], Ints]:
        """Return the distinct values of `op_ids`, and each row's index among them."""
        used = np.zeros(len(self.table), np.bool_)
        used[op_ids] = True
        return np.flatnonzero(used).tolist(), (np.cumsum(used) - 1)[op_ids]

    def is_resolved(self, op_ids: Ints) -> Mask:
        """Return, for each of `op_ids`, whether its names are in the dictionary, or the dictionary is full."""
        while self._resolved_count < len(self.table) and self._has_text(self._resolved_count):
            self._resolved_count += 1
        if self._resolved_count == len(self.table) or self._dictionaries.is_full:
            return np.ones(len(op_ids), np.bool_)
        used, indexes = self.factorize_ids(op_ids)
        return np.array([n < self._resolved_count or self._has_text(n) for n in used], np.bool_)[indexes]

    def get_description(self, op_id: int) -> OpDescription:
        """Return the description of `op_id`, caching it only once all of its names are in the dictionary."""
        description = self._descriptions.get(op_id) or self._build_description(op_id)
        if op_id not in self._descriptions and self._has_text(op_id):
            self._descriptions[op_id] = description
        return description

    def _has_text(self, op_id: int) -> bool:
        """Return whether the dictionary has all the names that describe `op_id`."""
        _, name, op_type, binary = self.table.data[:4, op_id].tolist()
        if self._is_direct_launch(name):
            name = binary
        return self._dictionaries.has_name(name) and self._dictionaries.has_name(op_type or binary)

    def _is_direct_launch(self, name_hash: int) -> bool:
        return name_hash == DIRECT_LAUNCH_HASH or self._dictionaries.get_name(name_hash) == DIRECT_LAUNCH_NAME

    def _build_description(self, op_id: int) -> OpDescription:
        """Build the description for `op_id`, following the vendor's rules for names and task types."""
        form, name_hash, type_hash, binary_hash, task_number, runtime_number, op_flag, group = self.table.data[
            :, op_id
        ].tolist()
        if self._is_direct_launch(name_hash):
            name_hash, form = binary_hash, DescriptionKind.BINARY_ONLY if form == DescriptionKind.NAME_ONLY else form
        if self._is_direct_launch(type_hash):
            type_hash = name_hash
        text = self._dictionaries.get_name
        name, op_type = text(name_hash), text(type_hash)
        if not name:
            return OpDescription(Op(ExecutionKind.UNATTRIBUTED, ""), True, (NOT_AVAILABLE,) * 4)
        if form == DescriptionKind.COLLECTIVE:
            op = Op(ExecutionKind.COLLECTIVE, name, op_type, _COMMUNICATION, group=format_group_digits(group))
            return OpDescription(op, True, (op_type or NOT_AVAILABLE, NOT_AVAILABLE, _COMMUNICATION, NOT_AVAILABLE))
        task_type = implied = get_implied_task_type(self._dictionaries.get_task_type(runtime_number))
        cells, state = (NOT_AVAILABLE,) * 4, _STATES.get(form, NOT_AVAILABLE)
        kind = ExecutionKind.KERNEL
        is_part = form >= DescriptionKind.IN_COLLECTIVE
        if form in (DescriptionKind.DYNAMIC, DescriptionKind.STATIC):
            task_type = OP_TASK_TYPES.get(task_number, str(task_number))
            # Releases without mix task types report vector kernels as KERNEL_AICORE too.
            if task_type in _CORE_TYPES and implied in _CORE_TYPES and self._dictionaries.has_mix_task_types:
                task_type = implied
            elif task_type == _COMMUNICATION and implied == "AI_CPU":
                task_type = implied
                # A resolved name would identify it as a collective's kernel.
                if not self._dictionaries.has_name(name_hash):
                    kind = ExecutionKind.COLLECTIVE_PART
            cells = (op_type or NOT_AVAILABLE, state, task_type, "YES" if op_flag else "NO")
        elif form == DescriptionKind.BINARY_ONLY and self.level:
            cells = (name, NOT_AVAILABLE, task_type, NOT_AVAILABLE)
        elif is_part:
            task_type = _COMMUNICATION
            cells = (op_type or NOT_AVAILABLE, state, task_type, NOT_AVAILABLE if state == NOT_AVAILABLE else "NO")
        is_listed = task_type not in _NOT_LISTED_TYPES
        if task_type == _COMMUNICATION:
            kind = ExecutionKind.COLLECTIVE_PART if is_part else ExecutionKind.COLLECTIVE
            is_listed = name.endswith("AivKernel")
        # With an op type, the parser does not wait for the binary's name, so the result must not depend on it.
        has_binary_name = not op_type and self._dictionaries.has_name(binary_hash)
        op = Op(kind, name, op_type, task_type, text(binary_hash) if has_binary_name else "")
        return OpDescription(classify_op(op), is_listed and not name.startswith("Lccl"), cells)


def format_group_digits(group_hash: int) -> str:
    """Return the three digits that identify a communicator in the vendor's names, so labels match the export's."""
    return f"{group_hash % (1 << 64) % 1000:03d}" if group_hash else ""
