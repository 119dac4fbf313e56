"""Extracts what the join needs from `program.json`, which is too large to keep in memory."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

from proftail.parsers.base import ParserOutput, ReadStatus
from proftail.parsers.benchmarks.pypto.fields import (
    VALUE_ERRORS,
    JsonFile,
    normalize_function_hash,
    require_integer,
    sanitize_name,
)

MERGE_KINDS = {"l1_reuse": "l1ReuseHashOrder", "cube_merge": "cubeMergeHashOrder", "vec_merge": "vecMergeHashOrder"}
"""Each kind of hashOrder, and the field that some versions had for it on the operation itself."""

_ROOT, _LEAF = 2, 3
_MAX_RANK = 32
_MAX_OPERANDS = 4096
_FUNCTION_PATH = ".functions[]"
_TEXT_FIELDS = {"hash": normalize_function_hash, "func_magicname": sanitize_name, "rawname": sanitize_name}
_INTEGER_FIELDS = ("graphtype", "funcmagic")
_LIST_FIELDS = ("operations[]", "tensors[]", "rawtensors[]")


class Program(JsonFile):
    """The function names and the root functions' CALL operations, limited to `max_names` entries."""

    SAVED: ClassVar[Mapping[str, str]] = {
        "json": "json",
        "entry": "entry",
        "functions": "functions",
        "calls": "calls",
        "descriptions": "descriptions",
        "function": "function",
        "size": "entry_count",
    }
    PATHS = (".entryhash", *(f"{_FUNCTION_PATH}.{field}" for field in (*_TEXT_FIELDS, *_INTEGER_FIELDS, *_LIST_FIELDS)))

    def reset_state(self) -> None:
        super().reset_state()
        self.entry = ""
        self.functions: dict[str, dict[str, Any]] = {}  # By hash.
        self.calls: dict[str, dict[int, int]] = {}  # Description indexes by root hash and opmagic.
        self.descriptions: dict[str, int] = {}  # Interned, because most calls are identical.
        self.function = _create_function_state()  # The one being read.
        self.entry_count = 0

    def parse_available(self, output: ParserOutput, progress: ReadStatus) -> None:
        """Parse the buffered entry hash and function fields. Report invalid values in `output`."""
        for path, value in self.json.read_values(output, progress):
            try:
                if path == ".entryhash":
                    self.entry = normalize_function_hash(value)
                elif path == _FUNCTION_PATH:
                    self._end_function(output)
                elif path.startswith(_FUNCTION_PATH):
                    self._add_field(output, path[len(_FUNCTION_PATH) + 1 :], value)
            except VALUE_ERRORS:
                self.json.reject_value(output, f"{path[1:]} lacks a field or has one of the wrong type")

    @property
    def name(self) -> str:
        return str(self.functions.get(self.entry, {}).get("rawname", "")).removeprefix("TENSOR_")

    def describe_calls(self, sites: list[tuple[str, int, str]]) -> list[dict[str, Any] | None]:
        """Describe each of `sites` (root hash, opmagic, leaf hash), or give None if it has no CALL.

        Operands are `[shape, datatype, memory type]`, with the file's numeric codes.
        """
        descriptions = list(self.descriptions)
        described: list[dict[str, Any] | None] = []
        for root, opmagic, leaf_hash in sites:
            index = self.calls.get(root, {}).get(opmagic)
            if index is None:
                described.append(None)
                continue
            label, order, inputs, outputs = json.loads(descriptions[index])
            leaf = self.functions.get(leaf_hash, {})
            call = {
                "root_hash": root,
                "root_function": self.functions[root]["func_magicname"],
                "opmagic": opmagic,
                "label": label,
                "function": leaf.get("func_magicname", ""),
                "function_magic": leaf.get("funcmagic"),
                "hash_order": order or leaf.get("hash_order", {}),
            }
            described.append({**call, "inputs": inputs, "outputs": outputs})
        return described

    def _add_field(self, output: ParserOutput, field: str, value: Any) -> None:
        """Store `field` in the function being read. List items are kept only for a graph that may be a root."""
        function = self.function
        # PyPTO sorts its keys, so `graphtype` precedes the long lists. Other writers may not.
        graph_type = function["graphtype"]
        if field in _TEXT_FIELDS:
            function[field] = _TEXT_FIELDS[field](value)
        elif field in _INTEGER_FIELDS:
            function[field] = require_integer(value)
        elif field in _LIST_FIELDS:
            needs_order = field == "operations[]" and not function["hash_order"]
            if needs_order and graph_type in (None, _LEAF):
                function["hash_order"] = _parse_hash_order(value)
            if graph_type in (None, _ROOT) and self._check_capacity(output):
                self._add_root_item(field, value)

    def _add_root_item(self, field: str, item: Any) -> None:
        """Store a raw tensor's data type, a tensor or a `CALL` operation in the function being read."""
        function = self.function
        if field == "rawtensors[]":
            function["datatypes"][require_integer(item["rawmagic"])] = require_integer(item["datatype"])
        elif field == "tensors[]":
            memory = item.get("mem_type", {}).get("tobe")
            function["tensors"][require_integer(item["magic"])] = (
                [require_integer(size) for size in item["shape"][:_MAX_RANK]],
                require_integer(item["rawtensor"]),
                None if memory is None else require_integer(memory),
            )
        elif item["opcode"] == "CALL":
            label = item.get("semantic_label")
            function["calls"][require_integer(item["opmagic"])] = (
                sanitize_name(label.get("label")) if isinstance(label, dict) else "",
                _parse_hash_order(item),
                _parse_operand_magics(item.get("ioperands", [])),
                _parse_operand_magics(item.get("ooperands", [])),
            )

    def _check_capacity(self, output: ParserOutput) -> bool:
        """Return whether another entry fits in `max_names`. If not, report the limit in `output`."""
        buffered_count = sum(len(self.function[part]) for part in ("calls", "tensors", "datatypes"))
        if self.entry_count + buffered_count < (limit := self.options.max_names):
            return True
        message = f"more than {limit} functions, calls and tensors: the remainder is dropped"
        self.json.reject_value(output, message, "over_limit")
        return False

    def _end_function(self, output: ParserOutput) -> None:
        """Store the function that was being read and start a new one. For a root graph, also intern its calls with
        their resolved operands.
        """
        function, self.function = self.function, _create_function_state()
        if not self._check_capacity(output):
            return
        stored_fields = ("func_magicname", "rawname", "funcmagic", "hash_order")
        self.functions[function["hash"]] = {field: function[field] for field in stored_fields}
        self.entry_count += 1
        if function["graphtype"] == _ROOT:
            calls = self.calls[function["hash"]] = {}
            for opmagic, (label, order, *magics) in function["calls"].items():
                operands = [[_resolve_operand(function, magic) for magic in side] for side in magics]
                text = json.dumps([label, order, *operands], separators=(",", ":"))
                calls[opmagic] = self.descriptions.setdefault(text, len(self.descriptions))
            self.entry_count += len(calls)


def _create_function_state() -> dict[str, Any]:
    parts: dict[str, Any] = {part: {} for part in ("hash_order", "calls", "tensors", "datatypes")}
    return parts | dict.fromkeys(_TEXT_FIELDS, "") | dict.fromkeys(_INTEGER_FIELDS)


def _parse_operand_magics(operands: Any) -> list[int]:
    return list(dict.fromkeys(map(require_integer, operands)))[:_MAX_OPERANDS]


def _resolve_operand(function: dict[str, Any], magic: int) -> list[Any]:
    shape, raw_magic, memory = function["tensors"].get(magic, (None, None, None))
    return [shape, function["datatypes"].get(raw_magic), memory]


def _parse_hash_order(operation: Any) -> dict[str, dict[str, Any]]:
    """Return the hashOrder and subgraph count of `operation`, by merge kind."""
    attributes = operation.get("op_attr") or {}
    orders: dict[str, dict[str, Any]] = {}
    for kind, old_field in MERGE_KINDS.items():
        order, count = attributes.get(f"{kind}_hashOrder"), attributes.get(f"{kind}_subgraphCount")
        if order not in (None, "") and count is not None:
            orders[kind] = {"hash_order": sanitize_name(str(order)), "subgraph_count": require_integer(count)}
        elif (old := operation.get(old_field)) not in (None, -1):
            orders[kind] = {"hash_order": str(require_integer(old)), "subgraph_count": None}
    return orders
