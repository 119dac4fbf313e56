import numpy as np
import pytest

from proftail.daemon.tailing.deduplication.coverage import MAX_SPANS, Coverage
from proftail.daemon.tailing.run_state import decode_part, encode_parts


@pytest.mark.parametrize("seed", range(5))
def test_coverage_contains_exactly_the_counted_executions(seed):
    rng = np.random.default_rng(seed)
    starts = np.cumsum(rng.integers(1, 1000, 5000))
    # An execution is reported when it ends, which is up to 20 positions after its start.
    order = np.argsort(np.arange(5000) + rng.integers(0, 20, 5000), kind="stable")
    is_counted, coverage = rng.random(5000) > 0.01, Coverage()
    for number, rows in enumerate(np.array_split(order, 25)):
        if number in (7, 24):
            is_counted[rows] = False
            coverage.mark_gap()
        else:
            coverage.add_executions(starts[rows], is_counted[rows])
        coverage = decode_part(encode_parts(coverage), Coverage)
    # Directly after a gap, an execution that started before its neighbours covers those in its span.
    is_near_gap = abs(np.arange(5000) - 1600) < 20
    is_covered = coverage.contains_starts(starts)
    assert (is_covered == is_counted)[~is_near_gap].all()
    assert is_covered[is_counted].all()


def test_coverage_above_max_spans_keeps_every_counted_execution():
    starts, coverage = np.arange(1, 10 * MAX_SPANS), Coverage()
    coverage.add_executions(starts, starts % 2 == 0)
    assert len(coverage.spans) == MAX_SPANS
    assert coverage.contains_starts(starts[1::2]).all()
