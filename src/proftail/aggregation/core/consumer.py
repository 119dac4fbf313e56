"""The interface between the read loop of the one-shot commands and their analyses."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

from proftail.aggregation.core.config import RunOrigin
from proftail.parsers.base import ParserOutput
from proftail.parsers.batch import Batch
from proftail.parsers.benchmark_result import BenchmarkResult
from proftail.parsers.host_calls import HostCalls


class Consumer:
    """Receives one run at a time: `start_run`, any number of `add_output` calls, then `finish_run`.

    A subclass overrides the methods that it needs. The lazy parts of a batch and of host calls are
    valid only during the call.
    """

    NEEDS_TRANSFERS: ClassVar[bool] = False  # Parsers set `Batch.transfers` only if a consumer needs it.

    def start_run(self, origin: RunOrigin) -> None:
        """Begin the run at `origin.path`."""

    def add_output(self, output: ParserOutput) -> None:
        """Dispatch the parts of one parser output to the three methods below."""
        self.add_results(output.results)
        for calls in output.host_calls:
            self.add_host_calls(calls)
        for batch in output.batches:
            self.add_batch(batch)

    def add_results(self, results: Sequence[BenchmarkResult]) -> None:
        """Add benchmark results, in the parser's order."""

    def add_host_calls(self, calls: HostCalls) -> None:
        """Add host API calls."""

    def add_batch(self, batch: Batch) -> None:
        """Add executions of one device."""

    def finish_run(self) -> None:
        """Flush whatever is buffered for the current run."""


class MergeableConsumer(Consumer, ABC):
    """A consumer whose runs can be read independently, in any process.

    The read loop sends each run to a partial result, and merges those in run order. A partial result
    must be picklable both before and after its run. An instance takes either runs or merges, not both.
    """

    @abstractmethod
    def create_partial(self, origin: RunOrigin) -> Self:
        """Return an empty consumer with the same configuration, for the run at `origin.path`."""

    @abstractmethod
    def merge_partial(self, partial: Self) -> None:
        """Add a partial result whose run has finished."""
