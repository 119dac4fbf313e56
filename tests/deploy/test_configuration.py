"""The shipped configuration files, against the daemon's declarations."""

import argparse
import re
import tomllib

import pytest

from proftail.config import loader
from proftail.control.windows import target
from proftail.daemon.tailing.run_selector import build_origin
from tests.support.requirements import REPOSITORY

DEPLOY = REPOSITORY / "deploy"
EXAMPLE = (DEPLOY / "config/proftail.toml").read_text()


def load_config(path):
    parser = argparse.ArgumentParser()
    loader.add_settings(parser, "serve")
    return loader.load_settings(parser.parse_args(["--config", str(path)]), {})


def test_the_example_explains_every_key_and_shows_the_true_defaults():
    explained = re.findall(r"^# .*\n#(\w+ = .*)", EXAMPLE, re.MULTILINE)
    example_lines = {line.split()[0]: line for line in explained}
    assert set(example_lines) == set(loader.SETTING_DECLARATIONS)
    for name, declared in loader.SETTING_DECLARATIONS.items():
        default = None if example_lines[name].endswith("# example") else tomllib.loads(example_lines[name])[name]
        assert default == declared.default, name


def test_every_target_of_the_example_schedule_is_accepted(tmp_path):
    text = (DEPLOY / "config/windows.toml").read_text()
    (tmp_path / "all.toml").write_text(re.sub(r"^#(?=[\w[])", "", text, flags=re.MULTILINE))
    assert [window_target.every for window_target in target.load_schedule(tmp_path / "all.toml")] == [600, 600, 60]


def test_every_line_of_the_example_is_accepted(tmp_path):
    (tmp_path / "all.toml").write_text(re.sub(r"^#(?=\w)", "", EXAMPLE, flags=re.MULTILINE))
    settings = load_config(tmp_path / "all.toml")
    assert all(getattr(settings, name) for name in loader.SETTING_DECLARATIONS)


@pytest.mark.parametrize(
    ("file", "run", "workload", "owner"),
    [
        ("config/fleet.toml", "llama/h_1_2_ascend_pt/PROF_1", "llama", {}),
        ("config/fleet.toml", "h_1_2_ascend_pt/PROF_1", "default", {}),
        ("config/fleet.toml", "PROF_1/mindstudio_profiler_output/op_summary.csv", "default", {}),
        (
            "kubernetes/proftail.toml",
            "qwen/ml/qwen-6d4b9-x7k2p/qwen-6d4b9-x7k2p_7_2_ascend_pt/PROF_1",
            "qwen",
            {"namespace": "ml", "pod": "qwen-6d4b9-x7k2p"},
        ),
        (
            "kubernetes/proftail.toml",
            "llama/ml/run-7/worker-0/PROF_1",
            "llama",
            {"namespace": "ml", "job_id": "run-7", "pod": "worker-0"},
        ),
    ],
)
def test_the_fleet_configurations_label_a_run_by_its_path(file, run, workload, owner):
    settings = load_config(DEPLOY / file)
    (root,) = settings.dirs
    origin = build_origin("id", str(root.path / run), root)
    assert (origin.workload, dict(origin.labels)) == (workload, owner)
    assert settings.max_series == 2000
