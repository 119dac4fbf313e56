"""The comparison with the vendor's exporter accepts only the one cell that the exporter zeroes."""

import pytest

from benchmarks.harness import WrongResultError
from benchmarks.vendor import compare_rows


def build_rows(utilization):
    return [{"aic_mac_ratio": "0.0", "cube_utilization(%)": utilization}]


def test_zeroed_impossible_utilization_is_accepted():
    assert compare_rows(build_rows("0"), build_rows("5000.0"), "dump") is None


@pytest.mark.parametrize(("vendor_cell", "cell"), [("0", "40.0"), ("30.0", "5000.0"), ("0", "N/A")])
def test_other_utilization_differences_are_rejected(vendor_cell, cell):
    with pytest.raises(WrongResultError, match="cube_utilization"):
        compare_rows(build_rows(vendor_cell), build_rows(cell), "dump")
