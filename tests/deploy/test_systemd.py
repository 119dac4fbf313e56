"""The units and the installer, under real systemd."""

import csv
import os
import platform
import shutil
import subprocess
import sys

import pytest

from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.support.op_summary_writer import write_op_summary
from tests.support.requirements import REPOSITORY, require_program, require_shared_path

INSTALLER = REPOSITORY / "deploy/install.sh"
UNAVAILABLE = 77


def run_process(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize("unit", ["proftail.service", "proftail-prune.service", "proftail-window.service"])
def test_exposure_is_at_most_two(unit):
    analyze = require_program("systemd-analyze"), "security", "--offline=true", "--threshold=20"
    result = run_process(*analyze, REPOSITORY / "deploy/systemd" / unit)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.timeout(900)
def test_the_service_lifecycle_on_an_offline_host(tmp_path):
    boot, capture = require_shared_path("scripts/boot-systemd.sh"), require_shared_path("captures/910b-torch-qwen")
    require_program("curl")
    (tmp_path / "nothing.sh").touch()
    if (trial := run_process("bash", boot, tmp_path / "nothing.sh")).returncode == UNAVAILABLE:
        pytest.skip(trial.stderr)
    target = "--arch", platform.machine(), "--python", sys.executable
    bundle_result = run_process(INSTALLER, "bundle", tmp_path / "bundle", *target)
    assert bundle_result.returncode == 0, bundle_result.stderr

    shutil.copytree(capture / "raw", tmp_path / "first")
    with next((capture / "expected").glob("*.csv")).open(newline="") as export:
        first = len(list(csv.DictReader(export)))
    write_capture(tmp_path / "second", Job(devices=2), kernels=3000)
    (tmp_path / "third").mkdir()
    write_op_summary(tmp_path / "third/op_summary_1.csv", Job(seed=1), kernels=500)

    environment = os.environ | {"BOOT_TIMEOUT": "700"}
    script = REPOSITORY / "tests/deploy/under_systemd.sh"
    result = run_process("bash", boot, script, str(first), "3000", "500", cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith("== done\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "bundle needs a directory"),
        (["."], "exists already"),
        (["one", "two"], "takes one directory"),
        (["out", "--purge"], "does not take --purge"),
        (["out", "--python", "false"], "false is not Python 3.15 or later"),
    ],
)
def test_a_wrong_bundle_command_says_why_and_writes_nothing(arguments, cause, tmp_path):
    result = run_process(INSTALLER, "bundle", *arguments, cwd=tmp_path)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert cause in result.stderr
    assert not any(tmp_path.iterdir())
