"""Estimates the latency distribution of each signature on one device."""

from functools import cached_property

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from proftail.aggregation.core import groupby, signatures
from proftail.aggregation.core.groupby import GroupedSums
from proftail.aggregation.core.regression import MIN_COMPARED_CALLS, Evidence, classify_evidence, compute_noise_margin
from proftail.aggregation.core.signatures import MIN_SIGNATURE_CALLS, SIGNATURE_SKETCH, build_profile
from proftail.aggregation.live.compact_table import CompactTable
from proftail.aggregation.live.run_metadata import Provenance
from proftail.aggregation.live.window import MAX_CELLS

MIN_CALLS = 100
MIN_LATENCY_SHIFT = 0.05
_MAX_STEP_SECONDS = 3600.0  # The maximum weight of one slot, however long the pause before it.
_MAX_SPARSE_SHIFT = 0.25  # Limits the effect of one or two calls, which may be outliers.
_MIN_EARLY_SLOWDOWN = 0.14  # A natural logarithm: 15%.
_TAIL_SHARE = 0.05  # Half of what a profile trims.
_NEGLIGIBLE_SHARE = 1e-5
EMPTY_REFERENCE = groupby.create_empty_table("kernel", "calls", *signatures.LATENCY_COLUMNS, "since")


class BaselineEstimator(Struct, dict=True, eq=False):
    """One device's latency estimate. Only `missed_seconds` is mutated, so the cached `profile` stays valid."""

    # `calls` and `time` are weights; `seen` is a value of `sampled_seconds`.
    table: CompactTable = field(
        name="cells", default_factory=lambda: CompactTable(groupby.create_empty_table(*signatures.CELL_COLUMNS, "seen"))
    )
    sampled_seconds: float = field(name="clock", default=0.0)  # The duration of the sampled data.
    last_sample_time: float = field(name="latest", default=0.0)  # The Unix time of the newest sample.
    # The duration of the data that other devices have sampled since then.
    missed_seconds: float = field(name="missed", default=0.0)
    healthy_provenance: Provenance = field(name="healthy", default_factory=Provenance)
    # The votes for references that are not final: the first level of each signature, and its start time in `since`.
    votes: GroupedSums = field(name="votes", default_factory=lambda: EMPTY_REFERENCE)

    @property
    def cells(self) -> GroupedSums:
        return self.table.columns

    @cached_property
    def profile(self) -> GroupedSums:
        return build_profile(self.cells)

    def apply_sample(
        self, cells: GroupedSums, start_time: float, seconds: float, adapt_seconds: float
    ) -> BaselineEstimator:
        """Return a copy updated with `cells`, a slot that began at the Unix time `start_time` and lasted `seconds`."""
        step = max(seconds, min(start_time - self.last_sample_time, _MAX_STEP_SECONDS))
        sampled_seconds = self.sampled_seconds + step
        blended = self._blend_cells(cells, min(step / adapt_seconds, 0.5), sampled_seconds)
        freshness = np.exp2((blended["seen"] - sampled_seconds) / adapt_seconds)
        top_cells = signatures.select_top_cells(blended, MAX_CELLS, freshness)
        return replace(
            self,
            table=CompactTable(top_cells),
            sampled_seconds=sampled_seconds,
            missed_seconds=0.0,
            last_sample_time=max(start_time, self.last_sample_time),
        )

    def update_votes(self, start_time: float, window_seconds: float, reference: GroupedSums) -> BaselineEstimator:
        """Return a copy with the votes updated after the slot that began at `start_time`.

        A vote tracks the latency for `window_seconds`, and beyond that until it has `MIN_CALLS` calls.
        """
        current, votes = self.profile, self.votes
        since = groupby.lookup_values(votes, "since", current["key"], start_time)
        previous_calls = groupby.lookup_values(votes, "calls", current["key"], 0)
        in_time = since <= groupby.lookup_values(reference, "since", current["key"], start_time) + window_seconds
        is_open = np.where(
            previous_calls > 0, (start_time <= since + window_seconds) | (np.rint(previous_calls) < MIN_CALLS), in_time
        )
        open_votes = groupby.select_rows({c: current.get(c, since) for c in EMPTY_REFERENCE}, is_open)
        final_votes = groupby.select_rows(votes, np.isin(votes["key"], current["key"][~is_open]))
        return replace(self, votes=groupby.merge_tables([final_votes, open_votes]))

    def _blend_cells(self, new_cells: GroupedSums, rate: float, sampled_seconds: float) -> GroupedSums:
        """Return the cells merged with `new_cells`, at the adaptation `rate`.

        An established signature whose latency has changed takes no new calls, but shifts by `rate`: two latency levels
        in one baseline would look like noise, and the noise tolerance would hide the change. A rare signature can slow
        down before it is established. Its slow calls then count at its earlier level, so that it reaches `MIN_CALLS`
        with the healthy latency.
        """
        expected, observed = self.profile, build_profile(new_cells)
        previous_calls, level, spread = (
            groupby.lookup_values(expected, column, observed["key"], 0) for column in ("calls", "level", "spread")
        )
        established, shift = np.rint(previous_calls) >= MIN_CALLS, observed["level"] - level
        noise = np.maximum(compute_noise_margin(spread, observed["calls"]), MIN_LATENCY_SHIFT)
        has_shifted = established & (np.abs(shift) > noise)
        clipped_shift = np.clip(shift, -_MAX_SPARSE_SHIFT, _MAX_SPARSE_SHIFT)
        shift_factor = np.exp(
            rate * has_shifted * np.where(observed["calls"] < MIN_SIGNATURE_CALLS, clipped_shift, shift)
        )
        # Old weights also decay by `rate`, but never below `MIN_CALLS`, so a rare signature stays established.
        decay = np.maximum(1 - rate, MIN_CALLS / np.maximum(previous_calls, 1))
        factors = {"key": observed["key"], "calls": np.where(established & ~has_shifted, decay, 1)}
        slowed_early = (
            ~established
            & (previous_calls >= np.maximum(observed["calls"], MIN_COMPARED_CALLS))
            & (shift > np.maximum(noise, _MIN_EARLY_SLOWDOWN))
            & (classify_evidence(observed) == Evidence.SAME_SHAPES)
        )
        factors["calls"] = factors["calls"] + slowed_early * observed["calls"] / np.maximum(previous_calls, 1)
        factors["time"] = factors["calls"] * shift_factor

        keys, _, group_index = SIGNATURE_SKETCH.find_groups(self.cells)
        old_cells = self.cells | {
            c: self.cells[c] * groupby.lookup_values(factors, c, keys, 1)[group_index] for c in ("calls", "time")
        }
        if has_shifted.any():
            is_shifted = np.isin(keys, observed["key"][has_shifted])[group_index]
            rebucketed = SIGNATURE_SKETCH.compute_cell_keys(keys[group_index], old_cells["time"] / old_cells["calls"])
            old_cells["key"] = np.where(is_shifted, rebucketed, old_cells["key"])
            old_cells = groupby.sum_by_key(
                old_cells | {"seen": np.where(is_shifted, sampled_seconds, old_cells["seen"])}
            )
        new_cells = groupby.select_rows(
            new_cells, ~(has_shifted | slowed_early)[SIGNATURE_SKETCH.find_groups(new_cells)[2]]
        )
        new_cells |= {c: new_cells[c].astype(np.float64) for c in ("calls", "time")}
        return _prune_cells(
            groupby.merge_tables([old_cells, new_cells | {"seen": np.full(len(new_cells["key"]), sampled_seconds)}]),
            rate,
        )


def _prune_cells(cells: GroupedSums, rate: float) -> GroupedSums:
    """Return `cells` without the decayed ones. Each signature's outliers are merged, as only their count matters."""
    _, starts, group_index = SIGNATURE_SKETCH.find_groups(cells)
    weight = cells["calls"]
    cumulative_weight = np.cumsum(weight)
    total = np.bincount(group_index, weight)[group_index]
    weight_below = cumulative_weight - weight - (cumulative_weight - weight)[starts][group_index]
    keys = np.where(
        weight_below >= total * (1 - _TAIL_SHARE), cells["key"] | SIGNATURE_SKETCH.last_bucket, cells["key"]
    )
    # New cells enter with weight `rate`, so the threshold for dropping decayed cells must be well below it.
    retained_rows = np.flatnonzero(weight > total * rate * _NEGLIGIBLE_SHARE)
    return groupby.sum_by_key(groupby.select_rows(cells | {"key": keys}, retained_rows))


def compute_median_profile(profiles: list[GroupedSums]) -> GroupedSums:
    """Return the weighted median of `profiles`, with `kernel` and `calls`, for signatures that have `MIN_CALLS`."""
    keys, calls, latency = signatures.align_profiles(profiles, 0)
    order = np.argsort(latency, axis=1)
    votes = np.take_along_axis(np.minimum(calls, MIN_CALLS)[np.newaxis], order, 1).round(3).cumsum(1)
    middle = np.argmax(votes >= votes[:, -1:] / 2, axis=1, keepdims=True)
    median = np.take_along_axis(latency, np.take_along_axis(order, middle, 1), 1)[:, 0]
    kernel = groupby.merge_tables({c: device_profile[c] for c in ("key", "kernel")} for device_profile in profiles)[
        "kernel"
    ]
    usable = np.rint(calls.sum(0)) >= MIN_CALLS
    extra_columns = {"kernel": kernel[usable], "calls": calls.sum(0)[usable]}
    return signatures.build_reference(keys, median, usable) | extra_columns
