"""Stores a checkpoint's long collections in pages, so that only the pages that changed are written.

A page is a sequence of packed entries, named by its digest. A page boundary depends only on the entry before it, so
adding, removing or changing an entry leaves the other pages unchanged.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgpack

from proftail.daemon.state.codec import pack_state, unpack_state

PAGE_BYTES = 16 << 10  # On average.
MIN_ENTRIES = 64
# An entry this large contains an active parser, and will differ at the next checkpoint anyway.
_INLINE_BYTES = 128 << 10
_PAGED_EXT_TYPE = 2  # Its data is a list of packed chunks and page names.

Pages = dict[str, bytes]


def compute_page_name(page: bytes) -> str:
    return hashlib.blake2b(page, digest_size=12).hexdigest()


def split_into_pages(value: Any, pages: Pages) -> Any:
    """Return `value` with its long dicts and lists moved to `pages`. Only short dicts are searched recursively."""
    if not isinstance(value, dict | list):
        return value
    if len(value) < MIN_ENTRIES:
        return {k: split_into_pages(v, pages) for k, v in value.items()} if isinstance(value, dict) else value
    if isinstance(value, dict):
        header = msgpack.Packer().pack_map_header(len(value))
        entries: Iterable[bytes] = (pack_state(key) + pack_state(item) for key, item in value.items())
    else:
        header, entries = msgpack.Packer().pack_array_header(len(value)), map(pack_state, value)
    return msgpack.ExtType(_PAGED_EXT_TYPE, pack_state([header, *_paginate_entries(entries, pages)]))


def join_pages(value: Any, read_page: Callable[[str], bytes]) -> Any:
    """Return `value` with its pages read back in. This is the inverse of `split_into_pages`."""
    if isinstance(value, dict):
        return {key: join_pages(item, read_page) for key, item in value.items()}
    if isinstance(value, msgpack.ExtType):
        chunks = unpack_state(value.data)
        return unpack_state(b"".join(read_page(p) if isinstance(p, str) else p for p in chunks))
    return value


def _paginate_entries(entries: Iterable[bytes], pages: Pages) -> Iterator[bytes | str]:
    """Group `entries` into `pages`. Yield the page names and, as bytes, the entries that stay inline."""
    buffered: list[bytes] = []
    for entry in entries:
        is_inline = len(entry) >= _INLINE_BYTES
        buffered += [] if is_inline else [entry]
        if buffered and (is_inline or zlib.crc32(entry) % PAGE_BYTES < len(entry)):
            page, buffered = b"".join(buffered), []
            pages[name := compute_page_name(page)] = page
            yield name
        if is_inline:
            yield entry
    yield b"".join(buffered)
