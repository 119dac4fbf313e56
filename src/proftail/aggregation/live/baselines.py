"""The host's baseline groups, by workload, chip and chip variant."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct, field

from proftail.aggregation.core.config import AggregatorOptions
from proftail.aggregation.core.names import KernelName
from proftail.aggregation.live.baseline_group import BaselineGroup, BaselineSample
from proftail.aggregation.live.stragglers import is_compatible_variant
from proftail.parsers.state import decode_state, encode_state

MAX_ESTIMATORS = 128
MAX_BASELINE_GROUPS = 128


class BaselineGroupKey(NamedTuple):
    workload: str
    chip: str
    variant: str  # Empty where unknown.


class BaselineRegistry(Struct, dict=True, eq=False):
    """The most recently updated `MAX_BASELINE_GROUPS` groups, with at most `MAX_ESTIMATORS` estimators in all."""

    groups: dict[BaselineGroupKey, BaselineGroup] = field(
        name="pools", default_factory=dict
    )  # Least recently updated first.

    def apply_options(self, options: AggregatorOptions) -> None:
        """Set the attributes that are not stored. Call this before any other method."""
        self._options = options
        self._empty_group = BaselineGroup().apply_options(options)
        for group in self.groups.values():
            group.apply_options(options)

    def find_compatible_keys(self, key: BaselineGroupKey) -> list[BaselineGroupKey]:
        """Return the keys of the groups with the workload and chip of `key` and a compatible variant."""
        return [k for k in self.groups if k[:2] == key[:2] and is_compatible_variant(k.variant, key.variant)]

    def get_group(self, key: BaselineGroupKey) -> BaselineGroup:
        """Return the group to compare with, which may be empty. The caller must not modify it."""
        return self.groups.get(self._resolve_key(key), self._empty_group)

    def get_writable_group(self, key: BaselineGroupKey) -> BaselineGroup:
        """Return the group to modify. A new variant's group starts as a copy of the unknown variant's."""
        resolved_key = self._resolve_key(key)
        key = key if key.variant else resolved_key
        group = self.groups.pop(key, None)
        if group is None:
            template = self.groups.get(resolved_key, self._empty_group)
            group = decode_state(encode_state(template), BaselineGroup).apply_options(self._options)
        self.groups[key] = group
        if len(self.groups) > MAX_BASELINE_GROUPS:
            del self.groups[next(iter(self.groups))]
        return group

    def add_sample(
        self, key: BaselineGroupKey, device: str, sample: BaselineSample, names: Mapping[int, KernelName]
    ) -> None:
        """Add `sample` to the group `key`, and evict the least recently updated estimators beyond the limit."""
        self.get_writable_group(key).add_sample(device, sample, names)
        while sum(len(group.estimators) for group in self.groups.values()) > MAX_ESTIMATORS:
            oldest_group = next(group for group in self.groups.values() if group.estimators)
            del oldest_group.estimators[next(iter(oldest_group.estimators))]
            oldest_group.recompute_baseline()

    def _resolve_key(self, key: BaselineGroupKey) -> BaselineGroupKey:
        return key if key in self.groups else min(self.find_compatible_keys(key), default=key)
