"""Rules, dashboards and guides name only metrics and labels that exist."""

import re

import pytest

from deploy.generator.reference import list_declared_metrics
from proftail.daemon.resource_usage import collect_process_families
from tests.deploy.promtool import RULES
from tests.deploy.stack import BOARDS, list_panel_queries
from tests.support.requirements import REPOSITORY

NAME = re.compile(r"(?<![\w:])(?:\w+:)?(?:npu|proftail)_[\w:]+")
RECORDED = {rule["record"] for rule in RULES if "record" in rule}
QUERIES = [
    *((rule.get("record") or rule["alert"], rule["expr"]) for rule in RULES),
    *((name, target["expr"]) for board in BOARDS for name, target in list_panel_queries(board)),
    *(
        (f"{name}: {variable['name']}", variable["query"])
        for name, board in BOARDS.items()
        for variable in board["templating"]["list"][1:]
    ),
]


@pytest.fixture(scope="module")
def exported_labels():
    """The labels of each metric."""
    labels = {family.name: family.label_names for family in (*list_declared_metrics(), *collect_process_families())}
    return labels | {"npu_op_duration_seconds_bucket": (*labels["npu_op_duration_seconds"], "le")}


def test_every_query_names_only_exported_or_recorded_metrics(exported_labels):
    referenced_names = {name for _, query in QUERIES for name in NAME.findall(query)}
    assert {"npu_verdict_windows", "npu_ttk_cases", "proftail_root_up"} <= referenced_names
    assert referenced_names - set(exported_labels) - RECORDED == set()


def test_a_query_selects_and_groups_only_by_labels_of_its_metrics(exported_labels):
    checked = set()
    for title, query in QUERIES:
        names = set(NAME.findall(query))
        if names and not names & RECORDED:
            used = set(re.findall(r'(\w+)(?:=|!=|=~|!~)"', query))
            for group in re.findall(r"\b(?:by|on) \(([^)]*)\)", query):
                used |= set(re.findall(r"\w+", group))
            valid_names = {"__name__", "job", "instance"}.union(*map(exported_labels.get, names))
            assert used <= valid_names, title
            checked |= used
    assert {"pipe", "task_type", "reason", "kind"} <= checked


@pytest.mark.parametrize("page", ["operations", "runbook", "kubernetes", "sizing"])
def test_a_guide_names_only_metrics_that_exist(page, exported_labels):
    text = (REPOSITORY / f"docs/{page}.md").read_text()
    valid_names = {*exported_labels, *RECORDED, "npu_chip_info_temperature"}  # npu-exporter's.
    # A name that ends in _ is the prefix of a wildcard or a brace list.
    referenced_names = {name for name in NAME.findall(text) if not name.endswith("_")}
    assert referenced_names - valid_names == set()
