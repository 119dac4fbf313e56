"""The effect of `--output FILE` on existing files, links and pipes."""

import json
import os
import resource
import stat
import subprocess

import pytest

from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.daemon.daemon_harness import run_proftail_unprivileged
from tests.support.daemon import PROFTAIL, build_environment, run_proftail
from tests.support.one_shot import run_command

KERNEL_COUNT = 200


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prof")
    write_capture(directory, Job(kernels=6, collectives=False, tidy=True), kernels=KERNEL_COUNT)
    return directory


@pytest.fixture
def existing_file(tmp_path):
    (tmp_path / "file").write_text("earlier\n")
    return tmp_path / "file"


def is_unchanged(file):
    return (file.read_text(), list(file.parent.iterdir())) == ("earlier\n", [file])


@pytest.mark.parametrize("arguments", ["timeline", "dump", "dump --format parquet"])
def test_input_error_neither_changes_nor_creates_a_file(tmp_path, existing_file, arguments):
    for output in (existing_file, tmp_path / "new"):
        assert run_command(*arguments.split(), tmp_path, "-o", output).status == 2
    assert is_unchanged(existing_file)


def test_failed_write_leaves_the_file_unchanged(capture, existing_file):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    env = {"PYTHONDONTWRITEBYTECODE": "1"}  # The size limit would truncate bytecode files too.
    result = run_proftail("timeline", capture, "-o", existing_file, preexec_fn=limit_file_size, env=env)
    assert (result.returncode, result.stderr) == (2, "proftail: File too large\n")
    assert is_unchanged(existing_file)


def test_a_link_and_a_mode_are_kept(capture, existing_file, tmp_path):
    existing_file.chmod(0o640)
    (link := tmp_path / "link").symlink_to(existing_file)
    assert run_command("timeline", capture, "-o", link).status == 0
    assert link.is_symlink() and json.loads(existing_file.read_text())["traceEvents"]
    assert stat.S_IMODE(existing_file.stat().st_mode) == 0o640


def test_unwritable_path_is_named_in_the_error(capture, existing_file, tmp_path):
    for output in (tmp_path / "absent/file", tmp_path, f"{tmp_path}/absent/"):
        assert run_command("dump", capture, "-o", output).err.startswith(f"proftail: {output}: ")
    existing_file.chmod(0o444)
    assert (
        f"{existing_file}: Permission denied" in run_proftail_unprivileged("dump", capture, "-o", existing_file).stderr
    )
    assert is_unchanged(existing_file)


def test_named_pipe_is_not_replaced(capture, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with subprocess.Popen(["wc", "-l", pipe], stdout=subprocess.PIPE) as reader:
        assert run_command("dump", capture, "-o", pipe).status == 0
        assert int(reader.stdout.read().split()[0]) == 1 + KERNEL_COUNT
    assert pipe.is_fifo()


def test_redirected_standard_output_is_appended_to(capture, existing_file):
    with existing_file.open("a+") as log:
        arguments = [*PROFTAIL, "dump", capture, "-o", "/dev/stdout"]
        subprocess.run(arguments, stdout=log, env=build_environment(), check=True)
        log.seek(0)
        assert log.read() == "earlier\n" + run_command("dump", capture).out
