"""Normalizes kernel names so that they are stable across runs and can be label values."""

import hashlib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from proftail.common.escaping import escape_control_characters
from proftail.parsers.batch import Batch, Ints, Keys, LateCounters, Mask, Op
from proftail.parsers.roles import KernelRole, RoleClassifier
from proftail.parsers.tensors import NOT_AVAILABLE

OTHER = "__other__"
UNKNOWN = "unknown"
MAX_LABEL_LENGTH = 200
_MAX_RAW_LENGTH = 1024
_CACHED_NAMES = 32_768

_BINARY_HASH = re.compile(r"_[0-9a-f]{32}")
_SERIAL = re.compile(r"(?<=.)_\d+$")
_GENERATED = re.compile(r"[a-z_][a-z0-9]*_[a-z0-9_]+_\d+")
# Versions, dimensions and data types: the digits that belong to a name.
_INTRINSIC_DIGITS = re.compile(r"[Vv]\d|[123][Dd]|(?i:fp|bf|float|int)(?:4|8|16|32|64)")
_NUMBERED = re.compile(r"/|\d(?!\d*[a-z]{2})")  # Digits inside a word, as in l2norm, are part of the name.
_CAMEL_CASE = re.compile(rf"[A-Z](?:{_INTRINSIC_DIGITS.pattern}|[A-Za-z])*")
_INSERTED = re.compile(r"trans_([A-Za-z0-9]+)_\d+|[A-Z][A-Za-z0-9]*\d_(MemSet)")
_TYPES_ENDING_IN_DIGITS = frozenset({"Atan2", "Exp2", "Expm1", "Log2", "Log10", "Relu6"})


class KernelName(NamedTuple):
    """The normalized labels of a kernel."""

    kernel: str
    op_type: str
    task_type: str


class NameRewrite(NamedTuple):
    """A raw name that `pattern` matches in full becomes `replacement`, which may use `\\1`."""

    pattern: str
    replacement: str


RolePatterns = tuple[tuple[KernelRole, str], ...]  # User-defined name patterns for each role.


@dataclass(frozen=True)
class NamedOps:
    """The ops that the rows of a batch refer to, with their normalized names."""

    index: Ints  # For each row, its index into the fields below.
    ops: list[Op]
    names: list[KernelName]
    keys: Keys  # `hash_kernel_name` of each name.
    kinds: Ints  # A collective's kernels are `COLLECTIVE_PART`, regardless of the kind in their source.
    roles: Ints
    is_truncated: Mask  # A part of the name was over the length limit.


def compute_digest(*parts: str) -> bytes:
    """Return an 8-byte hash of `parts` that is equal in every process."""
    text = "\0".join(parts).encode(errors="surrogatepass")
    return hashlib.blake2b(text, digest_size=8).digest()


def sanitize_label(text: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Return `text` escaped and limited to `max_length`. Truncated text ends in `~` and a hash, so it stays
    distinct.
    """
    text = escape_control_characters(text)
    if len(text) <= max_length:
        return text
    return f"{text[: max_length - 9]}~{compute_digest(text).hex()[:8]}"


def hash_kernel_name(name: KernelName) -> int:
    """Return a hash of `name` below 2**53 that is equal in every process."""
    return int.from_bytes(compute_digest(*name), "little") >> 11


def _get_prefix_before_hash(name: str) -> str:
    """Return the part of `name` before a kernel binary's hash; empty if it has none."""
    match = _BINARY_HASH.search(name)
    return name[: match.start()] if match else ""


def _strip_numbering(name: str) -> str:
    """Return `name` without its scope and serial numbers, for an op that has no other information."""
    if inserted := _INSERTED.fullmatch(name):
        return inserted[1] or inserted[2]
    if name.startswith("atomic_memset-"):
        return "MemSet"
    name = _SERIAL.sub("", name.rpartition("/")[2] or name)
    word = _CAMEL_CASE.match(name)
    if word and name[word.end() :].isdigit() and name not in _TYPES_ENDING_IN_DIGITS:
        return word[0]
    return name


def _infer_op_type(name: str, source_op_type: str, binary: str) -> str:
    """Return `source_op_type` if it is informative, or else the op type that `name` or `binary` implies."""
    if source_op_type and source_op_type != name:
        return source_op_type
    if from_binary := _get_prefix_before_hash(name) or (not source_op_type and _get_prefix_before_hash(binary)):
        return from_binary
    if name.startswith("aclnn") and "_" in name:
        return name.rpartition("_")[2]
    return _SERIAL.sub("", source_op_type) or _strip_numbering(name)


def _infer_kernel_name(name: str, op_type: str) -> str:
    """Return the stable kernel name for the raw `name`, which is `op_type` if `name` is numbered."""
    if name.startswith("aclnn"):
        return name
    if from_binary := _get_prefix_before_hash(name):
        return from_binary
    if _GENERATED.fullmatch(name):
        return _SERIAL.sub("", name)
    remainder = _INTRINSIC_DIGITS.sub("", name.replace(op_type, ""))
    return op_type if _NUMBERED.search(remainder) else name


class KernelNameNormalizer:
    """Converts a source's op names to labels. The first matching rewrite overrides the built-in rules."""

    def __init__(self, rewrites: Sequence[NameRewrite] = (), roles: RolePatterns = ()) -> None:
        self._roles = RoleClassifier(roles)
        self._rewrites = [(re.compile(pattern), replacement) for pattern, replacement in rewrites]
        self._describe_op_cached = lru_cache(_CACHED_NAMES)(self._describe_op)
        self._arguments = rewrites, roles

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle without the cache."""
        return KernelNameNormalizer, self._arguments

    def normalize_op(self, op: Op) -> KernelName:
        return self._describe_op_cached(op)[0]

    def normalize_batch(self, batch: Batch | LateCounters) -> NamedOps:
        """Return the ops that `batch` uses, with their names, kinds and roles."""
        in_use = np.bincount(batch.op, minlength=len(batch.ops)) > 0
        ops = list(itertools.compress(batch.ops, in_use.tolist()))
        columns = zip(*map(self._describe_op_cached, ops), strict=True) if ops else [()] * 5
        names, keys, kinds, roles, is_truncated = columns
        return NamedOps(
            index=batch.op if len(ops) == len(in_use) else (np.cumsum(in_use) - 1)[batch.op],
            ops=ops,
            names=list(names),
            keys=np.array(keys, np.uint64),
            kinds=np.array(kinds, np.int64),
            roles=np.array(roles, np.int64),
            is_truncated=np.array(is_truncated, np.bool_),
        )

    def _describe_op(self, op: Op) -> tuple[KernelName, int, int, int, bool]:
        """Return the normalized name of `op`, the name's hash, its kind, its role, and whether a label was
        truncated.
        """
        # Truncating first bounds the time that the patterns take on a name of megabytes.
        raw_name, source_op_type, task_type, binary = (
            "" if text == NOT_AVAILABLE else sanitize_label(text, _MAX_RAW_LENGTH)
            for text in (op.name, op.op_type, op.task_type, op.binary)
        )
        raw_name = raw_name or binary
        op_type = _infer_op_type(raw_name, source_op_type, binary)
        kernel = self._apply_rewrites(raw_name) or _infer_kernel_name(raw_name, op_type) or op_type
        parts = (kernel, op_type, task_type)
        name = KernelName(*(sanitize_label(text or UNKNOWN) for text in parts))
        kind, role = self._roles.get_kind_and_role(op)
        return name, hash_kernel_name(name), int(kind), int(role), max(map(len, parts)) > MAX_LABEL_LENGTH

    def _apply_rewrites(self, raw_name: str) -> str:
        """Return the result of the first rewrite that matches `raw_name`; empty if none does."""
        for pattern, replacement in self._rewrites:
            if match := pattern.fullmatch(raw_name):
                return match.expand(replacement)
        return ""
