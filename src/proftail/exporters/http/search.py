"""The text search shared by the API's list routes."""

import re
from collections.abc import Iterable

_DIGIT_OR_SLASH = re.compile(r"[\d/]")


class SearchQuery:
    """A case-insensitive search in which every whitespace-separated term must match."""

    def __init__(self, text: str) -> None:
        self._terms = text.casefold().split()

    def is_match(self, texts: Iterable[str], name: str = "") -> bool:
        """Return whether every term occurs in `texts` or is a raw form of the normalized kernel `name`."""
        if not self._terms:
            return True
        text = " ".join(texts).casefold()
        return all(term in text or _is_raw_form(term, name.casefold()) for term in self._terms)


def _is_raw_form(term: str, name: str) -> bool:
    """Return whether `term` is the normalized `name` plus digits or a path. Only a few raw names are stored."""
    if not name or name not in term or not _DIGIT_OR_SLASH.search(term):
        return False
    return bool(re.search(rf"(?<![a-z]){re.escape(name)}(?![a-z])", term.rpartition("/")[2]))
