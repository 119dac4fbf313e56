import pytest

from proftail.config import converters


@pytest.mark.parametrize(
    ("parse", "value", "expected"),
    [
        (converters.parse_duration, "500ms", 0.5),
        (converters.parse_duration, "1h30m", 5400),
        (converters.parse_duration, "7d", 604800),
        (converters.parse_duration, 0.25, 0.25),
        (converters.parse_duration, "90", 90),
        (converters.parse_duration_or_zero, "0", 0),
        (converters.parse_duration_or_zero, "0.0s", 0),
        (converters.parse_duration_or_zero, "0w", 0),
        (converters.parse_duration_or_zero, "0.5s", 0.5),
        (converters.parse_size, 4096, 4096),
        (converters.parse_size, "0", 0),
        (converters.parse_size, "16MiB", 16 << 20),
        (converters.parse_size, "1.5 GB", 1_500_000_000),
        (converters.parse_size, "2g", 2 << 30),
        (converters.parse_count, "20_000", 20000),
        (converters.parse_address, ":80", ("", 80)),
        (converters.parse_address, "[::1]:0", ("::1", 0)),
        (converters.parse_rewrite_rule, r"(\w+)(?=_v)=\1", (r"(\w+)(?=_v)", r"\1")),
        (converters.parse_rewrite_rule, "_tail$=", ("_tail$", "")),
        (converters.parse_device_pair, "0 = 4", (0, 4)),
    ],
)
def test_valid_value_is_parsed(parse, value, expected):
    assert parse(value) == expected


@pytest.mark.parametrize(
    ("parse", "invalid_values"),
    [
        (converters.parse_duration, ["", "0", "-1", "5 minutes", "1,5s", "nan", True, "9" * 400]),
        (converters.parse_size, ["", "-1", "1XB", "1,5GB", True, "9" * 400]),
        (converters.parse_count, ["0", "1.5", "2,000", True, "1__0", [1]]),
        (converters.parse_number, ["0", "inf", "nan", "fast", True]),
        (converters.parse_address, ["10910", "host", "::1:80", "http://a:1", "a:65536"]),
        (converters.parse_pattern, ["(", "", 3, "a{99999999999}"]),
        (converters.parse_rewrite_rule, ["plain", "=x", "(=x", r"a=\2", r"a=\g<name>"]),
        (converters.parse_path, ["", 3]),
    ],
)
def test_invalid_value_error_names_the_expected_format(parse, invalid_values):
    for value in invalid_values:
        with pytest.raises(ValueError, match=r"^expected "):
            parse(value)
