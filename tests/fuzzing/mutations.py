"""Mutation operators for an input, which is a dict of file contents by path."""

import re

_WORDS = [0, 1, 2, 0x7F, 0x80, 0xFF, 0x5A5A, 0x6BD3, 0x7FFF, 0xFFFF, 2**31, 2**32 - 1, 2**63, -1]
_TOKENS = [
    *b"0 -1 -0 1 0.0 0.0001 1e-320 1e308 1e999 -1e999 1.7E+15 nan NaN inf -Infinity 1,5".split(),
    *b"255 256 65536 4294967295 4611686018427387903 9223372036854775807".split(),
    *b'9223372036854775808 18446744073709551616 null true None N/A ---- [] {} [[]] "" "'.split(),
    *b'" , ; \\ \\u0000 \\ud800 =1+1 ../.. %s {0} \xff\xfe \xef\xbb\xbf \xc2\xb2 \xd9\xa3'.split(),
    *(b"", b" ", b"\t", b"\n", b"\r", b"\0", b"\x1b[2J"),
    *(b"9" * 5000, b"[" * 3000, b"(" * 300, b"a" * 20_000, b"_1" * 3000, b" " * 20_000),
]
_NUMBER = re.compile(rb"-?\d+(?:\.\d+)?")
_VALUE = re.compile(rb'"[^"\n]{0,80}"|\[[^\[\]]{0,200}\]|\{[^{}]{0,400}\}|[\w./-]+')


def _choose_span(rng, data):
    start = rng.randrange(len(data) + 1)
    return start, min(len(data), start + rng.choice([1, 2, 4, 8, 64, 256, 2048]))


def flip_bit(rng, data):
    offset = rng.randrange(len(data))
    return data[:offset] + bytes([data[offset] ^ 1 << rng.randrange(8)]) + data[offset + 1 :]


def set_word(rng, data):
    """Write an extreme value to an aligned field, in one record or in every record."""
    width = rng.choice([1, 2, 4, 8])
    word = (rng.choice(_WORDS) % 256**width).to_bytes(width, "little")
    first_offset = rng.randrange(len(data)) // width * width
    stride = rng.choice([len(data), len(data), 40, 64, 128, 256])
    changed = bytearray(data)
    for offset in range(first_offset, len(data) - width + 1, stride):
        changed[offset : offset + width] = word
    return bytes(changed)


def randomize_span(rng, data):
    start, end = _choose_span(rng, data)
    return data[:start] + rng.randbytes(end - start) + data[end:]


def delete_span(rng, data):
    start, end = _choose_span(rng, data)
    return data[:start] + data[end:]


def repeat_span(rng, data):
    start, end = _choose_span(rng, data)
    return data[:start] + data[start:end] * rng.choice([2, 3, 20]) + data[end:]


def truncate_data(rng, data):
    return data[: rng.randrange(len(data))]


def insert_token(rng, data):
    offset = rng.randrange(len(data))
    return data[:offset] + rng.choice(_TOKENS) + data[offset:]


def _replace_match(pattern, rng, data):
    match = pattern.search(data, rng.randrange(len(data))) or pattern.search(data)
    if not match:
        return data
    token = rng.choice(_TOKENS)
    if match[0].startswith(b'"') and rng.random() < 0.7:
        token = b'"%s"' % token
    if rng.random() < 0.2:
        return data.replace(match[0], token, 20)
    return data[: match.start()] + token + data[match.end() :]


def replace_number(rng, data):
    return _replace_match(_NUMBER, rng, data)


def replace_value(rng, data):
    return _replace_match(_VALUE, rng, data)


def move_line(rng, data):
    lines = data.splitlines(keepends=True)
    line = lines.pop(rng.randrange(len(lines)))
    for _ in range(rng.choice([0, 1, 2])):
        lines.insert(rng.randrange(len(lines) + 1), line)
    return b"".join(lines)


_COMMON_OPERATORS = [flip_bit, randomize_span, delete_span, repeat_span, truncate_data]
_BINARY_OPERATORS = [*_COMMON_OPERATORS, *[flip_bit] * 2, *[set_word] * 6]
_TEXT_OPERATORS = [*_COMMON_OPERATORS, insert_token, move_line, *[replace_number] * 5, *[replace_value] * 4]


def mutate_files(rng, files):
    """Return a copy of `files` with a few byte mutations, and occasionally a file deleted or overwritten by another."""
    files = dict(files)
    for _ in range(rng.choice([1, 1, 2, 3, 6])):
        paths = [path for path, data in files.items() if data]
        if not paths:
            break
        # Weight by the square root of the size, so that small metadata files are also chosen.
        (path,) = rng.choices(paths, [len(files[path]) ** 0.5 for path in paths])
        draw = rng.random()
        if draw < 0.03:
            del files[path]
        elif draw < 0.05:
            files[path] = files[rng.choice(paths)]
        else:
            operators = _BINARY_OPERATORS if b"\0" in files[path][:256] else _TEXT_OPERATORS
            files[path] = rng.choice(operators)(rng, files[path])
    return files
