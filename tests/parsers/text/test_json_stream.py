import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proftail.parsers.base import ParserOutput, ReadStatus
from proftail.parsers.text.json_stream import JsonStream

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=8)


def extract_items(data, chunk_size, limit=10_000):
    stream, output, extracted = JsonStream([".items[]"], limit, ""), ParserOutput(), []
    for start in range(0, len(data), chunk_size):
        stream.feed_bytes(data[start : start + chunk_size])
        unread = max(len(data) - start - chunk_size, 0)
        values = stream.read_values(output, ReadStatus({"": unread}, quiet=True, complete=True))
        extracted += [value for path, value in values if path == ".items[]"]
    return extracted, [problem.message for problem in output.diagnostics]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(VALUES, max_size=4), VALUES, st.integers(1, 9), st.booleans())
def test_any_chunking_matches_the_standard_decoder(items, other, chunk_size, escaped):
    text = json.dumps({"before": other, "items": items, "after": other}, ensure_ascii=escaped)
    assert extract_items(text.encode(), chunk_size) == (items, [])


def test_long_value_is_not_decoded_again_per_chunk(monkeypatch):
    decoded, decode = [], json.JSONDecoder().raw_decode
    monkeypatch.setattr(
        "proftail.parsers.text.json_stream._decode",
        lambda text, start: decoded.append(len(text) - start) or decode(text, start),
    )
    value = ["x" * 100] * 20_000
    data = json.dumps({"items": [value]}).encode()
    assert extract_items(data, 16 << 10, limit=len(data)) == ([value], [])
    assert sum(decoded) < 4 * len(data)


def test_ignored_container_may_exceed_the_limit():
    text = json.dumps({"other": list(range(1000)), "items": [1]})
    assert extract_items(text.encode(), 16, limit=50) == ([1], [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"items": [1,\n2 3]}', "line 2: not valid JSON"),
        ('{"items": [1, "' + "a" * 500 + '"]}', "line 1: a value is longer than 100"),
        ('{"items": [1], "deep": ' + "[" * 500, "line 1: a value is nested too deeply"),
    ],
)
def test_invalid_document_is_reported_once(text, cause):
    extracted, (problem,) = extract_items(text.encode(), 7, limit=100)
    assert extracted[0] == 1 and problem.startswith(cause)
