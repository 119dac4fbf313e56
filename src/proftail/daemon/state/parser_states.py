"""Saves and restores the state that a parser needs to resume in mid-file. Each parser has its own state version."""

from collections.abc import Mapping

from proftail.parsers import registry
from proftail.parsers.base import Parser
from proftail.parsers.state import State


class NewerStateError(Exception):
    """The state was written by a newer release, and this one cannot read it."""


def save_parser(parser: Parser) -> State:
    return {"version": parser.STATE_VERSION, "state": parser.save_state()}


def restore_parser(parser: Parser, saved: State) -> None:
    parser.restore_state(upgrade_parser_state(type(parser), saved))


def upgrade_parser_state(parser_class: type[Parser], saved: State) -> State:
    """Return the state in `saved`, upgraded to the `STATE_VERSION` of `parser_class`."""
    state: State = saved["state"]
    for version in range(saved["version"], parser_class.STATE_VERSION):
        state = parser_class.upgrade_state(state, version)
    return state


def check_parser_versions(versions: Mapping[str, int]) -> None:
    """Raise `NewerStateError` if `versions` has an unknown source or a newer parser state version."""
    supported_versions = {parser_class.SOURCE: parser_class.STATE_VERSION for parser_class in registry.PARSERS}
    for source, version in versions.items():
        if source not in supported_versions:
            raise NewerStateError(f"it has runs of the unsupported source {source}")
        check_state_version(f"{source} state", version, supported_versions[source])


def check_state_version(state_name: str, version: int, supported_version: int) -> None:
    if version > supported_version:
        raise NewerStateError(f"{state_name} version {version}, newest supported is {supported_version}")
