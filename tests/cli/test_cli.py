import os
import signal
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest

from proftail.cli import main
from proftail.common.errors import UserError
from proftail.simulator.capture import write_capture
from proftail.simulator.job import Job
from tests.parsers.exports import sample
from tests.support.daemon import PROFTAIL, run_proftail


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    root = tmp_path_factory.mktemp("capture")
    write_capture(root, Job(), kernels=5000)
    return root


def test_version():
    assert run_proftail("--version").stdout == f"proftail {metadata.version('proftail')}\n"


@pytest.mark.parametrize("command", main.COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main.main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: proftail {command} ")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["sevre"], "invalid choice: 'sevre'"),
        (["doctor"], "required: PATH"),
        (["serve", ".", "--lis", ":1"], "unrecognized arguments: --lis"),
        (["serve", ".", "--window=soon"], "--window: expected a duration"),
        (["serve", ".", "--max-series=3"], "--max-series: expected a value between 500"),
        (["serve", ".", "--window=10ms"], "--window: expected a value between 1s"),
    ],
)
def test_usage_error_prints_one_line(arguments, cause, capsys):
    assert main.main(arguments) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (UserError("a\nb\x1b[2J: empty"), r"a\nb\x1b[2J: empty"),
        (PermissionError(13, "Permission denied", "/x"), "/x: Permission denied"),
    ],
)
def test_error_is_one_escaped_line(error, line, monkeypatch, capsys):
    def run(_):
        raise error

    command = SimpleNamespace(add_arguments=lambda _: None, run=run)
    monkeypatch.setitem(sys.modules, "proftail.cli.commands.top", command)
    assert main.main(["top"]) == 2
    assert capsys.readouterr().err == f"proftail: {line}\n"


@pytest.mark.parametrize("signal_number", [signal.SIGPIPE, signal.SIGINT])
def test_closed_pipe_or_sigint_exits_without_a_message(capture, signal_number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*PROFTAIL, "dump", capture], **pipes) as dump:
        assert b"Op Name" in dump.stdout.readline()
        if signal_number == signal.SIGPIPE:
            dump.stdout.close()
        else:
            dump.send_signal(signal_number)
            dump.stdout.read()
        assert (dump.stderr.read(), dump.wait()) == (b"", 128 + signal_number)


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    write_capture(tmp_path / "算子", Job(), kernels=100)
    result = run_proftail("doctor", tmp_path, env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stderr) == (0, "")
    assert r"\u7b97\u5b50" in result.stdout


def test_full_disk_prints_one_error_line(capture):
    with open("/dev/full", "w") as full:
        result = subprocess.run([*PROFTAIL, "dump", capture], stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (2, b"proftail: No space left on device\n")


def test_a_report_starts_no_thread_and_imports_no_server(capture):
    script = (
        "import os, sys; from proftail.cli.main import main; main(sys.argv[1:]);"
        "print(len(os.listdir('/proc/self/task')), *sys.modules, file=sys.stderr)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, "report", capture],
        capture_output=True,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "2"},
    )
    threads, *modules = result.stderr.splitlines()[-1].split()
    assert threads == "1"
    assert "numpy" in modules
    assert not {"aiohttp", "structlog", "watchdog", "prometheus_client"} & set(modules)


@pytest.mark.parametrize("arguments", [["--version"], ["top", "--user=ann"]])
def test_a_command_that_reads_no_profile_does_not_import_numpy(arguments):
    script = "import sys; from proftail.cli.main import main; main(); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, input=b"")
    assert b"proftail.cli.main" in result.stdout.split()
    assert b"numpy" not in result.stdout.split()


@pytest.mark.parametrize("arguments", [["dump"], ["report", "--format", "csv"]], ids=" ".join)
def test_csv_is_utf_8_whatever_the_locale_and_the_pythonpath(tmp_path, arguments):
    export = tmp_path / "kernel_details.csv"
    export.write_text(sample.format_export().replace("mm", "乘法"), "utf-8")
    (tmp_path / "numpy").mkdir()
    (tmp_path / "numpy" / "__init__.py").write_text("__version__ = '1.26.4'")
    paths = filter(None, (str(tmp_path), os.environ.get("PYTHONPATH")))
    conflicting_environment = {"PYTHONPATH": os.pathsep.join(paths), "LC_ALL": "C", "PYTHONUTF8": "0"}
    result = run_proftail(*arguments, export, env=conflicting_environment, encoding="utf-8")
    assert result.returncode == 0 and "乘法" in result.stdout, result.stderr
