"""Checks docs/command-line.md and the examples in `--help` against the argument parsers."""

import re
import shlex

import pytest

from deploy.generator import reference
from proftail.cli import main
from proftail.cli.help import COMMANDS
from proftail.config import loader

REFERENCE_TEXT = reference.COMMAND_PAGE.read_text()
SECTIONS = dict(re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", REFERENCE_TEXT, re.MULTILINE | re.DOTALL))


def test_reference_tables_match_the_code():
    assert reference.regenerate_tables(REFERENCE_TEXT) == REFERENCE_TEXT, "run python -m deploy.generator.reference"
    assert set(re.findall(r"<!--(\w+)-->", REFERENCE_TEXT)) == {*COMMANDS, "commands", "settings"}
    assert reference.regenerate_tables(re.sub(r"\| `--dry-run`.*\n", "", REFERENCE_TEXT)) == REFERENCE_TEXT


@pytest.mark.parametrize("command", COMMANDS)
def test_the_examples_are_accepted(command):
    documented = re.findall(r"^proftail .*", SECTIONS[command], re.MULTILINE)
    assert documented
    for example in (*documented, *COMMANDS[command].examples):
        _, name, *arguments = shlex.split(example.partition(" > ")[0])
        assert name == command
        main.parse_command(command, *arguments)


def test_the_example_file_is_accepted(tmp_path):
    (tmp_path / "p.toml").write_text(re.search(r"```toml\n(.*?)```", REFERENCE_TEXT, re.DOTALL)[1])
    args = main.build_parser("serve").parse_args(["--config", str(tmp_path / "p.toml")])
    assert [root.workload for root in loader.load_settings(args, {}).dirs] == ["default", "qwen-serve"]
