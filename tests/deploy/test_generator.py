"""The generator of rules and dashboards, and the files that it wrote."""

import json
import re
import subprocess
import sys

import pytest

from deploy.generator import runbook
from tests.support.requirements import REPOSITORY, require_program

DEPLOY = REPOSITORY / "deploy"
SHIPPED = (DEPLOY / "monitoring.toml").read_text()
BOARDS = {path.stem: json.loads(path.read_text()) for path in DEPLOY.glob("grafana/dashboards/*")}


def run_generator(directory, config):
    pytest.importorskip("grafana_foundation_sdk")
    (directory / "mine.toml").write_text(config)
    command = [sys.executable, "-m", "deploy.generator", "--config", directory / "mine.toml"]
    result = subprocess.run([*command, "--output", directory / "out"], cwd=REPOSITORY, capture_output=True, text=True)
    written = (directory / "out").rglob("*.*")
    return result, {path.relative_to(directory / "out"): path.read_text() for path in written}


def test_the_committed_files_are_not_stale(tmp_path):
    result, files = run_generator(tmp_path, SHIPPED)
    assert result.returncode == 0, result.stderr
    stale = [str(name) for name, text in files.items() if (DEPLOY / name).read_text() != text]
    assert (DEPLOY / runbook.PATH).read_text() == runbook.render_page(), "run python -m deploy.generator"
    assert not stale, "run python -m deploy.generator"
    assert {name.stem for name in files if name.suffix == ".json"} == set(BOARDS)


def test_selector_host_label_and_budgets_reach_every_file(tmp_path):
    config = SHIPPED.replace('job="proftail"', 'team="npu"').replace('"instance"', '"node"')
    config += "[[budgets]]\nworkload = 'a\"b'\nkernel = 'Mat\\w+'\np99_seconds = 0.002\n"
    result, files = run_generator(tmp_path, config)
    assert result.returncode == 0, result.stderr
    for name, text in files.items():
        assert "team=" in text, name
        assert not re.search(r"job=|\binstance\b", text), name
    rules = tmp_path / "out/prometheus/proftail.rules.yml"
    assert r'workload=~"a\"b", kernel=~"Mat\\w+"' in rules.read_text()
    subprocess.run([require_program("promtool"), "check", "rules", rules], check=True)


@pytest.mark.parametrize(
    ("old", "new", "expected_name"),
    [
        ("slow_host =", "slow_hots =", "slow_hots"),
        ('fresh = "15m"', "", "fresh"),
        ('"15m"', '"soon"', "soon"),
        ("slow_host = 1.15", 'slow_host = "a lot"', "slow_host"),
    ],
)
def test_an_invalid_setting_is_named_and_nothing_is_written(old, new, expected_name, tmp_path):
    result, files = run_generator(tmp_path, SHIPPED.replace(old, new))
    assert (result.returncode, files) == (2, {})
    assert expected_name in result.stderr
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("name", sorted(BOARDS))
def test_panels_are_explained_and_use_only_declared_variables(name):
    board = BOARDS[name]
    declared = {variable["name"] for variable in board["templating"]["list"]}
    for panel in board["panels"]:
        assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"], panel["title"]
        assert panel["datasource"]["uid"] == "${datasource}"
    assert set(re.findall(r"\$\{?([a-z]\w*)", json.dumps(board))) == declared


def test_links_lead_to_a_dashboard_and_set_its_variables():
    variables = {
        board["uid"]: {variable["name"] for variable in board["templating"]["list"]} for board in BOARDS.values()
    }
    links = re.findall(r'"/d/([\w-]+)\?([^"]*)"', json.dumps(BOARDS))
    assert {uid for uid, _ in links} == {"proftail-host", "proftail-kernel"}
    for uid, query in links:
        assert set(re.findall(r"var-(\w+)=", query)) <= variables[uid]


def test_prometheus_and_alertmanager_accept_the_shipped_configurations():
    directory = DEPLOY / "prometheus"
    subprocess.run([require_program("promtool"), "check", "config", directory / "prometheus.yml"], check=True)
    subprocess.run([require_program("amtool"), "check-config", directory / "alertmanager.yml"], check=True)
