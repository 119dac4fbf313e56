"""Chooses the `device` label of a batch.

Every container may number its devices from 0. Owners of one device id that run concurrently get the labels `0`, `0/1`,
`0/2` and so on. An owner that replaces another reuses its label, so restarts add no series.
"""

from collections.abc import Container, Iterator, Mapping
from itertools import count
from typing import NamedTuple

SEPARATOR = "/"
MAX_OWNERS = 64  # Per label.
_ACTIVE_RUN_MARGIN_NS = 60 * 10**9  # The data of a run that has not ended may trail another run's by this much.


class DeviceOwner(NamedTuple):
    """A pod, job or host that uses a device id, and the range of its executions' end times."""

    identity: tuple[str, str, str, str]  # Host, namespace, job id and pod. An unknown field is empty.
    run_id: str  # Of its latest batch.
    first_ns: int  # `END_OF_TIME` if no execution has a timestamp.
    last_ns: int

    def conflicts_with(self, other: DeviceOwner, margin_ns: int = 0) -> bool:
        """Return whether `other` is known to be a different owner, and its range plus `margin_ns` overlaps this one."""
        is_different = any(a and b and a != b for a, b in zip(self.identity, other.identity, strict=True))
        return is_different and self.first_ns <= other.last_ns + margin_ns and other.first_ns <= self.last_ns


class LabelChoice(NamedTuple):
    label: str
    previous_label: str | None  # None for a new owner.
    owner: DeviceOwner  # With the range of all its batches.


def choose_label(
    device_id: int, owner: DeviceOwner, owners_by_label: Mapping[str, list[DeviceOwner]], active_run_ids: Container[str]
) -> LabelChoice:
    """Return the label for a batch of `owner`. `owners_by_label` has one workload's owners, in order of admission.

    An owner keeps its label until it conflicts with one that was admitted earlier.
    """
    previous_label = None
    for label, owners in owners_by_label.items():
        for index, known in enumerate(owners if label.partition(SEPARATOR)[0] == str(device_id) else ()):
            if known.identity == owner.identity:
                previous_label = label
                owner = owner._replace(
                    first_ns=min(owner.first_ns, known.first_ns), last_ns=max(owner.last_ns, known.last_ns)
                )
                if not any(map(owner.conflicts_with, owners[:index])):
                    return LabelChoice(label, label, owner)
    free_labels = (
        label
        for label in _iter_labels(device_id)
        if not any(
            owner.conflicts_with(other, _ACTIVE_RUN_MARGIN_NS * (other.run_id in active_run_ids))
            for other in owners_by_label.get(label, ())
        )
    )
    return LabelChoice(next(free_labels), previous_label, owner)


def _iter_labels(device_id: int) -> Iterator[str]:
    yield str(device_id)
    yield from (f"{device_id}{SEPARATOR}{index}" for index in count(1))
