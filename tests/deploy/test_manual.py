"""The manual's links resolve, and its commands parse."""

import re
import shlex

import pytest

from proftail.cli import main
from tests.support.requirements import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    plain = (re.sub(r"\]\(.*?\)|[^\w -]", "", heading) for heading in headings)
    return {heading.lower().replace(" ", "-") for heading in plain}


def list_commands(page):
    blocks = [text for language, text in BLOCK.findall(page.read_text()) if language == "sh"]
    lines = "".join(blocks).replace("\\\n", "")
    return re.findall(r"^ *(?:sudo |\w+=\w+ )?proftail ([^#&>\n]*)", lines, re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_to_a_file_and_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_every_command_is_accepted():
    documented_commands = [command for page in PAGES for command in list_commands(page)]
    assert len(documented_commands) > 30
    for command in documented_commands:
        main.parse_command(*shlex.split(command))
