"""Detects renames, fusions and splits: new kernels at the sequence positions of missing ones."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby
from statistics import fmean
from typing import Literal, NamedTuple

MAX_KERNELS = 32  # On either side of a replacement.

_CONTEXT_LENGTH = 2  # The kernels on each side that identify a position.
_MAX_CONTEXTS = 50  # The number of contexts that are examined for one run of new kernels.

Names = tuple[str, ...]
_Times = dict[tuple[int, int], int]  # By sequence and position.
Calls = Sequence[tuple[str, int]]
"""Consecutive kernels, each with its duration in nanoseconds."""


class KernelReplacement(NamedTuple):
    """A sequence of BEFORE's kernels and the new kernels that replace it."""

    before: Names
    after: Names
    occurrences: float  # How often it ran in AFTER.
    before_ns: float  # The mean time of one occurrence.
    after_ns: float

    @property
    def kind(self) -> Literal["rename", "fusion", "split"]:
        length_delta = len(self.after) - len(self.before)
        return "split" if length_delta > 0 else "fusion" if length_delta else "rename"

    @property
    def delta_ns(self) -> float:
        return self.occurrences * (self.after_ns - self.before_ns)


def find_replacements(
    before: Sequence[Calls], after: Sequence[Calls], new: Mapping[str, int], missing: Mapping[str, float]
) -> list[KernelReplacement]:
    """Return the replacements, by descending absolute time delta.

    `new` has AFTER's call count of each new kernel, and `missing` its call deficit of the others.
    """
    contexts: dict[Names, Counter[tuple[Names, Names]]] = defaultdict(Counter)
    times: dict[Names, list[int]] = defaultdict(list)
    for calls in after:
        for run, context, time_ns in _iter_new_kernel_runs(new.keys(), calls):
            contexts[run][context] += 1
            times[run].append(time_ns)
    sampled = Counter(name for calls in after for name, _ in calls)
    prefixes = {prefix for counts in contexts.values() for prefix, _ in counts}
    candidates = _find_missing_kernel_runs(before, prefixes, missing.keys())
    replacements = []
    for run, counts in contexts.items():
        count = counts.total() * new[run[0]] / sampled[run[0]]
        votes: Counter[Names] = Counter()
        old_times: dict[Names, _Times] = defaultdict(dict)
        for context, context_count in counts.most_common(_MAX_CONTEXTS):
            for old, durations in candidates[context].items():
                if all(missing[name] >= count * n / 2 for name, n in Counter(old).items()):
                    votes[old] += context_count
                    old_times[old] |= durations
        if votes:
            old = min(votes, key=lambda old: (-votes[old], len(old)))
            if 2 * votes[old] > sum(times for _, times in counts.most_common(_MAX_CONTEXTS)):
                means = fmean(old_times[old].values()), fmean(times[run])
                replacements.append(KernelReplacement(old, run, count, *means))
    return sorted(replacements, key=lambda replacement: (-abs(replacement.delta_ns), replacement.after))


def _iter_new_kernel_runs(new: Collection[str], calls: Calls) -> Iterator[tuple[Names, tuple[Names, Names], int]]:
    """Yield each run of new kernels, its context (the old kernels before and after it) and its nanoseconds."""
    runs = [tuple(group) for _, group in groupby(calls, lambda call: call[0] in new)]
    names = [tuple(name for name, _ in run) for run in runs]
    for index, run in enumerate(names):
        if run[0] in new and len(run) <= MAX_KERNELS:
            prefix = names[index - 1][-_CONTEXT_LENGTH:] if index else ()
            suffix = names[index + 1][:_CONTEXT_LENGTH] if index + 1 < len(runs) else ()
            yield run, (prefix, suffix), sum(time_ns for _, time_ns in runs[index])


def _find_missing_kernel_runs(
    sequences: Sequence[Calls], prefixes: Collection[Names], missing: Collection[str]
) -> dict[tuple[Names, Names], dict[Names, _Times]]:
    """Return the runs of `missing` kernels and the time of each occurrence, by context. Only `prefixes` may precede
    them.
    """
    runs_by_context: dict[tuple[Names, Names], dict[Names, _Times]]
    runs_by_context = defaultdict(lambda: defaultdict(dict))
    for sequence_index, calls in enumerate(sequences):
        names = tuple(name for name, _ in calls)
        for start in range(len(names)):
            reversed_prefixes = _list_prefixes(names[max(start - _CONTEXT_LENGTH, 0) : start][::-1])
            if not (matching_prefixes := [prefix[::-1] for prefix in reversed_prefixes if prefix[::-1] in prefixes]):
                continue
            time_ns = 0
            for end in range(start + 1, min(start + MAX_KERNELS, len(names)) + 1):
                if names[end - 1] not in missing:
                    break
                time_ns += calls[end - 1][1]
                for suffix in _list_prefixes(names[end : end + _CONTEXT_LENGTH]):
                    for prefix in matching_prefixes:
                        runs_by_context[prefix, suffix][names[start:end]][sequence_index, start] = time_ns
    return runs_by_context


def _list_prefixes(names: Names) -> list[Names]:
    """Return the prefixes of `names`. A shorter one matches a context that another run of new kernels, or the end,
    truncates.
    """
    return [names[:length] for length in range(1, len(names) + 1)] or [()]
