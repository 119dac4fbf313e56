"""Chip-specific decoding. To add a family, write a module with a `Chip` subclass and register it here."""

from proftail.parsers.msprof.chips import hwts, stars, v6

# By `platform_version`.
CHIPS = {**hwts.CHIPS, **stars.CHIPS, **v6.CHIPS}
UNSUPPORTED_CHIPS = {"0": "310", "9": "nano"}
