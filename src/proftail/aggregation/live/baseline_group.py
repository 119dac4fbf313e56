"""The baseline and the reference of one workload on one kind of chip.

Each device has its own estimator, and the *baseline* is the median over devices, so one slow device cannot distort it.
The *reference* is the same median of each device's first usable latency, regardless of read order. After that it
changes only when it is accepted or imported.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from proftail.aggregation.core import groupby
from proftail.aggregation.core.config import AggregatorOptions
from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.core.names import KernelName
from proftail.aggregation.core.regression import DEVICE_KEY
from proftail.aggregation.core.signatures import LATENCY_COLUMNS, SIGNATURE_SKETCH
from proftail.aggregation.live.baseline_estimator import EMPTY_REFERENCE, BaselineEstimator, compute_median_profile
from proftail.aggregation.live.compact_table import CompactTable
from proftail.aggregation.live.run_metadata import KernelMetadata, Provenance, RunMetadata
from proftail.parsers.batch import Keys

MAX_REFERENCES = 16_384
EMPTY_BASELINE = groupby.create_empty_table("kernel", "calls", *LATENCY_COLUMNS)


class BaselineSample(NamedTuple):
    """The input to a baseline from one slot that has left its window."""

    cells: GroupedSums
    start_time: float  # The Unix time at which the slot began.
    seconds: float
    provenance: Provenance
    slow_kernels: set[int] | None  # The kernels that were slower than their baseline then, or None if unknown.


def alias_signatures(table: GroupedSums, replacements: Mapping[int, int], bits: int = 0) -> GroupedSums:
    """Return `table` with the rows of each old signature copied to its new key, unless that key has rows.

    `replacements` maps new keys to old keys. The lowest `bits` bits of a table key are not part of the signature.
    """
    if not replacements:
        return table
    old, new = (np.fromiter(side, np.uint64, len(replacements)) for side in (replacements.values(), replacements))
    signature_keys: Keys = table["key"] >> np.uint64(bits)
    aliases = groupby.select_rows({"key": old, "new": new}, np.argsort(old))
    aliases = groupby.select_rows(aliases, ~np.isin(aliases["new"], signature_keys))
    alias_rows, has_alias = groupby.locate_keys(aliases["key"], signature_keys)
    copies = groupby.select_rows(table, has_alias)
    copies["key"] = aliases["new"][alias_rows[has_alias]] << bits | copies["key"] & (1 << bits) - 1
    return groupby.merge_tables([table, groupby.sum_by_key(copies)])


class BaselineGroup(Struct, dict=True, eq=False):
    """Per-device estimators, their baseline and the reference. Tables are copy-on-write, so `is` detects changes."""

    # By device, least recently updated first.
    estimators: dict[str, BaselineEstimator] = field(name="learners", default_factory=dict)
    # `since` is a Unix time. State from version 1 has no columns here.
    reference: GroupedSums = field(name="reference", default_factory=lambda: EMPTY_REFERENCE)
    reference_provenance: Provenance = field(name="accepted", default_factory=Provenance)
    names: dict[int, KernelName] = field(name="names", default_factory=dict)

    def apply_options(self, options: AggregatorOptions) -> Self:
        """Compute the baseline, and make it the reference if none was stored. Call this before any other method."""
        self._options = options
        self.recompute_baseline()
        if not self.reference:
            since = self._last_sample_time - 2 * options.window_seconds
            self.reference = self.baseline | {"since": np.full(groupby.count_rows(self.baseline), since)}
        self.update_kernel_names({})
        return self

    def add_sample(self, device: str, sample: BaselineSample, names: Mapping[int, KernelName]) -> None:
        """Add `sample` to the estimator of `device`, and update the baseline and the reference."""
        previous = self.estimators.pop(device, None) or self._create_estimator(sample.start_time)
        adapt_seconds = self._options.baseline_adapt_seconds
        estimator = previous.apply_sample(sample.cells, sample.start_time, sample.seconds, adapt_seconds)
        estimator = replace(
            estimator,
            healthy_provenance=previous.healthy_provenance.merge_sample(sample.provenance, sample.slow_kernels),
        )
        estimator = estimator.update_votes(sample.start_time, self._options.window_seconds, self.reference)
        self._age_other_estimators(estimator.sampled_seconds - previous.sampled_seconds)
        self.estimators[device] = estimator
        self.recompute_baseline()
        self._update_reference(sample.provenance)
        self.update_kernel_names(names)

    def recompute_baseline(self) -> None:
        profiles = [estimator.profile for estimator in self.estimators.values()]
        self.baseline = compute_median_profile(profiles) if profiles else EMPTY_BASELINE

    def update_kernel_names(self, names: Mapping[int, KernelName]) -> None:
        kernels = np.union1d(self.reference["kernel"], self.baseline["kernel"]).tolist()
        self.names = {k: name for k in kernels if (name := names.get(k) or self.names.get(k))}

    def get_healthy_provenance(self, device: str) -> Provenance:
        """Return the provenance of the device's last healthy samples, or another device's if it has no estimator
        yet.
        """
        estimator = self.estimators.get(device) or next(reversed(self.estimators.values()), BaselineEstimator())
        return estimator.healthy_provenance

    def update_run_metadata(self, device: str, run_id: str, metadata: RunMetadata) -> None:
        self.reference_provenance.update_run_metadata(run_id, metadata)
        if device in self.estimators:
            self.estimators[device].healthy_provenance.update_run_metadata(run_id, metadata)

    def migrate_signatures(self, replacements: Mapping[int, int]) -> None:
        """Initialize each new signature from the old one that it replaces. `replacements` maps new keys to old keys."""
        for device, estimator in self.estimators.items():
            # The new signature's own cells are too few for a baseline, and may already be slow.
            is_new_signature = np.isin(
                estimator.cells["key"] >> SIGNATURE_SKETCH.bits, np.fromiter(replacements, np.uint64)
            )
            cells = alias_signatures(
                groupby.select_rows(estimator.cells, ~is_new_signature), replacements, SIGNATURE_SKETCH.bits
            )
            self.estimators[device] = replace(estimator, table=CompactTable(cells))
        self.reference = alias_signatures(self.reference, replacements)
        self._close_votes(np.fromiter(replacements, np.uint64))
        self.recompute_baseline()

    def remove_kernels(self, kernels: Keys) -> None:
        """Remove `kernels` from every estimator and from the reference, and recompute the baseline."""

        def exclude_kernels(table: GroupedSums) -> GroupedSums:
            return groupby.select_rows(table, ~np.isin(table["kernel"], kernels))

        for device, estimator in self.estimators.items():
            self.estimators[device] = replace(
                estimator, table=CompactTable(exclude_kernels(estimator.cells)), votes=exclude_kernels(estimator.votes)
            )
        self.reference = exclude_kernels(self.reference)
        self.recompute_baseline()

    def replace_reference(self, table: GroupedSums, provenance: Provenance) -> None:
        """Replace the reference of the kernels in `table`."""
        retained = groupby.select_rows(self.reference, ~np.isin(self.reference["kernel"], table["kernel"]))
        retained = groupby.select_rows(retained, ~np.isin(retained["key"], table["key"]))
        self.reference = groupby.merge_tables([retained, table])
        self._record_provenance(table["kernel"], provenance, replaces_all=not groupby.count_rows(retained))
        self._close_votes(table["key"])

    def rewind_clock(self, now: float) -> None:
        """Reset the timestamps after `now`, which would block estimation after a backward clock step."""
        self.estimators = {
            d: replace(e, last_sample_time=min(e.last_sample_time, now)) for d, e in self.estimators.items()
        }
        since = self.reference["since"]
        self._close_votes(self.reference["key"][since > now])
        closed_since = now - 2 * self._options.window_seconds
        self.reference = self.reference | {"since": np.where(since > now, closed_since, since)}

    @property
    def _last_sample_time(self) -> float:
        return max((estimator.last_sample_time for estimator in self.estimators.values()), default=0.0)

    def _close_votes(self, keys: Keys) -> None:
        """Remove the votes on the signatures `keys` from every estimator."""
        for device, estimator in self.estimators.items():
            if (closed := np.isin(estimator.votes["key"], keys)).any():
                self.estimators[device] = replace(estimator, votes=groupby.select_rows(estimator.votes, ~closed))

    def _update_reference(self, provenance: Provenance) -> None:
        """Set the reference to the median vote. Votes stay open a while, for devices with an unread backlog."""
        old, oldest = self.reference, self._last_sample_time - self._options.baseline_adapt_seconds
        self._close_votes(old["key"][old["since"] < oldest])
        votes = [item.votes for item in self.estimators.values() if groupby.count_rows(item.votes)]
        if not votes or not groupby.count_rows(new := compute_median_profile(votes)):
            return
        earliest = groupby.merge_tables({"key": item["key"], "min": item["since"]} for item in votes)
        new["since"] = groupby.lookup_values(earliest, "min", new["key"])
        retained = groupby.select_rows(old, ~np.isin(old["key"], new["key"]))
        table = groupby.merge_tables([retained, new])
        if groupby.count_rows(table) > MAX_REFERENCES:  # Evict the signatures that no longer run first.
            in_use = np.isin(table["key"], self.baseline["key"])
            order = np.lexsort((table["since"], ~in_use))
            table = groupby.select_rows(table, np.sort(order[:MAX_REFERENCES]))
        self.reference = table
        if len(new_kernels := np.setdiff1d(new["kernel"], old["kernel"])):
            self._record_provenance(new_kernels, provenance, replaces_all=not groupby.count_rows(old))

    def _record_provenance(self, kernels: Keys, provenance: Provenance, replaces_all: bool) -> None:
        """Record `provenance` as the origin of the reference of `kernels`, or of the whole reference if
        `replaces_all`.
        """
        if replaces_all:
            self.reference_provenance = provenance.replace_kernels(provenance.kernels, provenance)
            return
        current = {DEVICE_KEY, *self.reference["kernel"].tolist()}
        metadata_by_kernel: dict[int, KernelMetadata] = {
            DEVICE_KEY: self.reference_provenance.get_metadata(DEVICE_KEY)[1],
            **self.reference_provenance.kernels,
        }
        metadata_by_kernel |= {key: provenance.get_metadata(key)[1] for key in kernels.tolist()}
        metadata_by_kernel = {
            key: kernel_metadata for key, kernel_metadata in metadata_by_kernel.items() if key in current
        }
        self.reference_provenance = self.reference_provenance.replace_kernels(metadata_by_kernel, provenance)

    def _create_estimator(self, start_time: float) -> BaselineEstimator:
        """Return the estimator for a new device: a copy of one from an earlier run, if there is one.

        Otherwise a slow run on new devices would dominate the median within minutes.
        """
        others = [estimator for _, estimator in sorted(self.estimators.items())]
        earlier = [
            estimator for estimator in others if estimator.last_sample_time < start_time - self._options.window_seconds
        ]
        if not earlier:
            return BaselineEstimator(last_sample_time=start_time)
        return replace(earlier[len(others) % len(earlier)], votes=EMPTY_REFERENCE)

    def _age_other_estimators(self, step: float) -> None:
        """Age the other estimators by `step` seconds and evict stale ones, which would bias the median indefinitely."""
        others = list(self.estimators.items())
        for device, estimator in others:
            if estimator.missed_seconds > self._options.baseline_adapt_seconds:
                del self.estimators[device]
            estimator.missed_seconds += step / len(others)
