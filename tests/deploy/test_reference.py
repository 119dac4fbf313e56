"""docs/metrics.md against the metrics' declarations."""

import re

from deploy.generator import reference

PAGE = reference.METRIC_PAGE.read_text()


def test_the_tables_are_those_of_the_code():
    assert reference.regenerate_tables(PAGE) == PAGE, "run python -m deploy.generator.reference"
    stale = PAGE.replace("| gauge |", "| counter |").replace("All have `workload`", "All have `x`")
    assert reference.regenerate_tables(stale) == PAGE != stale


def test_every_metric_is_in_one_table():
    listed = re.findall(r"^\| `((?:npu|proftail)_\w+)", PAGE, re.MULTILINE)
    assert sorted(listed) == sorted(family.name for family in reference.list_declared_metrics())
