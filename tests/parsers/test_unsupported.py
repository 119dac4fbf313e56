import pytest

from tests.parsers.result_collector import write_files
from tests.support.in_memory import find_runs
from tests.support.one_shot import run_command

SIMULATED = "OPPROF_20260101000000_ABC/simulator"


@pytest.mark.parametrize(
    ("path", "name"),
    [
        (f"{SIMULATED}/core0.veccore0/core0.veccore0_instr_exe.csv", "msprof op simulator"),
        (f"{SIMULATED}/trace.json", "msprof op simulator"),
        ("profiler/JOBEAAJHCD/data/hwts.log.data.45.slice_0", "old MindSpore"),
    ],
)
@pytest.mark.parametrize("subcommand", ["report", "doctor"])
def test_unsupported_format_is_reported(tmp_path, path, name, subcommand):
    outcome = run_command(subcommand, write_files(tmp_path, {path: "x\n"}))
    assert outcome.status and name in outcome.out + outcome.err


def test_unrelated_files_are_not_matched():
    assert not find_runs({"/a/simulator/trace.json": b"{}", "/a/JOB7/train.log": b""})
