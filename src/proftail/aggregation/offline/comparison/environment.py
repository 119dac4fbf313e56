"""The hardware and software environment that each side of a comparison records."""

from collections import defaultdict
from typing import NamedTuple

from proftail.parsers.batch import Batch

_CLOCK_TOLERANCE = 0.01


class EnvironmentDifference(NamedTuple):
    """An environment property whose value differs between the two sides."""

    fact: str
    before: str
    after: str


class ProfileEnvironment:
    """The chips, software versions, profiler levels and core frequencies of one side's batches."""

    def __init__(self) -> None:
        self._values: dict[str, set[str]] = defaultdict(set)
        self._hertz: set[float] = set()

    def add_batch(self, batch: Batch) -> None:
        """Record the chip, software versions, profiler level and core frequency of `batch`."""
        device = batch.device
        for property_name, value in {
            "chip": device.chip,
            "chip_variant": device.variant,
            "cann_version": device.cann_version,
            "driver_version": device.driver_version,
            "level": "" if device.level is None else str(device.level),
        }.items():
            self._values[property_name] |= {value} - {""}
        self._hertz |= {batch.core_hertz} - {0}

    def merge_partial(self, other: ProfileEnvironment) -> None:
        for property_name, values in other._values.items():
            self._values[property_name] |= values
        self._hertz |= other._hertz

    def find_differences(self, after: ProfileEnvironment) -> list[EnvironmentDifference]:
        """Return the properties that differ in `after`. One that only one side records is not a difference."""
        differences = [
            EnvironmentDifference(property_name, ", ".join(sorted(old)), ", ".join(sorted(new)))
            for property_name, old in self._values.items()
            if old and (new := after._values[property_name]) and old != new
        ]
        before_hertz, after_hertz = min(self._hertz, default=0), min(after._hertz, default=0)
        if before_hertz and after_hertz and abs(after_hertz / before_hertz - 1) > _CLOCK_TOLERANCE:
            differences.append(
                EnvironmentDifference("core_clock", f"{before_hertz / 1e6:.0f} MHz", f"{after_hertz / 1e6:.0f} MHz")
            )
        return differences
