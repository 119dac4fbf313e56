"""`python -m benchmarks.invariant` runs many more schedules."""

import pytest

from tests.daemon.invariant.schedule import Schedule

# Seeds that once exposed a fault.
REGRESSION_SEEDS = [
    42,
    71,
    84,
    94,
    128,
    146,
    241,
    254,
    294,
    300,
    325,
    412,
    428,
    429,
    498,
    654,
    710,
    712,
    1014,
    1281,
    1911,
]
REGRESSION_SEEDS += [2025, 2505, 2571, 10004, 20403, 21254, 21793, 31374, 31806, 50551]
REGRESSION_SEEDS += [3093, 3126, 5359]
REGRESSION_SEEDS += [5295, 5531, 5572, 5817, 5175, 5430, 1128, 3121, 5284, 5434, 8038, 61015]


@pytest.mark.parametrize("seed", [*range(40), *REGRESSION_SEEDS])
def test_serve_equals_report(seed, tmp_path):
    Schedule(seed, tmp_path.resolve()).run_and_check()
