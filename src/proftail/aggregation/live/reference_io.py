"""Lists the references of baseline groups, exports them to a JSON document, and imports them from one."""

import math
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from proftail.aggregation.core import groupby
from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.core.names import KernelName, hash_kernel_name, sanitize_label
from proftail.aggregation.core.regression import DEVICE_KEY
from proftail.aggregation.live.baseline_group import MAX_REFERENCES, BaselineGroup
from proftail.aggregation.live.baselines import MAX_BASELINE_GROUPS, BaselineGroupKey, BaselineRegistry
from proftail.aggregation.live.run_metadata import KernelMetadata, Provenance, RunMetadata

Json = dict[str, Any]
_Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e10)]
_Text = Annotated[str, msgspec.Meta(max_length=200)]


class _Signature(msgspec.Struct):
    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-7][0-9a-f]{13}\Z")]
    calls: Annotated[float, msgspec.Meta(gt=0, le=1e18)]
    typical_seconds: _Seconds
    fastest_seconds: _Seconds
    spread: Annotated[float, msgspec.Meta(ge=0, le=100)]


class _Metadata(msgspec.Struct):
    labels: Annotated[dict[_Text, _Text], msgspec.Meta(max_length=64)] = {}
    host: _Text = ""
    hertz: Annotated[float, msgspec.Meta(ge=0, le=1e12)] = 0.0


class _Kernel(msgspec.Struct):
    kernel: _Text
    op_type: _Text
    task_type: _Text
    signatures: list[_Signature]
    learned_under: _Metadata


class _Reference(msgspec.Struct):
    workload: _Text
    chip: _Text
    variant: _Text
    kernels: list[_Kernel]


class _Document(msgspec.Struct):
    format: Literal[1]
    references: Annotated[list[_Reference], msgspec.Meta(max_length=MAX_BASELINE_GROUPS)]


def _select_groups(
    baselines: BaselineRegistry, workload: str | None, kernel: str | None
) -> list[tuple[BaselineGroupKey, BaselineGroup, list[tuple[KernelName, int, GroupedSums]]]]:
    """Return each group that matches `workload` and `kernel`, with the name, key and reference of its kernels."""
    selection = []
    for key, group in sorted(baselines.groups.items()):
        if workload in (None, key.workload):
            kernels = [
                (name, kernel_key, groupby.select_rows(group.reference, rows))
                for kernel_key, name in group.names.items()
                if kernel in (None, name.kernel)
                and len(rows := np.flatnonzero(group.reference["kernel"] == kernel_key))
            ]
            selection += [(key, group, sorted(kernels, key=lambda entry: entry[0]))] * bool(kernels)
    return selection


def _get_metadata(group: BaselineGroup, kernel: int) -> _Metadata:
    metadata = group.reference_provenance.get_metadata(kernel)[0]
    return _Metadata({n: value for n, value in metadata.labels.items() if value}, metadata.host, metadata.hertz)


def list_references(baselines: BaselineRegistry, workload: str | None, kernel: str | None) -> list[Json]:
    """Return one row for each matching kernel. Times are the typical call's, weighted by the reference's calls."""
    rows = []
    for key, group, kernels in _select_groups(baselines, workload, kernel):
        for name, kernel_key, table in kernels:
            calls, reference_seconds = table["calls"], np.exp(table["level"]) / 1e9
            baseline_seconds = np.exp(groupby.lookup_values(group.baseline, "level", table["key"])) / 1e9
            has_baseline, seconds = ~np.isnan(baseline_seconds), float(np.average(reference_seconds, weights=calls))
            ratio = None
            if has_baseline.any():
                ratio = float(
                    (calls * baseline_seconds)[has_baseline].sum() / (calls * reference_seconds)[has_baseline].sum()
                )
            metadata = _get_metadata(group, kernel_key)
            extra_metadata = {"host": metadata.host, "core_hertz": metadata.hertz}
            values = {
                "signatures": groupby.count_rows(table),
                "reference_seconds": seconds,
                "baseline_seconds": ratio and seconds * ratio,
                "ratio": ratio,
                "since": float(table["since"].min()) or None,
                "learned_under": metadata.labels | {k: v for k, v in extra_metadata.items() if v},
            }
            rows.append(key._asdict() | name._asdict() | values)
    return rows


def export_references(baselines: BaselineRegistry, workload: str | None, kernel: str | None) -> Json:
    """Return the references that match `workload` and `kernel` as a JSON-compatible document."""

    def encode_signatures(table: GroupedSums) -> list[_Signature]:
        columns = (table[c].tolist() for c in ("key", "calls", "level", "fast", "spread"))
        return [
            _Signature(f"{key:014x}", calls, math.exp(level) / 1e9, math.exp(fast) / 1e9, spread)
            for key, calls, level, fast, spread in zip(*columns, strict=True)
        ]

    references = [
        _Reference(*key, [_Kernel(*n, encode_signatures(t), _get_metadata(group, k)) for n, k, t in kernels])
        for key, group, kernels in _select_groups(baselines, workload, kernel)
    ]
    document: Json = msgspec.to_builtins(_Document(1, references))
    return document


def import_references(baselines: BaselineRegistry, document: object, workload: str | None, kernel: str | None) -> int:
    """Import the matching references of `document`, and return their number of signatures.

    Raises ValueError for an invalid document and LookupError if nothing matches. In both cases nothing changes.
    """
    try:
        references = msgspec.convert(document, _Document).references
    except msgspec.ValidationError as error:
        raise ValueError(f"not an export of references: {error}") from None
    imports = []
    for reference in references:
        kernels = [k for k in reference.kernels if k.signatures and kernel in (None, k.kernel)]
        if kernels and workload in (None, reference.workload):
            key = BaselineGroupKey(*map(sanitize_label, (reference.workload, reference.chip, reference.variant)))
            imports.append((key, *_decode_kernels(kernels)))
    if not imports:
        requested = " of ".join(repr(name) for name in (kernel, workload) if name is not None)
        raise LookupError(f"the export holds no reference{requested and ' for '}{requested}")
    for key, table, provenance, names in imports:
        for target in [key] if key.variant else baselines.find_compatible_keys(key) or [key]:
            group = baselines.get_writable_group(target)
            group.replace_reference(table, provenance)
            group.update_kernel_names(names)
    return sum(groupby.count_rows(table) for _, table, _, _ in imports)


def _decode_kernels(kernels: list[_Kernel]) -> tuple[GroupedSums, Provenance, dict[int, KernelName]]:
    """Return the reference table, the provenance and the names of the imported `kernels`."""
    rows: dict[int, tuple[int, _Signature]] = {}
    names, runs, kernel_metadata = {}, {}, {}
    for entry in kernels:
        name = KernelName(*map(sanitize_label, (entry.kernel, entry.op_type, entry.task_type)))
        names[key := hash_kernel_name(name)] = name
        rows |= {int(signature.id, 16): (key, signature) for signature in entry.signatures}
        metadata = entry.learned_under
        labels = {sanitize_label(name): sanitize_label(value) for name, value in metadata.labels.items()}
        runs[run_id := repr(metadata)] = RunMetadata(labels, sanitize_label(metadata.host), "", metadata.hertz)
        kernel_metadata[key] = KernelMetadata(run_id)
    if len(rows) > MAX_REFERENCES:
        raise ValueError(f"a workload has {len(rows):,} signatures, limit is {MAX_REFERENCES:,}")
    keys = sorted(rows)
    kernel_keys, signatures = zip(*map(rows.__getitem__, keys), strict=True)
    table: GroupedSums = {
        "key": np.array(keys, np.uint64),
        "kernel": np.array(kernel_keys, np.uint64),
        "calls": np.array([entry.calls for entry in signatures]),
        "level": np.log([entry.typical_seconds * 1e9 for entry in signatures]),
        "fast": np.log([entry.fastest_seconds * 1e9 for entry in signatures]),
        "spread": np.array([entry.spread for entry in signatures]),
        "since": np.zeros(len(keys)),
    }
    return table, Provenance({DEVICE_KEY: kernel_metadata[key]} | kernel_metadata, runs), names
