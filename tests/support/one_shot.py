"""Runs one-shot commands in this process, which is much faster than starting a subprocess."""

import csv
import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

from proftail.cli.main import main
from tests.support.daemon import build_environment


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    def get_json(self):
        assert self.status in (0, 1), self.err
        return json.loads(self.out)

    def get_csv_rows(self):
        assert self.status in (0, 1), self.err
        return list(csv.DictReader(io.StringIO(self.out, newline="")))


def run_command(*arguments, columns=0):
    """Run a command and return its `CommandResult`. Without `columns`, output is formatted as for a pipe."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", newline="") for _ in range(2))
    variables = build_environment({"COLUMNS": str(columns or 100_000)})
    with mock.patch.dict(os.environ, variables, clear=True), redirect_stdout(out), redirect_stderr(err):
        status = main(list(map(str, arguments)))
    out.seek(0), err.seek(0)
    return CommandResult(status, out.read(), err.read())


def run_json_report(*arguments):
    return run_command("report", *arguments, "--format", "json").get_json()
