"""A first pass over the input, which collects the values needed before the first row is written or filtered."""

from proftail.aggregation.core.collectives.matching import Window, match_collectives
from proftail.aggregation.core.collectives.recorder import CollectiveRecorder
from proftail.aggregation.core.config import RunOrigin
from proftail.aggregation.core.consumer import MergeableConsumer
from proftail.aggregation.core.names import KernelNameNormalizer
from proftail.aggregation.core.run_analyzer import RunAnalyzer, StepRow
from proftail.api.input import ProfileInput, check_step_kernel
from proftail.common.errors import UserError
from proftail.exporters.reports.dump import EXPORTED_KINDS
from proftail.parsers.batch import END_OF_TIME, Batch, CounterKey, Ints
from proftail.parsers.host_calls import HostCalls

type StepsByRun = dict[str, dict[int, list[StepRow]]]  # By run path and device id.


class Prescan(MergeableConsumer):
    """Collects the steps, the available counters and the earliest timestamp."""

    def __init__(
        self, normalizer: KernelNameNormalizer, step_kernel: str, include_host_calls: bool, include_collectives: bool
    ) -> None:
        self.counter_keys: set[CounterKey] = set()
        self.steps: StepsByRun = {}
        self.start_ns = END_OF_TIME  # Of any start or launch, and with `include_host_calls` of any host call.
        self.has_executions = self.follows_step_kernel = False
        self._analyzer = RunAnalyzer(normalizer, step_kernel)
        self._include_host_calls = include_host_calls
        self._origin = RunOrigin("", "")
        self._collectives = CollectiveRecorder() if include_collectives else None

    def create_partial(self, origin: RunOrigin) -> Prescan:
        analyzer = self._analyzer
        return Prescan(analyzer.namer, analyzer.step_kernel, self._include_host_calls, self._collectives is not None)

    def merge_partial(self, partial: Prescan) -> None:
        """Add the results of `partial`, a prescan of other runs."""
        self.counter_keys |= partial.counter_keys
        self.steps |= partial.steps
        self.start_ns = min(self.start_ns, partial.start_ns)
        self.has_executions |= partial.has_executions
        self.follows_step_kernel |= partial.follows_step_kernel
        if self._collectives and partial._collectives:
            self._collectives.merge_partial(partial._collectives)

    def start_run(self, origin: RunOrigin) -> None:
        self._origin = origin

    def add_batch(self, batch: Batch) -> None:
        """Record the counter keys, earliest time and collectives of `batch`, and whether it has rows to export."""
        analyzed = self._analyzer.add_batch(batch)
        if self._collectives:
            self._collectives.add_batch(batch, analyzed)
        named = analyzed.named
        self.has_executions = self.has_executions or any(kind in EXPORTED_KINDS for kind in named.kinds.tolist())
        self.counter_keys.update(
            counter_key for counter_key, (_, denominator) in (batch.counters or {}).items() if denominator.any()
        )
        self._update_start(batch.start_ns)
        self._update_start(batch.launch_ns)

    def add_host_calls(self, calls: HostCalls) -> None:
        if self._include_host_calls:
            self._update_start(calls.get_intervals().start_ns)

    def finish_run(self) -> None:
        analyses = self._analyzer.finish_run()
        if self._collectives:
            self._collectives.finish_run(self._origin, analyses)
        for device_id, analysis in analyses.items():
            self.steps.setdefault(self._origin.path, {})[device_id] = analysis.steps
            self.follows_step_kernel |= analysis.follows_step_kernel

    def match_windows(self) -> list[Window]:
        """Return the matched collectives, or no windows without `include_collectives`."""
        return match_collectives(self._collectives.runs if self._collectives else ())

    def select_steps(self, step: int | range) -> StepsByRun:
        """Return the steps with that number or those numbers. Raises `UserError` if there is none."""
        selected = range(step, step + 1) if isinstance(step, int) else step
        numbers = [row.number for run in self.steps.values() for rows in run.values() for row in rows]
        if not numbers:
            raise UserError("--step: no steps are marked, and none could be inferred; see --step-kernel")
        if not any(number in selected for number in numbers):
            raise UserError(f"--step: there is no such step; they run from {min(numbers)} to {max(numbers)}")
        return {
            path: {device_id: [row for row in rows if row.number in selected] for device_id, rows in run.items()}
            for path, run in self.steps.items()
        }

    def _update_start(self, times_ns: Ints) -> None:
        self.start_ns = int(times_ns.min(initial=self.start_ns, where=times_ns > 0))


def prescan_input(
    profile: ProfileInput,
    step_kernel: str,
    include_host_calls: bool = False,
    jobs: int | None = 1,
    include_collectives: bool = False,
) -> tuple[Prescan, list[str]]:
    """Return the prescan of `profile` and its warnings. Raises `UserError` if it has no executions."""
    prescan = Prescan(profile.settings.create_name_normalizer(), step_kernel, include_host_calls, include_collectives)
    warnings = profile.read_runs(prescan, jobs=jobs).warnings
    require_executions(profile, prescan.has_executions)
    return prescan, check_step_kernel(step_kernel, prescan.follows_step_kernel) + warnings


def require_executions(profile: ProfileInput, has_executions: bool) -> None:
    """Raise `UserError`, naming the paths of `profile`, unless `has_executions`."""
    if not has_executions:
        paths = ", ".join(profile.paths)
        raise UserError(f"{paths}: no kernel executions to list; `proftail report` shows what is there")
