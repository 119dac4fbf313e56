from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from proftail.aggregation.core import groupby

ROWS = st.lists(st.tuples(st.integers(0, 9) | st.integers(0, 2**64 - 1), st.integers(-5, 2**50)))


def build_table(rows):
    values = np.array([value for _, value in rows], np.int64)
    keys = np.array([key for key, _ in rows], np.uint64)
    return groupby.sum_by_key({"key": keys, "time": values, "max": values})


@given(st.lists(ROWS, min_size=1, max_size=4))
def test_merging_sums_and_takes_extremes_by_key(parts):
    sums, largest = Counter(), {}
    for key, value in (row for part in parts for row in part):
        sums[key] += value
        largest[key] = max(value, largest.get(key, value))
    merged = groupby.merge_tables(map(build_table, parts))
    rows = zip(*(merged[column].tolist() for column in ("key", "time", "max")), strict=True)
    assert list(rows) == [(key, sums[key], largest[key]) for key in sorted(sums)]


@given(ROWS)
def test_a_compacted_table_expands_to_itself(rows):
    table = build_table(rows)
    for name, column in groupby.decompress_table(groupby.compress_table(table)).items():
        np.testing.assert_array_equal(column, table[name], strict=True)


@pytest.mark.parametrize("varying_bits", [0xFF, 0xFFFF_FFFF, 0xFFFF_0000, 2**64 - 1])
def test_keys_are_sorted_whichever_of_their_bits_differ(varying_bits):
    keys = np.random.default_rng(0).integers(0, 2**64, 5000, np.uint64) & varying_bits
    for input_keys in (keys, keys | 2**63):
        order, ordered = groupby.sort_keys(input_keys)
        assert ordered.tolist() == input_keys[order].tolist() == sorted(input_keys.tolist())
