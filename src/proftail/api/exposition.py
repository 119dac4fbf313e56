"""Renders the `/metrics` response for the runs below some paths, for `report --format prometheus`."""

import time

from proftail.aggregation.core.config import RunOrigin
from proftail.aggregation.core.consumer import Consumer
from proftail.aggregation.core.execution_table import KernelTrait, compute_tokens
from proftail.aggregation.live.aggregator import Aggregator
from proftail.api.input import ProfileInput, check_step_kernel
from proftail.config.settings import Settings
from proftail.exporters.prometheus import render_families
from proftail.parsers.base import ParserOutput


class _LiveAggregation(Consumer):
    """Sends runs to the daemon's aggregator, all at the time of construction."""

    def __init__(self, settings: Settings) -> None:
        self.aggregator, self.now = Aggregator(settings.create_aggregator_options()), time.time()
        self.step_kernel, self.has_step_kernel = settings.step_kernel or "", False
        self._normalizer = settings.create_name_normalizer()
        self._origin = RunOrigin("", "")

    def start_run(self, origin: RunOrigin) -> None:
        self._origin = origin

    def add_output(self, output: ParserOutput) -> None:
        """Add `output` to the aggregator, and record whether the step kernel occurs in it."""
        self.aggregator.add_output(self._origin, output, self.now)
        for batch in output.batches if self.step_kernel else ():
            named = self._normalizer.normalize_batch(batch)
            self.has_step_kernel |= bool(
                (compute_tokens(named, self.step_kernel)[named.index] & int(KernelTrait.STEP_KERNEL)).any()
            )

    def finish_run(self) -> None:
        self.aggregator.end_run(self._origin.run_id)


def render_metrics(profile: ProfileInput) -> tuple[bytes, list[str]]:
    """Return the Prometheus text and the warnings. Raises `UserError` if no run has data."""
    aggregation = _LiveAggregation(profile.settings)
    errors = profile.read_runs(aggregation).errors  # Losses are metrics here, not warnings.
    text = render_families(
        [*aggregation.aggregator.build_snapshot(aggregation.now).families, *profile.self_metrics.build_families()]
    )
    return text, check_step_kernel(aggregation.step_kernel, aggregation.has_step_kernel) + errors
