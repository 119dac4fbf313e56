"""The version of the installed package."""

from functools import cache
lazy from importlib import metadata


@cache
def get_version() -> str:
    return metadata.version("proftail")
