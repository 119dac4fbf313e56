import io
import json

import pytest

from proftail import api
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.support.one_shot import run_command

SMALL_JOB = Job(kernels=6, collectives=False, tidy=True)
WARNING_GETTERS = {
    "report": lambda path, **options: api.report(path, **options).warnings,
    "compare": lambda path, **options: api.compare(path, path, **options).warnings,
    "timeline": lambda path, **options: api.timeline(path, io.StringIO(), **options),
    "load": lambda path, **options: json.loads(api.load(path, **options).schema.metadata[b"warnings"]),
}


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prof")
    write_capture(directory, SMALL_JOB, kernels=500)
    return directory


@pytest.mark.parametrize("name", WARNING_GETTERS)
def test_api_functions_warn_of_unknown_step_kernel(capture, name):
    get_warnings = WARNING_GETTERS[name]
    assert get_warnings(capture) == get_warnings(capture, step_kernel="Add") == []
    for options in ({"step_kernel": "Addd"}, {"settings": api.Settings(step_kernel="Addd")}):
        assert get_warnings(capture, **options)[0].startswith("--step-kernel Addd: no run")


@pytest.mark.parametrize(
    "arguments",
    ["report", "report --format prometheus", "compare {prof}", "timeline", "dump --format parquet -o {out}"],
)
def test_commands_warn_of_unknown_step_kernel(capture, tmp_path, arguments):
    arguments = [argument.format(prof=capture, out=tmp_path / "out") for argument in arguments.split()]
    assert run_command(*arguments, capture, "--step-kernel", "Add").err == ""
    assert "--step-kernel Addd: no run" in run_command(*arguments, capture, "--step-kernel", "Addd").err


def test_compare_names_the_side_without_the_step_kernel(capture, tmp_path):
    write_capture(tmp_path, Job(kernels=1, collectives=False, tidy=True), kernels=500)
    warnings = api.compare(capture, tmp_path, step_kernel="Add").warnings
    assert [warning for warning in warnings if "--step-kernel" in warning] == [
        "--step-kernel Add: no run of AFTER without step marks has that kernel"
    ]
